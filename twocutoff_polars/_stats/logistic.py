"""Ridge logistic regression by Newton's method, for several sets of weights in one batch."""

from collections.abc import Callable
from functools import partial

import numpy as np

from twocutoff_polars._runtime.arrays import Array, module_of, to_host

Derivatives = tuple[Array, Array, Array]  # each fold's loss, and its negative gradient and Hessian


def fit_ridge(terms: Array, outcome: Array, weight: Array, ridge: Array) -> Array:
    """One regression's coefficients, to convergence."""
    return _newton(partial(_derivatives, terms, outcome, weight[None]), np.zeros((1, len(ridge))), ridge[None], 1e-9)[
        0
    ][0]


def _derivatives(terms: Array, outcome: Array, weight: Array, coefficients: Array) -> Derivatives:
    xp = module_of(terms)
    margin = (xp.asarray(coefficients) @ terms).clip(-300.0, 300.0)
    odds = xp.exp(margin)
    rest = 1 / (1 + odds)
    risk = odds * rest
    loss = -(weight * (xp.log(rest) + outcome * margin)).sum(axis=1)
    gradient = (weight * (outcome - risk)) @ terms.T
    return to_host(loss), to_host(gradient), _grams(terms, weight * risk * rest)


def _grams(terms: Array, weights: Array) -> Array:
    """For each row of `weights`, the weighted sums of the products of the terms."""
    xp = module_of(terms)
    grams, rooted = xp.empty((len(weights), len(terms), len(terms))), xp.empty_like(terms)
    for gram, root in zip(grams, xp.sqrt(weights), strict=True):
        xp.matmul(xp.multiply(terms, root, out=rooted), rooted.T, out=gram)
    return to_host(grams)


def _ridged(hessian: Array, ridge: Array) -> Array:
    return hessian + ridge[..., None] * np.eye(ridge.shape[-1])


def _solve(hessian: Array, ridge: Array, pull: Array) -> Array:
    return np.linalg.solve(_ridged(hessian, ridge), pull[..., None])[..., 0]


def _newton(
    evaluate: Callable[[Array], Derivatives], coefficients: Array, ridge: Array, tolerance: float
) -> tuple[Array, Array, Array]:
    """Newton's method with step halving. Also gives the last quadratic model, whose minimum solves H b = pull."""
    best, best_loss = coefficients, np.full(len(ridge), np.inf)
    for _ in range(60):
        loss, gradient, hessian = evaluate(coefficients)
        loss = loss + 0.5 * (ridge * coefficients**2).sum(axis=1)
        worse = (loss > best_loss * (1 + 1e-9))[:, None]
        best, best_loss = np.where(worse, best, coefficients), np.minimum(loss, best_loss)
        pull = gradient + (hessian @ coefficients[..., None])[..., 0]
        slope = gradient - ridge * coefficients
        step = _solve(hessian, ridge, slope)
        coefficients = np.where(worse, (best + coefficients) / 2, coefficients + step)
        if not worse.any() and ((step * slope).sum(axis=1) < tolerance * loss).all():
            break
    return coefficients, pull, hessian
