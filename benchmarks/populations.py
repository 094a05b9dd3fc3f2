"""Two known populations for the designs of defaults_study.py, whose classes lie about two SDs apart."""

from dataclasses import dataclass

import numpy as np
import polars as pl
from scipy import stats


@dataclass(frozen=True)
class Population:
    name: str
    controls: object  # frozen SciPy distributions of the marker
    cases: object

    def markers(self, ill, rng):
        return self.at(ill, rng.random(len(ill)))

    def at(self, ill, shares):
        """The values that have these shares of their class below them."""
        return np.where(ill, self.cases.ppf(shares), self.controls.ppf(shares))

    def studies(self, count, rows, prevalence=0.3, seed=0):
        """A frame with `study`, the marker `x` and the outcome `ill`."""
        rng = np.random.default_rng(seed)
        ill = rng.random(count * rows) < prevalence
        return pl.DataFrame({"study": np.arange(count).repeat(rows), "x": self.markers(ill, rng), "ill": ill})

    def ppv(self, cutoffs, prevalence):
        hits, alarms = prevalence * self.cases.sf(cutoffs), (1 - prevalence) * self.controls.sf(cutoffs)
        return hits / (hits + alarms)


NORMAL = Population("normal", stats.norm(6), stats.norm(8))
SKEWED = Population("skewed", stats.gamma(2), stats.gamma(4, scale=1.6))
POPULATIONS = NORMAL, SKEWED
