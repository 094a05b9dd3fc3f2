"""A registry through four quarters with no outcomes: sicker patients, a new site, and a bad reagent lot.

python examples/service.py [FOLDER]
"""

import sys
from pathlib import Path

import polars as pl

import twocutoff_polars as tc

folder = Path(sys.argv[1] if len(sys.argv) > 1 else "output")
folder.mkdir(parents=True, exist_ok=True)
site, quarter = pl.col("site"), pl.col("quarter")
people = tc.datasets.registry(sites=3, rows_per_site=5000, seed=1).with_columns(quarter=pl.col("id") % 5)

print("1. The study, at S1 and S2, keeps its cutoffs and its baseline. Pooled rows serve any later site")
study = people.filter(quarter == 0, site != "S3")
by_site = tc.cutoffs_empirical(study, "ptau217", "amyloid", by="site")
pooled = tc.cutoffs_empirical(study, "ptau217", "amyloid")
pl.concat([tc.cutoffs(by_site), tc.cutoffs(pooled)], how="diagonal").write_csv(folder / "service_cutoffs.csv")
pl.concat([tc.baseline(by_site), tc.baseline(pooled)], how="diagonal").write_csv(folder / "baseline.csv")

print("\n2. In service, S1 sees sicker patients in quarter 2, S3 joins in 3, and S2's lot reads 30% high in 4")
results = (
    people.filter(quarter > 0, (site != "S3") | (quarter >= 3))
    .filter((site != "S1") | (quarter != 2) | (pl.col("amyloid") == 1) | (pl.col("id") % 3 == 0))
    .with_columns(pl.col("ptau217") * pl.when(site == "S2", quarter == 4).then(1.3).otherwise(1))
    .drop("amyloid")
)
zones = tc.classify(results, "ptau217", cutoffs=pl.read_csv(folder / "service_cutoffs.csv"))
tc.show(tc.count_zones(zones, by=["site", "quarter"]).filter(zone="Positive"))

print("\n3. S1's extra Positive results come from its patients, and S2's from its lot. S3's own assay reads high too")
watched = tc.monitor(zones, pl.read_csv(folder / "baseline.csv"), by="quarter")
tc.show(watched.filter(metric="bias"))
tc.show(watched.filter(site="S2", quarter=4))
tc.plot_monitor(watched).savefig(folder / "monitor.png")
