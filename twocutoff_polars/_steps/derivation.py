"""Deriving cutoffs from the rows, by any rule."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from twocutoff_polars import _flags
from twocutoff_polars._errors import check_switch
from twocutoff_polars._frame.call import Call
from twocutoff_polars._frame.columns import find_columns
from twocutoff_polars._frame.confounders import Confounder
from twocutoff_polars._frame.direction import Evidence, asked_signs, barred_rows, doubtful, signs_for_cutoffs
from twocutoff_polars._frame.lazy import FrameT
from twocutoff_polars._frame.quality import data_flags
from twocutoff_polars._frame.roles import Names
from twocutoff_polars._frame.table import Table
from twocutoff_polars._frame.varying import holds_categories
from twocutoff_polars._model.fitting import nothing_usable
from twocutoff_polars._rules.base import Rule
from twocutoff_polars._steps.cutoff_step import CutoffStep, Found, zoning_of
from twocutoff_polars._steps.requirements import check_risk_suits, check_roles_suit
from twocutoff_polars._steps.solving import Solver, lending


def derive_cutoffs(
    call: Call[FrameT], rule: Rule, *, whole: bool = True, borrow: bool | None = None, vary_with: Names | None = None
) -> FrameT:
    """Unless the frame is the `whole` of the data, nothing is raised or warned for its groups."""
    options = call.history.fit_options
    rule = rule.after_recipe(options.recipe if options else None)
    names = () if vary_with is None else find_columns("vary_with", vary_with, call.frame)
    zoning = replace(zoning_of(call, rule), borrow=_borrows(call, rule, borrow), vary_with=names)
    check_roles_suit(zoning, call.roles, call.history)
    zoning = replace(zoning, categorical=tuple(holds_categories(call.frame, name) for name in names))
    step = CutoffStep(call, zoning, checks_selection=whole and "outcome" in rule.needs)
    call.require_columns(call.roles.outcome)

    def warn(table: Table, found: Found, flags: Sequence[Sequence[str]]) -> None:
        if not whole:
            return
        if all(np.isnan(cutoffs.rule_out) for cutoffs in found.cutoffs):
            raise nothing_usable(table, step.values(table), flags)
        if table.provenance.same_as_model:  # `adjust` has warned of its own flags
            flags = [[*{*own} - told] for own, told in zip(flags, table.flags_in("fit_flags"), strict=True)]
        _flags.announce(flags, table.groups.name, notes=table.gap_notes())

    return step.apply(partial(_find, step), warn)


def _borrows(call: Call[Any], rule: Rule, asked: bool | None) -> bool:
    """By default a rule that reads the classes borrows if the model did."""
    if asked is None:
        options = call.history.fit_options
        return bool(options and options.borrow and call.roles.by and "outcome" in rule.needs)
    check_switch("borrow", asked)
    return asked


def _find(step: CutoffStep[Any], table: Table) -> Found:
    groups, zoning, values = table.groups, step.zoning, step.values(table)
    check_risk_suits(zoning, table)
    barred = barred_rows(table)
    used = ~np.isnan(values) & table.train & table.counted & ~barred
    solver = Solver(table, zoning)
    samples = table.samples(solver.sample(values), used)
    evidence = None if zoning.on_risk or table.provenance.same_as_model else Evidence(samples)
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
