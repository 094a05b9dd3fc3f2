"""Numbers, however a column holds them."""

from collections.abc import Callable, Iterable
from typing import TypeAlias

import polars as pl

from twocutoff_polars._errors import DataError, OptionError, check_choice, listing
from twocutoff_polars._runtime.arrays import Array

MISSING_TEXT = ["", "na", "n/a", ".", "nan", "null"]
Where: TypeAlias = Callable[[pl.Series], str]  # names the groups of some row numbers, as " (at ...)"


def nowhere(_: pl.Series) -> str:
    return ""


def is_text(dtype: pl.DataType) -> bool:
    return isinstance(dtype, pl.String | pl.Categorical | pl.Enum)


def check_numeric_type(name: str, dtype: pl.DataType) -> None:
    if not (dtype.is_numeric() or is_text(dtype) or dtype == pl.Null):
        raise OptionError(f"Column {name!r} must hold numbers, but its type is {dtype}.")


def tidy_text(column: pl.Series) -> pl.Series:
    """Text without its padding, and null where it spells a missing value."""
    text = pl.first().cast(pl.String).str.strip_chars()
    missing = (text.str.len_bytes() < 5) & text.str.to_lowercase().is_in(MISSING_TEXT)
    return column.alias("text").to_frame().select(pl.when(~missing).then(text)).to_series()


def examples(values: pl.Series) -> str:
    distinct = values.unique(maintain_order=True)
    return listing(map(repr, distinct.head(5).to_list()), total=len(distinct))


def numbers(column: pl.Series, where: Where = nowhere) -> pl.Series:
    """The column as Float64. NaN and infinities pass through."""
    if column.dtype == pl.Float64:
        return column
    name, column = column.name, column.alias("number")
    check_numeric_type(name, column.dtype)
    if column.dtype.is_integer() or column.dtype == pl.Null:
        return column.cast(pl.Float64)
    # Through text, so that a Float32 or Decimal that prints as 0.223 becomes the double 0.223.
    text = column.cast(pl.String)
    values = text.cast(pl.Float64, strict=False)
    if values.null_count() == text.null_count():
        return values
    rows = (values.is_null() & text.is_not_null()).arg_true()
    tidy = tidy_text(text.gather(rows))
    values = values.scatter(rows, tidy.cast(pl.Float64, strict=False))
    if len(bad := rows.filter(values.gather(rows).is_null() & tidy.is_not_null())):
        raise DataError(_not_numbers(name, text.gather(bad), where(bad)))
    return values


def whole_numbers(column: pl.Series, dtype: type[pl.DataType] = pl.Int8) -> Array:
    """Integers or booleans as integers, with -1 for null."""
    column = column if column.dtype == dtype else column.cast(dtype, strict=False)
    return (column.alias("whole").fill_null(-1) if column.null_count() else column).to_numpy()


def picked(column: pl.Series, rows: Array) -> pl.Series:
    """`column.gather(rows)`, without the 0.3 ms that it takes to wake the query engine."""
    return column[pl.Series(rows).cast(pl.UInt32)]


def _not_numbers(name: str, values: pl.Series, place: str) -> str:
    fixes, caution = [], ""
    if values.str.contains(r"^\s*[<>≤≥]").any():
        fixes.append('censored="limit"')
    commas = values.filter(values.str.contains(r"\d,\d"))
    if len(commas) and commas.str.contains(r"^\D*[1-9]\d{0,2}(,\d{3})+(\.\d*)?\s*$").all():
        caution = " If those commas separate thousands, remove them instead, with .str.replace_all(',', '')."
    if len(commas):
        fixes.append('decimal=","')
    if len(words := values.filter(~values.str.contains(r"\d"))) or not fixes:
        fixes.append(f"missing={(words if len(words) else values).unique(maintain_order=True).head(3).to_list()}")
    return (
        f"Column {name!r} has text that is not a number in {len(values):,} row(s){place}: {examples(values)}. "
        f"Say how to read it, for example with pl.col({name!r}).twocutoff.parse({', '.join(fixes)}).{caution}"
    )


def parser(missing: Iterable[object], decimal: str, censored: str) -> Callable[[pl.Series], pl.Series]:
    """A function from laboratory text to Float64, for `Expr.twocutoff.parse`."""
    check_choice("decimal", decimal, (".", ","))
    check_choice("censored", censored, ("limit", "half", "null"))
    listed = [missing] if isinstance(missing, str | int | float) else missing
    codes = pl.Series([str(code).strip().lower() for code in listed], dtype=pl.String)
    code_values = codes.str.replace(decimal, ".", literal=True).cast(pl.Float64, strict=False).drop_nulls()

    def parse(column: pl.Series) -> pl.Series:
        if not is_text(column.dtype):
            values = _without(numbers(column).alias("number"), code_values)
        elif decimal == ",":
            values = _parse_text(column, codes, code_values, decimal, censored)
        else:  # most rows are plain numbers, and need no closer look
            text = column.alias("text").cast(pl.String)
            values = text.cast(pl.Float64, strict=False)
            rest = (values.is_null() & text.is_not_null()).arg_true()
            parsed = _parse_text(text.gather(rest).alias(column.name), codes, code_values, decimal, censored)
            values = _without(values, code_values).scatter(rest, parsed)
        return values.fill_nan(None).alias(column.name)

    return parse


def _without(values: pl.Series, codes: pl.Series) -> pl.Series:
    return values.set(values.is_in(codes.implode()).fill_null(False), None)


def _parse_text(column: pl.Series, codes: pl.Series, code_values: pl.Series, decimal: str, censored: str) -> pl.Series:
    text = pl.col("text")
    below, above = text.str.contains("^[<≤]"), text.str.contains("^[>≥]")
    digits = text.str.replace(r"^([<>]=?|[≤≥])\s*", "").str.replace("−", "-", literal=True)
    if decimal == ",":  # a point could then be a thousands separator, so it is not read
        digits = pl.when(~digits.str.contains(".", literal=True)).then(digits.str.replace(",", ".", literal=True))
    value = digits.cast(pl.Float64, strict=False)
    coded = text.str.to_lowercase().is_in(codes.implode()) | (value.is_in(code_values.implode()) & ~below & ~above)
    coded = coded.fill_null(False)
    read = {
        "limit": value,
        "half": pl.when(below).then(value / 2).otherwise(value),
        "null": pl.when(~below & ~above).then(value),
    }[censored]
    rows = tidy_text(column).to_frame().with_columns(value=pl.when(~coded).then(read), bad=value.is_null() & ~coded)
    if len(bad := rows.filter(pl.col("bad") & text.is_not_null())["text"]):
        raise DataError(
            f"Column {column.name!r} has text that cannot be read with decimal={decimal!r}: {examples(bad)}. "
            "List it in missing=[...], change decimal=, or remove units and thousands separators first."
        )
    return rows["value"]
