"""One paper from start to end: derive cutoffs in one cohort, freeze them, and validate them in the others.

python examples/study.py [FOLDER]
"""

import sys
from pathlib import Path

import polars as pl

import twocutoff_polars as tc

folder = Path(sys.argv[1] if len(sys.argv) > 1 else "output")
folder.mkdir(parents=True, exist_ok=True)
CONFOUNDERS = ["age", "sex", "apoe4", "egfr"]
PROMISES = ["rule_out_sensitivity", "rule_in_specificity", "pct_indeterminate"]

registry = tc.datasets.registry(sites=4, rows_per_site=3000).with_columns(
    ratio=pl.col("ptau217") / pl.col("ab_ratio"), poor_kidneys=pl.col("egfr") < 60
)
derivation, validation = registry.filter(site="S1"), registry.filter(pl.col("site") != "S1")

print("1. The cohort")
people = derivation.twocutoff.cohort(CONFOUNDERS, biomarker="ptau217", outcome="amyloid")
people.twocutoff.tabulate().pivot("among", index=["column", "level"], values="value").twocutoff.show()

print("\n2. Derive at 95% sensitivity and specificity")
derived = derivation.twocutoff.cutoffs_empirical("ptau217", "amyloid", sens_target=0.95, spec_target=0.95)
derived.twocutoff.intervals().twocutoff.tabulate().select("metric", "estimate").twocutoff.show()

print("\n3. A ratio of two markers")
markers = derivation.twocutoff.cutoffs_empirical(["ratio", "ptau217", "gfap"], "amyloid")
differences = markers.twocutoff.compare_biomarkers().twocutoff.tabulate()
differences.select("biomarker", "versus", "metric", "difference", "p_adjusted").twocutoff.show()

print("\n4. The marker, its adjusted risk, and a panel of three markers")
adjusted = derivation.twocutoff.adjust("ptau217", "amyloid", CONFOUNDERS)
model = derivation.twocutoff.fit("ptau217", "amyloid", [*CONFOUNDERS, "ab_ratio", "gfap"])
on_risk, panel = (rows.twocutoff.cutoffs_empirical("adjusted_risk") for rows in (adjusted, model.data))
tc.compare(derived, on_risk, panel).select("method", *PROMISES).twocutoff.show()

print("\n5. The panel's calibration at the other sites")
model.save(folder / "model.zip")
predicted = tc.load(folder / "model.zip").predict(validation)
calibration = predicted.twocutoff.calibration(by="site").twocutoff.tabulate()
calibration.pivot("site", index="metric", values="estimate").twocutoff.show()

print("\n6. What the model learned, and personal cutoffs")
model.effects().select("column", "importance").unique().sort("importance", descending=True).twocutoff.show()
profiles = pl.DataFrame({"age": [62, 82], "sex": "F", "apoe4": 0, "egfr": [95, 40], "ab_ratio": 0.09, "gfap": 110})
model.cutoffs_for(profiles).twocutoff.show()

print("\n7. Two cutoffs minus one, both cross-validated")
one = derivation.twocutoff.cutoffs_single("ptau217", "amyloid")
differences = tc.compare_rules(derived.twocutoff.cross_validate(), one.twocutoff.cross_validate())
differences.twocutoff.tabulate().select("metric", "difference", "p_value").twocutoff.show()

print("\n8. Poor kidneys minus good ones; and primary care, at a prevalence of 15%")
differences = derived.twocutoff.compare_groups("poor_kidneys").twocutoff.tabulate()
differences.select("metric", "difference", "p_value").twocutoff.show()
derived.twocutoff.evaluate(prevalence=0.15).select("ppv", "npv", "pct_indeterminate").twocutoff.show()

print("\n9. Validate the frozen cutoffs in the other cohorts")
derived.twocutoff.cutoffs().write_csv(folder / "cutoffs.csv")
frozen = pl.read_csv(folder / "cutoffs.csv")
zones = validation.twocutoff.classify("ptau217", cutoffs=frozen, outcome="amyloid", by="site")
zones.twocutoff.verdict().twocutoff.tabulate().select("site", "metric", "estimate", "verdict").twocutoff.show()
panel_zones = predicted.twocutoff.classify("adjusted_risk", cutoffs=panel.twocutoff.cutoffs())
tc.compare(zones, panel_zones, by=[]).select("method", *PROMISES).twocutoff.show()

print("\n10. Do pooled cutoffs hold at a site that they have not seen?")
unseen = registry.twocutoff.cutoffs_empirical("ptau217", "amyloid").twocutoff.cross_validate(leave_out="site")
sites = unseen.twocutoff.heterogeneity().twocutoff.tabulate()
sites.filter(pl.col("metric").is_in(PROMISES)).select("metric", "estimate", "prediction").twocutoff.show()

print(f"\n11. The tables, the figures and the report go to {folder}")
table = zones.twocutoff.intervals().twocutoff.tabulate().pivot("site", index="metric", values="estimate")
table.write_csv(folder / "performance.csv")
zones.twocutoff.confusion(by=[]).twocutoff.tabulate().write_csv(folder / "zones.csv")
derived.twocutoff.plot(label="Plasma p-tau217 (pg/mL)").savefig(folder / "zones.pdf")
markers.twocutoff.plot_roc(overlay=True).savefig(folder / "roc.pdf")
predicted.twocutoff.plot_calibration(by="site").savefig(folder / "calibration.pdf")
model.plot_effects().savefig(folder / "effects.pdf")
unseen.twocutoff.plot_forest().savefig(folder / "forest.pdf")
title = "Validation of frozen p-tau217 cutoffs"
zones.twocutoff.report(folder / "validation.html", title=title, cohort=CONFOUNDERS, subgroups="poor_kidneys")
