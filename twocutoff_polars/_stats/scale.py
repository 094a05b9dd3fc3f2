"""The scale on which sites are compared, and the moments and detection limits of each site's classes."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from twocutoff_polars._runtime.arrays import Floats, Integers, expit, logit, thinned

_WINSORISING_SDS = 4  # from a cell's median; one normal value in 16,000 lies further out
_DECILE_RANGE = 2.56  # the SDs between the first and the last decile of a normal distribution
_FEWEST_TO_STANDARDISE = 8  # the SD of fewer rows has a standard error of over a quarter of itself
_LEAST_CENSORED_ROWS, _LEAST_CENSORED_SHARE = 3, 0.02  # fewer ties at an end are put down to rounding
_KNEES = (1e-6, 0.1, 0.5, 2, 1e6)  # from the logarithm to the marker itself, as multiples of its typical value
# Assays differ by a factor, which the logarithm turns into a shift. So another scale must be clearly more normal: this
# is about the 2% point of the two classes' Jarque–Bera statistics together, which have four degrees of freedom.
_BONUS_FOR_LOG = 12
_ROWS_TO_CHOOSE_SCALE = 10_000  # more cost only time
_LEAST_RISK = 1e-9  # a risk is held this far from 0 and 1


@dataclass(frozen=True)
class Scale:
    """asinh(value / knee), which is straight within the knee and logarithmic beyond it, for either sign."""

    knee: float

    def forth(self, values: Floats) -> Floats:
        scaled: Floats = np.arcsinh(values / self.knee)
        return scaled

    def back(self, scaled: Floats | float) -> Floats:
        values: Floats = self.knee * np.sinh(np.clip(scaled, -200, 200))
        return values


class LogOdds(Scale):
    """For a risk."""

    def forth(self, values: Floats) -> Floats:
        return logit(values, _LEAST_RISK)

    def back(self, scaled: Floats | float) -> Floats:
        return expit(np.asarray(scaled).clip(-200, 200))


@dataclass(frozen=True)
class Cells:
    """Rows sorted into cells: cell 2s holds the controls of site s, and the next its cases.

    Values that go with these must ascend within each cell.
    """

    cell: Integers  # of each row, ascending
    count: int
    weight: Floats  # of each row; a cell's add up to its effective sample size

    @classmethod
    def of(cls, cell: Integers, count: int, weight: Floats | None) -> Cells:
        if weight is None:
            return cls(cell, count, np.ones(len(cell)))
        totals, squares = (np.bincount(cell, own, count)[cell] for own in (weight, weight**2))
        return cls(cell, count, weight * totals / squares)

    @cached_property
    def rows(self) -> Integers:
        return np.bincount(self.cell, minlength=self.count)

    @cached_property
    def starts(self) -> Integers:
        starts: Integers = np.cumsum(self.rows) - self.rows
        return starts

    @cached_property
    def size(self) -> Floats:
        """Each cell's effective sample size."""
        return np.bincount(self.cell, self.weight, self.count).astype(float)

    def mean(self, values: Floats) -> Floats:
        """0 for an empty cell."""
        return np.bincount(self.cell, self.weight * values, self.count) / np.maximum(self.size, 1e-9)

    def winsorised(self, values: Floats, least_sd: Floats | float = 0) -> Floats:
        """The values, held within a few robust SDs of their cell's median."""
        spread = (self._quantile(values, 0.9) - self._quantile(values, 0.1)) / _DECILE_RANGE
        spread = np.maximum(spread, least_sd)
        reach = _WINSORISING_SDS * np.maximum(spread, weighted_median(spread, self.size))
        reach[reach == 0] = np.inf
        middle = self._quantile(values, 0.5)
        return values.clip((middle - reach)[self.cell], (middle + reach)[self.cell])

    def moments(self, values: Floats) -> tuple[Floats, Floats]:
        """Each cell's mean and standard deviation. The latter is 0 where the cell does not show it."""
        mean = self.mean(values)
        variance = self.mean((values - mean[self.cell]) ** 2) * self.size / np.maximum(self.size - 1, 1e-9)
        varies = (self.size > 1.5) & (self._quantile(values, 1) > self._quantile(values, 0))
        return mean, np.sqrt(variance) * varies

    def standardised(self, values: Floats) -> tuple[Floats, Floats]:
        """The residuals in their cell's SDs, and their weights, which are 0 in cells too small for that."""
        mean, sd = self.moments(values)
        shown = (sd > 0) & (self.size >= min(_FEWEST_TO_STANDARDISE, float(self.size.max())))
        return (values - mean[self.cell]) / np.where(shown, sd, np.inf)[self.cell], self.weight * shown[self.cell]

    def _quantile(self, values: Floats, share: float) -> Floats:
        rows: Integers = self.starts + np.rint(share * (self.rows - 1)).astype(np.intp)
        return values.take(rows, mode="clip")


def choose_scale(values: Floats, cells: Cells) -> Scale:
    """The scale on which the cells are closest to normal."""
    step = min(len(values) // _ROWS_TO_CHOOSE_SCALE, cells.count // 20)  # leaves at least ten sites
    if step > 1 and (some := cells.cell // 2 % step == 0).any():
        values, cells = values[some], Cells(cells.cell[some], cells.count, cells.weight[some])
    sizes = np.abs(thinned(values, _ROWS_TO_CHOOSE_SCALE))
    typical = float(np.median(sizes[sizes > 0])) if sizes.any() else 1.0
    one_sign = max((values > 0).mean(), (values < 0).mean()) >= 0.99

    def non_normality(knee: float) -> float:
        residuals, weight = cells.standardised(cells.winsorised(Scale(knee * typical).forth(values)))
        of_classes = (jarque_bera(residuals, weight * (cells.cell % 2 == label)) for label in (0, 1))
        return sum(of_classes) - _BONUS_FOR_LOG * (knee == _KNEES[0])

    return Scale(typical * min(_KNEES if one_sign else _KNEES[1:], key=non_normality))


def detection_limits(values: Floats, cells: Cells) -> Floats:
    """Each site's floor and ceiling: its lowest and highest value, where rows are censored there. Else infinite."""
    site, sites = cells.cell // 2, cells.count // 2
    limits = np.empty((sites, 2))
    low, high = (extreme.reduceat(values, cells.starts[::2]) for extreme in (np.minimum, np.maximum))
    for side, (end, far) in enumerate(((low, -np.inf), (high, np.inf))):
        tied = np.bincount(site, values == end[site], sites)
        censored = tied >= np.maximum(_LEAST_CENSORED_ROWS, _LEAST_CENSORED_SHARE * np.bincount(site))
        censored &= low < high  # one value cannot say which of the two limits it is
        limits[:, side] = np.where(np.isin(end, end[censored]), end, far)  # a small site may share another's
    return limits


def jarque_bera(residuals: Floats, weight: Floats) -> float:
    """The statistic of Jarque and Bera's test of normality, for residuals with a mean of zero."""
    squares = residuals * residuals
    if not (total := (weight * squares).sum()):
        return 0.0
    variance, weighted = total / weight.sum(), weight * squares / total
    skewness, kurtosis = (weighted * residuals).sum() / variance**0.5, (weighted * squares).sum() / variance
    return float(weight.sum() / 6 * (skewness**2 + (kurtosis - 3) ** 2 / 4))


def weighted_median(values: Floats, weights: Floats) -> float:
    return float(np.quantile(values, 0.5, weights=weights, method="inverted_cdf"))


def sorted_into(cell: Integers, values: Floats | None = None) -> Integers:
    """Row numbers by cell. Within one they go by `values`, or else keep their order."""
    small = cell.astype(np.min_scalar_type(cell.max()))  # which NumPy sorts by radix
    if values is None:
        return small.argsort(kind="stable")
    order = values.argsort()
    by_site: Integers = order[small[order].argsort(kind="stable")]
    return by_site
