"""Values at an assay's floor or ceiling, which say only that the true value lies beyond it."""

from collections.abc import Callable

import numpy as np

from twocutoff_polars._runtime.arrays import Array

_ROUNDS = 100
_SETTLED = 0.0005  # in SDs


def uncensored(values: Array, side: Array, outcome: Array, fitted: Callable[[Array], Array]) -> Array:
    """The values, with each censored one at its expectation under a normal regression, by EM.

    `side` is -1 at the floor, 1 at the ceiling and otherwise 0. `fitted` gives each row's mean from all rows' values.
    """
    from scipy.special import log_ndtr

    rows = np.flatnonzero(side)
    filled, unseen = values.copy(), np.zeros(len(values))  # the variance that an expectation leaves out
    for _ in range(_ROUNDS if len(rows) else 0):
        mean = fitted(filled)
        variance = np.bincount(outcome, (filled - mean) ** 2 + unseen) / np.bincount(outcome)
        sd = np.sqrt(np.maximum(variance, 0.05 * variance.max()))[outcome[rows]]
        beyond = side[rows] * (values[rows] - mean[rows]) / sd
        hazard = np.exp(-(beyond**2) / 2 - log_ndtr(-beyond)) / np.sqrt(2 * np.pi)
        expected = mean[rows] + side[rows] * sd * hazard
        change = np.abs(expected - filled[rows]) / sd
        filled[rows], unseen[rows] = expected, sd**2 * (1 + beyond * hazard - hazard**2)
        if change.mean() < _SETTLED:
            break
    return filled
