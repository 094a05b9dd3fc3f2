"""One class's values in order, with their weights."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from twocutoff_polars._runtime.arrays import Array


@dataclass(frozen=True)
class Ranked:
    values: Array  # ascending
    weights: Array | None = None  # positive; None means that each counts once

    @classmethod
    def of(cls, values: Array, weights: Array | None, members: Array) -> "Ranked":
        """The values of the members, in any order. A row without weight is no member."""
        if weights is None:
            own = values.compress(members)
            own.sort()
            return cls(own)
        rows = np.flatnonzero(members & (weights > 0))
        own = values.take(rows)
        order = np.argsort(own)
        return cls(own.take(order), weights.take(rows).take(order))

    def __len__(self) -> int:
        return len(self.values)

    def mirrored(self) -> "Ranked":
        """The negated values. This turns the rule-in side into the rule-out side."""
        return Ranked(-self.values[::-1], None if self.weights is None else self.weights[::-1])

    @cached_property
    def _cumulative(self) -> Array:
        return np.concatenate([[0], np.cumsum(self.weights)])  # type: ignore[arg-type]

    def mass(self, count: Array) -> Array:
        """The weight of the lowest `count` values."""
        return count if self.weights is None else self._cumulative[count]

    @property
    def total(self) -> float:
        return float(self.mass(len(self)))

    def below(self, cutoffs: Array) -> Array:
        return self.mass(np.searchsorted(self.values, cutoffs))

    def mean(self, of_rows: Array) -> float:
        return float(of_rows.mean() if self.weights is None else np.einsum("i,i", of_rows, self.weights) / self.total)

    @property
    def is_even(self) -> bool:
        """Whether all rows weigh the same."""
        return self.weights is None or not len(self) or bool(self.weights.min() == self.weights.max())

    @property
    def effective(self) -> float:
        """The number of equal rows that would be as precise, by Kish's formula."""
        return len(self) if self.weights is None or not len(self) else self.total / self.mean(self.weights)
