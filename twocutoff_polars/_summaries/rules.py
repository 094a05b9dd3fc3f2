"""Paired comparisons of rules: frames with zones that hold the same rows, in any order."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import combinations
from typing import Any, Unpack, cast

import numpy as np
import polars as pl

from twocutoff_polars._errors import DataError, OptionError, check_keywords, check_proportion, listing
from twocutoff_polars._frame.call import Call
from twocutoff_polars._frame.history import CHECKSUM_COLUMN, ROLES_COLUMN
from twocutoff_polars._frame.lazy import (
    ArrowStream,
    Frame,
    FrameLike,
    FrameT,
    as_frame,
    gather,
    positions,
    table_from,
)
from twocutoff_polars._frame.roles import (
    Names,
    Overrides,
    RolesWithRisk,
)
from twocutoff_polars._frame.table import Table
from twocutoff_polars._runtime.arrays import Array
from twocutoff_polars._stats.bins import tie_starts
from twocutoff_polars._stats.metrics import METRICS
from twocutoff_polars._stats.paired import Contrast, Difference
from twocutoff_polars._summaries.common import (
    ZONE_COLUMNS,
    check_results,
    classified,
    numbered,
    texts,
)
from twocutoff_polars._summaries.pairs import difference_columns, sample_to_compare

_SAME_ROWS = "Rules are compared on the same rows, in any order."


@check_keywords
def compare_rules(
    frame: FrameT | ArrowStream,
    *others: FrameLike,
    level: float = 0.95,
    biomarker: Names | None = None,
    outcome: str | None = None,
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
    shared = _shared_columns(calls)

    def compute(parts: Sequence[pl.DataFrame]) -> pl.DataFrame:
        tables = [call.table(rows, apart=True) for call, rows in zip(calls, parts, strict=True)]
        return _rules_table(tables, shared, level)

    return cast(FrameT, _from_all([(call.frame, call.reads(*ZONE_COLUMNS, *shared)) for call in calls], compute))


def _check_roles(calls: Sequence[Call[Any]]) -> None:
    """The rules must be judged in one population."""
    for call in calls:
        call.require("outcome", "subject")
    roles = [call.roles for call in calls]
    choices = [(own.subject, own.weights, own.verification == "correct") for own in roles]
    for role, values in zip(("subject", "weights", "verification"), zip(*choices, strict=True), strict=True):
        if len(set(values)) > 1:
            raise OptionError(f"The frames differ in their {role}. Pass {role}= to say which holds for all of them.")
    if len({own.name_column for own in roles}) > 1:
        raise OptionError(f"Some of the frames have a row for each biomarker, and some have not. {_SAME_ROWS}")


def _shared_columns(calls: Sequence[Call[Any]]) -> list[str]:
    """The columns that tell which rows belong together: the user's own, if they are plain and alike in type."""
    results = {name for call in calls for name in call.history.columns} - {"biomarker", "value"}
    results |= {*ZONE_COLUMNS, "p_disease", "adjusted_risk", ROLES_COLUMN, CHECKSUM_COLUMN}
    first, *rest = (call.frame.collect_schema() for call in calls)
    shared = [
        name
        for name, dtype in first.items()
        if name not in results and not (dtype.is_nested() or dtype.is_object())
        if all(other.get(name) == dtype for other in rest)
    ]
    if not shared:
        raise OptionError("The frames share no column by which to pair their rows. Keep an identifier in each.")
    return shared


def _from_all(
    inputs: Sequence[tuple[Frame, list[str]]], compute: Callable[[Sequence[pl.DataFrame]], pl.DataFrame]
) -> Frame:
    """The table that `compute` makes from some columns of each frame. It is lazy if the first frame is."""
    if isinstance(inputs[0][0], pl.DataFrame):
        return compute([gather(frame, reads) for frame, reads in inputs])
    # Each frame travels through the plan as one cell, so that their heights may differ.
    names = [str(number) for number in range(len(inputs))]
    cells = [
        frame.lazy().select(pl.struct(pl.nth(positions(frame, reads))).implode().alias(name))
        for name, (frame, reads) in zip(names, inputs, strict=True)
    ]

    def unpacked(row: pl.DataFrame) -> pl.DataFrame:
        return compute([cell.explode(empty_as_null=False).struct.unnest() for cell in row])

    return table_from(pl.concat(cells, how="horizontal"), names, unpacked)


def _rules_table(tables: Sequence[Table], shared: Sequence[str], level: float) -> pl.DataFrame:
    for table in tables:
        check_results(table, "zones")
    methods = numbered(table.history.method for table in tables)
    # The groups are those of a frame that has train and test rows, if one has.
    leader = next((place for place, table in enumerate(tables) if table.ours("split")), 0)
    groups, orders = tables[leader].groups, _aligned(tables, shared, leader)
    for table, order in zip(tables, orders, strict=True):
        _check_same_people(tables[leader], table, order)
    samples = [sample_to_compare(table, np.zeros(table.height), zones=True) for table in tables]
    everyone, pairs = all(table.describes_everyone for table in tables), list(combinations(range(len(tables)), 2))
    counted = np.broadcast_to(tables[leader].counted, groups.height)

    def of_group(group: int) -> list[list[Difference]]:
        rows = groups.rows(group, counted)
        own = [sample.take(order[rows]).without_even_weights() for sample, order in zip(samples, orders, strict=True)]
        return [Contrast(own[a], own[b], paired=True).metrics(level, everyone) for a, b in pairs]

    found = [differences for own in groups.each(of_group) for differences in own]
    compared = [(group, *pair) for group in range(len(groups)) for pair in pairs]
    group, first, second = np.array(compared, np.intp).reshape(-1, 3).repeat(len(METRICS), axis=0).T

    def biomarkers(of_frames: Array) -> pl.Series:
        if tables[leader].roles.name_column:
            return groups.keys["biomarker"].gather(group)
        return texts(table.roles.marker for table in tables).gather(of_frames)

    columns = {
        "method": texts(methods).gather(first),
        "versus": texts(methods).gather(second),
        "versus_biomarker": biomarkers(second),
        **difference_columns(METRICS, found, [own for own, *_ in compared]),
    }
    return groups.table(columns, each=group).with_columns(biomarker=biomarkers(first))


def _aligned(tables: Sequence[Table], shared: Sequence[str], leader: int) -> list[Array]:
    """For each table, its row that belongs to each row of the leader."""
    if len({table.height for table in tables}) > 1:
        heights = " and ".join(f"{table.height:,}" for table in tables)
        raise DataError(f"The frames have {heights} rows. {_SAME_ROWS} Filter all of them alike.")
    digests = [_digest(table, shared) for table in tables]
    ascending = np.sort(digests[leader])
    if any((np.sort(digest) != ascending).any() for digest in digests):
        raise _other_rows(tables, shared)
    starts, rows = tie_starts(ascending), np.arange(len(ascending))
    if len(starts) == len(rows) and all(np.array_equal(digest, digests[leader]) for digest in digests):
        return [rows] * len(tables)
    orders, places = [np.argsort(digest) for digest in digests], np.empty_like(rows)
    _check_twins(tables, orders, starts)
    places[orders[leader]] = rows
    return [order[places] for order in orders]


def _digest(table: Table, names: Sequence[str]) -> Array:
    return table.rows[list(names)].fill_nan(None).hash_rows().to_numpy()


def _other_rows(tables: Sequence[Table], shared: Sequence[str]) -> DataError:
    differing = [name for name in shared if len({int(_digest(table, [name]).sum()) for table in tables}) > 1]
    return DataError(
        f"The frames do not hold the same rows: they differ in {listing(map(repr, differing or shared))}. {_SAME_ROWS} "
        "Filter all of them alike, and rename or drop a column that was changed in only one."
    )


def _check_twins(tables: Sequence[Table], orders: Sequence[Array], starts: Array) -> None:
    """Rows that look alike may be paired either way, as long as only one frame treats them differently."""
    varying = np.zeros(len(starts), np.intp)
    for table, order in zip(tables, orders, strict=True):
        results = (2 * table.zone + table.train)[order]
        varying += np.minimum.reduceat(results, starts) != np.maximum.reduceat(results, starts)
    if (varying > 1).any():
        raise DataError(
            "Some rows are alike in every column that the frames share, so it is not clear which belong together. "
            "Give the rows an identifier before the first step, as with .with_row_index('id'), and keep it."
        )


def _check_same_people(leader: Table, table: Table, order: Array) -> None:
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
