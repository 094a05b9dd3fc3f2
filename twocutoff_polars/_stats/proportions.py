"""The 3×2 table, its metrics, and their intervals.

A table is six counts: the controls and the cases that are Negative, then Indeterminate, then Positive.
"""

from dataclasses import replace
from functools import cached_property

import numpy as np

from twocutoff_polars._runtime.arrays import Array
from twocutoff_polars._stats.inference import koopman, ratio, wilson
from twocutoff_polars._stats.sample import Sample
from twocutoff_polars._stats.variance import case_weight, expected_weights, with_one_more

NEGATIVE, GRAY, POSITIVE = range(3)
TN, FN, GRAY_CONTROL, GRAY_CASE, FP, TP = CELLS = range(6)
_CASES, _CONTROLS = [FN, GRAY_CASE, TP], [TN, GRAY_CONTROL, FP]
_DEFINITIONS = {
    "sensitivity": ([TP], [TP, FN]),
    "specificity": ([TN], [TN, FP]),
    "ppv": ([TP], [TP, FP]),
    "npv": ([TN], [TN, FN]),
    "accuracy": ([TP, TN], [TP, TN, FP, FN]),
    "rule_out_sensitivity": ([GRAY_CASE, TP], _CASES),
    "rule_in_specificity": ([GRAY_CONTROL, TN], _CONTROLS),
    "pct_indeterminate": ([GRAY_CASE, GRAY_CONTROL], CELLS),
}
METRICS = list(_DEFINITIONS)
SCALE = np.array([100.0 if name.startswith("pct_") else 1.0 for name in METRICS])
HITS, TRIALS = (np.array([np.isin(CELLS, cells[part]) for cells in _DEFINITIONS.values()]).T * 1.0 for part in (0, 1))
# Each cell as a share of its class: the two proportions whose ratio is a zone's likelihood ratio.
CELL, CLASS = np.eye(6), np.tile(np.eye(2), (3, 3))
MIXED = TRIALS[_CASES].any(axis=0) & TRIALS[_CONTROLS].any(axis=0)  # the metrics that depend on the prevalence


def cell_of(sample: Sample) -> Array:
    """Each row's cell, or 6 where the zone or the outcome is missing (-1)."""
    assert sample.zone is not None
    return 6 + (2 * sample.zone + sample.outcome - 6) * ((sample.zone | sample.outcome) >= 0)


def tabulate(sample: Sample, group: Array, groups: int, weights: Array | None = None) -> Array:
    """A table for each group, of its rows or their weights. Rows whose group is `groups` belong to none."""
    return np.bincount(group * np.intp(7) + cell_of(sample), weights, 7 * groups + 7).reshape(-1, 7)[:-1, :6]


def at_prevalence(tables: Array, prevalence: float) -> Array:
    """Each cell's share of a population with this prevalence."""
    return ratio(tables, tables @ CLASS) * np.tile([1 - prevalence, prevalence], 3)


def estimates(tables: Array, prevalence: float | None = None) -> Array:
    """One column per metric. `prevalence` reweights the classes for the metrics that depend on their mix."""
    values = ratio(tables @ HITS, tables @ TRIALS)
    if prevalence is not None:
        mix = at_prevalence(tables, prevalence)
        values[:, MIXED] = ratio(mix @ HITS, mix @ TRIALS)[:, MIXED]
    return values * SCALE


_ZONE = np.eye(3).repeat(2, axis=0)  # the cells of each zone
_CASES_IN_ZONE = _ZONE * CLASS[:, 1:2]
_GRAY_SHARE, _PPV, _NPV = map(METRICS.index, ("pct_indeterminate", "ppv", "npv"))


class Counts:
    """A proportion counts for as many independent, equal rows as its precision is worth."""

    def __init__(self, sample: Sample, group: Array, groups: int, everyone: bool = False) -> None:
        """`everyone` says that the gray zone's share is that of all rows, with an outcome or without."""
        self._sample, self._group, self._groups = sample, group, groups
        self._places = group * np.intp(7) + cell_of(sample)
        self.rows = self._summed(None)
        self.weighted = self.rows if sample.label_weight is None else self._summed(sample.label_weight)
        self._unknown = np.isnan(self.weighted).any(axis=1)  # the groups that cannot be corrected
        self._everyone = None
        if everyone:
            alike = replace(sample, outcome=np.zeros(len(sample), np.int8), p_verified=None)
            self._everyone = Counts(alike, group, groups)

    @classmethod
    def of_outcomes(cls, sample: Sample, group: Array, groups: int) -> "Counts":
        """For a sample without zones."""
        return cls(replace(sample, zone=np.zeros(len(sample), np.int8)), group, groups)

    def estimates(self, prevalence: float | None = None) -> Array:
        """One column per metric."""
        values = estimates(self.weighted, prevalence)
        if self._everyone and prevalence is None:
            values[:, _GRAY_SHARE] = np.where(self._unknown, np.nan, self._everyone.estimates()[:, _GRAY_SHARE])
        return values

    def limits(self, level: float, prevalence: float | None = None) -> Array:
        """The lower and the upper limits of `estimates`."""
        limits = np.array(wilson(*self._effective(HITS, TRIALS), level)) * SCALE
        if prevalence is not None:
            limits[:, :, MIXED] = (np.array(wilson(*self._effective_at(prevalence), level)) * SCALE)[:, :, MIXED]
            of_zones = self.probabilities(level, prevalence)[1:]
            limits[:, :, _PPV], limits[:, :, _NPV] = of_zones[:, :, POSITIVE], 1 - of_zones[::-1, :, NEGATIVE]
        elif self._everyone:
            own = self._everyone.limits(level)[:, :, _GRAY_SHARE]
            limits[:, :, _GRAY_SHARE] = np.where(self._unknown, np.nan, own)
        return limits

    def proportions(self) -> tuple[Array, Array]:
        """The metrics as shares, and the number of independent, equal rows that each is worth."""
        shares, sizes = self._effective(HITS, TRIALS)
        if self._everyone:
            sizes[:, _GRAY_SHARE] = self._everyone.proportions()[1][:, _GRAY_SHARE]
            shares = self.estimates() / SCALE
        return shares, sizes

    def probabilities(self, level: float, prevalence: float | None = None) -> Array:
        """Each zone's probability of disease, and its limits.

        At a stated prevalence they follow from the likelihood ratio. The sample's own is uncertain too.
        """
        if prevalence is not None:
            return 1 - 1 / (1 + prevalence / (1 - prevalence) * self.likelihood_ratios(level))
        share, n = self._effective(_CASES_IN_ZONE, _ZONE)
        return np.array([share, *wilson(share, n, level)])

    def likelihood_ratios(self, level: float) -> Array:
        """For each zone, the estimate and Koopman's limits."""
        share, n = self._effective(CELL, CLASS)
        cases, controls = (share[:, 1::2], n[:, 1::2]), (share[:, ::2], n[:, ::2])
        estimate = ratio(cases[0], controls[0])
        return np.where(np.isnan(estimate), np.nan, [estimate, *koopman(*cases, *controls, level)])

    def smaller_class(self) -> Array:
        """The number of cases or of controls, whichever is less, counting a subject once."""
        if self._sample.subject is None:
            return (self.rows @ CLASS[:, :2]).min(axis=1)
        return self._over_people(self._people[1] @ CLASS[:, :2] > 0).min(axis=1)

    def _summed(self, weights: Array | None) -> Array:
        return np.bincount(self._places, weights, 7 * self._groups + 7).reshape(-1, 7)[:-1, :6]

    @cached_property
    def _squares(self) -> Array:
        weight = self._sample.label_weight
        return self.rows if weight is None else self._summed(weight * weight)

    def _effective(self, hits: Array, trials: Array) -> tuple[Array, Array]:
        """The proportions, and their effective sample sizes."""
        n = self.weighted @ trials
        share = ratio(self.weighted @ hits, n)
        if self._sample.label_weight is None and self._sample.subject is None:
            return share, n
        cost = 1 if self._sample.subject is None else self._design_effect(share, hits, trials)
        return share, ratio(n, self._weight_of_a_row(share, hits, trials) * cost)

    def _weight_of_a_row(self, share: Array, hits: Array, trials: Array) -> Array:
        """The rarer of hits and misses decide the variance, so their weight counts most."""
        if self._sample.label_weight is None:
            return 1
        rows, totals, squares = (table.reshape(-1, 3, 2) for table in (self.rows, self.weighted, self._squares))
        expected = expected_weights(totals, squares, case_weight(rows, totals))
        totals, squares = (table.reshape(-1, 6) for table in with_one_more(totals, squares, expected))
        usual = ratio(squares @ trials, totals @ trials)
        of_hits, of_misses = (ratio(squares @ cells, totals @ cells) for cells in (hits, trials - hits))
        of_hits, of_misses = (np.where(np.isnan(own), usual, own) for own in (of_hits, of_misses))
        return (1 - share) * of_hits + share * of_misses

    @cached_property
    def _people(self) -> tuple[Array, Array]:
        """Each subject's group, and their own table."""
        sample = self._sample
        assert sample.subject is not None
        base = int(sample.subject.max(initial=0)) + 1
        keys, person = np.unique(self._group * np.int64(base) + sample.subject, return_inverse=True)
        kept = keys // base < self._groups
        return keys[kept] // base, tabulate(sample, person, len(keys), sample.label_weight)[kept].astype(float)

    def _over_people(self, values: Array) -> Array:
        return np.column_stack([np.bincount(self._people[0], column, self._groups) for column in values.T])

    def _design_effect(self, share: Array, hits: Array, trials: Array) -> Array:
        """By how much repeat visits multiply the variance."""
        errors = hits - share[:, None, :] * trials  # of a row in each cell
        independent = np.einsum("gc,gcm->gm", self._squares, errors**2)
        group, tables = self._people
        own = tables @ trials
        if_alike = self._over_people(own**2)
        worst = ratio(if_alike, self._squares @ trials)
        # The variance that a bootstrap of subjects converges to, against that of independent rows.
        estimated = np.maximum(ratio(self._over_people((tables @ hits - share[group] * own) ** 2), independent), 1)
        # Few events say little about how alike visits are, so the estimate leans on the worst case, wholly alike.
        events = np.minimum(share, 1 - share) * ratio((self.weighted @ trials) ** 2, if_alike)
        trust = events / (events + 2)
        return np.where((events > 0) & (self._over_people(own > 0) > 1), trust * estimated + (1 - trust) * worst, worst)

    def _effective_at(self, prevalence: float) -> tuple[Array, Array]:
        """As `_effective`, where the classes are mixed in a stated proportion and only their shares are uncertain."""
        mix, (within, n) = at_prevalence(self.weighted, prevalence), self._effective(CELL, CLASS)
        share = ratio(mix @ HITS, mix @ TRIALS)
        padded = (within * n + 0.5) / (n + 1.5)  # so that an empty cell has a variance
        padded = at_prevalence(padded, prevalence)
        size, centre = padded @ TRIALS, ratio(padded @ HITS, padded @ TRIALS)
        errors, classes = HITS - centre[:, None, :] * TRIALS, padded @ CLASS
        errors = errors - np.einsum("gc,cd,gcm->gdm", ratio(padded, classes), CLASS, errors)
        variance = ratio(np.einsum("gc,gcm->gm", ratio(padded * classes, n), errors**2), size**2)
        return share, ratio(centre * (1 - centre), variance)
