"""The report's content. Jinja escapes every text."""

import base64
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import date
from importlib import import_module
from pathlib import Path
from typing import Any

import jinja2
from matplotlib.figure import Figure

from twocutoff_polars import _flags
from twocutoff_polars._errors import listing
from twocutoff_polars._frame.history import History
from twocutoff_polars._outputs.figures.canvas import NothingToDrawError, png
from twocutoff_polars._outputs.figures.curves import draw_calibration, draw_dca, draw_roc
from twocutoff_polars._outputs.figures.sites import draw_sites
from twocutoff_polars._outputs.figures.zones import draw_zones
from twocutoff_polars._outputs.printing import method_name
from twocutoff_polars._outputs.report import tables
from twocutoff_polars._outputs.report.tables import cutoff_text, group_names
from twocutoff_polars._risk.recipes import RECIPES, XGB_DEFAULTS
from twocutoff_polars._rules.base import percent
from twocutoff_polars._summaries.analysis import Analysis
from twocutoff_polars._summaries.audit import audit_groups
from twocutoff_polars._summaries.intervals import ITEMS
from twocutoff_polars._version import __version__

_MOST_SENTENCES = 12


def render(title: str, analyses: Sequence[Analysis]) -> str:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent), autoescape=True, undefined=jinja2.StrictUndefined
    )
    environment.filters["percent"] = percent
    sections, origins = [], []
    for analysis in analyses:
        section, history = _section(analysis), analysis.table.history
        # Analyses of the same rows and model share their account of who was included, and their curves.
        origin = (
            section["included"],
            analysis.table.roles.weights,
            analysis.table.roles.verification,
            history.scoring,
            history.zoning and history.zoning.cross_validation,
        )
        sections.append(
            section | {"repeats": origin in origins, "curves": {} if origin in origins else _curves(analysis)}
        )
        origins.append(origin)
    versions = {"twocutoff_polars": __version__} | {
        name: import_module(name).__version__ for name in ("polars", "numpy", "xgboost")
    }
    return environment.get_template("page.html").render(
        title=title, sections=sections, versions=versions, today=date.today(), xgb=XGB_DEFAULTS, recipes=RECIPES
    )


def _section(analysis: Analysis) -> dict[str, Any]:
    table = analysis.table
    groups = table.together.groups
    rows = zip(groups.shown_labels, analysis.summary("cutoffs")["direction"], analysis.printed_cutoffs, strict=True)
    texts = (_sentence(str(label[0]), way, *cutoffs.tolist(), history=table.history) for label, way, cutoffs in rows)
    sentences = list(zip(group_names(groups), texts, strict=True))
    return {
        "name": method_name(analysis.method),
        "roles": table.roles,
        "history": table.history,
        "sentences": sentences if len(sentences) <= _MOST_SENTENCES else [],
        "example": sentences[0] if sentences else None,
        "flags": _flag_notes(analysis),
        "codes": listing(dict.fromkeys(code for code in analysis.summary("audit")["missing_codes"] if code), 10),
        "included": tables.included(analysis),
        "verified": tables.verified(analysis),
        "cutoffs": tables.cutoffs(analysis),
        "confusion": tables.confusion(analysis),
        "promises": tables.metrics(analysis, tables.PROMISES),
        "metrics": tables.metrics(analysis, tables.DECIDED),
        "zones": _image(lambda: draw_zones([analysis], None, ("No disease", "Disease"), add_table=False)),
        "sites": _image(lambda: draw_sites(analysis)) if table.roles.by else None,
    }


def _flag_notes(analysis: Analysis) -> list[tuple[str, str, bool]]:
    """Each flag's meaning, the groups that have it, and whether it is serious."""
    table, flagged = analysis.table, defaultdict(list)
    for groups, texts in (
        (table.together.groups, analysis.summary("cutoffs")["flags"]),
        (audit_groups(table.together), analysis.summary("audit")["flags"]),
        (table.groups, analysis.summary("intervals")["flags"].gather_every(len(ITEMS))),
    ):
        for name, text in zip(group_names(groups), texts, strict=True):
            for flag in _flags.split(text):
                flagged[flag].append(name)
    return [
        (flag.meaning, listing(dict.fromkeys(flagged[name]), 15), flag.advice is not None)
        for name, flag in _flags.FLAGS.items()
        if name in flagged
    ]


def _curves(analysis: Analysis) -> dict[str, str | None]:
    images = {"roc": _image(lambda: draw_roc(analysis))}
    if analysis.table.roles.risk:
        images["calibration"] = _image(lambda: draw_calibration(analysis))
        images["dca"] = _image(lambda: draw_dca(analysis))
    return images


def _image(draw: Callable[[], Figure]) -> str | None:
    with suppress(NothingToDrawError):
        return base64.b64encode(png(draw())).decode()
    return None


def _sentence(biomarker: str, direction: str, low: float, high: float, *, history: History) -> str:
    if math.isnan(low) or math.isnan(high):
        return "No single pair of cutoffs can be given."
    subject = f"An adjusted risk (from {biomarker})" if history.on_risk else f"A value of {biomarker}"
    if_low, if_high = "rules the disease out (Negative)", "rules the disease in (Positive)"
    if direction == "lower":
        if_low, if_high = if_high, if_low
    closed = history.boundary
    if closed == "positive":
        closed = "right" if direction == "lower" else "left"
    below = "below" if closed in ("both", "left") else "at or below"
    above = "above" if closed in ("both", "right") else "at or above"
    first = f"{subject} {below} {cutoff_text(low)} {if_low}" if math.isfinite(low) else f"No value {if_low}"
    second = f"one {above} {cutoff_text(high)} {if_high}" if math.isfinite(high) else f"no value {if_high}"
    if low == high:
        return f"{first}; {second}. One cutoff serves both purposes."
    return f"{first}; {second}. Anything else is Indeterminate, and needs a further test."
