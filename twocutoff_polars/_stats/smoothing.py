"""The curve of risk against the marker, and its inverse."""

from dataclasses import dataclass, replace
from statistics import NormalDist

import numpy as np
lazy from scipy.optimize import isotonic_regression

from twocutoff_polars._runtime.arrays import Array, Floats, Integers, expit, logit
from twocutoff_polars._stats.ranked import Ranked
from twocutoff_polars._stats.sample import Sample
from twocutoff_polars._stats.values import rank_edges, tie_starts

_SPAN = 0.75  # the default of R's loess
_QUANTILES = np.linspace(0, 1, 200)  # of the marker, at which the curve is evaluated
_LARGEST_DIP = 0.01  # in risk; the binned LOESS agrees with netlib's to this much
_BINS = 128  # that stand in for the rows in LOESS, for speed
_CUTS = np.linspace(0, 1, _BINS // 4)
_STEPS = 1 << 16  # with more rows, isotonic regression pools neighbours into about this many bins
_TICKS = 2**24 - 1  # a risk is held as a whole number of these; see `by_marker`
_EPSILON, _LOG_ODDS = 5e-5, 20  # risks are held this far from 0 and 1, so that their log odds span less than that
_SCORES = np.linspace(-6, 6, 601)
_SHARES = np.array([NormalDist().cdf(score) for score in _SCORES.tolist()])


@dataclass(frozen=True)
class Curve:
    marker: Floats
    risk: Floats
    isotonic: bool

    def first_reaching(self, threshold: float) -> float:
        """The lowest marker at which the curve reaches `threshold`; NaN if it never meets it."""
        return _crossing(self.marker, np.maximum.accumulate(self.risk), threshold)

    def mirrored(self) -> Curve:
        """With both axes negated. This turns the rule-in side into the rule-out side."""
        return Curve(-self.marker[::-1], -self.risk[::-1], self.isotonic)


def risk_curve(sample: Sample, literal: bool = False) -> Curve:
    """LOESS, or isotonic regression where LOESS is not close to monotone.

    The marker's own scale seldom suits a skewed one. Unless `literal`, LOESS then smooths the log odds against the
    marker's normal scores, where the curve is nearly a line.
    """
    if literal:
        smoothers = [_loess_of_risk]
    elif _is_skewed(sample.marker):
        smoothers = [_loess_of_log_odds]
    else:
        smoothers = [_loess_of_risk, _loess_of_log_odds]
    for smoother in smoothers:
        grid, smooth = smoother(sample)
        if (np.maximum.accumulate(smooth) - smooth).max() <= _LARGEST_DIP:
            return Curve(grid, smooth, isotonic=False)
    marker, ticks, weights = by_marker(sample)
    starts = tie_starts(marker) if len(marker) <= _STEPS else _starts_of(marker, marker[:: len(marker) // _STEPS])
    means, totals = _bin_means(ticks, weights, starts)
    return Curve(marker[starts], isotonic_regression(means, weights=totals).x, isotonic=True)


def by_marker(sample: Sample) -> tuple[Floats, Integers, Floats | None]:
    """The marker, the risk and the weights, sorted by the marker.

    Sorting one integer that packs the first two is several times quicker than an argsort. Its high bits order the
    marker to one part in 2²⁸. Its low bits hold the risk, in ticks whose sums are exact, so that the order of the rows
    cannot matter.
    """
    assert sample.risk is not None
    marker = sample.marker + 0.0
    bits = marker.view(np.int64)
    bits = bits ^ (bits >> 63) & np.int64(2**63 - 1)  # negative doubles order backwards
    packed = (bits & ~_TICKS) | (sample.risk * _TICKS + 0.5).astype(np.int64)
    weights = None if sample.weight is None else sample.weight[np.lexsort((sample.weight, packed))]
    return np.sort(marker), np.sort(packed) & _TICKS, weights


def loess(ascending: Floats, ticks: Integers, weights: Floats | None = None) -> tuple[Floats, Floats]:
    """Local quadratic regression with tricube weights, at evenly spaced quantiles of a sorted marker.

    The neighbourhoods are exact. Within them, neighbouring rows are pooled into bins that never split a tie.
    """
    n, grid = len(ascending), _grid(ascending)
    near = max(1, int(n * _SPAN + 1e-5))
    first = np.searchsorted(ascending[: n - near] + ascending[near:], 2 * grid)
    radius = np.maximum(grid - ascending[first], ascending[first + near - 1] - grid)

    if np.count_nonzero(ascending[1:] > ascending[:-1]) < 2 * _BINS:
        starts = tie_starts(ascending)
    else:  # cuts by value as well as by rank, so that no bin is wide where the rows are sparse
        ranks = rank_edges(n, _BINS if n < 5000 else 8 * _BINS)[:-1]
        starts = _starts_of(ascending, np.concatenate([ascending[ranks], grid[1] + _CUTS * (grid[-2] - grid[1])]))
    (y, totals), counts = _bin_means(ticks, weights, starts), np.diff(starts, append=n)
    x = np.clip(np.add.reduceat(ascending, starts) / counts, ascending[starts], ascending[starts + counts - 1])

    # Where the neighbourhood is one tied value, its radius is zero and the fit is the mean of the ties.
    u = x - grid[:, None]
    with np.errstate(over="ignore"):
        u /= np.maximum(radius, 1e-300)[:, None]
    u.clip(-1.0, 1.0, out=u)
    cube = u * u
    cube *= u
    np.subtract(1, np.abs(cube, out=cube), out=cube)
    weight = cube * cube
    weight *= cube
    weight *= totals.astype(float)
    return grid, _local_quadratic(u, y, weight, np.interp(grid, x, y))


def _crossing(marker: Floats, rising: Floats, level: float) -> float:
    slack = 1 / _TICKS
    if not rising[0] - slack <= level <= rising[-1] + slack:
        return np.nan
    after = int(np.searchsorted(rising, level - slack))
    if after == 0 or rising[after] <= level:
        return float(marker[after])
    share = (level - rising[after - 1]) / (rising[after] - rising[after - 1])
    return float(marker[after - 1] + share * (marker[after] - marker[after - 1]))


def _is_skewed(marker: Floats) -> bool:
    """Whether one tail is half as long again as the other."""
    low, middle, high = np.sort(marker)[[len(marker) // 20, len(marker) // 2, -1 - len(marker) // 20]].tolist()
    return bool(max(high - middle, middle - low) > 1.5 * min(high - middle, middle - low))


def _loess_of_risk(sample: Sample) -> tuple[Floats, Floats]:
    return loess(*by_marker(sample))


def _loess_of_log_odds(sample: Sample) -> tuple[Floats, Floats]:
    assert sample.risk is not None
    marker, ticks, weights = by_marker(replace(sample, risk=0.5 + logit(sample.risk, _EPSILON) / _LOG_ODDS))
    smooth = loess(_normal_scores(Ranked(marker, weights)), ticks, weights)[1]
    return _grid(marker), expit((smooth - 0.5) * _LOG_ODDS)


def _normal_scores(marker: Ranked) -> Floats:
    """Read off a table, which is close enough for a scale. Tied values share one."""
    edges = np.append(tie_starts(marker.values), len(marker))
    mass = marker.mass(edges)
    scores: Floats = np.interp((mass[:-1] + mass[1:]) / (2 * mass[-1]), _SHARES, _SCORES)
    return scores if len(scores) == len(marker) else scores.repeat(np.diff(edges))


def _grid(ascending: Floats) -> Floats:
    place: Floats = _QUANTILES * (len(ascending) - 1)
    below: Integers = np.minimum(place.astype(np.intp), len(ascending) - 2)
    quantiles: Floats = ascending[below] + (place - below) * (ascending[below + 1] - ascending[below])
    return quantiles


def _starts_of(ascending: Floats, cuts: Floats) -> Integers:
    """Where bins that begin at the values `cuts` start. No bin splits a tie."""
    starts: Integers = np.searchsorted(ascending, np.sort(cuts).clip(max=ascending[-1]))
    return starts[tie_starts(starts)]


def _bin_means(ticks: Integers, weights: Floats | None, starts: Integers) -> tuple[Floats, Floats]:
    """Each bin's mean risk and total weight."""
    totals: Array = np.diff(starts, append=len(ticks)) if weights is None else np.add.reduceat(weights, starts)
    return np.add.reduceat(ticks if weights is None else ticks * weights, starts) / (totals * _TICKS), totals


def _local_quadratic(u: Floats, y: Floats, weight: Floats, unweighted: Floats) -> Floats:
    """Each row's weighted fit at u = 0, by orthogonal polynomials. A degree that the data cannot fix is left out.

    Overwrites `u`. Sums of powers would be quicker, but lose all their digits beside a wild value.
    """

    def total(a: Floats, b: Floats) -> Floats:
        sums: Floats = np.einsum("ij,ij->i", a, b)
        return sums

    def against_y(a: Floats) -> Floats:
        """Without BLAS, whose threads would change the last digit."""
        sums: Floats = np.einsum("ij,j->i", a, y)
        return sums

    mass = weight.sum(axis=1)
    empty = mass == 0
    mass[empty] = 1
    centre = total(weight, u) / mass
    line = np.subtract(u, centre[:, None], out=u)
    weighted = weight * line
    scatter = total(weighted, line)
    scatter[scatter <= 1e-20 * mass] = np.inf
    bend = line * line
    skew, variance = total(weighted, bend) / scatter, np.where(np.isinf(scatter), 0, scatter / mass)
    np.subtract(line, skew[:, None], out=bend)
    bend *= line
    bend -= variance[:, None]
    fit = against_y(weight) / mass - centre * against_y(weighted) / scatter
    np.multiply(weight, bend, out=weighted)
    size = total(weighted, bend)
    size[(size <= 1e-14 * mass * variance**2) | np.isinf(scatter)] = np.inf
    fit += (centre * (centre + skew) - variance) * against_y(weighted) / size
    return np.where(empty, unweighted, fit)
