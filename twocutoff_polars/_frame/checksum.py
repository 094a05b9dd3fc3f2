"""The column `twocutoff_check`: a few bits of each value that a row's results were made from.

It stays with its row through sorting, filtering, joining and files, so a later call can tell which column has changed.
It has 49 bits, which survive the 15 digits that R and spreadsheets write. The layout and the hashes belong to the
stored format of the roles column.
"""

import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import NamedTuple

import numpy as np
import polars as pl

from twocutoff_polars._frame.history import CHECKSUM_COLUMN, ROLES_COLUMN, History, Scoring
from twocutoff_polars._frame.labels import as_text, is_text, label_text, tidy_text
from twocutoff_polars._frame.numbers import whole_numbers
from twocutoff_polars._frame.reading import Reader
from twocutoff_polars._frame.roles import Roles
from twocutoff_polars._runtime.arrays import Array, Floats, Integers, Mask


class _Field(NamedTuple):
    shift: int
    bits: int

    @property
    def mask(self) -> int:
        return int(2**self.bits - 1) << self.shift

    def of(self, checksum: Integers) -> Integers:
        return (checksum & self.mask) >> self.shift

    def holding(self, hashes: Integers, dtype: type = np.int64) -> Integers:
        """A checksum with as many of the best bits of a 32-bit hash as fit here."""
        return np.asarray(np.left_shift(hashes >> (32 - self.bits), self.shift, dtype=dtype, casting="unsafe"))


# Every step writes the low 16 bits. The others are written with the risk, and kept by the steps that follow.
_OUTCOME, _TEST, _FALLS, _MARKER = _Field(0, 2), _Field(2, 1), _Field(3, 1), _Field(4, 12)
_WEIGHT, _MARKER_ALONE = _Field(4, 4), _Field(8, 8)  # weights are mixed into a part of the marker's field
_RISK, _MODEL, _CONFOUNDERS = _Field(16, 6), _Field(22, 7), _Field(29, 20)
_MOST_FIELDS = 5  # further confounders share a field
_GOLDEN = np.uint32(0x9E3779B1)  # Knuth's multiplicative hash


@dataclass(frozen=True)
class Changes:
    """How the rows in hand differ from those that the last step returned."""

    checked: bool = False  # without a checksum, only added rows show
    added: int = 0
    columns: tuple[str, ...] = ()  # which of the marker, the weights, `split` and `direction` have changed
    relabelled: bool = False  # a case or a control now has another label
    outcomes_edited: bool = False  # that, or outcomes were filled in or removed


def new_checksum(
    reader: Reader, after: History, weights: Sequence[Floats], train: Mask, falls: Mask, risk: Floats | None
) -> pl.Series:
    """Without a new `risk`, the model's bits stay as they are."""
    checksum = _low_bits(reader, weights, after.read_outcomes, train, falls).astype(np.int64)
    if after.scoring and risk is None:
        checksum |= _stored(reader) & -(1 << _RISK.shift)
    elif after.scoring and risk is not None:
        checksum |= _model_bits(reader, after.scoring.roles, risk) | _model_marks(reader, after.scoring)
    return pl.Series(CHECKSUM_COLUMN, checksum)


def changes_in(reader: Reader) -> Changes:
    history, roles = reader.history, reader.roles
    if not (reader.has(ROLES_COLUMN) and (reader.ours("direction") or reader.ours("split"))):
        return Changes()
    seen = _seen(reader)
    added = 0 if seen.all() else int(np.sum(~seen if reader.blank is None else ~seen & ~reader.blank))
    if not (reader.ours(CHECKSUM_COLUMN) and reader.has(CHECKSUM_COLUMN)):
        return Changes(added=added)

    with_outcome = history.read_outcomes and reader.has(roles.outcome)
    falls = reader.directions("direction") < 0 if reader.has("direction") else np.zeros(reader.height, bool)
    weights = [reader.floats(name) for name in history.weighting if reader.has(name)]
    now = _low_bits(reader, weights, with_outcome, reader.train, falls, salted=history.stored_format >= 3)
    then = _stored(reader).astype(np.uint16)
    if not len(differ := np.flatnonzero((then != now) & seen)):
        return Changes(True, added)
    then, now = then[differ], now[differ]

    fields = {"split": _TEST}
    if reader.ours("direction"):  # or else the call has turned to another marker
        fields |= {str(roles.marker): _MARKER_ALONE if history.weighting else _MARKER, "direction": _FALLS}
        if len(weights) == len(history.weighting) and reader.overrides.weights is None:
            fields |= dict.fromkeys(history.weighting, _WEIGHT)
    columns = tuple(name for name, field in fields.items() if reader.has(name) and field.of(then ^ now).any())

    before, after = _OUTCOME.of(then), _OUTCOME.of(now)
    edited = (before != after) & with_outcome
    flipped = np.count_nonzero(edited & (before > 0) & (after > 0))
    if len(lost := differ[edited & (after == 0)]):  # a label that the roles no longer know is no missing outcome
        flipped += tidy_text(reader.column(str(roles.outcome)).gather(lost)).count()
    # Fixed cutoffs hold whatever is corrected in the outcome, but not if it is turned round.
    allowed = 0 if history.saw_outcomes or not flipped else np.count_nonzero(reader.outcome >= 0) // 2
    return Changes(True, added, columns, bool(flipped > allowed), bool(edited.any()))


def changed_model_columns(reader: Reader, roles: Roles) -> tuple[str, ...]:
    """The confounders or the risk, if not what the model of these roles saw or gave. Of several, one has changed."""
    differences = np.bitwise_or.reduce(_stored(reader) ^ _model_bits(reader, roles, reader.risk), where=_seen(reader))
    for field, names in _confounder_fields(roles):
        if field.of(differences) and all(map(reader.has, names)):
            return names
    return ("adjusted_risk",) if _RISK.of(differences) else ()


def models_of_rows(reader: Reader) -> Integers:
    """A mark that is the same for rows that one group's model scored, and seldom for others."""
    return _MODEL.of(_stored(reader))


def _stored(reader: Reader) -> Integers:
    return whole_numbers(reader.named(CHECKSUM_COLUMN), pl.Int64)


def _seen(reader: Reader) -> Mask:
    """Which rows a step has seen."""
    column = reader.named(ROLES_COLUMN)
    return column.is_not_null().to_numpy() if column.null_count() else np.ones(reader.height, bool)


def _marker_hashes(reader: Reader) -> Integers:
    return _hash_numbers(reader.marker if reader.has(reader.roles.marker) else np.zeros(reader.height))


def _low_bits(
    reader: Reader, weights: Sequence[Floats], with_outcome: bool, train: Mask, falls: Mask, salted: bool = True
) -> Integers:
    """A weight's hash is `salted` with the marker's, so that a whole class's new weight has many chances to show."""
    of_marker = _marker_hashes(reader)
    bits = _MARKER.holding(of_marker, np.uint16) | falls * np.uint8(_FALLS.mask) | ~train * np.uint8(_TEST.mask)
    if with_outcome:
        bits |= (reader.outcome + 1).view(np.uint8)
    if weights:
        hashes = reduce(np.add, map(_hash_numbers, weights))
        bits ^= _WEIGHT.holding(_mixed(hashes ^ of_marker) if salted else hashes, np.uint16)
    return bits


def _model_bits(reader: Reader, roles: Roles, risk: Floats) -> Integers:
    bits = _RISK.holding(_hash_numbers(risk))
    for field, names in _confounder_fields(roles):
        if hashes := [_hash_column(reader.named(name)) for name in names if reader.has(name)]:
            bits |= field.holding(reduce(np.add, hashes))
    return bits


def _model_marks(reader: Reader, scoring: Scoring) -> Integers:
    """A group's model is known by the group's name and, if it was fitted to these rows, by their values."""
    groups = reader.grouped(scoring.roles.by)
    marks: Integers = np.array([zlib.crc32(repr(label).encode()) for label in groups.labels], np.uint32)
    if scoring.options:
        marks = _mixed(marks + np.add.reduceat(*groups.ordered(_marker_hashes(reader)), dtype=np.uint32))
    return groups.on_rows(_MODEL.holding(marks), 0)


def _mixed(hashes: Integers) -> Integers:
    hashes = (hashes ^ (hashes >> 16)) * _GOLDEN
    return (hashes ^ (hashes >> 16)) * _GOLDEN


def _confounder_fields(roles: Roles) -> Iterator[tuple[_Field, tuple[str, ...]]]:
    count = min(len(roles.confounders), _MOST_FIELDS)
    for place in range(count):
        bits = _CONFOUNDERS.bits // count
        yield _Field(_CONFOUNDERS.shift + place * bits, bits), roles.confounders[place::count]


def _hash_numbers(values: Array) -> Integers:
    """At single precision, so that a trip through text changes nothing. All that is not finite hashes alike."""
    with np.errstate(over="ignore", invalid="ignore"):
        single = values.astype(np.float32)
    if values.dtype.kind == "f":
        single[~np.isfinite(single)] = np.inf
        single += np.float32(0)  # minus zero is zero
    hashes = single.view(np.uint32)
    hashes *= _GOLDEN
    return hashes


def _hash_column(column: pl.Series) -> Integers:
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
