"""Variances under weights and repeat visits: effective sample sizes, design effects and sandwich estimates.

A 95% sensitivity rests on a few missed cases. Where such rows are heavy, a study often draws none of them, and then
its own rows say that all is light and precise. So each variance counts one more row, as heavy as one would have been.
"""

import math
from dataclasses import dataclass

import numpy as np

from twocutoff_polars._runtime.arrays import Array, Floats
from twocutoff_polars._stats.inference import (
    ratio,
)
from twocutoff_polars._stats.sample import Ranked, Sample


def effective_size(weights: Floats) -> float:
    """Kish's effective sample size: the number of equal rows whose mean is as precise. 0 if nothing has weight."""
    squares = float((weights * weights).sum())
    return float(weights.sum()) ** 2 / squares if squares else 0.0


def scaled_to_effective_size(weights: Floats) -> Floats:
    """The weights, scaled so that they add up to their effective sample size."""
    squares = float((weights * weights).sum())
    return weights * (float(weights.sum()) / squares) if squares else weights


def case_weight(rows: Array, totals: Array) -> Array:
    """What a case weighs beside a control at the same marker value. The ranges are pooled as by Mantel and Haenszel.

    The last two axes of the rows' numbers and total weights are ranges of the marker, and (controls, cases).
    """
    crossed = (totals * rows[..., ::-1] / np.maximum(rows.sum(axis=-1, keepdims=True), 1)).sum(axis=-2)
    apart = totals.sum(axis=-2) * rows.sum(axis=-2)[..., ::-1]  # for classes that share no range
    crossed = np.where(crossed.all(axis=-1, keepdims=True), crossed, apart)
    return np.where(crossed.all(axis=-1), ratio(crossed[..., 1], crossed[..., 0]), 1)


def expected_weights(totals: Array, squares: Array, of_a_case: Array) -> Array:
    """The weight that a control and a case would have in each range, judging by both classes there. 0 without rows."""
    of_a_case = of_a_case[..., None]
    size = totals[..., 0] + totals[..., 1] / of_a_case
    of_a_control = (squares[..., 0] + squares[..., 1] / of_a_case**2) / np.where(size > 0, size, 1)
    return np.stack([of_a_control, of_a_control * of_a_case], axis=-1)


def with_one_more(totals: Array, squares: Array, expected: Array) -> tuple[Array, Array]:
    """The sums of the weights and of their squares, with one more row."""
    return totals + expected, squares + expected**2


@dataclass(frozen=True)
class Tails:
    """The rows below a cutoff."""

    cases: Ranked
    controls: Ranked
    of_a_case: Array  # see `case_weight`

    @classmethod
    def of(cls, cases: Ranked, controls: Ranked) -> "Tails":
        fifths = (own.values[:: -(-len(own) // 5)] for own in (cases, controls))
        edges = np.sort(np.concatenate([*fifths, [np.inf]]))
        rows = np.array([own.values.searchsorted(edges) for own in (controls, cases)])
        totals = np.array([controls.mass(rows[0]), cases.mass(rows[1])])
        return cls(cases, controls, case_weight((rows[:, 1:] - rows[:, :-1]).T, (totals[:, 1:] - totals[:, :-1]).T))

    def mirrored(self) -> "Tails":
        """For the rule-in side, where controls take the place of cases."""
        return Tails(self.controls.mirrored(), self.cases.mirrored(), 1 / self.of_a_case)

    def below(self, cutoffs: Array) -> tuple[Array, Array, Array]:
        """For each cutoff, as (controls, cases): the rows' weight, its squares, and the expected weight of one more."""
        counted = [(own, own.values.searchsorted(cutoffs)) for own in (self.controls, self.cases)]
        totals = np.array([own.mass(count) for own, count in counted], float).T
        squares = np.array([own.squares(count) for own, count in counted], float).T
        return totals, squares, expected_weights(totals, squares, np.asarray(self.of_a_case))


def variance_of(influence: Array, sample: Sample) -> float:
    """The variance of an estimate on which the sample's rows have these influences. Subjects are independent."""
    if sample.subject is not None:
        influence = np.bincount(np.unique(sample.subject, return_inverse=True)[1], influence)
    return float((influence**2).sum())


def mean_and_sd(values: Array, weights: Array) -> tuple[float, float]:
    """With equal weights, the SD is the usual one, of n − 1 degrees of freedom."""
    shares = weights / weights.sum()
    mean = float((shares * values).sum())
    return mean, math.sqrt((shares * (values - mean) ** 2).sum() / (1 - (shares**2).sum()))
