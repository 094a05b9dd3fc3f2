"""Each site's logistic regression in each fold, with the shared log odds as its offset."""

import numpy as np

from twocutoff_polars._risk.start import LogisticStart
from twocutoff_polars._runtime.arrays import Array, to_host
from twocutoff_polars._runtime.processor import Processor
from twocutoff_polars._stats.network.cells import sorted_into
from twocutoff_polars._stats.sample import Sample

_RAW_MARKER = 1  # its row in the design


class Regressions:
    """A column is a sum of the design's terms, given by its loading: a row of factors for each fold.

    Arrays over the rows have a line for each fold, and the rows in order of site.
    """

    def __init__(self, shared: LogisticStart, sample: Sample, fold: Array, processor: Processor) -> None:
        site = to_host(sample.site)
        order = sorted_into(site)
        ranked = sample.apply(to_host).take(order)
        self._sizes, self._outcome = np.bincount(site), ranked.outcome.astype(np.float32)
        self._starts = np.cumsum(self._sizes) - self._sizes
        self._counts = (to_host(fold)[order] != np.arange(shared.models)[:, None]).astype(np.float32)
        self._counts *= 1 if ranked.weight is None else ranked.weight
        self._terms = np.empty((shared.design.size, len(sample)), np.float32)

        def fill(rows: slice) -> None:
            self._terms[:, rows] = shared.design.matrix(ranked.take(rows))

        Processor(np, processor.threads).blocks(fill, len(sample))
        self._shared = shared.coefficients.astype(np.float32) @ self._terms
        self._columns: list[Array] = []
        self.loadings = np.empty((shared.models, 0, shared.design.size))
        self.move_to(np.empty((len(self._sizes), shared.models, 0)))
        curvature = self._curvature.sum(axis=0) + np.float32(1e-9)
        self._centres = (self._terms @ curvature / curvature.sum()).astype(float)
        self.pivot = float(np.average(ranked.marker, weights=curvature))

    def add(self, loading: Array) -> None:
        """One more column. All but the intercept are centred on the rows whose risk is least sure."""
        loading = loading.copy()
        loading[:, 0] -= loading[:, 1:] @ self._centres[1:]
        self._columns.append(loading.astype(np.float32) @ self._terms)
        self.loadings = np.concatenate([self.loadings, loading[:, None]], axis=1)

    def move_to(self, departures: Array) -> None:
        """Take these coefficients, for each site, fold and column."""
        against = -self._shared
        for column, own in zip(self._columns, departures.T.astype(np.float32), strict=True):
            against -= column * own.repeat(self._sizes, axis=1)
        risk = 1 / (1 + np.exp(against.clip(-60, 60, out=against)))
        self._residual, self._curvature = self._counts * (self._outcome - risk), self._counts * risk * (1 - risk)

    def derivatives(self) -> tuple[Array, Array]:
        """The gradient and the negative Hessian of the log likelihood, for each site and fold."""
        gradient = np.stack([self._by_site(self._residual * column) for column in self._columns], axis=-1)
        hessian = np.empty((*gradient.shape, len(self._columns)))
        for i, first in enumerate(self._columns):
            curved = self._curvature * first
            for j, second in enumerate(self._columns[: i + 1]):
                hessian[..., i, j] = hessian[..., j, i] = self._by_site(curved * second)
        return gradient, hessian

    def moments(self) -> Array:
        """The sums of the marker's powers 0, 1 and 2, for each site, fold and class."""
        marker = self._terms[_RAW_MARKER] - np.float32(self._centres[_RAW_MARKER])
        classes = np.stack([self._counts * (1 - self._outcome), self._counts * self._outcome])
        return np.array([self._by_site(own) for own in (classes, classes * marker, classes * (marker * marker))])

    def heterogeneity(self, loadings: Array) -> Array:
        """For each of these columns, the z of a score test for its coefficient to differ between sites."""
        share = np.float32(1 / (len(self._counts) - 1))  # each row is in all folds but one
        residual, curvature = share * self._residual.sum(axis=0), share * self._curvature.sum(axis=0)
        columns = loadings.mean(axis=1).astype(np.float32) @ self._terms
        curved = columns * curvature
        totals, sums = self._by_site(curvature)[:, None] + 1e-9, self._by_site(curved)
        scores = self._by_site(columns * residual) - sums / totals * self._by_site(residual)[:, None]
        information = np.maximum(self._by_site(columns * curved) - sums**2 / totals, 0)
        scores -= information * scores.sum(axis=0) / (information.sum(axis=0) + 1e-9)
        return (scores**2 - information).sum(axis=0) / np.sqrt((2 * information**2 + information).sum(axis=0) + 1e-9)

    def _by_site(self, values: Array) -> Array:
        return np.add.reduceat(values, self._starts, axis=-1).T.astype(float)
