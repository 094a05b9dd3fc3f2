"""Limits for a rule-out cutoff: the values at which a score test cannot tell the metric from its target."""

import math

import numpy as np

from twocutoff_polars._runtime.arrays import Array
from twocutoff_polars._stats.bins import distinct, rank_edges
from twocutoff_polars._stats.inference import z_score
from twocutoff_polars._stats.quantiles import case_factor
from twocutoff_polars._stats.weights import Tails, with_one_more

_MOST_CUTOFFS = 4000  # that are tried, in each class


def rate_limits(tails: Tails, target: float, level: float) -> tuple[float, float]:
    """For the cutoff that keeps `target` of the cases, whatever they weigh."""
    cases, cutoffs = tails.cases, _candidates(tails)
    totals, squares, expected = tails.below(cutoffs)
    lost = _typical_weights(totals, squares, expected)[:, 1]
    kept = _per(squares[-1, 1] - squares[:, 1], totals[-1, 1] - totals[:, 1])
    variance = cases.total * target * (1 - target) * (target * lost + (1 - target) * kept)
    return _undecided(cutoffs, totals[:, 1] - (1 - target) * cases.total, variance, lost / 2, level)


def predictive_limits(tails: Tails, target: float, prevalence: float | None, level: float) -> tuple[float, float]:
    """For the cutoff below which `target` of the people are controls."""
    cutoffs, factor = _candidates(tails), case_factor(tails.cases, tails.controls, prevalence)
    totals, squares, expected = tails.below(cutoffs)
    right, wrong = (_typical_weights(totals, squares, expected) * [1, factor]).T
    size = totals[:, 0] + factor * totals[:, 1]
    variance = size * target * (1 - target) * (target * wrong + (1 - target) * right)
    return _undecided(cutoffs, factor * totals[:, 1] - (1 - target) * size, variance, wrong / 2, level)


def _candidates(tails: Tails) -> Array:
    """Of a large class, only some values are tried. They lie closest at its ends."""
    values = [
        own.values[rank_edges(len(own), _MOST_CUTOFFS)[:-1]] if len(own) > _MOST_CUTOFFS else own.values
        for own in (tails.cases, tails.controls)
    ]
    return distinct(np.concatenate([*values, [np.inf]]))


def _typical_weights(totals: Array, squares: Array, expected: Array) -> Array:
    totals, squares = with_one_more(totals, squares, expected)
    return _per(squares, totals)


def _per(squares: Array, totals: Array) -> Array:
    return squares / np.where(totals > 0, totals, 1)


def _undecided(cutoffs: Array, excess: Array, variance: Array, slack: Array, level: float) -> tuple[float, float]:
    """`excess` is the weight of the cases that each cutoff loses beyond its allowance. `slack` is half of one case."""
    reach = z_score(level) * np.sqrt(variance) + slack
    not_too_high = np.flatnonzero(excess <= reach)[-1]
    surely_low = np.flatnonzero((excess < -reach)[: not_too_high + 1] & (slack[: not_too_high + 1] > 0))
    lower = float(cutoffs[min(surely_low[-1], len(cutoffs) - 2)]) if len(surely_low) else -math.inf
    return lower, float(cutoffs[not_too_high])
