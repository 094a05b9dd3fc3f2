"""Each row's chance of having an outcome: a logistic regression on the marker and the confounders.

The marker enters as a bent line in its normal scores. It and the numeric confounders also get steps wherever the data
show one, since a clinic that refers by cutoffs has a chance that jumps.
"""

from typing import NamedTuple

import numpy as np

from twocutoff_polars._risk.linear.design import SCALES, plan_design
from twocutoff_polars._risk.linear.logistic import fit_ridge
from twocutoff_polars._runtime.arrays import Array, expit
from twocutoff_polars._stats.bins import tie_starts
from twocutoff_polars._stats.sample import Sample

_BENDS = np.array([[-1.0], [0.0], [1.0]])  # in normal scores
_FREE, _STEP, _SHRUNK, _BENT = 1e-6, 0.05, 2.0, 30.0  # ridges
_MOST_STEPS = 6
_CLEAR = 12  # the squared score that a step needs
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
        best, highest = None, _CLEAR + 2 * np.log(len(self._columns))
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
