"""Each row's chance of having an outcome: a logistic regression on the marker and the confounders.

The marker enters as a bent line in its normal scores, and as steps wherever the data show one, since a clinic that
refers by cutoffs has a chance that jumps.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from twocutoff_polars._risk.linear.design import SCALES, plan_design
from twocutoff_polars._risk.linear.logistic import fit_ridge
from twocutoff_polars._runtime.arrays import Array, expit
from twocutoff_polars._stats.bins import tie_starts
from twocutoff_polars._stats.sample import LARGEST, Sample

_BENDS = np.array([[-1.0], [0.0], [1.0]])  # in normal scores
_FREE, _STEP, _SHRUNK, _BENT = 1e-6, 0.05, 2.0, 30.0  # ridges
_MOST_STEPS = 6
_CLEAR = 12  # the squared score that a step needs
_PLACES = 2000  # that are tried for a step


class Chances(NamedTuple):
    chance: Array
    scores: Array  # a row for each of the sample's, with its terms in the estimating equations


def fit_chances(sample: Sample) -> Chances:
    """The sample's outcome is 1 for a row that has one and 0 for the others. Both must occur."""
    order = sample.order()
    ranked = sample.take(order)
    ranked = replace(ranked, marker=ranked.marker.clip(-LARGEST, LARGEST))
    model = _Regression(ranked)
    steps: list[int] = []
    while len(steps) < _MOST_STEPS and (step := model.best_step(steps)):
        steps.append(step)
    for step in list(steps):  # an early step was placed without the later ones
        steps.remove(step)
        steps += filter(None, [model.best_step(steps)])
    terms, chance = model.fit(steps)
    back = np.argsort(order)
    return Chances(chance[back], (terms * model.weight * (ranked.outcome - chance)).T[back])


class _Regression:
    """On a sample that is sorted by its marker. A step is the number of the first row above it."""

    def __init__(self, ranked: Sample) -> None:
        self._verified = ranked.outcome
        self.weight = np.ones(len(ranked)) if ranked.weight is None else ranked.weight / ranked.weight.mean()
        starts = tie_starts(ranked.marker)
        self._places = starts[1 :: 1 + len(starts) // _PLACES]
        terms, ridge = [np.ones((1, len(ranked)))], [_FREE]
        if len(starts) > 1:
            design = plan_design(ranked, pieces=3)
            matrix = design.matrix(ranked)
            score = matrix[SCALES.stop - 1]
            terms += [score[None], np.abs(score - _BENDS), matrix[SCALES.stop :]]
            ridge += [_FREE, *[_SHRUNK] * len(_BENDS), *np.where(design.is_bend, _BENT, _SHRUNK)]
        self._terms, self._ridge = np.vstack(terms), ridge

    def fit(self, steps: list[int]) -> tuple[Array, Array]:
        """The terms, and the chances."""
        terms = np.vstack([self._terms, np.arange(len(self.weight)) >= np.array(steps, np.intp)[:, None]])
        return terms, expit(fit_ridge(terms, self._verified, self.weight, self._ridges(steps)) @ terms)

    def best_step(self, steps: list[int]) -> int | None:
        """The further step with the highest score test, if that is clear."""
        if not len(self._places):
            return None
        terms, chance = self.fit(steps)
        curvature = self.weight * chance * (1 - chance)
        score, crossed = self._above(self.weight * (self._verified - chance)), self._above(terms * curvature)
        information = (terms * curvature) @ terms.T + np.diag(self._ridges(steps))
        variance = crossed[0] - (crossed * np.linalg.solve(information, crossed)).sum(axis=0)
        evidence = score**2 / (variance * np.mean(self.weight**2) + 0.25)
        return int(self._places[evidence.argmax()]) if evidence.max() > _CLEAR else None

    def _ridges(self, steps: list[int]) -> Array:
        return np.array([*self._ridge, *[_STEP] * len(steps)])

    def _above(self, values: Array) -> Array:
        """The sums over the rows from each place on."""
        return np.add.reduceat(values, self._places, axis=-1)[..., ::-1].cumsum(axis=-1)[..., ::-1]
