"""Cutoffs that are already known: two numbers, or a table with a row for each group."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from twocutoff_polars import _flags
from twocutoff_polars._errors import DataError, OptionError, check_choice, listing
from twocutoff_polars._frame.call import column_names
from twocutoff_polars._frame.direction import SIGNS
from twocutoff_polars._frame.groups import Groups, describe, key_text
from twocutoff_polars._frame.lazy import FrameLike, collected
from twocutoff_polars._frame.numbers import numbers, tidy_text
from twocutoff_polars._frame.roles import Roles
from twocutoff_polars._frame.zones import check_cutoffs

_NOT_KEYS = {"method", "direction", "c_L", "c_H", "T_L", "T_H", "flags"}
# These flags describe the rows that the cutoffs came from, and are found anew for the rows at hand.
_OF_OTHER_ROWS = {"missing_codes", "similar_names", "no_site", "empty_zone", "mixture_unreliable", "gpu_out_of_memory"}


@dataclass(frozen=True)
class Entry:
    low: float = math.nan
    high: float = math.nan
    sign: int = 0
    flags: tuple[str, ...] = ("no_cutoffs",)


@dataclass(frozen=True)
class Frozen:
    keys: tuple[str, ...]
    entries: Mapping[tuple[str | None, ...], Entry]

    @classmethod
    def pair(cls, low: object, high: object) -> "Frozen":
        return cls((), {(): Entry(*check_cutoffs(low, high), flags=())})

    def of(self, groups: Groups) -> list[Entry]:
        places = [list(groups.keys).index(key) for key in self.keys]
        return [self.entries.get(tuple(label[place] for place in places), Entry()) for label in groups.labels]


def read_cutoffs(source: FrameLike, roles: Roles, on_risk: bool) -> Frozen:
    table = collected(source)
    column_names("cutoffs=", ("c_L", "c_H"), table.columns)
    keys = tuple(name for name in table.columns if name not in _NOT_KEYS)

    def texts(name: str) -> list[str | None]:
        return tidy_text(table[name]).str.to_lowercase().to_list() if name in table.columns else [None] * table.height

    if any(method and ("_risk" in method) != on_risk for method in texts("method")):
        wanted = "the biomarker" if on_risk else 'risk: pass "adjusted_risk" as the biomarker'
        raise OptionError(f"These cutoffs apply to {wanted}.")
    labels = list(zip(*(key_text(table.get_column(key)) for key in keys), strict=True)) if keys else [()] * table.height
    entries: dict[tuple[str | None, ...], Entry] = {}
    lows, highs = (numbers(table[name]).to_numpy().tolist() for name in ("c_L", "c_H"))
    for label, low, high, way, flags in zip(labels, lows, highs, texts("direction"), texts("flags"), strict=True):
        if label in entries:
            group = describe(dict(zip(keys, label, strict=True)))
            raise DataError(f"The cutoffs table has more than one row for {group}. Filter it to one method.")
        if way is not None:
            check_choice("The direction in the cutoffs table", way, ("higher", "lower"))
        sign = SIGNS[way or "auto"]
        carried = tuple(flag for flag in _flags.split(flags) if flag not in _OF_OTHER_ROWS)
        known = not math.isnan(low) and not math.isnan(high)
        entries[label] = Entry(*check_cutoffs(low, high), sign, carried) if known else Entry(sign=sign)
    if "biomarker" in keys and roles.biomarker_name is None:
        names = dict.fromkeys(label[keys.index("biomarker")] for label in entries)
        if absent := [name for name in roles.markers if name not in names]:
            raise OptionError(
                f"The cutoffs table is for {listing(map(repr, names))}, not for {absent[0]!r}. If that is the same "
                "assay under another name, rename the column, or drop the table's column 'biomarker'."
            )
    return Frozen(keys, entries)
