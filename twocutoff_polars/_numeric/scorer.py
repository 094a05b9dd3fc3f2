"""One group's fitted model, which scores rows that it was not trained on."""

from dataclasses import dataclass, replace

import numpy as np

from twocutoff_polars._numeric.backend import Array, Backend, expit
from twocutoff_polars._numeric.forest import Forest
from twocutoff_polars._numeric.logistic import Start
from twocutoff_polars._numeric.mixture import Mixture
from twocutoff_polars._numeric.sample import Sample

_AT_ONCE = 1 << 20  # rows, to bound the memory of a prediction


@dataclass(frozen=True)
class Scorer:
    """Everything here takes a marker that is already turned to rise with disease."""

    mixture: Mixture
    levels: tuple[Array | None, ...]  # for each categorical confounder, the codes that the group had
    start: Start | float  # the robust recipe's regressions, or the original recipe's intercept
    forest: Forest

    def score(self, sample: Sample, backend: Backend) -> tuple[Array, Array]:
        """`p_disease` and `adjusted_risk`."""
        p_disease = posterior(self.mixture, sample.marker, backend)
        return p_disease, self.risk(sample, p_disease, backend)

    def risk(self, sample: Sample, p_disease: Array, backend: Backend) -> Array:
        sample, risk = sample.recoded(self.levels), backend.xp.empty(len(sample))
        for first in range(0, len(sample), _AT_ONCE):
            rows = slice(first, first + _AT_ONCE)
            risk[rows] = expit(self.margin(sample.take(rows), p_disease[rows], backend))
        return risk

    def margin(self, sample: Sample, p_disease: Array, backend: Backend) -> Array:
        start = self.start
        margin = start.mean_margin(sample, backend) if isinstance(start, Start) else backend.xp.full(len(sample), start)
        if self.forest.rounds:
            models = len(start.coefficients) if isinstance(start, Start) else 1
            margin += self.forest.total_margin(features(start, sample, p_disease, backend)) / models
        return margin

    def crossing(self, profiles: Sample, threshold: float, backend: Backend) -> tuple[Array, Array]:
        """For each row's confounders, the adjacent marker values between which risk reaches `threshold`.

        Both are minus infinity where risk is never below it, and plus infinity where it always is.
        """

        def reached(place: Array) -> Array:
            return self.score(replace(profiles, marker=_double(place)), backend)[1] >= threshold

        edge = np.full(len(profiles), 1e150).view(np.int64)
        below, above = -edge, edge
        always, never = reached(below), ~reached(above)
        while (below + 1 < above).any():
            middle = (below >> 1) + (above >> 1) + (below & above & 1)
            high = reached(middle)
            below, above = np.where(high, below, middle), np.where(high, middle, above)
        last, first = (np.select([always, never], [-np.inf, np.inf], _double(place)) for place in (below, above))
        return last, first


def _double(place: Array) -> Array:
    """The double at a signed place in the ordered list of all doubles."""
    return np.sign(place) * np.abs(place).view(np.float64)


def posterior(mixture: Mixture, marker: Array, backend: Backend) -> Array:
    p_disease = backend.xp.empty(len(marker))

    def fill(rows: slice) -> None:
        p_disease[rows] = expit(mixture.held_log_odds(marker[rows]))

    backend.blocks(fill, len(marker))
    return p_disease


def features(start: Start | float, sample: Sample, p_disease: Array, backend: Backend) -> Array:
    """What the trees see: the posterior, the marker (in the robust recipe), and the confounders."""
    xp = backend.xp
    width = 1 + isinstance(start, Start) + len(sample.confounders)
    matrix = xp.empty((len(sample), width), np.float32)

    def fill(rows: slice) -> None:
        columns = [p_disease[rows]]
        if isinstance(start, Start):
            # Without its unit, the marker rounds to the same float32 whatever that unit was.
            low, high = start.design.knots[[0, -1]].tolist()
            columns.append(xp.clip((sample.marker[rows] - low) / (high - low), -1e30, 1e30))
        for index, column in enumerate([*columns, *(confounder[rows] for confounder in sample.confounders)]):
            matrix[rows, index] = column

    backend.blocks(fill, len(sample))
    return matrix
