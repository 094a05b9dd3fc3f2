"""Every group's cutoffs from its sample: by the rule alone, borrowing from other sites, or varying with the patient."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import cast

import numpy as np

from twocutoff_polars import _flags
from twocutoff_polars._frame.history import Zoning
from twocutoff_polars._frame.table import Table
from twocutoff_polars._frame.varying import Covariates
from twocutoff_polars._rules.base import Cutoffs
from twocutoff_polars._runtime.arrays import Array
from twocutoff_polars._runtime.threads import serial_blas
from twocutoff_polars._stats.network.classes import Network
from twocutoff_polars._stats.network.members import networks_among, rests_on_others
from twocutoff_polars._stats.ranked import Ranked
from twocutoff_polars._stats.sample import Sample
from twocutoff_polars._stats.varying.cutoffs import varying_cutoffs


class Solver:
    def __init__(self, table: Table, zoning: Zoning) -> None:
        self._table, self._zoning = table, zoning
        self.covariates = Covariates.read(table, zoning) if zoning.vary_with else None

    def sample(self, values: Array) -> Sample:
        """All rows, with what the cutoffs depend on."""
        zoning = self._zoning
        uses = {*zoning.rule.needs, *(["subject"] if zoning.borrow or zoning.vary_with else [])}
        sample = self._table.sample(values, *uses)
        return replace(sample, confounders=self.covariates.values) if self.covariates else sample

    def networks(
        self, samples: Sequence[Sample], lending: Array, of_risk: bool = False
    ) -> Iterator[tuple[list[int], Network]]:
        """The groups of each biomarker that borrow from each other, and what they show together."""
        families = [name if lends else None for name, lends in zip(self._table.groups.biomarkers, lending, strict=True)]
        samples = [one.of_risk() for one in samples] if of_risk else samples
        for members in networks_among(samples, families).values():
            yield members, Network([samples[group] for group in members], of_risk or self._zoning.on_risk)

    def solve(self, samples: Sequence[Sample], wanted: Array, lending: Array) -> list[Cutoffs]:
        """The samples rise with disease. Only `wanted` groups get cutoffs, and only those `lending` borrow."""
        rule, zoning = self._zoning.rule, self._zoning
        of_marker = _classes(self.networks(samples, lending)) if zoning.borrow else {}
        of_risk = _classes(self.networks(samples, lending, of_risk=True)) if of_marker and "risk" in rule.needs else {}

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
        pair = np.array([plain.rule_out, plain.rule_in])
        with serial_blas():
            lookup = varying_cutoffs(sample, self.covariates.axes, rates, pair, self._zoning.on_risk)
        if lookup is None:
            return plain.flagged("not_varied")
        return replace(plain, lookup=lookup, flags=tuple(flag for flag in plain.flags if flag != "single_cutoff"))


def lending(table: Table, opposed: Array) -> Array:
    """Which groups may borrow and lend: not those that point the other way, or that cannot be corrected."""
    if table.history.scoring:
        opposed = opposed | opposed_in(table, "fit_flags")
    return ~opposed & ~table.uncorrectable


def opposed_in(table: Table, flags: str) -> Array:
    return table.groups.count(table.marked(flags, "opposite_direction")) == table.groups.sizes


def _classes(networks: Iterator[tuple[list[int], Network]]) -> dict[int, Callable[[], tuple[Ranked, Ranked]]]:
    """For each group that borrows, its cases and controls, which are made when they are needed."""
    return {group: partial(own.classes, site) for members, own in networks for site, group in enumerate(members)}
