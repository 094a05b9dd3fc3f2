"""One class's values in order, with their weights."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from twocutoff_polars._runtime.arrays import Array


@dataclass(frozen=True)
class Ranked:
    values: Array  # ascending
    weights: Array | None = None  # positive; None means that each counts once
    reserve: float = 0  # the weight that a cutoff must leave for unverified rows beyond it

    @classmethod
    def of(cls, values: Array, weights: Array | None, members: Array) -> "Ranked":
        """The values of the members, in any order. A row without weight is no member."""
        if weights is None:
            own = values.compress(members)
            own.sort()
            return cls(own)
        rows = (members & (weights > 0)).nonzero()[0]
        own = values.take(rows)
        order = own.argsort()
        return cls(own.take(order), weights.take(rows).take(order))

    def __len__(self) -> int:
        return len(self.values)

    def mirrored(self) -> "Ranked":
        """The negated values. This turns the rule-in side into the rule-out side."""
        return Ranked(-self.values[::-1], None if self.weights is None else self.weights[::-1], self.reserve)

    @cached_property
    def _cumulative(self) -> Array:
        return _running(self.weights)

    @cached_property
    def _cumulative_squares(self) -> Array:
        assert self.weights is not None
        return _running(self.weights**2)

    def mass(self, count: Array) -> Array:
        """The weight of the lowest `count` values."""
        return count if self.weights is None else self._cumulative[count]

    def count_within(self, mass: float) -> int:
        """How many of the lowest values weigh no more than this together."""
        return int(mass) if self.weights is None else int(self._cumulative.searchsorted(mass, "right")) - 1

    def squares(self, count: Array) -> Array:
        """The sum of the squared weights of the lowest `count` values."""
        return count if self.weights is None else self._cumulative_squares[count]

    @property
    def total(self) -> float:
        return float(self.mass(len(self)))

    def below(self, cutoffs: Array) -> Array:
        return self.mass(self.values.searchsorted(cutoffs))

    def mean(self, of_rows: Array) -> float:
        return float(of_rows.mean() if self.weights is None else np.einsum("i,i", of_rows, self.weights) / self.total)

    @property
    def is_even(self) -> bool:
        """Whether all rows weigh the same."""
        weights = self.weights
        return weights is None or not len(self) or bool(weights[0] == weights[-1] and weights.min() == weights.max())

    @property
    def effective(self) -> float:
        """The number of equal rows that would be as precise, by Kish's formula."""
        return len(self) if self.weights is None or not len(self) else self.total / self.mean(self.weights)


def _running(weights: Array) -> Array:
    sums = np.zeros(len(weights) + 1)
    weights.cumsum(out=sums[1:])
    return sums
