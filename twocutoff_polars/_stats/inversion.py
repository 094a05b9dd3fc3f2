"""Limits for a rule-out cutoff: the values at which a score test cannot tell the metric from its target."""

import math

import numpy as np

from twocutoff_polars._runtime.arrays import Array
from twocutoff_polars._stats.inference import ratio, z_score
from twocutoff_polars._stats.quantiles import case_factor
from twocutoff_polars._stats.ranked import Ranked
from twocutoff_polars._stats.weights import tail_sums, with_one_more

_MOST_CUTOFFS = 5000  # that are tried, in each class


def rate_limits(cases: Ranked, controls: Ranked, target: float, level: float) -> tuple[float, float]:
    """For the cutoff that keeps `target` of the cases, whatever they weigh."""
    cutoffs = _candidates(cases, controls)
    totals, squares, expected = tail_sums(cases, controls, cutoffs)
    lost = _typical_weights(totals, squares, expected)[:, 1]
    kept = np.nan_to_num(ratio(squares[-1, 1] - squares[:, 1], totals[-1, 1] - totals[:, 1]))
    variance = cases.total * target * (1 - target) * (target * lost + (1 - target) * kept)
    return _undecided(cutoffs, totals[:, 1] - (1 - target) * cases.total, variance, lost / 2, level)


def predictive_limits(
    cases: Ranked, controls: Ranked, target: float, prevalence: float | None, level: float
) -> tuple[float, float]:
    """For the cutoff below which `target` of the people are controls."""
    cutoffs, factor = _candidates(cases, controls), case_factor(cases, controls, prevalence)
    totals, squares, expected = tail_sums(cases, controls, cutoffs)
    right, wrong = (_typical_weights(totals, squares, expected) * [1, factor]).T
    size = totals[:, 0] + factor * totals[:, 1]
    variance = size * target * (1 - target) * (target * wrong + (1 - target) * right)
    return _undecided(cutoffs, factor * totals[:, 1] - (1 - target) * size, variance, wrong / 2, level)


def _candidates(cases: Ranked, controls: Ranked) -> Array:
    return np.unique(
        np.concatenate([[np.inf], *(own.values[:: 1 + len(own) // _MOST_CUTOFFS] for own in (cases, controls))])
    )


def _typical_weights(totals: Array, squares: Array, expected: Array) -> Array:
    totals, squares = with_one_more(totals, squares, expected)
    return np.nan_to_num(ratio(squares, totals))


def _undecided(cutoffs: Array, excess: Array, variance: Array, slack: Array, level: float) -> tuple[float, float]:
    """`excess` is the weight of the cases that each cutoff loses beyond its allowance. `slack` is half of one case."""
    reach = z_score(level) * np.sqrt(variance) + slack
    not_too_high = np.flatnonzero(excess <= reach)[-1]
    surely_low = np.flatnonzero((excess < -reach)[: not_too_high + 1] & (slack[: not_too_high + 1] > 0))
    lower = float(cutoffs[min(surely_low[-1], len(cutoffs) - 2)]) if len(surely_low) else -math.inf
    return lower, float(cutoffs[not_too_high])
