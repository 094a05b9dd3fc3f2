"""From a fitted study to a laboratory's query, and the check of its installation.

python examples/laboratory.py [FOLDER]
"""

import csv
import sqlite3
import sys
from contextlib import closing
from pathlib import Path

import duckdb

import twocutoff_polars as tc

folder = Path(sys.argv[1] if len(sys.argv) > 1 else "output")
folder.mkdir(parents=True, exist_ok=True)

print("1. The study fits a model, and derives each site's cutoffs on risk")
study = tc.datasets.registry(sites=3, rows_per_site=2000)
model = study.twocutoff.fit("ptau217", "amyloid", ["age", "sex", "apoe4", "egfr"], by="site")
zones = model.data.twocutoff.cutoffs_empirical("adjusted_risk")
cutoffs = zones.twocutoff.cutoffs()
cutoffs.select("site", "c_L", "c_H", "applies_to").twocutoff.show()

print("\n2. It hands over a query, and invented cases with their answers")
(folder / "triage.sql").write_text(tc.to_sql(cutoffs, model=model, dialect="sqlite"), encoding="utf-8")
cases = tc.acceptance_cases(cutoffs, model=model)
cases.write_csv(folder / "acceptance.csv")
cases.head().twocutoff.show()

print("\n3. The laboratory checks its installation, from those two files alone")
with (folder / "acceptance.csv").open(encoding="utf-8", newline="") as file:
    header, *rows = csv.reader(file)
with closing(sqlite3.connect(":memory:")) as laboratory:
    laboratory.execute(f"CREATE TABLE samples ({', '.join(header)})")
    laboratory.executemany(f"INSERT INTO samples VALUES ({', '.join('?' * len(header))})", rows)
    laboratory.execute("CREATE VIEW triage AS " + (folder / "triage.sql").read_text(encoding="utf-8"))
    failures = laboratory.execute("""
        SELECT * FROM triage
        WHERE zone IS NOT nullif(expected_zone, '')
            OR abs(coalesce(adjusted_risk, -1) - coalesce(nullif(expected_risk, ''), -1)) > 1e-5""").fetchall()
print(f"{len(failures)} failures in {len(rows)} cases")

print("\n4. With DuckDB, the mirror holds the model, and one query classifies the day's results")
zones.twocutoff.to_duckdb(folder / "laboratory.duckdb", model=model)
tc.datasets.registry(sites=3, rows_per_site=2, seed=7).drop("amyloid").write_csv(folder / "today.csv")
with duckdb.connect(folder / "laboratory.duckdb", read_only=True) as mirror:
    mirror.execute("CREATE TEMP TABLE today AS FROM read_csv(?)", [str(folder / "today.csv")])
    mirror.sql("SELECT id, site, ptau217, adjusted_risk, zone FROM tc_classify('today')").show()
