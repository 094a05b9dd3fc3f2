"""Laboratory text as numbers, for `Expr.twocutoff.parse`."""

import math
from collections.abc import Iterable, Mapping
from numbers import Real

import polars as pl

from twocutoff_polars._errors import DataError, OptionError, check_choice
from twocutoff_polars._frame.advice import not_numbers
from twocutoff_polars._frame.labels import as_text, is_text, tidy_text
from twocutoff_polars._frame.numbers import numbers

_BEYOND = 1e-12  # of a limit: too little to show, and enough to survive the 15 digits of a CSV file
_PRINTED = 1e-6  # audit() shows a code to seven digits


class Parser:
    def __init__(self, missing: Iterable[object], values: Mapping[str, float] | None, decimal: str, censored: str):
        check_choice("decimal", decimal, (".", ","))
        check_choice("censored", censored, ("limit", "half", "null"))
        values = {} if values is None else values
        if not isinstance(values, Mapping) or not all(isinstance(value, Real) for value in values.values()):
            raise OptionError(f"values must give a number for each word, as in {{'<LOD': 0.01}}, got {values!r}.")
        listed = [missing] if isinstance(missing, str | int | float) else list(missing)
        codes = pl.Series([str(code).strip().lower() for code in listed], dtype=pl.String)
        self._decimal, self._censored = decimal, censored
        self._codes = codes.str.replace(decimal, ".", literal=True).cast(pl.Float64, strict=False).drop_nulls()
        self._words = dict.fromkeys(codes, math.nan) | {str(w).strip().lower(): float(v) for w, v in values.items()}

    def __call__(self, column: pl.Series) -> pl.Series:
        if not is_text(column.dtype):
            return self._without_codes(numbers(column).alias("number")).alias(column.name)
        text = as_text(column)
        # Most rows are plain numbers, and need no closer look.
        values = text.cast(pl.Float64, strict=False) if self._decimal == "." else text.clear(len(text)).cast(pl.Float64)
        rest = (values.is_null() & text.is_not_null()).arg_true()
        rows = self._read(tidy_text(text.gather(rest)))
        values = self._without_codes(values).scatter(rest, rows["value"]).fill_nan(None)
        if len(bad := rows.filter("bad")["text"]):
            raise DataError(not_numbers(column, bad, values.drop_nulls(), decimal=self._decimal))
        return values.alias(column.name)

    def _is_code(self, value: pl.Expr) -> pl.Expr:
        """The codes that Stata and SAS leave have too many digits to type."""
        matches = [
            (value / code - 1).abs() < _PRINTED if code and not 1e-20 < abs(code) < 1e20 else value == code
            for code in self._codes
        ]
        return pl.any_horizontal(pl.lit(False), *matches).fill_null(False)

    def _without_codes(self, values: pl.Series) -> pl.Series:
        return values.to_frame().select(pl.when(~self._is_code(pl.first())).then(pl.first()).fill_nan(None)).to_series()

    def _read(self, texts: pl.Series) -> pl.DataFrame:
        """The `text`, its `value`, and whether it is `bad`."""
        text = pl.col("text")
        below, above = text.str.contains("^[<≤]"), text.str.contains("^[>≥]")
        digits = text.str.replace(r"^([<>]=?|[≤≥])\s*", "").str.replace("−", "-", literal=True)
        if self._decimal == ",":  # a point could then be a thousands separator, so it is not read
            digits = pl.when(~digits.str.contains(".", literal=True)).then(digits.str.replace(",", ".", literal=True))
        number = digits.cast(pl.Float64, strict=False)
        step = pl.when(text.str.contains("^[<>][^=]")).then(_BEYOND * number.abs().replace(0, 1)).otherwise(0)
        value = pl.when(~below & ~above).then(pl.when(~self._is_code(number)).then(number))
        if self._censored != "null":
            lowered = number / 2 if self._censored == "half" else number - step
            value = value.when(below).then(lowered).otherwise(number + step)  # type: ignore[assignment]
        word = text.str.to_lowercase().replace_strict(self._words, default=None, return_dtype=pl.Float64)
        return texts.to_frame().with_columns(
            value=pl.coalesce(word, value), bad=text.is_not_null() & word.is_null() & number.is_null()
        )
