"""Fitting the two stages to every group of a table."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import polars as pl

from twocutoff_polars import _flags
from twocutoff_polars._errors import DataError, listing
from twocutoff_polars._frame.lazy import frame_of
from twocutoff_polars._frame.quality import codes_by_group, data_flags
from twocutoff_polars._frame.table import Table
from twocutoff_polars._frame.zones import DIRECTIONS
from twocutoff_polars._numeric.backend import Array, spread, threads_for, to_host
from twocutoff_polars._numeric.draws import draw_test
from twocutoff_polars._numeric.fitting import GroupFit
from twocutoff_polars._numeric.options import FitOptions
from twocutoff_polars._numeric.parallel import Workers, fit_groups, placed
from twocutoff_polars._numeric.roc import Auc, auc_of
from twocutoff_polars._numeric.sample import CASE, CONTROL, Sample
from twocutoff_polars._steps.direction import decide, direction_column
from twocutoff_polars._steps.people import assign

SPLITS = pl.Enum(["train", "test"])
SCORE_SCHEMA: dict[str, Any] = {
    "p_disease": pl.Float64,
    "adjusted_risk": pl.Float64,
    "direction": DIRECTIONS,
    "fit_flags": pl.String,
}


@dataclass(frozen=True)
class Scores:
    """What a model says of a table's rows, and of its groups."""

    p_disease: Array
    risk: Array
    signs: Sequence[int]
    flags: Sequence[Sequence[str]]

    def columns(self, table: Table) -> pl.DataFrame:
        return frame_of(
            {
                "p_disease": pl.Series(self.p_disease, nan_to_null=True),
                "adjusted_risk": pl.Series(self.risk, nan_to_null=True),
                "direction": direction_column(table.groups, self.signs),
                "fit_flags": table.groups.spread([_flags.joined(own) for own in self.flags], pl.String),
            }
        )


def oriented(sample: Sample, sign: int) -> Sample:
    return sample if sign > 0 else replace(sample, marker=-sample.marker)


class Fitting:
    """A table's groups, ready to be fitted."""

    def __init__(self, table: Table, workers: Workers) -> None:
        self.table, self.workers, self.options = table, workers, FitOptions(**table.roles.options)
        self.groups = table.groups  # first, since it refuses too many groups
        self.sample = table.sample()
        self.measured = ~np.isnan(table.marker)

    @cached_property
    def test(self) -> Array | None:
        options = self.options
        if not options.validate:
            return None

        def draw(outcome: Array, person: Array | None) -> Array:
            return draw_test(outcome, person, options.test_size, options.seed)

        return assign(self.table, self.sample, self.table.roles.by, draw).astype(bool)

    @cached_property
    def rows(self) -> list[Array]:
        return [self.groups.rows(group, self.measured) for group in range(len(self.groups))]

    @cached_property
    def samples(self) -> list[Sample]:
        sample = self.restricted(self.sample, None if self.test is None else ~self.test)
        return placed([sample.take(rows) for rows in self.rows], self.options, self.workers)

    @cached_property
    def aucs(self) -> list[Auc]:
        def of_sample(sample: Sample) -> Auc:
            try:
                return auc_of(*sample.classes())
            except MemoryError:  # on the GPU; the fit meets the same shortage, and says so
                return auc_of(*sample.apply(to_host).classes())

        return spread(of_sample, self.samples, threads_for(self.table.height) if self.groups.are_large else 1)

    def restricted(self, sample: Sample, train: Array | None) -> Sample:
        """The sample, trained only on `train`, and only on complete rows if that was asked for."""
        if self.options.complete_cases:
            train = sample.complete() if train is None else train & sample.complete()
        return replace(sample, train=train)

    def fit(self, samples: Sequence[Sample], advance: Callable[[int], object], keep: bool = False) -> list[GroupFit]:
        """Fit samples whose markers rise with disease."""
        return fit_groups(samples, self.options, self.workers, keep, advance)

    def gathered(self, fits: Sequence[GroupFit]) -> tuple[Array, Array]:
        """The groups' `p_disease` and risk, on the table's rows."""
        if len(fits) == 1 and fits[0].risk is not None and len(fits[0].risk) == self.table.height:
            p_disease, risk = fits[0].p_disease, fits[0].risk
        else:
            p_disease, risk = np.full((2, self.table.height), np.nan)
            for rows, fit in zip(self.rows, fits, strict=True):
                if fit.risk is not None:
                    p_disease[rows], risk[rows] = fit.p_disease, fit.risk
        return p_disease, self.of_complete_rows(risk)

    def of_complete_rows(self, risk: Array) -> Array:
        """A model that saw only complete rows gives no risk for the others."""
        return np.where(self.sample.complete(), risk, np.nan) if self.options.complete_cases else risk

    def run(self, keep: bool = False, decided: Mapping[str | None, int] | None = None) -> tuple[Scores, list[GroupFit]]:
        """Fit every group. `decided` gives the directions, where this table is only a part of the data."""
        table, groups = self.table, self.groups
        decided = decide(table.roles, groups.biomarkers, self.aucs) if decided is None else decided
        signs = [decided[name] for name in groups.biomarkers]
        with self.workers.bar(len(groups), "group") as advance:
            fits = self.fit([oriented(s, sign) for s, sign in zip(self.samples, signs, strict=True)], advance, keep)
        flags = data_flags(groups, table.confounders, codes_by_group(table, groups, table.confounders))
        for own, fit, auc, sign in zip(flags, fits, self.aucs, signs, strict=True):
            own += [*fit.flags, *["opposite_direction"] * (fit.risk is not None and auc.opposes(sign))]
        return Scores(*self.gathered(fits), signs, flags), fits

    def columns(self, scores: Scores) -> pl.DataFrame:
        columns = scores.columns(self.table)
        if self.test is None:
            return columns
        return columns.hstack([pl.Series("split", self.test.astype(np.uint8)).cat.to(SPLITS)])


def nothing_usable(table: Table, flags: Sequence[Sequence[str]]) -> DataError:
    """The error for a table in which no group gave a result."""
    if not len(table.groups):
        return DataError("The frame has no rows.")
    reasons = []
    for group, own in enumerate(flags[:3]):
        outcome = table.outcome[table.groups.rows(group, ~np.isnan(table.score))]
        counts = f"{(outcome == CASE).sum():,} cases and {(outcome == CONTROL).sum():,} controls"
        reasons.append(f"{table.groups.name(group)} has {counts} with a value ({_flags.joined(own)})")
    return DataError(
        f"No group can be used: {listing(reasons)}. A model needs five cases, five controls and a biomarker that "
        f"varies. Check the outcome {table.roles.outcome!r} and positive=, or pool the groups with by=[]."
    )
