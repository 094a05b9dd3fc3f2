"""Partial pooling of each site's cases and controls. Any rule can read cutoffs from the result.

A class takes its mean and spread from `shrink`, and its shape from the residuals of all sites. The site's own rows are
mixed in as far as sites differ in shape, so a large site limits at its own cutoffs. A few rows cannot show that a
site's cases are as severe as the others', so the pooled classes never lie further apart than the site's own suggest.
Variances of a shape are those of the share of the class below a cutoff, over p(1 - p), so a site's own n rows have 1/n.

The constants serve benchmarks/sites_study.py: `borrowing` and `shapes` for the shape, `designs` for weights and visits.
benchmarks/designs_sites.py has the sites with milder cases.
"""

import math
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import replace
from statistics import NormalDist

import numpy as np
lazy from scipy.special import ndtr, ndtri

from twocutoff_polars._pooling.shrinkage import Shrunk, shrink
from twocutoff_polars._runtime.arrays import Floats, Integers
from twocutoff_polars._stats.inference import z_score
from twocutoff_polars._stats.ranked import Ranked
from twocutoff_polars._stats.sample import CASE, CONTROL, Sample
from twocutoff_polars._stats.scale import (
    Cells,
    LogOdds,
    choose_scale,
    detection_limits,
    jarque_bera,
    sorted_into,
)
from twocutoff_polars._stats.values import tie_starts

_FEWEST_SITES = 3  # two cannot show how much sites vary, as in a meta-analysis
_FEWEST_PER_CLASS = 5  # over all sites, and for a site to stand on its own: what a fit without pooling needs
_IMPUTATIONS = 3  # rounds of imputing censored values and estimating the moments again

# A shape is a list of 400 quantiles, which lie closest together in the tails.
_EDGES = (1 - np.cos(np.linspace(0, np.pi, 401))) / 2
_MIDDLES, _WIDTHS = (_EDGES[1:] + _EDGES[:-1]) / 2, np.diff(_EDGES)
_NORMAL_SCORES = np.array([NormalDist().inv_cdf(share) for share in _MIDDLES.tolist()])
_HALF_NORMAL_CHI_SQUARED = 5  # Jarque–Bera's 8% point, at which a normal shape and the observed one count alike
_TAILS = (0.05, 0.15)  # at which the sites are compared: where the usual targets put a cutoff
_LEAST_BETWEEN = 1 / 10_000  # so the other sites count for at most that many rows, and a huge site outweighs them
_FEWEST_FOR_A_SHAPE = 10  # the effective size from which a site with another test keeps its own shape


class PooledClasses:
    """The sites of one biomarker. Each sample rises with disease, and has a row with an outcome."""

    def __init__(self, samples: Sequence[Sample], is_risk: bool = False) -> None:
        values, cells, subject, totals = _labelled_rows(samples)
        self._scale = LogOdds(1) if is_risk else choose_scale(values, cells)
        scaled = self._scale.forth(values)
        if subject is not None:
            cells = replace(cells, weight=cells.weight / _design_effect(scaled, cells, subject))
        self._detection_limits = detection_limits(values, cells)
        self._shrunk = shrink(scaled, cells)
        for _ in range(_IMPUTATIONS if np.isfinite(self._detection_limits).any() else 0):
            scaled = _impute_censored(scaled, values, cells, self._detection_limits, self._shrunk)
            self._shrunk = shrink(scaled, cells)
        self._values, self._cells, self._weights = values, cells, _evened_in_ties(values, cells)
        self._unshrunk = cells.mean(cells.winsorised(scaled)).reshape(-1, 2) - self._shrunk.mean
        self._shapes = [_Shape(scaled, cells, self._shrunk, label) for label in (CONTROL, CASE)]
        self._prevalence = _shrunk_prevalence(totals, cells.size.reshape(-1, 2).sum(axis=1))
        ascending = np.sort(values)
        starts = tie_starts(ascending)
        self._recorded, self._tied = ascending[starts], np.diff(starts, append=len(values)) > 1
        self._has_ties = len(starts) < len(values)

    @property
    def p_unlike(self) -> Floats:
        """Each site's probability of being in other units, or of running another test."""
        return self._shrunk.p_unlike

    def classes(self, site: int) -> tuple[Ranked, Ranked]:
        """The cases and the controls."""
        prevalence = self._prevalence[site]
        return self._cautious(site, CASE, prevalence), self._cautious(site, CONTROL, 1 - prevalence)

    def effective_size(self, label: int, target: float) -> Floats:
        """For each site, how many rows of its own would fix the cutoff that keeps `target` of a class as precisely.

        The site may be one with milder cases. So the cutoff has the error of its own rows as far as it rests on them,
        and how far they moved it counts as a bias.
        """
        shape, share = self._shapes[label], _share_below(label, target)
        moved = np.zeros(len(shape.size))
        for site in range(len(moved)):
            cutoff, pooled = _at(self._cautious(site, label, 1), share), self._pooled(site, label)
            moved[site] = np.ptp(pooled.below(np.array([cutoff, _at(pooled, share)])))
        own = _trust(shape.size, share)
        variance = (1 - own) * shape.variance_at(share) + own / shape.size + moved**2 / (share * (1 - share))
        return np.maximum(1 / variance, shape.size)

    def own_effective_size(self, label: int) -> Floats:
        """For each site, the effective sample size of its own rows."""
        return self._shapes[label].size

    def limits(self, label: int, target: float, level: float) -> Floats:
        """For each site, the limits of the cutoff that keeps `target` of a class.

        They reach as far as the site's class, or the common shape, says that the uncertain share does: inward from the
        pooled cutoff, and outward from the cautious one.
        """
        shape, share, normal = self._shapes[label], _share_below(label, target), NormalDist()
        # Few sites leave it uncertain how much they differ, as few rows leave a variance.
        of_one_row = z_score(level) * (1 + 1 / len(shape.size)) * math.sqrt(share * (1 - share))
        inward, outward = np.sqrt([shape.variance_at(share), 1 / self.effective_size(label, target)]) * of_one_row
        score, sign, limits = normal.inv_cdf(share), 1 if label == CASE else -1, np.empty((len(inward), 2))
        for site, sd in enumerate(self._shrunk.sd[:, label].tolist()):
            pooled, cautious, ends = self._pooled(site, label), self._cautious(site, label, 1), []
            for own, reach in ((pooled, sign * inward[site]), (cautious, -sign * outward[site])):
                straight = self._scale.forth(np.array(_at(own, share))) + reach / shape.density(share) * sd
                ends += [_at(own, normal.cdf(score + reach / normal.pdf(score))), float(self._scale.back(straight))]
            limits[site] = min(ends), max(ends)
        return limits

    def _cautious(self, site: int, label: int, total: float) -> Ranked:
        """The pooled class, with each quantile moved towards the other class if the site's own lies nearer to that.

        Where too few of the site's rows lie beyond a quantile to show it, their mean says how far it moves.
        """
        pooled, size = self._pooled(site, label), self._shapes[label].size[site]
        values, weights = pooled.values, pooled.weights
        assert weights is not None
        if self._cells.rows[2 * site + label]:
            shares = np.cumsum(weights) - weights / 2
            by_mean = self._scale.forth(values) + self._unshrunk[site, label] * size / (size + 1)
            by_rank, trust = self._own(site, label, shares), _trust(size, shares)
            own = self._as_recorded(trust * by_rank + (1 - trust) * by_mean, site)
            values = np.minimum(values, own) if label == CASE else np.maximum(values, own)
        order = values.argsort(kind="stable")
        return Ranked(values[order], total * weights[order])

    def _pooled(self, site: int, label: int) -> Ranked:
        shrunk, shape = self._shrunk, self._shapes[label]
        covariance, own_share = shrunk.covariance[site, label], shape.own_share[site]
        # The predictive SD adds the uncertainty of the mean and the SD. Where there are rows, `_cautious` covers that.
        unsure = 0 if own_share else covariance[0, 0] + 2 * covariance[1, 1]
        sd = shrunk.sd[site, label] * math.sqrt(1 + unsure)
        values, weights = shrunk.mean[site, label] + sd * shape.residuals, (1 - own_share) * _WIDTHS
        if own_share:
            values = np.append(values, self._own(site, label, _MIDDLES))
            weights = np.append(weights, own_share * _WIDTHS)
        order = values.argsort(kind="stable")
        return Ranked(self._as_recorded(values[order], site), weights[order])

    def _own(self, site: int, label: int, shares: Floats) -> Floats:
        """The type 6 quantiles of the site's own rows, on the common scale. There must be a row."""
        cells, cell = self._cells, 2 * site + label
        rows = slice(cells.starts[cell], cells.starts[cell] + cells.rows[cell])
        weights = self._weights[rows]
        ranks = np.cumsum(weights) - weights / 2 + 0.5
        quantiles: Floats = np.interp(shares * (cells.size[cell] + 1), ranks, self._scale.forth(self._values[rows]))
        return quantiles

    def _as_recorded(self, scaled: Floats, site: int) -> Floats:
        """As markers: within the assay's limits, and on a value that several rows have, if that is the nearest."""
        recorded = self._recorded
        values: Floats = self._scale.back(scaled).clip(*self._detection_limits[site])
        if not self._has_ties:
            return values
        above = recorded.searchsorted(values).clip(1, len(recorded) - 1)
        nearest: Integers = above - (values - recorded[above - 1] < recorded[above] - values)
        return np.where(self._tied[nearest], recorded[nearest], values)


def pools_among(samples: Sequence[Sample], families: Sequence[Hashable]) -> dict[Hashable, list[int]]:
    """For each family but None that has enough to borrow from: the places of its samples that have an outcome.

    A site with one value stays out, unless another site's values end there too: that is the assay's limit.
    """
    members, ends = defaultdict(list), set()
    for sample, family in zip(samples, families, strict=True):
        if len(sample) and (low := sample.marker.min()) < (high := sample.marker.max()):
            ends |= {(family, low), (family, high)}
    for place, (sample, family) in enumerate(zip(samples, families, strict=True)):
        usable = family is not None and sample.trained.any()
        if usable and (not _is_constant(sample) or (family, sample.marker[0]) in ends):
            members[family].append(place)
    return {family: own for family, own in members.items() if _can_lend([samples[place] for place in own])}


def rests_on_others(site: Sample) -> bool:
    """Whether a site has too few of a class for a result of its own."""
    own = site if site.train is None else site.take(site.train)
    return min(own.people(CASE), own.people(CONTROL)) < _FEWEST_PER_CLASS


def _is_constant(site: Sample) -> bool:
    """Whether a site has one value in too many rows for that to be a coincidence."""
    if len(site) < _FEWEST_PER_CLASS or site.marker[0] != site.marker[-1] or np.ptp(site.marker):
        return False
    return len(site) >= 4 * _FEWEST_PER_CLASS or site.people(CASE) > 1


def _can_lend(sites: Sequence[Sample]) -> bool:
    cases, controls, varies = 0, 0, False
    for site in sites if len(sites) >= _FEWEST_SITES else ():
        own = site.take(site.trained)
        cases, controls = cases + own.people(CASE), controls + own.people(CONTROL)
        varies |= any(len(np.unique(own.marker[own.outcome == label])) > 1 for label in (CASE, CONTROL))
        if varies and min(cases, controls) >= _FEWEST_PER_CLASS:
            return True
    return False


class _Shape:
    """The shape that one class has at all sites, and how far each site's own rows should correct it."""

    def __init__(self, scaled: Floats, cells: Cells, shrunk: Shrunk, label: int) -> None:
        rows = cells.cell % 2 == label
        site, weight = cells.cell[rows] // 2, cells.weight[rows]
        self.size, self._covariance = np.maximum(cells.size[label::2], 1e-9), shrunk.covariance[:, label]
        free = np.maximum(1 - self._covariance[:, 0, 0], 0.1)  # of a row's variance, once its site's mean is fitted
        residuals = (scaled[rows] - shrunk.mean[site, label]) / (shrunk.sd[:, label] * np.sqrt(free))[site]
        order = np.argsort(residuals)
        apart = shrunk.p_other_test**2 * (self.size >= _FEWEST_FOR_A_SHAPE)  # another test need not have the same shape
        counts = (weight * (free * (1.001 - apart))[site])[order]
        self._pooled = float(counts.sum())
        self.residuals = _quantiles(residuals[order], counts)

        shares = np.array([tail if label == CASE else 1 - tail for tail in _TAILS])
        below = np.array([np.bincount(site, weight * (residuals < self._at(p)), len(free)) for p in shares]) / self.size
        # Heavy rows in the tail leave it less sure than the class's effective size says.
        errors = ((residuals < self._at(shares[0])) - shares[0]) ** 2
        design_effect = max(np.average(errors, weights=weight**2) / np.average(errors, weights=weight), 0.5)
        self.size, self._pooled = np.maximum(self.size / design_effect, 1e-9), self._pooled / design_effect
        of_fit, shared = np.array([self._errors(share) for share in shares]).transpose(1, 0, 2)
        noise = np.maximum(1 / self.size + of_fit - 2 * shared, 0.3 / self.size)
        self._between_variance = _between_variance(below, shares[:, None], noise)
        # A site's own rows count as far as is optimal for all sites, or as its test is clearly another.
        between = self._between_variance
        optimal = (between + (of_fit - shared).mean(axis=0)) / (between + noise.mean(axis=0))
        self.own_share = np.maximum(optimal, apart).clip(1e-9, 1 - 1e-9) * (cells.rows[label::2] > 0)

    def density(self, share: float) -> float:
        """At the quantile with this share below it, by a central difference."""
        reach = 0.6 * min(share, 1 - share)
        return float(2 * reach / max(self._at(share + reach) - self._at(share - reach), 0.05))

    def variance_at(self, share: float) -> Floats:
        """For each site, of its cutoff with this share below it."""
        (of_fit, shared), own = self._errors(share), self.own_share
        of_others = of_fit + self._between_variance + 1 / self._pooled
        variance: Floats = (1 - own) ** 2 * of_others + own**2 / self.size + 2 * own * (1 - own) * np.maximum(shared, 0)
        return np.minimum(variance, 1 / self.size)

    def _at(self, share: float) -> float:
        return float(np.interp(share, _MIDDLES, self.residuals))

    def _errors(self, share: float) -> tuple[Floats, Floats]:
        """The variance that a site's mean and spread leave, and its covariance with the site's own share.

        For a normal class the two are equal, since its rows say no more than their moments do.
        """
        along, winsorised = self.density(share) * np.array([1, self._at(share)]), self.residuals.clip(-4, 4)
        moments = np.array([np.ones(len(winsorised)), winsorised, winsorised**2 / 2])
        explained = np.linalg.lstsq((moments * _WIDTHS) @ moments.T, moments @ (_WIDTHS * (share < _MIDDLES)))[0][1:]
        spread = self._covariance @ along / (share * (1 - share))
        return spread @ along, spread @ explained


def _share_below(label: int, target: float) -> float:
    return min(max(1 - target if label == CASE else target, 1e-4), 1 - 1e-4)


def _trust(size: Floats | float, share: Floats | float) -> Floats:
    """How far so many rows show a quantile by themselves: by half, where one of them is expected beyond it."""
    beyond = size * np.minimum(share, 1 - share)
    trust: Floats = beyond**2 / (beyond**2 + 1)
    return trust


def _at(own: Ranked, share: float) -> float:
    return float(own.values[min(own.count_within(np.array([share])).item(), len(own) - 1)])


def _evened_in_ties(values: Floats, cells: Cells) -> Floats:
    """The rows' weights. Tied rows of a cell share theirs, so that their order cannot matter."""
    tie = np.append(0, np.cumsum((np.diff(values) != 0) | (np.diff(cells.cell) != 0)))
    weights: Floats = (np.bincount(tie, cells.weight) / np.bincount(tie))[tie]
    return weights


def _labelled_rows(samples: Sequence[Sample]) -> tuple[Floats, Cells, Integers | None, Floats]:
    """The values in order of site, class and value, with their cells and subjects, and each cell's total weight."""
    pooled = Sample.joined([replace(one, weight=one.label_weight, p_verified=None) for one in samples])
    assert pooled.site is not None
    cell = 2 * pooled.site + pooled.outcome
    rows = np.flatnonzero(pooled.outcome >= 0)
    rows = rows[sorted_into(cell[rows], pooled.marker[rows])]
    pooled, cell = pooled.take(rows), cell[rows]
    totals = np.bincount(cell, pooled.weight, 2 * len(samples)).reshape(-1, 2).astype(float)
    return pooled.marker, Cells.of(cell, 2 * len(samples), pooled.weight), pooled.subject, totals


def _design_effect(scaled: Floats, cells: Cells, subject: Integers) -> Floats:
    """For each row, by how much repeat visits multiply the variance of its cell's mean."""
    _, first, person = np.unique(subject * cells.count + cells.cell, return_index=True, return_inverse=True)
    residuals, shown = cells.standardised(cells.winsorised(scaled))

    def pairs(values: Floats) -> Floats:
        """For each person, the sum of the products of two different visits."""
        return (np.bincount(person, values) ** 2 - np.bincount(person, values**2)).astype(float)

    correlation = pairs(shown * residuals).sum() / pairs(shown).sum() if pairs(shown).sum() > 1e-9 else 1
    companions = np.bincount(cells.cell[first], pairs(cells.weight), cells.count) / np.maximum(cells.size, 1e-9)
    of_cells: Floats = 1 + np.clip(correlation, 0, 1) * companions
    return of_cells[cells.cell]


def _shrunk_prevalence(totals: Floats, sizes: Floats) -> Floats:
    """Under a beta distribution of the sites' prevalences, whose spread is found by the method of moments."""
    own: Floats = totals[:, CASE] / totals.sum(axis=1)
    mean = float(np.average(own, weights=np.sqrt(sizes)))
    spread = np.average((own - mean) ** 2 / (mean * (1 - mean)) - 1 / sizes, weights=np.minimum(sizes, 100) ** 2)
    prior_size = 1 / float(np.clip(spread, 0.002, 0.5)) - 1  # between 1 and 500 rows
    return (sizes * own + prior_size * mean) / (sizes + prior_size)


def _impute_censored(scaled: Floats, values: Floats, cells: Cells, limits: Floats, shrunk: Shrunk) -> Floats:
    """Rows at a detection limit are censored. They get the values that a normal tail beyond it would have."""
    scaled, place = scaled.copy(), np.arange(len(values)) - cells.starts[cells.cell]
    for side, sign in enumerate((1, -1)):
        rows = np.flatnonzero(values == limits[cells.cell // 2, side])
        cell = cells.cell[rows]
        mean, sd = shrunk.mean.ravel()[cell], shrunk.sd.ravel()[cell]
        rank = place[rows] if sign > 0 else cells.rows[cell] - 1 - place[rows]
        share = (rank + 0.5) / np.bincount(cell, minlength=cells.count)[cell]
        scaled[rows] = mean + sign * sd * ndtri(share * ndtr((sign * (scaled[rows] - mean) / sd).clip(-6, 6)))
    return scaled


def _quantiles(ascending: Floats, counts: Floats) -> Floats:
    """At `_MIDDLES`. They are drawn towards those of a normal distribution, as far as the residuals look normal."""
    observed = np.interp(_MIDDLES, (np.cumsum(counts) - counts / 2) / counts.sum(), ascending)
    mean = np.average(ascending, weights=counts)
    sd = np.sqrt(np.average((ascending - mean) ** 2, weights=counts))
    normal_share = 1 / (1 + (jarque_bera(ascending - mean, counts) / _HALF_NORMAL_CHI_SQUARED) ** 2)
    blended: Floats = normal_share * (mean + sd * _NORMAL_SCORES) + (1 - normal_share) * observed
    return blended


def _between_variance(below: Floats, shares: Floats, noise: Floats) -> float:
    """The variance of the sites' true shares, by the method of moments. No site counts beyond five standard errors."""
    excess = (np.minimum((below - shares) ** 2 / (shares * (1 - shares)), 25 * noise) - noise).mean(axis=0)
    noise = noise.mean(axis=0)
    return max(float(np.average(excess, weights=(noise + np.median(noise[noise < 1e3])) ** -2)), _LEAST_BETWEEN)
