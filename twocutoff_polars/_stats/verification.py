"""Verification bias: a test of whether having an outcome depends on the marker, and the probability of having one.

That probability comes from a logistic regression. The marker enters as a linear spline of its normal scores. It and the
numeric confounders also get steps wherever the data show one, since a clinic may refer by cutoffs.
"""

from typing import NamedTuple

import numpy as np

from twocutoff_polars._runtime.arrays import Array, expit
from twocutoff_polars._stats.design import SCALES, plan_design
from twocutoff_polars._stats.inference import ratio
from twocutoff_polars._stats.logistic import fit_ridge
from twocutoff_polars._stats.sample import Sample
from twocutoff_polars._stats.values import tie_starts

LEVELS = 9  # of the marker, by rank within each group
_TREND = np.arange(LEVELS) - (LEVELS - 1) / 2


class _Ties(NamedTuple):
    """The rows in order of group and value, as runs of equal values."""

    order: Array
    starts: Array
    lengths: Array
    group: Array  # of each run

    @classmethod
    def of(cls, values: Array, group: Array) -> "_Ties":
        order = np.argsort(values)
        order = order[np.argsort(group[order], kind="stable")]
        ascending, own = values[order], group[order].astype(np.intp)
        starts = np.flatnonzero(np.append(True, (ascending[1:] != ascending[:-1]) | (own[1:] != own[:-1]))[: len(own)])
        return cls(order, starts, np.diff(starts, append=len(own)), own[starts])

    def levels(self, count: int) -> Array:
        """Each run's level within its group, from 0."""
        sizes = np.bincount(self.group, self.lengths)
        middles = self.starts + self.lengths / 2 - (np.cumsum(sizes) - sizes)[self.group]
        return (count * middles / sizes[self.group]).astype(np.intp)


def levels_of(values: Array, group: Array, count: int) -> Array:
    """Each row's level within its group. Tied values share one."""
    ties, levels = _Ties.of(values, group), np.empty(len(values), np.intp)
    levels[ties.order] = ties.levels(count).repeat(ties.lengths)
    return levels


def selection_tables(values: Array, verified: Array, group: Array, groups: int) -> Array:
    """For each group, evidence that adds up over groups, as in the Cochran–Mantel–Haenszel test.

    Its rows, by level: how many rows there are, how many are verified, their excess, and then its covariance.
    """
    ties = _Ties.of(values, group)
    places, of_runs = (
        ties.group * LEVELS + ties.levels(LEVELS),
        np.add.reduceat(verified[ties.order], ties.starts, dtype=float),
    )
    rows, seen = (np.bincount(places, own, groups * LEVELS).reshape(groups, LEVELS) for own in (ties.lengths, of_runs))
    n = np.maximum(rows.sum(axis=1, keepdims=True), 2)
    share = seen.sum(axis=1, keepdims=True) / np.maximum(rows.sum(axis=1, keepdims=True), 1)
    spread = rows[:, :, None] * np.eye(LEVELS) - rows[:, :, None] * (rows / n)[:, None, :]
    variance = np.maximum(share * (1 - share) * n / (n - 1), _scatter(ties, of_runs, groups)[:, None])
    covariance = variance[:, :, None] * spread
    return np.concatenate([np.stack([rows, seen, seen - share * rows], axis=1), covariance], axis=1)


def _scatter(ties: _Ties, seen: Array, groups: int) -> Array:
    """A row's variance, judging by neighbouring values. It shows copies of a row, which are verified together."""
    neighbours = ties.group[1:] == ties.group[:-1]
    gaps = np.diff(seen / ties.lengths) ** 2 / (1 / ties.lengths[1:] + 1 / ties.lengths[:-1])
    pairs, total = (np.bincount(ties.group[1:], own, groups) for own in (neighbours, gaps * neighbours))
    return np.where(pairs >= 30, ratio(total, pairs), 0)


def is_selective(tables: Array, alpha: float) -> Array:
    """For each summed table: whether a test for a trend or one for any shape rejects, together at level alpha."""
    from scipy.special import chdtri

    excess, covariance = tables[:, 2], tables[:, 3:]
    trend = ratio((excess @ _TREND) ** 2, np.maximum(covariance @ _TREND @ _TREND, 1e-9))
    sizes, axes = np.linalg.eigh(covariance)
    real = sizes > 1e-6
    any_shape = np.where(real, ratio(np.einsum("bl,blk->bk", excess, axes) ** 2, sizes), 0).sum(axis=1)
    degrees = np.maximum(real.sum(axis=1), 1)
    return (trend > chdtri(1, alpha / 2)) | (any_shape > chdtri(degrees, alpha / 2))


def shares_by_third(table: Array) -> Array:
    rows, seen = table[:2].reshape(2, 3, -1).sum(axis=2)
    return ratio(seen, rows)


def strata_tables(sample: Sample) -> Array:
    """By level and zone, the weight of the controls, the cases, the unverified, and those in an unverified range."""
    verified = sample.outcome >= 0
    kind = np.where(verified, sample.outcome, 2 + unverified_rows(sample.marker, verified))
    level = levels_of(sample.marker, np.zeros(len(sample), np.intp), LEVELS)
    return np.bincount((3 * level + sample.zone) * 4 + kind, sample.weight, LEVELS * 12).reshape(LEVELS, 3, 4)


def post_stratified(strata: Array) -> Array:
    """Everyone as controls and cases, in the proportions of the verified in their stratum, or else in their zone."""
    known = strata[..., :2]
    known = np.where(known.any(axis=-1, keepdims=True), known, known.sum(axis=0))
    return np.nan_to_num(ratio(known, known.sum(axis=-1, keepdims=True))) * strata.sum(axis=-1, keepdims=True)


def auc_of_levels(tables: Array) -> Array:
    """Of tables of the controls and the cases by level. All take the direction of the first."""
    controls, cases = np.moveaxis(ratio(tables, tables.sum(axis=1, keepdims=True)), -1, 0)
    areas = (cases * (controls.cumsum(axis=1) - controls / 2)).sum(axis=1)
    return areas if areas[0] >= 0.5 else 1 - areas


def unverified_rows(values: Array, verified: Array) -> Array:
    """Which rows lie in a range of values in which nobody has an outcome."""
    rest = ~np.isnan(values)
    while rest.any() and (gap := _unverified_range(values[rest], verified[rest])):
        rest &= (values < gap[0]) | (values > gap[1])
    return ~rest & ~np.isnan(values)


def _unverified_range(values: Array, verified: Array) -> tuple[float, float] | None:
    """The longest run of values in which nobody has an outcome, if that is no mere chance.

    A low chance leaves runs too. So a run counts if the rows on either side would have had twenty outcomes in its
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
    counts = ((lengths**2 >= 15 * n) & (lengths * verified.mean() >= 14)) | (
        (lengths * beside >= 20) & (lengths >= 0.02 * n)
    )
    if not counts.any():
        return None
    longest = np.argmax(lengths * counts)
    return float(ascending[firsts[longest]]), float(ascending[lasts[longest] - 1])


_BENDS = np.array([[-1.0], [0.0], [1.0]])  # in normal scores
_FREE, _STEP, _SHRUNK, _BENT = 1e-6, 0.05, 2.0, 30.0  # ridges
_MOST_STEPS = 6
_CLEAR_STEP = 12  # the squared score that a step needs
_PLACES = 2000  # that are tried for a step, in each column

Step = tuple[int, float]  # a column, and its lowest value above the step


def fit_probabilities(sample: Sample) -> Array:
    """The sample's outcome is 1 for a row that has one and 0 for the others. Both must occur."""
    order = sample.order()
    ranked = sample.take(order)
    model = _Regression(ranked)
    steps: list[Step] = []
    while len(steps) < _MOST_STEPS and (step := model.best_step(steps)):
        steps.append(step)
    for step in list(steps):  # an early step was placed without the later ones
        steps.remove(step)
        steps += filter(None, [model.best_step(steps)])
    return np.maximum(model.fit(steps)[1], _FREE)[np.argsort(order)]


class _Column(NamedTuple):
    values: Array  # a missing one lies below all others
    order: Array
    places: Array  # in that order, at which a step may begin

    @classmethod
    def of(cls, values: Array) -> "_Column":
        values = np.where(np.isnan(values), -np.inf, values)
        order = np.argsort(values, kind="stable")
        starts = tie_starts(values[order])
        return cls(values, order, starts[1 :: 1 + len(starts) // _PLACES])

    def sums_above(self, rows: Array) -> Array:
        """For each line of `rows`, the sums from each place on."""
        return np.add.reduceat(rows.take(self.order, axis=1), self.places, axis=1)[:, ::-1].cumsum(axis=1)[:, ::-1]


class _Regression:
    """On a sample that is sorted by its marker."""

    def __init__(self, ranked: Sample) -> None:
        self._verified = ranked.outcome
        self.weight = np.ones(len(ranked)) if ranked.weight is None else ranked.weight / ranked.weight.mean()
        numeric = (own for own, is_text in zip(ranked.confounders, ranked.categorical, strict=True) if not is_text)
        self._columns = [_Column.of(values) for values in (ranked.marker, *numeric)]
        terms, ridge = [np.ones((1, len(ranked)))], [_FREE]
        if ranked.marker[0] < ranked.marker[-1]:
            design = plan_design(ranked, pieces=3)
            matrix = design.matrix(ranked)
            score = matrix[SCALES.stop - 1]
            terms += [score[None], np.abs(score - _BENDS), matrix[SCALES.stop :]]
            ridge += [_FREE, *[_SHRUNK] * len(_BENDS), *np.where(design.is_bend, _BENT, _SHRUNK)]
        self._terms, self._ridge = np.vstack(terms), ridge

    def fit(self, steps: list[Step]) -> tuple[Array, Array]:
        """The terms, and the chances."""
        terms = np.vstack([self._terms, *(self._columns[column].values >= lowest for column, lowest in steps)])
        return terms, expit(fit_ridge(terms, self._verified, self.weight, self._ridges(steps)) @ terms)

    def best_step(self, steps: list[Step]) -> Step | None:
        """The further step with the highest score test, if that is clear."""
        terms, chance = self.fit(steps)
        curved = terms * (self.weight * chance * (1 - chance))
        covariance = np.linalg.inv(curved @ terms.T + np.diag(self._ridges(steps)))
        summands = np.vstack([self.weight * (self._verified - chance), curved])
        best, highest = None, _CLEAR_STEP + 2 * np.log(len(self._columns))
        for number, column in enumerate(self._columns):
            if len(column.places):
                sums = column.sums_above(summands)
                score, crossed = sums[0], sums[1:]
                variance = crossed[0] - (crossed * (covariance @ crossed)).sum(axis=0)
                evidence = score**2 / (variance * np.mean(self.weight**2) + 0.25)
                if evidence.max() > highest:
                    row = column.order[column.places[evidence.argmax()]]
                    best, highest = (number, float(column.values[row])), evidence.max()
        return best

    def _ridges(self, steps: list[Step]) -> Array:
        return np.array([*self._ridge, *[_STEP] * len(steps)])
