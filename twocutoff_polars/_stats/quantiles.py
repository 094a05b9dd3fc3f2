"""Order statistics as cutoffs. Each function is written for the rule-out side."""

import math
from bisect import bisect_right
from functools import lru_cache

import numpy as np

from twocutoff_polars._stats.bins import tie_starts
from twocutoff_polars._stats.ranked import Ranked

SMALLEST_ZONE = 20  # rows
_ROUNDING = 1e-12


def quantile(own: Ranked, share: float) -> float:
    """R's type 7, in which each value sits at the middle of its weight."""
    if own.weights is not None:  # tied values share a place, so that their order cannot matter
        starts = tie_starts(own.values)
        first, last = own.mass(starts), own.mass(np.append(starts[1:], len(own)))
        half = (last - first) / np.diff(starts, append=len(own)) / 2
        places = np.column_stack([first + half, last - half]).ravel()
        return float(np.interp(places[0] + share * np.ptp(places), places, own.values[starts].repeat(2)))
    below, part = divmod(share * (len(own) - 1), 1)
    low, high = own.values[int(below)], own.values[min(int(below) + 1, len(own) - 1)]
    return float(low + part * (high - low))


def highest_keeping(cases: Ranked, share: float) -> float:
    """The largest value with at least `share` of `cases` at or above it."""
    allowed = (1 - share + _ROUNDING) * cases.total - cases.reserve
    return float(cases.values[min(cases.count_within(max(allowed, 0)), len(cases) - 1)])


@lru_cache(maxsize=4096)
def _safe_rank(n: int, share: float, chance: float) -> int:
    """The highest rank whose value has `share` of the population above it, but with probability `chance`."""
    from scipy.special import betaincc

    return bisect_right(range(n), chance, key=lambda below: betaincc(below + 1, n - below, 1 - share))  # binomial CDF


def highest_guaranteeing(cases: Ranked, share: float, confidence: float) -> float:
    """The largest value with `share` of the population at or above it, at that confidence; else minus infinity."""
    rank = _safe_rank(len(cases), share, 1 - confidence)
    return float(cases.values[rank - 1]) if rank else -math.inf


def quantile_interval(cases: Ranked, share: float, level: float) -> tuple[float, float]:
    """Limits for the value that has `share` of the population at or above it. Rows must weigh the same."""
    confidence = 0.5 + level / 2
    return highest_guaranteeing(cases, share, confidence), -highest_guaranteeing(
        cases.mirrored(), 1 - share, confidence
    )


def highest_clearing(
    cases: Ranked, controls: Ranked, target: float, prevalence: float | None, limit: float = math.inf
) -> float:
    """The largest cutoff up to `limit` below which controls are at least `target` of the rows; else minus infinity.

    Controls only raise that share, so the largest such zone ends just before a case, or at `limit`.
    """
    ends = cases.values if math.isinf(limit) else np.append(cases.values[cases.values < limit], limit)
    missed, cleared = np.searchsorted(cases.values, ends), np.searchsorted(controls.values, ends)
    right, wrong = controls.mass(cleared), case_factor(cases, controls, prevalence) * cases.mass(missed)
    met = (missed + cleared >= SMALLEST_ZONE) & (right >= (target - _ROUNDING) * (right + wrong))
    return float(ends[met][-1]) if met.any() else -math.inf


def case_factor(cases: Ranked, controls: Ranked, prevalence: float | None) -> float:
    """What a case counts for, beside a control, in a population with this prevalence."""
    return 1.0 if prevalence is None else prevalence * controls.total / ((1 - prevalence) * cases.total)
