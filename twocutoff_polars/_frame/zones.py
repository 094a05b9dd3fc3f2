"""The zone rule, and the columns that hold its words. sql/macros.sql has its twin for DuckDB."""

import math
from collections.abc import Sequence
from numbers import Real

import numpy as np
import polars as pl

from twocutoff_polars._errors import DataError, OptionError, check_choice, listing
from twocutoff_polars._frame.numbers import examples, numbers, tidy_text, whole_numbers
from twocutoff_polars._rules.fixed import CLOSED
from twocutoff_polars._runtime.arrays import Array

ZONES = pl.Enum(["Negative", "Indeterminate", "Positive"])
DIRECTIONS = pl.Enum(["higher", "lower"])
SPLITS = pl.Enum(["train", "test"])
_ZONES_AND_NULL = pl.Series([*ZONES.categories, None], dtype=ZONES)


def zone_rule(value: Array, low: Array, high: Array, sign: Array, closed: str) -> Array:
    """Zones as 0, 1 or 2 in the order of ZONES, and -1 for none. `closed` names the ends that are in the gray zone."""
    below = value < low if closed in ("both", "left") else value <= low
    above = value > high if closed in ("both", "right") else value >= high
    # On a single cutoff with closed="none" a value is both below and above, and stays Indeterminate.
    side = (above.view(np.int8) - below.view(np.int8)) * sign.astype(np.int8, copy=False)
    known = np.isfinite(value) & (low <= high) & (sign != 0)
    return (side + 2) * known - 1


def zone_column(codes: Array) -> pl.Series:
    return _ZONES_AND_NULL.gather(codes.view(np.uint8) & 3)


def enum_codes(column: pl.Series, words: pl.Enum) -> Array:
    """Each row's place among the words, or -1 where it has none. Letter case and padding do not count."""
    name, column = column.name, column.alias("word")
    if column.dtype == words:
        return whole_numbers(column.to_physical())
    text = tidy_text(column)
    places = {word.lower(): place for place, word in enumerate(words.categories)}
    codes = text.str.to_lowercase().replace_strict(places, default=None, return_dtype=pl.Int8)
    if len(odd := text.filter(codes.is_null()).drop_nulls()):
        raise DataError(f"The column {name!r} must hold {listing(words.categories)}, but has {examples(odd)}.")
    return whole_numbers(codes)


def sign_codes(directions: pl.Series) -> Array:
    """+1 for higher, -1 for lower and 0 for null."""
    codes = enum_codes(directions, DIRECTIONS)
    return (1 - 2 * codes) * (codes >= 0)


def check_cutoffs(low: object, high: object) -> tuple[float, float]:
    if not all(isinstance(c, Real) and not isinstance(c, bool) and not math.isnan(c) for c in (low, high)):
        raise OptionError(f"c_L and c_H must both be numbers, got {low!r} and {high!r}.")
    first, second = float(str(low)), float(str(high))  # a float32 counts as the number that it prints as
    if first > second:
        raise OptionError(
            f"c_L ({low}) must not be above c_H ({high}). c_L is always the lower number; for a marker that falls "
            'with disease, pass direction="lower".'
        )
    return first, second


def zone_expression(
    value: pl.Expr, low: float | str | pl.Expr, high: float | str | pl.Expr, direction: str | pl.Expr, closed: str
) -> pl.Expr:
    """The zone rule on any numeric expression."""
    check_choice("closed", closed, CLOSED)
    if not isinstance(direction, pl.Expr):
        check_choice("direction", direction, DIRECTIONS.categories.to_list())
        direction = pl.lit(direction, DIRECTIONS)
    if not isinstance(low, str | pl.Expr) and not isinstance(high, str | pl.Expr):
        check_cutoffs(low, high)
    ends = [
        end if isinstance(end, pl.Expr) else pl.col(end) if isinstance(end, str) else pl.lit(check_cutoffs(end, end)[0])
        for end in (low, high)
    ]

    def zones(columns: Sequence[pl.Series]) -> pl.Series:
        values, lows, highs = (numbers(column).to_numpy() for column in columns[:3])
        signs = sign_codes(columns[3])
        return zone_column(zone_rule(values, lows, highs, signs, closed)).alias(columns[0].name)

    return pl.map_batches([value, *ends, direction], zones, return_dtype=ZONES, is_elementwise=True)
