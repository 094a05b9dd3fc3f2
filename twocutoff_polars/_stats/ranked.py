"""One class's values in order, for one group or for many at once.

The groups lie one after another in the same arrays, so a statistic takes a few array operations however many there
are. An array with a value for each group has the groups on its last axis. So one group also takes many cutoffs at once.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import Literal

import numpy as np

from twocutoff_polars._runtime.arrays import Array, Floats, Integers, Mask

type _Side = Literal["left", "right"]


class Segments:
    """Where each group's rows lie, in arrays that hold them group by group."""

    def __init__(self, sizes: Integers) -> None:
        self.sizes = sizes
        self.starts: Integers = sizes.cumsum() - sizes

    @classmethod
    def whole(cls, rows: int) -> Segments:
        return cls(np.array([rows]))

    def __len__(self) -> int:
        return len(self.sizes)

    def __getitem__(self, group: int) -> slice:
        return slice(start := int(self.starts[group]), start + int(self.sizes[group]))

    def __iter__(self) -> Iterator[slice]:
        return (slice(*ends) for ends in pairwise([*self.starts.tolist(), int(self.sizes.sum())]))

    def on_rows(self, values: Array) -> Array:
        """Each group's value, in an array that broadcasts against the rows."""
        return values if len(self) == 1 else values.repeat(self.sizes)

    def marked(self, groups: Mask) -> Mask:
        """Which rows belong to these groups."""
        return groups.repeat(self.sizes)

    def count(self, marked: Mask) -> Integers:
        if len(self) == 1:
            return np.array([np.count_nonzero(marked)])
        return self.reduce(np.add, marked, 0)

    def reduce(self, function: np.ufunc, values: Array, empty: float) -> Array:
        """`empty` is the result for a group without rows, and gives the type."""
        found, filled = np.full(len(self), empty), self.sizes > 0
        found[filled] = function.reduceat(values, self.starts[filled], dtype=found.dtype)
        return found

    def varies(self, values: Floats) -> Mask:
        return np.asarray(self.reduce(np.minimum, values, 0.0) < self.reduce(np.maximum, values, 0.0))

    def keys(self, values: Array) -> Array:
        """Values that sort by their group first, so that one search serves all groups."""
        return values if len(self) == 1 else _paired(np.arange(len(self)).repeat(self.sizes), values)

    def search(self, keys: Array, wanted: Array, side: _Side) -> Integers:
        """`searchsorted` within each group, given the `keys` of its ascending values."""
        if len(self) == 1:
            return keys.searchsorted(wanted, side)
        places: Integers = keys.searchsorted(_paired(np.arange(len(self)), wanted), side)
        return places - self.starts


def _paired(groups: Integers, values: Array) -> Array:
    """NumPy orders complex numbers by their real part, and then by the imaginary one."""
    pairs = np.empty(np.shape(values), complex)
    pairs.real, pairs.imag = groups, values
    return pairs


@dataclass(frozen=True)
class Ranked:
    """One class's values with their weights, ascending within each group."""

    values: Floats
    weights: Floats | None = None  # positive; None means that each counts once
    other_class: Ranked | None = None  # under uneven weights, where it shows how thinly each range was sampled
    several: Segments | None = None  # None for one group
    subjects: Integers | None = None  # whose each value is; None means that rows are independent

    @classmethod
    def of(
        cls,
        values: Floats,
        weights: Floats | None,
        members: Mask,
        rows: Segments | None = None,
        subjects: Integers | None = None,
    ) -> Ranked:
        """The values of the members, in any order within the groups of `rows`. A row without weight is no member."""
        members = members if weights is None else members & (weights > 0)
        own = values.compress(members)
        groups = None if rows is None or len(rows) == 1 else Segments(rows.count(members))
        parts = [slice(0, None)] if groups is None else groups
        if weights is None and subjects is None:
            for part in parts:
                own[part].sort()
            return cls(own, several=groups)
        order = np.empty(len(own), np.intp)
        for part in parts:
            np.add(own[part].argsort(), part.start, out=order[part])
        return cls(values, weights, subjects=subjects)._taking(np.flatnonzero(members).take(order), groups)

    @classmethod
    def joined(cls, groups: Sequence[Ranked]) -> Ranked:
        values = np.concatenate([own.values for own in groups])
        weights = np.concatenate([np.ones(len(own)) if own.weights is None else own.weights for own in groups])
        return cls(values, weights, several=Segments(np.array([len(own) for own in groups])))

    def __len__(self) -> int:
        return len(self.values)

    @cached_property
    def groups(self) -> Segments:
        return Segments.whole(len(self)) if self.several is None else self.several

    @property
    def sizes(self) -> Integers:
        return self.groups.sizes

    def group(self, number: int) -> Ranked:
        """One group alone."""
        if len(self.groups) == 1:
            return self
        other = None if self.other_class is None else self.other_class.group(number)
        return self._taking(self.groups[number], None, other)

    def only(self, groups: Mask) -> Ranked:
        if groups.all():
            return self
        other = None if self.other_class is None else self.other_class.only(groups)
        return self._taking(self.groups.marked(groups), Segments(self.sizes[groups]), other)

    def _taking(self, rows: Integers | Mask | slice, groups: Segments | None, other: Ranked | None = None) -> Ranked:
        weights = None if self.weights is None else self.weights[rows]
        subjects = None if self.subjects is None else self.subjects[rows]
        return Ranked(self.values[rows], weights, other, groups, subjects)

    def mirrored(self) -> Ranked:
        """The negated values. This turns the rule-in side into the rule-out side."""
        return self._mirrored

    @cached_property
    def _mirrored(self) -> Ranked:
        groups = self.groups
        backwards: Integers | slice = slice(None, None, -1)
        if len(groups) != 1:
            backwards = groups.on_rows(2 * groups.starts + groups.sizes - 1) - np.arange(len(self))
        other = None if self.other_class is None else self.other_class.mirrored()
        return replace(self, values=-self.values)._taking(backwards, groups, other)

    def at(self, place: Integers) -> Floats:
        """The value at this place in each group, from 0."""
        return self.values[self.groups.starts + place]

    def count_below(self, cutoffs: Floats, side: _Side = "left") -> Integers:
        """With "right", the values on a cutoff count too."""
        return (
            self.groups.search(self._keys, cutoffs, side) if self.several else self.values.searchsorted(cutoffs, side)
        )

    def mass(self, count: Integers) -> Array:
        """The weight of the lowest `count` values."""
        return count if self.weights is None else self._cumulative[self._running.starts + count]

    def squares(self, count: Integers) -> Array:
        """The sum of the squared weights of the lowest `count` values."""
        return count if self.weights is None else self._cumulative_squares[self._running.starts + count]

    def count_within(self, mass: Floats) -> Integers:
        """How many of the lowest values weigh no more than this together."""
        if self.weights is None:
            return mass.astype(np.intp)
        return self._running.search(self._running.keys(self._cumulative), mass, "right") - 1

    def below(self, cutoffs: Floats) -> Array:
        """The weight of the values below each cutoff."""
        return self.mass(self.count_below(cutoffs))

    @cached_property
    def totals(self) -> Floats:
        return self.mass(self.sizes).astype(float)

    @property
    def total(self) -> float:
        """That of a single group."""
        return float(len(self) if self.weights is None else self._cumulative[-1])

    def means(self, of_values: Floats) -> Floats:
        weighted = of_values if self.weights is None else of_values * self.weights
        return self.groups.reduce(np.add, weighted, 0.0) / self.totals

    def placements(self, of: Ranked) -> Floats:
        """DeLong's placement of each of those values: the share of its group here that is below it, ties by half."""
        below = np.empty(len(of), np.intp)
        for own, theirs in zip(self.groups, of.groups, strict=True):
            below[theirs] = self.values[own].searchsorted(of.values[theirs])
        starts, last = of.groups.on_rows(self.groups.starts), of.groups.on_rows(self.sizes - 1)
        nearest, not_above = starts + np.minimum(below, last), below
        if (tied := self.values.take(nearest) == of.values).any():
            not_above = np.where(tied, self._ends_of_ties().take(nearest) - starts, below)
        if self.weights is None:
            twice = below + not_above
        else:
            zeros = of.groups.on_rows(self._running.starts)
            twice = self._cumulative[zeros + below] + self._cumulative[zeros + not_above]
        shares: Floats = twice / of.groups.on_rows(2 * self.totals)
        return shares

    def _ends_of_ties(self) -> Integers:
        """For each value, the place past the last of its group that equals it."""
        is_last = np.append(self.values[1:] != self.values[:-1], True)
        is_last[self.groups.starts + self.sizes - 1] = True
        ends = np.flatnonzero(is_last) + 1
        return ends.repeat(np.diff(ends, prepend=0))

    @cached_property
    def even(self) -> Mask:
        """In which groups all rows weigh the same."""
        return np.ones(len(self.groups), bool) if self.weights is None else ~self.groups.varies(self.weights)

    @cached_property
    def _keys(self) -> Array:
        return self.groups.keys(self.values)

    @cached_property
    def _running(self) -> Segments:
        """Those of the running sums, which begin with a zero in each group."""
        return Segments(self.sizes + 1)

    @cached_property
    def _cumulative(self) -> Floats:
        assert self.weights is not None
        return self._summed(self.weights)

    @cached_property
    def _cumulative_squares(self) -> Floats:
        assert self.weights is not None
        return self._summed(self.weights**2)

    def _summed(self, weights: Floats) -> Floats:
        """Group by group, so that no other group changes a last digit."""
        sums = np.zeros(len(self) + len(self.groups))
        for zeros, rows in enumerate(self.groups, 1):
            np.add.accumulate(weights[rows], out=sums[zeros:][rows])
        return sums
