"""From a margin to a risk: the logistic curve, between a floor and a ceiling where the outcomes show them.

A reference test that is sometimes wrong finds disease in some people whatever their marker, and misses it in others.
A plain logistic curve runs on to 0 and 1, and is too flat in between.
"""

from functools import cache
from itertools import product
from typing import NamedTuple

import numpy as np

from twocutoff_polars._runtime.arrays import Floats, Integers, expit, to_host
from twocutoff_polars._runtime.device import Processor

# Twice the gain in log likelihood that a floor and a ceiling must bring: the 5% point for two parameters that cannot
# be negative. It serves benchmarks/designs_risk.py.
_EVIDENCE = 4.2
_SLIGHTEST = 0.005  # large groups with a perfect reference show floors near 0.001, which only bend the explanations
# In the order of `_Counts.fit`: the intercept, the slope, the floor, and the ceiling's distance from one.
_LEAST, _MOST = np.array([-8, 0.25, 0, 0]), np.array([8, 4, 0.25, 0.25])
_ENDS = (0, 0.005, 0.02, 0.06)
_STARTS = np.array(list(product((0, -0.3, 0.3), (1, 1.2, 1.5), _ENDS, _ENDS)))  # the first is the plain link
_PROMISING = 1.0  # what the best start must gain on that one. This only spares most groups the time of the fits
_MOST_STEPS, _TOLERANCE = 100, 1e-9

_REACH, _PER_UNIT = 16, 8  # of the grid of margins
_GRID = np.arange(-_REACH * _PER_UNIT, _REACH * _PER_UNIT + 2) / _PER_UNIT
_PARTS = 2.0**24  # a row's weight is counted in whole parts, whose sum is the same in any order, as a GPU needs


class Link(NamedTuple):
    """The risk is floor + (ceiling - floor) * expit(intercept + slope * margin)."""

    intercept: float = 0.0
    slope: float = 1.0
    floor: float = 0.0
    ceiling: float = 1.0

    @property
    def is_plain(self) -> bool:
        return self == PLAIN_LINK

    def risk(self, margin: Floats) -> Floats:
        if self.is_plain:
            return expit(margin)
        return self.floor + (self.ceiling - self.floor) * expit(self.intercept + self.slope * margin)

    def complement(self, margin: Floats) -> Floats:
        """One minus the risk, which keeps its digits where the risk is near one."""
        return Link(-self.intercept, self.slope, 1 - self.ceiling, 1 - self.floor).risk(-margin)


PLAIN_LINK = Link()


def fit_link(outcome: Integers, weight: Floats | None, margin: Floats, processor: Processor) -> Link:
    """The likeliest link for out-of-fold margins, if it clearly beats every curve from 0 to 1. Else the plain one."""
    counts = _Counts(outcome, weight, margin, processor)
    at_starts = counts.table.ravel() @ _logs_at_starts()
    if at_starts.max() < at_starts[0] + _PROMISING:
        return PLAIN_LINK
    (intercept, slope, floor, gap), loglik = counts.fit(_STARTS[at_starts.argmax()], _MOST)
    if max(floor, gap) < _SLIGHTEST or 2 * (loglik - at_starts[0]) < _EVIDENCE:
        return PLAIN_LINK
    without_ends = counts.fit(_STARTS[0], _MOST * [1, 1, 0, 0])[1]
    return PLAIN_LINK if 2 * (loglik - without_ends) < _EVIDENCE else Link(intercept, slope, floor, 1 - gap)


@cache
def _logs_at_starts() -> Floats:
    """A column for each start: the log likelihood of a control at each point of the grid, and then of a case."""
    links = (Link(intercept, slope, floor, 1 - gap) for intercept, slope, floor, gap in _STARTS)
    logs: Floats = np.log([np.append(link.complement(_GRID), link.risk(_GRID)) for link in links]).T
    return logs


class _Counts:
    """The controls and the cases on a grid of margins. Each row is split between the two points around it."""

    def __init__(self, outcome: Integers, weight: Floats | None, margin: Floats, processor: Processor) -> None:
        xp, size = processor.xp, len(_GRID)

        def count(rows: slice) -> Floats:
            place = (margin[rows].astype(np.float64).clip(-_REACH, _REACH) + _REACH) * _PER_UNIT
            below = place.astype(np.int32)
            parts, cell = _PARTS if weight is None else _PARTS * weight[rows], below + size * (outcome[rows] > 0)
            upper = (place - below) * parts
            lower = xp.bincount(cell, xp.rint(parts - upper), 2 * size)
            return to_host(lower + xp.bincount(cell + 1, xp.rint(upper), 2 * size))

        self.table = np.sum(processor.blocks(count, len(margin)), axis=0).reshape(2, size) / _PARTS
        used = self.table.any(axis=0)
        self._margin, (self._controls, self._cases) = _GRID[used], self.table[:, used]

    def _at(self, point: Floats) -> tuple[float, Floats, Floats]:
        """The log likelihood, its gradient, and the information."""
        intercept, slope, floor, gap = point.tolist()
        odds, span = np.exp(intercept + slope * self._margin), 1 - floor - gap
        rest = 1 / (1 + odds)
        curve = odds * rest
        ill, well, rise = floor + span * curve, gap + span * rest, span * curve * rest
        slopes = np.array([rise, rise * self._margin, rest, -curve])
        up, down = self._cases / ill, self._controls / well
        loglik = self._cases @ np.log(ill) + self._controls @ np.log(well)
        return float(loglik), slopes @ (up - down), (slopes * (up / ill + down / well)) @ slopes.T

    def fit(self, point: Floats, most: Floats) -> tuple[list[float], float]:
        """Scoring steps within the bounds. One that loses is tried again with more damping, as Marquardt does."""
        (loglik, gradient, information), damping = self._at(point), 1e-3
        for _ in range(_MOST_STEPS):
            free = np.where(gradient > 0, point < most, point > _LEAST)
            damped = information * np.outer(free, free) + np.diag(damping * information.diagonal() + 1e-9)
            step = np.linalg.solve(damped, gradient * free)
            if step @ gradient < _TOLERANCE:
                break
            there = self._at(tried := np.minimum(np.maximum(point + step, _LEAST), most))
            if there[0] > loglik:
                point, (loglik, gradient, information), damping = tried, there, damping / 10
            else:
                damping = max(10 * damping, 0.1)
        return point.tolist(), loglik
