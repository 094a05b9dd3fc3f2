"""What becomes of the zones when an assay multiplies each value by a log-normal factor with median 1 + bias."""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from twocutoff_polars._runtime.arrays import Floats, Integers, Mask
from twocutoff_polars._stats.inference import ratio
from twocutoff_polars._stats.proportions import GRAY, METRICS, estimates, tabulate
from twocutoff_polars._stats.sample import Sample

EXPECTED = [*METRICS, "pct_reclassified"]
_REACH, _HALVINGS = 16.0, 26  # a search covers factors up to e^16 either way, and ends within a millionth


def zone_probabilities(low: Floats, high: Floats, sign: Integers, cv: float, bias: Floats) -> Floats:
    """For each zone, each row's probability of it. The factors `low` and `high` put the row on its cutoffs."""
    from scipy.special import ndtr

    spread = math.sqrt(math.log1p(cv**2))
    with np.errstate(divide="ignore"):  # no factor takes a value down to a cutoff of zero or less
        to_low, to_high = (np.log(np.maximum(factor, 0)) - np.log1p(bias) for factor in (low, high))
    below, not_above = ndtr(to_low / spread), ndtr(to_high / spread)
    probabilities = np.array([below, not_above - below, 1 - not_above])
    return np.where(sign > 0, probabilities, probabilities[::-1])


def expected_metrics(sample: Sample, probabilities: Floats, group: Integers, groups: int, everyone: bool) -> Floats:
    """For each group, the columns in EXPECTED. Every row has a zone, and is spread by its `probabilities`.

    `everyone` says that the percentages are those of all rows, with an outcome or without.
    """
    label_weight = sample.label_weight_or_ones()
    in_zones = [
        tabulate(replace(sample, zone=np.full(len(sample), zone)), group, groups, own * label_weight)
        for zone, own in enumerate(probabilities)
    ]
    tables = np.sum(in_zones, axis=0)
    metrics = dict(zip(METRICS, estimates(tables).T, strict=True))
    weight = np.where(sample.outcome >= 0, label_weight, 0)
    if everyone:
        weight = np.ones(len(sample)) if sample.weight is None else sample.weight

    def percent(of_rows: Floats) -> Floats:
        share = ratio(np.bincount(group, weight * of_rows, groups), np.bincount(group, weight, groups))
        return np.where(np.isnan(tables).any(axis=1), np.nan, 100 * share)

    metrics["pct_indeterminate"] = percent(probabilities[GRAY])
    metrics["pct_reclassified"] = percent(1 - probabilities[sample.zone, np.arange(len(sample))])
    return np.column_stack([metrics[name] for name in EXPECTED])


def turning_points(reached: Callable[[Floats], Mask], count: int) -> tuple[Floats, Floats]:
    """For `count` conditions that turn true as a log factor rises: the last one before that, and the first after.

    Both are infinite for a condition that never turns. Zero is tried first, so it never lies between them.
    """
    before, after = np.full(count, -_REACH), np.full(count, _REACH)
    for _ in range(_HALVINGS):
        middle = (before + after) / 2
        past = reached(middle)
        before, after = np.where(past, before, middle), np.where(past, middle, after)
    beyond = np.select([before == -_REACH, after == _REACH], [-np.inf, np.inf], 0)
    return before + beyond, after + beyond
