"""The report's first lines: the verdict on each target, in words and as a table."""

from collections.abc import Sequence
from dataclasses import dataclass

import polars as pl

from twocutoff_polars._errors import listing
from twocutoff_polars._outputs.report.grid import FEW_GROUPS, Grid, cells, group_names
from twocutoff_polars._outputs.report.tables import HEADINGS
from twocutoff_polars._rules.base import percent
from twocutoff_polars._summaries.analysis import Analysis
from twocutoff_polars._summaries.verdict import ALPHA, MISSED, VERDICTS, Targets, intended_prevalence, verdict_table

_TARGETS = {  # a metric's name in a sentence, and the zone that rests on it
    "rule_out_sensitivity": ("sensitivity", "Negative"),
    "npv": ("NPV", "Negative"),
    "rule_in_specificity": ("specificity", "Positive"),
    "ppv": ("PPV", "Positive"),
}
_EVIDENCE = {
    "apparent": (
        "Apparent, not validated",
        "Rows that took part in making the rule can show that a target was missed, but never that it is met.",
    ),
    "test rows": ("Validated on test rows", "The “test” rows took no part in making the rule."),
    "cross-validated": (
        "Cross-validated",
        "Each row was classified by cutoffs that were derived without it. That tests the method in this population, "
        "and not one pair of cutoffs.",
    ),
    "left out": (
        "Validated by leaving out",
        "Each site was classified by cutoffs that were derived from the other sites alone.",
    ),
    "fixed": (
        "Validated, if the cutoffs came from other people",
        "They were not derived in this analysis, which cannot tell where they came from. For any rows that took part "
        "in making them, the figures are only apparent.",
    ),
}


@dataclass(frozen=True)
class Finding:
    """How the groups fared against one target."""

    target: str
    zone: str
    groups: dict[str, str]  # for each verdict that was given, where; empty if there is only one group


@dataclass(frozen=True)
class Verdicts:
    findings: Sequence[Finding]
    evidence: Sequence[tuple[str, str]]
    grid: Grid
    any_missed: bool

    @classmethod
    def of(cls, analysis: Analysis, given: Targets) -> "Verdicts":
        table = analysis.table
        summary, names = verdict_table(table, given), group_names(table.groups)
        findings, columns = [], {}
        for metric, target in given.of_metrics(table.history).items():
            rows = summary.filter(metric=metric)
            columns[HEADINGS[metric]] = cells(rows, metric)
            if target is not None:
                word, zone = _TARGETS[metric]
                name = f"{word} target of {percent(target)}"
                columns[name[0].upper() + name[1:]] = _marked(rows) if len(names) > 1 else rows["verdict"].to_list()
                if metric in ("npv", "ppv"):
                    name += _at(intended_prevalence(table))
                findings.append(Finding(name, zone, _where(names, rows["verdict"].to_list())))
        columns |= _gray_zone(analysis)
        evidence = [texts for kind, texts in _EVIDENCE.items() if kind in summary["evidence"]]
        return cls(findings, evidence, Grid(names, columns), MISSED in summary["verdict"])


def _gray_zone(analysis: Analysis) -> dict[str, list[str | None]]:
    """Its share, at the same prevalence as the predictive values beside it."""
    if analysis.offers("at_prevalence"):
        return {"Gray at that prevalence, %": cells(analysis.summary("at_prevalence"), "pct_indeterminate")}
    return {HEADINGS["pct_indeterminate"]: cells(analysis.summary("intervals"), "pct_indeterminate")}


def _at(prevalence: float | None) -> str:
    return f", at a prevalence of {percent(prevalence)}," if prevalence else ", at the prevalence in these rows,"


def _marked(rows: pl.DataFrame) -> list[str | None]:
    """The verdicts, with a star on each miss that the number of tests does not explain."""
    pairs = rows["verdict", "p_adjusted"].rows()
    return [f"{MISSED}*" if verdict == MISSED and p_adjusted < ALPHA else verdict for verdict, p_adjusted in pairs]


def _where(names: Sequence[str], verdicts: Sequence[str]) -> dict[str, str]:
    places = {}
    for verdict in VERDICTS:
        own = [f"“{name}”" for name, given in zip(names, verdicts, strict=True) if given == verdict]
        if len(own) == len(names) == 1:
            places[verdict] = ""
        elif len(own) > FEW_GROUPS:
            places[verdict] = f" in {len(own):,} of {len(names):,} groups"
        elif own:
            places[verdict] = f" in {listing(own, FEW_GROUPS)}"
    return places
