"""The cutoffs that a bridge starts from, and which group of samples each pair of them goes with."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl

from twocutoff_polars import _flags
from twocutoff_polars._errors import DataError, OptionError, listing
from twocutoff_polars._frame.columns import find_columns
from twocutoff_polars._frame.groups import Groups
from twocutoff_polars._frame.labels import key_text, same_names
from twocutoff_polars._frame.lazy import FrameLike, collected
from twocutoff_polars._frame.roles import Roles
from twocutoff_polars._frame.zones import check_cutoffs
from twocutoff_polars._rules.fixed import Fixed
from twocutoff_polars._runtime.arrays import Array
from twocutoff_polars._steps.frozen import Entry, Frozen, check_not_patients, read_cutoffs


@dataclass(frozen=True)
class OldCutoffs:
    table: pl.DataFrame  # as it was given, but for the spelling of `c_L` and `c_H`
    frozen: Frozen  # with an entry for each of its rows

    @classmethod
    def of(cls, given: Sequence[float] | FrameLike, by: Sequence[str]) -> "OldCutoffs":
        table = _as_table(given)
        check_not_patients(table)
        _check_on_marker(table)
        # No patients are at hand, so every column that could tell their cutoffs apart counts as a key.
        names = [*table.columns, *map(str, same_names(by, table.columns))]
        patients = pl.DataFrame(schema=list(dict.fromkeys(names)))
        frozen = read_cutoffs(table, patients, Roles(), on_risk=False, closed=None, by_row=True)
        assays = dict.fromkeys(key_text(frozen.keys["biomarker"]) if "biomarker" in frozen.keys else ())
        if len(assays) > 1 and "biomarker" not in by:
            raise OptionError(
                f"The pairs are of one assay, but the cutoffs are for {listing(map(repr, assays))}. Filter them to one."
            )
        return cls(table, frozen)

    @classmethod
    def none(cls) -> "OldCutoffs":
        return cls(pl.DataFrame({"c_L": [None], "c_H": [None]}), Frozen(Fixed(), {}, [Entry()]))

    def flags(self, row: int) -> list[str]:
        return _flags.split(self.table["flags"][row]) if "flags" in self.table.columns else []

    def shared_keys(self, groups: Groups) -> dict[str, str]:
        """Those of the pairs' keys that the table has too, each with its name there."""
        names = zip(groups.keys, map(str, same_names(list(groups.keys), self.frozen.keys)), strict=True)
        return {name: theirs for name, theirs in names if theirs in self.frozen.keys}

    def own_keys(self, groups: Groups) -> dict[str, pl.Series]:
        """The columns that tell apart the rows of one group of pairs."""
        others = {"biomarker", *self.shared_keys(groups).values()}
        return {name: key for name, key in self.frozen.keys.items() if name not in others}

    def rows_for(self, groups: Groups) -> list[Array]:
        """Each group's rows of the table. Every group and every row must find a partner."""
        shared = self.shared_keys(groups)
        own = Groups({name: self.frozen.keys[theirs] for name, theirs in shared.items()}, self.table.height)
        places = groups.places_among(own.keys)
        if None in places:
            lacking = groups.name(places.index(None))
            raise DataError(f"The cutoffs table has no row for the pairs at {lacking}. Filter those out.")
        if places and (unused := set(range(len(own))) - set(places)):
            lacking = own.name(min(unused))
            raise DataError(f"There are no pairs for the cutoffs at {lacking}. Filter those out of the table.")
        return [own.row_numbers(place) for place in places if place is not None]


def _as_table(given: Sequence[float] | FrameLike) -> pl.DataFrame:
    if isinstance(given, Sequence | np.ndarray) and not isinstance(given, str) and len(given) == 2:
        return pl.DataFrame([check_cutoffs(*given)], ["c_L", "c_H"], orient="row")
    if not hasattr(given, "__arrow_c_stream__") and not isinstance(given, pl.LazyFrame):
        raise OptionError(f"cutoffs takes (c_L, c_H), or a table from cutoffs(), got {given!r}.")
    table = collected(given)
    return table.rename(dict(zip(find_columns("cutoffs=", ("c_L", "c_H"), table), ("c_L", "c_H"), strict=True)))


def _check_on_marker(table: pl.DataFrame) -> None:
    if "applies_to" in table.columns and "risk" in key_text(table["applies_to"]):
        raise OptionError(
            "These cutoffs apply to risk, which has the same scale on every lot. Convert the new results with "
            "(new - intercept) / slope from bridge(), and give those to the model."
        )
