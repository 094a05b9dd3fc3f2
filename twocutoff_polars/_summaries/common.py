"""What the summaries share."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import polars as pl

from twocutoff_polars import _flags
from twocutoff_polars._errors import OptionError
from twocutoff_polars._frame.arguments import prepare, reads
from twocutoff_polars._frame.lazy import Frame, names_of, summarised
from twocutoff_polars._frame.roles import Roles, stored_roles
from twocutoff_polars._frame.table import Table
from twocutoff_polars._numeric.backend import Array
from twocutoff_polars._numeric.metrics import Tables

CUTOFFS_AND_FLAGS = ("c_L", "c_H", "fit_flags", "cutoff_flags")


def classified(frame: Frame, given: Mapping[str, Any]) -> tuple[Frame, Roles]:
    """The frame and its roles, provided that it has zones."""
    original, (frame, roles) = frame, prepare(frame, given)
    if "zone" not in names_of(frame) or ("zone" in roles.made and roles.method is None):
        before = stored_roles(original)
        which = " for that biomarker" if before and before.method and not roles.method else ""
        raise OptionError(
            f"The frame has no zones{which}. Run cutoffs_percentile, cutoffs_sensspec, cutoffs_empirical or classify "
            "first."
        )
    if roles.new_direction:
        raise OptionError("The zones already have a direction, so direction= does not apply here.")
    return frame, roles


def summarise(
    frame: Frame, roles: Roles, compute: Callable[[Table], pl.DataFrame], *needs: str, maybe: Iterable[str | None] = ()
) -> Frame:
    """A summary with train and test rows apart, which reads only the columns that it names."""
    names = reads(frame, roles, *needs, maybe=maybe)
    return summarised(frame, names, lambda rows: compute(Table(rows, roles, apart=True)))


def tables_of(table: Table) -> Tables:
    return Tables(table.zone, table.outcome, table.groups.ids, len(table.groups), table.subject)


def texts(values: Iterable[str | None], times: int = 1) -> pl.Series:
    """A text column: the values, `times` times over."""
    column = pl.Series(list(values), dtype=pl.String)
    return column if times == 1 else column.gather(np.tile(np.arange(len(column)), times))


def method_column(table: Table, each: int = 1) -> pl.Series:
    return texts([table.roles.method_label], len(table.groups) * each)


def flags_column(flags: Iterable[Iterable[str]]) -> pl.Series:
    return texts(map(_flags.joined, flags))


def method_labels(frames: Sequence[Frame]) -> list[str]:
    """Each frame's method, numbered from its second use: empirical, empirical_2."""
    seen: Counter[str] = Counter()
    labels = []
    for frame in frames:
        label = (stored_roles(frame) or Roles()).method_label
        seen[label] += 1
        labels.append(label if seen[label] == 1 else f"{label}_{seen[label]}")
    return labels


def known(values: Array, table: Table) -> Array:
    """Which rows have both one of these values and an outcome."""
    return ~np.isnan(values) & (table.outcome >= 0)
