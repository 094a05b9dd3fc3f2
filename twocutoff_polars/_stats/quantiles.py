"""Order statistics as cutoffs. Each function is written for the rule-out side, on sorted values."""

import math
from bisect import bisect_right
from functools import lru_cache

import numpy as np

from twocutoff_polars._runtime.arrays import Array

SMALLEST_ZONE = 20


def mirrored(ascending: Array) -> Array:
    """The negated values, sorted. This turns the rule-in side into the rule-out side."""
    return -ascending[::-1]


def quantile(ascending: Array, share: float) -> float:
    """R's type 7."""
    return float(np.interp(share * (len(ascending) - 1), np.arange(len(ascending)), ascending))


def highest_keeping(cases: Array, share: float) -> float:
    """The largest value with at least `share` of `cases` at or above it."""
    n = len(cases)
    needed = math.ceil(share * n) - 1
    while needed < 1 or needed / n < share:
        needed += 1
    return float(cases[n - needed])


@lru_cache(maxsize=4096)
def _safe_rank(n: int, share: float, chance: float) -> int:
    """The highest rank whose value has `share` of the population above it, but with probability `chance`."""
    from scipy.special import betaincc

    return bisect_right(range(n), chance, key=lambda below: betaincc(below + 1, n - below, 1 - share))  # binomial CDF


def highest_guaranteeing(cases: Array, share: float, confidence: float) -> float:
    """The largest value with `share` of the population at or above it, at that confidence; else minus infinity."""
    rank = _safe_rank(len(cases), share, 1 - confidence)
    return float(cases[rank - 1]) if rank else -math.inf


def quantile_interval(cases: Array, share: float, level: float) -> tuple[float, float]:
    """Limits for the value that has `share` of the population at or above it."""
    confidence = 0.5 + level / 2
    return highest_guaranteeing(cases, share, confidence), -highest_guaranteeing(mirrored(cases), 1 - share, confidence)


def highest_clearing(
    cases: Array, controls: Array, target: float, prevalence: float | None, limit: float = math.inf
) -> float:
    """The largest cutoff up to `limit` below which controls are at least `target` of the rows; else minus infinity.

    Controls only raise that share, so the largest such zone ends just before a case, or at `limit`.
    """
    ends = cases if math.isinf(limit) else np.append(cases[cases < limit], limit)
    missed, cleared = np.searchsorted(cases, ends), np.searchsorted(controls, ends)
    weight = 1.0 if prevalence is None else prevalence * len(controls) / ((1 - prevalence) * len(cases))
    met = (missed + cleared >= SMALLEST_ZONE) & (cleared >= (target - 1e-12) * (cleared + weight * missed))
    return float(ends[met][-1]) if met.any() else -math.inf
