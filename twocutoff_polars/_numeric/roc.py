"""The area under the ROC curve, DeLong's variance, and the direction of a marker."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np

from twocutoff_polars._numeric.backend import Array, module_of, spread, threads_for


def z_score(level: float) -> float:
    return NormalDist().inv_cdf(0.5 + level / 2)


@dataclass(frozen=True)
class Auc:
    value: float = math.nan
    variance: float = math.nan
    cases: int = 0
    controls: int = 0

    def interval(self, level: float = 0.95) -> tuple[float, float]:
        reach = z_score(level) * math.sqrt(self.variance)
        return (math.nan, math.nan) if math.isnan(reach) else (max(self.value - reach, 0), min(self.value + reach, 1))

    def opposes(self, sign: int) -> bool:
        """Whether the 95% interval lies wholly on the other side of 0.5 from the direction `sign`."""
        lower, upper = self.interval()
        return upper < 0.5 if sign > 0 else lower > 0.5


def _placements(cases: Array, controls: Array) -> tuple[Array, Array]:
    """For sorted classes: the share of controls that each case beats, and of cases that beat each control."""
    xp, m, n = module_of(cases), len(cases), len(controls)
    threads = threads_for(m) if xp is np else 1
    left, right = spread(lambda side: xp.searchsorted(controls, cases, side), ("left", "right"), threads)
    # Each search also says which controls a case is at or below, and which it is below.
    beaten = xp.cumsum(xp.bincount(left, minlength=n + 1)[:n] + xp.bincount(right, minlength=n + 1)[:n])
    return (left + right) / (2 * n), (2 * m - beaten) / (2 * m)


def auc_of(cases: Array, controls: Array) -> Auc:
    """The AUC of independent rows."""
    m, n = len(cases), len(controls)
    if not m or not n:
        return Auc(cases=m, controls=n)
    xp = module_of(cases)
    wins, losses = _placements(*spread(xp.sort, (cases, controls), threads_for(m + n) if xp is np else 1))
    value = float(wins.sum()) / m
    wins -= value
    losses -= value
    if min(m, n) < 2:
        return Auc(value, math.nan, m, n)
    return Auc(value, float((wins**2).sum()) / (m * (m - 1)) + float((losses**2).sum()) / (n * (n - 1)), m, n)


def auc_influence(score: Array, is_case: Array, subject: Array | None) -> tuple[float, Array]:
    """The AUC, and each row's share of its error, for `variance_of`. Both classes must occur."""
    cases, controls = (rows[np.argsort(score[rows])] for rows in (np.flatnonzero(is_case), np.flatnonzero(~is_case)))
    influence = np.empty(len(score))
    influence[cases], influence[controls] = _placements(score[cases], score[controls])
    value = float(influence[cases].mean())
    for rows in (cases, controls):
        people = len(rows) if subject is None else len(np.unique(subject[rows]))
        correction = math.sqrt(people / (people - 1)) if people > 1 else math.nan
        influence[rows] = (influence[rows] - value) * (correction / len(rows))
    return value, influence


def variance_of(influence: Array, subject: Array | None) -> float:
    """The variance of an estimate whose rows have these influences, taking subjects as independent."""
    if subject is not None:
        influence = np.bincount(np.unique(subject, return_inverse=True)[1], influence)
    return float((influence**2).sum())


def auc_of_rows(score: Array, is_case: Array, subject: Array | None) -> Auc:
    """The AUC with DeLong's variance, which sums a subject's rows before squaring where there are subjects."""
    cases = int(is_case.sum())
    if subject is None or cases in (0, len(score)):
        return auc_of(score[is_case], score[~is_case])
    value, influence = auc_influence(score, is_case, subject)
    people = (len(np.unique(subject[rows])) for rows in (is_case, ~is_case))
    return Auc(value, variance_of(influence, subject), *people)


def overall_sign(groups: Iterable[Auc]) -> int:
    """+1 if, within the groups, cases tend to be higher, else -1. Groups have van Elteren's weights."""
    lean = math.fsum(
        (auc.value - 0.5) * auc.cases * auc.controls / (auc.cases + auc.controls + 1)
        for auc in groups
        if auc.cases and auc.controls
    )
    return 1 if lean >= 0 else -1
