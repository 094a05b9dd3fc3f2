"""Random-effects meta-analysis of a proportion: binomial counts whose log odds are normal, by maximum likelihood."""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np
lazy from scipy.optimize import minimize
lazy from scipy.special import stdtrit

from twocutoff_polars._runtime.arrays import Floats, Integers, expit
from twocutoff_polars._stats.inference import wilson
from twocutoff_polars._stats.variance import effective_size

FEWEST_SITES = 3  # a prediction interval has two degrees of freedom fewer than there are sites
_SHOW_A_SPREAD = 8  # sites
_NODES = 25  # of the adaptive Gauss–Hermite quadrature
_WIDEST = 10  # a tau beyond this means only that sites are at 0 or at 1


class Pooled(NamedTuple):
    """`tau` is in log odds, and the rest are proportions."""

    sites: int
    estimate: float = math.nan
    lower: float = math.nan
    upper: float = math.nan
    tau: float = math.nan
    prediction_lower: float = math.nan
    prediction_upper: float = math.nan


def pool(shares: Floats, sizes: Floats, level: float, own_cutoffs: float = 0) -> Pooled:
    """Of the sites that have a share. Their sizes need not be whole numbers.

    A site that sets its own cutoff misses its target by chance, which even its cross-validated rows cannot show. That
    variance is the sampling variance of its share, times `own_cutoffs`, the part of the cutoff that its own rows fix.
    """
    known = ~np.isnan(shares) & (sizes > 0)
    shares, sizes, sites = shares[known], sizes[known], int(known.sum())
    if sites < FEWEST_SITES:
        return Pooled(sites)
    overall = float(np.average(shares, weights=sizes))
    if not 1e-12 < overall < 1 - 1e-12:  # nothing shows how the sites differ
        return Pooled(sites, round(overall), *map(float, wilson(round(overall), float(sizes.sum()), level)))
    mean, tau, variance = _fit(shares * sizes, sizes, overall)
    variance *= sites / (sites - 1)  # Bessel's correction, which maximum likelihood lacks and Student's t expects
    # Small sites often hide a real spread, so the limits allow for as much more as they could have hidden.
    # A few huge sites show that spread no better than a few large ones, since it takes many sites to show it at all.
    # That serves the coverage in `benchmarks/sites_study.py heterogeneity` and benchmarks/designs_intervals.py.
    capped = np.minimum(sizes, np.sort(sizes)[-min(_SHOW_A_SPREAD, (sites + 1) // 2)])
    hidden = math.sqrt(2 / ((capped * overall * (1 - overall)) ** 2).sum())  # the standard error of tau² at zero
    variance += hidden / effective_size(sizes)
    tau = math.sqrt(tau**2 + own_cutoffs * np.mean(1 / (sizes * overall * (1 - overall) + 0.5)))
    reach = stdtrit(sites - 1, 0.5 + level / 2) * math.sqrt(variance)
    new = stdtrit(sites - 2, 0.5 + level / 2) * math.sqrt(tau**2 + hidden + variance)
    estimate, lower, upper, least, most = expit(mean + np.array([0, -reach, reach, -new, new])).tolist()
    return Pooled(sites, estimate, lower, upper, tau, least, most)


def _fit(hits: Floats, sizes: Floats, overall: float) -> tuple[float, float, float]:
    """The mean, tau, and the variance of the mean."""
    counts, repeats = np.unique(np.column_stack([hits, sizes]).round(9), axis=0, return_counts=True)

    @lru_cache(maxsize=4)
    def at(mean: float, tau: float) -> tuple[float, Floats, Floats]:
        return _deviance(counts[:, :1], counts[:, 1:], repeats, mean, tau)

    found = minimize(
        lambda point: at(*point)[:2],
        [math.log(overall / (1 - overall)), 0.5],
        method="trust-exact",
        jac=True,
        hess=lambda point: at(*point)[2],
        options={"gtol": 1e-4, "maxiter": 40, "max_trust_radius": 2},
    )
    mean, tau = found.x.tolist()
    hessian = at(mean, tau)[2]
    invertible = np.linalg.eigvalsh(hessian).min() > 1e-9
    variance = np.linalg.inv(hessian)[0, 0] if invertible else 1 / max(hessian[0, 0], 1e-9)
    return mean, min(round(abs(tau), 4), _WIDEST), float(variance)


def _deviance(hits: Floats, sizes: Floats, repeats: Integers, mean: float, tau: float) -> tuple[float, Floats, Floats]:
    """The negative log likelihood with its derivatives, by Gauss–Hermite quadrature around each site's mode."""
    own = np.log((hits + 0.5) / (sizes - hits + 0.5))
    information = 1 / (1 / (hits + 0.5) + 1 / (sizes - hits + 0.5))
    mode = tau * information * (own - mean) / (1 + tau**2 * information)
    for _ in range(8):
        risk = expit(mean + tau * mode)
        curvature = 1 + tau**2 * sizes * risk * (1 - risk)
        mode += np.clip((tau * (hits - sizes * risk) - mode) / curvature, -1 / (abs(tau) + 0.1), 1 / (abs(tau) + 0.1))
    nodes, weights = np.polynomial.hermite_e.hermegauss(_NODES)
    site = mode + nodes / np.sqrt(curvature)
    margin = mean + tau * site
    logs = hits * margin - sizes * np.logaddexp(0, margin) + (nodes**2 - site**2 - np.log(curvature)) / 2
    peak = logs.max(axis=1, keepdims=True)
    posterior = weights * np.exp(logs - peak)
    total = posterior.sum(axis=1, keepdims=True)
    posterior /= total
    risk, along = expit(margin), np.stack([np.ones_like(site), site])
    score = hits - sizes * risk
    gradients = (posterior * score * along).sum(axis=2)
    bends = repeats[:, None] * posterior * (sizes * risk * (1 - risk) - score**2)
    hessian = np.einsum("isk,jsk->ij", along * bends, along) + (gradients * repeats) @ gradients.T
    return -float(repeats @ (peak + np.log(total))[:, 0]), -gradients @ repeats, hessian
