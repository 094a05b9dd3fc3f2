"""Differences between two samples that hold the same people, row for row."""

import math
from typing import NamedTuple

import numpy as np

from twocutoff_polars._stats.inference import variance_of, wald_p_value
from twocutoff_polars._stats.metrics import GRAY, METRICS, SCALE, metric_influence
from twocutoff_polars._stats.ranked import Ranked
from twocutoff_polars._stats.roc import auc_influence
from twocutoff_polars._stats.sample import Sample


class Difference(NamedTuple):
    n: int
    value: float = math.nan
    error: float = math.nan
    p_value: float = math.nan


def _wald(n: int, value: float, variance: float) -> Difference:
    error = math.sqrt(variance)
    return Difference(n, value, error, wald_p_value(value, error))


def auc_difference(first: Sample, second: Sample) -> Difference:
    """DeLong's paired comparison."""
    if not all(map(len, (*first.classes, *second.classes))):
        return Difference(len(first))
    (a, influence_a), (b, influence_b) = auc_influence(first), auc_influence(second)
    return _wald(len(first), a - b, variance_of(influence_a - influence_b, first))


def metric_difference(first: Sample, second: Sample, metric: str) -> Difference:
    """A paired Wald comparison, on the rows that have a zone in both."""
    assert first.zone is not None
    assert second.zone is not None
    zoned = (first.zone >= 0) & (second.zone >= 0)
    first, second = first.take(zoned), second.take(zoned)
    if not (n := len(first)):
        return Difference(0)
    (a, influence_a), (b, influence_b) = metric_influence(first, metric), metric_influence(second, metric)
    # As if there were one more discordant pair each way, so that agreement does not give an interval of no width.
    worth = n if first.label_weight is None else Ranked(first.marker, first.label_weight).effective
    padding = 2 * (SCALE[METRICS.index(metric)] / (worth + 2)) ** 2
    difference = _wald(n, a - b, variance_of(influence_a - influence_b, first) + padding)
    if metric == "pct_indeterminate" and first.subject is None and first.label_weight is None:
        return difference._replace(p_value=_mcnemar(first, second))
    return difference


def _mcnemar(first: Sample, second: Sample) -> float:
    """The exact p-value for being in the gray zone."""
    from scipy.special import bdtr

    only_first = np.count_nonzero((first.zone == GRAY) & (second.zone != GRAY))
    only_second = np.count_nonzero((second.zone == GRAY) & (first.zone != GRAY))
    return float(min(1.0, 2 * bdtr(min(only_first, only_second), only_first + only_second, 0.5)))
