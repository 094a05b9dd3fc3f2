"""The `.twocutoff` namespaces. They only delegate."""

from collections.abc import Callable, Iterable, Mapping
from importlib import import_module
from types import MethodType
from typing import Any, Literal

import polars as pl

from twocutoff_polars._errors import check_keywords, suggestion
lazy from twocutoff_polars._frame.numbers import Parser
lazy from twocutoff_polars._frame.zones import zone_expression


@pl.api.register_dataframe_namespace("twocutoff")
@pl.api.register_lazyframe_namespace("twocutoff")
class FrameNamespace:
    """Each method is the function of the same name in `twocutoff_polars`, applied to this frame."""

    def __init__(self, frame: pl.DataFrame | pl.LazyFrame) -> None:
        self._frame = frame

    def __dir__(self) -> list[str]:
        names = import_module("twocutoff_polars._api").__all__
        no_frame = ("datasets", "derivation_size", "load", "run_partitioned", "sample_size")
        return [name for name in names if name.islower() and name not in no_frame]

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name not in (methods := self.__dir__()):
            raise AttributeError(f".twocutoff has no method {name!r}. {suggestion(name, methods)}")
        return MethodType(getattr(import_module("twocutoff_polars._api"), name), self._frame)


@pl.api.register_expr_namespace("twocutoff")
class ExprNamespace:
    def __init__(self, expression: pl.Expr) -> None:
        self._expression = expression

    @check_keywords
    def zone(
        self,
        c_L: float | str | pl.Expr,
        c_H: float | str | pl.Expr,
        *,
        direction: Literal["higher", "lower"] | pl.Expr = "higher",
        closed: Literal["both", "left", "right", "none", "positive"] = "both",
    ) -> pl.Expr:
        """Each value's zone. A null, NaN or infinite value has none.

        Args:
            c_L: The lower cutoff: a number, a column's name or an expression.
            c_H: The upper cutoff, likewise.
            direction: Whether "higher" or "lower" values mean disease.
            closed: Which ends belong to the gray zone, as in `is_between`.
                With "positive", a value on a cutoff goes toward Positive.

        Returns:
            An expression that gives Negative, Indeterminate or Positive.

        Examples:
            >>> pl.DataFrame({"x": [1, 5, 9]}).select(pl.col("x").twocutoff.zone(3, 7))["x"].to_list()
            ['Negative', 'Indeterminate', 'Positive']
        """
        return zone_expression(self._expression, c_L, c_H, direction, closed)

    @check_keywords
    def parse(
        self,
        *,
        missing: Iterable[str | float] = (),
        values: Mapping[str, float] | None = None,
        decimal: Literal[".", ","] = ".",
        censored: Literal["limit", "half", "null"] = "limit",
    ) -> pl.Expr:
        """Laboratory text as numbers. Text that these arguments do not explain is an error.

        Args:
            missing: Further words or codes that mean missing.
            values: The number for each word that is a result, such as `{"<LOD": 0.01, "trace": 0.5}`.
            decimal: The decimal mark.
            censored: What "<0.05" or ">1700" becomes: just beyond its "limit", "half" of a lower limit, or "null".

        Returns:
            An expression that gives Float64.

        Examples:
            >>> lab = pl.DataFrame({"x": ["0,31", "<0,05", "QNS"]})
            >>> lab.select(pl.col("x").twocutoff.parse(decimal=",", censored="half", missing=["QNS"]))["x"].to_list()
            [0.31, 0.025, None]
        """
        parse = Parser(missing, values, decimal, censored)
        return self._expression.map_batches(parse, return_dtype=pl.Float64, is_elementwise=True)
