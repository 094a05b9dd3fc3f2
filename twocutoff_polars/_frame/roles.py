"""Which column plays which part, and what one call was told about that."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias

Names: TypeAlias = str | Sequence[str]
Label: TypeAlias = str | int | float | bool
Labels: TypeAlias = Label | Sequence[Label]
Way: TypeAlias = Literal["auto", "higher", "lower"]
Direction: TypeAlias = Way | Mapping[str, Way]
Verification: TypeAlias = Literal["correct", "ignore"]


@dataclass(frozen=True)
class Roles:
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
    earlier_markers: tuple[str, ...] = ()  # of earlier steps, which may have led to verification

    @property
    def marker(self) -> str | None:
        """The column that holds the marker's values."""
        return "value" if self.stacked else next(iter(self.markers), None)

    @property
    def name_column(self) -> str | None:
        """The column that says which biomarker a row holds, if there are several."""
        return "biomarker" if self.stacked else self.biomarker_name

    @property
    def keys(self) -> tuple[str, ...]:
        return self.by if self.name_column is None else (self.name_column, *self.by)

    @property
    def labelling(self) -> tuple[object, ...]:
        """All that decides who is a case."""
        return self.outcome, self.positive, self.negative


@dataclass(frozen=True)
class Overrides:
    """The roles that one call named, as the user gave them. None leaves a role as the frame has it."""

    biomarker: Names | None = None
    biomarker_name: str | None = None
    outcome: str | None = None
    positive: Labels | None = None
    negative: Labels | None = None
    by: Names | None = None
    subject: str | None = None
    weights: str | None = None
    verification: Verification | None = None
    direction: Direction | None = None
    risk: str | None = None
    confounders: Names | None = None

    @property
    def columns(self) -> list[str]:
        """Every column that is named."""
        given = (self.biomarker, self.outcome, self.by, self.subject, self.weights, self.risk, self.confounders)
        return [name for names in given if names for name in ([names] if isinstance(names, str) else names)]

    @property
    def names_labels(self) -> bool:
        return self.positive is not None or self.negative is not None

    @property
    def names_outcome(self) -> bool:
        return self.outcome is not None or self.names_labels
