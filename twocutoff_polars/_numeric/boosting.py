"""Stage 2: XGBoost on top of a starting margin, with cross-validated early stopping."""

import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from twocutoff_polars._numeric.backend import GPU_BLOCK, Array, Backend, module_of
from twocutoff_polars._numeric.options import XGB_DEFAULTS, FitOptions
from twocutoff_polars._numeric.sample import CASE

FOLDS = 5
# One booster with an output per fold has a fifth of the fixed cost and memory of five boosters, but five boosters
# use several cores better. They win between these numbers of rows.
_SEPARATE_FOLDS = range(20_000, 2_000_000)
_SMALL_GROUP = 5000
_LEAST_GAIN = 2e-5  # in log loss, per round
_SKETCH_ROWS = 1 << 15
_PARKED = 40.0  # at this margin a case has a gradient of exactly zero in float32, so no tree learns from it


@dataclass(frozen=True)
class _Stopping:
    every: int
    patience: int
    least_gain: float
    most_rounds: int


@dataclass(frozen=True)
class Forest:
    """Boosters whose outputs, side by side, are the models whose margins are averaged."""

    boosters: tuple[Any, ...] = ()
    rounds: int = 0

    def mean_margin(self, features: Array) -> Array:
        total, outputs = 0.0, 0
        for booster in self.boosters:
            margins = _margins(booster, features, 0, self.rounds)
            for column in margins.T:
                total, outputs = total + column.astype(np.float64), outputs + 1
        return total / max(outputs, 1)

    def dump(self) -> list[bytes]:
        return [bytes(booster[: self.rounds].save_raw("ubj")) for booster in self.boosters]

    @classmethod
    def load(cls, dumps: Sequence[bytes], rounds: int, threads: int) -> "Forest":
        """A forest that predicts on the CPU, wherever it was grown."""
        import xgboost

        return cls(tuple(xgboost.Booster({"nthread": threads}, model_file=bytearray(dump)) for dump in dumps), rounds)


class Trainer:
    """Grows forests on one group's labelled rows."""

    def __init__(
        self, features: Array, outcome: Array, categorical: Sequence[bool], options: FitOptions, backend: Backend
    ) -> None:
        self.features, self.outcome, self._backend = features, outcome, backend
        small = len(outcome) < _SMALL_GROUP
        self._params: dict[str, Any] = {
            **XGB_DEFAULTS,
            "max_bin": min(64, max(16, len(outcome) // 10)) if options.robust and small else 256,
            **options.xgb_params,
            "objective": "binary:logistic",
            "base_score": 0.5,
            "seed": options.seed,
            "seed_per_iteration": True,  # or boosters that take turns on one thread would share its random numbers
            "device": backend.device,
        }
        self._stopping = _Stopping(1, 20, 0.0, 500)
        if options.robust:
            self._params["monotone_constraints"] = "(1,1)"  # the posterior and the marker
            # A small group's loss is noisy, and waiting for it to fall again would only reward luck.
            every, patience = (4, 4) if small else (5, 10)
            pace = min(1.0, self._params["eta"] / XGB_DEFAULTS["eta"])
            self._stopping = _Stopping(every, patience, _LEAST_GAIN * patience * pace, 2000)
        self._layout: dict[str, Any] = {}
        if any(categorical):
            self._layout |= {"feature_types": ["c" if c else "q" for c in categorical], "enable_categorical": True}
        # A quantised matrix saves memory, and a plain one is quicker to set up.
        self._quantised = not small
        if self._quantised:
            self._layout["max_bin"] = self._params["max_bin"]
        if len(outcome) > _SKETCH_ROWS:
            self._layout["ref"] = self._sketch(categorical)

    def cross_validate(self, starts: Callable[[], Array], fold: Array) -> tuple[Forest, Array]:
        """Boost every fold in step. Gives the forest at the best round, and each row's out-of-fold margin."""
        xp, stopping = self._backend.xp, self._stopping
        separate = self._backend.device == "cpu" and len(fold) in _SEPARATE_FOLDS
        bundles = [slice(k, k + 1) for k in range(FOLDS)] if separate else [slice(0, FOLDS)]
        threads = max(1, self._backend.threads // len(bundles))
        with _lanes(len(bundles), self._backend.threads) as each:
            teams = each(partial(self._team, starts(), fold, bundles, threads))  # the starts are freed after this
            best_loss = noted_loss = sum(team.loss() for team in teams) / len(fold)
            best, best_round, noted_round, rounds = [team.margin for team in teams], 0, 0, 0
            while rounds - noted_round < stopping.patience and rounds < stopping.most_rounds:
                self._backend.tick()
                loss = sum(each(lambda i: teams[i].advance(stopping.every))) / len(fold)
                rounds += stopping.every
                if loss < best_loss:
                    best, best_loss, best_round = [team.margin for team in teams], loss, rounds
                if loss < noted_loss - stopping.least_gain:
                    noted_loss, noted_round = loss, rounds
        margin = xp.empty(len(fold), np.float32)
        for team, part in zip(teams, best, strict=True):
            margin[team.held] = part
        return Forest(tuple(team.booster for team in teams) if best_round else (), best_round), margin

    def _team(self, start: Array, fold: Array, bundles: Sequence[slice], threads: int, lane: int) -> "_Team":
        return _Team(self, start, fold, bundles[lane], threads)

    def refit(self, start: Array, rounds: int) -> Forest:
        """One booster on all rows."""
        booster, matrix = self.booster(slice(None), self.outcome, start, self._backend.threads)
        for number in range(rounds):
            self._backend.tick()
            booster.update(matrix, number)
        return Forest((booster,) if rounds else (), rounds)

    def booster(self, rows: Array, label: Array, start: Array, threads: int) -> tuple[Any, Any]:
        import xgboost

        kind = xgboost.QuantileDMatrix if self._quantised else xgboost.DMatrix
        matrix = kind(self.features[rows], label=label, base_margin=start, nthread=threads, **self._layout)
        return xgboost.Booster({**self._params, "nthread": threads}, [matrix]), matrix

    def _sketch(self, categorical: Sequence[bool]) -> Any:
        """Histogram bins from evenly spaced rows, plus a row that has every confounder's last category."""
        import xgboost

        xp, features = self._backend.xp, self.features
        some = features[:: len(features) // _SKETCH_ROWS]
        last = some[-1:].copy()
        for column in np.flatnonzero(categorical).tolist():
            last[0, column] = xp.fmax(features[:, column], 0).max()
        return xgboost.QuantileDMatrix(xp.concatenate([some, last]), nthread=self._backend.threads, **self._layout)


class _Team:
    """One booster that trains some of the folds, with one output for each, and scores their held-out rows."""

    def __init__(self, trainer: Trainer, start: Array, fold: Array, folds: slice, threads: int) -> None:
        xp = module_of(fold)
        numbers = xp.arange(FOLDS, dtype=fold.dtype)[folds]
        rows: Array = slice(None)
        self.held: Array = slice(None)
        if len(numbers) == 1:
            rows, self.held = xp.flatnonzero(fold != folds.start), xp.flatnonzero(fold == folds.start)
        parked = fold[rows, None] == numbers
        label = (parked | (trainer.outcome[rows, None] == CASE)).astype(np.float32)
        base = xp.where(parked, np.float32(_PARKED), start[rows, folds])
        self.booster, self._matrix = trainer.booster(rows, label, base, threads)
        self._features = trainer.features[self.held]
        self._against = 1 - 2 * trainer.outcome[self.held]
        self._output = fold[self.held] - folds.start
        self.margin = self._own(start[self.held, folds].__getitem__)
        self._rounds = 0

    def _own(self, margins_of: Callable[[slice], Array]) -> Array:
        """For each held-out row, the output of its own fold. Rows are taken a few at a time, to bound memory."""
        xp = module_of(self._output)
        own = xp.empty(len(self._output), np.float32)
        for first in range(0, len(own), GPU_BLOCK):
            rows = slice(first, first + GPU_BLOCK)
            margins = margins_of(rows)
            own[rows] = margins.ravel().take(xp.arange(0, margins.size, margins.shape[1]) + self._output[rows])
        return own

    def loss(self) -> float:
        xp = module_of(self.margin)
        return float(xp.log1p(xp.exp(xp.minimum(self._against * self.margin, np.float32(80)))).sum(dtype=np.float64))

    def advance(self, rounds: int) -> float:
        first, self._rounds = self._rounds, self._rounds + rounds
        for number in range(first, self._rounds):
            self.booster.update(self._matrix, number)
        added = self._own(lambda rows: _margins(self.booster, self._features[rows], first, self._rounds))
        self.margin = self.margin + added
        return self.loss()


def _margins(booster: Any, features: Array, first: int, last: int) -> Array:
    margins = booster.inplace_predict(
        features, iteration_range=(first, last), predict_type="margin", validate_features=False
    )
    return margins.reshape(len(features), -1)


@contextmanager
def _lanes(count: int, threads: int) -> Iterator[Callable[[Callable[[int], Any]], list[Any]]]:
    """Gives a function that runs a job for each of `count` lanes, at most `threads` at a time.

    A lane keeps its thread, because XGBoost keeps its cache of training margins per thread.
    """
    if count == 1 or threads == 1:
        yield lambda job: [job(lane) for lane in range(count)]
        return
    permits = threading.Semaphore(threads)

    def permitted(job: Callable[[int], Any], lane: int) -> Any:
        with permits:
            return job(lane)

    with ExitStack() as stack:
        pools = [stack.enter_context(ThreadPoolExecutor(1)) for _ in range(count)]
        yield lambda job: [f.result() for f in [pool.submit(permitted, job, i) for i, pool in enumerate(pools)]]
