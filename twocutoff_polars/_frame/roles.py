"""Which column plays which part. Roles travel with a frame, as the one category of the Enum column `twocutoff`."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from functools import lru_cache
from typing import Any

import polars as pl

from twocutoff_polars._errors import FormatError
from twocutoff_polars._frame.lazy import dtype_of, names_of

COLUMN = "twocutoff"
FORMAT = 1
_PREFIX = '{"format":'

FIT_COLUMNS = ("p_disease", "adjusted_risk", "direction", "fit_flags", "fit_direction", "split")
CUTOFF_COLUMNS = ("c_L", "c_H", "T_L", "T_H", "zone", "cutoff_flags", "cutoff_rows", "fold")
STACK_COLUMNS = ("source_row", "biomarker", "value")


@dataclass(frozen=True)
class Roles:
    markers: tuple[str, ...] = ()
    stacked: bool = False  # the markers were repeated into the columns `biomarker` and `value`
    biomarker_name: str | None = None  # for data that came long
    outcome: str | None = None
    positive: tuple[str, ...] = ()
    negative: tuple[str, ...] = ()
    by: tuple[str, ...] = ()
    subject: str | None = None
    confounders: tuple[str, ...] = ()
    direction: str | Mapping[str, str] = "auto"  # as it was asked for; the column `direction` has the answer
    risk: str | None = None
    scored: bool = False  # the model's columns belong to this marker
    fit: "Roles | None" = None  # the roles and options under which `adjust` ran on these rows
    method: str | None = None
    options: Mapping[str, Any] = field(default_factory=dict)
    on_risk: bool = False  # the cutoffs apply to the risk, not to the marker
    cross_validation: Mapping[str, Any] | None = None
    made: tuple[str, ...] = ()  # the columns that are ours to replace
    # Not stored: whether this very call named the labels or the direction, or changed what the groups or cases are.
    regrouped: bool = field(default=False, compare=False)
    new_labels: bool = field(default=False, compare=False)
    new_direction: bool = field(default=False, compare=False)
    # Not stored: the column in which the incoming frame has the marker's direction, if that is settled.
    marker_direction: str | None = field(default=None, compare=False)

    @property
    def marker(self) -> str | None:
        return "value" if self.stacked else next(iter(self.markers), None)

    @property
    def name_column(self) -> str | None:
        return "biomarker" if self.stacked else self.biomarker_name

    @property
    def score(self) -> str | None:
        """The column that the cutoffs apply to."""
        return self.risk if self.on_risk else self.marker

    @property
    def source_columns(self) -> tuple[str, ...]:
        """The columns that tell which stacked rows came from one row. Sites run apart each count from zero."""
        return ("source_row", *(self.fit or self).by) if self.stacked else ()

    @property
    def model_direction(self) -> str:
        """The column that holds the direction that the model used."""
        return "fit_direction" if "fit_direction" in self.made else "direction"

    @property
    def method_label(self) -> str:
        return (self.method or "external") + "_risk" * self.on_risk + "_cv" * bool(self.cross_validation)

    def asked_direction(self, biomarker: str | None) -> str:
        return self.direction if isinstance(self.direction, str) else self.direction.get(str(biomarker), "auto")

    def to_dict(self) -> dict[str, Any]:
        values = {name: getattr(self, name) for name in _STORED}
        return {"format": FORMAT, **values, "fit": self.fit and self.fit.to_dict()}

    def to_json(self) -> str:
        return json.dumps(self.to_dict(), separators=(",", ":"), ensure_ascii=False)

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> "Roles":
        values: dict[str, Any] = {name: tuple(v) if isinstance(v, list) else v for name, v in stored.items()}
        if (version := values.pop("format")) != FORMAT:
            raise FormatError(
                f"The {COLUMN!r} column has format {version}, and this release reads format {FORMAT}. "
                "Upgrade twocutoff_polars."
            )
        fit = values.pop("fit")
        return cls(**values, fit=fit and cls.from_dict(fit))

    def attached(self, frame: pl.DataFrame | pl.LazyFrame) -> pl.DataFrame | pl.LazyFrame:
        """The frame, which must not have the column yet, with these roles."""
        text = self.to_json()
        if isinstance(frame, pl.LazyFrame):
            return frame.with_columns(pl.lit(text, pl.Enum([text])).alias(COLUMN))
        return frame.hstack([_column(text).new_from_index(0, frame.height)])


_STORED = [f.name for f in fields(Roles) if f.compare]


@lru_cache(maxsize=64)
def _column(text: str) -> pl.Series:
    return pl.Series(COLUMN, [text], pl.Enum([text]))


def stored_roles(frame: pl.DataFrame | pl.LazyFrame) -> Roles | None:
    """The roles that a frame carries, if any."""
    if COLUMN not in names_of(frame):
        return None
    dtype = dtype_of(frame, COLUMN)
    if isinstance(dtype, pl.Enum):
        texts = dtype.categories.to_list()
    elif dtype in (pl.String, pl.Categorical):  # the Enum has been through CSV, pandas or DuckDB
        texts = frame.lazy().select(pl.col(COLUMN).drop_nulls().unique()).collect().to_series().to_list()
    else:
        return None
    if not texts or not texts[0].startswith(_PREFIX):
        return None
    if len(texts) > 1:
        raise FormatError(f"The {COLUMN!r} column mixes rows from different analyses. Pass them to compare() apart.")
    return _parsed(texts[0])


@lru_cache(maxsize=64)
def _parsed(text: str) -> Roles:
    try:
        return Roles.from_dict(json.loads(text))
    except (json.JSONDecodeError, KeyError, TypeError) as error:
        raise FormatError(f"The {COLUMN!r} column is damaged. Drop it, and name the columns instead.") from error
