"""Each site's cases and controls as the whole network shows them. Any rule can read cutoffs from these.

A class takes its mean and spread from `shrink`, and its shape from the residuals of all sites. The site's own rows are
mixed in as far as sites differ in shape, so a large site ends at its own cutoffs.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from statistics import NormalDist

import numpy as np

from twocutoff_polars._runtime.arrays import Array
from twocutoff_polars._stats.bins import tie_starts
from twocutoff_polars._stats.inference import z_score
from twocutoff_polars._stats.network.cells import Cells, sorted_into
from twocutoff_polars._stats.network.piles import piled_ends, spread_piles
from twocutoff_polars._stats.network.scale import LogOdds, choose_scale
from twocutoff_polars._stats.network.shape import WIDTHS, Shape
from twocutoff_polars._stats.network.shrinkage import shrink
from twocutoff_polars._stats.ranked import Ranked
from twocutoff_polars._stats.sample import CASE, CONTROL, Sample


class Network:
    """The sites of one biomarker. Each sample rises with disease, and has a row with an outcome."""

    def __init__(self, samples: Sequence[Sample], is_risk: bool = False) -> None:
        values, cells, subject, totals = _labelled_rows(samples)
        self._scale = LogOdds(1) if is_risk else choose_scale(values, cells)
        scaled = self._scale.forth(values)
        if subject is not None:
            cells = replace(cells, weight=cells.weight / _cost_of_visits(scaled, cells, subject))
        self._ends = piled_ends(values, cells)
        self._shrunk = shrink(scaled, cells)
        for _ in range(3 if np.isfinite(self._ends).any() else 0):
            scaled = spread_piles(scaled, values, cells, self._ends, self._shrunk)
            self._shrunk = shrink(scaled, cells)
        self._values, self._cells = values, cells
        self._shapes = [Shape(scaled, cells, self._shrunk, label) for label in (CONTROL, CASE)]
        self._prevalence = _shrunk_prevalence(totals, cells.size.reshape(-1, 2).sum(axis=1))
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
        return 1 / self._shapes[label].variance_at(_share_below(label, target))

    def own_worth(self, label: int) -> Array:
        """For each site, the independent, equal rows that its own are worth."""
        return self._shapes[label].size

    def limits(self, label: int, target: float, level: float) -> Array:
        """For each site, the limits of the cutoff that keeps `target` of a class.

        They reach as far as the site's class, or the common shape, says that the uncertain share does.
        """
        share, normal, sites = _share_below(label, target), NormalDist(), len(self.odd)
        # Few sites leave it uncertain how much they differ, as few rows leave a variance.
        reach = z_score(level) * (1 + 1 / sites) * np.sqrt(share * (1 - share) / self.worth(label, target))
        score, limits = normal.inv_cdf(share), np.empty((sites, 2))
        for site, own_reach in enumerate(reach.tolist()):
            own = self._class(site, label, 1)
            shares = (normal.cdf(score + side * own_reach / normal.pdf(score)) for side in (-1, 0, 1))
            low, middle, high = (own.values[min(own.count_within(part), len(own) - 1)] for part in shares)
            width = own_reach / self._shapes[label].density(share) * self._shrunk.sd[site, label]
            straight = self._scale.back(self._scale.forth(middle) + np.array([-width, width]))
            limits[site] = min(low, straight[0]), max(high, straight[1])
        return limits

    def _class(self, site: int, label: int, total: float) -> Ranked:
        shrunk, shape, cells = self._shrunk, self._shapes[label], self._cells
        covariance, own_share = shrunk.covariance[site, label], shape.own_share[site]
        sd = shrunk.sd[site, label] * math.sqrt(1 + covariance[0, 0] + 2 * covariance[1, 1])  # for a new patient
        shared = self._as_recorded(self._scale.back(shrunk.mean[site, label] + sd * shape.residuals), site)
        cell = 2 * site + label
        rows = slice(cells.starts[cell], cells.starts[cell] + cells.rows[cell])
        values = np.concatenate([shared, self._values[rows]])
        weights = np.concatenate(
            [(1 - own_share) * WIDTHS, own_share / max(cells.size[cell], 1e-9) * cells.weight[rows]]
        )
        order = values.argsort(kind="stable")
        return Ranked(values[order], total * weights[order])

    def _as_recorded(self, values: Array, site: int) -> Array:
        """Within the assay's limits, and on a value that several rows have, if that is the nearest."""
        recorded, values = self._recorded, values.clip(*self._ends[site])
        above = recorded.searchsorted(values).clip(1, len(recorded) - 1)
        nearest = above - (values - recorded[above - 1] < recorded[above] - values)
        return np.where(self._tied[nearest], recorded[nearest], values)


def _share_below(label: int, target: float) -> float:
    return min(max(1 - target if label == CASE else target, 1e-4), 1 - 1e-4)


def _labelled_rows(samples: Sequence[Sample]) -> tuple[Array, Cells, Array | None, Array]:
    """The values in order of site, class and value, with their cells and subjects, and each cell's total weight."""
    pooled = Sample.joined([replace(one, weight=one.label_weight, p_verified=None) for one in samples])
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


def _shrunk_prevalence(totals: Array, sizes: Array) -> Array:
    """Under a beta distribution of the sites' prevalences, whose spread is found by the method of moments."""
    own = totals[:, CASE] / totals.sum(axis=1)
    mean = np.average(own, weights=np.sqrt(sizes))
    spread = np.average((own - mean) ** 2 / (mean * (1 - mean)) - 1 / sizes, weights=np.minimum(sizes, 100) ** 2)
    worth = 1 / np.clip(spread, 0.002, 0.5) - 1
    return (sizes * own + worth * mean) / (sizes + worth)
