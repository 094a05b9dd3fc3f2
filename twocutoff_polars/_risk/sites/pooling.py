"""A biomarker's sites as one sample to fit, and that fit as one for each site."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from twocutoff_polars import _flags
from twocutoff_polars._risk.boosting.forest import Forest
from twocutoff_polars._risk.linear.design import SCALES
from twocutoff_polars._risk.scorer import Scorer
from twocutoff_polars._risk.sites.alignment import align
from twocutoff_polars._risk.sites.deviations import SiteStart
from twocutoff_polars._risk.stages import GroupFit
from twocutoff_polars._runtime.processor import Processor
from twocutoff_polars._stats.network.cells import weighted_median
from twocutoff_polars._stats.network.members import rests_on_others
from twocutoff_polars._stats.sample import Sample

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
        assert isinstance(shared.start, SiteStart)
        start = shared.start.in_every_fold(shared.start.of_sites[site].mean(axis=0))
        return replace(shared, start=start, alignment=self._alignment.of(site))

    def _newcomer(self, shared: Scorer) -> Scorer | None:
        """The mean of the sites, with their spread at one value of the marker."""
        start, typical = shared.start, self._alignment.of(-1)
        assert isinstance(start, SiteStart)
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
