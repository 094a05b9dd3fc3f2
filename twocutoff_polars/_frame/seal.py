"""The column `twocutoff_check`: a few bits of each value that a row's results were made from.

It stays with its row through sorting, filtering, joining and files, so a later call can tell which column has changed.
It has 49 bits, which survive the 15 digits that R and spreadsheets write. The layout and the hashes belong to the
stored format of the roles column.
"""

import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import polars as pl

from twocutoff_polars._frame.groups import Groups
from twocutoff_polars._frame.history import ROLES_COLUMN, SEAL_COLUMN, History
from twocutoff_polars._frame.numbers import is_text
from twocutoff_polars._frame.outcomes import label_text
from twocutoff_polars._frame.roles import Roles
from twocutoff_polars._runtime.arrays import Array

if TYPE_CHECKING:
    from twocutoff_polars._frame.table import Table


class Field(NamedTuple):
    shift: int
    bits: int

    def of(self, seal: Array) -> Array:
        return (seal >> self.shift) & (2**self.bits - 1)

    def top(self, hashes: Array) -> Array:
        """As many of the best bits of a 32-bit hash as fit."""
        return hashes >> (32 - self.bits)


# Every step writes the low 16 bits. The others are written with the risk, and kept by the steps that follow.
_OUTCOME, _TEST, _FALLS, _MARKER = Field(0, 2), Field(2, 1), Field(3, 1), Field(4, 12)
_RISK, _GROUP, _CONFOUNDERS = Field(16, 6), Field(22, 7), Field(29, 20)
_MOST_FIELDS = 5  # further confounders share a field


@dataclass(frozen=True)
class Changes:
    """How the rows in hand differ from those that the last step returned."""

    sealed: bool = False  # without a seal, only added rows show
    added: int = 0
    columns: tuple[str, ...] = ()  # which of the marker, `split` and `direction` have changed
    relabelled: bool = False  # a case has become a control, or the reverse
    outcomes_edited: bool = False  # that, or outcomes were filled in or removed


def seal_column(table: "Table", after: History, signs: Array, train: Array, risk: Array | None = None) -> pl.Series:
    """The seal of a step that gives the groups these signs, and the rows this `risk` if it is a new one."""
    falls = table.groups.on_rows(signs < 0, False)
    seal = _low_bits(table, after.saw_outcomes, train, falls).astype(np.int64)
    if after.scoring and risk is None:
        seal |= _stored(table) >> _RISK.shift << _RISK.shift
    elif after.scoring:
        roles = after.scoring.roles
        parts = [(_RISK, _RISK.top(_hash_numbers(risk))), (_GROUP, _hash_groups(table.grouped(roles.by)))]
        parts += [(field, _hash_confounders(table, field, names)) for field, names in _confounder_fields(roles)]
        for field, values in parts:
            seal |= values.astype(np.int64) << field.shift
    return pl.Series(SEAL_COLUMN, seal)


def find_changes(table: "Table") -> Changes:
    if not table.has(ROLES_COLUMN):
        return Changes()
    old = _old_rows(table)
    added = table.height - int(np.count_nonzero(old if table.blank is None else old | table.blank))
    if not (table.ours(SEAL_COLUMN) and table.has(SEAL_COLUMN)):
        return Changes(added=added)
    saw_outcomes = table.history.saw_outcomes and table.has(table.roles.outcome)
    falls = table.directions("direction") < 0 if table.has("direction") else np.zeros(table.height, bool)
    then, now = _stored(table).astype(np.uint16), _low_bits(table, saw_outcomes, table.train, falls)
    differ = np.flatnonzero((then != now) & old)
    then, now = then[differ], now[differ]
    fields = {str(table.roles.marker): _MARKER, "split": _TEST, "direction": _FALLS}
    columns = tuple(name for name, field in fields.items() if table.has(name) and field.of(then ^ now).any())
    before, after = _OUTCOME.of(then), _OUTCOME.of(now)
    edited = (before != after) & saw_outcomes
    return Changes(True, added, columns, bool((edited & (before > 0) & (after > 0)).any()), bool(edited.any()))


def changed_model_columns(table: "Table") -> tuple[str, ...]:
    """The risk, the keys or the confounders, if they are not what the model gave or saw. Of several, one or more."""
    if table.history.scoring is None or not table.changes.sealed:
        return ()
    roles, seal, old = table.history.scoring.roles, _stored(table), _old_rows(table)

    def differs(field: Field, now: Array) -> bool:
        return bool(((field.of(seal) != now) & old).any())

    for field, names in _confounder_fields(roles):
        if all(map(table.has, names)) and differs(field, _hash_confounders(table, field, names)):
            return names
    if roles.keys and all(map(table.has, roles.keys)):
        # A group may have a new name, but not the rows of another.
        marks, starts = table.grouped(roles.by).ordered(_GROUP.of(seal))
        if (np.minimum.reduceat(marks, starts) != np.maximum.reduceat(marks, starts)).any():
            return roles.keys
    return ("adjusted_risk",) if differs(_RISK, _RISK.top(_hash_numbers(table.risk))) else ()


def _stored(table: "Table") -> Array:
    return table.column(SEAL_COLUMN).cast(pl.Int64, strict=False).fill_null(0).to_numpy()


def _old_rows(table: "Table") -> Array:
    """Which rows a step has seen."""
    column = table.column(ROLES_COLUMN)
    return column.is_not_null().to_numpy() if column.null_count() else np.ones(table.height, bool)


def _low_bits(table: "Table", with_outcome: bool, train: Array, falls: Array) -> Array:
    marker = table.marker if table.has(table.roles.marker) else np.zeros(table.height)
    bits = _MARKER.top(_hash_numbers(marker)).astype(np.uint16) << _MARKER.shift
    bits |= falls.view(np.uint8) * np.uint8(1 << _FALLS.shift) | (~train).view(np.uint8) * np.uint8(1 << _TEST.shift)
    if with_outcome:
        bits |= (table.outcome + 1).view(np.uint8)
    return bits


def _confounder_fields(roles: Roles) -> Iterator[tuple[Field, tuple[str, ...]]]:
    count = min(len(roles.confounders), _MOST_FIELDS)
    for place in range(count):
        bits = _CONFOUNDERS.bits // count
        yield Field(_CONFOUNDERS.shift + place * bits, bits), roles.confounders[place::count]


def _hash_confounders(table: "Table", field: Field, names: tuple[str, ...]) -> Array:
    return field.top(sum(_hash_column(table.column(name)) for name in names))


def _hash_numbers(values: Array) -> Array:
    """At single precision, so that a trip through text changes nothing. All that is not finite hashes alike."""
    with np.errstate(over="ignore"):
        single = values.astype(np.float32)
    single[~np.isfinite(single)] = np.inf
    single += np.float32(0)  # minus zero is zero
    hashes = single.view(np.uint32)
    hashes *= np.uint32(0x9E3779B1)
    return hashes


def _hash_column(column: pl.Series) -> Array:
    """A value hashes alike as a number and as text, whatever the other rows hold."""
    if column.dtype.is_numeric():
        return _hash_numbers(column.to_numpy())
    text = column.cast(pl.String)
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


def _hash_groups(groups: Groups) -> Array:
    hashes = np.array([zlib.crc32(repr(label).encode()) for label in groups.labels], np.uint32)
    return groups.on_rows(_GROUP.top(hashes), 0)
