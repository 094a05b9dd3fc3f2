"""The one place where a frame's columns become clean arrays. Every step and summary reads through it."""

from collections.abc import Iterable
from functools import cached_property

import numpy as np
import polars as pl

from twocutoff_polars import _flags
from twocutoff_polars._errors import DataError, listing
from twocutoff_polars._frame.confounders import Confounder, read_confounder
from twocutoff_polars._frame.groups import Groups, describe, is_constant, tidy_key
from twocutoff_polars._frame.numbers import examples, is_text, numbers, tidy_text
from twocutoff_polars._frame.outcomes import read_outcome
from twocutoff_polars._frame.roles import Roles
from twocutoff_polars._frame.zones import ZONES, sign_codes, zone_codes
from twocutoff_polars._numeric.backend import Array, by_blocks, each_block
from twocutoff_polars._numeric.sample import UNLABELLED, Sample


class Table:
    """A frame's rows under some roles. Each column is read on first use."""

    def __init__(self, rows: pl.DataFrame, roles: Roles, *, apart: bool = False) -> None:
        """`apart` makes the train and test rows separate groups."""
        self.rows, self.roles, self.height = rows, roles, rows.height
        self._apart, self._names = apart, set(rows.columns)

    def together(self) -> "Table":
        """The same rows, with train and test rows in one group."""
        return Table(self.rows, self.roles) if self._apart and self.ours("split") else self

    def has(self, name: str | None) -> bool:
        return name in self._names

    def ours(self, name: str) -> bool:
        return name in self.roles.made and self.has(name)

    def column(self, name: str) -> pl.Series:
        """The column under a name that Polars cannot take for a pattern."""
        return self.rows.get_column(name).alias("column")

    def where(self, rows: pl.Series) -> str:
        """The groups of some rows, for a message."""
        if not (keys := [name for name in (self.roles.biomarker_name, *self.roles.by) if name and self.has(name)]):
            return ""
        places = pl.DataFrame({str(i): self.column(key).gather(rows) for i, key in enumerate(keys)})
        places = places.unique(maintain_order=True)
        named = (describe(dict(zip(keys, place, strict=True))) for place in places.head(3).iter_rows())
        return " at " + listing(named, 3, places.height)

    def grouped(self, by: Iterable[str], *, biomarker: bool = True, blank_rows: bool = False) -> Groups:
        roles = self.roles
        keys: dict[str, pl.Series | str | None] = {"biomarker": roles.marker}
        if roles.name_column and biomarker:
            keys["biomarker"] = self.column(roles.name_column).cast(pl.String).alias(roles.name_column)
        keys |= {name: self.rows.get_column(name) for name in by}
        return Groups(keys, self.height, None if blank_rows or self.blank is None else ~self.blank)

    @cached_property
    def groups(self) -> Groups:
        split = ["split"] if self._apart and self.ours("split") and "split" not in self.roles.by else []
        return self.grouped([*self.roles.by, *split])

    @cached_property
    def blank(self) -> Array | None:
        """Which rows are wholly empty, if any are. Steps give them a null direction, which marks them from then on."""
        roles = self.roles
        names = ["direction" if self.ours("direction") else None, roles.marker, roles.outcome, "zone", roles.risk]
        rows = None
        for name in [*names, roles.biomarker_name, *roles.by, roles.subject, *roles.confounders]:
            if name is not None and self.has(name):
                column = self.column(name) if rows is None else self.column(name).gather(rows)
                if column.dtype.is_float():
                    column = pl.Series(column.to_numpy(), nan_to_null=True)
                elif is_text(column.dtype) and name != names[0]:
                    column = tidy_key(column) if name in roles.by else tidy_text(column)
                if not column.null_count():
                    return None
                rows = column.is_null().arg_true() if rows is None else rows.filter(column.is_null())
        if rows is None:
            return None
        blank = np.zeros(self.height, bool)
        blank[rows.to_numpy()] = True
        return blank

    def floats(self, name: str | None) -> Array:
        """A numeric column, NaN where it is missing or where there is no such column."""
        if name is None or not self.has(name):
            return np.full(self.height, np.nan)
        return numbers(self.rows.get_column(name), self.where).to_numpy()

    @cached_property
    def marker(self) -> Array:
        """NaN where the marker is missing or infinite."""
        values = self.floats(self.roles.marker)
        infinite = any(each_block(lambda rows: np.isinf(values[rows]).any(), len(values)))
        return np.where(np.isinf(values), np.nan, values) if infinite else values

    @cached_property
    def risk(self) -> Array:
        values = self.floats(self.roles.risk)
        outside = by_blocks(lambda rows: (values[rows] < 0) | (values[rows] > 1), len(values), bool)
        if len(odd := np.flatnonzero(outside)):
            raise DataError(
                f"The risk {self.roles.risk!r} must lie between 0 and 1, but has {examples(pl.Series(values[odd]))}"
                f"{self.where(pl.Series(odd))}. Divide percentages by 100."
            )
        return values

    @property
    def score(self) -> Array:
        """The values that the cutoffs apply to."""
        return self.risk if self.roles.on_risk else self.marker

    @cached_property
    def outcome(self) -> Array:
        if self.roles.outcome is None or not self.has(self.roles.outcome):
            return np.full(self.height, UNLABELLED, np.int8)
        return read_outcome(self.column(self.roles.outcome), self.roles, self.where)

    @cached_property
    def subject(self) -> Array | None:
        """Codes from 1, in the order of the identifiers."""
        if self.roles.subject is None or not self.has(self.roles.subject):
            return None
        ids = self.column(self.roles.subject)
        if is_text(ids.dtype):
            ids = tidy_text(ids)
            ids = ids.str.pad_start(int(ids.str.len_chars().max() or 0))  # type: ignore[arg-type]
        codes = tidy_key(ids).rank("dense").fill_null(0).to_numpy().astype(np.int64)
        if not codes.all() and len(lost := np.flatnonzero((codes == 0) & ~np.isnan(self.marker))):
            raise DataError(
                f"The subject {self.roles.subject!r} is missing in {len(lost):,} row(s) that have a biomarker value"
                f"{self.where(pl.Series(lost))}, so their repeat visits cannot be kept together. "
                "Give them identifiers, or filter them out."
            )
        return codes

    @cached_property
    def source(self) -> Array:
        """For stacked biomarkers, a code for the row that each row came from."""
        counter, *keys = self.roles.source_columns
        rows = self.column(counter).to_numpy().astype(np.int64)
        sites = self.grouped(filter(self.has, keys), biomarker=False, blank_rows=True)
        return rows + (int(rows.max(initial=0)) + 1) * sites.ids.astype(np.int64)

    @cached_property
    def confounders(self) -> list[Confounder]:
        repeats = len(self.roles.markers) if self.roles.stacked else 1
        columns = [self.rows.get_column(name) for name in self.roles.confounders if self.has(name)]
        return [read_confounder(column, self.where, repeats) for column in columns]

    @cached_property
    def train(self) -> Array:
        if not self.ours("split"):
            return np.ones(self.height, bool)
        return self.column("split").ne_missing("test").to_numpy()

    @cached_property
    def zone(self) -> Array:
        zone = self.column("zone")
        if zone.dtype != ZONES:
            text = tidy_text(zone).str.to_titlecase()
            zone = text.cast(ZONES, strict=False)
            if len(odd := text.filter(zone.is_null()).drop_nulls()):
                raise DataError(f"The column 'zone' must hold {listing(ZONES.categories)}, but has {examples(odd)}.")
        return zone_codes(zone)

    def sample(self) -> Sample:
        """All rows, as a model takes them."""
        confounders = self.confounders
        categorical = tuple(confounder.levels is not None for confounder in confounders)
        return Sample(self.marker, self.outcome, tuple(c.values for c in confounders), categorical, self.subject)

    def common(self, name: str) -> Array:
        """Each group's value of a numeric column; NaN where it has none, or several."""
        if not self.has(name):
            return np.full(len(self.groups), np.nan)
        if (column := self.column(name)).dtype == pl.Float64 and is_constant(column):
            return np.full(len(self.groups), column[0])
        values, starts = self.groups.ordered(self.floats(name))
        low, high = np.fmin.reduceat(values, starts), np.fmax.reduceat(values, starts)
        return np.where(low == high, low, np.nan)

    def signs(self, name: str) -> Array:
        """Each group's direction from a column, as +1 or -1; 0 where it has none, or both."""
        values, starts = self.groups.ordered(sign_codes(self.column(name)))
        return np.sign(np.minimum.reduceat(values, starts) + np.maximum.reduceat(values, starts))

    @cached_property
    def flag_columns(self) -> list[str]:
        return [name for name in ("fit_flags" if self.roles.scored else "", "cutoff_flags") if self.ours(name)]

    def flags(self) -> list[set[str]]:
        """Every flag that each group's rows carry."""
        found: list[set[str]] = [set() for _ in range(len(self.groups) + 1)]
        for name in self.flag_columns:
            column = self.column(name).cast(pl.String)
            if is_constant(column):
                found = [own | set(_flags.split(column[0])) for own in found]
                continue
            rows = pl.DataFrame({"group": self.groups.ids, "flags": column})
            for group, text in rows.filter(pl.col("flags") != "").unique().iter_rows():
                found[group].update(_flags.split(text))
        return found[:-1]

    def marked(self, flag: str) -> Array:
        """Which rows the model gave this flag."""
        if "fit_flags" not in self.flag_columns:
            return np.zeros(self.height, bool)
        column = self.column("fit_flags").cast(pl.String)
        if is_constant(column):
            return np.ones(self.height, bool) if flag in column[0] else np.zeros(self.height, bool)
        return column.str.contains(flag, literal=True).fill_null(False).to_numpy()
