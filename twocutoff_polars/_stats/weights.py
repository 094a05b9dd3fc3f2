"""What rare rows weigh.

A 95% sensitivity rests on a few missed cases. Where such rows are heavy, a study often draws none of them, and then
its own rows say that all is light and precise. So each variance counts one more row, as heavy as one would have been.
"""

import numpy as np

from twocutoff_polars._runtime.arrays import Array
from twocutoff_polars._stats.inference import ratio
from twocutoff_polars._stats.ranked import Ranked


def class_scales(rows: Array, totals: Array) -> Array:
    """The weights of a control and of a case at the same marker value, up to a factor.

    The last two axes of the rows' numbers and total weights are ranges of the marker, and (controls, cases).
    """
    means = ratio(totals, rows)
    contrast = ratio(means[..., 1], means[..., 0])
    usable = np.isfinite(contrast) & (contrast > 0)
    precision = np.where(usable, ratio(rows.prod(axis=-1), rows.sum(axis=-1)), 0)
    within = np.exp(ratio((precision * np.log(np.where(usable, contrast, 1))).sum(axis=-1), precision.sum(axis=-1)))
    overall = ratio(totals.sum(axis=-2), rows.sum(axis=-2))
    found = np.nan_to_num(
        np.where(usable.any(axis=-1), within, ratio(overall[..., 1], overall[..., 0])), nan=1, posinf=1
    )
    return np.stack([np.ones_like(found), found], axis=-1)


def expected_weights(totals: Array, squares: Array, scales: Array) -> Array:
    """The weight that a control and a case would have in each range, judging by both classes there."""
    scales = scales[..., None, :]
    return ratio(ratio(squares, scales**2).sum(axis=-1), ratio(totals, scales).sum(axis=-1))[..., None] * scales


def with_one_more(totals: Array, squares: Array, expected: Array) -> tuple[Array, Array]:
    """The sums of the weights and of their squares, with one more row. A range that has no rows gains none."""
    expected = np.nan_to_num(expected)
    return totals + expected, squares + expected**2


def tail_sums(cases: Ranked, controls: Ranked, cutoffs: Array) -> tuple[Array, Array, Array]:
    """For the rows below each cutoff, as (controls, cases): their weight, its squares, and their expected weight."""

    def sums(own: Ranked, ends: Array, power: int) -> Array:
        counts = np.searchsorted(own.values, ends)
        return counts if own.weights is None else Ranked(own.values, own.weights**power).mass(counts)

    def of_both(ends: Array, power: int) -> Array:
        return np.column_stack([sums(own, ends, power) for own in (controls, cases)]).astype(float)

    fifths = np.linspace(0, 1, 6)[:-1]
    edges = np.sort(
        np.concatenate([[np.inf], *(own.values[(fifths * len(own)).astype(int)] for own in (cases, controls))])
    )
    scales = class_scales(np.diff(of_both(edges, 0), axis=0), np.diff(of_both(edges, 1), axis=0))
    totals, squares = of_both(cutoffs, 1), of_both(cutoffs, 2)
    return totals, squares, expected_weights(totals, squares, scales)
