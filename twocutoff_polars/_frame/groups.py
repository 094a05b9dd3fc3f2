"""The groups of a frame: each biomarker at each combination of keys."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import cached_property
from itertools import accumulate
from typing import Any

import numpy as np
import polars as pl

from twocutoff_polars import _flags
from twocutoff_polars._errors import DataError, OptionError
from twocutoff_polars._frame.labels import as_text, is_text, key_text, name_labels, same_labels, same_names, tidy_text
from twocutoff_polars._frame.numbers import picked
from twocutoff_polars._frame.privacy import shown_keys, shown_labels
from twocutoff_polars._runtime.arrays import Array, Floats, Integers, Mask
from twocutoff_polars._stats.ranked import Segments

MOST_GROUPS = 100_000


def tidy_key(column: pl.Series) -> pl.Series:
    """The key with NaN, and text for "missing", as null."""
    key = column.alias("key")
    if key.dtype.is_float():
        return key.fill_nan(None)
    if not is_text(key.dtype):
        return key
    text = name_labels(column) if column.name == "biomarker" else tidy_text(column)
    return key.set(text.is_null(), None)


def is_constant(column: pl.Series) -> bool:
    """Whether the column has one value, and no nulls."""
    if not len(column) or column.null_count() or column[0] != column[-1]:
        return False
    return column.equals(column.new_from_index(0, len(column)))


def _is_one_label(key: pl.Series) -> bool:
    return is_constant(key) and key_text(key.head(1)) != [None]


def have_no_site(keys: Mapping[str, pl.Series], height: int) -> list[bool]:
    """Which rows of a table of results have keys besides the biomarker, and all of those null, as a pooled row has."""
    sites = [key_text(key) for name, key in keys.items() if name != "biomarker"]
    return [bool(sites) and all(labels[row] is None for labels in sites) for row in range(height)]


def check_not_keys(names: Iterable[str], keys: Collection[str]) -> None:
    """For the names of a summary's own columns."""
    if taken := [name for name in names if name in keys]:
        raise OptionError(f"The key {taken[0]!r} has the name of one of this summary's columns. Rename it first.")


def describe(keys: Mapping[str, object]) -> str:
    return "[" + ", ".join(f"{name}={value!r}" for name, value in keys.items()) + "]"


class Groups:
    """Groups in the order of their keys. Rows outside `kept` belong to none."""

    def __init__(
        self,
        keys: Mapping[str, pl.Series | str | None],
        height: int,
        kept: Mask | None = None,
        subject: str | None = None,
    ) -> None:
        """A key is a column, or one text for all rows. `subject` names the column that identifies people."""
        self.height, self._subject = height, subject
        self._columns = {name: key.name for name, key in keys.items() if isinstance(key, pl.Series)}
        varying = {name: key.alias(name) for name, key in keys.items() if isinstance(key, pl.Series)}
        self._order: Integers | None = None if kept is None else np.flatnonzero(kept)
        found = {name: key.head(1) for name, key in varying.items() if kept is None and _is_one_label(key)}
        if len(found) < len(varying):
            distinct, self._order, self.sizes = _partition(list(varying.values()), kept)
            found = dict(zip(varying, distinct, strict=True))
        else:
            size = height if self._order is None else len(self._order)
            self.sizes = np.array([size] if size else [], np.intp)
        self._ends = [0, *accumulate(self.sizes.tolist())]
        if "biomarker" in found:
            found["biomarker"] = as_text(found["biomarker"])
        self._keys = {name: found.get(name, key) for name, key in keys.items()}

    @cached_property
    def keys(self) -> dict[str, pl.Series]:
        """For each key, its value in each group."""
        return {
            name: key.alias(name) if isinstance(key, pl.Series) else pl.Series(name, [key] * len(self), pl.String)
            for name, key in self._keys.items()
        }

    def __len__(self) -> int:
        return len(self.sizes)

    def rows(self, group: int, mask: Mask | None = None) -> Integers | slice:
        """The group's rows, as a slice where possible; with `mask`, only the rows that it marks."""
        start, end = self._ends[group : group + 2]
        rows = slice(start, end) if self._order is None else self._order[start:end]
        if mask is None or (wanted := mask[rows]).all():
            return rows
        return start + np.flatnonzero(wanted) if self._order is None else self._order[start:end][wanted]

    def select(self, mask: Mask) -> tuple[Integers | Mask | slice, Integers]:
        """The marked rows, group by group, and how many each group has."""
        if self._order is None:
            return (slice(None), self.sizes) if mask.all() else (mask, self.count(mask))
        marked = mask[self._order]
        return self._order[marked], Segments(self.sizes).count(marked)

    def row_numbers(self, group: int, mask: Mask | None = None) -> Integers:
        rows = self.rows(group, mask)
        return np.arange(rows.start, rows.stop) if isinstance(rows, slice) else rows

    @cached_property
    def ids(self) -> Integers:
        """Each row's group, or the number of groups for a row in none."""
        if len(self) == 1 and self._order is None:
            return np.zeros(self.height, np.uint32)
        ordered = np.repeat(np.arange(len(self), dtype=np.uint32), self.sizes)
        if self._order is None:
            return ordered
        ids = np.full(self.height, len(self), np.uint32)
        ids[self._order] = ordered
        return ids

    def ordered(self, values: Array) -> tuple[Array, Array]:
        """The values group by group, and where each group starts, as `reduceat` takes them."""
        return values if self._order is None else values[self._order], np.array(self._ends[:-1], np.intp)

    def count(self, marked: Mask) -> Integers:
        """How many of each group's rows are marked."""
        if len(self) == 1:
            return np.array([np.count_nonzero(marked[self.rows(0)])])
        return np.add.reduceat(*self.ordered(marked), dtype=np.int64)

    def sum(self, values: Array) -> Floats:
        return np.bincount(self.ids, values, len(self) + 1)[:-1].astype(float)

    def varies(self, values: Array) -> Mask:
        """Which groups have more than one value, NaN aside."""
        values, starts = self.ordered(values)
        return np.fmin.reduceat(values, starts) < np.fmax.reduceat(values, starts)

    def on_rows(self, values: Array, otherwise: object) -> Array:
        """An array with each group's value on its rows."""
        if self._order is None:
            return values.repeat(self.sizes)
        return np.append(values, np.array([otherwise], values.dtype)).take(self.ids)

    def broadcast(self, values: Sequence[Any], dtype: pl.DataType | type[pl.DataType]) -> pl.Series:
        """A column with each group's value on its rows."""
        column = pl.Series([*values, None], dtype=dtype)
        if len(set(values)) == 1 and self._ends[-1] == self.height:
            return column.new_from_index(0, self.height)
        return picked(column, self.ids)

    def flag_column(self, flags: Sequence[Iterable[str]], **of_rows: Mask) -> pl.Series:
        """A column with each group's flags. Each keyword is a further flag, with the rows that get it."""
        of_rows = {flag: rows for flag, rows in of_rows.items() if rows.any()}
        if not of_rows:
            return self.broadcast([_flags.joined(own) for own in flags], pl.String)
        keys = self.ids.astype(np.int64)
        for rows in of_rows.values():
            keys = 2 * keys + rows
        _, examples, kind = np.unique(keys, return_index=True, return_inverse=True)
        texts = [
            _flags.joined([*flags[group], *(flag for flag, rows in of_rows.items() if rows[row])])
            if (group := self.ids[row]) < len(self)
            else None
            for row in examples
        ]
        return pl.Series(texts, dtype=pl.String).gather(kind)

    @cached_property
    def biomarkers(self) -> list[str | None]:
        key = self._keys["biomarker"]
        return key.to_list() if isinstance(key, pl.Series) else [key] * len(self)

    @cached_property
    def labels(self) -> list[tuple[str | None, ...]]:
        return list(zip(*map(key_text, self.keys.values()), strict=True))

    @property
    def _named_keys(self) -> dict[str, pl.Series]:
        """Under the names of the columns that they came from."""
        return {name: key.alias(self._columns.get(name, name)) for name, key in self.keys.items()}

    @cached_property
    def _shown(self) -> dict[str, pl.Series]:
        return shown_keys(self._named_keys, self.height, self._subject)

    @cached_property
    def shown_labels(self) -> list[tuple[str | None, ...]]:
        return shown_labels(self._named_keys, self.height, self._subject)

    def name(self, group: int) -> str:
        return describe({name: values[int(group)] for name, values in self._shown.items()})

    def first_row(self, group: int) -> str:
        """A name for the group that shows none of its keys."""
        return f"row {self.row_numbers(group)[0]}"

    def places_among(self, keys: Mapping[str, pl.Series]) -> list[int | None]:
        """Each group's row in another table of keys, whatever types were guessed for them there and here."""
        own, theirs = [], [key_text(key) for key in keys.values()]
        for (name, key), known in zip(keys.items(), theirs, strict=True):
            texts, typed = key_text(self.keys[name]), not (is_text(key.dtype) and is_text(self.keys[name].dtype))
            is_name = name == "biomarker" and not typed
            own.append(same_names(texts, known) if is_name else same_labels(name, texts, known, typed))
        if not keys:
            return [0] * len(self)
        places = {label: place for place, label in enumerate(zip(*theirs, strict=True))}
        return [places.get(label) for label in zip(*own, strict=True)]

    def table(self, columns: Mapping[str, Any], each: int | Integers = 1) -> pl.DataFrame:
        """A summary: each group's keys `each` times (or those of the groups listed), then the columns, NaN as null."""
        check_not_keys(columns, self.keys)
        groups = np.arange(len(self)).repeat(each) if isinstance(each, int) else each
        table = [key if isinstance(each, int) and each == 1 else picked(key, groups) for key in self.keys.values()]
        for name, own in columns.items():
            table.append(
                own.alias(name) if isinstance(own, pl.Series) else pl.Series(name, own.ravel(), nan_to_null=True)
            )
        return table[0].to_frame().hstack(table[1:])


def _partition(keys: list[pl.Series], kept: Mask | None) -> tuple[list[pl.Series], Integers | None, Integers]:
    """The distinct keys, sorted; the row numbers group by group, or None if they already are; and the sizes."""
    names = [str(i) for i in range(len(keys))]
    rows = pl.DataFrame(dict(zip(names, keys, strict=True))).with_row_index("row")
    rows = rows if kept is None else rows.filter(pl.Series(kept))
    groups = rows.lazy().group_by(names).agg("row").collect(engine="in-memory")
    if len(groups) > MOST_GROUPS:
        raise DataError(
            f"The keys {[key.name for key in keys]} make {len(groups):,} groups; the limit is {MOST_GROUPS:,}. "
            "by= names sites or cohorts. A column that identifies people goes in subject=."
        )
    found = [groups[name].alias(key.name) for name, key in zip(names, keys, strict=True)]
    if any(tidy_key(key).null_count() > key.null_count() for key in found):
        return _partition([tidy_key(key).alias(key.name) for key in keys], kept)
    groups = groups.sort(names, nulls_last=True)
    order = groups["row"].explode()
    in_place = len(order) == len(keys[0]) and order.is_sorted()
    sizes = groups["row"].list.len().to_numpy().astype(np.intp)
    return [groups[name] for name in names], None if in_place else order.to_numpy().astype(np.intp), sizes
