"""Each site's departures from the shared logistic regression: a mixed model, for all folds in one batch.

Every site has its own intercept, and its own factors on the marker's and the confounders' parts of the log odds. Where
the sites seem to differ in one confounder's part, or clearly differ in a single term, each has a factor on that too.
"""

from dataclasses import dataclass

import numpy as np

from twocutoff_polars._risk.linear.design import SCALES
from twocutoff_polars._risk.sites.distribution import Distribution
from twocutoff_polars._risk.sites.hints import hints_from
from twocutoff_polars._risk.sites.regressions import Regressions
from twocutoff_polars._risk.start import LogisticStart
from twocutoff_polars._runtime.arrays import Array
from twocutoff_polars._runtime.processor import Processor
from twocutoff_polars._stats.sample import Sample

_MARKER = 1  # its column
_LIKELY, _CLEAR = 1.0, 3.5  # z scores
_MOST_FURTHER = 5  # columns of each kind
_MOST_STEPS = 8
_SETTLED = 0.5  # after a Newton step shorter than this, in log odds, the next is negligible


@dataclass(frozen=True)
class SiteStart(LogisticStart):
    """`coefficients` are the shared ones, and `of_sites` has such a matrix for each site."""

    of_sites: Array
    doubt: Array  # the variance of each site's intercept
    pivot: float  # the marker at which the risk is least sure

    def margins(self, sample: Sample, processor: Processor) -> Array:
        return self._margins(self.of_sites, sample, processor).astype(np.float32)

    def mean_margin(self, sample: Sample, processor: Processor) -> Array:
        return self._margins(self.of_sites.mean(axis=1, keepdims=True), sample, processor)[:, 0]

    def _margins(self, coefficients: Array, sample: Sample, processor: Processor) -> Array:
        xp = processor.xp
        coefficients, margins = xp.asarray(coefficients), xp.empty((len(sample), coefficients.shape[1]))

        def fill(rows: slice) -> None:
            block = sample.take(rows)
            margins[rows] = xp.einsum("rft,tr->rf", coefficients[block.site], self.design.matrix(block))

        processor.blocks(fill, len(sample), terms=coefficients[0].size)
        return margins


def fit_deviations(shared: LogisticStart, sample: Sample, fold: Array, processor: Processor) -> SiteStart:
    """Each fold is fitted on the rows outside it. Every site must have a row."""
    regressions = Regressions(shared, sample, fold, processor)
    distribution = Distribution(hints_from(*regressions.moments()))

    def climb(loadings: Array) -> None:
        for loading in loadings:
            regressions.add(loading)
        for _ in range(_MOST_STEPS if len(loadings) else 0):
            processor.tick()
            length = distribution.step(*regressions.derivatives())
            regressions.move_to(distribution.departures)
            if length < _SETTLED:
                break

    def differing(loadings: Array, threshold: float) -> Array:
        evidence = regressions.heterogeneity(loadings)
        clearest = np.argsort(-evidence)[:_MOST_FURTHER]
        return loadings[clearest[evidence[clearest] > threshold]]

    coefficients, design = shared.coefficients, shared.design
    terms, places = np.eye(design.size)[:, None].repeat(shared.models, axis=1), np.arange(design.size)
    of_confounders = places >= SCALES.stop
    climb([terms[0], coefficients * ((places > 0) & ~of_confounders), coefficients * of_confounders])
    source = np.array(
        [-1] * SCALES.stop + [t.confounder for t in design.lines + design.dummies] + [-1] * len(design.products)
    )
    climb(differing(coefficients * (source == np.unique(source)[1:, None, None]), _LIKELY))
    climb(differing(terms[of_confounders], _CLEAR))

    departures = distribution.departures
    departures[..., _MARKER] = np.maximum(departures[..., _MARKER], -1)  # risk never falls with the marker
    of_sites = coefficients + np.einsum("sfc,fct->sft", departures, regressions.loadings)
    return SiteStart(design, coefficients, of_sites, distribution.doubt, regressions.pivot)
