"""Whether the intervals under "What it should deliver on new patients" hold what each study's rule then delivers.

python benchmarks/report_study.py [STUDIES]    the table of docs/validation.md, with 200 studies for each row
"""

import sys
from functools import partial

import common  # noqa: F401 (it silences the flags' warnings)
import polars as pl
from cohorts import CONFOUNDERS, cohort
from populations import SKEWED

import twocutoff_polars as tc
from twocutoff_polars._frame.roles import Overrides
from twocutoff_polars._summaries.analysis import analyses

NEW_ROWS = 20_000
PROMISES = ["rule_out_sensitivity", "rule_in_specificity", "pct_indeterminate"]
RULES = {
    "empirical": tc.cutoffs_empirical,
    "on risk": partial(tc.cutoffs_empirical, biomarker="adjusted_risk"),
    "vary_with": partial(tc.cutoffs_empirical, vary_with="c5"),
    "sens/spec": partial(tc.cutoffs_sensspec, sens_target=0.95, spec_target=0.95),
    "percentile": tc.cutoffs_percentile,
}


def draw(kind, studies, rows, seed):
    """Each study is a site. "rare" has a gamma marker in whole numbers, 10% ill, and confounders that are noise."""
    people = cohort("vignette" if kind == "rare" else kind, 1, rows * studies, seed)
    if kind == "rare":
        own = SKEWED.studies(studies, rows, 0.1, seed + 100)
        people = people.with_columns(marker=own["x"].round(), disease=own["ill"], c5=pl.col("c3"), c3=pl.col("c5"))
    return people.with_columns(site=pl.int_range(pl.len()) // rows)


def coverage(kind, rows, studies):
    model = tc.fit(draw(kind, studies, rows, 1), "marker", "disease", CONFOUNDERS, by="site")
    new = model.predict(draw(kind, studies, NEW_ROWS, 2))
    for name, rule in RULES.items():
        derived = rule(model.data)
        zones = tc.classify(new, "adjusted_risk" if name == "on risk" else "marker", cutoffs=tc.cutoffs(derived))
        delivered = tc.evaluate(zones).unpivot(PROMISES, index="site", variable_name="metric")
        [own] = analyses([derived], Overrides())
        printed = own.expected(own.cross_validated())
        both = printed.join(delivered, ["site", "metric"], maintain_order="left")
        covered, error = pl.col("value").is_between("lower", "upper"), pl.col("estimate") - pl.col("value")
        found = both.group_by("metric", maintain_order=True).agg(covered.mean(), error.mean())
        print(kind, rows, name, *(f"{covered:.3f} ({bias:+.3f})" for _, covered, bias in found.rows()), flush=True)


if __name__ == "__main__":
    print("The coverage, and in parentheses the mean error, of", *PROMISES)
    for kind, rows in (("plasma", 200), ("nonlinear", 1000), ("rare", 500)):
        coverage(kind, rows, int(sys.argv[1]) if sys.argv[1:] else 200)
