"""Metrics of the 3×2 table.

A table is six counts: the controls and the cases that are Negative, then Indeterminate, then Positive.
"""

import numpy as np

from twocutoff_polars._runtime.arrays import Array
from twocutoff_polars._stats.inference import ratio
from twocutoff_polars._stats.sample import Sample

NEGATIVE, GRAY, POSITIVE = range(3)
TN, FN, GRAY_CONTROL, GRAY_CASE, FP, TP = CELLS = range(6)
_CASES, _CONTROLS = [FN, GRAY_CASE, TP], [TN, GRAY_CONTROL, FP]
_DEFINITIONS = {
    "sensitivity": ([TP], [TP, FN]),
    "specificity": ([TN], [TN, FP]),
    "ppv": ([TP], [TP, FP]),
    "npv": ([TN], [TN, FN]),
    "accuracy": ([TP, TN], [TP, TN, FP, FN]),
    "rule_out_sensitivity": ([GRAY_CASE, TP], _CASES),
    "rule_in_specificity": ([GRAY_CONTROL, TN], _CONTROLS),
    "pct_indeterminate": ([GRAY_CASE, GRAY_CONTROL], CELLS),
}
METRICS = list(_DEFINITIONS)
SCALE = np.array([100.0 if name.startswith("pct_") else 1.0 for name in METRICS])
HITS, TRIALS = (np.array([np.isin(CELLS, cells[part]) for cells in _DEFINITIONS.values()]).T * 1.0 for part in (0, 1))
# Each cell as a share of its class: the two proportions whose ratio is a zone's likelihood ratio.
CELL, CLASS = np.eye(6), np.tile(np.eye(2), (3, 3))
MIXED = TRIALS[_CASES].any(axis=0) & TRIALS[_CONTROLS].any(axis=0)  # the metrics that depend on the prevalence


def cell_of(sample: Sample) -> Array:
    """Each row's cell, or 6 where the zone or the outcome is missing (-1)."""
    assert sample.zone is not None
    return 6 + (2 * sample.zone + sample.outcome - 6) * ((sample.zone | sample.outcome) >= 0)


def tabulate(sample: Sample, group: Array, groups: int, weights: Array | None = None) -> Array:
    """A table for each group, of its rows or their weights. Rows whose group is `groups` belong to none."""
    return np.bincount(group * np.intp(7) + cell_of(sample), weights, 7 * groups + 7).reshape(-1, 7)[:-1, :6]


def at_prevalence(tables: Array, prevalence: float) -> Array:
    """Each cell's share of a population with this prevalence."""
    return ratio(tables, tables @ CLASS) * np.tile([1 - prevalence, prevalence], 3)


def estimates(tables: Array, prevalence: float | None = None) -> Array:
    """One column per metric. `prevalence` reweights the classes for the metrics that depend on their mix."""
    values = ratio(tables @ HITS, tables @ TRIALS)
    if prevalence is not None:
        mix = at_prevalence(tables, prevalence)
        values[:, MIXED] = ratio(mix @ HITS, mix @ TRIALS)[:, MIXED]
    return values * SCALE
