"""The design of a logistic regression: an intercept, three scales of the marker, and the confounders' terms.

The confounders' terms of one `family` are shrunk together.
"""

from dataclasses import dataclass
from functools import cache, cached_property
from itertools import pairwise
from statistics import NormalDist

import numpy as np

from twocutoff_polars._runtime.arrays import Floats, Integers, Mask, module_of, thinned, to_host
from twocutoff_polars._stats.sample import Sample
from twocutoff_polars._stats.values import distinct

MISSING = -1  # the code of the dummy for a missing value
SCALES = slice(1, 4)  # the rows of the raw, log and normal-score marker; row 0 is the intercept

# The shares winsorised in each tail, as is conventional, so that no wild value has leverage.
_MARKER_TAIL = 0.005
_CONFOUNDER_TAIL = 0.01
_MOST_DUMMIES = 20  # the time grows with the square of the terms, so rarer levels are left to the trees
_FEWEST_STEPS_TO_BEND = 8  # a column with fewer steps between its values is a count or a grade, and stays a line
_ROWS_FOR_QUANTILES = 1 << 15  # evenly spaced; they fix a quantile to within 0.3 percentiles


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


@dataclass(frozen=True)
class Design:
    """All folds share it. Only the products depend on the outcome, so a fold uses only those that it chose itself."""

    knots: Floats  # quantiles of the marker; the outer two winsorise it
    scores: Floats  # their normal scores
    lines: tuple[Line, ...]  # bends too
    dummies: tuple[Dummy, ...]
    products: tuple[Product, ...] = ()

    @property
    def terms(self) -> tuple[Line | Dummy | Product, ...]:
        """The confounders' terms, in the order of the matrix."""
        return self.lines + self.dummies + self.products

    @property
    def size(self) -> int:
        return SCALES.stop + len(self.terms)

    @property
    def is_bend(self) -> Mask:
        return np.array([isinstance(term, Bend) for term in self.terms], bool)

    @property
    def families(self) -> Integers:
        """A number for each term's family."""
        numbers: dict[object, int] = {}
        return np.array([numbers.setdefault(term.family, len(numbers)) for term in self.terms])

    @cached_property
    def _line_columns(self) -> Floats:
        return np.array([(line.confounder, line.low, line.high, line.centre) for line in self.lines]).T[..., None]

    @cached_property
    def _dummy_columns(self) -> Integers:
        return np.array([(dummy.confounder, dummy.code) for dummy in self.dummies]).T[..., None]

    def matrix(self, sample: Sample) -> Floats:
        """One row per term, one column per row of `sample`. Each term spans about four units."""
        xp = module_of(sample.marker)
        low, high = float(self.knots[0]), float(self.knots[-1])
        terms: Floats = xp.empty((self.size, len(sample)))
        terms[0] = 1
        clipped = xp.clip(sample.marker, low, high)
        middle = float(self.knots[len(self.knots) // 2])
        terms[1] = (clipped - middle) * (5 / (high - low))
        terms[2] = xp.log(clipped / middle) * float(5 / np.log(high / low)) if low * high > 0 else 0
        terms[3] = xp.interp(clipped, xp.asarray(self.knots), xp.asarray(self.scores))
        if not self.terms:
            return terms
        columns, own = xp.stack(sample.confounders), terms[SCALES.stop :]
        if self.lines:
            lines = own[: len(self.lines)]
            source, start, end, centre = xp.asarray(self._line_columns)
            xp.minimum(xp.maximum(columns[source[:, 0].astype(np.intp)], start), end, out=lines)
            lines -= centre
            lines *= 4 / (end - start)
            xp.copyto(lines, 0.0, where=xp.isnan(lines))
        if self.dummies:
            source, code = xp.asarray(self._dummy_columns)
            values = columns[source[:, 0]]
            present = xp.where(code == MISSING, xp.isnan(values), values == code)
            own[len(self.lines) : len(self.lines) + len(self.dummies)] = 2 * present
        for place, product in enumerate(self.products, len(self.lines) + len(self.dummies)):
            own[place] = (own[product.first] - product.first_centre) * (own[product.second] - product.second_centre)
        return terms


def plan_design(sample: Sample, pieces: int) -> Design:
    """Choose the terms for a sample that is sorted by its marker. A line may have `pieces` different slopes."""
    lines: list[Line] = []
    dummies: list[Dummy] = []
    for index, (column, categorical) in enumerate(zip(sample.confounders, sample.categorical, strict=True)):
        values = np.sort(thinned(column, _ROWS_FOR_QUANTILES)).astype(float)
        present = values[: np.searchsorted(values, np.nan)]
        if 0 < len(present) < len(values):
            dummies.append(Dummy(index, MISSING))
        if categorical:
            dummies += [Dummy(index, code) for code in _common_levels(present)]
        elif len(present) and present[0] < present[-1]:
            median = present[len(present) // 2]
            for number, (low, high) in enumerate(_ranges(present, pieces)):
                kind = Bend if number else Line
                lines.append(kind(index, low, high, min(max(median, low), high)))
    return Design(*_marker_knots(sample.marker), tuple(lines), tuple(dummies))


def _marker_knots(marker: Floats) -> tuple[Floats, Floats]:
    """Up to 25 quantiles, one for every ten rows, and their normal scores. Tied ones share their mean score."""
    n = len(marker)
    scores, shares = _normal_grid(min(25, max(3, n // 10)))
    ranks = np.rint(shares * (n - 1)).clip(1, n - 2)
    values = to_host(marker[module_of(marker).asarray(np.concatenate([[0], ranks, [n - 1]]).astype(np.intp))])
    if values[1] == values[-2]:
        return values[[0, -1]], np.array([-2.0, 2.0])
    knots = distinct(values[1:-1])
    tie = knots.searchsorted(values[1:-1])
    return knots, np.bincount(tie, scores) / np.bincount(tie)


@cache
def _normal_grid(count: int) -> tuple[Floats, Floats]:
    edge = NormalDist().inv_cdf(_MARKER_TAIL)
    scores = np.linspace(edge, -edge, count)
    return scores, np.array([NormalDist().cdf(score) for score in scores])


def _ranges(ascending: Floats, pieces: int) -> list[tuple[float, float]]:
    """The winsorised range, followed, if the values are many, by the pieces on which the slope may differ."""
    n = len(ascending)
    tail = min(max(1, int(_CONFOUNDER_TAIL * n)), (n - 1) // 2)
    low, high = ascending[tail], ascending[n - 1 - tail]
    if low == high:
        return [(ascending[0], ascending[-1])]
    if np.count_nonzero(ascending[1:] > ascending[:-1]) < _FEWEST_STEPS_TO_BEND:
        return [(low, high)]
    edges = sorted({low, high, *(ascending[n * piece // pieces] for piece in range(1, pieces))})
    return [(low, high), *(pairwise(edges) if len(edges) > 2 else ())]


def _common_levels(codes: Floats) -> list[int]:
    """The levels that get a dummy. Of two levels, the commoner is the reference."""
    counts = np.bincount(codes.astype(np.intp))
    common = [int(code) for code in np.argsort(-counts, kind="stable")[:_MOST_DUMMIES] if counts[code]]
    return common if len(common) > 2 else common[1:]
