"""`adjust` and `fit`: the two-stage risk model."""

import inspect
from collections.abc import Callable, Mapping
from concurrent.futures import Executor
from dataclasses import asdict, dataclass, replace
from typing import Any, Concatenate, Literal, ParamSpec

import polars as pl

from twocutoff_polars import _flags
from twocutoff_polars._frame.arguments import Direction, Labels, Names, add_columns, prepare, reads, with_confounders
from twocutoff_polars._frame.lazy import Compute, Frame, FrameFunction, FrameLike, as_frame, framewise
from twocutoff_polars._frame.roles import CUTOFF_COLUMNS, FIT_COLUMNS, Roles
from twocutoff_polars._frame.table import Table
from twocutoff_polars._numeric.device import require_gpu
from twocutoff_polars._numeric.fitting import GroupFit
from twocutoff_polars._numeric.options import FitOptions
from twocutoff_polars._numeric.parallel import Workers
from twocutoff_polars._steps.model import Model, model_of
from twocutoff_polars._steps.scoring import SCORE_SCHEMA, SPLITS, Fitting, Scores, nothing_usable

P = ParamSpec("P")


@dataclass(frozen=True)
class Request:
    """A checked call of `adjust`."""

    frame: Frame
    roles: Roles
    workers: Workers

    @property
    def reads(self) -> list[str]:
        plain = replace(self.roles, made=())
        return reads(
            self.frame,
            plain,
            "marker",
            "outcome",
            "confounders",
            maybe=(self.roles.subject, *self.roles.source_columns),
        )

    def fitting(self, rows: pl.DataFrame) -> Fitting:
        return Fitting(Table(rows, self.roles), self.workers)

    def part(self, rows: pl.DataFrame) -> Fitting:
        """For some of the sites, which need not show every outcome label."""
        return Fitting(Table(rows, replace(self.roles, new_labels=False)), self.workers)

    def apply(self, compute: Compute) -> Frame:
        """The frame with the columns that `compute` gives."""
        schema = SCORE_SCHEMA | ({"split": SPLITS} if self.roles.options["validate"] else {})
        fit = replace(self.roles, made=())
        roles = replace(self.roles, options={}, risk="adjusted_risk", scored=True, fit=fit)
        return add_columns(self.frame, roles, self.reads, compute, schema, (*FIT_COLUMNS, *CUTOFF_COLUMNS))


def request(
    frame: Frame,
    biomarker: Names,
    outcome: str,
    confounders: Names | None = None,
    *,
    by: Names | None = None,
    biomarker_name: str | None = None,
    positive: Labels | None = None,
    negative: Labels | None = None,
    direction: Direction = "auto",
    subject: str | None = None,
    k: int = 2,
    maxit: int = 1000,
    epsilon: float = 1e-8,
    complete_cases: bool = False,
    xgb_params: Mapping[str, Any] | None = None,
    validate: bool = False,
    test_size: float = 0.2,
    seed: int = 123,
    recipe: Literal["robust", "original"] = "robust",
    device: Literal["auto", "cpu", "cuda"] = "auto",
    executor: Executor | None = None,
    progress: bool | None = None,
) -> Request:
    """
    Args:
        frame: A Polars frame, or anything that exports an Arrow stream.
        biomarker: A column, or a list of columns. A list repeats the rows, adding `biomarker` and `value`.
        outcome: The column that says who has the disease. Rows without one are scored too.
        confounders: Numeric or categorical columns to adjust for. They may have missing values.
        by: Key columns, such as the site. Each group gets its own model.
        biomarker_name: For long data, the column that names each row's biomarker.
        positive: The outcome label or labels that mean disease, if the coding is not plain.
        negative: Those that mean its absence. With both given, other labels count as no outcome.
        direction: Whether "higher" or "lower" values mean disease, or a mapping from biomarker to direction.
        subject: The column that identifies a person, whose rows then stay in one fold and split.
        k: The number of mixture components.
        maxit: The most iterations of EM.
        epsilon: The gain in log likelihood at which EM stops.
        complete_cases: Leave rows with a missing confounder out of the fit. Their risk is null.
        xgb_params: XGBoost parameters that override the defaults.
        validate: Hold out a stratified `test_size` of each group, marked in the column `split`.
        test_size: The share to hold out.
        seed: Seeds the split, the folds and the boosting.
        recipe: "robust", or "original" for the R package's literal, in-sample procedure.
        device: "auto" uses a GPU where there is one and a group is large enough to gain.
        executor: Any `concurrent.futures.Executor`. By default all cores are used.
        progress: Show a progress bar. By default it shows on long fits in a terminal or notebook.
    """
    params = {} if xgb_params is None else xgb_params
    options = FitOptions(k, maxit, epsilon, complete_cases, params, validate, test_size, seed, recipe, device)
    workers = Workers(executor, progress)
    if device == "cuda" and executor is None:
        require_gpu()
    given = {"biomarker": biomarker, "biomarker_name": biomarker_name, "outcome": outcome, "by": by}
    given |= {"subject": subject}
    labels = {"positive": positive, "negative": negative, "direction": direction}
    frame, roles = prepare(frame, {**given, **labels}, anew=True)
    roles = with_confounders(roles, confounders, frame.collect_schema())
    return Request(frame, replace(roles, options=asdict(options), risk=None), workers)


def _run(fitting: Fitting, keep: bool) -> tuple[Scores, list[GroupFit]]:
    scores, fits = fitting.run(keep)
    if all(fit.risk is None for fit in fits):
        raise nothing_usable(fitting.table, scores.flags)
    _flags.announce(scores.flags, fitting.groups.name)
    return scores, fits


def _dressed(function: Callable[..., Any], name: str, returns: object) -> None:
    """Give a function the signature of `request` and the description of its arguments."""
    function.__doc__ = f"{function.__doc__}{request.__doc__}"
    function.__name__ = function.__qualname__ = name
    function.__signature__ = inspect.signature(request).replace(return_annotation=returns)  # type: ignore[attr-defined]


def _entry_points(
    make: Callable[Concatenate[Frame, P], Request],
) -> tuple[FrameFunction[P], Callable[Concatenate[FrameLike, P], Model]]:
    """`adjust` and `fit`, which take the same arguments."""

    def adjust(frame: Frame, /, *args: P.args, **kwargs: P.kwargs) -> Frame:
        """Score each row's risk of disease: a Gaussian mixture, then XGBoost to adjust for confounders.

        Adds `p_disease`, `adjusted_risk`, `direction` and `fit_flags`. A row that the model was trained on gets its
        risk from the fold that did not see it. A LazyFrame is fitted when it is collected.
        """
        call = make(frame, *args, **kwargs)

        def compute(rows: pl.DataFrame) -> pl.DataFrame:
            fitting = call.fitting(rows)
            return fitting.columns(_run(fitting, keep=False)[0])

        return call.apply(compute)

    def fit(frame: FrameLike, /, *args: P.args, **kwargs: P.kwargs) -> Model:
        """Run `adjust` at once and keep the model, to inspect, save, or apply to new rows."""
        call = make(as_frame(frame), *args, **kwargs)
        call = replace(call, frame=call.frame.lazy().collect(engine="streaming"))
        kept = []

        def compute(rows: pl.DataFrame) -> pl.DataFrame:
            fitting = call.fitting(rows)
            scores, fits = _run(fitting, keep=True)
            kept.append(model_of(fitting, scores, fits))
            return fitting.columns(scores)

        data = call.apply(compute)
        assert isinstance(data, pl.DataFrame)
        return kept[0].holding(data)

    _dressed(adjust, "adjust", Frame)
    _dressed(fit, "fit", Model)
    return framewise(adjust), fit


adjust, fit = _entry_points(request)
