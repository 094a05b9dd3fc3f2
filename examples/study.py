"""A biomarker study: derive cutoffs in one cohort, freeze them, and validate them in the others.

python examples/study.py [FOLDER]
"""

import sys
from pathlib import Path

import polars as pl

import twocutoff_polars as tc

folder = Path(sys.argv[1] if len(sys.argv) > 1 else "output")
folder.mkdir(parents=True, exist_ok=True)
PROMISES = ["rule_out_sensitivity", "rule_in_specificity", "pct_indeterminate"]

registry = tc.datasets.registry(sites=4, rows_per_site=3000)
derivation, validation = registry.filter(site="S1"), registry.filter(pl.col("site") != "S1")

print("1. Derive at 95% sensitivity and specificity")
derived = derivation.twocutoff.cutoffs_empirical("ptau217", "amyloid")
derived.twocutoff.intervals().twocutoff.show()
derived.twocutoff.cutoffs().write_csv(folder / "cutoffs.csv")

print("\n2. Validate the frozen cutoffs in the other cohorts")
frozen = pl.read_csv(folder / "cutoffs.csv")
zones = validation.twocutoff.classify("ptau217", cutoffs=frozen, outcome="amyloid", by="site")
zones.twocutoff.intervals().filter(pl.col("metric").is_in(PROMISES)).twocutoff.show()

print("\n3. Subgroups")
kidneys = zones.with_columns(poor_kidneys=pl.col("egfr") < 60)
kidneys.twocutoff.evaluate(by="poor_kidneys").select("poor_kidneys", "n", *PROMISES).twocutoff.show()

print("\n4. In primary care, at a prevalence of 15%")
zones.twocutoff.evaluate(by=[], prevalence=0.15).select("ppv", "npv", "pct_indeterminate").twocutoff.show()

print("\n5. Classifying on adjusted risk shrinks the gray zone, at the same targets")
model = derivation.twocutoff.fit("ptau217", "amyloid", ["age", "sex", "apoe4", "egfr"])
model.save(folder / "model.zip")
risk_cutoffs = model.data.twocutoff.cutoffs_empirical("adjusted_risk").twocutoff.cutoffs()
on_risk = tc.load(folder / "model.zip").predict(validation).twocutoff.classify("adjusted_risk", cutoffs=risk_cutoffs)
tc.compare(zones, on_risk, by=[]).select("method", *PROMISES).twocutoff.show()

print("\n6. Personal cutoffs")
model.cutoffs_for(pl.DataFrame({"age": [62, 82], "sex": "F", "apoe4": 0, "egfr": [95, 40]})).twocutoff.show()

print("\n7. Do pooled cutoffs hold at a site that they have not seen?")
unseen = registry.twocutoff.cutoffs_empirical("ptau217", "amyloid").twocutoff.cross_validate(leave_out="site")
unseen.twocutoff.evaluate(by="site").select("site", "c_L", "c_H", *PROMISES).twocutoff.show()

zones.twocutoff.report(folder / "validation.html", title="Validation of frozen p-tau217 cutoffs")
