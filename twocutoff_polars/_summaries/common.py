"""What the summaries share."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from itertools import compress, product
from typing import Any

import numpy as np
import polars as pl

from twocutoff_polars import _flags
from twocutoff_polars._errors import OptionError, check_proportion
from twocutoff_polars._frame.call import Call, prepare
from twocutoff_polars._frame.checks import check_for_summary, check_verification
from twocutoff_polars._frame.history import SECOND_CUTOFFS, history_of
from twocutoff_polars._frame.lazy import ArrowStream, FrameT, as_frame
from twocutoff_polars._frame.roles import Overrides
from twocutoff_polars._frame.table import Table
from twocutoff_polars._frame.verification import About
from twocutoff_polars._runtime.arrays import Array
from twocutoff_polars._stats.proportions import Counts
from twocutoff_polars._stats.sample import Sample

ZONE_COLUMNS = ("zone", "c_L", "c_H", "T_L", "T_H", "direction")  # read from a frame from elsewhere too
SMALL_SAMPLE = 30  # with fewer people in the smaller class, coverage has not been shown; see docs/validation.md


def classified(data: FrameT | ArrowStream, overrides: Overrides) -> Call[FrameT]:
    """A call on a frame that must have zones, with all that it takes to check them."""
    frame = as_frame(data)
    call: Call[Any] = prepare(frame, overrides)
    history = call.history
    if history.zoning:
        score = history.roles.risk if history.on_risk else call.roles.marker
        call.require_columns(score, "c_L", "c_H", "direction", "zone")
        call.require_columns(*((call.roles.second, "second_direction", *SECOND_CUTOFFS) if call.roles.second else ()))
    elif not call.has("zone") or "zone" in history.columns:
        before = history_of(frame)
        if before.zoning and before.roles.stacked and {*call.roles.markers} < {*before.roles.markers}:
            raise OptionError("To summarise some of the biomarkers, filter the frame on its column 'biomarker'.")
        which = " for that biomarker" if before.zoning else ""
        raise OptionError(
            f"The frame has no zones{which}. Run cutoffs_percentile, cutoffs_sensspec, cutoffs_empirical or classify "
            "first."
        )
    return call


def summarise(
    call: Call[FrameT],
    compute: Callable[[Table], pl.DataFrame],
    *extra: str | None,
    about: About | None = "zones",
    apart: bool = True,
) -> FrameT:
    """The summary that `compute` makes, once the frame's results are known to fit its rows."""

    def checked(table: Table) -> pl.DataFrame:
        check_results(table, about)
        return compute(table)

    return call.summary(checked, *ZONE_COLUMNS, *extra, apart=apart)


def check_results(table: Table, about: About | None) -> None:
    """`about` says what is compared with the outcome, if anything is."""
    check_for_summary(table)
    if about and table.has(table.roles.outcome):
        check_verification(table, about)


def zoned_sample(table: Table, *uses: str) -> Sample:
    return table.sample(table.score, "zone", *uses)


def counts_of(table: Table, *uses: str) -> Counts:
    return Counts(zoned_sample(table, *uses), table.groups.ids, len(table.groups), table.describes_everyone)


def counts_before_reflex(table: Table, *uses: str) -> Counts:
    """Of the first test's zones, whose gray share is that of the people who need the second."""
    sample = replace(zoned_sample(table, *uses), zone=table.first_zone)
    return Counts(sample, table.groups.ids, len(table.groups), table.describes_everyone)


def texts(values: Iterable[str | None], times: int = 1) -> pl.Series:
    """A text column: the values, `times` times over."""
    column = pl.Series(list(values), dtype=pl.String)
    return column if times == 1 else column.gather(np.tile(np.arange(len(column)), times))


def method_column(table: Table, each: int = 1) -> pl.Series:
    return texts([table.history.method], len(table.groups) * each)


def flags_column(flags: Iterable[Iterable[str]]) -> pl.Series:
    return texts(map(_flags.joined, flags))


def flags_where(conditions: Mapping[str, Array]) -> pl.Series:
    """A column of flags, given where each holds. The arrays broadcast to a row for each group."""
    kinds = flags_column(compress(conditions, holds) for holds in product((False, True), repeat=len(conditions)))
    kind = np.zeros(1, np.intp)
    for holds in conditions.values():
        kind = 2 * kind + holds
    return kinds.gather(kind.ravel())


def numbered(methods: Iterable[str]) -> list[str]:
    """The methods, each numbered from its second use: empirical, empirical_2."""
    seen: Counter[str] = Counter()
    labels = []
    for method in methods:
        seen[method] += 1
        labels.append(method if seen[method] == 1 else f"{method}_{seen[method]}")
    return labels


def checked_prevalence(prevalence: float | None) -> float | None:
    return None if prevalence is None else check_proportion("prevalence", prevalence)
