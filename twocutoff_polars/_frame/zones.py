"""The zone rule. sql/macros.sql has its twin for DuckDB."""

import math
from collections.abc import Sequence
from numbers import Real

import numpy as np
import polars as pl

from twocutoff_polars._errors import OptionError, check_choice
from twocutoff_polars._frame.numbers import numbers, whole_numbers
from twocutoff_polars._numeric.backend import Array

ZONES = pl.Enum(["Negative", "Indeterminate", "Positive"])
DIRECTIONS = pl.Enum(["higher", "lower"])
CLOSED = ("both", "left", "right", "none")
_ZONES_AND_NULL = pl.Series([*ZONES.categories, None], dtype=ZONES)
_LOWER = pl.Series(["lower"], dtype=DIRECTIONS)


def zone_rule(value: Array, low: Array, high: Array, sign: Array, closed: str) -> Array:
    """Zones as 0, 1 or 2 in the order of ZONES, and -1 for none. `closed` names the ends that are in the gray zone."""
    below = value < low if closed in ("both", "left") else value <= low
    above = value > high if closed in ("both", "right") else value >= high
    # On a single cutoff with closed="none" a value is both below and above, and stays Indeterminate.
    side = (above.view(np.int8) - below.view(np.int8)) * sign.astype(np.int8, copy=False)
    known = np.isfinite(value) & (low <= high) & (sign != 0)
    return (side + 2) * known - 1


# These three index and compare, since `cat.to` and `to_physical` wake the query engine, at 0.3 ms a call.
def zone_column(codes: Array) -> pl.Series:
    zones = _ZONES_AND_NULL if codes.min(initial=0) < 0 else _ZONES_AND_NULL.head(3)
    return zones[pl.Series(codes.view(np.uint8) & 3).cast(pl.UInt32)]


def zone_codes(zones: pl.Series) -> Array:
    if len(zones) > 100_000:
        return whole_numbers(zones.to_physical())
    negative, positive = _ZONES_AND_NULL.slice(0, 1), _ZONES_AND_NULL.slice(2, 1)
    return whole_numbers(zones != negative) + (whole_numbers(zones == positive) > 0)


def sign_codes(directions: pl.Series) -> Array:
    """+1 for higher, -1 for lower and 0 for null."""
    codes = whole_numbers(directions.cast(DIRECTIONS) == _LOWER)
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
