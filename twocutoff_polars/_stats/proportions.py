"""The 3×2 table, its metrics, and their intervals.

A table is six counts: the controls and the cases that are Negative, then Indeterminate, then Positive.
"""

from dataclasses import replace
from functools import cached_property

import numpy as np

from twocutoff_polars._runtime.arrays import Floats, Integers, Mask
from twocutoff_polars._stats.inference import koopman, ratio, wilson
from twocutoff_polars._stats.sample import Sample
from twocutoff_polars._stats.values import sums_by
from twocutoff_polars._stats.variance import design_effect, pseudo_weights, with_pseudo_observation

NEGATIVE, GRAY, POSITIVE = range(3)
_TN, _FN, _GRAY_CONTROL, _GRAY_CASE, _FP, _TP = _CELLS = range(6)
_CASES, _CONTROLS = [_FN, _GRAY_CASE, _TP], [_TN, _GRAY_CONTROL, _FP]
_DEFINITIONS = {
    "rule_out_sensitivity": ([_GRAY_CASE, _TP], _CASES),
    "rule_in_specificity": ([_GRAY_CONTROL, _TN], _CONTROLS),
    "pct_indeterminate": ([_GRAY_CASE, _GRAY_CONTROL], _CELLS),
    "sensitivity": ([_TP], [_TP, _FN]),
    "specificity": ([_TN], [_TN, _FP]),
    "ppv": ([_TP], [_TP, _FP]),
    "npv": ([_TN], [_TN, _FN]),
    "accuracy": ([_TP, _TN], [_TP, _TN, _FP, _FN]),
}
METRICS = list(_DEFINITIONS)
PROMISED, OF_THE_DECIDED = METRICS[:3], METRICS[3:]  # the latter leave the gray zone out
SCALE: Floats = np.array([100.0 if name.startswith("pct_") else 1.0 for name in METRICS])
GRAY_SHARE, _PPV, _NPV = map(METRICS.index, ("pct_indeterminate", "ppv", "npv"))
# A row for each cell and a column for each metric: 1 where the cell counts in the numerator, or in the denominator.
HITS: Floats = np.array([np.isin(_CELLS, hits) for hits, _ in _DEFINITIONS.values()], float).T
TRIALS: Floats = np.array([np.isin(_CELLS, trials) for _, trials in _DEFINITIONS.values()], float).T
# Each cell as a share of its class: the two proportions whose ratio is a zone's likelihood ratio.
_CELL: Floats = np.eye(6)
_CLASS: Floats = np.tile(np.eye(2), (3, 3))
_MIXED = TRIALS[_CASES].any(axis=0) & TRIALS[_CONTROLS].any(axis=0)  # the metrics that depend on the prevalence
_ZONE = np.eye(3).repeat(2, axis=0)  # the cells of each zone
_CASES_IN_ZONE = _ZONE * _CLASS[:, 1:2]


def tabulate(sample: Sample, group: Integers, groups: int, weights: Floats | None = None) -> Floats:
    """A table for each group, of its rows or their weights. Rows whose group is `groups` belong to none."""
    return sums_by(group * np.intp(7) + _cell_of(sample), weights, 7 * groups + 7).reshape(-1, 7)[:-1, :6]


def estimates(tables: Floats, prevalence: float | None = None) -> Floats:
    """One column per metric. `prevalence` reweights the classes for the metrics that depend on their mix."""
    values = ratio(tables @ HITS, tables @ TRIALS)
    if prevalence is not None:
        mix = _at_prevalence(tables, prevalence)
        values[:, _MIXED] = ratio(mix @ HITS, mix @ TRIALS)[:, _MIXED]
    return values * SCALE


class Counts:
    """Each group's table. Intervals are Wilson's and Koopman's, at each proportion's effective sample size."""

    def __init__(self, sample: Sample, group: Integers, groups: int, everyone: bool = False) -> None:
        """`everyone` says that the gray zone's share is that of all rows, with an outcome or without."""
        self._sample, self._group, self._groups = sample, group, groups
        self._places = group * np.intp(7) + _cell_of(sample)
        self.weighted = self._summed(sample.label_weight)
        self.rows = (self.weighted if sample.label_weight is None else self._summed(None)).astype(np.int64)
        self._unknown = np.isnan(self.weighted).any(axis=1)  # the groups that cannot be corrected
        self._everyone = Counts(sample.as_one_class(), group, groups) if everyone else None

    @classmethod
    def of_outcomes(cls, sample: Sample, group: Integers, groups: int) -> Counts:
        """For a sample without zones."""
        return cls(replace(sample, zone=np.zeros(len(sample), np.int8)), group, groups)

    def estimates(self, prevalence: float | None = None) -> Floats:
        """One column per metric."""
        values = estimates(self.weighted, prevalence)
        if self._everyone and prevalence is None:
            values[:, GRAY_SHARE] = np.where(self._unknown, np.nan, self._everyone.estimates()[:, GRAY_SHARE])
        return values

    def limits(self, level: float, prevalence: float | None = None) -> Floats:
        """The lower and the upper limits of `estimates`."""
        limits: Floats = np.array(wilson(*self._effective(HITS, TRIALS), level)) * SCALE
        if prevalence is not None:
            limits[:, :, _MIXED] = (np.array(wilson(*self._effective_at(prevalence), level)) * SCALE)[:, :, _MIXED]
            of_zones = self.probabilities(level, prevalence)[1:]
            limits[:, :, _PPV], limits[:, :, _NPV] = of_zones[:, :, POSITIVE], 1 - of_zones[::-1, :, NEGATIVE]
        elif self._everyone:
            own = self._everyone.limits(level)[:, :, GRAY_SHARE]
            limits[:, :, GRAY_SHARE] = np.where(self._unknown, np.nan, own)
        return limits

    def proportions(self) -> tuple[Floats, Floats]:
        """The metrics as shares, and their effective sample sizes."""
        shares, sizes = self._effective(HITS, TRIALS)
        if self._everyone:
            sizes[:, GRAY_SHARE] = self._everyone.proportions()[1][:, GRAY_SHARE]
            shares = self.estimates() / SCALE
        return shares, sizes

    def probabilities(self, level: float, prevalence: float | None = None) -> Floats:
        """Each zone's probability of disease, and its limits.

        At a stated prevalence they follow from the likelihood ratio. The sample's own is uncertain too.
        """
        if prevalence is not None:
            return 1 - 1 / (1 + prevalence / (1 - prevalence) * self.likelihood_ratios(level))
        share, n = self._effective(_CASES_IN_ZONE, _ZONE)
        return np.array([share, *wilson(share, n, level)])

    def zone_shares(self, level: float) -> Floats:
        """Each zone's share of the table, and its limits."""
        share, n = self._effective(_ZONE, np.ones_like(_ZONE))
        return np.array([share, *wilson(share, n, level)])

    def likelihood_ratios(self, level: float) -> Floats:
        """For each zone, the estimate and Koopman's limits."""
        share, n = self._effective(_CELL, _CLASS)
        cases, controls = (share[:, 1::2], n[:, 1::2]), (share[:, ::2], n[:, ::2])
        estimate = ratio(cases[0], controls[0])
        return np.where(np.isnan(estimate), np.nan, [estimate, *koopman(*cases, *controls, level)])

    def smaller_class(self) -> Floats:
        """The number of cases or of controls, whichever is less, counting a subject once, and no row without weight."""
        if self._sample.subject is None:
            weight = self._sample.label_weight
            by_class: Floats = (self.rows if weight is None else self._summed(weight != 0)) @ _CLASS[:, :2]
        else:
            by_class = self._over_people(self._people[1] @ _CLASS[:, :2] > 0)
        smaller: Floats = by_class.min(axis=1)
        return smaller

    def _summed(self, weights: Floats | Mask | None) -> Floats:
        return sums_by(self._places, weights, 7 * self._groups + 7).reshape(-1, 7)[:-1, :6]

    @cached_property
    def _squares(self) -> Floats:
        weight = self._sample.label_weight
        return self.weighted if weight is None else self._summed(weight * weight)

    def _effective(self, hits: Floats, trials: Floats) -> tuple[Floats, Floats]:
        """The proportions, and their effective sample sizes."""
        n = self.weighted @ trials
        share = ratio(self.weighted @ hits, n)
        weight = 1 if self._sample.label_weight is None else self._typical_weight(share, hits, trials)
        effect = 1 if self._sample.subject is None else design_effect(*self.clustering(hits, trials))
        return share, ratio(n, weight * effect)

    def _typical_weight(self, share: Floats, hits: Floats, trials: Floats) -> Floats:
        """Σw²/Σw, which turns a total weight into Kish's size. The rarer of hits and misses counts most."""
        pseudo = pseudo_weights(self.rows.astype(float), self.weighted, self._squares)
        totals, squares = with_pseudo_observation(self.weighted, self._squares, pseudo)
        usual = ratio(squares @ trials, totals @ trials)
        of_hits, of_misses = (ratio(squares @ cells, totals @ cells) for cells in (hits, trials - hits))
        of_hits, of_misses = (np.where(np.isnan(own), usual, own) for own in (of_hits, of_misses))
        return (1 - share) * of_hits + share * of_misses

    @cached_property
    def _people(self) -> tuple[Integers, Floats]:
        """Each subject's group, and their own table."""
        sample = self._sample
        assert sample.subject is not None
        base = int(sample.subject.max(initial=0)) + 1
        keys, person = np.unique(self._group * np.int64(base) + sample.subject, return_inverse=True)
        kept = keys // base < self._groups
        return keys[kept] // base, tabulate(sample, person, len(keys), sample.label_weight)[kept]

    def _over_people(self, values: Floats | Mask) -> Floats:
        return np.column_stack([sums_by(self._people[0], column, self._groups) for column in values.T])

    def clustering(self, hits: Floats = HITS, trials: Floats = TRIALS) -> tuple[Floats, Floats, Floats]:
        """What `design_effect` takes, to give the factor by which repeat visits multiply each variance."""
        share = ratio(self.weighted @ hits, self.weighted @ trials)
        errors = hits - share[:, None, :] * trials  # of a row in each cell
        independent = np.einsum("gc,gcm->gm", self._squares, errors**2)
        group, tables = self._people
        own, own_hits = tables @ trials, tables @ hits
        worst = ratio(self._over_people(own**2), self._squares @ trials)
        # The variance that a bootstrap of subjects converges to, against that of independent rows.
        observed = ratio(self._over_people((own_hits - share[group] * own) ** 2), independent)
        own_misses: Floats = tables @ (trials - hits)
        rarer = np.where(share[group] < 0.5, own_hits, own_misses)
        events = ratio(self._over_people(rarer) ** 2, self._over_people(rarer**2))
        return observed, worst, np.where(self._over_people(own > 0) > 1, events, 0)

    def _effective_at(self, prevalence: float) -> tuple[Floats, Floats]:
        """As `_effective`, where the classes are mixed in a stated proportion and only their shares are uncertain."""
        mix, (within, n) = _at_prevalence(self.weighted, prevalence), self._effective(_CELL, _CLASS)
        share = ratio(mix @ HITS, mix @ TRIALS)
        padded = (within * n + 0.5) / (n + 1.5)  # Jeffreys' prior for three zones, so that an empty cell has a variance
        padded = _at_prevalence(padded, prevalence)
        size, centre = padded @ TRIALS, ratio(padded @ HITS, padded @ TRIALS)
        errors, classes = HITS - centre[:, None, :] * TRIALS, padded @ _CLASS
        errors = errors - np.einsum("gc,cd,gcm->gdm", ratio(padded, classes), _CLASS, errors)
        variance = ratio(np.einsum("gc,gcm->gm", ratio(padded * classes, n), errors**2), size**2)
        return share, ratio(centre * (1 - centre), variance)


def _cell_of(sample: Sample) -> Integers:
    """Each row's cell, or 6 where the zone or the outcome is missing (-1)."""
    assert sample.zone is not None
    cell: Integers = 6 + (2 * sample.zone + sample.outcome - 6) * ((sample.zone | sample.outcome) >= 0)
    return cell


def _at_prevalence(tables: Floats, prevalence: float) -> Floats:
    """Each cell's share of a population with this prevalence."""
    of_classes: Floats = np.tile([1 - prevalence, prevalence], 3)
    return ratio(tables, tables @ _CLASS) * of_classes
