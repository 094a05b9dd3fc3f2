"""`recipe="original"` against the R baseline's own seed-to-seed spread, on 20 sites of 1,000 rows.

python benchmarks/original_recipe.py
"""

from itertools import combinations

import common
import numpy as np
from cohorts import CONFOUNDERS, KINDS, cohort

import twocutoff_polars as tc


def span(values):
    return f"{min(values):.3f} to {max(values):.3f}"


def risk_gap(a, b):
    return float(np.sqrt(((a[0] - b[0]) ** 2).mean()))


def cutoff_gap(a, b):
    return float(np.abs(a[1] / b[1] - 1).mean())


def main():
    print("| Cohort | Error: R | ours | Risk gap: R to R | ours to R | Cutoff gap: R to R | ours to R |")
    print("|---" * 7 + "|")
    for kind in KINDS:
        data = cohort(kind, 20, 1000, 2027)
        runs = (common.r_baseline(data, seed) for seed in range(1, 7))
        theirs = [(risk, table.filter(method="percentile")["c_L", "c_H"].to_numpy()) for _, risk, table in runs]
        adjusted = tc.adjust(data, "marker", "disease", CONFOUNDERS, by="site", recipe="original")
        ours = adjusted["adjusted_risk"], tc.cutoffs(tc.cutoffs_percentile(adjusted))["c_L", "c_H"].to_numpy()
        cells = [kind, span([common.error(risk, data) for risk, _ in theirs]), f"{common.error(ours[0], data):.3f}"]
        for gap in (risk_gap, cutoff_gap):
            cells.append(span([gap(a, b) for a, b in combinations(theirs, 2)]))
            cells.append(f"{np.median([gap(ours, run) for run in theirs]):.3f}")
        print("| " + " | ".join(cells) + " |", flush=True)


if __name__ == "__main__":
    main()
