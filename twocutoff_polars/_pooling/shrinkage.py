"""Each site's mean and spread in both classes, shrunk towards the other sites' by empirical Bayes.

A site has four traits: the controls' mean, the cases' distance from it, the controls' log SD, and the cases' excess
over that. They vary independently between sites. Their prior is a mixture of three kinds of site, so an outlying site
neither widens the others' spread nor is drawn to them. What each kind adds:

- Usual sites. With these alone, the miss in the "platforms" design is up to 6% larger, and there is no `p_unlike`.
- Sites in other units. Without them, such a site is taken to run another test, and its miss doubles.
- Sites with another test. Without them, a site that reports logarithms is given the others' shape.

The priors serve benchmarks/sites_study.py, which defines the miss and the designs.
"""

from dataclasses import dataclass

import numpy as np

from twocutoff_polars._runtime.arrays import Floats, Integers, Mask
from twocutoff_polars._stats.empirical_bayes import mackay_variance
from twocutoff_polars._stats.scale import Cells, weighted_median

# From the traits to what is observed: the controls' and the cases' mean, then their log SDs.
_OBSERVED: Floats = np.kron(np.eye(2), [[1.0, 0.0], [1.0, 1.0]])
_USUAL, _OTHER_UNITS, _OTHER_TEST = range(3)
# Weak priors, each with the number of sites or rows that it counts for. The data soon outweigh them.
_PRIOR_SHARES, _PRIOR_SITES_FOR_SHARES = np.array([0.96, 0.02, 0.02]), 20  # of the kinds
_PRIOR_VARIANCE, _PRIOR_SITES = np.array([0.2, 0.1, 0.05, 0.05]) ** 2, 0.7  # of the traits between usual sites
_PRIOR_ROWS = 20  # of a normal distribution, for a class's skewness and kurtosis
_OTHER_UNITS_VARIANCE = 4  # times that of usual sites: other units often mean another platform
_WIDE_VARIANCE = np.array([5.0, 1.0, 1.0, 0.3]) ** 2  # of the traits of another test: nearly flat
_UNKNOWN = 1e6  # the variance of a moment that a site does not show
# These two bound the time, which benchmarks/sites_speed.py measures.
_ROUNDS = 10
_MOST_SITES = 400  # from which the prior is estimated


@dataclass(frozen=True)
class Shrunk:
    """The first two axes are the site and the class."""

    mean: Floats
    sd: Floats
    covariance: Floats  # of the mean, in SDs, and the log SD
    p_unlike: Floats  # each site's probability of being in other units, or of running another test
    p_other_test: Floats  # the latter alone


def shrink(values: Floats, cells: Cells) -> Shrunk:
    """The posterior mean and SD of each class at each site. Some cell must vary, and no site be empty."""
    values = cells.winsorised(values)
    mean, sd, size = (own.reshape(-1, 2) for own in (*cells.moments(values), cells.size))
    origin, unit = weighted_median(mean[:, 0], size[:, 0]), weighted_median(sd[sd > 0], size[sd > 0])
    residuals, weight = cells.standardised(values)
    row_covariance = np.array([_row_covariance(residuals, weight * (cells.cell % 2 == label)) for label in (0, 1)])
    # The log SD of a normal sample is too low by about 0.55 over its degrees of freedom.
    log_sd = np.log(np.where(sd > 0, sd, unit) / unit) + 0.55 / np.maximum(size - 1, 1)
    mean = np.where(size > 0, mean, mean[:, ::-1])
    sites = _Moments(np.hstack([(mean - origin) / unit, log_sd]), size, sd > 0, row_covariance)

    largest = np.sort(np.argsort(-size.min(axis=1), kind="stable")[:_MOST_SITES])
    centre, variance, shares, centre_covariance = _fit_prior(sites.take(largest))
    posterior = _Posterior(sites, _initial_sd(sites), centre, variance, shares)
    posterior = _Posterior(sites, np.exp(posterior.values[:, 2:]), centre, variance, shares)

    found, covariance = posterior.values, posterior.covariance(centre_covariance)
    sd = np.exp(found[:, 2:])
    units = np.hstack([sd, np.ones_like(sd)])
    covariance /= units[:, None] * units[..., None]
    of_classes = np.stack([covariance[:, label::2, label::2] for label in (0, 1)], axis=1)
    unlike = posterior.probability[_OTHER_UNITS:]
    return Shrunk(origin + unit * found[:, :2], unit * sd, of_classes, unlike.sum(axis=0), unlike[-1])


@dataclass(frozen=True)
class _Moments:
    """The sites' sample moments. Means are counted from the typical controls' mean, and all is in the typical SD."""

    observed: Floats  # a row for each site, in the order of `_OBSERVED`
    size: Floats  # of each class
    has_sd: Mask
    row_covariance: Floats  # for each class, the covariance of one row's influence on the mean and the log SD

    def noise(self, sd: Floats) -> Floats:
        """The sampling covariance of what was observed, if the classes have these SDs."""
        noise = np.zeros((len(sd), 4, 4))
        for label, ((of_mean, of_both), (_, of_sd)) in enumerate(self.row_covariance):
            n, shown = np.maximum(self.size[:, label], 1 / _UNKNOWN), self.has_sd[:, label]
            degrees = np.maximum(n - 1, 0.5)
            noise[:, label, label] = of_mean * sd[:, label] ** 2 / n
            noise[:, label + 2, label + 2] = np.where(shown, (of_sd + 0.5 / degrees) / degrees, _UNKNOWN)
            noise[:, label, label + 2] = noise[:, label + 2, label] = shown * of_both * sd[:, label] / n
        return noise

    def take(self, sites: Integers) -> _Moments:
        return _Moments(self.observed[sites], self.size[sites], self.has_sd[sites], self.row_covariance)


class _Posterior:
    """The first two axes are the kind and the site."""

    def __init__(self, sites: _Moments, sd: Floats, centre: Floats, variance: Floats, shares: Floats) -> None:
        prior, self.prior_variance = _priors(sites, centre, variance)
        marginal = (_OBSERVED * self.prior_variance[..., None, :]) @ _OBSERVED.T + sites.noise(sd)
        inverse = np.linalg.inv(marginal)
        residual = sites.observed - prior @ _OBSERVED.T
        score = np.einsum("ksij,ksj->ksi", inverse, residual)
        log_posterior = np.log(shares)[:, None] - (np.linalg.slogdet(marginal)[1] + (score * residual).sum(axis=2)) / 2
        self.probability = np.exp(log_posterior - log_posterior.max(axis=0))
        self.probability /= self.probability.sum(axis=0)
        self.score, self.information = score @ _OBSERVED, _OBSERVED.T @ inverse @ _OBSERVED
        self.traits = prior + self.prior_variance * self.score
        self._mean_traits: Floats = np.einsum("ks,ksi->si", self.probability, self.traits)

    @property
    def values(self) -> Floats:
        """Each site's means and log SDs."""
        moments: Floats = self._mean_traits @ _OBSERVED.T
        return moments

    def covariance(self, centre_covariance: Floats) -> Floats:
        """Of `values`, given the covariance of the traits' centre."""
        spread = self.prior_variance[..., None] * np.eye(4)
        drawn = np.eye(4) - spread @ self.information
        gaps = self.traits - self._mean_traits
        within = drawn @ spread + gaps[..., None] * gaps[..., None, :]
        within[:_OTHER_TEST] += (drawn @ centre_covariance @ drawn.mT)[:_OTHER_TEST]
        of_traits: Floats = np.einsum("ks,ksij->sij", self.probability, within)
        covariances: Floats = _OBSERVED @ of_traits @ _OBSERVED.T
        return covariances


def _fit_prior(sites: _Moments) -> tuple[Floats, Floats, Floats, Floats]:
    """The traits' centre and variances, the kinds' shares, and the centre's covariance."""
    traits = sites.observed @ np.linalg.inv(_OBSERVED).T
    weights = np.sqrt(sites.size.min(axis=1) + 1e-6 * sites.size.sum(axis=1))
    centre = np.array([weighted_median(own, weights) for own in traits.T])
    spread = np.array([weighted_median(own, weights) for own in ((traits - centre) ** 2).T])
    variance: Floats = _PRIOR_VARIANCE + spread
    sd, shares = _initial_sd(sites), _PRIOR_SHARES
    for _ in range(_ROUNDS):
        posterior = _Posterior(sites, sd, centre, variance, shares)
        usual, score, information = (
            own[_USUAL] for own in (posterior.probability, posterior.score, posterior.information)
        )
        information = np.einsum("s,sij->ij", usual, information)
        centre_covariance = np.linalg.inv(information + 0.01 * np.eye(4))
        centre = centre + centre_covariance @ (usual @ score)
        squares, determined = variance**2 * (usual @ score**2), variance * information.diagonal() * (1 - 1 / len(sd))
        variance = mackay_variance(squares, determined, _PRIOR_VARIANCE, _PRIOR_SITES)
        counts = posterior.probability.sum(axis=1) + _PRIOR_SITES_FOR_SHARES * _PRIOR_SHARES
        shares = counts / (len(sd) + _PRIOR_SITES_FOR_SHARES)
        sd = np.exp(posterior.values[:, 2:])
    return centre, variance, shares, centre_covariance


def _priors(sites: _Moments, centre: Floats, variance: Floats) -> tuple[Floats, Floats]:
    """The traits' means and variances for each kind and site. The last two kinds take level and unit from the site."""
    count = len(sites.observed)
    mean, spread = np.tile(centre, (3, count, 1)), np.tile(variance, (3, count, 1))
    degrees = sites.size * sites.has_sd
    log_unit = (degrees * (sites.observed[:, 2:] - _OBSERVED[2:] @ centre)).sum(axis=1) / (degrees.sum(axis=1) + 1e-9)
    for kind, unit in ((_OTHER_UNITS, np.ones(count)), (_OTHER_TEST, np.exp(log_unit))):
        mean[kind, :, 1] *= unit
        mean[kind, :, 2] += np.log(unit)
        mean[kind, :, 0] = np.where(sites.size[:, 0] > 0, sites.observed[:, 0], sites.observed[:, 1] - mean[kind, :, 1])
    spread[_OTHER_UNITS] = _OTHER_UNITS_VARIANCE * variance + _PRIOR_VARIANCE
    spread[_OTHER_UNITS, :, 0] += _WIDE_VARIANCE[0]
    spread[_OTHER_TEST] += _WIDE_VARIANCE
    spread[_OTHER_TEST, :, :2] *= np.exp(2 * log_unit)[:, None]
    return mean, spread


def _row_covariance(residuals: Floats, weight: Floats) -> Floats:
    """The sandwich covariance of one row's influence on the mean and the log SD, shrunk towards a normal row's."""
    residuals = residuals / np.sqrt(max(float((weight * residuals**2).sum()) / max(float(weight.sum()), 1e-9), 1e-9))
    influence = weight * np.array([residuals, (residuals**2 - 1) / 2])
    products: Floats = np.einsum("ir,jr->ij", influence, influence)
    products += _PRIOR_ROWS * np.diag([1, 0.5])
    return products / float((weight**2).sum() + _PRIOR_ROWS)


def _initial_sd(sites: _Moments) -> Floats:
    """Each site's SD, pooled over its classes and two rows of a typical site."""
    degrees = sites.size * sites.has_sd
    log_sd: Floats = (degrees * sites.observed[:, 2:]).sum(axis=1) / (degrees.sum(axis=1) + 2)
    return np.exp(log_sd)[:, None].repeat(2, axis=1)
