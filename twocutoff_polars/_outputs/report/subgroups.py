"""The report's account of one column's levels."""

from dataclasses import dataclass

from twocutoff_polars._errors import DataError, OptionError
from twocutoff_polars._frame.columns import check_plain
from twocutoff_polars._frame.labels import key_text
from twocutoff_polars._frame.privacy import FEW, is_private
from twocutoff_polars._frame.table import Table
from twocutoff_polars._outputs.manuscript import tabulate
from twocutoff_polars._outputs.report import tables
from twocutoff_polars._outputs.report.disclosure import evaluated
from twocutoff_polars._outputs.report.grid import Grid, row_names
from twocutoff_polars._summaries.analysis import Analysis
from twocutoff_polars._summaries.subgroups import subgroups_table

_COMPARED = [*tables.PROMISES, "auc"]


@dataclass(frozen=True)
class Subgroups:
    column: str
    reference: str | None
    levels: Grid | None
    differences: Grid | None
    hidden: bool  # whether a level is left out

    @classmethod
    def of(cls, analysis: Analysis, column: str) -> "Subgroups":
        _check_column(analysis.table, column)
        whole = analysis.grouped_by([*(key for key in analysis.table.roles.by if key != column), column])
        apart = evaluated(whole)
        levels = tables.metrics(apart, tables.PROMISES) if len(apart.table.groups) else None
        if apart is not whole and apart.table.groups.keys[column].drop_nulls().n_unique() < 2:
            return cls(column, None, levels, None, hidden=True)
        summary = tabulate(subgroups_table(apart.table, column))
        summary = summary.filter(summary["metric"].is_in(_COMPARED))
        columns = {
            "Difference": summary["difference"].to_list(),
            "p": summary["p_value"].to_list(),
            "Adjusted p": summary["p_adjusted"].to_list(),
        }
        items = [tables.HEADINGS[metric].replace("%", "points") for metric in summary["metric"]]
        differences = Grid(row_names(summary, apart.table.groups), columns, items)
        reference = next(iter(key_text(summary["versus"])), None)
        return cls(column, reference, levels, differences, hidden=apart is not whole)


def _check_column(table: Table, column: str) -> None:
    roles = table.roles
    if column in ("biomarker", roles.name_column, roles.marker, roles.outcome, roles.subject):
        raise OptionError(f"subgroups cannot have {column!r}, which has another role.")
    check_plain("subgroup", column, table.rows)
    levels = table.column(column).drop_nulls().unique()
    if len(levels) > FEW or is_private(column, levels, table.height):
        raise DataError(
            f"subgroups takes columns of up to {FEW} categories, and no identifiers or dates, so not {column!r}. "
            "Group its values first, as with .cut()."
        )
