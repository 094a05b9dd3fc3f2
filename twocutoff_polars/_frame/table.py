"""What every step and summary works on: a frame's columns, their provenance, and the correction for verification."""

import weakref
from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property

import numpy as np
import polars as pl

from twocutoff_polars import _flags
from twocutoff_polars._frame.checksum import new_checksum
from twocutoff_polars._frame.groups import Groups
from twocutoff_polars._frame.history import History
from twocutoff_polars._frame.provenance import Provenance
from twocutoff_polars._frame.reading import NO_HISTORY, NO_OVERRIDES, Reader
from twocutoff_polars._frame.roles import Overrides, Roles
from twocutoff_polars._frame.verification import NEGLIGIBLE, Correction, correction_of, gap_note
from twocutoff_polars._runtime.arrays import Array, Floats, Integers, Mask
from twocutoff_polars._stats.proportions import GRAY
from twocutoff_polars._stats.sample import Sample

_MOST_UNTESTED = 0.2  # they would hide a fifth of the second test's errors: half a point, at the default targets


class Table(Reader):
    def __init__(
        self,
        rows: pl.DataFrame,
        roles: Roles,
        history: History = NO_HISTORY,
        overrides: Overrides = NO_OVERRIDES,
        *,
        apart: bool = False,
        for_step: bool = False,
    ) -> None:
        """`apart` makes the train and test rows separate groups."""
        super().__init__(rows, roles, history, overrides)
        self._apart = apart and self.ours("split") and "split" not in roles.by
        self._for_step = for_step

    @cached_property
    def groups(self) -> Groups:
        return self.grouped([*self.roles.by, "split"] if self._apart else self.roles.by)

    def with_keys(self, by: Iterable[str]) -> Table:
        """The same rows, in other groups."""
        return Table(self.rows, replace(self.roles, by=tuple(by)), self.history, self.overrides, apart=True)

    @property
    def together(self) -> Table:
        """The same rows, with train and test rows in one group."""
        return self._unsplit if self._apart else self

    @cached_property
    def _unsplit(self) -> Table:
        return Table(self.rows, self.roles, self.history, self.overrides)

    @cached_property
    def of_second_test(self) -> Table:
        """The same rows and groups, with the second test as their marker, and no results."""
        roles = replace(self.roles, markers=(str(self.roles.second),), second=None, verification="ignore")
        history = History(columns=("split",) if self.ours("split") else ())
        table = Table(self.rows, replace(roles, direction="auto"), history)
        table.blank = self.blank
        return table

    @cached_property
    def lacks_second_tests(self) -> Mask:
        """In which groups so many of those who need the second test lack it, that its errors go unseen."""
        if not (self.roles.second and all(map(self.has, self.zone_columns))):
            return np.zeros(len(self.groups), bool)
        needed = (self.first_zone == GRAY) & (self.outcome >= 0) & self.counted
        return self.groups.count(needed & np.isnan(self.second)) > _MOST_UNTESTED * self.groups.count(needed)

    @cached_property
    def provenance(self) -> Provenance:
        return Provenance(weakref.proxy(self))  # a cycle would keep every column until the garbage collector ran

    @cached_property
    def correction(self) -> Correction | None:
        """For selective verification, if the roles ask for it."""
        if not self.corrects:
            return None
        if self._apart:
            return self.together.correction
        return correction_of(self, self.provenance.changes, self._for_step)

    @cached_property
    def uncorrectable(self) -> Mask:
        """Which groups have a range of values in which nobody has an outcome."""
        groups = self.groups
        if self.correction is None:
            return np.zeros(len(groups), bool)
        weight = ~np.isnan(self.tested) * (1.0 if self.weight is None else self.weight)
        return groups.sum(weight * (self.correction.probability == 0)) > NEGLIGIBLE * groups.sum(weight)

    def gap_notes(self) -> list[str]:
        """A sentence for each of the first few of those groups."""
        if self.correction is None:
            return []
        return [gap_note(self, group, self.correction) for group in np.flatnonzero(self.uncorrectable)[:5].tolist()]

    @cached_property
    def p_verified(self) -> Floats | None:
        """Each row's probability of verification, as its inverse weighs the row. NaN in an uncorrectable group."""
        if self.correction is None:
            return None
        return np.where(self.groups.on_rows(self.uncorrectable, False), np.nan, self.correction.positive)

    @property
    def describes_everyone(self) -> bool:
        """Whether the gray zone's share is that of all rows, verified or not."""
        if self.correction is None:
            return False
        return self.correction.whole and np.array_equal(self.verified, self.outcome >= 0)

    def sample(self, values: Array, *uses: str) -> Sample:
        """`plain_sample`, with inverse probability weights where verification is corrected for."""
        sample = replace(self.plain_sample(values, *uses), p_verified=self.p_verified)
        if self.correction and not self.correction.whole and self.verified.all():
            # The unverified rows were dropped, so these stand for them in every respect.
            return replace(sample, weight=sample.label_weight, p_verified=None)
        return sample

    def flags(self) -> list[set[str]]:
        """Every flag that each group's rows carry."""
        scoring, zoning = self.history.scoring, self.history.zoning
        conditions = {"unverified_range": self.uncorrectable, "second_missing": self.lacks_second_tests}
        found = list(map(set, _flags.of_groups(len(self.groups), conditions)))
        for name in [*(["fit_flags"] if scoring else []), *(["cutoff_flags"] if zoning else [])]:
            found = [own | more for own, more in zip(found, self.flags_in(name), strict=True)]
        if scoring and not {*scoring.roles.by} <= {*self.roles.by}:
            found = [own - {"rests_on_others"} for own in found]  # true of a site, and not of several together
        if any("no_site" in own for own in found):  # nor is this, by which a table of cutoffs knows a pooled row
            labels = zip(found, self.groups.labels, strict=True)
            found = [own if None in label[1:] else own - {"no_site"} for own, label in labels]
        return found

    def checksum_for(self, after: History, signs: Integers, train: Mask, risk: Floats | None = None) -> pl.Series:
        """For a step that gives the groups these signs, and the rows this `risk` if it is a new one."""
        weights = [self.floats(after.roles.weights)] if self.has(after.roles.weights) else []
        weights += [self.correction.probability] if self.correction else []
        return new_checksum(self, after, weights, train, self.groups.on_rows(signs < 0, False), risk)
