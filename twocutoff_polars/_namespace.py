"""The `.twocutoff` namespaces. They only delegate."""

from collections.abc import Callable, Iterable
from functools import wraps
from typing import Any, Concatenate, Literal, ParamSpec, TypeVar

import polars as pl

from twocutoff_polars._frame.lazy import Frame
from twocutoff_polars._frame.numbers import parser
from twocutoff_polars._outputs.mirror import to_duckdb
from twocutoff_polars._outputs.plots import plot, plot_calibration, plot_dca, plot_roc, plot_sites
from twocutoff_polars._outputs.printing import show
from twocutoff_polars._outputs.report import report
from twocutoff_polars._steps.adjust import adjust, fit
from twocutoff_polars._steps.classify import Closed, classify, zone_expression
from twocutoff_polars._steps.cross_validate import cross_validate
from twocutoff_polars._steps.cutoffs import cutoffs_empirical, cutoffs_percentile, cutoffs_sensspec
from twocutoff_polars._summaries.audit import audit
from twocutoff_polars._summaries.curves import auc, dca
from twocutoff_polars._summaries.intervals import intervals
from twocutoff_polars._summaries.pairs import compare_biomarkers
from twocutoff_polars._summaries.performance import compare, confusion, cutoffs, evaluate

P = ParamSpec("P")
R = TypeVar("R")


def _method(function: Callable[Concatenate[Any, P], R]) -> Callable[Concatenate["FrameNamespace", P], R]:
    @wraps(function)
    def method(self: "FrameNamespace", /, *args: P.args, **kwargs: P.kwargs) -> R:
        return function(self._frame, *args, **kwargs)

    return method


@pl.api.register_dataframe_namespace("twocutoff")
@pl.api.register_lazyframe_namespace("twocutoff")
class FrameNamespace:
    """Each method is the function of the same name in `twocutoff_polars`, applied to this frame."""

    def __init__(self, frame: Frame) -> None:
        self._frame = frame

    adjust = _method(adjust)
    fit = _method(fit)
    cutoffs_percentile = _method(cutoffs_percentile)
    cutoffs_sensspec = _method(cutoffs_sensspec)
    cutoffs_empirical = _method(cutoffs_empirical)
    classify = _method(classify)
    cross_validate = _method(cross_validate)
    cutoffs = _method(cutoffs)
    evaluate = _method(evaluate)
    compare = _method(compare)
    confusion = _method(confusion)
    auc = _method(auc)
    dca = _method(dca)
    intervals = _method(intervals)
    compare_biomarkers = _method(compare_biomarkers)
    audit = _method(audit)
    show = _method(show)
    plot = _method(plot)
    plot_dca = _method(plot_dca)
    plot_roc = _method(plot_roc)
    plot_calibration = _method(plot_calibration)
    plot_sites = _method(plot_sites)
    report = _method(report)
    to_duckdb = _method(to_duckdb)


@pl.api.register_expr_namespace("twocutoff")
class ExprNamespace:
    def __init__(self, expression: pl.Expr) -> None:
        self._expression = expression

    def zone(
        self,
        c_L: float | str | pl.Expr,
        c_H: float | str | pl.Expr,
        *,
        direction: Literal["higher", "lower"] | pl.Expr = "higher",
        closed: Closed = "both",
    ) -> pl.Expr:
        """Negative, Indeterminate or Positive. The cutoffs are numbers, column names or expressions.

        `closed` says which ends belong to the gray zone. A null, NaN or infinite value has a null zone.
        """
        return zone_expression(self._expression, c_L, c_H, direction, closed)

    def parse(
        self,
        *,
        missing: Iterable[str | float] = (),
        decimal: Literal[".", ","] = ".",
        censored: Literal["limit", "half", "null"] = "limit",
    ) -> pl.Expr:
        """Laboratory text as Float64.

        `missing` lists further words or codes that mean missing. A censored value such as "<0.05" or ">1700" becomes
        its limit, or half of it if it is a lower limit, or null. Any other text is an error.
        """
        parse = parser(missing, decimal, censored)
        return self._expression.map_batches(parse, return_dtype=pl.Float64, is_elementwise=True)
