"""The base margin that a group's trees start from: a logistic regression for each fold, or a constant."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Protocol

import numpy as np

from twocutoff_polars._runtime.arrays import Array, expit, module_of, to_host
from twocutoff_polars._runtime.device import Processor
from twocutoff_polars._stats.design import SCALES, Design, Product
from twocutoff_polars._stats.logistic import Derivatives, _derivatives, _grams, _newton, _ridged, _solve
from twocutoff_polars._stats.sample import CASE, CONTROL, LARGEST, Sample

FOLDS = 5


class BaseMargin(Protocol):
    @property
    def models(self) -> int:
        """How many sets of trees the finished model averages."""

    def margins(self, sample: Sample, processor: Processor) -> Array:
        """One column per fold."""

    def mean_margin(self, sample: Sample, processor: Processor) -> Array:
        """For rows that no fold was trained on."""

    def marker_features(self, marker: Array) -> list[Array]:
        """What the trees see of the marker, besides its posterior."""


@dataclass(frozen=True)
class ConstantMargin:
    """The log odds of the prevalence."""

    margin: float

    @property
    def models(self) -> int:
        return 1

    def margins(self, sample: Sample, processor: Processor) -> Array:
        return processor.xp.full((len(sample), FOLDS), self.margin, np.float32)

    def mean_margin(self, sample: Sample, processor: Processor) -> Array:
        return processor.xp.full(len(sample), self.margin)

    def marker_features(self, marker: Array) -> list[Array]:
        return []


@dataclass(frozen=True)
class LogisticMargin:
    """A logistic regression for each fold."""

    design: Design
    coefficients: Array  # one row per fold

    @property
    def models(self) -> int:
        return len(self.coefficients)

    def in_every_fold(self, coefficients: Array) -> "LogisticMargin":
        return LogisticMargin(self.design, np.broadcast_to(coefficients, self.coefficients.shape))

    def margins(self, sample: Sample, processor: Processor) -> Array:
        coefficients = processor.xp.asarray(self.coefficients)
        margins = processor.xp.empty((len(sample), self.models), np.float32)

        def fill(rows: slice) -> None:
            margins[rows] = (coefficients @ self.design.matrix(sample.take(rows))).T

        processor.blocks(fill, len(sample), terms=self.design.size)
        return margins

    def mean_margin(self, sample: Sample, processor: Processor) -> Array:
        weights, margin = self.coefficients.mean(axis=0).tolist(), processor.xp.zeros(len(sample))

        def fill(rows: slice) -> None:
            # Term by term, since BLAS would round a row by its place in the batch.
            for weight, term in zip(weights, self.design.matrix(sample.take(rows)), strict=True):
                margin[rows] += weight * term

        processor.blocks(fill, len(sample), terms=self.design.size)
        return margin

    def marker_features(self, marker: Array) -> list[Array]:
        # Without its unit, the marker rounds to the same float32 whatever that unit was.
        low, high = self.design.knots[[0, -1]].tolist()
        return [((marker - low) / (high - low)).clip(-LARGEST, LARGEST)]


_MOST = 8  # for one fold
_MARGIN = 6  # by which z² must pass twice the log of the number tried; noise does so in about 2% of folds


def choose_products(design: Design, terms: Array, residuals: Array) -> tuple[tuple[Product, ...], Array]:
    """The products, and which of them each fold chose. A fold's `residuals` are zero where it holds out.

    A product is chosen if its score test stands out among all that were tried.
    """
    source = np.array([term.confounder for term in design.lines + design.dummies], np.intp)
    tried = source[:, None] < source
    if not tried.any():
        return (), np.empty((len(residuals), 0), bool)
    centres = terms[SCALES.stop :].mean(axis=1, keepdims=True)
    centred = (terms[SCALES.stop :] - centres).astype(np.float32)

    def sums(factors: Array, weights: Array) -> Array:
        products = [(factors * weight) @ factors.T for weight in weights.astype(np.float32)]
        return to_host(module_of(terms).stack(products))[:, tried]

    scores, variances = sums(centred, residuals), sums(centred * centred, residuals * residuals)
    # Products with no bend are the fewest and the likeliest, so they compete only with each other.
    bends = np.add.outer(design.is_bend, design.is_bend, dtype=np.intp)[tried]
    excess = scores**2 / (variances + 1) - 2 * np.log(np.cumsum(np.bincount(bends)))[bends] - _MARGIN
    chosen = (excess > 0) & (excess >= np.sort(excess)[:, -_MOST:][:, :1])
    taken, middles = chosen.any(axis=0), to_host(centres)[:, 0].tolist()
    products = tuple(Product(a, b, middles[a], middles[b]) for a, b in np.argwhere(tried)[taken].tolist())
    return products, chosen[:, taken]


_PER_CLASS = 1 << 13  # rows of each class that choose the scale and the ridge of a large group


_PINNED = 1e14  # the ridge that holds a term at zero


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


def _discriminant(terms: Array, outcome: Array, weight: Array, ridge: Array) -> Array:
    """Fisher's linear discriminant, nearly. From there Newton's method needs a step or two less than from zero."""
    gradient = to_host((weight * (outcome - 0.5)) @ terms.T)
    hessian = _grams(terms, weight / 4)
    step = _solve(hessian, ridge, gradient)
    explained = (step * gradient).sum(axis=1) / (4 * hessian[:, 0, 0])
    return step / np.maximum(1 - explained, 0.5)[:, None]  # a longer stretch overshoots on a skewed marker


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
