"""Stage 2: XGBoost on top of a base margin, with cross-validated early stopping.

The logistic gradients are computed here and handed to XGBoost. Zeroing those of held-out and unsampled rows lets all
folds share one matrix, and even one booster. It also avoids XGBoost's own `base_margin`, with which version 3.5
predicts every tree again in every round.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
lazy import xgboost

from twocutoff_polars._runtime.arrays import Floats, Integers, Mask, module_of
from twocutoff_polars._runtime.device import Processor
from twocutoff_polars._runtime.threads import openmp_limit, repeating
from twocutoff_polars._stats.base_margin import FOLDS
from twocutoff_polars._stats.sample import Sample

SMALL_GROUP = 5000  # labelled rows, below which fixed costs outweigh those of the rows; see benchmarks/floors.py

# These trade time for memory, which benchmarks/scaling.py measures.
# One booster with an output per fold has a fifth of the fixed cost of five boosters, but five use several cores better.
_SEPARATE_FOLDS = 20_000
_PAIRED_FOLDS = 5_000_000  # a booster holds about 45 bytes a row, so from here on two folds share one
_SKETCH_ROWS = 1 << 15  # from which the bins are read: 128 for each of 256
_CACHED_ROWS = 1 << 17  # whose gradients are computed together, while they are in the processor's cache
_DRAWS = 1 << 19  # random numbers that are drawn once, and reused to subsample the rows of every tree


@dataclass(frozen=True)
class Forest:
    """Boosters whose outputs add up to the total of the folds' margins."""

    boosters: tuple[tuple[Any, int], ...] = ()  # each with the number of its iterations that count
    rounds: int = 0

    def total_margin(self, features: Floats) -> Floats:
        total: Floats = module_of(features).zeros(len(features))
        for booster, iterations in self.boosters:
            for column in _margins_of(booster, features, 0, iterations).T:
                total += column.astype(np.float64)
        return total

    def contributions(self, features: Floats) -> Floats:
        """Each feature's SHAP value, and then the bias. They add up to `total_margin`."""
        matrix, total = xgboost.DMatrix(features), np.zeros((len(features), features.shape[1] + 1))
        for booster, iterations in self.boosters:
            options = {"iteration_range": (0, iterations), "validate_features": False, "strict_shape": True}
            total += booster.predict(matrix, pred_contribs=True, **options).sum(axis=1, dtype=np.float64)
        return total

    def dump(self) -> list[bytes]:
        return [bytes(booster[:iterations].save_raw("ubj")) for booster, iterations in self.boosters]

    @classmethod
    def load(cls, dumps: Sequence[bytes], rounds: int, threads: int) -> Forest:
        """A forest that predicts on the CPU, wherever it was grown."""
        boosters = [xgboost.Booster({"nthread": threads}, model_file=bytearray(dump)) for dump in dumps]
        return cls(tuple((booster, booster.num_boosted_rounds()) for booster in boosters), rounds)


@dataclass(frozen=True)
class Schedule:
    """XGBoost's parameters, and when to stop."""

    params: Mapping[str, Any]
    every: int  # rounds between two looks at the loss; the first look comes after one round
    patience: int
    least_gain: float  # per round
    most_rounds: int
    trial: int | None  # the standard errors that the first round must gain for there to be a second


class Trainer:
    """Grows forests on one group's labelled rows."""

    def __init__(
        self,
        sample: Sample,
        features: Floats,
        base_margin: Floats,
        fold: Integers,
        schedule: Schedule,
        seed: int,
        processor: Processor,
    ) -> None:
        """`features` end with the sample's confounders. `base_margin` has a column of margins for each fold."""
        self.processor, self._schedule, n = processor, schedule, len(sample)
        categorical = (False,) * (features.shape[1] - len(sample.categorical)) + sample.categorical
        params = {
            **schedule.params,
            "objective": "reg:squarederror",  # never used for gradients; it leaves the margins as they are
            "base_score": 0.0,
            "seed_per_iteration": True,  # or boosters that take turns on one thread would share its random numbers
            "device": processor.xgboost_device,
        }
        width = size = FOLDS  # the outputs of a booster, and the folds that it trains
        if processor.device == "cpu" and n >= _SEPARATE_FOLDS:
            width, size = 1, 2 if n >= _PAIRED_FOLDS else 1
        window, draws = n * width, processor.xp.asarray(_draws(seed, params.pop("subsample")))
        self._training = Training(
            _matrix(features, categorical, None if n < SMALL_GROUP else params["max_bin"], processor),
            features if processor.device == "cuda" else None,
            sample.outcome[:, None],
            fold[:, None],
            None if sample.weight is None else sample.weight.astype(np.float32)[:, None],
            draws if 2 * window <= len(draws) else processor.xp.tile(draws, window // len(draws) + 2),
            params.pop("scale_pos_weight", 1.0),
            params,
            seed,
        )
        self._threads = max(1, processor.threads // (FOLDS // size))  # of each booster
        self._growers = [
            _Grower(self._training, base_margin[:, first : first + size], first, width, self._threads)
            for first in range(0, FOLDS, size)
        ]

    def cross_validate(self) -> tuple[Forest, Floats]:
        """Boost every fold in step. Gives the forest at the best round, and each row's out-of-fold margin."""
        schedule, growers, self._growers, n = self._schedule, self._growers, [], len(self._training.outcome)
        members = [folds for grower in growers for folds in grower.members]

        def mean_loss(margins: list[Floats]) -> float:
            return sum(float(f.losses(m).sum(dtype=np.float64)) for f, m in zip(members, margins, strict=True)) / n

        def error_of_gain(before: list[Floats], after: list[Floats]) -> float:
            gains = (f.losses(b) - f.losses(a) for f, b, a in zip(members, before, after, strict=True))
            return math.sqrt(sum(float((gain * gain).sum(dtype=np.float64)) for gain in gains)) / n

        best = [folds.held_margins() for folds in members]
        best_loss = noted_loss = mean_loss(best)
        best_round = noted_round = rounds = 0
        with repeating([grower.add_round for grower in growers], self.processor.threads // self._threads) as advance:
            while rounds - noted_round < schedule.patience and rounds < schedule.most_rounds:
                self.processor.tick()
                advance(step := schedule.every if rounds else 1)
                rounds += step
                loss = mean_loss(latest := [folds.held_margins() for folds in members])
                trial = schedule.trial if rounds == 1 else None
                failed = trial is not None and best_loss - loss <= trial * error_of_gain(best, latest)
                if loss < best_loss:
                    best, best_loss, best_round = latest, loss, rounds
                if failed:
                    break
                if loss < noted_loss - schedule.least_gain * (rounds - noted_round):
                    noted_loss, noted_round = loss, rounds
        margin = self.processor.xp.empty(n, np.float32)
        for folds, part in zip(members, best, strict=True):
            margin[folds.held // folds.width] = part
        return _forest(growers, best_round), margin

    def refit(self, base_margin: float, rounds: int) -> tuple[Forest, Floats]:
        """One booster on all rows, and their margins."""
        margins = self.processor.xp.full(self._training.outcome.shape, base_margin, np.float32)
        grower = _Grower(self._training, margins, FOLDS, 1, self.processor.threads)  # no row is in that fold
        for _ in range(rounds):
            self.processor.tick()
            grower.add_round()
        return _forest([grower], rounds), grower.members[0].margins[:, 0]


@dataclass(frozen=True)
class Training:
    """What all folds of a group share."""

    matrix: Any
    features: Floats | None  # kept only on a GPU
    outcome: Integers  # one column
    fold: Integers  # one column
    weight: Floats | None  # one column
    draws: Mask  # each tree samples the rows that a window at a random place in these marks
    case_weight: float
    params: dict[str, Any]
    seed: int


class _Folds:
    """The folds from `first` on, one for each column of `base_margin`, which get their trees together."""

    def __init__(self, training: Training, base_margin: Floats, first: int) -> None:
        xp = module_of(base_margin)
        self._training = training
        self.margins = base_margin.copy()
        self.width = base_margin.shape[1]
        self._numbers = xp.arange(first, first + self.width, dtype=training.fold.dtype)
        # The held-out rows' places in the flat margins.
        self.held: Integers = xp.flatnonzero(training.fold == self._numbers).astype(np.uint32)
        self._against = 1 - 2 * training.outcome[self.held // self.width, 0]
        self._weight = None if training.weight is None else training.weight[self.held // self.width, 0]

    def held_margins(self) -> Floats:
        return self.margins.ravel().take(self.held)

    def losses(self, held_margins: Floats) -> Floats:
        """The log loss of each held-out row."""
        xp = module_of(held_margins)
        losses: Floats = xp.log1p(xp.exp(xp.minimum(self._against * held_margins, np.float32(80))))
        return losses if self._weight is None else losses * self._weight

    def gradients(self, rng: np.random.Generator) -> tuple[Floats, Floats]:
        """The log loss's first and second derivatives. They are zero for held-out and unsampled rows."""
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
        return gradient, hessian


class _Grower:
    """One booster. In a round, each `width` columns of `base_margin` take their turn to get the next iteration."""

    def __init__(self, training: Training, base_margin: Floats, first: int, width: int, threads: int) -> None:
        self._training, self._threads, self._iterations = training, threads, 0
        columns = range(0, base_margin.shape[1], width)
        self.members = [_Folds(training, base_margin[:, i : i + width], first + i) for i in columns]
        self._rng = np.random.default_rng([training.seed, first + 1])
        self._trees: Floats = np.zeros((), np.float32)  # the total of all the booster's trees
        own = {"num_target": width, "nthread": threads, "seed": training.seed + first}
        self.booster = xgboost.Booster({**training.params, **own}, [training.matrix])

    def add_round(self) -> None:
        # XGBoost 3.2 copies gradients on all cores whatever its `nthread`, and those threads then spin.
        with openmp_limit(self._threads):
            for folds in self.members:
                gradient, hessian = folds.gradients(self._rng)
                self.booster.boost(self._training.matrix, self._iterations, grad=gradient, hess=hessian)
                self._iterations += 1
                folds.margins += self._newest().reshape(folds.margins.shape)

    def _newest(self) -> Floats:
        """What the last iteration adds. XGBoost has the total cached, but on a GPU it would copy that to the host."""
        training = self._training
        if training.features is not None:
            return _margins_of(self.booster, training.features, self._iterations - 1, self._iterations)
        before = self._trees
        self._trees = self.booster.predict(training.matrix, output_margin=True, validate_features=False)
        return np.subtract(self._trees, before, out=before if before.ndim else None)


def _forest(growers: Sequence[_Grower], rounds: int) -> Forest:
    return Forest(tuple((grower.booster, rounds * len(grower.members)) for grower in growers if rounds), rounds)


def _margins_of(booster: Any, features: Floats, first: int, last: int) -> Floats:
    margins: Floats = booster.inplace_predict(
        features, iteration_range=(first, last), predict_type="margin", validate_features=False
    )
    return margins.reshape(len(features), -1)


@lru_cache(maxsize=8)
def _draws(seed: int, share: float) -> Mask:
    return np.random.default_rng(seed).random(_DRAWS) < share


def _matrix(features: Floats, categorical: Sequence[bool], bins: int | None, processor: Processor) -> Any:
    """Given `bins`, a quantised matrix, which saves memory; else a plain one, which is quicker to set up."""
    layout: dict[str, Any] = {"nthread": processor.threads}
    if any(categorical):
        layout |= {"feature_types": ["c" if c else "q" for c in categorical], "enable_categorical": True}
    if bins is None:
        return xgboost.DMatrix(features, **layout)
    if len(features) >= 2 * _SKETCH_ROWS:
        # The bins come from evenly spaced rows, plus a row that has every confounder's last category.
        some = features[:: len(features) // _SKETCH_ROWS]
        last = some[-1:].copy()
        for column in np.flatnonzero(categorical).tolist():
            last[0, column] = processor.xp.fmax(features[:, column], 0).max()
        layout["ref"] = xgboost.QuantileDMatrix(processor.xp.concatenate([some, last]), max_bin=bins, **layout)
    return xgboost.QuantileDMatrix(features, max_bin=bins, **layout)
