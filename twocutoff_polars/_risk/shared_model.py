"""One risk model for all sites of a biomarker: their rows as one sample to fit, and that fit as one for each site."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace

import numpy as np

from twocutoff_polars import _flags
from twocutoff_polars._pooling.alignment import align
from twocutoff_polars._pooling.class_model import pools_among, rests_on_others
from twocutoff_polars._pooling.mixed_model import SiteMargin
from twocutoff_polars._risk.boosting import Forest
from twocutoff_polars._risk.scorer import Scorer
from twocutoff_polars._risk.stages import GroupFit
from twocutoff_polars._runtime.arrays import Array
from twocutoff_polars._runtime.device import Processor
from twocutoff_polars._stats.design import SCALES
from twocutoff_polars._stats.sample import Sample
from twocutoff_polars._stats.scale import weighted_median


def fit_borrowing(
    samples: Sequence[Sample],
    families: Sequence[Hashable],
    fit: Callable[[Sequence[Sample], bool], list[GroupFit]],
    keep: bool,
) -> list[GroupFit]:
    """Samples of one family share a model. Those of the family None, or of too small a one, are fitted alone.

    So is a site that the shared model does not suit, if it then does better out of fold.
    """
    pools = pools_among(samples, families)
    shared_by = [Pool([samples[site] for site in members]) for members in pools.values()]
    pooled = {site for members in pools.values() for site in members}
    newcomers = {site for site, family in enumerate(families) if family in pools and not samples[site].trained.any()}
    alone = sorted(set(range(len(samples))) - pooled - newcomers)

    found = fit([*(pool.sample for pool in shared_by), *(samples[site] for site in alone)], keep or bool(newcomers))
    fits = dict(zip(alone, found[len(pools) :], strict=True))
    for members, pool, shared in zip(pools.values(), shared_by, found, strict=False):
        fits.update(zip(members, pool.of_sites(shared), strict=True))
    for site in newcomers:
        fits[site] = as_newcomer(samples[site], fits[pools[families[site]][0]])
    doubted = [site for site in sorted(pooled) if misfits(samples[site], fits[site].risk)]
    for site, own in zip(doubted, fit([samples[site] for site in doubted], keep), strict=True):
        if own.risk is not None and log_loss(samples[site], own.risk) < log_loss(samples[site], fits[site].risk):
            fits[site] = replace(own, flags=(*own.flags, "stands_alone"))
    return [fits[site] for site in range(len(samples))]


_WIDEST = 2.0  # the SD between sites, in log odds, beyond which their average says too little of a new one
_MOST_ODD = 0.05  # the share of the sites that may be far from the rest, likewise


class Pool:
    """Each site has a training row with an outcome."""

    def __init__(self, sites: Sequence[Sample]) -> None:
        self._sites = sites
        pooled = Sample.joined([_worth_its_rows(site) for site in sites])
        self._alignment = align(pooled if pooled.train is None else pooled.take(pooled.train), len(sites))
        self.sample = replace(pooled, marker=self._alignment.of(pooled.site).forth(pooled.marker))

    def of_sites(self, fit: GroupFit) -> list[GroupFit]:
        if fit.risk is None or fit.p_disease is None:
            return [fit] * len(self._sites)
        newcomer, fits, first = fit.scorer and self._newcomer(fit.scorer), [], 0
        for place, site in enumerate(self._sites):
            rows = slice(first, first := first + len(site))
            flags = (*fit.flags, *_flags.raised(rests_on_others=rests_on_others(site)))
            scorer = fit.scorer and self._scorer(fit.scorer, place)
            own = replace(fit, flags=flags, p_disease=fit.p_disease[rows], risk=fit.risk[rows])
            fits.append(replace(own, scorer=scorer, newcomer=newcomer))
        return fits

    def _scorer(self, shared: Scorer, site: int) -> Scorer:
        assert isinstance(shared.start, SiteMargin)
        start = shared.start.in_every_fold(shared.start.of_sites[site].mean(axis=0))
        return replace(shared, start=start, alignment=self._alignment.of(site))

    def _newcomer(self, shared: Scorer) -> Scorer | None:
        """The mean of the sites, with their spread at one value of the marker."""
        start, typical = shared.start, self._alignment.of(-1)
        assert isinstance(start, SiteMargin)
        coefficients = start.of_sites.mean(axis=1)
        aligned = self._alignment.forth(typical.back(start.pivot))
        scales = replace(start.design, lines=(), dummies=(), products=()).matrix(Sample(aligned, aligned))
        margins = np.einsum("st,ts->s", coefficients[:, : SCALES.stop], scales[:, :-1])
        gaps = np.abs(aligned[:-1] - start.pivot)
        odd = gaps > max(1.5, 6 * weighted_median(gaps, np.ones(len(gaps))))
        odd |= self._alignment.unit[:-1] != typical.unit
        if odd.mean() > _MOST_ODD:
            return None
        spread = float(np.sqrt(margins[~odd].var(ddof=1) + start.doubt[~odd].mean()))
        mean = coefficients[~odd].mean(axis=0)
        mean[0] += margins[~odd].mean() - mean[: SCALES.stop] @ scales[:, -1]
        newcomer = replace(shared, start=start.in_every_fold(mean), alignment=typical, spread=spread)
        return newcomer if spread <= _WIDEST else None


def as_newcomer(site: Sample, member: GroupFit) -> GroupFit:
    """For a site with no outcome to train on, given the fit of one that has."""
    if member.newcomer is None:
        return GroupFit(("too_few",))
    scorer = replace(member.newcomer, forest=Forest.load(member.trees, member.newcomer.forest.rounds, 1))
    p_disease, risk = scorer.score(site, Processor())
    return replace(member, flags=("averaged_over_sites",), p_disease=p_disease, risk=risk, scorer=member.newcomer)


def _worth_its_rows(site: Sample) -> Sample:
    """A site counts for what its rows show, however many people they stand for."""
    if site.weight is None:
        return site
    weight = site.weight[site.trained]
    return replace(site, weight=site.weight * (weight.sum() / (weight * weight).sum()))


_LARGE = 300  # rows
_BINS = 12
_MISFIT = 31  # chi-squared, which a fitting model passes about once in 500 times


def misfits(site: Sample, risk: Array | None) -> bool:
    """Whether the cases depart from the risks along the marker or along any confounder."""
    if risk is None or len(rows := np.flatnonzero(site.trained)) < _LARGE:
        return False
    risk, weight = risk[rows], 1 if site.weight is None else site.weight[rows] / site.weight[rows].mean()
    residual, variance = weight * (site.outcome[rows] - risk), weight**2 * risk * (1 - risk)
    for column in (site.marker, *site.confounders):
        values = column[rows]
        bins = np.sort(values)[:: -(-len(rows) // _BINS)].searchsorted(values, "right")
        if (np.bincount(bins, residual) ** 2 / (np.bincount(bins, variance) + 0.5)).sum() > _MISFIT:
            return True
    return False


def log_loss(site: Sample, risk: Array) -> float:
    rows = site.trained
    chances = np.where(site.outcome[rows] == 1, risk[rows], 1 - risk[rows])
    return float(np.average(-np.log(chances + 1e-12), weights=None if site.weight is None else site.weight[rows]))
