"""A checked request for the risk model, which `adjust`, `fit` and `run_partitioned` share."""

from collections.abc import Callable, Mapping
from concurrent.futures import Executor
from dataclasses import dataclass, fields, replace
from typing import Annotated, Any, Literal, Unpack

import polars as pl

from twocutoff_polars import _flags
from twocutoff_polars._errors import OptionError, check_keywords
from twocutoff_polars._frame.call import Call, prepare
from twocutoff_polars._frame.confounders import MOST_CONFOUNDERS
from twocutoff_polars._frame.history import CUTOFF_COLUMNS, FIT_COLUMNS, History, Scoring
from twocutoff_polars._frame.lazy import ArrowStream, Frame, FrameLike, FrameT, collected
from twocutoff_polars._frame.roles import Column, Direction, Names, Overrides, RareRoles
from twocutoff_polars._frame.table import Table
from twocutoff_polars._model.file import Stored
from twocutoff_polars._model.fitting import Fitting, Scores, nothing_usable, score_schema
from twocutoff_polars._model.model import Model
from twocutoff_polars._risk.options import FitOptions
from twocutoff_polars._risk.stages import GroupFit
from twocutoff_polars._runtime.device import require_gpu
from twocutoff_polars._runtime.workers import Workers
from twocutoff_polars._steps.requirements import check_has_sites


class FitKeywords(RareRoles, total=False):
    """The keywords of `adjust`, `fit` and `run_partitioned`."""

    direction: Annotated[Direction, "auto", '"higher" or "lower" values mean disease; or a mapping from biomarker.']
    borrow: Annotated[bool, False, "Fit one model for all sites, from which each departs as far as its own rows show."]
    k: Annotated[int, FitOptions.k, "The number of mixture components."]
    maxit: Annotated[int, FitOptions.maxit, "The most iterations of EM."]
    epsilon: Annotated[float, FitOptions.epsilon, "The gain in log likelihood at which EM stops."]
    complete_cases: Annotated[bool, False, "Leave rows with a missing confounder out of the fit. Their risk is null."]
    xgb_params: Annotated[Mapping[str, Any] | None, None, "XGBoost parameters that override the defaults."]
    validate: Annotated[bool, False, "Hold out a stratified `test_size` of each group, marked in the column `split`."]
    test_size: Annotated[float, FitOptions.test_size, "The share to hold out."]
    seed: Annotated[int, FitOptions.seed, "Seeds the split, the folds and the boosting."]
    recipe: Annotated[Literal["robust", "original"], "robust", '"original" is the in-sample procedure of TwoCutoff.']
    device: Annotated[Literal["auto", "cpu", "cuda"], "auto", '"auto" uses a GPU for groups large enough to gain.']
    executor: Annotated[Executor | None, None, "Any `concurrent.futures.Executor`. By default all cores are used."]
    progress: Annotated[bool | None, None, "Show a progress bar. By default long fits do, in a terminal or notebook."]


@dataclass(frozen=True)
class FitRequest:
    """Those keywords, sorted by what they decide."""

    overrides: Overrides
    options: FitOptions
    workers: Workers

    @classmethod
    def of(
        cls, biomarker: Names, outcome: Column, confounders: Names | None, by: Names | None, keywords: Mapping[str, Any]
    ) -> FitRequest:
        def those_of(kind: type) -> dict[str, Any]:
            return {field.name: keywords[field.name] for field in fields(kind) if field.name in keywords}

        overrides = Overrides(biomarker, outcome, by, confounders=confounders, **those_of(Overrides))
        return cls(overrides, FitOptions(**those_of(FitOptions)), Workers(**those_of(Workers)))


@dataclass(frozen=True)
class Adjustment[FrameT: Frame]:
    call: Call[FrameT]
    options: FitOptions
    workers: Workers

    def apply(self, score: Callable[[Fitting], Scores]) -> FrameT:
        """The frame with the scores that `score` gives."""
        roles = self.call.roles
        after = History(replace(roles, risk="adjusted_risk"), Scoring(roles, self.options))

        def compute(table: Table) -> dict[str, pl.Series]:
            return score(Fitting(table, self.options, self.workers)).columns(table, after)

        schema = score_schema(self.options)
        return self.call.step(compute, schema, after, (*FIT_COLUMNS, *CUTOFF_COLUMNS), *roles.confounders)


def plan_adjustment(frame: FrameT | ArrowStream, request: FitRequest) -> Adjustment[FrameT]:
    options, workers = request.options, request.workers
    if options.device == "cuda" and workers.executor is None:
        require_gpu()
    call = prepare(frame, request.overrides, anew=True)
    call.require("marker", "outcome")
    options.check_xgb_params_work()
    if options.test_size != FitOptions.test_size and not options.validate:
        raise OptionError("test_size= alone holds nothing out. Pass validate=True with it.")
    if options.borrow:
        check_has_sites(call.roles)
    if (count := len(call.roles.confounders)) > MOST_CONFOUNDERS:
        raise OptionError(
            f"There are {count:,} confounders; the limit is {MOST_CONFOUNDERS}. Keep those that bear on the marker or "
            "the disease, or reduce them to a few scores first."
        )
    return Adjustment(replace(call, roles=replace(call.roles, risk=None)), options, workers)


def fit_whole(fitting: Fitting, keep: bool = False) -> tuple[Scores, list[GroupFit]]:
    """Fit a table that holds all of the data, and say what went wrong."""
    scores, fits = fitting.run(keep)
    if all(fit.risk is None for fit in fits):
        raise nothing_usable(fitting.table, fitting.table.marker, scores.flags)
    _flags.announce(scores.flags, fitting.groups.name, notes=(fit.setback.sentence for fit in fits if fit.setback))
    return scores, fits


@check_keywords
def adjust(
    frame: FrameT | ArrowStream,
    biomarker: Names,
    outcome: Column,
    confounders: Names | None = None,
    *,
    by: Names | None = None,
    **options: Unpack[FitKeywords],
) -> FrameT:
    """Score each row's risk of disease: a Gaussian mixture, then XGBoost to adjust for confounders.

    A row that the model was trained on gets its risk from the fold that did not see it. A LazyFrame is fitted when it
    is collected.

    Args:
        frame: A Polars frame, or anything that exports an Arrow stream.
        biomarker: The marker's column. A list of columns gives a row for each, named in `biomarker` and `value`.
        outcome: The column that says who has the disease. Rows without one are scored too.
        confounders: Up to 300 numeric or categorical columns to adjust for. They may have missing values.
        by: Key columns, such as the site. Each group gets its own model.
        **options: The rarer roles, such as `subject`, and the model's options, such as `validate` and `borrow`.

    Returns:
        The frame with `p_disease`, `adjusted_risk`, `direction`, `fit_flags`, and in `fit_rounds` the rounds of
        boosting that its group kept. Later steps need no roles.

    Examples:
        >>> registry = tc.datasets.registry(sites=2, rows_per_site=300)
        >>> adjusted = tc.adjust(registry, "ptau217", "amyloid", ["age", "sex"], by="site")
        >>> adjusted["adjusted_risk"].is_between(0, 1).all()
        True
    """
    request = FitRequest.of(biomarker, outcome, confounders, by, options)
    adjustment = plan_adjustment(frame, request)
    return adjustment.apply(lambda fitting: fit_whole(fitting)[0])


@check_keywords
def fit(
    frame: FrameLike,
    biomarker: Names,
    outcome: Column,
    confounders: Names | None = None,
    *,
    by: Names | None = None,
    **options: Unpack[FitKeywords],
) -> Model:
    """Run `adjust` at once and keep the model, to inspect, save, or apply to new rows.

    Args:
        frame: A Polars frame, or anything that exports an Arrow stream.
        biomarker: The marker's column. A list of columns gives a row for each, named in `biomarker` and `value`.
        outcome: The column that says who has the disease. Rows without one are scored too.
        confounders: Up to 300 numeric or categorical columns to adjust for. They may have missing values.
        by: Key columns, such as the site. Each group gets its own model.
        **options: The rarer roles, such as `subject`, and the model's options, such as `validate` and `borrow`.

    Returns:
        A `Model`, whose `data` is what `adjust` returns.

    Examples:
        >>> registry = tc.datasets.registry(sites=2, rows_per_site=300)
        >>> tc.fit(registry, "ptau217", "amyloid", ["age"], by="site")
        Model(biomarker=['ptau217'], outcome='amyloid', confounders=['age'], by=['site']; 2 of 2 groups fitted)
    """
    request = FitRequest.of(biomarker, outcome, confounders, by, options)
    adjustment = plan_adjustment(collected(frame), request)
    kept: list[Stored] = []

    def score_and_keep(fitting: Fitting) -> Scores:
        scores, fits = fit_whole(fitting, keep=True)
        kept.append(Stored.of(fitting, scores, fits))
        return scores

    data = adjustment.apply(score_and_keep)
    return Model(kept[0], data)
