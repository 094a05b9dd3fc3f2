"""Summaries over all thresholds: the ROC curve's area and the decision curve."""

from collections.abc import Iterable
from typing import Unpack

import numpy as np
import polars as pl

from twocutoff_polars._errors import OptionError, check_proportion
from twocutoff_polars._frame.arguments import RoleArguments, prepare
from twocutoff_polars._frame.lazy import Frame, framewise
from twocutoff_polars._frame.table import Table
from twocutoff_polars._numeric.backend import Array, cores, spread
from twocutoff_polars._numeric.metrics import net_benefit
from twocutoff_polars._numeric.roc import Auc, auc_of_rows
from twocutoff_polars._numeric.sample import CASE, Sample
from twocutoff_polars._steps.direction import marker_signs
from twocutoff_polars._summaries.common import known, summarise, texts

_ENOUGH_FOR_DELONG = 60  # people in the smaller class; see docs/validation.md
THRESHOLDS = tuple(percent / 100 for percent in range(1, 61))


def scores_of(table: Table) -> dict[str, tuple[Array, Array]]:
    """The marker and, if there is one, the risk: the values, and each group's sign."""
    scores = {"biomarker": (table.marker, marker_signs(table))} if table.roles.marker else {}
    if table.has(table.roles.risk):
        scores["adjusted_risk"] = (table.risk, np.ones(len(table.groups)))
    return scores


@framewise
def auc(frame: Frame, *, level: float = 0.95, **roles: Unpack[RoleArguments]) -> Frame:
    """The area under the ROC curve of the marker and of the adjusted risk, with DeLong's interval."""
    level = check_proportion("level", level)
    frame, own = prepare(frame, roles)
    first = "marker" if own.marker or not own.risk else "risk"
    return summarise(
        frame,
        own,
        lambda table: auc_table(table, level),
        first,
        "outcome",
        maybe=(own.risk, own.subject, own.marker_direction),
    )


def auc_table(table: Table, level: float) -> pl.DataFrame:
    groups, subject, is_case = table.groups, table.subject, table.outcome == CASE
    named = scores_of(table)
    scores = [(values, signs, known(values, table)) for values, signs in named.values()]

    def area(job: tuple[int, int]) -> tuple[float, ...]:
        group, (values, signs, usable) = job[0], scores[job[1]]
        rows = groups.rows(group, usable)
        who = None if subject is None else subject[rows]
        found = auc_of_rows(signs[group] * values[rows], is_case[rows], who) if signs[group] else Auc()
        return found.value, *found.interval(level), min(found.cases, found.controls)

    jobs = [(group, score) for group in range(len(groups)) for score in range(len(scores))]
    areas = np.array(spread(area, jobs, cores() if groups.are_large else 1), float).reshape(-1, 4)
    columns = dict(zip(("auc", "lower", "upper"), areas.T[:3], strict=True))
    columns["flags"] = texts("small_sample" if 0 < n < _ENOUGH_FOR_DELONG else "" for n in areas[:, 3])
    return groups.table({"score": texts(named, len(groups)), **columns}, each=len(scores))


@framewise
def dca(frame: Frame, thresholds: Iterable[float] = THRESHOLDS, **roles: Unpack[RoleArguments]) -> Frame:
    """The decision curve: the net benefit of treating those whose risk is at or above each threshold."""
    grid = threshold_grid(thresholds)
    frame, own = prepare(frame, roles)
    return summarise(frame, own, lambda table: dca_table(table, grid), "risk", "outcome")


def dca_table(table: Table, grid: Array) -> pl.DataFrame:
    groups, rows, scored = table.groups, Sample(table.risk, table.outcome), ~np.isnan(table.risk)
    curves = [net_benefit(*rows.take(groups.rows(group, scored)).classes(), grid) for group in range(len(groups))]
    model, everyone = np.array(curves, float).reshape(len(groups), 2, len(grid)).transpose(1, 0, 2)
    nobody = np.where(np.isnan(model), np.nan, 0.0)
    columns = {"threshold": np.tile(grid, len(groups)), "model": model, "treat_all": everyone, "treat_none": nobody}
    return groups.table(columns, each=len(grid))


def threshold_grid(thresholds: Iterable[float] | float) -> Array:
    listed = thresholds if isinstance(thresholds, Iterable) else [thresholds]
    grid = np.array(sorted({check_proportion("Each threshold", value, zero=True) for value in listed}))
    if not len(grid):
        raise OptionError("thresholds must hold at least one number.")
    return grid
