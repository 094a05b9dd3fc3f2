"""Each column's distribution in a few numbers, which a model can keep in place of its patients."""

import numpy as np

from twocutoff_polars._runtime.arrays import Array, thinned
from twocutoff_polars._stats.bins import distinct
from twocutoff_polars._stats.sample import Sample

_ENOUGH = 20_000  # rows
_FEW_VALUES = 10


def marginals(sample: Sample) -> tuple[Array, ...]:
    """Evenly spaced quantiles of the marker and of each confounder, one for every ten rows at most."""
    count = min(50, max(3, len(sample) // 10))
    columns = [thinned(column, _ENOUGH).astype(float) for column in (sample.marker, *sample.confounders)]
    weight = np.ones(len(columns[0])) if sample.weight is None else thinned(sample.weight, _ENOUGH)
    return tuple(_quantiles(values, weight, count) for values in columns)


def _quantiles(values: Array, weight: Array, count: int) -> Array:
    """Missing values come last. Unless all are whole numbers, each is the mean of three, and so nobody's own value."""
    order = np.argsort(values)
    running = np.cumsum(weight[order])
    places = (np.arange(count) + np.array([[0.25], [0.5], [0.75]])) / count * running[-1]
    low, middle, high = values[order[running.searchsorted(places)]]
    different, present = distinct(values), np.count_nonzero(~np.isnan(middle))
    if len(different) <= _FEW_VALUES and present > 1:
        middle[[0, present - 1]] = different[[0, -1]]  # however rare they are
        return middle
    return middle if np.array_equal(middle, middle.round(), equal_nan=True) else (low + middle + high) / 3
