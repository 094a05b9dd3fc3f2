"""The range of a study's marker values, and which groups of new rows lie far outside it, as in another unit.

Zeros count on neither side: a zero is the same in every unit, and often stands for "not detected".
"""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from twocutoff_polars._frame.table import Table
from twocutoff_polars._runtime.arrays import Floats, Integers
from twocutoff_polars._stats.ranked import Ranked
from twocutoff_polars._stats.sample import CASE, CONTROL, Samples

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
        return cls(*_spanning(values, rows).tolist())

    def rounded(self) -> StudyRange:
        """Outward, to two significant digits."""
        return StudyRange(_rounded_down(self.low), -_rounded_down(-self.high))


def study_ranges(samples: Samples) -> list[StudyRange]:
    """Each spans the middle 95% of both classes, so that prevalence, weights and case-control sampling hardly count."""
    marker, outcome, groups = samples.rows.marker, samples.rows.outcome, samples.groups
    classes = [outcome == CONTROL, outcome == CASE]
    sizes = np.array([groups.count(members) for members in classes])
    known = (sizes.min(axis=0) >= _FEWEST) | (sizes.max(axis=0) == 0)
    # Everyone counts too where those with an outcome may have been chosen by their values.
    classes.append(groups.marked(sizes.sum(axis=0) < groups.sizes))
    low, high = np.full((2, len(groups)), np.nan)
    for members in classes:
        own = Ranked.of(marker, None, members & (marker != 0), groups)
        own = own.only(enough := known & (own.sizes >= _FEWEST))
        lower, upper = _spanning(_outer_quantiles(own), own.sizes)
        low[enough], high[enough] = np.fmin(low[enough], lower), np.fmax(high[enough], upper)
    return [StudyRange(*ends).rounded() for ends in zip(low.tolist(), high.tolist(), strict=True)]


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


def _outer_quantiles(own: Ranked) -> Floats:
    """The low and the high ones. Each is the mean of three neighbours, and so nobody's own value."""
    places = (_TAIL * own.sizes).astype(np.intp) + np.arange(3)[:, None]
    return np.array([own.at(places).mean(axis=0), own.at(own.sizes - 1 - places).mean(axis=0)])


def _spanning(values: Floats, rows: Integers | int) -> Floats:
    """From the lowest to the highest along the first axis, and further for few rows. NaN where there is none."""
    values = np.where(np.isfinite(values) & (values != 0), values, np.nan)
    low, high = (end.reduce(values, initial=np.nan) for end in (np.fmin, np.fmax))
    factor = 1 + _STUDY_MARGIN / rows
    return np.array([np.minimum(low / factor, low * factor), np.maximum(high / factor, high * factor)])


def _rounded_down(value: float) -> float:
    if not value or not math.isfinite(value):
        return value
    power = math.floor(math.log10(abs(value))) - 1
    return float(f"{math.floor(value / 10.0**power)}e{power}")
