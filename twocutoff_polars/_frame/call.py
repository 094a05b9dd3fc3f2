"""One call on a frame: what it needs, what it reads, and how its result is made."""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Generic, cast

import polars as pl

from twocutoff_polars._errors import OptionError
from twocutoff_polars._frame.codec import with_history
from twocutoff_polars._frame.history import (
    CHECKSUM_COLUMN,
    CONTRIBUTION,
    PROBABILITY_COLUMN,
    ROLES_COLUMN,
    History,
)
from twocutoff_polars._frame.lazy import (
    Frame,
    FrameT,
    names_of,
    table_from,
    with_computed,
)
from twocutoff_polars._frame.reading import column_gone
from twocutoff_polars._frame.roles import Overrides, Roles
from twocutoff_polars._frame.stacking import source_columns
from twocutoff_polars._frame.table import Table

_HINTS = {
    "marker": "a biomarker: pass biomarker=, or start from the result of a step",
    "outcome": "an outcome: pass outcome=",
    "risk": "a risk: run adjust first, or pass risk=",
}


@dataclass(frozen=True)
class Call(Generic[FrameT]):
    frame: Frame
    roles: Roles  # in force for this call
    history: History  # as far as it bears on this call's marker
    overrides: Overrides
    anew: bool = False  # the call starts over, so it reads nothing that earlier steps left

    @cached_property
    def _names(self) -> set[str]:
        return set(names_of(self.frame))

    def has(self, name: str | None) -> bool:
        return name in self._names

    def require(self, *needs: str) -> None:
        """Refuse now, and not when a plan is collected, if one of these roles is not set or its column has gone."""
        for need in needs:
            name = getattr(self.roles, need)
            if name is None and need in _HINTS:
                raise OptionError(f"This needs {_HINTS[need]}.")
            self.require_columns(name, self.roles.weights if need == "outcome" else None)

    def require_columns(self, *names: str | None) -> None:
        for name in names:
            if name is not None and not self.has(name):
                raise column_gone(name)

    def reads(self, *extra: str | None) -> list[str]:
        """The columns to read: those of the roles and of earlier steps, and those in `extra` that exist."""
        roles, history = self.roles, self.history
        self.require_columns(*roles.keys, "split" if "split" in history.columns else None)
        names = [*roles.keys, roles.marker, *roles.markers, roles.outcome, roles.subject, roles.weights, roles.risk]
        if roles.verification == "correct":
            names += [*roles.confounders, PROBABILITY_COLUMN]
        if not self.anew:
            names += [
                history.roles.risk,
                history.roles.weights,
                *history.vary_with,
                *history.sites,
                *(name for name in history.columns if name != "p_disease"),
            ]
        names += [*source_columns(roles, history), *extra]
        return [name for name in dict.fromkeys(names) if name is not None and self.has(name)]

    @property
    def model_columns(self) -> tuple[str | None, ...]:
        """What the model saw, for a call that checks its risk or fits it again."""
        if self.history.scoring is None:
            return ()
        roles = self.history.scoring.roles
        return (*roles.by, *roles.confounders, roles.outcome, roles.subject, roles.weights)

    def table(self, rows: pl.DataFrame, *, apart: bool = False) -> Table:
        return Table(rows, self.roles, self.history, self.overrides, apart=apart)

    def summary(self, compute: Callable[[Table], pl.DataFrame], *extra: str | None, apart: bool = True) -> FrameT:
        """The table that `compute` makes. `apart` makes the train and test rows separate groups."""
        return cast(FrameT, table_from(self.frame, self.reads(*extra), lambda r: compute(self.table(r, apart=apart))))

    def step(
        self,
        compute: Callable[[Table], Mapping[str, pl.Series]],
        schema: Mapping[str, Any],
        after: History,
        replaces: Collection[str],
        *extra: str | None,
    ) -> FrameT:
        """The frame with the columns in `schema`, in place of those in `replaces` that are ours, and its history."""
        corrects = self.roles.verification == "correct" and self.has(self.roles.outcome)
        schema = {**schema, PROBABILITY_COLUMN: pl.Float64} if corrects else schema

        def of_rows(rows: pl.DataFrame) -> Mapping[str, pl.Series]:
            table = Table(rows, self.roles, self.history, self.overrides, for_step=True)
            columns = dict(compute(table))
            if table.correction:
                columns[PROBABILITY_COLUMN] = pl.Series(table.correction.probability, nan_to_null=True)
            return columns

        refuse_overwrite(self.frame, self.history, [*schema, ROLES_COLUMN])
        replaced = (*replaces, *schema, PROBABILITY_COLUMN, CHECKSUM_COLUMN, ROLES_COLUMN)
        if "adjusted_risk" in schema:
            replaced += tuple(name for name in self.history.columns if name.startswith(CONTRIBUTION))
        dropped = [name for name in self.history.columns if name in replaced]
        columns = (*(name for name in self.history.columns if name not in dropped), *schema)
        frame = with_computed(self.frame, self.reads(*extra), of_rows, schema, dropped)
        return cast(FrameT, with_history(frame, replace(after, columns=columns)))


def refuse_overwrite(frame: Frame, history: History, names: Iterable[str]) -> None:
    theirs = set(names_of(frame)) - {*history.columns, CHECKSUM_COLUMN}
    if taken := [name for name in names if name in theirs]:
        raise OptionError(
            f"This step adds the column {taken[0]!r}, but the frame has its own. "
            f"Rename yours first: .rename({{{taken[0]!r}: 'my_{taken[0]}'}})."
        )
