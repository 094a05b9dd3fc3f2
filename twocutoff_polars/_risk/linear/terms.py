"""The terms that confounders give the logistic start. Terms of one `family` are shrunk together."""

from dataclasses import dataclass

MISSING = -1  # the code of the dummy for a missing value


@dataclass(frozen=True)
class Line:
    """A numeric confounder, held within a range and counted from its median."""

    confounder: int
    low: float
    high: float
    centre: float

    @property
    def family(self) -> tuple[object, ...]:
        return type(self), self.confounder


class Bend(Line):
    """A line over a part of the confounder's range, which changes the slope there."""


@dataclass(frozen=True)
class Dummy:
    """Whether a confounder has one category, or is missing."""

    confounder: int
    code: int

    @property
    def family(self) -> tuple[object, ...]:
        return Dummy, self.confounder


@dataclass(frozen=True)
class Product:
    """The product of two other terms, given by their places among the confounder terms, each less its centre."""

    first: int
    second: int
    first_centre: float
    second_centre: float

    @property
    def family(self) -> tuple[object, ...]:
        return Product, self.first, self.second
