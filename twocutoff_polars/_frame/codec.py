"""The stored form of a frame's history: JSON, as the one category of the Enum column `twocutoff`."""

import json
from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache
from typing import Any

import polars as pl

from twocutoff_polars._errors import FormatError
from twocutoff_polars._frame.history import ROLES_COLUMN, History, Scoring, Zoning
from twocutoff_polars._frame.lazy import Frame, dtype_of, names_of
from twocutoff_polars._frame.roles import Roles
from twocutoff_polars._risk.options import FitOptions
from twocutoff_polars._rules import RULES

FORMAT = 2
_PREFIX = '{"format":'


def encode_roles(roles: Roles) -> dict[str, Any]:
    return {
        "markers": roles.markers,
        "stacked": roles.stacked,
        "biomarker_name": roles.biomarker_name,
        "outcome": roles.outcome,
        "positive": roles.positive,
        "negative": roles.negative,
        "by": roles.by,
        "subject": roles.subject,
        "confounders": roles.confounders,
        "direction": roles.direction,
        "risk": roles.risk,
        "weights": roles.weights,
        "verification": roles.verification,
        "earlier_markers": roles.earlier_markers,
    }


def decode_roles(stored: Mapping[str, Any]) -> Roles:
    return Roles(
        markers=tuple(stored["markers"]),
        stacked=stored["stacked"],
        biomarker_name=stored["biomarker_name"],
        outcome=stored["outcome"],
        positive=tuple(stored["positive"]),
        negative=tuple(stored["negative"]),
        by=tuple(stored["by"]),
        subject=stored["subject"],
        confounders=tuple(stored["confounders"]),
        direction=stored["direction"],
        risk=stored["risk"],
        weights=stored.get("weights"),  # format 1 had none of these
        verification=stored.get("verification"),
        earlier_markers=tuple(stored.get("earlier_markers", ())),
    )


def encode_scoring(scoring: Scoring) -> dict[str, Any]:
    return {**encode_roles(scoring.roles), "options": scoring.options and vars(scoring.options)}


def decode_scoring(stored: Mapping[str, Any]) -> Scoring:
    return Scoring(decode_roles(stored), stored["options"] and FitOptions(**stored["options"]))


def encode_history(history: History) -> dict[str, Any]:
    zoning = history.zoning
    return {
        "format": FORMAT,
        **encode_roles(history.roles),
        "fit": history.scoring and encode_scoring(history.scoring),
        "method": zoning and zoning.rule.name,
        "options": vars(zoning.rule) if zoning else {},
        "on_risk": history.on_risk,
        "cross_validation": zoning and zoning.cross_validation,
        "borrow": bool(zoning and zoning.borrow),
        "vary_with": history.vary_with,
        "categorical": zoning.categorical if zoning else (),
        "made": [name for name in history.columns if name != ROLES_COLUMN],
    }


def decode_history(stored: Mapping[str, Any]) -> History:
    if stored["format"] == 1:
        stored = _from_format_1(stored)
    if stored["format"] != FORMAT:
        raise FormatError(
            f"The {ROLES_COLUMN!r} column has format {stored['format']}, and this release reads up to format "
            f"{FORMAT}. Upgrade twocutoff_polars."
        )
    zoning = None
    if stored["method"]:
        rule = RULES[stored["method"]](**stored["options"])
        varying = tuple(stored["vary_with"]), tuple(stored["categorical"])
        zoning = Zoning(rule, stored["on_risk"], stored["cross_validation"], stored["borrow"], *varying)
    scoring = stored["fit"] and decode_scoring(stored["fit"])
    return History(decode_roles(stored), scoring, zoning, tuple(stored["made"]))


def _from_format_1(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Format 1 marked a predicted risk with `scored` alone, and kept no roles for it. Its LOESS was literal."""
    if stored["method"] == "sensspec":
        stored = {**stored, "options": {**stored["options"], "literal": True}}
    predicted = stored["scored"] and not stored["fit"]
    fit = {**stored, "options": None} if predicted else stored["fit"]
    return {**stored, "format": 2, "fit": fit, "borrow": False, "vary_with": (), "categorical": ()}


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
        history = decode_history(json.loads(text))
    except (json.JSONDecodeError, KeyError, TypeError) as error:
        raise FormatError(f"The {ROLES_COLUMN!r} column is damaged. Drop it, and name the columns instead.") from error
    return replace(history, columns=(*history.columns, ROLES_COLUMN))
