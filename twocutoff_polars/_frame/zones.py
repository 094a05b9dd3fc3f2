"""The zone rule, and the columns that hold its words. sql/macros.sql has its twin for DuckDB."""

import math
from collections.abc import Sequence
from numbers import Real

import numpy as np
import polars as pl

from twocutoff_polars._errors import DataError, OptionError, check_choice, listing
from twocutoff_polars._frame.labels import as_text, tidy_text
from twocutoff_polars._frame.numbers import numbers, picked, whole_numbers
from twocutoff_polars._frame.privacy import examples
from twocutoff_polars._rules.fixed import CLOSED
from twocutoff_polars._runtime.arrays import Floats, Integers, Mask
from twocutoff_polars._stats.proportions import GRAY


class Words:
    """A few words, as an Enum column and as codes from 0, with -1 for null."""

    def __init__(self, *words: str) -> None:
        self.words, self.dtype = words, pl.Enum(words)
        self._all = pl.Series([*words, None], dtype=self.dtype)
        self._each = [self._all.slice(place, 1) for place in range(len(words))]

    def column(self, codes: Integers | Mask) -> pl.Series:
        return picked(self._all, np.minimum(codes.view(np.uint8), len(self.words)))

    def codes(self, column: pl.Series) -> Integers:
        """Letter case and padding do not count."""
        if column.dtype != self.dtype:
            column = self._from_text(column)
        codes = whole_numbers(column != self._each[0])  # comparing is quicker than waking the query engine
        for place, word in enumerate(self._each[2:], 1):
            codes = codes + np.int8(place) * (whole_numbers(column == word) > 0)
        return codes

    def _from_text(self, column: pl.Series) -> pl.Series:
        exact = as_text(column).cast(self.dtype, strict=False)
        if exact.null_count() == column.null_count():  # as after a trip through Arrow or a file
            return exact
        text, spellings = tidy_text(column), {word.lower(): word for word in self.words}
        found = text.str.to_lowercase().replace_strict(spellings, default=None, return_dtype=self.dtype)
        if len(odd := text.filter(found.is_null()).drop_nulls()):
            raise DataError(
                f"The column {column.name!r} must hold {listing(self.words)}, but has {examples(odd, column)}."
            )
        return found


ZONES = Words("Negative", "Indeterminate", "Positive")
DIRECTIONS = Words("higher", "lower")
SPLITS = Words("train", "test")


def zone_rule(value: Floats, low: Floats, high: Floats, sign: Integers, closed: str) -> Integers:
    """Zones as 0, 1 or 2 in the order of ZONES, and -1 for none.

    `closed` names the ends that are in the gray zone. With "positive", a value on a cutoff goes toward Positive.
    """
    if closed == "positive":
        below, above = np.where(sign > 0, value < low, value <= low), np.where(sign > 0, value >= high, value > high)
    else:
        below = value < low if closed in ("both", "left") else value <= low
        above = value > high if closed in ("both", "right") else value >= high
    # On a single cutoff with closed="none" a value is both below and above, and stays Indeterminate.
    side = (above.view(np.int8) - below.view(np.int8)) * sign.astype(np.int8, copy=False)
    known = np.isfinite(value) & (low <= high) & (sign != 0)
    return np.asarray((side + 2) * known - 1)


def closed_ends(closed: str, rises: bool) -> str:
    """What `closed` comes to for a marker of one direction: "both", "left", "right" or "none"."""
    if closed == "positive":
        return "left" if rises else "right"
    return closed


def after_second_test(zone: Integers, of_second: Integers) -> Integers:
    """The final zones. The gray zone takes those of the second test, where it has one."""
    return np.where((zone == GRAY) & (of_second >= 0), of_second, zone)


def sign_codes(directions: pl.Series) -> Integers:
    """+1 for higher, -1 for lower and 0 for null."""
    codes = DIRECTIONS.codes(directions)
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
        check_choice("direction", direction, DIRECTIONS.words)
        direction = pl.lit(direction, DIRECTIONS.dtype)
    if not isinstance(low, str | pl.Expr) and not isinstance(high, str | pl.Expr):
        check_cutoffs(low, high)
    ends = [
        end if isinstance(end, pl.Expr) else pl.col(end) if isinstance(end, str) else pl.lit(check_cutoffs(end, end)[0])
        for end in (low, high)
    ]

    def zones(columns: Sequence[pl.Series]) -> pl.Series:
        values, lows, highs = (numbers(column).to_numpy() for column in columns[:3])
        signs = sign_codes(columns[3])
        return ZONES.column(zone_rule(values, lows, highs, signs, closed)).alias(columns[0].name)

    return pl.map_batches([value, *ends, direction], zones, return_dtype=ZONES.dtype, is_elementwise=True)
