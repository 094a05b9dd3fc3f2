"""Printing a summary whole."""

import math
import shutil
import textwrap
from collections.abc import Callable
from typing import Any

import polars as pl

from twocutoff_polars._errors import check_integer, check_keywords
from twocutoff_polars._frame.cutoff_table import ORIGIN_COLUMN
from twocutoff_polars._frame.history import CHECKSUM_COLUMN, ROLES_COLUMN
from twocutoff_polars._frame.lazy import FrameLike, collected
from twocutoff_polars._rules import RULES

_OF_THE_DECIDED = "sensitivity and specificity leave the gray zone out, so they are not what the targets promise."
TITLES = {  # of the metrics, in tables and figures
    "rule_out_sensitivity": "Rule-out sensitivity",
    "rule_in_specificity": "Rule-in specificity",
    "pct_indeterminate": "In the gray zone",
    "sensitivity": "Sensitivity outside the gray zone",
    "specificity": "Specificity outside the gray zone",
    "ppv": "PPV",
    "npv": "NPV",
    "accuracy": "Accuracy",
    "auc": "AUC",
    "pct_reclassified": "Reclassified",
    "bias": "Bias",
    "prevalence": "Prevalence",
}
_SAME_SCALE = (("c_L", "c_H"), ("estimate", "auc", "difference", "lower", "upper"))


@check_keywords
def show(frame: FrameLike, *, digits: int = 3, rows: int = 60, width: int | None = None) -> None:
    """Print a table with all of its columns, which Polars would elide. A wide one is printed in parts.

    Args:
        frame: Any frame, or anything that exports an Arrow stream.
        digits: The significant digits of a number.
        rows: The most rows to print.
        width: The most characters in a line. By default, the terminal's width.

    Returns:
        Nothing.

    Examples:
        >>> tc.show(pl.DataFrame({"site": ["Lund", "Oslo"], "npv": [0.97123, None]}))
        site    npv
        Lund  0.971
        Oslo      -
    """
    digits, rows = check_integer("digits", digits, 1, 17), check_integer("rows", rows, 1)
    width = shutil.get_terminal_size((120, 24)).columns if width is None else check_integer("width", width, 20)
    table = collected(frame)
    hidden = (ROLES_COLUMN, CHECKSUM_COLUMN, ORIGIN_COLUMN)
    shown = {column.name: column.head(rows) for column in table if column.name not in hidden}
    decimals = {name: _decimals(column, digits) for name, column in shown.items()}
    for kin in _SAME_SCALE:
        if counts := [count for name in kin if (count := decimals.get(name)) is not None]:
            decimals |= {name: max(counts) for name in kin if decimals.get(name) is not None}
    columns = {name: _cells(column, digits, decimals[name]) for name, column in shown.items()}
    if "applies_to" in shown:  # a frozen rule, which a rounded copy would break
        columns |= {name: _cells(shown[name], digits, None, in_full) for name in ("c_L", "c_H") if name in shown}
    names = list(columns)
    # The keys and the item that a row is about lead every part.
    last = max((i for i, name in enumerate(names) if name in ("method", "score", "metric", "zone")), default=1)
    leading = names[: last + 1] if names[:1] == ["biomarker"] else []
    parts: list[list[str]] = [list(leading)]
    for name in names[len(leading) :]:
        if len(parts[-1]) > len(leading) and sum(len(columns[n][0]) + 2 for n in [*parts[-1], name]) - 2 > width:
            parts.append(list(leading))
        parts[-1].append(name)
    lines = (zip(*(columns[name] for name in part), strict=True) for part in parts)
    print("\n\n".join("\n".join("  ".join(cells).rstrip() for cells in part) for part in lines))
    if table.height > rows:
        print(f"... and {table.height - rows:,} more rows")
    items = {*names, *(shown["metric"].cast(pl.String, strict=False) if "metric" in shown else ())}
    if not items.isdisjoint(("sensitivity", "specificity")) and not _is_roc_curve(names):
        print("\n" + textwrap.fill(_OF_THE_DECIDED, width))


def _is_roc_curve(names: list[str]) -> bool:
    return "threshold" in names or "score" in names


def number(value: float | None, digits: int = 3) -> str:
    """A number to a few significant digits, without an exponent unless it is tiny."""
    if value is None or value != value:
        return "-"
    text = f"{value:.{digits}g}"
    return f"{value:.0f}" if "e+" in text and abs(value) < 1e15 else text


def in_full(value: float | None) -> str:
    """A cutoff, with every digit that it has."""
    return number(value, 15) if value is None or float(f"{value:.15g}") == value else repr(value)


def method_name(label: str) -> str:
    """A method's label in words."""
    first, *rest = label.split("_")
    extras = [{"risk": "on risk", "cv": "cross-validated"}.get(word, word) for word in rest]
    return (RULES[first].title if first in RULES else "External") + (f" ({', '.join(extras)})" if rest else "")


def _decimals(column: pl.Series, digits: int) -> int | None:
    """The decimals at which a column's points line up, or None if it has no such number."""
    if not column.dtype.is_float():
        return None
    sizes = [abs(value) for value in column.to_list() if value and math.isfinite(value)]
    if max(sizes, default=0) > 1 and all(size.is_integer() for size in sizes):
        return 0
    needed = max(0, digits - 1 - math.floor(math.log10(min([*sizes, 0.5] if max(sizes, default=0) <= 1 else sizes))))
    return needed if needed <= digits + 1 else None


def _cells(
    column: pl.Series, digits: int, decimals: int | None, floats: Callable[[float], str] | None = None
) -> list[str]:
    """The heading and the values, padded to one width."""

    def text(value: Any) -> str:
        if not isinstance(value, float):
            return "-" if value is None else str(value)
        if floats:
            return floats(value)
        return number(value, digits) if decimals is None or math.isnan(value) else f"{value:.{decimals}f}"

    cells = [text(value) for value in column.to_list()]
    cells.insert(0, column.name)
    size = max(map(len, cells))
    return [cell.rjust(size) if column.dtype.is_numeric() else cell.ljust(size) for cell in cells]
