"""A table of cutoffs, as `cutoffs()` and the mirror write it and as users keep it.

A pooled row has every key but the biomarker null, and serves the sites that have no cutoffs of their own.
The rows of a second test for the gray zone have 2 in `reflex_stage`.
"""

import json
import math
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import polars as pl

from twocutoff_polars import _flags
from twocutoff_polars._errors import DataError, OptionError, check_choice, listing
from twocutoff_polars._frame.bands import Bands, bands_from_json
from twocutoff_polars._frame.columns import find_columns
from twocutoff_polars._frame.direction import SIGNS
from twocutoff_polars._frame.groups import Groups, have_no_site
from twocutoff_polars._frame.history import ROLES_COLUMN, RULE_COLUMNS
from twocutoff_polars._frame.labels import key_text, same_names, tidy_text
from twocutoff_polars._frame.numbers import numbers
from twocutoff_polars._frame.study_range import StudyRange
from twocutoff_polars._frame.zones import check_cutoffs
from twocutoff_polars._rules.base import TARGETS
from twocutoff_polars._rules.fixed import Fixed
from twocutoff_polars._stats.covariate_cutoffs import Axis, Lookup

ORIGIN_COLUMN = "risk_from"
STAGE_COLUMN = "reflex_stage"
RANGE_COLUMNS = ("study_low", "study_high")
_OF_THE_RULE = (
    *("method", STAGE_COLUMN, "direction", "c_L", "c_H", *RULE_COLUMNS),
    *("closed", "applies_to", *TARGETS, "flags", ORIGIN_COLUMN, *RANGE_COLUMNS),
)
# The headings that R, pandas, Polars and DuckDB give to a column of row numbers.
_ROW_NUMBERS = re.compile(
    r"(?i)|unnamed: \d+|_duplicated_\d+|\.\.\.\d+|x|v1|index|row_?(nr|names?|id|number)?|column0+"
)
_UNLIKE_OTHERS = ("opposite_direction", "constant")  # a site that has no cutoffs for such a reason takes none


@dataclass(frozen=True)
class Entry:
    """The cutoffs of one row of the table, or of one group. By default there are none."""

    low: float = math.nan
    high: float = math.nan
    sign: int = 0  # 0 if the table gives no direction
    flags: tuple[str, ...] = ("no_cutoffs",)
    lookup: Lookup | None = None  # if a group has bands; `low` and `high` then serve patients who lack a value
    study: StudyRange = StudyRange()  # noqa: RUF009 (it is a tuple)

    @property
    def has_cutoffs(self) -> bool:
        return self.lookup is not None or not math.isnan(self.low)


@dataclass(frozen=True)
class GroupCutoffs:
    """An entry for each group, with its keys."""

    keys: Mapping[str, pl.Series]
    entries: Sequence[Entry]
    vary_with: tuple[str, ...] = ()
    axes: tuple[Axis, ...] = ()  # those of any one of the groups
    pooled: GroupCutoffs | None = None  # for any other site. Its only key, if any, is the biomarker

    @property
    def every_entry(self) -> list[Entry]:
        return [*self.entries, *(self.pooled.entries if self.pooled else ())]

    def of(self, groups: Groups) -> list[Entry]:
        places = groups.places_among(self.keys)
        spare = self.pooled.of(groups) if self.pooled and None in places else [Entry()] * len(places)
        return [other if place is None else self.entries[place] for place, other in zip(places, spare, strict=True)]


class CutoffTable:
    """What a table says by itself. Which of its `other_columns` are keys is for the caller to decide.

    Attributes:
        columns: All of them, with ours spelt as we spell them.
        entries: Each row's cutoffs, direction and flags.
        keys: The biomarker, and the keys that `cutoffs()` or the mirror wrote.
        vary_with: The covariates that have bands.
        band_columns: The names of the columns that hold those.
        other_columns: Those that are none of these nor part of the rule: keys that were typed by hand, or notes.
    """

    def __init__(self, rows: pl.DataFrame) -> None:
        find_columns("cutoffs=", ("c_L", "c_H"), rows)
        if not rows.height:
            raise DataError("The cutoffs table has no rows.")
        names = same_names(rows.columns, ("biomarker", *_OF_THE_RULE))
        self.columns = dict(zip(map(str, names), rows, strict=True))
        self._height = rows.height
        self._read: dict[str, list[str | None]] = {}
        if "rule_out_sensitivity" in self.columns and "direction" not in self.columns:
            raise OptionError("The table of evaluate() has no direction and no boundary rule. Pass that of cutoffs().")
        if {"bands", "group_keys"} <= self.columns.keys():
            self._bands, self.band_columns = Bands(bands_from_json(self.columns["bands"])), ["bands"]
        else:
            self._bands = Bands(self.columns)
            self.band_columns = self._bands.columns
        self.vary_with = tuple(self._bands.names)
        self.keys, self.other_columns = self._split_columns()
        self.entries = self._read_entries()

    @property
    def applies_to(self) -> set[str]:
        """Any of "biomarker" and "risk". A row without `applies_to` may still say it in its method."""
        scales = set()
        for scale, method in zip(self._words("applies_to"), self._words("method"), strict=True):
            if scale is not None:
                check_choice("applies_to in the cutoffs table", scale, ("biomarker", "risk"))
                scales.add(scale)
            elif method is not None:
                scales.add("risk" if "_risk" in method else "biomarker")
        return scales

    @property
    def biomarkers(self) -> list[str | None]:
        """The different ones that it names."""
        return list(dict.fromkeys(key_text(self.keys["biomarker"]))) if "biomarker" in self.keys else []

    @property
    def origins(self) -> list[str]:
        """The different records of the model that gave the risk."""
        if ORIGIN_COLUMN not in self.columns:
            return []
        return tidy_text(self.columns[ORIGIN_COLUMN]).drop_nulls().unique().to_list()

    @property
    def is_personal(self) -> bool:
        """Whether it is from `cutoffs_for`, so that its keys describe patients and not sites."""
        names = self.columns.keys()
        return {"biomarker", "flags"} <= names and not {"method", "group_keys"} & names and not self.vary_with

    def rule(self, closed: str | None = None, markers: Sequence[str] = ()) -> Fixed:
        """The boundary rule, and the targets if the rows for these markers share them. `closed` is the caller's."""
        boundaries = {own or closed or "both" for own in self._words("closed")}
        if len(boundaries) > 1:
            raise DataError(
                "The cutoffs table has different values of 'closed'. Classify with each part of it in turn."
            )
        [boundary] = boundaries
        if closed not in (None, boundary):
            raise OptionError(f"closed={closed!r} contradicts the cutoffs table, which has {boundary!r}.")
        targets = pl.DataFrame(
            {name: numbers(self.columns[name]).fill_nan(None) for name in TARGETS if name in self.columns}
        )
        if not targets.width:
            return Fixed(boundary)
        if markers and "biomarker" in self.keys:
            classified = same_names(markers, self.biomarkers)
            targets = targets.filter([name in classified for name in key_text(self.keys["biomarker"])])
        if targets.n_unique() != 1:
            return Fixed(boundary, mixed=True)
        return Fixed(boundary, **targets.row(0, named=True))

    def grouped(self, keys: Mapping[str, pl.Series]) -> GroupCutoffs:
        """The cutoffs of each group of these keys. A group's bands become one look-up table."""
        if "group_label" in self._unused(keys):
            raise OptionError("Select group_keys from tc_cutoffs too. It says which rows each pair of cutoffs is for.")
        entries, axes = self._entries_of_groups(keys)
        is_pooled, biomarker = self._is_pooled(keys), {name: key for name, key in keys.items() if name == "biomarker"}
        names = key_text(keys["biomarker"]) if biomarker else [None] * self._height
        pooled = {names[row]: row for row in entries if is_pooled[row] and entries[row].has_cutoffs}
        for row in pooled.values():
            entries[row] = replace(entries[row], flags=(*entries[row].flags, "pooled_cutoffs"))
        unlike = self._flagged(*_UNLIKE_OTHERS)
        for row, entry in entries.items():
            if not entry.has_cutoffs and not unlike[row] and names[row] in pooled:
                entries[row] = entries[pooled[names[row]]]

        def of_rows(keys: Mapping[str, pl.Series], rows: list[int]) -> GroupCutoffs:
            keys = {name: key.gather(rows) for name, key in keys.items()}
            return GroupCutoffs(keys, [entries[row] for row in rows], self.vary_with, axes)

        sites = of_rows(keys, [row for row in entries if not is_pooled[row]] or list(entries))
        return replace(sites, pooled=of_rows(biomarker, list(pooled.values()))) if pooled else sites

    def check_one_row_each(self, keys: Mapping[str, pl.Series]) -> None:
        if len(self._members(keys)) < self._height:
            unused = listing(map(repr, self._unused(keys)))
            hint = f" If {unused} tells them apart, the frame needs that column too." if unused else ""
            raise DataError(
                f"The cutoffs table has more than one row for a group. Filter it to one run and method.{hint}"
            )

    def _entries_of_groups(self, keys: Mapping[str, pl.Series]) -> tuple[dict[int, Entry], tuple[Axis, ...]]:
        """Each group's entry, by its first row, and the axes of one of them."""
        if not self.vary_with:
            self.check_one_row_each(keys)
            return dict(enumerate(self.entries)), ()
        members = self._members(keys)
        pairs = np.array([(entry.low, entry.high) for entry in self.entries])
        lookups = [self._bands.lookup(rows, pairs) for rows in members]
        entries = {
            rows[0]: _with_lookup([self.entries[row] for row in rows], own)
            for rows, own in zip(members, lookups, strict=True)
        }
        return entries, lookups[0].axes

    def _is_pooled(self, keys: Mapping[str, pl.Series]) -> list[bool]:
        """Which rows are for all sites. The keys are also null for patients who had no site, or lack a confounder."""
        rows = zip(have_no_site(keys, self._height), self._flagged("no_site"), strict=True)
        return [no_key and not of_patients and not self.is_personal for no_key, of_patients in rows]

    def _flagged(self, *flags: str) -> list[bool]:
        """Which rows have one of these flags."""
        return [bool(own) and not set(flags).isdisjoint(_flags.split(own)) for own in self._words("flags")]

    def _members(self, keys: Mapping[str, pl.Series]) -> list[list[int]]:
        """Each group's rows."""
        labels: list[Sequence[object]] = [*map(key_text, keys.values()), self._is_pooled(keys)]
        members = defaultdict(list)
        for row in range(self._height):
            members[tuple(own[row] for own in labels)].append(row)
        return list(members.values())

    def _unused(self, keys: Mapping[str, pl.Series]) -> list[str]:
        """Those of the other columns that are not among these keys."""
        names = list(self.other_columns)
        return [name for name, key in zip(names, same_names(names, keys), strict=True) if key not in keys]

    def _words(self, name: str) -> list[str | None]:
        """A column in lower case, or nulls if the table lacks it."""
        if name not in self.columns:
            return [None] * self._height
        if name not in self._read:
            self._read[name] = tidy_text(self.columns[name]).str.to_lowercase().to_list()
        return self._read[name]

    def _split_columns(self) -> tuple[dict[str, pl.Series], dict[str, pl.Series]]:
        """The keys, and the other columns. `cutoffs()` writes its keys between the biomarker and the method."""
        names = list(self.columns)
        others = {name: self.columns[name] for name in names if name not in (*_OF_THE_RULE, *self.band_columns)}
        keys = {"biomarker": others.pop("biomarker")} if "biomarker" in others else {}
        if "group_keys" in others:
            keys |= _keys_from_json(others.pop("group_keys"))
            others = {name: own for name, own in others.items() if name not in ("run", "group_label")}
        elif keys and "method" in names:
            between = names[names.index("biomarker") : names.index("method")]
            keys |= {name: others.pop(name) for name in between if name in others and name != "group_label"}
        return keys, {
            name: own for name, own in others.items() if not (_ROW_NUMBERS.fullmatch(name) and own.dtype.is_integer())
        }

    def _read_entries(self) -> list[Entry]:
        lows, highs = (numbers(self.columns[name]).to_numpy().tolist() for name in ("c_L", "c_H"))
        if all(map(math.isnan, lows + highs)):
            raise DataError(
                "The cutoffs table has no cutoffs. Cross-validated or pooled zones have no single pair, so take the "
                "table from the frame that the cutoff step returned."
            )
        return list(
            map(_entry, lows, highs, self._words("direction"), self._words("flags"), self._read_ranges(), strict=True)
        )

    def _read_ranges(self) -> list[StudyRange]:
        if not all(name in self.columns for name in RANGE_COLUMNS):
            return [StudyRange()] * self._height
        lows, highs = (numbers(self.columns[name]).to_numpy() for name in RANGE_COLUMNS)
        if (lows > highs).any():
            raise DataError("In the cutoffs table, study_low must not be above study_high. Correct or drop them.")
        return list(map(StudyRange, lows.tolist(), highs.tolist(), strict=True))


def read_stages(rows: pl.DataFrame) -> tuple[CutoffTable, CutoffTable | None]:
    """The cutoffs to apply first, and those of the second test if there is one."""
    table = CutoffTable(rows)
    if STAGE_COLUMN not in table.columns:
        return table, None
    stage = numbers(table.columns[STAGE_COLUMN]).fill_nan(None).fill_null(1)
    if not stage.is_in([1.0, 2.0]).all():
        raise DataError(f"In the cutoffs table, {STAGE_COLUMN} must be 1 or 2.")
    if (stage == 1).all():
        return table, None
    if (stage == 2).all():
        raise OptionError("These are the cutoffs of a second test, which hold only after the first. Pass both stages.")
    first, second = (CutoffTable(rows.filter(stage == number)) for number in (1, 2))
    if any(len(own.biomarkers) != 1 or None in own.biomarkers for own in (first, second)):
        raise DataError("Each stage of the cutoffs table must name one test, in the column 'biomarker'.")
    if any(entry.has_cutoffs and not entry.sign for entry in second.entries):
        raise DataError('The cutoffs table must give the second test a \'direction\': "higher" or "lower".')
    if first.rule() != second.rule() or first.vary_with or second.vary_with or "risk" in table.applies_to:
        raise DataError(
            "The two stages of the cutoffs table must share their targets and 'closed', and have no bands and no "
            "cutoffs on risk."
        )
    return first, second


def check_same_groups(first: GroupCutoffs, second: GroupCutoffs) -> None:
    """A second test's cutoffs hold only after those of the first that they were made for."""

    def groups(stage: GroupCutoffs) -> set[tuple[str | None, ...]]:
        return set(zip(*(key_text(key) for name, key in stage.keys.items() if name != "biomarker"), strict=True))

    if groups(first) != groups(second) or (first.pooled is None) != (second.pooled is None):
        raise DataError("Each group of the cutoffs table needs a row for both stages. Repeat a row that groups share.")


def check_not_patients(table: pl.DataFrame) -> None:
    if ROLES_COLUMN in table.columns:
        raise OptionError("These are patients' rows. Pass the table of cutoffs(frame).")


def _entry(low: float, high: float, direction: str | None, flags: str | None, study: StudyRange) -> Entry:
    if direction is not None:
        check_choice("The direction in the cutoffs table", direction, ("higher", "lower"))
    sign = SIGNS[direction or "auto"]
    if math.isnan(low) or math.isnan(high):
        return Entry(sign=sign)
    carried = _flags.about(_flags.split(flags), "result")
    return Entry(*check_cutoffs(low, high), sign, tuple(carried), study=study)


def _with_lookup(of_bands: Sequence[Entry], lookup: Lookup) -> Entry:
    if len({entry.sign for entry in of_bands}) > 1:
        raise DataError("The bands of one group have different directions in the cutoffs table.")
    if not any(entry.has_cutoffs for entry in of_bands):
        return of_bands[0]
    flags = set.intersection(*(set(entry.flags) for entry in of_bands))
    low, high = lookup.plain.tolist()
    study = next(entry.study for entry in of_bands if entry.has_cutoffs)
    return Entry(low, high, of_bands[0].sign, tuple(flags), lookup, study)


def _keys_from_json(group_keys: pl.Series) -> dict[str, pl.Series]:
    rows = [json.loads(text) for text in group_keys]
    if any(row.keys() != rows[0].keys() for row in rows):
        raise DataError("The cutoffs table has rows with different keys. Filter it to one run and method.")
    return {name: pl.Series([row[name] for row in rows], strict=False) for name in rows[0]}
