"""Verification bias: a test of whether having an outcome depends on the marker, and the probability of having one.

That probability comes from a logistic regression. The marker enters as a linear spline of its normal scores. It and the
numeric confounders also get steps wherever the data show one, since a clinic may refer by cutoffs.
"""

from typing import NamedTuple

import numpy as np
lazy from scipy.special import chdtri

from twocutoff_polars._runtime.arrays import Floats, Integers, Mask, expit
from twocutoff_polars._stats.design import SCALES, plan_design
from twocutoff_polars._stats.inference import ratio
from twocutoff_polars._stats.logistic import fit_ridge
from twocutoff_polars._stats.sample import Sample
from twocutoff_polars._stats.values import sums_by, tie_starts
from twocutoff_polars._stats.variance import effective_size

LEVELS = 9  # of the marker, by rank within each group
# The test's level, over all biomarkers. benchmarks/defaults_study.py has the studies that escape, and the false stops.
_ALPHAS, _SMALL_STUDY = (0.001, 0.04), 5
_TREND = np.arange(LEVELS) - (LEVELS - 1) / 2

# The regression. These serve the "rising" and "clinic" patterns of benchmarks/verification_study.py.
_BENDS = np.array([[-1.0], [0.0], [1.0]])  # in normal scores
_NO_RIDGE, _STEP_RIDGE, _LINE_RIDGE, _BEND_RIDGE = 1e-6, 0.05, 2.0, 30.0
_MOST_STEPS = 6
_STEP_CHI_SQUARED = 12  # about the 1% point of a maximally selected score test
_PLACES = 2000  # that are tried for a step in each column, for speed
_LEAST_PROBABILITY = 1e-6  # so that an inverse probability weight is finite

type _Step = tuple[int, float]  # a column, and its lowest value above the step


def fit_probabilities(sample: Sample) -> Floats:
    """Each row's probability of verification. The sample's outcome is 1 if verified, else 0. Both must occur."""
    order = sample.order()
    ranked = sample.take(order)
    model = _Regression(ranked)
    steps: list[_Step] = []
    while len(steps) < _MOST_STEPS and (step := model.best_step(steps)):
        steps.append(step)
    for step in list(steps):  # an early step was placed without the later ones
        steps.remove(step)
        steps += filter(None, [model.best_step(steps)])
    return np.maximum(model.fit(steps)[1], _LEAST_PROBABILITY)[np.argsort(order)]


def levels_of(values: Floats, group: Integers, count: int) -> Integers:
    """Each row's level within its group. Tied values share one."""
    ties, levels = _Ties.of(values, group), np.empty(len(values), np.intp)
    levels[ties.order] = ties.levels(count).repeat(ties.lengths)
    return levels


def selection_tables(
    values: Floats, verified: Mask, gray: Mask, on_cutoff: Floats, group: Integers, groups: int
) -> Floats:
    """For each group, evidence that adds up over groups, as in the Cochran–Mantel–Haenszel test.

    Its rows, by level: how many rows there are, how many are verified, their excess, and then its covariance. A last
    row starts with the excess in the gray zone, its variance, and how much the rows `on_cutoff` can move it.
    """
    ties = _Ties.of(values, group)
    places = ties.group * LEVELS + ties.levels(LEVELS)
    of_runs = np.add.reduceat(verified[ties.order], ties.starts, dtype=float)
    rows, seen = (np.bincount(places, own, groups * LEVELS).reshape(groups, LEVELS) for own in (ties.lengths, of_runs))
    n = np.maximum(rows.sum(axis=1, keepdims=True), 2)
    share = seen.sum(axis=1, keepdims=True) / np.maximum(rows.sum(axis=1, keepdims=True), 1)
    spread = rows[:, :, None] * np.eye(LEVELS) - rows[:, :, None] * (rows / n)[:, None, :]
    variance = np.maximum(share * (1 - share) * n / (n - 1), _scatter(ties, of_runs, groups)[:, None])
    covariance = variance[:, :, None] * spread
    in_gray, seen_in_gray, ends = (sums_by(group, own, groups)[:, None] for own in (gray, gray & verified, on_cutoff))
    of_gray = np.hstack([seen_in_gray - share * in_gray, variance * in_gray * (1 - in_gray / n), ends * (1 - share)])
    of_levels = np.stack([rows, seen, seen - share * rows], axis=1)
    return np.concatenate([of_levels, covariance, np.pad(of_gray, [(0, 0), (0, LEVELS - 3)])[:, None]], axis=1)


def is_selective(tables: Floats) -> Mask:
    """For each summed table: whether a test for a trend, for any shape, or for the gray zone rejects.

    A bias that escapes is larger where few rows are verified and many are not, so there the level is less strict.
    """
    rows, seen = np.maximum(tables[:, :2].sum(axis=2).T, 1)
    alpha = np.clip(_SMALL_STUDY * (1 - seen / rows) / seen, *_ALPHAS) / len(tables)
    excess, covariance = tables[:, 2], tables[:, 3:-1]
    in_gray, variance, explained = tables[:, -1, :3].T
    gray = np.maximum(np.abs(in_gray) - explained, 0) ** 2 / np.maximum(variance, 1e-9)
    trend = ratio((excess @ _TREND) ** 2, np.maximum(covariance @ _TREND @ _TREND, 1e-9))
    sizes, axes = np.linalg.eigh(covariance)
    real = sizes > 1e-6
    any_shape = np.where(real, ratio(np.einsum("bl,blk->bk", excess, axes) ** 2, sizes), 0).sum(axis=1)
    degrees = np.maximum(real.sum(axis=1), 1)
    rejected: Mask = (
        (trend > chdtri(1, alpha / 2)) | (any_shape > chdtri(degrees, alpha / 4)) | (gray > chdtri(1, alpha / 4))
    )
    return rejected


def shares_by_third(table: Floats) -> Floats:
    """The verified share in each third of the marker, from one of `selection_tables`."""
    rows, seen = table[:2].reshape(2, 3, -1).sum(axis=2)
    return ratio(seen, rows)


def strata_tables(sample: Sample) -> Floats:
    """By level and zone, the weight of the controls, the cases, the unverified, and those in an unverified range."""
    assert sample.zone is not None
    verified = sample.outcome >= 0
    kind = np.where(verified, sample.outcome, 2 + unverified_rows(sample.marker, verified))
    level = levels_of(sample.marker, np.zeros(len(sample), np.intp), LEVELS)
    return sums_by((3 * level + sample.zone) * 4 + kind, sample.weight, LEVELS * 12).reshape(LEVELS, 3, 4)


def post_stratified(strata: Floats) -> Floats:
    """Everyone as controls and cases, in the proportions of the verified in their stratum, or else in their zone."""
    known = strata[..., :2]
    known = np.where(known.any(axis=-1, keepdims=True), known, known.sum(axis=0))
    shares = np.nan_to_num(ratio(known, known.sum(axis=-1, keepdims=True)))
    everyone: Floats = shares * strata.sum(axis=-1, keepdims=True)
    return everyone


def auc_of_levels(tables: Floats) -> Floats:
    """Of tables of the controls and the cases by level. All take the direction of the first."""
    controls, cases = np.moveaxis(ratio(tables, tables.sum(axis=1, keepdims=True)), -1, 0)
    areas: Floats = (cases * (controls.cumsum(axis=1) - controls / 2)).sum(axis=1)
    return areas if areas[0] >= 0.5 else 1 - areas


def unverified_rows(values: Floats, verified: Mask) -> Mask:
    """Which rows lie in a range of values in which nobody has an outcome, so that positivity fails."""
    rest = ~np.isnan(values)
    while rest.any() and (gap := _unverified_range(values[rest], verified[rest])):
        rest &= (values < gap[0]) | (values > gap[1])
    return ~rest & ~np.isnan(values)


class _Ties(NamedTuple):
    """The rows in order of group and value, as runs of equal values."""

    order: Integers
    starts: Integers
    lengths: Integers
    group: Integers  # of each run

    @classmethod
    def of(cls, values: Floats, group: Integers) -> _Ties:
        order = np.argsort(values)
        order = order[np.argsort(group[order], kind="stable")]
        ascending, own = values[order], group[order].astype(np.intp)
        starts = np.flatnonzero(np.append(True, (ascending[1:] != ascending[:-1]) | (own[1:] != own[:-1]))[: len(own)])
        return cls(order, starts, np.diff(starts, append=len(own)), own[starts])

    def levels(self, count: int) -> Integers:
        """Each run's level within its group, from 0."""
        sizes = np.bincount(self.group, self.lengths)
        middles = self.starts + self.lengths / 2 - (np.cumsum(sizes) - sizes)[self.group]
        levels: Integers = (count * middles / sizes[self.group]).astype(np.intp)
        return levels


def _scatter(ties: _Ties, seen: Floats, groups: int) -> Floats:
    """A row's variance, judging by neighbouring values. It shows copies of a row, which are verified together."""
    neighbours = ties.group[1:] == ties.group[:-1]
    gaps = np.diff(seen / ties.lengths) ** 2 / (1 / ties.lengths[1:] + 1 / ties.lengths[:-1])
    pairs, total = (np.bincount(ties.group[1:], own, groups) for own in (neighbours, gaps * neighbours))
    return np.where(pairs >= 30, ratio(total, pairs), 0)  # fewer give too noisy a variance


def _unverified_range(values: Floats, verified: Mask) -> tuple[float, float] | None:
    """The longest run of values in which nobody has an outcome, if chance cannot explain it.

    A low probability leaves runs too. So a run counts if the rows on either side would have had twenty outcomes in its
    length, or if it is a large part of all rows, and at their rate it would have had fourteen.
    """
    if verified.all():
        return None
    if not verified.any():
        return float(values.min()), float(values.max())
    order = np.argsort(values)
    ascending, verified = values[order], verified[order]
    n, starts = len(ascending), tie_starts(ascending)
    ends, seen = np.append(starts[1:], n), np.add.reduceat(verified, starts, dtype=np.intp) > 0
    firsts, lasts = np.append(0, ends[seen]), np.append(starts[seen], n)
    lengths, before = lasts - firsts, np.append(0, np.cumsum(verified))
    left, right = np.maximum(firsts - lengths, 0), np.minimum(lasts + lengths, n)
    beside = np.fmin(
        ratio(before[firsts] - before[left], firsts - left), ratio(before[right] - before[lasts], right - lasts)
    )
    # A Poisson count with a mean of fourteen is zero less than once in a million times.
    by_overall_rate = (lengths**2 >= 15 * n) & (lengths * verified.mean() >= 14)
    by_neighbours = (lengths * beside >= 20) & (lengths >= 0.02 * n)
    counts = by_overall_rate | by_neighbours
    if not counts.any():
        return None
    longest = np.argmax(lengths * counts)
    return float(ascending[firsts[longest]]), float(ascending[lasts[longest] - 1])


class _Regression:
    """On a sample that is sorted by its marker."""

    def __init__(self, ranked: Sample) -> None:
        self._verified = ranked.outcome
        self._weight = np.ones(len(ranked)) if ranked.weight is None else ranked.weight / ranked.weight.mean()
        self._design_effect = len(ranked) / effective_size(self._weight)
        numeric = (own for own, is_text in zip(ranked.confounders, ranked.categorical, strict=True) if not is_text)
        self._columns = [_Column.of(values) for values in (ranked.marker, *numeric)]
        terms: list[Floats] = [np.ones((1, len(ranked)))]
        ridge = [_NO_RIDGE]
        if ranked.marker[0] < ranked.marker[-1]:
            design = plan_design(ranked, pieces=3)
            matrix = design.matrix(ranked)
            score = matrix[SCALES.stop - 1]
            terms += [score[None], np.abs(score - _BENDS), matrix[SCALES.stop :]]
            ridge += [_NO_RIDGE, *[_LINE_RIDGE] * len(_BENDS), *np.where(design.is_bend, _BEND_RIDGE, _LINE_RIDGE)]
        self._terms, self._ridge = np.vstack(terms), ridge

    def fit(self, steps: list[_Step]) -> tuple[Floats, Floats]:
        """The terms, and the probabilities of verification."""
        terms = np.vstack([self._terms, *(self._columns[column].values >= lowest for column, lowest in steps)])
        return terms, expit(fit_ridge(terms, self._verified, self._weight, self._ridges(steps)) @ terms)

    def best_step(self, steps: list[_Step]) -> _Step | None:
        """The further step with the highest score test, if that is significant."""
        terms, probability = self.fit(steps)
        curved = terms * (self._weight * probability * (1 - probability))
        covariance = np.linalg.inv(curved @ terms.T + np.diag(self._ridges(steps)))
        summands = np.vstack([self._weight * (self._verified - probability), curved])
        best, highest = None, _STEP_CHI_SQUARED + 2 * np.log(len(self._columns))
        for number, column in enumerate(self._columns):
            if len(column.places):
                sums = column.sums_above(summands)
                score, crossed = sums[0], sums[1:]
                variance = crossed[0] - (crossed * (covariance @ crossed)).sum(axis=0)
                evidence = score**2 / (variance * self._design_effect + 0.25)
                if evidence.max() > highest:
                    row = column.order[column.places[evidence.argmax()]]
                    best, highest = (number, float(column.values[row])), evidence.max()
        return best

    def _ridges(self, steps: list[_Step]) -> Floats:
        return np.array([*self._ridge, *[_STEP_RIDGE] * len(steps)])


class _Column(NamedTuple):
    values: Floats  # a missing one lies below all others
    order: Integers
    places: Integers  # in that order, at which a step may begin

    @classmethod
    def of(cls, values: Floats) -> _Column:
        values = np.where(np.isnan(values), -np.inf, values)
        order = np.argsort(values, kind="stable")
        starts = tie_starts(values[order])
        return cls(values, order, starts[1 :: 1 + len(starts) // _PLACES])

    def sums_above(self, rows: Floats) -> Floats:
        """For each line of `rows`, the sums from each place on."""
        return np.add.reduceat(rows.take(self.order, axis=1), self.places, axis=1)[:, ::-1].cumsum(axis=1)[:, ::-1]
