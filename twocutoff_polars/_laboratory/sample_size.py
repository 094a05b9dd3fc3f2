"""The size of the next study, which validates a cutoff or derives it.

Each probability is saw-toothed in the number of cases, so it is found for every number in turn.
"""

import math

import numpy as np
import polars as pl
lazy from scipy.special import rel_entr
lazy from scipy.stats import binom

from twocutoff_polars._errors import OptionError, check_keywords, check_proportion
from twocutoff_polars._runtime.arrays import Floats, Integers, Mask
from twocutoff_polars._stats.quantiles import sample_quantile
from twocutoff_polars._stats.ranked import Ranked
from twocutoff_polars._summaries.common import checked_prevalence

_MOST_CASES = 200_000  # a limit on time, since every size up to it is tried


@check_keywords
def sample_size(
    expected: float, floor: float, *, power: float = 0.8, alpha: float = 0.025, prevalence: float | None = None
) -> pl.DataFrame:
    """The cases needed to show that a frozen cutoff's sensitivity is above a floor, by an exact binomial test.

    Every larger study has the power too. For a specificity, read `cases` as controls.

    Args:
        expected: The sensitivity that the cutoff is believed to have.
        floor: The sensitivity that the study must exclude.
        power: The probability that it does.
        alpha: The one-sided level of the test. 0.025 matches the lower end of an exact 95% interval.
        prevalence: The share of recruits who have the disease.

    Returns:
        One row: `cases`, the `most_misses` with which the study succeeds, and its `power`. With a prevalence, `people`
        yield that many cases on average, and `people_for_controls` that many controls.

    Examples:
        >>> tc.sample_size(0.95, 0.85, power=0.95, alpha=0.05, prevalence=0.3).select("cases", "people").row(0)
        (102, 340)
    """
    expected, floor = _above_floor("expected", expected, floor)
    power, alpha = check_proportion("power", power), check_proportion("alpha", alpha)
    prevalence = checked_prevalence(prevalence)
    cases = _sizes_up_to(_enough_to_test(expected, floor, power, alpha), "expected")
    misses = _most_misses(cases, floor, alpha)
    powers = _probability_of_at_most(misses, cases, expected)
    sizes = pl.DataFrame({"cases": cases, "most_misses": misses, "power": powers})
    return _with_people(sizes[_start_of_last_run(powers >= power)], prevalence)


@check_keywords
def derivation_size(
    target: float, floor: float, *, probability: float = 0.95, prevalence: float | None = None
) -> pl.DataFrame:
    """The cases from which `cutoffs_empirical` derives a cutoff that keeps a floor of sensitivity in new patients.

    Every larger study does so too, whatever the marker's distribution. For a specificity, read `cases` as controls.

    Args:
        target: The `sens_target` that the cutoff will be derived for.
        floor: The least sensitivity that it must deliver.
        probability: The probability that it does.
        prevalence: The share of recruits who have the disease.

    Returns:
        One row: `cases`, the least `probability` that they give, and the `mean_delivered` sensitivity. With a
        prevalence, `people` yield that many cases on average, and `people_for_controls` that many controls.

    Examples:
        >>> tc.derivation_size(0.95, 0.90, prevalence=0.3).select("cases", "people").row(0)
        (103, 344)
    """
    target, floor = _above_floor("target", target, floor)
    probability, prevalence = check_proportion("probability", probability), checked_prevalence(prevalence)
    cases = _sizes_up_to(float(_chernoff_size(floor, target, 1 - probability)), "target")
    below = _cases_below_cutoff(cases, target)
    # The cutoff is too high if no more than `below` cases lie under the value whose sensitivity is the floor.
    probabilities = 1 - _probability_of_at_most(below, cases, floor)
    mean = np.clip(target, (cases - below) / (cases + 1), cases / (cases + 1))  # the cutoff lies between two cases
    sizes = pl.DataFrame({"cases": cases, "probability": probabilities, "mean_delivered": mean})
    return _with_people(sizes[_start_of_last_run(probabilities >= probability)], prevalence)


def _above_floor(name: str, value: object, floor: object) -> tuple[float, float]:
    share, least = check_proportion(name, value, one=True), check_proportion("floor", floor)
    if share <= least:
        raise OptionError(f"{name} ({value}) must be above floor ({floor}), or no study is large enough.")
    return share, least


def _sizes_up_to(enough: float, name: str) -> Integers:
    if enough > _MOST_CASES:
        raise OptionError(
            f"{name} is so close to floor that studies of over {_MOST_CASES:,} cases would have to be tried. "
            "Lower the floor, or ask for less certainty."
        )
    return np.arange(1, math.ceil(enough) + 2)


def _with_people(size: pl.DataFrame, prevalence: float | None) -> pl.DataFrame:
    def recruits(share: float) -> pl.Expr:
        return (pl.col("cases") / share).round(6).ceil().cast(pl.Int64)  # rounded, or 30 / (1 - 0.9) would give 301

    if prevalence is None:
        return size
    return size.with_columns(people=recruits(prevalence), people_for_controls=recruits(1 - prevalence))


def _most_misses(cases: Integers, floor: float, alpha: float) -> Integers:
    """The most misses with which an exact one-sided test still puts the sensitivity above `floor`; -1 if it cannot."""
    return cases - 1 - np.asarray(binom.isf(alpha, cases, floor), np.int64)


def _probability_of_at_most(misses: Integers, cases: Integers, sensitivity: float) -> Floats:
    return np.asarray(binom.cdf(misses, cases, 1 - sensitivity))


def _cases_below_cutoff(cases: Integers, target: float) -> Integers:
    """How many of its own cases an empirical cutoff rules out: its place among them, from 0."""
    places = np.arange(cases.max())
    return np.array([sample_quantile(Ranked(places[:count]), target).item() for count in cases.tolist()], np.int64)


def _enough_to_test(expected: float, floor: float, power: float, alpha: float) -> float:
    """A number of cases from which on the test surely has the power, whichever pass mark shows it."""
    marks = np.linspace(floor, expected, 101)[1:-1]
    return float(np.maximum(_chernoff_size(floor, marks, alpha), _chernoff_size(expected, marks, 1 - power)).min())


def _chernoff_size(share: float, mark: Floats | float, probability: float) -> Floats:
    """The cases from which on a sample strays from `share` to `mark` with at most this probability (Chernoff)."""
    divergence = rel_entr(mark, share) + rel_entr(1 - mark, 1 - share)
    return np.asarray(-math.log(probability) / np.maximum(divergence, np.finfo(float).eps))


def _start_of_last_run(holds: Mask) -> int:
    """The first place from which on all are true."""
    return int(np.flatnonzero(~holds).max(initial=-1)) + 1
