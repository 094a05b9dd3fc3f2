"""The steps that derive cutoffs from the rows."""

from contextlib import nullcontext
from dataclasses import asdict, replace
from typing import Any, Unpack

import numpy as np
import polars as pl

from twocutoff_polars import _flags
from twocutoff_polars._errors import OptionError
from twocutoff_polars._frame.arguments import Names, OtherRoles, RoleArguments, add_columns, prepare, reads
from twocutoff_polars._frame.lazy import Frame, frame_of, framewise
from twocutoff_polars._frame.quality import codes_by_group, data_flags
from twocutoff_polars._frame.roles import CUTOFF_COLUMNS, Roles
from twocutoff_polars._frame.table import Table
from twocutoff_polars._numeric.backend import Array, cores, serial_blas, spread
from twocutoff_polars._numeric.rules import Cutoffs, Empirical, Percentile, Rule, SensSpec, derive
from twocutoff_polars._numeric.sample import Sample
from twocutoff_polars._steps.direction import group_aucs, is_settled, marker_signs
from twocutoff_polars._steps.scoring import nothing_usable, oriented
from twocutoff_polars._steps.zoning import cutoff_columns, cutoff_schema


@framewise
def cutoffs_percentile(
    frame: Frame,
    *,
    low_thresh: float = 0.05,
    high_thresh: float = 0.70,
    low_quantile: float = 0.80,
    high_quantile: float = 0.20,
    **roles: Unpack[RoleArguments],
) -> Frame:
    """Cutoffs from the marker's percentiles among low-risk and high-risk rows. Follows `adjust`.

    The rule-out cutoff is the `low_quantile` of the marker where risk is under `low_thresh`, and the rule-in cutoff
    the `high_quantile` where risk is at least `high_thresh`. With fewer than five rows in either set, or if the two
    cross, they fall back to the marker's 5th and 95th percentiles. Adds `c_L`, `c_H`, `zone` and `cutoff_flags`.
    """
    return derived(frame, Percentile(low_thresh, high_thresh, low_quantile, high_quantile), dict(roles))


@framewise
def cutoffs_sensspec(
    frame: Frame,
    *,
    sens_target: float = 0.80,
    spec_target: float = 0.80,
    enforce_targets: bool = True,
    **roles: Unpack[RoleArguments],
) -> Frame:
    """Cutoffs from risk thresholds that meet a sensitivity and a specificity. Follows `adjust`.

    The thresholds `T_L` and `T_H` are mapped to the marker through a LOESS curve, or an isotonic one where that is
    not monotone. `enforce_targets` then widens the cutoffs until both targets hold for the marker itself.
    """
    return derived(frame, SensSpec(sens_target, spec_target, enforce_targets), dict(roles))


@framewise
def cutoffs_empirical(
    frame: Frame,
    biomarker: Names | None = None,
    outcome: str | None = None,
    *,
    sens_target: float | None = None,
    spec_target: float | None = None,
    npv_target: float | None = None,
    ppv_target: float | None = None,
    prevalence: float | None = None,
    confidence: float | None = None,
    seed: int = 123,
    **roles: Unpack[OtherRoles],
) -> Frame:
    """Cutoffs read straight from the data, as most published studies set them. Needs no model.

    The rule-out side takes `sens_target` or `npv_target`, and the rule-in side `spec_target` or `ppv_target`; a side
    with neither gets 0.95 sensitivity or specificity. Predictive values are at `prevalence`, if given. `confidence`
    makes each sensitivity or specificity target hold in the population with that probability. Given
    "adjusted_risk" as its biomarker, it classifies on risk.
    """
    rule = Empirical(sens_target, spec_target, npv_target, ppv_target, prevalence, confidence, seed)
    return derived(frame, rule, {**roles, "biomarker": biomarker, "outcome": outcome})


def step_roles(frame: Frame, given: dict[str, Any], method: str, options: dict[str, Any]) -> tuple[Frame, Roles]:
    """The frame and roles for a cutoff step. Naming the risk as the biomarker classifies on risk."""
    frame, roles = prepare(frame, given)
    on_risk = roles.risk is not None and given.get("biomarker") == roles.risk
    if on_risk and roles.new_direction and roles.direction not in ("auto", "higher"):
        raise OptionError('A risk always has direction="higher".')
    return frame, replace(roles, method=method, options=options, on_risk=on_risk, cross_validation=None)


def step_reads(frame: Frame, roles: Roles, *needs: str) -> list[str]:
    ours = [name for name in ("fit_direction", "fit_flags") if name in roles.made]
    return reads(frame, roles, "risk" if roles.on_risk else "marker", *needs, maybe=[roles.outcome, *ours])


def derived(frame: Frame, rule: Rule, given: dict[str, Any], *, whole: bool = True) -> Frame:
    """Apply a rule. Unless the frame is the `whole` of the data, nothing is raised or warned for its groups."""
    frame, roles = step_roles(frame, given, rule.name, asdict(rule))
    needs = {"percentile": ["risk"], "sensspec": ["risk", "outcome"], "empirical": ["outcome"]}[rule.name]
    needs += ["subject"] if isinstance(rule, Empirical) and rule.confidence and roles.subject else []
    schema = cutoff_schema(roles)

    def compute(rows: pl.DataFrame) -> pl.DataFrame:
        table = Table(rows, roles)
        barred = barred_rows(table)
        used = ~np.isnan(table.score) & table.train & ~barred
        signs, cutoffs = _derive(table, rule, used, barred)
        columns, flags = cutoff_columns(table, cutoffs, signs, used, barred)
        if whole:
            if all(np.isnan(cutoff.rule_out) for cutoff in cutoffs):
                raise nothing_usable(table, flags)
            told = ("too_few", "constant", "opposite_direction") if _checked_by_model(table) else ()
            _flags.announce(flags, table.groups.name, skip=told)
        return frame_of({name: columns[name] for name in schema})

    names = step_reads(frame, roles, *needs)
    return add_columns(frame, roles, names, compute, schema, CUTOFF_COLUMNS)


def barred_rows(table: Table) -> Array:
    """Rows of a group that opposes a direction which was found, not given. They get no cutoffs, and give none."""
    roles = table.roles
    barred = table.marked("opposite_direction")
    if barred.any():
        found = [roles.asked_direction(name) == "auto" for name in table.groups.biomarkers]
        barred = barred & np.array([*found, False])[table.groups.ids]
    return barred


def _checked_by_model(table: Table) -> bool:
    """Whether `adjust` has already examined these very groups, in this direction."""
    roles, fit = table.roles, table.roles.fit
    return fit is not None and is_settled(table) and (fit.by, fit.outcome) == (roles.by, roles.outcome)


def _derive(table: Table, rule: Rule, used: Array, barred: Array) -> tuple[Array, list[Cutoffs]]:
    roles, groups = table.roles, table.groups
    flags: list[list[str]] = [[] for _ in range(len(groups))]
    if not roles.scored:
        flags = data_flags(groups, (), codes_by_group(table, groups, ()))
    if roles.on_risk:
        signs, opposed = np.ones(len(groups), np.int8), [False] * len(groups)
    elif _checked_by_model(table):
        signs, opposed = marker_signs(table), [False] * len(groups)
    else:
        aucs = group_aucs(table, used)
        signs = marker_signs(table, aucs)
        opposed = [auc.opposes(sign) for auc, sign in zip(aucs, signs, strict=True)]
    wholly_barred = groups.count(barred) == groups.sizes
    sample = Sample(table.score, table.outcome, subject=table.subject)
    risk = None if isinstance(rule, Empirical) else table.risk

    def of_group(group: int) -> Cutoffs:
        against = opposed[group] or bool(wholly_barred[group])
        found = roles.asked_direction(groups.biomarkers[group]) == "auto"
        rows = groups.rows(group, used)
        cutoffs = Cutoffs()
        if not (against and found):
            cutoffs = derive(rule, oriented(sample.take(rows), signs[group]), None if risk is None else risk[rows])
        return cutoffs.flagged(*flags[group], *["opposite_direction"] * against)

    with serial_blas() if isinstance(rule, SensSpec) else nullcontext():  # only LOESS multiplies matrices
        return signs, spread(of_group, range(len(groups)), cores() if groups.are_large else 1)
