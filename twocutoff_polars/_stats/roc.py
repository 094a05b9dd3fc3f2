"""The ROC curve, the area under it with DeLong's variance, and which way a marker points."""

import math
from dataclasses import dataclass

import numpy as np

from twocutoff_polars._runtime.arrays import Array
from twocutoff_polars._stats.inference import variance_of, z_score
from twocutoff_polars._stats.sample import CASE, CONTROL, Sample


@dataclass(frozen=True)
class Auc:
    value: float = math.nan
    variance: float = math.nan
    fewest: int = 0  # the people in the smaller class

    def interval(self, level: float = 0.95) -> tuple[float, float]:
        reach = z_score(level) * math.sqrt(self.variance)
        return (math.nan, math.nan) if math.isnan(reach) else (max(self.value - reach, 0), min(self.value + reach, 1))


def _ranks(cases: Array, controls: Array) -> tuple[Array, Array]:
    """For sorted classes: how many controls are below each case, and how many are at or below it."""
    below: Array = np.searchsorted(controls, cases)
    tied = np.flatnonzero(controls.take(below, mode="clip") == cases)
    at_or_below = below.copy()
    at_or_below[tied] = np.searchsorted(controls, cases[tied], "right")
    return below, at_or_below


def _placements(cases: Array, controls: Array) -> tuple[Array, Array]:
    """For sorted classes: the share of controls that each case beats, and of cases that beat each control."""
    m, n = len(cases), len(controls)
    below, at_or_below = _ranks(cases, controls)
    beaten = np.cumsum(np.bincount(below, minlength=n + 1)[:n] + np.bincount(at_or_below, minlength=n + 1)[:n])
    return (below + at_or_below) / (2 * n), (2 * m - beaten) / (2 * m)


def area(sample: Sample) -> float:
    """The AUC alone."""
    cases, controls = sample.classes
    if not len(cases) or not len(controls):
        return math.nan
    below, at_or_below = _ranks(cases, controls)
    return int(below.sum() + at_or_below.sum()) / (2 * len(cases) * len(controls))


def auc_of(sample: Sample) -> Auc:
    """The AUC with DeLong's variance, which sums a subject's rows before squaring."""
    cases, controls = sample.classes
    m, n = len(cases), len(controls)
    if min(m, n) < 2:
        return Auc(area(sample), math.nan, min(m, n))
    if sample.subject is not None:
        value, influence = auc_influence(sample)
        return Auc(value, variance_of(influence, sample), min(sample.people(CASE), sample.people(CONTROL)))
    wins, losses = _placements(cases, controls)
    return Auc(float(wins.mean()), float(wins.var(ddof=1) / m + losses.var(ddof=1) / n), min(m, n))


def auc_influence(sample: Sample) -> tuple[float, Array]:
    """The AUC, and each row's share of its error. Both classes must occur."""
    members = (np.flatnonzero(sample.outcome == label) for label in (CASE, CONTROL))
    cases, controls = (rows[np.argsort(sample.marker[rows])] for rows in members)
    influence = np.zeros(len(sample))
    influence[cases], influence[controls] = _placements(sample.marker[cases], sample.marker[controls])
    value = float(influence[cases].mean())
    for rows, label in ((cases, CASE), (controls, CONTROL)):
        people = sample.people(label)
        correction = math.sqrt(people / (people - 1)) if people > 1 else math.nan
        influence[rows] = (influence[rows] - value) * (correction / len(rows))
    return value, influence


def lean(sample: Sample) -> float:
    """How far cases tend to lie above controls, with van Elteren's weight. The leans of groups add up."""
    m, n = map(len, sample.classes)
    return (area(sample) - 0.5) * m * n / (m + n + 1) if m and n else 0.0


def falls_clearly(sample: Sample) -> bool:
    """Whether the 95% interval of the AUC, with rows taken as independent, lies wholly below 0.5."""
    return auc_of(Sample(sample.marker, sample.outcome, train=sample.train)).interval()[1] < 0.5


def roc_points(sample: Sample) -> tuple[Array, Array]:
    """The shares of controls and of cases at or above each value, from the highest value down, starting at (0, 0)."""
    cases, controls = sample.classes
    values = np.append(np.unique(np.concatenate([cases, controls])), np.inf)
    alarms, hits = (1 - np.searchsorted(own, values)[::-1] / len(own) for own in (controls, cases))
    return alarms, hits
