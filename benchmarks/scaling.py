"""How the job's time grows with rows and sites; its peak memory; the cost of unused columns and of the import.

python benchmarks/scaling.py
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import common
import numpy as np
import polars as pl
from cohorts import CONFOUNDERS, cohort

import twocutoff_polars as tc

# Each size has a process of its own, so that all are timed alike and the peak memory, read from /proc, is its own.
SIZE = """
import sys, time, common, polars as pl
from cohorts import CONFOUNDERS
data = pl.read_parquet(sys.argv[1], columns=["site", "marker", "disease", *CONFOUNDERS])
for _ in range(3):
    common.job(data.head(100_000))
time.sleep(1)
seconds = common.timed(lambda: common.job(data).height, 3 if data.height > 10_000 else 21)[0]
print(seconds, next(line.split()[1] for line in open("/proc/self/status") if line.startswith("VmHWM")))
"""
IMPORT = "import polars, time; t = time.perf_counter(); import twocutoff_polars; print(time.perf_counter() - t)"


def python(code, *arguments):
    return [
        float(word)
        for word in subprocess.check_output([sys.executable, "-c", code, *arguments], cwd=common.HERE).split()
    ]


def main(folder):
    print(f"import: {1000 * np.median([python(IMPORT) for _ in range(7)]):.0f} ms")
    for sites, rows in [*((1, 10**power) for power in range(3, 8)), (10, 1000), (100, 1000), (1000, 1000)]:
        cohort("plasma", sites, rows, 2027).write_parquet(folder / "size.parquet")
        seconds, kilobytes = python(SIZE, folder / "size.parquet")
        print(f"{sites:,} × {rows:,}: {seconds:.3g} s, peak {kilobytes * 1024 / 1e9:.2f} GB", flush=True)

    narrow = cohort("plasma", 1, 200_000, 2027)
    unused = pl.DataFrame(np.random.default_rng(0).normal(size=(narrow.height, 200)))
    for data in (narrow, narrow.hstack(unused)):
        data.write_parquet(path := folder / f"{data.width}.parquet")
        plan = tc.compare(tc.adjust(pl.scan_parquet(path), "marker", "disease", CONFOUNDERS, by="site"))
        print(f"200,000 rows from Parquet with {data.width} columns: {common.timed(plan.collect, 5)[0]:.3g} s")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))
