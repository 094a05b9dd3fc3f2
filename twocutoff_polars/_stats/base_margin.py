"""The base margin that a group's trees start from: a logistic regression for each fold, or a constant."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Protocol

import numpy as np

from twocutoff_polars._runtime.arrays import Array, Floats, Integers, Mask, expit, module_of, to_host
from twocutoff_polars._runtime.device import Processor
from twocutoff_polars._stats.design import SCALES, Design, Product
from twocutoff_polars._stats.empirical_bayes import mackay_variance
from twocutoff_polars._stats.logistic import (
    Derivatives,
    gram_matrices,
    logistic_derivatives,
    newton,
    solve_ridge,
    with_ridge,
)
from twocutoff_polars._stats.sample import CASE, CONTROL, LARGEST, Sample

FOLDS = 5  # the convention, which benchmarks/vignette.R assumes too

# Ridges, for terms that span about four units. They serve the error against the true risk in benchmarks/pipeline.py.
_INTERCEPT_RIDGE, _MARKER_RIDGE = 1e-3, 0.3  # only to keep separated classes finite
_FIRST_BEND_RIDGE = 30.0  # until it is estimated; the confounders' other terms begin at 1
_PRIOR_VARIANCE, _PRIOR_TERMS = 5e-4, 0.2  # of a family's coefficients, so that one with no evidence is shrunk away
_RIDGE_RANGE = (3.0, 1e4)  # of an estimated ridge
_PINNED = 1e14  # the ridge that holds a term at zero

_MOST_PRODUCTS = 8  # for one fold, which bounds the time
_EXCESS_CHI_SQUARED = 6  # by which z² must pass twice the log of the number tried; noise does so in about 2% of folds
_PILOT_PER_CLASS = 1 << 13  # rows that choose a large group's scale, products and ridges; see benchmarks/scaling.py


class BaseMargin(Protocol):
    @property
    def models(self) -> int:
        """How many sets of trees the finished model averages."""

    def margins(self, sample: Sample, processor: Processor) -> Floats:
        """One column per fold."""

    def mean_margin(self, sample: Sample, processor: Processor) -> Floats:
        """For rows that no fold was trained on."""

    def marker_features(self, marker: Floats) -> list[Floats]:
        """What the trees see of the marker, besides its posterior."""


@dataclass(frozen=True)
class ConstantMargin:
    """The log odds of the prevalence."""

    margin: float

    @property
    def models(self) -> int:
        return 1

    def margins(self, sample: Sample, processor: Processor) -> Floats:
        return processor.full((len(sample), FOLDS), self.margin, np.float32)

    def mean_margin(self, sample: Sample, processor: Processor) -> Floats:
        return processor.full(len(sample), self.margin)

    def marker_features(self, marker: Floats) -> list[Floats]:
        return []


@dataclass(frozen=True)
class LogisticMargin:
    """A logistic regression for each fold."""

    design: Design
    coefficients: Floats  # one row per fold

    @property
    def models(self) -> int:
        return len(self.coefficients)

    def in_every_fold(self, coefficients: Floats) -> LogisticMargin:
        return LogisticMargin(self.design, np.broadcast_to(coefficients, self.coefficients.shape))

    def margins(self, sample: Sample, processor: Processor) -> Floats:
        coefficients = processor.xp.asarray(self.coefficients)
        margins = processor.empty((len(sample), self.models), np.float32)

        def fill(rows: slice) -> None:
            margins[rows] = (coefficients @ self.design.matrix(sample.take(rows))).T

        processor.blocks(fill, len(sample), terms=self.design.size)
        return margins

    def mean_margin(self, sample: Sample, processor: Processor) -> Floats:
        weights, margin = self.coefficients.mean(axis=0).tolist(), processor.full(len(sample), 0.0)

        def fill(rows: slice) -> None:
            # Term by term, since BLAS would round a row by its place in the batch.
            for weight, term in zip(weights, self.design.matrix(sample.take(rows)), strict=True):
                margin[rows] += weight * term

        processor.blocks(fill, len(sample), terms=self.design.size)
        return margin

    def marker_features(self, marker: Floats) -> list[Floats]:
        # Without its unit, the marker rounds to the same float32 whatever that unit was.
        low, high = self.design.knots[[0, -1]].tolist()
        return [((marker - low) / (high - low)).clip(-LARGEST, LARGEST)]


def fit_folds(
    design: Design, sample: Sample, fold: Integers, folds: int, processor: Processor
) -> tuple[Design, Floats]:
    """Fit each fold on the rows outside it. Gives the design with its products, and each fold's coefficients."""
    large = len(sample) > 2 * _PILOT_PER_CLASS
    rows, weight = _pilot_rows(sample.outcome) if large else (slice(None), 1.0)
    pilot = sample.take(rows)
    training = _training(pilot, fold[rows], folds) * weight
    terms = design.matrix(pilot)
    evaluate: Callable[[Floats], Derivatives] = partial(logistic_derivatives, terms, pilot.outcome, training)

    ridge: Floats = np.ones((folds, design.size))
    ridge[:, 0], ridge[:, SCALES] = _INTERCEPT_RIDGE, _MARKER_RIDGE
    ridge[:, SCALES.stop :][:, design.is_bend] = _FIRST_BEND_RIDGE
    coefficients, pull, hessian = newton(evaluate, _discriminant(terms, pilot.outcome, training, ridge), ridge, 0.05)
    residuals = training * (pilot.outcome - expit(processor.xp.asarray(coefficients) @ terms))
    products, chosen = _choose_products(design, terms, residuals)
    if products:
        design, ridge = replace(design, products=products), np.hstack([ridge, np.where(chosen, 1.0, _PINNED)])
        evaluate = partial(logistic_derivatives, design.matrix(pilot), pilot.outcome, training)
        coefficients, pull, hessian = newton(evaluate, np.hstack([coefficients, np.zeros(chosen.shape)]), ridge, 0.05)
    ridge = _pin_other_scales(pull, hessian, ridge)
    coefficients, ridge = _shrink(pull, hessian, ridge, design.families)
    coefficients = newton(evaluate, coefficients, ridge, 0.005)[0]

    def on_all_rows(coefficients: Floats) -> Derivatives:
        def of_block(rows: slice) -> Derivatives:
            block = sample.take(rows)
            return logistic_derivatives(
                design.matrix(block), block.outcome, _training(block, fold[rows], folds), coefficients
            )

        processor.tick()
        parts = processor.blocks(of_block, len(sample), terms=design.size)
        loss, gradient, hessian = (reduce(np.add, own) for own in zip(*parts, strict=True))
        return loss, gradient, hessian

    if large:
        evaluate = on_all_rows
        coefficients = newton(evaluate, coefficients, ridge, 0.02)[0]
    # The risk never falls with the marker, so a negative slope is set to zero.
    if (falling := (coefficients[:, SCALES] < 0) & (ridge[:, SCALES] < _PINNED)).any():
        ridge[:, SCALES][falling] = _PINNED
        coefficients = newton(evaluate, coefficients * (ridge < _PINNED), ridge, 0.005)[0]
    return design, coefficients * (ridge < _PINNED)


def _training(sample: Sample, fold: Integers, folds: int) -> Array:
    """For each fold, what each row counts for."""
    inside: Mask = fold != module_of(fold).arange(folds)[:, None]
    return inside if sample.weight is None else inside * sample.weight


def _pilot_rows(outcome: Integers) -> tuple[Integers, Floats]:
    """Evenly spaced cases and controls, with the number of rows that each stands for."""
    xp = module_of(outcome)
    rows, weights = [], []
    for label in (CASE, CONTROL):
        members = xp.flatnonzero(outcome == label)
        rows.append(members[:: -(-len(members) // _PILOT_PER_CLASS)])
        weights.append(xp.full(len(rows[-1]), len(members) / len(rows[-1])))
    return xp.concatenate(rows), xp.concatenate(weights)


def _discriminant(terms: Floats, outcome: Integers, weight: Array, ridge: Floats) -> Floats:
    """Fisher's linear discriminant, nearly. From there Newton's method needs a step or two less than from zero."""
    gradient = to_host((weight * (outcome - 0.5)) @ terms.T)
    hessian = gram_matrices(terms, weight / 4)
    step = solve_ridge(hessian, ridge, gradient)
    explained: Floats = (step * gradient).sum(axis=1) / (4 * hessian[:, 0, 0])
    return step / np.maximum(1 - explained, 0.5)[:, None]  # a longer stretch overshoots on a skewed marker


def _choose_products(design: Design, terms: Floats, residuals: Floats) -> tuple[tuple[Product, ...], Mask]:
    """The products, and which of them each fold chose. A fold's `residuals` are zero where it holds out.

    Trees split on one column at a time, so they are slow to find an effect that shows only in two columns together.
    A product is chosen if its score test stands out among all that were tried.
    """
    source = np.array([term.confounder for term in design.lines + design.dummies], np.intp)
    tried = source[:, None] < source
    if not tried.any():
        return (), np.empty((len(residuals), 0), bool)
    centres = terms[SCALES.stop :].mean(axis=1, keepdims=True)
    centred = (terms[SCALES.stop :] - centres).astype(np.float32)

    def sums(factors: Floats, weights: Floats) -> Floats:
        products = [(factors * weight) @ factors.T for weight in weights.astype(np.float32)]
        return to_host(module_of(terms).stack(products))[:, tried]

    scores, variances = sums(centred, residuals), sums(centred * centred, residuals * residuals)
    # Products with no bend are the fewest and the likeliest, so they compete only with each other.
    bends = np.add.outer(design.is_bend, design.is_bend, dtype=np.intp)[tried]
    excess = scores**2 / (variances + 1) - 2 * np.log(np.cumsum(np.bincount(bends)))[bends] - _EXCESS_CHI_SQUARED
    chosen = (excess > 0) & (excess >= np.sort(excess)[:, -_MOST_PRODUCTS:][:, :1])
    taken, middles = chosen.any(axis=0), to_host(centres)[:, 0].tolist()
    products = tuple(Product(a, b, middles[a], middles[b]) for a, b in np.argwhere(tried)[taken].tolist())
    return products, chosen[:, taken]


def _pin_other_scales(pull: Floats, hessian: Floats, ridge: Floats) -> Floats:
    """Keep, in each fold, the scale of the marker that loses least against a fit with all three."""
    trials: Floats = np.repeat(ridge[None], 3, axis=0)
    trials[:, :, SCALES] = np.where(np.eye(3, dtype=bool)[:, None, :], ridge[:, SCALES], _PINNED)
    fit = (solve_ridge(hessian, trials, pull) * pull).sum(axis=2)
    # Scales that fit alike, as all do for a marker with two values, must not be told apart by rounding.
    best: Integers = (fit > fit.max(axis=0) * (1 - 1e-9)).argmax(axis=0)
    return trials[best, np.arange(len(ridge))]


def _shrink(pull: Floats, hessian: Floats, ridge: Floats, families: Integers) -> tuple[Floats, Floats]:
    """Set each family's ridge from the evidence for it, by MacKay's fixed-point update."""
    ridge, terms = ridge.copy(), slice(SCALES.stop, None)
    same_family = (families[:, None] == families).astype(float)
    for _ in range(3):
        covariance = np.linalg.inv(with_ridge(hessian, ridge))
        coefficients = (covariance @ pull[..., None])[..., 0]
        determined = 1 - ridge * covariance.diagonal(axis1=1, axis2=2)
        squares = coefficients[:, terms] ** 2 @ same_family
        variance = mackay_variance(squares, determined[:, terms] @ same_family, _PRIOR_VARIANCE, _PRIOR_TERMS)
        ridge[:, terms] = np.where(ridge[:, terms] < _PINNED, np.clip(1 / variance, *_RIDGE_RANGE), _PINNED)
    return solve_ridge(hessian, ridge, pull) * (ridge < _PINNED), ridge
