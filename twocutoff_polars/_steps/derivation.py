"""Deriving each group's cutoffs by any rule: from its own rows, borrowing from other sites, or for each band."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import batched
from typing import Any, cast

import numpy as np

from twocutoff_polars import _flags
from twocutoff_polars._errors import OptionError, check_switch
from twocutoff_polars._frame.call import Call
from twocutoff_polars._frame.columns import find_columns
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
from twocutoff_polars._runtime.arrays import Array, Floats, Integers, Mask
from twocutoff_polars._runtime.threads import map_on_threads, serial_blas
from twocutoff_polars._stats.covariate_cutoffs import Lookup, too_few_for_bands, varying_cutoffs
from twocutoff_polars._stats.ranked import Ranked
from twocutoff_polars._stats.sample import Sample, Samples
from twocutoff_polars._steps.cutoff_step import CutoffStep, Found, SecondTest, second_test_notes, zoning_of
from twocutoff_polars._steps.requirements import check_risk_suits, check_roles_suit

type _Borrowed = dict[int, Callable[[], tuple[Ranked, Ranked]]]
_SITES_AT_ONCE = 500  # that borrow; the classes of each take 25 kB, and several copies are made


class Solver:
    def __init__(self, table: Table, zoning: Zoning, second: SecondTest | None = None) -> None:
        self._table, self._zoning, self.second = table, zoning, second
        self.covariates = Covariates.read(table, zoning) if zoning.vary_with else None

    def sample(self, values: Array, risk: Floats | None = None) -> Sample:
        """All rows, with what the cutoffs depend on. `risk` takes the place of their own."""
        uses = self._zoning.rule.needs
        sample = self._table.sample(values, *uses)
        if risk is not None and "risk" in uses:
            sample = replace(sample, risk=risk)
        if self.second:
            sample = replace(sample, second=self.second.rising)
        return replace(sample, confounders=self.covariates.values) if self.covariates else sample

    def pools(
        self, samples: Samples, lending: Mask, of_risk: bool = False
    ) -> Iterator[tuple[list[int], PooledClasses]]:
        """The groups of each biomarker that borrow from each other, and what they show together."""
        families = [name if lends else None for name, lends in zip(self._table.groups.biomarkers, lending, strict=True)]
        sites = list(samples.of_risk() if of_risk else samples)
        for members in pools_among(sites, families).values():
            yield members, PooledClasses([sites[group] for group in members], of_risk or self._zoning.on_risk)

    def solve(self, samples: Samples, wanted: Mask, lending: Mask) -> Cutoffs:
        """The samples rise with disease. Only `wanted` groups get cutoffs, and only those `lending` borrow."""
        parts, alone = list(self._borrowing(samples, wanted, lending)) if self._zoning.borrow else [], wanted.copy()
        for groups, _ in parts:
            alone[groups] = False
        own = self._zoning.rule.derive(samples.only(alone))
        found = Cutoffs.gathered(len(samples), [*parts, (alone, own)])
        return self._varied(samples, found) if self.covariates else found

    def _borrowing(self, samples: Samples, wanted: Mask, lending: Mask) -> Iterator[tuple[Integers, Cutoffs]]:
        """The cutoffs of the groups that borrow, some at a time."""
        rule, of_marker = self._zoning.rule, _classes(self.pools(samples, lending))
        of_risk = _classes(self.pools(samples, lending, of_risk=True)) if of_marker and "risk" in rule.needs else {}
        for with_risk in (True, False):
            members = sorted(group for group in of_marker if wanted[group] and (group in of_risk) == with_risk)
            for groups in batched(members, _SITES_AT_ONCE, strict=False):
                some = samples.only(np.isin(np.arange(len(samples)), groups))
                risks = _joined(of_risk, groups) if with_risk else None
                found = rule.derive(replace(some, borrowed=_joined(of_marker, groups), borrowed_risk=risks))
                yield np.array(groups), found.flagged(rests_on_others=np.array(list(map(rests_on_others, some))))

    def _varied(self, samples: Samples, plain: Cutoffs) -> Cutoffs:
        assert self.covariates is not None
        zoning, axes, pairs = self._zoning, self.covariates.axes, plain.pairs
        rates = cast(tuple[float, float], (zoning.rule.targets["sens_target"], zoning.rule.targets["spec_target"]))
        quantile, solved = ESTIMATORS[vars(zoning.rule)["estimator"]].quantile, ~np.isnan(plain.rule_out)

        def of_group(group: int) -> tuple[Lookup | None, bool]:
            if not solved[group]:
                return None, False
            lookup = varying_cutoffs(sample := samples[group], axes, rates, quantile, pairs[group], zoning.on_risk)
            return lookup, lookup is not None and too_few_for_bands(sample)

        with serial_blas():
            found = map_on_threads(of_group, range(len(samples)), samples.threads)
        varied = np.array([lookup is not None for lookup, _ in found], bool)
        flags = {**plain.flags, "single_cutoff": plain.flags.get("single_cutoff", False) & ~varied}
        small = np.array([few for _, few in found], bool)
        varying = replace(plain, flags=flags, lookups=[lookup for lookup, _ in found])
        return varying.flagged(not_varied=solved & ~varied, small_sample=small)


def lending(table: Table, opposed: Mask) -> Mask:
    """Which groups may borrow and lend: not those that point the other way, or that cannot be corrected."""
    if table.history.scoring:
        opposed = opposed | opposed_in(table, "fit_flags")
    return ~opposed & ~table.uncorrectable


def opposed_in(table: Table, flags: str) -> Mask:
    return table.groups.count(~table.marked(flags, "opposite_direction")) < 1


def _classes(pools: Iterator[tuple[list[int], PooledClasses]]) -> _Borrowed:
    """For each group that borrows, its cases and controls, which are made when they are needed."""
    return {group: partial(own.classes, site) for members, own in pools for site, group in enumerate(members)}


def _joined(borrowed: _Borrowed, groups: Sequence[int]) -> tuple[Ranked, Ranked]:
    cases, controls = zip(*(borrowed[group]() for group in groups), strict=True)
    return Ranked.joined(cases), Ranked.joined(controls)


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
        if np.isnan(found.cutoffs.rule_out).all():
            raise nothing_usable(table, step.values(table), flags)
        if table.provenance.same_as_model:  # `adjust` has warned of its own flags
            flags = [[*{*own} - told] for own, told in zip(flags, table.flags_in("fit_flags"), strict=True)]
        _flags.announce(flags, table.groups.name, notes=[*table.gap_notes(), *second_test_notes(table)])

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
    second, of_second = _second_test(table, zoning.rule) if table.roles.second else (None, {})
    solver = Solver(table, zoning, second)
    samples = table.samples(solver.sample(values), used)
    evidence = None if zoning.on_risk or table.provenance.same_as_model else Evidence(samples)
    signs = np.ones(len(groups), np.int8) if zoning.on_risk else signs_for_cutoffs(table, zoning.uses_risk, evidence)
    opposed = groups.count(barred) == groups.sizes
    if evidence:
        opposed |= evidence.opposed(signs, groups.biomarkers if zoning.borrow else None)
    uncorrectable = table.uncorrectable & ("outcome" in zoning.rule.needs)
    refused = uncorrectable | (opposed & (asked_signs(table.roles, groups.biomarkers) == 0))
    found = solver.solve(samples.oriented(signs), ~refused, lending(table, opposed))
    found = found.flagged(opposite_direction=opposed, unverified_range=uncorrectable, **of_second)
    covariates = solver.covariates.columns if solver.covariates else ()
    # A model has raised the flags of the data and the direction already.
    flags = data_flags(table, groups, covariates) if covariates or not table.history.scoring else [[]] * len(groups)
    if evidence and not table.history.scoring:
        found = found.flagged(uncertain_direction=doubtful(table.roles, groups.biomarkers, evidence.wilcoxons))
    return Found(found, signs, flags, used, barred, solver.covariates, second)


def _second_test(table: Table, rule: Rule) -> tuple[SecondTest, dict[str, Mask]]:
    """With its direction, and the flags for it. The targets hold whichever way it is taken to point."""
    own, asked = table.of_second_test, SIGNS[vars(rule)["second_direction"]]
    groups, evidence = own.groups, Evidence(own.samples(own.sample(own.marker), own.train))
    signs = np.full(len(groups), asked, np.int8) if asked else found_signs(groups.biomarkers, evidence.wilcoxons)
    unclear = evidence.opposed(signs)
    if not asked:
        unclear |= doubtful(own.roles, groups.biomarkers, evidence.wilcoxons)
    coded = np.array([bool(codes) for codes in codes_by_group(own, groups, ())], bool)
    return SecondTest(table, signs), {"missing_codes": coded, "second_direction_unclear": unclear}
