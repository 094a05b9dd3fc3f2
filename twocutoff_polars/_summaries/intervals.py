"""Confidence intervals for the metrics and the cutoffs."""

from collections.abc import Iterator
from concurrent.futures import Executor
from dataclasses import replace
from itertools import islice
from typing import Unpack

import numpy as np
import polars as pl

from twocutoff_polars import _flags
from twocutoff_polars._errors import check_integer, check_proportion
from twocutoff_polars._frame.arguments import RoleArguments, reads
from twocutoff_polars._frame.lazy import Frame, framewise, summarised
from twocutoff_polars._frame.roles import Roles
from twocutoff_polars._frame.table import Table
from twocutoff_polars._numeric.backend import Array
from twocutoff_polars._numeric.draws import resample_counts
from twocutoff_polars._numeric.metrics import METRICS, estimates
from twocutoff_polars._numeric.parallel import Workers
from twocutoff_polars._numeric.rules import RULES, Cutoffs, Empirical
from twocutoff_polars._numeric.sample import Sample
from twocutoff_polars._steps.replay import Choice, Replay, needs_model, replay_reads
from twocutoff_polars._steps.scoring import oriented
from twocutoff_polars._summaries.common import classified, flags_column, method_column, tables_of, texts

_ITEMS = [*METRICS, "c_L", "c_H"]
# The smaller class's size from which each kind of interval was seen to hold its level; see docs/validation.md.
_ENOUGH = 30
_ENOUGH_FOR_PREDICTIVE_CUTOFFS = 300


@framewise
def intervals(
    frame: Frame,
    *,
    level: float = 0.95,
    n_boot: int | None = None,
    seed: int = 123,
    executor: Executor | None = None,
    progress: bool | None = None,
    **roles: Unpack[RoleArguments],
) -> Frame:
    """Intervals for every metric of the cutoffs as they stand, and for the cutoffs themselves.

    Metrics get Wilson intervals, widened for repeat visits where there is a `subject`. Empirical sensitivity and
    specificity cutoffs get exact order-statistic intervals. Other cutoffs get a bootstrap of `n_boot` resamples: by
    default 2,000, or 200 where each refits the model; 0 skips it. A cutoff's interval needs the rows that it came
    from, so it is null for filtered, regrouped, test and cross-validated rows.
    """
    level, seed = check_proportion("level", level), check_integer("seed", seed, 0)
    workers = Workers(executor, progress)
    frame, own = classified(frame, roles)
    resamples = (200 if needs_model(own) else 2000) if n_boot is None else check_integer("n_boot", n_boot, 0, 100_000)
    names = reads(frame, own, "outcome", maybe=("zone", "c_L", "c_H", own.subject))
    if _has_cutoff_limits(own, resamples):
        names += replay_reads(frame, own if resamples and _is_bootstrapped(own) else replace(own, fit=None))
    return summarised(
        frame,
        list(dict.fromkeys(names)),
        lambda rows: intervals_table(Table(rows, own, apart=True), level, resamples, seed, workers),
    )


def intervals_table(
    table: Table, level: float, resamples: int, seed: int = 123, workers: Workers | None = None
) -> pl.DataFrame:
    groups, tables = table.groups, tables_of(table)
    cutoffs = np.column_stack([table.common("c_L"), table.common("c_H")])
    limits, failed = np.full((len(groups), 2, 2), np.nan), np.full((len(groups), 2), np.nan)
    if _has_cutoff_limits(table.roles, resamples) and len(groups):
        limits, failed = _cutoff_limits(table, level, resamples, seed, workers or Workers())
    fewest = tables.smaller_class()[:, None]
    enough = _ENOUGH_FOR_PREDICTIVE_CUTOFFS if table.roles.method == "empirical" else _ENOUGH
    small = np.hstack(
        [
            np.repeat((fewest > 0) & (fewest < _ENOUGH), len(METRICS), axis=1),
            ~np.isnan(failed) & (fewest < enough),
        ]
    )
    failed = np.hstack([np.full((len(groups), len(METRICS)), np.nan), failed])
    kinds = [[], ["small_sample"], ["failed_resamples"], ["small_sample", "failed_resamples"]]
    kind = small + 2 * (failed > 0)
    _flags.announce([kinds[k] for k in np.bitwise_or.reduce(kind[:, -2:], axis=1)], groups.name)
    lower, upper = tables.wilson(level)
    columns = {
        "method": method_column(table, len(_ITEMS)),
        "metric": texts(_ITEMS, len(groups)),
        "estimate": np.hstack([estimates(tables.counts), cutoffs]),
        "lower": np.hstack([lower, limits[:, :, 0]]),
        "upper": np.hstack([upper, limits[:, :, 1]]),
        "n_failed": pl.Series(failed.ravel(), nan_to_null=True).cast(pl.Int64),
        "flags": flags_column(kinds).gather(kind.ravel()),
    }
    return groups.table(columns, each=len(_ITEMS))


def _has_cutoff_limits(roles: Roles, resamples: int) -> bool:
    derived = roles.method in RULES and not roles.cross_validation and not roles.regrouped
    return derived and (resamples > 0 or roles.method == "empirical")


def _is_bootstrapped(roles: Roles) -> bool:
    return roles.method != "empirical" or Empirical(**roles.options).predictive


def _cutoff_limits(shown: Table, level: float, resamples: int, seed: int, workers: Workers) -> tuple[Array, Array]:
    """For each of `shown`'s groups and each cutoff: the limits, and how many resamples failed (NaN if none ran)."""
    bootstrap = resamples > 0 and _is_bootstrapped(shown.roles)
    table = shown.together()
    replay, groups = Replay(table, workers), table.groups
    used = replay.usable & ~np.isnan(table.score)
    intact = (groups.count(used) == table.common("cutoff_rows")) & ~np.isnan(table.common("c_L"))
    limits, failed = np.full((len(groups), 2, 2), np.nan), np.full((len(groups), 2), np.nan)
    if isinstance(replay.rule, Empirical):
        rows = Sample(table.score, table.outcome, subject=table.subject)
        for group in np.flatnonzero(intact).tolist():
            sample = oriented(rows.take(groups.rows(group, used)), replay.signs[group])
            limits[group] = replay.rule.exact_limits(sample, level, seed)
            for end in (0, 1):  # the limits of crossed cutoffs merge, as the cutoffs do
                merged = Cutoffs(*limits[group, :, end]).merged()
                limits[group, :, end] = merged.rule_out, merged.rule_in
    if bootstrap and intact.any():
        with workers.bar(resamples, "resample") as advance:
            reruns = replay.run(islice(_resamples(replay, seed), resamples), advance)
            draws = np.array([[(c.rule_out, c.rule_in) for c in rerun.cutoffs] for rerun in reruns])
        for group, side in zip(*np.nonzero(intact[:, None] & np.isnan(limits[:, :, 0])), strict=True):
            found = np.sort(draws[:, group, side][~np.isnan(draws[:, group, side])])
            failed[group, side] = resamples - len(found)
            if len(found):
                tail = max(int((len(found) + 1) * (1 - level) / 2 + 1e-9), 1)
                limits[group, side] = found[tail - 1], found[-tail]
    falls = replay.signs < 0
    limits[falls], failed[falls] = -limits[falls, ::-1, ::-1], failed[falls, ::-1]

    first = np.array([shown.groups.row_numbers(group)[0] for group in range(len(shown.groups))])
    limits, failed = limits[groups.ids[first]], failed[groups.ids[first]]
    limits[~table.train[first]] = failed[~table.train[first]] = np.nan
    return limits, failed


def _resamples(replay: Replay, seed: int) -> Iterator[Choice]:
    """Each group is resampled on its own, within its cases, its controls and its unlabelled rows."""
    table, sample = replay.table, replay.sample
    fit_keys = replay.fitting.table.roles.by if replay.fitting else ()
    cells, streams = table.grouped(dict.fromkeys((*table.roles.by, *fit_keys))), []
    for cell in range(len(cells)):
        rows = cells.row_numbers(cell, replay.usable)
        if len(rows):
            rows = rows[oriented(sample.take(rows), replay.signs[table.groups.ids[rows[0]]]).order()]
            own = sample.take(rows)
            streams.append((rows, resample_counts(own.outcome, own.subject, seed)))
    while True:
        copies = np.zeros(table.height, np.intp)
        for rows, stream in streams:
            copies[rows] = next(stream)
        yield Choice(copies, table.train, resampled=True)
