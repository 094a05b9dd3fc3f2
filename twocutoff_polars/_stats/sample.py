"""Observations as every statistic takes them: one group's, or those of many groups together."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from twocutoff_polars._runtime.arrays import Array, Floats, Integers, Mask, module_of, to_host
from twocutoff_polars._runtime.threads import cores, map_on_threads
from twocutoff_polars._stats.ranked import Ranked, Segments

CASE, CONTROL, UNLABELLED = 1, 0, -1
LARGEST = 1e30  # no measurement is this large, so the powers of a sample's values cannot overflow
_COLUMNS = ("marker", "outcome", "subject", "train", "risk", "zone", "weight", "p_verified", "site", "second")
_MIX = np.uint64(0x9E3779B97F4A7C15)  # 2⁶⁴ over the golden ratio, as in Fibonacci hashing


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
    resampled: bool = False  # the rows are a bootstrap resample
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
        return replace(first, **columns, confounders=confounders)

    def apply(self, function: Callable[[Array], Array]) -> Self:
        """The sample with `function` applied to each of its columns."""
        columns: dict[str, Any] = {name: function(own) for name in _COLUMNS if (own := getattr(self, name)) is not None}
        confounders = tuple(map(function, self.confounders))
        return replace(self, **columns, confounders=confounders)

    def take(self, rows: Integers | Mask | slice) -> Self:
        return self.apply(lambda column: column[rows])

    def oriented(self, sign: int) -> Self:
        """The sample with a falling marker negated, so that it rises with disease."""
        return self if sign > 0 else replace(self, marker=-self.marker)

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
        return _classes(self, None)

    def as_one_class(self) -> Self:
        """Every row as a control, for a share of everyone, with an outcome or without."""
        return replace(self, outcome=np.zeros_like(self.outcome), p_verified=None)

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


@dataclass(frozen=True)
class Samples:
    """Many groups' samples, in columns that hold their rows group by group."""

    rows: Sample
    groups: Segments
    borrowed: tuple[Ranked, Ranked] | None = None  # the classes as all sites show them, in place of these rows' own
    borrowed_risk: tuple[Ranked, Ranked] | None = None  # likewise, of the risk

    @classmethod
    def of(cls, rows: Sample, sizes: Integers) -> Samples:
        """Weights that are all the same in a group are no weights."""
        groups = Segments(sizes)
        if rows.weight is not None and not (uneven := groups.varies(rows.weight)).all():
            rows = replace(rows, weight=np.where(groups.marked(uneven), rows.weight, 1.0) if uneven.any() else None)
        return cls(rows, groups)

    @classmethod
    def joined(cls, samples: Sequence[Sample]) -> Samples:
        return cls.of(replace(Sample.joined(samples), site=None), np.array([len(one) for one in samples]))

    def __len__(self) -> int:
        return len(self.groups)

    def __getitem__(self, group: int) -> Sample:
        return self.rows.take(self.groups[group]).without_even_weights()

    def __iter__(self) -> Iterator[Sample]:
        return (self.rows.take(rows).without_even_weights() for rows in self.groups)

    @property
    def threads(self) -> int:
        """Those worth using. Work on a large group is mostly NumPy's, which threads can share."""
        return cores() if len(self.rows) > 20_000 * len(self) else 1

    def each[R](self, function: Callable[[Sample], R]) -> list[R]:
        return map_on_threads(lambda group: function(self[group]), range(len(self)), self.threads)

    def take(self, rows: Mask) -> Samples:
        """The same groups, with only these rows."""
        return self if rows.all() else Samples.of(self.rows.take(rows), self.groups.count(rows))

    def only(self, groups: Mask) -> Samples:
        if groups.all():
            return self
        rows, sizes = self.rows.take(self.groups.marked(groups)), self.groups.sizes[groups]
        classes, of_risk = (own and _only(own, groups) for own in (self.borrowed, self.borrowed_risk))
        some = Samples(rows, Segments(sizes), classes, of_risk)
        if "classes" in vars(self):  # they are sorted already
            vars(some)["classes"] = _only(self.classes, groups)
        return some

    def oriented(self, signs: Integers) -> Samples:
        """With each falling marker negated, so that all rise with disease."""
        if (signs > 0).all():
            return self
        marker = self.rows.marker * self.groups.on_rows(np.where(signs > 0, 1.0, -1.0))
        return Samples(replace(self.rows, marker=marker), self.groups)

    def of_risk(self) -> Samples:
        """The rows that have a risk, with that as their marker."""
        assert self.rows.risk is not None
        by_risk = Samples(replace(self.rows, marker=self.rows.risk), self.groups).take(~np.isnan(self.rows.risk))
        return replace(by_risk, borrowed=self.borrowed_risk)

    @cached_property
    def classes(self) -> tuple[Ranked, Ranked]:
        """The markers of the training cases, and those of the training controls."""
        return self.borrowed or _classes(self.rows, self.groups)

    @property
    def smaller_class(self) -> Integers:
        """The number of rows in it."""
        cases, controls = self.classes
        return np.minimum(cases.sizes, controls.sizes)


def _classes(rows: Sample, groups: Segments | None) -> tuple[Ranked, Ranked]:
    outcome = rows.outcome if rows.train is None else np.where(rows.train, rows.outcome, np.int8(UNLABELLED))
    cases, controls = (
        Ranked.of(rows.marker, rows.label_weight, outcome == label, groups, rows.subject) for label in (CASE, CONTROL)
    )
    if rows.label_weight is None or (cases.even.all() and controls.even.all()):
        return cases, controls
    return replace(cases, other_class=controls), replace(controls, other_class=cases)


def _only(classes: tuple[Ranked, Ranked], groups: Mask) -> tuple[Ranked, Ranked]:
    return classes[0].only(groups), classes[1].only(groups)


def row_hash(parts: Sequence[Integers]) -> Integers:
    """A 64-bit hash of each row of some integer columns."""
    digest = parts[0].astype(np.uint64) * _MIX
    for part in parts[1:]:
        digest ^= digest >> np.uint64(32)
        digest += part.astype(np.uint64)
        digest *= _MIX
    return digest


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
