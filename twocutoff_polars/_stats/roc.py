"""The ROC curve, the area under it with its interval, and the stratified Wilcoxon test of a marker's direction."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from twocutoff_polars._runtime.arrays import Floats, Integers, Mask
from twocutoff_polars._stats.inference import ratio, wilson, z_score
from twocutoff_polars._stats.ranked import Ranked
from twocutoff_polars._stats.sample import CASE, CONTROL, Sample, Samples
from twocutoff_polars._stats.values import distinct
from twocutoff_polars._stats.variance import (
    Subjects,
    Tails,
    design_effect_of,
    effective_rows,
    people_with,
    worst_design_effect,
)

# DeLong's interval holds with this many people in the smaller class, and this many times the distance from 0 or 1.
# They serve the AUC's coverage in benchmarks/coverage_study.py.
_DELONG_PEOPLE, _DELONG_ERRORS = 60, 3.5
_OUTLYING_Z = 4  # chance passes it in one group of 16,000


class Roc(NamedTuple):
    """From infinity, where nobody is Positive, down through each value that a case or a control has."""

    thresholds: Floats
    sensitivity: Floats  # the share of the cases at or above the threshold
    specificity: Floats  # the share of the controls below it


def roc_points(sample: Sample) -> Roc:
    """Without cases or without controls there is one point, which is NaN."""
    cases, controls = sample.classes
    if not len(cases) or not len(controls):
        return Roc(*np.full((3, 1), np.nan))
    values = distinct(np.concatenate([cases.values, controls.values, [np.inf]]))
    missed, cleared = (own.below(values)[::-1] / own.total for own in (cases, controls))
    return Roc(values[::-1], 1 - missed, cleared)


class Aucs(NamedTuple):
    """An entry for each group. Without both classes it is NaN."""

    value: Floats
    variance: Floats  # DeLong's
    cases: Floats  # the effective number
    controls: Floats
    fewest: Floats  # the effective number of people in the smaller class
    unseen: Floats  # see `unseen_variance`

    def wald(self, level: float = 0.95) -> Floats:
        reach = z_score(level) * np.sqrt(self.variance)
        return np.array([self.value - reach, self.value + reach]).clip(0, 1)

    def intervals(self, level: float = 0.95) -> Floats:
        """The lower and upper limits: DeLong's where they hold, else Wilson's, which bend away from 1."""
        area, m, n = self.value, self.cases, self.controls
        enough = (self.fewest >= _DELONG_PEOPLE) & (self.fewest * np.minimum(area, 1 - area) >= _DELONG_ERRORS)
        # A study with a high AUC by luck also has a low variance, so Newcombe's model of the variance is a floor.
        floor = ratio(1 + ((m + n) / 2 - 1) * ((1 - area) / (2 - area) + area / (1 + area)), m * n)
        padded = (area * self.fewest + 0.5) / (self.fewest + 1)
        observed = np.where((area > 0) & (area < 1), ratio(self.variance, area * (1 - area)), 0)
        size = 1 / (np.maximum(observed, floor) + self.unseen / (padded * (1 - padded)))
        delong = np.isnan(self.variance) | (enough & (self.unseen == 0))
        return np.where(delong, self.wald(level), wilson(area, size, level))


def areas(samples: Samples) -> Floats:
    """The AUCs alone."""
    found, both = np.full(len(samples), np.nan), samples.smaller_class > 0
    cases, controls = (own.only(both) for own in samples.classes)
    found[both] = cases.means(controls.placements(cases))
    return found


def aucs_of(samples: Samples) -> Aucs:
    """The AUCs with DeLong's variance, in which a subject's rows are one cluster."""
    found = np.zeros((len(Aucs._fields), len(samples)))
    found[2:5] = *(own.sizes for own in samples.classes), samples.smaller_class
    enough = samples.smaller_class > 1
    found[:, enough] = _with_variances(samples.only(enough))
    if not enough.all():
        found[0, ~enough], found[1, ~enough] = areas(samples.only(~enough)), np.nan
    return Aucs(*found)


def _with_variances(samples: Samples) -> Aucs:
    cases, controls = samples.classes
    m, n = effective_rows(cases), effective_rows(controls)
    fewest = np.minimum(m / _visits(samples, CASE), n / _visits(samples, CONTROL))
    if samples.rows.subject is None:
        value, *influences = _influences(cases, controls, (cases.sizes, controls.sizes))
        sums = (own.groups.reduce(np.add, each**2, 0.0) for own, each in zip(samples.classes, influences, strict=True))
        return Aucs(value, np.add(*sums), m, n, fewest, unseen_variance(cases, controls))
    value, variance, of_cases, of_controls = np.array(samples.each(_clustered)).reshape(-1, 4).T
    return Aucs(value, variance, m / of_cases, n / of_controls, fewest, unseen_variance(cases, controls))


def _clustered(sample: Sample) -> tuple[float, ...]:
    """The AUC, its sandwich variance, and the design effects of the cases and of the controls."""
    value, influence = auc_influence(sample)
    subjects, (cases, controls), everyone = Subjects.of(sample.subject), sample.classes, Ranked(sample.marker)
    # What shifts all of a cluster's values cancels between its cases and its controls, so the classes share this.
    observed = subjects.inflation(influence)
    effects = (
        design_effect_of(sample, sample.outcome == label, others.placements(everyone), observed)
        for label, others in ((CASE, controls), (CONTROL, cases))
    )
    return value, subjects.variance(influence), *effects


def unseen_variance(cases: Ranked, controls: Ranked) -> Floats:
    """What pseudo-observations add to each AUC's variance under uneven weights. Both classes must occur."""
    if (even := cases.even & controls.even).all():
        return np.zeros(len(even))
    tails = Tails.of(cases, controls)
    return np.where(even, 0.0, _unseen(tails) + _unseen(tails.mirrored()))


def auc_influence(sample: Sample) -> tuple[float, Floats]:
    """The AUC, and each row's influence on it. Both classes must occur."""
    weight, influence = sample.label_weight, np.zeros(len(sample))
    members = (np.flatnonzero((sample.outcome == label) & (weight is None or weight > 0)) for label in (CASE, CONTROL))
    cases, controls = (rows[np.argsort(sample.marker[rows])] for rows in members)
    by_case, by_control = (
        Ranked(sample.marker[rows], None if weight is None else weight[rows]) for rows in (cases, controls)
    )
    m, n = (len(rows if sample.subject is None else distinct(sample.subject[rows])) for rows in (cases, controls))
    value, influence[cases], influence[controls] = _influences(by_case, by_control, (np.array([m]), np.array([n])))
    return value.item(), influence


def effective_sizes(aucs: Aucs, sites: Sequence[int]) -> Floats:
    """The effective sample size of each of these sites' AUCs, taken as a proportion.

    A site's own variance is low when its AUC is high by luck. So the sites share Hanley and McNeil's model of it,
    scaled to fit.
    """
    area, variance, cases, controls = np.array(aucs[:4])[:, sites]
    known = ~np.isnan(area)
    if not known.any():
        return np.zeros(len(sites))
    typical = np.average(area[known], weights=np.minimum(cases, controls)[known])
    inflation = 1 + (cases - 1) * (1 - typical) / (2 - typical) + (controls - 1) * typical / (1 + typical)
    sizes: Floats = cases * controls / inflation.clip(1)
    shown = ~np.isnan(variance)
    observed = float((variance * sizes)[shown].sum())
    return sizes * (float((area * (1 - area))[shown].sum()) / observed if observed else 1)


def wilcoxons(samples: Samples) -> Floats:
    """A row for each stratum: its part of the stratified Wilcoxon test, with van Elteren's weight, and its variance.

    Those of groups add up. The part is positive where cases tend to lie above controls.
    """
    m, n = map(effective_rows, samples.classes)
    weight = m * n / (m + n + 1)
    return np.column_stack([np.nan_to_num(areas(samples) - 0.5) * weight, weight / 12 * _visits(samples, CASE)])


def falls_clearly(samples: Samples) -> Mask:
    """Where DeLong's 95% interval of the AUC, with rows taken as independent, lies wholly below 0.5."""
    rows = samples.rows
    plain = Samples(Sample(rows.marker, rows.outcome, weight=rows.weight), samples.groups)
    return np.asarray(aucs_of(plain).wald()[1] < 0.5)


def outlying(wilcoxons: Floats, families: Sequence[str | None]) -> Mask:
    """Which groups have a Wilcoxon statistic that differs significantly from their family's pooled one."""
    values, variances = wilcoxons.T
    family = np.unique(np.array(families, str), return_inverse=True)[1]
    typical = np.bincount(family, values) / np.maximum(np.bincount(family, variances), 1e-9)
    return np.asarray(np.abs(values - typical[family] * variances) > _OUTLYING_Z * np.sqrt(variances))


def _influences(cases: Ranked, controls: Ranked, people: tuple[Integers, Integers]) -> tuple[Floats, Floats, Floats]:
    """Each group's AUC, and each case's and each control's influence on it."""
    placements = controls.placements(cases), 1 - cases.placements(controls)
    value = cases.means(placements[0])
    for own, placed, count in zip((cases, controls), placements, people, strict=True):
        placed -= own.groups.on_rows(value)
        placed *= 1 if own.weights is None else own.weights
        placed *= own.groups.on_rows(np.sqrt(count / np.where(count > 1, count - 1, np.nan)) / own.totals)
    return value, *placements


def _unseen(tails: Tails) -> Floats:
    """The variance from one more case below the controls' upper quartile, with the weight expected there."""
    sizes = tails.controls.sizes
    weight = tails.below(tails.controls.at(sizes - 1 - sizes // 4))[2][:, 1]
    return (weight / (tails.cases.totals + weight) / 2) ** 2


def _visits(samples: Samples, label: int) -> Floats:
    """The design effect of one class's repeat visits, taken as wholly alike."""
    if samples.rows.subject is None:
        return np.ones(len(samples))
    rows = zip(samples.classes[label == CONTROL].sizes.tolist(), samples, strict=True)
    return np.array([worst_design_effect(size, people_with(one, label)) if size else 1 for size, one in rows], float)
