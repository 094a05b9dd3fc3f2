"""Reading the columns of a database's table, as nearly as is cheap in the way that a frame's are read."""

import math
import re
from collections.abc import Collection, Iterable, Sequence

import polars as pl

from twocutoff_polars._frame.labels import LOGICALS, key_text
from twocutoff_polars._sql.dialects import Dialect
from twocutoff_polars._sql.syntax import NULL, Sql, case
from twocutoff_polars._sql.triage import Triage

_MISSING = ("", "na", "n/a", "nan", "null", "<na>", "#n/a", ".")


def aliases(prefix: str, names: Iterable[str]) -> list[str]:
    """Names for some columns within a query, such as `x1_age`, which need no quotes and cannot clash."""
    return [f"{prefix}{place}_{re.sub('[^a-z0-9]', '', name.lower())[:20]}" for place, name in enumerate(names, 1)]


def read_number(dialect: Dialect, name: str) -> Sql:
    """It may be NaN or infinite."""
    column = dialect.column(name)
    plain = dialect.is_plain_number(column)
    branches = [(plain, f"CAST({column} AS DOUBLE)")] if plain else []
    branches.append((_is_missing(dialect, column), NULL))
    branches += [(f"{_word(column)} = '{word}'", dialect.number(int(digit))) for word, digit in LOGICALS.items()]
    return case(branches, dialect.as_number(column))


def read_marker(dialect: Dialect, triage: Triage) -> Sql:
    """In long data, it is null on the rows of other biomarkers."""
    value = read_number(dialect, triage.marker)
    if triage.name_column is None:
        return value
    name = _word(dialect.column(triage.name_column))
    return case([(f"{name} = lower(trim({dialect.text(triage.biomarker)}))", value)])


def finite(dialect: Dialect, value: Sql) -> Sql:
    """A database that has NaN sorts it above infinity."""
    return f"abs({value}) < {dialect.number(math.inf)}"


def read_key(dialect: Dialect, name: str) -> Sql:
    """Padding counts in a key, as it does in a frame."""
    column = dialect.column(name)
    return case([(_is_missing(dialect, column), NULL)], dialect.as_label(column))


def read_covariate(dialect: Dialect, name: str, levels: Collection[str] | None) -> Sql:
    """As a category if it has `levels`, and else as a number."""
    if levels is None:
        return read_number(dialect, name)
    column, taken = dialect.column(name), {level.lower() for level in levels}
    return case([(_is_missing(dialect, column, taken), NULL)], dialect.trimmed(dialect.as_label(column)))


def has_label(dialect: Dialect, value: Sql, label: str | None, known: Collection[str | None]) -> Sql:
    """Whether the text is the label, or another way to print it that is not itself a `known` label."""
    if label is None:
        return f"{value} IS NULL"
    others = (spelling for spelling in _other_spellings(label) if spelling not in known)
    return dialect.is_among(value, [dialect.text(spelling) for spelling in (label, *others)])


def in_each_group(dialect: Dialect, values: Sequence[Sql], keys: Iterable[pl.Series]) -> list[Sql]:
    """For each row of the keys, whether the values are its labels."""
    conditions = []
    for value, key in zip(values, keys, strict=True):
        known = set(labels := key_text(key))
        conditions.append([has_label(dialect, value, label, known) for label in labels])
    return [" AND ".join(own) for own in zip(*conditions, strict=True)]


def _other_spellings(label: str) -> list[str]:
    if (word := label.lower()) in LOGICALS:
        return [word, word.title(), word.upper(), LOGICALS[word]]
    return [f"{label}.0"] if re.fullmatch(r"-?(0|[1-9]\d*)", label) else []


def _word(column: Sql) -> Sql:
    return f"lower(trim(CAST({column} AS TEXT)))"


def _is_missing(dialect: Dialect, column: Sql, taken: Collection[str] = ()) -> Sql:
    return dialect.is_among(_word(column), [f"'{word}'" for word in _MISSING if word not in taken])
