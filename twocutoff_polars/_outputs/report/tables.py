"""The report's tables: summaries as rows of text."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import polars as pl

from twocutoff_polars._frame.groups import Groups
from twocutoff_polars._frame.zones import ZONES
from twocutoff_polars._outputs.figures.canvas import site_name
from twocutoff_polars._outputs.printing import in_full, number
from twocutoff_polars._summaries.analysis import Analysis
from twocutoff_polars._summaries.audit import VERIFIED_BY_ZONE, audit_groups

PROMISES = {
    "rule_out_sensitivity": "Disease not ruled out",
    "rule_in_specificity": "No disease, not ruled in",
    "pct_indeterminate": "In the gray zone",
}
DECIDED = {
    "sensitivity": "Sensitivity",
    "specificity": "Specificity",
    "ppv": "PPV",
    "npv": "NPV",
    "accuracy": "Accuracy",
}
_COUNTS = {
    "n_rows": "Rows",
    "n_used": "Evaluated",
    "cases": "With disease",
    "controls": "Without disease",
    "n_no_outcome": "No diagnosis",
    "n_no_marker": "No biomarker",
    "n_incomplete": "Incomplete",
    "n_empty": "Empty",
    "n_test": "Held out",
    "repeat_visits": "Repeat visits",
}


@dataclass(frozen=True)
class TextTable:
    names: Sequence[str]  # of the groups
    columns: Mapping[str, Sequence[str]]
    items: Sequence[str] = ()  # the rows of each group, if it has several


def group_names(groups: Groups) -> list[str]:
    """Groups are named by their keys, and by their biomarker unless all have the same."""
    skip = len(set(groups.biomarkers)) == 1 and len(groups.keys) > 1
    return [site_name(label[skip:]) for label in groups.shown_labels]


def cutoff_text(value: float) -> str:
    return ("−∞" if value < 0 else "∞") if math.isinf(value) else in_full(value)


def _limit_text(value: float) -> str:
    return cutoff_text(value) if math.isinf(value) else number(value, 4)


def included(analysis: Analysis) -> TextTable:
    audit = analysis.summary("audit")
    shown = [name for name in _COUNTS if name in ("n_rows", "n_used") or audit[name].sum()]
    columns = {_COUNTS[name]: [f"{count or 0:,}" for count in audit[name]] for name in shown}
    return TextTable(group_names(audit_groups(analysis.table.together)), columns)


def verified(analysis: Analysis) -> TextTable | None:
    """The share of each zone that has a diagnosis, unless everyone has."""
    audit = analysis.summary("audit")
    if not audit["n_no_outcome"].sum():
        return None
    columns = {
        f"{zone}, %": [_with_limits(share, None, None, _percent) for share in audit[name]]
        for zone, name in zip(ZONES.words, VERIFIED_BY_ZONE, strict=True)
    }
    return TextTable(group_names(audit_groups(analysis.table.together)), columns)


def cutoffs(analysis: Analysis) -> TextTable:
    summary, limits = analysis.summary("cutoffs"), analysis.cutoff_limits
    columns = {"Disease goes with": [f"{way} values" if way else "–" for way in summary["direction"]]}
    for side, heading in enumerate(("Lower cutoff", "Upper cutoff")):
        rows = zip(analysis.printed_cutoffs[:, side].tolist(), limits[:, side].tolist(), strict=True)
        columns[heading] = [
            "–" if math.isnan(value) else cutoff_text(value) + _bracket(low, high, _limit_text)
            for value, (low, high) in rows
        ]
    return TextTable(group_names(analysis.table.together.groups), columns)


def metrics(analysis: Analysis, headings: Mapping[str, str]) -> TextTable:
    columns = {}
    for metric, heading in headings.items():
        rows = analysis.summary("intervals").filter(pl.col("metric") == metric).select("estimate", "lower", "upper")
        rows = rows / 100 if metric.startswith("pct_") else rows
        columns[f"{heading}, %"] = [_with_limits(value, low, high, _percent) for value, low, high in rows.iter_rows()]
    return TextTable(group_names(analysis.table.groups), columns)


def confusion(analysis: Analysis) -> TextTable:
    summary = analysis.summary("confusion")

    def limited(name: str, text: Callable[[float], str]) -> list[str]:
        rows = summary.select(name, f"{name}_lower", f"{name}_upper").iter_rows()
        return [_with_limits(value, low, high, text) for value, low, high in rows]

    columns = {
        "With disease": [f"{count:,}" for count in summary["cases"]],
        "Without disease": [f"{count:,}" for count in summary["controls"]],
        "Chance of disease, %": limited("probability", _percent),
        "Likelihood ratio": limited("likelihood_ratio", lambda ratio: "∞" if math.isinf(ratio) else f"{ratio:.2f}"),
    }
    return TextTable(group_names(analysis.table.groups), columns, summary["zone"].head(3).to_list())


def _percent(share: float) -> str:
    return f"{100 * share:.1f}"


def _with_limits(value: float | None, low: float | None, high: float | None, text: Callable[[float], str]) -> str:
    return "–" if value is None else text(value) + _bracket(low, high, text)


def _bracket(low: float | None, high: float | None, text: Callable[[float], str]) -> str:
    return "" if low is None or high is None or math.isnan(low) else f" ({text(low)} to {text(high)})"
