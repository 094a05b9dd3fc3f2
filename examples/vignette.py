"""The R package's vignette, step by step.

python examples/vignette.py [FOLDER]
"""

import sys
from pathlib import Path

import twocutoff_polars as tc

folder = Path(sys.argv[1] if len(sys.argv) > 1 else "output")
folder.mkdir(parents=True, exist_ok=True)

print("adjust_score()")
model = tc.fit(tc.datasets.vignette(), "PTAU", "DISEASE", ["AGE", "SEX", "BMI", "HTN", "DM"])
tc.show(model.summary())
tc.show(model.data.select("PTAU", "p_disease", "adjusted_risk").head(6))

print("\nderive_cutoffs_percentile()")
percentile = tc.cutoffs_percentile(model.data)
tc.show(tc.cutoffs(percentile))
tc.show(percentile["zone"].value_counts().sort("zone"))

print("\nderive_cutoffs_sensspec()")
sensspec = tc.cutoffs_sensspec(model.data, sens_target=0.80, spec_target=0.80)
tc.show(tc.cutoffs(sensspec))
tc.show(sensspec["zone"].value_counts().sort("zone"))

print("\nevaluate_performance() and compare_performance()")
tc.show(tc.compare(percentile, sensspec))

print("\ndca_analysis()")
tc.show(tc.dca(model.data).head(6))

tc.plot(percentile).savefig(folder / "vignette_percentile.png", dpi=150)
tc.plot(percentile, sensspec, panel_title=["Percentile-based", "ROC-based"]).savefig(
    folder / "vignette_both.png", dpi=150
)
tc.plot_dca(model.data).savefig(folder / "vignette_dca.png", dpi=150)
print(f"\nThe figures are in {folder}")
