"""Rows sorted into cells, such as each site's controls and its cases, and the cells' moments."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from twocutoff_polars._runtime.arrays import Array

_REACH = 4  # standard deviations from a cell's median, beyond which a value counts as if it lay there


def weighted_median(values: Array, weights: Array) -> float:
    order = np.argsort(values)
    running = np.cumsum(weights[order])
    return float(values[order][running.searchsorted(running[-1] / 2)])


def sorted_into(cell: Array, values: Array | None = None) -> Array:
    """Row numbers by cell. Within one they go by `values`, or else keep their order."""
    small = cell.astype(np.min_scalar_type(cell.max()))  # which NumPy sorts by radix
    if values is None:
        return small.argsort(kind="stable")
    order = values.argsort()
    return order[small[order].argsort(kind="stable")]


@dataclass(frozen=True)
class Cells:
    """Values that go with these must ascend within each cell."""

    cell: Array  # of each row, ascending
    count: int
    weight: Array  # of each row; a cell's add up to the number of equal rows that it is worth

    @classmethod
    def of(cls, cell: Array, count: int, weight: Array | None) -> "Cells":
        if weight is None:
            return cls(cell, count, np.ones(len(cell)))
        totals, squares = (np.bincount(cell, own, count)[cell] for own in (weight, weight**2))
        return cls(cell, count, weight * totals / squares)

    @cached_property
    def rows(self) -> Array:
        return np.bincount(self.cell, minlength=self.count)

    @cached_property
    def starts(self) -> Array:
        return np.cumsum(self.rows) - self.rows

    @cached_property
    def size(self) -> Array:
        return np.bincount(self.cell, self.weight, self.count)

    def mean(self, values: Array) -> Array:
        """0 for an empty cell."""
        return np.bincount(self.cell, self.weight * values, self.count) / np.maximum(self.size, 1e-9)

    def quantile(self, values: Array, share: float) -> Array:
        return values.take(self.starts + np.rint(share * (self.rows - 1)).astype(np.intp), mode="clip")

    def tamed(self, values: Array, least_sd: Array = 0) -> Array:
        """The values, with wild ones drawn in."""
        spread = (self.quantile(values, 0.9) - self.quantile(values, 0.1)) / 2.56
        spread = np.maximum(spread, least_sd)
        reach = _REACH * np.maximum(spread, weighted_median(spread, self.size))
        reach[reach == 0] = np.inf
        middle = self.quantile(values, 0.5)
        return values.clip((middle - reach)[self.cell], (middle + reach)[self.cell])

    def moments(self, values: Array) -> tuple[Array, Array]:
        """Each cell's mean and standard deviation. The latter is 0 where the cell does not show it."""
        mean = self.mean(values)
        variance = self.mean((values - mean[self.cell]) ** 2) * self.size / np.maximum(self.size - 1, 1e-9)
        varies = (self.size > 1.5) & (self.quantile(values, 1) > self.quantile(values, 0))
        return mean, np.sqrt(variance) * varies

    def standardised(self, values: Array) -> tuple[Array, Array]:
        """The residuals in units of their cell's spread, and their weights, which are 0 in cells too small for that."""
        mean, sd = self.moments(values)
        shown = (sd > 0) & (self.size >= min(8, self.size.max()))
        return (values - mean[self.cell]) / np.where(shown, sd, np.inf)[self.cell], self.weight * shown[self.cell]
