"""Deriving each group's cutoffs by any rule: from its own rows, borrowing from other sites, or for each band."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, cast

import numpy as np

from twocutoff_polars import _flags
from twocutoff_polars._errors import OptionError, check_switch
from twocutoff_polars._frame.call import Call
from twocutoff_polars._frame.columns import find_columns
from twocutoff_polars._frame.confounders import Confounder
from twocutoff_polars._frame.direction import (
    SIGNS,
    Evidence,
    asked_signs,
    barred_rows,
    doubtful,
    found_signs,
    signs_for_cutoffs,
)
from twocutoff_polars._frame.history import Zoning, history_of
from twocutoff_polars._frame.lazy import FrameT
from twocutoff_polars._frame.quality import codes_by_group, data_flags
from twocutoff_polars._frame.roles import Names
from twocutoff_polars._frame.table import Table
from twocutoff_polars._frame.varying import Covariates, holds_categories
from twocutoff_polars._model.fitting import nothing_usable
from twocutoff_polars._pooling.class_model import PooledClasses, pools_among, rests_on_others
from twocutoff_polars._rules.base import ESTIMATORS, Cutoffs, Rule
from twocutoff_polars._runtime.arrays import Array, Floats, Mask
from twocutoff_polars._runtime.threads import serial_blas
from twocutoff_polars._stats.covariate_cutoffs import too_few_for_bands, varying_cutoffs
from twocutoff_polars._stats.sample import Ranked, Sample
from twocutoff_polars._steps.cutoff_step import CutoffStep, Found, SecondTest, zoning_of
from twocutoff_polars._steps.requirements import check_risk_suits, check_roles_suit


class Solver:
    def __init__(self, table: Table, zoning: Zoning, second: SecondTest | None = None) -> None:
        self._table, self._zoning, self.second = table, zoning, second
        self.covariates = Covariates.read(table, zoning) if zoning.vary_with else None

    def sample(self, values: Array, risk: Floats | None = None) -> Sample:
        """All rows, with what the cutoffs depend on. `risk` takes the place of their own."""
        zoning = self._zoning
        uses = {*zoning.rule.needs, *(["subject"] if zoning.borrow or zoning.vary_with else [])}
        sample = self._table.sample(values, *uses)
        if risk is not None and "risk" in uses:
            sample = replace(sample, risk=risk)
        if self.second:
            sample = replace(sample, second=self.second.rising)
        return replace(sample, confounders=self.covariates.values) if self.covariates else sample

    def pools(
        self, samples: Sequence[Sample], lending: Mask, of_risk: bool = False
    ) -> Iterator[tuple[list[int], PooledClasses]]:
        """The groups of each biomarker that borrow from each other, and what they show together."""
        families = [name if lends else None for name, lends in zip(self._table.groups.biomarkers, lending, strict=True)]
        samples = [one.of_risk() for one in samples] if of_risk else samples
        for members in pools_among(samples, families).values():
            yield members, PooledClasses([samples[group] for group in members], of_risk or self._zoning.on_risk)

    def solve(self, samples: Sequence[Sample], wanted: Mask, lending: Mask) -> list[Cutoffs]:
        """The samples rise with disease. Only `wanted` groups get cutoffs, and only those `lending` borrow."""
        rule, zoning = self._zoning.rule, self._zoning
        of_marker = _classes(self.pools(samples, lending)) if zoning.borrow else {}
        of_risk = _classes(self.pools(samples, lending, of_risk=True)) if of_marker and "risk" in rule.needs else {}

        def of_group(group: int) -> Cutoffs:
            sample = samples[group]
            if not wanted[group]:
                return Cutoffs()
            if group in of_marker:
                marker, risk = of_marker[group](), of_risk[group]() if group in of_risk else None
                cutoffs = rule.derive(replace(sample, borrowed=marker, borrowed_risk=risk))
                return cutoffs.flagged(*_flags.raised(rests_on_others=rests_on_others(sample)))
            return self._varied(sample, rule.derive(sample))

        return self._table.groups.each(of_group)

    def _varied(self, sample: Sample, plain: Cutoffs) -> Cutoffs:
        if self.covariates is None or np.isnan(plain.rule_out):
            return plain
        targets = self._zoning.rule.targets
        rates = cast(tuple[float, float], (targets["sens_target"], targets["spec_target"]))
        quantile = ESTIMATORS[vars(self._zoning.rule)["estimator"]].quantile
        pair = np.array([plain.rule_out, plain.rule_in])
        with serial_blas():
            lookup = varying_cutoffs(sample, self.covariates.axes, rates, quantile, pair, self._zoning.on_risk)
        if lookup is None:
            return plain.flagged("not_varied")
        flags = {*plain.flags, *_flags.raised(small_sample=too_few_for_bands(sample))} - {"single_cutoff"}
        return replace(plain, lookup=lookup, flags=tuple(sorted(flags)))


def lending(table: Table, opposed: Mask) -> Mask:
    """Which groups may borrow and lend: not those that point the other way, or that cannot be corrected."""
    if table.history.scoring:
        opposed = opposed | opposed_in(table, "fit_flags")
    return ~opposed & ~table.uncorrectable


def opposed_in(table: Table, flags: str) -> Mask:
    return table.groups.count(~table.marked(flags, "opposite_direction")) < 1


def _classes(pools: Iterator[tuple[list[int], PooledClasses]]) -> dict[int, Callable[[], tuple[Ranked, Ranked]]]:
    """For each group that borrows, its cases and controls, which are made when they are needed."""
    return {group: partial(own.classes, site) for members, own in pools for site, group in enumerate(members)}


def derive_cutoffs(
    call: Call[FrameT],
    rule: Rule,
    *,
    whole: bool = True,
    borrow: bool | None = None,
    vary_with: Names | None = None,
    second: str | None = None,
) -> FrameT:
    """Unless the frame is the `whole` of the data, nothing is raised or warned for its groups."""
    call, options = call.with_second(second), call.history.fit_options
    rule = rule.after_recipe(options.recipe if options else None)
    names = () if vary_with is None else find_columns("vary_with", vary_with, call.frame)
    zoning = replace(zoning_of(call, rule), borrow=_borrows(call, rule, borrow), vary_with=names)
    check_roles_suit(zoning, call.roles, call.history)
    if (risk := call.overrides.risk) and not zoning.uses_risk and history_of(call.frame).roles.risk:
        raise OptionError(
            f"These cutoffs are on the marker, so risk= would change nothing. For cutoffs on the risk, call "
            f"cutoffs_{rule.name}(frame, {risk!r}, risk={risk!r})."
        )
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
    second, of_second = _second_test(table, zoning.rule) if table.roles.second else (None, [[]] * len(groups))
    solver = Solver(table, zoning, second)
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
        found[group] = cutoffs.flagged(*flags[group], *of_second[group], *reasons)
    return Found(found, signs, used, barred, solver.covariates, second)


def _second_test(table: Table, rule: Rule) -> tuple[SecondTest, list[list[str]]]:
    """With its direction, and each group's flags for it. The targets hold whichever way it is taken to point."""
    own, asked = table.of_second_test, SIGNS[vars(rule)["second_direction"]]
    groups, evidence = own.groups, Evidence(own.samples(own.sample(own.marker), own.train))
    signs = np.full(len(groups), asked, np.int8) if asked else found_signs(groups.biomarkers, evidence.wilcoxons)
    unclear = np.array(evidence.opposed(signs), bool)
    if not asked:
        unclear |= doubtful(own.roles, groups.biomarkers, evidence.wilcoxons)
    found = zip(codes_by_group(own, groups, ()), unclear, strict=True)
    return SecondTest(table, signs), [_flags.raised(missing_codes=a, second_direction_unclear=b) for a, b in found]


def _input_flags(table: Table, evidence: Evidence | None, covariates: Sequence[Confounder]) -> list[list[str]]:
    """Each group's flags for its data and its direction, unless a model has raised them already."""
    groups = table.groups
    if table.history.scoring:
        return data_flags(table, groups, covariates) if covariates else [[] for _ in range(len(groups))]
    doubts = doubtful(table.roles, groups.biomarkers, evidence.wilcoxons) if evidence else [False] * len(groups)
    return [
        own + _flags.raised(uncertain_direction=doubt)
        for own, doubt in zip(data_flags(table, groups, covariates), doubts, strict=True)
    ]
