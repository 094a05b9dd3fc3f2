"""A risk's calibration (intercept, slope, O/E, Brier score, ICI and bins) and its net benefit.

The sample's marker is the risk.
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from twocutoff_polars._runtime.arrays import Array, expit
from twocutoff_polars._stats.inference import ratio
from twocutoff_polars._stats.proportions import Counts
from twocutoff_polars._stats.sample import CASE, CONTROL, UNLABELLED, Ranked, Sample
from twocutoff_polars._stats.smoothing import by_marker, loess
from twocutoff_polars._stats.values import tie_starts

MEASURES = ("intercept", "slope", "observed_expected", "brier", "ici")
_SURE = 1e-8  # a risk is held this far from 0 and 1, so that it has log odds
_SLICES = 4000  # of equal weight, which stand in for the rows in the smoother
_LOESS_TERMS = 5  # what a quadratic LOESS of span 0.75 is worth, in parameters
_MOST_STEPS, _SETTLED = 100, 1e-5  # of Newton's method, whose last step squares what error is left


class Estimate(NamedTuple):
    value: float = math.nan
    lower: float = math.nan
    upper: float = math.nan


class Calibration:
    """The measures of one group, from its rows that have an outcome."""

    def __init__(self, sample: Sample, level: float) -> None:
        if (sample.outcome == UNLABELLED).any():
            sample = sample.take(sample.outcome != UNLABELLED)
        weight = np.ones(len(sample)) if sample.label_weight is None else sample.label_weight
        self._sample, self._level = sample, level
        self._risk, self._ill, self._share = sample.marker, sample.outcome == CASE, weight / weight.sum()
        self._person = None if sample.subject is None else np.unique(sample.subject, return_inverse=True)[1]

    @property
    def fewest(self) -> int:
        """The number of people in the smaller class."""
        return min(int(np.count_nonzero(self._of_people(rows))) for rows in (self._ill, ~self._ill))

    def measures(self) -> list[Estimate]:
        """In the order of MEASURES. They need cases, controls and weights."""
        if self._ill.all() or not self._ill.any() or np.isnan(self._share).any():
            return [Estimate()] * len(MEASURES)
        held = self._risk.clip(_SURE, 1 - _SURE)
        log_odds = np.log(held / (1 - held))
        return [self._intercept(log_odds), self._slope(log_odds), self._observed_expected(), self._brier(), self._ici()]

    def _intercept(self, log_odds: Array) -> Estimate:
        """Of a logistic regression with the log odds as its offset."""
        if (fit := _logistic(np.ones((1, len(log_odds))), log_odds, self._ill, self._share)) is None:
            return Estimate()
        return self._around(*fit)

    def _slope(self, log_odds: Array) -> Estimate:
        """There is none if the risk parts the cases from the controls, or is the same for all."""
        cases, controls = log_odds[self._ill], log_odds[~self._ill]
        if cases.min() >= controls.max() or controls.min() >= cases.max():
            return Estimate()
        terms = np.array([np.ones(len(log_odds)), log_odds - self._mean(log_odds)])
        if (fit := _logistic(terms, log_odds, self._ill, self._share)) is None:
            return Estimate()
        beyond_one, influence = fit
        return self._around(1 + beyond_one, influence)

    def _observed_expected(self) -> Estimate:
        observed, expected = self._mean(self._ill), self._mean(self._risk)
        if not expected:
            return Estimate(math.inf)
        influence = self._share * (self._ill / observed - self._risk / expected)
        return Estimate(*np.exp(self._around(math.log(observed / expected), influence)))

    def _brier(self) -> Estimate:
        squares = (self._ill - self._risk) ** 2
        if not _SURE < (score := self._mean(squares)) < 1 - _SURE:
            return Estimate(score)
        influence = self._share * (squares - score) / (score * (1 - score))
        return Estimate(score, *expit(np.array(self._around(math.log(score / (1 - score)), influence)[1:])))

    def _ici(self) -> Estimate:
        """Noise in the curve only adds to its distance from the diagonal, on average, so the limits are uneven.

        The upper one is that of a mean. The lower one allows for all the noise that a curve of so many terms may hold.
        """
        from scipy.special import chdtri

        risk, observed = _smoothed(self._sample)
        value, residuals = float(np.abs(observed - risk).mean()), self._share * (self._ill - self._risk)
        noise = math.sqrt(np.square(self._of_people(residuals)).sum() * chdtri(_LOESS_TERMS, 1 - self._level))
        return Estimate(value, max(value - noise, 0), min(self._around(value, residuals).upper, 1))

    def _mean(self, values: Array) -> float:
        return float((self._share * values).sum())

    def _of_people(self, values: Array) -> Array:
        return values if self._person is None else np.bincount(self._person, values)

    def _around(self, value: float, influence: Array) -> Estimate:
        """With sandwich limits. Student's t has as many degrees of freedom as there are people who decide them."""
        from scipy.special import stdtrit

        squares = np.square(self._of_people(influence))
        variance, scatter = squares.sum(), np.square(squares).sum()
        reach = stdtrit(variance**2 / scatter, 0.5 + self._level / 2) * variance**0.5 if scatter else math.nan
        return Estimate(value, value - reach, value + reach)


def _logistic(terms: Array, offset: Array, ill: Array, weight: Array) -> tuple[float, Array] | None:
    """The last term's coefficient, and each row's share of its error. `terms` has a row for each term.

    The sums avoid BLAS, whose threads would change the last digit, and get in the way of those that share the groups.
    """
    coefficients, last, longest = np.zeros(len(terms)), np.zeros(len(terms)), 2.0
    weighted = terms * weight
    for _ in range(_MOST_STEPS):
        fitted = expit(offset + np.einsum("t,tr->r", coefficients, terms))
        residuals = ill - fitted
        inverse = np.linalg.pinv(np.einsum("sr,tr,r->st", weighted, terms, fitted * (1 - fitted)))
        step = inverse @ np.einsum("tr,r->t", weighted, residuals)
        if (length := np.abs(step).max()) < _SETTLED:
            return coefficients[-1] + step[-1], np.einsum("t,tr,r->r", inverse[-1], weighted, residuals)
        if step @ last < 0:  # far from the answer, Newton's steps overshoot
            longest /= 2
        last = step * min(1, longest / length)
        coefficients += last
    return None


def _smoothed(sample: Sample) -> tuple[Array, Array]:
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


def net_benefit(sample: Sample, thresholds: Array, prevalence: float | None = None) -> tuple[Array, Array]:
    """The net benefit of treating risks at or above each threshold, and that of treating everyone."""
    treated = [_at_or_above(sample, label, np.append(thresholds, -np.inf)) for label in (CASE, CONTROL)]
    (hits, cases), (alarms, controls) = ((own[:-1], own[-1]) for own in treated)
    if prevalence is not None:
        hits, alarms = prevalence * ratio(hits, cases), (1 - prevalence) * ratio(alarms, controls)
        cases, controls = prevalence * ratio(cases, cases), (1 - prevalence) * ratio(controls, controls)
    odds = thresholds / (1 - thresholds)
    return ratio(hits - alarms * odds, cases + controls), ratio(cases - controls * odds, cases + controls)


def benefit_of_zones(sample: Sample, lowest: int, thresholds: Array, prevalence: float | None) -> tuple[Array, Array]:
    """As `net_benefit`, where those in the zone `lowest` or above it are treated at every threshold."""
    assert sample.zone is not None
    return net_benefit(replace(sample, marker=np.where(sample.zone >= lowest, 1.0, -1.0)), thresholds, prevalence)


def _at_or_above(sample: Sample, label: int, thresholds: Array) -> Array:
    own = sample.classes[label == CONTROL]
    return own.total - own.below(thresholds)


@dataclass(frozen=True)
class CalibrationBins:
    predicted: Array
    observed: Array
    lower: Array
    upper: Array


def calibration_bins(sample: Sample, level: float) -> CalibrationBins:
    """The mean risk and the share with disease in up to ten bins of equal size."""
    sample = sample.take(sample.outcome != UNLABELLED)
    count = min(10, max(2, len(sample) // 20))
    edges = np.quantile(sample.marker, np.linspace(0, 1, count + 1)[1:-1]) if len(sample) else np.empty(0)
    bins = np.unique(np.searchsorted(edges, sample.marker), return_inverse=True)[1]
    weight = np.ones(len(sample)) if sample.label_weight is None else sample.label_weight
    observed = Counts.of_outcomes(sample, bins, bins.max(initial=-1) + 1).probabilities(level)[:, :, 0]
    return CalibrationBins(ratio(np.bincount(bins, weight * sample.marker), np.bincount(bins, weight)), *observed)
