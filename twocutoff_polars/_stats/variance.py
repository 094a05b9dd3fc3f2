"""Variances under weights and repeat visits: effective sample sizes, design effects and sandwich estimates.

Subjects are independent, and their rows need not be. Probabilities of verification are taken as known, which errs on
the wide side.

A 95% sensitivity rests on a few missed cases. Where such rows have large weights, a study often draws none of them, and
its own weights then understate the variance. So each variance counts one pseudo-observation, with the weight that such
a row is expected to have.
"""

import math
from dataclasses import dataclass

import numpy as np

from twocutoff_polars._runtime.arrays import Array, Floats, Integers, Mask
from twocutoff_polars._stats.inference import ratio
from twocutoff_polars._stats.ranked import Ranked, Segments
from twocutoff_polars._stats.sample import Sample
from twocutoff_polars._stats.values import sums_by


def effective_size(weights: Floats) -> float:
    """Kish's effective sample size: the number of equal rows whose mean is as precise. 0 if nothing has weight."""
    squares = float((weights * weights).sum())
    return float(weights.sum()) ** 2 / squares if squares else 0.0


def scaled_to_effective_size(weights: Floats) -> Floats:
    """The weights, scaled so that they add up to their effective sample size."""
    squares = float((weights * weights).sum())
    return weights * (float(weights.sum()) / squares) if squares else weights


def effective_rows(own: Ranked) -> Floats:
    """The effective sample size of each group's class, with its rows taken as independent."""
    if own.weights is None:
        return own.totals
    totals, squares = (own.groups.reduce(np.add, own.weights**power, 0.0) for power in (1, 2))
    sizes: Floats = totals**2 / np.where(squares > 0, squares, 1)
    return sizes


def mean_and_sd(values: Floats, weights: Floats) -> tuple[float, float]:
    """With equal weights, the SD is the usual one, of n − 1 degrees of freedom."""
    mean = np.average(values, weights=weights)
    variance = np.average((values - mean) ** 2, weights=weights) / (1 - 1 / effective_size(weights))
    return float(mean), math.sqrt(variance)


def worst_design_effect(rows: int, people: int) -> float:
    """The design effect if a subject's visits are wholly alike: the mean number of visits."""
    return max(rows / people, 1)


def design_effect(observed: Floats, worst: Floats, events: Floats) -> Floats:
    """The observed design effect, shrunk towards the `worst`, since few events say little about how alike visits are.

    `events` is the effective number of subjects who have the rarer result, and the worst case counts as two more. That
    serves the repeat visits of benchmarks/coverage_study.py. The mean is geometric, so that the worst case of large
    clusters, which may be hundreds, does not swamp what many of them show.
    """
    trust = np.where(events > 0, events / (events + 2), 0)
    effect: Floats = np.fmax(observed, 1) ** trust * worst ** (1 - trust)
    return effect


def design_effect_of(sample: Sample, rows: Mask, shares: Floats | Mask, observed: float | None = None) -> float:
    """That of the weighted mean, over these rows, of something between 0 and 1. `observed` replaces that mean's own."""
    if sample.subject is None or not (rows := rows & (sample.label_weight_or_ones() > 0)).any():
        return 1
    weights, one_group = sample.label_weight_or_ones()[rows], Segments.whole(int(rows.sum()))
    own, worst, events = _clustering(one_group, sample.subject[rows], weights, shares[rows])
    return round(design_effect(own if observed is None else np.array([observed]), worst, events).item(), 9)


def design_effect_at(cases: Ranked, cutoffs: Floats) -> Floats:
    """For each group, that of the share of a class that lies up to its cutoff. No group may be empty."""
    if cases.subjects is None:
        return np.ones(len(cases.groups))
    weights = np.ones(len(cases)) if cases.weights is None else cases.weights
    beyond = cases.values <= cases.groups.on_rows(cutoffs)
    return design_effect(*_clustering(cases.groups, cases.subjects, weights, beyond)).round(9)


def _clustering(groups: Segments, subject: Integers, weights: Floats, shares: Floats | Mask) -> Floats:
    """What `design_effect` takes, for each group's weighted mean of something between 0 and 1."""
    group = np.arange(len(groups)).repeat(groups.sizes)
    keys, person = np.unique(subject * len(groups) + group, return_inverse=True)
    group_of_person = keys % len(groups)

    def squares_of_people(values: Floats) -> Floats:
        return sums_by(group_of_person, sums_by(person, values) ** 2)

    def inflation(values: Floats) -> Floats:
        return ratio(squares_of_people(values), sums_by(group, values**2))

    mean = (sums_by(group, weights * shares) / sums_by(group, weights))[group]
    rarer = weights * np.where(mean < 0.5, shares, 1 - shares)
    events = np.nan_to_num(ratio(sums_by(group, rarer) ** 2, squares_of_people(rarer)))
    several_people = np.bincount(group_of_person) > 1
    return np.array([inflation(weights * (shares - mean)), inflation(weights), events * several_people])


def people_with(sample: Sample, label: int) -> int:
    """How many people have this outcome in a row that has weight."""
    return Subjects.of(sample.subject).count((sample.outcome == label) & (sample.label_weight_or_ones() != 0))


@dataclass(frozen=True)
class Subjects:
    """The clusters of a sandwich estimate."""

    of_rows: Integers | None  # each row's subject, numbered from 0; None means that each row is its own

    @classmethod
    def of(cls, subject: Integers | None) -> Subjects:
        return cls(None if subject is None else np.unique(subject, return_inverse=True)[1])

    def sums(self, values: Floats) -> Floats:
        """For each subject, the sum over their rows."""
        return values if self.of_rows is None else sums_by(self.of_rows, values)

    def count(self, rows: Mask) -> int:
        """How many subjects have one of these rows."""
        return int(np.count_nonzero(rows if self.of_rows is None else np.bincount(self.of_rows[rows])))

    def variance(self, influence: Floats) -> float:
        """The sandwich variance of an estimate on which the rows have these influences."""
        return float(np.square(self.sums(influence)).sum())

    def inflation(self, influence: Floats) -> float:
        """That variance, over the one of independent rows."""
        return float(ratio(self.variance(influence), np.square(influence).sum()))

    def degrees_of_freedom(self, influence: Floats) -> float:
        """Satterthwaite's, for that variance: the effective number of the subjects who contribute to it."""
        return effective_size(np.square(self.sums(influence)))


@dataclass(frozen=True)
class Tails:
    """The weights of the rows below a cutoff. Every group has both classes."""

    cases: Ranked
    controls: Ranked
    of_a_case: Floats  # see `_case_weight`

    @classmethod
    def of(cls, cases: Ranked, controls: Ranked) -> Tails:
        # Five strata remove most of the confounding by a continuous variable, as Cochran showed.
        quintiles = [np.full((1, len(cases.groups)), np.inf)]
        for own in (cases, controls):
            places = np.arange(5)[:, None] * -(-own.sizes // 5)
            quintiles.append(np.where(places < own.sizes, own.at(np.minimum(places, own.sizes - 1)), np.inf))
        edges = np.sort(np.vstack(quintiles), axis=0)
        rows = np.array([own.count_below(edges) for own in (controls, cases)])
        totals = np.array([controls.mass(rows[0]), cases.mass(rows[1])])
        return cls(cases, controls, _case_weight(np.diff(rows, axis=1).T, np.diff(totals, axis=1).T))

    def mirrored(self) -> Tails:
        """For the rule-in side, where controls take the place of cases."""
        return Tails(self.controls.mirrored(), self.cases.mirrored(), 1 / self.of_a_case)

    def below(self, cutoffs: Floats) -> tuple[Floats, Floats, Floats]:
        """For each cutoff, as (controls, cases): the rows' weight, its squares, and a pseudo-observation's weight."""
        counted = [(own, own.count_below(cutoffs)) for own in (self.controls, self.cases)]
        totals = np.array([own.mass(count) for own, count in counted], float).T
        squares = np.array([own.squares(count) for own, count in counted], float).T
        return totals, squares, _expected_weights(totals, squares, self.of_a_case)


def pseudo_weights(rows: Floats, totals: Floats, squares: Floats) -> Floats:
    """The weight of a pseudo-observation in each cell of 3×2 tables, given as the sums of 1, w and w² in six cells."""
    shape = rows.shape
    rows, totals, squares = (table.reshape(-1, 3, 2) for table in (rows, totals, squares))
    return _expected_weights(totals, squares, _case_weight(rows, totals)[:, None]).reshape(shape)


def with_pseudo_observation(totals: Floats, squares: Floats, weight: Floats) -> tuple[Floats, Floats]:
    """The sums of the weights and of their squares, with one more row of this weight."""
    return totals + weight, squares + weight**2


def _case_weight(rows: Array, totals: Floats) -> Floats:
    """The ratio of a case's weight to a control's at the same marker value, pooled as by Mantel and Haenszel.

    The last two axes of the rows' numbers and total weights are ranges of the marker, and (controls, cases).
    """
    crossed = (totals * rows[..., ::-1] / np.maximum(rows.sum(axis=-1, keepdims=True), 1)).sum(axis=-2)
    apart = totals.sum(axis=-2) * rows.sum(axis=-2)[..., ::-1]  # for classes that share no range
    crossed = np.where(crossed.all(axis=-1, keepdims=True), crossed, apart)
    return np.where(crossed.all(axis=-1), ratio(crossed[..., 1], crossed[..., 0]), 1)


def _expected_weights(totals: Floats, squares: Floats, of_a_case: Floats) -> Floats:
    """The weight that a control and a case would have in each range, judging by both classes there. 0 without rows."""
    size = totals[..., 0] + totals[..., 1] / of_a_case
    of_a_control = (squares[..., 0] + squares[..., 1] / of_a_case**2) / np.where(size > 0, size, 1)
    return np.stack([of_a_control, of_a_control * of_a_case], axis=-1)
