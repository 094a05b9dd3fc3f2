"""The report's content. Jinja escapes every text."""

import base64
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import date
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import jinja2
from matplotlib.figure import Figure

from twocutoff_polars import _flags
from twocutoff_polars._errors import listing
from twocutoff_polars._outputs.figures.canvas import NothingToDrawError, png
from twocutoff_polars._outputs.figures.curves import draw_calibration, draw_dca, draw_roc
from twocutoff_polars._outputs.figures.forest import draw_forest
from twocutoff_polars._outputs.figures.lookups import draw_lookups
from twocutoff_polars._outputs.figures.sites import draw_sites
from twocutoff_polars._outputs.figures.zones import draw_zones
from twocutoff_polars._outputs.printing import method_name
from twocutoff_polars._outputs.report import tables
from twocutoff_polars._outputs.report.grid import row_names
from twocutoff_polars._outputs.report.methods import methods
from twocutoff_polars._outputs.report.subgroups import Subgroups
from twocutoff_polars._outputs.report.verdicts import Verdicts
from twocutoff_polars._outputs.report.zones import sentences
from twocutoff_polars._rules.base import percent
from twocutoff_polars._summaries.analysis import Analysis
from twocutoff_polars._summaries.audit import audit_groups
from twocutoff_polars._summaries.verdict import Targets, intended_prevalence
from twocutoff_polars._version import __version__

_FORESTS = ("rule_out_sensitivity", "rule_in_specificity")


@dataclass(frozen=True)
class Request:
    """What the call asked for, besides the roles."""

    targets: Targets
    cohort: Sequence[str] | None
    subgroups: Sequence[str]


def render(title: str, analyses: Sequence[Analysis], request: Request) -> str:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
    )
    environment.filters["percent"] = percent
    sections, origins = [], []
    for analysis in analyses:
        table, section = analysis.table, _of_cutoffs(analysis, request)
        # Analyses of the same rows and model share their account of who was included, and of the test itself.
        test = _of_test(analysis, request)
        origin = (test, table.roles.weights, table.roles.verification, table.history.scoring)
        sections.append(section | {"test": None if origin in origins else test | {"curves": _curves(analysis)}})
        origins.append(origin)
    versions = {"twocutoff_polars": __version__} | {
        name: import_module(name).__version__ for name in ("polars", "numpy", "xgboost")
    }
    page = environment.get_template("page.html")
    return page.render(title=title, sections=sections, versions=versions, today=date.today())


def _of_test(analysis: Analysis, request: Request) -> dict[str, Any]:
    """The tables that do not depend on the cutoffs."""
    return {
        "included": tables.included(analysis),
        "cohort": tables.cohort(analysis, request.cohort),
        "areas": tables.areas(analysis),
        "calibration": tables.calibration(analysis),
    }


def _of_cutoffs(analysis: Analysis, request: Request) -> dict[str, Any]:
    table, sites = analysis.table, analysis.by_site
    zoning = table.history.zoning
    rule = sites if zoning and zoning.cross_validation else analysis  # each left-out site has cutoffs of its own
    lookups, heterogeneity = tables.lookups(analysis), tables.heterogeneity(analysis)
    compares_cutoffs = table.roles.by and not lookups and analysis.summary("cutoffs")["c_L", "c_H"].n_unique() > 1
    verdicts = Verdicts.of(sites, request.targets)
    promises_shown = sites is analysis and verdicts.grid.columns.keys() >= {*tables.PROMISES.values()}
    return {
        "name": method_name(analysis.method),
        "roles": table.roles,
        "history": table.history,
        "verdicts": verdicts,
        "subgroups": [Subgroups.of(analysis, column) for column in request.subgroups],
        "sentences": sentences(rule),
        "flags": _flag_notes(analysis),
        "codes": listing(dict.fromkeys(code for code in analysis.summary("audit")["missing_codes"] if code), 10),
        "cutoffs": None if lookups else tables.cutoffs(rule),
        "lookups": lookups,
        "borrowing": tables.borrowing(analysis),
        "verified": tables.verified(analysis),
        "confusion": tables.confusion(analysis),
        "promises": None if promises_shown else tables.metrics(analysis, tables.PROMISES),
        "metrics": tables.metrics(analysis, tables.DECIDED),
        "prevalence": intended_prevalence(table),
        "at_prevalence": tables.at_prevalence(sites),
        "heterogeneity": heterogeneity,
        "methods": methods(analysis),
        "zones": _image(lambda: draw_zones([analysis], None, ("No disease", "Disease"), add_table=False)),
        "sites": _image(lambda: draw_sites(analysis)) if compares_cutoffs else None,
        "steps": _image(lambda: draw_lookups(table.together)) if lookups else None,
        "forests": [_image(partial(draw_forest, table, metric)) for metric in _FORESTS] if heterogeneity else [],
    }


def _flag_notes(analysis: Analysis) -> list[tuple[str, str, bool]]:
    """Each flag's meaning, the groups that have it, and whether it is serious."""
    table, flagged = analysis.table, defaultdict(list)
    for name, groups in (
        ("cutoffs", table.together.groups),
        ("audit", audit_groups(table.together)),
        ("intervals", table.groups),
        ("auc", table.groups),
    ):
        summary = analysis.summary(name)
        for group, text in zip(row_names(summary, groups), summary["flags"], strict=True):
            for flag in _flags.split(text):
                flagged[flag].append(group)
    return [
        (flag.meaning, listing((f"“{group}”" for group in dict.fromkeys(flagged[name])), 15), flag.advice is not None)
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
