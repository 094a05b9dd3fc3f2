"""What each cutoff rule delivers on new patients: the table in the README.

python benchmarks/rules_table.py [STUDIES]    the means of 100 simulated studies
"""

import sys
import warnings

import polars as pl

import twocutoff_polars as tc

STUDY_ROWS, NEW_ROWS = 2_000, 30_000
CONFOUNDERS = ["age", "sex", "apoe4", "egfr"]
PROMISES = ["rule_out_sensitivity", "rule_in_specificity", "pct_indeterminate"]


def one_study(seed):
    """A row for each rule, derived from a study and judged on other patients of the same site."""
    people = tc.datasets.registry(1, STUDY_ROWS + NEW_ROWS, seed).with_columns(poor_kidneys=pl.col("egfr") < 50)
    model = tc.fit(people.head(STUDY_ROWS), "ptau217", "amyloid", CONFOUNDERS, device="cpu")
    new = model.predict(people.tail(NEW_ROWS))
    rules = {
        "percentile": tc.cutoffs_percentile(model.data),
        "sens/spec at 0.80": tc.cutoffs_sensspec(model.data),
        "sens/spec at 0.95": tc.cutoffs_sensspec(model.data, sens_target=0.95, spec_target=0.95),
        "empirical": tc.cutoffs_empirical(model.data),
        "on risk": tc.cutoffs_empirical(model.data, "adjusted_risk"),
        "vary_with": tc.cutoffs_empirical(model.data, vary_with=["egfr"]),
    }
    for rule, derived in rules.items():
        score = "adjusted_risk" if rule == "on risk" else "ptau217"
        zones = tc.classify(new, score, cutoffs=tc.cutoffs(derived), outcome="amyloid", verification="ignore")
        overall = tc.evaluate(zones).select(PROMISES).row(0, named=True)
        low_egfr = tc.evaluate(zones.filter("poor_kidneys"))["rule_in_specificity"].item()
        no_gray = overall["pct_indeterminate"] == 0
        yield {"rule": rule, **overall, "specificity_egfr_under_50": low_egfr, "share_with_no_gray_zone": no_gray}


if __name__ == "__main__":
    warnings.simplefilter("ignore", tc.TwoCutoffWarning)
    studies = int(sys.argv[1]) if sys.argv[1:] else 100
    results = pl.DataFrame([row for seed in range(studies) for row in one_study(seed)])
    tc.show(results.group_by("rule", maintain_order=True).mean(), width=140)
