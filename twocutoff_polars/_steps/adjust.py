"""`adjust` and `fit`: the two-stage risk model."""

from collections.abc import Mapping
from concurrent.futures import Executor
from typing import Any, Literal

from twocutoff_polars._errors import check_keywords
from twocutoff_polars._frame.lazy import ArrowStream, FrameLike, FrameT, collected
from twocutoff_polars._frame.roles import Direction, Labels, Names, Overrides, Verification
from twocutoff_polars._model.fitting import Fitting, Scores
from twocutoff_polars._model.model import Model
from twocutoff_polars._model.stored import Stored
from twocutoff_polars._risk.options import FitOptions
from twocutoff_polars._runtime.workers import Workers
from twocutoff_polars._steps.adjustment import fit_whole, plan_adjustment


@check_keywords
def adjust(
    frame: FrameT | ArrowStream,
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
    weights: str | None = None,
    verification: Verification | None = None,
    borrow: bool = False,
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
        biomarker_name: For long data, the column that names each row's biomarker.
        positive: The outcome label or labels that mean disease, if the coding is not plain.
        negative: Those that mean its absence. With both given, other labels count as no outcome.
        direction: Whether "higher" or "lower" values mean disease, or a mapping from biomarker to direction.
        subject: The column that identifies a person, whose rows then stay in one fold and split.
        weights: A column of sampling weights: how many people of the population each row stands for.
        verification: Where the marker decided who got an outcome, "correct" for that, or "ignore" the other rows.
        borrow: Fit one model for all sites of a biomarker, from which each departs as far as its own rows show.
        k: The number of mixture components.
        maxit: The most iterations of EM.
        epsilon: The gain in log likelihood at which EM stops.
        complete_cases: Leave rows with a missing confounder out of the fit. Their risk is null.
        xgb_params: XGBoost parameters that override the defaults.
        validate: Hold out a stratified `test_size` of each group, marked in the column `split`.
        test_size: The share to hold out.
        seed: Seeds the split, the folds and the boosting.
        recipe: "robust", or "original" for the R package's literal, in-sample procedure.
        device: "cpu", "cuda", or "auto", which uses a GPU where there is one and a group is large enough to gain.
        executor: Any `concurrent.futures.Executor`. By default all cores are used.
        progress: Show a progress bar. By default it shows on long fits in a terminal or notebook.

    Returns:
        The frame with `p_disease`, `adjusted_risk`, `direction` and `fit_flags`. Later steps need no roles.

    Examples:
        >>> registry = tc.datasets.registry(sites=2, rows_per_site=300)
        >>> adjusted = tc.adjust(registry, "ptau217", "amyloid", ["age", "sex"], by="site")
        >>> adjusted["adjusted_risk"].is_between(0, 1).all()
        True
    """
    roles = Overrides(
        biomarker,
        biomarker_name,
        outcome,
        positive,
        negative,
        by,
        subject,
        weights,
        verification,
        direction,
        confounders=confounders,
    )
    options = FitOptions(
        k, maxit, epsilon, complete_cases, xgb_params, validate, test_size, seed, recipe, device, borrow
    )
    adjustment = plan_adjustment(frame, roles, options, Workers(executor, progress))
    return adjustment.apply(lambda fitting: fit_whole(fitting)[0])


@check_keywords
def fit(
    frame: FrameLike,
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
    weights: str | None = None,
    verification: Verification | None = None,
    borrow: bool = False,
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
) -> Model:
    """Run `adjust` at once and keep the model, to inspect, save, or apply to new rows.

    Args:
        frame: A Polars frame, or anything that exports an Arrow stream.
        biomarker: The marker's column. A list of columns gives a row for each, named in `biomarker` and `value`.
        outcome: The column that says who has the disease. Rows without one are scored too.
        confounders: Up to 300 numeric or categorical columns to adjust for. They may have missing values.
        by: Key columns, such as the site. Each group gets its own model.
        biomarker_name: For long data, the column that names each row's biomarker.
        positive: The outcome label or labels that mean disease, if the coding is not plain.
        negative: Those that mean its absence. With both given, other labels count as no outcome.
        direction: Whether "higher" or "lower" values mean disease, or a mapping from biomarker to direction.
        subject: The column that identifies a person, whose rows then stay in one fold and split.
        weights: A column of sampling weights: how many people of the population each row stands for.
        verification: Where the marker decided who got an outcome, "correct" for that, or "ignore" the other rows.
        borrow: Fit one model for all sites of a biomarker, from which each departs as far as its own rows show.
        k: The number of mixture components.
        maxit: The most iterations of EM.
        epsilon: The gain in log likelihood at which EM stops.
        complete_cases: Leave rows with a missing confounder out of the fit. Their risk is null.
        xgb_params: XGBoost parameters that override the defaults.
        validate: Hold out a stratified `test_size` of each group, marked in the column `split`.
        test_size: The share to hold out.
        seed: Seeds the split, the folds and the boosting.
        recipe: "robust", or "original" for the R package's literal, in-sample procedure.
        device: "cpu", "cuda", or "auto", which uses a GPU where there is one and a group is large enough to gain.
        executor: Any `concurrent.futures.Executor`. By default all cores are used.
        progress: Show a progress bar. By default it shows on long fits in a terminal or notebook.

    Returns:
        A `Model`, whose `data` is what `adjust` returns.

    Examples:
        >>> registry = tc.datasets.registry(sites=2, rows_per_site=300)
        >>> tc.fit(registry, "ptau217", "amyloid", ["age"], by="site")
        Model(biomarker=['ptau217'], outcome='amyloid', confounders=['age'], by=['site']; 2 of 2 groups fitted)
    """
    roles = Overrides(
        biomarker,
        biomarker_name,
        outcome,
        positive,
        negative,
        by,
        subject,
        weights,
        verification,
        direction,
        confounders=confounders,
    )
    options = FitOptions(
        k, maxit, epsilon, complete_cases, xgb_params, validate, test_size, seed, recipe, device, borrow
    )
    adjustment = plan_adjustment(collected(frame), roles, options, Workers(executor, progress))
    kept: list[Stored] = []

    def score_and_keep(fitting: Fitting) -> Scores:
        scores, fits = fit_whole(fitting, keep=True)
        kept.append(Stored.of(fitting, scores, fits))
        return scores

    data = adjustment.apply(score_and_keep)
    return Model(kept[0], data)
