"""The methods, as paragraphs that are true of the steps that were run."""

from collections.abc import Iterable, Iterator

from twocutoff_polars._frame.history import History, Scoring, Zoning
from twocutoff_polars._frame.roles import Roles
from twocutoff_polars._risk.boosting.trainer import SMALL_GROUP
from twocutoff_polars._risk.options import FitOptions
from twocutoff_polars._risk.recipes import RECIPES, XGB_DEFAULTS
from twocutoff_polars._risk.start import FOLDS
from twocutoff_polars._rules.base import percent
from twocutoff_polars._steps.rederivation import refits_model
from twocutoff_polars._summaries.analysis import Analysis

_VERY_MANY = 10**9  # rows


def methods(analysis: Analysis) -> list[str]:
    roles, history = analysis.table.roles, analysis.table.history
    paragraphs = (_rows(roles), _risk(roles, history.scoring), _cutoffs(history), _intervals(analysis))
    return [text for sentences in paragraphs if (text := " ".join(sentences))]


def _rows(roles: Roles) -> Iterator[str]:
    yield f"The outcome was “{roles.outcome}”" + (
        f", with {_quoted(roles.positive)} as disease, whatever the letter case." if roles.positive else "."
    )
    if roles.by:
        yield f"Results are given for each value of {_quoted(roles.by)}."
    if roles.weights:
        yield f"Rows were weighted by “{roles.weights}”; counts are of rows."
    if roles.verification == "correct":
        yield "Each row with a diagnosis was weighted by one over its estimated chance of having one."
        yield "That assumes that the chance depends only on what was recorded."


def _risk(roles: Roles, scoring: Scoring | None) -> Iterator[str]:
    if scoring is None:
        if roles.risk:
            yield f"Risk was taken from “{roles.risk}”, as it stood."
        return
    confounders = scoring.roles.confounders
    adjusting = f"adjusting for {', '.join(confounders)}" if confounders else "with no confounders"
    if scoring.options is None:
        yield f"Risk was predicted from the biomarker, {adjusting}, by a model that had been fitted beforehand."
    else:
        yield from _model(scoring.roles, scoring.options, adjusting)


def _model(roles: Roles, options: FitOptions, adjusting: str) -> Iterator[str]:
    yield (
        f"The risk of “{roles.outcome}” was modelled in two stages: a Gaussian mixture with {options.k} components for "
        f"the biomarker, then XGBoost ({_parameters(options)}), {adjusting}."
    )
    yield RECIPES[options.recipe].description
    yield f"Cross-validation in {FOLDS} folds chose the number of boosting rounds: none, where trees did not help."
    if options.borrow:
        yield (
            f"The values of {_quoted(roles.by)} shared one model, with a heavy-tailed mixed model for each site's "
            "departures from it. A site that it did not suit had a model of its own."
        )
    elif roles.by:
        yield f"Each value of {_quoted(roles.by)} had a model of its own."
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
    if zoning.rule.from_data:
        yield from _derivation(zoning, history.roles)
    elif zoning.vary_with:
        yield f"They were looked up by {_quoted(zoning.vary_with)}."
    if how := zoning.cross_validation:
        what = "The model and the cutoffs were" if refits_model(history) else "The cutoffs were"
        part = f"value of “{how['leave_out']}”" if "leave_out" in how else f"of {how['folds']} folds"
        yield f"{what} derived again without each {part} in turn, and applied to the rows that were left out."


def _derivation(zoning: Zoning, roles: Roles) -> Iterator[str]:
    if zoning.borrow:
        yield (
            f"The cutoffs for each value of {_quoted(roles.by)} were read from its distributions with and without the "
            "disease, as estimated by empirical Bayes from all sites. So a site's own rows need not meet the targets. "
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
    weighting = [f"“{roles.weights}”"] if roles.weights else []
    if roles.verification == "correct" and "outcome" in zoning.rule.needs:
        weighting.append("one over the chance of having a diagnosis")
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
        yield "Both are for the number of independent, equal rows that the data are worth."
    if analysis.offers("at_prevalence"):
        yield "Predictive values at a stated prevalence follow from the likelihood ratios by Bayes' rule."
    yield "The AUC has DeLong's interval, or a score interval with few cases, a very high AUC, or weights."
    if analysis.offers("calibration"):
        yield "The measures of calibration, other than the ICI, have sandwich intervals."
        yield "The ICI is the mean distance of the risk from a LOESS curve of the outcome."
    if analysis.offers("heterogeneity"):
        yield "Sites were pooled by a binomial random-effects model."


def _quoted(names: Iterable[str], word: str = "and") -> str:
    return f" {word} ".join(f"“{name}”" for name in names)
