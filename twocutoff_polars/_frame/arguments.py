"""From a call's arguments and a frame's stored roles to the roles in force, checked against the schema."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal, TypeAlias, TypedDict

import numpy as np
import polars as pl

from twocutoff_polars._errors import OptionError, check_choice, suggestion
from twocutoff_polars._frame.confounders import check_confounder_type
from twocutoff_polars._frame.lazy import Compute, Frame, dtype_of, names_of, positions, with_computed
from twocutoff_polars._frame.numbers import check_numeric_type
from twocutoff_polars._frame.outcomes import check_outcome_type, labels_of
from twocutoff_polars._frame.roles import COLUMN, CUTOFF_COLUMNS, FIT_COLUMNS, STACK_COLUMNS, Roles, stored_roles
from twocutoff_polars._frame.table import Table

Names: TypeAlias = str | Sequence[str]
Label: TypeAlias = str | int | float | bool
Labels: TypeAlias = Label | Sequence[Label]
Way: TypeAlias = Literal["auto", "higher", "lower"]
Direction: TypeAlias = Way | Mapping[str, Way]


class GroupRoles(TypedDict, total=False):
    by: Names | None
    biomarker_name: str | None
    positive: Labels | None
    negative: Labels | None
    subject: str | None


class OtherRoles(GroupRoles, total=False):
    direction: Direction | None
    risk: str | None


class RoleArguments(OtherRoles, total=False):
    """Roles named in a call, for frames that came from elsewhere or to override the stored ones."""

    biomarker: Names | None
    outcome: str | None


def column_names(option: str, given: object, schema: Collection[str]) -> tuple[str, ...]:
    names: list[Any] = [given] if isinstance(given, str) else list(given) if isinstance(given, Iterable) else [given]
    option += "=" * option.isidentifier()
    for name in names:
        if not isinstance(name, str):
            raise OptionError(f"{option} takes column names, got {name!r}.")
        if name not in schema:
            raise OptionError(f"{option} names the column {name!r}, which the frame lacks. {suggestion(name, schema)}")
        if names.count(name) > 1:
            raise OptionError(f"{option} names the column {name!r} twice.")
    return tuple(names)


def prepare(frame: Frame, given: Mapping[str, Any], *, anew: bool = False) -> tuple[Frame, Roles]:
    """The frame in the shape that the call needs, and its roles. `anew` sets aside the roles that it carries."""
    known = RoleArguments.__annotations__
    if unknown := [name for name in given if name not in known]:
        raise OptionError(f"Unknown argument {unknown[0]!r}. {suggestion(unknown[0], known)}")
    given = {name: value for name, value in given.items() if value is not None}
    stored = stored_roles(frame)
    if stored is None:
        roles = Roles()
    else:
        settled = "fit_direction" if stored.on_risk else "direction"
        made = (*stored.made, COLUMN)
        roles = replace(stored, made=made, marker_direction=settled if settled in made else None)
    schema = names_of(frame)
    for option in filter(given.__contains__, ("outcome", "biomarker_name", "subject", "risk")):
        if not isinstance(given[option], str):
            raise OptionError(f"{option} takes one column name, got {given[option]!r}.")
        column_names(option, given[option], schema)

    markers = column_names("biomarker", given["biomarker"], schema) if "biomarker" in given else None
    wide = markers is not None and not isinstance(given["biomarker"], str)
    if markers == () or (wide and "biomarker_name" in given):
        raise OptionError("biomarker takes one column, a list of columns, or one column with biomarker_name=.")
    same = markers in (None, (roles.marker,), (roles.risk,)) and not wide
    same = same or (wide and roles.stacked and markers == roles.markers and not anew)
    if same and given.get("biomarker_name", roles.name_column) != roles.name_column:
        same, markers = False, markers or roles.markers
    if not same:
        assert markers is not None
        frame, roles = _with_other_marker(frame, roles, markers, wide, given.get("biomarker_name"))
    if anew:
        kept = {name: getattr(roles, name) for name in ("markers", "stacked", "biomarker_name", "made")}
        roles = Roles(**kept)
    roles = _overridden(roles, given, frame)
    return _stack(frame, roles) if wide and not same else (frame, roles)


def _with_other_marker(
    frame: Frame, roles: Roles, markers: tuple[str, ...], wide: bool, name: str | None
) -> tuple[Frame, Roles]:
    """Forget what was derived for the marker before, and undo its stacking."""
    made = tuple(column for column in roles.made if column not in ("direction", "fit_direction"))
    dropped = [column for column in roles.made if column not in made]
    if roles.stacked and markers != ("value",):
        source = column_names("The frame's stacking", roles.source_columns, frame.collect_schema())
        frame = frame.filter(pl.struct(pl.nth(positions(frame, source))).is_first_distinct())
        dropped = [column for column in roles.made if column not in ("split", COLUMN, *markers)]
        made = tuple(column for column in roles.made if column not in dropped)
    if dropped:
        frame = frame.drop(dropped, strict=False)
    kept = {option: getattr(roles, option) for option in ("outcome", "positive", "negative", "by", "subject")}
    return frame, Roles(markers, wide, name or (None if wide else roles.biomarker_name), made=made, **kept)


def _overridden(roles: Roles, given: Mapping[str, Any], frame: Frame) -> Roles:
    schema = names_of(frame)
    changes = {option: given[option] for option in ("outcome", "subject", "risk") if option in given}
    if given.get("outcome", roles.outcome) != roles.outcome or "positive" in given:
        changes |= {"positive": (), "negative": ()}
    for option in ("positive", "negative"):
        if option in given:
            changes |= {option: labels_of(option, given[option]), "new_labels": True}
    if "by" in given:
        by = column_names("by", given["by"], schema)
        changes["by"] = tuple(name for name in by if name != roles.name_column)
    if "direction" in given:
        changes |= {"direction": _direction(given["direction"], roles), "new_direction": True}
    if given.get("risk", roles.risk) != roles.risk:
        changes |= {"fit": None, "scored": False}
    elif roles.risk is None and "adjusted_risk" in schema and "adjusted_risk" not in roles.made:
        changes["risk"] = "adjusted_risk"
    grouping = ("by", "outcome", "positive", "negative", "risk")
    regrouped = any(changes[name] != getattr(roles, name) for name in grouping if name in changes)
    roles = replace(roles, **changes, regrouped=regrouped) if changes else roles
    if clash := set(roles.positive) & set(roles.negative):
        raise OptionError(f"The label {clash.pop()!r} is both positive and negative.")
    for name in (*roles.markers, roles.risk):
        if name is not None and name in schema:
            check_numeric_type(name, dtype_of(frame, name))
    if roles.outcome is not None and roles.outcome in schema:
        check_outcome_type(roles.outcome, dtype_of(frame, roles.outcome))
        if roles.outcome in roles.markers:
            raise OptionError(f"The column {roles.outcome!r} cannot be both the biomarker and the outcome.")
    for name in roles.by:
        if name in ("biomarker", roles.outcome, roles.marker):
            advice = "Pass it as biomarker_name=." if name == "biomarker" else "by= names sites or subgroups."
            raise OptionError(f"The column {name!r} cannot be a key. {advice}")
        if name in schema and (dtype := dtype_of(frame, name)).is_nested():
            raise OptionError(f"The key {name!r} must hold plain values, but its type is {dtype}.")
    return roles


def _direction(given: object, roles: Roles) -> str | dict[str, str]:
    for way in given.values() if isinstance(given, Mapping) else [given]:
        check_choice("direction", way, ("auto", "higher", "lower"))
    if not isinstance(given, Mapping):
        return str(given)
    if roles.biomarker_name is None:
        check_direction_names(given, roles.markers)
    return {str(name): way for name, way in given.items()}


def check_direction_names(direction: Iterable[str], biomarkers: Collection[str]) -> None:
    for name in direction:
        if name not in biomarkers:
            raise OptionError(f"direction names {name!r}, which is not a biomarker. {suggestion(name, biomarkers)}")


def with_confounders(roles: Roles, given: Names | None, schema: pl.Schema) -> Roles:
    names = column_names("confounders", () if given is None else given, schema)
    parts = {roles.outcome: "the outcome", roles.subject: "the subject"}
    parts |= dict.fromkeys((roles.marker, *roles.markers), "the biomarker")
    parts |= dict.fromkeys(set(roles.made) & {*FIT_COLUMNS, *CUTOFF_COLUMNS}, "a result of an earlier step")
    for name in names:
        if name in parts:
            raise OptionError(f"The column {name!r} is {parts[name]}, so it cannot be a confounder. Leave it out.")
        check_confounder_type(name, schema[name])
    return replace(roles, confounders=names)


def reads(frame: Frame, roles: Roles, *needs: str, maybe: Iterable[str | None] = ()) -> list[str]:
    """The columns to read: the keys, those of the roles in `needs`, and those in `maybe` that exist."""
    schema = names_of(frame)
    hints = {
        "marker": "a biomarker: pass biomarker=, or start from the result of a step",
        "score": "the values that were classified: pass biomarker=",
        "outcome": "an outcome: pass outcome=",
        "risk": "a risk: run adjust first, or pass risk=",
    }
    names = [name for name in (roles.name_column, *roles.by) if name]
    for need in needs:
        if (name := getattr(roles, need)) is None:
            raise OptionError(f"This needs {hints[need]}.")
        names += name if isinstance(name, tuple) else [name]
    for name in names:
        if name not in schema:
            raise OptionError(f"The frame no longer has the column {name!r}, which its roles name. Keep it.")
    ours = [name for name in ("direction", "split") if name in roles.made]
    optional = [name for name in (*ours, *maybe) if name is not None and name in schema]
    return list(dict.fromkeys(names + optional))


def add_columns(
    frame: Frame, roles: Roles, names: Sequence[str], compute: Compute, schema: Mapping[str, Any], drop: Iterable[str]
) -> Frame:
    """Run a step: add its columns in place of those in `drop` that are ours, and store the roles."""
    dropped = [name for name in drop if name in roles.made]
    refuse_overwrite(frame, roles, [*schema, COLUMN])
    made = (*(name for name in roles.made if name not in (*dropped, *schema, COLUMN)), *schema)
    frame = with_computed(frame, names, compute, schema, [*dropped, COLUMN])
    return replace(roles, made=made).attached(frame)


def refuse_overwrite(frame: Frame, roles: Roles, names: Iterable[str]) -> None:
    schema = names_of(frame)
    if taken := [name for name in names if name in schema and name not in roles.made]:
        raise OptionError(
            f"This step adds the column {taken[0]!r}, but the frame has its own. "
            f"Rename yours first: .rename({{{taken[0]!r}: 'my_{taken[0]}'}})."
        )


def _stack(frame: Frame, roles: Roles) -> tuple[Frame, Roles]:
    """Repeat each row once per biomarker."""
    refuse_overwrite(frame, roles, STACK_COLUMNS)
    count = len(roles.markers)
    schema = {"source_row": pl.UInt32, "biomarker": pl.Array(pl.String, count), "value": pl.Array(pl.Float64, count)}

    def compute(rows: pl.DataFrame) -> pl.DataFrame:
        table = Table(rows, roles)
        values = np.column_stack([table.floats(name) for name in roles.markers])
        names = pl.Series([roles.markers], dtype=pl.Array(pl.String, count))
        return pl.DataFrame(
            {
                "source_row": np.arange(rows.height, dtype=np.uint32),
                "biomarker": names.new_from_index(0, rows.height),
                "value": pl.Series(values.ravel(), nan_to_null=True).reshape((rows.height, count)),
            }
        )

    names = [*roles.markers, *(name for name in roles.by if name in frame.collect_schema())]
    frame = with_computed(frame, names, compute, schema).explode("biomarker", "value")
    return frame, replace(roles, made=(*roles.made, *STACK_COLUMNS))
