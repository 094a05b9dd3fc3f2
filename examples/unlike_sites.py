"""Forty small sites, one of them in other units: borrowing, cutoffs by eGFR, and heterogeneity.

python examples/unlike_sites.py [FOLDER]
"""

import sys
from pathlib import Path

import polars as pl

import twocutoff_polars as tc

folder = Path(sys.argv[1] if len(sys.argv) > 1 else "output")
folder.mkdir(parents=True, exist_ok=True)
PROMISES = ["rule_out_sensitivity", "rule_in_specificity", "pct_indeterminate"]

registry = tc.datasets.registry(sites=40, rows_per_site=5000).with_columns(
    ptau217=pl.col("ptau217") * pl.when(site="S03").then(1000).otherwise(1),
    in_study=pl.int_range(pl.len()).over("site") < 160,
    poor_kidneys=pl.col("egfr") < 50,
)
study, later = registry.filter("in_study"), registry.filter(~pl.col("in_study"))

print("1. What each site's cutoffs deliver in its later patients")
for borrow in (False, True):
    zones = study.twocutoff.cutoffs_empirical("ptau217", "amyloid", by="site", borrow=borrow)
    delivered = later.twocutoff.classify("ptau217", cutoffs=zones.twocutoff.cutoffs(), outcome="amyloid")
    under = (delivered.twocutoff.evaluate()["rule_out_sensitivity"] < 0.9).sum()
    print(f"borrow={borrow}: {under} of 40 sites have a sensitivity under 90%")

print("\n2. How much each site borrowed; S03 is in other units")
zones.twocutoff.borrowing().head(4).twocutoff.show()

print("\n3. One model for all sites, and the risk at a site that it has not seen")
model = study.twocutoff.fit("ptau217", "amyloid", ["age", "apoe4", "egfr"], by="site", borrow=True)
patient = pl.DataFrame({"site": ["S01", "S02", "New"], "ptau217": 0.3, "age": 75, "apoe4": 1, "egfr": 70})
model.predict(patient).select("site", "adjusted_risk", "fit_flags").twocutoff.show()

print("\n4. What a new site should expect of one pair of cutoffs for all")
same_units = study.filter(pl.col("site") != "S03")
pooled = same_units.twocutoff.cutoffs_empirical("ptau217", "amyloid").twocutoff.cross_validate(leave_out="site")
pooled.twocutoff.heterogeneity().filter(pl.col("metric").is_in(PROMISES)).drop("method").twocutoff.show()
pooled.twocutoff.plot_forest("rule_in_specificity").savefig(folder / "forest.png")

print("\n5. Cutoffs by eGFR keep their specificity in patients with poor kidneys")
varying = same_units.twocutoff.cutoffs_empirical("ptau217", "amyloid", vary_with=["egfr"])
tc.compare(pooled, varying.twocutoff.cross_validate(), by="poor_kidneys").filter("poor_kidneys").select(
    "method", *PROMISES
).twocutoff.show()
varying.twocutoff.cutoffs().write_csv(folder / "cutoffs_by_egfr.csv")
varying.twocutoff.plot_cutoffs().savefig(folder / "cutoffs_by_egfr.png")
