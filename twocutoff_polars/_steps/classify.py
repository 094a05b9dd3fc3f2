"""Applying cutoffs that are already known."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Literal, TypeAlias, Unpack

import numpy as np
import polars as pl

from twocutoff_polars import _flags
from twocutoff_polars._errors import DataError, OptionError, check_choice, listing
from twocutoff_polars._frame.arguments import Direction, GroupRoles, Names, add_columns, column_names
from twocutoff_polars._frame.groups import describe, key_text
from twocutoff_polars._frame.lazy import Frame, FrameLike, as_frame, framewise
from twocutoff_polars._frame.numbers import numbers, tidy_text
from twocutoff_polars._frame.quality import codes_by_group, data_flags
from twocutoff_polars._frame.roles import CUTOFF_COLUMNS, Roles
from twocutoff_polars._frame.table import Table
from twocutoff_polars._frame.zones import CLOSED, check_cutoffs
from twocutoff_polars._numeric.rules import Cutoffs
from twocutoff_polars._steps.cutoffs import step_reads, step_roles
from twocutoff_polars._steps.direction import SIGNS, WORDS, group_aucs, is_settled
from twocutoff_polars._steps.zoning import cutoff_columns, cutoff_schema

Closed: TypeAlias = Literal["both", "left", "right", "none"]
_NOT_KEYS = {"method", "direction", "c_L", "c_H", "T_L", "T_H", "flags"}
# These flags describe the rows that the cutoffs came from, and are found anew for the rows at hand.
_OF_OTHER_ROWS = {"missing_codes", "similar_names", "no_site", "empty_zone", "mixture_unreliable", "gpu_out_of_memory"}


@dataclass(frozen=True)
class _Entry:
    low: float = math.nan
    high: float = math.nan
    direction: str | None = None
    flags: tuple[str, ...] = ()


@dataclass(frozen=True)
class _Lookup:
    keys: tuple[str, ...]
    entries: Mapping[tuple[str | None, ...], _Entry]


@framewise
def classify(
    frame: Frame,
    biomarker: Names,
    c_L: float | None = None,
    c_H: float | None = None,
    *,
    cutoffs: FrameLike | None = None,
    outcome: str | None = None,
    direction: Direction | None = None,
    closed: Closed = "both",
    **roles: Unpack[GroupRoles],
) -> Frame:
    """Apply published or frozen cutoffs: two numbers, or a `cutoffs()` table that is joined on its keys.

    The direction comes from the table, else from `direction`, else from an earlier step, else is "higher". `closed`
    says which ends belong to the gray zone, as in `is_between`. A group that the table lacks gets null zones.
    """
    check_choice("closed", closed, CLOSED)
    given = {**roles, "biomarker": biomarker, "outcome": outcome, "direction": direction}
    frame, own = step_roles(frame, given, "fixed", {"closed": closed})
    if direction is not None and "auto" in (direction.values() if isinstance(direction, Mapping) else [direction]):
        raise OptionError('Fixed cutoffs have a fixed direction. Pass direction="higher" or "lower".')
    if cutoffs is None:
        lookup = _Lookup((), {(): _Entry(*check_cutoffs(c_L, c_H))})
        if own.stacked and len(own.markers) > 1 and not own.on_risk:
            raise OptionError("One pair of cutoffs cannot serve several biomarkers. Pass a table as cutoffs=.")
    elif c_L is None and c_H is None:
        lookup = _read_lookup(as_frame(cutoffs), own)
    else:
        raise OptionError("Pass either c_L and c_H, or cutoffs=, not both.")
    sites = column_names(
        "The cutoffs table", [key for key in lookup.keys if key != "biomarker"], frame.collect_schema()
    )
    own = replace(own, by=tuple(dict.fromkeys((*own.by, *sites))))
    from_table = any(entry.direction for entry in lookup.entries.values())
    own = replace(own, new_direction=own.new_direction or from_table)
    schema = cutoff_schema(own)

    def compute(rows: pl.DataFrame) -> pl.DataFrame:
        table = Table(rows, own)
        groups, used = table.groups, ~np.isnan(table.score)
        places = [groups.keys.columns.index(key) for key in lookup.keys]
        lacking = _Entry(flags=("no_cutoffs",))
        entries = [lookup.entries.get(tuple(label[i] for i in places), lacking) for label in groups.labels]
        signs = _signs(table, entries, stated=direction is not None)
        flags = data_flags(groups, (), codes_by_group(table, groups, ()))
        if own.outcome and not own.on_risk:
            for flag, auc, sign in zip(flags, group_aucs(table, used), signs, strict=True):
                flag += ["opposite_direction"] * auc.opposes(sign)
        found = [
            Cutoffs(*(e.low, e.high) if sign > 0 else (-e.high, -e.low), flags=(*e.flags, *flag))
            for e, sign, flag in zip(entries, signs, flags, strict=True)
        ]
        columns, flags = cutoff_columns(table, found, signs, used)
        _flags.announce(flags, groups.name, skip=("empty_zone", *(["no_site"] if not sites else [])))
        return pl.DataFrame({name: columns[name] for name in schema})

    names = step_reads(frame, own)
    return add_columns(frame, own, names, compute, schema, CUTOFF_COLUMNS)


def _read_lookup(source: Frame, roles: Roles) -> _Lookup:
    schema = source.collect_schema()
    column_names("cutoffs=", ("c_L", "c_H"), schema)
    table = source.lazy().collect()
    keys = tuple(name for name in schema if name not in _NOT_KEYS)

    def texts(name: str) -> list[str | None]:
        return tidy_text(table[name]).str.to_lowercase().to_list() if name in schema else [None] * table.height

    if any(method and ("_risk" in method) != roles.on_risk for method in texts("method")):
        wanted = "the biomarker" if roles.on_risk else 'risk: pass "adjusted_risk" as the biomarker'
        raise OptionError(f"These cutoffs apply to {wanted}.")
    labels = list(zip(*(key_text(table.get_column(key)) for key in keys), strict=True)) if keys else [()] * table.height
    entries: dict[tuple[str | None, ...], _Entry] = {}
    lows, highs = (numbers(table[name]).to_numpy().tolist() for name in ("c_L", "c_H"))
    for label, low, high, way, flags in zip(labels, lows, highs, texts("direction"), texts("flags"), strict=True):
        if label in entries:
            group = describe(dict(zip(keys, label, strict=True)))
            raise DataError(f"The cutoffs table has more than one row for {group}. Filter it to one method.")
        if way is not None:
            check_choice("The direction in the cutoffs table", way, SIGNS)
        carried = tuple(flag for flag in _flags.split(flags) if flag not in _OF_OTHER_ROWS)
        known = not math.isnan(low) and not math.isnan(high)
        entries[label] = (
            _Entry(*check_cutoffs(low, high), way, carried) if known else _Entry(direction=way, flags=("no_cutoffs",))
        )
    if "biomarker" in keys and roles.biomarker_name is None:
        names = {label[keys.index("biomarker")] for label in entries}
        if absent := [name for name in roles.markers if name not in names]:
            raise OptionError(
                f"The cutoffs table is for {listing(map(repr, names))}, not for {absent[0]!r}. If that is the same "
                "assay under another name, rename the column, or drop the table's column 'biomarker'."
            )
    return _Lookup(keys, entries)


def _signs(table: Table, entries: list[_Entry], stated: bool) -> np.ndarray:
    roles, groups = table.roles, table.groups
    settled = table.signs(str(roles.marker_direction)) if is_settled(table) else np.ones(len(groups), np.int8)
    listed = {name: entry.direction for name, entry in zip(groups.biomarkers, entries, strict=True) if entry.direction}
    signs = []
    for name, entry, earlier in zip(groups.biomarkers, entries, settled.tolist(), strict=True):
        asked = roles.asked_direction(name) if stated else "auto"
        if entry.direction and asked not in ("auto", entry.direction):
            raise OptionError(f"direction={asked!r} contradicts the cutoffs table, which has {entry.direction!r}.")
        way = entry.direction or (asked if asked != "auto" else listed.get(name) or WORDS[earlier or 1])
        signs.append(1 if roles.on_risk else SIGNS[str(way)])
    return np.array(signs, np.int8)
