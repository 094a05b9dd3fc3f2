"""The table of what a model has learned."""

import numpy as np
import polars as pl

from twocutoff_polars._errors import OptionError, TwoCutoffError
from twocutoff_polars._frame.direction import SIGNS
from twocutoff_polars._model.prediction import Predictor
from twocutoff_polars._model.stored import Stored
from twocutoff_polars._risk.explanation import effects
from twocutoff_polars._runtime.threads import serial_blas

_SCHEMA = {
    "column": pl.String,
    "importance": pl.Float64,
    "value": pl.Float64,
    "level": pl.String,
    "odds_ratio": pl.Float64,
}


def effects_table(stored: Stored, predictor: Predictor) -> pl.DataFrame:
    if taken := [key.name for key in stored.keys if key.name in _SCHEMA]:
        raise OptionError(f"The key {taken[0]!r} has the name of one of this summary's columns. Rename it first.")
    groups, rows = [], []
    for group, (biomarker, direction) in enumerate(stored.summary["biomarker", "direction"].rows()):
        if (scorer := predictor.scorer(group, biomarker)) is None:
            continue
        if not scorer.marginals:
            raise TwoCutoffError("A model of format 1 does not hold its columns' distributions. Fit it again.")
        with serial_blas():
            of_marker, *of_confounders = effects(scorer)
        sign = SIGNS[direction]
        points = zip((sign * of_marker.values)[::sign], np.exp(of_marker.log_odds)[::sign], strict=True)
        own: list[tuple[object, ...]] = [(biomarker, of_marker.importance, value, None, odds) for value, odds in points]
        confounders = zip(stored.roles.confounders, stored.levels, scorer.levels, of_confounders, strict=True)
        for name, labels, codes, effect in confounders:
            for value, odds in zip(effect.values.tolist(), np.exp(effect.log_odds).tolist(), strict=True):
                level = None if labels is None or codes is None or value != value else labels[int(codes[int(value)])]
                number = float(str(np.float32(value))) if labels is None and value == value else None
                own.append((name, effect.importance, number, level, odds))
        groups += [group] * len(own)
        rows += own
    return pl.DataFrame(stored.keys)[groups].hstack(pl.DataFrame(rows, _SCHEMA, orient="row"))
