"""Deriving a frame's cutoffs again, model included, from other choices of its rows."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice

import numpy as np

from twocutoff_polars._frame.arguments import reads
from twocutoff_polars._frame.lazy import Frame
from twocutoff_polars._frame.roles import Roles
from twocutoff_polars._frame.table import Table
from twocutoff_polars._numeric.backend import Array, serial_blas
from twocutoff_polars._numeric.parallel import Workers
from twocutoff_polars._numeric.rules import RULES, Cutoffs, Empirical, derive
from twocutoff_polars._numeric.sample import Sample
from twocutoff_polars._steps.cutoffs import barred_rows
from twocutoff_polars._steps.scoring import Fitting, oriented

_ROWS_AT_ONCE = 1_000_000


def needs_model(roles: Roles) -> bool:
    """Whether the cutoffs depend on a model that was fitted to these rows."""
    return roles.fit is not None and (roles.method in ("percentile", "sensspec") or roles.on_risk)


def replay_reads(frame: Frame, roles: Roles) -> list[str]:
    ours = [name for name in ("fit_direction", "fit_flags", "cutoff_rows") if name in roles.made]
    names = reads(frame, roles, "marker", "outcome", maybe=[roles.risk, roles.subject, *roles.source_columns, *ours])
    if needs_model(roles):
        assert roles.fit is not None
        names += reads(frame, roles.fit, "outcome", "confounders", maybe=[roles.fit.subject])
    return list(dict.fromkeys(names))


@dataclass(frozen=True)
class Choice:
    """Some of a table's rows, by how many copies of each there are. Only `train` rows shape the result."""

    copies: Array
    train: Array
    resampled: bool = False


@dataclass(frozen=True)
class Rerun:
    cutoffs: list[Cutoffs]  # for each group
    p_disease: Array  # for each row, as is `risk`; of a row's copies, the last counts
    risk: Array


class Replay:
    """The direction is never decided again: it stays what it was for the whole frame."""

    def __init__(self, table: Table, workers: Workers) -> None:
        roles = table.roles
        self.table, self.rule = table, RULES[str(roles.method)](**roles.options)
        self.signs = table.signs("direction")
        self.barred = barred_rows(table)
        self.usable = ~np.isnan(table.marker) & table.train & ~self.barred
        self._workers = workers

    @cached_property
    def fitting(self) -> Fitting | None:
        roles = self.table.roles
        if roles.fit is None or not needs_model(roles):
            return None
        return Fitting(Table(self.table.rows, replace(roles.fit, made=roles.made)), self._workers)

    @property
    def sample(self) -> Sample:
        """The rows, with all that the result depends on."""
        confounded = self.fitting.sample if self.fitting else Sample(self.table.marker, self.table.outcome)
        return replace(confounded, outcome=self.table.outcome, subject=self.table.subject)

    def run(self, choices: Iterator[Choice], advance: Callable[[int], object]) -> Iterator[Rerun]:
        while batch := list(islice(choices, max(1, _ROWS_AT_ONCE // max(self.table.height, 1)))):
            for choice, (p_disease, risk) in zip(batch, self._scores(batch), strict=True):
                with serial_blas():
                    cutoffs = [self._derive(group, choice, risk) for group in range(len(self.table.groups))]
                advance(1)
                yield Rerun(cutoffs, p_disease, risk)

    def _derive(self, group: int, choice: Choice, risk: Array) -> Cutoffs:
        table = self.table
        score = risk if table.roles.on_risk else table.marker
        rows = table.groups.row_numbers(group)
        rows = rows[choice.train[rows] & self.usable[rows] & ~np.isnan(score[rows])]
        rows = np.repeat(rows, choice.copies[rows])
        sample = oriented(Sample(score, table.outcome, subject=table.subject).take(rows), self.signs[group])
        return derive(self.rule, sample, None if isinstance(self.rule, Empirical) else risk[rows])

    def _scores(self, choices: Sequence[Choice]) -> list[tuple[Array, Array]]:
        fitting = self.fitting
        if fitting is None:
            return [(self.table.floats(None), self.table.risk)] * len(choices)
        originals = [fitting.groups.row_numbers(group, fitting.measured) for group in range(len(fitting.groups))]
        signs = fitting.table.signs(self.table.roles.model_direction)
        samples, places = [], []
        for choice in choices:
            for own, sign in zip(originals, signs, strict=True):
                sample = oriented(fitting.sample.take(own), sign)
                if choice.resampled and sample.subject is None:  # the copies of a row stay in one fold
                    sample = replace(sample, subject=np.argsort(sample.order()))
                picks = np.repeat(np.arange(len(own)), choice.copies[own])
                samples.append(fitting.restricted(sample.take(picks), choice.train[own[picks]]))
                places.append(own[picks])
        fits = iter(zip(fitting.fit(samples, lambda done: None), places, strict=True))
        scores = []
        for _ in choices:
            p_disease, risk = np.full((2, self.table.height), np.nan)
            for fit, rows in islice(fits, len(originals)):
                if fit.risk is not None:
                    p_disease[rows], risk[rows] = fit.p_disease, fit.risk
            scores.append((p_disease, fitting.of_complete_rows(risk)))
        return scores
