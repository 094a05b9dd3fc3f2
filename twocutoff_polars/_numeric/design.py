"""The terms of the logistic start: three scales of the marker, and confounders' lines, bends, dummies and products."""

from dataclasses import dataclass, field, replace
from functools import cache
from itertools import pairwise
from statistics import NormalDist

import numpy as np

from twocutoff_polars._numeric.backend import Array, module_of, thinned, to_host
from twocutoff_polars._numeric.bins import distinct
from twocutoff_polars._numeric.sample import Sample

SCALES = slice(1, 4)  # the rows of the raw, log and normal-score marker; row 0 is the intercept
_MARKER_TAIL = 0.005
_CONFOUNDER_TAIL = 0.01
_MOST_DUMMIES = 20  # rarer levels are left to the trees
_LOOK = 1 << 15  # quantiles are read from at most this many evenly spaced rows


@dataclass(frozen=True)
class Design:
    """All folds share it. Only `pairs` depends on the outcome, so a fold uses only those that it chose itself."""

    knots: Array  # quantiles of the marker; the outer two winsorise it
    scores: Array  # their normal scores
    ramps: Array  # rows of (confounder, from, to, median): the confounder clipped to that range
    dummies: Array  # rows of (confounder, code), where the code -1 stands for "missing"
    families: Array  # for each confounder term, a number that it shares with the terms that shrink with it
    # Rows of (term, term, centre, centre): the product of two confounder terms, each less its centre.
    pairs: Array = field(default_factory=lambda: np.empty((0, 4)))

    @property
    def size(self) -> int:
        return SCALES.stop + len(self.families)

    @property
    def bends(self) -> Array:
        """Which confounder terms change a slope. A confounder's families are its line, its bends and its dummies."""
        return self.families % 3 == 1

    def with_pairs(self, pairs: Array) -> "Design":
        """Each product is a family of its own."""
        families = 3 * (self.families.max() + 1 + np.arange(len(pairs)))
        return replace(self, pairs=pairs, families=np.concatenate([self.families, families]))

    def matrix(self, sample: Sample) -> Array:
        """One row per term, one column per row of `sample`. Each term spans about four units."""
        xp = module_of(sample.marker)
        low, high = float(self.knots[0]), float(self.knots[-1])
        terms = xp.empty((self.size, len(sample)))
        terms[0] = 1
        clipped = xp.clip(sample.marker, low, high)
        middle = float(self.knots[len(self.knots) // 2])
        terms[1] = (clipped - middle) * (5 / (high - low))
        terms[2] = xp.log(clipped / middle) * float(5 / np.log(high / low)) if low * high > 0 else 0
        terms[3] = xp.interp(clipped, xp.asarray(self.knots), xp.asarray(self.scores))
        if not len(self.families):
            return terms
        columns = xp.stack(sample.confounders)
        own = terms[SCALES.stop :]
        ramps, dummies = own[: len(self.ramps)], own[len(self.ramps) :][: len(self.dummies)]
        source, start, end, median = xp.asarray(self.ramps.T[:, :, None])
        xp.minimum(xp.maximum(columns[source[:, 0].astype(np.intp)], start), end, out=ramps)
        ramps -= median
        ramps *= 4 / (end - start)
        xp.copyto(ramps, 0.0, where=xp.isnan(ramps))
        if len(self.dummies):
            source, code = xp.asarray(self.dummies.T[:, :, None])
            values = columns[source[:, 0].astype(np.intp)]
            dummies[...] = 2 * xp.where(code < 0, xp.isnan(values), values == code)
        for place, (first, second, *centres) in enumerate(self.pairs.tolist(), len(own) - len(self.pairs)):
            xp.multiply(own[int(first)] - centres[0], own[int(second)] - centres[1], out=own[place])
        return terms


def plan_design(sample: Sample) -> Design:
    """Choose the terms for a sample that is sorted by its marker."""
    ramps: list[tuple[float, ...]] = []
    dummies: list[tuple[float, ...]] = []
    ramp_families: list[int] = []
    dummy_families: list[int] = []
    for index, (column, categorical) in enumerate(zip(sample.confounders, sample.categorical, strict=True)):
        values = np.sort(thinned(column, _LOOK)).astype(float)
        present = values[: np.searchsorted(values, np.nan)]
        codes = [-1] if 0 < len(present) < len(values) else []
        if categorical:
            codes += _common_levels(present)
        elif len(present) and present[0] < present[-1]:
            ranges = _ranges(present, pieces=3 if len(sample) < 5000 else 5)
            ramps += [(index, a, b, min(max(present[len(present) // 2], a), b)) for a, b in ranges]
            ramp_families += [3 * index] + [3 * index + 1] * (len(ranges) - 1)
        dummies += [(index, code) for code in codes]
        dummy_families += [3 * index + 2] * len(codes)
    return Design(
        *_marker_knots(sample.marker),
        np.array(ramps, float).reshape(-1, 4),
        np.array(dummies, float).reshape(-1, 2),
        np.array(ramp_families + dummy_families, np.intp),
    )


@cache
def _normal_grid(count: int) -> tuple[Array, Array]:
    edge = NormalDist().inv_cdf(_MARKER_TAIL)
    scores = np.linspace(edge, -edge, count)
    return scores, np.array([NormalDist().cdf(score) for score in scores])


def _marker_knots(marker: Array) -> tuple[Array, Array]:
    n = len(marker)
    scores, shares = _normal_grid(min(25, max(3, n // 10)))
    ranks = np.rint(shares * (n - 1)).clip(1, n - 2)
    values = to_host(marker[module_of(marker).asarray(np.concatenate([[0], ranks, [n - 1]]).astype(np.intp))])
    if values[1] == values[-2]:
        return values[[0, -1]], np.array([-2.0, 2.0])
    knots = distinct(values[1:-1])
    tie = knots.searchsorted(values[1:-1])
    return knots, np.bincount(tie, scores) / np.bincount(tie)


def _ranges(ascending: Array, pieces: int) -> list[tuple[float, float]]:
    """The winsorised range, followed, if the values are many, by the pieces on which the slope may differ."""
    n = len(ascending)
    tail = min(max(1, int(_CONFOUNDER_TAIL * n)), (n - 1) // 2)
    low, high = ascending[tail], ascending[n - 1 - tail]
    if low == high:
        return [(ascending[0], ascending[-1])]
    if np.count_nonzero(ascending[1:] > ascending[:-1]) < 8:
        return [(low, high)]
    edges = sorted({low, high, *(ascending[n * piece // pieces] for piece in range(1, pieces))})
    return [(low, high), *(pairwise(edges) if len(edges) > 2 else ())]


def _common_levels(codes: Array) -> list[int]:
    counts = np.bincount(codes.astype(np.intp))
    common = [int(code) for code in np.argsort(-counts, kind="stable")[:_MOST_DUMMIES] if counts[code]]
    return common if len(common) > 2 else common[1:]
