"""Empirical cutoffs, intervals, decision curves and prediction, beside pROC and dcurves.

python benchmarks/study_tools.py
"""

import subprocess
import tempfile
from pathlib import Path

import common
import dcurves
import numpy as np
from cohorts import CONFOUNDERS, cohort

import twocutoff_polars as tc


def proc(data, task):
    with tempfile.TemporaryDirectory() as folder:
        data.select("marker", "disease").write_csv(source := Path(folder) / "in.csv")
        command = [common.rscript(), common.HERE / "proc.R", source, task]
        return float(np.median([float(subprocess.check_output(command).split()[-1]) for _ in range(3)]))


def side_by_side(name, ours, theirs):
    seconds = common.timed(ours, 7)[0]
    print(f"| {name} | {theirs:.3g} s | {seconds:.3g} s | {theirs / seconds:.0f}× |", flush=True)


def main():
    million, small = cohort("plasma", 1, 1_000_000, 2027), cohort("plasma", 1, 10_000, 2027)
    print("| Task | Theirs | Ours | Ratio |\n|---|---|---|---|")
    side_by_side(
        "Empirical cutoffs on a million rows, against pROC's `roc` and a look-up in its vectors",
        lambda: tc.cutoffs_empirical(million, "marker", "disease"),
        proc(million, "cutoffs"),
    )
    frame, grid = million.select("disease", "true_risk").to_pandas(), [i / 100 for i in range(1, 61)]
    side_by_side(
        "`dca` on a million rows, against dcurves",
        lambda: tc.dca(million, outcome="disease", risk="true_risk"),
        common.timed(lambda: dcurves.dca(frame, "disease", ["true_risk"], thresholds=grid), 3)[0],
    )
    side_by_side(
        "Empirical cutoffs and `intervals` on 10,000 rows, against pROC's `ci.sp` with 2,000 resamples",
        lambda: tc.intervals(tc.cutoffs_empirical(small, "marker", "disease")),
        proc(small, "ci"),
    )
    for kind, sites, rows in (("plasma", 100, 1000), ("plasma", 1, 200_000), ("nonlinear", 1, 200_000)):
        model = tc.fit(cohort(kind, sites, rows, 1), "marker", "disease", CONFOUNDERS, by="site")
        new = cohort(kind, sites, 2_000_000 // sites, 2027)
        rate = 2 / common.timed(lambda model=model, new=new: model.predict(new), 3)[0]
        rounds = model.summary()["rounds"].mean()
        print(f"predict, {kind}, {sites} site(s), {rounds:.0f} rounds: {rate:.2f} million rows a second")


if __name__ == "__main__":
    main()
