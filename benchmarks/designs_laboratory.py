"""Designs of defaults_study.py: assay error on rounded results, and a bridge between units."""

import warnings

import numpy as np

import twocutoff_polars as tc

RATES = ["rule_out_sensitivity", "rule_in_specificity"]


def rounded_results(population, cv, bias, unit=1, rows=40_000):
    """The rule-out sensitivity by `robustness` and by measuring and rounding again, then the rule-in specificity.

    The rounded results are converted to another `unit`, and rounded to whole numbers there.
    """
    people, rng = population.studies(1, rows), np.random.default_rng(1)

    def reported(values):
        return np.rint(np.rint(values) * unit)

    low, high = reported(np.array([population.cases.ppf(0.05), population.controls.ppf(0.95)]))

    def zones(factor):
        return tc.classify(
            people.with_columns(x=reported(people["x"].to_numpy() * factor)), "x", low, high, outcome="ill"
        )

    error = (1 + bias) * rng.lognormal(0, np.log1p(cv**2) ** 0.5, rows)
    stated, simulated = tc.robustness(zones(1), cv=cv, bias=bias), tc.evaluate(zones(error))
    return [own[rate].item() for rate in RATES for own in (stated, simulated)]


def between_units(population, unit, studies=200, pairs=200):
    """With a CV of 20% on both platforms: the mean new cutoff over the true one, and its interval's coverage."""
    rows, cutoff = population.studies(studies, pairs), population.controls.ppf(0.95)
    old, new = rows["x"].to_numpy() * np.random.default_rng(1).lognormal(0, 0.2, (2, rows.height))
    terms = tc.bridge(rows.with_columns(old=old, new=unit * new), "old", "new", cutoffs=(cutoff, cutoff), by="study")
    estimate, lower, upper = terms.filter(term="c_H")["estimate", "lower", "upper"].to_numpy().T / (unit * cutoff)
    return estimate.mean(), ((lower <= 1) & (upper >= 1)).mean()


def lines(population):
    warnings.simplefilter("ignore", tc.TwoCutoffWarning)
    for cv, bias in ((0, -0.01), (0, 0.01), (0, -0.1), (0.1, 0), (0.1, 0.1)):
        name = f"whole numbers, CV {cv}, bias {bias}: sensitivity stated and simulated, then specificity"
        yield name, rounded_results(population, cv, bias)
        yield f"{name}, converted", rounded_results(population, cv, bias, unit=8.84)
    for unit in (1, 1000, 0.001):
        yield f"units {unit} apart: cutoff over the truth, coverage", between_units(population, unit)
