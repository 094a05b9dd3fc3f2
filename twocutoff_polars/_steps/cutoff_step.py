"""What every cutoff step shares: its columns, the zones, and the flags that the zones give rise to."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import polars as pl

from twocutoff_polars import _flags
from twocutoff_polars._errors import OptionError
from twocutoff_polars._frame.call import Call
from twocutoff_polars._frame.checks import check_for_step, check_selection
from twocutoff_polars._frame.direction import direction_column, model_signs
from twocutoff_polars._frame.history import (
    CHECKSUM_COLUMN,
    CUTOFF_COLUMNS,
    REFLEX_COLUMNS,
    SECOND_CUTOFFS,
    TABLE_COLUMN,
    Zoning,
)
from twocutoff_polars._frame.lazy import Frame
from twocutoff_polars._frame.roles import Roles
from twocutoff_polars._frame.table import Table
from twocutoff_polars._frame.varying import TABLE_DTYPE, Covariates, table_column
from twocutoff_polars._frame.zones import DIRECTIONS, ZONES, after_second_test, zone_rule
from twocutoff_polars._rules.base import SECOND, Cutoffs, Rule
from twocutoff_polars._runtime.arrays import Array, Floats, Integers, Mask
from twocutoff_polars._stats.covariate_cutoffs import Lookup
from twocutoff_polars._stats.proportions import GRAY, NEGATIVE, POSITIVE
from twocutoff_polars._stats.sample import CASE, CONTROL

_TINY_ZONE = 0.02  # of a class; even a useless marker puts 5% of it beyond a 95% cutoff


@dataclass(frozen=True)
class SecondTest:
    """The test that a table's gray zone is sent to, with each group's sign."""

    table: Table
    signs: Integers

    @property
    def rising(self) -> Floats:
        return self.table.second * self.table.groups.on_rows(self.signs, 0)

    def cutoff_values(self, cutoffs: Cutoffs) -> dict[str, Floats]:
        """Each group's, on the test's own scale."""
        rising = np.column_stack([cutoffs.extra(name) for name in SECOND])
        return dict(zip(SECOND_CUTOFFS, _on_own_scale(rising, self.signs), strict=True))

    def final_zones(self, zone: Integers, cutoffs: Mapping[str, Floats], closed: str) -> Integers:
        """Given each row's first zone and its cutoffs."""
        low, high = (cutoffs[name] for name in SECOND_CUTOFFS)
        signs = self.table.groups.on_rows(self.signs, 0)
        return after_second_test(zone, zone_rule(self.table.second, low, high, signs, closed))


@dataclass(frozen=True)
class Found:
    """Each group's cutoffs and sign."""

    cutoffs: Cutoffs
    signs: Integers
    flags: Sequence[Sequence[str]]  # those that are not the rule's
    used: Mask  # the rows that gave the cutoffs
    barred: Mask  # the rows that get none
    covariates: Covariates | None = None  # by which the cutoffs are looked up
    second: SecondTest | None = None


def zoning_of(call: Call[Any], rule: Rule) -> Zoning:
    """Naming the risk as the biomarker classifies on risk."""
    on_risk = isinstance(asked := call.overrides.biomarker, str) and asked == call.roles.risk
    if on_risk and call.overrides.direction not in (None, "auto", "higher"):
        raise OptionError('A risk always has direction="higher".')
    call.require("risk" if on_risk else "marker", *rule.needs)
    return Zoning(rule, on_risk)


def zone_schema(rule: Rule, roles: Roles) -> dict[str, Any]:
    schema: dict[str, Any] = dict.fromkeys(("c_L", "c_H", *rule.columns), pl.Float64)
    if roles.second:
        schema |= zip(REFLEX_COLUMNS, (DIRECTIONS.dtype, pl.Float64, pl.Float64, pl.Boolean), strict=True)
    return schema | {"zone": ZONES.dtype, "cutoff_flags": pl.String}


def second_test_notes(table: Table) -> list[str]:
    """For a warning, whose groups are named by their first test."""
    second = table.roles.second
    return [f"Flags for the values may concern either test, so check {second!r} too."] if second else []


def reflex_column(first_zone: Integers) -> pl.Series:
    """Who needs the second test; null without a zone."""
    return pl.Series(first_zone == GRAY).set(pl.Series(first_zone < 0), None)


def checksum_schema(call: Call[Any]) -> dict[str, Any]:
    """A risk that has lost its checksum, or never had one, cannot get one after the fact."""
    return {} if call.history.scoring and not call.has(CHECKSUM_COLUMN) else {CHECKSUM_COLUMN: pl.Int64}


def cutoff_values(rule: Rule, cutoffs: Cutoffs, signs: Integers) -> dict[str, Floats]:
    """Each group's `c_L` and `c_H`, on the marker's own scale, and its values for the rule's own columns."""
    low, high = _on_own_scale(cutoffs.pairs, signs)
    extras = {name: cutoffs.extra(name) for name in rule.columns}
    return {"c_L": low, "c_H": high, **extras}


def _on_own_scale(pairs: Floats, signs: Integers) -> Floats:
    """The lower cutoffs and the upper ones, from pairs of rule-out and rule-in cutoffs."""
    own: Floats = np.where(signs[:, None] < 0, -pairs[:, ::-1], pairs) + 0.0
    return own.T


def lookups_of(cutoffs: Cutoffs, signs: Integers) -> list[Lookup | None]:
    """On the marker's own scale."""
    return [own and own.oriented(sign) for own, sign in zip(cutoffs.lookups, signs, strict=True)]


@dataclass(frozen=True)
class CutoffStep[FrameT: Frame]:
    call: Call[FrameT]
    zoning: Zoning
    own_direction: bool = False  # whether the cutoffs come with a direction
    checks_selection: bool = False

    def values(self, table: Table) -> Array:
        """What is to be classified."""
        return table.risk if self.zoning.on_risk else table.marker

    def apply(
        self, find: Callable[[Table], Found], warn: Callable[[Table, Found, Sequence[Sequence[str]]], None]
    ) -> FrameT:
        """The frame with the cutoffs that `find` gives. `warn` then hears each group's flags."""
        call, zoning = self.call, self.zoning
        after = replace(call.history, roles=call.roles, zoning=zoning)
        schema: dict[str, Any] = {"fit_direction": DIRECTIONS.dtype} if self._may_leave_model() else {}
        schema |= {"direction": DIRECTIONS.dtype, **zone_schema(zoning.rule, call.roles)}
        schema |= {"cutoff_rows": pl.UInt32} if zoning.rule.from_data else {}
        schema |= {TABLE_COLUMN: TABLE_DTYPE} if zoning.vary_with else {}
        schema |= checksum_schema(call)

        def compute(table: Table) -> dict[str, pl.Series]:
            check_for_step(table, zoning.uses_risk)
            found = find(table)
            columns, flags = self._columns(table, found)
            warn(table, found, flags)
            if "fit_direction" in schema:
                columns["fit_direction"] = direction_column(table.groups, model_signs(table))
            if "cutoff_rows" in schema:
                columns["cutoff_rows"] = table.groups.broadcast(table.groups.count(found.used).tolist(), pl.UInt32)
            if CHECKSUM_COLUMN in schema:
                columns[CHECKSUM_COLUMN] = table.checksum_for(after, found.signs, table.train)
            return columns

        model_columns = call.model_columns if zoning.uses_risk else ()
        return call.step(compute, schema, after, CUTOFF_COLUMNS, *model_columns, *zoning.vary_with)

    def _may_leave_model(self) -> bool:
        """Whether `direction` may come to differ from the model's, which later steps still need."""
        call, scoring = self.call, self.call.history.scoring
        if scoring is None:
            return False
        relabelled = call.roles.labelling != scoring.roles.labelling
        return self.zoning.on_risk or self.own_direction or call.overrides.direction is not None or relabelled

    def _columns(self, table: Table, found: Found) -> tuple[dict[str, pl.Series], list[list[str]]]:
        groups, rule, barred = table.groups, self.zoning.rule, found.barred
        values = cutoff_values(rule, found.cutoffs, found.signs)
        values |= found.second.cutoff_values(found.cutoffs) if found.second else {}
        low, high = (groups.on_rows(values[name], np.nan) for name in ("c_L", "c_H"))
        columns = {name: groups.broadcast(_or_none(own), pl.Float64) for name, own in values.items()}
        uncovered = np.zeros(0, bool)
        if found.covariates:
            lookups = lookups_of(found.cutoffs, found.signs)
            low, high = found.covariates.pairs(groups, lookups, np.column_stack([values["c_L"], values["c_H"]])).T
            columns |= {"c_L": pl.Series(low, nan_to_null=True), "c_H": pl.Series(high, nan_to_null=True)}
            uncovered = np.isnan(low) & groups.on_rows(np.array([own is not None for own in lookups], bool), False)
        zone = zone_rule(self.values(table), low, high, groups.on_rows(found.signs, 0) * ~barred, rule.boundary)
        if second := found.second:
            of_rows = {name: groups.on_rows(values[name], np.nan) for name in SECOND_CUTOFFS}
            columns["reflex"], zone = reflex_column(zone), second.final_zones(zone, of_rows, rule.boundary)
        if barred.any():
            columns = {name: column.set(pl.Series(barred), None) for name, column in columns.items()}
        if self.checks_selection and table.roles.verification is None:
            check_selection(table, "zones", rule.promises, zone, groups)
        flags = self._flags(table, found, (zone + 1) * found.used - 1)
        columns["direction"], columns["zone"] = direction_column(groups, found.signs), ZONES.column(zone)
        if second:
            columns["second_direction"] = direction_column(groups, second.signs)
        columns["cutoff_flags"] = groups.flag_column(flags, opposite_direction=barred, no_cutoffs=uncovered)
        for group in np.flatnonzero(groups.count(uncovered)).tolist() if uncovered.any() else ():
            flags[group].append("no_cutoffs")
        if self.zoning.vary_with:
            columns[TABLE_COLUMN] = table_column(groups, lookups_of(found.cutoffs, found.signs))
        return columns, flags

    def _flags(self, table: Table, found: Found, zone: Integers) -> list[list[str]]:
        """`zone` has the zones of the rows that were used."""
        groups = table.groups
        finite = np.isfinite(found.cutoffs.pairs)
        empty = np.asarray((finite & _nearly_empty(table, zone)).any(axis=1))
        if self.zoning.borrow:  # the cutoffs are aimed at a population, of which a few rows may miss a zone
            empty &= groups.count(zone >= 0) >= 200
        verdicts: Mapping[str, Array] = {"empty_zone": empty}
        if self.zoning.rule.from_data:
            zoned = replace(table.sample(self.values(table)), zone=zone)
            verdicts = {**verdicts, **self.zoning.rule.judge(zoned, groups.ids, len(groups))}
        of_rule = _flags.of_groups(len(groups), found.cutoffs.flagged(**verdicts).flags)
        return [[*own, *others] for own, others in zip(of_rule, found.flags, strict=True)]


def _nearly_empty(table: Table, zone: Integers) -> Mask:
    """For each group's Negative and Positive zones: whether it is tiny beside the class that it is meant for.

    So a zone that is small because its class is rare does not count. Without outcomes, only an empty one does.
    """
    groups = table.groups
    rows = np.column_stack([groups.count(zone == code) for code in (NEGATIVE, GRAY, POSITIVE)])
    total, ends = rows.sum(axis=1, keepdims=True), rows[:, [NEGATIVE, POSITIVE]]
    tiny: Mask = ends < _TINY_ZONE * total
    if (tiny & (ends > 0)).any():
        classes = np.column_stack([groups.count((zone >= 0) & (table.outcome == of)) for of in (CONTROL, CASE)])
        tiny &= (ends == 0) | (ends < _TINY_ZONE * classes)
    return tiny


def _or_none(values: Array) -> list[float | None]:
    return [value if value == value else None for value in values.tolist()]
