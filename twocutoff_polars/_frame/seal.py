"""The column `twocutoff_check`: a few bits of each value that a row's results were made from.

It stays with its row through sorting, filtering, joining and files, so a later call can tell which column has changed.
It has 49 bits, which survive the 15 digits that R and spreadsheets write. The layout and the hashes belong to the
stored format of the roles column.
"""

import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import polars as pl

from twocutoff_polars._frame.history import ROLES_COLUMN, SEAL_COLUMN, History
from twocutoff_polars._frame.labels import as_text, is_text, label_text, tidy_text
from twocutoff_polars._frame.numbers import whole_numbers
from twocutoff_polars._frame.roles import Roles
from twocutoff_polars._runtime.arrays import Array

if TYPE_CHECKING:
    from twocutoff_polars._frame.table import Table


class Field(NamedTuple):
    shift: int
    bits: int

    @property
    def mask(self) -> int:
        return int(2**self.bits - 1) << self.shift

    def of(self, seal: Array) -> Array:
        return (seal & self.mask) >> self.shift

    def holding(self, hashes: Array, dtype: type = np.int64) -> Array:
        """A seal with as many of the best bits of a 32-bit hash as fit here."""
        return np.left_shift(hashes >> (32 - self.bits), self.shift, dtype=dtype, casting="unsafe")


# Every step writes the low 16 bits. The others are written with the risk, and kept by the steps that follow.
_OUTCOME, _TEST, _FALLS, _MARKER = Field(0, 2), Field(2, 1), Field(3, 1), Field(4, 12)
_WEIGHT, _MARKER_ALONE = Field(4, 4), Field(8, 8)  # weights and chances are mixed into a part of the marker's field
_RISK, _GROUP, _CONFOUNDERS = Field(16, 6), Field(22, 7), Field(29, 20)
_MOST_FIELDS = 5  # further confounders share a field


@dataclass(frozen=True)
class Changes:
    """How the rows in hand differ from those that the last step returned."""

    sealed: bool = False  # without a seal, only added rows show
    added: int = 0
    columns: tuple[str, ...] = ()  # which of the marker, the weights, `split` and `direction` have changed
    relabelled: bool = False  # a case or a control now has another label
    outcomes_edited: bool = False  # that, or outcomes were filled in or removed


class Seal:
    """A table's stored seal, and the one that its rows would get now."""

    def __init__(self, table: "Table") -> None:
        self._table = table

    def column(self, after: History, signs: Array, train: Array, risk: Array | None = None) -> pl.Series:
        """For a step that gives the groups these signs, and the rows this `risk` if it is a new one."""
        table = self._table
        weights = [table.floats(after.roles.weights)] if table.has(after.roles.weights) else []
        weights += [table.own_correction.chance] if table.corrects else []
        seal = self._low_bits(weights, after.read_outcomes, train, table.groups.on_rows(signs < 0, False)).astype(
            np.int64
        )
        if after.scoring and risk is None:
            seal |= self._stored & -(1 << _RISK.shift)
        elif after.scoring:
            groups = table.grouped(after.scoring.roles.by)
            names = np.array([zlib.crc32(repr(label).encode()) for label in groups.labels], np.uint32)
            seal |= self._model_bits(after.scoring.roles, risk) | groups.on_rows(_GROUP.holding(names), 0)
        return pl.Series(SEAL_COLUMN, seal)

    @cached_property
    def changes(self) -> Changes:
        table = self._table
        if not (table.has(ROLES_COLUMN) and (table.ours("direction") or table.ours("split"))):
            return Changes()
        added = 0 if self._seen is True else int(np.sum(~self._seen & (True if table.blank is None else ~table.blank)))
        if not (table.ours(SEAL_COLUMN) and table.has(SEAL_COLUMN)):
            return Changes(added=added)
        with_outcome = table.history.read_outcomes and table.has(table.roles.outcome)
        falls = table.directions("direction") < 0 if table.has("direction") else np.zeros(table.height, bool)
        sealed = table.history.weighting
        weights = [table.floats(name) for name in sealed if table.has(name)]
        then, now = self._stored.astype(np.uint16), self._low_bits(weights, with_outcome, table.train, falls)
        if not len(differ := np.flatnonzero((then != now) & self._seen)):
            return Changes(True, added)
        then, now = then[differ], now[differ]
        fields = {"split": _TEST}
        if table.ours("direction"):  # or else the call has turned to another marker
            fields |= {str(table.roles.marker): _MARKER_ALONE if sealed else _MARKER, "direction": _FALLS}
            if len(weights) == len(sealed) and table.overrides.weights is None:
                fields |= dict.fromkeys(sealed, _WEIGHT)
        columns = tuple(name for name, field in fields.items() if table.has(name) and field.of(then ^ now).any())
        before, after = _OUTCOME.of(then), _OUTCOME.of(now)
        edited = (before != after) & with_outcome
        flipped = np.count_nonzero(edited & (before > 0) & (after > 0))
        if len(lost := differ[edited & (after == 0)]):  # a label that the roles no longer know is no missing outcome
            flipped += tidy_text(table.column(str(table.roles.outcome)).gather(lost)).count()
        # Fixed cutoffs hold whatever is corrected in the outcome, but not if it is turned round.
        allowed = 0 if table.history.saw_outcomes or not flipped else np.count_nonzero(table.outcome >= 0) // 2
        return Changes(True, added, columns, bool(flipped > allowed), bool(edited.any()))

    def changed_model_columns(self) -> tuple[str, ...]:
        """The confounder, the keys or the risk, if not what the model saw or gave. Of several, one has changed."""
        table = self._table
        if table.history.scoring is None or not self.changes.sealed:
            return ()
        roles = table.history.scoring.roles
        differences = np.bitwise_or.reduce(self._stored ^ self._model_bits(roles, table.risk), where=self._seen)
        for field, names in _confounder_fields(roles):
            if field.of(differences) and all(map(table.has, names)):
                return names
        if all(map(table.has, roles.keys)):  # a group may have a new name, but not the rows of another
            marks, starts = table.grouped(roles.by).ordered(self._stored & _GROUP.mask)
            if (np.minimum.reduceat(marks, starts) != np.maximum.reduceat(marks, starts)).any():
                return roles.keys
        return ("adjusted_risk",) if _RISK.of(differences) else ()

    @cached_property
    def _stored(self) -> Array:
        return whole_numbers(self._table.named(SEAL_COLUMN), pl.Int64)

    @cached_property
    def _seen(self) -> Array:
        """Which rows a step has seen; True for all."""
        column = self._table.named(ROLES_COLUMN)
        return column.is_not_null().to_numpy() if column.null_count() else True

    @cached_property
    def _marker_bits(self) -> Array:
        table = self._table
        marker = table.marker if table.has(table.roles.marker) else np.zeros(table.height)
        return _MARKER.holding(_hash_numbers(marker), np.uint16)

    def _low_bits(self, weights: Sequence[Array], with_outcome: bool, train: Array, falls: Array) -> Array:
        bits = falls * np.uint8(_FALLS.mask) | ~train * np.uint8(_TEST.mask)
        if with_outcome:
            bits |= (self._table.outcome + 1).view(np.uint8)
        if weights:
            return self._marker_bits ^ _WEIGHT.holding(reduce(np.add, map(_hash_numbers, weights)), np.uint16) | bits
        return self._marker_bits | bits

    def _model_bits(self, roles: Roles, risk: Array) -> Array:
        table, bits = self._table, _RISK.holding(_hash_numbers(risk))
        for field, names in _confounder_fields(roles):
            if hashes := [_hash_column(table.named(name)) for name in names if table.has(name)]:
                bits |= field.holding(reduce(np.add, hashes))
        return bits


def _confounder_fields(roles: Roles) -> Iterator[tuple[Field, tuple[str, ...]]]:
    count = min(len(roles.confounders), _MOST_FIELDS)
    for place in range(count):
        bits = _CONFOUNDERS.bits // count
        yield Field(_CONFOUNDERS.shift + place * bits, bits), roles.confounders[place::count]


def _hash_numbers(values: Array) -> Array:
    """At single precision, so that a trip through text changes nothing. All that is not finite hashes alike."""
    with np.errstate(over="ignore", invalid="ignore"):
        single = values.astype(np.float32)
    if values.dtype.kind == "f":
        single[~np.isfinite(single)] = np.inf
        single += np.float32(0)  # minus zero is zero
    hashes = single.view(np.uint32)
    hashes *= np.uint32(0x9E3779B1)
    return hashes


def _hash_column(column: pl.Series) -> Array:
    """A value hashes alike as a number and as text, whatever the other rows hold."""
    if column.dtype in (pl.Float64, pl.Int64):
        return _hash_numbers(column.to_numpy())
    if column.dtype.is_numeric():
        return _hash_numbers(column.cast(pl.Float64).to_numpy())
    text = as_text(column)
    values = text.cast(pl.Float64, strict=False)
    if is_text(column.dtype) or column.dtype == pl.Boolean:
        words = text.filter(values.is_null()).drop_nulls().unique()
        numbers = pl.Series([_word_number(word) for word in words], dtype=pl.Float64)
        values = text.replace_strict(words, numbers, default=values)
    return _hash_numbers(values.to_numpy())


def _word_number(word: str) -> float | None:
    if (label := label_text(word)) is None:
        return None
    try:
        return float(label)
    except ValueError:
        return float(zlib.crc32(label.encode()))
