"""Pieces of SQL that every dialect writes alike."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

type Sql = str
type Branch = tuple[Sql, Sql]  # a condition and its result

NULL = "NULL"
_SHORT = 89  # characters; a longer CASE gets a line for each branch
_TERMS_IN_A_ROW = 50  # databases parse a sum as nested pairs, and allow about 1,000 levels


class Step(NamedTuple):
    """Columns that are computed from those of the earlier steps."""

    name: str
    purpose: str
    columns: Mapping[str, Sql]


def indented(sql: Sql) -> Sql:
    return "  " + sql.replace("\n", "\n  ")


def bracketed(sql: Sql) -> Sql:
    return f"(\n{indented(sql)}\n)" if "\n" in sql else f"({sql})"


def case(branches: Iterable[Branch], otherwise: Sql = NULL, of: Sql = "") -> Sql:
    """With `of`, each branch has a value to compare it with, in place of a condition."""
    lines = [f"WHEN {condition} THEN {result}" for condition, result in branches]
    if not lines:
        return otherwise
    if otherwise != NULL:
        lines.append(f"ELSE {otherwise}")
    start = f"CASE {of}".rstrip()
    one_line = " ".join([start, *lines, "END"])
    if len(one_line) <= _SHORT and "\n" not in one_line:
        return one_line
    return "\n".join([start, *map(indented, lines), "END"])


def total(terms: Sequence[Sql]) -> Sql:
    if len(terms) <= _TERMS_IN_A_ROW:
        return bracketed("\n+ ".join(terms))
    return total([total(terms[first : first + _TERMS_IN_A_ROW]) for first in range(0, len(terms), _TERMS_IN_A_ROW)])
