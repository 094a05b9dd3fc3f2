"""`adjust` and `fit`: the two-stage risk model."""

from typing import Unpack

from twocutoff_polars._errors import check_keywords
from twocutoff_polars._frame.lazy import ArrowStream, FrameLike, FrameT, collected
from twocutoff_polars._frame.roles import Names
from twocutoff_polars._model.fitting import Fitting, Scores
from twocutoff_polars._model.model import Model
from twocutoff_polars._model.stored import Stored
from twocutoff_polars._steps.adjustment import FitKeywords, FitRequest, fit_whole, plan_adjustment


@check_keywords
def adjust(
    frame: FrameT | ArrowStream,
    biomarker: Names,
    outcome: str,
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
        The frame with `p_disease`, `adjusted_risk`, `direction` and `fit_flags`. Later steps need no roles.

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
    outcome: str,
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
