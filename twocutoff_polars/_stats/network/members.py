"""Which sites can borrow from each other."""

from collections import defaultdict
from collections.abc import Hashable, Sequence

import numpy as np

from twocutoff_polars._stats.sample import CASE, CONTROL, Sample

FEWEST_SITES = 3
_FEWEST = 5  # of each class: over all sites, and for a site to stand on its own


def networks_among(samples: Sequence[Sample], families: Sequence[Hashable]) -> dict[Hashable, list[int]]:
    """For each family but None that has enough to borrow from: the places of its samples that have an outcome."""
    members = defaultdict(list)
    for place, (sample, family) in enumerate(zip(samples, families, strict=True)):
        if family is not None and sample.trained.any() and not _is_stuck(sample):
            members[family].append(place)
    return {family: own for family, own in members.items() if _can_lend([samples[place] for place in own])}


def _is_stuck(site: Sample) -> bool:
    """Whether a site has one value in too many rows for that to be chance, or an assay's floor."""
    if len(site) < _FEWEST or site.marker[0] != site.marker[-1] or np.ptp(site.marker):
        return False
    return len(site) >= 4 * _FEWEST or site.people(CASE) > 1


def _can_lend(sites: Sequence[Sample]) -> bool:
    cases, controls, varies = 0, 0, False
    for site in sites if len(sites) >= FEWEST_SITES else ():
        own = site.take(site.trained)
        cases, controls = cases + own.people(CASE), controls + own.people(CONTROL)
        varies |= any(len(np.unique(own.marker[own.outcome == label])) > 1 for label in (CASE, CONTROL))
        if varies and min(cases, controls) >= _FEWEST:
            return True
    return False


def rests_on_others(site: Sample) -> bool:
    own = site if site.train is None else site.take(site.train)
    return min(own.people(CASE), own.people(CONTROL)) < _FEWEST
