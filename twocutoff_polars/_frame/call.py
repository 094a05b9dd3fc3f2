"""One call on a frame: its overrides and the frame's history become the roles in force, checked against the schema."""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Generic, cast

import polars as pl

from twocutoff_polars._errors import OptionError, check_choice, suggestion
from twocutoff_polars._frame.codec import history_of, with_history
from twocutoff_polars._frame.confounders import check_confounder_type
from twocutoff_polars._frame.direction import SIGNS, check_direction_names
from twocutoff_polars._frame.history import (
    CUTOFF_COLUMNS,
    FIT_COLUMNS,
    ROLES_COLUMN,
    SEAL_COLUMN,
    STACK_COLUMNS,
    History,
)
from twocutoff_polars._frame.lazy import (
    ArrowStream,
    Frame,
    FrameT,
    as_frame,
    dtype_of,
    names_of,
    table_from,
    with_computed,
    without,
)
from twocutoff_polars._frame.numbers import check_numeric_type
from twocutoff_polars._frame.outcomes import check_outcome_type, labels_of
from twocutoff_polars._frame.roles import Names, Overrides, Roles
from twocutoff_polars._frame.stacking import source_columns, stack, unstack
from twocutoff_polars._frame.table import Table, column_gone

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
            self.require_columns(name)

    def require_columns(self, *names: str | None) -> None:
        for name in names:
            if name is not None and not self.has(name):
                raise column_gone(name)

    def reads(self, *extra: str | None) -> list[str]:
        """The columns to read: those of the roles and of earlier steps, and those in `extra` that exist."""
        roles, history = self.roles, self.history
        self.require_columns(*roles.keys, "split" if "split" in history.columns else None)
        names = [*roles.keys, roles.marker, *roles.markers, roles.outcome, roles.subject, roles.risk]
        if not self.anew:
            names += [history.roles.risk, *(name for name in history.columns if name != "p_disease")]
        names += [*source_columns(roles, history), *extra]
        return [name for name in dict.fromkeys(names) if name is not None and self.has(name)]

    @property
    def model_columns(self) -> tuple[str | None, ...]:
        """What the model saw, for a call that checks its risk or fits it again."""
        if self.history.scoring is None:
            return ()
        roles = self.history.scoring.roles
        return (*roles.by, *roles.confounders, roles.outcome, roles.subject)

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
        refuse_overwrite(self.frame, self.history, [*schema, ROLES_COLUMN])
        dropped = [name for name in self.history.columns if name in (*replaces, *schema, SEAL_COLUMN, ROLES_COLUMN)]
        columns = (*(name for name in self.history.columns if name not in dropped), *schema)
        frame = with_computed(self.frame, self.reads(*extra), lambda rows: compute(self.table(rows)), schema, dropped)
        return cast(FrameT, with_history(frame, replace(after, columns=columns)))

    def with_confounders(self, given: Names | None) -> "Call[FrameT]":
        roles, results = self.roles, set(self.history.columns) & {*FIT_COLUMNS, *CUTOFF_COLUMNS, SEAL_COLUMN}
        parts = {roles.outcome: "the outcome", roles.subject: "the subject"}
        parts |= dict.fromkeys((roles.marker, *roles.markers), "the biomarker")
        parts |= dict.fromkeys(results, "a result of an earlier step")
        names = column_names("confounders", () if given is None else given, [*names_of(self.frame), *roles.markers])
        for name in names:
            if name in parts:
                raise OptionError(f"The column {name!r} is {parts[name]}, so it cannot be a confounder. Leave it out.")
            check_confounder_type(name, dtype_of(self.frame, name))
        return replace(self, roles=replace(roles, confounders=names))


def prepare(data: FrameT | ArrowStream, overrides: Overrides, *, anew: bool = False) -> Call[FrameT]:
    """The frame in the shape that the call needs. `anew` sets aside all that earlier steps did."""
    frame = as_frame(data)
    history = history_of(frame)
    for option in ("outcome", "biomarker_name", "subject", "risk"):
        if not isinstance(name := getattr(overrides, option), str | None):
            raise OptionError(f"{option} takes one column name, got {name!r}.")
        if name is not None:
            column_names(option, name, names_of(frame))
    other = _other_marker(frame, history.roles, overrides, anew)
    if other:
        frame, history = _forget_marker(frame, history, other)
    if anew:
        roles = history.roles
        frame = without(frame, ["split"]) if "split" in history.columns else frame
        columns = tuple(name for name in history.columns if name != "split")
        history = History(Roles(roles.markers, roles.stacked, roles.biomarker_name), columns=columns)
    roles = _overridden(history, overrides, frame)
    _check_roles(roles, frame)
    if overrides.risk not in (None, history.roles.risk):
        history = replace(history, scoring=None)
    if other and other.stacked:
        refuse_overwrite(without(frame, roles.markers), history, STACK_COLUMNS)
        frame, history = stack(frame, roles), replace(history, columns=(*history.columns, *STACK_COLUMNS))
    return Call(frame, roles, history, overrides, anew)


def column_names(option: str, given: object, columns: Collection[str]) -> tuple[str, ...]:
    """The columns that an argument names, as one name or a list."""
    names: list[Any] = [given] if isinstance(given, str) or not isinstance(given, Iterable) else list(given)
    option = f"{option}=" if option.isidentifier() else option
    present, seen = set(columns), set()
    for name in names:
        if not isinstance(name, str):
            raise OptionError(f"{option} takes column names, got {name!r}.")
        if name not in present:
            raise OptionError(f"{option} names the column {name!r}, which the frame lacks. {suggestion(name, columns)}")
        if name in seen:
            raise OptionError(f"{option} names the column {name!r} twice.")
        seen.add(name)
    return tuple(names)


def refuse_overwrite(frame: Frame, history: History, names: Iterable[str]) -> None:
    theirs = set(names_of(frame)) - {*history.columns, SEAL_COLUMN}
    if taken := [name for name in names if name in theirs]:
        raise OptionError(
            f"This step adds the column {taken[0]!r}, but the frame has its own. "
            f"Rename yours first: .rename({{{taken[0]!r}: 'my_{taken[0]}'}})."
        )


def _other_marker(frame: Frame, before: Roles, overrides: Overrides, anew: bool) -> Roles | None:
    """The roles of the call's markers, if they are not those of the earlier steps."""
    given, name = overrides.biomarker, overrides.biomarker_name
    listed = given is not None and not isinstance(given, str)
    markers: tuple[str, ...] = () if before.marker is None else (before.marker,)
    if given is not None:
        markers = column_names("biomarker", given, [*names_of(frame), *(before.markers if before.stacked else ())])
    if listed and (not markers or name is not None):
        raise OptionError("biomarker takes one column, a list of columns, or one column with biomarker_name=.")
    if listed:
        same = before.stacked and markers == before.markers and not anew
    else:
        same = given in (None, before.marker, before.risk) and name in (None, before.name_column)
    return None if same else Roles(markers, listed, name or (None if listed else before.biomarker_name))


def _forget_marker(frame: Frame, history: History, other: Roles) -> tuple[Frame, History]:
    """Drop what was found for the marker before, and undo its stacking. The other roles stay."""
    before = history.roles
    if before.stacked and other.markers != ("value",):
        frame, history = unstack(frame, history)
    stale = {"direction", "fit_direction"} & set(history.columns)
    roles = replace(before, markers=other.markers, stacked=other.stacked, biomarker_name=other.biomarker_name)
    roles = replace(roles, confounders=(), direction="auto", risk=None)
    return without(frame, stale), History(roles, columns=tuple(n for n in history.columns if n not in stale))


def _overridden(history: History, overrides: Overrides, frame: Frame) -> Roles:
    roles, columns = history.roles, names_of(frame)
    changes: dict[str, Any] = {}
    if overrides.outcome not in (None, roles.outcome) or overrides.positive is not None:
        changes |= {"positive": (), "negative": ()}
    for option in ("outcome", "subject", "risk", "positive", "negative"):
        if (given := getattr(overrides, option)) is not None:
            changes[option] = labels_of(option, given) if option in ("positive", "negative") else given
    if overrides.by is not None:
        changes["by"] = tuple(name for name in column_names("by", overrides.by, columns) if name != roles.name_column)
    if overrides.direction is not None:
        changes["direction"] = _checked_direction(overrides.direction, roles)
    if roles.risk is None and "adjusted_risk" in columns and "adjusted_risk" not in history.columns:
        changes.setdefault("risk", "adjusted_risk")
    return replace(roles, **changes)


def _checked_direction(given: object, roles: Roles) -> str | dict[str, str]:
    for way in given.values() if isinstance(given, Mapping) else [given]:
        check_choice("direction", way, SIGNS)
    if roles.biomarker_name is None:
        check_direction_names(given, roles.markers)
    return {str(name): way for name, way in given.items()} if isinstance(given, Mapping) else str(given)


def _check_roles(roles: Roles, frame: Frame) -> None:
    present = set(names_of(frame))
    schema = frame.collect_schema() if isinstance(frame, pl.LazyFrame) else None

    def dtype(name: str) -> pl.DataType:
        return dtype_of(frame, name) if schema is None else schema[name]

    if clash := set(roles.positive) & set(roles.negative):
        raise OptionError(f"The label {clash.pop()!r} is both positive and negative.")
    for name in (*roles.markers, roles.risk):
        if name is not None and name in present:
            check_numeric_type(name, dtype(name))
    for part, name in (("outcome", roles.outcome), ("subject", roles.subject)):
        if name in roles.markers:
            raise OptionError(f"The column {name!r} cannot be both the biomarker and the {part}.")
    if roles.outcome is not None and roles.outcome in present:
        check_outcome_type(roles.outcome, dtype(roles.outcome))
    for name in roles.by:
        if name in ("biomarker", roles.outcome, roles.marker, *roles.markers):
            advice = "Pass it as biomarker_name=." if name == "biomarker" else "by= names sites or subgroups."
            raise OptionError(f"The column {name!r} cannot be a key. {advice}")
        if name in present and dtype(name).is_nested():
            raise OptionError(f"The key {name!r} must hold plain values, but its type is {dtype(name)}.")
