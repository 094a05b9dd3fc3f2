"""The shape that one class has at all sites, and how far each site's own rows should correct it.

Variances here are those of the share of the class below a cutoff, over p(1 - p). A site's own n rows have 1/n.
"""

from statistics import NormalDist

import numpy as np

from twocutoff_polars._runtime.arrays import Array
from twocutoff_polars._stats.network.cells import Cells
from twocutoff_polars._stats.network.scale import abnormality
from twocutoff_polars._stats.network.shrinkage import Shrunk
from twocutoff_polars._stats.sample import CASE

_EDGES = (1 - np.cos(np.linspace(0, np.pi, 401))) / 2  # of the shares that stand for a shape; finest in the tails
_MIDDLES, WIDTHS = (_EDGES[1:] + _EDGES[:-1]) / 2, np.diff(_EDGES)
_NORMAL = np.array([NormalDist().inv_cdf(share) for share in _MIDDLES.tolist()])
_ABNORMAL = 5  # the chi-squared at which a normal shape and the observed one count alike
_TAILS = (0.05, 0.15)  # at which the sites are compared
_LEAST_BETWEEN = 1 / 10_000  # so the other sites are worth at most that many rows
_FEWEST = 10  # rows of a class that can stand alone
_CLEAR = 8  # the deviance from which a site's tail is its own


class Shape:
    def __init__(self, scaled: Array, cells: Cells, shrunk: Shrunk, label: int) -> None:
        rows = cells.cell % 2 == label
        site, weight = cells.cell[rows] // 2, cells.weight[rows]
        self.size, self._covariance = np.maximum(cells.size[label::2], 1e-9), shrunk.covariance[:, label]
        free = np.maximum(1 - self._covariance[:, 0, 0], 0.1)  # of a row's variance, once its site's mean is fitted
        residuals = (scaled[rows] - shrunk.mean[site, label]) / (shrunk.sd[:, label] * np.sqrt(free))[site]
        order = np.argsort(residuals)
        apart = shrunk.other_test**2 * (self.size >= _FEWEST)  # another test need not have the same shape
        counts = (weight * (free * (1.001 - apart))[site])[order]
        self._pooled = float(counts.sum())
        self.residuals = _quantiles(residuals[order], counts)

        shares = np.array([tail if label == CASE else 1 - tail for tail in _TAILS])
        below = np.array([np.bincount(site, weight * (residuals < self._at(p)), len(free)) for p in shares]) / self.size
        # Heavy rows in the tail leave it less sure than the class's effective size says.
        errors = ((residuals < self._at(shares[0])) - shares[0]) ** 2
        cost = max(np.average(errors, weights=weight**2) / np.average(errors, weights=weight), 0.5)
        self.size, self._pooled = np.maximum(self.size / cost, 1e-9), self._pooled / cost
        of_fit, shared = np.array([self._errors(share) for share in shares]).transpose(1, 0, 2)
        noise = np.maximum(1 / self.size + of_fit - 2 * shared, 0.3 / self.size)
        self._between = _between(below, shares[:, None], noise)
        useful = (self._between + (of_fit - shared).mean(axis=0)) / (self._between + noise.mean(axis=0))
        clear = 1 - _CLEAR / (self.size * _deviance(below, shares[:, None])).max(axis=0).clip(1e-9)
        self.own_share = np.max([useful, clear, apart], axis=0).clip(1e-9, 1 - 1e-9) * (cells.rows[label::2] > 0)

    def density(self, share: float) -> float:
        reach = 0.6 * min(share, 1 - share)
        return float(2 * reach / max(self._at(share + reach) - self._at(share - reach), 0.05))

    def variance_at(self, share: float) -> Array:
        """For each site, of its cutoff with this share below it."""
        (of_fit, shared), own = self._errors(share), self.own_share
        of_others = of_fit + self._between + 1 / self._pooled
        variance = (1 - own) ** 2 * of_others + own**2 / self.size + 2 * own * (1 - own) * np.maximum(shared, 0)
        return np.minimum(variance, 1 / self.size)

    def _at(self, share: float) -> float:
        return float(np.interp(share, _MIDDLES, self.residuals))

    def _errors(self, share: float) -> tuple[Array, Array]:
        """The variance that a site's mean and spread leave, and its covariance with the site's own share.

        For a normal class the two are equal, since its rows say no more than their moments do.
        """
        along, tamed = self.density(share) * np.array([1, self._at(share)]), self.residuals.clip(-4, 4)
        moments = np.array([np.ones(len(tamed)), tamed, tamed**2 / 2])
        explained = np.linalg.lstsq((moments * WIDTHS) @ moments.T, moments @ (WIDTHS * (share < _MIDDLES)))[0][1:]
        spread = self._covariance @ along / (share * (1 - share))
        return spread @ along, spread @ explained


def _quantiles(ascending: Array, counts: Array) -> Array:
    """At `_MIDDLES`. They are drawn towards those of a normal distribution, as far as the residuals look normal."""
    observed = np.interp(_MIDDLES, (np.cumsum(counts) - counts / 2) / counts.sum(), ascending)
    mean = np.average(ascending, weights=counts)
    sd = np.sqrt(np.average((ascending - mean) ** 2, weights=counts))
    trust = 1 / (1 + (abnormality(ascending - mean, counts) / _ABNORMAL) ** 2)
    return trust * (mean + sd * _NORMAL) + (1 - trust) * observed


def _between(below: Array, shares: Array, noise: Array) -> float:
    """How much the sites' true shares vary, by the method of moments."""
    excess = (np.minimum((below - shares) ** 2 / (shares * (1 - shares)), 25 * noise) - noise).mean(axis=0)
    noise = noise.mean(axis=0)
    return max(float(np.average(excess, weights=(noise + np.median(noise[noise < 1e3])) ** -2)), _LEAST_BETWEEN)


def _deviance(below: Array, shares: Array) -> Array:
    """For one row."""
    below = below.clip(1e-9, 1 - 1e-9)
    return 2 * (below * np.log(below / shares) + (1 - below) * np.log((1 - below) / (1 - shares)))
