"""Designs of defaults_study.py: a few huge sites beside small ones, and large clusters as `subject`."""

import warnings

import numpy as np
import polars as pl
from scipy.special import ndtr

import twocutoff_polars as tc

RATES = ("rule_out_sensitivity", "rule_in_specificity")


def cutoffs_at(population, share):
    """They keep this share of the cases, and of the controls."""
    return population.cases.isf(share), population.controls.ppf(share)


def huge_sites(population, huge, studies=150, spread=0.35):
    """Sites of 5,000 rows beside twelve of 40. Gives the share of new sites in each rate's prediction interval."""
    rng, sizes = np.random.default_rng(huge), np.tile([5000] * huge + [40] * 12, studies)
    place = np.arange(len(sizes)).repeat(sizes)
    ill = rng.random(len(place)) < 0.3
    x = np.where(ill, population.cases.rvs(len(ill), rng), population.controls.rvs(len(ill), rng))
    study, site = np.divmod(place, huge + 12)
    rows = pl.DataFrame({"x": x + rng.normal(0, spread, len(sizes))[place], "ill": ill, "study": study, "site": site})
    (low, high), shift = cutoffs_at(population, 0.945), rng.normal(0, spread, 4000)
    table = pl.DataFrame({"biomarker": np.arange(studies).astype(str), "c_L": low, "c_H": high})
    found = tc.heterogeneity(tc.classify(rows, "x", cutoffs=table, biomarker_name="study", outcome="ill"), by="site")
    truths = population.cases.sf(low - shift), population.controls.cdf(high - shift)
    limits = (found.filter(metric=rate)["prediction_lower", "prediction_upper"].to_numpy() for rate in RATES)
    return [((own[:, :1] <= new) & (new <= own[:, 1:])).mean() for own, new in zip(limits, truths, strict=True)]


def clustered(population, clusters, size, correlation, studies):
    """Two equally good markers, `x` and `y`, whose values correlate within a `unit`."""
    rng, unit = np.random.default_rng(clusters), np.arange(studies * clusters).repeat(size)
    ill, grid = rng.random(len(unit)) < 0.3, np.linspace(-6, 6, 2001)
    scores = correlation**0.5 * rng.normal(size=(2, studies * clusters))[:, unit]
    scores += (1 - correlation) ** 0.5 * rng.normal(size=scores.shape)
    cases, controls = (np.interp(scores, grid, own.ppf(ndtr(grid))) for own in (population.cases, population.controls))
    x, y = np.where(ill, cases, controls)
    return pl.DataFrame({"x": x, "y": y, "ill": ill, "unit": unit, "study": unit // clusters})


def large_clusters(population, clusters, correlation, size=200, studies=200):
    """For each interval: its coverage, and its median width over that of ±1.96 SDs of the estimates."""
    rows, (low, high) = clustered(population, clusters, size, correlation, studies), cutoffs_at(population, 0.95)
    roles = {"outcome": "ill", "by": "study", "subject": "unit", "direction": "higher"}
    zones = tc.classify(rows, "x", low, high, **roles)
    table = pl.DataFrame({"biomarker": ["x", "y"], "c_L": low, "c_H": high})
    differences = tc.compare_biomarkers(tc.classify(rows, ["x", "y"], cutoffs=table, **roles))
    metrics, cutoffs = tc.intervals(zones), tc.intervals(tc.cutoffs_empirical(rows, "x", **roles))
    ratio = tc.confusion(zones).filter(zone="Positive").select("^likelihood_ratio.*$")
    found = {
        **{rate: (metrics.filter(metric=rate), "estimate", 0.95) for rate in RATES},
        "auc": (tc.auc(zones), "auc", population.cases.expect(population.controls.cdf)),
        "c_L": (cutoffs.filter(metric="c_L"), "estimate", low),
        "difference": (differences.filter(metric="accuracy"), "difference", 0),
    }
    found = {name: (own[column, "lower", "upper"], truth) for name, (own, column, truth) in found.items()}
    found["likelihood ratio"] = ratio, population.cases.sf(high) / 0.05
    for name, (own, truth) in found.items():
        estimate, lower, upper = own.to_numpy().T
        yield name, [((lower <= truth) & (truth <= upper)).mean(), np.median(upper - lower) / (3.92 * estimate.std())]


def lines(population):
    warnings.simplefilter("ignore", tc.TwoCutoffWarning)
    for huge in (1, 3):
        yield f"{huge} huge site(s): new sites' sensitivity, specificity covered", huge_sites(population, huge)
    for clusters, correlation in ((30, 0), (30, 0.1), (10, 0.1)):
        for name, figures in large_clusters(population, clusters, correlation):
            yield f"{clusters} clusters that correlate at {correlation}, {name}: coverage, width", figures
