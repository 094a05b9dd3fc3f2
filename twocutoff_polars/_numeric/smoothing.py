"""The curve of risk against the marker, and its inverse."""

from dataclasses import dataclass

import numpy as np

from twocutoff_polars._numeric.backend import Array
from twocutoff_polars._numeric.bins import rank_edges

SPAN = 0.75
GRID = 200
_LARGEST_DIP = 0.01
_BINS = 128
_TICKS = 2.0**32  # risk is summed in whole ticks, so that the order of tied rows cannot matter


@dataclass(frozen=True)
class Curve:
    marker: Array
    risk: Array
    isotonic: bool

    def first_reaching(self, threshold: float) -> float:
        """The lowest marker at which the curve reaches `threshold`; NaN if it never meets it."""
        return _crossing(self.marker, np.maximum.accumulate(self.risk), threshold)

    def last_within(self, threshold: float) -> float:
        """The highest marker at which the curve has not passed `threshold`; NaN if it never meets it."""
        return _crossing(self.marker[::-1], np.maximum.accumulate(-self.risk[::-1]), -threshold)


def _crossing(marker: Array, rising: Array, level: float) -> float:
    slack = 1 / _TICKS
    if not rising[0] - slack <= level <= rising[-1] + slack:
        return np.nan
    after = int(np.searchsorted(rising, level - slack))
    if after == 0 or rising[after] <= level:
        return float(marker[after])
    share = (level - rising[after - 1]) / (rising[after] - rising[after - 1])
    return float(marker[after - 1] + share * (marker[after] - marker[after - 1]))


def risk_curve(marker: Array, risk: Array) -> Curve:
    """LOESS, or isotonic regression where LOESS is not close to monotone."""
    order = np.argsort(marker)
    marker, risk = marker[order], risk[order]
    grid, smooth = loess(marker, risk)
    if (np.maximum.accumulate(smooth) - smooth).max() <= _LARGEST_DIP:
        return Curve(grid, smooth, isotonic=False)
    from scipy.optimize import isotonic_regression

    starts = _tie_starts(marker)
    means, counts = _bin_means(risk, starts)
    return Curve(marker[starts], isotonic_regression(means, weights=counts).x, isotonic=True)


def _tie_starts(ascending: Array) -> Array:
    return np.flatnonzero(np.concatenate([[True], ascending[1:] > ascending[:-1]]))


def _bin_means(risk: Array, starts: Array) -> tuple[Array, Array]:
    counts = np.diff(starts, append=len(risk))
    return np.add.reduceat((risk * _TICKS + 0.5).astype(np.int64), starts) / (counts * _TICKS), counts


def loess(ascending: Array, risk: Array) -> tuple[Array, Array]:
    """Local quadratic regression with tricube weights, at `GRID` quantiles of a sorted marker.

    The neighbourhoods are exact. Within them, neighbouring rows are pooled into bins that never split a tie.
    """
    n = len(ascending)
    place = np.linspace(0, n - 1, GRID)
    below = np.minimum(place.astype(np.intp), n - 2)
    grid = ascending[below] + (place - below) * (ascending[below + 1] - ascending[below])
    near = max(1, int(n * SPAN + 1e-5))
    first = np.searchsorted(ascending[: n - near] + ascending[near:], 2 * grid)
    radius = np.maximum(grid - ascending[first], ascending[first + near - 1] - grid)

    starts = _tie_starts(ascending)
    if len(starts) > 2 * _BINS:
        cuts = ascending[rank_edges(n, _BINS if n < 5000 else 8 * _BINS)[:-1]]
        # Cuts by value as well as by rank, so that no bin is wide where the rows are sparse.
        cuts = np.concatenate([cuts, np.linspace(grid[1], grid[-2], _BINS // 4)])
        edges = np.concatenate([np.searchsorted(ascending, cuts), np.searchsorted(ascending, cuts, "right")[-1:]])
        starts = np.unique(edges[edges < n])
    y, counts = _bin_means(risk, starts)
    x = ascending[starts] + np.add.reduceat(ascending - np.repeat(ascending[starts], counts), starts) / counts

    # Where the neighbourhood is one tied value, its radius is zero and the fit is the mean of the ties.
    u = np.clip(x - grid[:, None], -(reach := np.maximum(radius, 1e-300)[:, None]), reach) / reach
    weight = 1 - np.abs(u * u * u)
    weight *= weight * weight * counts
    return grid, _local_quadratic(u, y, weight, np.interp(grid, x, y))


def _local_quadratic(u: Array, y: Array, weight: Array, unweighted: Array) -> Array:
    """Each row's weighted fit at u = 0, by orthogonal polynomials. A degree that the data cannot fix is left out."""

    def total(a: Array, b: Array) -> Array:
        return np.einsum("ij,ij->i", a, b)

    mass = weight.sum(axis=1)
    empty = mass == 0
    mass[empty] = 1
    centre = total(weight, u) / mass
    line = u - centre[:, None]
    weighted = weight * line
    spread = total(weighted, line)
    spread[spread <= 1e-20 * mass] = np.inf
    skew, variance = total(weighted * line, line) / spread, np.where(np.isinf(spread), 0, spread / mass)
    bend = line * (line - skew[:, None]) - variance[:, None]
    fit = weight @ y / mass - centre * (weighted @ y) / spread
    weighted = weight * bend
    size = total(weighted, bend)
    size[(size <= 1e-14 * mass * variance**2) | np.isinf(spread)] = np.inf
    fit += (centre * (centre + skew) - variance) * (weighted @ y) / size
    return np.where(empty, unweighted, fit)
