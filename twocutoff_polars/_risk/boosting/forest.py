"""Grown trees: their margins, and their bytes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from twocutoff_polars._runtime.arrays import Array


@dataclass(frozen=True)
class Forest:
    """Boosters whose outputs add up to the total of the folds' margins."""

    boosters: tuple[tuple[Any, int], ...] = ()  # each with the number of its iterations that count
    rounds: int = 0

    def total_margin(self, features: Array) -> Array:
        total = 0.0
        for booster, iterations in self.boosters:
            for column in margins_of(booster, features, 0, iterations).T:
                total = total + column.astype(np.float64)
        return total

    def contributions(self, features: Array) -> Array:
        """Each feature's SHAP value, and then the bias. They add up to `total_margin`."""
        import xgboost

        matrix, total = xgboost.DMatrix(features), np.zeros((len(features), features.shape[1] + 1))
        for booster, iterations in self.boosters:
            options = {"iteration_range": (0, iterations), "validate_features": False, "strict_shape": True}
            total += booster.predict(matrix, pred_contribs=True, **options).sum(axis=1, dtype=np.float64)
        return total

    def dump(self) -> list[bytes]:
        return [bytes(booster[:iterations].save_raw("ubj")) for booster, iterations in self.boosters]

    @classmethod
    def load(cls, dumps: Sequence[bytes], rounds: int, threads: int) -> "Forest":
        """A forest that predicts on the CPU, wherever it was grown."""
        import xgboost

        boosters = [xgboost.Booster({"nthread": threads}, model_file=bytearray(dump)) for dump in dumps]
        return cls(tuple((booster, booster.num_boosted_rounds()) for booster in boosters), rounds)


def margins_of(booster: Any, features: Array, first: int, last: int) -> Array:
    margins = booster.inplace_predict(
        features, iteration_range=(first, last), predict_type="margin", validate_features=False
    )
    return margins.reshape(len(features), -1)
