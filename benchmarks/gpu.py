"""The GPU path against our own CPU path, after a warm-up: the whole job, and the mixture alone.

python benchmarks/gpu.py
"""

import common
import cupy
import numpy as np
from cohorts import cohort

import twocutoff_polars as tc
from twocutoff_polars._risk.mixture import fit_mixtures, pose
from twocutoff_polars._runtime.device import Processor
from twocutoff_polars._runtime.threads import cores, serial_blas

WORK = [
    *(("plasma", 1, rows) for rows in (1000, 10_000, 30_000, 100_000, 300_000, 1_000_000, 20_000_000)),
    ("plasma", 100, 1000),
    ("plasma", 32, 100_000),
    ("nonlinear", 1, 1_000_000),
    ("plasma", 1000, 10_000),
]


def mixture_seconds(data, xp):
    order = np.argsort(data["marker"].to_numpy())
    x, y = (xp.asarray(data[name].to_numpy()[order]) for name in ("marker", "disease"))
    problem = pose(x, x[y == 1], x[y == 0], 2)
    with serial_blas():
        return common.timed(lambda: fit_mixtures([problem], 1000, 1e-8, Processor(xp, cores())), 3)[0]


def cutoffs(adjusted):
    return np.array(tc.cutoffs_percentile(adjusted).select("c_L", "c_H").row(0))


def main():
    name = cupy.cuda.runtime.getDeviceProperties(0)["name"].decode()
    warm = cohort("plasma", 1, 300_000, 0)
    print(f"{name}, {cores()} cores. First CUDA call: {common.timed(lambda: common.job(warm, device='cuda'))[0]:.1f} s")
    common.job(cohort("plasma", 500, 200, 0), device="cpu")
    for rows in (10_000, 30_000, 20_000_000):
        data = cohort("plasma", 1, rows, 2027)
        cpu, cuda = mixture_seconds(data, np), mixture_seconds(data, cupy)
        print(f"EM alone on {rows:,} rows: CPU {cpu:.3g} s, CUDA {cuda:.3g} s, ratio {cpu / cuda:.3g}")
    print("| Sites × rows | CPU | CUDA | auto | CPU ÷ CUDA | auto ÷ better | `adjust` alone: CPU, CUDA |")
    print("|---" * 7 + "|")
    for kind, sites, rows in WORK:
        data, repeats = (
            cohort(kind, sites, rows, 2027),
            7 if sites == 1 and rows <= 100_000 else 1,
        )
        job, alone = {}, {}
        for device in ("cuda", "auto", "cpu"):
            parts = [
                common.job_in_parts(data, device=device) for _ in range(repeats + (rows > 2e6 and device == "cuda"))
            ]
            alone[device], job[device] = np.median([(a, a + b) for a, b, _ in parts[-repeats:]], axis=0)
        cells = [f"{sites} × {rows:,} {kind}", *(f"{job[device]:.3g} s" for device in ("cpu", "cuda", "auto"))]
        cells += [f"{job['cpu'] / job['cuda']:.1f}", f"{job['auto'] / min(job['cpu'], job['cuda']):.2f}"]
        print("| " + " | ".join(cells) + f" | {alone['cpu']:.3g} s, {alone['cuda']:.3g} s |", flush=True)

    data = cohort("nonlinear", 1, 100_000, 2027)
    for device in ("cpu", "cuda"):
        found = np.array([cutoffs(common.job(data, device=device, seed=seed)) for seed in range(5)])
        print(f"Percentile cutoffs on 100,000 rows over five seeds, {device}: {found.min(0)} to {found.max(0)}")


if __name__ == "__main__":
    main()
