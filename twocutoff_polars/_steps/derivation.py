"""Deriving cutoffs from the rows, by any rule."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from twocutoff_polars import _flags
from twocutoff_polars._errors import DataError
from twocutoff_polars._frame.call import Call
from twocutoff_polars._frame.correction import gap_notes
from twocutoff_polars._frame.direction import Evidence, asked_signs, barred_rows, doubtful, signs_for_cutoffs
from twocutoff_polars._frame.lazy import FrameT
from twocutoff_polars._frame.quality import data_flags
from twocutoff_polars._frame.table import Table
from twocutoff_polars._model.fitting import nothing_usable
from twocutoff_polars._rules.base import Cutoffs, Rule
from twocutoff_polars._steps.cutoff_step import CutoffStep, Found, zoning_of

_TOLD_BY_THE_MODEL = ("too_few", "constant", "opposite_direction")


def derive_cutoffs(call: Call[FrameT], rule: Rule, *, whole: bool = True) -> FrameT:
    """Unless the frame is the `whole` of the data, nothing is raised or warned for its groups."""
    options = call.history.fit_options
    rule = rule.after_recipe(options.recipe if options else None)
    step = CutoffStep(call, zoning_of(call, rule), checks_selection=whole and "outcome" in rule.needs)
    call.require_columns(call.roles.outcome)

    def warn(table: Table, found: Found, flags: Sequence[Sequence[str]]) -> None:
        if not whole:
            return
        if all(np.isnan(cutoffs.rule_out) for cutoffs in found.cutoffs):
            raise nothing_usable(table, step.values(table), flags)
        skip = _TOLD_BY_THE_MODEL if _examined_by_model(table) else ()
        _flags.announce(flags, table.groups.name, skip, gap_notes(table))

    return step.apply(partial(_find, step), warn)


def _examined_by_model(table: Table) -> bool:
    """Whether `adjust` has already looked at these very groups and outcomes, in this direction."""
    history, roles = table.history, table.roles
    if history.scoring is None or history.fit_options is None or not table.changes.sealed:
        return False
    model = history.scoring.roles
    same = (model.by, model.labelling, model.direction) == (roles.by, roles.labelling, roles.direction)
    return same and table.overrides.direction is None and not table.changes.outcomes_edited


def _find(step: CutoffStep[Any], table: Table) -> Found:
    groups, zoning, values = table.groups, step.zoning, step.values(table)
    _check_calibrated(table, zoning.rule)
    barred = barred_rows(table)
    used = ~np.isnan(values) & table.train & table.counted & ~barred
    samples = table.samples(table.sample(values, *zoning.rule.needs), used)
    evidence = None if zoning.on_risk or _examined_by_model(table) else Evidence(samples)
    signs = np.ones(len(groups), np.int8) if zoning.on_risk else signs_for_cutoffs(table, zoning.uses_risk, evidence)
    opposed = groups.count(barred) == groups.sizes
    if evidence:
        opposed |= np.array(evidence.opposed(signs), bool)
    uncorrectable = table.uncorrectable & ("outcome" in zoning.rule.needs)
    refused = uncorrectable | (opposed & (asked_signs(table.roles, groups.biomarkers) == 0))
    flags = _input_flags(table, evidence)

    def of_group(group: int) -> Cutoffs:
        cutoffs = Cutoffs() if refused[group] else zoning.rule.derive(samples[group].oriented(signs[group]))
        reasons = _flags.raised(opposite_direction=opposed[group], unverified_range=uncorrectable[group])
        return cutoffs.flagged(*flags[group], *reasons)

    return Found(groups.each(of_group), signs, used, barred)


def _check_calibrated(table: Table, rule: Rule) -> None:
    """A rule that takes the risk at its word needs one that holds in the weighted population."""
    scoring = table.history.scoring
    at_its_word = "risk" in rule.needs and "outcome" not in rule.needs and table.overrides.risk is None
    if (
        at_its_word
        and scoring
        and scoring.options
        and scoring.roles.weights != table.roles.weights
        and table.weight is not None
    ):
        raise DataError(
            f"The risk was fitted without the weights {table.roles.weights!r}, so it is not that of the population. "
            "Pass weights= to adjust."
        )


def _input_flags(table: Table, evidence: Evidence | None) -> list[list[str]]:
    """Each group's flags for its data and its direction, unless a model has raised them already."""
    groups = table.groups
    if table.history.scoring:
        return [[] for _ in range(len(groups))]
    doubts = doubtful(table.roles, groups.biomarkers, evidence.leans) if evidence else [False] * len(groups)
    return [
        own + _flags.raised(uncertain_direction=doubt)
        for own, doubt in zip(data_flags(table, groups), doubts, strict=True)
    ]
