"""One group's observations, as every statistic takes them, and each class's values in order."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from twocutoff_polars._runtime.arrays import Array, Floats, Integers, Mask, module_of, to_host

CASE, CONTROL, UNLABELLED = 1, 0, -1
LARGEST = 1e30  # no measurement is this large, so the powers of a sample's values cannot overflow
_COLUMNS = ("marker", "outcome", "subject", "train", "risk", "zone", "weight", "p_verified", "site", "second")
_MIX = np.uint64(0x9E3779B97F4A7C15)  # 2⁶⁴ over the golden ratio, as in Fibonacci hashing


@dataclass(frozen=True)
class Ranked:
    """One class's values in order, with their weights."""

    values: Floats  # ascending
    weights: Floats | None = None  # positive; None means that each counts once
    other_class: Ranked | None = None  # under uneven weights, where it shows how thinly each range was sampled

    @classmethod
    def of(cls, values: Floats, weights: Floats | None, members: Mask) -> Ranked:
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

    def mirrored(self) -> Ranked:
        """The negated values. This turns the rule-in side into the rule-out side."""
        weights = None if self.weights is None else self.weights[::-1]
        return Ranked(-self.values[::-1], weights, None if self.other_class is None else self.other_class.mirrored())

    @cached_property
    def _cumulative(self) -> Floats:
        assert self.weights is not None
        return _running(self.weights)

    @cached_property
    def _cumulative_squares(self) -> Floats:
        assert self.weights is not None
        return _running(self.weights**2)

    def mass(self, count: Integers) -> Array:
        """The weight of the lowest `count` values."""
        return count if self.weights is None else self._cumulative[count]

    def count_within(self, mass: float) -> int:
        """How many of the lowest values weigh no more than this together."""
        return int(mass) if self.weights is None else int(self._cumulative.searchsorted(mass, "right")) - 1

    def squares(self, count: Integers) -> Array:
        """The sum of the squared weights of the lowest `count` values."""
        return count if self.weights is None else self._cumulative_squares[count]

    @property
    def total(self) -> float:
        return float(len(self) if self.weights is None else self._cumulative[-1])

    def below(self, cutoffs: Floats) -> Array:
        """The weight of the values below each cutoff."""
        return self.mass(self.values.searchsorted(cutoffs))

    def mean(self, of_rows: Floats) -> float:
        return float(of_rows.mean() if self.weights is None else np.einsum("i,i", of_rows, self.weights) / self.total)

    @property
    def is_even(self) -> bool:
        """Whether all rows weigh the same."""
        weights = self.weights
        return weights is None or not len(self) or bool(weights[0] == weights[-1] and weights.min() == weights.max())


@dataclass(frozen=True)
class Sample:
    """Columns of equal length. A statistic expects `marker` to rise with disease; see `oriented`."""

    marker: Floats  # float64: the values under study, which may be risks
    outcome: Integers  # int8: CASE, CONTROL or UNLABELLED
    confounders: tuple[Floats, ...] = ()  # float32, NaN where missing; categories are codes from 0
    categorical: tuple[bool, ...] = ()
    subject: Integers | None = None  # integer codes; None means that rows are independent
    train: Mask | None = None  # None means every row
    risk: Floats | None = None
    zone: Integers | None = None  # int8: 0, 1 or 2, and -1 for none
    weight: Floats | None = None  # sampling weights
    p_verified: Floats | None = None  # the probability of verification, where that is corrected for
    site: Integers | None = None  # codes from 0, in a sample that pools several
    second: Floats | None = None  # a second test that rises with disease, NaN where it was not done
    borrowed: tuple[Ranked, Ranked] | None = None  # the classes as all sites show them, in place of these rows' own
    borrowed_risk: tuple[Ranked, Ranked] | None = None  # likewise, of `risk`
    copied: bool = False  # `subject` marks a resample's copies of a row, and not a person's visits

    def __len__(self) -> int:
        return int(self.marker.shape[0])

    @classmethod
    def joined(cls, samples: Sequence[Self]) -> Self:
        """The rows of several sites, each marked with its sample's place."""
        first = samples[0]
        if any(one.weight is not None for one in samples):
            samples = [replace(one, weight=np.ones(len(one))) if one.weight is None else one for one in samples]
        names = (name for name in _COLUMNS if getattr(samples[0], name) is not None)
        columns: dict[str, Any] = {name: np.concatenate([getattr(one, name) for one in samples]) for name in names}
        columns["site"] = np.repeat(np.arange(len(samples)), [len(one) for one in samples])
        confounders = tuple(map(np.concatenate, zip(*(one.confounders for one in samples), strict=True)))
        return cls(**columns, confounders=confounders, categorical=first.categorical, copied=first.copied)

    def apply(self, function: Callable[[Array], Array]) -> Self:
        """The sample with `function` applied to each of its columns."""
        columns: dict[str, Any] = {name: function(own) for name in _COLUMNS if (own := getattr(self, name)) is not None}
        confounders = tuple(map(function, self.confounders))
        return type(self)(**columns, confounders=confounders, categorical=self.categorical, copied=self.copied)

    def take(self, rows: Integers | Mask | slice) -> Self:
        return self.apply(lambda column: column[rows])

    def oriented(self, sign: int) -> Self:
        """The sample with a falling marker negated, so that it rises with disease."""
        return self if sign > 0 else replace(self, marker=-self.marker)

    def of_risk(self) -> Self:
        """The rows that have a risk, with that as their marker."""
        assert self.risk is not None
        unscored, by_risk = np.isnan(self.risk), replace(self, marker=self.risk)
        return replace(by_risk.take(~unscored) if unscored.any() else by_risk, borrowed=self.borrowed_risk)

    @property
    def trained(self) -> Mask:
        """Which rows are training rows with an outcome."""
        return self.outcome >= 0 if self.train is None else self.train & (self.outcome >= 0)

    @cached_property
    def label_weight(self) -> Floats | None:
        """The inverse probability weight of a row with an outcome: its sampling weight over `p_verified`."""
        if self.p_verified is None:
            return self.weight
        return (1 if self.weight is None else self.weight) / self.p_verified

    def label_weight_or_ones(self) -> Floats:
        return np.ones(len(self)) if self.label_weight is None else self.label_weight

    @cached_property
    def classes(self) -> tuple[Ranked, Ranked]:
        """The markers of the training cases, and those of the training controls."""
        if self.borrowed:
            return self.borrowed
        outcome = self.outcome if self.train is None else np.where(self.train, self.outcome, np.int8(UNLABELLED))
        cases, controls = (Ranked.of(self.marker, self.label_weight, outcome == label) for label in (CASE, CONTROL))
        if cases.is_even and controls.is_even:
            return cases, controls
        return replace(cases, other_class=controls), replace(controls, other_class=cases)

    def without_even_weights(self) -> Self:
        """Weights that are all the same are no weights."""
        weight = self.weight
        if weight is None or not len(weight) or weight[0] != weight[-1]:
            return self
        return replace(self, weight=None) if 0 < weight.min() == weight.max() else self

    def people(self, label: int) -> int:
        """How many people have a row with this outcome."""
        members = self.outcome == label
        return int(members.sum()) if self.subject is None else len(module_of(members).unique(self.subject[members]))

    def complete(self) -> Mask:
        """Which rows have every confounder."""
        xp = module_of(self.marker)
        complete: Mask = xp.ones(len(self), dtype=bool)
        for column in self.confounders:
            complete &= ~xp.isnan(column)
        return complete

    def levels(self) -> tuple[Floats | None, ...]:
        """For each categorical confounder, the codes that occur."""
        xp = module_of(self.marker)
        return tuple(
            to_host(xp.unique(column[~xp.isnan(column)])) if categorical else None
            for column, categorical in zip(self.confounders, self.categorical, strict=True)
        )

    def ranges(self) -> tuple[tuple[float, float] | None, ...]:
        """For each numeric confounder that has values, the lowest and the highest."""
        present = (column[~module_of(column).isnan(column)] for column in self.confounders)
        return tuple(
            None if categorical or not len(values) else (float(values.min()), float(values.max()))
            for values, categorical in zip(present, self.categorical, strict=True)
        )

    def recoded(self, levels: tuple[Floats | None, ...]) -> Self:
        """Number each confounder's categories by their place in `levels`; other categories become missing."""
        columns = zip(self.confounders, levels, strict=True)
        return replace(self, confounders=tuple(c if codes is None else _recode(c, codes) for c, codes in columns))

    def order(self) -> Integers:
        """Row numbers by ascending marker, with ties broken by the rest of the row.

        Seeded draws are made in this order, so they depend neither on the order of the rows nor on other groups.
        """
        xp = module_of(self.marker)
        order: Integers = xp.argsort(self.marker)
        ascending = self.marker[order]
        differs = ascending[1:] > ascending[:-1]
        if differs.all():
            return order
        key = self.digest()[order] >> np.uint64(30)
        key[1:] |= xp.cumsum(differs, dtype=np.uint64) << np.uint64(34)
        within_ties: Integers = xp.argsort(key)
        return order[within_ties]

    def digest(self) -> Integers:
        """A hash of everything in a row but its marker."""
        xp = module_of(self.marker)
        parts = [_bits(column) for column in self.recoded(self.levels()).confounders]
        if self.subject is not None:
            parts.append(xp.unique(self.subject, return_inverse=True)[1])
        if self.weight is not None:
            parts.append(xp.unique(self.weight, return_inverse=True)[1])
        if self.site is not None:
            parts.append(self.site)
        return row_hash([self.outcome + 2, *parts])


def row_hash(parts: Sequence[Integers]) -> Integers:
    """A 64-bit hash of each row of some integer columns."""
    digest = parts[0].astype(np.uint64) * _MIX
    for part in parts[1:]:
        digest ^= digest >> np.uint64(32)
        digest += part.astype(np.uint64)
        digest *= _MIX
    return digest


def _running(weights: Floats) -> Floats:
    sums = np.zeros(len(weights) + 1)
    weights.cumsum(out=sums[1:])
    return sums


def _bits(column: Floats) -> Integers:
    """The same for 0 and -0, and for every NaN, whichever processor or operation made it."""
    xp = module_of(column)
    bits: Integers = xp.where(xp.isnan(column), np.uint32(0x7FC00000), (column + np.float32(0)).view(np.uint32))
    return bits


def _recode(column: Floats, codes: Floats) -> Floats:
    xp = module_of(column)
    known = np.flatnonzero(~np.isnan(codes))
    beyond = int(codes[known].max(initial=-1)) + 1
    places = np.full(beyond + 1, np.nan, np.float32)
    places[codes[known].astype(np.intp)] = known
    recoded: Floats = xp.asarray(places)[xp.where(column < beyond, column, beyond).astype(np.intp)]
    return recoded
