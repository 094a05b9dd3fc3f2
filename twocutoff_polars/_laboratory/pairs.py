"""Samples that were measured on two lots, and the line through each group of them."""

from dataclasses import dataclass

import numpy as np
import polars as pl

from twocutoff_polars._errors import DataError, OptionError
from twocutoff_polars._frame.columns import check_plain, find_column, find_columns
from twocutoff_polars._frame.groups import Groups
from twocutoff_polars._frame.lazy import Frame, dtype_of
from twocutoff_polars._frame.numbers import check_numeric_type, measurements, numbers
from twocutoff_polars._stats.passing_bablok import Line

FEWEST_PAIRS, MOST_PAIRS = 10, 5_000  # in a group; the slopes of the most take 100 MB


@dataclass(frozen=True)
class PairColumns:
    old: str
    new: str
    by: tuple[str, ...]

    @classmethod
    def found_in(cls, frame: Frame, old: object, new: object, by: object) -> "PairColumns":
        keys = () if by is None else find_columns("by", by, frame)
        columns = cls(find_column("old", old, frame), find_column("new", new, frame), keys)
        if len(set(columns.names)) < len(columns.names):
            raise OptionError("old, new and by must name different columns.")
        for name in (columns.old, columns.new):
            check_numeric_type(name, dtype_of(frame, name))
        for name in keys:
            check_plain("key", name, frame)
            if name in ("c_L", "c_H", "flags"):
                raise OptionError(f"The key {name!r} has the name of a column of the cutoffs. Rename it first.")
        return columns

    @property
    def names(self) -> tuple[str, ...]:
        return self.old, self.new, *self.by


class Pairs:
    def __init__(self, rows: pl.DataFrame, columns: PairColumns) -> None:
        self._columns = columns
        self._old, self._new = (
            measurements(name, numbers(rows.get_column(name)).to_numpy()) for name in (columns.old, columns.new)
        )
        self._complete = np.isfinite(self._old) & np.isfinite(self._new)
        keys = {name: rows.get_column(name) for name in columns.by}
        measured = np.isfinite(self._old) | np.isfinite(self._new)
        self.groups = Groups(keys, rows.height, measured if measured.any() else None)

    def name(self, group: int) -> str:
        return self.groups.name(group) if self._columns.by else "[all pairs]"

    def line(self, group: int) -> Line:
        rows = self.groups.row_numbers(group, self._complete)
        if not FEWEST_PAIRS <= len(rows) <= MOST_PAIRS:
            remedy = "Measure more, or pool groups." if len(rows) < FEWEST_PAIRS else "Take a random sample of them."
            raise DataError(
                f"{len(rows):,} sample(s) at {self.name(group)} have both results, and a line takes from "
                f"{FEWEST_PAIRS} to {MOST_PAIRS:,}. {remedy}"
            )
        line = Line(self._old[rows], self._new[rows])
        if not line.rises():
            raise DataError(
                f"{self._columns.new!r} does not clearly rise with {self._columns.old!r} at {self.name(group)}, so no "
                "line joins them. Check that each row is one sample, and that the samples span a range of values."
            )
        return line
