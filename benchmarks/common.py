"""Shared by the benchmarks: the job, the R baseline, and timing."""

import os
import shutil
import subprocess
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
import polars as pl
from cohorts import CONFOUNDERS, cohort

import twocutoff_polars as tc

HERE = Path(__file__).parent
warnings.simplefilter("ignore", tc.TwoCutoffWarning)


def job(data, **options):
    """`adjust`, both cutoff methods and `evaluate`. Gives the adjusted frame."""
    return job_in_parts(data, **options)[2]


def job_in_parts(data, **options):
    """The seconds that `adjust` took, the seconds that the rest took, and the adjusted frame."""
    first, adjusted = timed(lambda: tc.adjust(data, "marker", "disease", CONFOUNDERS, by="site", **options))
    rest, _ = timed(lambda: [tc.evaluate(step(adjusted)) for step in (tc.cutoffs_percentile, tc.cutoffs_sensspec)])
    return first, rest, adjusted


def skewed(seed):
    """One site with half of the rows, and 300 small ones."""
    small = cohort("plasma", 300, 250, seed).with_columns(pl.col("site") + 1)
    return pl.concat([cohort("plasma", 1, small.height, seed + 1), small])


def timed(function, repeats=1):
    """The median seconds, and the last result."""
    seconds = []
    for _ in range(repeats):
        start = time.perf_counter()
        result = function()
        seconds.append(time.perf_counter() - start)
    return float(np.median(seconds)), result


def error(risk, data):
    """The root mean squared difference from the true risk."""
    return float(np.sqrt(np.mean((np.asarray(risk) - data["true_risk"].to_numpy()) ** 2)))


def rscript():
    """The path of Rscript, from $RSCRIPT or the PATH, or None."""
    return shutil.which(os.environ.get("RSCRIPT", "Rscript"))


def r_baseline(data, seed=123):
    """R's own seconds, which leave out its start-up and file I/O, its risks and its cutoffs."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        data.write_csv(folder / "in.csv")
        (folder / "run.R").write_text((HERE / "vignette.R").read_text().replace("set.seed(123)", f"set.seed({seed})"))
        seconds = subprocess.check_output([rscript(), folder / "run.R", folder / "in.csv", folder]).split()[-1]
        return float(seconds), pl.read_csv(folder / "risk.csv")["adjusted_risk"], pl.read_csv(folder / "cutoffs.csv")
