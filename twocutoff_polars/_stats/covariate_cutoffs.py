"""Covariate-specific cutoffs: a look-up table that holds a sensitivity and a specificity for each kind of patient.

The marker's mean and spread in each class are fitted by an additive regression, and then averaged within round bands.
A cutoff is its band's mean, plus its spread times one quantile of all the class's residuals.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import reduce

import numpy as np

from twocutoff_polars._runtime.arrays import Array, thinned
from twocutoff_polars._stats.quantiles import highest_keeping
from twocutoff_polars._stats.sample import CASE, CONTROL, Ranked, Sample
from twocutoff_polars._stats.scale import Cells, LogOdds, Scale, choose_scale, detection_limits, sorted_into


@dataclass(frozen=True)
class Axis:
    """A column's bands. A band of numbers starts at an edge and ends below the next."""

    edges: tuple[float, ...] = ()
    levels: tuple[str, ...] | None = None  # for categories, whose values are places among these

    def __len__(self) -> int:
        return len(self.edges) + 1 if self.levels is None else len(self.levels)

    def band_of(self, values: Array) -> Array:
        """-1 for a value that is missing, or a category that has no band."""
        if self.levels is None:
            return np.where(np.isfinite(values), np.searchsorted(self.edges, values, "right"), -1)
        return np.where(values < len(self), values, -1).astype(np.intp)


@dataclass(frozen=True)
class Lookup:
    axes: tuple[Axis, ...]
    pairs: Array  # a dimension for each axis, and a last one for the lower and the upper cutoff
    plain: Array  # the pair for a row that lacks a value

    def oriented(self, sign: int) -> "Lookup":
        return self if sign > 0 else replace(self, pairs=0 - self.pairs[..., ::-1], plain=0 - self.plain[::-1])

    def pairs_for(self, columns: Sequence[Array]) -> Array:
        bands = [axis.band_of(column) for axis, column in zip(self.axes, columns, strict=True)]
        cells = np.ravel_multi_index(bands, self.pairs.shape[:-1], mode="clip")
        cells[np.min(bands, axis=0) < 0] = -1
        return np.vstack([self.pairs.reshape(-1, 2), self.plain]).take(cells, axis=0)


_MOST_BANDS = {1: 14, 2: 10, 3: 8}  # of a numeric column, by the number of columns
_FEWEST = 10  # complete rows of each class
_CLEAR_MISS = 3.3  # the z score by which a band must miss its target, to get a cutoff from its own rows


def varying_cutoffs(
    sample: Sample, axes: Sequence[Axis], targets: tuple[float, float], plain: Array, is_risk: bool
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
    fit = _Fit(sample, axes, cells, scaled, 1 * (sample.marker == ceiling) - (sample.marker == floor))
    scaled = fit.values
    bands = [axis.band_of(column) for axis, column in zip(fit.axes, sample.confounders, strict=True)]
    (mean, spread), ends = fit.in_bands(bands), scale.forth(np.array([floor, ceiling]))
    rule_out = _side(replace(sample, marker=scaled), bands, mean[CASE], spread[CASE], targets[0], fit.weight, ends)
    mirrored = replace(sample, marker=-scaled, outcome=1 - sample.outcome)
    rule_in = -_side(mirrored, bands, -mean[CONTROL], spread[CONTROL], targets[1], fit.weight, -ends[::-1])
    pairs = _printable(np.stack([rule_out, rule_in], axis=-1), scale, fit.sd).clip(floor, ceiling)
    for place, (axis, own) in enumerate(zip(fit.axes, bands, strict=True)):  # a category that this group lacks
        np.moveaxis(pairs, place, 0)[np.bincount(own, minlength=len(axis)) == 0] = plain
    return Lookup(fit.axes, pairs, plain)


class _Fit:
    def __init__(self, sample: Sample, axes: Sequence[Axis], cells: Cells, scaled: Array, censored: Array) -> None:
        people = np.array([sample.people(CONTROL), sample.people(CASE)]) / cells.rows
        self._sample, self.weight = sample, cells.weight * people[cells.cell]
        self._effects = Effects(sample.confounders, axes, sample.outcome, self.weight)
        winsorised = cells.winsorised(scaled, cells.moments(scaled)[1] * 3 * censored.any())  # a pile shrinks the SD
        values = uncensored(winsorised, censored, sample.outcome, lambda own: self._fitted(self._effects.fit(own)))
        self.values = np.where(censored, censored * np.maximum(censored * values, censored * scaled), scaled)
        self._mean = self._effects.fit(values)
        distances = np.abs(values - self._fitted(self._mean))
        self._spread = self._effects.fit(distances, doubt=1e6 if censored.any() else 5)  # a pile hides the spread
        self.sd = float(np.sqrt(cells.mean((values - cells.mean(values)[cells.cell]) ** 2)).mean())
        self._least = 0.2 * distances.mean() + 1e-6 * self.sd
        self.axes = tuple(self._banded(place, axis, _MOST_BANDS[len(axes)]) for place, axis in enumerate(axes))

    def _fitted(self, coefficients: Array) -> Array:
        of_classes = coefficients[:, :1] + sum(self._parts(coefficients))
        return np.where(self._sample.outcome == CASE, of_classes[CASE], of_classes[CONTROL])

    def _parts(self, coefficients: Array) -> list[Array]:
        return [self._effects.of(place, coefficients, own) for place, own in enumerate(self._sample.confounders)]

    def _banded(self, place: int, axis: Axis, most: int) -> Axis:
        tails = self._mean + 2 * np.array([[1], [-1]]) * self._spread  # about where the cutoffs lie

        def effect(values: Array) -> Array:
            return self._effects.of(place, tails, values) / self.sd

        return axis if axis.levels else Axis(round_edges(self._sample.confounders[place], effect, most))

    def in_bands(self, bands: Sequence[Array]) -> tuple[Array, Array]:
        """For each class and cell, the mean and the spread."""
        tables = []
        for coefficients in (self._mean, self._spread):
            parts = zip(self._parts(coefficients), bands, self.axes, strict=True)
            means = [[self._band_means(own, band, len(axis)) for own in part] for part, band, axis in parts]
            of_classes = zip(coefficients[:, 0], zip(*means, strict=True), strict=True)
            tables.append(np.array([first + reduce(np.add.outer, own) for first, own in of_classes]))
        return tables[0], np.maximum(tables[1], self._least)

    def _band_means(self, values: Array, band: Array, count: int) -> Array:
        return np.bincount(band, self.weight * values, count) / np.maximum(np.bincount(band, self.weight, count), 1e-9)


def _side(
    sample: Sample, bands: Sequence[Array], mean: Array, spread: Array, target: float, worth: Array, ends: Array
) -> Array:
    """Each cell's rule-out cutoff. Where the fit fails a band, the band is lowered."""
    cell, is_case = tuple(bands), sample.outcome == CASE
    residuals = (sample.marker - mean[cell]) / spread[cell]
    place = np.full(mean.shape, highest_keeping(replace(sample, marker=residuals).classes[0], target))
    # Where a cutoff lies beyond the assay's range, the rows cannot show who would pass it.
    seen = is_case & (mean + spread * place > ends[0])[cell] & (mean + spread * place < ends[1])[cell]
    if _FEWEST <= seen.sum() < is_case.sum():
        place = np.minimum(place, highest_keeping(Ranked.of(residuals, sample.label_weight, seen), target))
    for axis, band in enumerate(bands):
        size, lost = (np.bincount(band, worth * rows) for rows in (is_case, is_case & (residuals < place[cell])))
        excess = np.sqrt(lost + 0.25) - np.sqrt((1 - target) * size + 0.5)
        for failed in np.flatnonzero(2 * excess > _CLEAR_MISS * np.sqrt(target)).tolist():
            own = Ranked.of(residuals, sample.label_weight, is_case & (band == failed))
            cells = np.moveaxis(place, axis, 0)[failed : failed + 1]
            np.minimum(cells, highest_keeping(own, target), out=cells)
    return mean + spread * place


def _printable(scaled: Array, scale: Scale, sd: float) -> Array:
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


_FEW_VALUES = 6  # each of so few gets a band
_STEADY = 0.3  # in the marker's SD: a band within which the cutoffs move less than this need not be cut
_EDGE_SHARES = np.concatenate([[0.005, 0.01, 0.02], np.linspace(0.03, 0.97, 48), [0.98, 0.99, 0.995]])


def round_edges(values: Array, effect: Callable[[Array], Array], most: int) -> tuple[float, ...]:
    """For two to `most` bands. `effect` gives a line for each cutoff, in the marker's SD."""
    ascending = thinned(np.sort(values), 20_000)
    if len(different := np.unique(ascending)) <= _FEW_VALUES:
        return tuple(different[1:].tolist())
    edges, effects = _candidates(ascending), effect(ascending)
    starts = ascending.searchsorted([-math.inf, *edges])
    low, high = (extreme.reduceat(effects, starts, axis=1) for extreme in (np.minimum, np.maximum))
    while len(edges) > 1:
        joint_low, joint_high = np.minimum(low[:, :-1], low[:, 1:]), np.maximum(high[:, :-1], high[:, 1:])
        moves = (joint_high - joint_low).max(axis=0)
        place = int(moves.argmin())
        if moves[place] > _STEADY and len(edges) < most:
            break
        low[:, place + 1], high[:, place + 1] = joint_low[:, place], joint_high[:, place]
        low, high = np.delete(low, place, axis=1), np.delete(high, place, axis=1)
        del edges[place]
    return tuple(edges)


def _candidates(ascending: Array) -> list[float]:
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


_ROUNDS = 100
_EM_SETTLED = 0.0005  # in SDs


def uncensored(values: Array, side: Array, outcome: Array, fitted: Callable[[Array], Array]) -> Array:
    """The values, with each censored one at its expectation under a normal regression, by EM.

    `side` is -1 at the floor, 1 at the ceiling and otherwise 0. `fitted` gives each row's mean from all rows' values.
    """
    from scipy.special import log_ndtr

    rows = np.flatnonzero(side)
    filled, unseen = values.copy(), np.zeros(len(values))  # the variance that an expectation leaves out
    for _ in range(_ROUNDS if len(rows) else 0):
        mean = fitted(filled)
        variance = np.bincount(outcome, (filled - mean) ** 2 + unseen) / np.bincount(outcome)
        sd = np.sqrt(np.maximum(variance, 0.05 * variance.max()))[outcome[rows]]
        beyond = side[rows] * (values[rows] - mean[rows]) / sd
        hazard = np.exp(-(beyond**2) / 2 - log_ndtr(-beyond)) / np.sqrt(2 * np.pi)
        expected = mean[rows] + side[rows] * sd * hazard
        change = np.abs(expected - filled[rows]) / sd
        filled[rows], unseen[rows] = expected, sd**2 * (1 + beyond * hazard - hazard**2)
        if change.mean() < _EM_SETTLED:
            break
    return filled


_KNOTS = (0.002, 0.03, 0.1, 0.25, 0.5, 0.75, 0.9, 0.97, 0.998)  # quantiles; the outer two winsorise the column
_BLOCK = 1 << 16


class Effects:
    def __init__(self, columns: Sequence[Array], axes: Sequence[Axis], outcome: Array, weight: Array) -> None:
        """The weights add up to the number of independent rows that they are worth."""
        self._columns, self._axes, self._outcome, self._weight = columns, axes, outcome, weight
        self._knots = [np.unique(np.quantile(thinned(np.sort(own), 20_000), _KNOTS)) for own in columns]
        self._bends = [self._is_bend(place) for place in range(len(columns))]
        self._source = np.repeat(np.arange(len(columns)), list(map(len, self._bends)))

    def fit(self, values: Array, doubt: float = 1) -> Array:
        """For each class: the intercept, and a coefficient for each term.

        An effect must be `doubt` times as clear as usual to count, and a bend at least twice.
        """
        grams = np.zeros((2, len(self._source) + 2, len(self._source) + 2))
        for first in range(0, len(values), _BLOCK):
            rows = slice(first, first + _BLOCK)
            terms = (self._terms(place, column[rows]) for place, column in enumerate(self._columns))
            block = np.vstack([np.ones(len(values[rows])), *terms, values[rows]])
            for label in (0, 1):
                grams[label] += (block * (self._weight[rows] * (self._outcome[rows] == label))) @ block.T
        bends = np.concatenate(self._bends)
        return _shrunk_fit(grams, 2 * self._source + bends, np.maximum(doubt, 1 + bends))

    def of(self, place: int, coefficients: Array, values: Array) -> Array:
        """For each class, one column's part of the fit at these values."""
        return coefficients[:, 1:][:, self._source == place] @ self._terms(place, values)

    def _is_bend(self, place: int) -> Array:
        count = len(self._terms(place, self._columns[place][:1]))
        return np.zeros(count, np.intp) if self._axes[place].levels else np.minimum(np.arange(count), 1)

    def _terms(self, place: int, values: Array) -> Array:
        knots, axis = self._knots[place], self._axes[place]
        if axis.levels:
            return 1.0 * (values == np.arange(len(axis))[:, None])
        values, span = values.clip(knots[0], knots[-1]), (knots[-1] - knots[0]) or 1
        return np.vstack([values - knots[len(knots) // 2], np.abs(values - knots[1:-1, None])]) / span


def _shrunk_fit(grams: Array, families: Array, doubt: Array) -> Array:
    """`grams` are each class's products of the intercept, the terms and the values. Ridges are MacKay's."""
    size = grams[:, 0, 0]
    means = grams[:, 0, 1:] / size[:, None]
    centred = grams[:, 1:, 1:] - size[:, None, None] * means[:, :, None] * means[:, None, :]
    eye = np.eye(len(families))
    to_classes = np.array([np.hstack([eye, -eye / 2]), np.hstack([eye, eye / 2])])
    families = np.append(families, families + families.max() + 1)
    kin = 1.0 * (families[:, None] == families)
    noise = first_noise = np.maximum(centred[:, -1, -1] / size, 1e-12 * (centred[:, -1, -1].sum() + 1))
    ridge = np.full(len(families), 1 / first_noise.mean())
    for _ in range(20):
        information = (to_classes.mT @ centred[:, :-1, :-1] @ to_classes / noise[:, None, None]).sum(axis=0)
        pull = np.einsum("ctk,ct->k", to_classes, centred[:, :-1, -1] / noise[:, None])
        covariance = np.linalg.inv(information + np.diag(ridge))
        found = covariance @ pull
        determined = 1 - ridge * covariance.diagonal()
        evidence = (found**2 @ kin + 1e-12 * noise.mean()) / (np.tile(doubt, 2) * (determined @ kin) + 1e-6)
        shared, apart = np.split(evidence, 2)
        np.maximum(apart, shared * (doubt == 1), out=apart)  # where there is a slope, the classes' may differ as much
        ridge = 1 / np.minimum(evidence, 100 * first_noise.mean())
        residual = np.hstack([-to_classes @ found, np.ones((2, 1))])
        noise = np.maximum(np.einsum("ci,cij,cj->c", residual, centred, residual) / size, 0.01 * first_noise)
    slopes = to_classes @ found
    return np.column_stack([means[:, -1] - (means[:, :-1] * slopes).sum(axis=1), slopes])
