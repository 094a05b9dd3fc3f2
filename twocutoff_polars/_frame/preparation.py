"""From a call's overrides and a frame's history to the roles in force, checked against the schema."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

import polars as pl

from twocutoff_polars._errors import OptionError, check_choice
from twocutoff_polars._frame.call import Call, refuse_overwrite
from twocutoff_polars._frame.codec import history_of
from twocutoff_polars._frame.columns import check_plain, find_column, find_columns
from twocutoff_polars._frame.confounders import check_confounder_type
from twocutoff_polars._frame.direction import SIGNS, check_direction_names
from twocutoff_polars._frame.history import (
    CHECKSUM_COLUMN,
    CUTOFF_COLUMNS,
    FIT_COLUMNS,
    PROBABILITY_COLUMN,
    STACK_COLUMNS,
    History,
)
from twocutoff_polars._frame.labels import same_names
from twocutoff_polars._frame.lazy import (
    ArrowStream,
    Frame,
    FrameT,
    as_frame,
    dtype_of,
    names_of,
    without,
)
from twocutoff_polars._frame.numbers import check_numeric_type
from twocutoff_polars._frame.outcomes import check_outcome_type, labels_of
from twocutoff_polars._frame.roles import Overrides, Roles
from twocutoff_polars._frame.stacking import stack, stacked_markers, unstack


def prepare(data: FrameT | ArrowStream, overrides: Overrides, *, anew: bool = False) -> Call[FrameT]:
    """The frame in the shape that the call needs. `anew` sets aside what earlier steps found."""
    frame = as_frame(data)
    history = history_of(frame)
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
        found["biomarker"] = markers[0] if isinstance(overrides.biomarker, str) else markers
    if isinstance(overrides.direction, Mapping):
        names = same_names([str(name) for name in overrides.direction], markers)
        found["direction"] = dict(zip(names, overrides.direction.values(), strict=True))
    return replace(overrides, **found) if found else overrides


def _other_marker(before: Roles, overrides: Overrides, anew: bool) -> Roles | None:
    """The roles of the call's markers, if they are not those of the earlier steps."""
    given, name = overrides.biomarker, overrides.biomarker_name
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
    if stacked_markers(frame, before) and not stays_long:
        frame, history = unstack(frame, history, used)
    stale = {"direction", "fit_direction"} & set(history.columns)
    roles = replace(before, markers=other.markers, stacked=other.stacked, biomarker_name=other.biomarker_name)
    roles = replace(roles, confounders=(), direction="auto", risk=None)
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
        changes["by"] = tuple(name for name in overrides.by if name != roles.name_column)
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
