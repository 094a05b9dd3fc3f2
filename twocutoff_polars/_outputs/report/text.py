"""The report's sentences: the verdict on each target, which values fall in which zone, and the methods.

What a zone is worth is for the verdict alone to say. The methods are true of the steps that were run.
"""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import polars as pl

from twocutoff_polars._errors import OptionError, listing
from twocutoff_polars._frame.history import History, Zoning
from twocutoff_polars._frame.outcomes import distinct_outcomes
from twocutoff_polars._frame.roles import Roles
from twocutoff_polars._frame.table import Table
from twocutoff_polars._frame.zones import closed_ends
from twocutoff_polars._outputs.report.tables import FEW_GROUPS, HEADINGS, Grid, cells, cutoff_text, group_names
from twocutoff_polars._risk.boosting import SMALL_GROUP
from twocutoff_polars._risk.options import FitOptions
from twocutoff_polars._risk.recipes import RECIPES, XGB_DEFAULTS
from twocutoff_polars._rules.base import percent
from twocutoff_polars._stats.base_margin import FOLDS
from twocutoff_polars._stats.sample import CASE
from twocutoff_polars._steps.rederivation import refits_model
from twocutoff_polars._summaries.analysis import Analysis
from twocutoff_polars._summaries.cutoffs import printable_second_cutoffs
from twocutoff_polars._summaries.verdict import ALPHA, MISSED, VERDICTS, Targets, intended_prevalence, verdict_table

_TARGETS = {  # a metric's name in a sentence, and the zone that rests on it
    "rule_out_sensitivity": ("sensitivity", "Negative"),
    "npv": ("NPV", "Negative"),
    "rule_in_specificity": ("specificity", "Positive"),
    "ppv": ("PPV", "Positive"),
}
_EVIDENCE = {
    "apparent": (
        "Apparent",
        "Rows that took part in making the rule can show that a target was missed, but never that it is met.",
    ),
    "test rows": ("Judged on test rows", "The “test” rows took no part in making the rule."),
    "cross-validated": (
        "Judged by cross-validation",
        "Each row was classified by cutoffs that were derived without it. That tests the method in this population, "
        "and not one pair of cutoffs.",
    ),
    "left out": (
        "Judged by leaving out",
        "Each site was classified by cutoffs that were derived from the other sites alone.",
    ),
    "fixed": (
        "Judged on new patients, if the cutoffs came from other people",
        "They were not derived in this analysis, which cannot tell where they came from. For any rows that took part "
        "in making them, the figures are only apparent.",
    ),
    "unknown": (
        "Of unknown origin",
        "The zones were made elsewhere, perhaps from these very rows, so they can show that a target was missed, but "
        "never that it is met. If the cutoffs came from other people, apply them with classify.",
    ),
}

_VERY_MANY = 10**9  # rows, for which a recipe gives its highest learning rate


@dataclass(frozen=True)
class Study:
    """What only the user can say of it."""

    assay: str | None
    reference: str | None

    def __post_init__(self) -> None:
        for name, text in vars(self).items():
            if not isinstance(text, str | None):
                raise OptionError(f"{name} takes a text, got {text!r}.")


@dataclass(frozen=True)
class _Finding:
    """How the groups fared against one target."""

    target: str
    zone: str
    groups: dict[str, str]  # for each verdict that was given, where; empty if there is only one group


@dataclass(frozen=True)
class Verdicts:
    findings: Sequence[_Finding]
    evidence: Sequence[tuple[str, str]]
    grid: Grid
    any_missed: bool

    @classmethod
    def of(cls, analysis: Analysis, given: Targets) -> Verdicts:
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
                findings.append(_Finding(name, zone, _where(names, rows["verdict"].to_list())))
        columns |= _gray_zone(analysis)
        evidence = [texts for kind, texts in _EVIDENCE.items() if kind in summary["evidence"]]
        return cls(findings, evidence, Grid(names, columns), MISSED in summary["verdict"])


def sentences(analysis: Analysis, names: Mapping[str, str]) -> list[tuple[str, str]]:
    """Names, each with its sentence. Many groups, or cutoffs that differ between rows, share one.

    `names` says what to call each biomarker.
    """
    table = analysis.table.together
    groups, history = table.groups, table.history
    directions, pairs = analysis.summary("cutoffs")["direction"].to_list(), analysis.printed_cutoffs.tolist()
    if history.vary_with and history.zoning and history.zoning.cross_validation:
        return [("Every group", "Each held-out part had its own look-up table, so none is shown.")]
    if len(groups) > FEW_GROUPS or history.vary_with:
        of_marker = f" of {next(iter(names.values()))}" if len(names) == 1 else ""
        subject = "A risk" if history.on_risk else f"A value{of_marker}"
        return [
            (
                f"Where disease goes with {way} values",
                _sentence(subject, way, "the lower cutoff", "the upper cutoff", history),
            )
            for way in ("higher", "lower")
            if way in directions
        ]
    rows = zip(groups.shown_labels, directions, pairs, strict=True)
    texts = [_of_group(names[str(label[0])], way, *pair, history=history) for label, way, pair in rows]
    if second := table.roles.second:
        last = replace(history, roles=replace(history.roles, second=None))
        ways = analysis.summary("rule").filter(reflex_stage=2)["direction"]
        for group, (way, pair) in enumerate(zip(ways, printable_second_cutoffs(table).tolist(), strict=True)):
            if not math.isnan(pair[0]):
                text = _of_group(second, way, *pair, history=last)
                texts[group] += f" {text}" if math.isfinite(pair[0]) else f" For {second}: {text}"
    named = list(zip(group_names(groups), texts, strict=True))
    return [("Every group", texts[0])] if len(texts) > len(set(texts)) == 1 else named


def adjustment(table: Table) -> str:
    """What the zones allow for, besides the biomarker."""
    history = _as_run(table)
    zoning, confounders = history.zoning, history.scoring.roles.confounders if history.scoring else ()
    if zoning is None:
        return ""
    if zoning.on_risk and history.scoring is None:
        return "The zones are on a risk that was made elsewhere, and allow for whatever that does."
    allowed = dict.fromkeys((*(confounders if zoning.on_risk else ()), *zoning.vary_with))
    if allowed:
        how = "The zones are on the adjusted risk" if zoning.on_risk else "The cutoffs differ between patients"
        text = f"{how}, so they allow for {_quoted(allowed)}."
    else:
        tests = "two tests" if history.roles.second else "biomarker"
        groups = "Within a group, the" if history.roles.by else "The"
        text = f"{groups} cutoffs allow for nothing about a patient but the {tests}."
    if ignored := [name for name in confounders if name not in allowed]:
        text += f" They are not adjusted for {_quoted(ignored, 'or')}: only the risk is"
        text += ", which served to place them." if zoning.uses_risk else ", and the zones do not rest on it."
    return text


def methods(analysis: Analysis, judged: bool, study: Study) -> list[str]:
    """`judged` says whether the report compares the zones with the outcome."""
    table, roles = analysis.table, analysis.table.roles
    intervals = _intervals(analysis) if judged else _intervals_of_shares(roles)
    paragraphs = (_rows(table, judged, study), _risk(table), (*_cutoffs(_as_run(table)), adjustment(table)), intervals)
    return [text for sentences in paragraphs if (text := " ".join(sentences).strip())]


def _as_run(table: Table) -> History:
    """Its history, without a `vary_with` that no group had the rows for."""
    history = table.history
    if history.zoning and history.vary_with and all("not_varied" in flags for flags in table.flags()):
        return replace(history, zoning=replace(history.zoning, vary_with=()))
    return history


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


def _of_group(biomarker: str, direction: str, low: float, high: float, *, history: History) -> str:
    if math.isnan(low) or math.isnan(high):
        return "No single pair of cutoffs can be given."
    subject = f"An adjusted risk from {biomarker}" if history.on_risk else f"A value of {biomarker}"
    if low == high and math.isinf(low):
        return "The cutoff is infinite, so everyone is in one zone."
    texts = [cutoff_text(value) if math.isfinite(value) else None for value in (low, high)]
    return _sentence(subject, direction, texts[0], texts[1], history)


def _sentence(subject: str, direction: str, low: str | None, high: str | None, history: History) -> str:
    """A cutoff of None is infinite."""
    if_low, if_high = ("Positive", "Negative") if direction == "lower" else ("Negative", "Positive")
    closed = closed_ends(history.boundary, rises=direction != "lower")
    below = "below" if closed in ("both", "left") else "at or below"
    above = "above" if closed in ("both", "right") else "at or above"
    first = f"{subject} {below} {low} is {if_low}" if low else f"No value is {if_low}"
    second = f"one {above} {high} is {if_high}" if high else f"no value is {if_high}"
    nothing_between = low is not None and low == high and closed != "both"
    rest = f"goes on to {history.roles.second}" if history.roles.second else "is Indeterminate"
    return f"{first}; {second}." + ("" if nothing_between else f" Anything else {rest}.")


def _rows(table: Table, judged: bool, study: Study) -> Iterator[str]:
    roles = table.roles
    for name, text in (("assay", study.assay), ("reference standard", study.reference)):
        if text:
            yield f"The {name} was {text.rstrip('. ')}."
    if judged:
        of_cases = distinct_outcomes(table.column(str(roles.outcome)).filter(table.outcome == CASE))
        named = f", with {_quoted(of_cases)} as disease" if roles.positive and len(of_cases) else ""
        yield f"The outcome was “{roles.outcome}”{named}."
    else:
        yield "The zones were not compared with a diagnosis."
    if roles.by:
        yield f"Results are given for each value of {_quoted(roles.by)}."
    if roles.subject:
        yield f"Rows with the same “{roles.subject}” were taken as one person's in the intervals."
    if roles.weights:
        yield f"Rows were weighted by “{roles.weights}”; counts are of rows."
    if judged and roles.verification == "correct":
        yield (
            "Verification bias was corrected by inverse probability weighting: each row with a diagnosis was weighted "
            "by one over its estimated probability of having one."
        )
        yield "That assumes that the probability depends only on what was recorded."


def _risk(table: Table) -> Iterator[str]:
    roles, scoring = table.roles, table.history.scoring
    if scoring is None:
        if roles.risk:
            yield f"Risk was taken from “{roles.risk}”, as it stood."
        return
    confounders = scoring.roles.confounders
    inputs = f"from the biomarker and {', '.join(confounders)}" if confounders else "from the biomarker alone"
    if scoring.options is None:
        yield f"Risk was predicted {inputs}, by a model that had been fitted beforehand."
    else:
        yield from _model(scoring.roles, scoring.options, inputs, _rounds(table))


def _rounds(table: Table) -> str:
    """The end of a sentence. A frame that an earlier release made does not have their number."""
    if not table.ours("fit_rounds") or not len(kept := table.column("fit_rounds").cast(pl.Int64).drop_nulls()):
        return ""
    fewest, most = kept.min(), kept.max()
    if most == 0:
        return ": 0, since trees did not improve the fit"
    return f": {most!r}" if fewest == most else f": from {fewest!r} to {most!r}, depending on the group"


def _model(roles: Roles, options: FitOptions, inputs: str, rounds: str) -> Iterator[str]:
    yield (
        f"The risk of “{roles.outcome}” was modelled {inputs}, in two stages: a Gaussian mixture with {options.k} "
        f"components for the biomarker, then XGBoost ({_parameters(options)})."
    )
    yield RECIPES[options.recipe].description
    yield f"Cross-validation in {FOLDS} folds chose the number of boosting rounds{rounds}."
    if options.borrow:
        yield (
            f"The values of {_quoted(roles.by)} shared one model, with a heavy-tailed mixed model for each site's "
            "departures from it. A site that it did not suit had a model of its own."
        )
    elif roles.by:
        yield f"Each value of {_quoted(roles.by)} had a model of its own."
    if roles.subject:
        yield f"Rows with the same “{roles.subject}” stayed in one fold of the fit."
    if roles.weights:
        yield f"The fit was weighted by “{roles.weights}”."
    if options.complete_cases:
        yield "Rows with a missing confounder were left out of the model."
    if options.validate:
        yield f"A stratified {percent(options.test_size)} of each group was held out as a test set."


def _parameters(options: FitOptions) -> str:
    given, recipe = options.xgb_params or {}, RECIPES[options.recipe]
    values: dict[str, object] = {**XGB_DEFAULTS, **given, "seed": options.seed}
    if (most := recipe.schedule(_VERY_MANY, given).params["eta"]) != values["eta"]:
        values["eta"] = f"{values['eta']} up to {SMALL_GROUP:,} rows with a diagnosis and then rising to at most {most}"
    return ", ".join(f"{name} {value}" for name, value in values.items())


def _cutoffs(history: History) -> Iterator[str]:
    if (zoning := history.zoning) is None:
        yield "The zones came with the data, and were not derived in this analysis."
        return
    describe = zoning.rule.describe_borrowed if zoning.borrow else zoning.rule.describe
    yield describe("adjusted risk" if zoning.on_risk else "biomarker")
    if second := history.roles.second:
        yield f"The first gray zone was classified by “{second}”, and stayed Indeterminate where that was missing."
    if zoning.rule.from_data:
        yield from _derivation(zoning, history.roles)
    elif zoning.vary_with:
        yield f"They were looked up by {_quoted(zoning.vary_with)}."
    if how := zoning.cross_validation:
        what = "The model and the cutoffs were" if refits_model(history) else "The cutoffs were"
        part = f"value of “{how['leave_out']}”" if "leave_out" in how else f"of {how['folds']} folds"
        yield f"{what} derived again without each {part} in turn, and applied to the rows that were left out."
        if subject := history.roles.subject:
            yield f"Rows with the same “{subject}” were left out together."


def _derivation(zoning: Zoning, roles: Roles) -> Iterator[str]:
    if zoning.borrow:
        yield (
            f"The cutoffs for each value of {_quoted(roles.by)} were read from its distributions with and without the "
            "disease, as estimated by empirical Bayes from all sites, and moved outward where its own rows called for "
            "that. A site's own rows need not meet the targets. "
            "A site that could not borrow had the rule applied to its own rows."
        )
    elif roles.by:
        yield f"Each value of {_quoted(roles.by)} had cutoffs from its own rows."
    if zoning.vary_with:
        yield (
            f"That pair serves patients who lack a value of {_quoted(zoning.vary_with, 'or')}. For the others, the "
            "mean and the spread with and without the disease were fitted smoothly, and gave cutoffs for each band "
            "that aim at the same targets."
        )
    if roles.subject and "subject" in zoning.rule.needs:
        yield f"The derivation allowed for repeat visits, by “{roles.subject}”."
    weighting = [f"“{roles.weights}”"] if roles.weights else []
    if roles.verification == "correct" and "outcome" in zoning.rule.needs:
        weighting.append("one over the probability of having a diagnosis")
    yield (
        f"The derivation was weighted by {' and by '.join(weighting)}."
        if weighting
        else "The derivation was not weighted."
    )


def _intervals(analysis: Analysis) -> Iterator[str]:
    roles = analysis.table.roles
    yield "Intervals for performance take the cutoffs as fixed."
    yield "Proportions have Wilson intervals, and likelihood ratios Koopman score intervals."
    if roles.subject or roles.weights or roles.verification == "correct":
        yield "Both are for the effective sample size: the number of independent, equal rows that the data are worth."
    if roles.verification == "correct":
        yield "The probabilities of having a diagnosis are taken as known."
    if analysis.offers("at_prevalence"):
        yield "Predictive values at a stated prevalence follow from the likelihood ratios by Bayes' rule."
    yield "The AUC has DeLong's interval, or a score interval with few cases, a very high AUC, or weights."
    if analysis.offers("calibration"):
        yield "The measures of calibration, other than the ICI, have sandwich intervals."
        yield "The ICI is the mean distance of the risk from a LOESS curve of the outcome."
    if analysis.offers("heterogeneity"):
        yield "Sites were pooled by a binomial random-effects model."


def _intervals_of_shares(roles: Roles) -> Iterator[str]:
    yield "The zones' shares have Wilson intervals, which take the cutoffs as fixed."
    if roles.subject or roles.weights:
        yield "They are for the effective sample size: the number of independent, equal rows that the data are worth."


def _quoted(names: Iterable[str], word: str = "and") -> str:
    *others, last = (f"“{name}”" for name in names)
    return f"{', '.join(others)} {word} {last}" if others else last
