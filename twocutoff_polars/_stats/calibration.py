"""A risk's calibration (intercept, slope, O/E, Brier score, ICI and bins) and its net benefit.

The sample's marker is the risk.
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
lazy from scipy.special import chdtri

from twocutoff_polars._runtime.arrays import Floats, Mask, expit, logit
from twocutoff_polars._stats.inference import ratio, wald
from twocutoff_polars._stats.logistic import fit_with_offset
from twocutoff_polars._stats.proportions import Counts
from twocutoff_polars._stats.ranked import Ranked
from twocutoff_polars._stats.sample import CASE, CONTROL, UNLABELLED, Sample
from twocutoff_polars._stats.smoothing import by_marker, loess
from twocutoff_polars._stats.values import sums_by, tie_starts
from twocutoff_polars._stats.variance import Subjects

MEASURES = ("intercept", "slope", "observed_expected", "brier", "ici")
_EPSILON = 1e-8  # a risk is held this far from 0 and 1, so that it has log odds
_SLICES = 4000  # of equal weight, which stand in for the rows in the smoother, for speed
_LOESS_TERMS = 5  # the equivalent number of parameters of a quadratic LOESS of span 0.75


class Estimate(NamedTuple):
    value: float = math.nan
    lower: float = math.nan
    upper: float = math.nan


class Calibration:
    """The measures of one group, from its rows that have an outcome and weight."""

    def __init__(self, sample: Sample, level: float) -> None:
        if not (counted := (sample.outcome != UNLABELLED) & (sample.label_weight_or_ones() != 0)).all():
            sample = sample.take(counted)
        weight = sample.label_weight_or_ones()
        self._sample, self._level = sample, level
        self._risk, self._is_case, self._share = sample.marker, sample.outcome == CASE, weight / weight.sum()
        self._subjects = Subjects.of(sample.subject)

    @property
    def fewest(self) -> int:
        """The number of people in the smaller class."""
        return min(self._subjects.count(rows) for rows in (self._is_case, ~self._is_case))

    def measures(self) -> list[Estimate]:
        """In the order of MEASURES. They need cases, controls and weights."""
        if self._is_case.all() or not self._is_case.any() or np.isnan(self._share).any():
            return [Estimate()] * len(MEASURES)
        log_odds = logit(self._risk, _EPSILON)
        return [self._intercept(log_odds), self._slope(log_odds), self._observed_expected(), self._brier(), self._ici()]

    def _intercept(self, log_odds: Floats) -> Estimate:
        """Of a logistic regression with the log odds as its offset."""
        if (fit := fit_with_offset(np.ones((1, len(log_odds))), log_odds, self._is_case, self._share)) is None:
            return Estimate()
        return self._with_limits(*fit)

    def _slope(self, log_odds: Floats) -> Estimate:
        """There is none under complete separation, or if the risk is the same for all."""
        cases, controls = log_odds[self._is_case], log_odds[~self._is_case]
        if cases.min() >= controls.max() or controls.min() >= cases.max():
            return Estimate()
        terms = np.array([np.ones(len(log_odds)), log_odds - self._mean(log_odds)])
        if (fit := fit_with_offset(terms, log_odds, self._is_case, self._share)) is None:
            return Estimate()
        beyond_one, influence = fit
        return self._with_limits(1 + beyond_one, influence)

    def _observed_expected(self) -> Estimate:
        observed, expected = self._mean(self._is_case), self._mean(self._risk)
        if not expected:
            return Estimate(math.inf)
        influence = self._share * (self._is_case / observed - self._risk / expected)
        return Estimate(*np.exp(self._with_limits(math.log(observed / expected), influence)))

    def _brier(self) -> Estimate:
        squares = (self._is_case - self._risk) ** 2
        if not _EPSILON < (score := self._mean(squares)) < 1 - _EPSILON:
            return Estimate(score)
        influence = self._share * (squares - score) / (score * (1 - score))
        return Estimate(score, *expit(np.array(self._with_limits(math.log(score / (1 - score)), influence)[1:])))

    def _ici(self) -> Estimate:
        """Noise in the curve only adds to its distance from the diagonal, on average, so the limits are uneven.

        The upper one is that of a mean. The lower one allows for all the noise that a curve of so many terms may hold.
        """
        risk, observed = _smoothed(self._sample)
        value, residuals = float(np.abs(observed - risk).mean()), self._share * (self._is_case - self._risk)
        noise = math.sqrt(self._subjects.variance(residuals) * chdtri(_LOESS_TERMS, 1 - self._level))
        return Estimate(value, max(value - noise, 0), min(self._with_limits(value, residuals).upper, 1))

    def _mean(self, values: Floats | Mask) -> float:
        return float((self._share * values).sum())

    def _with_limits(self, value: float, influence: Floats) -> Estimate:
        """Sandwich limits, by Student's t with Satterthwaite's degrees of freedom."""
        error, freedom = math.sqrt(self._subjects.variance(influence)), self._subjects.degrees_of_freedom(influence)
        lower, upper, _ = wald(value, error, self._level, freedom)
        return Estimate(value, lower, upper)


@dataclass(frozen=True)
class CalibrationBins:
    predicted: Floats
    observed: Floats
    lower: Floats
    upper: Floats


def calibration_bins(sample: Sample, level: float) -> CalibrationBins:
    """The mean risk and the share with disease in bins of equal size: deciles, if each gets twenty rows."""
    sample = sample.take(sample.outcome != UNLABELLED)
    count = min(10, max(2, len(sample) // 20))
    edges = np.quantile(sample.marker, np.linspace(0, 1, count + 1)[1:-1]) if len(sample) else np.empty(0)
    bins = np.unique(np.searchsorted(edges, sample.marker), return_inverse=True)[1]
    weight = sample.label_weight_or_ones()
    observed = Counts.of_outcomes(sample, bins, int(bins.max(initial=-1)) + 1).probabilities(level)[:, :, 0]
    return CalibrationBins(ratio(sums_by(bins, weight * sample.marker), sums_by(bins, weight)), *observed)


def net_benefit(sample: Sample, thresholds: Floats, prevalence: float | None = None) -> tuple[Floats, Floats]:
    """The net benefit of treating risks at or above each threshold, and that of treating everyone."""
    treated = [_at_or_above(sample, label, np.append(thresholds, -np.inf)) for label in (CASE, CONTROL)]
    (hits, cases), (alarms, controls) = ((own[:-1], own[-1]) for own in treated)
    if prevalence is not None:
        hits, alarms = prevalence * ratio(hits, cases), (1 - prevalence) * ratio(alarms, controls)
        cases, controls = prevalence * ratio(cases, cases), (1 - prevalence) * ratio(controls, controls)
    odds = thresholds / (1 - thresholds)
    return ratio(hits - alarms * odds, cases + controls), ratio(cases - controls * odds, cases + controls)


def benefit_of_zones(
    sample: Sample, lowest: int, thresholds: Floats, prevalence: float | None
) -> tuple[Floats, Floats]:
    """As `net_benefit`, where those in the zone `lowest` or above it are treated at every threshold."""
    assert sample.zone is not None
    return net_benefit(replace(sample, marker=np.where(sample.zone >= lowest, 1.0, -1.0)), thresholds, prevalence)


def _smoothed(sample: Sample) -> tuple[Floats, Floats]:
    """Evenly spaced quantiles of the risk, and the share with disease at each by LOESS.

    The rows are first cut into slices of equal weight, so that the span is a share of the population.
    """
    everyone = Ranked.of(sample.marker, sample.label_weight, sample.outcome != UNLABELLED)
    starts = tie_starts(everyone.values)
    values, cases = everyone.values[starts], sample.classes[0]
    all_below, cases_below = everyone.mass(np.append(starts, len(everyone))), cases.below(np.append(values, np.inf))
    edges, width = np.linspace(0, everyone.total, _SLICES + 1, retstep=True)
    risk = values[all_below.searchsorted(edges[1:] - width / 2) - 1]
    share = (np.diff(np.interp(edges, all_below, cases_below)) / width).clip(0, 1)
    grid, smooth = loess(*by_marker(Sample(risk, np.full(_SLICES, UNLABELLED), risk=share)))
    return risk, np.interp(risk, grid, smooth.clip(0, 1))


def _at_or_above(sample: Sample, label: int, thresholds: Floats) -> Floats:
    own = sample.classes[label == CONTROL]
    return own.total - own.below(thresholds)
