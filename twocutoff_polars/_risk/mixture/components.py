"""Stage 1: a Gaussian mixture of a marker that rises with disease, and its posterior."""

from dataclasses import dataclass, replace

import numpy as np

from twocutoff_polars._runtime.arrays import Array, module_of


@dataclass(frozen=True)
class Mixture:
    """Components by ascending mean; the last is the disease component."""

    weights: Array
    means: Array
    sds: Array
    loglik: float = 0.0
    iterations: int = 0
    reliable: bool = True
    low: float = -np.inf  # the posterior is held flat below this marker value
    high: float = np.inf  # and above this one

    def densities(self, marker: Array) -> Array:
        """A row for each component: its density, times its weight."""
        weights, means, sds = self.weights[:, None], self.means[:, None], self.sds[:, None]
        return weights / (sds * np.sqrt(2 * np.pi)) * np.exp(-0.5 * ((marker - means) / sds) ** 2)

    def log_odds(self, marker: Array) -> Array:
        xp = module_of(marker)
        terms = [
            float(np.log(weight / sd)) - 0.5 * ((marker - float(mean)) / float(sd)) ** 2
            for weight, mean, sd in zip(self.weights, self.means, self.sds, strict=True)
        ]
        others = terms[0]
        for term in terms[1:-1]:
            others = xp.logaddexp(others, term)
        return terms[-1] - others

    def held_log_odds(self, marker: Array) -> Array:
        # A million SDs away the posterior is 0 or 1, and further out the squares would lose their difference.
        reach = 1e6 * float(self.sds.max())
        low, high = max(self.low, self.means[0] - reach), min(self.high, self.means[-1] + reach)
        return self.log_odds(module_of(marker).clip(marker, float(low), float(high)))

    def flattened(self) -> "Mixture":
        """The same mixture, with its posterior held flat past the turning points on either side."""
        precision = self.sds**-2.0
        curvature = precision[:-1] - precision[-1]
        with np.errstate(divide="ignore", invalid="ignore"):
            turns = ((self.means * precision)[:-1] - self.means[-1] * precision[-1]) / curvature
        low = turns[curvature > 0].max(initial=-np.inf)
        high = turns[curvature < 0].min(initial=np.inf)
        return replace(self, low=self._turning_point(low, -1), high=self._turning_point(high, 1))

    def _turning_point(self, nearest: float, side: int) -> float:
        """The odds against all other components cannot turn before those against one do, at `nearest`."""
        if len(self.means) == 2 or np.isinf(nearest):
            return float(nearest)
        grid = nearest + side * np.linspace(0, np.ptp(self.means) + 10 * self.sds.max(), 20_001)
        turned = np.flatnonzero(side * np.diff(self.log_odds(grid)) < 0)
        return float(grid[max(turned[0] - 1, 0)] if len(turned) else grid[-1])
