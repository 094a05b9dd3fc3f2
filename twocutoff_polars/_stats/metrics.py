"""Metrics of the 3×2 table, and their intervals.

A table is six counts: the controls and the cases that are Negative, then Indeterminate, then Positive.
"""

from dataclasses import replace

import numpy as np

from twocutoff_polars._runtime.arrays import Array
from twocutoff_polars._stats.inference import koopman, ratio, wilson
from twocutoff_polars._stats.sample import Sample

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
_CELL, _CLASS = np.eye(6), np.tile(np.eye(2), (3, 3))


def cell_of(sample: Sample) -> Array:
    """Each row's cell, or 6 where the zone or the outcome is missing (-1)."""
    assert sample.zone is not None
    return 6 + (2 * sample.zone + sample.outcome - 6) * ((sample.zone | sample.outcome) >= 0)


def tabulate(sample: Sample, group: Array, groups: int) -> Array:
    """A table for each group. Rows whose group is `groups` belong to none."""
    return np.bincount(group * np.intp(7) + cell_of(sample), minlength=7 * groups + 7).reshape(-1, 7)[:-1, :6]


def estimates(tables: Array, prevalence: float | None = None) -> Array:
    """One column per metric. `prevalence` reweights the classes for the metrics that depend on their mix."""
    values = ratio(tables @ HITS, tables @ TRIALS)
    if prevalence is not None:
        mix = ratio(tables, tables @ _CLASS) * np.tile([1 - prevalence, prevalence], 3)
        mixed = TRIALS[_CASES].any(axis=0) & TRIALS[_CONTROLS].any(axis=0)
        values[:, mixed] = ratio(mix @ HITS, mix @ TRIALS)[:, mixed]
    return values * SCALE


class Counts:
    """Each group's table. With repeat visits, a proportion counts for as many rows as its precision is worth."""

    def __init__(self, sample: Sample, group: Array, groups: int) -> None:
        self.counts, subject = tabulate(sample, group, groups), sample.subject
        self._people: tuple[Array, Array] | None = None
        if subject is not None and len(subject):
            base = int(subject.max()) + 1
            keys, person = np.unique(group * np.int64(base) + subject, return_inverse=True)
            kept = keys // base < groups
            self._people = keys[kept] // base, tabulate(sample, person, len(keys))[kept].astype(float)

    @classmethod
    def of_outcomes(cls, sample: Sample, group: Array, groups: int) -> "Counts":
        """For a sample without zones."""
        return cls(replace(sample, zone=np.zeros(len(sample), np.int8)), group, groups)

    def smaller_class(self) -> Array:
        """The number of cases or of controls, whichever is less, counting a subject once."""
        if self._people is None:
            return (self.counts @ _CLASS[:, :2]).min(axis=1)
        group, tables = self._people
        return np.minimum(*(np.bincount(group, seen, len(self.counts)) for seen in (tables @ _CLASS[:, :2] > 0).T))

    def worth(self, hits: Array = HITS, trials: Array = TRIALS) -> tuple[Array, Array]:
        """The proportions, and their effective sample sizes."""
        n = self.counts @ trials
        share = ratio(self.counts @ hits, n)
        if self._people is None:
            return share, n
        group, tables = self._people

        def summed(values: Array) -> Array:
            return np.column_stack([np.bincount(group, column, len(n)) for column in values.T])

        own = tables @ trials
        people, alike = summed(own > 0), ratio(n**2, summed(own**2))
        # The variance that a bootstrap of subjects converges to, against that of independent rows.
        variance = ratio(summed((tables @ hits - share[group] * own) ** 2), n**2)
        estimated = np.minimum(ratio(share * (1 - share), variance), n)
        # Few events say little about how alike visits are, so the estimate leans on the worst case, wholly alike.
        events = np.minimum(share, 1 - share) * alike
        trust = events / (events + 2)
        return share, np.where(
            (events > 0) & (people > 1), 1 / (ratio(trust, estimated) + ratio(1 - trust, alike)), alike
        )

    def prevalence(self) -> tuple[Array, Array]:
        """Each group's share of cases, and its effective sample size."""
        share, n = self.worth(_CLASS[:, 1:2], np.ones((6, 1)))
        return share[:, 0], n[:, 0]

    def wilson(self, level: float) -> tuple[Array, Array]:
        lower, upper = wilson(*self.worth(), level)
        return lower * SCALE, upper * SCALE

    def likelihood_ratios(self, level: float) -> tuple[Array, Array, Array]:
        """For each zone, the estimate and Koopman's limits."""
        share, n = self.worth(_CELL, _CLASS)
        cases, controls = (share[:, 1::2], n[:, 1::2]), (share[:, ::2], n[:, ::2])
        estimate, (lower, upper) = ratio(cases[0], controls[0]), koopman(*cases, *controls, level)
        return estimate, np.where(np.isnan(estimate), np.nan, lower), np.where(np.isnan(estimate), np.nan, upper)


def metric_influence(sample: Sample, name: str) -> tuple[float, Array]:
    """A metric, and each row's share of its error."""
    cell, column = cell_of(sample), METRICS.index(name)
    hits, trials = HITS[cell, column], TRIALS[cell, column]
    share = ratio(hits.sum(), trials.sum())
    return float(share * SCALE[column]), ratio(hits - share * trials, trials.sum()) * SCALE[column]
