"""Paired comparisons of biomarkers, and the columns that every comparison has."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from functools import partial
from itertools import combinations
from typing import Any, NamedTuple, Unpack

import numpy as np
import polars as pl

from twocutoff_polars._errors import DataError, OptionError, check_keywords, check_proportion
from twocutoff_polars._frame.columns import check_plain, find_column
from twocutoff_polars._frame.direction import signs_for_summary
from twocutoff_polars._frame.groups import tidy_key
from twocutoff_polars._frame.lazy import ArrowStream, FrameT
from twocutoff_polars._frame.preparation import prepare
from twocutoff_polars._frame.roles import (
    Names,
    Overrides,
    RolesWithDirection,
)
from twocutoff_polars._frame.stacking import source_rows
from twocutoff_polars._frame.table import Table
from twocutoff_polars._runtime.arrays import Array
from twocutoff_polars._stats.inference import holm
from twocutoff_polars._stats.metrics import METRICS
from twocutoff_polars._stats.paired import Contrast, Difference
from twocutoff_polars._stats.sample import Sample
from twocutoff_polars._summaries.common import summarise, texts

_ZONE_METRICS = ("accuracy", "pct_indeterminate")


class _Pair(NamedTuple):
    """Two groups, and the rows of each that belong together."""

    first: int
    second: int
    first_rows: Array
    second_rows: Array


@check_keywords
def compare_biomarkers(
    frame: FrameT | ArrowStream,
    *,
    level: float = 0.95,
    visit: str | None = None,
    biomarker: Names | None = None,
    outcome: str | None = None,
    by: Names | None = None,
    **roles: Unpack[RolesWithDirection],
) -> FrameT:
    """Differences between each pair of biomarkers, on the people who have both.

    There is a row for the AUC (paired DeLong) and, if the frame has zones, for the accuracy and the gray-zone share.
    Where the zones are on risk, so is the AUC. A role that is not given is taken from the earlier steps.

    Args:
        frame: A frame with several biomarkers. Long data is paired by `subject`.
        level: The confidence level.
        visit: For long data, the column that tells a person's samples apart.
        biomarker: The marker's column, or a list of them.
        outcome: The column that says who has the disease.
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
        call, partial(_pairs_table, level=level, visit=visit), visit, about="zones" if call.history.zoning else "auc"
    )


def _pairs_table(table: Table, level: float, visit: str | None) -> pl.DataFrame:
    groups, on_risk = table.groups, table.history.on_risk
    signs = np.ones(len(groups)) if on_risk else signs_for_summary(table)
    metrics = _ZONE_METRICS if table.history.zoning else ()
    sample = sample_to_compare(table, table.score, zones=bool(metrics))
    everyone = bool(metrics) and table.describes_everyone

    def differences(pair: _Pair) -> list[Difference]:
        first = sample.take(pair.first_rows).oriented(signs[pair.first])
        second = sample.take(pair.second_rows).oriented(signs[pair.second])
        contrast = Contrast(first, second, paired=True)
        of_zones = dict(zip(METRICS, contrast.metrics(level, everyone), strict=True)) if metrics else {}
        return [contrast.auc(level), *(of_zones[metric] for metric in metrics)]

    by_site = _pairs_by_site(table, visit, everyone)
    pairs = sorted((pair for of_site in by_site for pair in of_site), key=lambda pair: pair.first)
    sites = [groups.labels[pair.first][1:] for pair in pairs]
    first, second = np.repeat(np.array([pair[:2] for pair in pairs], np.intp).reshape(-1, 2), 1 + len(metrics), 0).T
    columns = difference_columns(["auc", *metrics], list(map(differences, pairs)), sites)
    return groups.table({"versus": groups.keys["biomarker"].gather(second), **columns}, each=first)


def sample_to_compare(table: Table, values: Array, *, zones: bool) -> Sample:
    return table.sample(values, "subject", *(["zone"] if zones else []))


def difference_columns(
    metrics: Sequence[str], found: Sequence[Sequence[Difference]], families: Sequence[Hashable]
) -> dict[str, Any]:
    """A row for each comparison and metric. Holm's adjustment runs over the comparisons of one family."""
    shape = len(found), len(metrics), len(Difference._fields)
    n, difference, lower, upper, p_value = np.moveaxis(np.array(found, float).reshape(shape), -1, 0)
    members, adjusted = defaultdict(list), np.empty_like(p_value)
    for place, family in enumerate(families):
        members[family].append(place)
    for places in members.values():
        adjusted[places] = np.apply_along_axis(holm, 0, p_value[places])
    return {
        "metric": texts(metrics, len(found)),
        "n": n.astype(np.int64),
        "difference": difference,
        "lower": lower,
        "upper": upper,
        "p_value": p_value,
        "p_adjusted": adjusted,
    }


def _pairs_by_site(table: Table, visit: str | None, everyone: bool) -> Iterator[list[_Pair]]:
    """`everyone` pairs the rows without an outcome too."""
    groups = table.groups
    specimen = source_rows(table, exact=visit is None) if table.roles.stacked else table.subject
    assert specimen is not None
    if visit is not None:
        visits = tidy_key(table.column(visit)).rank("dense").fill_null(0).to_numpy()
        specimen = specimen.astype(np.int64) * (int(visits.max(initial=0)) + 1) + visits
    usable = ~np.isnan(table.score) & ((table.outcome >= 0) | everyone) & table.counted
    sites = defaultdict(list)
    for group, label in enumerate(groups.labels):
        rows = groups.row_numbers(group, usable)
        rows = rows[np.argsort(specimen[rows], kind="stable")]
        if (np.diff(specimen[rows]) == 0).any():
            raise DataError(
                f"Some people have several rows at {groups.name(group)}, so it is not clear which belong together. "
                "Pass visit=, the column that tells a person's samples apart."
            )
        sites[label[1:]].append((group, rows))
    for members in sites.values():
        pairs = []
        for (first, a), (second, b) in combinations(members, 2):
            place = np.searchsorted(specimen[b], specimen[a])
            shared = np.append(specimen[b], [-1])[place] == specimen[a]
            pair = _Pair(first, second, a[shared], b[place[shared]])
            own, other = table.outcome[pair.first_rows], table.outcome[pair.second_rows]
            if ((own != other) & (own >= 0) & (other >= 0)).any():
                raise DataError(
                    f"Some people have one outcome at {groups.name(first)} and another at {groups.name(second)}. "
                    "Correct it, or pass visit= if these are different visits."
                )
            pairs.append(_Pair(first, second, pair.first_rows[own == other], pair.second_rows[own == other]))
        if pairs:
            yield pairs
