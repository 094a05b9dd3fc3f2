"""Differences between two samples, which may hold the same people, other people, or some of each."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from twocutoff_polars._runtime.arrays import Array
from twocutoff_polars._stats.inference import ratio, wald_p_value
from twocutoff_polars._stats.proportions import HITS, METRICS, SCALE, TRIALS, tabulate
from twocutoff_polars._stats.roc import auc_influence, unseen_variance
from twocutoff_polars._stats.sample import CASE, CONTROL, UNLABELLED, Sample
from twocutoff_polars._stats.variance import case_weight, expected_weights

# Unpaired DeLong holds unless one sample is this many times the other, and in the lesser, the smaller class times
# the AUC's distance from 1 is under this number.
_LOPSIDED, _DELONG_ERRORS = 1.5, 6
_GRAY_SHARE = METRICS.index("pct_indeterminate")
# Whatever the zones, these metrics count among the same rows, so McNemar's test applies.
_OF_FIXED_ROWS = [*map(METRICS.index, ("rule_out_sensitivity", "rule_in_specificity")), _GRAY_SHARE]


class Difference(NamedTuple):
    n: int  # rows with an outcome
    value: float = math.nan
    lower: float = math.nan
    upper: float = math.nan
    p_value: float = math.nan


@dataclass(frozen=True)
class Contrast:
    """The first sample minus the second. Each person's share of the error is summed over both before it is squared.

    Chances of having an outcome are taken as known, which errs on the wide side.
    """

    first: Sample
    second: Sample
    paired: bool  # whether they hold the same observations, row for row

    def auc(self, level: float) -> Difference:
        """DeLong's comparison. Unless it is paired, it has Welch's degrees of freedom, as pROC's has."""
        both = self._keeping(self.first.outcome != UNLABELLED, self.second.outcome != UNLABELLED)
        if not all(map(_has_both_classes, both._samples)):
            return Difference(both._rows)
        (a, of_first), (b, of_second) = map(auc_influence, both._samples)
        of_first, of_second = both._of_people(of_first, 0), both._of_people(of_second, 1)
        variance, freedom = np.square(of_first - of_second).sum(), math.inf
        if not self.paired:
            observed = np.array([np.square(of_first).sum(), np.square(of_second).sum()])
            people = both._effective_people()
            parts = _guarded(observed, (a, b), people[:, :2]) + [unseen_variance(own) for own in both._samples]
            variance += (parts - observed).sum()
            if parts.any():
                freedom = ratio(parts.sum() ** 2, ratio(parts**2, people[:, 2] - 1).sum())
        return Difference(both._rows, a - b, *_tested(a - b, math.sqrt(variance), level, freedom))

    def metrics(self, level: float, everyone: bool) -> list[Difference]:
        """In the order of METRICS. `everyone` says that the gray zone's share is that of all rows, verified or not."""
        assert self.first.zone is not None
        assert self.second.zone is not None
        zoned = self._keeping(self.first.zone >= 0, self.second.zone >= 0)
        found = zoned._keeping(*(sample.outcome != UNLABELLED for sample in zoned._samples))._proportions(level)
        if everyone and not math.isnan(found[_GRAY_SHARE].value):
            first, second = (
                replace(own, outcome=np.zeros_like(own.outcome), p_verified=None) for own in zoned._samples
            )
            found[_GRAY_SHARE] = replace(self, first=first, second=second)._proportions(level)[_GRAY_SHARE]
        return found

    @cached_property
    def fewest(self) -> int:
        """The number of people in the smallest class of either sample."""
        return min(
            int(np.count_nonzero(self._of_people(sample.outcome == label, side)))
            for side, sample in enumerate(self._samples)
            for label in (CASE, CONTROL)
        )

    def _proportions(self, level: float) -> list[Difference]:
        """Each side counts one more hit and one more miss, so that agreement does not give an interval of no width.

        For independent, equal rows that is close to Agresti and Caffo's interval, and for pairs to Bonett and Price's.
        """
        people, count = self._people
        tables = [
            tabulate(own, person, count, _weights(own)) for own, person in zip(self._samples, people, strict=True)
        ]
        first, second = map(_Proportions.of, self._samples, tables)
        shared = tables[0].T @ tables[1]
        covariance = np.einsum("cm,cd,dm->m", first.errors, shared, second.errors)
        errors = np.sqrt(first.variance + second.variance - 2 * covariance)
        values = first.share - second.share
        lower, upper, p_values = np.array(
            [_tested(centre, error, level) for centre, error in zip(first.padded - second.padded, errors, strict=True)]
        ).T
        if self.paired and self.first.subject is None and all(own.label_weight is None for own in self._samples):
            p_values[_OF_FIXED_ROWS] = _mcnemar(shared)[_OF_FIXED_ROWS]
        scaled = np.array([values, np.minimum(lower, values), np.maximum(upper, values)]).clip(-1, 1) * SCALE
        p_values[np.isnan(values)] = np.nan
        return [Difference(self._rows, *own) for own in zip(*scaled, p_values, strict=True)]

    @property
    def _samples(self) -> tuple[Sample, Sample]:
        return self.first, self.second

    @property
    def _rows(self) -> int:
        return len(self.first) if self.paired else len(self.first) + len(self.second)

    def _keeping(self, of_first: Array, of_second: Array) -> Self:
        """The marked rows. A pair needs both."""
        if of_first.all() and of_second.all():
            return self
        if self.paired:
            of_first = of_second = of_first & of_second
        return replace(self, first=self.first.take(of_first), second=self.second.take(of_second))

    @cached_property
    def _people(self) -> tuple[list[Array], int]:
        """For each sample, its rows' people, numbered from 0 across both; and how many there are."""
        person = np.arange(self._rows)
        if self.first.subject is not None:
            subjects: list[Array] = [self.first.subject] if self.paired else [self.first.subject, self.second.subject]
            person = np.unique(np.concatenate(subjects), return_inverse=True)[1]
        return [person, person] if self.paired else np.split(person, [len(self.first)]), int(person.max(initial=-1)) + 1

    def _of_people(self, values: Array, side: int) -> Array:
        people, count = self._people
        return np.bincount(people[side], values, count)

    def _effective_people(self) -> Array:
        """For each sample, what its cases, its controls and all its people are worth, by Kish's formula."""
        worth = []
        for side, own in enumerate(self._samples):
            cases, controls = (self._of_people(_weights(own) * (own.outcome == of), side) for of in (CASE, CONTROL))
            worth.append([part.sum() ** 2 / np.square(part).sum() for part in (cases, controls, cases + controls)])
        return np.array(worth)


def _guarded(variances: Array, areas: tuple[float, float], classes: Array) -> Array:
    """Two AUCs' variances. `classes` has each sample's numbers of cases and of controls.

    A small sample with a high AUC by luck also has a low variance. Two samples of a size make up for each other, but
    beside a much larger one, its variance must be at least what that one's would be at its size.
    """
    coarseness = (1 / classes).sum(axis=1)
    large, small = np.argsort(coarseness)
    times, errors = coarseness[small] / coarseness[large], classes[small].min() * min(areas[large], 1 - areas[large])
    guarded = variances.copy()
    if times > _LOPSIDED and errors < _DELONG_ERRORS:
        guarded[small] = np.maximum(variances[small], times * variances[large])
    return guarded


@dataclass(frozen=True)
class _Proportions:
    """One sample's metrics, as shares. The last axis of each field runs over METRICS."""

    share: Array
    padded: Array  # with one more hit and one more miss
    errors: Array  # what a unit of weight in each cell adds to `padded`
    variance: Array

    @classmethod
    def of(cls, sample: Sample, people: Array) -> Self:
        """`people` has each person's own table of weights."""
        products = people.T @ people
        totals = np.einsum("pc->c", people)
        hits, trials = totals @ HITS, totals @ TRIALS
        one_more = _weight_of_one_more(sample, totals, np.einsum("cm,cd,dm->m", TRIALS, products, TRIALS))
        size = trials + 2 * one_more
        padded = ratio(hits + one_more, size)
        errors = ratio(HITS - padded * TRIALS, size)
        variance = np.einsum("cm,cd,dm->m", errors, products, errors) + ratio(one_more, size) ** 2
        return cls(ratio(hits, trials), padded, errors, variance)


def _weight_of_one_more(sample: Sample, totals: Array, squares_of_people: Array) -> Array:
    """For each metric: what a person with the rarer of its two results would weigh, or else a typical person."""
    typical = ratio(squares_of_people, totals @ TRIALS)
    if sample.label_weight is None:
        return typical
    together = np.zeros(len(sample), np.intp)
    rows, squares = (tabulate(sample, together, 1, own).reshape(3, 2) for own in (None, sample.label_weight**2))
    by_zone = totals.reshape(3, 2)
    expected = expected_weights(by_zone, squares, case_weight(rows, by_zone)).reshape(6, 1)
    rarer = np.where(2 * totals @ HITS < totals @ TRIALS, HITS, TRIALS - HITS)
    visits = ratio(squares_of_people, squares.ravel() @ TRIALS)
    heaviest = (rarer * expected).max(axis=0)
    return np.where(heaviest > 0, visits * heaviest, typical)


def _weights(sample: Sample) -> Array:
    return np.ones(len(sample)) if sample.label_weight is None else sample.label_weight


def _has_both_classes(sample: Sample) -> bool:
    """A sample that cannot be corrected for verification has no weights, and so neither class."""
    return all(((sample.outcome == label) & (_weights(sample) > 0)).any() for label in (CASE, CONTROL))


def _tested(centre: float, error: float, level: float, freedom: float = math.inf) -> tuple[float, float, float]:
    """Wald's limits and p-value."""
    from scipy.special import stdtr, stdtrit

    reach = stdtrit(freedom, 0.5 + level / 2) * error
    p_value = 2 * stdtr(freedom, -abs(centre) / error) if math.isfinite(freedom) else wald_p_value(centre, error)
    return centre - reach, centre + reach, p_value


def _mcnemar(pairs: Array) -> Array:
    """Each metric's exact p-value, from the number of pairs in each cell of the first sample and of the second."""
    from scipy.special import bdtr

    only_first, only_second = (
        np.einsum("cm,cd,dm->m", HITS, own, TRIALS - HITS).astype(np.int64) for own in (pairs, pairs.T)
    )
    return np.minimum(1, 2 * bdtr(np.minimum(only_first, only_second), only_first + only_second, 0.5))
