"""Ties, sums by group, bins for smoothers, and rounding that keeps each value on its side of a cutoff."""

import math
from decimal import ROUND_CEILING, ROUND_FLOOR, ROUND_HALF_EVEN, Context

import numpy as np

from twocutoff_polars._runtime.arrays import Array, Floats, Integers
from twocutoff_polars._stats.ranked import Segments

STORED_DIGITS = 15  # what R and spreadsheets write


def distinct(values: Array) -> Array:
    """The different values in order, without NaN."""
    ascending = np.sort(values)
    ascending = ascending[: ascending.searchsorted(np.nan)]
    return ascending[tie_starts(ascending)]


def tie_starts(ascending: Array) -> Integers:
    """Where each run of equal values begins."""
    return np.concatenate([[True], ascending[1:] > ascending[:-1]])[: len(ascending)].nonzero()[0]


def sums_by(group: Integers, values: Array | None, groups: int = 0) -> Floats:
    """For at least `groups` groups, the sum of their rows' values, or without values the number of their rows."""
    return np.bincount(group, values, groups).astype(float, copy=False)


def rank_edges(n: int, bins: int) -> Integers:
    """Ranks from 0 to `n` that cut sorted values into about `bins` bins.

    Bins narrow to single rows in both tails, so that a skewed marker or a wild value keeps its shape.
    """
    body = n * (1 - np.cos(np.arange(bins + 1) * (np.pi / bins))) / 2
    # The first eight bins give way to a geometric series of ranks.
    tail = max(1.0, body[min(8, bins)]) ** (np.arange(16) / 15)
    return distinct(np.rint(np.concatenate([body, tail, n - tail]))).astype(np.intp)


def storable(pairs: Floats, values: Floats, groups: Segments) -> Floats:
    """Each group's cutoffs in 15 digits. One that lies on a longer value moves outward, so the value stays between."""
    near = np.array([float(f"{cutoff:.{STORED_DIGITS}g}") for cutoff in pairs.ravel().tolist()]).reshape(-1, 2)
    (low, high), (near_low, near_high) = map(groups.on_rows, pairs.T), map(groups.on_rows, near.T)
    passed = (values >= low) & (values < near_low), (values <= high) & (values > near_high)
    for side, mode in enumerate((ROUND_FLOOR, ROUND_CEILING)):
        for group in np.flatnonzero(groups.count(passed[side])).tolist():
            near[group, side] = _rounded(pairs[group, side], STORED_DIGITS, mode)
    return near


def shortest(low: float, high: float, values: Floats, digits: int = 4) -> tuple[float, float]:
    """The cutoffs with the fewest digits, from `digits` on, that give each value the zone that these give it."""
    shorter_low, shorter_high = _shortest(low, values, digits), -_shortest(-high, -values, digits)
    return (shorter_low, shorter_high) if shorter_low <= shorter_high else (low, high)


def _rounded(value: float, digits: int, mode: str) -> float:
    return float(Context(digits, mode).create_decimal(repr(float(value))))


def _shortest(low: float, values: Floats, least: int) -> float:
    if math.isfinite(low):
        below = values.max(where=values < low, initial=-math.inf)
        kept = values.min(where=values >= low, initial=math.inf)
        for digits in range(least, STORED_DIGITS):
            for mode in (ROUND_HALF_EVEN, ROUND_FLOOR):
                if below < (rounded := _rounded(low, digits, mode)) <= kept:
                    return rounded
    return low
