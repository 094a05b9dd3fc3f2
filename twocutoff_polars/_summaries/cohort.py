"""Who was studied: the first table of a paper."""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple, Unpack

import numpy as np
import polars as pl

from twocutoff_polars._errors import OptionError, check_keywords
from twocutoff_polars._frame.call import prepare
from twocutoff_polars._frame.columns import find_columns
from twocutoff_polars._frame.confounders import check_confounder_type, in_own_order, read_confounder
from twocutoff_polars._frame.lazy import ArrowStream, FrameT
from twocutoff_polars._frame.privacy import FEW, is_private
from twocutoff_polars._frame.roles import (
    Names,
    Overrides,
    RareRoles,
)
from twocutoff_polars._frame.table import Table
from twocutoff_polars._runtime.arrays import Array, Floats, Integers, Mask
from twocutoff_polars._stats.sample import CASE, CONTROL, UNLABELLED
from twocutoff_polars._stats.variance import mean_and_sd
from twocutoff_polars._summaries.common import summarise

FEWEST_PEOPLE = 5  # fewer are not described, since they could be recognised
_MOST_CODES = 5  # a column with no more whole numbers than this holds categories
_OTHER, _MISSING = "(other)", "(missing)"
_CLASSES = {"cases": CASE, "controls": CONTROL, "no outcome": UNLABELLED}
_SCHEMA = {
    **dict.fromkeys(("column", "level", "among"), pl.String),
    "n": pl.Int64,
    **dict.fromkeys(("percent", "mean", "sd"), pl.Float64),
}


class _Line(NamedTuple):
    """A line of the table: the values of a numeric column, or else the rows that are in a category."""

    column: str
    level: str | None
    values: Array


@check_keywords
def cohort(
    frame: FrameT | ArrowStream,
    columns: Names | None = None,
    *,
    biomarker: Names | None = None,
    outcome: str | None = None,
    by: Names | None = None,
    **roles: Unpack[RareRoles],
) -> FrameT:
    """Describe the cases, the controls and the rows with no outcome, among those that have the marker.

    Identifiers and dates are refused. Fewer than five people are not described, and a category that rare goes into
    "(other)". Counts are of rows; the rest is weighted. `tabulate` gives the cells of a paper's table.
    A role that is not given is taken from the earlier steps.

    Args:
        frame: The result of a step, or any frame with `biomarker=` and `outcome=`.
        columns: The columns to describe. By default the confounders, and those that the cutoffs vary with.
        biomarker: The marker's column, or a list of them.
        outcome: The column that says who has the disease.
        by: Key columns, such as the site. `by=[]` pools all rows.
        **roles: The rarer roles, such as `subject` and `weights`.

    Returns:
        A row for each group, `column`, `level` and class (`among`), with its `n`. A category has a `percent`, and a
        numeric column a `mean` and an `sd`. A column of up to five whole numbers counts as categories.

    Examples:
        >>> found = tc.cohort(tc.datasets.registry(1, 2000), "age", biomarker="ptau217", outcome="amyloid")
        >>> found.filter(among="cases")["mean"].item() > found.filter(among="controls")["mean"].item()
        True
    """
    call = prepare(frame, Overrides(biomarker, outcome, by, **roles))
    call.require("marker", "outcome", "subject")
    usual = dict.fromkeys((*call.roles.confounders, *call.history.vary_with))
    names = find_columns("columns", usual if columns is None else columns, call.frame)
    if not names:
        raise OptionError("cohort needs the columns to describe. Name them, or run adjust first.")
    return summarise(call, partial(cohort_table, columns=names), *names, about=None, apart=False)


def cohort_table(table: Table, columns: Sequence[str]) -> pl.DataFrame:
    groups, sample = table.groups, table.sample(table.marker)
    described = ~np.isnan(table.marker) & table.counted
    lines = [line for name in dict.fromkeys(columns) for line in _lines(table, name, described)]
    classes = {name: described & (table.outcome == label) for name, label in _CLASSES.items()}
    if not classes["no outcome"].any():
        del classes["no outcome"]
    weight = np.ones(table.height) if sample.weight is None else sample.weight
    if sample.label_weight is not None:  # a row with an outcome may also stand for rows without one
        weight = np.where(table.outcome == UNLABELLED, weight, sample.label_weight)

    found = []
    for group in range(len(groups)):
        members = {name: groups.row_numbers(group, marked) for name, marked in classes.items()}
        for line in lines:
            for name, rows in members.items():
                found.append((line.column, line.level, name, *_figures(table, line, rows, weight)))
    summary = pl.DataFrame(found, _SCHEMA, orient="row").fill_nan(None)
    return groups.table(summary.to_dict(), each=len(lines) * len(classes))


def _figures(table: Table, line: _Line, rows: Integers, weight: Floats) -> tuple[int | None, float, float, float]:
    """The count, the percentage, the mean and the SD."""
    if line.level is None:
        rows = rows[~np.isnan(line.values[rows])]
    if not _are_enough(table, rows):
        return None, math.nan, math.nan, math.nan
    values = line.values[rows]
    if line.level is None:
        return len(rows), math.nan, *mean_and_sd(values, weight[rows])
    return int(values.sum()), 100 * float(np.average(values, weights=weight[rows])), math.nan, math.nan


def _are_enough(table: Table, rows: Integers) -> bool:
    return (len(rows) if table.subject is None else pl.Series(table.subject[rows]).n_unique()) >= FEWEST_PEOPLE


def _lines(table: Table, name: str, described: Mask) -> Iterator[_Line]:
    values, levels = _read(table, name)
    missing = np.isnan(values)
    if levels is None:
        yield _Line(name, None, values)
    else:
        sizes = np.bincount(values[described & ~missing].astype(np.intp), minlength=len(levels))
        private = is_private(name, pl.Series(levels, dtype=pl.String), table.height)
        commonest = [] if private else sorted(np.argsort(-sizes, kind="stable")[:FEW].tolist())
        shown = [code for code in commonest if _are_enough(table, np.flatnonzero(described & (values == code)))]
        yield from (_Line(name, levels[code], values == code) for code in shown)
        if (other := described & ~missing & ~np.isin(values, shown)).any():
            yield _Line(name, _OTHER, other)
    if (described & missing).any():
        yield _Line(name, _MISSING, missing)


def _read(table: Table, name: str) -> tuple[Array, Sequence[str] | None]:
    """The column's numbers; or codes, and the category of each."""
    if name == table.roles.subject:
        raise OptionError(f"The column {name!r} identifies people, so a cohort table cannot describe it.")
    column = table.named(name)
    check_confounder_type(name, column.dtype)
    repeats = len(table.roles.markers) if table.roles.stacked else 1
    read = in_own_order(read_confounder(column, table.where, repeats), column)
    if read.exact is None or column.dtype == pl.Boolean:
        return read.values, read.levels or ("False", "True")
    missing = np.isnan(read.values)
    values = np.where(missing, np.nan, read.exact.astype(float))
    codes = np.unique(values[~missing])
    if len(codes) > _MOST_CODES or (codes != codes.round()).any():
        return values, None
    return np.where(missing, np.nan, codes.searchsorted(values)), [f"{code:.0f}" for code in codes]
