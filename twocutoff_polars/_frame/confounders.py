"""Reading a confounder as numbers or as categories, and refusing what is neither."""

import re
from dataclasses import dataclass

import numpy as np
import polars as pl

from twocutoff_polars._errors import DataError, OptionError
from twocutoff_polars._frame.numbers import Where, examples, is_text, numbers, tidy_text
from twocutoff_polars._runtime.arrays import Array
from twocutoff_polars._stats.bins import distinct

MOST_LEVELS = 1000
MOST_CONFOUNDERS = 300  # the logistic start's time grows with the cube of their number
_MOST_NUMERIC_LEVELS = 10  # text with more numbers than this among its values is a numeric column with errors
_DATE = (
    r"^(\d{4}[-/.]\d{1,2}[-/.]\d{1,2}|\d{1,2}[-/.]\d{1,2}[-/.]\d{2,4}|\d{1,2}[- ]?[A-Za-z]{3}[- ]?\d{2,4})([T ].*)?$"
)
_NUMBER = r"^[<>≤≥]?=?\s*[-+−]?[\d.,]*\d"
_ID_NAME = re.compile(r"(?i:(^|[\W_])(id|rid|ptid|mrn|seqn|identifier|(subj|subject|patient|sample)id))$|[a-z]I[Dd]$")
_INSTEAD_OF_DATE = "Use a number derived from it, such as age at the visit or the year."


@dataclass(frozen=True)
class Confounder:
    name: str
    values: Array  # float32, NaN where missing
    levels: tuple[str, ...] | None = None  # for categories, the label of each code


def check_confounder_type(name: str, dtype: pl.DataType) -> None:
    if dtype.is_temporal():
        raise OptionError(f"The confounder {name!r} is a date or a time ({dtype}). {_INSTEAD_OF_DATE}")
    if not (dtype.is_numeric() or is_text(dtype) or dtype in (pl.Boolean, pl.Null)):
        raise OptionError(f"The confounder {name!r} must hold numbers or categories, but its type is {dtype}.")


def read_confounder(column: pl.Series, where: Where, repeats: int) -> Confounder:
    """Decide what the column holds, and read it. Each source row occurs `repeats` times."""
    name = column.name
    if is_text(column.dtype):
        text = column.alias("text").cast(pl.String)
        levels = _labels(text.unique()).drop_nulls().unique().sort()
        numeric = levels.cast(pl.Float64, strict=False).null_count() == 0
        if not numeric and len(dates := levels.filter(levels.str.contains(_DATE))) > len(levels) / 2:
            raise DataError(f"The confounder {name!r} holds dates, such as {examples(dates)}. {_INSTEAD_OF_DATE}")
        if not numeric and levels.str.contains(_NUMBER + r"\s*\D*$").sum() <= _MOST_NUMERIC_LEVELS:
            _check_levels(name, levels, len(column) // repeats)
            return as_categories(column, tuple(levels))
    confounder = as_numbers(column, where)
    _check_not_identifier(name, confounder.values[::repeats])
    return confounder


def as_numbers(column: pl.Series, where: Where) -> Confounder:
    column = column.cast(pl.Int8) if column.dtype == pl.Boolean else column
    exact = (column if column.dtype in (pl.Float32, pl.Int64) else numbers(column, where)).to_numpy()
    with np.errstate(over="ignore"):
        values = exact.astype(np.float32)
    values[np.isinf(values)] = np.nan
    return Confounder(column.name, values)


def as_categories(column: pl.Series, levels: tuple[str, ...]) -> Confounder:
    """Codes into `levels`. A category that is not among them gets the next code."""
    text = column.alias("text").cast(pl.String)
    spellings = text.unique().drop_nulls()
    places = {level: code for code, level in enumerate(levels)}
    codes = [None if label is None else places.get(label, len(levels)) for label in _labels(spellings)]
    coded = text.replace_strict(spellings, pl.Series(codes, dtype=pl.Float32), default=None, return_dtype=pl.Float32)
    return Confounder(column.name, coded.to_numpy(), levels)


def _labels(spellings: pl.Series) -> pl.Series:
    """Spellings that look the same are the same category. Letter case counts, as it does in the genotype Aa."""
    return tidy_text(spellings).str.replace_all(r"\s+", " ").str.normalize("NFC")


def _check_levels(name: str, levels: pl.Series, rows: int) -> None:
    if len(levels) > 20 and (len(levels) > rows / 2 or _ID_NAME.search(name)):
        raise DataError(_identifier(name, len(levels), examples(levels)))
    if len(levels) > MOST_LEVELS:
        raise DataError(
            f"The confounder {name!r} has {len(levels):,} categories, such as {examples(levels.head(3))}; the limit "
            f"is {MOST_LEVELS:,}. Merge rare categories. If it is an identifier, pass it as subject= instead."
        )


def _check_not_identifier(name: str, values: Array) -> None:
    """Whole numbers that are named like an identifier, or that count the rows."""
    some = distinct(values[:5000])
    if len(some) <= 20 or (some != some.round()).any():
        return
    counts_rows = len(some) == len(values[:5000]) >= 50 and np.nanmax(values) - np.nanmin(values) < 2 * len(values)
    if counts_rows or _ID_NAME.search(name):
        raise DataError(_identifier(name, len(np.unique(values)), examples(pl.Series(some[:3].astype(np.int64)))))


def _identifier(name: str, count: int, shown: str) -> str:
    return (
        f"The confounder {name!r} looks like an identifier: it has {count:,} different values, such as {shown}. "
        "Leave it out, and pass it as subject= if people have repeat visits, or as by= if it names sites."
    )
