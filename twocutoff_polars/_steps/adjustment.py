"""A checked request for the risk model, which `adjust`, `fit` and `run_partitioned` share."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Generic

import polars as pl

from twocutoff_polars import _flags
from twocutoff_polars._errors import OptionError
from twocutoff_polars._frame.call import Call
from twocutoff_polars._frame.confounders import MOST_CONFOUNDERS
from twocutoff_polars._frame.history import CUTOFF_COLUMNS, FIT_COLUMNS, History, Scoring
from twocutoff_polars._frame.lazy import ArrowStream, FrameT
from twocutoff_polars._frame.preparation import prepare
from twocutoff_polars._frame.roles import Overrides
from twocutoff_polars._frame.table import Table
from twocutoff_polars._model.fitting import Fitting, Scores, nothing_usable, score_schema
from twocutoff_polars._risk.options import FitOptions
from twocutoff_polars._risk.stages import GroupFit
from twocutoff_polars._runtime.device import require_gpu
from twocutoff_polars._runtime.workers import Workers


@dataclass(frozen=True)
class Adjustment(Generic[FrameT]):
    call: Call[FrameT]
    options: FitOptions
    workers: Workers

    def apply(self, score: Callable[[Fitting], Scores]) -> FrameT:
        """The frame with the scores that `score` gives."""
        roles = self.call.roles
        after = History(replace(roles, risk="adjusted_risk"), Scoring(roles, self.options))

        def compute(table: Table) -> dict[str, pl.Series]:
            return score(Fitting(table, self.options, self.workers)).columns(table, after)

        schema = score_schema(self.options.validate)
        return self.call.step(compute, schema, after, (*FIT_COLUMNS, *CUTOFF_COLUMNS), *roles.confounders)


def plan_adjustment(
    frame: FrameT | ArrowStream, roles: Overrides, options: FitOptions, workers: Workers
) -> Adjustment[FrameT]:
    if options.device == "cuda" and workers.executor is None:
        require_gpu()
    call = prepare(frame, roles, anew=True)
    call.require("marker", "outcome")
    options.check_xgb_params_work()
    if options.borrow:
        call.require_sites()
    if (count := len(call.roles.confounders)) > MOST_CONFOUNDERS:
        raise OptionError(
            f"There are {count:,} confounders; the limit is {MOST_CONFOUNDERS}. Keep those that bear on the marker or "
            "the disease, or reduce them to a few scores first."
        )
    return Adjustment(replace(call, roles=replace(call.roles, risk=None)), options, workers)


def fit_whole(fitting: Fitting, keep: bool = False) -> tuple[Scores, list[GroupFit]]:
    """Fit a table that holds all of the data, and say what went wrong."""
    scores, fits = fitting.run(keep)
    if all(fit.risk is None for fit in fits):
        raise nothing_usable(fitting.table, fitting.table.marker, scores.flags)
    _flags.announce(scores.flags, fitting.groups.name, notes=(fit.setback.sentence for fit in fits if fit.setback))
    return scores, fits
