"""The report's content. Jinja escapes every text, and pandas every table cell."""

import base64
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from datetime import date
from importlib.metadata import version
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
import pandas as pd
import polars as pl
from markupsafe import Markup
from matplotlib.figure import Figure

from twocutoff_polars import _flags
from twocutoff_polars._errors import DataError, listing
from twocutoff_polars._frame.groups import Groups
from twocutoff_polars._frame.table import Table
from twocutoff_polars._numeric.metrics import METRICS
from twocutoff_polars._numeric.options import XGB_DEFAULTS
from twocutoff_polars._outputs.canvas import png, site_name
from twocutoff_polars._outputs.plot_curves import draw_calibration, draw_dca, draw_roc
from twocutoff_polars._outputs.plot_sites import cutoff_limits, draw_sites
from twocutoff_polars._outputs.plot_zones import draw_zones
from twocutoff_polars._outputs.printing import method_name, number
from twocutoff_polars._summaries.audit import audit_table
from twocutoff_polars._summaries.curves import THRESHOLDS
from twocutoff_polars._summaries.intervals import intervals_table
from twocutoff_polars._summaries.performance import confusion_table, cutoffs_table
from twocutoff_polars._version import __version__

_MOST_SENTENCES = 12
_HEADINGS = {
    "rule_out_sensitivity": "Disease not ruled out",
    "rule_in_specificity": "No disease, not ruled in",
    "pct_indeterminate": "In the gray zone",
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


def render(title: str, tables: Mapping[str, Table], intervals: pl.DataFrame | None) -> str:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent), autoescape=True, undefined=jinja2.StrictUndefined
    )
    environment.filters["percent"] = lambda share: f"{100 * share:g}%"
    analyses, shared = [], set()
    for method, table in tables.items():
        own = None if intervals is None else intervals.filter(pl.col("method") == method)
        analysis = _analysis(method, table, own if own is not None and own.height else None)
        # Analyses of the same rows and model share their account of who was included, and their curves.
        roles = table.roles
        origin = (analysis["included"], roles.fit and roles.fit.to_json(), str(roles.cross_validation))
        analysis["repeats"] = origin in shared
        analysis["curves"] = [] if origin in shared else _curves(table)
        shared.add(origin)
        analyses.append(analysis)
    versions = {"twocutoff_polars": __version__} | {name: version(name) for name in ("polars", "numpy", "xgboost")}
    page = environment.get_template("report.html")
    return page.render(title=title, analyses=analyses, versions=versions, today=date.today(), xgb=XGB_DEFAULTS)


def _analysis(method: str, table: Table, intervals: pl.DataFrame | None) -> dict[str, Any]:
    whole = table.together()
    names, split_names = _names(whole.groups), _names(table.groups)
    cutoffs = cutoffs_table(whole).to_dicts()
    everyone = whole.grouped(table.roles.by, blank_rows=True)
    audit = audit_table(whole, everyone)
    metrics = intervals_table(table, 0.95, 0)
    limits = cutoff_limits(table, metrics if intervals is None else intervals)
    flagged: dict[str, list[str]] = defaultdict(list)
    small = metrics["flags"][:: len(METRICS) + 2]
    for groups, texts in (
        (names, [row["flags"] for row in cutoffs]),
        (_names(everyone), audit["flags"]),
        (split_names, small),
    ):
        for name, text in zip(groups, texts, strict=True):
            for flag in _flags.split(text):
                flagged[flag].append(name)
    counts = {
        heading: audit[name] for name, heading in _COUNTS.items() if name in ("n_rows", "n_used") or audit[name].sum()
    }
    closed = table.roles.options.get("closed", "both")
    return {
        "name": method_name(method),
        "roles": table.roles,
        "sentences": [
            (name, _sentence(row, table.roles.on_risk, closed))
            for name, row in zip(names, cutoffs, strict=True)
            if len(cutoffs) <= _MOST_SENTENCES
        ],
        "example": (names[0], _sentence(cutoffs[0], table.roles.on_risk, closed)) if cutoffs else None,
        "cutoffs": _html(
            names,
            {
                "Disease goes with": [f"{row['direction']} values" if row["direction"] else "–" for row in cutoffs],
                "Lower cutoff": [
                    _with_limits(row["c_L"], own[0, 0], own[0, 1], _cutoff)
                    for row, own in zip(cutoffs, limits, strict=True)
                ],
                "Upper cutoff": [
                    _with_limits(row["c_H"], own[1, 0], own[1, 1], _cutoff)
                    for row, own in zip(cutoffs, limits, strict=True)
                ],
            },
        ),
        "included": _html(_names(everyone), {h: [f"{n or 0:,}" for n in column] for h, column in counts.items()}),
        "codes": listing(dict.fromkeys(code for code in audit["missing_codes"] if code), 10),
        "confusion": _confusion(split_names, confusion_table(table, 0.95)),
        "promises": _metrics(split_names, metrics, list(_HEADINGS)[:3]),
        "metrics": _metrics(split_names, metrics, list(_HEADINGS)[3:]),
        "flags": [
            (flag.meaning, listing(dict.fromkeys(flagged[name]), 15), flag.advice is not None)
            for name, flag in _flags.FLAGS.items()
            if name in flagged
        ],
        "zones": _image(lambda: draw_zones({method: table}, None, ("No disease", "Disease"), add_table=False)),
        "sites": _image(lambda: draw_sites(table, metrics if intervals is None else intervals))
        if table.roles.by
        else None,
    }


def _curves(table: Table) -> list[tuple[str, str]]:
    images = {"roc": _image(lambda: draw_roc(table))}
    if table.has(table.roles.risk):
        images["calibration"] = _image(lambda: draw_calibration(table))
        images["dca"] = _image(lambda: draw_dca(table, np.array(THRESHOLDS)))
    return [(name, image) for name, image in images.items() if image]


def _image(draw: Callable[[], Figure]) -> str | None:
    with suppress(DataError):  # a figure with nothing to show is left out
        return base64.b64encode(png(draw())).decode()
    return None


def _names(groups: Groups) -> list[str]:
    """Groups are named by their keys, and by their biomarker unless all have the same."""
    skip = len(set(groups.biomarkers)) == 1 and groups.keys.width > 1
    return [site_name(label[skip:]) for label in groups.labels]


def _cutoff(value: float) -> str:
    return ("−∞" if value < 0 else "∞") if math.isinf(value) else number(value, 4)


def _percent(share: float) -> str:
    return f"{100 * share:.1f}"


def _with_limits(value: float | None, low: float | None, high: float | None, text: Callable[[float], str]) -> str:
    if value is None:
        return "–"
    return (
        text(value)
        if low is None or high is None or math.isnan(low)
        else f"{text(value)} ({text(low)} to {text(high)})"
    )


def _sentence(row: Mapping[str, Any], on_risk: bool, closed: str) -> str:
    low, high = row["c_L"], row["c_H"]
    if low is None or high is None:
        return "No single pair of cutoffs can be given."
    subject = f"An adjusted risk (from {row['biomarker']})" if on_risk else f"A value of {row['biomarker']}"
    ends = ["rules the disease out (Negative)", "rules the disease in (Positive)"][
        :: -1 if row["direction"] == "lower" else 1
    ]
    below = "below" if closed in ("both", "left") else "at or below"
    above = "above" if closed in ("both", "right") else "at or above"
    first = f"{subject} {below} {_cutoff(low)} {ends[0]}" if math.isfinite(low) else f"No value {ends[0]}"
    second = f"one {above} {_cutoff(high)} {ends[1]}" if math.isfinite(high) else f"no value {ends[1]}"
    rest = (
        "One cutoff serves both purposes."
        if low == high
        else "Anything else is Indeterminate, and needs a further test."
    )
    return f"{first}; {second}. {rest}"


def _html(names: Sequence[Any] | pd.MultiIndex, columns: Mapping[str, Iterable[str]]) -> Markup:
    with pd.option_context("display.max_colwidth", None):
        return Markup(pd.DataFrame(columns, index=names).to_html(escape=True, border=0))


def _metrics(names: Sequence[str], intervals: pl.DataFrame, metrics: Sequence[str]) -> Markup:
    columns = {}
    for metric in metrics:
        rows = intervals.filter(pl.col("metric") == metric).select("estimate", "lower", "upper")
        rows = rows / 100 if metric.startswith("pct_") else rows
        columns[f"{_HEADINGS[metric]}, %"] = [_with_limits(a, b, c, _percent) for a, b, c in rows.iter_rows()]
    return _html(names, columns)


def _confusion(names: Sequence[str], confusion: pl.DataFrame) -> Markup:
    def limited(name: str, text: Callable[[float], str]) -> list[str]:
        rows = confusion.select(name, f"{name}_lower", f"{name}_upper").iter_rows()
        return [_with_limits(a, b, c, text) for a, b, c in rows]

    index = pd.MultiIndex.from_arrays([np.repeat(np.array(names, object), 3), confusion["zone"].to_list()])
    return _html(
        index,
        {
            "With disease": [f"{count:,}" for count in confusion["cases"]],
            "Without disease": [f"{count:,}" for count in confusion["controls"]],
            "Chance of disease, %": limited("probability", _percent),
            "Likelihood ratio": limited("likelihood_ratio", lambda ratio: "∞" if math.isinf(ratio) else f"{ratio:.2f}"),
        },
    )
