"""The size of a study that validates a cutoff, and of one that derives it."""

from fractions import Fraction
from math import comb

import numpy as np
import polars as pl
import pytest
from scipy.stats import beta, binomtest

import twocutoff_polars as tc


def exact_power(n, expected, floor, alpha):
    """By adding up the outcomes that the test accepts, from no miss on."""
    level = power = 0
    for misses in range(n + 1):
        level += comb(n, misses) * (1 - floor) ** misses * floor ** (n - misses)
        if level > alpha:
            break
        power += comb(n, misses) * (1 - expected) ** misses * expected ** (n - misses)
    return power


@pytest.mark.parametrize(("expected", "cases"), [(0.99, 40), (0.98, 50), (0.95, 102)])
def test_the_reference_sizes(expected, cases):
    assert tc.sample_size(expected, 0.85, power=0.95, alpha=0.05)["cases"].item() == cases


@pytest.mark.parametrize("seed", range(12))
def test_the_size_is_the_first_from_which_the_power_holds(seed):
    rng = np.random.default_rng(seed)
    floor, power, alpha = rng.uniform(0.5, 0.85), rng.uniform(0.5, 0.95), rng.uniform(0.01, 0.1)
    expected = min(floor + rng.uniform(0.12, 0.25), 1)
    n, misses, reached = tc.sample_size(expected, floor, power=power, alpha=alpha).row(0)
    assert exact_power(n - 1, expected, floor, alpha) < power
    assert all(exact_power(more, expected, floor, alpha) >= power for more in range(n, 4 * n))
    assert reached == pytest.approx(exact_power(n, expected, floor, alpha))
    passing, failing = (binomtest(n - own, n, floor, "greater").pvalue for own in (misses, misses + 1))
    assert passing <= alpha < failing


def test_people_yield_the_cases_or_the_controls():
    size = tc.sample_size(0.99, 0.85, power=0.95, alpha=0.05, prevalence=0.9)
    assert size["cases", "people", "people_for_controls"].row(0) == (40, 45, 400)


@pytest.mark.parametrize(("target", "floor"), [("0.95", 0.9), ("0.9", 0.8), ("0.975", 0.93), ("1", 0.95)])
def test_the_derivation_size_follows_the_beta_law(target, floor):
    def delivered(n):
        rank = int((1 - Fraction(target)) * n) + 1
        return beta(n - rank + 1, rank)

    n, probability, mean = tc.derivation_size(float(target), floor).row(0)
    assert probability == pytest.approx(delivered(n).sf(floor))
    assert mean == pytest.approx(min(float(target), n / (n + 1)))
    assert delivered(n - 1).sf(floor) < 0.95 <= min(delivered(more).sf(floor) for more in range(n, 3 * n))


@pytest.mark.slow
def test_cutoffs_empirical_delivers_what_derivation_size_says():
    (n, probability, mean), studies = tc.derivation_size(0.95, 0.88, probability=0.8).row(0), 16_000
    ill = np.tile(np.arange(2 * n) < n, studies)
    rows = pl.DataFrame({"x": np.random.default_rng(0).random(len(ill)) + ill / 2, "ill": ill})
    rows = rows.with_columns(study=pl.int_range(pl.len()) // (2 * n))
    delivered, by_sample = (
        1.5 - tc.cutoffs(tc.cutoffs_empirical(rows, "x", "ill", by="study", direction="higher", estimator=own))["c_L"]
        for own in ("population", "sample")
    )
    assert (by_sample >= 0.88).mean() == pytest.approx(probability, abs=3 * (0.16 / studies) ** 0.5)
    assert (delivered >= by_sample).all()
    assert delivered.mean() == pytest.approx(mean, abs=3 * delivered.std() / studies**0.5)


@pytest.mark.parametrize("function", [tc.sample_size, tc.derivation_size])
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((0.85, 0.85), "must be above floor"),
        ((95, 85), "0.95 for 95%"),
        ((0.95, 0.9499), "200,000 cases"),
        ((0.5, 0.5 - 1e-16), "200,000 cases"),
    ],
)
def test_refusals(function, arguments, message):
    with pytest.raises(tc.OptionError, match=message):
        function(*arguments)
