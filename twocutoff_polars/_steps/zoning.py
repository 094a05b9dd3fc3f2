"""What every cutoff step ends with: cutoffs on the rows, zones, and the flags that the zones give rise to."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import polars as pl

from twocutoff_polars import _flags
from twocutoff_polars._frame.roles import Roles
from twocutoff_polars._frame.table import Table
from twocutoff_polars._frame.zones import DIRECTIONS, ZONES, zone_column, zone_rule
from twocutoff_polars._numeric.backend import Array, by_blocks
from twocutoff_polars._numeric.metrics import METRICS, estimates, tabulate
from twocutoff_polars._numeric.rules import Cutoffs
from twocutoff_polars._steps.direction import direction_column

_LOW_ACCURACY = 0.80
_PROMISES = [METRICS.index("rule_out_sensitivity"), METRICS.index("rule_in_specificity")]


def cutoff_schema(roles: Roles) -> dict[str, Any]:
    """The columns that a cutoff step adds under these roles."""
    # A step that does not follow the model's direction keeps that in a column of its own, for later steps.
    aside = roles.scored and (roles.on_risk or roles.new_direction)
    return {
        **({"fit_direction": DIRECTIONS} if aside else {}),
        "direction": DIRECTIONS,
        "c_L": pl.Float64,
        "c_H": pl.Float64,
        **({"T_L": pl.Float64, "T_H": pl.Float64} if roles.method == "sensspec" else {}),
        "zone": ZONES,
        "cutoff_flags": pl.String,
        **({} if roles.method == "fixed" else {"cutoff_rows": pl.UInt32}),
    }


def bounds(cutoffs: Sequence[Cutoffs], signs: Array) -> Array:
    """A row of `c_L` and `c_H` for each group, on the marker's own scale."""
    pairs = np.array([(c.rule_out, c.rule_in) for c in cutoffs]).reshape(-1, 2)
    return np.where(signs[:, None] < 0, -pairs[:, ::-1], pairs) + 0.0


def cutoff_columns(
    table: Table, cutoffs: Sequence[Cutoffs], signs: Array, used: Array, barred: Array | None = None
) -> tuple[dict[str, pl.Series], list[list[str]]]:
    """A step's columns and each group's flags. `used` marks the rows that gave the cutoffs; `barred` rows get none."""
    roles, groups = table.roles, table.groups
    limits = bounds(cutoffs, signs)
    thresholds = np.array([c.thresholds for c in cutoffs]).reshape(-1, 2)
    values = dict(zip(("c_L", "c_H", "T_L", "T_H"), (*limits.T, *thresholds.T), strict=True))
    columns = {
        name: groups.spread([None if math.isnan(value) else value for value in values[name].tolist()], pl.Float64)
        for name in cutoff_schema(roles)
        if name in values
    }
    if barred is not None and barred.any():
        columns = {name: column.set(pl.Series(barred), None) for name, column in columns.items()}
    lows, highs = np.concatenate([limits, [[np.nan, np.nan]]]).T.copy()
    ways, closed, score = np.append(signs, [0]).astype(np.int8), roles.options.get("closed", "both"), table.score

    def zones(rows: slice) -> Array:
        own = groups.ids[rows].astype(np.intp)
        sign = ways.take(own) if barred is None else ways.take(own) * ~barred[rows]
        return zone_rule(score[rows], lows.take(own), highs.take(own), sign, closed)

    zone = by_blocks(zones, table.height, np.int8)
    columns["direction"], columns["zone"] = direction_column(groups, signs), zone_column(zone)

    zone = (zone + 1) * used - 1
    filled = tabulate(zone, np.zeros(table.height, np.int8), groups.ids, len(groups))[:, ::2] > 0
    inaccurate = np.zeros(len(groups), bool)
    if roles.method == "percentile":
        tables = tabulate(zone, table.outcome, groups.ids, len(groups))
        inaccurate = (estimates(tables)[:, _PROMISES] < _LOW_ACCURACY).any(axis=1)
    flags = []
    for cutoff, (negative, gray, positive), low in zip(cutoffs, filled.tolist(), inaccurate.tolist(), strict=True):
        empty = (math.isfinite(cutoff.rule_out) and not negative) or (math.isfinite(cutoff.rule_in) and not positive)
        empty = bool(empty) and (negative or gray or positive)
        flags.append([*cutoff.flags, *["empty_zone"] * empty, *["low_accuracy"] * low])
    columns["cutoff_flags"] = groups.spread([_flags.joined(own) for own in flags], pl.String)
    columns["cutoff_rows"] = groups.spread(groups.count(used).tolist(), pl.UInt32)
    if "fit_direction" in cutoff_schema(roles):
        columns["fit_direction"] = table.column(roles.model_direction).cast(DIRECTIONS)
    return columns, flags
