"""The look-up table whose cutoffs hold a sensitivity and a specificity for each kind of patient.

The marker's mean and spread in each class are fitted smoothly, and then averaged within round bands. A cutoff is its
band's mean, plus its spread times one quantile of all the class's residuals.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce

import numpy as np

from twocutoff_polars._runtime.arrays import Array
from twocutoff_polars._stats.network.cells import Cells, sorted_into
from twocutoff_polars._stats.network.piles import piled_ends
from twocutoff_polars._stats.network.scale import LogOdds, Scale, choose_scale
from twocutoff_polars._stats.quantiles import highest_keeping
from twocutoff_polars._stats.ranked import Ranked
from twocutoff_polars._stats.sample import CASE, CONTROL, Sample
from twocutoff_polars._stats.varying.bands import round_edges
from twocutoff_polars._stats.varying.censoring import uncensored
from twocutoff_polars._stats.varying.effects import Effects
from twocutoff_polars._stats.varying.lookup import Axis, Lookup

_MOST_BANDS = {1: 14, 2: 10, 3: 8}  # of a numeric column, by the number of columns
_FEWEST = 10  # complete rows of each class
_CLEAR = 3.3  # the z score by which a band must miss its target, to get a cutoff from its own rows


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
    floor, ceiling = piled_ends(sample.marker, cells)[0]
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
        tamed = cells.tamed(scaled, cells.moments(scaled)[1] * 3 * censored.any())  # a pile shrinks the SD
        values = uncensored(tamed, censored, sample.outcome, lambda own: self._fitted(self._effects.fit(own)))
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
        for failed in np.flatnonzero(2 * excess > _CLEAR * np.sqrt(target)).tolist():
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
