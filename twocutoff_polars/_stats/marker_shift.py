"""A proportional bias and a prevalence, from values with no outcomes and the two classes of a study.

The new values are a mixture of the study's cases and controls, each multiplied by one factor. They are counted in a few
cells, whose edges lie between reported values, so rounding and detection limits are interval censoring. The fit
minimises Freeman and Tukey's chi-square (a Hellinger distance), with the sampling error of both samples in each cell's
variance. Its profile gives the intervals and the test of no bias, and its minimum the test of fit.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
lazy from scipy.special import chdtrc, chdtri, ndtr, ndtri

from twocutoff_polars._runtime.arrays import Floats, Integers
from twocutoff_polars._stats.inference import wilson
from twocutoff_polars._stats.sample import Sample
from twocutoff_polars._stats.scale import Scale
from twocutoff_polars._stats.values import sums_by
from twocutoff_polars._stats.variance import design_effect_of

SCORES: Floats = np.arange(-16, 17) / 4  # the normal scores at which a class's quantiles are kept
_FINE = np.arange(-160, 161) / 20  # those at which they are smoothed
_BANDWIDTH = 2  # in normal scores, times n^(-1/3), which is the rate that suits a distribution function
_TRIMMED = 2  # people at each end of a class, whose values do not enter its quantiles
_FEWEST_CELLS, _MOST_CELLS = 4, 12  # more cells add little information
_GRID_DENSITY = 16  # times √n factors are tried, which puts them about a fifth of a standard error apart
_STRAYS = 0.1  # as a share of the rows in a pile
_KNEES = (1e-6, 0.1, 0.3, 1)  # of the inverse hyperbolic sine, in mean absolute values. The first is a logarithm
_CLEARLY = 3  # times as bent must the plot be on the logarithm, before another scale is taken
_PILE_ROWS, _PILE_SHARE = 3, 0.02  # so many ties at an end are a detection limit


@dataclass(frozen=True)
class Values:
    """A sample's different values, in order."""

    values: Floats
    rows: Integers  # that have each
    shares: Floats  # of the weight, that each has
    size: float  # the effective sample size

    @classmethod
    def of(cls, sample: Sample) -> Values:
        """The effective size is Kish's in the fifth of the values with the heaviest rows, over the design effect."""
        values, rows = _piled(*np.unique(sample.marker, return_counts=True))
        if sample.label_weight is None and sample.subject is None:
            return cls(values, rows, rows / len(sample), len(sample))
        place = values.searchsorted(sample.marker).clip(max=len(values) - 1)
        weight = sample.label_weight_or_ones() / sample.label_weight_or_ones().sum()
        shares = sums_by(place, weight)
        rank = (shares.cumsum() - shares / 2)[place]
        fifth = (5 * rank).astype(np.intp)
        heaviest = (sums_by(fifth, weight**2)[fifth] / sums_by(fifth, weight)[fifth]).max(initial=0)
        effect = design_effect_of(sample, np.ones(len(sample), bool), rank)
        return cls(values, rows, shares, round(1 / float(heaviest * effect), 6) if len(sample) else 0)

    @cached_property
    def edges(self) -> Floats:
        """Where one reported value gives way to the next: half a step of rounding from the less common of the two.

        So a floor ends at the first value above it, whichever number stands for the results below.
        """
        low, high = self.values[:-1], self.values[1:]
        gaps = np.concatenate([[np.inf], high - low, [np.inf]])
        half = np.minimum(np.minimum(gaps[:-2], gaps[2:]), gaps[1:-1]) / 2
        more = np.diff(self.rows)
        return np.where(more > 0, low + half, np.where(more < 0, high - half, (low + high) / 2))

    @cached_property
    def below(self) -> Floats:
        """The share below each edge."""
        return self.shares.cumsum()[:-1]

    def threshold(self, cutoff: float, inclusive: bool) -> float:
        """The true value under which a result is reported as below the cutoff, or `inclusive` of it."""
        place = int(self.values.searchsorted(cutoff, "right" if inclusive else "left"))
        if 0 < place < len(self.values):
            return float(self.edges[place - 1]) if self.rows[place - 1 : place + 1].max() > 1 else cutoff
        end = -1 if place else 0
        is_limit = self.rows[end] >= max(_PILE_ROWS, _PILE_SHARE * self.rows.sum())
        return (math.inf if place else -math.inf) if is_limit and not math.isnan(cutoff) else cutoff


def _piled(values: Floats, rows: Integers) -> tuple[Floats, Integers]:
    """The most common value is a floor or a ceiling if few rows stray past it. Those are counted with it."""
    if len(values) < 3:
        return values, rows
    mode = int(rows.argmax())
    below, above = rows[:mode].sum(), rows[mode + 1 :].sum()
    if min(below, above) > _STRAYS * rows[mode]:
        return values, rows
    if below <= above:
        return values[mode:], np.append(below + rows[mode], rows[mode + 1 :])
    return values[: mode + 1], np.append(rows[:mode], rows[mode] + above)


class Distribution(NamedTuple):
    """One class of a study."""

    quantiles: Floats  # at SCORES
    size: float  # the effective sample size

    @classmethod
    def of(cls, own: Values) -> Distribution | None:
        """Its normal quantile plot, smoothed, and continued straight into the tails and under a floor.

        The scale is the logarithm, unless another makes the plot clearly straighter. None if it has too few values.
        """
        kept = np.minimum(own.below, 1 - own.below) * own.size >= _TRIMMED - 1e-6
        if kept.sum() < 2:
            return None
        edges, scores = own.edges[kept], ndtri(own.below[kept])
        scales = [Scale(float(np.abs(edges).mean()) * knee) for knee in _KNEES]
        bent = 1 - np.corrcoef(scores, [scale.forth(edges) for scale in scales])[0, 1:].round(9)
        scale = scales[0 if bent[0] <= _CLEARLY * bent.min() else bent.argmin()]
        scaled, reach = scale.forth(edges), min(1, scores[-1] - scores[0])
        inner = np.interp([scores[0] + reach, scores[-1] - reach], scores, scaled)
        line = np.interp(_FINE, scores, scaled)
        line += np.minimum(_FINE - scores[0], 0) * (inner[0] - scaled[0]) / reach
        line += np.maximum(_FINE - scores[-1], 0) * (scaled[-1] - inner[1]) / reach
        kernel = np.exp(-0.5 * ((SCORES[:, None] - _FINE) * own.size ** (1 / 3) / _BANDWIDTH) ** 2)
        return cls(scale.back((kernel * line).sum(axis=1) / kernel.sum(axis=1)), own.size)

    def below(self, values: Floats) -> Floats:
        """The distribution function."""
        shares: Floats = ndtr(np.interp(values, self.quantiles, SCORES, -np.inf, np.inf))
        return shares

    def cells(self, edges: Floats) -> Floats:
        """The shares of the cells that the edges, along the first axis, divide."""
        return np.diff(self.below(edges), axis=0, prepend=0, append=1)

    def moved_by(self, factor: float) -> float:
        """The largest share that the factor takes across any one cutoff: the Kolmogorov distance."""
        return float(np.abs(self.below(self.quantiles / factor) - self.below(self.quantiles)).max())


class Shift(NamedTuple):
    """`factor` and `prevalence` hold the estimate and its two limits."""

    factor: Floats
    prevalence: Floats
    p_shift: float  # of the test that the factor is 1
    p_fit: float
    moved: float  # the share of a class that the factor takes across a cutoff, at most
    misfit: float  # the share of the values that would have to change cell for a perfect fit


def fit_shift(new: Values, controls: Distribution, cases: Distribution, level: float) -> Shift:
    """`new` needs two different values. Where factors far apart fit, the estimate is the one nearest to 1.

    That happens when all are of one class: healthy people look like ill people on an assay that reads low.
    """
    chosen = _cell_edges(new)
    observed = np.diff(new.below[chosen], prepend=0, append=1).clip(0)[:, None]
    logs = _log_factors(new, controls, cases)
    edges = new.edges[chosen, None] / np.exp(logs)
    shares = controls.cells(edges), cases.cells(edges)
    prevalence, error, chi_square = _profile(observed, *shares, (new.size, controls.size, cases.size))

    excess = chi_square - chi_square.min()
    # Fits with another prevalence rest on other people of the study, so they differ by more noise than one degree of
    # freedom allows for: by that of every cell, where one has only cases and the other only controls.
    freedom = 1 + max(len(observed) - 3, 0) * (prevalence - prevalence[excess.argmin()]) ** 2
    p_values = chdtrc(freedom, excess)
    inside = np.flatnonzero(p_values >= 1 - level)
    # No bias is rejected if the interval leaves it out. In a gap between two fits, it takes every degree of freedom.
    zero = np.abs(logs).argmin()
    p_shift = min(p_values[: zero + 1].max(), p_values[zero:].max(), chdtrc(max(len(observed) - 2, 1), excess[zero]))
    stretch = np.cumsum(np.diff(inside, prepend=-2) > 1)
    nearest = inside[stretch == stretch[np.abs(logs[inside]).argmin()]]
    best = nearest[excess[nearest].argmin()]
    halfway = np.concatenate([[-np.inf], (logs[1:] + logs[:-1]) / 2, [np.inf]])
    reach = error[inside] * np.sqrt(np.maximum(chdtri(freedom[inside], 1 - level) - excess[inside], 0))
    limits = (prevalence[inside] - reach).min(), (prevalence[inside] + reach).max()
    fitted = (1 - prevalence[best]) * shares[0][:, best] + prevalence[best] * shares[1][:, best]
    return Shift(
        np.exp([logs[best], halfway[inside[0]], halfway[inside[-1] + 1]]),
        np.clip([prevalence[best], *limits], 0, 1),
        p_shift,
        # One degree of freedom more than usual, since the prevalence is not free at 0 or 1, nor for a weak marker.
        chdtrc(len(observed) - 2, chi_square.min()) if len(observed) > 2 else math.nan,
        max(own.moved_by(math.exp(logs[best])) for own in (controls, cases)),
        np.abs(observed[:, 0] - fitted).sum() / 2,
    )


def share_below(own: Distribution, threshold: float, factor: Floats, level: float) -> Floats:
    """A class's share below a threshold under `Shift.factor`, and its limits.

    The factor's limits and the study's add in quadrature on the arcsine scale. The study's are Wilson's, give or take
    the people whom the baseline leaves out of a tail.
    """
    shares = own.below(threshold / factor.clip(1e-100, 1e100))
    if not math.isfinite(threshold):
        return shares
    lower, upper = wilson((shares[0] + np.array([-_TRIMMED, _TRIMMED]) / own.size).clip(0, 1), own.size, level)
    angles = np.arcsin(np.sqrt([shares[0], shares.min(), shares.max(), lower[0], upper[1]]))
    reach = np.hypot(angles[1:3] - angles[0], angles[3:] - angles[0])
    limits = np.sin((angles[0] + [-1, 1] * reach).clip(0, np.pi / 2)) ** 2
    return np.array([shares[0], *limits])


def _cell_edges(new: Values) -> Integers:
    """Which of the edges divide the cells. These narrow towards the tails, where the last holds about eight rows."""
    cells = min(max(int(math.sqrt(new.size / 3.2)), _FEWEST_CELLS), _MOST_CELLS)
    wanted = (1 - np.cos(np.arange(1, cells) * np.pi / cells)) / 2
    return np.unique(((new.below[1:] + new.below[:-1]) / 2).searchsorted(wanted + 1e-9))


def _log_factors(new: Values, controls: Distribution, cases: Distribution) -> Floats:
    """A grid of all that might fit, and 0. A mixture's quartile lies between those of its classes."""
    quartiles = new.below.searchsorted(np.array([0.25, 0.75]) + 1e-9).clip(max=len(new.below) - 1)
    place = quartiles[np.abs(new.edges[quartiles]).argmax()]
    margin = 0.25 + 6 * math.sqrt(1 / new.size + 1 / min(controls.size, cases.size))  # over four standard errors
    scores = ndtri(new.below[place]) + np.array([-margin, margin])
    ends = np.array([np.interp(scores, SCORES, own.quantiles) for own in (controls, cases)])
    ends = ends / (new.edges[place] or np.abs(new.values).max())
    largest = np.abs(ends).max()
    smallest = ends.min() if ends.min() > 0 else largest / 100  # classes that straddle zero set no bound
    points = _GRID_DENSITY / math.sqrt(1 / new.size + 1 / (controls.size + cases.size))
    return np.union1d(-np.linspace(math.log(smallest), math.log(largest), int(points) + 100), [0])


def _profile(
    observed: Floats, controls: Floats, cases: Floats, sizes: tuple[float, float, float]
) -> tuple[Floats, Floats, Floats]:
    """For each factor: the best prevalence, by Gauss–Newton steps, its standard error, and the chi-square.

    The shares have a row for each cell, and a column for each factor.
    """
    n, n_controls, n_cases = sizes
    gap, root = cases - controls, np.sqrt(observed)
    scaled = gap / (observed + 1 / n)
    step = ((observed - controls) * scaled).sum(axis=0) / ((gap * scaled).sum(axis=0) + 1e-12)
    prevalence = np.zeros(len(step))
    for _ in range(4):
        prevalence = (prevalence + step).clip(0, 1)
        of_cases, of_controls = prevalence * cases, (1 - prevalence) * controls
        expected = of_cases + of_controls + 1e-12
        # A share's square root has a variance of 1/4n, in the new rows and in each of the study's classes.
        of_study = (of_cases * (prevalence / n_cases) + of_controls * ((1 - prevalence) / n_controls)) / expected
        weight, fitted = 4 / (1 / n + of_study), np.sqrt(expected)
        slope, residual = gap / (2 * fitted), root - fitted
        weighted = weight * slope
        information = (weighted * slope).sum(axis=0) + 1e-12
        step = (weighted * residual).sum(axis=0) / information
    # Where a class is absent, so is its expected count. The standard error then rests on the rows that were seen.
    information = (weight * (gap / (root + fitted)) ** 2).sum(axis=0) + 1e-12
    return prevalence, information**-0.5, (weight * residual**2).sum(axis=0)
