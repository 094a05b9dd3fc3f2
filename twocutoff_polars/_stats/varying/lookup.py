"""A group's cutoffs as a table, with a pair for each kind of patient."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from twocutoff_polars._runtime.arrays import Array


@dataclass(frozen=True)
class Axis:
    """A column's bands. A band of numbers starts at an edge and ends below the next."""

    edges: tuple[float, ...] = ()
    levels: tuple[str, ...] | None = None  # for categories, whose values are places among these

    def __len__(self) -> int:
        return len(self.edges) + 1 if self.levels is None else len(self.levels)

    def band_of(self, values: Array) -> Array:
        """-1 for a value that is missing, or a category that has no band."""
        if self.levels is None:
            return np.where(np.isfinite(values), np.searchsorted(self.edges, values, "right"), -1)
        return np.where(values < len(self), values, -1).astype(np.intp)


@dataclass(frozen=True)
class Lookup:
    axes: tuple[Axis, ...]
    pairs: Array  # a dimension for each axis, and a last one for the lower and the upper cutoff
    plain: Array  # the pair for a row that lacks a value

    def oriented(self, sign: int) -> "Lookup":
        return self if sign > 0 else replace(self, pairs=0 - self.pairs[..., ::-1], plain=0 - self.plain[::-1])

    def pairs_for(self, columns: Sequence[Array]) -> Array:
        bands = [axis.band_of(column) for axis, column in zip(self.axes, columns, strict=True)]
        cells = np.ravel_multi_index(bands, self.pairs.shape[:-1], mode="clip")
        cells[np.min(bands, axis=0) < 0] = -1
        return np.vstack([self.pairs.reshape(-1, 2), self.plain]).take(cells, axis=0)
