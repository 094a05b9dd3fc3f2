"""How often the comparisons reject a true null, and how often the intervals of calibration and of one cutoff cover.

python benchmarks/comparison_study.py [groups | rules | calibration | single] [studies]

Each simulated study is one group of a frame, so that one call analyses them all.
"""

import sys
import warnings
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np
import polars as pl

import twocutoff_polars as tc

PREVALENCE, SHIFT = 0.35, 2.0  # the marker is standard normal among controls, and so much higher among cases
LOW, HIGH = SHIFT - 1.645, 1.645  # the true cutoffs for 95%


@dataclass(frozen=True)
class Design:
    people: int = 400
    visits: int = 1  # the most that a person has
    weights: bool = False
    verification: bool = False

    @property
    def roles(self):
        return {
            "outcome": "ill",
            "by": "study",
            "subject": "id" if self.visits > 1 else None,
            "weights": "weight" if self.weights else None,
            "verification": "correct" if self.verification else None,
        }


DESIGNS = {
    "200 people": Design(200),
    "1,000 people": Design(1000),
    "400 people, 1 to 4 visits": Design(visits=4),
    "400 people, weights": Design(weights=True),
    "400 people, visits and weights": Design(visits=4, weights=True),
    "800 people, half verified": Design(800, verification=True),
}


def simulate(design, studies, seed=0):
    """Two equally good markers, `x` and `twin`, and the true `risk` given `x`.

    Visits correlate at 0.7. Under weights, people with low values are drawn a quarter as often. Under verification,
    they are verified a third as often.
    """
    rng, count = np.random.default_rng(seed), studies * design.people * (2 if design.weights else 1)
    ill, own = rng.random(count) < PREVALENCE, rng.normal(size=(2, count))
    own[1] = 0.6 * own[0] + 0.8 * own[1]
    low = own[0] + SHIFT * ill < 0.8
    drawn = rng.random(count) < (np.where(low, 0.2, 0.8) if design.weights else 1)
    person = np.repeat(np.arange(count), drawn * rng.integers(1, design.visits + 1, count))
    lasting = 0.7 if design.visits > 1 else 1
    x, twin = (
        SHIFT * ill[person] + lasting**0.5 * own[:, person] + rng.normal(0, (1 - lasting) ** 0.5, (2, len(person)))
    )
    verified = rng.random(len(person)) < (0.25 + 0.5 / (1 + np.exp(3 * (0.8 - x))) if design.verification else 1)
    columns = {
        "study": person % studies,
        "id": person,
        "ill": pl.Series(ill[person]).set(pl.Series(~verified), None),
        "weight": np.where(low, 4.0, 1.0)[person],
        "x": x,
        "twin": twin,
        "risk": 1 / (1 + (1 - PREVALENCE) / PREVALENCE * np.exp(SHIFT**2 / 2 - SHIFT * x)),
        "half": (rng.random(count) < 0.5)[person],
        "fifth": (rng.random(count) < 0.2)[person],
        "half_of_visits": rng.random(len(person)) < 0.5,
    }
    return pl.DataFrame(columns).sort("study", maintain_order=True)


def rejections(found):
    """For each metric, the share of studies with a p-value under 0.05."""
    return dict(found.group_by("metric", maintain_order=True).agg((pl.col("p_value") < 0.05).mean()).rows())


def size_of_groups(design, studies, column="half"):
    return rejections(tc.compare_groups(tc.classify(simulate(design, studies), "x", LOW, HIGH, **design.roles), column))


def size_of_rules(design, studies):
    rows = simulate(design, studies)
    first = tc.classify(rows, "x", LOW, HIGH, **design.roles)
    return rejections(tc.compare_rules(first, tc.classify(first, "twin", LOW, HIGH)))


def coverage(found, truth):
    """For each metric, the share of studies whose interval holds the true value. No interval is a miss."""
    holds = pl.col("metric").replace_strict(truth, return_dtype=pl.Float64).is_between("lower", "upper")
    return dict(found.group_by("metric", maintain_order=True).agg(holds=holds.fill_null(False).mean()).rows())


def coverage_of_calibration(design, studies, slope=1.0, shift=0.0):
    """The stated risk has the log odds of the true one, divided by `slope`, plus `shift`."""
    stated = 1 / (1 + (-(pl.col("risk") / (1 - pl.col("risk"))).log() / slope - shift).exp())
    everyone = simulate(Design(2_000_000), 1, seed=1).with_columns(risk=stated)
    truth = dict(tc.calibration(everyone, risk="risk", outcome="ill")["metric", "estimate"].rows())
    if (slope, shift) == (1, 0):
        truth |= {"intercept": 0.0, "slope": 1.0, "observed_expected": 1.0, "ici": 0.0}
    rows = simulate(design, studies).with_columns(risk=stated)
    return coverage(tc.calibration(rows, biomarker="x", risk="risk", **design.roles), truth)


def coverage_of_single(design, studies):
    rows, tail, shares = simulate(design, studies), NormalDist().inv_cdf(0.9), {}
    for target, truth in (("sens_target", SHIFT - tail), ("spec_target", tail)):
        found = tc.intervals(tc.cutoffs_single(rows, "x", **{target: 0.9}, **design.roles)).filter(metric="c_L")
        shares[target] = coverage(found, {"c_L": truth})["c_L"]
    return shares


PARTS = {
    "groups": {
        "equal levels": size_of_groups,
        "one in five": lambda design, studies: size_of_groups(design, studies, "fifth"),
        "people in both": lambda design, studies: size_of_groups(design, studies, "half_of_visits"),
    },
    "rules": {"two markers": size_of_rules},
    "calibration": {
        "true risk": coverage_of_calibration,
        "slightly off": lambda design, studies: coverage_of_calibration(design, studies, 0.9, 0.1),
        "far off": lambda design, studies: coverage_of_calibration(design, studies, 0.6, 0.8),
    },
    "single": {"at 90%": coverage_of_single},
}


def main():
    warnings.simplefilter("ignore", tc.TwoCutoffWarning)
    studies = int(sys.argv[2]) if len(sys.argv) > 2 else 1000
    for part in sys.argv[1:2] or PARTS:
        rows = [
            {"design": name, "case": case} | {metric: 100 * share for metric, share in run(design, studies).items()}
            for case, run in PARTS[part].items()
            for name, design in DESIGNS.items()
            if case != "people in both" or design.visits > 1
        ]
        print(f"\n{part}: percent of {studies:,} studies")
        tc.show(pl.DataFrame(rows), digits=2, width=200)


if __name__ == "__main__":
    main()
