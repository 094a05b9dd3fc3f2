"""Intervals and tests that several statistics share."""

import math
from statistics import NormalDist

import numpy as np
lazy from scipy.special import betainc, stdtr, stdtrit

from twocutoff_polars._runtime.arrays import Array, Floats, Numbers


def z_score(level: float) -> float:
    """The normal quantile of a two-sided interval."""
    return NormalDist().inv_cdf(0.5 + level / 2)


def ratio(top: Numbers, bottom: Numbers) -> Floats:
    """Division that gives NaN for 0/0 without a warning."""
    with np.errstate(divide="ignore", invalid="ignore"):
        quotient: Floats = np.divide(top, bottom)
    return quotient


def wilson(share: Floats | float, n: Array | float, level: float) -> tuple[Floats, Floats]:
    """Wilson's score limits for a proportion of `n`, which need not be a whole number."""
    z = z_score(level)
    centre = (n * share + z * z / 2) / (n + z * z)
    reach = z * np.sqrt(n * share * (1 - share) + z * z / 4) / (n + z * z)
    return np.where(share == 0, 0, centre - reach), np.where(share == 1, 1, centre + reach)


def koopman(p1: Floats, n1: Floats, p0: Floats, n0: Floats, level: float) -> tuple[Floats, Floats]:
    """Koopman's score limits for the ratio p1/p0 of two proportions."""
    z = z_score(level)
    return _koopman_lower(p1, n1, p0, n0, z), ratio(1, _koopman_lower(p0, n0, p1, n1, z))


def wald(centre: float, error: float, level: float, freedom: float = math.inf) -> tuple[float, float, float]:
    """Wald's limits and the two-sided p-value against zero, by Student's t where the degrees of freedom are finite."""
    reach = stdtrit(freedom, 0.5 + level / 2) * error
    p_value = 2 * stdtr(freedom, -abs(centre) / error) if error else float(centre == 0)
    return centre - reach, centre + reach, p_value


def holm(p_values: Floats) -> Floats:
    """Holm's adjustment for the number of tests. A NaN is no test."""
    tests = np.count_nonzero(~np.isnan(p_values))
    order = np.argsort(p_values)[:tests]
    adjusted = p_values.copy()
    adjusted[order] = np.minimum(np.maximum.accumulate(p_values[order] * np.arange(tests, 0, -1)), 1)
    return adjusted


def percentile_limits(draws: Floats, level: float) -> tuple[float, float]:
    """The bootstrap's percentile limits, from the draws that are not NaN."""
    found = np.sort(draws[~np.isnan(draws)])
    tail = max(int((len(found) + 1) * (1 - level) / 2 + 1e-9), 1)
    return (found[tail - 1], found[-tail]) if len(found) else (math.nan, math.nan)


def shortfall_p_value(share: Floats, upper: Floats, target: Floats, level: float) -> Floats:
    """The exact binomial test's one-sided p-value for a share below its target.

    The number of trials is the one that gives Wilson's interval this `upper` limit. So it is the rows' own number
    where they are independent and equal, and otherwise allows for all that the interval allows for.
    """
    trials = ratio(z_score(level) ** 2 * upper * (1 - upper), (upper - share) ** 2)
    below = betainc(trials * (1 - share), trials * share + 1, 1 - target)
    p_value: Floats = np.where((upper == 1) & ~np.isnan(target), 1.0, below)
    return p_value


def _koopman_lower(p1: Floats, n1: Floats, p0: Floats, n0: Floats, z: float) -> Floats:
    """By bisection, which unlike the closed form survives empty and full cells."""
    low, high = np.full(p1.shape, -50.0), np.full(p1.shape, 50.0)
    for _ in range(50):
        theta = np.exp(middle := (low + high) / 2)
        b, events = theta * (n1 + p0 * n0) + p1 * n1 + n0, p1 * n1 + p0 * n0
        null0 = ratio(2 * events, b + np.sqrt(np.maximum(b * b - 4 * theta * (n1 + n0) * events, 0)))
        variance = ratio(theta * null0 * (1 - theta * null0), n1) + ratio(theta**2 * null0 * (1 - null0), n0)
        rejected = p1 - theta * p0 > z * np.sqrt(np.maximum(variance, 0))
        low, high = np.where(rejected, middle, low), np.where(rejected, high, middle)
    limit: Floats = np.where(p1 > 0, np.exp(low), 0.0)
    return limit
