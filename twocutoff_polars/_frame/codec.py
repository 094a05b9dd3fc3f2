"""The stored form of a frame's history: JSON, as the one category of the Enum column `twocutoff`."""

import json
from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache
from typing import Any

import polars as pl

from twocutoff_polars._errors import FormatError
from twocutoff_polars._frame.history import (
    CHECKSUM_COLUMN,
    FORMAT,
    ROLES_COLUMN,
    STACK_COLUMNS,
    History,
    Scoring,
    Zoning,
)
from twocutoff_polars._frame.lazy import Frame, dtype_of, names_of
from twocutoff_polars._frame.roles import Roles
from twocutoff_polars._risk.options import FitOptions
from twocutoff_polars._rules import RULES

_PREFIX = '{"format":'


def decode_roles(stored: Mapping[str, Any], base: Roles = Roles()) -> Roles:  # noqa: B008 (it is frozen)
    """A role that is not stored is as `base` has it."""
    given = {name: stored[name] for name in vars(base) if name in stored}
    given |= {name: tuple(own) for name, own in given.items() if isinstance(own, list)}
    return replace(base, **given)


def _differences(value: Any, base: Any) -> dict[str, Any]:
    """The fields in which one dataclass differs from another."""
    return {name: own for name, own in vars(value).items() if own != getattr(base, name)}


def encode_history(history: History) -> dict[str, Any]:
    """Only what differs from the defaults, since a CSV file repeats it on every row."""
    stored = {"format": FORMAT, **_differences(history.roles, Roles())}
    if scoring := history.scoring:
        options = scoring.options and _differences(scoring.options, FitOptions())
        stored["fit"] = {**_differences(scoring.roles, history.roles), "options": options}
    if zoning := history.zoning:
        stored["method"] = zoning.rule.name
        stored |= {"options": own} if (own := _differences(zoning.rule, type(zoning.rule)())) else {}
        stored |= _differences(zoning, Zoning(zoning.rule))
    if unusual := _usual_columns(history) ^ {*history.columns, ROLES_COLUMN}:
        stored["columns"] = sorted(unusual)
    return stored


def decode_history(stored: Mapping[str, Any]) -> History:
    if stored["format"] not in (1, 2, FORMAT):
        raise FormatError(
            f"The {ROLES_COLUMN!r} column has format {stored['format']}, and this release reads up to format "
            f"{FORMAT}. Upgrade twocutoff_polars."
        )
    if stored["format"] == 1:
        stored = _from_format_1(stored)
    roles, scoring, zoning = decode_roles(stored), None, None
    if fit := stored.get("fit"):
        scoring = Scoring(decode_roles(fit, roles), None if fit["options"] is None else FitOptions(**fit["options"]))
    if stored.get("method"):
        zoning = Zoning(
            RULES[stored["method"]](**stored.get("options", {})),
            stored.get("on_risk", False),
            stored.get("cross_validation"),
            stored.get("borrow", False),
            tuple(stored.get("vary_with", ())),
            tuple(stored.get("categorical", ())),
        )
    history = History(roles, scoring, zoning, stored_format=stored["format"])
    if "made" in stored:  # formats 1 and 2 list every column
        return replace(history, columns=(*stored["made"], ROLES_COLUMN))
    return replace(history, columns=tuple(sorted(_usual_columns(history) ^ set(stored.get("columns", ())))))


def _usual_columns(history: History) -> set[str]:
    """Those that steps add by default. The stored `columns` are the exceptions, either way."""
    columns = {"direction", CHECKSUM_COLUMN, ROLES_COLUMN, *(STACK_COLUMNS if history.roles.stacked else ())}
    if history.scoring:
        columns |= {"p_disease", "adjusted_risk", "fit_flags"}
    if zoning := history.zoning:
        columns |= {"c_L", "c_H", *zoning.rule.columns, "zone", "cutoff_flags"}
        columns |= {"cutoff_rows"} if zoning.in_sample else set()
    return columns


def _from_format_1(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Format 1 marked a predicted risk with `scored` alone, and kept no roles for it. Its LOESS was literal."""
    if stored["method"] == "sensspec":
        stored = {**stored, "options": {**stored["options"], "literal": True}}
    predicted = stored["scored"] and not stored["fit"]
    fit = {**stored, "options": None} if predicted else stored["fit"]
    return {**stored, "fit": fit}


def to_json(history: History) -> str:
    return json.dumps(encode_history(history), separators=(",", ":"), ensure_ascii=False)


def with_history(frame: Frame, history: History) -> Frame:
    text = to_json(history)
    if isinstance(frame, pl.LazyFrame):
        return frame.with_columns(pl.lit(text, pl.Enum([text])).alias(ROLES_COLUMN))
    return frame.hstack([_one_row(text).new_from_index(0, frame.height)])


@lru_cache(maxsize=64)
def _one_row(text: str) -> pl.Series:
    return pl.Series(ROLES_COLUMN, [text], pl.Enum([text]))


def history_of(frame: Frame) -> History:
    """The history that a frame carries. It is empty for a frame from elsewhere."""
    if ROLES_COLUMN not in names_of(frame):
        return History()
    dtype = dtype_of(frame, ROLES_COLUMN)
    texts = []
    if isinstance(dtype, pl.Enum):
        texts = dtype.categories.to_list()
    elif dtype in (pl.String, pl.Categorical):  # the Enum has been through CSV, pandas or DuckDB
        texts = frame.lazy().select(pl.col(ROLES_COLUMN).drop_nulls().unique()).collect().to_series().to_list()
    if not texts or not texts[0].startswith(_PREFIX):
        return History()
    if len(texts) > 1:
        raise FormatError(
            f"The {ROLES_COLUMN!r} column mixes rows from different analyses. Pass them to compare() apart."
        )
    return _parsed(texts[0])


@lru_cache(maxsize=64)
def _parsed(text: str) -> History:
    try:
        return decode_history(json.loads(text))
    except (json.JSONDecodeError, KeyError, TypeError) as error:
        raise FormatError(f"The {ROLES_COLUMN!r} column is damaged. Drop it, and name the columns instead.") from error
