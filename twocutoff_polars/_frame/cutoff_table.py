"""A table of cutoffs, as `cutoffs()` and the mirror write it and as users keep it.

Cutoffs that vary have a row for each cell, and one with no band for patients who lack a value. A numeric column `egfr`
has its bands in `egfr_from` and `egfr_below`, which are null at an open end. A categorical `sex` has them in `sex_is`.
"""

import json
import math
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any, TypeAlias

import numpy as np
import polars as pl

from twocutoff_polars import _flags
from twocutoff_polars._errors import DataError, OptionError, check_choice, listing
from twocutoff_polars._frame.columns import find_columns
from twocutoff_polars._frame.confounders import places_of
from twocutoff_polars._frame.direction import SIGNS
from twocutoff_polars._frame.groups import Groups
from twocutoff_polars._frame.history import ROLES_COLUMN, RULE_COLUMNS
from twocutoff_polars._frame.labels import key_text, same_names, tidy_text
from twocutoff_polars._frame.lazy import Frame, FrameLike, collected, names_of
from twocutoff_polars._frame.numbers import numbers
from twocutoff_polars._frame.roles import Roles
from twocutoff_polars._frame.zones import check_cutoffs
from twocutoff_polars._rules.base import TARGETS
from twocutoff_polars._rules.fixed import Fixed
from twocutoff_polars._runtime.arrays import Array
from twocutoff_polars._stats.covariate_cutoffs import Axis, Lookup

Band: TypeAlias = dict[str, Any]  # its values in the columns above
_MOST_CELLS = 100_000


def band_schema(names: Sequence[str], categorical: Sequence[bool]) -> dict[str, Any]:
    schema: dict[str, Any] = {}
    for name, is_text in zip(names, categorical, strict=True):
        schema |= {f"{name}_is": pl.String} if is_text else {f"{name}_from": pl.Float64, f"{name}_below": pl.Float64}
    return schema


def bands_of(name: str, axis: Axis) -> list[Band]:
    if axis.levels is not None:
        return [{f"{name}_is": level} for level in axis.levels]
    ends = zip((None, *axis.edges), (*axis.edges, None), strict=True)
    return [{f"{name}_from": low, f"{name}_below": high} for low, high in ends]


def rows_of(names: Sequence[str], lookup: Lookup) -> tuple[list[Band], Array]:
    """Each row's band, and its pair of cutoffs."""
    cells = product(*map(bands_of, names, lookup.axes))
    bands = [{key: value for part in cell for key, value in part.items()} for cell in cells]
    if all(value is None for value in bands[0].values()):  # the columns have one value in this group
        return [{}], lookup.plain[None]
    return [*bands, {}], np.vstack([lookup.pairs.reshape(-1, 2), lookup.plain])


def bands_as_json(summary: pl.DataFrame) -> pl.DataFrame:
    """A table of cutoffs with one column `bands` in place of those, as the mirror has it."""
    names = summary.columns[summary.columns.index("direction") + 1 : summary.columns.index("c_L")]
    if not names:
        return summary
    rest = [column for column in summary if column.name not in names]
    return pl.DataFrame([*rest, summary[names].to_struct().struct.json_encode().alias("bands")])


def bands_from_json(bands: pl.Series) -> dict[str, pl.Series]:
    rows = [json.loads(text or "{}") for text in bands]
    return {name: pl.Series(name, [row.get(name) for row in rows], strict=False) for name in rows[0]}


def _spelt_alike(labels: Sequence[str | None]) -> list[str | None]:
    """Sites that were fitted apart may spell one category in different ways."""
    first: dict[str, str] = {}
    spelling = {own: first.setdefault(next(iter(places_of([own]))), own) for own in dict.fromkeys(filter(None, labels))}
    return [label and spelling[label] for label in labels]


class BandColumns:
    """Those columns of a table of cutoffs that hold bands."""

    def __init__(self, columns: Mapping[str, pl.Series]) -> None:
        self._ends: dict[str, Array] = {}
        self._labels: dict[str, list[str | None]] = {}
        self.names: list[str] = []
        self.columns: list[str] = []
        for column, values in columns.items():
            name, _, suffix = column.rpartition("_")
            if suffix == "is" and name:
                self._labels[name], own = _spelt_alike(key_text(values)), [column]
            elif suffix == "from" and f"{name}_below" in columns:
                own = [column, f"{name}_below"]
                self._ends[name] = np.column_stack([numbers(columns[end]).to_numpy() for end in own])
            else:
                continue
            self.names.append(name)
            self.columns += own

    def lookup(self, rows: Sequence[int], pairs: Array) -> Lookup:
        """From one group's rows of the table. A cell that no row covers has no cutoffs."""
        axes = tuple(self._axis(name, rows) for name in self.names)
        if math.prod(map(len, axes)) > _MOST_CELLS:
            raise DataError(f"The bands of the cutoffs table make over {_MOST_CELLS:,} cells for one group.")
        cells, plain = np.full((*map(len, axes), 2), np.nan), np.full(2, np.nan)
        uses, plain_rows = np.zeros(cells.shape[:-1], int), 0
        for row in rows:
            spans = tuple(self._span(name, axis, row) for name, axis in zip(self.names, axes, strict=True))
            if all(span == slice(None) for span in spans):
                plain, plain_rows = pairs[row], plain_rows + 1
            else:
                cells[spans] = pairs[row]
                uses[spans] += 1
        if max(uses.max(), plain_rows) > 1:
            raise DataError(
                "The cutoffs table has bands that overlap, or repeats a row. Filter it to one run and method."
            )
        if not uses.any():
            cells[:] = plain
        return Lookup(axes, cells, plain)

    def _axis(self, name: str, rows: Sequence[int]) -> Axis:
        if name in self._labels:
            return Axis(levels=tuple(dict.fromkeys(filter(None, self._labels[name]))) or ("",))
        ends = self._ends[name][rows]
        return Axis(tuple(np.unique(ends[np.isfinite(ends)]).tolist()))

    def _span(self, name: str, axis: Axis, row: int) -> slice:
        if axis.levels is not None:
            label = self._labels[name][row]
            return slice(None) if label is None else slice(place := axis.levels.index(label), place + 1)
        start, end = (axis.edges.index(own) + 1 if math.isfinite(own) else None for own in self._ends[name][row])
        return slice(start, end)


ORIGIN_COLUMN = "risk_from"
_OF_THE_RULE = (
    *("method", "direction", "c_L", "c_H", *RULE_COLUMNS),
    *("closed", "applies_to", *TARGETS, "flags", ORIGIN_COLUMN),
)
_ROW_NUMBERS = re.compile(
    r"(?i)|unnamed: \d+|_duplicated_\d+|\.\.\.\d+|x|v1|index|row_?(nr|names?|id|number)?|column0+"
)


@dataclass(frozen=True)
class Entry:
    low: float = math.nan
    high: float = math.nan
    sign: int = 0
    flags: tuple[str, ...] = ("no_cutoffs",)
    lookup: Lookup | None = None


@dataclass(frozen=True)
class Frozen:
    rule: Fixed
    keys: Mapping[str, pl.Series]  # under the names that the frame has for them
    entries: Sequence[Entry]
    personal: bool = False  # from `cutoffs_for`, so the keys describe patients and not sites
    vary_with: tuple[str, ...] = ()  # under the frame's names too
    axes: tuple[Axis, ...] = ()  # those of any one of the groups

    @classmethod
    def pair(cls, low: object, high: object, closed: str | None) -> "Frozen":
        return cls(Fixed("both" if closed is None else closed), {}, [Entry(*check_cutoffs(low, high), flags=())])

    def of(self, groups: Groups) -> list[Entry]:
        return [Entry() if place is None else self.entries[place] for place in groups.places_among(self.keys)]


def read_cutoffs(
    source: FrameLike, frame: Frame, roles: Roles, on_risk: bool, closed: str | None, by_row: bool = False
) -> Frozen:
    """The table's cutoffs, for classifying `frame`. `by_row` gives each band its own entry, as if it were a group."""
    table = collected(source)
    find_columns("cutoffs=", ("c_L", "c_H"), table)
    if not table.height:
        raise DataError("The cutoffs table has no rows.")
    names = same_names(table.columns, ("biomarker", *_OF_THE_RULE))
    columns = dict(zip(map(str, names), table, strict=True))

    def texts(name: str) -> list[str | None]:
        return tidy_text(columns[name]).str.to_lowercase().to_list() if name in columns else [None] * table.height

    _check_whole(columns, frame)
    if "bands" in columns and "group_keys" in columns and not by_row:
        columns |= bands_from_json(columns.pop("bands"))
    bands = BandColumns({} if by_row else columns)
    keys, members = _keys({name: own for name, own in columns.items() if name not in bands.columns}, frame, bands)
    _check_scale(texts("applies_to"), texts("method"), on_risk)
    if "biomarker" in keys and roles.biomarker_name is None:
        _check_markers(roles.markers, key_text(keys["biomarker"]))
    lows, highs = (numbers(columns[name]).to_numpy().tolist() for name in ("c_L", "c_H"))
    if all(map(math.isnan, lows + highs)):
        raise DataError(
            "The cutoffs table has no cutoffs. Cross-validated or pooled zones have no single pair, so take the table "
            "from the frame that the cutoff step returned."
        )
    entries = list(map(_entry, lows, highs, texts("direction"), texts("flags")))
    personal = {"biomarker", "flags"} <= columns.keys() and not {"method", "group_keys"} & columns.keys()
    rule = Fixed(_boundary(texts("closed"), closed), **_promised(columns, roles))
    if not bands.names:
        return Frozen(rule, keys, entries, personal)
    pairs = np.array([(entry.low, entry.high) for entry in entries])
    lookups = [bands.lookup(rows, pairs) for rows in members]
    entries = [_with_lookup([entries[row] for row in rows], own) for rows, own in zip(members, lookups, strict=True)]
    keys = {name: key.gather([rows[0] for rows in members]) for name, key in keys.items()}
    return Frozen(rule, keys, entries, False, find_columns("The cutoffs table", bands.names, frame), lookups[0].axes)


def _with_lookup(of_bands: Sequence[Entry], lookup: Lookup) -> Entry:
    if len({entry.sign for entry in of_bands}) > 1:
        raise DataError("The bands of one group have different directions in the cutoffs table.")
    flags = set.intersection(*(set(entry.flags) for entry in of_bands))
    low, high = lookup.plain.tolist()
    return Entry(low, high, of_bands[0].sign, tuple(flags), lookup)


def check_not_patients(table: pl.DataFrame) -> None:
    if ROLES_COLUMN in table.columns:
        raise OptionError("These are patients' rows. Pass the table of cutoffs(frame).")


def _check_whole(columns: Mapping[str, pl.Series], frame: Frame) -> None:
    """Refuse those of our tables that show cutoffs without the rest of the rule."""
    if "rule_out_sensitivity" in columns and "direction" not in columns:
        raise OptionError("The table of evaluate() has no direction and no boundary rule. Pass that of cutoffs().")
    if "group_label" in columns and "group_keys" not in columns and "group_label" not in names_of(frame):
        raise OptionError("Select group_keys from tc_cutoffs too. It says which rows each pair of cutoffs is for.")


def _entry(low: float, high: float, direction: str | None, flags: str | None) -> Entry:
    if direction is not None:
        check_choice("The direction in the cutoffs table", direction, ("higher", "lower"))
    sign = SIGNS[direction or "auto"]
    if math.isnan(low) or math.isnan(high):
        return Entry(sign=sign)
    carried = _flags.about(_flags.split(flags), "result")
    return Entry(*check_cutoffs(low, high), sign, tuple(carried))


def _keys(
    columns: Mapping[str, pl.Series], frame: Frame, bands: BandColumns
) -> tuple[dict[str, pl.Series], list[list[int]]]:
    """The keys that `cutoffs()` or the mirror wrote and any other column that the frame has, and each group's rows."""
    names, others = list(columns), {name: own for name, own in columns.items() if name not in _OF_THE_RULE}
    keys = {"biomarker": others.pop("biomarker")} if "biomarker" in others else {}
    written: dict[str, pl.Series] = {}
    if "group_keys" in others:
        written = _from_mirror(others.pop("group_keys"))
        others = {name: own for name, own in others.items() if name not in ("run", "group_label")}
    elif keys and "method" in names:
        written = {
            name: others.pop(name) for name in names[names.index("biomarker") : names.index("method")] if name in others
        }
    keys |= zip(find_columns("The cutoffs table", list(written), frame), written.values(), strict=True)
    extra = {name: own for name, own in others.items() if not (_ROW_NUMBERS.fullmatch(name) and own.dtype.is_integer())}
    shared = dict(zip(map(str, same_names(list(extra), names_of(frame))), extra.values(), strict=True))
    keys |= {name: own for name, own in shared.items() if name in names_of(frame)}
    rows = len(next(iter(columns.values())))
    members = defaultdict(list)
    for row, label in enumerate(zip([None] * rows, *map(key_text, keys.values()), strict=True)):
        members[label].append(row)
    if len(members) < rows and not bands.names:
        lacking = [repr(name) for name in shared if name not in keys]
        hint = f" If {listing(lacking)} tells them apart, the frame needs that column too." if lacking else ""
        raise DataError(f"The cutoffs table has more than one row for a group. Filter it to one run and method.{hint}")
    return keys, list(members.values())


def _from_mirror(group_keys: pl.Series) -> dict[str, pl.Series]:
    rows = [json.loads(text) for text in group_keys]
    if any(row.keys() != rows[0].keys() for row in rows):
        raise DataError("The cutoffs table has rows with different keys. Filter it to one run and method.")
    return {name: pl.Series([row[name] for row in rows], strict=False) for name in rows[0]}


def _check_scale(applies_to: Sequence[str | None], methods: Sequence[str | None], on_risk: bool) -> None:
    """A table without `applies_to` may still say it in its method."""
    for scale, method in zip(applies_to, methods, strict=True):
        if scale is not None:
            check_choice("applies_to in the cutoffs table", scale, ("biomarker", "risk"))
        if (scale or method) and (scale == "risk" if scale else "_risk" in str(method)) != on_risk:
            wanted = "the biomarker" if on_risk else 'risk: pass "adjusted_risk" as the biomarker'
            raise OptionError(f"These cutoffs apply to {wanted}.")


def _check_markers(markers: Sequence[str], listed: Sequence[str | None]) -> None:
    known = dict.fromkeys(listed)
    if absent := [name for name in same_names(markers, known) if name not in known]:
        raise OptionError(
            f"The cutoffs table is for {listing(map(repr, known))}, not for {absent[0]!r}. If that is the same "
            "assay under another name, rename the column, or drop the table's column 'biomarker'."
        )


def _boundary(in_table: Sequence[str | None], given: str | None) -> str:
    rules = {rule or given or "both" for rule in in_table}
    if len(rules) > 1:
        raise DataError("The cutoffs table has different values of 'closed'. Classify with each part of it in turn.")
    if given is not None and given not in rules:
        raise OptionError(f"closed={given!r} contradicts the cutoffs table, which has {rules.pop()!r}.")
    return rules.pop()


def _promised(columns: Mapping[str, pl.Series], roles: Roles) -> dict[str, Any]:
    """The targets, if all the rows for the frame's biomarkers share them."""
    targets = pl.DataFrame({name: numbers(columns[name]).fill_nan(None) for name in TARGETS if name in columns})
    if not targets.width:
        return {}
    if "biomarker" in columns and roles.markers and roles.biomarker_name is None:
        listed = key_text(columns["biomarker"])
        classified = same_names(roles.markers, dict.fromkeys(listed))
        targets = targets.filter([name in classified for name in listed])
    return targets.row(0, named=True) if targets.n_unique() == 1 else {"mixed": True}
