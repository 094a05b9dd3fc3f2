"""Out-of-sample zones: each row classified by cutoffs that were derived without it."""

from collections import defaultdict
from concurrent.futures import Executor
from dataclasses import replace
from functools import partial
from typing import Any, Unpack

import numpy as np
import polars as pl

from twocutoff_polars import _flags
from twocutoff_polars._errors import DataError, OptionError, check_integer, check_keywords
from twocutoff_polars._frame.call import Call, prepare
from twocutoff_polars._frame.checks import check_for_summary, check_verification
from twocutoff_polars._frame.columns import check_plain, find_column
from twocutoff_polars._frame.direction import check_one_direction, direction_column
from twocutoff_polars._frame.history import CHECKSUM_COLUMN, CUTOFF_COLUMNS
from twocutoff_polars._frame.lazy import ArrowStream, FrameT
from twocutoff_polars._frame.roles import (
    Column,
    Names,
    Overrides,
    RareRoles,
)
from twocutoff_polars._frame.table import Table
from twocutoff_polars._frame.zones import ZONES
from twocutoff_polars._model.fitting import assign
from twocutoff_polars._runtime.arrays import Floats, Integers
from twocutoff_polars._runtime.workers import Workers
from twocutoff_polars._stats.resampling import deal_folds
from twocutoff_polars._steps.cutoff_step import checksum_schema, reflex_column, zone_schema
from twocutoff_polars._steps.rederivation import Choice, Rederivation, refits_model
from twocutoff_polars._steps.requirements import check_risk_suits, check_roles_suit

_FOLDS, _MOST_FOLDS, _SEED = 5, 1000, 123


@check_keywords
def cross_validate(
    frame: FrameT | ArrowStream,
    *,
    folds: int = _FOLDS,
    leave_out: Column | None = None,
    seed: int = _SEED,
    executor: Executor | None = None,
    progress: bool | None = None,
    outcome: Column | None = None,
    by: Names | None = None,
    **roles: Unpack[RareRoles],
) -> FrameT:
    """Derive the frame's cutoffs again, model included, without each row's fold or its `leave_out` group.

    `evaluate` then gives out-of-sample performance. A role that is not given is taken from the earlier steps.

    Args:
        frame: The result of a step that derives cutoffs, such as `cutoffs_empirical`.
        folds: The number of stratified folds.
        leave_out: In place of folds, a column such as the site. It shows whether pooled cutoffs hold at a new one.
        seed: Seeds the folds.
        executor: Any `concurrent.futures.Executor`, for refitting the model. By default all cores are used.
        progress: Show a progress bar. By default it shows on long runs in a terminal or notebook.
        outcome: The column that says who has the disease.
        by: Key columns, such as the site. `by=[]` pools all rows.
        **roles: The rarer roles, such as `subject` and `weights`.

    Returns:
        The frame with its cutoff columns made anew, and `fold`. The risk is new too, if the cutoffs rest on it.

    Examples:
        >>> pooled = tc.cutoffs_empirical(tc.datasets.registry(3, 500), "ptau217", "amyloid")
        >>> tc.evaluate(tc.cross_validate(pooled, leave_out="site"), by="site")["method"].to_list()
        ['empirical_cv', 'empirical_cv', 'empirical_cv']
    """
    folds, seed = check_integer("folds", folds, 2, _MOST_FOLDS), check_integer("seed", seed, 0)
    workers = Workers(executor, progress)
    call = prepare(frame, Overrides(None, outcome, by, **roles))
    zoning, refits = call.history.zoning, refits_model(call.history)
    if zoning is None or not zoning.rule.from_data:
        raise OptionError("cross_validate follows a step that derives cutoffs, such as cutoffs_empirical.")
    if zoning.cross_validation:
        raise OptionError("This frame is already cross-validated. Start from the frame that had the cutoffs.")
    check_roles_suit(zoning, call.roles, call.history)
    if leave_out is not None:
        if (folds, seed) != (_FOLDS, _SEED):
            raise OptionError(
                f"leave_out= makes a fold of each {leave_out!r}, so folds= or seed= would change nothing. Leave it out."
            )
        leave_out = find_column("leave_out", leave_out, call.frame)
        _check_leave_out(call, leave_out)
    model_columns = call.model_columns if refits else ()
    call.require("marker", "outcome", "subject", "second")
    call.require_columns("c_L", "direction", "cutoff_flags", *model_columns, *zoning.vary_with)
    how = {"folds": folds, "seed": seed} if leave_out is None else {"leave_out": leave_out}
    after = replace(call.history, roles=call.roles, zoning=replace(zoning, cross_validation=how))
    schema: dict[str, Any] = {"p_disease": pl.Float64, "adjusted_risk": pl.Float64} if refits else {}
    schema |= {**zone_schema(zoning.rule, call.roles), "fold": pl.Int16, **checksum_schema(call)}

    def compute(table: Table) -> dict[str, pl.Series]:
        _check_rows(table)
        check_risk_suits(zoning, table)
        if "outcome" in zoning.rule.needs:
            check_verification(table, "zones")
        again = Rederivation(table, workers)
        if leave_out is None:
            fold = assign(table, again.sample, table.roles.by, partial(deal_folds, folds=folds, seed=seed))
        else:
            fold = _sites(table, leave_out)
        columns = _held_out(again, fold)
        if CHECKSUM_COLUMN in schema:
            risk = columns["adjusted_risk"].to_numpy() if refits else None
            columns[CHECKSUM_COLUMN] = table.checksum_for(after, again.signs, table.train, risk)
        return columns

    return call.step(compute, schema, after, CUTOFF_COLUMNS, leave_out, *model_columns)


def _check_leave_out(call: Call[Any], leave_out: str) -> None:
    check_plain("column", leave_out, call.frame)
    history = call.history
    if leave_out in call.roles.keys:
        raise OptionError(
            f"{leave_out!r} is a key, so each of its groups has cutoffs of its own and cannot be left out. "
            "Derive pooled cutoffs first, with by=[]."
        )
    apart = (
        history.scoring.roles.by if history.scoring and history.fit_options and not history.fit_options.borrow else ()
    )
    if history.on_risk and leave_out in apart:
        raise OptionError(
            f"The risk comes from a model for each {leave_out!r}. Run adjust without that key, or with borrow=True."
        )


def _check_rows(table: Table) -> None:
    check_for_summary(table)
    check_one_direction(table, "direction")
    if table.provenance.concatenated and table.overrides.by is None:
        raise DataError(
            "One group holds cutoffs from several derivations, as when frames that were analysed apart are "
            "concatenated. Say with by= for which groups the cutoffs are to be derived again."
        )
    if table.provenance.changes.relabelled and table.roles.outcome == table.history.roles.outcome:
        raise DataError(
            f"Who counts as a case in {table.roles.outcome!r} has changed since the cutoffs were set, and their "
            "direction with it. Run the cutoff step again first."
        )


def _sites(table: Table, leave_out: str) -> Integers:
    sites = table.grouped([leave_out], biomarker=False)
    if not 2 <= len(sites) <= _MOST_FOLDS:
        raise DataError(f"leave_out={leave_out!r} has {len(sites):,} value(s), and needs from 2 to {_MOST_FOLDS:,}.")
    return np.minimum(sites.ids, len(sites) - 1).astype(np.int16)


def _held_out(again: Rederivation, fold: Integers) -> dict[str, pl.Series]:
    table, groups = again.table, again.table.groups
    count, once = int(fold.max(initial=-1)) + 1, np.ones(table.height, np.intp)

    def without(number: int) -> Choice:
        held = fold == number
        if table.subject is not None:  # a person seen at two sites is left out with either
            held = np.isin(table.subject, table.subject[held])
        return Choice(once, table.train & ~held)

    # A group that had no cutoffs, such as one that opposes the direction, gets none now.
    had = ~np.isnan(table.floats("c_L"))
    values: dict[str, Floats] = defaultdict(lambda: np.full(table.height, np.nan))
    texts: list[str] = []
    doubts = [own & {"uncertain_direction"} for own in table.flags()]
    flags: list[set[str]] = [set() for _ in range(len(groups))]
    with again.workers.bar(count, "fold") as advance:
        for number, rerun in enumerate(again.run(map(without, range(count)), advance)):
            rows = np.flatnonzero((fold == number) & had)
            own = groups.ids[rows]
            for name, column in again.on_rows(rerun, fold == number).items():
                values[name][rows] = column[rows]
            values["p_disease"][rows], values["adjusted_risk"][rows] = rerun.p_disease[rows], rerun.risk[rows]
            raised = _flags.of_groups(len(groups), rerun.cutoffs.flags)
            texts += [_flags.joined({*own, *kept}) for own, kept in zip(raised, doubts, strict=True)]
            for group in np.flatnonzero(np.bincount(own)).tolist():
                flags[group].update(raised[group])
    _flags.announce(flags, groups.name)
    columns = {name: pl.Series(column, nan_to_null=True) for name, column in values.items()}
    columns["zone"] = ZONES.column(again.zones(values, values["adjusted_risk"]))
    if second := again.solver.second:
        columns["reflex"] = reflex_column(again.first_zones(values, values["adjusted_risk"]))
        columns["second_direction"] = direction_column(groups, second.signs)
    fresh = pl.Series(texts or [""]).gather(np.where(had, fold.astype(np.intp) * len(groups) + groups.ids, 0))
    columns["cutoff_flags"] = fresh.zip_with(pl.Series(had), table.column("cutoff_flags").cast(pl.String))
    columns["fold"] = pl.Series(fold + np.int16(1))
    return columns
