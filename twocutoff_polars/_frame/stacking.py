"""A list of biomarkers: their columns turned into rows, and back."""

from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np
import polars as pl

from twocutoff_polars._errors import DataError
from twocutoff_polars._frame.history import CHECKSUM_COLUMN, PROBABILITY_COLUMN, ROLES_COLUMN, History
from twocutoff_polars._frame.lazy import Frame, names_of, with_computed, without
from twocutoff_polars._frame.numbers import whole_numbers
from twocutoff_polars._frame.reading import Reader
from twocutoff_polars._frame.roles import Roles
from twocutoff_polars._runtime.arrays import Floats, Integers

_VALUES = "__twocutoff_values"
_REMEDY = "Concatenate or join frames before a step turns their markers into rows."


def stack(frame: Frame, roles: Roles) -> Frame:
    """A row for each row and biomarker, without the markers' own columns."""
    count = len(roles.markers)
    schema = {"source_row": pl.UInt32, "biomarker": pl.Array(pl.String, count), "value": pl.Array(pl.Float64, count)}

    def compute(rows: pl.DataFrame) -> dict[str, pl.Series]:
        reader = Reader(rows, roles)
        values = np.column_stack([reader.floats(name) for name in roles.markers])
        names = pl.Series([roles.markers], dtype=pl.Array(pl.String, count))
        return {
            "source_row": pl.Series(np.arange(rows.height, dtype=np.uint32)),
            "biomarker": names.new_from_index(0, rows.height),
            "value": pl.Series(values.ravel(), nan_to_null=True).reshape((rows.height, count)),
        }

    reads = [*roles.markers, *(name for name in roles.by if name in names_of(frame))]
    return with_computed(frame, reads, compute, schema, drop=roles.markers).explode("biomarker", "value")


def unstack(frame: Frame, history: History, used: Collection[str]) -> tuple[Frame, History]:
    """One row for each source row, with a column for each marker, and without the results for single markers.

    The columns in `used` must come through whole.
    """
    roles, present = history.roles, set(names_of(frame))
    absent = [name for name in roles.markers if name not in present]
    results = [
        name for name in history.columns if name not in ("split", PROBABILITY_COLUMN, CHECKSUM_COLUMN, ROLES_COLUMN)
    ]
    shared = [name for name in used if name in present and name not in results]

    def compute(rows: pl.DataFrame) -> dict[str, pl.Series]:
        reader = Reader(rows, roles, history)
        _, first, person = np.unique(source_rows(reader, exact=True), return_index=True, return_inverse=True)
        for name in shared:
            _check_shared(reader.column(name), name, first[person])
        values = pl.Series(_pivoted(reader, absent, used, person).ravel(), nan_to_null=True)
        lists = values.reshape((len(first), len(absent) + 1)).cast(pl.List(pl.Float64))
        is_first = first[person] == np.arange(reader.height)
        return {_VALUES: lists.gather(pl.Series(person).set(pl.Series(~is_first), None))}

    # One branch, in which only a person's first row holds the list of their values.
    reads = [name for name in ("biomarker", "value", *source_columns(roles, history), *shared) if name in present]
    listed = with_computed(frame, reads, compute, {_VALUES: pl.List(pl.Float64)}, drop=results).drop_nulls(_VALUES)
    columns = pl.col(_VALUES).list.to_array(len(absent) + 1).arr.to_struct([*absent, _VALUES])
    wide = without(listed.with_columns(columns).unnest(_VALUES), [_VALUES])
    return wide, replace(history, columns=tuple(name for name in history.columns if name not in results))


def _check_shared(column: pl.Series, name: str, first_rows: Integers) -> None:
    if not column.equals(column.gather(first_rows)):
        raise DataError(
            f"The column {name!r} differs between the rows of one person, who has a row for each biomarker. To "
            'analyse it for each biomarker, pass it with biomarker_name="biomarker".'
        )


def _pivoted(reader: Reader, markers: Sequence[str], used: Collection[str], person: Integers) -> Floats:
    """A row for each person, and a column for each marker. A last column takes the values of any others."""
    places = {name: place for place, name in enumerate(markers)}
    names = reader.column("biomarker").cast(pl.String)
    place = names.replace_strict(places, default=len(markers), return_dtype=pl.Int64).to_numpy()
    values = np.full((int(person.max(initial=-1)) + 1, len(markers) + 1), np.nan)
    values[person, place] = reader.floats("value")
    lacking = len(values) - np.bincount(place, minlength=len(markers))
    for name in used:
        if name in places and lacking[places[name]]:
            raise DataError(
                f"The rows that held {name!r} were filtered out for {lacking[places[name]]:,} people, so their values "
                f"are gone. Start from the raw frame, or keep just that biomarker, with .filter(biomarker={name!r})."
            )
    return values


def stacked_markers(frame: Frame, roles: Roles) -> tuple[str, ...]:
    """The markers that the frame holds as rows, and that a call may still name as columns."""
    return roles.markers if roles.stacked and {"biomarker", "value"} <= set(names_of(frame)) else ()


def source_columns(roles: Roles, history: History) -> tuple[str, ...]:
    """The columns that tell which stacked rows came from one row. Sites that ran apart each count from zero."""
    earlier = history.scoring.roles if history.scoring else history.roles
    return ("source_row", *(earlier.by or roles.by)) if roles.stacked else ()


def source_rows(reader: Reader, *, exact: bool = False) -> Integers:
    """A code for the row that each stacked row came from.

    Frames that were stacked apart and then concatenated repeat their numbers. While each row's biomarkers are still
    side by side, that does no harm. Otherwise several rows share a code, which `exact` refuses.
    """
    counter, *keys = source_columns(reader.roles, reader.history)
    number = whole_numbers(reader.column(counter), pl.Int64)
    if (number < 0).any():
        raise DataError(f"Some rows have no 'source_row', as when they are added later. {_REMEDY}")
    biomarker = reader.grouped((), blank_rows=True).ids.astype(np.int64)
    count = int(biomarker.max(initial=0)) + 1
    if reader.height % count == 0:
        numbers, biomarkers = number.reshape(-1, count), biomarker.reshape(-1, count)
        if (numbers == numbers[:, :1]).all() and (biomarkers == biomarkers[:1]).all():
            return np.arange(reader.height) // count
    sites = reader.grouped(filter(reader.has, keys), biomarker=False, blank_rows=True)
    codes = number + (int(number.max()) + 1) * sites.ids.astype(np.int64)
    if exact and pl.Series(codes * count + biomarker).n_unique() < reader.height:
        raise DataError(
            "Some rows share their 'source_row' and 'biomarker', as after concatenating or joining, so it is not "
            f"clear which belong to one person. {_REMEDY}"
        )
    return codes
