"""How often 95% intervals cover the truth, in simulated studies of a known population.

    python benchmarks/coverage_study.py [closed|paired|refit]

Each study is one group of a grouped call. The population has two controls for each case.
"""

import sys

import common  # noqa: F401
import numpy as np
import polars as pl
from cohorts import CONFOUNDERS, cohort
from scipy.optimize import brentq
from scipy.special import expit
from scipy.stats import norm

import twocutoff_polars as tc

SHIFT, LOW, HIGH = 2.0, 0.6, 1.4  # a marker with an AUC of 0.92, and fixed cutoffs with 92% sensitivity and specificity
REFITTED = (("plain", 30), ("plain", 100), ("plain", 300), ("enriched", 100), ("rising", 100), ("visits", 100))
NOISE = 0.7
DESIGNS = ("plain", "case-control", "enriched", "rising", "clinic")


def selected(frame, design, level, rng):
    """The rows that a design leaves, and its roles. `level` is the marker, with controls at 0 and cases at 2."""
    chance = {
        "plain": np.ones(len(level)),
        "case-control": np.where(frame["y"], 1.0, 0.4),
        "clinic": np.select([level < LOW, level <= HIGH], [0.1, 0.9], 0.3),
    }.get(design, 0.05 + 0.9 * expit(level - 1))
    drawn = pl.Series(rng.random(len(level)) < chance)
    if design in ("rising", "clinic"):
        return frame.with_columns(y=pl.when(drawn).then("y")), {"verification": "correct"}
    return frame.with_columns(w=1 / chance).filter(drawn), {} if design == "plain" else {"weights": "w"}


def studies_of(cases, visits, studies, seed, design="plain"):
    """Unit-variance normal markers, with about so many cases that have an outcome.

    A person has from 1 to `visits` visits, whose values correlate at 0.7.
    """
    each = 3 * round(cases / {"enriched": 0.68, "rising": 0.68, "clinic": 0.40}.get(design, 1))
    rng, people = np.random.default_rng(seed), each * studies
    person = np.repeat(np.arange(people), rng.integers(1, visits + 1, people))
    y = (rng.random(people) < 1 / 3).astype(int)[person]
    x = SHIFT * y + 0.7**0.5 * rng.normal(size=people)[person] + 0.3**0.5 * rng.normal(size=len(y))
    frame, roles = selected(pl.DataFrame({"x": x, "y": y, "study": person // each, "person": person}), design, x, rng)
    roles |= {"outcome": "y", "by": "study", "direction": "higher", "subject": "person" if visits > 1 else None}
    return frame, roles


def true_zones(prevalence=1 / 3, sd=1.0):
    """Each zone's share of the population, for the controls and for the cases."""
    controls, cases = (np.diff([0, *norm.cdf([LOW, HIGH], mean, sd), 1]) for mean in (0, SHIFT))
    return controls * (1 - prevalence), cases * prevalence


def true_metrics(prevalence=1 / 3, sd=1.0):
    (tn, gray0, fp), (fn, gray1, tp) = true_zones(prevalence, sd)
    return {
        "sensitivity": tp / (tp + fn),
        "specificity": tn / (tn + fp),
        "ppv": tp / (tp + fp),
        "npv": tn / (tn + fn),
        "accuracy": (tp + tn) / (tp + tn + fp + fn),
        "rule_out_sensitivity": 1 - fn / prevalence,
        "rule_in_specificity": 1 - fp / (1 - prevalence),
        "pct_indeterminate": 100 * (gray0 + gray1),
    }


def coverage(table, truth):
    """Coverage, and the median width over that of the range that holds 95% of the estimates."""
    true, estimate = pl.col("metric").replace_strict(truth), pl.col("estimate")
    return (
        table.filter(pl.col("metric").is_in(list(truth)), pl.col("lower").is_not_null())
        .with_columns(covered=true.is_between("lower", "upper"))
        .group_by("metric", maintain_order=True)
        .agg(
            coverage=pl.col("covered").mean(),
            width=(pl.col("upper") - pl.col("lower")).median() / (estimate.quantile(0.975) - estimate.quantile(0.025)),
        )
    )


def of_zones(zones, name, truths):
    """The coverage of one column of `confusion`."""
    columns = {"estimate": name, "lower": f"{name}_lower", "upper": f"{name}_upper"}
    table = tc.confusion(zones).select(metric=pl.col("zone").cast(pl.String), **columns)
    return coverage(table, dict(zip(("Negative", "Indeterminate", "Positive"), truths, strict=True)))


def closed_form_coverage(cases, visits, studies, seed, design="plain"):
    """The coverage of each kind of interval that needs no bootstrap."""
    frame, roles = studies_of(cases, visits, studies, seed, design)
    zones, (controls, ill) = tc.classify(frame, "x", LOW, HIGH, **roles), true_zones()
    auc = tc.auc(zones).with_columns(metric=pl.lit("auc"), estimate="auc")
    rates = tc.cutoffs_empirical(frame, "x", **roles)
    predictive = tc.cutoffs_empirical(frame, "x", npv_target=0.97, ppv_target=0.90, **roles)
    npv = brentq(lambda c: 2 * norm.cdf(c) / (2 * norm.cdf(c) + norm.cdf(c, SHIFT)) - 0.97, -2, 3)
    ppv = brentq(lambda c: norm.sf(c, SHIFT) / (norm.sf(c, SHIFT) + 2 * norm.sf(c)) - 0.90, -2, 4)
    return {
        "metrics": coverage(tc.intervals(zones), true_metrics()),
        "at a prevalence": coverage(tc.intervals(zones, prevalence=0.15), true_metrics(0.15)),
        "probabilities": of_zones(zones, "probability", ill / (controls + ill)),
        "ratios": of_zones(zones, "likelihood_ratio", 2 * ill / controls),
        "auc": coverage(auc, {"auc": norm.cdf(SHIFT / 2**0.5)}),
        "rate cutoffs": coverage(tc.intervals(rates), {"c_L": norm.ppf(0.05, SHIFT), "c_H": norm.ppf(0.95)}),
        "predictive cutoffs": coverage(tc.intervals(predictive), {"c_L": npv, "c_H": ppv}),
    }


def paired_coverage(cases, visits, studies, seed, design):
    """Of the differences from a second marker, which is the first with noise added, at the same cutoffs."""
    frame, roles = studies_of(cases, visits, studies, seed, design)
    frame = frame.with_columns(z=pl.col("x") + np.random.default_rng([seed, 1]).normal(0, NOISE, frame.height))
    table = pl.DataFrame({"biomarker": ["x", "z"], "c_L": LOW, "c_H": HIGH})
    found = tc.compare_biomarkers(tc.classify(frame, ["x", "z"], cutoffs=table, **roles))
    spread = (1 + NOISE**2) ** 0.5
    truth = {name: true_metrics()[name] - true_metrics(sd=spread)[name] for name in ("accuracy", "pct_indeterminate")}
    truth["auc"] = norm.cdf(SHIFT / 2**0.5) - norm.cdf(SHIFT / spread / 2**0.5)
    return coverage(found.with_columns(estimate="difference"), truth)


def guarantees(cases, visits, studies, seed):
    """How often `confidence=0.95` holds, on the worse side."""
    frame, roles = studies_of(cases, visits, studies, seed)
    found = tc.cutoffs(tc.cutoffs_empirical(frame, "x", confidence=0.95, **roles))
    return min((norm.sf(found["c_L"], SHIFT) >= 0.95).mean(), (norm.cdf(found["c_H"]) >= 0.95).mean())


def closed(studies=2000):
    print("design | visits | cases | the least coverage of each kind | widest metric | guarantee")
    for design in DESIGNS:
        for visits in (1, 4):
            for cases in (30, 100, 300):
                found = closed_form_coverage(cases, visits, studies, cases, design)
                shares = [table["coverage"].min() for table in found.values()] + [found["metrics"]["width"].max()]
                shares += [guarantees(cases, visits, studies, cases)] if design == "plain" else []
                print(design, visits, cases, *(f"{share:.3f}" for share in shares), sep=" | ", flush=True)


def paired(studies=1000):
    print("design | visits | cases | the least coverage of the three differences")
    for design in DESIGNS:
        for visits in (1, 4):
            for cases in (30, 100, 300):
                least = paired_coverage(cases, visits, studies, cases, design)["coverage"].min()
                print(design, visits, cases, f"{least:.3f}", sep=" | ", flush=True)


def refit(studies=200, rows_of_table=REFITTED):
    """The truth is what each method gives on the whole population, here two million rows."""
    population = cohort("plasma", 1, 2_000_000, 0).rename({"disease": "y"})
    steps = {
        "percentile": tc.cutoffs_percentile,
        "sensspec": lambda f: tc.cutoffs_sensspec(f, sens_target=0.95, spec_target=0.95),
    }
    adjusted = tc.adjust(population, "marker", "y", CONFOUNDERS)
    truths = {name: step(adjusted).select("c_L", "c_H").row(0, named=True) for name, step in steps.items()}
    for design, cases in rows_of_table:
        rows, rng = round(cases / population["y"].mean()), np.random.default_rng(cases)
        frame = population.head(studies * rows).with_row_index("person").with_columns(site=pl.col("person") // rows)
        roles = {"subject": "person"}
        if design == "visits":
            frame = frame[np.repeat(np.arange(frame.height), rng.integers(1, 5, frame.height))]
        else:
            frame, roles = selected(frame, design, 1.5 * (frame["marker"].log().to_numpy() + 2), rng)
        adjusted = tc.adjust(frame, "marker", "y", CONFOUNDERS, by="site", **roles)
        for name, step in steps.items():
            print(design, cases, name, coverage(tc.intervals(step(adjusted)), truths[name]).rows(), flush=True)


if __name__ == "__main__":
    for part in sys.argv[1:] or ["closed", "paired", "refit"]:
        {"closed": closed, "paired": paired, "refit": refit}[part]()
