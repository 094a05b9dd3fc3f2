"""Comparisons of a column's levels with a reference level."""

from dataclasses import replace
from functools import partial
from typing import Any, Unpack, cast

import numpy as np
import polars as pl

from twocutoff_polars import _flags
from twocutoff_polars._errors import DataError, OptionError, check_keywords, check_proportion
from twocutoff_polars._frame.call import Call
from twocutoff_polars._frame.columns import find_column
from twocutoff_polars._frame.direction import signs_for_summary
from twocutoff_polars._frame.labels import key_text
from twocutoff_polars._frame.lazy import ArrowStream, FrameT, as_frame
from twocutoff_polars._frame.preparation import prepare
from twocutoff_polars._frame.privacy import examples
from twocutoff_polars._frame.roles import (
    Label,
    Names,
    Overrides,
    RolesWithDirection,
)
from twocutoff_polars._frame.table import Table
from twocutoff_polars._stats.metrics import METRICS
from twocutoff_polars._stats.paired import Contrast, Difference
from twocutoff_polars._summaries.common import SMALL_SAMPLE, classified, flags_column, summarise
from twocutoff_polars._summaries.pairs import difference_columns, sample_to_compare


@check_keywords
def compare_groups(
    frame: FrameT | ArrowStream,
    column: str,
    *,
    reference: Label | None = None,
    level: float = 0.95,
    biomarker: Names | None = None,
    outcome: str | None = None,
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
    call.require("marker" if call.roles.marker or not call.roles.risk else "risk", "outcome", "subject")
    compute = partial(subgroups_table, column=column, reference=reference, level=level)
    return cast(FrameT, summarise(call, compute, about="zones" if zones else "auc"))


def subgroups_table(table: Table, column: str, reference: Label | None = None, level: float = 0.95) -> pl.DataFrame:
    """`column` is one of the table's keys."""
    groups, zones, everyone = table.groups, table.history.zoning is not None, table.describes_everyone
    on_risk = table.history.on_risk or table.roles.marker is None
    signs = np.ones(len(groups)) if on_risk else signs_for_summary(table)
    samples = table.samples(sample_to_compare(table, table.score if table.roles.marker else table.risk, zones=zones))
    versus = _reference(table, column, reference)
    place, base = list(groups.keys).index(column), next(iter(key_text(versus)), None)
    levels = [label[place] for label in groups.labels]
    sites = [label[:place] + label[place + 1 :] for label in groups.labels]
    bases = {sites[group]: group for group, own in enumerate(levels) if own == base}
    compared = [group for group, own in enumerate(levels) if own not in (None, base)]
    metrics = ["auc", *METRICS] if zones else ["auc"]

    def against_reference(group: int) -> tuple[list[Difference], list[str]]:
        if (other := bases.get(sites[group])) is None:
            return [Difference(0)] * len(metrics), ["too_few"]
        contrast = Contrast(samples[group].oriented(signs[group]), samples[other].oriented(signs[other]), paired=False)
        flags = _flags.raised(
            too_few=contrast.fewest == 0,
            small_sample=0 < contrast.fewest < SMALL_SAMPLE,
            unverified_range=table.uncorrectable[[group, other]].any(),
        )
        return [contrast.auc(level), *(contrast.metrics(level, everyone) if zones else [])], flags

    found = list(map(against_reference, compared))
    of_rows = np.repeat(np.array(compared, np.intp), len(metrics))
    columns = {
        "versus": versus.gather(np.zeros_like(of_rows)),
        **difference_columns(metrics, [differences for differences, _ in found], [sites[own] for own in compared]),
        "flags": flags_column(flags for _, flags in found for _ in metrics),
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
