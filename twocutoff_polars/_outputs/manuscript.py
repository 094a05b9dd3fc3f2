"""A summary's numbers as the cells of a table in a paper."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, cast

import polars as pl

from twocutoff_polars._errors import OptionError, check_integer, check_keywords
from twocutoff_polars._frame.lazy import ArrowStream, FrameT, as_frame, names_of, table_from
from twocutoff_polars._outputs.printing import number
from twocutoff_polars._stats.proportions import METRICS, SCALE

_ESTIMATES = ("estimate", "auc", "difference")  # the columns that `lower` and `upper` may belong to
_OF_THE_METRIC = ("estimate", "difference", "prediction")  # the row's `metric` says what these measure
_TO_PERCENT = {
    "probability": 100.0,
    "share": 100.0,
    "pct_reflex": 1.0,
    **dict(zip(METRICS, (100 / SCALE).tolist(), strict=True)),
}
_CUTOFFS = ("c_L", "c_H")
_UNDER_ONE, _NEAR_ONE = ("auc", "brier", "ici"), ("slope", "observed_expected")
_P_VALUES = ("p_value", "p_adjusted")
_OF_A_COHORT = ("n", "percent", "mean", "sd", "median", "q1", "q3", "skewed")
_MOST_DECIMALS = 12


@check_keywords
def tabulate(summary: FrameT | ArrowStream, *, decimals: int = 1, digits: int = 3) -> FrameT:
    """A summary with each estimate and its interval in one cell of text, such as "95.1 (93.3–96.3)".

    Proportions become percentages, and their differences percentage points. Cutoffs are rounded, so classify
    patients with those of `cutoffs`.

    Args:
        summary: Any table with `lower` and `upper`, or with columns such as `x`, `x_lower` and `x_upper`.
            Or that of `cohort`, whose figures become one column, `value`: "512 (49.8%)", a mean and its SD as in
            "72.1 (8.0)", or for a skewed column its median and quartiles, as in "1.20 [0.80–2.10]".
        decimals: The decimals of a percentage.
        digits: The decimals of an AUC or a p-value, and the significant digits of a ratio or any other number.
            A cutoff gets one more.

    Returns:
        The summary with text in place of each estimate and p-value, and without the limits. The rest stays.

    Examples:
        >>> found = pl.DataFrame({"metric": ["npv"], "estimate": [0.9512], "lower": [0.933], "upper": [0.9634]})
        >>> tc.tabulate(found).row(0)
        ('npv', '95.1 (93.3–96.3)')
    """
    style = Style(check_integer("decimals", decimals, 0, 10), check_integer("digits", digits, 1, 10))
    frame = as_frame(summary)
    if {*_OF_A_COHORT} <= {*names_of(frame)}:
        return cast(FrameT, table_from(frame, names_of(frame), partial(_described, style=style)))
    intervals = _intervals(names_of(frame))
    schema = frame.collect_schema()
    if not intervals or not all(schema[name].is_numeric() for own in intervals for name in own if name in schema):
        raise OptionError(
            "tabulate needs a summary with intervals, in numeric columns 'lower' and 'upper', such as that of "
            "intervals(), auc() or confusion()."
        )
    return cast(FrameT, table_from(frame, names_of(frame), partial(_tabulated, intervals=intervals, style=style)))


@dataclass(frozen=True)
class Style:
    """How numbers are written, in `tabulate` and in the report."""

    decimals: int = 1
    digits: int = 3

    def cell(self, kind: str | None, *values: float | None) -> str | None:
        """An estimate and its limits, or whichever of them there is. `kind` names what they measure."""
        estimate, lower, upper = self._texts(kind, [math.nan if value is None else value for value in values])
        if lower is None or upper is None:
            return estimate
        limits = f"{lower} to {upper}" if lower.startswith("−") else f"{lower}–{upper}"
        return limits if estimate is None else f"{estimate} ({limits})"

    def description(self, count: int | None, percent: float | None, mean: float | None, sd: float | None) -> str | None:
        """A mean with its SD, or a count with its percentage."""
        if mean is not None and sd is not None:
            decimals = self._decimals_beside(mean, sd)
            return f"{_typeset(mean, f'{mean:.{decimals}f}')} ({sd:.{decimals}f})"
        return None if count is None or percent is None else f"{count:,} ({percent:.{self.decimals}f}%)"

    def quartiles(self, median: float, q1: float, q3: float) -> str:
        decimals = self._decimals_beside(median, q3 - q1)
        middle, lower, upper = (_typeset(value, f"{value:.{decimals}f}") for value in (median, q1, q3))
        return f"{middle} [{lower}{' to ' if q1 < 0 else '–'}{upper}]"

    def p_value(self, value: float | None) -> str | None:
        if value is None or math.isnan(value):
            return None
        least = 10.0**-self.digits
        return f"<{least:.{self.digits}f}" if value < least else f"{value:.{self.digits}f}"

    def _texts(self, kind: str | None, values: Sequence[float]) -> list[str | None]:
        if kind in _CUTOFFS:
            return [_typeset(value, number(value, self.digits + 1)) for value in values]
        if kind in _TO_PERCENT:
            values, decimals = [value * _TO_PERCENT[kind] for value in values], self.decimals
        elif kind in _UNDER_ONE:
            decimals = self.digits
        else:
            decimals = self.digits - 1 if kind in _NEAR_ONE else self._decimals_for(values)
        return [_typeset(value, f"{value:.{decimals}f}") for value in values]

    def _decimals_beside(self, centre: float, spread: float) -> int:
        """A spread keeps two digits beside a far larger centre."""
        decimals = self._decimals_for([max(abs(centre), spread)])
        return max(decimals, self._decimals_for([spread]) - self.digits + 2) if spread > 0 else decimals

    def _decimals_for(self, values: Sequence[float]) -> int:
        """Those that give the middling one of the values its significant digits."""
        size = statistics.median_low([abs(value) for value in values if value and math.isfinite(value)] or [1])
        return min(max(self.digits - 1 - math.floor(math.log10(size)), 0), _MOST_DECIMALS)


class _Interval(NamedTuple):
    """The names of its columns."""

    estimate: str  # the column that the cells go in. A prediction interval has no such column to begin with
    lower: str
    upper: str


def _intervals(names: Sequence[str]) -> list[_Interval]:
    """Plain `lower` and `upper` belong to a column that is known as an estimate, or else to the one before them."""
    stems = [name.removesuffix("_lower") for name in names if name.endswith("_lower")]
    found = [_Interval(stem, f"{stem}_lower", f"{stem}_upper") for stem in stems if f"{stem}_upper" in names]
    if "lower" in names[1:] and "upper" in names:
        estimate = next((name for name in _ESTIMATES if name in names), names[names.index("lower") - 1])
        found.append(_Interval(estimate, "lower", "upper"))
    return found


def _tabulated(summary: pl.DataFrame, intervals: Sequence[_Interval], style: Style) -> pl.DataFrame:
    columns = {column.name: column for column in summary}
    metrics = columns["metric"].to_list() if "metric" in columns else [None] * summary.height
    for estimate, lower, upper in intervals:
        values = columns[estimate].to_list() if estimate in columns else [None] * summary.height
        kinds = metrics if estimate in _OF_THE_METRIC else [estimate] * summary.height
        cells = map(style.cell, kinds, values, columns[lower], columns.pop(upper), strict=True)
        columns[estimate if estimate in columns else lower] = pl.Series(estimate, list(cells), pl.String)
        if estimate in columns:
            del columns[lower]
    for name in columns.keys() & _P_VALUES:
        columns[name] = pl.Series(name, list(map(style.p_value, columns[name])), pl.String)
    return pl.DataFrame(list(columns.values()))


def _described(cohort: pl.DataFrame, style: Style) -> pl.DataFrame:
    cells = [
        style.quartiles(*quartiles) if skewed and count else style.description(count, percent, mean, sd)
        for count, percent, mean, sd, *quartiles, skewed in cohort.select(_OF_A_COHORT).iter_rows()
    ]
    rest = cohort.drop(_OF_A_COHORT).with_columns(pl.Series("value", cells, pl.String))
    if "smd" not in rest.columns:
        return rest
    differences = [None if own is None else _typeset(own, f"{own:.2f}") for own in rest["smd"]]
    return rest.drop("smd").with_columns(pl.Series("smd", differences, pl.String))


def _typeset(value: float, text: str) -> str | None:
    """With a true minus sign, which zero does not get."""
    if math.isnan(value):
        return None
    unsigned = text.removeprefix("-").replace("inf", "∞")
    return "−" + unsigned if float(text) < 0 else unsigned
