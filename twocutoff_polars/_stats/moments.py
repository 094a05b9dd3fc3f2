"""The weighted mean and standard deviation."""

import math

from twocutoff_polars._runtime.arrays import Array


def mean_and_sd(values: Array, weights: Array) -> tuple[float, float]:
    """With equal weights, the SD is the usual one, of n − 1 degrees of freedom."""
    shares = weights / weights.sum()
    mean = float((shares * values).sum())
    return mean, math.sqrt((shares * (values - mean) ** 2).sum() / (1 - (shares**2).sum()))
