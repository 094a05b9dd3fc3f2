"""One call on a frame: the roles in force, what it needs and reads, and how its result is made."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, cast

import polars as pl

from twocutoff_polars._errors import OptionError, as_list, check_choice
from twocutoff_polars._frame.columns import check_plain, find_column, find_columns, names_one, with_named
from twocutoff_polars._frame.confounders import check_confounder_type
from twocutoff_polars._frame.direction import SIGNS, check_direction_names
from twocutoff_polars._frame.history import (
    CHECKSUM_COLUMN,
    CONTRIBUTION,
    CUTOFF_COLUMNS,
    FIT_COLUMNS,
    PROBABILITY_COLUMN,
    ROLES_COLUMN,
    STACK_COLUMNS,
    History,
    history_of,
    with_history,
)
from twocutoff_polars._frame.labels import same_names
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
from twocutoff_polars._frame.reading import column_gone
from twocutoff_polars._frame.roles import Overrides, Roles
from twocutoff_polars._frame.stacking import source_columns, stack, stacked_markers, unstack
from twocutoff_polars._frame.table import Table

_HINTS = {
    "marker": "a biomarker: pass biomarker=, or start from the result of a step",
    "outcome": "an outcome: pass outcome=",
    "risk": "a risk: run adjust first, or pass risk=",
}


@dataclass(frozen=True)
class Call[FrameT: Frame]:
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
        names.append(roles.second)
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

    def with_second(self, name: str | None) -> Call[FrameT]:
        """For a cutoff step, which sends its gray zone to this column, or to none."""
        roles = self.roles
        if name is not None:
            name = find_column("second", name, self.frame)
            check_numeric_type(name, dtype_of(self.frame, name))
            taken = (roles.marker, roles.outcome, roles.subject, roles.weights, *roles.by, *self.history.columns)
            if name in taken:
                raise OptionError(f"The second test cannot be {name!r}, which has another role or is a step's result.")
        return replace(self, roles=replace(roles, second=name))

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


def prepare(data: FrameT | ArrowStream, overrides: Overrides, *, anew: bool = False) -> Call[FrameT]:
    """The frame in the shape that the call needs. `anew` sets aside what earlier steps found."""
    frame = as_frame(data)
    history = history_of(frame)
    if overrides.biomarker is not None:
        frame, biomarker = with_named("biomarker", overrides.biomarker, frame)
        overrides = replace(overrides, biomarker=biomarker)
    overrides = _with_the_frames_names(overrides, frame, history.roles)
    other = _other_marker(history.roles, overrides, anew)
    if other:
        frame, history = _forget_marker(frame, history, other, overrides.columns)
    if anew:
        frame, history = _start_over(frame, history, overrides)
    roles = _overridden(history, overrides, frame)
    _check_roles(roles, frame)
    if overrides.confounders is not None:
        _check_confounders(roles, frame, history)
    if overrides.risk not in (None, history.roles.risk):
        history = replace(history, scoring=None)
    if other and other.stacked:
        refuse_overwrite(frame, history, STACK_COLUMNS)
        frame, history = stack(frame, roles), replace(history, columns=(*history.columns, *STACK_COLUMNS))
    return Call(frame, roles, history, overrides, anew)


def _with_the_frames_names(overrides: Overrides, frame: Frame, before: Roles) -> Overrides:
    """The overrides, with each column under the name that the frame has for it."""
    found: dict[str, Any] = {}
    for option in ("outcome", "biomarker_name", "subject", "weights", "risk"):
        if (given := getattr(overrides, option)) is not None:
            found[option] = find_column(option, given, frame)
    if overrides.by is not None:
        found["by"] = find_columns("by", overrides.by, frame)
    markers, as_rows = before.markers, stacked_markers(frame, before)
    if overrides.confounders is not None:
        found["confounders"] = find_columns("confounders", overrides.confounders, frame, as_rows)
    if overrides.biomarker is not None:
        markers = find_columns("biomarker", overrides.biomarker, frame, as_rows)
        found["biomarker"] = markers[0] if names_one(overrides.biomarker) else markers
    if isinstance(overrides.direction, Mapping):
        names = same_names([str(name) for name in overrides.direction], markers)
        found["direction"] = dict(zip(names, overrides.direction.values(), strict=True))
    return replace(overrides, **found) if found else overrides


def _other_marker(before: Roles, overrides: Overrides, anew: bool) -> Roles | None:
    """The roles of the call's markers, if they are not those of the earlier steps."""
    given, name = cast(tuple[str | Sequence[str] | None, str | None], (overrides.biomarker, overrides.biomarker_name))
    listed = given is not None and not isinstance(given, str)
    markers = given if given is not None else before.marker or ()
    markers = (markers,) if isinstance(markers, str) else tuple(markers)
    if listed and (not markers or name is not None):
        raise OptionError("biomarker takes one column, a list of columns, or one column with biomarker_name=.")
    if listed:
        same = before.stacked and markers == before.markers and not anew
    else:
        same = given in (None, before.marker, before.risk) and name in (None, before.name_column)
    return None if same else Roles(markers, listed, name or (None if listed else before.biomarker_name))


def _start_over(frame: Frame, history: History, overrides: Overrides) -> tuple[Frame, History]:
    """Keep the frame's shape, and how its rows stand for the population."""
    before = history.roles
    roles = Roles(before.markers, before.stacked, before.biomarker_name)
    stale = {"split", PROBABILITY_COLUMN}
    if overrides.outcome is not None:  # a prediction has none
        roles = replace(roles, weights=before.weights)
    if overrides.outcome is not None and overrides.outcome == before.outcome:
        roles, stale = replace(roles, verification=before.verification), {"split"}
    columns = tuple(name for name in history.columns if name not in stale)
    return without(frame, stale & set(history.columns)), History(roles, columns=columns)


def _forget_marker(frame: Frame, history: History, other: Roles, used: Collection[str]) -> tuple[Frame, History]:
    """Drop what was found for the marker before, and undo its stacking. The other roles stay."""
    before = history.roles
    stays_long = other.markers == ("value",) or other.biomarker_name == "biomarker"
    names = set(names_of(frame))
    renamed = "biomarker" in names and "value" not in names and other.marker in before.markers  # by hand, to one marker
    if before.stacked and not (stays_long or renamed):
        if gone := {"biomarker", "value"} - names:  # each person would count once for each marker
            raise column_gone(min(gone))
        frame, history = unstack(frame, history, used)
    stale = {"direction", "fit_direction"} & set(history.columns)
    roles = replace(before, markers=other.markers, stacked=other.stacked, biomarker_name=other.biomarker_name)
    roles = replace(roles, confounders=(), direction="auto", risk=None, second=None)
    return without(frame, stale), History(
        roles, None, None, tuple(n for n in history.columns if n not in stale), history.stored_format
    )


def _overridden(history: History, overrides: Overrides, frame: Frame) -> Roles:
    roles, columns = history.roles, names_of(frame)
    changes: dict[str, Any] = {}
    if overrides.outcome not in (None, roles.outcome) or overrides.positive is not None:
        changes |= {"positive": (), "negative": ()}
    for option in ("outcome", "subject", "weights", "verification", "risk", "positive", "negative"):
        if (given := getattr(overrides, option)) is not None:
            changes[option] = labels_of(option, given) if option in ("positive", "negative") else given
    if overrides.verification is not None:
        check_choice("verification", overrides.verification, ("correct", "ignore"))
    if overrides.by is not None:
        changes["by"] = tuple(name for name in as_list(overrides.by) if name != roles.name_column)
    if overrides.confounders is not None:
        changes["confounders"] = overrides.confounders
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
    for name in (*roles.markers, roles.risk, roles.weights):
        if name is not None and name in present:
            check_numeric_type(name, dtype(name))
    for part, name in (("outcome", roles.outcome), ("subject", roles.subject), ("weights", roles.weights)):
        if name in roles.markers:
            raise OptionError(f"The column {name!r} cannot be both the biomarker and the {part}.")
    if roles.outcome is not None and roles.outcome in present:
        check_outcome_type(roles.outcome, dtype(roles.outcome))
    for name in roles.by:
        if name in ("biomarker", roles.outcome, roles.marker, *roles.markers):
            advice = "Pass it as biomarker_name=." if name == "biomarker" else "by= names sites or subgroups."
            raise OptionError(f"The column {name!r} cannot be a key. {advice}")
    for name in (*roles.keys, roles.subject):
        if name is not None and name in present:
            check_plain("subject" if name == roles.subject else "key", name, frame)


def _check_confounders(roles: Roles, frame: Frame, history: History) -> None:
    results = set(history.columns) & {*FIT_COLUMNS, *CUTOFF_COLUMNS, PROBABILITY_COLUMN, CHECKSUM_COLUMN}
    parts = {roles.outcome: "the outcome", roles.subject: "the subject"}
    parts |= dict.fromkeys((roles.marker, *roles.markers), "the biomarker")
    parts |= dict.fromkeys(results, "a result of an earlier step")
    for name in roles.confounders:
        if name in parts:
            raise OptionError(f"The column {name!r} is {parts[name]}, so it cannot be a confounder. Leave it out.")
        check_confounder_type(name, dtype_of(frame, find_column("confounders", name, frame)))
