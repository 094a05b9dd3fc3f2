"""Whether the intervals under "What it should deliver on new patients" hold what each study's rule then delivers.

python benchmarks/report_study.py [STUDIES]    the table of docs/validation.md, with 200 studies for each row
"""

import sys
from functools import partial

import common  # noqa: F401 (it silences the flags' warnings)
import polars as pl
from cohorts import CONFOUNDERS, cohort

import twocutoff_polars as tc

NEW_ROWS = 20_000
PROMISES = ["rule_out_sensitivity", "rule_in_specificity", "pct_indeterminate"]
RULES = {
    "empirical": tc.cutoffs_empirical,
    "on risk": partial(tc.cutoffs_empirical, biomarker="adjusted_risk"),
    "vary_with": partial(tc.cutoffs_empirical, vary_with="c5"),
    "sens/spec": partial(tc.cutoffs_sensspec, sens_target=0.95, spec_target=0.95),
    "percentile": tc.cutoffs_percentile,
}


def coverage(kind, rows, studies):
    """Each study is a site, and all of them draw from one population."""
    people = cohort(kind, 1, rows * studies, 1).with_columns(site=pl.int_range(pl.len()) // rows)
    model = tc.fit(people, "marker", "disease", CONFOUNDERS, by="site")
    new = model.predict(cohort(kind, 1, NEW_ROWS * studies, 2).with_columns(site=pl.int_range(pl.len()) // NEW_ROWS))
    for name, rule in RULES.items():
        derived = rule(model.data)
        zones = tc.classify(new, "adjusted_risk" if name == "on risk" else "marker", cutoffs=tc.cutoffs(derived))
        delivered = tc.evaluate(zones).unpivot(PROMISES, index="site", variable_name="metric")
        own, held_out = tc.intervals(derived, n_boot=0), tc.intervals(tc.cross_validate(derived))
        lower, upper = pl.min_horizontal("lower", own["lower"]), pl.max_horizontal("upper", own["upper"])
        printed = held_out.with_columns(lower=lower, upper=upper)
        both = printed.join(delivered, ["site", "metric"], maintain_order="left")
        covered, error = pl.col("value").is_between("lower", "upper"), pl.col("estimate") - pl.col("value")
        found = both.group_by("metric", maintain_order=True).agg(covered.mean(), error.mean())
        print(kind, rows, name, *(f"{covered:.3f} ({bias:+.3f})" for _, covered, bias in found.rows()), flush=True)


if __name__ == "__main__":
    print("The coverage, and in parentheses the mean error, of", *PROMISES)
    for kind, rows in (("plasma", 200), ("nonlinear", 1000)):
        coverage(kind, rows, int(sys.argv[1]) if sys.argv[1:] else 200)
