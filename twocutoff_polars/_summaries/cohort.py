"""Who was studied: the first table of a paper."""

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, Unpack

import numpy as np
import polars as pl

from twocutoff_polars._errors import OptionError, check_keywords
from twocutoff_polars._frame.call import prepare
from twocutoff_polars._frame.columns import find_columns
from twocutoff_polars._frame.confounders import check_confounder_type, in_own_order
from twocutoff_polars._frame.lazy import ArrowStream, FrameT
from twocutoff_polars._frame.privacy import FEW, is_private
from twocutoff_polars._frame.roles import (
    Column,
    Names,
    Overrides,
    RareRoles,
)
from twocutoff_polars._frame.table import Table
from twocutoff_polars._runtime.arrays import Array, Floats, Integers, Mask
from twocutoff_polars._stats.inference import ratio
from twocutoff_polars._stats.sample import CASE, CONTROL, UNLABELLED
from twocutoff_polars._stats.variance import mean_and_sd
from twocutoff_polars._summaries.common import summarise

FEWEST_PEOPLE = 5  # fewer are not described, since they could be recognised
_FEWEST_FOR_QUARTILES = 20  # among fewer, three quartiles would give away much of their values
_MOST_CODES = 5  # unless the user says otherwise, a column with no more whole numbers than this holds categories
_OTHER, _MISSING = "(other)", "(missing)"
_CLASSES = {"cases": CASE, "controls": CONTROL, "no outcome": UNLABELLED}
_SCHEMA = {
    **dict.fromkeys(("column", "level", "among"), pl.String),
    "n": pl.Int64,
    **dict.fromkeys(("percent", "mean", "sd", "median", "q1", "q3"), pl.Float64),
    "skewed": pl.Boolean,
    "smd": pl.Float64,
}


class _Figures(NamedTuple):
    n: int | None = None
    percent: float = math.nan
    mean: float = math.nan
    sd: float = math.nan
    median: float = math.nan
    q1: float = math.nan
    q3: float = math.nan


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
    categories: Names | None = None,
    biomarker: Names | None = None,
    outcome: Column | None = None,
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
        categories: Which of the numeric columns hold categories. By default, those of up to five whole numbers.
        biomarker: The marker's column, or a list of them.
        outcome: The column that says who has the disease.
        by: Key columns, such as the site. `by=[]` pools all rows.
        **roles: The rarer roles, such as `subject` and `weights`.

    Returns:
        A row for each group, `column`, `level` and class (`among`), with its `n`. A category has a `percent`, and a
        numeric column a `mean` and an `sd`, and from 20 people a `median` and the quartiles `q1` and `q3`. `skewed`
        marks a column that those describe better. `smd` is the standardised difference of the cases from the controls.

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
    coded = None if categories is None else find_columns("categories", categories, call.frame)
    return summarise(call, partial(cohort_table, columns=names, categories=coded), *names, about=None, apart=False)


def cohort_table(table: Table, columns: Sequence[str], categories: Sequence[str] | None = None) -> pl.DataFrame:
    if stray := [name for name in categories or () if name not in columns]:
        raise OptionError(f"categories= names {stray[0]!r}, which is not among the columns to describe.")
    groups, sample = table.groups, table.sample(table.marker)
    described = ~np.isnan(table.marker) & table.counted
    lines = [line for name in dict.fromkeys(columns) for line in _lines(table, name, described, categories)]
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
            figures = {name: _figures(table, line, rows, weight) for name, rows in members.items()}
            of_line = (
                _is_skewed(line, members, figures),
                _standardised_difference(figures["cases"], figures["controls"]),
            )
            found += [(line.column, line.level, name, *own, *of_line) for name, own in figures.items()]
    summary = pl.DataFrame(found, _SCHEMA, orient="row").fill_nan(None)
    return groups.table(summary.to_dict(), each=len(lines) * len(classes))


def _figures(table: Table, line: _Line, rows: Integers, weight: Floats) -> _Figures:
    if line.level is None:
        rows = rows[~np.isnan(line.values[rows])]
    if (people := _people(table, rows)) < FEWEST_PEOPLE:
        return _Figures()
    values, weight = line.values[rows], weight[rows]
    if line.level is not None:
        return _Figures(int(values.sum()), 100 * float(np.average(values, weights=weight)))
    figures = _Figures(len(rows), math.nan, *mean_and_sd(values, weight))
    if people < _FEWEST_FOR_QUARTILES or math.isnan(figures.mean):
        return figures
    weighted: dict[str, Any] = {"weights": weight, "method": "inverted_cdf"} if np.ptp(weight) else {}
    q1, median, q3 = np.quantile(values, [0.25, 0.5, 0.75], **weighted).tolist()
    return figures._replace(median=median, q1=q1, q3=q3)


def _is_skewed(line: _Line, members: Mapping[str, Integers], figures: Mapping[str, _Figures]) -> bool:
    """Whether the largest class has a skewness beyond ±1, and all that are described have quartiles to show."""
    described = [own for own in figures.values() if own.n]
    if not described or any(math.isnan(own.median) for own in described):
        return False
    values = line.values[members[max(figures, key=lambda name: figures[name].n or 0)]]
    deviations = values[~np.isnan(values)] - np.nanmean(values)
    return bool(abs((deviations**3).mean()) > (deviations**2).mean() ** 1.5)


def _standardised_difference(cases: _Figures, controls: _Figures) -> float:
    """The difference of the means or the shares, over the root of the classes' mean variance."""
    shares = np.array([cases.percent, controls.percent]) / 100
    means, variances = shares, shares * (1 - shares)
    if np.isnan(shares).all():
        means, variances = np.array([cases.mean, controls.mean]), np.square([cases.sd, controls.sd])
    return float(ratio(means[0] - means[1], np.sqrt(variances.mean())))


def _people(table: Table, rows: Integers) -> int:
    return len(rows) if table.subject is None else pl.Series(table.subject[rows]).n_unique()


def _lines(table: Table, name: str, described: Mask, categories: Sequence[str] | None) -> Iterator[_Line]:
    values, levels = _read(table, name, categories)
    missing = np.isnan(values)
    if levels is None:
        yield _Line(name, None, values)
    else:
        sizes = np.bincount(values[described & ~missing].astype(np.intp), minlength=len(levels))
        private = is_private(name, pl.Series(levels, dtype=pl.String), table.height)
        commonest = [] if private else sorted(np.argsort(-sizes, kind="stable")[:FEW].tolist())
        members = {code: np.flatnonzero(described & (values == code)) for code in commonest}
        shown = [code for code, rows in members.items() if _people(table, rows) >= FEWEST_PEOPLE]
        yield from (_Line(name, levels[code], values == code) for code in shown)
        if (other := described & ~missing & ~np.isin(values, shown)).any():
            yield _Line(name, _OTHER, other)
    if (described & missing).any():
        yield _Line(name, _MISSING, missing)


def _read(table: Table, name: str, categories: Sequence[str] | None) -> tuple[Array, Sequence[str] | None]:
    """The column's numbers; or codes, and the category of each."""
    if name == table.roles.subject:
        raise OptionError(f"The column {name!r} identifies people, so a cohort table cannot describe it.")
    column = table.named(name)
    check_confounder_type(name, column.dtype)
    read = in_own_order(table.confounder(name), column)
    if read.exact is None or column.dtype == pl.Boolean:
        return read.values, read.levels or ("False", "True")
    missing = np.isnan(read.values)
    values = np.where(missing, np.nan, read.exact.astype(float))
    codes = np.unique(values[~missing])
    look_like_codes = len(codes) <= _MOST_CODES and (codes == codes.round()).all()
    if not (look_like_codes if categories is None else name in categories):
        return values, None
    return np.where(missing, np.nan, codes.searchsorted(values)), [f"{code:.15g}" for code in codes]
