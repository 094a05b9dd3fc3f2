"""The scale on which sites are compared: a logarithm, the marker's own, or one between."""

from dataclasses import dataclass

import numpy as np

from twocutoff_polars._runtime.arrays import Array, thinned
from twocutoff_polars._stats.network.cells import Cells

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
        residuals, weight = cells.standardised(cells.tamed(Scale(knee * typical).forth(values)))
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
