"""An account of the rows: which were used, which were not, and what looks odd."""

from operator import add
from typing import Unpack

import numpy as np
import polars as pl

from twocutoff_polars import _flags
from twocutoff_polars._errors import check_keywords
from twocutoff_polars._frame.call import prepare
from twocutoff_polars._frame.checks import check_zones
from twocutoff_polars._frame.groups import Groups
from twocutoff_polars._frame.history import ROLES_COLUMN
from twocutoff_polars._frame.lazy import ArrowStream, FrameT
from twocutoff_polars._frame.quality import codes_by_group, data_flags
from twocutoff_polars._frame.roles import (
    Column,
    Names,
    Overrides,
    RolesWithDirection,
)
from twocutoff_polars._frame.table import Table
from twocutoff_polars._model.fitting import with_confounders
from twocutoff_polars._runtime.arrays import Floats, Integers, Mask
from twocutoff_polars._stats.inference import ratio
from twocutoff_polars._stats.sample import CASE, CONTROL, Sample
from twocutoff_polars._stats.verification import levels_of
from twocutoff_polars._summaries.common import flags_column, texts

_CENSORED = 0.05  # the share of values at a detection limit that could hold a 95% cutoff
_STRAYS, _STRAY_SHARE = 5, 0.01  # the most values beyond a limit: so many, or this share
VERIFIED_BY_ZONE = ("verified_negative", "verified_indeterminate", "verified_positive")
VERIFIED_BY_LEVEL = ("verified_low", "verified_middle", "verified_high")


@check_keywords
def audit(
    frame: FrameT | ArrowStream,
    biomarker: Names | None = None,
    outcome: Column | None = None,
    confounders: Names | None = None,
    *,
    by: Names | None = None,
    **roles: Unpack[RolesWithDirection],
) -> FrameT:
    """For each group: the rows used, those left out and why, and what a careful reader would question.

    Nothing is ever dropped on suspicion. A role that is not given is taken from the earlier steps.

    Args:
        frame: The result of a step, or any frame with `biomarker=`.
        biomarker: The marker's column, or a list of them.
        outcome: The column that says who has the disease.
        confounders: The confounders to look at.
        by: Key columns, such as the site. `by=[]` pools all rows.
        **roles: The rarer roles, such as `subject` and `weights`.

    Returns:
        A row for each group. `n_rows` is `n_used + n_empty + n_no_marker + n_no_outcome + n_incomplete`. The
        `verified_` columns give the share with an outcome in each zone, and in each third of the marker.

    Examples:
        >>> rows = pl.DataFrame({"x": [1.0, 2.0, None, 4.0], "ill": [0, None, 1, 1]})
        >>> tc.audit(rows, biomarker="x", outcome="ill").select("n_used", "n_no_marker", "n_no_outcome").row(0)
        (2, 1, 1)
    """
    call = prepare(frame, Overrides(biomarker, outcome, by, confounders=confounders, **roles))
    call.require("marker", "subject")
    call.require_columns(call.roles.outcome)

    def compute(table: Table) -> pl.DataFrame:
        check_zones(table)
        summary = audit_table(table)
        _flags.announce([_flags.split(text) for text in summary["flags"]], audit_groups(table).name)
        return summary

    return call.summary(compute, *call.roles.confounders, "zone" if call.history.zoning else None, apart=False)


def audit_groups(table: Table) -> Groups:
    """An audit counts the blank rows too."""
    return table.grouped(table.roles.by, blank_rows=True)


def audit_table(table: Table) -> pl.DataFrame:
    groups, history = audit_groups(table), table.history
    sample = with_confounders(Sample(table.marker, table.outcome), table.confounders)
    first_step = history.scoring.roles if history.scoring and history.fit_options else history.roles
    unaware = table.ours(ROLES_COLUMN) and first_step.subject is None
    complete_only = history.fit_options is not None and history.fit_options.complete_cases
    blank = np.zeros(table.height, bool) if table.blank is None else table.blank
    measured, labelled, complete = ~np.isnan(sample.marker), sample.outcome >= 0, sample.complete()
    used = measured & labelled & (complete | (not complete_only))
    values = groups.count(measured)
    floor, ceiling = (_heaps(groups, way * sample.marker) for way in (1, -1))
    repeats = _repeats(groups, table.subject, measured)
    varying = (name for name in history.vary_with if table.has(name) and name not in table.roles.confounders)
    columns = [*table.confounders, *map(table.confounder, varying)]
    codes = codes_by_group(table, groups, columns)
    if table.roles.second:
        second = table.of_second_test
        codes = list(map(add, codes, codes_by_group(second, audit_groups(second), ()), strict=True))
    flags = data_flags(table, groups, columns, codes)
    only_blank = groups.count(blank) == groups.sizes
    many = np.maximum(3, _CENSORED * values)
    for group, own in enumerate(flags):
        flags[group] = ([] if only_blank[group] else own) + _flags.raised(
            assay_floor=floor[group] >= many[group],
            assay_ceiling=ceiling[group] >= many[group],
            repeat_visits=repeats[group] > 0,
            visits_ignored=repeats[group] > 0 and unaware,
        )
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
            **_verified_shares(table, groups, measured),
            "floor_share": ratio(floor, values),
            "ceiling_share": ratio(ceiling, values),
            "missing_codes": texts("; ".join(found) for found in codes),
            "flags": flags_column(flags),
        }
    )


def _verified_shares(table: Table, groups: Groups, measured: Mask) -> dict[str, Floats]:
    names = VERIFIED_BY_ZONE + VERIFIED_BY_LEVEL
    if not table.has(table.roles.outcome):
        return {name: np.full(len(groups), np.nan) for name in names}
    level = np.full(table.height, -1)
    level[measured] = levels_of(table.marker[measured], groups.ids[measured], 3)
    zone = table.zone if table.history.zoning and table.has("zone") else np.full(table.height, -1)
    parts = (own == code for own in (zone, level) for code in range(3))
    return {
        name: ratio(groups.count(part & table.verified), groups.count(part))
        for name, part in zip(names, parts, strict=True)
    }


def _heaps(groups: Groups, marker: Floats) -> Integers:
    """How many rows share each group's lowest value, or a heap just above it; 0 where there is no tie.

    A heap dwarfs both the stray values below it and the next value above, which coarse rounding alone does not.
    """
    values, starts = groups.ordered(marker)
    heaps = np.zeros(len(groups), np.int64)
    for group, (start, size) in enumerate(zip(starts.tolist(), groups.sizes.tolist(), strict=True)):
        own = values[start : start + size]
        counts = np.append(np.unique(own[~np.isnan(own)], return_counts=True)[1], 0)
        below = counts.cumsum() - counts
        stands_out = (below <= max(_STRAYS, _STRAY_SHARE * counts.sum())) & (counts >= 5 * below)
        stands_out[1:-1] &= counts[1:-1] >= 3 * counts[2:]
        heaps[group] = counts[stands_out].max()
    return np.where(heaps > 1, heaps, 0)


def _repeats(groups: Groups, subject: Integers | None, measured: Mask) -> Floats:
    """How many of each group's measured rows are not their subject's first."""
    if subject is None:
        return np.full(len(groups), np.nan)
    pairs = pl.Series(np.where(measured, subject * (len(groups) + 1) + groups.ids, -1))
    return groups.count(measured & ~pairs.is_first_distinct().to_numpy()).astype(float)
