"""Ties, sums by group, bins for smoothers, and rounding that keeps each value on its side of a cutoff."""

import math
from decimal import ROUND_CEILING, ROUND_FLOOR, ROUND_HALF_EVEN, Context

import numpy as np

from twocutoff_polars._runtime.arrays import Array, Floats, Integers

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


def storable(low: float, high: float, values: Floats) -> tuple[float, float]:
    """Cutoffs of at most 15 digits. One that lies on a longer value moves outward, so the value stays in between."""
    near_low, near_high = (_rounded(cutoff, STORED_DIGITS, ROUND_HALF_EVEN) for cutoff in (low, high))
    if near_low > low and _between(values, low, near_low):
        near_low = _rounded(low, STORED_DIGITS, ROUND_FLOOR)
    if near_high < high and _between(values, math.nextafter(near_high, math.inf), math.nextafter(high, math.inf)):
        near_high = _rounded(high, STORED_DIGITS, ROUND_CEILING)
    return near_low, near_high


def shortest(low: float, high: float, values: Floats, digits: int = 4) -> tuple[float, float]:
    """The cutoffs with the fewest digits, from `digits` on, that give each value the zone that these give it."""
    shorter_low, shorter_high = _shortest(low, values, digits), -_shortest(-high, -values, digits)
    return (shorter_low, shorter_high) if shorter_low <= shorter_high else (low, high)


def _rounded(value: float, digits: int, mode: str) -> float:
    return float(Context(digits, mode).create_decimal(repr(float(value))))


def _between(values: Floats, a: float, b: float) -> bool:
    """Whether a value is below one of the two cutoffs and not below the other."""
    return a != b and bool(((values >= min(a, b)) & (values < max(a, b))).any())


def _shortest(low: float, values: Floats, least: int) -> float:
    if math.isfinite(low):
        below = values.max(where=values < low, initial=-math.inf)
        kept = values.min(where=values >= low, initial=math.inf)
        for digits in range(least, STORED_DIGITS):
            for mode in (ROUND_HALF_EVEN, ROUND_FLOOR):
                if below < (rounded := _rounded(low, digits, mode)) <= kept:
                    return rounded
    return low
