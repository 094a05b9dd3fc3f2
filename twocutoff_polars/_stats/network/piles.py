"""Rows that pile up at an assay's floor or ceiling."""

import numpy as np

from twocutoff_polars._runtime.arrays import Array
from twocutoff_polars._stats.network.cells import Cells
from twocutoff_polars._stats.network.shrinkage import Shrunk

_PILE = 0.02


def piled_ends(values: Array, cells: Cells) -> Array:
    """Each site's floor and ceiling: its lowest and highest value, where rows pile up on it."""
    site, sites = cells.cell // 2, cells.count // 2
    ends = np.empty((sites, 2))
    for side, (extreme, far) in enumerate(((np.minimum, -np.inf), (np.maximum, np.inf))):
        end = extreme.reduceat(values, cells.starts[::2])
        tied = np.bincount(site, values == end[site], sites)
        piled = tied >= np.maximum(3, _PILE * np.bincount(site))
        ends[:, side] = np.where(np.isin(end, end[piled]), end, far)  # a small site may share another's
    return ends


def spread_piles(scaled: Array, values: Array, cells: Cells, ends: Array, shrunk: Shrunk) -> Array:
    """The rows of a pile are censored. They get the values that a normal tail beyond it would have."""
    from scipy.special import ndtr, ndtri

    scaled, place = scaled.copy(), np.arange(len(values)) - cells.starts[cells.cell]
    for side, sign in enumerate((1, -1)):
        rows = np.flatnonzero(values == ends[cells.cell // 2, side])
        cell = cells.cell[rows]
        mean, sd = shrunk.mean.ravel()[cell], shrunk.sd.ravel()[cell]
        rank = place[rows] if sign > 0 else cells.rows[cell] - 1 - place[rows]
        share = (rank + 0.5) / np.bincount(cell, minlength=cells.count)[cell]
        scaled[rows] = mean + sign * sd * ndtri(share * ndtr((sign * (scaled[rows] - mean) / sd).clip(-6, 6)))
    return scaled
