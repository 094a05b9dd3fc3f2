"""Which products of two confounders' terms each fold's regression should have.

Trees split on one column at a time, so they are slow to find an effect that shows only in two columns together.
"""

import numpy as np

from twocutoff_polars._numeric.backend import Array, module_of, to_host
from twocutoff_polars._numeric.design import SCALES, Design

_MOST = 8  # for one fold
_MARGIN = 6  # by which z² must pass twice the log of the number tried; noise does so in about 2% of folds


def choose_pairs(design: Design, terms: Array, residuals: Array) -> tuple[Array, Array]:
    """Rows for `Design.pairs`, and which of them each fold chose. A fold's `residuals` are zero where it holds out.

    A product is chosen if its score test stands out among all that were tried.
    """
    source = design.families // 3
    tried = source[:, None] < source
    if not tried.any():
        return np.empty((0, 4)), np.empty((len(residuals), 0), bool)
    centres = terms[SCALES.stop :].mean(axis=1, keepdims=True)
    centred = (terms[SCALES.stop :] - centres).astype(np.float32)

    def sums(factors: Array, weights: Array) -> Array:
        products = [(factors * weight) @ factors.T for weight in weights.astype(np.float32)]
        return to_host(module_of(terms).stack(products))[:, tried]

    scores, variances = sums(centred, residuals), sums(centred * centred, residuals * residuals)
    # Products with no bend are the fewest and the likeliest, so they compete only with each other.
    bends = (design.bends[:, None] * 1 + design.bends)[tried]
    excess = scores**2 / (variances + 1) - 2 * np.log(np.cumsum(np.bincount(bends)))[bends] - _MARGIN
    chosen = (excess > 0) & (excess >= np.sort(excess)[:, -_MOST:][:, :1])
    first, second = (side[chosen.any(axis=0)] for side in np.nonzero(tried))
    middles = to_host(centres)[:, 0]
    return np.column_stack([first, second, middles[first], middles[second]]), chosen[:, chosen.any(axis=0)]
