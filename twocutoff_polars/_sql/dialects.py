"""What differs between the databases: names, literals, reading a number, and computing a column in steps."""

import math
import sqlite3
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from contextlib import closing
from typing import ClassVar

from twocutoff_polars._errors import OptionError
from twocutoff_polars._sql.syntax import Sql, Step, bracketed, case, indented

SOURCE = "source"  # what a query calls the table that it reads
_LONGEST_IN = 4
_OWN_LINE_BREAK = "\0"  # stands for a line break in a user's text until the query is laid out, so that none is indented


class Dialect(ABC):
    name: ClassVar[str]  # SQLGlot's too
    title: ClassVar[str]
    least: ClassVar[str] = "least"
    greatest: ClassVar[str] = "greatest"
    character: ClassVar[str] = "chr"
    deepest_tree: ClassVar[int] = 30

    def identifier(self, name: str) -> Sql:
        from sqlglot import exp

        return exp.to_identifier(_checked(name), quoted=True).sql(self.name).replace("\n", _OWN_LINE_BREAK)

    def text(self, value: str) -> Sql:
        from sqlglot import exp

        return exp.Literal.string(_checked(value)).sql(self.name).replace("\n", _OWN_LINE_BREAK)

    def column(self, name: str) -> Sql:
        """With its table, or SQLite would take a column that is not there for text."""
        return f"{SOURCE}.{self.identifier(name)}"

    def minus(self, value: Sql, amount: float) -> Sql:
        return f"({value} {'+' if amount < 0 else '-'} {self.number(abs(amount))})"

    def clipped(self, value: Sql, low: float, high: float) -> Sql:
        """Databases disagree on what this makes of a null."""
        return f"{self.least}({self.greatest}({value}, {self.number(low)}), {self.number(high)})"

    def trimmed(self, text: Sql) -> Sql:
        """Without the spaces, tabs and line ends around it."""
        blanks = " || ".join(["' '", *(f"{self.character}({code})" for code in (9, 10, 13))])
        return f"ltrim(rtrim({text}, {blanks}), {blanks})"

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
    def as_number(self, column: Sql) -> Sql:
        """The double that a value prints as. Text that is no number stops the query."""

    def as_label(self, column: Sql) -> Sql:
        """The column as text. A decimal loses the zeros that its type pads it with."""
        text, decimal = f"CAST({column} AS TEXT)", self.is_decimal(column)
        return (
            case([(f"{decimal} AND {text} LIKE '%.%'", f"rtrim(rtrim({text}, '0'), '.')")], text) if decimal else text
        )

    def is_decimal(self, column: Sql) -> Sql | None:
        return None

    def is_plain_number(self, column: Sql) -> Sql | None:
        """A quick test for values that need only a cast to DOUBLE, if there is one."""
        return None

    @abstractmethod
    def with_column(self, table: Sql, name: str, steps: Sequence[Step]) -> Sql:
        """A query for the table's columns, and the column `name` of the last step.

        It stops if the table has that column already, since a reader of the result could get the old one.
        """


class DuckDB(Dialect):
    name = "duckdb"
    title = "DuckDB"

    def number(self, value: float) -> Sql:
        text = repr(float(value))
        if math.isinf(value):
            return f"'{text}'::DOUBLE"
        return text if "e" in text else f"{text}e0"  # without an exponent it would be a DECIMAL

    def as_number(self, column: Sql) -> Sql:
        return f"{column}::TEXT::DOUBLE"

    def is_decimal(self, column: Sql) -> Sql:
        return f"typeof({column}) LIKE 'DECIMAL%'"

    def is_among(self, value: Sql, choices: Sequence[Sql]) -> Sql:
        """DuckDB turns each long IN into a join, and trees may have thousands."""
        if len(choices) <= _LONGEST_IN:
            return super().is_among(value, choices)
        halves = choices[: len(choices) // 2], choices[len(choices) // 2 :]
        return f"({' OR '.join(self.is_among(value, half) for half in halves)})"

    def is_plain_number(self, column: Sql) -> Sql:
        return f"typeof({column}) IN ('DOUBLE', 'BIGINT', 'INTEGER', 'SMALLINT', 'TINYINT', 'BOOLEAN')"

    def with_column(self, table: Sql, name: str, steps: Sequence[Step]) -> Sql:
        """Whole columns pass through the steps. Each row travels as one struct, so its names clash with none."""
        first = _select(steps[0], f"struct_pack(*COLUMNS({SOURCE}.*)) AS whole_row") + f"\nFROM {table} AS {SOURCE}"
        # DuckDB 1.1 copies every step into a filter on the result, until its memory runs out. Unnesting a list of one
        # stops that, and unlike an offset it leaves the query its threads.
        result = f"SELECT whole_row, unnest([{name}]) AS result FROM {steps[-1].name}"
        last = f"SELECT unnest(struct_insert(whole_row, {name} := result))\nFROM ({result})"
        return f"{_chain(steps, first, '')}\n{last}"


class RowByRow(Dialect):
    """A database that computes the column in a subquery for each row."""

    def with_column(self, table: Sql, name: str, steps: Sequence[Step]) -> Sql:
        # An offset keeps the database from merging the steps, which would repeat a formula wherever it is used.
        apart = "\nLIMIT 1 OFFSET 0"
        value = f"{_chain(steps, _select(steps[0]) + apart, apart)}\nSELECT {name} FROM {steps[-1].name}"
        return (
            f"SELECT {SOURCE}.*, {bracketed(value)} AS {name}\n"
            f"FROM {table} AS {SOURCE}, (SELECT NULL AS {name}) AS added\n"
            f'WHERE {name} IS NULL  -- always true, but "ambiguous" if the table has that column already'
        )


class PostgreSQL(RowByRow):
    name = "postgres"
    title = "PostgreSQL"

    def text(self, value: str) -> Sql:
        """A setting decides what a backslash means in plain quotes."""
        return "E" + super().text(value.replace("\\", "\\\\")) if "\\" in value else super().text(value)

    def number(self, value: float) -> Sql:
        return f"'{float(value)}'::float8" if math.isinf(value) else f"{float(value)}::float8"

    def as_number(self, column: Sql) -> Sql:
        return f"{column}::text::float8"

    def is_decimal(self, column: Sql) -> Sql:
        return f"pg_typeof({column})::text = 'numeric'"


class SQLite(RowByRow):
    name = "sqlite"
    title = "SQLite"
    least = "min"
    greatest = "max"
    character = "char"
    deepest_tree = 8  # before release 3.46, its parser has a stack of 100

    def number(self, value: float) -> Sql:
        return repr(float(value)).replace("inf", "9e999")

    def as_number(self, column: Sql) -> Sql:
        """A cast alone would read ">90" as 0. SQLite cannot raise an error, but a bad JSON path does, and is shown."""
        number = f"CAST({column} AS REAL)"
        return case([(f"{number} = {column}", number)], f"json_extract('0', 'not a number: ' || {column})")

    def is_plain_number(self, column: Sql) -> Sql:
        return f"typeof({column}) IN ('real', 'integer', 'null')"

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


DIALECTS: dict[str, Dialect] = {dialect.name: dialect for dialect in (DuckDB(), SQLite(), PostgreSQL())}


def _checked(text: str) -> str:
    if _OWN_LINE_BREAK in text:
        raise OptionError(f"SQL cannot hold the character NUL, which is in {text!r}. Remove it.")
    return text


def _select(step: Step, *carried: Sql) -> Sql:
    columns = [*carried, *(f"{value} AS {name}" for name, value in step.columns.items())]
    return f"-- {step.purpose}\nSELECT\n" + indented(",\n".join(columns))


def _chain(steps: Sequence[Step], first: Sql, ending: Sql) -> Sql:
    """The steps as common table expressions, given the query of the first."""
    later = (f"{_select(step, '*')}\nFROM {steps[place].name}{ending}" for place, step in enumerate(steps[1:]))
    queries = zip(steps, [first, *later], strict=True)
    return "WITH " + ", ".join(f"{step.name} AS {bracketed(query)}" for step, query in queries)
