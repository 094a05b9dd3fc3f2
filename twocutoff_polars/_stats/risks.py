"""How useful a risk is, and how true. The sample's marker is the risk."""

from dataclasses import dataclass, replace

import numpy as np

from twocutoff_polars._runtime.arrays import Array
from twocutoff_polars._stats.counts import Counts
from twocutoff_polars._stats.inference import ratio
from twocutoff_polars._stats.sample import CASE, CONTROL, UNLABELLED, Sample


def net_benefit(sample: Sample, thresholds: Array, prevalence: float | None = None) -> tuple[Array, Array]:
    """The net benefit of treating risks at or above each threshold, and that of treating everyone."""
    treated = [_at_or_above(sample, label, np.append(thresholds, -np.inf)) for label in (CASE, CONTROL)]
    (hits, cases), (alarms, controls) = ((own[:-1], own[-1]) for own in treated)
    if prevalence is not None:
        hits, alarms = prevalence * ratio(hits, cases), (1 - prevalence) * ratio(alarms, controls)
        cases, controls = prevalence * ratio(cases, cases), (1 - prevalence) * ratio(controls, controls)
    odds = thresholds / (1 - thresholds)
    return ratio(hits - alarms * odds, cases + controls), ratio(cases - controls * odds, cases + controls)


def benefit_of_zones(sample: Sample, lowest: int, thresholds: Array, prevalence: float | None) -> tuple[Array, Array]:
    """As `net_benefit`, where those in the zone `lowest` or above it are treated at every threshold."""
    assert sample.zone is not None
    return net_benefit(replace(sample, marker=np.where(sample.zone >= lowest, 1.0, -1.0)), thresholds, prevalence)


def _at_or_above(sample: Sample, label: int, thresholds: Array) -> Array:
    own = sample.classes[label == CONTROL]
    return own.total - own.below(thresholds)


@dataclass(frozen=True)
class CalibrationBins:
    predicted: Array
    observed: Array
    lower: Array
    upper: Array


def calibration_bins(sample: Sample, level: float) -> CalibrationBins:
    """The mean risk and the share with disease in up to ten bins of equal size."""
    sample = sample.take(sample.outcome != UNLABELLED)
    count = min(10, max(2, len(sample) // 20))
    edges = np.quantile(sample.marker, np.linspace(0, 1, count + 1)[1:-1]) if len(sample) else np.empty(0)
    bins = np.unique(np.searchsorted(edges, sample.marker), return_inverse=True)[1]
    weight = np.ones(len(sample)) if sample.label_weight is None else sample.label_weight
    observed = Counts.of_outcomes(sample, bins, bins.max(initial=-1) + 1).probabilities(level)[:, :, 0]
    return CalibrationBins(ratio(np.bincount(bins, weight * sample.marker), np.bincount(bins, weight)), *observed)
