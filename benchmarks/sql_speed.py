"""The query of `to_sql` in DuckDB, beside `Model.predict`, on a million rows.

python benchmarks/sql_speed.py
"""

import common
import duckdb
from cohorts import CONFOUNDERS, cohort

import twocutoff_polars as tc

ROWS = 1_000_000
MODELS = {
    "One site": (1, 200_000, {}),
    "20 sites": (20, 2000, {}),
    "100 sites that borrow": (100, 300, {"borrow": True}),
}


def compare(name, sites, rows_per_site, options):
    model = tc.fit(cohort("nonlinear", sites, rows_per_site, 1), "marker", "disease", CONFOUNDERS, by="site", **options)
    query = tc.to_sql(tc.cutoffs(tc.cutoffs_empirical(model.data, "adjusted_risk")), model=model)
    new = cohort("nonlinear", sites, ROWS // sites, 2027)
    with duckdb.connect() as connection:
        connection.from_arrow(new.to_arrow()).create("samples")
        ours, predicted = common.timed(lambda: model.predict(new), 3)
        theirs, found = common.timed(lambda: connection.sql(query).pl(), 3)
    gap = (found["adjusted_risk"] - predicted["adjusted_risk"]).abs().max()
    rounds = model.summary()["rounds"].mean()
    print(f"| {name} | {rounds:.0f} | {ours:.2f} s | {theirs:.2f} s | {theirs / ours:.1f}× | {gap:.0e} |", flush=True)


if __name__ == "__main__":
    print("| Model | Rounds | `predict` | DuckDB | Ratio | Largest gap in risk |\n|---|---|---|---|---|---|")
    for name, design in MODELS.items():
        compare(name, *design)
