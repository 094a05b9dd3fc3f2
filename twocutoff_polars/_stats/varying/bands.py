"""Round edges for a numeric column's bands, closest together where the cutoffs change most."""

import math
from collections.abc import Callable

import numpy as np

from twocutoff_polars._runtime.arrays import Array, thinned

_FEW_VALUES = 6  # each of so few gets a band
_STEADY = 0.3  # in the marker's SD: a band within which the cutoffs move less than this need not be cut
_SHARES = np.concatenate([[0.005, 0.01, 0.02], np.linspace(0.03, 0.97, 48), [0.98, 0.99, 0.995]])


def round_edges(values: Array, effect: Callable[[Array], Array], most: int) -> tuple[float, ...]:
    """For two to `most` bands. `effect` gives a line for each cutoff, in the marker's SD."""
    ascending = thinned(np.sort(values), 20_000)
    if len(different := np.unique(ascending)) <= _FEW_VALUES:
        return tuple(different[1:].tolist())
    edges, effects = _candidates(ascending), effect(ascending)
    starts = ascending.searchsorted([-math.inf, *edges])
    low, high = (extreme.reduceat(effects, starts, axis=1) for extreme in (np.minimum, np.maximum))
    while len(edges) > 1:
        joint_low, joint_high = np.minimum(low[:, :-1], low[:, 1:]), np.maximum(high[:, :-1], high[:, 1:])
        moves = (joint_high - joint_low).max(axis=0)
        place = int(moves.argmin())
        if moves[place] > _STEADY and len(edges) < most:
            break
        low[:, place + 1], high[:, place + 1] = joint_low[:, place], joint_high[:, place]
        low, high = np.delete(low, place, axis=1), np.delete(high, place, axis=1)
        del edges[place]
    return tuple(edges)


def _candidates(ascending: Array) -> list[float]:
    """Quantiles, rounded to 1, 2 or 5 times a power of ten, with a few rows between any two."""
    low, high = np.quantile(ascending, [0.1, 0.9])
    wanted = (high - low or np.ptp(ascending)) / 6
    power = math.floor(math.log10(wanted))
    step = (1, 2, 5)[np.searchsorted([1.5, 2.5], wanted / 10.0**power)] * 10.0**power
    edges, fewest, first = [], min(5, len(ascending) // 4), 0
    for multiple in np.unique(np.rint(np.quantile(ascending, _SHARES) / step)).tolist():
        start = ascending.searchsorted(edge := round(multiple * step, -power) + 0.0)
        if min(start - first, len(ascending) - start) >= fewest:
            edges.append(edge)
            first = start
    return edges
