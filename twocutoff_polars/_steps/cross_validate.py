"""Out-of-sample zones: each row classified by cutoffs that were derived without it."""

from concurrent.futures import Executor
from dataclasses import replace
from typing import Any, Unpack

import numpy as np
import polars as pl

from twocutoff_polars import _flags
from twocutoff_polars._errors import DataError, OptionError, check_integer
from twocutoff_polars._frame.arguments import RoleArguments, add_columns, column_names, prepare
from twocutoff_polars._frame.lazy import Frame, framewise
from twocutoff_polars._frame.roles import CUTOFF_COLUMNS
from twocutoff_polars._frame.table import Table
from twocutoff_polars._frame.zones import zone_column, zone_rule
from twocutoff_polars._numeric.backend import Array
from twocutoff_polars._numeric.draws import deal_folds
from twocutoff_polars._numeric.parallel import Workers
from twocutoff_polars._numeric.rules import RULES
from twocutoff_polars._steps.people import assign
from twocutoff_polars._steps.replay import Choice, Replay, needs_model, replay_reads
from twocutoff_polars._steps.zoning import bounds, cutoff_schema

_MOST_FOLDS = 1000


@framewise
def cross_validate(
    frame: Frame,
    *,
    folds: int = 5,
    leave_out: str | None = None,
    seed: int = 123,
    executor: Executor | None = None,
    progress: bool | None = None,
    **roles: Unpack[RoleArguments],
) -> Frame:
    """Derive the frame's cutoffs again, model included, without each row's fold or its `leave_out` group.

    `evaluate()` then gives out-of-sample performance. With pooled cutoffs, `leave_out="site"` followed by
    `evaluate(by="site")` shows whether they hold at a site that they have not seen. Adds the column `fold`.
    """
    folds, seed = check_integer("folds", folds, 2, _MOST_FOLDS), check_integer("seed", seed, 0)
    workers = Workers(executor, progress)
    if fixed := {"biomarker", "direction", "risk"} & {name for name, value in roles.items() if value is not None}:
        raise OptionError(f"cross_validate repeats the frame's own steps, so it does not take {fixed.pop()}=.")
    frame, own = prepare(frame, roles)
    if own.method not in RULES:
        raise OptionError("cross_validate follows cutoffs_percentile, cutoffs_sensspec or cutoffs_empirical.")
    if own.cross_validation:
        raise OptionError("This frame is already cross-validated. Start from the frame that had the cutoffs.")
    left = column_names("leave_out", () if leave_out is None else [leave_out], frame.collect_schema())
    if leave_out is not None and leave_out in (*own.by, own.name_column):
        raise OptionError(
            f"{leave_out!r} is a key, so each of its groups has cutoffs of its own and cannot be left out. "
            "Derive pooled cutoffs first, with by=[]."
        )
    if leave_out is not None and own.on_risk and own.fit and leave_out in own.fit.by:
        raise OptionError(f"The risk comes from a model for each {leave_out!r}. Run adjust without that key first.")
    names = [*replay_reads(frame, own), *left]
    schema: dict[str, Any] = {"p_disease": pl.Float64, "adjusted_risk": pl.Float64} if needs_model(own) else {}
    schema |= {name: kind for name, kind in cutoff_schema(own).items() if name in CUTOFF_COLUMNS}
    schema = {name: kind for name, kind in schema.items() if name != "cutoff_rows"} | {"fold": pl.Int16}

    def compute(rows: pl.DataFrame) -> pl.DataFrame:
        table = Table(rows, own)
        replay = Replay(table, workers)
        if leave_out is None:
            fold = assign(table, replay.sample, own.by, lambda outcome, who: deal_folds(outcome, who, folds, seed))
        else:
            fold = _sites(table, leave_out)
        columns = _held_out(replay, fold, workers)
        return pl.DataFrame({name: columns[name] for name in schema})

    how = {"folds": folds, "seed": seed} if leave_out is None else {"leave_out": leave_out}
    return add_columns(
        frame, replace(own, cross_validation=how), [*names, "c_L", "cutoff_flags"], compute, schema, CUTOFF_COLUMNS
    )


def _sites(table: Table, leave_out: str) -> Array:
    sites = table.grouped([leave_out], biomarker=False)
    if not 2 <= len(sites) <= _MOST_FOLDS:
        raise DataError(f"leave_out={leave_out!r} has {len(sites):,} value(s), and needs from 2 to {_MOST_FOLDS:,}.")
    return np.minimum(sites.ids, len(sites) - 1).astype(np.int16)


def _held_out(replay: Replay, fold: Array, workers: Workers) -> dict[str, pl.Series]:
    table, groups = replay.table, replay.table.groups
    count, once = int(fold.max(initial=-1)) + 1, np.ones(table.height, np.intp)

    def without(number: int) -> Choice:
        held = fold == number
        if table.subject is not None:  # a person seen at two sites is left out with either
            held = np.isin(table.subject, table.subject[held])
        return Choice(once, table.train & ~held)

    # A group that had no cutoffs, such as one that opposes the direction, gets none now.
    had = ~np.isnan(table.floats("c_L"))
    values = {
        name: np.full(table.height, np.nan) for name in ("c_L", "c_H", "T_L", "T_H", "p_disease", "adjusted_risk")
    }
    texts: list[str] = []
    flags: list[set[str]] = [set() for _ in range(len(groups))]
    with workers.bar(count, "fold") as advance:
        for number, rerun in enumerate(replay.run(map(without, range(count)), advance)):
            rows = np.flatnonzero((fold == number) & had)
            own = groups.ids[rows]
            thresholds = np.array([cutoffs.thresholds for cutoffs in rerun.cutoffs])
            values["c_L"][rows], values["c_H"][rows] = bounds(rerun.cutoffs, replay.signs)[own].T
            values["T_L"][rows], values["T_H"][rows] = thresholds[own].T
            values["p_disease"][rows], values["adjusted_risk"][rows] = rerun.p_disease[rows], rerun.risk[rows]
            texts += [_flags.joined(cutoffs.flags) for cutoffs in rerun.cutoffs]
            for group in np.unique(own).tolist():
                flags[group].update(rerun.cutoffs[group].flags)
    _flags.announce(flags, groups.name)
    columns = {name: pl.Series(column, nan_to_null=True) for name, column in values.items()}
    score = values["adjusted_risk"] if table.roles.on_risk else table.marker
    zone = zone_rule(score, values["c_L"], values["c_H"], np.append(replay.signs, [0])[groups.ids], "both")
    columns["zone"] = zone_column(zone)
    fresh = pl.Series(texts or [""]).gather(np.where(had, fold.astype(np.intp) * len(groups) + groups.ids, 0))
    columns["cutoff_flags"] = fresh.zip_with(pl.Series(had), table.column("cutoff_flags").cast(pl.String))
    columns["fold"] = pl.Series(fold + np.int16(1))
    return columns
