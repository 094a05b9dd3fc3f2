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
from twocutoff_polars._errors import DataError, listing
from twocutoff_polars._frame.lazy import FrameLike
from twocutoff_polars._outputs.figures.canvas import Look, NothingToDrawError, png
from twocutoff_polars._outputs.figures.curves import draw_calibration, draw_dca, draw_roc
from twocutoff_polars._outputs.figures.sites import draw_forest, draw_lookups, draw_sites
from twocutoff_polars._outputs.figures.zones import draw_zones
from twocutoff_polars._outputs.printing import method_name
from twocutoff_polars._outputs.report import tables
from twocutoff_polars._outputs.report.disclosure import counted, described, evaluated
from twocutoff_polars._outputs.report.flow import flows
from twocutoff_polars._outputs.report.tables import Subgroups, row_names
from twocutoff_polars._outputs.report.text import Study, Verdicts, adjustment, methods, sentences
from twocutoff_polars._rules.base import percent
from twocutoff_polars._summaries.analysis import Analysis, share_intervals
from twocutoff_polars._summaries.audit import audit_groups
from twocutoff_polars._summaries.cohort import FEWEST_PEOPLE
from twocutoff_polars._summaries.verdict import Targets, intended_prevalence
from twocutoff_polars._version import __version__

_FORESTS = ("rule_out_sensitivity", "rule_in_specificity")


@dataclass(frozen=True)
class Request:
    """What the call asked for, besides the roles."""

    targets: Targets
    cohort: Sequence[str] | None
    subgroups: Sequence[str]
    categories: Sequence[str] | None
    look: Look
    study: Study


def render(title: str, analyses: Sequence[Analysis], intervals: FrameLike | None, request: Request) -> str:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
    )
    environment.filters["percent"] = percent
    sections, origins = [], []
    parts = [described(whole) for whole in analyses]
    if not all(len(part.table.groups) for part in parts):
        raise DataError(
            f"The report describes no group of fewer than {FEWEST_PEOPLE} people, and every group is that small. "
            "Pool groups with by=[], or use count_zones() or evaluate() instead."
        )
    share_intervals(parts, intervals)
    for whole, analysis in zip(analyses, parts, strict=True):
        judged = _judged(analysis)
        table, section = analysis.table, _of_cutoffs(whole, analysis, judged, request)
        # Analyses of the same rows and model share their account of who was included, and of the test itself.
        test = _of_test(analysis, judged, request)
        origin = (test, table.roles.weights, table.roles.verification, table.history.scoring)
        sections.append(
            section
            | {"test": None if origin in origins else test | {"curves": judged and _curves(judged, request.look)}}
        )
        origins.append(origin)
    versions = {"twocutoff_polars": __version__} | {
        name: import_module(name).__version__ for name in ("polars", "numpy", "xgboost")
    }
    page = environment.get_template("page.html")
    return page.render(title=title, sections=sections, versions=versions, today=date.today())


def _judged(analysis: Analysis) -> Analysis | None:
    """The groups whose performance may be described, if any of them has outcomes."""
    judged = evaluated(analysis)
    return judged if judged.has_outcomes else None


def _of_test(analysis: Analysis, judged: Analysis | None, request: Request) -> dict[str, Any]:
    """The tables that do not depend on the cutoffs."""
    people = {
        "included": tables.included(analysis),
        "cohort": tables.cohort(analysis, request.cohort, request.categories),
    }
    if judged is None:
        return people
    return people | {
        "areas": tables.areas(judged),
        "calibration": tables.calibration(judged),
        "apparent": judged.table.provenance.apparent_risk.max(),
    }


def _of_cutoffs(whole: Analysis, analysis: Analysis, judged: Analysis | None, request: Request) -> dict[str, Any]:
    """`analysis` has the groups that may be described, and `judged` those whose performance may be."""
    table, zoning = analysis.table, analysis.table.history.zoning
    # Each left-out site has cutoffs of its own.
    rule = described(analysis.by_site) if zoning and zoning.cross_validation else analysis
    rule = rule if len(rule.table.groups) else analysis
    (lookups, hidden_bands), zoned = tables.lookups(analysis), counted(analysis)
    compares_cutoffs = table.roles.by and not lookups and analysis.summary("cutoffs")["c_L", "c_H"].n_unique() > 1
    all_judged = judged and not analysis.summary("audit")["n_no_outcome"].sum()  # then the confusion table has them
    drawn, labels = (judged, ("No disease", "Disease")) if judged else (zoned, None)
    look, notes = request.look, _flag_notes(analysis, judged)
    names = look.labels({str(label[0]): str(label[0]) for label in table.groups.shown_labels}, shorten=False)
    section = {
        "name": method_name(analysis.method),
        "roles": table.roles,
        "history": table.history,
        "has_outcomes": whole.has_outcomes,
        "verdicts": None,
        "hidden_groups": zoned.table.height < whole.table.height,
        "hidden_bands": hidden_bands,
        "subgroups": [Subgroups.of(analysis, column, judged is not None) for column in request.subgroups],
        "expected": None,
        "sentences": sentences(rule, names),
        "adjustment": adjustment(table),
        "cautions": [note for flag, note in notes.items() if flag.is_caution],
        "notes": [note for flag, note in notes.items() if not flag.is_caution],
        "codes": listing(dict.fromkeys(code for code in analysis.summary("audit")["missing_codes"] if code), 10),
        "cutoffs": None if lookups else tables.cutoffs(rule),
        "lookups": lookups,
        "borrowing": tables.borrowing(whole, table.together.groups),
        "verified": judged and tables.verified(judged),
        "zone_counts": None if all_judged else tables.zone_counts(zoned),
        "methods": methods(judged or analysis, judged is not None, request.study),
        "flows": flows(zoned.table, judged is analysis, names),
        "zones": _image(lambda: draw_zones([drawn], None, labels, False, look)),
        "sites": _image(lambda: draw_sites(analysis, look)) if compares_cutoffs else None,
        "steps": _image(lambda: draw_lookups(table.together, look)) if lookups and not hidden_bands else None,
    }
    return section | _of_performance(whole, analysis, judged, request) if judged else section


def _of_performance(whole: Analysis, analysis: Analysis, judged: Analysis, request: Request) -> dict[str, Any]:
    table = analysis.table
    sites = judged if analysis.by_site is analysis else evaluated(analysis.by_site)
    sites = sites if len(sites.table.groups) else judged
    pooled = judged.offers("heterogeneity") and not table.roles.by  # it would take its sites from the earlier steps
    across = evaluated(judged.grouped_by(table.history.sites)) if pooled else judged
    heterogeneity, verdicts = tables.heterogeneity(across), Verdicts.of(sites, request.targets)
    held_out = whole.cross_validated()
    held_out = held_out and _judged(held_out)
    # In the rows that set the cutoffs, no target can be met, so only a miss or a question calls for a verdict.
    has_verdict = held_out is None or verdicts.any_missed or request.targets != Targets()
    promises_shown = has_verdict and sites is judged and verdicts.grid.columns.keys() >= {*tables.PROMISES.values()}
    shown = (counted(analysis), judged, sites, across)
    return {
        "verdicts": verdicts,
        "has_verdict": has_verdict,
        "expected": held_out and tables.expected(held_out, judged),
        "hidden_groups": any(part.table.height < whole.table.height for part in shown),
        "confusion": tables.confusion(judged),
        "promises": None if promises_shown else tables.metrics(judged, tables.PROMISES),
        "metrics": tables.metrics(judged, tables.DECIDED),
        "prevalence": intended_prevalence(table),
        "at_prevalence": tables.at_prevalence(sites),
        "heterogeneity": heterogeneity,
        "forests": [
            _image(partial(draw_forest, across.table, metric, request.look)) for metric in _FORESTS if heterogeneity
        ],
    }


def _flag_notes(analysis: Analysis, judged: Analysis | None) -> dict[_flags.Flag, tuple[str, str]]:
    """For each flag that was raised: its meaning, and the groups that have it."""
    table, flagged = analysis.table, defaultdict(list)
    for summary, groups in (
        (analysis.summary("cutoffs"), table.together.groups),
        (analysis.summary("audit"), audit_groups(table.together)),
        *([(judged.summary(name), judged.table.groups) for name in ("intervals", "auc")] if judged else []),
    ):
        for group, text in zip(row_names(summary, groups), summary["flags"], strict=True):
            for flag in _flags.split(text):
                flagged[flag].append(group)
    return {
        flag: (flag.meaning, listing((f"“{group}”" for group in dict.fromkeys(flagged[name])), 15))
        for name, flag in _flags.FLAGS.items()
        if name in flagged
    }


def _curves(analysis: Analysis, look: Look) -> dict[str, str | None]:
    images = {"roc": _image(lambda: draw_roc(analysis, look=look))}
    if analysis.table.roles.risk:
        images["calibration"] = _image(lambda: draw_calibration(analysis, look=look))
        images["dca"] = _image(lambda: draw_dca(analysis, look=look))
    return images


def _image(draw: Callable[[], Figure]) -> str | None:
    with suppress(NothingToDrawError):
        return base64.b64encode(png(draw())).decode()
    return None
