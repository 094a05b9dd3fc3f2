"""Empirical cutoffs, intervals, decision curves and prediction, beside pROC and dcurves.

python benchmarks/study_tools.py
"""

import subprocess
import tempfile
from pathlib import Path

import common
import dcurves
from cohorts import CONFOUNDERS, cohort

import twocutoff_polars as tc

TASKS = ("cutoffs_empirical", "auc", "intervals")


def proc(data, task):
    with tempfile.TemporaryDirectory() as folder:
        data.select("marker", "disease").write_csv(source := Path(folder) / "in.csv")
        command = [common.rscript(), common.HERE / "proc.R", source, task]
        return float(subprocess.check_output(command).split()[-1])


def side_by_side(name, ours, theirs):
    ours()
    seconds = common.timed(ours, 7)[0]
    print(f"| {name} | {theirs:.3g} s | {seconds:.3g} s | {theirs / seconds:.0f}× |", flush=True)


def seconds_by_site(data):
    """Those of each of TASKS."""
    seconds, zones = common.timed(lambda: tc.cutoffs_empirical(data, "marker", "disease", by="site"), 7)
    return [seconds, *(common.timed(lambda own=own: own(zones), 7)[0] for own in (tc.auc, tc.intervals))]


def main():
    million, small = cohort("plasma", 1, 1_000_000, 2027), cohort("plasma", 1, 10_000, 2027)
    print("| Task | Theirs | Ours | Ratio |\n|---|---|---|---|")
    side_by_side(
        "`cutoffs_empirical` and `cutoffs` on a million rows, against pROC's `roc` and a look-up in its vectors",
        lambda: tc.cutoffs(tc.cutoffs_empirical(million, "marker", "disease")),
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
    few, many = cohort("plasma", 100, 10_000, 2027), cohort("plasma", 16_000, 62, 2027)
    for name, (of_few, of_many) in zip(
        TASKS, zip(seconds_by_site(few), seconds_by_site(many), strict=True), strict=True
    ):
        print(f"{name}: 100 sites {of_few:.3g} s, 16,000 sites {of_many:.3g} s, ratio {of_many / of_few:.1f}")
    sites = cohort("plasma", 20, 1000, 2027)
    job, adjusted = common.timed(lambda: common.job(sites), 7)
    seconds = common.timed(lambda: tc.intervals(tc.cutoffs_percentile(adjusted)))[0]
    print(f"Bootstrap intervals for 20 × 1,000: {seconds:.3g} s, or {seconds / job:.0f} whole jobs")
    for kind, count, rows in (("plasma", 100, 1000), ("plasma", 1, 200_000), ("nonlinear", 1, 200_000)):
        model = tc.fit(cohort(kind, count, rows, 1), "marker", "disease", CONFOUNDERS, by="site")
        new = cohort(kind, count, 2_000_000 // count, 2027)
        rate = 2 / common.timed(lambda model=model, new=new: model.predict(new), 3)[0]
        rounds = model.summary()["rounds"].mean()
        print(f"predict, {kind}, {count} site(s), {rounds:.0f} rounds: {rate:.2f} million rows a second")


if __name__ == "__main__":
    main()
