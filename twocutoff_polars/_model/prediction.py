"""Applying a stored model to other rows, and tabulating what it has learned."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import compress
from typing import NamedTuple

import numpy as np
import polars as pl

from twocutoff_polars import _flags
from twocutoff_polars._errors import TwoCutoffError
from twocutoff_polars._frame.confounders import Confounder, as_categories, as_numbers
from twocutoff_polars._frame.direction import SIGNS
from twocutoff_polars._frame.groups import check_not_keys
from twocutoff_polars._frame.labels import same_names
from twocutoff_polars._frame.quality import data_flags
from twocutoff_polars._frame.study_range import StudyRange, far_from_study
from twocutoff_polars._frame.table import Table
from twocutoff_polars._model.file import Stored
from twocutoff_polars._model.fitting import Scores, with_confounders
from twocutoff_polars._risk.boosting import Forest
from twocutoff_polars._risk.explanation import contributions, effects
from twocutoff_polars._risk.scorer import Scorer
from twocutoff_polars._runtime.arrays import Array, Floats, Integers, Mask
from twocutoff_polars._runtime.device import Processor
from twocutoff_polars._runtime.threads import cores, map_on_threads, serial_blas
from twocutoff_polars._stats.sample import Sample


class _Job(NamedTuple):
    scorer: Scorer
    sign: int
    rows: Integers | slice


class Crossings(NamedTuple):
    low: Floats
    high: Floats
    group_flags: list[list[str]]
    row_flags: dict[str, Array]


class Predictor:
    """A group's trees are loaded when its rows first turn up."""

    def __init__(self, stored: Stored) -> None:
        self._stored = stored
        self._threads = max(1, cores() // len(stored.scorers))  # for each group; the other cores go to other groups
        self._forests: dict[tuple[bytes, ...], Forest] = {}
        self._newcomers = {stored.summary["biomarker"][place]: place for place in stored.newcomers}

    def scores(self, table: Table) -> Scores:
        confounders = self._confounders(table)
        sample, flags = _without_outcome(table, confounders), self._flags(table, confounders)
        far = far_from_study(table, self._study_ranges(table))
        for own, of_rows, is_far in zip(flags, data_flags(table, table.groups, confounders), far, strict=True):
            own += of_rows + _flags.raised(far_from_study=is_far)
        p_disease, risk = np.full((2, table.height), np.nan)

        def score(job: _Job) -> None:
            own = sample.take(job.rows).oriented(job.sign)
            p_disease[job.rows], risk[job.rows] = job.scorer.score(own, Processor(np, self._threads))

        with serial_blas():
            map_on_threads(score, list(self._jobs(table, ~np.isnan(table.marker))), cores() // self._threads)
        if self._stored.options.complete_cases:
            risk[~sample.complete()] = np.nan
        return Scores(p_disease, risk, self.signs(table), flags)

    def contributions(self, table: Table) -> Floats:
        """For each row that has a risk: the baseline, the marker's contribution, and each confounder's."""
        sample = _without_outcome(table, self._confounders(table))
        parts = np.full((table.height, len(sample.confounders) + 2), np.nan)

        def explain(job: _Job) -> None:
            parts[job.rows] = contributions(job.scorer, sample.take(job.rows).oriented(job.sign), Processor())

        with serial_blas():
            map_on_threads(explain, list(self._jobs(table, ~np.isnan(table.risk))), cores() // self._threads)
        return parts

    def crossings(self, table: Table, low_risk: float, high_risk: float) -> Crossings:
        """The marker values between which each profile's risk passes the thresholds."""
        confounders = self._confounders(table)
        sample, cutoffs = _without_outcome(table, confounders), np.full((2, table.height), np.nan)
        incomplete = ~sample.complete() & self._stored.options.complete_cases
        outside = np.zeros(table.height, bool)
        for scorer, sign, rows in self._jobs(table, ~incomplete):
            profiles = sample.take(rows)
            rule_out = scorer.crossing(profiles, low_risk, Processor())[1]
            rule_in = scorer.crossing(profiles, high_risk, Processor())[0]
            cutoffs[:, rows] = (sign * np.array([rule_out, np.maximum(rule_in, rule_out)]))[::sign]
            outside[rows] = scorer.is_outside(profiles)
        of_rows = {"unreachable": np.isinf(cutoffs).any(axis=0), "incomplete": incomplete, "outside_data": outside}
        return Crossings(cutoffs[0], cutoffs[1], self._flags(table, confounders), of_rows)

    def signs(self, table: Table) -> Integers:
        ways = dict(self._stored.summary.select("biomarker", "direction").iter_rows())
        return np.array([SIGNS[ways.get(name, "auto")] for name in self._names(table)], np.int8)

    def _confounders(self, table: Table) -> list[Confounder]:
        """Read as they were in training, whatever they look like here."""
        return [
            as_numbers(table.named(name), table.where) if levels is None else as_categories(table.named(name), levels)
            for name, levels in zip(table.roles.confounders, self._stored.levels, strict=True)
        ]

    def _flags(self, table: Table, confounders: Sequence[Confounder]) -> list[list[str]]:
        texts = self._stored.summary["flags"].to_list()
        flags = [
            _flags.about(_flags.split(texts[place]), "fit", "model", "result")
            if place is not None
            else ["averaged_over_sites" if name in self._newcomers else "unseen_group"]
            for place, name in zip(self._places(table), self._names(table), strict=True)
        ]
        scored = ~np.isnan(table.marker) if table.roles.marker else True
        for confounder in confounders:
            if confounder.levels is not None:
                for group in np.flatnonzero(table.groups.count(scored & (confounder.values == len(confounder.levels)))):
                    flags[group].append("unseen_level")
        return flags

    def _study_ranges(self, table: Table) -> list[StudyRange]:
        """An unseen site that gets a risk has the range of a typical site."""
        ranges, names = self._stored.study_ranges, self._stored.summary["biomarker"]
        typical = {name: StudyRange.typical(compress(ranges, names == name)) for name in self._newcomers}
        return [
            typical.get(name, StudyRange()) if place is None else ranges[place]
            for place, name in zip(self._places(table), self._names(table), strict=True)
        ]

    def _jobs(self, table: Table, wanted: Mask | None) -> Iterator[_Job]:
        """One for each of the table's groups that has a model."""
        groups = zip(self._places(table), self._names(table), self.signs(table).tolist(), strict=True)
        for group, (place, name, sign) in enumerate(groups):
            if scorer := self.scorer(place, name):
                yield _Job(scorer, sign, table.groups.rows(group, wanted))

    def _places(self, table: Table) -> list[int | None]:
        return table.groups.places_among(dict(zip(table.groups.keys, self._stored.keys, strict=True)))

    def _names(self, table: Table) -> list[str | None]:
        return same_names(table.groups.biomarkers, self._stored.summary["biomarker"].unique())

    def scorer(self, place: int | None, biomarker: str | None) -> Scorer | None:
        """With its trees: that of one of the model's groups, or else the biomarker's for unseen sites."""
        if place is not None:
            scorer = self._stored.scorers[place]
        elif (place := self._newcomers.get(biomarker)) is not None:
            scorer = self._stored.newcomers[place]
        if place is None or scorer is None:
            return None
        if (trees := self._stored.trees[place]) not in self._forests:
            self._forests[trees] = Forest.load(trees, scorer.forest.rounds, self._threads)
        return replace(scorer, forest=self._forests[trees])


def _without_outcome(table: Table, confounders: Sequence[Confounder]) -> Sample:
    """A prediction must not depend on it."""
    return with_confounders(Sample(table.marker, np.zeros(table.height, np.int8)), confounders)


_SCHEMA = {
    "column": pl.String,
    "importance": pl.Float64,
    "value": pl.Float64,
    "level": pl.String,
    "odds_ratio": pl.Float64,
}


def effects_table(stored: Stored, predictor: Predictor) -> pl.DataFrame:
    check_not_keys(_SCHEMA, [key.name for key in stored.keys])
    groups, rows = [], []
    for group, (biomarker, direction) in enumerate(stored.summary["biomarker", "direction"].rows()):
        if (scorer := predictor.scorer(group, biomarker)) is None:
            continue
        if not scorer.marginals:
            raise TwoCutoffError("A model of format 1 does not hold its columns' distributions. Fit it again.")
        with serial_blas():
            of_marker, *of_confounders = effects(scorer)
        sign = SIGNS[direction]
        points = zip((sign * of_marker.values)[::sign], np.exp(of_marker.log_odds)[::sign], strict=True)
        own: list[tuple[object, ...]] = [(biomarker, of_marker.importance, value, None, odds) for value, odds in points]
        for place, (name, effect) in enumerate(zip(stored.roles.confounders, of_confounders, strict=True)):
            labels, shown, codes = stored.levels[place], stored.shown_levels[place], scorer.levels[place]
            odds_at = zip(effect.values.tolist(), np.exp(effect.log_odds).tolist(), strict=True)
            if labels is None or shown is None or codes is None or not len(codes):
                own += [(name, effect.importance, _as_printed(value), None, odds) for value, odds in odds_at]
            else:
                odds_of = {labels[int(codes[int(value)])]: odds for value, odds in odds_at if value == value}
                own += [(name, effect.importance, None, level, odds_of[level]) for level in shown if level in odds_of]
        groups += [group] * len(own)
        rows += own
    return pl.DataFrame(stored.keys)[groups].hstack(pl.DataFrame(rows, _SCHEMA, orient="row"))


def _as_printed(value: float) -> float | None:
    """A confounder is held in single precision."""
    return float(str(np.float32(value))) if value == value else None
