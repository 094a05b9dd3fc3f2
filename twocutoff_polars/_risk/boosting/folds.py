"""The folds of a group, and the boosters that train them.

The logistic gradients are computed here and handed to XGBoost. Zeroing those of held-out and unsampled rows lets all
folds share one matrix, and even one booster. It also avoids `base_margin`, with which XGBoost 3.5 predicts every tree
again in every round.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from twocutoff_polars._risk.boosting.forest import margins_of
from twocutoff_polars._runtime.arrays import Array, module_of
from twocutoff_polars._runtime.threads import openmp_limit

_CACHED_ROWS = 1 << 17


@dataclass(frozen=True)
class Training:
    """What all folds of a group share."""

    matrix: Any
    features: Array | None  # kept only on a GPU
    outcome: Array  # one column
    fold: Array  # one column
    weight: Array | None  # one column
    draws: Array  # each tree samples the rows that a window at a random place in these marks
    case_weight: float
    params: dict[str, Any]
    seed: int


class Folds:
    """The margins of the folds from `first` on, one for each column of `start`, which get their trees together."""

    def __init__(self, training: Training, start: Array, first: int) -> None:
        xp = module_of(start)
        self._training, self.margins = training, start.copy()
        self.width = start.shape[1]
        self._numbers = xp.arange(first, first + self.width, dtype=training.fold.dtype)
        self.held = xp.flatnonzero(training.fold == self._numbers).astype(np.uint32)  # places in the flat margins
        self._against = 1 - 2 * training.outcome[self.held // self.width, 0]
        self._weight = None if training.weight is None else training.weight[self.held // self.width, 0]

    def held_margins(self) -> Array:
        return self.margins.ravel().take(self.held)

    def losses(self, held_margins: Array) -> Array:
        """The log loss of each held-out row."""
        xp = module_of(held_margins)
        losses = xp.log1p(xp.exp(xp.minimum(self._against * held_margins, np.float32(80))))
        return losses if self._weight is None else losses * self._weight

    def gradients(self, rng: np.random.Generator) -> dict[str, Array]:
        training, margins, xp = self._training, self.margins, module_of(self.margins)
        first = int(rng.integers(len(training.draws) - margins.size))
        drawn = training.draws[first : first + margins.size].reshape(margins.shape)
        gradient, hessian = xp.empty_like(margins), xp.empty_like(margins)
        step = _CACHED_ROWS if xp is np else len(margins)
        for rows in (slice(row, row + step) for row in range(0, len(margins), step)):
            weight = (training.fold[rows] != self._numbers) & drawn[rows]
            if training.weight is not None:
                weight = weight * training.weight[rows]
            if training.case_weight != 1:
                weight = weight * xp.where(training.outcome[rows], np.float32(training.case_weight), np.float32(1))
            risk = xp.maximum(margins[rows], np.float32(-80), out=gradient[rows])
            xp.exp(xp.negative(risk, out=risk), out=risk)
            risk += 1
            xp.reciprocal(risk, out=risk)
            curvature = xp.subtract(np.float32(1), risk, out=hessian[rows])
            curvature *= risk
            curvature *= weight
            risk -= training.outcome[rows]
            risk *= weight
        return {"grad": gradient, "hess": hessian}


class Grower:
    """One booster. In a round, each `width` of the columns of `start` takes its turn to get the next iteration."""

    def __init__(self, training: Training, start: Array, first: int, width: int, threads: int) -> None:
        import xgboost

        self._training, self._threads, self._iterations = training, threads, 0
        self.members = [Folds(training, start[:, i : i + width], first + i) for i in range(0, start.shape[1], width)]
        self._rng = np.random.default_rng([training.seed, first + 1])
        self._trees: Array = np.float32(0)  # the total of all the booster's trees
        own = {"num_target": width, "nthread": threads, "seed": training.seed + first}
        self.booster = xgboost.Booster({**training.params, **own}, [training.matrix])

    def add_round(self) -> None:
        # XGBoost 3.2 copies gradients on all cores whatever its `nthread`, and those threads then spin.
        with openmp_limit(self._threads):
            for folds in self.members:
                self.booster.boost(self._training.matrix, self._iterations, **folds.gradients(self._rng))
                self._iterations += 1
                folds.margins += self._newest().reshape(folds.margins.shape)

    def _newest(self) -> Array:
        """What the last iteration adds. XGBoost has the total cached, but on a GPU it would copy that to the host."""
        training = self._training
        if training.features is not None:
            return margins_of(self.booster, training.features, self._iterations - 1, self._iterations)
        before = self._trees
        self._trees = self.booster.predict(training.matrix, output_margin=True, validate_features=False)
        return np.subtract(self._trees, before, out=before if before.ndim else None)
