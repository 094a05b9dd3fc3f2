"""Stage 2: XGBoost on top of a starting margin, with cross-validated early stopping."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from twocutoff_polars._risk.boosting.folds import Grower, Training
from twocutoff_polars._risk.boosting.forest import Forest
from twocutoff_polars._risk.start import FOLDS
from twocutoff_polars._runtime.arrays import Array
from twocutoff_polars._runtime.processor import Processor
from twocutoff_polars._runtime.threads import repeating
from twocutoff_polars._stats.sample import Sample

SMALL_GROUP = 5000  # labelled rows
# One booster with an output per fold has a fifth of the fixed cost of five boosters, but five use several cores better.
_SEPARATE_FOLDS = 20_000
_PAIRED_FOLDS = 5_000_000  # a booster holds about 45 bytes a row, so from here on two folds share one
_SKETCH_ROWS = 1 << 15
_DRAWS = 1 << 19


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
        features: Array,
        start: Array,
        fold: Array,
        schedule: Schedule,
        seed: int,
        processor: Processor,
    ) -> None:
        """`features` end with the sample's confounders. `start` has a column of margins for each fold."""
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
            Grower(self._training, start[:, first : first + size], first, width, self._threads)
            for first in range(0, FOLDS, size)
        ]

    def cross_validate(self) -> tuple[Forest, Array]:
        """Boost every fold in step. Gives the forest at the best round, and each row's out-of-fold margin."""
        schedule, growers, self._growers, n = self._schedule, self._growers, [], len(self._training.outcome)
        members = [folds for grower in growers for folds in grower.members]

        def mean_loss(margins: list[Array]) -> float:
            return sum(float(f.losses(m).sum(dtype=np.float64)) for f, m in zip(members, margins, strict=True)) / n

        def error_of_gain(before: list[Array], after: list[Array]) -> float:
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

    def refit(self, start: float, rounds: int) -> tuple[Forest, Array]:
        """One booster on all rows, and their margins."""
        margins = self.processor.xp.full(self._training.outcome.shape, start, np.float32)
        grower = Grower(self._training, margins, FOLDS, 1, self.processor.threads)  # no row is in that fold
        for _ in range(rounds):
            self.processor.tick()
            grower.add_round()
        return _forest([grower], rounds), grower.members[0].margins[:, 0]


@lru_cache(maxsize=8)
def _draws(seed: int, share: float) -> Array:
    return np.random.default_rng(seed).random(_DRAWS) < share


def _forest(growers: Sequence[Grower], rounds: int) -> Forest:
    return Forest(tuple((grower.booster, rounds * len(grower.members)) for grower in growers if rounds), rounds)


def _matrix(features: Array, categorical: Sequence[bool], bins: int | None, processor: Processor) -> Any:
    """Given `bins`, a quantised matrix, which saves memory; else a plain one, which is quicker to set up."""
    import xgboost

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
