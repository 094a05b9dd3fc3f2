"""The risk model and its zones as a scikit-learn estimator. It needs the `sklearn` extra."""

from collections.abc import Mapping
from numbers import Integral
from typing import Any, Self

import numpy as np
import polars as pl
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils.multiclass import type_of_target
from sklearn.utils.validation import check_array, check_consistent_length, check_is_fitted, column_or_1d, validate_data

import twocutoff_polars as tc
from twocutoff_polars._errors import DataError, OptionError
from twocutoff_polars._frame.columns import find_column
from twocutoff_polars._frame.lazy import collected
from twocutoff_polars._frame.roles import Label, Way
from twocutoff_polars._runtime.arrays import Array, Floats

__all__ = ["TwoCutoffClassifier"]
_OUTCOME, _WEIGHTS = "twocutoff_y", "twocutoff_sample_weight"


class TwoCutoffClassifier(ClassifierMixin, BaseEstimator):  # type: ignore[misc]
    """`fit`, and then `cutoffs_empirical` on the risk. Every column but the biomarker is a confounder.

    Rows must be different people.

    Args:
        biomarker: The marker's column, by its name or its position.
        positive: The label that means disease. `predict_zone` needs it, unless the labels are 0 and 1 or booleans.
        sens_target: The share of cases that `predict_zone` does not call Negative.
        spec_target: The share of controls that it does not call Positive.
        direction: Whether "higher" or "lower" values mean disease, or "auto".
        xgb_params: XGBoost parameters that override the defaults.
        seed: Seeds the folds and the boosting.

    Attributes:
        classes_: The two labels, in sorted order.
        model_: The fitted `Model`.
        cutoffs_: The table of cutoffs on the risk.

    Examples:
        >>> from twocutoff_polars.sklearn import TwoCutoffClassifier
        >>> rows = tc.datasets.registry(1, 500).drop_nulls(["ptau217", "amyloid"])
        >>> classifier = TwoCutoffClassifier("ptau217").fit(rows["ptau217", "age", "sex"], rows["amyloid"])
        >>> classifier.predict_zone(pl.DataFrame({"ptau217": [0.05, 2.0], "age": 70, "sex": "F"})).tolist()
        ['Negative', 'Positive']
    """

    def __init__(
        self,
        biomarker: str | int = 0,
        *,
        positive: Label | None = None,
        sens_target: float = 0.95,
        spec_target: float = 0.95,
        direction: Way = "auto",
        xgb_params: Mapping[str, Any] | None = None,
        seed: int = 123,
    ) -> None:
        self.biomarker = biomarker
        self.positive = positive
        self.sens_target = sens_target
        self.spec_target = spec_target
        self.direction = direction
        self.xgb_params = xgb_params
        self.seed = seed

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """`X` is an array of numbers, or a frame, which may hold categories. `sample_weight` is as `weights=`."""
        rows = self._rows(X, reset=True)
        y = column_or_1d(y, warn=True)
        check_consistent_length(rows, y, sample_weight)
        if (kind := type_of_target(y, input_name="y", raise_unknown=True)) != "binary":
            raise DataError(f"Only binary classification is supported, but y is {kind}.")
        classes = np.unique(y)
        if self.positive not in (None, *classes.tolist()):
            raise OptionError(f"positive={self.positive!r} is not among the labels of y, {classes.tolist()}.")
        disease = len(classes) - 1 if self.positive is None else classes.tolist().index(self.positive)
        outcome = y == classes[disease]
        weight = np.ones(len(y)) if sample_weight is None else column_or_1d(sample_weight, dtype=float)
        if len(np.unique(outcome[weight != 0])) < 2:
            raise DataError("A model needs cases and controls whose weight is not zero, but y has one class or none.")
        marker = self._marker_in(rows)
        confounders = [name for name in rows.columns if name != marker]
        rows = rows.with_columns(pl.Series(_OUTCOME, outcome), pl.Series(_WEIGHTS, weight))
        self.model_ = tc.fit(
            rows,
            marker,
            _OUTCOME,
            confounders,
            weights=None if sample_weight is None else _WEIGHTS,
            direction=self.direction,
            xgb_params=self.xgb_params,
            seed=self.seed,
        )
        targets: dict[str, Any] = {"sens_target": self.sens_target, "spec_target": self.spec_target}
        self.cutoffs_ = tc.cutoffs(tc.cutoffs_empirical(self.model_.data, "adjusted_risk", **targets))
        self.classes_, self._disease, self._names = classes, disease, rows.columns[: self.n_features_in_]
        self._knows_disease = self.positive is not None or classes.tolist() == [0, 1]
        return self

    def predict_proba(self, X: Any) -> Floats:
        """The probabilities of the two `classes_`. They are NaN for a row without the biomarker."""
        risk = self._predicted(X)["adjusted_risk"].to_numpy()
        return np.column_stack([1 - risk, risk] if self._disease else [risk, 1 - risk])

    def predict(self, X: Any) -> Array:
        """The likelier class, with no gray zone. A row without the biomarker has none, and is refused."""
        risk = self.predict_proba(X)[:, 1]
        if missing := np.count_nonzero(np.isnan(risk)):
            raise DataError(f"{missing:,} row(s) lack the biomarker, so they have no class. Leave them out.")
        return np.asarray(self.classes_[(risk > 0.5).astype(np.intp)])

    def predict_zone(self, X: Any) -> Array:
        """Negative, Indeterminate or Positive, by the risk. It is None for a row without the biomarker."""
        zones = tc.classify(self._predicted(X), "adjusted_risk", cutoffs=self.cutoffs_)
        if not self._knows_disease:
            raise OptionError(f"Which of {self.classes_.tolist()} is the disease? Pass it as positive=, and fit again.")
        return zones["zone"].cast(pl.String).to_numpy()

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_class = False
        tags.input_tags.allow_nan = True
        return tags

    def _predicted(self, X: Any) -> pl.DataFrame:
        check_is_fitted(self, "cutoffs_")
        rows = self._rows(X, reset=False)
        return self.model_.predict(rows.rename(dict(zip(rows.columns, self._names, strict=True))))

    def _rows(self, X: Any, reset: bool) -> pl.DataFrame:
        X = X.collect() if isinstance(X, pl.LazyFrame) else X
        is_frame = hasattr(X, "columns") and hasattr(X, "__arrow_c_stream__")
        if not is_frame:
            X = check_array(X, dtype=np.float64, ensure_all_finite="allow-nan")
        validate_data(self, X, reset=reset, skip_check_array=True)
        if is_frame:
            return collected(X)[:, : X.shape[1]]  # without the named index of a pandas frame, which comes last
        return pl.DataFrame(X, [f"x{place}" for place in range(X.shape[1])], orient="row")

    def _marker_in(self, rows: pl.DataFrame) -> str:
        if not isinstance(self.biomarker, Integral):
            return find_column("biomarker", self.biomarker, rows)
        if not -rows.width <= int(self.biomarker) < rows.width:
            raise OptionError(f"biomarker={self.biomarker} is no position among {rows.width} column(s).")
        return rows.columns[int(self.biomarker)]
