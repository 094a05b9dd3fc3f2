"""Reading a confounder as numbers or as categories, and refusing what is neither."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl

from twocutoff_polars._errors import DataError, OptionError
from twocutoff_polars._frame.labels import LOGICALS, as_text, is_text, same_labels, tidy_text
from twocutoff_polars._frame.numbers import Where, measurements, numbers
from twocutoff_polars._frame.privacy import FEW, holds_dates, named_like_identifier, one_for_each_person
from twocutoff_polars._runtime.arrays import Array
from twocutoff_polars._stats.values import distinct

MOST_LEVELS = 1000
MOST_CONFOUNDERS = 300  # the base margin's time grows with the cube of their number
MOST_NUMERIC_LEVELS = 10  # text with more numbers than this among its values is a numeric column with errors
_NUMBER = r"^[<>≤≥]?=?\s*[-+−]?[\d.,]*\d"
_INSTEAD_OF_DATE = "Use a number derived from it, such as the age at the visit or the year."


@dataclass(frozen=True)
class Confounder:
    name: str
    values: Array  # float32, NaN where missing
    levels: tuple[str, ...] | None = None  # for categories, the label of each code, as the rows spell it
    exact: Array | None = None  # for numbers, the values before they were narrowed


def check_confounder_type(name: str, dtype: pl.DataType) -> None:
    if dtype.is_temporal():
        raise OptionError(f"The confounder {name!r} is a date or a time ({dtype}). {_INSTEAD_OF_DATE}")
    if not (dtype.is_numeric() or is_text(dtype) or dtype in (pl.Boolean, pl.Null)):
        raise OptionError(f"The confounder {name!r} must hold numbers or categories, but its type is {dtype}.")


def read_confounder(column: pl.Series, where: Where, repeats: int) -> Confounder:
    """Decide what the column holds, and read it. Each source row occurs `repeats` times."""
    name = column.name
    if is_text(column.dtype):
        spellings = tidy_text(as_text(column).unique()).drop_nulls().sort()
        levels = _labels(spellings).unique().sort()
        if _logicals_as_digits(levels).cast(pl.Float64, strict=False).null_count():
            if holds_dates(levels):
                raise DataError(f"The confounder {name!r} holds dates. {_INSTEAD_OF_DATE}")
            if levels.str.contains(_NUMBER + r"\s*\D*$").sum() <= MOST_NUMERIC_LEVELS:
                _check_levels(name, len(levels), len(column) // repeats)
                spelt = dict(zip(_labels(spellings), spellings, strict=True)) | {own: own for own in spellings}
                return as_categories(column, tuple(spelt[level] for level in levels))
    confounder = as_numbers(column, where)
    _check_not_identifier(name, confounder.values[::repeats])
    return confounder


def in_own_order(confounder: Confounder, column: pl.Series) -> Confounder:
    """With an Enum's categories in its order. A model takes them sorted, so that the type cannot change a risk."""
    if confounder.levels is None or not isinstance(column.dtype, pl.Enum):
        return confounder
    places, ordered = places_of(confounder.levels), dict.fromkeys(_labels(column.dtype.categories))
    return as_categories(column, tuple(confounder.levels[places[label]] for label in ordered if label in places))


def as_numbers(column: pl.Series, where: Where) -> Confounder:
    if column.dtype == pl.Boolean:
        column = column.cast(pl.Int8)
    elif is_text(column.dtype):
        column = _logicals_as_digits(as_text(column)).alias(column.name)
    exact = (column if column.dtype in (pl.Float32, pl.Int64) else numbers(column, where)).to_numpy()
    exact = measurements(column.name, exact, where)
    return Confounder(column.name, exact.astype(np.float32), exact=exact)


def as_categories(column: pl.Series, levels: tuple[str, ...]) -> Confounder:
    """Codes into `levels`. A category that is not among them gets the next code."""
    text = as_text(column)
    spellings = text.unique().drop_nulls()
    places = places_of(levels)
    labels = same_labels(column.name, _labels(spellings).to_list(), places, typed=not is_text(column.dtype))
    codes = [
        places.get(spelling) if label is None else places.get(label, len(levels))
        for spelling, label in zip(spellings, labels, strict=True)
    ]
    coded = text.replace_strict(spellings, pl.Series(codes, dtype=pl.Float32), default=None, return_dtype=pl.Float32)
    return Confounder(column.name, coded.to_numpy(), levels)


def places_of(levels: Sequence[str]) -> dict[str, int]:
    """Each level's code, under the one spelling that all of its spellings are tidied to."""
    labels = _labels(pl.Series(levels, dtype=pl.String))
    return {label or level: code for code, (label, level) in enumerate(zip(labels, levels, strict=True))}


def _labels(spellings: pl.Series) -> pl.Series:
    """Spellings that look the same are the same category. Letter case counts, as it does in the genotype Aa."""
    return tidy_text(spellings).str.replace_all(r"\s+", " ").str.normalize("NFC")


def _logicals_as_digits(text: pl.Series) -> pl.Series:
    return text.str.strip_chars().str.to_lowercase().replace_strict(LOGICALS, default=text)


def _check_levels(name: str, levels: int, rows: int) -> None:
    if one_for_each_person(levels, rows) or (levels > FEW and named_like_identifier(name)):
        raise _identifier(name, levels)
    if levels > MOST_LEVELS:
        raise DataError(
            f"The confounder {name!r} has {levels:,} categories; the limit is {MOST_LEVELS:,}. Merge rare categories. "
            "If it is an identifier, pass it as subject= instead."
        )


def _check_not_identifier(name: str, values: Array) -> None:
    """Whole numbers that are named like an identifier, or that count the rows."""
    some = distinct(values[:5000])
    if len(some) <= FEW or (some != some.round()).any():
        return
    counts_rows = len(some) == len(values[:5000]) >= 50 and np.nanmax(values) - np.nanmin(values) < 2 * len(values)
    if counts_rows or named_like_identifier(name):
        raise _identifier(name, len(np.unique(values)))


def _identifier(name: str, count: int) -> DataError:
    return DataError(
        f"The confounder {name!r} looks like an identifier: it has {count:,} different values. Leave it out, and pass "
        "it as subject= if people have repeat visits, or as by= if it names sites. If it is neither, merge its rare "
        "categories."
    )
