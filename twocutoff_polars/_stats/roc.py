"""The ROC curve, the area under it with its interval, and the stratified Wilcoxon test of a marker's direction."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from twocutoff_polars._runtime.arrays import Array
from twocutoff_polars._stats.inference import wilson, z_score
from twocutoff_polars._stats.sample import CASE, CONTROL, Ranked, Sample
from twocutoff_polars._stats.values import distinct
from twocutoff_polars._stats.variance import Tails, variance_of

# DeLong's interval holds with this many people in the smaller class, and this many times the distance from 0 or 1.
_DELONG_PEOPLE, _DELONG_ERRORS = 60, 3.5


@dataclass(frozen=True)
class Auc:
    value: float = math.nan
    variance: float = math.nan  # DeLong's
    cases: float = 0  # people, or what they are worth under weights
    controls: float = 0
    unseen: float = 0  # the variance that rare, heavy rows may add

    @property
    def fewest(self) -> float:
        return min(self.cases, self.controls)

    def wald(self, level: float = 0.95) -> tuple[float, float]:
        reach = z_score(level) * math.sqrt(self.variance)
        return (math.nan, math.nan) if math.isnan(reach) else (max(self.value - reach, 0), min(self.value + reach, 1))

    def interval(self, level: float = 0.95) -> tuple[float, float]:
        """DeLong's where that holds. Else Wilson's, which bends away from 1, for as many rows as the AUC is worth."""
        area, m, n = self.value, self.cases, self.controls
        enough = self.fewest >= _DELONG_PEOPLE and self.fewest * min(area, 1 - area) >= _DELONG_ERRORS
        if math.isnan(self.variance) or (enough and not self.unseen):
            return self.wald(level)
        # A study with a high AUC by luck also has a low variance, so Newcombe's model of the variance is a floor.
        floor = (1 + ((m + n) / 2 - 1) * ((1 - area) / (2 - area) + area / (1 + area))) / (m * n)
        padded = (area * self.fewest + 0.5) / (self.fewest + 1)
        observed = self.variance / (area * (1 - area)) if 0 < area < 1 else 0
        lower, upper = wilson(
            np.float64(area), 1 / (max(observed, floor) + self.unseen / (padded * (1 - padded))), level
        )
        return float(lower), float(upper)


def _beaten(own: Ranked, others: Ranked) -> Array:
    """For each of `own`, the share of `others` that lie below it. Ties count half."""
    below: Array = np.searchsorted(others.values, own.values)
    tied = np.flatnonzero(others.values.take(below, mode="clip") == own.values)
    mass = others.mass(below) / others.total
    mass[tied] = (
        mass[tied] + others.mass(np.searchsorted(others.values, own.values[tied], "right")) / others.total
    ) / 2
    return mass


def area(sample: Sample) -> float:
    """The AUC alone."""
    cases, controls = sample.classes
    return cases.mean(_beaten(cases, controls)) if len(cases) and len(controls) else math.nan


def _influences(cases: Ranked, controls: Ranked, people: tuple[int, int]) -> tuple[float, Array, Array]:
    """The AUC, and each case's and each control's share of its error."""
    placements = _beaten(cases, controls), 1 - _beaten(controls, cases)
    value = cases.mean(placements[0])
    for own, placed, count in zip((cases, controls), placements, people, strict=True):
        placed -= value
        placed *= 1 if own.weights is None else own.weights
        placed *= (math.sqrt(count / (count - 1)) if count > 1 else math.nan) / own.total
    return value, *placements


def auc_of(sample: Sample) -> Auc:
    """The AUC with DeLong's variance, which sums a subject's rows before squaring."""
    cases, controls = sample.classes
    if min(len(cases), len(controls)) < 2:
        return Auc(area(sample), math.nan, len(cases), len(controls))
    people = (len(cases), len(controls))
    if sample.subject is None:
        value, of_cases, of_controls = _influences(cases, controls, people)
        variance = float(np.square(of_cases).sum() + np.square(of_controls).sum())
    else:
        value, influence = auc_influence(sample)
        variance, people = variance_of(influence, sample), (sample.people(CASE), sample.people(CONTROL))
    m, n = (own.effective * min(count / len(own), 1) for own, count in zip((cases, controls), people, strict=True))
    return Auc(value, variance, m, n, unseen_variance(sample))


def unseen_variance(sample: Sample) -> float:
    """What rare, heavy rows may add to the AUC's variance, though none was drawn. Both classes must occur."""
    if sample.label_weight is None or all(own.is_even for own in sample.classes):
        return 0
    tails = Tails.of(*sample.classes)
    return _unseen(tails) + _unseen(tails.mirrored())


def _unseen(tails: Tails) -> float:
    """The variance from one more case among the controls, as heavy as it would be there."""
    weight = tails.below(tails.controls.values[-1 - len(tails.controls) // 4 :][:1])[2][0, 1]
    return float(weight / (tails.cases.total + weight) / 2) ** 2


def auc_influence(sample: Sample) -> tuple[float, Array]:
    """The AUC, and each row's share of its error. Both classes must occur."""
    weight, influence = sample.label_weight, np.zeros(len(sample))
    members = (np.flatnonzero((sample.outcome == label) & (weight is None or weight > 0)) for label in (CASE, CONTROL))
    cases, controls = (rows[np.argsort(sample.marker[rows])] for rows in members)
    ranked = (Ranked(sample.marker[rows], None if weight is None else weight[rows]) for rows in (cases, controls))
    people = _people(sample, cases), _people(sample, controls)
    value, influence[cases], influence[controls] = _influences(next(ranked), next(ranked), people)
    return value, influence


def _people(sample: Sample, rows: Array) -> int:
    return len(rows if sample.subject is None else distinct(sample.subject[rows]))


class Roc(NamedTuple):
    """From infinity, where nobody is Positive, down through each value that a case or a control has."""

    thresholds: Array
    sensitivity: Array  # the share of the cases at or above the threshold
    specificity: Array  # the share of the controls below it


def roc_points(sample: Sample) -> Roc:
    """Without cases or without controls there is one point, which is NaN."""
    cases, controls = sample.classes
    if not len(cases) or not len(controls):
        return Roc(*np.full((3, 1), np.nan))
    values = distinct(np.concatenate([cases.values, controls.values, [np.inf]]))
    missed, cleared = (own.below(values)[::-1] / own.total for own in (cases, controls))
    return Roc(values[::-1], 1 - missed, cleared)


def sizes_of(aucs: Sequence[Auc]) -> Array:
    """The number of trials whose share would be as precise as each AUC.

    A site's own variance is low when its AUC is high by luck. So the sites share Newcombe's model of it, scaled to fit.
    """
    area, variance, cases, controls = (
        np.array([(a.value, a.variance, a.cases, a.controls) for a in aucs]).reshape(-1, 4).T
    )
    known = ~np.isnan(area)
    if not known.any():
        return np.zeros(len(aucs))
    typical = np.average(area[known], weights=np.minimum(cases, controls)[known])
    sizes = (
        cases
        * controls
        / (1 + (cases - 1) * (1 - typical) / (2 - typical) + (controls - 1) * typical / (1 + typical)).clip(1)
    )
    shown = ~np.isnan(variance)
    observed = (variance * sizes)[shown].sum()
    return sizes * ((area * (1 - area))[shown].sum() / observed if observed else 1)


class Wilcoxon(NamedTuple):
    """How far cases tend to lie above controls, with van Elteren's weight. The leans of groups add up."""

    value: float = 0.0
    variance: float = 0.0  # if the marker were useless


def wilcoxon(sample: Sample) -> Wilcoxon:
    cases, controls = sample.classes
    if not len(cases) or not len(controls):
        return Wilcoxon()
    m, n = cases.effective, controls.effective
    weight, visits = m * n / (m + n + 1), 1 if sample.subject is None else len(cases) / sample.people(CASE)
    return Wilcoxon((area(sample) - 0.5) * weight, weight / 12 * visits)


def falls_clearly(sample: Sample) -> bool:
    """Whether DeLong's 95% interval of the AUC, with rows taken as independent, lies wholly below 0.5."""
    return auc_of(Sample(sample.marker, sample.outcome, weight=sample.weight)).wald()[1] < 0.5


def at_odds(wilcoxons: Sequence[Wilcoxon], families: Sequence[str | None]) -> list[bool]:
    """Which groups lean so unlike the rest of their family that chance cannot explain it."""
    values, variances = np.array(wilcoxons, float).reshape(-1, 2).T
    family = np.unique(np.array(families, str), return_inverse=True)[1]
    typical = np.bincount(family, values) / np.maximum(np.bincount(family, variances), 1e-9)
    return list(map(bool, np.abs(values - typical[family] * variances) > 4 * np.sqrt(variances)))
