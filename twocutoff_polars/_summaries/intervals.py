"""Confidence intervals for the metrics and the cutoffs."""

from concurrent.futures import Executor
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Unpack

import numpy as np
import polars as pl

from twocutoff_polars import _flags
from twocutoff_polars._errors import check_integer, check_keywords, check_proportion
from twocutoff_polars._frame.lazy import ArrowStream, FrameT
from twocutoff_polars._frame.roles import (
    Column,
    Names,
    Overrides,
    RolesWithRisk,
)
from twocutoff_polars._frame.table import Table
from twocutoff_polars._rules.base import Rule
from twocutoff_polars._runtime.arrays import Floats
from twocutoff_polars._runtime.workers import Workers
from twocutoff_polars._stats.inference import percentile_limits
from twocutoff_polars._stats.proportions import GRAY_SHARE, METRICS
from twocutoff_polars._steps.rederivation import Rederivation, refits_model
from twocutoff_polars._summaries.borrowing import borrowed_limits
from twocutoff_polars._summaries.common import (
    SMALL_SAMPLE,
    checked_prevalence,
    classified,
    counts_before_reflex,
    counts_of,
    flags_where,
    method_column,
    summarise,
    texts,
)


@dataclass(frozen=True)
class Bootstrap:
    resamples: int = 0
    seed: int = 123
    workers: Workers = Workers()  # noqa: RUF009 (it is frozen)


_NO_BOOTSTRAP = Bootstrap()


@check_keywords
def intervals(
    frame: FrameT | ArrowStream,
    *,
    level: float = 0.95,
    prevalence: float | None = None,
    n_boot: int | None = None,
    seed: int = 123,
    executor: Executor | None = None,
    progress: bool | None = None,
    biomarker: Names | None = None,
    outcome: Column | None = None,
    by: Names | None = None,
    **roles: Unpack[RolesWithRisk],
) -> FrameT:
    """Intervals for every metric of the cutoffs as they stand, and for the cutoffs themselves.

    Metrics get Wilson intervals, widened for weights, and for repeat visits where there is a `subject`. Empirical
    cutoffs get order statistics or an inverted test, and other cutoffs a bootstrap. A cutoff's interval needs the rows
    that it came from, so it is null for filtered, regrouped, test and cross-validated rows.
    A role that is not given is taken from the earlier steps.

    Args:
        frame: A frame with zones and an outcome.
        level: The confidence level.
        prevalence: Give the predictive values, the accuracy and the gray-zone share at this prevalence.
        n_boot: The number of resamples: by default 2,000, or 200 where each refits the model. 0 skips the bootstrap.
        seed: Seeds the resamples.
        executor: Any `concurrent.futures.Executor`, for refitting the model. By default all cores are used.
        progress: Show a progress bar. By default it shows on long runs in a terminal or notebook.
        biomarker: The marker's column, or a list of them.
        outcome: The column that says who has the disease.
        by: Key columns, such as the site. `by=[]` pools all rows.
        **roles: The rarer roles, such as `subject` and `weights`.

    Returns:
        A row for each group and `metric`: `estimate`, `lower`, `upper`, `n_failed` and `flags`.

    Examples:
        >>> zones = tc.cutoffs_empirical(tc.datasets.registry(1, 2000), "ptau217", "amyloid")
        >>> low = tc.intervals(zones).filter(metric="c_L").row(0, named=True)
        >>> low["lower"] < low["estimate"] < low["upper"]
        True
    """
    level, seed = check_proportion("level", level), check_integer("seed", seed, 0)
    call = classified(frame, Overrides(biomarker, outcome, by, **roles))
    call.require("outcome", "subject")
    refits = refits_model(call.history)
    resamples = (200 if refits else 2000) if n_boot is None else check_integer("n_boot", n_boot, 0, 100_000)
    bootstrap = Bootstrap(resamples, seed, Workers(executor, progress))
    model_columns = call.model_columns if refits and resamples else ()
    compute = partial(intervals_table, level=level, prevalence=checked_prevalence(prevalence), bootstrap=bootstrap)
    return summarise(call, compute, *model_columns)


def intervals_table(
    table: Table, level: float = 0.95, prevalence: float | None = None, bootstrap: Bootstrap = _NO_BOOTSTRAP
) -> pl.DataFrame:
    groups, counts = table.groups, counts_of(table, "subject")
    rule = table.history.derived_rule if table.provenance.same_as_rule else None
    limits, failed = np.full((len(groups), 2, 2), np.nan), np.full((len(groups), 2), np.nan)
    if rule and len(groups):
        limits, failed = _cutoff_limits(table, rule, level, bootstrap)
    fewest = counts.smaller_class()[:, None]
    names, figures = METRICS, np.array([counts.estimates(prevalence), *counts.limits(level, prevalence)])
    if table.roles.second:
        first = counts_before_reflex(table, "subject")
        of_first = np.array([first.estimates(prevalence), *first.limits(level, prevalence)])
        names, figures = [*METRICS, "pct_reflex"], np.concatenate([figures, of_first[..., [GRAY_SHARE]]], axis=2)
    items, (estimate, lower, upper) = [*names, "c_L", "c_H"], figures
    small_for_metrics = np.repeat((fewest > 0) & (fewest < SMALL_SAMPLE), len(names), axis=1)
    small_for_cutoffs = ~np.isnan(failed) & (fewest < SMALL_SAMPLE)
    of_cutoffs = {"small_sample": small_for_cutoffs.any(axis=1), "failed_resamples": (failed > 0).any(axis=1)}
    _flags.announce(_flags.of_groups(len(groups), of_cutoffs), groups.name)
    failed = np.hstack([np.full((len(groups), len(names)), np.nan), failed])
    conditions = {
        "small_sample": np.hstack([small_for_metrics, small_for_cutoffs]),
        "failed_resamples": failed > 0,
        "unverified_range": table.uncorrectable[:, None],
        "second_missing": table.lacks_second_tests[:, None],
        "these_sites_only": table.provenance.pools_sites[:, None],
    }
    columns = {
        "method": method_column(table, len(items)),
        "metric": texts(items, len(groups)),
        "estimate": np.column_stack([estimate, table.common("c_L"), table.common("c_H")]),
        "lower": np.hstack([lower, limits[:, :, 0]]),
        "upper": np.hstack([upper, limits[:, :, 1]]),
        "n_failed": pl.Series(failed.ravel(), nan_to_null=True).cast(pl.Int64),
        "flags": flags_where(conditions),
    }
    return groups.table(columns, each=len(items))


def _cutoff_limits(shown: Table, rule: Rule, level: float, bootstrap: Bootstrap) -> tuple[Floats, Floats]:
    """For each of `shown`'s groups and each cutoff: the limits, and how many resamples failed (NaN if none ran)."""
    table = shown.together
    again, groups = Rederivation(table, bootstrap.workers), table.groups
    used = again.usable & ~np.isnan(table.score)
    intact = again.intact & ~np.isnan(table.common("c_L"))
    limits, failed = np.full((len(groups), 2, 2), np.nan), np.full((len(groups), 2), np.nan)
    samples = table.samples(table.sample(table.score, "subject"), used)
    intact &= not again.zoning.vary_with
    alone = intact.copy()
    if again.zoning.borrow:
        borrowed = borrowed_limits(again, level)
        intact &= borrowed.unchanged
        limits[intact], alone = borrowed.limits[intact], intact & ~borrowed.members
    limits[alone] = rule.limits(samples.oriented(again.signs).only(alone), level)
    if bootstrap.resamples and rule.bootstrapped and np.isnan(limits[intact]).any():
        with bootstrap.workers.bar(bootstrap.resamples, "resample") as advance:
            reruns = again.run(islice(again.resamples(bootstrap.seed), bootstrap.resamples), advance)
            draws = np.array([rerun.cutoffs.pairs for rerun in reruns])
        for group, side in np.argwhere(intact[:, None] & np.isnan(limits[:, :, 0])).tolist():
            limits[group, side] = percentile_limits(draws[:, group, side], level)
            failed[group, side] = np.isnan(draws[:, group, side]).sum()
    falls = again.signs < 0
    limits[falls], failed[falls] = -limits[falls, ::-1, ::-1], failed[falls, ::-1]

    rows, starts = shown.groups.ordered(np.arange(table.height))
    first = rows[starts]
    limits, failed = limits[groups.ids[first]], failed[groups.ids[first]]
    limits[~table.train[first]] = failed[~table.train[first]] = np.nan
    return limits, failed
