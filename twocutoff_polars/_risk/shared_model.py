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
from twocutoff_polars._runtime.arrays import Floats
from twocutoff_polars._runtime.device import Processor
from twocutoff_polars._stats.design import SCALES
from twocutoff_polars._stats.sample import Sample
from twocutoff_polars._stats.scale import weighted_median
from twocutoff_polars._stats.variance import Subjects, effective_size

# A site that the shared model does not suit gets its own. Where a confounder acts at one site alone, that cuts the
# site's error against the true risk from 0.22 to 0.07. Among sites that are alike it changes nothing.
_FEWEST_TO_STAND_ALONE = 300  # people: 25 for each bin
_BINS = 12
_LACK_OF_FIT = 31  # the 0.2% point of chi-squared on that many bins

# The sites' average says too little of a new site if they differ this much, as the "platforms" and "unrelated" designs
# of benchmarks/networks.py do.
_WIDEST_SITE_SD = 2.0  # in log odds
_MOST_OUTLYING = 0.05  # the share of the sites
_OUTLYING_MEDIANS = 6  # median distances from the typical site, which is four SDs of a normal distribution
_LEAST_OUTLYING_GAP = 1.5  # in the marker's SDs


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
    shared_by = [_Pool([samples[site] for site in members]) for members in pools.values()]
    pooled = {site for members in pools.values() for site in members}
    newcomers = {site for site, family in enumerate(families) if family in pools and not samples[site].trained.any()}
    alone = sorted(set(range(len(samples))) - pooled - newcomers)

    found = fit([*(pool.sample for pool in shared_by), *(samples[site] for site in alone)], keep or bool(newcomers))
    fits = dict(zip(alone, found[len(pools) :], strict=True))
    for members, pool, shared in zip(pools.values(), shared_by, found, strict=False):
        fits.update(zip(members, pool.of_sites(shared), strict=True))
    for site in newcomers:
        fits[site] = _as_newcomer(samples[site], fits[pools[families[site]][0]])
    ill_fitted = [site for site in sorted(pooled) if _lacks_fit(samples[site], fits[site].risk)]
    for site, own in zip(ill_fitted, fit([samples[site] for site in ill_fitted], keep), strict=True):
        if _log_loss(samples[site], own.risk) < _log_loss(samples[site], fits[site].risk):
            fits[site] = replace(own, flags=(*own.flags, "stands_alone"))
    return [fits[site] for site in range(len(samples))]


class _Pool:
    """A biomarker's sites as one sample. Each has a training row with an outcome."""

    def __init__(self, sites: Sequence[Sample]) -> None:
        self._sites = sites
        pooled = Sample.joined([_at_effective_size(site) for site in sites])
        assert pooled.site is not None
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
        assert isinstance(shared.base_margin, SiteMargin)
        margin = shared.base_margin.in_every_fold(shared.base_margin.of_sites[site].mean(axis=0))
        return replace(shared, base_margin=margin, alignment=self._alignment.of(site))

    def _newcomer(self, shared: Scorer) -> Scorer | None:
        """The mean of the sites, with their spread at one value of the marker."""
        margin, typical = shared.base_margin, self._alignment.of(-1)
        assert isinstance(margin, SiteMargin)
        coefficients = margin.of_sites.mean(axis=1)
        aligned = self._alignment.forth(typical.back(margin.pivot))
        marker_only = replace(margin.design, lines=(), dummies=(), products=())
        scales = marker_only.matrix(Sample(aligned, np.zeros(len(aligned), np.int8)))
        margins = np.einsum("st,ts->s", coefficients[:, : SCALES.stop], scales[:, :-1])
        gaps = np.abs(aligned[:-1] - margin.pivot)
        outlying = gaps > max(_LEAST_OUTLYING_GAP, _OUTLYING_MEDIANS * weighted_median(gaps, np.ones(len(gaps))))
        outlying |= self._alignment.unit[:-1] != typical.unit
        if outlying.mean() > _MOST_OUTLYING:
            return None
        spread = float(np.sqrt(margins[~outlying].var(ddof=1) + margin.intercept_variance[~outlying].mean()))
        mean = coefficients[~outlying].mean(axis=0)
        mean[0] += margins[~outlying].mean() - mean[: SCALES.stop] @ scales[:, -1]
        newcomer = replace(shared, base_margin=margin.in_every_fold(mean), alignment=typical, spread=spread)
        return newcomer if spread <= _WIDEST_SITE_SD else None


def _at_effective_size(site: Sample) -> Sample:
    """A site counts for its effective sample size, however many people its rows stand for."""
    if site.weight is None:
        return site
    weight = site.weight[site.trained]
    return replace(site, weight=site.weight * (effective_size(weight) / weight.sum()))


def _as_newcomer(site: Sample, member: GroupFit) -> GroupFit:
    """For a site with no outcome to train on, given the fit of one that has."""
    if member.newcomer is None:
        return GroupFit(("too_few",))
    scorer = replace(member.newcomer, forest=Forest.load(member.trees, member.newcomer.forest.rounds, 1))
    p_disease, risk = scorer.score(site, Processor())
    return replace(member, flags=("averaged_over_sites",), p_disease=p_disease, risk=risk, scorer=member.newcomer)


def _lacks_fit(site: Sample, risk: Floats | None) -> bool:
    """A Hosmer–Lemeshow test of the risks, in bins of the marker and of each confounder. It counts people."""
    rows, people = np.flatnonzero(site.trained), Subjects.of(site.subject).count(site.trained)
    if risk is None or people < _FEWEST_TO_STAND_ALONE:
        return False
    risk, weight = risk[rows], 1 if site.weight is None else site.weight[rows] / site.weight[rows].mean()
    residual, variance = weight * (site.outcome[rows] - risk), weight**2 * risk * (1 - risk) * len(rows) / people
    for column in (site.marker, *site.confounders):
        values = column[rows]
        bins = np.sort(values)[:: -(-len(rows) // _BINS)].searchsorted(values, "right")
        if (np.bincount(bins, residual) ** 2 / (np.bincount(bins, variance) + 0.5)).sum() > _LACK_OF_FIT:
            return True
    return False


def _log_loss(site: Sample, risk: Floats | None) -> float:
    """On the training rows. It is infinite without a model."""
    if risk is None:
        return np.inf
    rows = site.trained
    likelihood = np.where(site.outcome[rows] == 1, risk[rows], 1 - risk[rows])
    return float(np.average(-np.log(likelihood + 1e-12), weights=None if site.weight is None else site.weight[rows]))
