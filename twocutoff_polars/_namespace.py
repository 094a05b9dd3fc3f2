"""The `.twocutoff` namespaces. They only delegate."""

from collections.abc import Callable, Iterable
from importlib import import_module
from types import MethodType
from typing import Any, Literal

import polars as pl

from twocutoff_polars._errors import suggestion


@pl.api.register_dataframe_namespace("twocutoff")
@pl.api.register_lazyframe_namespace("twocutoff")
class FrameNamespace:
    """Each method is the function of the same name in `twocutoff_polars`, applied to this frame."""

    def __init__(self, frame: pl.DataFrame | pl.LazyFrame) -> None:
        self._frame = frame

    def __dir__(self) -> list[str]:
        names = import_module("twocutoff_polars._api").__all__
        return [name for name in names if name.islower() and name not in ("datasets", "load", "run_partitioned")]

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name not in (methods := self.__dir__()):
            raise AttributeError(f".twocutoff has no method {name!r}. {suggestion(name, methods)}")
        return MethodType(getattr(import_module("twocutoff_polars._api"), name), self._frame)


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
        closed: Literal["both", "left", "right", "none"] = "both",
    ) -> pl.Expr:
        """Negative, Indeterminate or Positive. The cutoffs are numbers, column names or expressions.

        `closed` says which ends belong to the gray zone. A null, NaN or infinite value has a null zone.
        """
        from twocutoff_polars._frame.zones import zone_expression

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
        from twocutoff_polars._frame.numbers import parser

        parse = parser(missing, decimal, censored)
        return self._expression.map_batches(parse, return_dtype=pl.Float64, is_elementwise=True)
