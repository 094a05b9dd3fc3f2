"""Stage 2: XGBoost on top of a starting margin, with cross-validated early stopping.

The logistic gradients are computed here and handed to XGBoost. Zeroing those of held-out and unsampled rows lets all
folds share one matrix. It also avoids `base_margin`, with which XGBoost 3.5 predicts every tree again in every round.
"""

import math
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import numpy as np

from twocutoff_polars._numeric.backend import Array, Backend
from twocutoff_polars._numeric.forest import Forest, margins_of
from twocutoff_polars._numeric.options import FitOptions
from twocutoff_polars._numeric.schedule import SMALL_GROUP, schedule

FOLDS = 5
# One booster with an output per fold has a fifth of the fixed cost of five boosters, but five use several cores better.
_SEPARATE_FOLDS = 20_000
_SKETCH_ROWS = 1 << 15
_LONGEST_DRAW = 1 << 19


class Trainer:
    """Grows forests on one group's labelled rows."""

    def __init__(
        self,
        features: Array,
        categorical: Sequence[bool],
        outcome: Array,
        start: Array,
        fold: Array,
        options: FitOptions,
        backend: Backend,
    ) -> None:
        """`start` has a column of margins for each fold."""
        self.outcome, self.backend, self.seed = outcome[:, None], backend, options.seed
        params, self._stopping = schedule(len(outcome), options)
        self.params: dict[str, Any] = {
            **params,
            "objective": "reg:squarederror",  # never used for gradients; it leaves the margins as they are
            "base_score": 0.0,
            "seed_per_iteration": True,  # or boosters that take turns on one thread would share its random numbers
            "device": backend.device,
        }
        self.case_weight = self.params.pop("scale_pos_weight", 1.0)
        width = 1 if backend.device == "cpu" and len(outcome) >= _SEPARATE_FOLDS else FOLDS
        bins = None if len(outcome) < SMALL_GROUP else self.params["max_bin"]
        self.matrix = _matrix(features, categorical, bins, backend)
        self.features = features if backend.device == "cuda" else None
        # Each round samples the rows that a window at a random place in these draws marks.
        window = len(outcome) * width
        draws = np.random.default_rng(self.seed).random(min(2 * window, _LONGEST_DRAW)) < self.params.pop("subsample")
        self.draws = backend.xp.tile(
            backend.xp.asarray(draws), 1 if 2 * window == len(draws) else window // len(draws) + 2
        )
        self._teams = [
            _Team(self, start[:, first : first + width], fold, first, max(1, backend.threads * width // FOLDS))
            for first in range(0, FOLDS, width)
        ]

    def cross_validate(self) -> tuple[Forest, Array]:
        """Boost every fold in step. Gives the forest at the best round, and each row's out-of-fold margin."""
        stopping, teams, self._teams, n = self._stopping, self._teams, [], len(self.outcome)
        with _lanes(teams, self.backend.threads) as advance:
            best_loss = noted_loss = sum(loss for loss, _ in advance(0)) / n
            best, best_round, noted_round, rounds = [team.held_margin for team in teams], 0, 0, 0
            while rounds - noted_round < stopping.patience and rounds < stopping.most_rounds:
                self.backend.tick()
                step = stopping.every if rounds else 1
                loss, variance = (sum(parts) / n for parts in zip(*advance(step), strict=True))
                rounds += step
                if loss < best_loss:
                    best, best_loss, best_round = [team.held_margin for team in teams], loss, rounds
                if rounds == 1 and stopping.on_trial and noted_loss - loss <= math.sqrt(variance / n):
                    break
                if loss < noted_loss - stopping.least_gain * (rounds - noted_round):
                    noted_loss, noted_round = loss, rounds
        margin = self.backend.xp.empty(n, np.float32)
        for team, part in zip(teams, best, strict=True):
            margin[team.held // team.outputs] = part
        return Forest(tuple(team.booster for team in teams) if best_round else (), best_round), margin

    def refit(self, start: float, rounds: int) -> tuple[Forest, Array]:
        """One booster on all rows, and their margins."""
        xp, shape = self.backend.xp, self.outcome.shape
        team = _Team(
            self, xp.full(shape, start, np.float32), xp.zeros(len(self.outcome), np.int16), FOLDS, self.backend.threads
        )
        for _ in range(rounds):
            self.backend.tick()
            team.grow()
        return Forest((team.booster,) if rounds else (), rounds), team.margins()[:, 0]


def _matrix(features: Array, categorical: Sequence[bool], bins: int | None, backend: Backend) -> Any:
    """Given `bins`, a quantised matrix, which saves memory; else a plain one, which is quicker to set up."""
    import xgboost

    layout: dict[str, Any] = {"nthread": backend.threads}
    if any(categorical):
        layout |= {"feature_types": ["c" if c else "q" for c in categorical], "enable_categorical": True}
    if bins is None:
        return xgboost.DMatrix(features, **layout)
    if len(features) >= 2 * _SKETCH_ROWS:
        # The bins come from evenly spaced rows, plus a row that has every confounder's last category.
        some = features[:: len(features) // _SKETCH_ROWS]
        last = some[-1:].copy()
        for column in np.flatnonzero(categorical).tolist():
            last[0, column] = backend.xp.fmax(features[:, column], 0).max()
        layout["ref"] = xgboost.QuantileDMatrix(backend.xp.concatenate([some, last]), max_bin=bins, **layout)
    return xgboost.QuantileDMatrix(features, max_bin=bins, **layout)


class _Team:
    """One booster that trains the folds from `first` on, with an output for each column of `start`."""

    def __init__(self, trainer: Trainer, start: Array, fold: Array, first: int, threads: int) -> None:
        import xgboost

        xp = trainer.backend.xp
        self._trainer, self._known, self._rounds = trainer, xp.ascontiguousarray(start), 0
        self._rng = np.random.default_rng([trainer.seed, first + 1])
        self.outputs = start.shape[1]
        self._fold, self._numbers = fold[:, None], xp.arange(first, first + self.outputs, dtype=fold.dtype)
        self.held = xp.flatnonzero(self._fold == self._numbers).astype(np.uint32)  # places in the flattened margins
        self.held_margin: Array = None
        self._losses: Array = 0.0
        self._against = 1 - 2 * trainer.outcome[self.held // self.outputs, 0]
        params = {**trainer.params, "num_target": self.outputs, "nthread": threads, "seed": trainer.seed + first}
        self.booster = xgboost.Booster(params, [trainer.matrix])

    def margins(self) -> Array:
        """A new array of every row's margins. On the CPU, XGBoost has the trees' share cached."""
        # Asking before the first round starts the cache, which spares a large group one walk through the trees.
        if self._trainer.features is not None or (not self._rounds and self.outputs > 1):
            return self._known.copy()
        trees = self.booster.predict(self._trainer.matrix, output_margin=True, validate_features=False)
        trees = trees.reshape(self._known.shape)
        trees += self._known
        return trees

    def score(self) -> tuple[float, float]:
        """The total log loss of the held-out rows, and the sum of the squares of their changes since the last call."""
        xp = self._trainer.backend.xp
        self.held_margin = self.margins().ravel().take(self.held)
        wrongness = xp.minimum(self._against * self.held_margin, np.float32(80))
        losses = xp.log1p(xp.exp(wrongness))
        change, self._losses = losses - self._losses, losses
        return float(losses.sum(dtype=np.float64)), float((change * change).sum(dtype=np.float64))

    def grow(self) -> None:
        """One round."""
        trainer, number = self._trainer, self._rounds
        self.booster.boost(trainer.matrix, number, **self._gradients(self.margins()))
        self._rounds += 1
        if trainer.features is not None:  # on a GPU, reading the cache would copy it to the host
            self._known += margins_of(self.booster, trainer.features, number, number + 1)

    def _gradients(self, margins: Array) -> dict[str, Array]:
        """Overwrites `margins`."""
        trainer, xp = self._trainer, self._trainer.backend.xp
        first = int(self._rng.integers(len(trainer.draws) - margins.size))
        weight = self._fold != self._numbers
        weight &= trainer.draws[first : first + margins.size].reshape(margins.shape)
        if trainer.case_weight != 1:
            weight = weight * xp.where(trainer.outcome, np.float32(trainer.case_weight), np.float32(1))
        risk = xp.maximum(margins, np.float32(-80), out=margins)
        xp.exp(xp.negative(risk, out=risk), out=risk)
        risk += 1
        xp.reciprocal(risk, out=risk)
        hessian = 1 - risk
        hessian *= risk
        hessian *= weight
        risk -= trainer.outcome
        risk *= weight
        return {"grad": risk, "hess": hessian}


@contextmanager
def _lanes(teams: Sequence[_Team], threads: int) -> Iterator[Callable[[int], list[tuple[float, float]]]]:
    """Gives a function that grows every team by some rounds, `threads` of them at a time, and scores them.

    A team keeps its thread, because XGBoost keeps its cache of margins per thread.
    """
    if len(teams) == 1 or threads == 1:
        yield lambda rounds: [_advance(team, rounds, nullcontext) for team in teams]
        return
    permits, turnstile = threading.Semaphore(threads), threading.Lock()

    @contextmanager
    def turn() -> Iterator[None]:
        with turnstile:  # teams take turns, so that they finish together and no core waits for the last
            permits.acquire()
        try:
            yield
        finally:
            permits.release()

    with ExitStack() as stack:
        lanes = [(stack.enter_context(ThreadPoolExecutor(1)), team) for team in teams]
        yield lambda rounds: [
            job.result() for job in [pool.submit(_advance, team, rounds, turn) for pool, team in lanes]
        ]


def _advance(team: _Team, rounds: int, turn: Callable[[], AbstractContextManager[None]]) -> tuple[float, float]:
    for _ in range(rounds):
        with turn():
            team.grow()
    with turn():
        return team.score()
