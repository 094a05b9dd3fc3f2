"""Fitting one model for all sites of each biomarker."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace

from twocutoff_polars._risk.sites.misfit import log_loss, misfits
from twocutoff_polars._risk.sites.pooling import Pool, as_newcomer
from twocutoff_polars._risk.stages import GroupFit
from twocutoff_polars._stats.network.members import networks_among
from twocutoff_polars._stats.sample import Sample


def fit_borrowing(
    samples: Sequence[Sample],
    families: Sequence[Hashable],
    fit: Callable[[Sequence[Sample], bool], list[GroupFit]],
    keep: bool,
) -> list[GroupFit]:
    """Samples of one family share a model. Those of the family None, or of too small a one, are fitted alone.

    So is a site that the shared model does not suit, if it then does better out of fold.
    """
    networks = networks_among(samples, families)
    pools = [Pool([samples[site] for site in members]) for members in networks.values()]
    pooled = {site for members in networks.values() for site in members}
    newcomers = {site for site, family in enumerate(families) if family in networks and not samples[site].trained.any()}
    alone = sorted(set(range(len(samples))) - pooled - newcomers)

    found = fit([*(pool.sample for pool in pools), *(samples[site] for site in alone)], keep or bool(newcomers))
    fits = dict(zip(alone, found[len(pools) :], strict=True))
    for members, pool, shared in zip(networks.values(), pools, found, strict=False):
        fits.update(zip(members, pool.of_sites(shared), strict=True))
    for site in newcomers:
        fits[site] = as_newcomer(samples[site], fits[networks[families[site]][0]])
    doubted = [site for site in sorted(pooled) if misfits(samples[site], fits[site].risk)]
    for site, own in zip(doubted, fit([samples[site] for site in doubted], keep), strict=True):
        if own.risk is not None and log_loss(samples[site], own.risk) < log_loss(samples[site], fits[site].risk):
            fits[site] = replace(own, flags=(*own.flags, "stands_alone"))
    return [fits[site] for site in range(len(samples))]
