"""How many cases a study needs. Each chance is saw-toothed in that number, so it is found for every number in turn."""

import math

import numpy as np

from twocutoff_polars._runtime.arrays import Array
from twocutoff_polars._stats.quantiles import highest_keeping
from twocutoff_polars._stats.ranked import Ranked


def most_misses(cases: Array, floor: float, alpha: float) -> Array:
    """The most misses with which an exact one-sided test still puts the sensitivity above `floor`; -1 if it cannot."""
    from scipy.stats import binom

    return cases - 1 - binom.isf(alpha, cases, floor).astype(np.int64)


def chance_of_at_most(misses: Array, cases: Array, sensitivity: float) -> Array:
    from scipy.stats import binom

    return binom.cdf(misses, cases, 1 - sensitivity)


def cases_below_cutoff(cases: Array, target: float) -> Array:
    """How many of its own cases an empirical cutoff rules out: its place among them, from 0."""
    places = np.arange(cases.max())
    return np.array([highest_keeping(Ranked(places[:count]), target) for count in cases.tolist()], np.int64)


def enough_to_test(expected: float, floor: float, power: float, alpha: float) -> float:
    """A number of cases from which on the test surely has the power, whichever pass mark shows it."""
    marks = np.linspace(floor, expected, 101)[1:-1]
    return float(np.maximum(enough_to_stay(floor, marks, alpha), enough_to_stay(expected, marks, 1 - power)).min())


def enough_to_stay(share: float, mark: Array, chance: float) -> Array:
    """The cases from which on a sample's share strays from `share` to `mark` with at most this chance (Chernoff)."""
    from scipy.special import rel_entr

    divergence = rel_entr(mark, share) + rel_entr(1 - mark, 1 - share)
    return -math.log(chance) / np.maximum(divergence, np.finfo(float).eps)


def first_for_good(holds: Array) -> int:
    """The first place from which all are true."""
    return int(np.flatnonzero(~holds).max(initial=-1)) + 1
