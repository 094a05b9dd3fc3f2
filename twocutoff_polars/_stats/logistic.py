"""Logistic regression by Newton's method: with a ridge, for several folds in one batch, or with an offset."""

from collections.abc import Callable
from functools import partial

import numpy as np

from twocutoff_polars._runtime.arrays import Array, Floats, Integers, Mask, expit, module_of, to_host

type Derivatives = tuple[Floats, Floats, Floats]  # each fold's loss, and its negative gradient and Hessian
_MOST_STEPS, _TOLERANCE = 100, 1e-5  # with an offset; the last step squares what error is left


def fit_ridge(terms: Floats, outcome: Integers, weight: Floats, ridge: Floats) -> Floats:
    """One regression's coefficients, to convergence."""
    evaluate = partial(logistic_derivatives, terms, outcome, weight[None])
    coefficients, _, _ = newton(evaluate, np.zeros((1, len(ridge))), ridge[None], 1e-9)
    return coefficients.ravel()


def fit_with_offset(terms: Floats, offset: Floats, is_case: Mask, weight: Floats) -> tuple[float, Floats] | None:
    """The last term's coefficient, and each row's influence on it. `terms` has a row for each term.

    An offset may be far off, so steps are limited in length: halving them by the loss takes up to five times as long.
    The sums avoid BLAS, whose threads would change the last digit, and get in the way of those that share the groups.
    """
    coefficients, last, longest = np.zeros(len(terms)), np.zeros(len(terms)), 2.0
    weighted = terms * weight
    for _ in range(_MOST_STEPS):
        fitted = expit(offset + np.einsum("t,tr->r", coefficients, terms))
        residuals = is_case - fitted
        inverse = np.linalg.pinv(np.einsum("sr,tr,r->st", weighted, terms, fitted * (1 - fitted)))
        step = inverse @ np.einsum("tr,r->t", weighted, residuals)
        if (length := np.abs(step).max()) < _TOLERANCE:
            return float(coefficients[-1] + step[-1]), np.einsum("t,tr,r->r", inverse[-1], weighted, residuals)
        if step @ last < 0:  # far from the answer, Newton's steps overshoot
            longest /= 2
        last = step * min(1, longest / length)
        coefficients += last
    return None


def newton(
    evaluate: Callable[[Floats], Derivatives], coefficients: Floats, ridge: Floats, tolerance: float
) -> tuple[Floats, Floats, Floats]:
    """Newton's method with step halving. Also gives the last quadratic model, whose minimum solves H b = pull."""
    best, best_loss = coefficients, np.full(len(ridge), np.inf)
    for _ in range(60):
        loss, gradient, hessian = evaluate(coefficients)
        loss = loss + 0.5 * (ridge * coefficients**2).sum(axis=1)
        worse = (loss > best_loss * (1 + 1e-9))[:, None]
        best, best_loss = np.where(worse, best, coefficients), np.minimum(loss, best_loss)
        pull = gradient + (hessian @ coefficients[..., None])[..., 0]
        slope = gradient - ridge * coefficients
        step = solve_ridge(hessian, ridge, slope)
        coefficients = np.where(worse, (best + coefficients) / 2, coefficients + step)
        if not worse.any() and ((step * slope).sum(axis=1) < tolerance * loss).all():
            break
    return coefficients, pull, hessian


def logistic_derivatives(terms: Floats, outcome: Integers, weight: Array, coefficients: Floats) -> Derivatives:
    """`weight` and `coefficients` have a row for each fold."""
    xp = module_of(terms)
    margin = (xp.asarray(coefficients) @ terms).clip(-300.0, 300.0)  # so that the odds cannot overflow
    odds = xp.exp(margin)
    rest = 1 / (1 + odds)
    risk = odds * rest
    loss = -(weight * (xp.log(rest) + outcome * margin)).sum(axis=1)
    gradient = (weight * (outcome - risk)) @ terms.T
    return to_host(loss), to_host(gradient), gram_matrices(terms, weight * risk * rest)


def gram_matrices(terms: Floats, weights: Floats) -> Floats:
    """For each row of `weights`, the weighted sums of the products of the terms."""
    xp = module_of(terms)
    grams, rooted = xp.empty((len(weights), len(terms), len(terms))), xp.empty_like(terms)
    for gram, root in zip(grams, xp.sqrt(weights), strict=True):
        xp.matmul(xp.multiply(terms, root, out=rooted), rooted.T, out=gram)
    return to_host(grams)


def with_ridge(hessian: Floats, ridge: Floats) -> Floats:
    return hessian + ridge[..., None] * np.eye(ridge.shape[-1])


def solve_ridge(hessian: Floats, ridge: Floats, pull: Floats) -> Floats:
    solution: Floats = np.linalg.solve(with_ridge(hessian, ridge), pull[..., None])
    return solution[..., 0]
