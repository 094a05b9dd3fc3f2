"""How useful a risk is, and how true. The sample's marker is the risk."""

from dataclasses import dataclass

import numpy as np

from twocutoff_polars._runtime.arrays import Array
from twocutoff_polars._stats.inference import ratio, wilson
from twocutoff_polars._stats.metrics import Counts
from twocutoff_polars._stats.sample import UNLABELLED, Sample


def net_benefit(sample: Sample, thresholds: Array) -> tuple[Array, Array]:
    """The net benefit of treating risks at or above each threshold, and that of treating everyone."""
    cases, controls = sample.classes
    n, odds = len(cases) + len(controls), thresholds / (1 - thresholds)
    hits, alarms = (len(risks) - np.searchsorted(risks, thresholds) for risks in (cases, controls))
    return ratio(hits - alarms * odds, n), ratio(len(cases) - len(controls) * odds, n)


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
    edges = np.quantile(sample.marker, np.linspace(0, 1, count + 1)[1:-1])
    bins = np.unique(np.searchsorted(edges, sample.marker), return_inverse=True)[1]
    sizes = np.bincount(bins)
    observed, n = Counts.of_outcomes(sample, bins, len(sizes)).prevalence()
    return CalibrationBins(np.bincount(bins, sample.marker) / sizes, observed, *wilson(observed, n, level))
