"""Metrics of the 3×2 table, and their intervals.

A table is six counts: the controls and the cases that are Negative, then Indeterminate, then Positive.
"""

from functools import reduce

import numpy as np

from twocutoff_polars._numeric.backend import Array, each_block
from twocutoff_polars._numeric.roc import z_score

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


def ratio(top: Array, bottom: Array) -> Array:
    """Division that gives NaN for 0/0 without a warning."""
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.divide(top, bottom)


def cell_of(zone: Array, outcome: Array) -> Array:
    """Each row's cell, or 6 where the zone or the outcome is missing (-1)."""
    return 6 + (2 * zone + outcome - 6) * ((zone | outcome) >= 0)


def tabulate(zone: Array, outcome: Array, group: Array, groups: int) -> Array:
    """A table for each group. Rows whose group is `groups` belong to none."""

    def of_block(rows: slice) -> Array:
        return np.bincount(group[rows] * np.intp(7) + cell_of(zone[rows], outcome[rows]), minlength=7 * groups + 7)

    counts = of_block(slice(None)) if groups > len(zone) // 100 else reduce(np.add, each_block(of_block, len(zone)))
    return counts.reshape(-1, 7)[:-1, :6]


def estimates(tables: Array, prevalence: float | None = None) -> Array:
    """One column per metric. `prevalence` reweights the classes for the metrics that depend on their mix."""
    values = ratio(tables @ HITS, tables @ TRIALS)
    if prevalence is not None:
        mix = ratio(tables, tables @ _CLASS) * np.tile([1 - prevalence, prevalence], 3)
        mixed = TRIALS[_CASES].any(axis=0) & TRIALS[_CONTROLS].any(axis=0)
        values[:, mixed] = ratio(mix @ HITS, mix @ TRIALS)[:, mixed]
    return values * SCALE


class Tables:
    """Each group's table. With repeat visits, a proportion counts for as many rows as its precision is worth."""

    def __init__(self, zone: Array, outcome: Array, group: Array, groups: int, subject: Array | None) -> None:
        self.counts = tabulate(zone, outcome, group, groups)
        self._people: tuple[Array, Array] | None = None
        if subject is not None and len(subject):
            base = int(subject.max()) + 1
            keys, person = np.unique(group * np.int64(base) + subject, return_inverse=True)
            kept = keys // base < groups
            self._people = keys[kept] // base, tabulate(zone, outcome, person, len(keys))[kept].astype(float)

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

    def wilson(self, level: float) -> tuple[Array, Array]:
        lower, upper = wilson(*self.worth(), level)
        return lower * SCALE, upper * SCALE

    def likelihood_ratios(self, level: float) -> tuple[Array, Array, Array]:
        """For each zone, the estimate and Koopman's limits."""
        share, n = self.worth(_CELL, _CLASS)
        cases, controls = (share[:, 1::2], n[:, 1::2]), (share[:, ::2], n[:, ::2])
        estimate, z = ratio(cases[0], controls[0]), z_score(level)
        lower, upper = _koopman_lower(*cases, *controls, z), ratio(1, _koopman_lower(*controls, *cases, z))
        return estimate, np.where(np.isnan(estimate), np.nan, lower), np.where(np.isnan(estimate), np.nan, upper)


def wilson(share: Array, n: Array, level: float) -> tuple[Array, Array]:
    from statsmodels.stats.proportion import proportion_confint

    with np.errstate(divide="ignore", invalid="ignore"):
        lower, upper = proportion_confint(share * n, n, alpha=1 - level, method="wilson")
    return np.where(share == 0, 0, lower), np.where(share == 1, 1, upper)


def _koopman_lower(p1: Array, n1: Array, p0: Array, n0: Array, z: float) -> Array:
    """The lower score limit of p1/p0, by bisection, which unlike the closed form survives empty and full cells."""
    low, high = np.full(p1.shape, -50.0), np.full(p1.shape, 50.0)
    for _ in range(50):
        theta = np.exp(middle := (low + high) / 2)
        b, events = theta * (n1 + p0 * n0) + p1 * n1 + n0, p1 * n1 + p0 * n0
        null0 = ratio(2 * events, b + np.sqrt(np.maximum(b * b - 4 * theta * (n1 + n0) * events, 0)))
        variance = ratio(theta * null0 * (1 - theta * null0), n1) + ratio(theta**2 * null0 * (1 - null0), n0)
        rejected = p1 - theta * p0 > z * np.sqrt(np.maximum(variance, 0))
        low, high = np.where(rejected, middle, low), np.where(rejected, high, middle)
    return np.where(p1 > 0, np.exp(low), 0.0)


def metric_influence(cell: Array, name: str) -> tuple[float, Array]:
    """A metric, and each row's share of its error."""
    column = METRICS.index(name)
    hits, trials = HITS[cell, column], TRIALS[cell, column]
    share = ratio(hits.sum(), trials.sum())
    return float(share * SCALE[column]), ratio(hits - share * trials, trials.sum()) * SCALE[column]


def net_benefit(cases: Array, controls: Array, thresholds: Array) -> tuple[Array, Array]:
    """The net benefit of treating risks at or above each threshold, and that of treating everyone."""
    n, odds = len(cases) + len(controls), thresholds / (1 - thresholds)
    hits, alarms = (len(risks) - np.searchsorted(np.sort(risks), thresholds) for risks in (cases, controls))
    return ratio(hits - alarms * odds, n), ratio(len(cases) - len(controls) * odds, n)
