"""Grown trees: their margins, and their bytes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from twocutoff_polars._numeric.backend import Array


@dataclass(frozen=True)
class Forest:
    """Boosters whose outputs, side by side, are the models whose margins are averaged."""

    boosters: tuple[Any, ...] = ()
    rounds: int = 0

    def mean_margin(self, features: Array) -> Array:
        total, outputs = 0.0, 0
        for booster in self.boosters:
            margins = margins_of(booster, features, 0, self.rounds)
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


def margins_of(booster: Any, features: Array, first: int, last: int) -> Array:
    margins = booster.inplace_predict(
        features, iteration_range=(first, last), predict_type="margin", validate_features=False
    )
    return margins.reshape(len(features), -1)
