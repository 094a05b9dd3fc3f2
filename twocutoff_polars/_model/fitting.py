"""Fitting the two stages to every group of a table, and holding people out of a fit."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import polars as pl

from twocutoff_polars import _flags
from twocutoff_polars._errors import DataError, listing
from twocutoff_polars._frame.confounders import Confounder
from twocutoff_polars._frame.direction import Evidence, decide, direction_column, doubtful
from twocutoff_polars._frame.history import CHECKSUM_COLUMN, History
from twocutoff_polars._frame.quality import data_flags
from twocutoff_polars._frame.stacking import source_rows
from twocutoff_polars._frame.table import Table
from twocutoff_polars._frame.verification import stabilised
from twocutoff_polars._frame.zones import DIRECTIONS, SPLITS
from twocutoff_polars._risk.options import FitOptions
from twocutoff_polars._risk.shared_model import fit_borrowing
from twocutoff_polars._risk.stages import GroupFit, fit_batch
from twocutoff_polars._runtime.arrays import Array, Floats, Integers, Mask
from twocutoff_polars._runtime.scheduler import run_groups
from twocutoff_polars._runtime.workers import Workers
from twocutoff_polars._stats.resampling import draw_test
from twocutoff_polars._stats.sample import CASE, CONTROL, Sample, row_hash

type Decided = tuple[Array, Sequence[bool]]  # each group's sign, and whether it is in doubt


def score_schema(options: FitOptions | None = None) -> dict[str, Any]:
    """Of a fit with these options, or else of a prediction."""
    scores: dict[str, Any] = {
        "p_disease": pl.Float64,
        "adjusted_risk": pl.Float64,
        "direction": DIRECTIONS.dtype,
        "fit_flags": pl.String,
    }
    if options:
        scores |= {"fit_rounds": pl.Int16} | ({"split": SPLITS.dtype} if options.validate else {})
    return scores | {CHECKSUM_COLUMN: pl.Int64}


@dataclass(frozen=True)
class Scores:
    """What a model says of a table's rows, and of its groups."""

    p_disease: Floats
    risk: Floats
    signs: Integers
    flags: Sequence[Sequence[str]]
    test: Mask | None = None
    rounds: Sequence[int | None] | None = None  # of boosting, if the model was fitted to these rows

    def columns(self, table: Table, after: History) -> dict[str, pl.Series]:
        train = np.ones(table.height, bool) if self.test is None else ~self.test
        columns = {
            "p_disease": pl.Series(self.p_disease, nan_to_null=True),
            "adjusted_risk": pl.Series(self.risk, nan_to_null=True),
            "direction": direction_column(table.groups, self.signs),
            "fit_flags": table.groups.flag_column(self.flags),
            CHECKSUM_COLUMN: table.checksum_for(after, self.signs, train, self.risk),
        }
        if self.rounds is not None:
            columns["fit_rounds"] = table.groups.broadcast(self.rounds, pl.Int16)
        if self.test is not None:
            columns["split"] = SPLITS.column(self.test)
        return columns


def with_confounders(sample: Sample, confounders: Sequence[Confounder]) -> Sample:
    values = tuple(confounder.values for confounder in confounders)
    return replace(sample, confounders=values, categorical=tuple(c.levels is not None for c in confounders))


class Fitting:
    """A table's groups, ready to be fitted."""

    def __init__(self, table: Table, options: FitOptions, workers: Workers) -> None:
        self.table, self.options, self.workers = table, options, workers
        self.groups = table.groups  # first, since it refuses too many groups
        p_verified = stabilised(table, table.correction) if table.correction else None
        sample = Sample(table.marker, table.outcome, subject=table.subject, weight=table.weight, p_verified=p_verified)
        self.sample = with_confounders(sample, table.confounders)
        self.measured = ~np.isnan(table.marker)

    @cached_property
    def test(self) -> Mask | None:
        """Which rows are held out, if any are."""
        if not self.options.validate:
            return None
        draw = partial(draw_test, share=self.options.test_size, seed=self.options.seed)
        return assign(self.table, self.sample, self.table.roles.by, draw).astype(bool)

    @cached_property
    def training(self) -> Sample:
        return self.restricted(self.sample, None if self.test is None else ~self.test)

    def evidence(self) -> Evidence:
        sample, train = self.table.plain_sample(self.table.marker), self.training.train
        return Evidence(self.table.samples(sample, True if train is None else train))

    def restricted(self, sample: Sample, train: Mask | None) -> Sample:
        """The sample, trained only on `train`, and only on complete rows if that was asked for."""
        if self.options.complete_cases:
            train = sample.complete() if train is None else train & sample.complete()
        if sample.weight is not None and not sample.weight.all():
            train = (sample.weight > 0) & (True if train is None else train)
        return replace(sample, train=train)

    def of_complete_rows(self, risk: Floats) -> Floats:
        """A model that saw only complete rows gives no risk for the others."""
        return np.where(self.sample.complete(), risk, np.nan) if self.options.complete_cases else risk

    def fit(
        self, samples: Sequence[Sample], opposed: Sequence[bool], advance: Callable[[int], object], keep: bool = False
    ) -> list[GroupFit]:
        """Fit one or more rounds of a sample for each group. Their markers rise with disease, but for the `opposed`."""
        if not self.options.borrow:
            return self._fit_each(samples, keep, advance)
        names = self.groups.biomarkers
        places = (divmod(place, len(names)) for place in range(len(samples)))
        families = [None if opposed[group] else (turn, names[group]) for turn, group in places]
        fits = fit_borrowing(samples, families, partial(self._fit_each, advance=lambda _: advance(0)), keep)
        advance(len(samples))
        return fits

    def _fit_each(self, samples: Sequence[Sample], keep: bool, advance: Callable[[int], object]) -> list[GroupFit]:
        job = partial(fit_batch, options=self.options, keep=keep)
        return run_groups(job, samples, self.options.device, self.workers, advance)

    def run(self, keep: bool = False, decided: Decided | None = None) -> tuple[Scores, list[GroupFit]]:
        """Fit every group. The directions are already `decided` where this table is only a part of the data."""
        table, groups, evidence = self.table, self.groups, self.evidence()
        if decided is None:
            decided = decide(table, evidence), doubtful(table.roles, groups.biomarkers, evidence.wilcoxons).tolist()
        signs, doubts = decided
        rows = [groups.rows(group, self.measured) for group in range(len(groups))]
        samples = [self.training.take(own).oriented(sign) for own, sign in zip(rows, signs, strict=True)]
        opposed = evidence.opposed(signs, groups.biomarkers if self.options.borrow else None).tolist()
        with self.workers.bar(len(groups), "group") as advance:
            fits = self.fit(samples, opposed, advance, keep)
        if repeated := [group for group, fit in enumerate(fits) if "visits_ignored" in fit.flags]:
            raise DataError(
                f"At {groups.name(repeated[0])}, the same people seem to have several rows, and the trees have learnt "
                "them by heart. Pass subject=, the column that identifies a person. If each row is another person, "
                "pass a column that numbers the rows."
            )
        flags = data_flags(table, groups, table.confounders)
        for own, fit, against, doubt in zip(flags, fits, opposed, doubts, strict=True):
            fitted = fit.risk is not None
            own += [fit.setback.flag, *fit.flags] if fit.setback else fit.flags
            own += _flags.raised(opposite_direction=against and (fitted or self.options.borrow))
            own += _flags.raised(uncertain_direction=doubt and fitted)
        p_disease, risk = gathered(fits, rows, table.height)
        rounds = [fit.rounds for fit in fits]
        return Scores(p_disease, self.of_complete_rows(risk), signs, flags, self.test, rounds), fits


def gathered(fits: Sequence[GroupFit], rows: Sequence[Integers | slice], height: int) -> tuple[Floats, Floats]:
    """The groups' `p_disease` and risk, on the table's rows."""
    p_disease, risk = np.full((2, height), np.nan)
    for own, fit in zip(rows, fits, strict=True):
        if fit.risk is not None:
            p_disease[own], risk[own] = fit.p_disease, fit.risk
    return p_disease, risk


def nothing_usable(table: Table, values: Array, flags: Sequence[Sequence[str]]) -> DataError:
    """The error for a table in which no group gave a result."""
    if not len(table.groups):
        return DataError("The frame has no rows.")
    if not table.train.any():
        return DataError("The frame has only test rows, and cutoffs come from the train rows. Filter it afterwards.")
    if table.uncorrectable.all():
        gaps = " ".join(table.gap_notes())
        return DataError(f"The selection cannot be corrected. {gaps} {_flags.FLAGS['unverified_range'].advice}")
    reasons = []
    for group, own in enumerate(flags[:3]):
        outcome = table.outcome[table.groups.rows(group, ~np.isnan(values) & table.counted)]
        counts = f"{(outcome == CASE).sum():,} cases and {(outcome == CONTROL).sum():,} controls"
        reasons.append(f"{table.groups.name(group)} has {counts} with a value ({_flags.joined(own)})")
    return DataError(
        f"No group can be used: {listing(reasons)}. A model needs five cases, five controls and a biomarker that "
        f"varies. Check the outcome {table.roles.outcome!r} and positive=, or pool the groups with by=[]."
    )


def assign(table: Table, sample: Sample, by: Iterable[str], draw: Callable[[Sample], Array]) -> Integers:
    """`draw` for each site's rows, so that a person's rows agree across visits and biomarkers.

    The people come in an order that depends on neither the rows' order nor a marker's unit or direction.
    """
    person = table.subject
    if person is None and table.roles.stacked:
        person = np.unique(source_rows(table), return_inverse=True)[1]
    measured = ~np.isnan(sample.marker)
    if person is not None:
        measured = (np.bincount(person, measured) > 0)[person]
    marks = _rank_hashes(table, sample.marker, by) if table.subject is None else None
    sites = table.grouped(by, biomarker=person is None)
    people = Sample(sample.marker, sample.outcome, subject=person)
    assigned = np.zeros(table.height, np.int16)
    for site in range(len(sites)):
        rows = sites.row_numbers(site, measured)
        if marks is None:
            assert person is not None
            rows = rows[np.argsort(person[rows])]
        else:
            own = marks[rows]
            if person is not None:
                _, unit = np.unique(person[rows], return_inverse=True)
                own = np.zeros(len(rows), np.uint64)
                np.add.at(own, unit, marks[rows])
                own = own[unit]
            rows = rows[np.lexsort((own, sample.take(rows).digest()))]
        assigned[rows] = draw(people.take(rows))
    return assigned


def _rank_hashes(table: Table, marker: Floats, by: Iterable[str]) -> Integers:
    """A hash of each value's rank in its group, counted from the end that is nearer to zero."""
    groups, marks = table.grouped(by), np.zeros(table.height, np.uint64)
    measured = ~np.isnan(marker)
    places = {name: place for place, name in enumerate(table.roles.markers) if table.roles.stacked}
    for group, name in enumerate(groups.biomarkers):
        rows = groups.rows(group, measured)
        values, rank = np.unique(marker[rows], return_inverse=True)
        if len(values):
            rank = rank if values[0] + values[-1] >= 0 else len(values) - 1 - rank
            which = places.get(str(name), 0)
            marks[rows] = row_hash([np.full(len(rank), which + 1), rank, rank])
    return marks
