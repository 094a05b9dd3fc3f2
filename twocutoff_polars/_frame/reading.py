"""The one place where a frame's columns become clean arrays."""

from collections.abc import Iterable
from functools import cached_property

import numpy as np
import polars as pl

from twocutoff_polars import _flags
from twocutoff_polars._errors import DataError, OptionError, listing
from twocutoff_polars._frame.confounders import Confounder, read_confounder
from twocutoff_polars._frame.groups import Groups, is_constant, tidy_key
from twocutoff_polars._frame.history import SECOND_CUTOFFS, History
from twocutoff_polars._frame.labels import as_text, is_text, tidy_text
from twocutoff_polars._frame.numbers import Where, measurements, numbers
from twocutoff_polars._frame.outcomes import read_outcome, read_verified
from twocutoff_polars._frame.roles import Overrides, Roles
from twocutoff_polars._frame.zones import SPLITS, ZONES, sign_codes, zone_rule
from twocutoff_polars._runtime.arrays import Array, Floats, Integers, Mask
from twocutoff_polars._stats.sample import CASE, CONTROL, UNLABELLED, Sample, Samples

NO_HISTORY, NO_OVERRIDES = History(), Overrides()
_WIDEST = 1e12  # the largest ratio of two weights. Beyond it, a sum in double precision loses the lighter rows


def column_gone(name: str) -> OptionError:
    return OptionError(
        f"The frame no longer has the column {name!r}, which an earlier step used or added, and this call needs. "
        "Keep it under that name, or start again from the raw frame."
    )


class Reader:
    """A frame's rows under some roles. Each column is read on first use, and one that has gone is an error."""

    def __init__(
        self,
        rows: pl.DataFrame,
        roles: Roles,
        history: History = NO_HISTORY,
        overrides: Overrides = NO_OVERRIDES,
    ) -> None:
        self.rows, self.roles, self.history, self.overrides = rows, roles, history, overrides
        self.height, self._names = rows.height, set(rows.columns)
        self._groupings: dict[tuple[object, ...], Groups] = {}
        self._columns: dict[str, pl.Series] = {}
        self._read: dict[str, Array] = {}

    def has(self, name: str | None) -> bool:
        return name in self._names

    def ours(self, name: str) -> bool:
        """Whether an earlier step added this column."""
        return name in self.history.columns

    def named(self, name: str) -> pl.Series:
        if name not in self._columns:
            if not self.has(name):
                raise column_gone(name)
            column = self.rows.get_column(name)
            in_bytes = not self.ours(name) and isinstance(column.dtype, pl.Binary)
            self._columns[name] = as_text(column).alias(name) if in_bytes else column
        return self._columns[name]

    def column(self, name: str) -> pl.Series:
        """The column under a name that Polars cannot take for a pattern."""
        return self.named(name).alias("column")

    def where(self, rows: pl.Series) -> str:
        """The groups of some rows, for a message."""
        if not (keys := list(filter(self.has, self.roles.keys))):
            return ""
        groups = Groups({name: self.named(name) for name in keys}, self.height, subject=self.roles.subject)
        found = np.unique(groups.ids[rows.to_numpy()]).tolist()
        return " at " + listing(map(groups.name, found[:3]), 3, len(found))

    def grouped(self, by: Iterable[str], *, biomarker: bool = True, blank_rows: bool = False) -> Groups:
        roles, by = self.roles, tuple(by)
        kept = None if blank_rows or self.blank is None else ~self.blank
        if (choice := (by, biomarker and roles.name_column, kept is None)) not in self._groupings:
            keys: dict[str, pl.Series | str | None] = {"biomarker": roles.marker}
            if roles.name_column and biomarker:
                keys["biomarker"] = self.named(roles.name_column)
            self._groupings[choice] = Groups(
                keys | {name: self.named(name) for name in by}, self.height, kept, roles.subject
            )
        return self._groupings[choice]

    @cached_property
    def groups(self) -> Groups:
        return self.grouped(self.roles.by)

    @cached_property
    def blank(self) -> Mask | None:
        """Which rows are wholly empty, if any are. Steps give them a null direction, which marks them from then on."""
        roles = self.roles
        if self.ours("direction") and self.has("direction") and not self.named("direction").null_count():
            return None
        names = ["direction" if self.ours("direction") else None, roles.marker, roles.outcome, "zone", roles.risk]
        rows = None
        for name in [*names, roles.biomarker_name, *roles.by, roles.subject, *roles.confounders]:
            if name is not None and self.has(name):
                column = self.column(name) if rows is None else self.column(name).gather(rows)
                if column.dtype.is_float():
                    column = pl.Series(column.to_numpy(), nan_to_null=True)
                elif is_text(column.dtype) and name != names[0]:
                    column = tidy_text(column)
                if not column.null_count():
                    return None
                rows = column.is_null().arg_true() if rows is None else rows.filter(column.is_null())
        if rows is None:
            return None
        blank = np.zeros(self.height, bool)
        blank[rows.to_numpy()] = True
        return blank

    def floats(self, name: str | None) -> Floats:
        """A numeric column, NaN where it is missing. A role that is not set is missing throughout."""
        if name is None:
            return np.full(self.height, np.nan)
        if name not in self._read:
            self._read[name] = numbers(self.named(name), self.where).to_numpy()
        return self._read[name]

    @cached_property
    def marker(self) -> Floats:
        """NaN where the marker is missing or infinite."""
        return measurements(str(self.roles.marker), self.floats(self.roles.marker), self.where)

    @cached_property
    def risk(self) -> Floats:
        values = self.floats(self.roles.risk)
        if len(odd := np.flatnonzero((values < 0) | (values > 1))):
            raise DataError(
                f"The risk {self.roles.risk!r} must lie between 0 and 1, but lies outside in {len(odd):,} row(s)"
                f"{self.where(pl.Series(odd))}. Divide percentages by 100."
            )
        if self._cases_and_controls_swapped():
            raise DataError(
                f"The risk was modelled with other labels of {self.roles.outcome!r} as the disease, so it points the "
                "wrong way. Run adjust again with this positive=."
            )
        return values

    def _cases_and_controls_swapped(self) -> bool:
        model = self.history.scoring and self.history.scoring.roles
        if not model or model.labelling == self.roles.labelling or model.outcome != self.roles.outcome:
            return False
        if not self.has(model.outcome):
            return False
        then = read_outcome(self.column(str(model.outcome)), model, self.where)
        return all(((then == a) & (self.outcome == b)).any() for a, b in ((CASE, CONTROL), (CONTROL, CASE)))

    @property
    def zone_columns(self) -> tuple[str | None, ...]:
        """The column that the frame's cutoffs apply to, and the others that make up its zones."""
        score = self.history.roles.risk if self.history.on_risk else self.roles.marker
        of_second = (self.roles.second, "second_direction", *SECOND_CUTOFFS) if self.roles.second else ()
        return score, "c_L", "c_H", "direction", *of_second, "zone"

    @property
    def score(self) -> Floats:
        """The values that the frame's cutoffs apply to."""
        return self.floats(self.history.roles.risk) if self.history.on_risk else self.marker

    @cached_property
    def outcome(self) -> Integers:
        if self.roles.outcome is None or not self.has(self.roles.outcome):
            return np.full(self.height, UNLABELLED, np.int8)
        return read_outcome(self.column(self.roles.outcome), self.roles, self.where, strict=self.overrides.names_labels)

    @property
    def tested(self) -> Floats:
        """The values that may have decided who got an outcome."""
        return self.marker if self.has(self.roles.marker) else self.risk

    @cached_property
    def verified(self) -> Mask:
        """Which rows have an outcome, though it may be one that the labels leave out."""
        return read_verified(self.column(str(self.roles.outcome)), self.outcome, self.roles)

    @cached_property
    def weight(self) -> Floats | None:
        name = self.roles.weights
        return None if name is None else _read_weights(name, self.floats(name), ~np.isnan(self.tested), self.where)

    @cached_property
    def counted(self) -> Mask:
        """Which rows stand for somebody."""
        return np.ones(self.height, bool) if self.weight is None else self.weight > 0

    @property
    def corrects(self) -> bool:
        return self.roles.verification == "correct" and self.has(self.roles.outcome)

    @cached_property
    def subject(self) -> Integers | None:
        """Codes from 1, in the order of the identifiers."""
        if self.roles.subject is None:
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
    def confounders(self) -> list[Confounder]:
        return list(map(self.confounder, self.roles.confounders))

    def confounder(self, name: str) -> Confounder:
        """Any column, read as a confounder is."""
        repeats = len(self.roles.markers) if self.roles.stacked else 1
        return read_confounder(self.named(name), self.where, repeats)

    @cached_property
    def train(self) -> Mask:
        if not self.ours("split"):
            return np.ones(self.height, bool)
        codes = SPLITS.codes(self.named("split"))
        if lacking := np.count_nonzero(codes < 0 if self.blank is None else (codes < 0) & ~self.blank):
            raise DataError(
                f"The column 'split' is missing in {lacking:,} row(s), as when rows are added after adjust, so they "
                "are neither train nor test rows. Run adjust again on all rows."
            )
        return codes < 1

    @cached_property
    def zone(self) -> Integers:
        return ZONES.codes(self.named("zone"))

    @cached_property
    def first_zone(self) -> Integers:
        """The zones that the frame's `c_L` and `c_H` give, before any second test."""
        cutoffs = self.floats("c_L"), self.floats("c_H")
        return zone_rule(self.score, *cutoffs, self.directions("direction"), self.history.boundary)

    @cached_property
    def second(self) -> Floats:
        """The second test, NaN where it is missing or infinite."""
        return measurements(str(self.roles.second), self.floats(self.roles.second), self.where)

    def directions(self, name: str) -> Integers:
        """Each row's sign, from a column of directions."""
        if name not in self._read:
            self._read[name] = sign_codes(self.named(name))
        return self._read[name]

    def plain_sample(self, values: Array, *uses: str) -> Sample:
        """All rows as weighted observations, with the "subject", "risk" or "zone" if they are named."""
        named = {name: getattr(self, name) for name in uses if name != "outcome"}
        return Sample(values, self.outcome, weight=self.weight, **named)

    def samples(self, sample: Sample, usable: Mask | bool = True) -> Samples:
        """Each group's observations: its usable rows that have a value."""
        rows, sizes = self.groups.select(~np.isnan(sample.marker) & (usable & self.counted))
        return Samples.of(sample.take(rows), sizes)

    def common(self, name: str) -> Floats:
        """Each group's value of a column of cutoffs; NaN where it has none, or several."""
        if not self.has(name) and not self.ours(name):
            return np.full(len(self.groups), np.nan)
        is_count = self.named(name).dtype == pl.UInt32  # which is slow to convert
        values, starts = self.groups.ordered(self.named(name).to_numpy() if is_count else self.floats(name))
        low, high = np.fmin.reduceat(values, starts), np.fmax.reduceat(values, starts)
        return np.where(low == high, low, np.nan)

    def signs(self, name: str = "direction") -> Integers:
        """Each group's sign, from a column of directions; 0 where it has none, or both."""
        if not self.has(name) and not self.ours(name):
            return np.zeros(len(self.groups), np.int8)
        values, starts = self.groups.ordered(self.directions(name))
        return np.asarray(np.sign(np.minimum.reduceat(values, starts) + np.maximum.reduceat(values, starts)))

    def flags_in(self, name: str) -> list[set[str]]:
        """Each group's flags, from a column of flags."""
        column = self.column(name).cast(pl.String)
        if is_constant(column):
            return [set(_flags.split(column[0])) for _ in range(len(self.groups))]
        found: list[set[str]] = [set() for _ in range(len(self.groups) + 1)]
        rows = pl.DataFrame({"group": self.groups.ids, "flags": column})
        for group, text in rows.filter(pl.col("flags") != "").unique().iter_rows():
            found[group].update(_flags.split(text))
        return found[:-1]

    def marked(self, name: str, flag: str) -> Mask:
        """Which rows have this flag in a column of flags."""
        column = self.column(name).cast(pl.String)
        if is_constant(column):
            return np.full(self.height, flag in column[0])
        return column.str.contains(flag, literal=True).fill_null(False).to_numpy()


def _read_weights(name: str, values: Array, measured: Mask, where: Where) -> Floats | None:
    """The weights, or None if they are all the same. A row without a value needs none."""
    if not len(values):
        return None
    lowest, highest = values.min(), values.max()
    if not 0 <= lowest <= highest < np.inf:
        faults = {"missing": np.isnan(values), "negative": values < 0, "infinite": np.isinf(values)}
        for fault, marked in faults.items():
            if len(rows := np.flatnonzero(marked & measured)):
                raise DataError(
                    f"The weight {name!r} is {fault} in {len(rows):,} row(s){where(pl.Series(rows))}. Each row with a "
                    "value needs a finite weight of 0 or more. Correct those rows, or filter them out."
                )
        values = np.where(measured, values, values[measured].max(initial=0))
        lowest, highest = values.min(), values.max()
    if not highest and measured.any():
        raise DataError(f"The weight {name!r} is 0 in every row.")
    if lowest == highest:
        return None
    if len(light := np.flatnonzero((values > 0) & (values < highest / _WIDEST))):
        raise DataError(
            f"The weight {name!r} is as large as {highest:.3g}, which is over {_WIDEST:g} times that of {len(light):,} "
            f"row(s){where(pl.Series(light))}. Check the largest weights, or give such light rows a weight of 0."
        )
    # Their squares must not overflow. A power of two loses no digit.
    return values if 1 / _WIDEST < highest < _WIDEST else np.ldexp(values, -np.frexp(highest)[1])
