"""Whether a shared model suits a site that is large enough to have one of its own."""

import numpy as np

from twocutoff_polars._runtime.arrays import Array
from twocutoff_polars._stats.sample import Sample

_LARGE = 300  # rows
_BINS = 12
_CLEAR = 31  # chi-squared, which a fitting model passes about once in 500 times


def misfits(site: Sample, risk: Array | None) -> bool:
    """Whether the cases depart from the risks along the marker or along any confounder."""
    if risk is None or len(rows := np.flatnonzero(site.trained)) < _LARGE:
        return False
    risk, weight = risk[rows], 1 if site.weight is None else site.weight[rows] / site.weight[rows].mean()
    residual, variance = weight * (site.outcome[rows] - risk), weight**2 * risk * (1 - risk)
    for column in (site.marker, *site.confounders):
        values = column[rows]
        bins = np.sort(values)[:: -(-len(rows) // _BINS)].searchsorted(values, "right")
        if (np.bincount(bins, residual) ** 2 / (np.bincount(bins, variance) + 0.5)).sum() > _CLEAR:
            return True
    return False


def log_loss(site: Sample, risk: Array) -> float:
    rows = site.trained
    chances = np.where(site.outcome[rows] == 1, risk[rows], 1 - risk[rows])
    return float(np.average(-np.log(chances + 1e-12), weights=None if site.weight is None else site.weight[rows]))
