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
        for place, (name, effect) in enumerate(zip(stored.roles.confounders, of_confounders, strict=True)):
            labels, shown, codes = stored.levels[place], stored.shown_levels[place], scorer.levels[place]
            odds_at = zip(effect.values.tolist(), np.exp(effect.log_odds).tolist(), strict=True)
            if labels is None or shown is None or codes is None or not len(codes):
                own += [(name, effect.importance, _as_printed(value), None, odds) for value, odds in odds_at]
            else:
                odds_of = {labels[int(codes[int(value)])]: odds for value, odds in odds_at if value == value}
                own += [(name, effect.importance, None, level, odds_of[level]) for level in shown if level in odds_of]
        groups += [group] * len(own)
        rows += own
    return pl.DataFrame(stored.keys)[groups].hstack(pl.DataFrame(rows, _SCHEMA, orient="row"))


def _as_printed(value: float) -> float | None:
    """A confounder is held in single precision."""
    return float(str(np.float32(value))) if value == value else None
