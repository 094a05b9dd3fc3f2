"""How often `monitor` raises a false alarm, catches a bias and covers the truth, beside a moving median; and its speed.

python benchmarks/monitor_study.py [RUNS]    the tables of docs/validation.md, with 400 runs for each cell
python benchmarks/monitor_study.py speed

Each run draws a new study of 1,000, and 500 new results for each scenario. A call on one run would spend most of its
time on frames, so the runs are the sites of one call, whose allowance for the number of groups is switched off.
"""

import sys
from collections.abc import Callable
from typing import NamedTuple
from unittest.mock import patch

import common
import numpy as np
import polars as pl
from cohorts import CONFOUNDERS, cohort

import twocutoff_polars as tc

DATA = common.HERE.parents[1] / "shared" / "data"
STUDY, NEW, PREVALENCE = 1000, 500, 0.36
SCENARIOS = {  # the prevalence, and the bias towards disease
    "No change": (PREVALENCE, 0),
    "Sicker": (0.59, 0),
    "Screening": (0.02, 0),
    "Bias": (PREVALENCE, 0.2),
    "Hidden bias": (0.24, 0.2),
}
rng = np.random.default_rng(2027)


class Design(NamedTuple):
    draw: Callable  # true values, given who is ill
    report: Callable = np.asarray  # what the laboratory makes of them
    sign: int = 1


def lognormal(separation=2.33, sd=0.5):
    return lambda ill: 0.14 * np.exp(sd * rng.normal(separation * ill))


def resampled(name, marker, outcome, positive, step=0):
    """Each class with replacement. A rounded result is spread over its step, since a bias acts before rounding."""
    rows = pl.read_csv(DATA / f"{name}.csv", infer_schema_length=None).drop_nulls([marker, outcome])
    cases, controls = (rows.filter((pl.col(outcome) == positive) == ill)[marker].to_numpy() for ill in (True, False))

    def draw(ill):
        values = np.where(ill, rng.choice(cases, ill.shape), rng.choice(controls, ill.shape))
        return values + step * rng.uniform(-0.5, 0.5, ill.shape)

    return draw


def floor(limit):
    return lambda values: np.where(values < limit, limit / 2, values)


def designs():
    def skewed(ill):
        return np.where(ill, 0.2, 0.06) + rng.gamma(2, np.where(ill, 0.17, 0.07))

    yield "Normal", Design(lambda ill: rng.normal(25 + 18.6 * ill, 8))
    yield "Log-normal", Design(lognormal())
    yield "Rounded to 0.05", Design(lognormal(), lambda values: np.round(values / 0.05) * 0.05)
    yield "Floor under 10%", Design(lognormal(), floor(0.085))
    yield "Floor under 25%", Design(lognormal(), floor(0.12))
    yield "Skewed (gamma)", Design(skewed)
    yield "Falling", Design(lognormal(-2.33), sign=-1)
    if DATA.is_dir():
        yield "`nhanes.csv`, HbA1c", Design(resampled("nhanes", "gh", "dx", 1, 0.1), lambda values: values.round(1))
        yield "`wdbc.csv`, perimeter", Design(resampled("wdbc", "worst_perimeter", "diagnosis", "malignant"))
        yield "`wdbc.csv`, concavity", Design(resampled("wdbc", "mean_concavity", "diagnosis", "malignant"))
    yield "Weak (AUC 0.83)", Design(lognormal(1.35))


def frame(values, **columns):
    runs, rows = values.shape
    return pl.DataFrame({"run": np.arange(runs).repeat(rows), "x": values.ravel(), **columns})


class Studies:
    def __init__(self, design, runs):
        ill = rng.random((runs, STUDY)) < PREVALENCE
        self.design, self.runs, self.values = design, runs, design.report(design.draw(ill))
        zones = tc.cutoffs_empirical(frame(self.values, ill=ill.ravel()), "x", "ill", by="run")
        self.cutoffs, self.baseline = tc.cutoffs(zones), tc.baseline(zones)

    def monitored(self, values):
        with patch("twocutoff_polars._summaries.monitor.holm", np.asarray):
            return tc.monitor(tc.classify(frame(values), "x", cutoffs=self.cutoffs), self.baseline)

    def median_alarms(self, values):
        """The median of the batch leaves the limits that hold 95% of such medians, by the study's own quantiles."""
        reach = 1.96 * 0.5 * np.sqrt(1 / NEW + 1 / STUDY)
        low, high = np.quantile(self.values, [0.5 - reach, 0.5 + reach], axis=1)
        return np.mean((np.median(values, axis=1) < low) | (np.median(values, axis=1) > high))

    def delivered(self, factor):
        """Each run's true rule-out sensitivity and rule-in specificity."""
        design, cutoffs = self.design, self.cutoffs["c_L", "c_H"].to_numpy()
        rule_out, rule_in = (design.sign * cutoffs.T)[:: design.sign]
        cases, controls = (
            np.sort(design.sign * design.report(factor * design.draw(np.full(100_000, ill)))) for ill in (True, False)
        )
        return 1 - cases.searchsorted(rule_out) / len(cases), controls.searchsorted(rule_in, "right") / len(controls)

    def scenario(self, prevalence, bias):
        """The share of runs with any alarm, with `marker_shift`, with the median's alarm, and the four coverages."""
        factor = 1 + self.design.sign * bias
        values = self.design.report(factor * self.design.draw(rng.random((self.runs, NEW)) < prevalence))
        found = self.monitored(values)
        truth = np.column_stack(np.broadcast_arrays(factor - 1, prevalence, *self.delivered(factor)))
        lower, upper = (found[name].to_numpy().reshape(-1, 4) for name in ("lower", "upper"))
        alarms = (found["flags"] != "").mean(), found["flags"].str.contains("marker_shift").mean()
        return *alarms, self.median_alarms(values), *((lower <= truth) & (truth <= upper)).mean(axis=0)


def accuracy(runs):
    print("| Design |", " | ".join(SCENARIOS), "| Covers bias | Prevalence | Sensitivity | Specificity |")
    print("|---" * (len(SCENARIOS) + 5) + "|")
    for name, design in designs():
        studies = Studies(design, runs)
        found = np.array([studies.scenario(*scenario) for scenario in SCENARIOS.values()])
        biased = [int(bias > 0) for _, bias in SCENARIOS.values()]
        cells = [f"{100 * own[which]:.0f} ({100 * own[2]:.0f})" for own, which in zip(found, biased, strict=True)]
        coverage = [f"{own.mean():.2f} ({own.min():.2f})" for own in found[:, 3:].T]
        print(f"| {name} |", " | ".join([*cells, *coverage]), "|", flush=True)


def misfits(runs):
    studies, ill = Studies(Design(lognormal()), runs), rng.random((runs, NEW)) < PREVALENCE
    print("\n| Change | `poor_fit` | `marker_shift` |\n|---|---|---|")
    for name, values in {
        "None": lognormal()(ill),
        "An added CV of 25%": lognormal()(ill) * rng.lognormal(0, 0.246, ill.shape),
        "An added CV of 50%": lognormal()(ill) * rng.lognormal(0, 0.472, ill.shape),
        "Cases a third closer to the controls": lognormal(2.33 * 2 / 3)(ill),
        "A tenth of the rows in a unit 10 times smaller": lognormal()(ill) * 10.0 ** (rng.random(ill.shape) < 0.1),
    }.items():
        flags = studies.monitored(values)["flags"]
        print(f"| {name} |", *(f"{flags.str.contains(flag).mean():.0%} |" for flag in ("poor_fit", "marker_shift")))


def speed():
    rows = cohort("plasma", 1000, NEW, 2027)
    zones = tc.cutoffs_empirical(rows, "marker", "disease", by="site")
    making, baseline = common.timed(lambda: tc.baseline(zones))
    watching = common.timed(lambda: tc.monitor(zones, baseline))[0]
    adjusting = common.timed(lambda: tc.adjust(rows, "marker", "disease", CONFOUNDERS, by="site"))[0]
    print(f"1,000 groups of {NEW} rows: baseline {making:.1f} s, monitor {watching:.1f} s, adjust {adjusting:.1f} s")


if __name__ == "__main__":
    if sys.argv[1:] == ["speed"]:
        speed()
    else:
        accuracy(runs := int(sys.argv[1]) if sys.argv[1:] else 400)
        misfits(runs)
