"""What earlier steps did to a frame."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from twocutoff_polars._frame.roles import Roles
from twocutoff_polars._risk.options import FitOptions
from twocutoff_polars._rules import RULES
from twocutoff_polars._rules.base import Rule

FORMAT = 3
ROLES_COLUMN = "twocutoff"
CHECKSUM_COLUMN = "twocutoff_check"
PROBABILITY_COLUMN = "outcome_chance"
TABLE_COLUMN = "cutoff_table"
CONTRIBUTION = "contribution_"  # the start of the columns that explain a risk
STACK_COLUMNS = ("source_row", "biomarker", "value")
FIT_COLUMNS = ("p_disease", "adjusted_risk", "direction", "fit_flags", "fit_direction", "split")
RULE_COLUMNS = tuple(dict.fromkeys(name for rule in RULES.values() for name in rule.columns))
CUTOFF_COLUMNS = ("c_L", "c_H", *RULE_COLUMNS, "zone", "cutoff_flags", "cutoff_rows", TABLE_COLUMN, "fold")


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
