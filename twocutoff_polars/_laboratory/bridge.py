"""Carrying cutoffs over to a new reagent lot or platform, by samples that were measured on both."""

import math
from collections.abc import Sequence
from typing import NamedTuple, cast

import numpy as np
import polars as pl

from twocutoff_polars import _flags
from twocutoff_polars._errors import check_keywords, check_proportion
from twocutoff_polars._frame.lazy import ArrowStream, FrameLike, FrameT, as_frame, table_from
from twocutoff_polars._frame.numbers import picked
from twocutoff_polars._frame.roles import Names
from twocutoff_polars._frame.zones import zone_rule
from twocutoff_polars._laboratory.old_cutoffs import OldCutoffs
from twocutoff_polars._laboratory.pairs import PairColumns, Pairs
from twocutoff_polars._runtime.arrays import Array
from twocutoff_polars._stats.inference import wilson
from twocutoff_polars._stats.passing_bablok import Line
from twocutoff_polars._summaries.common import flags_column, texts

_OF_THE_LINE = ("intercept", "slope")
_TERMS = (*_OF_THE_LINE, "c_L", "c_H", "agreement", "agreement_unchanged")
_DIGITS = 12  # of a new cutoff, so that the line's rounding error cannot move a value across it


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


@check_keywords
def bridge(
    pairs: FrameT | ArrowStream,
    old: str,
    new: str,
    *,
    cutoffs: Sequence[float] | FrameLike | None = None,
    by: Names | None = None,
    level: float = 0.95,
) -> FrameT:
    """How a new lot or platform reads beside the old one, by Passing–Bablok regression, and where the cutoffs go.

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
    columns = PairColumns.found_in(frame, old, new, by)
    before, terms = (
        (OldCutoffs.none(), _OF_THE_LINE) if cutoffs is None else (OldCutoffs.of(cutoffs, columns.by), _TERMS)
    )

    def compute(rows: pl.DataFrame) -> pl.DataFrame:
        return _terms_table(Pairs(rows, columns), before, terms, level)

    return cast(FrameT, table_from(frame, columns.names, compute))


@check_keywords
def transfer(
    pairs: FrameT | ArrowStream, old: str, new: str, *, cutoffs: Sequence[float] | FrameLike, by: Names | None = None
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
        for a key in `by` that it lacks.

    Examples:
        >>> pairs = pl.DataFrame({"lot_1": range(1, 21), "lot_2": range(3, 43, 2)})
        >>> moved = tc.transfer(pairs, "lot_1", "lot_2", cutoffs=(5, 10))
        >>> tc.classify(pl.DataFrame({"x": [9, 15]}), "x", cutoffs=moved)["zone"].to_list()
        ['Negative', 'Indeterminate']
    """
    frame = as_frame(pairs)
    columns = PairColumns.found_in(frame, old, new, by)
    before = OldCutoffs.of(cutoffs, columns.by)
    return cast(FrameT, table_from(frame, columns.names, lambda rows: _new_cutoffs(Pairs(rows, columns), before)))


def _terms_table(pairs: Pairs, before: OldCutoffs, terms: Sequence[str], level: float) -> pl.DataFrame:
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


def _new_cutoffs(pairs: Pairs, before: OldCutoffs) -> pl.DataFrame:
    transfers = _transfers(pairs, before, level=0.95)
    group, row = np.array([(one.group, one.row) for one in transfers], np.int64).reshape(-1, 2).T
    low, high = (np.array([one.terms[name].estimate for one in transfers]) for name in ("c_L", "c_H"))
    table = before.table[row].with_columns(
        c_L=pl.Series(low, nan_to_null=True),
        c_H=pl.Series(high, nan_to_null=True),
        flags=flags_column([*before.flags(one.row), *one.flags, "transferred"] for one in transfers),
    )
    shared = before.shared_keys(pairs.groups)
    added = [picked(key, group) for name, key in pairs.groups.keys.items() if name not in shared]
    place = table.columns.index("biomarker") + 1 if "biomarker" in table.columns else 0  # where `cutoffs()` has keys
    return pl.DataFrame([*table.get_columns()[:place], *added, *table.get_columns()[place:]])


def _transfers(pairs: Pairs, before: OldCutoffs, level: float) -> list[_Transfer]:
    groups = enumerate(before.rows_for(pairs.groups))
    transfers = [one for group, rows in groups for one in _transfers_of_group(pairs, group, before, rows, level)]
    flags: list[set[str]] = [set() for _ in range(len(pairs.groups))]
    for one in transfers:
        flags[one.group].update(one.flags)
    _flags.announce(flags, pairs.name)
    return transfers


def _transfers_of_group(pairs: Pairs, group: int, before: OldCutoffs, rows: Array, level: float) -> list[_Transfer]:
    line, closed, transfers = pairs.line(group), before.frozen.rule.closed, []
    intercept = _Estimate(line.intercept, *line.intercept_limits(level))
    slope, bends = _Estimate(line.slope, *line.slope_limits(level)), line.bends()
    for row in rows.tolist():
        cutoffs = before.frozen.entries[row].low, before.frozen.entries[row].high
        low, high = (_moved(line, cutoff, level) for cutoff in cutoffs)
        agreements = (_agreement(line, cutoffs, own, closed, level) for own in ((low.estimate, high.estimate), cutoffs))
        terms = dict(zip(_TERMS, (intercept, slope, low, high, *agreements), strict=True))
        outside = any(math.isfinite(cutoff) and not line.old.min() <= cutoff <= line.old.max() for cutoff in cutoffs)
        flags = _flags.raised(outside_range=outside, not_linear=bends, coarse_results=line.coarse)
        transfers.append(_Transfer(group, row, len(line.old), terms, flags))
    return transfers


def _moved(line: Line, cutoff: float, level: float) -> _Estimate:
    """A cutoff that is missing or infinite stays so."""
    if not math.isfinite(cutoff):
        return _Estimate(cutoff)
    return _Estimate(*(float(f"{value:.{_DIGITS}g}") for value in (line.at(cutoff), *line.limits_at(cutoff, level))))


def _agreement(
    line: Line, on_old: tuple[float, float], on_new: tuple[float, float], closed: str, level: float
) -> _Estimate:
    """The share of samples that get the same zone on both lots. The marker's direction has no bearing on it."""
    if np.isnan(on_old).any():
        return _Estimate(math.nan)
    rising = np.ones(len(line.old))
    share = np.mean(zone_rule(line.old, *on_old, rising, closed) == zone_rule(line.new, *on_new, rising, closed))
    return _Estimate(*map(float, (share, *wilson(share, len(line.old), level))))
