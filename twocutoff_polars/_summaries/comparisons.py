"""Tests of the differences between biomarkers, between rules, and between the levels of a column."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import combinations
from typing import Any, Unpack, cast

import numpy as np
import polars as pl

from twocutoff_polars import _flags
from twocutoff_polars._errors import DataError, OptionError, check_keywords, check_proportion
from twocutoff_polars._frame.call import Call, prepare
from twocutoff_polars._frame.columns import check_plain, find_column
from twocutoff_polars._frame.labels import key_text
from twocutoff_polars._frame.lazy import (
    ArrowStream,
    FrameLike,
    FrameT,
    as_frame,
    table_from_all,
)
from twocutoff_polars._frame.privacy import examples
from twocutoff_polars._frame.roles import Column, Label, Names, Overrides, RolesWithDirection, RolesWithRisk
from twocutoff_polars._frame.table import Table
from twocutoff_polars._runtime.arrays import Integers
from twocutoff_polars._stats.proportions import METRICS
from twocutoff_polars._summaries.common import (
    SMALL_SAMPLE,
    ZONE_COLUMNS,
    check_results,
    classified,
    flags_column,
    numbered,
    summarise,
    texts,
)
from twocutoff_polars._summaries.pairing import (
    SAME_ROWS,
    Compared,
    Comparison,
    derivation_columns,
    difference_columns,
    paired,
    shared_columns,
    specimens_of_frames,
    specimens_of_markers,
)


@check_keywords
def compare_biomarkers(
    frame: FrameT | ArrowStream,
    biomarker: Names | None = None,
    outcome: Column | None = None,
    *,
    level: float = 0.95,
    visit: Column | None = None,
    by: Names | None = None,
    **roles: Unpack[RolesWithDirection],
) -> FrameT:
    """Differences between each pair of biomarkers, on the people who have both.

    There is a row for the AUC (paired DeLong) and, if the frame has zones, for the accuracy and the gray-zone share.
    Where the zones are on risk, so is the AUC. A role that is not given is taken from the earlier steps.

    Args:
        frame: A frame with several biomarkers. Long data is paired by `subject`.
        biomarker: The marker's column, or a list of them.
        outcome: The column that says who has the disease.
        level: The confidence level.
        visit: For long data, the column that tells a person's samples apart.
        by: Key columns, such as the site. `by=[]` pools all rows.
        **roles: The rarer roles, such as `subject` and `weights`.

    Returns:
        A row for each group, pair and `metric`: `n`, the `difference` (`biomarker` minus `versus`), `lower`, `upper`,
        `p_value`, and `p_adjusted`, which has Holm's adjustment over a group's pairs.

    Examples:
        >>> registry = tc.datasets.registry(1, 1000)
        >>> found = tc.compare_biomarkers(registry, biomarker=["ptau217", "gfap"], outcome="amyloid")
        >>> found.select("biomarker", "versus", "metric", pl.col("upper") < 0).rows()
        [('gfap', 'ptau217', 'auc', True)]
    """
    level = check_proportion("level", level)
    call = prepare(frame, Overrides(biomarker, outcome, by, **roles))
    if call.roles.name_column is None:
        raise OptionError("This needs several biomarkers: a list of columns, or long data with biomarker_name=.")
    if not call.roles.stacked and call.roles.subject is None:
        raise OptionError("Long data is paired by person: pass subject=.")
    if visit is not None:
        check_plain("visit", visit := find_column("visit", visit, call.frame), call.frame)
    call.require("marker", "outcome", "subject")
    if call.history.zoning:
        call.require_columns("zone", "c_L", "c_H")
    return summarise(
        call,
        partial(_pairs_table, level=level, visit=visit),
        visit,
        *derivation_columns(call),
        about="zones" if call.history.zoning else "auc",
    )


def _pairs_table(table: Table, level: float, visit: str | None) -> pl.DataFrame:
    groups, specimen = table.groups, specimens_of_markers(table, visit)
    markers, sites = Compared(table, bool(table.history.zoning), specimen), defaultdict(list)
    usable = ~np.isnan(table.score) & ((table.outcome >= 0) | table.describes_everyone)
    for group, label in enumerate(groups.labels):
        side = markers.side(group, groups.row_numbers(group, usable))
        if pl.Series(specimen[side.rows]).n_unique() < len(side.rows):
            raise DataError(
                f"Some people have several rows at {groups.name(group)}, so it is not clear which belong together. "
                "Pass visit=, the column that tells a person's samples apart."
            )
        sites[label[1:]].append(side)
    pairs = [paired(*sides, site) for site, members in sites.items() for sides in combinations(members, 2)]
    pairs = sorted(map(_with_one_outcome, pairs), key=lambda pair: pair.first.group)

    metrics = ["auc", "accuracy", "pct_indeterminate"] if table.history.zoning else ["auc"]
    first, second = (
        np.array([(a.group, b.group) for a, b, _ in pairs], np.intp).reshape(-1, 2).repeat(len(metrics), 0).T
    )
    columns = {"versus": groups.keys["biomarker"].gather(second), **difference_columns(pairs, metrics, level)}
    return groups.table(columns, each=first)


def _with_one_outcome(pair: Comparison) -> Comparison:
    """Without the specimens that have an outcome on one side only."""
    first, second, family = pair
    groups, own, other = first.of.table.groups, *(side.of.table.outcome[side.rows] for side in (first, second))
    if ((own != other) & (own >= 0) & (other >= 0)).any():
        raise DataError(
            f"Some people have one outcome at {groups.name(first.group)} and another at {groups.name(second.group)}. "
            "Correct it, or pass visit= if these are different visits."
        )
    same = own == other
    return Comparison(first._replace(rows=first.rows[same]), second._replace(rows=second.rows[same]), family)


@check_keywords
def compare_rules(
    frame: FrameT | ArrowStream,
    *others: FrameLike,
    level: float = 0.95,
    biomarker: Names | None = None,
    outcome: Column | None = None,
    by: Names | None = None,
    **roles: Unpack[RolesWithRisk],
) -> FrameT:
    """Differences between each pair of rules on the same people, for every metric of `evaluate`.

    Rows are paired by the columns of yours that the frames share, so their order does not matter. The groups are
    those of all the frames' keys together. A role that is not given is taken from the earlier steps.

    Args:
        frame: A frame with zones and an outcome.
        *others: Further frames with zones for the same rows. They may rest on another marker, or on risk.
        level: The confidence level.
        biomarker: The marker's column, or a list of them.
        outcome: The column that says who has the disease.
        by: Key columns, such as the site. `by=[]` pools all rows.
        **roles: The rarer roles, such as `subject` and `weights`.

    Returns:
        A row for each group, pair and `metric`: `n`, the `difference` (`method` on `biomarker` minus `versus` on
        `versus_biomarker`), `lower`, `upper`, `p_value`, and `p_adjusted`, with Holm's adjustment over a group's pairs.

    Examples:
        >>> two = tc.cutoffs_empirical(tc.datasets.registry(1, 2000), "ptau217", "amyloid")
        >>> found = tc.compare_rules(two, tc.cutoffs_single(two)).filter(metric="accuracy")
        >>> found.select("method", "versus", pl.col("lower") > 0).rows()
        [('empirical', 'single', True)]
    """
    level = check_proportion("level", level)
    if not others:
        raise OptionError("compare_rules needs at least one more frame with zones.")
    overrides = Overrides(biomarker, outcome, by, **roles)
    frames = [as_frame(one) for one in (frame, *others)]
    keys = dict.fromkeys(key for one in frames for key in classified(one, overrides).roles.by)
    calls: list[Call[Any]] = [classified(one, replace(overrides, by=list(keys))) for one in frames]
    _check_roles(calls)
    shared = shared_columns(calls)

    def compute(parts: Sequence[pl.DataFrame]) -> pl.DataFrame:
        tables = [call.table(rows, apart=True) for call, rows in zip(calls, parts, strict=True)]
        return _rules_table(tables, shared, level)

    return cast(
        FrameT,
        table_from_all(
            [(call.frame, call.reads(*ZONE_COLUMNS, *shared, *derivation_columns(call))) for call in calls], compute
        ),
    )


def _check_roles(calls: Sequence[Call[Any]]) -> None:
    """The rules must be judged in one population, and in one way."""
    for call in calls:
        call.require("outcome", "subject")
    roles = [call.roles for call in calls]
    choices = [(own.subject, own.weights, own.verification == "correct") for own in roles]
    for role, values in zip(("subject", "weights", "verification"), zip(*choices, strict=True), strict=True):
        if len(set(values)) > 1:
            raise OptionError(f"The frames differ in their {role}. Pass {role}= to say which holds for all of them.")
    ways = [how for call in calls if call.history.zoning and (how := call.history.zoning.cross_validation)]
    if any(how != ways[0] for how in ways):
        raise OptionError(
            "The frames were cross-validated in different ways, and the test cannot allow for the luck of the folds. "
            "Give cross_validate the same folds= and seed=, or the same leave_out=, for each."
        )
    if len({own.name_column for own in roles}) > 1:
        raise OptionError(f"Some of the frames have a row for each biomarker, and some have not. {SAME_ROWS}")


def _rules_table(tables: Sequence[Table], shared: Sequence[str], level: float) -> pl.DataFrame:
    for table in tables:
        check_results(table, "zones")
    specimens, methods = specimens_of_frames(tables, shared), texts(numbered(one.history.method for one in tables))
    rules = [Compared(table, True, specimen) for table, specimen in zip(tables, specimens, strict=True)]
    # The groups are those of a frame that has train and test rows, if one has.
    leader = next((place for place, table in enumerate(tables) if table.ours("split")), 0)
    groups, orders = tables[leader].groups, [np.argsort(specimen)[specimens[leader]] for specimen in specimens]
    for table, order in zip(tables, orders, strict=True):
        _check_same_people(tables[leader], table, order)

    def pair(group: int, *two: int) -> Comparison:
        rows = [orders[rule][groups.rows(group)] for rule in two]
        zoned = np.all([tables[rule].zone[own] >= 0 for rule, own in zip(two, rows, strict=True)], axis=0)
        first, second = (rules[rule].side(group, own[zoned]) for rule, own in zip(two, rows, strict=True))
        return Comparison(first, second, group)

    compared = [(group, *two) for group in range(len(groups)) for two in combinations(range(len(tables)), 2)]
    pairs = [pair(*one) for one in compared]
    group, first, second = np.array(compared, np.intp).reshape(-1, 3).repeat(len(METRICS), axis=0).T

    def biomarkers(of_frames: Integers) -> pl.Series:
        if tables[leader].roles.name_column:
            return groups.keys["biomarker"].gather(group)
        return texts(table.roles.marker for table in tables).gather(of_frames)

    columns = {
        "method": methods.gather(first),
        "versus": methods.gather(second),
        "versus_biomarker": biomarkers(second),
    }
    columns |= difference_columns(pairs, METRICS, level)
    return groups.table(columns, each=group).with_columns(biomarker=biomarkers(first))


def _check_same_people(leader: Table, table: Table, order: Integers) -> None:
    if (table.outcome[order] != leader.outcome).any():
        raise DataError(
            "Some people have one outcome in one frame and another in the next. Pass outcome=, and positive= if it "
            "needs that, to judge all rules by the same."
        )
    if table.ours("split") and (table.train[order] != leader.train).any():
        raise DataError(
            "The frames hold out different test rows, so no rows are new to both. Derive the rules from one result of "
            "adjust, or use cross_validate."
        )


@check_keywords
def compare_groups(
    frame: FrameT | ArrowStream,
    column: Column,
    *,
    reference: Label | None = None,
    level: float = 0.95,
    biomarker: Names | None = None,
    outcome: Column | None = None,
    by: Names | None = None,
    **roles: Unpack[RolesWithDirection],
) -> FrameT:
    """Differences between each level of a column and a reference level, such as between the sexes.

    There is a row for the AUC (DeLong) and, if the frame has zones, for every metric of `evaluate`. Where the zones
    are on risk, so is the AUC. With a `subject`, a person may have rows in several levels.
    A role that is not given is taken from the earlier steps.

    Args:
        frame: A frame with zones and an outcome, or any frame with `biomarker=` and `outcome=`.
        column: The column whose levels are compared, within the other keys. Rows that lack it take no part.
        reference: The level to compare with. By default, the first in sorted order.
        level: The confidence level.
        biomarker: The marker's column, or a list of them.
        outcome: The column that says who has the disease.
        by: Key columns, such as the site. `by=[]` pools all rows.
        **roles: The rarer roles, such as `subject` and `weights`.

    Returns:
        A row for each group, level and `metric`: `n`, the `difference` (the level minus `versus`), `lower`, `upper`,
        `p_value`, `p_adjusted`, which has Holm's adjustment over a group's levels, and `flags`.

    Examples:
        >>> zones = tc.cutoffs_empirical(tc.datasets.registry(1, 2000), "ptau217", "amyloid")
        >>> found = tc.compare_groups(zones, "sex").filter(metric="auc")
        >>> found.select("sex", "versus", pl.col("p_value") > 0.05).rows()
        [('M', 'F', True)]
    """
    level = check_proportion("level", level)
    overrides = Overrides(biomarker, outcome, by, **roles)
    rows = as_frame(frame)
    call: Call[Any] = prepare(rows, overrides)
    column = find_column("column", column, call.frame)
    if column == call.roles.name_column:
        raise OptionError(f"The column {column!r} names the biomarkers. Use compare_biomarkers for those.")
    if isinstance(reference, list | tuple | set | dict):
        raise OptionError(f"reference takes one level of {column!r}, got {reference!r}.")
    zones = call.history.zoning is not None
    keys = [*(key for key in call.roles.by if key != column), column]
    call = (classified if zones else prepare)(rows, replace(overrides, by=keys))
    call.require(call.roles.score, "outcome", "subject")
    compute = partial(subgroups_table, column=column, reference=reference, level=level)
    return cast(FrameT, summarise(call, compute, *derivation_columns(call), about="zones" if zones else "auc"))


def subgroups_table(table: Table, column: str, reference: Label | None = None, level: float = 0.95) -> pl.DataFrame:
    """`column` is one of the table's keys."""
    groups, versus = table.groups, _reference(table, column, reference)
    place, base = list(groups.keys).index(column), next(iter(key_text(versus)), None)
    levels = [label[place] for label in groups.labels]
    sites = [label[:place] + label[place + 1 :] for label in groups.labels]
    shared = not (table.history.vary_with or table.provenance.has_own_cutoffs([column]))
    subgroups = Compared(table, bool(table.history.zoning), shared=shared)
    measured = ~np.isnan(table.score if table.roles.marker else table.risk)
    sides = [subgroups.side(group, groups.row_numbers(group, measured)) for group in range(len(groups))]
    bases = {site: side for site, side, own in zip(sites, sides, levels, strict=True) if own == base}
    compared = [
        Comparison(side, bases.get(site, side._replace(rows=side.rows[:0])), site)
        for site, side, own in zip(sites, sides, levels, strict=True)
        if own not in (None, base)
    ]

    def flags(comparison: Comparison) -> list[str]:
        fewest, lacking = comparison.contrast().fewest, table.uncorrectable[[side.group for side in comparison[:2]]]
        return _flags.raised(
            too_few=fewest == 0, small_sample=0 < fewest < SMALL_SAMPLE, unverified_range=lacking.any()
        )

    metrics = ["auc", *METRICS] if table.history.zoning else ["auc"]
    of_rows = np.array([comparison.first.group for comparison in compared], np.intp).repeat(len(metrics))
    columns = {
        "versus": versus.gather(np.zeros_like(of_rows)),
        **difference_columns(compared, metrics, level),
        "flags": flags_column(own for own in map(flags, compared) for _ in metrics),
    }
    return groups.table(columns, each=of_rows)


def _reference(table: Table, column: str, asked: Label | None) -> pl.Series:
    """The reference level, as a column of one value; of none for a table without rows."""
    levels = table.groups.keys[column].alias("level").drop_nulls().unique().sort()
    if table.height and len(levels) < 2:
        raise DataError(f"The column {column!r} has {len(levels)} level(s), so there is nothing to compare.")
    if asked is None or not table.height:
        return levels.head(1)
    [wanted], known = key_text(pl.Series([asked])), key_text(levels)
    if wanted not in known:
        raise DataError(
            f"The reference {asked!r} is not a level of {column!r}, which has {examples(levels, table.named(column))}."
        )
    return levels.slice(known.index(wanted), 1)
