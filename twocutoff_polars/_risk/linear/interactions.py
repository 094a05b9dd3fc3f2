"""Which products of two confounders' terms each fold's regression should have.

Trees split on one column at a time, so they are slow to find an effect that shows only in two columns together.
"""

import numpy as np

from twocutoff_polars._risk.linear.design import SCALES, Design
from twocutoff_polars._risk.linear.terms import Product
from twocutoff_polars._runtime.arrays import Array, module_of, to_host

_MOST = 8  # for one fold
_MARGIN = 6  # by which z² must pass twice the log of the number tried; noise does so in about 2% of folds


def choose_products(design: Design, terms: Array, residuals: Array) -> tuple[tuple[Product, ...], Array]:
    """The products, and which of them each fold chose. A fold's `residuals` are zero where it holds out.

    A product is chosen if its score test stands out among all that were tried.
    """
    source = np.array([term.confounder for term in design.lines + design.dummies], np.intp)
    tried = source[:, None] < source
    if not tried.any():
        return (), np.empty((len(residuals), 0), bool)
    centres = terms[SCALES.stop :].mean(axis=1, keepdims=True)
    centred = (terms[SCALES.stop :] - centres).astype(np.float32)

    def sums(factors: Array, weights: Array) -> Array:
        products = [(factors * weight) @ factors.T for weight in weights.astype(np.float32)]
        return to_host(module_of(terms).stack(products))[:, tried]

    scores, variances = sums(centred, residuals), sums(centred * centred, residuals * residuals)
    # Products with no bend are the fewest and the likeliest, so they compete only with each other.
    bends = np.add.outer(design.is_bend, design.is_bend, dtype=np.intp)[tried]
    excess = scores**2 / (variances + 1) - 2 * np.log(np.cumsum(np.bincount(bends)))[bends] - _MARGIN
    chosen = (excess > 0) & (excess >= np.sort(excess)[:, -_MOST:][:, :1])
    taken, middles = chosen.any(axis=0), to_host(centres)[:, 0].tolist()
    products = tuple(Product(a, b, middles[a], middles[b]) for a, b in np.argwhere(tried)[taken].tolist())
    return products, chosen[:, taken]
