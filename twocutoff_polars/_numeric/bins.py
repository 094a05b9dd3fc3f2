"""Bins over sorted values, for smoothers that need not see every row."""

import numpy as np

from twocutoff_polars._numeric.backend import Array


def rank_edges(n: int, bins: int) -> Array:
    """Ranks from 0 to `n` that cut sorted values into about `bins` bins.

    Bins narrow to single rows in both tails, so that a skewed marker or a wild value keeps its shape.
    """
    body = n * (1 - np.cos(np.linspace(0, np.pi, bins + 1))) / 2
    tail = np.geomspace(1, max(1.0, body[min(8, bins)]), 16)
    return np.unique(np.concatenate([body, tail, n - tail]).round().astype(np.intp))
