"""The two sides of a comparison: which of their rows belong together, and the table of their differences."""

import zlib
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from twocutoff_polars._errors import DataError, OptionError, listing
from twocutoff_polars._frame.call import Call
from twocutoff_polars._frame.direction import signs_for_summary
from twocutoff_polars._frame.groups import tidy_key
from twocutoff_polars._frame.history import CHECKSUM_COLUMN, ROLES_COLUMN
from twocutoff_polars._frame.stacking import source_rows
from twocutoff_polars._frame.table import Table
from twocutoff_polars._runtime.arrays import Floats, Integers
from twocutoff_polars._runtime.workers import Workers
from twocutoff_polars._stats.contrasts import Contrast, Difference
from twocutoff_polars._stats.inference import holm, wald
from twocutoff_polars._stats.proportions import GRAY_SHARE, METRICS, SCALE, estimates, tabulate
from twocutoff_polars._stats.resampling import poisson_copies
from twocutoff_polars._stats.sample import Sample, row_hash
from twocutoff_polars._stats.values import tie_starts
from twocutoff_polars._steps.rederivation import Choice, Rederivation
from twocutoff_polars._summaries.common import (
    ZONE_COLUMNS,
    texts,
)

_RESAMPLES = 100  # which fix a standard error to within 7%; Student's t allows for that
SAME_ROWS = "Rules are compared on the same rows, in any order."


class Compared:
    """A table whose groups are compared, with each other or with another table's."""

    def __init__(self, table: Table, zones: bool, specimen: Integers | None = None, shared: bool = False) -> None:
        """Rows with the same `specimen`, here or in another table, are a pair.

        `shared` says that the sides have the same cutoffs, whose error then falls on both alike.
        """
        self.resampled = zones and not shared and table.history.derived_rule is not None and bool(table.train.any())
        self.table, self.specimen = table, specimen
        self._on_risk = table.history.on_risk or table.roles.marker is None
        values = table.score if table.roles.marker else table.risk
        self._sample = table.sample(values, "subject", *(["zone"] if zones else []))

    @cached_property
    def _signs(self) -> Integers:
        return np.ones(len(self.table.groups), np.int8) if self._on_risk else signs_for_summary(self.table)

    def side(self, group: int, rows: Integers) -> Side:
        return Side(self, group, rows[self.table.counted[rows]])

    def sample(self, side: Side, oriented: bool) -> Sample:
        sample = self._sample.take(side.rows).without_even_weights()
        return sample.oriented(self._signs[side.group]) if oriented else sample


def derivation_columns(call: Call[Any]) -> tuple[str | None, ...]:
    """What it takes to derive a frame's cutoffs again, besides the columns that any summary reads."""
    then = call.history.roles
    return then.outcome, then.subject, *then.confounders, *call.model_columns


class Side(NamedTuple):
    of: Compared
    group: int
    rows: Integers


class Comparison(NamedTuple):
    """The first side minus the second. Holm's adjustment runs over the comparisons of one `family`."""

    first: Side
    second: Side
    family: Hashable

    def contrast(self, oriented: bool = False) -> Contrast:
        first, second = (side.of.sample(side, oriented) for side in self[:2])
        return Contrast(first, second, paired=self.first.of.specimen is not None)


def paired(first: Side, second: Side, family: Hashable) -> Comparison:
    """Of the specimens that both sides have, each once."""
    assert first.of.specimen is not None
    assert second.of.specimen is not None
    own, other = first.of.specimen[first.rows], second.of.specimen[second.rows]
    if not np.array_equal(own, other):
        _, here, there = np.intersect1d(own, other, assume_unique=True, return_indices=True)
        first, second = first._replace(rows=first.rows[here]), second._replace(rows=second.rows[there])
    return Comparison(first, second, family)


def difference_columns(comparisons: Sequence[Comparison], metrics: Sequence[str], level: float) -> dict[str, Any]:
    """A row for each comparison and metric. The AUC may be among them.

    Where cutoffs were derived, a difference must pass two tests: with them fixed, and with their own sampling error.
    """

    def differences(comparison: Comparison) -> list[Difference]:
        contrast, found = comparison.contrast(oriented="auc" in metrics), {}
        if "auc" in metrics:
            found["auc"] = contrast.auc(level)
        if set(metrics) & set(METRICS):
            everyone = all(side.of.table.describes_everyone for side in comparison[:2])
            found |= zip(METRICS, contrast.metrics(level, everyone), strict=True)
        return [found[metric] for metric in metrics]

    shape = len(comparisons), len(metrics), len(Difference._fields)
    found = np.array([differences(comparison) for comparison in comparisons], float).reshape(shape)
    n, difference, lower, upper, p_value = np.moveaxis(found, -1, 0)
    if any(side.of.resampled for comparison in comparisons for side in comparison[:2]):
        errors = dict(zip(METRICS, _bootstrap_errors(comparisons).T, strict=True))
        for place, metric in enumerate(metrics):
            for row, error in enumerate(errors.get(metric, ())):
                low, high, p = wald(difference[row, place], error, level, _RESAMPLES - 1)
                lower[row, place] = np.minimum(lower[row, place], low).clip(-SCALE[METRICS.index(metric)])
                upper[row, place] = np.minimum(np.maximum(upper[row, place], high), SCALE[METRICS.index(metric)])
                p_value[row, place] = np.maximum(p_value[row, place], p)
    members, adjusted = defaultdict(list), np.empty_like(p_value)
    for place, comparison in enumerate(comparisons):
        members[comparison.family].append(place)
    for places in members.values():
        adjusted[places] = np.apply_along_axis(holm, 0, p_value[places])
    return {
        "metric": texts(metrics, len(comparisons)),
        "n": n.astype(np.int64),
        "difference": difference,
        "lower": lower,
        "upper": upper,
        "p_value": p_value,
        "p_adjusted": adjusted,
    }


def _bootstrap_errors(comparisons: Sequence[Comparison]) -> Floats:
    """Each comparison's standard errors, from resamples of people in which the cutoffs are derived again.

    NaN if most resamples gave no cutoffs.
    """
    compared = list(dict.fromkeys(side.of for comparison in comparisons for side in comparison[:2]))
    sides = [side for comparison in comparisons for side in comparison[:2]]
    draws = np.empty((_RESAMPLES, len(sides), len(METRICS)))
    for one, seeds in zip(compared, _seeds_of_people(compared), strict=True):
        places = [place for place, side in enumerate(sides) if side.of is one]
        draws[:, places] = list(_metrics([sides[place] for place in places], _resamples(one, seeds)))
    found = np.ma.masked_invalid(draws[:, ::2] - draws[:, 1::2])
    errors: Floats = np.where(found.count(axis=0) > _RESAMPLES / 2, found.std(axis=0, ddof=1).filled(np.nan), np.nan)
    return errors


def _metrics(sides: Sequence[Side], resamples: Iterator[Sample]) -> Iterator[Floats]:
    """For each resample of their table, each side's metrics."""
    rows, count = np.concatenate([side.rows for side in sides]), len(sides)
    place = np.arange(count).repeat([len(side.rows) for side in sides])
    for resample in resamples:
        own = resample.take(rows)
        found = estimates(tabulate(own, place, count, own.label_weight))
        if sides[0].of.table.describes_everyone:
            found[:, GRAY_SHARE] = estimates(tabulate(own.as_one_class(), place, count, own.weight))[:, GRAY_SHARE]
        yield found


def _resamples(compared: Compared, seeds: Integers) -> Iterator[Sample]:
    """All rows, each weighted by its number of copies, with the zones that the resample gives them.

    A risk is out-of-fold, and moves a cutoff with a target little, so the model is fitted again only for other rules.
    """
    table, sample = compared.table, compared.table.sample(compared.table.score, "zone")
    weight = np.ones(table.height) if sample.weight is None else sample.weight
    if not compared.resampled:
        yield from (replace(sample, weight=weight * own) for own in poisson_copies(seeds, _RESAMPLES))
        return
    history, provenance = table.history, table.provenance
    assert history.zoning is not None
    keys = table.roles.by if provenance.concatenated else tuple(filter(table.has, history.roles.by))
    as_derived = Table(table.rows, replace(history.roles, by=keys), history)
    again = Rederivation(as_derived, Workers(progress=False), refit="outcome" not in history.zoning.rule.needs)
    choices = (Choice(own, table.train, resampled=True) for own in poisson_copies(seeds, _RESAMPLES))
    for rerun in again.run(choices, lambda _: None):
        yield replace(sample, weight=weight * rerun.choice.copies, zone=again.zones(again.on_rows(rerun), rerun.risk))


def _seeds_of_people(compared: Sequence[Compared]) -> list[Integers]:
    """For each table's rows, a hash that is their person's. It follows their values, and not the order of the rows."""
    people = [
        next(own for own in (one.table.subject, one.specimen, np.arange(one.table.height)) if own is not None)
        for one in compared
    ]
    distinct, person = np.unique(np.concatenate(people), return_inverse=True)
    marks = [_row_hashes(one.table) for one in compared]
    seeds = np.zeros(len(distinct), np.uint64)
    np.add.at(seeds, person, np.concatenate(marks))
    order = np.argsort(seeds)
    among_equals = np.empty_like(order)
    among_equals[order] = np.arange(len(order)) - seeds[order].searchsorted(seeds[order])
    return np.split(row_hash([seeds, among_equals])[person], len(compared))


def _row_hashes(table: Table) -> Integers:
    """Of each row's group, rank from the controls' end, zone, outcome, weight and risk. 0 for a row without a value."""
    keys = dict.fromkeys([*table.groups.keys, *filter(table.has, table.history.roles.by)])
    groups, measured = table.grouped(list(keys)[1:]), ~np.isnan(table.score)
    labels = groups.on_rows(np.array([zlib.crc32(repr(label).encode()) for label in groups.labels]), 0)
    rising = pl.Series(table.score * table.directions("direction"), nan_to_null=True)
    ranks = pl.DataFrame({"value": rising, "group": groups.ids}).select(pl.col("value").rank("dense").over("group"))
    rest = Sample(table.score, table.outcome, weight=table.weight).digest()
    scored = table.history.scoring and table.has(table.roles.risk)
    risks = [np.rint(1e4 * np.nan_to_num(table.risk)).astype(np.int64)] if scored else []
    return row_hash([labels, ranks.to_series().fill_null(0).to_numpy(), table.zone + 1, rest, *risks]) * measured


def specimens_of_markers(table: Table, visit: str | None) -> Integers:
    """A number for each sample that the biomarkers were measured on."""
    specimen = source_rows(table, exact=visit is None) if table.roles.stacked else table.subject
    assert specimen is not None
    if visit is None:
        return specimen
    visits = tidy_key(table.column(visit)).rank("dense").fill_null(0).to_numpy()
    return np.asarray(specimen * (int(visits.max(initial=0)) + 1) + visits, np.int64)


def shared_columns(calls: Sequence[Call[Any]]) -> list[str]:
    """The columns that tell which rows belong together: the user's own, if they are plain and alike in type."""
    results = {name for call in calls for name in call.history.columns} - {"biomarker", "value"}
    results |= {*ZONE_COLUMNS, "p_disease", "adjusted_risk", ROLES_COLUMN, CHECKSUM_COLUMN}
    first, *rest = (call.frame.collect_schema() for call in calls)
    shared = [
        name
        for name, dtype in first.items()
        if name not in results and not (dtype.is_nested() or dtype.is_object())
        if all(other.get(name) == dtype for other in rest)
    ]
    if not shared:
        raise OptionError("The frames share no column by which to pair their rows. Keep an identifier in each.")
    return shared


def specimens_of_frames(tables: Sequence[Table], shared: Sequence[str]) -> list[Integers]:
    """For each table, a number for each row, which is the same for the rows that agree in the `shared` columns."""
    if len({table.height for table in tables}) > 1:
        heights = " and ".join(f"{table.height:,}" for table in tables)
        raise DataError(f"The frames have {heights} rows. {SAME_ROWS} Filter all of them alike.")
    digests = [_digest(table, shared) for table in tables]
    orders = [np.argsort(digest) for digest in digests]
    ascending = digests[0][orders[0]]
    if any((digest[order] != ascending).any() for digest, order in zip(digests, orders, strict=True)):
        raise _other_rows(tables, shared)
    _check_twins(tables, orders, tie_starts(ascending))
    specimens: list[Integers] = [np.empty_like(order) for order in orders]
    for specimen, order in zip(specimens, orders, strict=True):
        specimen[order] = orders[0]
    return specimens


def _digest(table: Table, names: Sequence[str]) -> Integers:
    return table.rows[list(names)].fill_nan(None).hash_rows().to_numpy()


def _other_rows(tables: Sequence[Table], shared: Sequence[str]) -> DataError:
    differing = [name for name in shared if len({int(_digest(table, [name]).sum()) for table in tables}) > 1]
    return DataError(
        f"The frames do not hold the same rows: they differ in {listing(map(repr, differing or shared))}. {SAME_ROWS} "
        "Filter all of them alike, and rename or drop a column that was changed in only one."
    )


def _check_twins(tables: Sequence[Table], orders: Sequence[Integers], starts: Integers) -> None:
    """Rows that look alike may be paired either way, as long as only one frame treats them differently."""
    varying = np.zeros(len(starts), np.intp)
    for table, order in zip(tables, orders, strict=True):
        results = (2 * table.zone + table.train)[order]
        varying += np.minimum.reduceat(results, starts) != np.maximum.reduceat(results, starts)
    if (varying > 1).any():
        raise DataError(
            "Some rows are alike in every column that the frames share, so it is not clear which belong together. "
            "Give the rows an identifier before the first step, as with .with_row_index('id'), and keep it."
        )
