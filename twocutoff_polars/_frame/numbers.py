"""Numbers, however a column holds them."""

from collections.abc import Callable
from typing import TypeAlias

import numpy as np
import polars as pl

from twocutoff_polars._errors import DataError, OptionError
from twocutoff_polars._frame.advice import not_numbers
from twocutoff_polars._frame.labels import as_text, is_text, tidy_text
from twocutoff_polars._runtime.arrays import Array
from twocutoff_polars._stats.sample import LARGEST

_SMALLEST = 1e-100  # the cube of a smaller spread would underflow
Where: TypeAlias = Callable[[pl.Series], str]  # names the groups of some row numbers, as " (at ...)"


def nowhere(_: pl.Series) -> str:
    return ""


def check_numeric_type(name: str, dtype: pl.DataType) -> None:
    if not (dtype.is_numeric() or is_text(dtype) or dtype == pl.Null):
        remedy = " Give it a unit, as with .dt.total_days()." if dtype == pl.Duration else ""
        raise OptionError(f"Column {name!r} must hold numbers, but its type is {dtype}.{remedy}")


def numbers(column: pl.Series, where: Where = nowhere) -> pl.Series:
    """The column as Float64. NaN and infinities pass through."""
    if column.dtype == pl.Float64:
        return column
    check_numeric_type(column.name, column.dtype)
    if column.dtype.is_integer() or column.dtype == pl.Null:
        return column.cast(pl.Float64)
    # Through text, so that a Float32 or Decimal that prints as 0.223 becomes the double 0.223.
    text = as_text(column)
    values = text.cast(pl.Float64, strict=False)
    if values.null_count() == text.null_count():
        return values
    rows = (values.is_null() & text.is_not_null()).arg_true()
    tidy = tidy_text(text.gather(rows))
    values = values.scatter(rows, tidy.cast(pl.Float64, strict=False))
    if len(bad := rows.filter(values.gather(rows).is_null() & tidy.is_not_null())):
        raise DataError(not_numbers(column, tidy_text(text.gather(bad)), values.drop_nulls(), where(bad)))
    return values


def measurements(name: str, values: Array, where: Where = nowhere) -> Array:
    """A column's numbers, with NaN for all that are not finite. Sizes that nothing measured can have are refused."""
    finite = np.isfinite(values)
    if not finite.all():
        values = np.where(finite, values, np.nan)
    largest = max(float(np.fmax.reduce(values, initial=0)), -float(np.fmin.reduce(values, initial=0)))
    if largest >= LARGEST:
        rows = np.flatnonzero(np.abs(values) >= LARGEST)
        codes = [float(f"{code:.7g}") for code in np.unique(values[rows])[:30]]
        raise DataError(
            f"Column {name!r} has values of {LARGEST:g} or more in size in {len(rows):,} row(s)"
            f"{where(pl.Series(rows))}. If they are codes for missing, as Stata's are, remove them with "
            f"pl.col({name!r}).twocutoff.parse(missing={codes}). Otherwise use a larger unit."
        )
    if 0 < largest < _SMALLEST:
        raise DataError(f"All values of column {name!r} are under {_SMALLEST:g} in size. Use a smaller unit.")
    return values


def whole_numbers(column: pl.Series, dtype: type[pl.DataType] = pl.Int8) -> Array:
    """Integers or booleans as integers, with -1 for null."""
    column = column if column.dtype == dtype else column.cast(dtype, strict=False)
    return (column.alias("whole").fill_null(-1) if column.null_count() else column).to_numpy()


def picked(column: pl.Series, rows: Array) -> pl.Series:
    """`column.gather(rows)`, without the 0.3 ms that it takes to wake the query engine."""
    return column[pl.Series(rows).cast(pl.UInt32)]
