"""The margins that a group's trees start from."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np

from twocutoff_polars._risk.linear.design import Design
from twocutoff_polars._runtime.arrays import Array
from twocutoff_polars._runtime.processor import Processor
from twocutoff_polars._stats.sample import LARGEST, Sample

FOLDS = 5


class Start(Protocol):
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
class ConstantStart:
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
class LogisticStart:
    """A logistic regression for each fold."""

    design: Design
    coefficients: Array  # one row per fold

    @property
    def models(self) -> int:
        return len(self.coefficients)

    def in_every_fold(self, coefficients: Array) -> "LogisticStart":
        return LogisticStart(self.design, np.broadcast_to(coefficients, self.coefficients.shape))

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
