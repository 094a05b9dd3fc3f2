"""One group's fitted model, which scores rows that it was not trained on."""

from dataclasses import dataclass, replace

import numpy as np

from twocutoff_polars._pooling.alignment import Alignment
from twocutoff_polars._risk.boosting import Forest
from twocutoff_polars._risk.link import PLAIN_LINK, Link
from twocutoff_polars._risk.mixture import Mixture
from twocutoff_polars._runtime.arrays import Floats, Integers, Mask, expit
from twocutoff_polars._runtime.device import Processor
from twocutoff_polars._stats.base_margin import BaseMargin
from twocutoff_polars._stats.sample import Sample

_AT_ONCE = 1 << 20  # rows, to bound the memory of a prediction


@dataclass(frozen=True)
class Scorer:
    """Everything here takes a marker that is already turned to rise with disease."""

    mixture: Mixture
    levels: tuple[Floats | None, ...]  # for each categorical confounder, the codes that the group had
    base_margin: BaseMargin
    forest: Forest
    ranges: tuple[tuple[float, float] | None, ...]  # for each numeric confounder, the values that the group had
    marginals: tuple[Floats, ...] = ()  # quantiles of the marker and of each confounder, as the model sees them
    alignment: Alignment | None = None  # from the site's marker to that of a model that sites share
    spread: float = 0  # for a site that the model has not seen, the SD of the sites' log odds
    link: Link = PLAIN_LINK

    @property
    def components(self) -> tuple[Floats, Floats, Floats]:
        """The mixture's weights, centres and spreads, in the group's own units."""
        mixture = self.mixture
        if self.alignment is None:
            return mixture.weights, mixture.means, mixture.sds
        low, middle, high = (self.alignment.back(mixture.means + reach * mixture.sds) for reach in (-1, 0, 1))
        return mixture.weights, middle, (high - low) / 2

    def is_outside(self, sample: Sample) -> Mask:
        """Which rows have a confounder beyond the group's values, or a category that the group lacked."""
        outside = np.zeros(len(sample), bool)
        for column, ends, codes in zip(sample.confounders, self.ranges, self.levels, strict=True):
            if ends is not None:
                outside |= (column < ends[0]) | (column > ends[1])
            if codes is not None:
                outside |= ~np.isin(column, codes) & ~np.isnan(column)
        return outside

    def aligned(self, sample: Sample) -> Sample:
        return sample if self.alignment is None else replace(sample, marker=self.alignment.forth(sample.marker))

    def score(self, sample: Sample, processor: Processor) -> tuple[Floats, Floats]:
        """`p_disease` and `adjusted_risk`."""
        sample = self.aligned(sample)
        p_disease = posterior(self.mixture, sample.marker, processor)
        return p_disease, self.risk(sample, p_disease, processor)

    def risk(self, sample: Sample, p_disease: Floats, processor: Processor) -> Floats:
        sample, risk = sample.recoded(self.levels), processor.empty(len(sample))
        for first in range(0, len(sample), _AT_ONCE):
            rows = slice(first, first + _AT_ONCE)
            margin = self.margin(sample.take(rows), p_disease[rows], processor)
            risk[rows] = sum(weight * self.link.risk(margin + shift) for shift, weight in self.site_shifts)
        return risk

    def log_odds(self, margin: Floats) -> Floats:
        """Those of the risk at this margin."""
        if self.link.is_plain and not self.spread:
            return margin
        ill, well = (
            sum(weight * share(margin + shift) for shift, weight in self.site_shifts)
            for share in (self.link.risk, self.link.complement)
        )
        return np.asarray(np.log(ill / well))

    @property
    def site_shifts(self) -> list[tuple[float, float]]:
        """Shifts of the log odds that stand for the sites, with their weights, by Gauss–Hermite quadrature."""
        if not self.spread:
            return [(0.0, 1.0)]
        nodes, weights = np.polynomial.hermite_e.hermegauss(7)
        return list(zip((self.spread * nodes).tolist(), (weights / weights.sum()).tolist(), strict=True))

    def margin(self, sample: Sample, p_disease: Floats, processor: Processor) -> Floats:
        margin = self.base_margin.mean_margin(sample, processor)
        if self.forest.rounds:
            seen = features(self.base_margin, sample, p_disease, processor)
            margin += self.forest.total_margin(seen) / self.base_margin.models
        return margin

    def crossing(self, profiles: Sample, threshold: float, processor: Processor) -> tuple[Floats, Floats]:
        """For each row's confounders, the adjacent marker values between which risk reaches `threshold`.

        Both are minus infinity where risk is never below it, and plus infinity where it always is.
        """

        def reached(place: Integers) -> Mask:
            return self.score(replace(profiles, marker=_double(place)), processor)[1] >= threshold

        edge = np.full(len(profiles), 1e150).view(np.int64)
        below, above = -edge, edge
        always, never = reached(below), ~reached(above)
        while (below + 1 < above).any():
            middle = (below >> 1) + (above >> 1) + (below & above & 1)
            high = reached(middle)
            below, above = np.where(high, below, middle), np.where(high, middle, above)
        last, first = (np.select([always, never], [-np.inf, np.inf], _double(place)) for place in (below, above))
        return last, first


def posterior(mixture: Mixture, marker: Floats, processor: Processor) -> Floats:
    p_disease = processor.empty(len(marker))

    def fill(rows: slice) -> None:
        p_disease[rows] = expit(mixture.held_log_odds(marker[rows]))

    processor.blocks(fill, len(marker))
    return p_disease


def features(base_margin: BaseMargin, sample: Sample, p_disease: Floats, processor: Processor) -> Floats:
    """What the trees see: the posterior, what the base margin shows of the marker, and the confounders."""
    width = 1 + len(base_margin.marker_features(sample.marker[:1])) + len(sample.confounders)
    matrix = processor.empty((len(sample), width), np.float32)

    def fill(rows: slice) -> None:
        block = sample.take(rows)
        columns = [p_disease[rows], *base_margin.marker_features(block.marker), *block.confounders]
        for index, column in enumerate(columns):
            matrix[rows, index] = column

    processor.blocks(fill, len(sample))
    return matrix


def _double(place: Integers) -> Floats:
    """The double at a signed place in the ordered list of all doubles."""
    return np.sign(place) * np.abs(place).view(np.float64)
