"""Reading the user's Parquet or CSV file, and writing CSV that is safe to open in a spreadsheet."""

import glob
import re
from argparse import Namespace
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import duckdb
import polars as pl
import polars.selectors as cs

from twocutoff_polars._errors import DataError, OptionError
from twocutoff_polars._frame.columns import find_column
from twocutoff_polars._frame.confounders import MOST_NUMERIC_LEVELS
from twocutoff_polars._frame.labels import as_text, is_text, name_text, tidy_text
from twocutoff_polars._frame.numbers import Parser

# DuckDB finds the separator. Left to find quotes, comments and the header as well, it can drop rows silently.
# And if a blank were null, it would let a row have a cell too many.
_READ = """
    FROM read_csv(
        ?, encoding = ?, skip = ?, header = false, all_varchar = true, quote = '"', escape = '"', comment = '',
        nullstr = chr(1), null_padding = true, parallel = false, hive_partitioning = false {}
    )"""
_SEPARATORS = ",;\t|"
_NUMBER = r"(?i)^[<>≤≥]?=?\s*[-+−]?[\d.,]*\d(e[-+]?\d+)?$"
_THOUSANDS = r"^\D*[1-9]\d{0,2}[.,]\d{3}$"
# In some countries, a spreadsheet starts a cell at each semicolon, or takes the full-width signs too.
_FORMULA = r'(^|[;\t\r\n])([\s"]*[-=+@\uff0d\uff1d\uff0b\uff20])'


def read_table(options: Namespace, wanted: Sequence[str]) -> pl.DataFrame:
    """The file's rows. Those of a CSV file stay text, so that 007 keeps its zeros and no type is guessed."""
    path: Path = options.data
    if not path.is_file():
        raise OptionError(f"There is no file {path}.")
    if path.suffix.lower() in (".parquet", ".pq"):
        rows = read_parquet(path)
    elif path.suffix.lower() in (".xlsx", ".xls", ".ods"):
        raise OptionError(f"{path} is a workbook. Save the sheet as CSV UTF-8.")
    else:
        rows = _with_header(_cells(path, options), wanted, options.skip)
    if rows.is_empty():
        raise DataError(f"{path} has no rows of data.")
    return rows


def read_parquet(path: Path) -> pl.DataFrame:
    try:
        return pl.read_parquet(path.absolute(), glob=False, hive_partitioning=False)
    except pl.exceptions.PolarsError as error:
        raise DataError(f"{path} cannot be read as Parquet ({error}).") from error


def _cells(path: Path, options: Namespace) -> pl.DataFrame:
    """Every cell as text. Only those that a short line lacks are null."""
    if options.skip < 0:
        raise OptionError("--skip takes a number of lines, 0 or more.")
    query = _READ.format(", sep = ?" if options.separator else "")
    values = [glob.escape(str(path.absolute())), options.encoding, options.skip, *filter(None, [options.separator])]
    try:
        with duckdb.connect() as connection:
            cells: pl.DataFrame = connection.sql(query, params=values).pl()
    except duckdb.Error as error:
        raise DataError(f"{path} cannot be read as CSV. {_cause(str(error), options.encoding)}") from error
    return cells


def _cause(error: str, encoding: str) -> str:
    """DuckDB's own message runs over many lines, and shows a patient's row."""
    line = re.search(r"Error on Line: (\d+)", error)
    if re.search("(?i)unicode|encoded", error):
        return f"It is not {encoding} text. Save it as CSV UTF-8, or pass --encoding: latin-1, utf-16 or utf-8."
    if line:
        return f"Line {line[1]} has more or fewer cells than the header, an unclosed quote, or another line ending."
    if "sniff" in error.lower():
        return (
            "Its lines differ in their number of cells or in their line endings, or a quote is not closed. "
            "If a title stands above the header, pass --skip with its number of lines."
        )
    return error.splitlines()[0]


def _with_header(cells: pl.DataFrame, wanted: Sequence[str], skipped: int) -> pl.DataFrame:
    """Without blank rows, and with the first of the others as the names."""
    _check_quotes(cells)
    cells = cells.select(pl.all().str.strip_chars())
    filled = cells.select(pl.any_horizontal(pl.all().fill_null("") != "")).to_series()
    if not filled.any():
        return cells.clear()
    names = [name or f"Unnamed: {place}" for place, name in enumerate(cells.filter(filled).row(0))]
    needed = set(map(name_text, wanted))
    if cells.width > 1 or needed != {name_text(names[0])}:
        _check_even(_widths(cells).set(~filled, None), skipped)
    for name, count in Counter(names).items():
        if count > 1 and name_text(name) in needed:
            raise DataError(f"The file has {count} columns named {name!r}. Rename or remove all but one.")
    rows = cells.filter(filled)[1:].select(pl.all().replace("", None))
    rows.columns = [f"{name}: {place}" if name in names[:place] else name for place, name in enumerate(names)]
    return rows


def _widths(cells: pl.DataFrame) -> pl.Series:
    """Each line's number of cells. Where some have more than the first, DuckDB gives the lines whole."""
    if cells.width > 1:
        return cells.select(pl.sum_horizontal(pl.all().is_not_null())).to_series()
    bare = cells.to_series().str.replace_all('"[^"]*"', "")
    return max((bare.str.count_matches(mark, literal=True) + 1 for mark in _SEPARATORS), key=pl.Series.sum)


def _check_even(widths: pl.Series, skipped: int) -> None:
    usual = widths.drop_nulls().mode().sort()[-1]
    if len(odd := (widths != usual).arg_true()):
        title = " If it is part of a title, pass --skip with the number of lines above the header."
        raise DataError(
            f"Line {skipped + odd[0] + 1} of the file, not counting blank ones, has {widths[odd[0]]} cell(s) where "
            f"most have {usual}. Look for a note, a stray separator or an unclosed quote.{title if odd[0] < 20 else ''}"
        )


def _check_quotes(cells: pl.DataFrame) -> None:
    """Two stray quotes in a column, such as ditto marks, make one cell of all the rows between them."""
    for column in cells:
        long = column.filter(column.str.contains(r"[\r\n]"))
        expected = long.str.count_matches(r"\r\n?|\n") * (cells.width - 1)
        if any((long.str.count_matches(mark, literal=True) == expected).any() for mark in _SEPARATORS):
            raise DataError(
                f'A cell of the column {str(column[0])[:40]!r} holds whole rows. Remove the stray quotes (").'
            )


@dataclass(frozen=True)
class Coding:
    """What the laboratory's words mean, by column. A rule remembers it, so that new results are read as the study."""

    censored: str | None = None
    missing: dict[str, list[str]] = field(default_factory=dict)
    values: dict[str, dict[str, float]] = field(default_factory=dict)

    def with_options(self, options: Namespace, rows: pl.DataFrame) -> Coding:
        missing, values = dict(self.missing), dict(self.values)
        for column, *words in options.missing:
            if not words:
                raise OptionError("--missing takes a column and then its words, as in --missing ptau217 QNS -1.")
            name = name_text(find_column("--missing", column, rows))
            missing[name] = [*missing.get(name, []), *words]
        for column, word, number in options.value:
            name = name_text(find_column("--value", column, rows))
            if not re.fullmatch(r"-?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?", number) or re.fullmatch(r"-?[\d.,]+", word.strip()):
                raise OptionError(f"--value takes a column, a word and a number, got {word!r} and {number!r}.")
            values[name] = values.get(name, {}) | {word: float(number)}
        return replace(self, censored=options.censored or self.censored, missing=missing, values=values)

    def applied(
        self, rows: pl.DataFrame, numeric: Sequence[str], confounders: Sequence[str], decimal: str | None
    ) -> pl.DataFrame:
        """With the numeric columns, and those confounders that hold numbers, as numbers."""
        numbers, either = set(map(name_text, numeric)), set(map(name_text, confounders))
        columns = []
        for column in rows:
            name = name_text(column.name)
            words, values = self.missing.get(name, []), self.values.get(name, {})
            if words and not column.dtype.is_numeric():
                listed = as_text(column).str.strip_chars().str.to_lowercase().is_in([w.strip().lower() for w in words])
                column = column.clone().scatter(listed.arg_true(), None)
            if column.dtype.is_numeric():
                column = Parser(words, {}, ".", "limit")(column) if words else column
            elif is_text(column.dtype) and (values or name in numbers or (name in either and _holds_numbers(column))):
                column = Parser(words, values, decimal or _decimal_mark(column), self.censored or "limit")(column)
            columns.append(column)
        return pl.DataFrame(columns)


def _holds_numbers(column: pl.Series) -> bool:
    """Grades such as 1, 2 and >2 are categories."""
    texts = tidy_text(column).drop_nulls().unique()
    is_number = texts.str.contains(_NUMBER)
    return is_number.sum() > MOST_NUMERIC_LEVELS or (is_number & ~texts.str.contains("^[<>≤≥]")).all()


def _decimal_mark(column: pl.Series) -> str:
    """A comma only if some value, such as 0,31, allows nothing else. `Parser` refuses the other mark."""
    texts = tidy_text(column).drop_nulls().unique()
    texts = texts.filter(texts.str.contains(_NUMBER))
    commas, points = (texts.filter(texts.str.contains(mark, literal=True)) for mark in ",.")
    if len(points) and points.str.contains(_THOUSANDS).all() and texts.str.contains(r"^[1-9]\d\d$").any():
        raise DataError(
            f"In the column {column.name!r}, the point of {points.min()!r} may separate thousands, since other values "
            "are whole hundreds. If so, remove those points from the file. If not, pass --decimal '.'"
        )
    return "," if points.is_empty() and not commas.str.contains(r"^\D*[1-9]\d{0,2}(,\d{3})+$").all() else "."


def write_csv(rows: pl.DataFrame, path: Path) -> None:
    """With an apostrophe before text that a spreadsheet would run as a formula, and a BOM, by which it knows UTF-8."""
    names = pl.DataFrame([rows.columns], orient="row").select(_inert(pl.all()))
    rows = rows.select(pl.nth(place).alias(str(place)) for place in range(rows.width))
    with path.open("wb") as file:
        names.write_csv(file, include_header=False, include_bom=True)
        text = (cs.string(include_categorical=True) | cs.enum() | cs.binary()).cast(pl.String)
        rows.with_columns(_inert(text)).write_csv(file, include_header=False)


def _inert(text: pl.Expr) -> pl.Expr:
    return pl.when(text.str.contains(r"^-[\d.,]*$")).then(text).otherwise(text.str.replace_all(_FORMULA, "${1}'${2}"))
