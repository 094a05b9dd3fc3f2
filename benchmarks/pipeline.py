"""The whole job beside the R baseline and a plain Python loop: time, peak memory and error against true risk.

    python benchmarks/pipeline.py [--seed N] [--only TEXT] [--rounds N]

Each contestant has every core, and a process of its own. They take turns, and each figure is the median of the rounds.
Times leave out imports and the start of workers, as the R baseline's do; "first call" is our time with them. Memory is
the peak of the process and its children. Set RSCRIPT if Rscript is not on the PATH.
"""

import argparse
import json
import subprocess
import sys
import time
from contextlib import suppress

import common
import numpy as np
import psutil
from cohorts import cohort

WORK = {
    "1 × 1,000 (20 seeds)": lambda seed: [cohort("plasma", 1, 1000, seed + i) for i in range(20)],
    "100 × 1,000": lambda seed: [cohort("plasma", 100, 1000, seed)],
    "200 × 250": lambda seed: [cohort("plasma", 200, 250, seed)],
    "1 × 200,000 plasma": lambda seed: [cohort("plasma", 1, 200_000, seed)],
    "1 × 200,000 nonlinear": lambda seed: [cohort("nonlinear", 1, 200_000, seed)],
    "75,000 + 300 × 250": lambda seed: [common.skewed(seed)],
    **{
        f"20 × 1,000 {kind}": lambda seed, kind=kind: [cohort(kind, 20, 1000, seed)]
        for kind in ("vignette", "plasma", "weak", "nonlinear")
    },
}


def contest(name, work, seed):
    """Runs in the contestant's own process."""
    cohorts, first = WORK[work](seed), 0
    if name == "R":
        runs = [common.r_baseline(data)[:2] for data in cohorts]
    elif name == "Python loop":
        import python_loop

        python_loop.run(cohort("plasma", 4, 300))
        runs = [common.timed(lambda data=data: python_loop.run(data)) for data in cohorts]
    else:
        first = common.timed(lambda: common.job(cohorts[0]))[0]
        warm = time.perf_counter() + 2
        while time.perf_counter() < warm:
            common.job(cohorts[0])
        cohorts *= 5  # so that ours, too, is timed over seconds
        runs = [common.timed(lambda data=data: common.job(data)["adjusted_risk"]) for data in cohorts]
    errors = [common.error(risk, data) for (_, risk), data in zip(runs, cohorts, strict=True)]
    return {"seconds": np.mean([seconds for seconds, _ in runs]), "error": np.mean(errors), "first": first}


def measure(name, work, seed):
    command = [sys.executable, __file__, "--seed", str(seed), "--contest", name, work]
    child, peak = psutil.Popen(command, stdout=subprocess.PIPE), 0
    while child.poll() is None:
        with suppress(psutil.Error):
            family = child.children(recursive=True) + ([] if name == "R" else [child])
            peak = max(peak, sum(process.memory_info().rss for process in family))
        time.sleep(0.1)
    return {**json.loads(child.stdout.read()), "memory": peak / 1e6}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=2027)
    parser.add_argument("--only", default="", help="run the rows whose name has this text")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--contest", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.contest:
        print(json.dumps(contest(*arguments.contest, arguments.seed)))
        return
    if not common.rscript():
        sys.exit("Rscript was not found. docs/performance.md says how to install the R baseline.")
    print(
        "| Sites × rows | R | Python loop | Ours | First call | Speed-up "
        "| R's error | Loop ÷ R | Ours ÷ R | MB: R, loop, ours |"
    )
    print("|---" * 10 + "|")
    for work in (work for work in WORK if arguments.only in work):
        names = ("R", "Python loop", "ours")
        rounds = [[measure(name, work, arguments.seed) for name in names] for _ in range(arguments.rounds)]
        r, loop, ours = results = [
            {key: np.median([one[key] for one in own]) for key in own[0]} for own in zip(*rounds, strict=True)
        ]
        cells = [
            work,
            *(f"{result['seconds']:.3g} s" for result in results),
            f"{ours['first']:.2g} s",
            f"{min(r['seconds'], loop['seconds']) / ours['seconds']:.1f}×",
            f"{r['error']:.3f}",
            *(f"{result['error'] / r['error']:.2f}" for result in (loop, ours)),
            ", ".join(f"{result['memory']:.0f}" for result in results),
        ]
        print("| " + " | ".join(cells) + " |", flush=True)


if __name__ == "__main__":
    main()
