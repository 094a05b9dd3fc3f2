"""Numbers, however a column holds them, and laboratory text as numbers. No advice may throw a result away."""

import math
import re
from collections.abc import Callable, Iterable, Mapping
from numbers import Real

import numpy as np
import polars as pl

from twocutoff_polars._errors import DataError, OptionError, as_list, check_choice
from twocutoff_polars._frame.labels import as_text, is_text, tidy_text
from twocutoff_polars._frame.privacy import HIDDEN, examples, is_date
from twocutoff_polars._runtime.arrays import Array, Integers
from twocutoff_polars._stats.sample import LARGEST

_SMALLEST = 1e-100  # the cube of a smaller spread would underflow
type Where = Callable[[pl.Series], str]  # names the groups of some row numbers, as " (at ...)"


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


def whole_numbers(column: pl.Series, dtype: type[pl.DataType] = pl.Int8) -> Integers:
    """Integers or booleans as integers, with -1 for null."""
    column = column if column.dtype == dtype else column.cast(dtype, strict=False)
    return (column.alias("whole").fill_null(-1) if column.null_count() else column).to_numpy()


def picked(column: pl.Series, rows: Integers) -> pl.Series:
    """`column.gather(rows)`, without the 0.3 ms that it takes to wake the query engine."""
    return column[pl.Series(rows).cast(pl.UInt32)]


_BEYOND = 1e-12  # of a limit: too little to show, and enough to survive the 15 digits of a CSV file
_PRINTED = 1e-6  # audit() shows a code to seven digits


class Parser:
    def __init__(self, missing: Iterable[object], values: Mapping[str, float] | None, decimal: str, censored: str):
        check_choice("decimal", decimal, (".", ","))
        check_choice("censored", censored, ("limit", "half", "null"))
        values = {} if values is None else values
        if not isinstance(values, Mapping) or not all(isinstance(value, Real) for value in values.values()):
            raise OptionError(f"values must give a number for each word, as in {{'<LOD': 0.01}}, got {values!r}.")
        codes = pl.Series([str(code).strip().lower() for code in as_list(missing)], dtype=pl.String)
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


_LOW = re.compile(r"(?i)^[<≤]|\b(bel(ow)?|under|less|undetect\w*|(not|non)[\W_]*detect\w*|b?l?lo[dq]|b[ld][ql]|bql)\b")
_HIGH = re.compile(r"(?i)^[>≥]|\b(above|over|greater|ulo[dq]|alq|aql|tntc)\b")
_NO_RESULT = re.compile(
    r"(?i)[-–—?]+|none|n\.a\.?|qns|tnp|.*\b(missing|unknown|pending|cancell?ed|error|failed|invalid|lost|rejected|refused"
    r"|clotted|h(a?e)mol\w+|insufficient|not (done|measured|tested|available|run)|no (sample|result|data))\b.*"
)
_CENSORED = re.compile(r"([<>]=?|[≤≥])\s*[-−]?[\d.,]*\d(e[-+]?\d+)?")
_WITH_COMMA = re.compile(r"[<>≤≥]?=?\s*[-−]?[\d.]*\d,[\d.,]*\d")
_THOUSANDS = re.compile(r"\D*[1-9]\d{0,2}(,\d{3})+(\.\d*)?")
_MOST_WORDS = 8


def not_numbers(column: pl.Series, bad: pl.Series, good: pl.Series, place: str = "", decimal: str = ".") -> str:
    """The message for a column of which `bad` could not be read, and `good` could."""
    shown = examples(bad, column if len(bad) > len(good) else None)
    if any(map(is_date, bad.head(1000))):
        return f"Column {column.name!r} has dates among its numbers{place}, as when a spreadsheet converts a cell."
    start = f"Column {column.name!r} has text that is not a number in {len(bad):,} row(s){place}: {shown}."
    if shown == HIDDEN and not bad.str.contains(_WITH_COMMA.pattern).any():
        return f"{start} If it is the right column, remove units and the like, or see pl.col(...).twocutoff.parse."
    texts = bad.unique(maintain_order=True).head(1000).to_list()
    commas = [text for text in texts if _WITH_COMMA.fullmatch(text)] if decimal == "." else []
    censored = [text for text in texts if _CENSORED.fullmatch(text)]
    points = [text for text in texts if decimal == "," and re.fullmatch(r"[<>≤≥=\s]*-?[\d.,]*\d", text)]
    words = [text for text in texts if text not in {*commas, *censored, *points}][:_MOST_WORDS]
    fixes = ['censored="limit"'] if censored else []
    fixes += ['decimal=","'] if commas else ['decimal="."'] if points else []
    notes = []
    if points or (commas and all(_THOUSANDS.fullmatch(text) for text in commas)):
        removal = f".str.replace_all({'.' if points else ','!r}, '', literal=True)"
        notes.append(f"If those marks separate thousands, remove them instead, with {removal}.")
    no_result = [word for word in words if _NO_RESULT.fullmatch(word)]
    if results := [word for word in words if word not in no_result]:
        fixes.append("values={" + ", ".join(f"{word!r}: {_value_for(word, good)}" for word in results) + "}")
        notes.append(
            "Keep every word that is a result: one beyond the assay's limit needs a value beyond all others, and "
            "grades need numbers in their order. Remove any units first. A word for no result is a missing code."
        )
    if no_result:
        fixes.append(f"missing={no_result}")
        notes.append("List a word in missing= only if it means that there is no result; otherwise put it in values=.")
    advice = f"Say how to read it, for example with pl.col({column.name!r}).twocutoff.parse({', '.join(fixes)})."
    return " ".join([start, advice, *notes])


def _value_for(word: str, good: pl.Series) -> str:
    """The number to suggest for a word that may be a result, or dots for the user to fill in."""
    measured = good.filter(good.is_finite()).to_numpy()
    if not len(measured):
        return "..."
    lowest, highest = float(measured.min()), float(measured.max())
    if _LOW.search(word):
        return f"{lowest / 2 if lowest > 0 else 2 * lowest - 1:.3g}"
    if _HIGH.search(word):
        return f"{2 * highest if highest > 0 else 1:.3g}"
    return "..."
