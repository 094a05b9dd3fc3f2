"""Designs of defaults_study.py: few cases, heavy weights, selective verification, and comparisons of gray zones."""

import warnings
from contextlib import suppress

import numpy as np
import polars as pl
from scipy.special import ndtr

import twocutoff_polars as tc


def cutoffs_of(rows, **options):
    return tc.cutoffs(tc.cutoffs_empirical(rows, "x", "ill", by="study", direction="higher", **options))


def few_cases(population, cases, studies=4000):
    """The mean sensitivity that a 95% cutoff delivers, by default and with `estimator="sample"`."""
    ill = np.tile(np.arange(3 * cases) < cases, studies)
    rows = pl.DataFrame({"study": np.arange(studies).repeat(3 * cases), "ill": ill})
    rows = rows.with_columns(x=population.markers(ill, np.random.default_rng(cases)))
    return [population.cases.sf(cutoffs_of(rows, estimator=way)["c_L"]).mean() for way in ("population", "sample")]


def repeat_visits(population, cases, correlation, studies=1000):
    """Each person has five visits. Gives the sensitivity that a 95% cutoff delivers, and the share that is flagged."""
    rng, person = np.random.default_rng(cases), np.arange(studies * 3 * cases).repeat(5)
    ill, level = person % (3 * cases) < cases, rng.normal(size=studies * 3 * cases)[person]
    score = correlation**0.5 * level + (1 - correlation) ** 0.5 * rng.normal(size=len(person))
    rows = pl.DataFrame(
        {"study": person // (3 * cases), "id": person, "x": population.at(ill, ndtr(score)), "ill": ill}
    )
    found = cutoffs_of(rows, subject="id")
    return population.cases.sf(found["c_L"]).mean(), found["flags"].str.contains("small_sample").mean()


def heavy_weights(population, one_in, cases, studies=400):
    """The lowest 14% of the cases, and controls like them, are sampled thinly. Gives what is delivered, and flagged."""
    rows = population.studies(studies, round(cases / 0.3 / 0.865), seed=one_in + cases)
    weight = np.where(rows["x"].to_numpy() < population.cases.ppf(0.136), one_in, 1.0)
    rows = rows.with_columns(w=weight).filter(np.random.default_rng(1).random(rows.height) * weight < 1)
    found = cutoffs_of(rows, weights="w")
    return population.cases.sf(found["c_L"]).mean(), found["flags"].str.contains("small_sample").mean()


def predictive_value(population, rows, prevalence, target, studies=1000):
    """The share of studies with a cutoff for a PPV, and the mean PPV that those deliver."""
    found = cutoffs_of(population.studies(studies, rows, prevalence, seed=rows), ppv_target=target)["c_H"].to_numpy()
    finite = found[np.isfinite(found)]
    return len(finite) / studies, population.ppv(finite, prevalence).mean()


def equal_markers(population, rows, studies, seed=0):
    """Studies with two equally good markers, `x` and `y`, that correlate at 0.6, and a `sex` that means nothing."""
    rng = np.random.default_rng(seed)
    ill = rng.random(studies * rows) < 0.3
    x, y = (population.at(ill, ndtr(own)) for own in rng.multivariate_normal([0, 0], [[1, 0.6], [0.6, 1]], len(ill)).T)
    return pl.DataFrame(
        {"study": np.arange(studies).repeat(rows), "x": x, "y": y, "ill": ill, "sex": rng.random(len(ill)) < 0.5}
    )


def gray_zones_differ(population, rows, cross_validated, studies=300):
    """How often the gray shares differ at p < 0.05: between markers, between rules, and between groups."""
    people = equal_markers(population, rows, studies, seed=rows)

    def zones(marker, by="study"):
        found = tc.cutoffs_empirical(people, marker, "ill", by=by, direction="higher")
        return tc.cross_validate(found) if cross_validated else found

    tests = (
        tc.compare_biomarkers(zones(["x", "y"])),
        tc.compare_rules(zones("x"), zones("y")),
        tc.compare_groups(zones("x", ["study", "sex"]), "sex"),
    )
    return [(own.filter(metric="pct_indeterminate")["p_value"] < 0.05).mean() for own in tests]


def gray_verified_more(population, studies=400):
    """15% of a gray zone of 11% are verified, and 3% of the rest. Gives the share of runs that stop or are right."""
    rng, right = np.random.default_rng(0), studies
    for rows in population.studies(studies, 1000).partition_by("study"):
        low, high = np.quantile(rows["x"], [0.62, 0.73])
        gray = rows["x"].is_between(low, high).to_numpy()
        rows = rows.with_columns(pet=pl.when(pl.Series(rng.random(1000) < np.where(gray, 0.15, 0.03))).then("ill"))
        with suppress(tc.DataError):
            found = tc.evaluate(tc.classify(rows, "x", low, high, outcome="pet"))["pct_indeterminate"].item()
            right -= abs(found - 100 * gray.mean()) > 2
    return right / studies


def only_gray_verified(population, strays, studies=100):
    """The share of studies with a target "met", where a few `strays` outside the gray zone were verified too."""
    low, high = population.cases.ppf(0.2), population.controls.ppf(0.99)
    verified = pl.col("x").is_between(low, high) | (pl.int_range(pl.len()) % 3000 < strays)
    rows = population.studies(studies, 3000).with_columns(pet=pl.when(verified).then("ill"))
    zones = tc.classify(rows, "x", low, high, outcome="pet", by="study", verification="ignore")
    return (tc.verdict(zones, sens_target=0.95).filter(metric="rule_out_sensitivity")["verdict"] == "met").mean()


def default_stops(population, rows, slope, studies=400):
    """The share of studies that the default stops, where verification rises from 50% by `slope` over the ranks."""
    rng, stops = np.random.default_rng(rows), studies
    for own in population.studies(studies, rows).partition_by("study"):
        probability = 0.5 + slope * (own["x"].rank().to_numpy() / rows - 0.5)
        own = own.with_columns(pet=pl.when(pl.Series(rng.random(rows) < probability)).then("ill"))
        with suppress(tc.DataError):
            tc.cutoffs_empirical(own, "x", "pet", direction="higher")
            stops -= 1
    return stops / studies


def lines(population):
    warnings.simplefilter("ignore", tc.TwoCutoffWarning)
    for cases in (20, 30, 60, 100, 300):
        yield (
            f"{cases} cases: delivered, and with the sample's quantile",
            few_cases(population, cases, 120_000 // cases),
        )
    for cases, correlation in ((10, 0.95), (30, 0.95), (30, 0.3), (100, 0.7)):
        name = f"{cases} cases, five visits that correlate at {correlation}: delivered, flagged"
        yield name, repeat_visits(population, cases, correlation)
    for one_in, cases in ((20, 1170), (50, 1170), (50, 233)):
        yield f"1 in {one_in}, {cases} cases: delivered, flagged", heavy_weights(population, one_in, cases)
    for design in ((100, 0.3, 0.9), (300, 0.1, 0.8), (1000, 0.03, 0.7), (1000, 0.3, 0.9), (1000, 0.03, 0.9)):
        yield f"PPV {design}: with a cutoff, delivered", predictive_value(population, *design)
    yield "gray verified more: right or stopped", [gray_verified_more(population)]
    yield "only gray verified, with 0 or 50 strays: met", [only_gray_verified(population, own) for own in (0, 50)]
    yield "150 rows: stops when selective, and at random", [default_stops(population, 150, own) for own in (0.52, 0)]
    yield "600 rows: stops at random", [default_stops(population, 600, 0)]
    for rows, cross_validated in ((300, False), (300, True), (1000, False)):
        name = f"{rows} rows, cross-validated={cross_validated}: markers, rules, groups differ"
        yield name, gray_zones_differ(population, rows, cross_validated)
