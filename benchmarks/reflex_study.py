"""What a pathway of two tests delivers in the population, once everyone in its gray zone gets the second test.

    python benchmarks/reflex_study.py [studies]

Each study is one group of a grouped call, with a prevalence of 30%. The tests separate the classes by 1.9 and 2.4 SD.
"""

import sys
from dataclasses import dataclass

import common  # noqa: F401
import numpy as np
import polars as pl
from scipy import stats
from scipy.special import expit, ndtr

import twocutoff_polars as tc

SEPARATION = np.array([[1.9], [2.4]])
_GRID = np.linspace(-6, 6, 2001)
_GAMMA = [stats.gamma(shape, scale=scale).ppf(ndtr(_GRID)) for shape, scale in ((2, 1), (4, 1.6), (6, 1.4))]


@dataclass(frozen=True)
class Design:
    rows: int = 400
    correlation: float = 0.3
    shape: str = "normal"  # or "skewed", where the second test falls with disease, or "rounded"
    measured: tuple[float, float] | None = None  # the first results between which the second test was done
    sampling: str | None = None  # "weights", "verification" or "visits"

    def tests(self, ill, rng):
        scores = rng.multivariate_normal([0, 0], [[1, self.correlation], [self.correlation, 1]], len(ill)).T
        if self.shape == "skewed":
            first, second = (
                np.where(ill, np.interp(own, _GRID, cases), np.interp(own, _GRID, _GAMMA[0]))
                for own, cases in zip(scores, _GAMMA[1:], strict=True)
            )
            return first, 20 / (1 + second)
        values = scores + SEPARATION * ill
        return (5 * values).round() / 5 if self.shape == "rounded" else values

    def studies(self, count, rng):
        """A frame, and the roles that it needs."""
        size = count * self.rows * (2 if self.sampling in ("weights", "verification") else 1)
        ill = rng.random(size) < 0.3
        first, second = self.tests(ill, rng)
        rows = pl.DataFrame({"study": np.arange(size) * count // size, "first": first, "second": second, "ill": ill})
        if self.measured:
            rows = rows.with_columns(pl.when(pl.col("first").is_between(*self.measured)).then("second"))
        chance = 0.2 + 0.75 * expit(first + second - 2)
        drawn = pl.Series(rng.random(size) < chance)
        if self.sampling == "weights":
            return rows.with_columns(w=1 / chance).filter(drawn), {"weights": "w"}
        if self.sampling == "verification":
            return rows.with_columns(pl.when(drawn).then("ill")), {"verification": "correct"}
        if self.sampling == "visits":
            return pl.concat([rows.with_row_index("person")] * 2), {"subject": "person"}
        return rows, {}


def delivered(design, count, seed=0, people=40_000):
    """Means over studies: sensitivity, specificity, the share sent on, the share left gray, and that with one test.

    Last comes the share of studies whose cutoffs are flagged.
    """
    rng = np.random.default_rng(seed)
    rows, roles = design.studies(count, rng)
    table = tc.cutoffs(tc.cutoffs_reflex(rows, "first", "second", "ill", by="study", **roles))
    alone = tc.cutoffs(tc.cutoffs_empirical(rows, "first", "ill", by="study", **roles))
    stages = (table.filter(reflex_stage=1), table.filter(reflex_stage=2), alone)
    ill = np.arange(people) < 0.3 * people
    found = []
    for place, cutoffs in enumerate(zip(*(own["c_L", "c_H", "direction"].rows() for own in stages), strict=True)):
        if place % 20 == 0:
            first, second = design.tests(ill, rng)
        one, two, single = map(_side, (first, second, first), cutoffs, strict=True)
        final = np.where(one == 0, two, one)
        gray = [(own == 0).mean() for own in (one, final, single)]
        found.append([(final[ill] >= 0).mean(), (final[~ill] <= 0).mean(), *gray])
    flagged = stages[0]["flags"].str.contains("second_unreachable|second_extrapolated|small_sample")
    return *np.mean(found, axis=0), flagged.mean()


def _side(values, cutoffs):
    low, high, direction = cutoffs
    return ((values > high).astype(int) - (values < low)) * (1 if direction == "higher" else -1)


DESIGNS = {
    **{f"{rows:,} people": {"rows": rows} for rows in (100, 200, 400, 2000)},
    "Skewed, and the second falls": {"shape": "skewed"},
    "Rounded to 0.2 SD": {"shape": "rounded"},
    "Second test in the 99% gray zone only": {"measured": (-0.43, 2.33)},
    "In the 95% gray zone only": {"measured": (0.26, 1.64)},
    "Only above the first test's 95% rule-out cutoff": {"measured": (0.26, 99)},
    "Only in the upper half of the gray zone": {"measured": (0.95, 99)},
    "Sampled by both tests, with `weights=`": {"sampling": "weights"},
    'Verified by both tests, with `"correct"`': {"sampling": "verification"},
    "Two equal visits, with `subject=`": {"sampling": "visits"},
}


def main(count=1000):
    print("| Design | Sensitivity | Specificity | Need the second, % | Left gray, % | With one test, % | Flagged, % |")
    print("|---" * 7 + "|")
    for name, options in DESIGNS.items():
        both = np.array([delivered(Design(correlation=own, **options), count) for own in (0.3, 0.6)]).T
        cells = [f"{a:.3f}, {b:.3f}" for a, b in both[:2]] + [f"{100 * a:.0f}, {100 * b:.0f}" for a, b in both[2:]]
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
