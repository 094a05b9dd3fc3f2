"""Carrying cutoffs over to a new reagent lot or platform, by samples that were measured on both."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple, cast

import numpy as np
import polars as pl

from twocutoff_polars import _flags
from twocutoff_polars._errors import DataError, OptionError, check_keywords, check_proportion, listing
from twocutoff_polars._frame.columns import check_plain, find_column, find_columns
from twocutoff_polars._frame.cutoff_table import RANGE_COLUMNS, CutoffTable, Entry, check_not_patients
from twocutoff_polars._frame.groups import Groups
from twocutoff_polars._frame.labels import same_names
from twocutoff_polars._frame.lazy import (
    ArrowStream,
    Frame,
    FrameLike,
    FrameT,
    as_frame,
    collected,
    dtype_of,
    gather,
    table_from,
)
from twocutoff_polars._frame.numbers import check_numeric_type, measurements, numbers, picked
from twocutoff_polars._frame.roles import Column, Names
from twocutoff_polars._frame.study_range import StudyRange
from twocutoff_polars._frame.zones import check_cutoffs, zone_rule
from twocutoff_polars._runtime.arrays import Integers
from twocutoff_polars._stats.inference import wilson
from twocutoff_polars._stats.passing_bablok import Line
from twocutoff_polars._summaries.common import flags_column, texts
lazy from twocutoff_polars._laboratory.drawing import draw_bridge
lazy from twocutoff_polars._outputs.figures.canvas import Look

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_FEWEST_PAIRS, _MOST_PAIRS = 10, 5_000  # in a group, as docs/assays.md states; the slopes of the most take 100 MB

_OF_THE_LINE = ("intercept", "slope")
_TERMS = (*_OF_THE_LINE, "c_L", "c_H", "agreement", "agreement_unchanged")
_DIGITS = 12  # of a new cutoff, so that the line's rounding error cannot move a value across it


@check_keywords
def bridge(
    pairs: FrameT | ArrowStream,
    old: Column,
    new: Column,
    *,
    cutoffs: Sequence[float] | FrameLike | None = None,
    by: Names | None = None,
    level: float = 0.95,
) -> FrameT:
    """How a new lot or platform reads beside the old one, by Passing–Bablok regression, and where the cutoffs go.

    The regression is the equivariant one, so the two may have different units.

    Args:
        pairs: A row for each sample. A group needs from 10 to 5,000 that have both results.
        old: The column of results on the lot that the cutoffs are for.
        new: The column of results on the new lot.
        cutoffs: `(c_L, c_H)`, or a table from `cutoffs()`. Its rows meet the pairs on the keys in `by` that it has.
        by: Key columns, such as the site. Each group gets its own line.
        level: The confidence level.

    Returns:
        For each group, and each of its rows of `cutoffs`, a row for each `term`, with `n`, `estimate`, `lower`, `upper`
        and `flags`. The terms are `intercept` and `slope`; with cutoffs also the new `c_L` and `c_H`, and the share of
        samples that keep their zone under those (`agreement`) and under the old ones (`agreement_unchanged`).

    Examples:
        >>> pairs = pl.DataFrame({"lot_1": range(1, 21), "lot_2": range(3, 43, 2)})
        >>> tc.bridge(pairs, "lot_1", "lot_2", cutoffs=(5, 10)).select("term", "estimate").rows()[:4]
        [('intercept', 1.0), ('slope', 2.0), ('c_L', 11.0), ('c_H', 21.0)]
    """
    level, frame = check_proportion("level", level), as_frame(pairs)
    columns = _PairColumns.found_in(frame, old, new, by)
    before, terms = (
        (_OldCutoffs.none(), _OF_THE_LINE) if cutoffs is None else (_OldCutoffs.of(cutoffs, columns.by), _TERMS)
    )

    def compute(rows: pl.DataFrame) -> pl.DataFrame:
        return _terms_table(_Pairs(rows, columns), before, terms, level)

    return cast(FrameT, table_from(frame, columns.names, compute))


@check_keywords
def transfer(
    pairs: FrameT | ArrowStream,
    old: Column,
    new: Column,
    *,
    cutoffs: Sequence[float] | FrameLike,
    by: Names | None = None,
) -> FrameT:
    """The cutoffs on a new lot or platform, as a table for `classify`. `bridge` says how far to trust them.

    Args:
        pairs: A row for each sample. A group needs from 10 to 5,000 that have both results.
        old: The column of results on the lot that the cutoffs are for.
        new: The column of results on the new lot.
        cutoffs: `(c_L, c_H)`, or a table from `cutoffs()`. Its rows meet the pairs on the keys in `by` that it has.
        by: Key columns, such as the site. Each group gets its own line.

    Returns:
        The table with `c_L` and `c_H` moved, and further `flags`. Its other columns are as they were. Its rows repeat
        for a key in `by` that it lacks. The rows of a site without pairs stay as they are.

    Examples:
        >>> pairs = pl.DataFrame({"lot_1": range(1, 21), "lot_2": range(3, 43, 2)})
        >>> moved = tc.transfer(pairs, "lot_1", "lot_2", cutoffs=(5, 10))
        >>> tc.classify(pl.DataFrame({"x": [9, 15]}), "x", cutoffs=moved)["zone"].to_list()
        ['Negative', 'Indeterminate']
    """
    frame = as_frame(pairs)
    columns = _PairColumns.found_in(frame, old, new, by)
    before = _OldCutoffs.of(cutoffs, columns.by)
    return cast(FrameT, table_from(frame, columns.names, lambda rows: _new_cutoffs(_Pairs(rows, columns), before)))


@check_keywords
def plot_bridge(
    pairs: FrameLike,
    old: Column,
    new: Column,
    *,
    cutoffs: Sequence[float] | FrameLike | None = None,
    by: Names | None = None,
    colors: Sequence[str] | Mapping[str, str] | None = None,
) -> Figure:
    """The line of `bridge` through the samples, beside a Bland–Altman plot of their differences.

    Differences are in percent of the two results' mean, unless some result is zero or negative.

    Args:
        pairs: A row for each sample. A group needs from 10 to 5,000 that have both results.
        old: The column of results on the lot that the cutoffs are for.
        new: The column of results on the new lot.
        cutoffs: `(c_L, c_H)`, or a table from `cutoffs()`, to mark on the line.
        by: Key columns, such as the site. Each group gets its own line.
        colors: A list in the legend's order, or a mapping from its entries.

    Returns:
        A Matplotlib figure with two panels for each group, up to the six largest.

    Examples:
        >>> pairs = pl.DataFrame({"lot_1": range(1, 21), "lot_2": range(3, 43, 2)})
        >>> tc.plot_bridge(pairs, "lot_1", "lot_2", cutoffs=(5, 10)).savefig("bridge.png")
    """
    frame = as_frame(pairs)
    columns = _PairColumns.found_in(frame, old, new, by)
    before = _OldCutoffs.none() if cutoffs is None else _OldCutoffs.of(cutoffs, columns.by)
    samples = _Pairs(gather(frame, columns.names), columns)
    marked = [
        [cutoff for row in rows.tolist() for cutoff in (before.entries[row].low, before.entries[row].high)]
        for rows in before.rows_for(samples.groups)
    ]
    return draw_bridge(samples.groups, samples.line, marked, (columns.old, columns.new), Look(colors=colors))


@dataclass(frozen=True)
class _PairColumns:
    old: str
    new: str
    by: tuple[str, ...]

    @classmethod
    def found_in(cls, frame: Frame, old: object, new: object, by: object) -> _PairColumns:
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


class _Pairs:
    """Samples that were measured on two lots, and the line through each group of them."""

    def __init__(self, rows: pl.DataFrame, columns: _PairColumns) -> None:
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
        if not _FEWEST_PAIRS <= len(rows) <= _MOST_PAIRS:
            remedy = "Measure more, or pool groups." if len(rows) < _FEWEST_PAIRS else "Take a random sample of them."
            raise DataError(
                f"{len(rows):,} sample(s) at {self.name(group)} have both results, and a line takes from "
                f"{_FEWEST_PAIRS} to {_MOST_PAIRS:,}. {remedy}"
            )
        line = Line(self._old[rows], self._new[rows])
        if not line.rises():
            raise DataError(
                f"{self._columns.new!r} does not clearly rise with {self._columns.old!r} at {self.name(group)}, so no "
                "line joins them. Check that each row is one sample, and that the samples span a range of values."
            )
        return line


@dataclass(frozen=True)
class _OldCutoffs:
    """The cutoffs that a bridge starts from, and which group of samples each of their rows goes with."""

    table: pl.DataFrame  # as it was given, but for the spelling of `c_L` and `c_H`
    entries: Sequence[Entry]  # for each of its rows
    keys: Mapping[str, pl.Series]
    closed: str

    @classmethod
    def of(cls, given: Sequence[float] | FrameLike, by: Sequence[str]) -> _OldCutoffs:
        rows = _as_table(given)
        check_not_patients(rows)
        table = CutoffTable(rows)
        _check_can_be_moved(table, by)
        # Each row is moved by itself, so its band counts as a key, as does any column that could tell rows apart.
        others = (*table.band_columns, *table.other_columns)
        keys = table.keys | {name: column for name, column in table.columns.items() if name in others}
        table.check_one_row_each(keys)
        return cls(rows, table.entries, keys, table.rule().closed)

    @classmethod
    def none(cls) -> _OldCutoffs:
        return cls(pl.DataFrame({"c_L": [None], "c_H": [None]}), [Entry()], {}, "both")

    def flags(self, row: int) -> list[str]:
        return _flags.split(self.table["flags"][row]) if "flags" in self.table.columns else []

    def shared_keys(self, groups: Groups) -> dict[str, str]:
        """Those of the pairs' keys that the table has too, each with its name there."""
        names = zip(groups.keys, map(str, same_names(list(groups.keys), self.keys)), strict=True)
        return {name: theirs for name, theirs in names if theirs in self.keys}

    def own_keys(self, groups: Groups) -> dict[str, pl.Series]:
        """The columns that tell apart the rows of one group of pairs."""
        others = {"biomarker", *self.shared_keys(groups).values()}
        return {name: key for name, key in self.keys.items() if name not in others}

    def grouped(self, groups: Groups) -> Groups:
        """The table's rows, by the keys that they share with the pairs."""
        return Groups({name: self.keys[theirs] for name, theirs in self.shared_keys(groups).items()}, self.table.height)

    def rows_for(self, groups: Groups) -> list[Integers]:
        """Each group's rows of the table. Every group must have some."""
        own = self.grouped(groups)
        places = groups.places_among(own.keys)
        if None in places:
            lacking = groups.name(places.index(None))
            raise DataError(f"The cutoffs table has no row for the pairs at {lacking}. Filter those out.")
        return [own.row_numbers(place) for place in places if place is not None]


def _as_table(given: Sequence[float] | FrameLike) -> pl.DataFrame:
    if isinstance(given, Sequence | np.ndarray) and not isinstance(given, str) and len(given) == 2:
        return pl.DataFrame([check_cutoffs(*given)], ["c_L", "c_H"], orient="row")
    if not hasattr(given, "__arrow_c_stream__") and not isinstance(given, pl.LazyFrame):
        raise OptionError(f"cutoffs takes (c_L, c_H), or a table from cutoffs(), got {given!r}.")
    table = collected(given)
    return table.rename(dict(zip(find_columns("cutoffs=", ("c_L", "c_H"), table), ("c_L", "c_H"), strict=True)))


def _check_can_be_moved(table: CutoffTable, by: Sequence[str]) -> None:
    if "risk" in table.applies_to:
        raise OptionError(
            "These cutoffs apply to risk, which has the same scale on every lot. Convert the new results with "
            "(new - intercept) / slope from bridge(), and give those to the model."
        )
    if len(table.biomarkers) > 1 and "biomarker" not in by:
        assays = listing(map(repr, table.biomarkers))
        raise OptionError(f"The pairs are of one assay, but the cutoffs are for {assays}. Filter them to one.")
    columns = [*table.columns, *by]  # the mirror's keys are in JSON, and have no column of their own
    if lacking := [name for name in same_names(list(table.keys), columns) if name not in columns]:
        raise OptionError(f"The cutoffs table has the key {lacking[0]!r}. Name that column of the pairs in by=.")


class _Estimate(NamedTuple):
    estimate: float
    lower: float = math.nan
    upper: float = math.nan


class _Transfer(NamedTuple):
    """One row of the old cutoffs, carried over by one group's line."""

    group: int
    row: int
    n: int
    terms: dict[str, _Estimate]
    flags: list[str]


def _terms_table(pairs: _Pairs, before: _OldCutoffs, terms: Sequence[str], level: float) -> pl.DataFrame:
    transfers = _transfers(pairs, before, level)
    of_rows = [one for one in transfers for _ in terms]
    group, row, n = np.array([(one.group, one.row, one.n) for one in of_rows], np.int64).reshape(-1, 3).T
    values = np.array([one.terms[term] for one in transfers for term in terms], float).reshape(-1, 3)
    columns = {
        **{name: picked(key, row) for name, key in before.own_keys(pairs.groups).items()},
        "term": texts(terms, len(transfers)),
        "n": n,
        **dict(zip(_Estimate._fields, values.T, strict=True)),
        "flags": flags_column(one.flags for one in of_rows),
    }
    return pairs.groups.table(columns, group)


def _new_cutoffs(pairs: _Pairs, before: _OldCutoffs) -> pl.DataFrame:
    transfers = _transfers(pairs, before, level=0.95)
    group, row = np.array([(one.group, one.row) for one in transfers], np.int64).reshape(-1, 2).T
    low, high = (np.array([one.terms[name].estimate for one in transfers]) for name in ("c_L", "c_H"))
    table = before.table[row].with_columns(
        c_L=pl.Series(low, nan_to_null=True),
        c_H=pl.Series(high, nan_to_null=True),
        flags=flags_column([*before.flags(one.row), *one.flags, "transferred"] for one in transfers),
    )
    ranges = np.array([_moved_range(before.entries[one.row].study, one) for one in transfers]).reshape(-1, 2)
    ends = zip(same_names(RANGE_COLUMNS, table.columns), ranges.T, strict=True)
    table = table.with_columns(pl.Series(name, own, nan_to_null=True) for name, own in ends if name in table.columns)
    shared = before.shared_keys(pairs.groups)
    added = [picked(key, group) for name, key in pairs.groups.keys.items() if name not in shared]
    if len(row) and len(left := np.setdiff1d(np.arange(before.table.height), row)):
        own = before.grouped(pairs.groups)
        if added:
            raise DataError(
                f"There are no pairs for the cutoffs at {own.name(own.ids[left[0]])}, so they have no "
                f"{added[0].name!r}. Filter those out of the table, or take that key out of by=."
            )
        unmoved = before.table[left].with_columns(flags=flags_column(map(before.flags, left.tolist())))
        table = pl.concat([table, unmoved], how="vertical_relaxed")
        return table[np.argsort(own.ids[np.append(row, left)], kind="stable")]
    place = table.columns.index("biomarker") + 1 if "biomarker" in table.columns else 0  # where `cutoffs()` has keys
    return pl.DataFrame([*table.get_columns()[:place], *added, *table.get_columns()[place:]])


def _moved_range(study: StudyRange, one: _Transfer) -> StudyRange:
    return StudyRange(*(one.terms["intercept"].estimate + one.terms["slope"].estimate * end for end in study)).rounded()


def _transfers(pairs: _Pairs, before: _OldCutoffs, level: float) -> list[_Transfer]:
    groups = enumerate(before.rows_for(pairs.groups))
    transfers = [one for group, rows in groups for one in _transfers_of_group(pairs, group, before, rows, level)]
    flags: list[set[str]] = [set() for _ in range(len(pairs.groups))]
    for one in transfers:
        flags[one.group].update(one.flags)
    _flags.announce(flags, pairs.name)
    return transfers


def _transfers_of_group(
    pairs: _Pairs, group: int, before: _OldCutoffs, rows: Integers, level: float
) -> list[_Transfer]:
    line, closed, transfers = pairs.line(group), before.closed, []
    intercept = _Estimate(line.intercept, *line.limits_at(0, level))
    slope, bends = _Estimate(line.slope, *line.slope_limits(level)), line.bends()
    for row in rows.tolist():
        cutoffs = before.entries[row].low, before.entries[row].high
        low, high = (_moved(line, cutoff, level) for cutoff in cutoffs)
        agreements = (_agreement(line, cutoffs, own, closed, level) for own in ((low.estimate, high.estimate), cutoffs))
        terms = dict(zip(_TERMS, (intercept, slope, low, high, *agreements), strict=True))
        outside = any(math.isfinite(cutoff) and not line.old.min() <= cutoff <= line.old.max() for cutoff in cutoffs)
        flags = _flags.raised(outside_range=outside, not_linear=bends, coarse_results=line.coarse)
        transfers.append(_Transfer(group, row, len(line.old), terms, flags))
    return transfers


def _moved(line: Line, cutoff: float, level: float) -> _Estimate:
    """A cutoff that is missing or infinite stays so. One that lands on a result takes its last digits too."""
    if not math.isfinite(cutoff):
        return _Estimate(cutoff)
    moved, *limits = (float(f"{value:.{_DIGITS}g}") for value in (line.at(cutoff), *line.limits_at(cutoff, level)))
    on_it = line.new[np.isclose(line.new, moved, rtol=10.0 ** (1 - _DIGITS), atol=0)]
    return _Estimate(float(on_it.min()) if len(on_it) else moved, *limits)


def _agreement(
    line: Line, on_old: tuple[float, float], on_new: tuple[float, float], closed: str, level: float
) -> _Estimate:
    """The share of samples that get the same zone on both lots. The marker's direction has no bearing on it."""
    if np.isnan(on_old).any():
        return _Estimate(math.nan)
    rising = np.ones(len(line.old), np.int8)
    before = zone_rule(line.old, np.array(on_old[0]), np.array(on_old[1]), rising, closed)
    after = zone_rule(line.new, np.array(on_new[0]), np.array(on_new[1]), rising, closed)
    share = np.mean(before == after)
    lower, upper = wilson(np.asarray(share), np.asarray(len(before)), level)
    return _Estimate(float(share), float(lower), float(upper))
