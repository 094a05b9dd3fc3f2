"""How often 95% intervals cover the truth, in simulated studies of a known population.

    python benchmarks/coverage_study.py [closed|predictive|refit]

Each study is one group of a grouped call. There are two controls for each case.
"""

import sys

import common  # noqa: F401
import numpy as np
import polars as pl
from cohorts import CONFOUNDERS, cohort
from scipy.optimize import brentq
from scipy.stats import norm

import twocutoff_polars as tc

SHIFT, LOW, HIGH = 2.0, 0.6, 1.4  # a marker with an AUC of 0.92, and fixed cutoffs with 92% sensitivity and specificity
ROLES = {"outcome": "y", "by": "study", "direction": "higher"}


def studies_of(cases, visits, studies, seed):
    """Unit-variance normal markers. A person has from 1 to `visits` visits, whose values correlate at 0.7."""
    rng, people = np.random.default_rng(seed), 3 * cases * studies
    person = np.repeat(np.arange(people), rng.integers(1, visits + 1, people))
    y = (person % 3 == 0).astype(int)
    x = SHIFT * y + 0.7**0.5 * rng.normal(size=people)[person] + 0.3**0.5 * rng.normal(size=len(y))
    frame = pl.DataFrame({"x": x, "y": y, "study": person // (3 * cases), "person": person})
    return frame, {**ROLES, "subject": "person" if visits > 1 else None}


def true_metrics():
    tn, gray0, fp = np.diff([0, *norm.cdf([LOW, HIGH]), 1]) * 2 / 3
    fn, gray1, tp = np.diff([0, *norm.cdf([LOW, HIGH], SHIFT), 1]) / 3
    return {
        "sensitivity": tp / (tp + fn),
        "specificity": tn / (tn + fp),
        "ppv": tp / (tp + fp),
        "npv": tn / (tn + fn),
        "accuracy": (tp + tn) / (tp + tn + fp + fn),
        "rule_out_sensitivity": 1 - 3 * fn,
        "rule_in_specificity": 1 - 1.5 * fp,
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


def closed_form_coverage(cases, visits, studies, seed):
    frame, roles = studies_of(cases, visits, studies, seed)
    metrics = coverage(tc.intervals(tc.classify(frame, "x", LOW, HIGH, **roles)), true_metrics())
    truth = {"c_L": norm.ppf(0.05, SHIFT), "c_H": norm.ppf(0.95)}
    return pl.concat([metrics, coverage(tc.intervals(tc.cutoffs_empirical(frame, "x", **roles)), truth)])


def others(cases, visits, studies, seed):
    """The coverage of the AUC and of the rule-in likelihood ratio, and how often each guarantee holds."""
    frame, roles = studies_of(cases, visits, studies, seed)
    zones = tc.classify(frame, "x", LOW, HIGH, **roles)
    auc = tc.auc(zones).select(pl.lit(norm.cdf(SHIFT / 2**0.5)).is_between("lower", "upper").mean()).item()
    ratio = pl.lit(norm.sf(HIGH, SHIFT) / norm.sf(HIGH)).is_between("likelihood_ratio_lower", "likelihood_ratio_upper")
    found = tc.cutoffs(tc.cutoffs_empirical(frame, "x", confidence=0.95, **roles))
    held = (norm.sf(found["c_L"], SHIFT) >= 0.95).mean(), (norm.cdf(found["c_H"]) >= 0.95).mean()
    return auc, tc.confusion(zones).filter(zone="Positive").select(ratio.mean()).item(), *held


def subject_bootstrap(cases, visits, studies, seed):
    """For comparison: the coverage of a plain percentile bootstrap of subjects, for rule-out sensitivity."""
    frame, rng = studies_of(cases, visits, studies, seed)[0], np.random.default_rng(seed)
    people = frame.filter(y=1).group_by("person").agg(hits=(pl.col("x") >= LOW).sum(), n=pl.len()).sort("person")
    hits, n = (people[name].to_numpy().reshape(studies, cases) for name in ("hits", "n"))
    copies = rng.multinomial(cases, np.full(cases, 1 / cases), 2000).T
    lower, upper = np.quantile(hits @ copies / (n @ copies), [0.025, 0.975], axis=1)
    true = true_metrics()["rule_out_sensitivity"]
    return ((lower <= true) & (true <= upper)).mean()


def closed():
    print("cases visits | metrics: least, most, widest | c_L, c_H | AUC, LR+, guarantees | plain bootstrap")
    for visits in (1, 4):
        for cases in (30, 60, 100, 300):
            table = closed_form_coverage(cases, visits, 4000, cases)
            metrics, cutoffs = table.head(8), table.tail(2)["coverage"]
            shares = [metrics["coverage"].min(), metrics["coverage"].max(), metrics["width"].max(), *cutoffs]
            shares += [*others(cases, visits, 4000, cases), subject_bootstrap(cases, visits, 4000, cases)]
            print(cases, visits, *(f"{share:.3f}" for share in shares), flush=True)


def predictive():
    low = brentq(lambda c: 2 * norm.cdf(c) / (2 * norm.cdf(c) + norm.cdf(c, SHIFT)) - 0.97, -2, 3)
    high = brentq(lambda c: norm.sf(c, SHIFT) / (norm.sf(c, SHIFT) + 2 * norm.sf(c)) - 0.90, -2, 4)
    for visits in (1, 4):
        for cases in (30, 60, 100, 300):
            frame, roles = studies_of(cases, visits, 500, cases)
            zones = tc.cutoffs_empirical(frame, "x", npv_target=0.97, ppv_target=0.90, **roles)
            print(
                cases, visits, coverage(tc.intervals(zones, n_boot=400), {"c_L": low, "c_H": high}).rows(), flush=True
            )


def refit():
    """The truth is what each method gives on the whole population, here two million rows."""
    population = cohort("plasma", 1, 2_000_000, 0)
    steps = {
        "percentile": tc.cutoffs_percentile,
        "sensspec": lambda f: tc.cutoffs_sensspec(f, sens_target=0.95, spec_target=0.95),
    }
    adjusted = tc.adjust(population, "marker", "disease", CONFOUNDERS)
    truths = {name: step(adjusted).select("c_L", "c_H").row(0, named=True) for name, step in steps.items()}
    for cases in (30, 100, 300):
        rows = round(cases / population["disease"].mean())
        frame = population.head(200 * rows).with_columns(site=pl.int_range(pl.len()) // rows)
        adjusted = tc.adjust(frame, "marker", "disease", CONFOUNDERS, by="site")
        for name, step in steps.items():
            print(cases, name, coverage(tc.intervals(step(adjusted)), truths[name]).rows(), flush=True)


if __name__ == "__main__":
    for part in sys.argv[1:] or ["closed", "predictive", "refit"]:
        {"closed": closed, "predictive": predictive, "refit": refit}[part]()
