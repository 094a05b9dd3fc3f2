"""The distribution of the sites' departures from the shared model: for each column, Student's t."""

import numpy as np

from twocutoff_polars._runtime.arrays import Array

# For the intercept, the marker's factor, the confounders' factor, and any further column:
_GUESSES = np.array([0.5, 0.1, 0.1, 0.4]) ** 2  # the variance over the sites, before the data
_OF_THE_MEAN = np.array([10, 0.3, 0.1, 0.15]) ** 2  # how far the sites' mean may lie from the shared model
_TRUST, _OF_THE_TRUST = 0.8, 0.3**2  # the coefficient of a hint before the data, and its variance
_DEGREES = 4
_LONGEST_STEP = 2  # in log odds


class Distribution:
    """Arrays have a site and a fold as their first axes. Each fold has its own mean, and they share the variances."""

    def __init__(self, hints: Array) -> None:
        """`hints` are covariates for the first two columns."""
        sites, folds, _ = hints.shape
        self._hints, self._variance, self._tails = hints, np.empty(0), np.empty((sites, 0))
        self.departures = np.empty((sites, folds, 0))
        self.doubt = np.zeros(sites)  # the variance that is left in each intercept

    def step(self, gradient: Array, hessian: Array) -> float:
        """One Newton step, with the variances updated on its quadratic model. Gives the step's length."""
        kinds = np.minimum(np.arange(gradient.shape[-1]), len(_GUESSES) - 1)
        self._make_room(_GUESSES[kinds])
        pull = gradient + np.einsum("sfij,sfj->sfi", hessian, self.departures)
        for _ in range(2):
            precision = (self._tails / self._variance)[:, None]
            covariance = np.linalg.inv(hessian + precision[..., None] * np.eye(len(kinds)))
            mean = self._mean(covariance, precision, pull, _OF_THE_MEAN[kinds])
            found = np.einsum("sfij,sfj->sfi", covariance, pull + precision * mean)
            squares, doubt = ((found - mean) ** 2).mean(axis=1), covariance.diagonal(0, 2, 3).mean(axis=1)
            determined = (1 - precision[:, 0] * doubt).sum(axis=0) * (1 - 1 / len(pull))
            self._variance = ((self._tails * squares).sum(axis=0) + _GUESSES[kinds]) / (determined + 1)
            self._tails = (_DEGREES + 1) / (_DEGREES + (squares + doubt) / self._variance)
        step = found - self.departures
        length = np.maximum(np.abs(step[..., :1]), 3 * np.abs(step[..., 1:]).max(axis=-1, keepdims=True))
        self.departures, self.doubt = self.departures + step / np.maximum(length / _LONGEST_STEP, 1), doubt[:, 0]
        return float(np.quantile(length, 0.99))

    def _make_room(self, guesses: Array) -> None:
        if added := len(guesses) - len(self._variance):
            self._variance = np.append(self._variance, 4 * guesses[-added:])
            self._tails = np.pad(self._tails, [(0, 0), (0, added)], constant_values=1)
            self.departures = np.pad(self.departures, [(0, 0), (0, 0), (0, added)])

    def _mean(self, covariance: Array, precision: Array, pull: Array, of_the_mean: Array) -> Array:
        """What each site's departures are expected to be, by generalised least squares."""
        columns = len(of_the_mean)
        design = np.tile(np.eye(columns, columns + 2), (*pull.shape[:2], 1, 1))
        design[..., [0, 1], [-2, -1]] = self._hints
        drawn = precision[..., None] * covariance
        information = (design.mT @ ((np.eye(columns) - drawn) * precision[..., None, :]) @ design).sum(axis=0)
        evidence = np.einsum("sfik,sfi->fk", design, np.einsum("sfij,sfj->sfi", drawn, pull))
        evidence[:, -2:] += _TRUST / _OF_THE_TRUST
        ridge = np.diag(1 / np.append(of_the_mean, [_OF_THE_TRUST] * 2))
        return np.einsum("sfik,fk->sfi", design, np.linalg.solve(information + ridge, evidence[..., None])[..., 0])
