"""Summaries over all thresholds: the ROC curve and its area, and the decision curve."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, Unpack, cast

import numpy as np
import polars as pl

from twocutoff_polars._errors import check_grid, check_keywords, check_proportion, check_switch
from twocutoff_polars._frame.call import Call, prepare
from twocutoff_polars._frame.direction import WORDS, Evidence, doubtful, signs_for_summary
from twocutoff_polars._frame.lazy import ArrowStream, FrameT, as_frame
from twocutoff_polars._frame.roles import (
    Column,
    Names,
    Overrides,
    RolesWithDirection,
)
from twocutoff_polars._frame.table import Table
from twocutoff_polars._runtime.arrays import Array, Floats
from twocutoff_polars._stats.calibration import benefit_of_zones, net_benefit
from twocutoff_polars._stats.inference import ratio
from twocutoff_polars._stats.proportions import GRAY, POSITIVE
from twocutoff_polars._stats.roc import Roc, aucs_of, roc_points
from twocutoff_polars._stats.sample import Sample, Samples
from twocutoff_polars._summaries.common import (
    SMALL_SAMPLE,
    checked_prevalence,
    classified,
    counts_before_reflex,
    counts_of,
    flags_where,
    summarise,
    texts,
)

THRESHOLDS = tuple(percent / 100 for percent in range(1, 61))
_STRATEGIES = {"treat_positive": POSITIVE, "treat_not_negative": GRAY}  # each with the lowest zone that it treats


def _scores(table: Table, *uses: str, only_risk: bool = False) -> dict[str, Samples]:
    """Each group's observations of the marker and, if there is one, of the risk. Both rise with disease."""
    scores = {}
    if table.roles.marker and not only_risk:
        scores["biomarker"] = table.samples(table.sample(table.marker, *uses)).oriented(signs_for_summary(table))
    if table.roles.risk:
        scores["adjusted_risk"] = table.samples(table.sample(table.risk, *uses))
    return scores


@check_keywords
def auc(
    frame: FrameT | ArrowStream,
    biomarker: Names | None = None,
    outcome: Column | None = None,
    *,
    level: float = 0.95,
    by: Names | None = None,
    **roles: Unpack[RolesWithDirection],
) -> FrameT:
    """The area under the ROC curve of the marker and of the adjusted risk.

    The interval is DeLong's where that covers, and a score interval with few cases, a very high AUC, or weights.
    A role that is not given is taken from the earlier steps.

    Args:
        frame: The result of a step, or any frame with `biomarker=` and `outcome=`.
        biomarker: The marker's column, or a list of them.
        outcome: The column that says who has the disease.
        level: The confidence level.
        by: Key columns, such as the site. `by=[]` pools all rows.
        **roles: The rarer roles, such as `subject` and `weights`.

    Returns:
        A row for each group and `score`: `auc`, `lower`, `upper` and `flags`.

    Examples:
        >>> rows = pl.DataFrame({"x": [1, 2, 3, 4], "ill": [0, 1, 0, 1]})
        >>> tc.auc(rows, biomarker="x", outcome="ill")["auc"].item()
        0.75
    """
    level = check_proportion("level", level)
    call = prepare(frame, Overrides(biomarker, outcome, by, **roles))
    call.require(call.roles.score, "outcome", "subject")
    return summarise(call, partial(auc_table, level=level), about="auc")


def auc_table(table: Table, level: float = 0.95, *, only_risk: bool = False) -> pl.DataFrame:
    scores = _scores(table, "subject", only_risk=only_risk)
    found, doubts = list(map(aucs_of, scores.values())), np.zeros(len(table.groups), bool)
    if "biomarker" in scores and not table.ours("direction"):
        doubts = doubtful(table.roles, table.groups.biomarkers, Evidence(scores["biomarker"]).wilcoxons)
    lower, upper = np.stack([own.intervals(level) for own in found], axis=-1)
    fewest = np.column_stack([own.fewest for own in found])
    conditions = {
        "small_sample": (fewest > 0) & (fewest < SMALL_SAMPLE),
        "unverified_range": table.uncorrectable[:, None],
        "uncertain_direction": doubts[:, None],
        "includes_prevalence": np.outer(table.provenance.pools_models, [name != "biomarker" for name in scores]),
        "these_sites_only": table.provenance.pools_sites[:, None],
    }
    columns = {
        "score": texts(scores, len(table.groups)),
        "auc": np.column_stack([own.value for own in found]),
        "lower": lower,
        "upper": upper,
        "flags": flags_where(conditions),
    }
    return table.groups.table(columns, each=len(scores))


@check_keywords
def roc(
    frame: FrameT | ArrowStream,
    biomarker: Names | None = None,
    outcome: Column | None = None,
    *,
    by: Names | None = None,
    **roles: Unpack[RolesWithDirection],
) -> FrameT:
    """The points of the ROC curve of the marker and of the adjusted risk.

    A value is Positive on the threshold and beyond it, in the `direction` of disease.
    A role that is not given is taken from the earlier steps.

    Args:
        frame: The result of a step, or any frame with `biomarker=` and `outcome=`.
        biomarker: The marker's column, or a list of them.
        outcome: The column that says who has the disease.
        by: Key columns, such as the site. `by=[]` pools all rows.
        **roles: The rarer roles, such as `subject` and `weights`.

    Returns:
        A row for each group, `score` and `threshold`, with `direction`, `sensitivity` and `specificity`. The first
        threshold is infinite. A group without cases or without controls has one row of nulls.

    Examples:
        >>> rows = pl.DataFrame({"x": [1, 2, 2, 3], "ill": [0, 0, 1, 1]})
        >>> tc.roc(rows, biomarker="x", outcome="ill").select("threshold", "sensitivity", "specificity").rows()
        [(inf, 0.0, 1.0), (3.0, 0.5, 1.0), (2.0, 1.0, 0.5), (1.0, 1.0, 0.0)]
    """
    overrides = Overrides(biomarker, outcome, by, **roles)
    call = prepare(frame, overrides)
    call.require(call.roles.score, "outcome")
    return summarise(call, roc_table, about="auc")


def roc_table(table: Table) -> pl.DataFrame:
    groups, scores = table.groups, _scores(table)
    curves = [roc_points(samples[group]) for group in range(len(groups)) for samples in scores.values()]
    signs = np.ones((len(groups), len(scores)), np.int8)
    if "biomarker" in scores:
        signs[:, 0] = signs_for_summary(table)
    curve_of_row = np.repeat(np.arange(len(curves)), [len(curve.thresholds) for curve in curves])
    thresholds, sensitivity, specificity = np.hstack([np.empty((3, 0)), *curves])
    columns = {
        "score": texts(scores, len(groups)).gather(curve_of_row),
        "direction": texts(WORDS[sign] for sign in signs.ravel().tolist()).gather(curve_of_row),
        "threshold": signs.ravel()[curve_of_row] * thresholds,
        "sensitivity": sensitivity,
        "specificity": specificity,
    }
    return groups.table(columns, each=curve_of_row // len(scores))


def roc_curves(table: Table, groups: Sequence[int]) -> dict[int, dict[str, Roc]]:
    """The points of `roc_table`, for just these groups."""
    scores = _scores(table)
    return {group: {name: roc_points(samples[group]) for name, samples in scores.items()} for group in groups}


def cutoff_points(table: Table) -> Floats:
    """For each group, where the rule-out and the rule-in cutoff lie in the plane of the ROC curve."""
    counts = (counts_before_reflex(table) if table.roles.second else counts_of(table)).weighted.reshape(-1, 3, 2)
    called = np.stack([counts[:, GRAY:].sum(axis=1), counts[:, POSITIVE]], axis=1)
    return ratio(called, counts.sum(axis=1, keepdims=True))


@check_keywords
def dca(
    frame: FrameT | ArrowStream,
    thresholds: Iterable[float] = THRESHOLDS,
    *,
    prevalence: float | None = None,
    zones: bool | None = None,
    biomarker: Names | None = None,
    outcome: Column | None = None,
    by: Names | None = None,
    **roles: Unpack[RolesWithDirection],
) -> FrameT:
    """The decision curve: the net benefit of treating those whose risk is at or above each threshold.

    Zones give two more strategies: treat the Positive, and treat all but the Negative.
    A role that is not given is taken from the earlier steps.

    Args:
        frame: A frame with an outcome, and with a risk or zones.
        thresholds: The risks at which to treat. By default, 0.01 to 0.60 in steps of 0.01.
        prevalence: Mix cases and controls in this proportion, in place of the rows' own. The risks stay as they are.
        zones: Whether to give the zones' strategies. By default, only where there is no risk.
        biomarker: The marker's column, or a list of them.
        outcome: The column that says who has the disease.
        by: Key columns, such as the site. `by=[]` pools all rows.
        **roles: The rarer roles, such as `subject` and `weights`.

    Returns:
        A row for each group and `threshold`: the net benefit of the `model`, of `treat_all` and of `treat_none`.
        Zones add `treat_positive` and `treat_not_negative`. Without a risk, `model` is null.

    Examples:
        >>> rows = pl.DataFrame({"p": [0.1, 0.3, 0.6, 0.9], "ill": [0, 0, 1, 1]})
        >>> tc.dca(rows, [0.5], risk="p", outcome="ill").select("model", "treat_all").row(0)
        (0.5, 0.0)
    """
    grid, prevalence = threshold_grid(thresholds), checked_prevalence(prevalence)
    overrides = Overrides(biomarker, outcome, by, **roles)
    rows = as_frame(frame)
    call: Call[Any] = prepare(rows, overrides)
    with_zones = weighs_zones(call, zones)
    if with_zones:
        call = classified(rows, overrides)
    call.require("outcome")
    compute = partial(dca_table, thresholds=grid, prevalence=prevalence, zones=with_zones)
    return cast(FrameT, summarise(call, compute, about="zones" if with_zones else "prevalence"))


def weighs_zones(call: Call[Any], asked: bool | None) -> bool:
    """Whether a decision curve has the zones' strategies. If it has not, it needs a risk."""
    if asked is not None:
        check_switch("zones", asked)
    zones = call.roles.risk is None and call.has("zone") if asked is None else asked
    if call.roles.risk or not zones:
        call.require("risk")
    return zones


def dca_table(
    table: Table, thresholds: Sequence[float] = THRESHOLDS, prevalence: float | None = None, zones: bool = False
) -> pl.DataFrame:
    """A table without a risk always has the zones' strategies. All strategies are weighed on the same rows."""
    groups, grid, has_risk = table.groups, np.array(thresholds), table.roles.risk is not None
    zones = zones or not has_risk
    values = table.risk if has_risk else np.zeros(table.height)
    samples = (
        table.samples(table.sample(values, "zone"), table.zone >= 0) if zones else table.samples(table.sample(values))
    )

    def benefits(of_sample: Callable[[Sample], tuple[Array, Array]]) -> Floats:
        """Of a strategy, and of treating everyone."""
        return np.array([of_sample(own) for own in samples], float).reshape(len(groups), 2, len(grid)).swapaxes(0, 1)

    model, everyone = benefits(partial(net_benefit, thresholds=grid, prevalence=prevalence))
    columns = {
        "threshold": np.tile(grid, len(groups)),
        "model": np.where(has_risk, model, np.nan),
        "treat_all": everyone,
        "treat_none": np.where(np.isnan(everyone), np.nan, 0.0),
    }
    for name, lowest in _STRATEGIES.items() if zones else ():
        columns[name] = benefits(partial(benefit_of_zones, lowest=lowest, thresholds=grid, prevalence=prevalence))[0]
    return groups.table(columns, each=len(grid))


def threshold_grid(thresholds: Iterable[float] | float) -> list[float]:
    return check_grid("thresholds", thresholds, partial(check_proportion, "Each threshold", zero=True))
