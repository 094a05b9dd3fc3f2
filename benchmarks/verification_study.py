"""What cutoffs deliver when the marker decides who gets an outcome, and how often the default stops.

    python benchmarks/verification_study.py

Each study is one group of a grouped call, drawn from the `plasma` cohort.
"""

import common  # noqa: F401
import numpy as np
import polars as pl
from cohorts import CONFOUNDERS, cohort
from scipy.special import expit

import twocutoff_polars as tc


def studies_of(rows, studies, pattern, seed=1):
    """`outcome` is what the registry knows. The clinic verifies 10% of Negative, 90% of gray and 30% of Positive."""
    frame = cohort("plasma", 1, rows * studies, seed).with_columns(study=pl.int_range(pl.len()) // rows)
    zone = tc.cutoffs_empirical(frame, "marker", "disease")["zone"].to_physical().to_numpy()
    level, age = np.log(frame["marker"].to_numpy()), frame["c1"].to_numpy()
    chance = {
        "rising": 0.05 + 0.9 * expit(-0.6 + 1.5 * (level - level.mean()) - 0.04 * (age - 72)),
        "clinic": np.array([0.1, 0.9, 0.3])[zone],
        "random": 0.5,
    }
    verified = np.random.default_rng([seed, 2]).random(frame.height) < chance[pattern]
    return frame.with_columns(outcome=pl.when(pl.Series(verified)).then("disease"))


def delivered(zones):
    """The mean rule-out sensitivity and rule-in specificity in the population, and the error of the gray share."""
    found = tc.evaluate(zones).drop_nulls("c_L")
    everyone = tc.evaluate(zones, outcome="disease", verification="ignore").drop_nulls("c_L")
    population = cohort("plasma", 1, 1_000_000, 0)
    controls, cases = (population.filter(disease=label)["marker"].sort() for label in (0, 1))
    sensitivity = 1 - cases.search_sorted(found["c_L"]).mean() / len(cases)
    specificity = controls.search_sorted(found["c_H"]).mean() / len(controls)
    return found.height, sensitivity, specificity, (found["pct_indeterminate"] - everyone["pct_indeterminate"]).mean()


def stops(frame):
    try:
        tc.cutoffs_empirical(frame, "marker", "outcome")
    except tc.DataError:
        return True
    return False


def main():
    print("pattern rows verification | studies with cutoffs, sensitivity, specificity, error of the gray share")
    for pattern in ("rising", "clinic"):
        for rows in (600, 3000):
            frame = studies_of(rows, 400, pattern)
            for choice in ("ignore", "correct"):
                adjusted = tc.adjust(frame, "marker", "outcome", CONFOUNDERS, by="study", verification=choice)
                print(pattern, rows, choice, *(f"{v:.3f}" for v in delivered(tc.cutoffs_empirical(adjusted))))
            print(pattern, rows, "default stops in", np.mean([stops(one) for one in frame.partition_by("study")]))
    for rows in (60, 200, 600, 3000, 30_000):
        frame = studies_of(rows, studies := min(4000, 10_000_000 // rows), "random")
        print("random", rows, "default stops in", sum(map(stops, frame.partition_by("study"))), "of", studies)


if __name__ == "__main__":
    main()
