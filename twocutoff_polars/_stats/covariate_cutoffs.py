"""Covariate-specific cutoffs: a look-up table that holds a sensitivity and a specificity for each kind of patient.

The marker's mean and spread in each class are fitted by an additive regression, and then averaged within round bands.
A cutoff is its band's mean, plus its spread times one quantile of all the class's residuals.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import reduce

import numpy as np
lazy from scipy.special import log_ndtr

from twocutoff_polars._runtime.arrays import Array, Floats, Integers, thinned
from twocutoff_polars._stats.empirical_bayes import mackay_variance
from twocutoff_polars._stats.quantiles import sample_quantile
from twocutoff_polars._stats.ranked import Ranked
from twocutoff_polars._stats.sample import CASE, CONTROL, Sample
from twocutoff_polars._stats.scale import Cells, LogOdds, Scale, choose_scale, detection_limits, sorted_into
from twocutoff_polars._stats.values import sums_by
from twocutoff_polars._stats.variance import worst_design_effect

type Quantile = Callable[[Ranked, float], Floats]  # the value with this share of a class at or above it

# The bands. These keep the table short enough for a laboratory to print.
_MOST_BANDS = {1: 14, 2: 10, 3: 8}  # of a numeric column, by the number of columns
_FEW_VALUES = 6  # each of so few gets a band
_STEADY = 0.3  # in the marker's SD: a band within which the cutoffs move less than this need not be cut
_CLEAR_Z = 2.5  # from which a step keeps its edge, and a band follows its own tail; see benchmarks/designs_sites.py
_EDGE_SHARES = np.concatenate([[0.005, 0.01, 0.02], np.linspace(0.03, 0.97, 48), [0.98, 0.99, 0.995]])

# The fit. These serve `benchmarks/sites_study.py varying`, and the detection limits in tests/test_varying.py.
_KNOTS = (0.002, 0.03, 0.1, 0.25, 0.5, 0.75, 0.9, 0.97, 0.998)  # quantiles; the outer two winsorise the column
_SPREAD_PENALTY = 5  # the spread's effects are noisier than the mean's, so they are shrunk this much harder
_FLAT = 1e6  # the penalty that leaves no effect, since censoring hides how the spread varies
_CENSORED_SDS = 3  # censoring shrinks the SD, so values are then winsorised at this many times the distance

_FEWEST = 10  # complete rows of each class: the usual ten events for a variable
_WILD = 5  # spreads, or about four SDs, at which a residual is winsorised
_EM_ROUNDS, _EM_TOLERANCE = 100, 0.0005  # in SDs, which is well within the rounding of the cutoffs
_MOST_ROWS, _BLOCK = 20_000, 1 << 16  # that place knots and edges, and that are multiplied at once; for speed


@dataclass(frozen=True)
class Axis:
    """A column's bands. A band of numbers starts at an edge and ends below the next."""

    edges: tuple[float, ...] = ()
    levels: tuple[str, ...] | None = None  # for categories, whose values are places among these

    def __len__(self) -> int:
        return len(self.edges) + 1 if self.levels is None else len(self.levels)

    def band_of(self, values: Floats) -> Integers:
        """-1 for a value that is missing, or a category that has no band."""
        if self.levels is None:
            return np.where(np.isfinite(values), np.searchsorted(self.edges, values, "right"), -1)
        return np.where(values < len(self), values, -1).astype(np.intp)


@dataclass(frozen=True)
class Lookup:
    """A group's cutoffs as a table, with a pair for each kind of patient."""

    axes: tuple[Axis, ...]
    pairs: Floats  # a dimension for each axis, and a last one for the lower and the upper cutoff
    plain: Floats  # the pair for a row that lacks a value

    def oriented(self, sign: int) -> Lookup:
        return self if sign > 0 else replace(self, pairs=0 - self.pairs[..., ::-1], plain=0 - self.plain[::-1])

    def pairs_for(self, columns: Sequence[Floats]) -> Floats:
        bands = [axis.band_of(column) for axis, column in zip(self.axes, columns, strict=True)]
        cells = np.ravel_multi_index(bands, self.pairs.shape[:-1], mode="clip")
        cells[np.min(bands, axis=0) < 0] = -1
        return np.vstack([self.pairs.reshape(-1, 2), self.plain]).take(cells, axis=0)


def too_few_for_bands(sample: Sample) -> bool:
    """Whether a band with a tenth of the patients could lie well off the fit, with too few of a class to show it."""
    complete = sample.take(sample.trained & sample.complete())
    sizes = Cells.of(complete.outcome.astype(np.intp), 2, complete.label_weight).size
    return min(*sizes, complete.people(CASE), complete.people(CONTROL)) / 10 < _FEWEST


def varying_cutoffs(
    sample: Sample, axes: Sequence[Axis], targets: tuple[float, float], quantile: Quantile, plain: Floats, is_risk: bool
) -> Lookup | None:
    """The sample's confounders are the columns, and `axes` have the categories. None if there are too few rows."""
    rows = np.flatnonzero(sample.trained & sample.complete())
    if np.bincount(sample.outcome[rows], minlength=2).min() < _FEWEST:
        return None
    sample = sample.take(rows[sorted_into(sample.outcome[rows], sample.marker[rows])])
    cells = Cells.of(sample.outcome.astype(np.intp), 2, sample.label_weight)
    scale = LogOdds(1) if is_risk else choose_scale(sample.marker, cells)
    scaled = scale.forth(sample.marker)
    if not cells.moments(scaled)[1].any():
        return None
    floor, ceiling = detection_limits(sample.marker, cells)[0]
    censored = (sample.marker == ceiling).astype(np.intp) - (sample.marker == floor)
    fit = _LocationScale(sample, axes, cells, scaled, censored)
    scaled = fit.values
    bands = [axis.band_of(column) for axis, column in zip(fit.axes, sample.confounders, strict=True)]
    mean, spread = fit.in_bands(bands)
    rule_out = _side(replace(sample, marker=scaled), bands, mean[CASE], spread[CASE], targets[0], quantile, fit.weight)
    mirrored = replace(sample, marker=-scaled, outcome=1 - sample.outcome)
    rule_in = -_side(mirrored, bands, -mean[CONTROL], spread[CONTROL], targets[1], quantile, fit.weight)
    pairs = _printable(np.stack([rule_out, rule_in], axis=-1), scale, fit.sd).clip(floor, ceiling)
    for place, (axis, own) in enumerate(zip(fit.axes, bands, strict=True)):  # a category that this group lacks
        np.moveaxis(pairs, place, 0)[np.bincount(own, minlength=len(axis)) == 0] = plain
    return Lookup(fit.axes, pairs, plain)


class _LocationScale:
    """Each class's mean and spread as functions of the columns. `censored` is -1 at the floor and 1 at the ceiling."""

    def __init__(self, sample: Sample, axes: Sequence[Axis], cells: Cells, scaled: Floats, censored: Integers) -> None:
        visits = np.array([worst_design_effect(cells.rows[label], sample.people(label)) for label in (CONTROL, CASE)])
        self._sample, self.weight = sample, cells.weight / visits[cells.cell]
        self._model = _AdditiveModel(sample.confounders, axes, sample.outcome, self.weight)
        winsorised = cells.winsorised(scaled, cells.moments(scaled)[1] * _CENSORED_SDS * censored.any())
        values = _imputed(winsorised, censored, sample.outcome, lambda own: self._fitted(self._model.fit(own)))
        self.values = np.where(censored, censored * np.maximum(censored * values, censored * scaled), scaled)
        self._mean = self._model.fit(values)
        self._residuals = values - self._fitted(self._mean)
        distances = np.abs(self._residuals)
        self._spread = self._model.fit(distances, penalty=_FLAT if censored.any() else _SPREAD_PENALTY)
        self.sd = float(np.sqrt(cells.mean((values - cells.mean(values)[cells.cell]) ** 2)).mean())
        self._least = 0.2 * distances.mean() + 1e-6 * self.sd  # a linear fit of the spread could fall below zero
        self.axes = tuple(self._banded(place, axis, _MOST_BANDS[len(axes)]) for place, axis in enumerate(axes))

    def _fitted(self, coefficients: Floats) -> Floats:
        of_controls, of_cases = coefficients[:, :1] + sum(self._parts(coefficients))
        fitted: Floats = np.where(self._sample.outcome == CASE, of_cases, of_controls)
        return fitted

    def _parts(self, coefficients: Floats) -> list[Floats]:
        return [self._model.of(place, coefficients, own) for place, own in enumerate(self._sample.confounders)]

    def _banded(self, place: int, axis: Axis, most: int) -> Axis:
        tails = self._mean + 2 * np.array([[1], [-1]]) * self._spread  # about where the cutoffs lie

        def effect(values: Floats) -> Floats:
            return self._model.of(place, tails, values) / self.sd

        if axis.levels:
            return axis
        column = self._sample.confounders[place]
        ascending = thinned(np.sort(column), _MOST_ROWS)
        if len(different := np.unique(ascending)) <= _FEW_VALUES:
            return Axis(tuple(different[1:].tolist()))
        edges, fitted, steps = _candidates(ascending), self._model.of(place, self._mean, column), []
        for label in (CONTROL, CASE):
            rows = self._sample.outcome == label
            steps += _clear_step(column[rows], (self._residuals + fitted[label])[rows], self.weight[rows], edges)
        return Axis(_merged(edges, steps, ascending, effect(ascending), most))

    def in_bands(self, bands: Sequence[Integers]) -> tuple[Floats, Floats]:
        """For each class and cell, the mean and the spread."""
        tables = []
        for coefficients in (self._mean, self._spread):
            parts = zip(self._parts(coefficients), bands, self.axes, strict=True)
            means = [[self._band_means(own, band, len(axis)) for own in part] for part, band, axis in parts]
            of_classes = zip(coefficients[:, 0], zip(*means, strict=True), strict=True)
            tables.append(np.array([first + reduce(np.add.outer, own) for first, own in of_classes]))
        return tables[0], tables[1].clip(self._least)

    def _band_means(self, values: Floats, band: Integers, count: int) -> Floats:
        return sums_by(band, self.weight * values, count) / np.maximum(sums_by(band, self.weight, count), 1e-9)


class _AdditiveModel:
    """How a value depends on a few columns in each class: linear splines, shrunk by empirical Bayes.

    Each column has a line, bends that change its slope, and the same again for how the cases differ from the controls.
    Each of those four has a ridge of its own, so a column with no effect stays flat, and classes that agree share.
    """

    def __init__(self, columns: Sequence[Floats], axes: Sequence[Axis], outcome: Integers, weight: Floats) -> None:
        """The weights add up to their effective sample size."""
        self._columns, self._axes, self._outcome, self._weight = columns, axes, outcome, weight
        self._knots = [np.unique(np.quantile(thinned(np.sort(own), _MOST_ROWS), _KNOTS)) for own in columns]
        self._bends = [self._is_bend(place) for place in range(len(columns))]
        self._source = np.repeat(np.arange(len(columns)), list(map(len, self._bends)))

    def fit(self, values: Floats, penalty: float = 1) -> Floats:
        """For each class: the intercept, and a coefficient for each term.

        Each ridge is `penalty` times the one that the evidence suggests, and that of the bends at least twice.
        """
        grams = np.zeros((2, len(self._source) + 2, len(self._source) + 2))
        for first in range(0, len(values), _BLOCK):
            rows = slice(first, first + _BLOCK)
            terms = (self._terms(place, column[rows]) for place, column in enumerate(self._columns))
            block = np.vstack([np.ones(len(values[rows])), *terms, values[rows]])
            for label in (0, 1):
                grams[label] += (block * (self._weight[rows] * (self._outcome[rows] == label))) @ block.T
        bends = np.concatenate(self._bends)
        return _shrunk_fit(grams, 2 * self._source + bends, np.maximum(penalty, 1 + bends))

    def of(self, place: int, coefficients: Floats, values: Floats) -> Floats:
        """For each class, one column's part of the fit at these values."""
        part: Floats = coefficients[:, 1:][:, self._source == place] @ self._terms(place, values)
        return part

    def _is_bend(self, place: int) -> Integers:
        count = len(self._terms(place, self._columns[place][:1]))
        return np.zeros(count, np.intp) if self._axes[place].levels else np.minimum(np.arange(count), 1)

    def _terms(self, place: int, values: Floats) -> Floats:
        knots, axis = self._knots[place], self._axes[place]
        if axis.levels:
            return np.equal.outer(np.arange(len(axis)), values).astype(float)
        values, span = values.clip(knots[0], knots[-1]), (knots[-1] - knots[0]) or 1
        terms: Floats = np.vstack([values - knots[len(knots) // 2], np.abs(values - knots[1:-1, None])]) / span
        return terms


def _shrunk_fit(grams: Floats, families: Integers, penalty: Array) -> Floats:
    """`grams` are each class's products of the intercept, the terms and the values. Ridges are MacKay's."""
    size = grams[:, 0, 0]
    means = grams[:, 0, 1:] / size[:, None]
    centred = grams[:, 1:, 1:] - size[:, None, None] * means[:, :, None] * means[:, None, :]
    eye = np.eye(len(families))
    to_classes = np.array([np.hstack([eye, -eye / 2]), np.hstack([eye, eye / 2])])
    families = np.append(families, families + families.max() + 1)
    same_family = 1.0 * (families[:, None] == families)
    noise = first_noise = np.maximum(centred[:, -1, -1] / size, 1e-12 * (centred[:, -1, -1].sum() + 1))
    ridge, most = np.full(len(families), 1 / first_noise.mean()), 100 * first_noise.mean()
    crossed = to_classes.mT @ centred[:, :-1, :-1] @ to_classes
    with_values, penalties = np.matvec(to_classes.mT, centred[:, :-1, -1]), np.tile(penalty, 2)
    for _ in range(20):
        covariance = np.linalg.inv(crossed[0] / noise[0] + crossed[1] / noise[1] + np.diag(ridge))
        found = covariance @ ((1 / noise) @ with_values)
        determined = 1 - ridge * covariance.diagonal()
        squares, count = found**2 @ same_family, penalties * (determined @ same_family)
        prior_variance = mackay_variance(squares + 5e-13 * noise.sum(), count, 0, 1e-6)  # padded against 0/0
        shared, apart = prior_variance.reshape(2, -1)
        np.maximum(apart, shared * (penalty == 1), out=apart)  # the classes' slopes may differ by as much as their size
        ridge = 1 / np.minimum(prior_variance, most)  # never zero: categories are collinear
        unexplained = centred[:, -1, -1] + (crossed @ found - 2 * with_values) @ found
        noise = np.maximum(unexplained / size, 0.01 * first_noise)
    slopes = to_classes @ found
    return np.column_stack([means[:, -1] - (means[:, :-1] * slopes).sum(axis=1), slopes])


def _imputed(values: Floats, side: Integers, outcome: Integers, fitted: Callable[[Floats], Floats]) -> Floats:
    """The values, with those censored at a detection limit at their expectation under a Tobit regression, by EM.

    `side` is -1 at the floor, 1 at the ceiling and otherwise 0. `fitted` gives each row's mean from all rows' values.
    """
    rows = np.flatnonzero(side)
    filled, unseen = values.copy(), np.zeros(len(values))  # the variance that an expectation leaves out
    for _ in range(_EM_ROUNDS if len(rows) else 0):
        mean = fitted(filled)
        variance = np.bincount(outcome, (filled - mean) ** 2 + unseen) / np.bincount(outcome)
        sd = np.sqrt(np.maximum(variance, 0.05 * variance.max()))[outcome[rows]]
        beyond = side[rows] * (values[rows] - mean[rows]) / sd
        hazard = np.exp(-(beyond**2) / 2 - log_ndtr(-beyond)) / np.sqrt(2 * np.pi)
        expected = mean[rows] + side[rows] * sd * hazard
        change = np.abs(expected - filled[rows]) / sd
        filled[rows], unseen[rows] = expected, sd**2 * (1 + beyond * hazard - hazard**2)
        if change.mean() < _EM_TOLERANCE:
            break
    return filled


def _clear_step(column: Floats, values: Floats, weight: Floats, edges: Sequence[float]) -> list[float]:
    """The edge, if any, at which the values clearly step off their straight line. A smooth fit would blur that."""
    along, values = (own - np.average(own, weights=weight) for own in (column.astype(float), values))
    squares = weight @ along**2 or 1
    residuals = values - along * (weight @ (along * values)) / squares
    band = np.searchsorted(edges, column, "right")
    size, tilt, score = (sums_by(band, weight * own, len(edges) + 1).cumsum()[:-1] for own in (1, along, residuals))
    variance = (size * (1 - size / weight.sum()) - tilt**2 / squares) * np.average(residuals**2, weights=weight)
    evidence = score**2 / (np.abs(variance) + 1e-9 * (weight @ values**2 or 1))
    return [edges[evidence.argmax()]] if evidence.max(initial=0) > _CLEAR_Z**2 else []


def _merged(
    edges: list[float], steps: Sequence[float], ascending: Floats, effects: Floats, most: int
) -> tuple[float, ...]:
    """The edges of two to `most` bands: the `steps`, and others that lie closest where the cutoffs change most.

    `effects` has a line for each cutoff at the `ascending` values, in the marker's SD.
    """
    starts = ascending.searchsorted([-math.inf, *edges])
    low, high = (extreme.reduceat(effects, starts, axis=1) for extreme in (np.minimum, np.maximum))
    while len(edges) > 1:
        joint_low, joint_high = np.minimum(low[:, :-1], low[:, 1:]), np.maximum(high[:, :-1], high[:, 1:])
        moves = np.where(np.isin(edges, steps), np.inf, (joint_high - joint_low).max(axis=0))
        place = int(moves.round(6).argmin())  # so that the last bit of rounding breaks no tie
        if moves[place] > _STEADY and len(edges) < most:
            break
        low[:, place + 1], high[:, place + 1] = joint_low[:, place], joint_high[:, place]
        low, high = np.delete(low, place, axis=1), np.delete(high, place, axis=1)
        del edges[place]
    return tuple(edges)


def _candidates(ascending: Floats) -> list[float]:
    """Quantiles, rounded to 1, 2 or 5 times a power of ten, with a few rows between any two."""
    low, high = np.quantile(ascending, [0.1, 0.9])
    wanted = (high - low or np.ptp(ascending)) / 6
    power = math.floor(math.log10(wanted))
    step = (1, 2, 5)[np.searchsorted([1.5, 2.5], wanted / 10.0**power)] * 10.0**power
    edges, fewest, first = [], min(5, len(ascending) // 4), 0
    for multiple in np.unique(np.rint(np.quantile(ascending, _EDGE_SHARES) / step)).tolist():
        start = ascending.searchsorted(edge := round(multiple * step, -power) + 0.0)
        if min(start - first, len(ascending) - start) >= fewest:
            edges.append(edge)
            first = start
    return edges


def _side(
    sample: Sample,
    bands: Sequence[Integers],
    mean: Floats,
    spread: Floats,
    target: float,
    quantile: Quantile,
    weight: Floats,
) -> Floats:
    """Each cell's rule-out cutoff.

    The fit shrinks what few cases show, so a band goes down to its own cases' mean. One that mixes unlike patients has
    a longer tail than the others, so it goes further if its cases would still clearly miss the target.
    """
    cell, is_case = tuple(bands), sample.outcome == CASE
    residuals = (sample.marker - mean[cell]) / spread[cell]
    own, weight = residuals[is_case].clip(-_WILD, _WILD), weight[is_case]
    own -= np.average(own, weights=weight)
    lowered, highest = np.zeros(mean.shape), np.full(mean.shape, np.inf)
    for axis, band in enumerate(bands):
        size, total = (np.bincount(band[is_case], part, mean.shape[axis]) for part in (weight, weight * own))
        tails, others = np.full(len(size), np.inf), [other for other in range(mean.ndim) if other != axis]
        for place in np.flatnonzero(size >= _FEWEST).tolist():
            least = max(target - _CLEAR_Z * math.sqrt(target * (1 - target) / size[place]), 0)
            tails[place] = sample_quantile(Ranked.of(residuals[is_case], weight, band[is_case] == place), least).item()
        lowered = np.minimum(lowered, np.expand_dims(total / np.maximum(size, 1e-9), others))
        highest = np.minimum(highest, np.expand_dims(tails, others))
    cases = Ranked.of(residuals - lowered[cell], sample.label_weight, is_case, subjects=sample.subject)
    cutoffs: Floats = mean + spread * np.minimum(lowered + quantile(cases, target).item(), highest)
    return cutoffs


def _printable(scaled: Floats, scale: Scale, sd: float) -> Floats:
    """Pairs on the marker's own scale, rounded outward to about a hundredth of its spread. Crossed ones merge."""
    pairs = scale.back(scaled)
    spread = np.abs(scale.back(scaled + sd / 2) - scale.back(scaled - sd / 2)).min(axis=-1)
    power = np.floor(np.log10(np.maximum(spread, 1e-100) / 50)).astype(int)
    low, high = (pairs[..., side] / 10.0**power for side in (0, 1))
    low, high = np.floor(low + 1e-7), np.ceil(high - 1e-7)  # a cutoff on a recorded value stays on it
    middle = np.rint((low + high) / 2)
    steps = np.stack([np.minimum(low, middle), np.maximum(high, middle)], axis=-1)
    texts = zip(steps.ravel().tolist(), power.repeat(2).tolist(), strict=True)
    return np.reshape([float(f"{step:.0f}e{own}") for step, own in texts], steps.shape)
