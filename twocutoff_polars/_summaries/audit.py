"""An account of the rows: which were used, which were not, and what looks odd."""

from typing import Unpack

import numpy as np
import polars as pl

from twocutoff_polars import _flags
from twocutoff_polars._frame.arguments import Names, RoleArguments, prepare, reads, with_confounders
from twocutoff_polars._frame.groups import Groups
from twocutoff_polars._frame.lazy import Frame, framewise, summarised
from twocutoff_polars._frame.quality import codes_by_group, data_flags
from twocutoff_polars._frame.roles import stored_roles
from twocutoff_polars._frame.table import Table
from twocutoff_polars._numeric.backend import Array
from twocutoff_polars._numeric.metrics import ratio
from twocutoff_polars._numeric.sample import CASE, CONTROL
from twocutoff_polars._summaries.common import flags_column, texts

_PILE = 0.05


@framewise
def audit(frame: Frame, *, confounders: Names | None = None, **roles: Unpack[RoleArguments]) -> Frame:
    """For each group: the rows used, those left out and why, and what a careful reader would question.

    `n_rows` is `n_used + n_empty + n_no_marker + n_no_outcome + n_incomplete`. Nothing is ever dropped on suspicion.
    It works on a raw frame too, given `biomarker=` and whichever other roles apply.
    """
    before = stored_roles(frame)
    frame, own = prepare(frame, roles)
    schema = frame.collect_schema()
    if confounders is not None:
        own = with_confounders(own, confounders, schema)
    ignored = before is not None and (before.fit or before).subject is None

    def compute(rows: pl.DataFrame) -> pl.DataFrame:
        table = Table(rows, own)
        groups = table.grouped(own.by, blank_rows=True)
        summary = audit_table(table, groups, ignored)
        _flags.announce([_flags.split(text) for text in summary["flags"]], groups.name)
        return summary

    return summarised(frame, reads(frame, own, "marker", maybe=(own.outcome, own.subject, *own.confounders)), compute)


def audit_table(table: Table, groups: Groups, ignored: bool = False) -> pl.DataFrame:
    """`groups` include the blank rows. `ignored` says that the steps did not know of the subjects."""
    sample = table.sample()
    complete_only = table.roles.fit is not None and table.roles.fit.options["complete_cases"]
    blank = np.zeros(table.height, bool) if table.blank is None else table.blank
    measured, labelled, complete = ~np.isnan(sample.marker), sample.outcome >= 0, sample.complete()
    used = measured & labelled & (complete | (not complete_only))
    values = groups.count(measured)
    floor, ceiling = (_tied(groups, sample.marker, extreme) for extreme in (np.fmin, np.fmax))
    repeats = _repeats(groups, table.subject, measured)
    codes = codes_by_group(table, groups, table.confounders)
    flags = data_flags(groups, table.confounders, codes)
    only_blank = groups.count(blank) == groups.sizes
    for group, own_flags in enumerate(flags):
        flags[group] = [] if only_blank[group] else own_flags
        flags[group] += ["assay_floor"] * bool(floor[group] >= max(3, _PILE * values[group]))
        flags[group] += ["assay_ceiling"] * bool(ceiling[group] >= max(3, _PILE * values[group]))
        if repeats[group] > 0:
            flags[group] += ["repeat_visits", *["visits_ignored"] * ignored]
    return groups.table(
        {
            "n_rows": groups.sizes,
            "n_used": groups.count(used),
            "n_empty": groups.count(blank),
            "n_no_marker": groups.count(~measured & ~blank),
            "n_no_outcome": groups.count(measured & ~labelled),
            "n_incomplete": groups.count(measured & labelled & ~used),
            "cases": groups.count(used & (sample.outcome == CASE)),
            "controls": groups.count(used & (sample.outcome == CONTROL)),
            "n_test": groups.count(used & ~table.train),
            "n_missing_confounder": groups.count(measured & ~complete),
            "repeat_visits": pl.Series(repeats, nan_to_null=True).cast(pl.Int64),
            "floor_share": ratio(floor, values),
            "ceiling_share": ratio(ceiling, values),
            "missing_codes": texts("; ".join(found) for found in codes),
            "flags": flags_column(flags),
        }
    )


def _tied(groups: Groups, marker: Array, extreme: np.ufunc) -> Array:
    """How many rows share each group's extreme value; 0 where only one has it."""
    ends = np.append(extreme.reduceat(*groups.ordered(marker)), np.nan)
    count = groups.count(marker == ends[groups.ids])
    return np.where(count > 1, count, 0)


def _repeats(groups: Groups, subject: Array | None, measured: Array) -> Array:
    """How many of each group's measured rows are not their subject's first."""
    if subject is None:
        return np.full(len(groups), np.nan)
    pairs = pl.Series(np.where(measured, subject * (len(groups) + 1) + groups.ids, -1))
    return groups.count(measured & ~pairs.is_first_distinct().to_numpy()).astype(float)
