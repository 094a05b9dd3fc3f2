"""The logistic regressions that the folds' boosters start from, all folds in one batch."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from twocutoff_polars._risk.linear.design import SCALES, Design
from twocutoff_polars._risk.linear.interactions import choose_products
from twocutoff_polars._runtime.arrays import Array, expit, module_of, to_host
from twocutoff_polars._runtime.processor import Processor
from twocutoff_polars._stats.sample import CASE, CONTROL, Sample

_PER_CLASS = 1 << 13  # rows of each class that choose the scale and the ridge of a large group
_PINNED = 1e14  # the ridge that holds a term at zero

Derivatives = tuple[Array, Array, Array]  # each fold's loss, and its negative gradient and Hessian


def fit_folds(design: Design, sample: Sample, fold: Array, folds: int, processor: Processor) -> tuple[Design, Array]:
    """Fit each fold on the rows outside it. Gives the design with its products, and each fold's coefficients."""
    large = len(sample) > 2 * _PER_CLASS
    rows, weight = _pilot_rows(sample.outcome) if large else (slice(None), 1.0)
    pilot = sample.take(rows)
    training = _training(pilot, fold[rows], folds) * weight
    terms = design.matrix(pilot)
    evaluate: Callable[[Array], Derivatives] = partial(_derivatives, terms, pilot.outcome, training)

    ridge = np.ones((folds, design.size))
    ridge[:, 0], ridge[:, SCALES] = 1e-3, 0.3
    ridge[:, SCALES.stop :][:, design.is_bend] = 30.0
    coefficients, pull, hessian = _newton(evaluate, _discriminant(terms, pilot.outcome, training, ridge), ridge, 0.05)
    residuals = training * (pilot.outcome - expit(processor.xp.asarray(coefficients) @ terms))
    products, chosen = choose_products(design, terms, residuals)
    if products:
        design, ridge = replace(design, products=products), np.hstack([ridge, np.where(chosen, 1.0, _PINNED)])
        evaluate = partial(_derivatives, design.matrix(pilot), pilot.outcome, training)
        coefficients, pull, hessian = _newton(evaluate, np.hstack([coefficients, np.zeros(chosen.shape)]), ridge, 0.05)
    ridge = _pin_other_scales(pull, hessian, ridge)
    coefficients, ridge = _shrink(pull, hessian, ridge, design.families)
    coefficients = _newton(evaluate, coefficients, ridge, 0.005)[0]

    def on_all_rows(coefficients: Array) -> Derivatives:
        def of_block(rows: slice) -> Derivatives:
            block = sample.take(rows)
            return _derivatives(design.matrix(block), block.outcome, _training(block, fold[rows], folds), coefficients)

        processor.tick()
        parts = processor.blocks(of_block, len(sample), terms=design.size)
        loss, gradient, hessian = map(sum, zip(*parts, strict=True))
        return loss, gradient, hessian

    if large:
        evaluate = on_all_rows
        coefficients = _newton(evaluate, coefficients, ridge, 0.02)[0]
    if (falling := (coefficients[:, SCALES] < 0) & (ridge[:, SCALES] < _PINNED)).any():
        ridge[:, SCALES][falling] = _PINNED
        coefficients = _newton(evaluate, coefficients * (ridge < _PINNED), ridge, 0.005)[0]
    return design, coefficients * (ridge < _PINNED)


def fit_ridge(terms: Array, outcome: Array, weight: Array, ridge: Array) -> Array:
    """One regression's coefficients, to convergence."""
    return _newton(partial(_derivatives, terms, outcome, weight[None]), np.zeros((1, len(ridge))), ridge[None], 1e-9)[
        0
    ][0]


def _training(sample: Sample, fold: Array, folds: int) -> Array:
    """For each fold, what each row counts for."""
    inside = fold != module_of(fold).arange(folds)[:, None]
    return inside if sample.weight is None else inside * sample.weight


def _pilot_rows(outcome: Array) -> tuple[Array, Array]:
    """Evenly spaced cases and controls, with the number of rows that each stands for."""
    xp = module_of(outcome)
    rows, weights = [], []
    for label in (CASE, CONTROL):
        members = xp.flatnonzero(outcome == label)
        rows.append(members[:: -(-len(members) // _PER_CLASS)])
        weights.append(xp.full(len(rows[-1]), len(members) / len(rows[-1])))
    return xp.concatenate(rows), xp.concatenate(weights)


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


def _discriminant(terms: Array, outcome: Array, weight: Array, ridge: Array) -> Array:
    """Fisher's linear discriminant, nearly. From there Newton's method needs a step or two less than from zero."""
    gradient = to_host((weight * (outcome - 0.5)) @ terms.T)
    hessian = _grams(terms, weight / 4)
    step = _solve(hessian, ridge, gradient)
    explained = (step * gradient).sum(axis=1) / (4 * hessian[:, 0, 0])
    return step / np.maximum(1 - explained, 0.5)[:, None]  # a longer stretch overshoots on a skewed marker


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


def _pin_other_scales(pull: Array, hessian: Array, ridge: Array) -> Array:
    """Keep, in each fold, the scale of the marker that loses least against a fit with all three."""
    trials = np.repeat(ridge[None], 3, axis=0)
    trials[:, :, SCALES] = np.where(np.eye(3, dtype=bool)[:, None, :], ridge[:, SCALES], _PINNED)
    fit = (_solve(hessian, trials, pull) * pull).sum(axis=2)
    # Scales that fit alike, as all do for a marker with two values, must not be told apart by rounding.
    best = (fit > fit.max(axis=0) * (1 - 1e-9)).argmax(axis=0)
    return trials[best, np.arange(len(ridge))]


def _shrink(pull: Array, hessian: Array, ridge: Array, families: Array) -> tuple[Array, Array]:
    """Set each family's ridge from the evidence for it, by MacKay's fixed-point update."""
    ridge, terms = ridge.copy(), slice(SCALES.stop, None)
    kin = (families[:, None] == families).astype(float)
    for _ in range(3):
        covariance = np.linalg.inv(_ridged(hessian, ridge))
        coefficients = (covariance @ pull[..., None])[..., 0]
        determined = 1 - ridge * covariance.diagonal(axis1=1, axis2=2)
        evidence = (determined[:, terms] @ kin + 0.2) / (coefficients[:, terms] ** 2 @ kin + 1e-4)
        ridge[:, terms] = np.where(ridge[:, terms] < _PINNED, np.clip(evidence, 3.0, 1e4), _PINNED)
    return _solve(hessian, ridge, pull) * (ridge < _PINNED), ridge
