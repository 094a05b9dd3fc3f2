"""All that a model keeps of a fit."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl

from twocutoff_polars import _flags
from twocutoff_polars._frame.confounders import in_own_order
from twocutoff_polars._frame.direction import WORDS
from twocutoff_polars._frame.roles import Roles
from twocutoff_polars._model.fitting import Fitting, Scores
from twocutoff_polars._risk.options import FitOptions
from twocutoff_polars._risk.scorer import Scorer
from twocutoff_polars._risk.stages import GroupFit
from twocutoff_polars._runtime.arrays import Array
from twocutoff_polars._stats.roc import area


@dataclass(frozen=True)
class Stored:
    """`summary`, `scorers` and `trees` have one entry per group."""

    roles: Roles
    options: FitOptions
    levels: tuple[tuple[str, ...] | None, ...]  # of each categorical confounder
    shown_levels: tuple[tuple[str, ...] | None, ...]  # the same, in the order of an Enum
    summary: pl.DataFrame
    scorers: tuple[Scorer | None, ...]
    trees: tuple[tuple[bytes, ...], ...]
    newcomers: Mapping[int, Scorer]  # for unseen sites of a biomarker, by the first group that shares its model

    @property
    def keys(self) -> list[pl.Series]:
        return self.summary.get_columns()[: 1 + len(self.roles.by)]

    @classmethod
    def of(cls, fitting: Fitting, scores: Scores, fits: Sequence[GroupFit]) -> "Stored":
        table = fitting.table
        levels = tuple(confounder.levels for confounder in table.confounders)
        shown = tuple(in_own_order(own, table.named(own.name)).levels for own in table.confounders)
        scorers, trees = tuple(fit.scorer for fit in fits), tuple(fit.trees for fit in fits)
        first = {
            name: group for group, name in reversed(list(enumerate(table.groups.biomarkers))) if fits[group].newcomer
        }
        newcomers = {group: scorer for group in first.values() if (scorer := fits[group].newcomer)}
        summary = _summary(fitting, scores, fits)
        return cls(table.roles, fitting.options, levels, shown, summary, scorers, trees, newcomers)


def _summary(fitting: Fitting, scores: Scores, fits: Sequence[GroupFit]) -> pl.DataFrame:
    table, k, train, test = fitting.table, fitting.options.k, fitting.training.train, scores.test
    components = np.full((3, k, len(fits)), np.nan)
    for group, (fit, sign) in enumerate(zip(fits, scores.signs.tolist(), strict=True)):
        if fit.scorer:
            weights, means, sds = fit.scorer.components
            components[:, :, group] = np.array([weights, sign * means, sds])[:, ::sign]

    def of_scorers(read: Callable[[Scorer], float], dtype: Any) -> pl.Series:
        return pl.Series([fit.scorer and read(fit.scorer) for fit in fits], dtype=dtype)

    def aucs(wanted: Array) -> Array:
        return np.array([area(sample) for sample in table.samples(table.sample(scores.risk), wanted)])

    return table.groups.table(
        {
            "direction": pl.Series([WORDS[sign] for sign in scores.signs.tolist()]),
            "n": table.groups.count(fitting.measured if train is None else fitting.measured & train),
            **{
                f"{name}_{j + 1}": components[i, j] for i, name in enumerate(("weight", "mean", "sd")) for j in range(k)
            },
            "loglik": of_scorers(lambda scorer: scorer.mixture.loglik, pl.Float64),
            "iterations": of_scorers(lambda scorer: scorer.mixture.iterations, pl.Int64),
            "rounds": of_scorers(lambda scorer: scorer.forest.rounds, pl.Int64),
            **({"auc": aucs(True)} if test is None else {"auc": aucs(test), "train_auc": aucs(~test)}),
            "em_device": pl.Series([fit.devices[0] for fit in fits], dtype=pl.String),
            "xgb_device": pl.Series([fit.devices[1] for fit in fits], dtype=pl.String),
            "flags": pl.Series(
                [
                    _flags.joined([*own, *_flags.raised(unverified_range=lacking)])
                    for own, lacking in zip(scores.flags, table.uncorrectable, strict=True)
                ]
            ),
        }
    )
