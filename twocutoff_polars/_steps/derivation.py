"""Deriving cutoffs from the rows, by any rule."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from twocutoff_polars import _flags
from twocutoff_polars._errors import DataError, OptionError, check_switch
from twocutoff_polars._frame.call import Call
from twocutoff_polars._frame.columns import find_columns
from twocutoff_polars._frame.confounders import Confounder, check_confounder_type
from twocutoff_polars._frame.correction import gap_notes
from twocutoff_polars._frame.direction import Evidence, asked_signs, barred_rows, doubtful, signs_for_cutoffs
from twocutoff_polars._frame.history import Zoning
from twocutoff_polars._frame.lazy import FrameT, dtype_of
from twocutoff_polars._frame.quality import data_flags
from twocutoff_polars._frame.roles import Names
from twocutoff_polars._frame.table import Table
from twocutoff_polars._frame.varying import MOST_COLUMNS, holds_categories
from twocutoff_polars._model.fitting import nothing_usable
from twocutoff_polars._rules.base import Rule
from twocutoff_polars._steps.cutoff_step import CutoffStep, Found, zoning_of
from twocutoff_polars._steps.solving import Solver, lending

_TOLD_BY_THE_MODEL = ("too_few", "constant", "opposite_direction")


def derive_cutoffs(
    call: Call[FrameT], rule: Rule, *, whole: bool = True, borrow: bool | None = None, vary_with: Names | None = None
) -> FrameT:
    """Unless the frame is the `whole` of the data, nothing is raised or warned for its groups."""
    options = call.history.fit_options
    rule = rule.after_recipe(options.recipe if options else None)
    names = _covariates(call, rule, vary_with)
    categorical = tuple(holds_categories(call.frame, name) for name in names)
    zoning = replace(zoning_of(call, rule), vary_with=names, categorical=categorical)
    zoning = replace(zoning, borrow=_borrows(call, zoning, borrow))
    step = CutoffStep(call, zoning, checks_selection=whole and "outcome" in rule.needs)
    call.require_columns(call.roles.outcome)

    def warn(table: Table, found: Found, flags: Sequence[Sequence[str]]) -> None:
        if not whole:
            return
        if all(np.isnan(cutoffs.rule_out) for cutoffs in found.cutoffs):
            raise nothing_usable(table, step.values(table), flags)
        skip = _TOLD_BY_THE_MODEL if _examined_by_model(table) else ()
        _flags.announce(flags, table.groups.name, skip, gap_notes(table))

    return step.apply(partial(_find, step), warn)


def _covariates(call: Call[Any], rule: Rule, given: Names | None) -> tuple[str, ...]:
    names, roles = () if given is None else find_columns("vary_with", given, call.frame), call.roles
    if len(names) > MOST_COLUMNS:
        raise OptionError(f"vary_with takes up to {MOST_COLUMNS} columns. For more, classify on the risk of adjust.")
    if names and rule.promises != ["sens_target", "spec_target"]:
        raise OptionError("vary_with holds sens_target and spec_target, so not npv_target, ppv_target or confidence.")
    for name in names:
        if name in (roles.marker, roles.outcome, roles.subject, *roles.keys, *call.history.columns):
            raise OptionError(f"vary_with cannot have {name!r}, which has another role or is a step's result.")
        if taken := {f"{name}_is", f"{name}_from", f"{name}_below"} & {*roles.keys}:
            raise OptionError(f"The key {taken.pop()!r} has the name of a column of {name!r}'s bands. Rename it first.")
        check_confounder_type(name, dtype_of(call.frame, name))
    return names


def _borrows(call: Call[Any], zoning: Zoning, asked: bool | None) -> bool:
    """By default a rule that reads the classes borrows if the model did."""
    if asked is None:
        options = call.history.fit_options
        asked = bool(options and options.borrow and call.roles.by and "outcome" in zoning.rule.needs)
    check_switch("borrow", asked)
    if asked:
        call.require_sites()
        if zoning.vary_with or zoning.rule.targets["confidence"]:
            raise OptionError(
                "Cutoffs with vary_with= or confidence= come from a group's own rows, so they cannot borrow. Pass "
                "borrow=False, and by=[] too if the sites should be pooled."
            )
    return asked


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
    solver = Solver(table, zoning)
    samples = table.samples(solver.sample(values), used)
    evidence = None if zoning.on_risk or _examined_by_model(table) else Evidence(samples)
    signs = np.ones(len(groups), np.int8) if zoning.on_risk else signs_for_cutoffs(table, zoning.uses_risk, evidence)
    opposed = groups.count(barred) == groups.sizes
    if evidence:
        opposed |= np.array(evidence.opposed(signs, groups.biomarkers if zoning.borrow else None), bool)
    uncorrectable = table.uncorrectable & ("outcome" in zoning.rule.needs)
    refused = uncorrectable | (opposed & (asked_signs(table.roles, groups.biomarkers) == 0))
    flags = _input_flags(table, evidence, solver.covariates.columns if solver.covariates else ())

    oriented = [sample.oriented(sign) for sample, sign in zip(samples, signs.tolist(), strict=True)]
    found = solver.solve(oriented, ~refused, lending(table, opposed))
    for group, cutoffs in enumerate(found):
        reasons = _flags.raised(opposite_direction=opposed[group], unverified_range=uncorrectable[group])
        found[group] = cutoffs.flagged(*flags[group], *reasons)
    return Found(found, signs, used, barred, solver.covariates)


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


def _input_flags(table: Table, evidence: Evidence | None, covariates: Sequence[Confounder]) -> list[list[str]]:
    """Each group's flags for its data and its direction, unless a model has raised them already."""
    groups = table.groups
    if table.history.scoring:
        return data_flags(table, groups, covariates) if covariates else [[] for _ in range(len(groups))]
    doubts = doubtful(table.roles, groups.biomarkers, evidence.leans) if evidence else [False] * len(groups)
    return [
        own + _flags.raised(uncertain_direction=doubt)
        for own, doubt in zip(data_flags(table, groups, covariates), doubts, strict=True)
    ]
