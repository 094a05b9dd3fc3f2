"""Look-up tables on a frame: the columns that they vary with, each row's cutoffs, and the column that holds them."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import polars as pl

from twocutoff_polars._errors import DataError, FormatError
from twocutoff_polars._frame.confounders import (
    Confounder,
    as_categories,
    as_numbers,
    check_confounder_type,
    in_own_order,
    read_confounder,
)
from twocutoff_polars._frame.groups import Groups
from twocutoff_polars._frame.history import TABLE_COLUMN, Zoning
from twocutoff_polars._frame.labels import is_text
from twocutoff_polars._frame.lazy import Frame, dtype_of
from twocutoff_polars._frame.numbers import nowhere, picked
from twocutoff_polars._frame.reading import Reader
from twocutoff_polars._runtime.arrays import Array, Floats, Integers, Mask
from twocutoff_polars._stats.covariate_cutoffs import Axis, Lookup

MOST_CATEGORIES = 12
TABLE_DTYPE = pl.Categorical(pl.Categories(TABLE_COLUMN))  # so that each text is held once


def holds_categories(frame: Frame, name: str) -> bool:
    """The columns of `cutoffs()` depend on it, so for a LazyFrame the type decides."""
    check_confounder_type(name, dtype_of(frame, name))
    if not is_text(dtype_of(frame, name)):
        return False
    return isinstance(frame, pl.LazyFrame) or bool(read_confounder(frame.get_column(name), nowhere, 1).levels)


@dataclass(frozen=True)
class Covariates:
    axes: tuple[Axis, ...]  # with the categories, and no edges yet
    values: tuple[Array, ...]  # float64, NaN where missing
    columns: Sequence[Confounder]  # as they were read

    @classmethod
    def read(cls, reader: Reader, zoning: Zoning) -> Covariates:
        found = [in_own_order(reader.confounder(name), reader.named(name)) for name in zoning.vary_with]
        for own, categorical in zip(found, zoning.categorical, strict=True):
            if categorical != bool(own.levels):
                raise DataError(
                    f"{own.name!r} in vary_with holds numbers as text, or nothing, and a lazy plan must know which "
                    f"columns hold categories. Convert it first, with pl.col({own.name!r}).twocutoff.parse()."
                )
            if own.levels and len(own.levels) > MOST_CATEGORIES:
                raise DataError(
                    f"{own.name!r} in vary_with has {len(own.levels):,} categories; the limit is {MOST_CATEGORIES}. "
                    "Merge the rare ones, or pass it as by= if it names sites."
                )
        return cls(tuple(Axis(levels=own.levels) for own in found), tuple(_exact(reader, own) for own in found), found)

    @classmethod
    def like(cls, reader: Reader, names: Sequence[str], axes: Sequence[Axis]) -> Covariates:
        """Read as a table's axes have them, whatever they look like here."""
        columns = zip(map(reader.named, names), axes, strict=True)
        found = [
            as_categories(own, axis.levels) if axis.levels else as_numbers(own, reader.where) for own, axis in columns
        ]
        return cls(tuple(axes), tuple(_exact(reader, own) for own in found), found)

    def pairs(
        self, groups: Groups, lookups: Sequence[Lookup | None], plain: Floats, rows: Mask | None = None
    ) -> Floats:
        """Each row's cutoffs, or only those of `rows`. A group without a table has its `plain` pair."""
        pairs: Floats = np.vstack([plain, [np.nan, np.nan]])[groups.ids]
        for group, lookup in enumerate(lookups):
            if lookup is not None:
                own = groups.rows(group, rows)
                pairs[own] = lookup.pairs_for([values[own] for values in self.values])
        return pairs


def _exact(reader: Reader, column: Confounder) -> Floats:
    """A Float32 counts as the number that it prints as, so that 1.3 is in the band from 1.3."""
    if column.exact is None:
        return column.values.astype(float)
    values = reader.floats(column.name) if column.exact.dtype == np.float32 else column.exact.astype(float)
    return np.where(np.isnan(column.values), np.nan, values)


def table_column(groups: Groups, lookups: Sequence[Lookup | None]) -> pl.Series:
    texts = pl.Series([lookup and _encode(lookup) for lookup in (*lookups, None)], dtype=pl.String)
    return picked(texts.cast(TABLE_DTYPE), groups.ids)


def stored_lookups(reader: Reader) -> list[Lookup | None]:
    """Each group's table, unless it has none or several."""
    texts, codes = _stored_texts(reader)
    codes, starts = reader.groups.ordered(codes)
    ends = zip(np.minimum.reduceat(codes, starts).tolist(), np.maximum.reduceat(codes, starts).tolist(), strict=True)
    return [_decode(texts[low]) if low == high and texts[low] else None for low, high in ends]


def stored_pairs(reader: Reader, names: Sequence[str]) -> Floats:
    """The cutoffs that each row's table gives for its present values. NaN for a row without one."""
    texts, codes = _stored_texts(reader)
    holders = Groups({"table": pl.Series(codes)}, reader.height)
    lookups = [_decode(text) if (text := texts[code]) else None for code in holders.keys["table"]]
    pairs, read = np.full((reader.height, 2), np.nan), {}
    for holder, lookup in enumerate(lookups):
        if lookup is not None:
            if (levels := tuple(axis.levels for axis in lookup.axes)) not in read:
                read[levels] = Covariates.like(reader, names, lookup.axes).values
            rows = holders.rows(holder)
            pairs[rows] = lookup.pairs_for([values[rows] for values in read[levels]])
    return pairs


def _stored_texts(reader: Reader) -> tuple[dict[int, str | None], Integers]:
    column = reader.column(TABLE_COLUMN)
    column = column if column.dtype == TABLE_DTYPE else column.cast(pl.String).cast(TABLE_DTYPE)
    different = column.unique()
    codes, own = (texts.to_physical().cast(pl.Int64).fill_null(-1).to_numpy() for texts in (column, different))
    return dict(zip(own.tolist(), different, strict=True)), codes


def _encode(lookup: Lookup) -> str:
    axes = [{"edges": axis.edges} if axis.levels is None else {"levels": axis.levels} for axis in lookup.axes]
    cutoffs = " ".join(map(repr, [*lookup.pairs.ravel().tolist(), *lookup.plain.tolist()]))
    return json.dumps({"axes": axes, "cutoffs": cutoffs}, separators=(",", ":"), ensure_ascii=False)


@lru_cache(maxsize=1024)
def _decode(text: str) -> Lookup:
    try:
        stored = json.loads(text)
        axes = tuple(Axis(**{key: tuple(own) for key, own in axis.items()}) for axis in stored["axes"])
        cutoffs = np.array(stored["cutoffs"].split(), float)
        return Lookup(axes, cutoffs[:-2].reshape(*map(len, axes), 2), cutoffs[-2:])
    except (ValueError, KeyError, TypeError) as error:
        raise FormatError(f"The {TABLE_COLUMN!r} column is damaged. Run the cutoff step again.") from error
