"""The ROC curve, the area under it with its interval, and the stratified Wilcoxon test of a marker's direction."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from twocutoff_polars._runtime.arrays import Floats
from twocutoff_polars._stats.inference import wilson, z_score
from twocutoff_polars._stats.sample import CASE, CONTROL, Ranked, Sample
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


@dataclass(frozen=True)
class Auc:
    value: float = math.nan
    variance: float = math.nan  # DeLong's
    cases: float = 0  # the effective number
    controls: float = 0
    fewest: float = 0  # the effective number of people in the smaller class
    unseen: float = 0  # see `unseen_variance`

    def wald(self, level: float = 0.95) -> tuple[float, float]:
        reach = z_score(level) * math.sqrt(self.variance)
        return (math.nan, math.nan) if math.isnan(reach) else (max(self.value - reach, 0), min(self.value + reach, 1))

    def interval(self, level: float = 0.95) -> tuple[float, float]:
        """DeLong's where that holds. Else Wilson's, which bends away from 1, at the effective sample size."""
        area, m, n = self.value, self.cases, self.controls
        enough = self.fewest >= _DELONG_PEOPLE and self.fewest * min(area, 1 - area) >= _DELONG_ERRORS
        if math.isnan(self.variance) or (enough and not self.unseen):
            return self.wald(level)
        # A study with a high AUC by luck also has a low variance, so Newcombe's model of the variance is a floor.
        floor = (1 + ((m + n) / 2 - 1) * ((1 - area) / (2 - area) + area / (1 + area))) / (m * n)
        padded = (area * self.fewest + 0.5) / (self.fewest + 1)
        observed = self.variance / (area * (1 - area)) if 0 < area < 1 else 0
        size = 1 / (max(observed, floor) + self.unseen / (padded * (1 - padded)))
        lower, upper = wilson(area, size, level)
        return float(lower), float(upper)


def area(sample: Sample) -> float:
    """The AUC alone."""
    cases, controls = sample.classes
    return cases.mean(_placements(cases.values, controls)) if len(cases) and len(controls) else math.nan


def auc_of(sample: Sample) -> Auc:
    """The AUC with DeLong's variance, in which a subject's rows are one cluster."""
    cases, controls = sample.classes
    if min(len(cases), len(controls)) < 2:
        return Auc(area(sample), math.nan, len(cases), len(controls), min(len(cases), len(controls)))
    m, n = effective_rows(cases), effective_rows(controls)
    fewest = min(m / _visits(sample, CASE), n / _visits(sample, CONTROL))
    if sample.subject is None:
        value, of_cases, of_controls = _influences(cases, controls, (len(cases), len(controls)))
        variance = float(np.square(of_cases).sum() + np.square(of_controls).sum())
    else:
        value, influence = auc_influence(sample)
        subjects = Subjects.of(sample.subject)
        # What shifts all of a cluster's values cancels between its cases and its controls, so the classes share this.
        variance, observed = subjects.variance(influence), subjects.inflation(influence)
        m /= design_effect_of(sample, sample.outcome == CASE, _placements(sample.marker, controls), observed)
        n /= design_effect_of(sample, sample.outcome == CONTROL, _placements(sample.marker, cases), observed)
    return Auc(value, variance, m, n, fewest, unseen_variance(sample))


def unseen_variance(sample: Sample) -> float:
    """What pseudo-observations add to the AUC's variance under uneven weights. Both classes must occur."""
    if sample.label_weight is None or all(own.is_even for own in sample.classes):
        return 0
    tails = Tails.of(*sample.classes)
    return _unseen(tails) + _unseen(tails.mirrored())


def auc_influence(sample: Sample) -> tuple[float, Floats]:
    """The AUC, and each row's influence on it. Both classes must occur."""
    weight, influence = sample.label_weight, np.zeros(len(sample))
    members = (np.flatnonzero((sample.outcome == label) & (weight is None or weight > 0)) for label in (CASE, CONTROL))
    cases, controls = (rows[np.argsort(sample.marker[rows])] for rows in members)
    by_case, by_control = (
        Ranked(sample.marker[rows], None if weight is None else weight[rows]) for rows in (cases, controls)
    )
    m, n = (len(rows if sample.subject is None else distinct(sample.subject[rows])) for rows in (cases, controls))
    value, influence[cases], influence[controls] = _influences(by_case, by_control, (m, n))
    return value, influence


def effective_sizes(aucs: Sequence[Auc]) -> Floats:
    """The effective sample size of each AUC, taken as a proportion.

    A site's own variance is low when its AUC is high by luck. So the sites share Hanley and McNeil's model of it,
    scaled to fit.
    """
    table = np.array([(auc.value, auc.variance, auc.cases, auc.controls) for auc in aucs]).reshape(-1, 4)
    area, variance, cases, controls = table.T
    known = ~np.isnan(area)
    if not known.any():
        return np.zeros(len(aucs))
    typical = np.average(area[known], weights=np.minimum(cases, controls)[known])
    inflation = 1 + (cases - 1) * (1 - typical) / (2 - typical) + (controls - 1) * typical / (1 + typical)
    sizes: Floats = cases * controls / inflation.clip(1)
    shown = ~np.isnan(variance)
    observed = float((variance * sizes)[shown].sum())
    return sizes * (float((area * (1 - area))[shown].sum()) / observed if observed else 1)


class Wilcoxon(NamedTuple):
    """One stratum's part of the stratified Wilcoxon test, with van Elteren's weight. Those of groups add up."""

    value: float = 0.0  # positive where cases tend to lie above controls
    variance: float = 0.0  # under the null hypothesis


def wilcoxon(sample: Sample) -> Wilcoxon:
    cases, controls = sample.classes
    if not len(cases) or not len(controls):
        return Wilcoxon()
    m, n = effective_rows(cases), effective_rows(controls)
    weight = m * n / (m + n + 1)
    return Wilcoxon((area(sample) - 0.5) * weight, weight / 12 * _visits(sample, CASE))


def falls_clearly(sample: Sample) -> bool:
    """Whether DeLong's 95% interval of the AUC, with rows taken as independent, lies wholly below 0.5."""
    return auc_of(Sample(sample.marker, sample.outcome, weight=sample.weight)).wald()[1] < 0.5


def outlying(wilcoxons: Sequence[Wilcoxon], families: Sequence[str | None]) -> list[bool]:
    """Which groups have a Wilcoxon statistic that differs significantly from their family's pooled one."""
    values, variances = np.array(wilcoxons, float).reshape(-1, 2).T
    family = np.unique(np.array(families, str), return_inverse=True)[1]
    typical = np.bincount(family, values) / np.maximum(np.bincount(family, variances), 1e-9)
    return list(map(bool, np.abs(values - typical[family] * variances) > _OUTLYING_Z * np.sqrt(variances)))


def _placements(values: Floats, others: Ranked) -> Floats:
    """DeLong's placement values: for each of `values`, the share of `others` that lie below it. Ties count half."""
    below = np.searchsorted(others.values, values)
    tied = np.flatnonzero(others.values.take(below, mode="clip") == values)
    mass = others.mass(below) / others.total
    not_above = np.searchsorted(others.values, values[tied], "right")
    mass[tied] = (mass[tied] + others.mass(not_above) / others.total) / 2
    return mass


def _influences(cases: Ranked, controls: Ranked, people: tuple[int, int]) -> tuple[float, Floats, Floats]:
    """The AUC, and each case's and each control's influence on it."""
    placements = _placements(cases.values, controls), 1 - _placements(controls.values, cases)
    value = cases.mean(placements[0])
    for own, placed, count in zip((cases, controls), placements, people, strict=True):
        placed -= value
        placed *= 1 if own.weights is None else own.weights
        placed *= (math.sqrt(count / (count - 1)) if count > 1 else math.nan) / own.total
    return value, *placements


def _unseen(tails: Tails) -> float:
    """The variance from one more case below the controls' upper quartile, with the weight expected there."""
    weight = tails.below(tails.controls.values[-1 - len(tails.controls) // 4 :][:1])[2][0, 1]
    return float(weight / (tails.cases.total + weight) / 2) ** 2


def _visits(sample: Sample, label: int) -> float:
    """The design effect of one class's repeat visits, taken as wholly alike."""
    if sample.subject is None:
        return 1
    return worst_design_effect(len(sample.classes[label == CONTROL]), people_with(sample, label))
