"""Differences between two samples, which may hold the same people, other people, or some of each."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
lazy from scipy.special import bdtr

from twocutoff_polars._runtime.arrays import Floats, Integers, Mask
from twocutoff_polars._stats.inference import ratio, wald
from twocutoff_polars._stats.proportions import GRAY_SHARE, HITS, METRICS, SCALE, TRIALS, Counts, tabulate
from twocutoff_polars._stats.roc import auc_influence, unseen_variance
from twocutoff_polars._stats.sample import CASE, CONTROL, UNLABELLED, Sample
from twocutoff_polars._stats.values import sums_by
from twocutoff_polars._stats.variance import design_effect, effective_size, people_with, pseudo_weights

# Unpaired DeLong holds unless one sample is this many times the other, and in the lesser, the smaller class times
# the AUC's distance from 1 is under this number. They serve "one in five" in benchmarks/comparison_study.py.
_UNBALANCED, _DELONG_ERRORS = 1.5, 6
# Whatever the zones, these metrics count among the same rows, so McNemar's test applies.
_OF_FIXED_ROWS = [*map(METRICS.index, ("rule_out_sensitivity", "rule_in_specificity")), GRAY_SHARE]


class Difference(NamedTuple):
    n: int  # rows with an outcome
    value: float = math.nan
    lower: float = math.nan
    upper: float = math.nan
    p_value: float = math.nan


@dataclass(frozen=True)
class Contrast:
    """The first sample minus the second. Variances are sandwich estimates, clustered by person across both."""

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
            unseen = [unseen_variance(*own.classes).item() for own in both._samples]
            parts = _floored_variances(observed, (a, b), people[:, :2]) + unseen
            variance += (parts - observed).sum()
            if parts.any():
                freedom = float(ratio(parts.sum() ** 2, ratio(parts**2, people[:, 2] - 1).sum()))
        return Difference(both._rows, a - b, *wald(a - b, math.sqrt(variance), level, freedom))

    def metrics(self, level: float, everyone: bool) -> list[Difference]:
        """In the order of METRICS. `everyone` says that the gray zone's share is that of all rows, verified or not."""
        assert self.first.zone is not None
        assert self.second.zone is not None
        zoned = self._keeping(self.first.zone >= 0, self.second.zone >= 0)
        found = zoned._keeping(*(sample.outcome != UNLABELLED for sample in zoned._samples))._proportions(level)
        if everyone and not math.isnan(found[GRAY_SHARE].value):
            first, second = (own.as_one_class() for own in zoned._samples)
            found[GRAY_SHARE] = replace(self, first=first, second=second)._proportions(level)[GRAY_SHARE]
        return found

    @cached_property
    def fewest(self) -> int:
        """The number of people in the smallest class of either sample."""
        return min(people_with(sample, label) for sample in self._samples for label in (CASE, CONTROL))

    def _proportions(self, level: float) -> list[Difference]:
        """Each side counts one more hit and one more miss, so that agreement does not give an interval of no width.

        For independent, equal rows that is close to Agresti and Caffo's interval, and for pairs to Bonett and Price's.
        """
        people, count = self._people
        tables = [
            tabulate(own, person, count, own.label_weight_or_ones())
            for own, person in zip(self._samples, people, strict=True)
        ]
        first, second = map(_Proportions.of, self._samples, tables, strict=True)
        shared = tables[0].T @ tables[1]
        covariance = np.einsum("cm,cd,dm->m", first.errors, shared, second.errors)
        errors = np.sqrt(first.variance + second.variance - 2 * covariance)
        values = first.share - second.share
        lower, upper, p_values = np.array(
            [wald(centre, error, level) for centre, error in zip(first.padded - second.padded, errors, strict=True)]
        ).T
        if self.paired and self.first.subject is None and all(own.label_weight is None for own in self._samples):
            p_values[_OF_FIXED_ROWS] = _mcnemar(shared)[_OF_FIXED_ROWS]
        p_values[values * (first.padded - second.padded) <= 0] = 1  # the padding alone is no evidence
        scaled = np.array([values, np.minimum(lower, values), np.maximum(upper, values)]).clip(-1, 1) * SCALE
        p_values[np.isnan(values)] = np.nan
        return [Difference(self._rows, *own) for own in zip(*scaled, p_values, strict=True)]

    @property
    def _samples(self) -> tuple[Sample, Sample]:
        return self.first, self.second

    @property
    def _rows(self) -> int:
        return len(self.first) if self.paired else len(self.first) + len(self.second)

    def _keeping(self, of_first: Mask, of_second: Mask) -> Self:
        """The marked rows. A pair needs both."""
        if of_first.all() and of_second.all():
            return self
        if self.paired:
            of_first = of_second = of_first & of_second
        return replace(self, first=self.first.take(of_first), second=self.second.take(of_second))

    @cached_property
    def _people(self) -> tuple[list[Integers], int]:
        """For each sample, its rows' people, numbered from 0 across both; and how many there are."""
        person = np.arange(self._rows)
        if self.first.subject is not None and self.second.subject is not None:
            subjects = [self.first.subject] if self.paired else [self.first.subject, self.second.subject]
            person = np.unique(np.concatenate(subjects), return_inverse=True)[1]
        return [person, person] if self.paired else np.split(person, [len(self.first)]), int(person.max(initial=-1)) + 1

    def _of_people(self, values: Floats | Mask, side: int) -> Floats:
        people, count = self._people
        return sums_by(people[side], values, count)

    def _effective_people(self) -> Floats:
        """For each sample, the effective numbers of its cases, its controls and all its people."""
        sizes = []
        for side, own in enumerate(self._samples):
            cases, controls = (
                self._of_people(own.label_weight_or_ones() * (own.outcome == of), side) for of in (CASE, CONTROL)
            )
            sizes.append([effective_size(part) for part in (cases, controls, cases + controls)])
        return np.array(sizes)


@dataclass(frozen=True)
class _Proportions:
    """One sample's metrics, as shares. The last axis of each field runs over METRICS."""

    share: Floats
    padded: Floats  # with one more hit and one more miss
    errors: Floats  # what a unit of weight in each cell adds to `padded`
    variance: Floats

    @classmethod
    def of(cls, sample: Sample, people: Floats) -> Self:
        """`people` has each person's own table of weights."""
        products = people.T @ people
        totals = np.einsum("pc->c", people)
        hits, trials = totals @ HITS, totals @ TRIALS
        together = np.zeros(len(sample), np.intp)
        pseudo, doubt = _pseudo_weight(sample, together, totals), np.ones(len(METRICS))
        if sample.subject is not None:  # the sandwich has the observed design effect, and few subjects may hide more
            observed, worst, events = (own[0] for own in Counts(sample, together, 1).clustering())
            effect = design_effect(observed, worst, events)
            pseudo, doubt = pseudo * effect, effect / np.fmax(observed, 1)
        size = trials + 2 * pseudo
        padded = ratio(hits + pseudo, size)
        errors = ratio(HITS - padded * TRIALS, size) * np.sqrt(np.maximum(doubt, 1))
        variance = np.einsum("cm,cd,dm->m", errors, products, errors) + ratio(pseudo, size) ** 2
        return cls(ratio(hits, trials), padded, errors, variance)


def _pseudo_weight(sample: Sample, together: Integers, totals: Floats) -> Floats:
    """For each metric: the expected weight of a row with the rarer of its two results, or else of any row."""
    if sample.label_weight is None:
        return ratio(totals @ TRIALS, totals @ TRIALS)
    rows, squares = (tabulate(sample, together, 1, own)[0] for own in (None, sample.label_weight**2))
    expected = pseudo_weights(rows, totals, squares)[:, None]
    rarer = np.where(2 * totals @ HITS < totals @ TRIALS, HITS, TRIALS - HITS)
    heaviest = (rarer * expected).max(axis=0)
    return np.where(heaviest > 0, heaviest, ratio(squares @ TRIALS, totals @ TRIALS))


def _has_both_classes(sample: Sample) -> bool:
    """A sample that cannot be corrected for verification has no weights, and so neither class."""
    return all(((sample.outcome == label) & (sample.label_weight_or_ones() > 0)).any() for label in (CASE, CONTROL))


def _mcnemar(pairs: Floats) -> Floats:
    """Each metric's exact p-value, from the number of pairs in each cell of the first sample and of the second."""
    only_first, only_second = (
        np.einsum("cm,cd,dm->m", HITS, own, TRIALS - HITS).astype(np.int64) for own in (pairs, pairs.T)
    )
    one_sided: Floats = bdtr(np.minimum(only_first, only_second), only_first + only_second, 0.5)
    return np.minimum(1, 2 * one_sided)


def _floored_variances(variances: Floats, areas: tuple[float, float], classes: Floats) -> Floats:
    """Two AUCs' variances. `classes` has each sample's numbers of cases and of controls.

    A small sample with a high AUC by luck also has a low variance. Two samples of a size make up for each other, but
    beside a much larger one, its variance must be at least what that one's would be at its size.
    """
    coarseness = (1 / classes).sum(axis=1)
    large, small = np.argsort(coarseness)
    times, errors = coarseness[small] / coarseness[large], classes[small].min() * min(areas[large], 1 - areas[large])
    floored = variances.copy()
    if times > _UNBALANCED and errors < _DELONG_ERRORS:
        floored[small] = np.maximum(variances[small], times * variances[large])
    return floored
