"""Bins over sorted values, for smoothers that need not see every row."""

import numpy as np

from twocutoff_polars._runtime.arrays import Array


def rank_edges(n: int, bins: int) -> Array:
    """Ranks from 0 to `n` that cut sorted values into about `bins` bins.

    Bins narrow to single rows in both tails, so that a skewed marker or a wild value keeps its shape.
    """
    body = n * (1 - np.cos(np.arange(bins + 1) * (np.pi / bins))) / 2
    tail = max(1.0, body[min(8, bins)]) ** (np.arange(16) / 15)
    return distinct(np.rint(np.concatenate([body, tail, n - tail]))).astype(np.intp)


def distinct(values: Array) -> Array:
    """The different values in order, without NaN."""
    ascending = np.sort(values)
    ascending = ascending[: ascending.searchsorted(np.nan)]
    return ascending[tie_starts(ascending)]


def tie_starts(ascending: Array) -> Array:
    """Where each run of equal values begins."""
    return np.concatenate([[True], ascending[1:] > ascending[:-1]])[: len(ascending)].nonzero()[0]
