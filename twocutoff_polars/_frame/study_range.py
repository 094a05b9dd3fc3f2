"""The range of a study's marker values, and which groups of new rows lie far outside it, as in another unit.

Zeros count on neither side: a zero is the same in every unit, and often stands for "not detected".
"""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from twocutoff_polars._frame.table import Table
from twocutoff_polars._runtime.arrays import Floats
from twocutoff_polars._stats.sample import CASE, CONTROL, Sample

_TAIL = 0.025  # the share of each class that may lie beyond either end
_FEWEST = 5  # values in a class, for a range
_STUDY_MARGIN = 5  # an end that rests on n values is moved outward by the factor 1 + this / n
_GROUP_MARGIN = 300  # and by 1 + this / n² for a group of n new patients
_WIDEST_MARGIN = 30  # but by no more than this factor
_HANDFUL = 10  # so few patients may all be below zero by chance, where the study only came near it


class StudyRange(NamedTuple):
    """By default it is not known."""

    low: float = math.nan
    high: float = math.nan

    @property
    def known(self) -> bool:
        return self.low <= self.high

    @classmethod
    def typical(cls, ranges: Iterable[StudyRange]) -> StudyRange:
        """The median of each end."""
        known = [own for own in ranges if own.known]
        return cls(*np.median(known, axis=0).tolist()) if known else cls()

    @classmethod
    def spanning(cls, values: Floats, rows: int) -> StudyRange:
        """From the lowest to the highest of some statistics of so many rows, and further if those are few."""
        values = values[np.isfinite(values) & (values != 0)]
        if not len(values):
            return cls()
        low, high, factor = float(values.min()), float(values.max()), 1 + _STUDY_MARGIN / rows
        return cls(min(low / factor, low * factor), max(high / factor, high * factor))

    @classmethod
    def of(cls, sample: Sample) -> StudyRange:
        """It spans the middle 95% of each class, so that prevalence, weights and case-control sampling hardly count."""
        classes = [sample.marker[sample.outcome == own] for own in (CONTROL, CASE)]
        if any(map(len, classes)) and min(map(len, classes)) < _FEWEST:
            return cls()
        if sum(map(len, classes)) < len(sample):  # those with an outcome may have been chosen by their values
            classes.append(sample.marker)
        ordered = [own for values in classes if len(own := np.sort(values[values != 0])) >= _FEWEST]
        ends = [end for own in ordered for end in cls.spanning(_outer_quantiles(own), len(own))]
        return cls(min(ends), max(ends)).rounded() if ends else cls()

    def rounded(self) -> StudyRange:
        """Outward, to two significant digits."""
        return StudyRange(_rounded_down(self.low), -_rounded_down(-self.high))


def far_from_study(table: Table, ranges: Sequence[StudyRange]) -> list[bool]:
    """Whether most of each group's values lie beyond one end of its range, by a margin that few patients widen."""
    far = [False] * len(ranges)
    for group, own in enumerate(ranges):
        if not own.known:
            continue
        values = table.marker[rows := table.groups.rows(group)]
        if 2 * np.count_nonzero((own.low <= values) & (values <= own.high)) >= len(values):
            continue
        measured = ~np.isnan(values)
        people = int(np.count_nonzero(measured))
        if table.has(table.roles.subject):  # one extreme patient may come many times
            people = table.column(str(table.roles.subject))[rows].filter(measured).n_unique()
        far[group] = people > 0 and _mostly_outside(values[measured], own, people)
    return far


def _mostly_outside(values: Floats, study: StudyRange, people: int) -> bool:
    low, high = study
    if -low > high:  # a marker that is mostly negative is the mirror image of a positive one
        values, low, high = -values, -high, -low
    factor = min(1 + _GROUP_MARGIN / people**2, _WIDEST_MARGIN)
    above, below = values > high * factor, values < low - high * (factor - 1)
    if low > 0:
        below |= (values < low / factor) & ((values > 0) | (people > _HANDFUL))
    return bool(2 * max(np.count_nonzero(side & (values != 0)) for side in (above, below)) > len(values))


def _outer_quantiles(ordered: Floats) -> Floats:
    """Each is the mean of three neighbours, and so nobody's own value."""
    skipped = int(_TAIL * len(ordered))
    return np.array([own[skipped : skipped + 3].mean(dtype=float) for own in (ordered, ordered[::-1])])


def _rounded_down(value: float) -> float:
    if not value or not math.isfinite(value):
        return value
    power = math.floor(math.log10(abs(value))) - 1
    return float(f"{math.floor(value / 10.0**power)}e{power}")
