"""A list of biomarkers: their columns turned into rows, and back."""

from dataclasses import replace

import numpy as np
import polars as pl

from twocutoff_polars._errors import DataError
from twocutoff_polars._frame.history import ROLES_COLUMN, SEAL_COLUMN, History
from twocutoff_polars._frame.lazy import Frame, like, names_of, table_from, with_computed, without
from twocutoff_polars._frame.numbers import whole_numbers
from twocutoff_polars._frame.roles import Roles
from twocutoff_polars._frame.table import Table
from twocutoff_polars._runtime.arrays import Array

_PERSON = "__twocutoff_person"
_REMEDY = "Concatenate or join frames before a step turns their markers into rows."


def stack(frame: Frame, roles: Roles) -> Frame:
    """A row for each row and biomarker, without the markers' own columns."""
    count = len(roles.markers)
    schema = {"source_row": pl.UInt32, "biomarker": pl.Array(pl.String, count), "value": pl.Array(pl.Float64, count)}

    def compute(rows: pl.DataFrame) -> dict[str, pl.Series]:
        table = Table(rows, roles)
        values = np.column_stack([table.floats(name) for name in roles.markers])
        names = pl.Series([roles.markers], dtype=pl.Array(pl.String, count))
        return {
            "source_row": pl.Series(np.arange(rows.height, dtype=np.uint32)),
            "biomarker": names.new_from_index(0, rows.height),
            "value": pl.Series(values.ravel(), nan_to_null=True).reshape((rows.height, count)),
        }

    reads = [*roles.markers, *(name for name in roles.by if name in names_of(frame))]
    return with_computed(frame, reads, compute, schema, drop=roles.markers).explode("biomarker", "value")


def unstack(frame: Frame, history: History) -> tuple[Frame, History]:
    """One row for each source row, with a column for each marker, and without the results for single markers."""
    present = set(names_of(frame))
    absent = [name for name in history.roles.markers if name not in present]
    places = {name: place for place, name in enumerate(absent)}

    def find_people(rows: pl.DataFrame) -> dict[str, pl.Series]:
        return {_PERSON: pl.Series(source_rows(Table(rows, history.roles, history), exact=True))}

    def pivot(rows: pl.DataFrame) -> pl.DataFrame:
        table = Table(rows, history.roles)
        _, first, person = np.unique(rows[_PERSON].to_numpy(), return_index=True, return_inverse=True)
        place = table.column("biomarker").cast(pl.String).replace_strict(places, default=-1, return_dtype=pl.Int64)
        values = np.full((len(absent) + 1, len(first)), np.nan)
        values[place.to_numpy(), person] = table.floats("value")
        return pl.DataFrame(dict(zip(absent, values[:-1, np.argsort(first)], strict=True)), nan_to_null=True)

    reads = [name for name in ("biomarker", "value", *source_columns(history.roles, history)) if name in present]
    numbered = with_computed(frame, reads, find_people, {_PERSON: pl.Int64})
    results = [name for name in history.columns if name not in ("split", SEAL_COLUMN, ROLES_COLUMN)]
    parts = [without(numbered.filter(pl.col(_PERSON).is_first_distinct()), [_PERSON, *results])]
    if absent:
        parts.append(table_from(numbered, [_PERSON, *reads], pivot))
    wide = like(frame, pl.concat([part.lazy() for part in parts], how="horizontal"))
    return wide, replace(history, columns=tuple(name for name in history.columns if name not in results))


def source_columns(roles: Roles, history: History) -> tuple[str, ...]:
    """The columns that tell which stacked rows came from one row. Sites that ran apart each count from zero."""
    return ("source_row", *(history.scoring.roles if history.scoring else roles).by) if roles.stacked else ()


def source_rows(table: Table, *, exact: bool = False) -> Array:
    """A code for the row that each stacked row came from.

    Frames that were stacked apart and then concatenated repeat their numbers. While each row's biomarkers are still
    side by side, that does no harm. Otherwise several rows share a code, which `exact` refuses.
    """
    counter, *keys = source_columns(table.roles, table.history)
    number = whole_numbers(table.column(counter), pl.Int64)
    if (number < 0).any():
        raise DataError(f"Some rows have no 'source_row', as when they are added later. {_REMEDY}")
    biomarker = table.grouped((), blank_rows=True).ids.astype(np.int64)
    count = int(biomarker.max(initial=0)) + 1
    if table.height % count == 0:
        numbers, biomarkers = number.reshape(-1, count), biomarker.reshape(-1, count)
        if (numbers == numbers[:, :1]).all() and (biomarkers == biomarkers[:1]).all():
            return np.arange(table.height) // count
    sites = table.grouped(filter(table.has, keys), biomarker=False, blank_rows=True)
    codes = number + (int(number.max()) + 1) * sites.ids.astype(np.int64)
    if exact and pl.Series(codes * count + biomarker).n_unique() < table.height:
        raise DataError(
            "Some rows share their 'source_row' and 'biomarker', as after concatenating or joining, so it is not "
            f"clear which belong to one person. {_REMEDY}"
        )
    return codes
