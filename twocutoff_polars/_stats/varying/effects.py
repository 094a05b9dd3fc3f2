"""How a value depends on a few columns in each class: an additive regression, shrunk by the evidence.

Each column has a line, bends that change its slope, and the same again for how the cases differ from the controls.
Each of those four has a ridge of its own, so a column with no effect stays flat, and classes that agree share.
"""

from collections.abc import Sequence

import numpy as np

from twocutoff_polars._runtime.arrays import Array, thinned
from twocutoff_polars._stats.varying.lookup import Axis

_KNOTS = (0.002, 0.03, 0.1, 0.25, 0.5, 0.75, 0.9, 0.97, 0.998)  # quantiles; the outer two winsorise the column
_BLOCK = 1 << 16


class Effects:
    def __init__(self, columns: Sequence[Array], axes: Sequence[Axis], outcome: Array, weight: Array) -> None:
        """The weights add up to the number of independent rows that they are worth."""
        self._columns, self._axes, self._outcome, self._weight = columns, axes, outcome, weight
        self._knots = [np.unique(np.quantile(thinned(np.sort(own), 20_000), _KNOTS)) for own in columns]
        self._bends = [self._is_bend(place) for place in range(len(columns))]
        self._source = np.repeat(np.arange(len(columns)), list(map(len, self._bends)))

    def fit(self, values: Array, doubt: float = 1) -> Array:
        """For each class: the intercept, and a coefficient for each term.

        An effect must be `doubt` times as clear as usual to count, and a bend at least twice.
        """
        grams = np.zeros((2, len(self._source) + 2, len(self._source) + 2))
        for first in range(0, len(values), _BLOCK):
            rows = slice(first, first + _BLOCK)
            terms = (self._terms(place, column[rows]) for place, column in enumerate(self._columns))
            block = np.vstack([np.ones(len(values[rows])), *terms, values[rows]])
            for label in (0, 1):
                grams[label] += (block * (self._weight[rows] * (self._outcome[rows] == label))) @ block.T
        bends = np.concatenate(self._bends)
        return _shrunk_fit(grams, 2 * self._source + bends, np.maximum(doubt, 1 + bends))

    def of(self, place: int, coefficients: Array, values: Array) -> Array:
        """For each class, one column's part of the fit at these values."""
        return coefficients[:, 1:][:, self._source == place] @ self._terms(place, values)

    def _is_bend(self, place: int) -> Array:
        count = len(self._terms(place, self._columns[place][:1]))
        return np.zeros(count, np.intp) if self._axes[place].levels else np.minimum(np.arange(count), 1)

    def _terms(self, place: int, values: Array) -> Array:
        knots, axis = self._knots[place], self._axes[place]
        if axis.levels:
            return 1.0 * (values == np.arange(len(axis))[:, None])
        values, span = values.clip(knots[0], knots[-1]), (knots[-1] - knots[0]) or 1
        return np.vstack([values - knots[len(knots) // 2], np.abs(values - knots[1:-1, None])]) / span


def _shrunk_fit(grams: Array, families: Array, doubt: Array) -> Array:
    """`grams` are each class's products of the intercept, the terms and the values. Ridges are MacKay's."""
    size = grams[:, 0, 0]
    means = grams[:, 0, 1:] / size[:, None]
    centred = grams[:, 1:, 1:] - size[:, None, None] * means[:, :, None] * means[:, None, :]
    eye = np.eye(len(families))
    to_classes = np.array([np.hstack([eye, -eye / 2]), np.hstack([eye, eye / 2])])
    families = np.append(families, families + families.max() + 1)
    kin = 1.0 * (families[:, None] == families)
    noise = first_noise = np.maximum(centred[:, -1, -1] / size, 1e-12 * (centred[:, -1, -1].sum() + 1))
    ridge = np.full(len(families), 1 / first_noise.mean())
    for _ in range(20):
        information = (to_classes.mT @ centred[:, :-1, :-1] @ to_classes / noise[:, None, None]).sum(axis=0)
        pull = np.einsum("ctk,ct->k", to_classes, centred[:, :-1, -1] / noise[:, None])
        covariance = np.linalg.inv(information + np.diag(ridge))
        found = covariance @ pull
        determined = 1 - ridge * covariance.diagonal()
        evidence = (found**2 @ kin + 1e-12 * noise.mean()) / (np.tile(doubt, 2) * (determined @ kin) + 1e-6)
        shared, apart = np.split(evidence, 2)
        np.maximum(apart, shared * (doubt == 1), out=apart)  # where there is a slope, the classes' may differ as much
        ridge = 1 / np.minimum(evidence, 100 * first_noise.mean())
        residual = np.hstack([-to_classes @ found, np.ones((2, 1))])
        noise = np.maximum(np.einsum("ci,cij,cj->c", residual, centred, residual) / size, 0.01 * first_noise)
    slopes = to_classes @ found
    return np.column_stack([means[:, -1] - (means[:, :-1] * slopes).sum(axis=1), slopes])
