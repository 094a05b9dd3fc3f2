"""Equivariant Passing–Bablok regression: the line between two measurements that both have error, in any units."""

import math
from functools import cached_property

import numpy as np
lazy from scipy.stats import rankdata

from twocutoff_polars._runtime.arrays import Floats
from twocutoff_polars._stats.inference import ratio, z_score
from twocutoff_polars._stats.values import distinct

_ROUNDING = 1e-9
_RISING_Z, _CURVED_Z = z_score(0.98), z_score(0.99)  # tests at 1%: one-sided, and two-sided
_MOST_TIES = 2  # in SDs of Kendall's score; serves "whole numbers" in benchmarks/laboratory_study.py
_FULL_TURN = np.linspace(0, 2 * np.pi, 48, endpoint=False)  # angles around the joint confidence ellipse


class Line:
    """It holds a slope for every two samples, which takes 4n² bytes."""

    def __init__(self, old: Floats, new: Floats) -> None:
        self.old, self.new, self._n = old, new, len(old)
        self._slopes, self._kendall = _pairwise_slopes(old, new)
        self._kendall_sd = math.sqrt(self._n * (self._n - 1) * (2 * self._n + 5) / 18)
        self._x, self._y = old, new  # what the line is fitted to
        self.coarse = self.rises() and self._is_stuck() and bool(self._residuals.any())
        if self.coarse:
            del self._slopes
            self._x, self._y = _unrounded(old, new)
            self._slopes, _ = _pairwise_slopes(self._x, self._y)

    @property
    def slope(self) -> float:
        return self._slope_at(0)

    @property
    def intercept(self) -> float:
        return float(np.median(self._y - self.slope * self._x))

    def at(self, value: float) -> float:
        return self.intercept + self.slope * value

    def slope_limits(self, level: float) -> tuple[float, float]:
        reach = z_score(level) * self._joint_error[0]
        return self._slope_at(-reach), self._slope_at(reach)

    def limits_at(self, value: float, level: float) -> tuple[float, float]:
        """The extremes of the lines that two tests together just allow: Kendall's of the slope, and the sign test."""
        z, (spread, link) = z_score(level), self._joint_error
        tilts = z * spread * np.cos(_FULL_TURN)
        lifts = z * math.sqrt(self._n) * (link * np.cos(_FULL_TURN) + math.sqrt(1 - link**2) * np.sin(_FULL_TURN))
        slopes, places = np.array([self._slope_at(tilt) for tilt in tilts]), (self._n - 1 + lifts) / 2
        if not np.isfinite(slopes).all() or places.min() < 0:
            return -math.inf, math.inf
        values = [
            np.quantile(self._y + slope * (value - self._x), place / (self._n - 1))
            for slope, place in zip(slopes, places, strict=True)
        ]
        return float(min(values)), float(max(values))

    def rises(self) -> bool:
        """Whether the two clearly rise together, by Kendall's test. The method assumes that, and cannot show it."""
        return self._kendall > _RISING_Z * self._kendall_sd and 0 < self.slope < math.inf

    def _is_stuck(self) -> bool:
        """Whether so many slopes are tied at or near the median that they would hold it there under a real bias."""
        near = np.array([self._slope_at(reach * self._kendall_sd) for reach in (-2, 0, 2)])
        ties = self._slopes.searchsorted(near * (1 + _ROUNDING)) - self._slopes.searchsorted(near * (1 - _ROUNDING))
        return bool(ties.max() > _MOST_TIES * self._kendall_sd)

    def bends(self) -> bool:
        """Whether the samples at both ends clearly lie to one side, and those between to the other, by signed ranks.

        A residual within the rounding of the results is on neither side.
        """
        step = max(_step(self.new), self.slope * _step(self.old))
        size = np.abs(self._residuals)
        signed_ranks = np.sign(self._residuals) * rankdata(size) * (size > step * (0.5 + _ROUNDING))
        outward = (rankdata(self._along) - (self._n + 1) / 2) ** 2
        terms = signed_ranks * (outward - outward.mean())
        return bool(abs(terms.sum()) > _CURVED_Z * math.sqrt((terms**2).sum()))

    @cached_property
    def _along(self) -> Floats:
        """Each sample's position along the line."""
        return self._settled(self._y + self.slope * self._x)

    @property
    def _residuals(self) -> Floats:
        return self._settled(self._y - self.intercept - self.slope * self._x)

    def _settled(self, values: Floats) -> Floats:
        """Without the arithmetic's own error, which would break ties differently in each unit."""
        unit = _ROUNDING * float(np.median(np.abs(distinct(self._y))))
        settled: Floats = np.rint(values / unit) * unit
        return settled

    @cached_property
    def _joint_error(self) -> tuple[float, float]:
        """The SD of Kendall's score, and its correlation with the sign test's. Uneven scatter raises both."""
        along, residuals = self._along, self._residuals
        shares = np.array([np.sign((along - a) * (residuals - r)).sum() for a, r in zip(along, residuals, strict=True)])
        spread = max(math.sqrt(shares @ shares), self._kendall_sd)
        return spread, float(shares @ np.sign(residuals)) / (spread * math.sqrt(self._n))

    def _slope_at(self, score: float) -> float:
        """The slope with `score` more slopes below it than above."""
        place = (len(self._slopes) - 1 + score) / 2
        if not 0 <= place <= len(self._slopes) - 1:
            return math.copysign(math.inf, place)
        return float(self._slopes[math.floor(place)] + self._slopes[math.ceil(place)]) / 2


def _step(results: Floats) -> float:
    """The unit to which the results were rounded, at most."""
    return float(np.diff(distinct(results)).min())


def _unrounded(old: Floats, new: Floats) -> tuple[Floats, Floats]:
    """Each result moved at random within its rounding, in a way that depends neither on the rows' order nor the unit.

    The ranks seed the draw, since a fixed seed would bias all studies of one size alike.
    """
    order = np.lexsort((new, old))
    shifts = np.random.default_rng(rankdata(new[order], "min").astype(np.uint32)).uniform(-0.5, 0.5, (2, len(old)))
    return old[order] + _step(old) * shifts[0], new[order] + _step(new) * shifts[1]


def _pairwise_slopes(old: Floats, new: Floats) -> tuple[Floats, int]:
    """Their absolute values in order, and Kendall's score. Two samples that are the same have none."""
    slopes, count, score = np.empty(len(old) * (len(old) - 1) // 2), 0, 0
    for first in range(len(old) - 1):
        run, rise = old[first + 1 :] - old[first], new[first + 1 :] - new[first]
        own = np.abs(ratio(rise, run)[(run != 0) | (rise != 0)])
        slopes[count : count + len(own)] = own
        count, score = count + len(own), score + int(np.sign(run) @ np.sign(rise))
    slopes = slopes[:count]
    slopes.sort()
    return slopes, score
