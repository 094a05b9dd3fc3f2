"""Deriving a frame's cutoffs again, model included, from other choices of its rows."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice

import numpy as np

from twocutoff_polars._frame.checks import check_risk
from twocutoff_polars._frame.direction import barred_rows, model_column
from twocutoff_polars._frame.history import History
from twocutoff_polars._frame.table import Table
from twocutoff_polars._frame.zones import zone_rule
from twocutoff_polars._model.fitting import Fitting, gathered
from twocutoff_polars._pooling.class_model import PooledClasses
from twocutoff_polars._rules.base import Cutoffs
from twocutoff_polars._runtime.arrays import Array, Floats, Integers, Mask
from twocutoff_polars._runtime.workers import Workers
from twocutoff_polars._stats.resampling import resample_counts
from twocutoff_polars._stats.sample import Sample, Samples
from twocutoff_polars._steps.cutoff_step import SecondTest, cutoff_values, lookups_of
from twocutoff_polars._steps.derivation import Solver, lending, opposed_in

_ROWS_AT_ONCE = 1_000_000


def refits_model(history: History) -> bool:
    """Whether the cutoffs depend on a model that was fitted to these rows."""
    return history.fit_options is not None and history.zoning is not None and history.zoning.uses_risk


@dataclass(frozen=True)
class Choice:
    """Some of a table's rows, by how many copies of each there are. Only `train` rows shape the result."""

    copies: Integers
    train: Mask
    resampled: bool = False


@dataclass(frozen=True)
class Rerun:
    choice: Choice
    cutoffs: Cutoffs
    p_disease: Floats  # for each row, as is `risk`; of a row's copies, the last counts
    risk: Floats


class Rederivation:
    """The direction is never decided again: it stays what it was for the whole frame."""

    def __init__(self, table: Table, workers: Workers, refit: bool = True) -> None:
        """Without `refit`, the rows keep their risk."""
        assert table.history.zoning is not None
        self.table, self.zoning, self.workers = table, table.history.zoning, workers
        self.signs, self._refit = table.signs(), refit
        self._by_group = table.groups.ordered(np.arange(table.height))
        self.usable = ~np.isnan(table.marker) & table.train & table.counted & ~barred_rows(table)

    @cached_property
    def intact(self) -> Mask:
        """Which groups still have all the rows that set their cutoffs."""
        table = self.table
        return np.asarray(table.groups.count(self.usable & ~np.isnan(table.score)) == table.common("cutoff_rows"))

    @cached_property
    def solver(self) -> Solver:
        table = self.table
        second = SecondTest(table, table.signs("second_direction")) if table.roles.second else None
        return Solver(table, self.zoning, second)

    @cached_property
    def lending(self) -> Mask:
        return lending(self.table, opposed_in(self.table, "cutoff_flags"))

    def pools(self) -> Iterator[tuple[list[int], PooledClasses]]:
        """Those that gave the frame's cutoffs, if these are still the same rows."""
        samples = self.table.samples(self.solver.sample(self.table.score), self.usable)
        return self.solver.pools(samples.oriented(self.signs), self.lending)

    @cached_property
    def fitting(self) -> Fitting | None:
        table, scoring = self.table, self.table.history.scoring
        if not (self._refit and scoring and scoring.options and self.zoning.uses_risk):
            return None
        check_risk(table, refit=True)
        table.named(str(scoring.roles.outcome))  # a refit cannot do without it
        return Fitting(Table(table.rows, scoring.roles, table.history), scoring.options, self.workers)

    @property
    def sample(self) -> Sample:
        """The rows, with all that the result depends on."""
        table = self.table
        own = Sample(table.marker, table.outcome, subject=table.subject, weight=table.weight)
        return own if self.fitting is None else replace(self.fitting.sample, outcome=own.outcome, subject=own.subject)

    def resamples(self, seed: int) -> Iterator[Choice]:
        """Endless bootstrap resamples. Each group is drawn on its own, within its cases, controls and the rest."""
        table, sample = self.table, self.sample
        model_keys = self.fitting.table.roles.by if self.fitting else ()
        cells, streams = table.grouped(dict.fromkeys((*table.roles.by, *model_keys))), []
        for cell in range(len(cells)):
            if len(rows := cells.row_numbers(cell, self.usable)):
                rows = rows[sample.take(rows).oriented(self.signs[table.groups.ids[rows[0]]]).order()]
                streams.append((rows, resample_counts(sample.take(rows), seed)))
        while True:
            copies = np.zeros(table.height, np.intp)
            for rows, stream in streams:
                copies[rows] = next(stream)
            yield Choice(copies, table.train, resampled=True)

    def as_derived(self) -> Cutoffs:
        """From all rows, with the risk that they have."""
        table = self.table
        risk = table.risk if self.zoning.uses_risk else np.full(table.height, np.nan)
        return self._derive(Choice(np.ones(table.height, np.intp), table.train), risk)

    def run(self, choices: Iterator[Choice], advance: Callable[[int], object]) -> Iterator[Rerun]:
        while batch := list(islice(choices, max(1, _ROWS_AT_ONCE // max(self.table.height, 1)))):
            for choice, (p_disease, risk) in zip(batch, self._scores(batch), strict=True):
                cutoffs = self._derive(choice, risk)
                advance(1)
                yield Rerun(choice, cutoffs, p_disease, risk)

    def on_rows(self, rerun: Rerun, rows: Mask | None = None) -> dict[str, Floats]:
        """The rerun's `c_L`, `c_H` and the rule's own columns for each row. Only `rows` need be right."""
        groups, of_groups = self.table.groups, cutoff_values(self.zoning.rule, rerun.cutoffs, self.signs)
        of_groups |= self.solver.second.cutoff_values(rerun.cutoffs) if self.solver.second else {}
        values = {name: groups.on_rows(own, np.nan) for name, own in of_groups.items()}
        if covariates := self.solver.covariates:
            plain = np.column_stack([of_groups["c_L"], of_groups["c_H"]])
            values["c_L"], values["c_H"] = covariates.pairs(
                groups, lookups_of(rerun.cutoffs, self.signs), plain, rows
            ).T
        return values

    def first_zones(self, cutoffs: Mapping[str, Floats], risk: Floats) -> Integers:
        """Given each row's cutoffs, as `on_rows` has them."""
        score, signs = risk if self.zoning.on_risk else self.table.marker, self.table.groups.on_rows(self.signs, 0)
        return zone_rule(score, cutoffs["c_L"], cutoffs["c_H"], signs, self.zoning.rule.boundary)

    def zones(self, cutoffs: Mapping[str, Floats], risk: Floats) -> Integers:
        zone, second = self.first_zones(cutoffs, risk), self.solver.second
        return second.final_zones(zone, cutoffs, self.zoning.rule.boundary) if second else zone

    def _derive(self, choice: Choice, risk: Floats) -> Cutoffs:
        table = self.table
        sample = self.solver.sample(risk if self.zoning.on_risk else table.marker, risk)
        copies = choice.copies * (choice.train & self.usable & ~np.isnan(sample.marker))
        rows, starts = self._by_group
        copies = copies.take(rows)
        picks, sizes = rows.repeat(copies), np.add.reduceat(copies, starts, dtype=np.intp)
        samples = Samples.of(sample.take(picks), sizes).oriented(self.signs)
        everyone = np.ones(len(samples), bool)
        return self.solver.solve(samples, everyone, self.lending if self.zoning.borrow else everyone)

    def _scores(self, choices: Sequence[Choice]) -> list[tuple[Array, Array]]:
        fitting, height = self.fitting, self.table.height
        if fitting is None:
            nothing = np.full(height, np.nan)
            return [(nothing, self.table.risk if self.zoning.uses_risk else nothing)] * len(choices)
        originals = [fitting.groups.row_numbers(group, fitting.measured) for group in range(len(fitting.groups))]
        signs = fitting.table.signs(model_column(self.table))
        samples, places = [], []
        for choice in choices:
            for own, sign in zip(originals, signs, strict=True):
                sample = replace(fitting.sample.take(own).oriented(sign), resampled=choice.resampled)
                if choice.resampled and sample.subject is None:  # the copies of a row stay in one fold
                    sample = replace(sample, subject=np.argsort(sample.order()), copied=True)
                picks = np.repeat(np.arange(len(own)), choice.copies[own])
                samples.append(fitting.restricted(sample.take(picks), choice.train[own[picks]]))
                places.append(own[picks])
        fits, scores = fitting.fit(samples, opposed_in(fitting.table, "fit_flags").tolist(), lambda done: None), []
        for number in range(len(choices)):
            own_groups = slice(number * len(originals), (number + 1) * len(originals))
            p_disease, risk = gathered(fits[own_groups], places[own_groups], height)
            scores.append((p_disease, fitting.of_complete_rows(risk)))
        return scores
