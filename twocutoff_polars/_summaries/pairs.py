"""Paired comparisons of biomarkers."""

import math
from collections import defaultdict
from collections.abc import Iterator
from itertools import combinations
from typing import Unpack

import numpy as np
import polars as pl

from twocutoff_polars._errors import DataError, OptionError, check_proportion
from twocutoff_polars._frame.arguments import RoleArguments, column_names, prepare
from twocutoff_polars._frame.lazy import Frame, framewise
from twocutoff_polars._frame.table import Table
from twocutoff_polars._numeric.backend import Array
from twocutoff_polars._numeric.metrics import cell_of, metric_influence
from twocutoff_polars._numeric.roc import auc_influence, variance_of, z_score
from twocutoff_polars._numeric.sample import CASE
from twocutoff_polars._steps.direction import marker_signs
from twocutoff_polars._summaries.common import known, summarise, texts

Difference = tuple[int, float, float, float]  # n, the difference, its standard error and its p-value
_NOTHING: Difference = (0, math.nan, math.nan, math.nan)


@framewise
def compare_biomarkers(
    frame: Frame, *, level: float = 0.95, visit: str | None = None, **roles: Unpack[RoleArguments]
) -> Frame:
    """Differences between each pair of biomarkers, on the people who have both.

    There is a row for the AUC (paired DeLong) and, if the frame has zones, for the accuracy and the gray-zone share.
    A difference is `biomarker` minus `versus`. `p_adjusted` is Holm's adjustment over a group's pairs. Long data is
    paired by `subject`, and by `visit` too if people have several.
    """
    level = check_proportion("level", level)
    frame, own = prepare(frame, roles)
    if own.name_column is None:
        raise OptionError("This needs several biomarkers: a list of columns, or long data with biomarker_name=.")
    if not own.stacked and own.subject is None:
        raise OptionError("Long data is paired by person: pass subject=.")
    column_names("visit", () if visit is None else [visit], frame.collect_schema())
    zoned = own.method is not None and "zone" in frame.collect_schema()
    metrics = ["auc", *(["accuracy", "pct_indeterminate"] if zoned else [])]

    def compute(table: Table) -> pl.DataFrame:
        from statsmodels.stats.multitest import multipletests

        groups, signs = table.groups, marker_signs(table)
        cell = cell_of(table.zone, table.outcome) if zoned else None
        firsts, seconds, found, adjusted = [], [], [np.empty((0, 4))], [np.empty(0)]
        for pairs in _pairs_by_site(table, visit):
            site = np.array([_differences(table, a, b, signs[i], signs[j], cell) for i, j, a, b in pairs], float)
            holm = site[:, :, 3].copy()
            for p in holm.T:
                if (tested := ~np.isnan(p)).sum() > 1:
                    p[tested] = multipletests(p[tested], method="holm")[1]
            firsts += [pair[0] for pair in pairs]
            seconds += [pair[1] for pair in pairs]
            found.append(site.reshape(-1, 4))
            adjusted.append(holm.ravel())
        n, difference, error, p_value = np.concatenate(found).T
        first, second = (np.repeat(np.array(side, np.intp), len(metrics)) for side in (firsts, seconds))
        columns = {
            "versus": groups.keys["biomarker"].gather(second),
            "metric": texts(metrics, len(firsts)),
            "n": n.astype(np.int64),
            "difference": difference,
            "lower": difference - z_score(level) * error,
            "upper": difference + z_score(level) * error,
            "p_value": p_value,
            "p_adjusted": np.concatenate(adjusted),
        }
        return groups.table(columns, each=first)[np.argsort(first, kind="stable")]

    extra = ("zone" if zoned else None, *own.source_columns, visit, own.subject, own.marker_direction)
    return summarise(frame, own, compute, "marker", "outcome", maybe=extra)


def _pairs_by_site(table: Table, visit: str | None) -> Iterator[list[tuple[int, int, Array, Array]]]:
    """For each site, its pairs of groups, with the rows of each that belong together."""
    groups = table.groups
    sample = table.source if table.roles.stacked else table.subject
    assert sample is not None
    if visit is not None:
        visits = table.column(visit).rank("dense").fill_null(0).to_numpy()
        sample = sample.astype(np.int64) * (int(visits.max(initial=0)) + 1) + visits
    usable = known(table.marker, table)
    sites = defaultdict(list)
    for group, label in enumerate(groups.labels):
        rows = groups.row_numbers(group, usable)
        rows = rows[np.argsort(sample[rows], kind="stable")]
        if (np.diff(sample[rows]) == 0).any():
            raise DataError(
                f"Some people have several rows at {groups.name(group)}, so it is not clear which belong together. "
                "Pass visit=, the column that tells a person's samples apart."
            )
        sites[label[1:]].append((group, rows))
    for members in sites.values():
        pairs = []
        for (first, a), (second, b) in combinations(members, 2):
            place = np.searchsorted(sample[b], sample[a])
            shared = np.append(sample[b], [-1])[place] == sample[a]
            both = a[shared], b[place[shared]]
            if (table.outcome[both[0]] != table.outcome[both[1]]).any():
                raise DataError(
                    f"Some people have one outcome at {groups.name(first)} and another at {groups.name(second)}. "
                    "Correct it, or pass visit= if these are different visits."
                )
            pairs.append((first, second, *both))
        if pairs:
            yield pairs


def _differences(table: Table, a: Array, b: Array, sign_a: int, sign_b: int, cell: Array | None) -> list[Difference]:
    def who(rows: Array) -> Array | None:
        return None if table.subject is None else table.subject[rows]

    is_case = table.outcome[a] == CASE
    found = [(len(a), *_NOTHING[1:])]
    if is_case.any() and not is_case.all():
        first, second = (auc_influence(s * table.marker[r], is_case, who(a)) for r, s in ((a, sign_a), (b, sign_b)))
        found = [_wald(len(a), first[0] - second[0], variance_of(first[1] - second[1], who(a)))]
    if cell is None:
        return found
    zoned = (table.zone[a] >= 0) & (table.zone[b] >= 0)
    a, b = a[zoned], b[zoned]
    if not len(a):
        return [*found, _NOTHING, _NOTHING]
    for name, unit in (("accuracy", 1), ("pct_indeterminate", 100)):
        first, second = metric_influence(cell[a], name), metric_influence(cell[b], name)
        # As if there were one more discordant pair each way, so that agreement does not give an interval of no width.
        variance = variance_of(first[1] - second[1], who(a)) + 2 * (unit / (len(a) + 2)) ** 2
        found.append(_wald(len(a), first[0] - second[0], variance))
    if table.subject is None:
        from scipy.special import bdtr

        gray_a, gray_b = table.zone[a] == 1, table.zone[b] == 1
        discordant = int((gray_a & ~gray_b).sum()), int((gray_b & ~gray_a).sum())
        found[2] = (*found[2][:3], min(1.0, 2 * bdtr(min(discordant), sum(discordant), 0.5)))  # McNemar's exact test
    return found


def _wald(n: int, difference: float, variance: float) -> Difference:
    error = math.sqrt(variance)
    return n, difference, error, math.erfc(abs(difference) / error / 2**0.5) if error else float(difference == 0)
