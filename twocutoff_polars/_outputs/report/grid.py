"""A table of text, and how groups and numbers are written in one."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import polars as pl

from twocutoff_polars._frame.groups import Groups
from twocutoff_polars._outputs.figures.canvas import site_name
from twocutoff_polars._outputs.manuscript import Style, tabulate
from twocutoff_polars._outputs.printing import in_full
from twocutoff_polars._summaries.analysis import labels_in

STYLE = Style()
FEW_GROUPS = 6  # so many get a sentence, or a cohort table, each


@dataclass(frozen=True)
class Grid:
    """Everything has an entry for each row. A cell of None is shown as a dash."""

    names: Sequence[str]  # of the groups
    columns: Mapping[str, Sequence[str | None]]
    items: Sequence[str] = ()  # what each row is about, where a group has several


def group_names(groups: Groups) -> list[str]:
    """Groups are named by their keys, and by their biomarker unless all have the same."""
    skip = len(set(groups.biomarkers)) == 1 and len(groups.keys) > 1
    return [site_name(label[skip:]) for label in groups.shown_labels]


def row_names(summary: pl.DataFrame, groups: Groups) -> list[str]:
    """The name of each row's group."""
    names = dict(zip(groups.labels, group_names(groups), strict=True))
    return [names[label] for label in labels_in(summary, list(groups.keys))]


def cells(summary: pl.DataFrame, metric: str, column: str = "estimate") -> list[str | None]:
    """One metric's cells, as `tabulate` writes them."""
    return tabulate(summary.filter(pl.col("metric") == metric)["metric", column, "lower", "upper"])[column].to_list()


def counts(values: Iterable[float | None]) -> list[str | None]:
    return [None if value is None else f"{value:,.0f}" for value in values]


def percentages(shares: Iterable[float | None]) -> list[str | None]:
    return [STYLE.cell("probability", share, None, None) for share in shares]


def cutoff_text(value: float) -> str:
    return ("−∞" if value < 0 else "∞") if math.isinf(value) else in_full(value)
