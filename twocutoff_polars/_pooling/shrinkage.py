"""Each site's mean and spread in both classes, shrunk towards the other sites' by empirical Bayes.

A site has four traits: the controls' mean, the cases' distance from it, the controls' log SD, and the cases' excess
over that. They vary independently between sites. A site is of one of four kinds, weighed by how well each explains it,
so an odd site neither widens the others' spread nor is drawn to them.
"""

from dataclasses import dataclass

import numpy as np

from twocutoff_polars._runtime.arrays import Array
from twocutoff_polars._stats.scale import Cells, weighted_median

# From the traits to what is observed: the controls' and the cases' mean, then their log SDs.
_OBSERVED = np.kron(np.eye(2), [[1.0, 0.0], [1.0, 1.0]])
_USUAL, _FURTHER, _OTHER_UNITS, _OTHER_TEST = range(4)
_SHARES = np.array([0.9, 0.06, 0.02, 0.02])  # of the kinds, before the data
_GUESS = np.array([0.2, 0.1, 0.05, 0.05]) ** 2  # the traits' variances before the data, worth `_GUESS_WORTH` sites
_GUESS_WORTH = 0.7
_WIDE = np.array([5.0, 1.0, 1.0, 0.3]) ** 2
_UNKNOWN = 1e6
_ROUNDS = 10
_MOST_SITES = 400  # from which the traits' distribution is estimated


@dataclass(frozen=True)
class Shrunk:
    """The first two axes are the site and the class."""

    mean: Array
    sd: Array
    covariance: Array  # of the mean, in SDs, and the log SD
    odd: Array  # each site's probability of being in other units, or of running another test
    other_test: Array  # the latter alone


@dataclass(frozen=True)
class _Sites:
    """Means are counted from the typical controls' mean, and all is in their typical SD."""

    seen: Array  # a row for each site, in the order of `_OBSERVED`
    size: Array  # of each class
    shows_sd: Array
    of_a_row: Array  # for each class, the covariance of one row's influence on the mean and the log SD

    def noise(self, sd: Array) -> Array:
        """The sampling covariance of what was seen, if the classes have these SDs."""
        noise = np.zeros((len(sd), 4, 4))
        for label, ((of_mean, of_both), (_, of_sd)) in enumerate(self.of_a_row):
            n, shown = np.maximum(self.size[:, label], 1 / _UNKNOWN), self.shows_sd[:, label]
            degrees = np.maximum(n - 1, 0.5)
            noise[:, label, label] = of_mean * sd[:, label] ** 2 / n
            noise[:, label + 2, label + 2] = np.where(shown, (of_sd + 0.5 / degrees) / degrees, _UNKNOWN)
            noise[:, label, label + 2] = noise[:, label + 2, label] = shown * of_both * sd[:, label] / n
        return noise

    def take(self, sites: Array) -> "_Sites":
        return _Sites(self.seen[sites], self.size[sites], self.shows_sd[sites], self.of_a_row)


class _Posterior:
    """The first two axes are the kind and the site."""

    def __init__(self, sites: _Sites, sd: Array, centre: Array, variance: Array, shares: Array) -> None:
        prior, self.spread = _priors(sites, centre, variance)
        marginal = (_OBSERVED * self.spread[..., None, :]) @ _OBSERVED.T + sites.noise(sd)
        inverse = np.linalg.inv(marginal)
        residual = sites.seen - prior @ _OBSERVED.T
        pull = np.einsum("ksij,ksj->ksi", inverse, residual)
        evidence = np.log(shares)[:, None] - (np.linalg.slogdet(marginal)[1] + (pull * residual).sum(axis=2)) / 2
        self.chance = np.exp(evidence - evidence.max(axis=0))
        self.chance /= self.chance.sum(axis=0)
        self.pull, self.information = pull @ _OBSERVED, _OBSERVED.T @ inverse @ _OBSERVED
        self.traits = prior + self.spread * self.pull

    @property
    def values(self) -> Array:
        """Each site's means and log SDs."""
        return np.einsum("ks,ksi->si", self.chance, self.traits) @ _OBSERVED.T

    def covariance(self, of_centre: Array) -> Array:
        """Of `values`, given the covariance of the traits' centre."""
        spread = self.spread[..., None] * np.eye(4)
        drawn = np.eye(4) - spread @ self.information
        gaps = self.traits - np.einsum("ks,ksi->si", self.chance, self.traits)
        within = drawn @ spread + gaps[..., None] * gaps[..., None, :]
        within[:_OTHER_TEST] += (drawn @ of_centre @ drawn.mT)[:_OTHER_TEST]
        return _OBSERVED @ np.einsum("ks,ksij->sij", self.chance, within) @ _OBSERVED.T


def _priors(sites: _Sites, centre: Array, variance: Array) -> tuple[Array, Array]:
    """The traits' means and variances for each kind and site. The odd kinds take level and unit from the site."""
    count = len(sites.seen)
    mean, spread = np.tile(centre, (4, count, 1)), np.tile(variance, (4, count, 1))
    spread[_FURTHER] = 4 * variance + _GUESS
    degrees = sites.size * sites.shows_sd
    log_unit = (degrees * (sites.seen[:, 2:] - _OBSERVED[2:] @ centre)).sum(axis=1) / (degrees.sum(axis=1) + 1e-9)
    for kind, unit in ((_OTHER_UNITS, np.ones(count)), (_OTHER_TEST, np.exp(log_unit))):
        mean[kind, :, 1] *= unit
        mean[kind, :, 2] += np.log(unit)
        mean[kind, :, 0] = np.where(sites.size[:, 0] > 0, sites.seen[:, 0], sites.seen[:, 1] - mean[kind, :, 1])
    spread[_OTHER_UNITS] = spread[_FURTHER]
    spread[_OTHER_UNITS, :, 0] += _WIDE[0]
    spread[_OTHER_TEST] += _WIDE
    spread[_OTHER_TEST, :, :2] *= np.exp(2 * log_unit)[:, None]
    return mean, spread


def shrink(values: Array, cells: Cells) -> Shrunk:
    """Cell 2s holds the controls of site s, and the next its cases. Some cell must vary, and no site be empty."""
    values = cells.winsorised(values)
    mean, sd, size = (own.reshape(-1, 2) for own in (*cells.moments(values), cells.size))
    origin, unit = weighted_median(mean[:, 0], size[:, 0]), weighted_median(sd[sd > 0], size[sd > 0])
    residuals, weight = cells.standardised(values)
    of_a_row = np.array([_influence(residuals, weight * (cells.cell % 2 == label)) for label in (0, 1)])
    log_sd = np.log(np.where(sd > 0, sd, unit) / unit) + 0.55 / np.maximum(size - 1, 1)  # less its bias
    mean = np.where(size > 0, mean, mean[:, ::-1])
    sites = _Sites(np.hstack([(mean - origin) / unit, log_sd]), size, sd > 0, of_a_row)

    largest = np.sort(np.argsort(-size.min(axis=1), kind="stable")[:_MOST_SITES])
    centre, variance, shares, of_centre = _distribution(sites.take(largest))
    posterior = _Posterior(sites, _first_sd(sites), centre, variance, shares)
    posterior = _Posterior(sites, np.exp(posterior.values[:, 2:]), centre, variance, shares)

    found, covariance = posterior.values, posterior.covariance(of_centre)
    sd = np.exp(found[:, 2:])
    units = np.hstack([sd, np.ones_like(sd)])
    covariance /= units[:, None] * units[..., None]
    of_classes = np.stack([covariance[:, label::2, label::2] for label in (0, 1)], axis=1)
    odd = posterior.chance[_OTHER_UNITS:]
    return Shrunk(origin + unit * found[:, :2], unit * sd, of_classes, odd.sum(axis=0), odd[-1])


def _influence(residuals: Array, weight: Array) -> Array:
    """Heavy rows count twice over, since they often lie in a tail. Twenty normal rows are mixed in."""
    residuals = residuals / np.sqrt(max((weight * residuals**2).sum() / max(weight.sum(), 1e-9), 1e-9))
    influence = weight * np.array([residuals, (residuals**2 - 1) / 2])
    return (np.einsum("ir,jr->ij", influence, influence) + 20 * np.diag([1, 0.5])) / ((weight**2).sum() + 20)


def _first_sd(sites: _Sites) -> Array:
    degrees = sites.size * sites.shows_sd
    return np.exp((degrees * sites.seen[:, 2:]).sum(axis=1) / (degrees.sum(axis=1) + 2))[:, None].repeat(2, axis=1)


def _distribution(sites: _Sites) -> tuple[Array, Array, Array, Array]:
    """The traits' centre and variances, the kinds' shares, and the centre's covariance."""
    traits, weights = sites.seen @ np.linalg.inv(_OBSERVED).T, sites.size.min(axis=1) + 1e-6 * sites.size.sum(axis=1)
    centre = np.array([weighted_median(own, np.sqrt(weights)) for own in traits.T])
    variance = _GUESS + np.array([weighted_median(own, np.sqrt(weights)) for own in ((traits - centre) ** 2).T])
    sd, shares = _first_sd(sites), _SHARES
    for _ in range(_ROUNDS):
        posterior = _Posterior(sites, sd, centre, variance, shares)
        alike, pull, information = (
            own[:_OTHER_UNITS] for own in (posterior.chance, posterior.pull, posterior.information)
        )
        of_centre = np.linalg.inv(np.einsum("ks,ksij->ij", alike, information) + 0.01 * np.eye(4))
        centre = centre + of_centre @ np.einsum("ks,ksi->i", alike, pull)
        # MacKay's update: the squared deviations, over the number of them that the data determine.
        alike = alike * np.array([[1], [4]])
        squares = variance**2 * np.einsum("ks,ksi->i", alike, pull**2)
        determined = variance * np.einsum("ks,ksii->i", alike, information) * (1 - 1 / len(sd))
        variance = (squares + _GUESS_WORTH * _GUESS) / (determined + _GUESS_WORTH)
        shares = (posterior.chance.sum(axis=1) + 20 * _SHARES) / (len(sd) + 20)
        sd = np.exp(posterior.values[:, 2:])
    return centre, variance, shares, of_centre
