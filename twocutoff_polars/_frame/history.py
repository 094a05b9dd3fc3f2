"""What earlier steps did to a frame, and how that is stored: as JSON, the one category of the column `twocutoff`."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import polars as pl

from twocutoff_polars._errors import FormatError
from twocutoff_polars._frame.lazy import Frame, dtype_of, names_of
from twocutoff_polars._frame.roles import Roles
from twocutoff_polars._risk.options import FitOptions
from twocutoff_polars._rules import RULES
from twocutoff_polars._rules.base import Rule
from twocutoff_polars._rules.fixed import Fixed

FORMAT = 3
ROLES_COLUMN = "twocutoff"
CHECKSUM_COLUMN = "twocutoff_check"
PROBABILITY_COLUMN = "outcome_chance"
TABLE_COLUMN = "cutoff_table"
CONTRIBUTION = "contribution_"  # the start of the columns that explain a risk
STACK_COLUMNS = ("source_row", "biomarker", "value")
FIT_COLUMNS = ("p_disease", "adjusted_risk", "direction", "fit_flags", "fit_rounds", "fit_direction", "split")
RULE_COLUMNS = tuple(dict.fromkeys(name for rule in RULES.values() for name in rule.columns))
SECOND_CUTOFFS = ("second_c_L", "second_c_H")
REFLEX_COLUMNS = ("second_direction", *SECOND_CUTOFFS, "reflex")
CUTOFF_COLUMNS = (
    "c_L",
    "c_H",
    *RULE_COLUMNS,
    *REFLEX_COLUMNS,
    "zone",
    "cutoff_flags",
    "cutoff_rows",
    TABLE_COLUMN,
    "fold",
)


@dataclass(frozen=True)
class Scoring:
    """How the rows got their risk."""

    roles: Roles
    options: FitOptions | None = None  # those of `adjust`; None if a model from other rows predicted the risk


@dataclass(frozen=True)
class Zoning:
    """How the rows got their zones."""

    rule: Rule
    on_risk: bool = False  # the cutoffs apply to the risk, not to the marker
    cross_validation: Mapping[str, Any] | None = None
    borrow: bool = False  # the sites borrow from each other
    vary_with: tuple[str, ...] = ()  # the columns by which the cutoffs are looked up
    categorical: tuple[bool, ...] = ()  # which of those hold categories

    @property
    def uses_risk(self) -> bool:
        return self.on_risk or "risk" in self.rule.needs

    @property
    def in_sample(self) -> bool:
        """Whether the train rows set their own cutoffs."""
        return self.rule.from_data and not self.cross_validation

    @property
    def applies_to(self) -> str:
        return "risk" if self.on_risk else "biomarker"

    @property
    def label(self) -> str:
        words = {"borrowed": self.borrow, "varying": self.vary_with, "risk": self.on_risk, "cv": self.cross_validation}
        return "_".join([self.rule.name, *(word for word, holds in words.items() if holds)])


@dataclass(frozen=True)
class History:
    roles: Roles = Roles()  # noqa: RUF009 (it is frozen); those of the last step
    scoring: Scoring | None = None
    zoning: Zoning | None = None
    columns: tuple[str, ...] = ()  # those that steps added, which are ours to replace
    stored_format: int = FORMAT  # the one that the frame's checksum was written in

    @property
    def fit_options(self) -> FitOptions | None:
        """The options of the model, if it was fitted to these very rows."""
        return None if self.scoring is None else self.scoring.options

    @property
    def derived_rule(self) -> Rule | None:
        """The rule of the zones, if their cutoffs came from these very rows."""
        return self.zoning.rule if self.zoning and self.zoning.rule.from_data else None

    @property
    def saw_outcomes(self) -> bool:
        """Whether the risk, the cutoffs or the split rest on these rows' outcomes."""
        return self.fit_options is not None or self.derived_rule is not None or "split" in self.columns

    @property
    def read_outcomes(self) -> bool:
        """That, or fixed cutoffs were checked against them for their direction."""
        return self.saw_outcomes or (self.zoning is not None and not self.on_risk)

    @property
    def weighting(self) -> list[str]:
        """The columns by which the last step weighted the rows."""
        return [*filter(None, [self.roles.weights]), *(name for name in self.columns if name == PROBABILITY_COLUMN)]

    @property
    def on_risk(self) -> bool:
        return self.zoning is not None and self.zoning.on_risk

    @property
    def sites(self) -> tuple[str, ...]:
        """Every key that a step has used, or has left out in turn."""
        how = (self.zoning and self.zoning.cross_validation) or {}
        keys = (*(self.scoring.roles.by if self.scoring else ()), *self.roles.by, how.get("leave_out"))
        return tuple(key for key in dict.fromkeys(keys) if key is not None)

    @property
    def vary_with(self) -> tuple[str, ...]:
        return () if self.zoning is None else self.zoning.vary_with

    @property
    def boundary(self) -> str:
        return "both" if self.zoning is None else self.zoning.rule.boundary

    @property
    def method(self) -> str:
        return "external" if self.zoning is None else self.zoning.label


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


def encode_history_in_full(history: History) -> dict[str, Any]:
    """For the mirror, whose readers do not know the defaults. This is format 2."""
    scoring, zoning = history.scoring, history.zoning
    return {
        "format": 2,
        **vars(history.roles),
        "fit": scoring and {**vars(scoring.roles), "options": scoring.options and vars(scoring.options)},
        "method": zoning and zoning.rule.name,
        "options": vars(zoning.rule) if zoning else {},
        **{name: own for name, own in vars(zoning or Zoning(Fixed())).items() if name != "rule"},
        "made": [name for name in history.columns if name != ROLES_COLUMN],
    }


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
        rule, options = RULES[stored["method"]], stored.get("options", {})
        if stored["format"] < 3 and hasattr(rule, "estimator") and not options.get("confidence"):
            options = {"estimator": "sample", **options}  # there was no other
        zoning = Zoning(
            rule(**options),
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
        columns |= {"fit_rounds"} if history.scoring.options else set()
    if zoning := history.zoning:
        columns |= {"c_L", "c_H", *zoning.rule.columns, "zone", "cutoff_flags"}
        columns |= {"cutoff_rows"} if zoning.in_sample else set()
        columns |= set(REFLEX_COLUMNS) if history.roles.second else set()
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
