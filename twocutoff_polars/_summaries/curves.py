"""Summaries over all thresholds: the ROC curve and its area, the decision curve, and calibration."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import polars as pl

from twocutoff_polars import _flags
from twocutoff_polars._errors import OptionError, check_keywords, check_proportion
from twocutoff_polars._frame.direction import Evidence, doubtful, signs_for_summary
from twocutoff_polars._frame.lazy import ArrowStream, FrameT
from twocutoff_polars._frame.preparation import prepare
from twocutoff_polars._frame.roles import Direction, Labels, Names, Overrides, Verification
from twocutoff_polars._frame.table import Table
from twocutoff_polars._runtime.arrays import Array
from twocutoff_polars._stats.inference import ratio
from twocutoff_polars._stats.metrics import GRAY, POSITIVE
from twocutoff_polars._stats.risks import CalibrationBins, calibration_bins, net_benefit
from twocutoff_polars._stats.roc import area, auc_of, roc_points
from twocutoff_polars._stats.sample import Sample
from twocutoff_polars._summaries.common import (
    SMALL_SAMPLE,
    checked_prevalence,
    counts_of,
    flags_column,
    summarise,
    texts,
)

THRESHOLDS = tuple(percent / 100 for percent in range(1, 61))


def _scores(table: Table, *uses: str) -> dict[str, list[Sample]]:
    """Each group's observations of the marker and, if there is one, of the risk. Both rise with disease."""
    scores = {}
    if table.roles.marker:
        samples = zip(table.samples(table.sample(table.marker, *uses)), signs_for_summary(table), strict=True)
        scores["biomarker"] = [sample.oriented(sign) for sample, sign in samples]
    if table.roles.risk:
        scores["adjusted_risk"] = table.samples(table.sample(table.risk, *uses))
    return scores


@check_keywords
def auc(
    frame: FrameT | ArrowStream,
    *,
    level: float = 0.95,
    biomarker: Names | None = None,
    biomarker_name: str | None = None,
    outcome: str | None = None,
    positive: Labels | None = None,
    negative: Labels | None = None,
    by: Names | None = None,
    subject: str | None = None,
    weights: str | None = None,
    verification: Verification | None = None,
    direction: Direction | None = None,
    risk: str | None = None,
) -> FrameT:
    """The area under the ROC curve of the marker and of the adjusted risk.

    The interval is DeLong's where that covers, and a score interval with few cases, a very high AUC, or weights.
    A role that is not given is taken from the earlier steps.

    Args:
        frame: The result of a step, or any frame with `biomarker=` and `outcome=`.
        level: The confidence level.
        biomarker: The marker's column, or a list of them.
        biomarker_name: For long data, the column that names each row's biomarker.
        outcome: The column that says who has the disease.
        positive: The outcome label or labels that mean disease.
        negative: Those that mean its absence.
        by: Key columns, such as the site. `by=[]` pools all rows.
        subject: The column that identifies a person with repeat visits.
        weights: A column of sampling weights: how many people of the population each row stands for.
        verification: Where the marker decided who got an outcome, "correct" for that, or "ignore" the other rows.
        direction: "auto", "higher" or "lower", or a mapping from biomarker to one of those.
        risk: A column of probabilities, in place of `adjusted_risk`.

    Returns:
        A row for each group and `score`: `auc`, `lower`, `upper` and `flags`.

    Examples:
        >>> rows = pl.DataFrame({"x": [1, 2, 3, 4], "ill": [0, 1, 0, 1]})
        >>> tc.auc(rows, biomarker="x", outcome="ill")["auc"].item()
        0.75
    """
    level = check_proportion("level", level)
    call = prepare(
        frame,
        Overrides(
            biomarker, biomarker_name, outcome, positive, negative, by, subject, weights, verification, direction, risk
        ),
    )
    call.require("marker" if call.roles.marker or not call.roles.risk else "risk", "outcome", "subject")
    return summarise(call, partial(auc_table, level=level), about="auc")


def auc_table(table: Table, level: float = 0.95) -> pl.DataFrame:
    scores = _scores(table, "subject")
    by_group = table.groups.each(lambda group: [auc_of(samples[group]) for samples in scores.values()])
    doubts = [False] * len(table.groups)
    if "biomarker" in scores and not table.ours("direction"):
        doubts = doubtful(table.roles, table.groups.biomarkers, Evidence(scores["biomarker"]).leans)
    found = [one for own in by_group for one in own]
    limits = np.array([one.interval(level) for one in found], float).reshape(-1, 2)
    columns = {
        "score": texts(scores, len(table.groups)),
        "auc": np.array([one.value for one in found], float),
        "lower": limits[:, 0],
        "upper": limits[:, 1],
        "flags": flags_column(
            _flags.raised(
                small_sample=0 < one.fewest < SMALL_SAMPLE, unverified_range=lacking, uncertain_direction=doubt
            )
            for own, lacking, doubt in zip(by_group, table.uncorrectable, doubts, strict=True)
            for one in own
        ),
    }
    return table.groups.table(columns, each=len(scores))


@dataclass(frozen=True)
class Roc:
    alarms: Array  # one minus the specificity
    hits: Array  # the sensitivity
    area: float


def roc_curves(table: Table, groups: Sequence[int]) -> list[dict[str, Roc]]:
    """For each of these groups, the curve of each score that has both cases and controls."""
    scores = _scores(table)
    return [
        {
            name: Roc(*roc_points(samples[group]), area(samples[group]))
            for name, samples in scores.items()
            if all(map(len, samples[group].classes))
        }
        for group in groups
    ]


def cutoff_points(table: Table) -> Array:
    """For each group, where the rule-out and the rule-in cutoff lie in the plane of the ROC curve."""
    counts = counts_of(table).weighted.reshape(-1, 3, 2)
    called = np.stack([counts[:, GRAY:].sum(axis=1), counts[:, POSITIVE]], axis=1)
    return ratio(called, counts.sum(axis=1, keepdims=True))


def calibration_curves(table: Table, groups: Sequence[int]) -> list[CalibrationBins]:
    samples = table.samples(table.sample(table.risk, "subject"))
    return [calibration_bins(samples[group], 0.95) for group in groups]


@check_keywords
def dca(
    frame: FrameT | ArrowStream,
    thresholds: Iterable[float] = THRESHOLDS,
    *,
    prevalence: float | None = None,
    biomarker: Names | None = None,
    biomarker_name: str | None = None,
    outcome: str | None = None,
    positive: Labels | None = None,
    negative: Labels | None = None,
    by: Names | None = None,
    subject: str | None = None,
    weights: str | None = None,
    verification: Verification | None = None,
    direction: Direction | None = None,
    risk: str | None = None,
) -> FrameT:
    """The decision curve: the net benefit of treating those whose risk is at or above each threshold.

    A role that is not given is taken from the earlier steps.

    Args:
        frame: The result of `adjust`, or any frame with `risk=` and `outcome=`.
        thresholds: The risks at which to treat. By default, 0.01 to 0.60 in steps of 0.01.
        prevalence: Mix cases and controls in this proportion, in place of the rows' own. The risks stay as they are.
        biomarker: The marker's column, or a list of them.
        biomarker_name: For long data, the column that names each row's biomarker.
        outcome: The column that says who has the disease.
        positive: The outcome label or labels that mean disease.
        negative: Those that mean its absence.
        by: Key columns, such as the site. `by=[]` pools all rows.
        subject: The column that identifies a person with repeat visits.
        weights: A column of sampling weights: how many people of the population each row stands for.
        verification: Where the marker decided who got an outcome, "correct" for that, or "ignore" the other rows.
        direction: "auto", "higher" or "lower", or a mapping from biomarker to one of those.
        risk: A column of probabilities, in place of `adjusted_risk`.

    Returns:
        A row for each group and `threshold`: the net benefit of the `model`, of `treat_all` and of `treat_none`.

    Examples:
        >>> rows = pl.DataFrame({"p": [0.1, 0.3, 0.6, 0.9], "ill": [0, 0, 1, 1]})
        >>> tc.dca(rows, [0.5], risk="p", outcome="ill").select("model", "treat_all").row(0)
        (0.5, 0.0)
    """
    grid = threshold_grid(thresholds)
    call = prepare(
        frame,
        Overrides(
            biomarker, biomarker_name, outcome, positive, negative, by, subject, weights, verification, direction, risk
        ),
    )
    call.require("risk", "outcome")
    return summarise(
        call, partial(dca_table, thresholds=grid, prevalence=checked_prevalence(prevalence)), about="prevalence"
    )


def dca_table(table: Table, thresholds: Sequence[float] = THRESHOLDS, prevalence: float | None = None) -> pl.DataFrame:
    groups, grid = table.groups, np.array(thresholds)
    curves = [net_benefit(sample, grid, prevalence) for sample in table.samples(table.sample(table.risk))]
    model, everyone = np.array(curves, float).reshape(len(groups), 2, len(grid)).transpose(1, 0, 2)
    nobody = np.where(np.isnan(model), np.nan, 0.0)
    columns = {"threshold": np.tile(grid, len(groups)), "model": model, "treat_all": everyone, "treat_none": nobody}
    return groups.table(columns, each=len(grid))


def threshold_grid(thresholds: Iterable[float] | float) -> list[float]:
    listed = thresholds if isinstance(thresholds, Iterable) else [thresholds]
    grid = sorted({check_proportion("Each threshold", value, zero=True) for value in listed})
    if not grid:
        raise OptionError("thresholds must hold at least one number.")
    return grid
