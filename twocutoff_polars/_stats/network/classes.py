"""Each site's cases and controls as the whole network shows them. Any rule can read cutoffs from these.

A class takes its mean and spread from `shrink`, and its shape from the residuals of all sites. The site's own rows are
mixed in as far as sites differ in shape, so a large site ends at its own cutoffs.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from twocutoff_polars._runtime.arrays import Array
from twocutoff_polars._stats.bins import tie_starts
from twocutoff_polars._stats.inference import z_score
from twocutoff_polars._stats.network.cells import Cells, sorted_into
from twocutoff_polars._stats.network.scale import LogOdds, choose_scale
from twocutoff_polars._stats.network.shrinkage import Shrunk, shrink
from twocutoff_polars._stats.ranked import Ranked
from twocutoff_polars._stats.sample import CASE, CONTROL, Sample

_EDGES = (1 - np.cos(np.linspace(0, np.pi, 401))) / 2  # of the shares that stand for a shape; finest in the tails
_MIDDLES, _WIDTHS = (_EDGES[1:] + _EDGES[:-1]) / 2, np.diff(_EDGES)
_TAILS = (0.05, 0.15)  # at which the sites' shapes are compared
_LEAST_SHAPE_VARIANCE = 1 / 10_000  # so the others are worth at most this many rows, for the shape
_CLEAR = 8  # the deviance from which a site's tail is its own
_PILE = 0.02


@dataclass(frozen=True)
class _Shape:
    """Of one class."""

    residuals: Array  # at `_MIDDLES`
    size: float  # the rows that gave them
    own_share: Array  # for each site, how far its own rows count
    variance: float  # of a site's true tail share, over p(1 - p)

    def at(self, share: Array) -> Array:
        return np.interp(share, _MIDDLES, self.residuals)

    def density(self, share: float) -> float:
        tail = min(share, 1 - share)
        return float(1.2 * tail / max(self.at(share + 0.6 * tail) - self.at(share - 0.6 * tail), 0.1))


class Network:
    """The sites of one biomarker. Each sample rises with disease, and has a row with an outcome."""

    def __init__(self, samples: Sequence[Sample], is_risk: bool = False) -> None:
        values, cells, subject, totals = _labelled_rows(samples)
        self._scale = LogOdds(1) if is_risk else choose_scale(values, cells)
        scaled = self._scale.forth(values)
        if subject is not None:
            cells = replace(cells, weight=cells.weight / _cost_of_visits(scaled, cells, subject))
        self._ends = _piled_ends(values, cells)
        self._shrunk = shrink(scaled, cells)
        for _ in range(3 if np.isfinite(self._ends).any() else 0):
            scaled = _spread_piles(scaled, values, cells, self._ends, self._shrunk)
            self._shrunk = shrink(scaled, cells)
        self._values, self._cells, self.sizes = values, cells, cells.size.reshape(-1, 2)
        self._shapes = [_shape(scaled, cells, self._shrunk, label) for label in (CONTROL, CASE)]
        self._prevalence = _shrunk_prevalence(totals, self.sizes.sum(axis=1))
        ascending = np.sort(values)
        starts = tie_starts(ascending)
        self._recorded, self._tied = ascending[starts], np.diff(starts, append=len(values)) > 1

    @property
    def odd(self) -> Array:
        return self._shrunk.odd

    def classes(self, site: int) -> tuple[Ranked, Ranked]:
        """The cases and the controls."""
        prevalence = self._prevalence[site]
        return self._class(site, CASE, prevalence), self._class(site, CONTROL, 1 - prevalence)

    def worth(self, label: int, target: float) -> Array:
        """For each site, how many rows of its own would fix the cutoff that keeps `target` of a class as precisely."""
        shape, share = self._shapes[label], 1 - target if label == CASE else target
        binomial, own = max(share * (1 - share), 1e-9), shape.own_share
        of_fit = _variance_of_fit(self._shrunk.covariance[:, label], shape, share) / binomial
        of_shape = np.maximum(
            shape.variance * (1 - own), own**2 / np.maximum(self.sizes[:, label], 1) - own**2 * of_fit
        )
        return np.maximum(1 / (of_fit + of_shape + (1 - own) ** 2 / shape.size), self.sizes[:, label])

    def limits(self, label: int, target: float, level: float) -> Array:
        """For each site, the limits of the cutoff that keeps `target` of a class."""
        shape, share = self._shapes[label], 1 - target if label == CASE else target
        sites = len(self.sizes)
        # Few sites leave it uncertain how much they differ, as few rows leave a variance.
        reach = z_score(level) * (1 + 1 / sites) * np.sqrt(share * (1 - share) / self.worth(label, target))
        reach = reach / max(shape.density(share), 1e-9) * self._shrunk.sd[:, label]
        middles = np.empty(sites)
        for site in range(sites):
            own = self._class(site, label, 1)
            middles[site] = own.values[min(own.count_within(share), len(own) - 1)]
        return self._scale.back(self._scale.forth(middles)[:, None] + reach[:, None] * [-1, 1])

    def _class(self, site: int, label: int, total: float) -> Ranked:
        shrunk, shape, cells = self._shrunk, self._shapes[label], self._cells
        covariance, own_share = shrunk.covariance[site, label], shape.own_share[site]
        sd = shrunk.sd[site, label] * math.sqrt(1 + covariance[0, 0] + 2 * covariance[1, 1])  # for a new patient
        shared = self._as_recorded(self._scale.back(shrunk.mean[site, label] + sd * shape.residuals), site)
        cell = 2 * site + label
        rows = slice(cells.starts[cell], cells.starts[cell] + cells.rows[cell])
        values = np.concatenate([shared, self._values[rows]])
        weights = np.concatenate(
            [(1 - own_share) * _WIDTHS, own_share / max(cells.size[cell], 1e-9) * cells.weight[rows]]
        )
        order = values.argsort(kind="stable")
        return Ranked(values[order], total * weights[order])

    def _as_recorded(self, values: Array, site: int) -> Array:
        """Within the assay's limits, and on a value that several rows have, if that is the nearest."""
        recorded, values = self._recorded, values.clip(*self._ends[site])
        above = recorded.searchsorted(values).clip(1, len(recorded) - 1)
        nearest = above - (values - recorded[above - 1] < recorded[above] - values)
        return np.where(self._tied[nearest], recorded[nearest], values)


def _labelled_rows(samples: Sequence[Sample]) -> tuple[Array, Cells, Array | None, Array]:
    """The values in order of site, class and value, with their cells and subjects, and each cell's total weight."""
    pooled = Sample.joined([replace(one, weight=one.label_weight, chance=None, chance_scores=None) for one in samples])
    assert pooled.site is not None
    cell = 2 * pooled.site + pooled.outcome
    rows = np.flatnonzero(pooled.outcome >= 0)
    rows = rows[sorted_into(cell[rows], pooled.marker[rows])]
    pooled, cell = pooled.take(rows), cell[rows]
    totals = np.bincount(cell, pooled.weight, 2 * len(samples)).reshape(-1, 2)
    return pooled.marker, Cells.of(cell, 2 * len(samples), pooled.weight), pooled.subject, totals


def _cost_of_visits(scaled: Array, cells: Cells, subject: Array) -> Array:
    """For each row, by how much repeat visits multiply the variance of its cell's mean."""
    _, first, person = np.unique(subject * cells.count + cells.cell, return_index=True, return_inverse=True)
    residuals, shown = cells.standardised(cells.tamed(scaled))

    def pairs(values: Array) -> Array:
        return np.bincount(person, values) ** 2 - np.bincount(person, values**2)

    likeness = pairs(shown * residuals).sum() / pairs(shown).sum() if pairs(shown).sum() > 1e-9 else 1
    companions = np.bincount(cells.cell[first], pairs(cells.weight), cells.count) / np.maximum(cells.size, 1e-9)
    return (1 + np.clip(likeness, 0, 1) * companions)[cells.cell]


def _piled_ends(values: Array, cells: Cells) -> Array:
    """Each site's floor and ceiling: its lowest and highest value, where rows pile up on it."""
    site, sites = cells.cell // 2, cells.count // 2
    ends = np.empty((sites, 2))
    for side, (extreme, far) in enumerate(((np.minimum, -np.inf), (np.maximum, np.inf))):
        end = extreme.reduceat(values, cells.starts[::2])
        tied = np.bincount(site, values == end[site], sites)
        piled = tied >= np.maximum(3, _PILE * np.bincount(site))
        ends[:, side] = np.where(np.isin(end, end[piled]), end, far)  # a small site may share another's
    return ends


def _spread_piles(scaled: Array, values: Array, cells: Cells, ends: Array, shrunk: Shrunk) -> Array:
    """The rows of a pile are censored. They get the values that a normal tail beyond it would have."""
    from scipy.special import ndtr, ndtri

    scaled, place = scaled.copy(), np.arange(len(values)) - cells.starts[cells.cell]
    for side, sign in enumerate((1, -1)):
        rows = np.flatnonzero(values == ends[cells.cell // 2, side])
        cell = cells.cell[rows]
        mean, sd = shrunk.mean.ravel()[cell], shrunk.sd.ravel()[cell]
        rank = place[rows] if sign > 0 else cells.rows[cell] - 1 - place[rows]
        share = (rank + 0.5) / np.bincount(cell, minlength=cells.count)[cell]
        scaled[rows] = mean + sign * sd * ndtri(share * ndtr((sign * (scaled[rows] - mean) / sd).clip(-6, 6)))
    return scaled


def _variance_of_fit(covariance: Array, shape: _Shape, share: float) -> Array:
    """How uncertain a site's mean and spread leave the share of a class that lies below a cutoff."""
    along = np.array([1, shape.at(share)])
    return shape.density(share) ** 2 * (covariance @ along @ along)


def _shape(scaled: Array, cells: Cells, shrunk: Shrunk, label: int) -> _Shape:
    rows = cells.cell % 2 == label
    site, size, covariance = cells.cell[rows] // 2, cells.size[label::2], shrunk.covariance[:, label]
    free = np.maximum(1 - covariance[:, 0, 0], 0.1)  # the part of a row's variance that its site's mean leaves
    residuals = (scaled[rows] - shrunk.mean[site, label]) / (shrunk.sd[:, label] * np.sqrt(free))[site]
    order, weight = np.argsort(residuals), cells.weight[rows] * free[site]
    shares = (np.cumsum(weight[order]) - weight[order] / 2) / weight.sum()
    shape = _Shape(np.interp(_MIDDLES, shares, residuals[order]), float(weight.sum()), size, 0)

    n, excesses, noises, deviances = np.maximum(size, 1e-9), [], [], []
    for tail in _TAILS:
        share = tail if label == CASE else 1 - tail
        below = np.bincount(site, cells.weight[rows] * (residuals < shape.at(share)), len(n)) / n
        binomial = share * (1 - share)
        noises.append(np.maximum(1 / n - _variance_of_fit(covariance, shape, share) / binomial, 0.3 / n))
        excesses.append(np.minimum((below - share) ** 2 / binomial, 25 * noises[-1]) - noises[-1])
        below = below.clip(1e-9, 1 - 1e-9)
        deviances.append(2 * n * (below * np.log(below / share) + (1 - below) * np.log((1 - below) / (1 - share))))
    noise, excess = np.mean(noises, axis=0), np.mean(excesses, axis=0)
    precision = 1 / (noise + np.median(noise[size > 0])) ** 2
    variance = max((precision * excess).sum() / precision.sum(), _LEAST_SHAPE_VARIANCE)
    own = np.maximum(variance / (variance + noise), 1 - _CLEAR / np.max(deviances, axis=0).clip(1e-9))
    return replace(shape, own_share=np.minimum(own, 1 - 1e-9), variance=variance)


def _shrunk_prevalence(totals: Array, sizes: Array) -> Array:
    """Under a beta distribution of the sites' prevalences, whose spread is found by the method of moments."""
    own = totals[:, CASE] / totals.sum(axis=1)
    mean = np.average(own, weights=np.sqrt(sizes))
    spread = np.average((own - mean) ** 2 / (mean * (1 - mean)) - 1 / sizes, weights=np.minimum(sizes, 100) ** 2)
    worth = 1 / np.clip(spread, 0.002, 0.5) - 1
    return (sizes * own + worth * mean) / (sizes + worth)
