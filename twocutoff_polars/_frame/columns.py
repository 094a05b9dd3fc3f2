"""Finding the columns that an argument names, and saying why one cannot be found."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

import polars as pl

from twocutoff_polars._errors import OptionError, as_list, listing, suggestion
from twocutoff_polars._frame.labels import name_text, same_names
from twocutoff_polars._frame.lazy import Frame, dtype_of, names_of

_SEPARATORS = ";\t|,"
_NO_HEADING = re.compile(r"Unnamed: \d+|_duplicated_\d+|__UNNAMED__\d+|")
_HEADER_WITHIN = 20  # rows


def find_columns(option: str, given: object, frame: Frame, also: Iterable[str] = ()) -> tuple[str, ...]:
    """The frame's own names for names and selectors. Letter case and padding do not count, if only one fits."""
    option = f"{option}=" if option.isidentifier() else option
    names = [name for one in as_list(given) for name in _selected(option, one, frame)]
    columns = dict.fromkeys([*names_of(frame), *also])
    if odd := [name for name in names if not isinstance(name, str)]:
        raise OptionError(f"{option} takes column names, got {odd[0]!r}.")
    if not all(name in columns for name in names):
        names = same_names(names, columns)
    seen = set()
    for name in names:
        if name not in columns:
            advice = _misread(name, frame) or suggestion(name, columns)
            raise OptionError(f"{option} names the column {name!r}, which the frame lacks. {advice}")
        if name in seen:
            raise OptionError(f"{option} names the column {name!r} twice.")
        seen.add(name)
    return tuple(names)


def find_column(option: str, given: object, frame: Frame) -> str:
    if not isinstance(given, str | pl.Expr):
        raise OptionError(f"{option} takes one column name, got {given!r}.")
    if len(names := find_columns(option, given, frame)) > 1:
        raise OptionError(f"{option} takes one column, but the selector gives {listing(map(repr, names))}.")
    return names[0]


def names_one(given: object) -> bool:
    """Whether it stands for one column in any frame, as a list or a selector does not."""
    return isinstance(given, str) or (isinstance(given, pl.Expr) and not given.meta.has_multiple_outputs())


def with_named(option: str, given: Any, frame: Frame) -> tuple[Frame, Any]:
    """The frame with a column for each named expression in `given`, and `given` with the names in their place."""
    names = as_list(given)
    for place, one in enumerate(names):
        if not isinstance(one, pl.Expr) or one.meta.is_column_selection():
            continue
        name = None if one.meta.has_multiple_outputs() else one.meta.output_name(raise_if_undetermined=False)
        if name is None or name in names_of(frame):
            raise OptionError(
                f"{option}= takes an expression that gives one new column, or a list of such. Give each a name of its "
                "own with .alias(), or pass just the name if an earlier step has added it."
            )
        try:
            frame.lazy().select(one).collect_schema()
            frame, names[place] = frame.with_columns(one), name
        except pl.exceptions.PolarsError as error:
            raise OptionError(f"{option}= cannot compute {name!r}: {str(error).splitlines()[0]}") from error
    return frame, names[0] if isinstance(given, str | pl.Expr) else names


def _selected(option: str, given: Any, frame: Frame) -> list[Any]:
    """The names that `pl.col` or a selector stands for. Anything else stands for itself."""
    if not isinstance(given, pl.Expr):
        return [given]
    if not given.meta.is_column_selection():
        raise OptionError(f"{option} takes columns, and computes nothing. Add this one first, with .with_columns().")
    if given.meta.is_column():
        return [given.meta.output_name()]
    try:
        names = frame.lazy().select(given).collect_schema().names()
    except pl.exceptions.ColumnNotFoundError as error:
        raise OptionError(f"{option} names a column that the frame lacks: {str(error).splitlines()[0]}") from error
    if not names:
        raise OptionError(f"{option} got a selector that matches no column of the frame.")
    return names


def check_plain(part: str, name: str, frame: Frame) -> None:
    """A key, a subject or a visit tells rows apart, so its values must be single ones."""
    if (dtype := dtype_of(frame, name)).is_nested() or dtype == pl.Object:
        raise OptionError(f"The {part} {name!r} must hold plain values, but its type is {dtype}.")


def _misread(name: str, frame: Frame) -> str | None:
    """How the file was misread, if that is plain to see."""
    columns = names_of(frame)

    def holds_name(text: str, separator: str) -> bool:
        return name_text(name) in (name_text(part).strip('"') for part in text.split(separator))

    for separator in _SEPARATORS:
        if any(holds_name(column, separator) for column in columns[:3]):
            return (
                f"The header has it, joined to other names by {separator!r}, so the file was read with the wrong "
                f"separator. Read it again with separator={separator!r} (in pandas, sep=)."
            )
    if any("\r" in column for column in columns):
        return "The file's lines end in a carriage return alone. Read it again with eol_char='\\r'."
    title = "the file probably has a title above its header. Read it again with"
    if isinstance(frame, pl.DataFrame):
        for number, row in enumerate(frame.head(_HEADER_WITHIN).select(pl.col(pl.String)).iter_rows(), 1):
            if any(cell and holds_name(cell, separator) for cell in row for separator in _SEPARATORS):
                return f"Row {number} of the data has that name, so {title} {_skipping(columns, number)}"
    if len(columns) > 1 and all(_NO_HEADING.fullmatch(column) for column in columns[1:]):
        return f"Only its first column has a name, so {title} {_skipping(columns, 'n')}"
    return None


def _skipping(columns: Sequence[str], rows: int | str) -> str:
    """How to skip rows, in the reader that gives these names to columns without a heading."""
    blank_too = "Add any blank rows above the header to that number."
    if any(column.startswith("__UNNAMED__") for column in columns):
        return f"read_options={{'header_row': {rows}}}. {blank_too}"
    if any(column.startswith("Unnamed: ") for column in columns):
        return f"skiprows={rows}. {blank_too}"
    return f"skip_rows={rows} (in read_excel, read_options={{'header_row': {rows}}}; in pandas, skiprows={rows})."
