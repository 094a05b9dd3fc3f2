"""What differs between the databases: names, literals, reading a value, and computing a column in steps."""

import math
import sqlite3
import unicodedata
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Sequence
from contextlib import closing
from functools import cache
from itertools import groupby, permutations
from typing import ClassVar

lazy from sqlglot import exp

from twocutoff_polars._errors import OptionError
from twocutoff_polars._sql.syntax import Branch, Sql, Step, bracketed, case, indented

_SOURCE = "source"  # what a query calls the table that it reads
_LONGEST_IN = 4  # DuckDB turns a longer IN into a join
_BLANKS = (*range(9, 14), 32, 133, 160, 5760, *range(8192, 8203), 8232, 8233, 8239, 8287, 12288)  # Unicode's
# What `labels.is_missing` takes for missing, and DuckDB's way to print a NaN whose sign is set.
_MISSING = "^(|n/?a|-?nan|null|<na>|[.][a-z_]?|#n/?[abdv]|#[^{}#]+[!?]|err:[0-9]+)$"
_NUMBER = "^[-+]?(([0-9]+[.]?[0-9]*|[.][0-9]+)(e[-+]?[0-9]+)?|inf|infinity)$"
_OWN_LINE_BREAK = "\0"  # stands for a line break in a user's text until the query is laid out, so that none is indented

type _Swap = tuple[str, str]  # a text, and what replaces it


class Dialect(ABC):
    name: ClassVar[str]  # SQLGlot's too
    title: ClassVar[str]
    least: ClassVar[str] = "least"
    greatest: ClassVar[str] = "greatest"
    deepest_tree: ClassVar[int] = 30
    needs: ClassVar[str]  # what the query's comment says of the database
    bytewise: ClassVar[str] = '"C"'  # the collation under which only the same text is equal
    blanks: ClassVar[str]  # _BLANKS, for a pattern's brackets

    def identifier(self, name: str) -> Sql:
        return exp.to_identifier(_checked(name), quoted=True).sql(self.name).replace("\n", _OWN_LINE_BREAK)

    def text(self, value: str) -> Sql:
        return exp.Literal.string(_checked(value)).sql(self.name).replace("\n", _OWN_LINE_BREAK)

    def column(self, name: str) -> Sql:
        """With its table, or SQLite would take a column that is not there for text."""
        return f"{_SOURCE}.{self.identifier(name)}"

    def minus(self, value: Sql, amount: float) -> Sql:
        return f"({value} {'+' if amount < 0 else '-'} {self.number(abs(amount))})"

    def clipped(self, value: Sql, low: float, high: float) -> Sql:
        """Databases disagree on what this makes of a null."""
        return f"{self.least}({self.greatest}({value}, {self.number(low)}), {self.number(high)})"

    def as_text(self, column: Sql) -> Sql:
        """Free of the column's collation and the connection's."""
        return f"CAST({column} AS TEXT) COLLATE {self.bytewise}"

    def as_iso(self, column: Sql) -> Sql:
        """The same, with a date or a timestamp in the order of ISO 8601."""
        return self.as_text(column)

    def trimmed(self, text: Sql) -> Sql:
        return f"regexp_replace({text}, {self.text(f'^[{self.blanks}]+|[{self.blanks}]+$')}, '', 'g')"

    def tidied(self, text: Sql, labels: Collection[str]) -> Sql:
        """Trimmed text with single spaces. If it is one of the labels in another Unicode form, it is that label."""
        text = f"regexp_replace({text}, {self.text(f'[{self.blanks}]+')}, ' ', 'g')"
        return self.composed(text, labels)

    def composed(self, text: Sql, labels: Collection[str]) -> Sql:
        for old, new in _composing_swaps(labels):
            text = f"replace({text}, {self.text(old)}, {self.text(new)})"
        return text

    def is_missing(self, word: Sql) -> Sql:
        """A word is text, trimmed and in lower case."""
        return f"{word} ~ {self.text(_MISSING.format(self.blanks))}"

    def is_number(self, word: Sql) -> Sql:
        return f"{word} ~ '{_NUMBER}'"

    def is_among(self, value: Sql, choices: Sequence[Sql]) -> Sql:
        return f"{value} = {choices[0]}" if len(choices) == 1 else f"{value} IN ({', '.join(choices)})"

    def comparable(self, value: Sql, marks: Iterable[float]) -> Sql:
        """The value, such that it equals a mark's literal whenever it is that mark."""
        return value

    def finished(self, query: Sql) -> Sql:
        return query.replace(_OWN_LINE_BREAK, "\n")

    @abstractmethod
    def number(self, value: float) -> Sql:
        """A literal of double precision."""

    @abstractmethod
    def is_typed(self, column: Sql) -> Sql:
        """Whether the value is held as a number, a logical, a date or a time, and so has no spelling of its own."""

    @abstractmethod
    def typed_numbers(self, column: Sql) -> list[Branch]:
        """For the types of number that need not go through text, or must not: the double that a value prints as."""

    @abstractmethod
    def stop(self, message: Sql) -> Sql:
        """In place of a number, an error that shows the message."""

    @abstractmethod
    def with_column(self, table: Sql, name: str, steps: Sequence[Step]) -> Sql:
        """A query for the table's columns, and the column `name` of the last step.

        It stops if the table has that column already, since a reader of the result could get the old one.
        """


class _DuckDB(Dialect):
    name = "duckdb"
    title = "DuckDB"
    needs = "DuckDB 1.1 or later."
    blanks = r"\t-\r\x85\pZ"

    def number(self, value: float) -> Sql:
        text = repr(float(value))
        if math.isinf(value):
            return f"'{text}'::DOUBLE"
        return text if "e" in text else f"{text}e0"  # without an exponent it would be a DECIMAL

    def composed(self, text: Sql, labels: Collection[str]) -> Sql:
        return f"nfc_normalize({text})"

    def is_typed(self, column: Sql) -> Sql:
        return f"NOT regexp_matches(typeof({column}), '^(VARCHAR|ENUM|BLOB|UUID)')"

    def typed_numbers(self, column: Sql) -> list[Branch]:
        return [(f"typeof({column}) ~ 'DOUBLE|BOOLEAN|U?(.*INT|INTEGER)'", f"CAST({column} AS DOUBLE)")]

    def stop(self, message: Sql) -> Sql:
        return f"error({message})"

    def is_among(self, value: Sql, choices: Sequence[Sql]) -> Sql:
        """DuckDB turns each long IN into a join, and trees may have thousands."""
        if len(choices) <= _LONGEST_IN:
            return super().is_among(value, choices)
        halves = choices[: len(choices) // 2], choices[len(choices) // 2 :]
        return f"({' OR '.join(self.is_among(value, half) for half in halves)})"

    def with_column(self, table: Sql, name: str, steps: Sequence[Step]) -> Sql:
        """Whole columns pass through the steps. Each row travels as one struct, so its names clash with none."""
        first = _select(steps[0], f"struct_pack(*COLUMNS({_SOURCE}.*)) AS whole_row") + f"\nFROM {table} AS {_SOURCE}"
        # DuckDB 1.1 copies every step into a filter on the result, until its memory runs out. Unnesting a list of one
        # stops that, and unlike an offset it leaves the query its threads.
        result = f"SELECT whole_row, unnest([{name}]) AS result FROM {steps[-1].name}"
        last = f"SELECT unnest(struct_insert(whole_row, {name} := result))\nFROM ({result})"
        return f"{_chain(steps, first, '')}\n{last}"


class _RowByRow(Dialect):
    """A database that computes the column in a subquery for each row."""

    def with_column(self, table: Sql, name: str, steps: Sequence[Step]) -> Sql:
        # An offset keeps the database from merging the steps, which would repeat a formula wherever it is used.
        apart = "\nLIMIT 1 OFFSET 0"
        value = f"{_chain(steps, _select(steps[0]) + apart, apart)}\nSELECT {name} FROM {steps[-1].name}"
        return (
            f"SELECT {_SOURCE}.*, {bracketed(value)} AS {name}\n"
            f"FROM {table} AS {_SOURCE}, (SELECT NULL AS {name}) AS added\n"
            f'-- Always true, but "ambiguous" if the table has that column already\nWHERE {name} IS NULL'
        )


class _PostgreSQL(_RowByRow):
    name = "postgres"
    title = "PostgreSQL"
    needs = (
        "PostgreSQL 12 or later, and a database in UTF-8. Run SET jit = off first, or compiling the query may take "
        "far longer than running it. The results are the same."
    )
    blanks = r"\t-\r \u0085\u00a0\u1680\u2000-\u200a\u2028\u2029\u202f\u205f\u3000"

    def text(self, value: str) -> Sql:
        """A setting decides what a backslash means in plain quotes."""
        return "E" + super().text(value.replace("\\", "\\\\")) if "\\" in value else super().text(value)

    def number(self, value: float) -> Sql:
        return f"'{float(value)}'::float8" if math.isinf(value) else f"{float(value)}::float8"

    def as_iso(self, column: Sql) -> Sql:
        """A cast would follow DateStyle."""
        iso = f"to_json({column}) #>> ARRAY[]::text[]"
        return self.as_text(case([(_has_type(column, "date,timestamp"), iso)], f"{column}::text"))

    def is_typed(self, column: Sql) -> Sql:
        return _has_type(column, "int2,int4,int8,numeric,float4,float8,bool,date,time,timestamp,timestamptz,interval")

    def typed_numbers(self, column: Sql) -> list[Branch]:
        """A float's text has the digits that extra_float_digits allows, and a cast would not parse for a boolean.

        So the value goes through a record, whose type is checked only when it is read.
        """
        roundings = (f"to_char(v, '9.{'9' * decimals}EEEE')" for decimals in range(5, 9))
        printed = f"SELECT t::float8 FROM unnest(ARRAY[{', '.join(roundings)}]) AS t WHERE t::float4 = v LIMIT 1"
        single = case([("abs(v) < 1e38", f"({printed})")], "v")
        record = f"FROM unnest(ARRAY[ROW({column})]) AS typed"
        return [
            (_has_type(column, "int2,int4,int8"), f"{column}::text::float8"),
            (_has_type(column, "float8"), f"(SELECT v {record}(v float8))"),
            (_has_type(column, "float4"), bracketed(f"SELECT {single} {record}(v float4)")),
        ]

    def stop(self, message: Sql) -> Sql:
        return f"({message})::float8"


class _SQLite(_RowByRow):
    name = "sqlite"
    title = "SQLite"
    least = "min"
    greatest = "max"
    needs = "SQLite 3.38 or later, with its math functions."
    bytewise = "BINARY"
    blanks = f"char({', '.join(map(str, _BLANKS))})"
    deepest_tree = 8  # before release 3.46, its parser has a stack of 100

    def number(self, value: float) -> Sql:
        return repr(float(value)).replace("inf", "9e999")

    def trimmed(self, text: Sql) -> Sql:
        return f"trim({text}, {self.blanks})"

    def tidied(self, text: Sql, labels: Collection[str]) -> Sql:
        """It has no patterns, and its parser no room for a nest of replace(), so the swaps are rows."""
        swaps = [(f"char({blank})", "' '") for blank in _BLANKS]
        swaps += [("' '", "char(9, 10)"), ("char(10, 9)", "''"), ("char(9, 10)", "' '")]  # a run of spaces becomes one
        swaps += [(self.text(old), self.text(new)) for old, new in _composing_swaps(labels)]
        rows = ", ".join(f"({turn}, {old}, {new})" for turn, (old, new) in enumerate(swaps))
        return bracketed(
            f"WITH RECURSIVE tc_swaps(turn, was, becomes) AS (VALUES {rows}),\n"
            f"tc_swapped(turns, label) AS (SELECT 0, {text} UNION ALL\n"
            "  SELECT turns + 1, replace(label, was, becomes) FROM tc_swapped JOIN tc_swaps ON turn = turns)\n"
            f"SELECT label FROM tc_swapped WHERE turns = {len(swaps)}"
        )

    def is_missing(self, word: Sql) -> Sql:
        forms = [
            "w IN ('', 'na', 'n/a', 'nan', '-nan', 'null', '<na>', '.') OR w GLOB '.[a-z_]'",
            "w GLOB '#n[abdv]' OR w GLOB '#n/[abdv]' OR w GLOB 'err:?*' AND w NOT GLOB 'err:*[^0-9]*'",
            f"w GLOB '#?*[!?]' AND w NOT GLOB '#*[#' || {self.blanks} || ']*'",
        ]
        return bracketed("SELECT " + "\nOR ".join(forms) + f"\nFROM (SELECT {word} AS w)")

    def is_number(self, word: Sql) -> Sql:
        """A cast alone would read ">90" as 0."""
        return f"CAST({word} AS REAL) = {word}"

    def is_typed(self, column: Sql) -> Sql:
        return f"typeof({column}) IN ('real', 'integer')"

    def typed_numbers(self, column: Sql) -> list[Branch]:
        return [(self.is_typed(column), f"CAST({column} AS REAL)")]

    def stop(self, message: Sql) -> Sql:
        """SQLite cannot raise an error, but a bad JSON path does, and is shown."""
        return f"json_extract('0', {message})"

    def comparable(self, value: Sql, marks: Iterable[float]) -> Sql:
        """SQLite reads about one long decimal in 5,000 as the double next to the one that other programs store."""
        branches = []
        with closing(sqlite3.connect(":memory:")) as connection:
            for mark in sorted(set(marks)):
                if connection.execute(f"SELECT {self.number(mark)}").fetchone() != (mark,):
                    fraction, exponent = math.frexp(mark)
                    exact = f"{int(fraction * 2**53)} * power(2, {exponent - 53})"
                    branches.append((f"{value} = {exact}", self.number(mark)))
        return case(branches, value)


DIALECTS: dict[str, Dialect] = {dialect.name: dialect for dialect in (_DuckDB(), _SQLite(), _PostgreSQL())}


def _checked(text: str) -> str:
    if _OWN_LINE_BREAK in text:
        raise OptionError(f"SQL cannot hold the character NUL, which is in {text!r}. Remove it.")
    return text


def _has_type(column: Sql, types: str) -> Sql:
    return f"pg_typeof({column}) = ANY ('{{{types}}}'::regtype[])"


def _select(step: Step, *carried: Sql) -> Sql:
    columns = [*carried, *(f"{value} AS {name}" for name, value in step.columns.items())]
    return f"-- {step.purpose}\nSELECT\n" + indented(",\n".join(columns))


def _chain(steps: Sequence[Step], first: Sql, ending: Sql) -> Sql:
    """The steps as common table expressions, given the query of the first."""
    later = (f"{_select(step, '*')}\nFROM {steps[place].name}{ending}" for place, step in enumerate(steps[1:]))
    queries = zip(steps, [first, *later], strict=True)
    return "WITH " + ", ".join(f"{step.name} AS {bracketed(query)}" for step, query in queries)


def _composing_swaps(labels: Collection[str]) -> list[_Swap]:
    """Unicode's normal form NFC by plain replacements, for a database that has no function for it.

    Made in order, they turn every Unicode form of one of the labels into that label, which is composed.
    """
    wholes = {unicodedata.normalize("NFD", label): label for label in labels}
    used = set("".join(wholes))
    apart = [(letter, parts) for letter, parts in _decompositions() if used.issuperset(parts)]
    weight = unicodedata.combining
    runs = {"".join(run) for text in wholes for is_mark, run in groupby(text, lambda c: weight(c) > 0) if is_mark}
    pairs = sorted({(a + b, b + a) for run in runs for a, b in permutations(run, 2) if weight(a) > weight(b)})
    in_order = pairs * (max(map(len, runs), default=1) - 1)  # a bubble sort of the accents on one letter
    together = sorted((swap for swap in wholes.items() if swap[0] != swap[1]), key=lambda swap: -len(swap[0]))
    return [*apart, *in_order, *together]


@cache
def _decompositions() -> list[_Swap]:
    letters = map(chr, range(0x30000))  # no later plane has any
    return [(letter, parts) for letter in letters if (parts := unicodedata.normalize("NFD", letter)) != letter]
