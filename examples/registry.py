"""From a simulated multi-site registry to tables, figures, a report and a DuckDB file.

python examples/registry.py [FOLDER]
"""

import sys
from pathlib import Path

import duckdb
import polars as pl

import twocutoff_polars as tc

folder = Path(sys.argv[1] if len(sys.argv) > 1 else "output")
folder.mkdir(parents=True, exist_ok=True)
tc.datasets.registry(sites=4, rows_per_site=2000).write_parquet(folder / "registry.parquet")

adjusted = (
    pl.scan_parquet(folder / "registry.parquet")
    .twocutoff.adjust("ptau217", "amyloid", ["age", "sex", "egfr"], by="site")
    .collect()
)
percentile = adjusted.twocutoff.cutoffs_percentile()
sensspec = adjusted.twocutoff.cutoffs_sensspec(sens_target=0.95, spec_target=0.95)

print("\nWho was included")
adjusted.twocutoff.audit().select("site", "n_rows", "n_used", "n_no_outcome", "cases", "controls").twocutoff.show()
print("\nThe two methods at each site")
percentile.twocutoff.compare(sensspec).twocutoff.show()
print("\nAUC of the marker and of the adjusted risk")
adjusted.twocutoff.auc().twocutoff.show()

percentile.twocutoff.plot(sensspec).savefig(folder / "zones.png", dpi=150)
adjusted.twocutoff.plot_dca().savefig(folder / "decision_curve.png", dpi=150)
sensspec.twocutoff.report(folder / "report.html", percentile)
percentile.twocutoff.to_duckdb(folder / "registry.duckdb", sensspec, keep=["id"])

print("\nPeople to refer for a confirmatory test, from SQL")
with duckdb.connect(folder / "registry.duckdb") as connection:
    query = """
        SELECT group_label AS site, count(*) AS referrals FROM tc_gray_zone
        WHERE method = 'sensspec' AND outcome IS NULL GROUP BY ALL ORDER BY ALL"""
    tc.show(connection.sql(query))
print(f"\nThe figures, report.html and registry.duckdb are in {folder}")
