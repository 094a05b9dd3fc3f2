"""Which column plays which part, and what one call was told about that."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Literal, TypedDict

import polars as pl

from twocutoff_polars._errors import as_list

type Column = str | pl.Expr  # a name, or `pl.col` or a selector
type Names = Column | Sequence[Column]
type Label = str | int | float | bool
type Labels = Label | Sequence[Label]
type Way = Literal["auto", "higher", "lower"]
type Direction = Way | Mapping[str, Way]
type Verification = Literal["correct", "ignore"]


class RareRoles(TypedDict, total=False):
    """The roles that every function takes as keywords, beside `biomarker`, `outcome` and `by`."""

    biomarker_name: Annotated[Column | None, None, "For long data, the column that names each row's biomarker."]
    positive: Annotated[Labels | None, None, "The outcome label or labels that mean disease, if that is not plain."]
    negative: Annotated[Labels | None, None, "Those that mean its absence. With both, other labels are no outcome."]
    subject: Annotated[Column | None, None, "The column that identifies a person with repeat visits."]
    weights: Annotated[Column | None, None, "A column of sampling weights: how many people each row stands for."]
    verification: Annotated[
        Verification | None, None, 'Where the marker decided who got an outcome, "correct" for that, or "ignore" it.'
    ]


class RolesWithRisk(RareRoles, total=False):
    risk: Annotated[Column | None, None, "A column of probabilities, in place of `adjusted_risk`."]


class RolesWithDirection(RolesWithRisk, total=False):
    direction: Annotated[Direction | None, None, '"auto", "higher" or "lower", or a mapping from biomarker to one.']


@dataclass(frozen=True)
class Roles:
    """The roles in force for a call."""

    markers: tuple[str, ...] = ()
    stacked: bool = False  # the markers' columns were turned into rows, in `biomarker` and `value`
    biomarker_name: str | None = None  # for data that came long
    outcome: str | None = None
    positive: tuple[str, ...] = ()
    negative: tuple[str, ...] = ()
    by: tuple[str, ...] = ()
    subject: str | None = None
    confounders: tuple[str, ...] = ()
    direction: str | Mapping[str, str] = "auto"  # as it was asked for; direction.py gives the answer
    risk: str | None = None
    weights: str | None = None
    verification: str | None = None  # None stops where the choice would matter
    second: str | None = None  # the test that the marker's gray zone is sent to

    @property
    def marker(self) -> str | None:
        """The column that holds the marker's values."""
        return "value" if self.stacked else next(iter(self.markers), None)

    @property
    def score(self) -> str:
        """The role whose values rank the rows: "marker", or "risk" if there is nothing else."""
        return "marker" if self.marker or not self.risk else "risk"

    @property
    def name_column(self) -> str | None:
        """The column that says which biomarker a row holds, if there are several."""
        return "biomarker" if self.stacked else self.biomarker_name

    @property
    def keys(self) -> tuple[str, ...]:
        return self.by if self.name_column is None else (self.name_column, *self.by)

    @property
    def weighting(self) -> tuple[str | None, bool]:
        """All that decides whom a row stands for."""
        return self.weights, self.verification == "correct"

    @property
    def labelling(self) -> tuple[object, ...]:
        """All that decides who is a case."""
        return self.outcome, self.positive, self.negative


@dataclass(frozen=True)
class Overrides:
    """The roles that one call named, as the user gave them. None leaves a role as the frame has it."""

    biomarker: Names | None = None
    outcome: Column | None = None
    by: Names | None = None
    biomarker_name: Column | None = None
    positive: Labels | None = None
    negative: Labels | None = None
    subject: Column | None = None
    weights: Column | None = None
    verification: Verification | None = None
    direction: Direction | None = None
    risk: Column | None = None
    confounders: Names | None = None

    @property
    def columns(self) -> list[str]:
        """Every column that is named, once `prepare` has found their names."""
        given = (self.biomarker, self.outcome, self.by, self.subject, self.weights, self.risk, self.confounders)
        return [str(name) for names in given if names is not None for name in as_list(names)]

    @property
    def names_labels(self) -> bool:
        return self.positive is not None or self.negative is not None

    @property
    def names_outcome(self) -> bool:
        return self.outcome is not None or self.names_labels
