"""The report's tables: summaries as rows of text, and how groups and numbers are written in them."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import compress
from typing import Any

import numpy as np
import polars as pl

from twocutoff_polars._errors import DataError, OptionError
from twocutoff_polars._frame.bands import bands_of
from twocutoff_polars._frame.columns import check_plain
from twocutoff_polars._frame.groups import Groups
from twocutoff_polars._frame.history import TABLE_COLUMN
from twocutoff_polars._frame.labels import key_text
from twocutoff_polars._frame.privacy import FEW, is_private
from twocutoff_polars._frame.table import Table
from twocutoff_polars._frame.varying import Covariates, stored_lookups
from twocutoff_polars._frame.zones import ZONES
from twocutoff_polars._outputs.figures.canvas import site_name
from twocutoff_polars._outputs.manuscript import Style, tabulate
from twocutoff_polars._outputs.printing import TITLES, in_full
from twocutoff_polars._outputs.report.disclosure import counted, evaluated, measured, people
from twocutoff_polars._rules.base import percent
from twocutoff_polars._stats.covariate_cutoffs import Axis
from twocutoff_polars._stats.proportions import OF_THE_DECIDED, PROMISED
from twocutoff_polars._summaries.analysis import Analysis, labels_in
from twocutoff_polars._summaries.audit import VERIFIED_BY_ZONE, audit_groups
from twocutoff_polars._summaries.cohort import FEWEST_PEOPLE, cohort_table
from twocutoff_polars._summaries.comparisons import subgroups_table
from twocutoff_polars._summaries.cutoffs import printable_second_cutoffs
from twocutoff_polars._summaries.verdict import Targets

_STYLE = Style()
FEW_GROUPS = 6  # so many get a sentence, or a cohort table, each

PROMISES = {metric: f"{TITLES[metric]}, %" for metric in PROMISED}
DECIDED = {metric: f"{TITLES[metric]}, %" for metric in OF_THE_DECIDED}
HEADINGS = PROMISES | DECIDED | {"auc": TITLES["auc"]}
_CALIBRATION = {
    "intercept": "Intercept",
    "slope": "Slope",
    "observed_expected": "Observed / expected",
    "brier": "Brier score",
    "ici": "ICI",
}
_SCORES = {"biomarker": "AUC of the biomarker", "adjusted_risk": "AUC of the risk"}
_CLASSES = {"cases": "With disease", "controls": "Without disease", "no outcome": "No diagnosis"}
_CUTOFFS = {"c_L": "Lower cutoff", "c_H": "Upper cutoff"}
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

_COMPARED = [*PROMISES, "auc"]


@dataclass(frozen=True)
class Grid:
    """Everything has an entry for each row. A cell of None is shown as a dash."""

    names: Sequence[str]  # of the groups
    columns: Mapping[str, Sequence[str | None]]
    items: Sequence[str] = ()  # what each row is about, where a group has several


@dataclass(frozen=True)
class Subgroups:
    """The report's account of one column's levels."""

    column: str
    reference: str | None
    levels: Grid | None
    differences: Grid | None
    hidden: bool  # whether a level is left out

    @classmethod
    def of(cls, analysis: Analysis, column: str, judged: bool) -> Subgroups:
        """The levels' performance if the analysis is `judged`, and otherwise their zones."""
        _check_column(analysis.table, column)
        whole = analysis.grouped_by([*(key for key in analysis.table.roles.by if key != column), column])
        if not judged:
            apart = counted(whole)
            return cls(column, None, zone_counts(apart), None, hidden=apart is not whole)
        apart = evaluated(whole)
        levels = metrics(apart, PROMISES) if len(apart.table.groups) else None
        if apart is not whole and apart.table.groups.keys[column].drop_nulls().n_unique() < 2:
            return cls(column, None, levels, None, hidden=True)
        summary = tabulate(subgroups_table(apart.table, column))
        summary = summary.filter(summary["metric"].is_in(_COMPARED))
        columns = {
            "Difference": summary["difference"].to_list(),
            "p": summary["p_value"].to_list(),
            "Adjusted p": summary["p_adjusted"].to_list(),
        }
        items = [HEADINGS[metric].replace("%", "points") for metric in summary["metric"]]
        differences = Grid(row_names(summary, apart.table.groups), columns, items)
        reference = next(iter(key_text(summary["versus"])), None)
        return cls(column, reference, levels, differences, hidden=apart is not whole)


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


def cutoff_text(value: float) -> str:
    return ("−∞" if value < 0 else "∞") if math.isinf(value) else in_full(value)


def included(analysis: Analysis) -> Grid:
    audit = analysis.summary("audit")
    always = ("n_rows", "n_used") if analysis.has_outcomes else ("n_rows",)
    shown = [name for name in _COUNTS if name in always or audit[name].sum()]
    columns = {_COUNTS[name]: _counts(audit[name].fill_null(0)) for name in shown}
    return Grid(group_names(audit_groups(analysis.table.together)), columns)


def verified(analysis: Analysis) -> Grid | None:
    """The share of each zone that has a diagnosis, unless everyone has."""
    audit = analysis.summary("audit")
    if not audit["n_no_outcome"].sum():
        return None
    columns = {
        f"{zone}, %": _percentages(audit[name]) for zone, name in zip(ZONES.words, VERIFIED_BY_ZONE, strict=True)
    }
    return Grid(group_names(audit_groups(analysis.table.together)), columns)


def zone_counts(analysis: Analysis) -> Grid | None:
    groups = analysis.table.together.groups
    if not len(groups):
        return None
    summary = tabulate(analysis.summary("zone_counts"))
    columns: dict[str, Sequence[str | None]] = {}
    for zone in ZONES.words:
        rows = summary.filter(zone=zone)
        columns |= {zone: _counts(rows["n"]), f"{zone}, %": rows["share"].to_list()}
    return Grid(group_names(groups), columns)


def cohort(analysis: Analysis, asked: Sequence[str] | None, categories: Sequence[str] | None) -> Grid | None:
    """Many sites are described together."""
    table = analysis.table.together
    names = (*table.roles.confounders, *table.history.vary_with) if asked is None else asked
    if len(table.groups) > FEW_GROUPS:
        table = analysis.grouped_by(()).table.together
    figures = cohort_table(table, names, categories)
    summary = tabulate(figures).with_columns(figures["skewed"])
    if not summary.height:
        return None
    classes = {name: rows for name in _CLASSES if (rows := summary.filter(among=name)).height}
    lines = classes["cases"]
    items = [
        f"{name}: {level}" if level is not None else f"{name}, {'median [quartiles]' if skewed else 'mean (SD)'}"
        for name, level, skewed in lines["column", "level", "skewed"].rows()
    ]
    shown = [name for name in classes if analysis.has_outcomes or name == "no outcome"]
    columns = {_CLASSES[name]: classes[name]["value"].to_list() for name in shown}
    if lines["smd"].count():
        columns["Standardised difference"] = lines["smd"].to_list()
    return Grid(row_names(lines, table.groups), columns, items)


def cutoffs(analysis: Analysis) -> Grid | None:
    """None if no group has one pair of cutoffs."""
    summary, limits = analysis.summary("cutoffs"), analysis.cutoff_limits
    if not summary["c_L"].count() + summary["c_H"].count():
        return None
    # A limit that is the cutoff itself is rounded as that is.
    is_cutoff = np.isclose(limits, summary["c_L", "c_H"].to_numpy()[..., None], rtol=1e-12, atol=0)
    limits = np.where(is_cutoff, analysis.printed_cutoffs[..., None], limits)
    columns = {"Disease goes with": _directions(summary)}
    for side, heading in enumerate(_CUTOFFS.values()):
        rows = zip(analysis.printed_cutoffs[:, side].tolist(), limits[:, side].tolist(), strict=True)
        columns[heading] = [_cutoff_cell(value, *ends) for value, ends in rows]
    if second := analysis.table.roles.second:
        columns[f"{second}: disease goes with"] = _directions(analysis.summary("rule").filter(reflex_stage=2))
        for heading, own in zip(_CUTOFFS.values(), printable_second_cutoffs(analysis.table.together).T, strict=True):
            columns[f"{second}: {heading.lower()}"] = list(map(_cutoff_cell, own.tolist()))
    return Grid(group_names(analysis.table.together.groups), columns)


def lookups(analysis: Analysis) -> tuple[Grid | None, bool]:
    """The cutoffs of each band, where they vary with the patient, and whether any band is left out."""
    table = analysis.table.together
    if not table.ours(TABLE_COLUMN):
        return None, False
    summary = analysis.summary("rule")
    if not summary["c_L"].count():  # the groups pool several tables
        return None, False
    names, rare = table.history.vary_with, set(_rare_bands(table))
    bands = [list(filter(None, (_band(name, row) for name in names))) for row in summary.rows(named=True)]
    labels = labels_in(summary, list(table.groups.keys))
    shown = [rare.isdisjoint((label, band) for band in own) for label, own in zip(labels, bands, strict=True)]
    summary = summary.filter(pl.Series(shown))
    columns = {"Disease goes with": _directions(summary)}
    columns |= {heading: list(map(_cutoff_cell, summary[name])) for name, heading in _CUTOFFS.items()}
    items = ["; ".join(own) or "Anyone else" for own in compress(bands, shown)]
    return Grid(row_names(summary, table.groups), columns, items), not all(shown)


def metrics(analysis: Analysis, headings: Mapping[str, str], summary: str = "intervals") -> Grid | None:
    if not analysis.offers(summary):
        return None
    columns = {heading: cells(analysis.summary(summary), metric) for metric, heading in headings.items()}
    return Grid(group_names(analysis.table.groups), columns)


def expected(held_out: Analysis, own: Analysis) -> Grid:
    """The held-out figures for what was promised, with the numbers that they rest on."""
    summary = own.expected(held_out)
    targets = Targets().of_metrics(own.table.history)
    aimed = {metric: f"{HEADINGS[metric]} (target {percent(target)})" for metric, target in targets.items() if target}
    columns = {heading: cells(summary, metric) for metric, heading in (PROMISES | aimed).items()}
    columns |= {_CLASSES[of]: _counts(held_out.summary("performance")[of]) for of in ("cases", "controls")}
    return Grid(group_names(own.table.groups), columns)


def at_prevalence(analysis: Analysis) -> Grid | None:
    return metrics(analysis, {name: HEADINGS[name] for name in ("npv", "ppv", "pct_indeterminate")}, "at_prevalence")


def calibration(analysis: Analysis) -> Grid | None:
    return metrics(analysis, _CALIBRATION, "calibration")


def areas(analysis: Analysis) -> Grid:
    summary = tabulate(analysis.summary("auc"))
    columns = {heading: summary.filter(score=score)["auc"].to_list() for score, heading in _SCORES.items()}
    return Grid(group_names(analysis.table.groups), {heading: own for heading, own in columns.items() if own})


def confusion(analysis: Analysis) -> Grid:
    summary = tabulate(analysis.summary("confusion"))
    columns = {
        "With disease": _counts(summary["cases"]),
        "Without disease": _counts(summary["controls"]),
        "Chance of disease, %": summary["probability"].to_list(),
        "Likelihood ratio": summary["likelihood_ratio"].to_list(),
    }
    return Grid(row_names(summary, analysis.table.groups), columns, summary["zone"].to_list())


def heterogeneity(analysis: Analysis) -> Grid | None:
    if not analysis.offers("heterogeneity"):
        return None
    summary = tabulate(analysis.summary("heterogeneity")).filter(pl.col("metric").is_in(_COMPARED))
    columns = {
        "Sites": _counts(summary["sites"]),
        "A typical site": summary["estimate"].to_list(),
        "A new site": summary["prediction"].to_list(),
        "SD between sites, log odds": [None if tau is None else f"{tau:.2f}" for tau in summary["tau"]],
    }
    items = [HEADINGS[metric] for metric in summary["metric"]]
    return Grid(row_names(summary, analysis.table.grouped(())), columns, items)


def borrowing(analysis: Analysis, shown: Groups) -> Grid | None:
    """It is worked out from all groups, since all of them lent."""
    if not analysis.offers("borrowing"):
        return None
    try:
        summary = analysis.summary("borrowing")
    except DataError:  # some of the rows that lent have been filtered out
        return None
    labels = set(shown.labels)
    summary = summary.filter(pl.Series([label in labels for label in analysis.table.together.groups.labels]))
    columns = {
        "Own rows with disease": _counts(summary["cases"]),
        "With borrowing, worth (disease)": _counts(summary["worth_cases"]),
        "Rule-out cutoff borrowed, %": _percentages(summary["borrowed_rule_out"]),
        "Own rows without disease": _counts(summary["controls"]),
        "With borrowing, worth (no disease)": _counts(summary["worth_controls"]),
        "Rule-in cutoff borrowed, %": _percentages(summary["borrowed_rule_in"]),
        "Chance that it is unlike the rest, %": _percentages(summary["p_unlike"]),
    }
    return Grid(group_names(shown), columns)


def _counts(values: Iterable[float | None]) -> list[str | None]:
    return [None if value is None else f"{value:,.0f}" for value in values]


def _percentages(shares: Iterable[float | None]) -> list[str | None]:
    return [_STYLE.cell("probability", share, None, None) for share in shares]


def _rare_bands(table: Table) -> Iterator[tuple[tuple[str | None, ...], str | None]]:
    """Each group's bands of too few people. Ranges of numbers that came from elsewhere tell nothing of these people."""
    groups, counted = table.groups, measured(table)
    read = cache(lambda name, levels: Covariates.like(table, [name], [Axis(levels=levels)]).values[0])
    for group, lookup in enumerate(stored_lookups(table)):
        rows = groups.row_numbers(group, counted)
        for name, axis in zip(table.history.vary_with, lookup.axes if lookup else (), strict=False):
            if axis.levels or table.history.derived_rule:
                band = axis.band_of(read(name, axis.levels)[rows])
                few = people(table, rows[band >= 0], band[band >= 0], len(axis)) < FEWEST_PEOPLE
                yield from ((groups.labels[group], _band(name, own)) for own in compress(bands_of(name, axis), few))


def _directions(summary: pl.DataFrame) -> list[str | None]:
    return [way and f"{way} values" for way in summary["direction"]]


def _cutoff_cell(value: float | None, lower: float | None = None, upper: float | None = None) -> str | None:
    """The cutoff keeps all of its digits, so that it can be copied."""
    if value is None or math.isnan(value):
        return None
    limits = _STYLE.cell("c_L", None, lower, upper)
    return f"{cutoff_text(value)} ({limits})" if limits else cutoff_text(value)


def _band(name: str, row: Mapping[str, Any]) -> str | None:
    if (level := row.get(f"{name}_is")) is not None:
        return f"{name} is {level}"
    ends = [f"{word} {in_full(end)}" for word in ("from", "below") if (end := row.get(f"{name}_{word}")) is not None]
    return f"{name} {' to '.join(ends)}" if ends else None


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
