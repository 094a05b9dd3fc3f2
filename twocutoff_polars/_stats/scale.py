"""The moments of each site's classes, their detection limits, and the scale on which they are closest to normal."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from twocutoff_polars._runtime.arrays import Array, thinned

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

    def winsorised(self, values: Array, least_sd: Array = 0) -> Array:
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


_PILE = 0.02


def detection_limits(values: Array, cells: Cells) -> Array:
    """Each site's floor and ceiling: its lowest and highest value, where rows pile up on it."""
    site, sites = cells.cell // 2, cells.count // 2
    ends = np.empty((sites, 2))
    for side, (extreme, far) in enumerate(((np.minimum, -np.inf), (np.maximum, np.inf))):
        end = extreme.reduceat(values, cells.starts[::2])
        tied = np.bincount(site, values == end[site], sites)
        piled = tied >= np.maximum(3, _PILE * np.bincount(site))
        ends[:, side] = np.where(np.isin(end, end[piled]), end, far)  # a small site may share another's
    return ends


_KNEES = (1e-6, 0.1, 0.5, 2, 1e6)  # as multiples of the typical value
_FAVOUR = 12  # in chi-squared, for the logarithm: assays differ by a factor, which it turns into a shift
_ENOUGH = 10_000  # rows
_SURE = 1e-9  # a risk is held this far from 0 and 1


@dataclass(frozen=True)
class Scale:
    """asinh(value / knee), which is straight within the knee and logarithmic beyond it, for either sign."""

    knee: float

    def forth(self, values: Array) -> Array:
        return np.arcsinh(values / self.knee)

    def back(self, scaled: Array) -> Array:
        return self.knee * np.sinh(np.clip(scaled, -200, 200))


class LogOdds(Scale):
    """For a risk."""

    def forth(self, values: Array) -> Array:
        values = np.clip(values, _SURE, 1 - _SURE)
        return np.log(values / (1 - values))

    def back(self, scaled: Array) -> Array:
        return 1 / (1 + np.exp(-np.clip(scaled, -200, 200)))


def choose_scale(values: Array, cells: Cells) -> Scale:
    """The scale on which the cells are closest to normal."""
    if len(values) > _ENOUGH and (step := min(len(values) // _ENOUGH, cells.count // 20)) > 1:
        some = cells.cell // 2 % step == 0
        if some.any():
            values, cells = values[some], Cells(cells.cell[some], cells.count, cells.weight[some])
    sizes = np.abs(thinned(values, _ENOUGH))
    typical = float(np.median(sizes[sizes > 0])) if sizes.any() else 1.0
    one_sign = max((values > 0).mean(), (values < 0).mean()) >= 0.99

    def misfit(knee: float) -> float:
        residuals, weight = cells.standardised(cells.winsorised(Scale(knee * typical).forth(values)))
        of_classes = (abnormality(residuals, weight * (cells.cell % 2 == label)) for label in (0, 1))
        return sum(of_classes) - _FAVOUR * (knee == _KNEES[0])

    return Scale(typical * min(_KNEES if one_sign else _KNEES[1:], key=misfit))


def abnormality(residuals: Array, weight: Array) -> float:
    """Jarque and Bera's statistic, of residuals with a mean of zero."""
    squares = residuals * residuals
    if not (total := (weight * squares).sum()):
        return 0.0
    variance, weighted = total / weight.sum(), weight * squares / total
    skewness, kurtosis = (weighted * residuals).sum() / variance**0.5, (weighted * squares).sum() / variance
    return float(weight.sum() / 6 * (skewness**2 + (kurtosis - 3) ** 2 / 4))
