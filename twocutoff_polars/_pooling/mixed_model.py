"""Each site's departures from the shared logistic regression: a mixed model, for all folds in one batch.

Every site has its own intercept, and its own factors on the marker's and the confounders' parts of the log odds. Where
the sites seem to differ in one confounder's part, or clearly differ in a single term, each has a factor on that too.
These random effects have Student's t distributions. The priors serve benchmarks/sites_study.py.
"""

import zlib
from dataclasses import dataclass

import numpy as np

from twocutoff_polars._runtime.arrays import Floats, Integers, to_host
from twocutoff_polars._runtime.device import Processor
from twocutoff_polars._stats.base_margin import LogisticMargin
from twocutoff_polars._stats.design import SCALES
from twocutoff_polars._stats.empirical_bayes import mackay_variance
from twocutoff_polars._stats.sample import Sample
from twocutoff_polars._stats.scale import sorted_into

_MARKER_COLUMN = 1
# The z of a score test for differences between sites, from which they get a further column. Without the first kind,
# the risk's error rises by 6% in the "unrelated" design. Without the second, it rises by a third or more where a
# confounder's effect differs between sites and averages zero. Terms are many, so their limit is the stricter.
_Z_FOR_A_CONFOUNDER, _Z_FOR_A_TERM = 1.0, 3.5
_MOST_FURTHER = 5  # columns of each kind, which bounds the time

# For the intercept, the marker's factor, the confounders' factor, and any further column:
_PRIOR_VARIANCE = np.array([0.5, 0.1, 0.1, 0.4]) ** 2  # between the sites; it counts for one site
_PRIOR_VARIANCE_OF_MEAN = np.array([10, 0.3, 0.1, 0.15]) ** 2  # of the sites' mean, around the shared model
_T_DEGREES = 4  # the usual choice for a robust fit

# Newton's method, with lengths in log odds. It converges quadratically, so the step after a short one is negligible.
_MOST_STEPS, _LONGEST_STEP, _LAST_STEP = 8, 2, 0.5


@dataclass(frozen=True)
class SiteMargin(LogisticMargin):
    """`coefficients` are the shared ones, and `of_sites` has such a matrix for each site."""

    of_sites: Floats
    intercept_variance: Floats  # each site's posterior variance
    pivot: float  # the marker's mean where the risk is least sure

    def margins(self, sample: Sample, processor: Processor) -> Floats:
        return self._margins(self.of_sites, sample, processor).astype(np.float32)

    def mean_margin(self, sample: Sample, processor: Processor) -> Floats:
        return self._margins(self.of_sites.mean(axis=1, keepdims=True), sample, processor)[:, 0]

    def _margins(self, coefficients: Floats, sample: Sample, processor: Processor) -> Floats:
        xp = processor.xp
        coefficients = xp.asarray(coefficients)
        margins = processor.empty((len(sample), coefficients.shape[1]))

        def fill(rows: slice) -> None:
            block = sample.take(rows)
            margins[rows] = xp.einsum("rft,tr->rf", coefficients[block.site], self.design.matrix(block))

        processor.blocks(fill, len(sample), terms=coefficients[0].size)
        return margins


def fit_departures(shared: LogisticMargin, sample: Sample, fold: Integers, processor: Processor) -> SiteMargin:
    """Each fold is fitted on the rows outside it. Every site must have a row."""
    regressions = _Regressions(shared, sample, fold, processor)
    effects = _RandomEffects(shared.models, regressions.sites)

    def add_and_fit(loadings: Floats) -> None:
        for loading in loadings:
            regressions.add(loading)
        for _ in range(_MOST_STEPS if len(loadings) else 0):
            processor.tick()
            length = effects.step(*regressions.derivatives())
            regressions.move_to(effects.departures)
            if length < _LAST_STEP:
                break

    def differing(loadings: Floats, threshold: float) -> Floats:
        evidence = regressions.heterogeneity(loadings)
        clearest = np.argsort(-evidence)[:_MOST_FURTHER]
        return loadings[clearest[evidence[clearest] > threshold]]

    coefficients, design = shared.coefficients, shared.design
    terms, places = np.eye(design.size)[:, None].repeat(shared.models, axis=1), np.arange(design.size)
    of_confounders = places >= SCALES.stop
    of_marker = (places > 0) & ~of_confounders
    add_and_fit(np.array([terms[0], coefficients * of_marker, coefficients * of_confounders]))
    # The confounder of each term, and -1 for the terms that belong to none or to two.
    source = np.array(
        [-1] * SCALES.stop + [t.confounder for t in design.lines + design.dummies] + [-1] * len(design.products)
    )
    add_and_fit(differing(coefficients * (source == np.unique(source)[1:, None, None]), _Z_FOR_A_CONFOUNDER))
    add_and_fit(differing(terms[of_confounders], _Z_FOR_A_TERM))

    departures = effects.departures
    if sample.resampled:
        departures += effects.prior_error(np.random.default_rng(zlib.crc32(to_host(sample.outcome).tobytes())))
    # The risk never falls with the marker.
    departures[..., _MARKER_COLUMN] = np.maximum(departures[..., _MARKER_COLUMN], -1)
    of_sites = coefficients + np.einsum("sfc,fct->sft", departures, regressions.loadings)
    return SiteMargin(design, coefficients, of_sites, effects.intercept_variance, regressions.pivot)


class _Regressions:
    """Each site's logistic regression in each fold, with the shared log odds as its offset.

    A column is a sum of the design's terms, given by its loading: a row of factors for each fold. Arrays over the
    rows have a line for each fold, and the rows in order of site.
    """

    def __init__(self, shared: LogisticMargin, sample: Sample, fold: Integers, processor: Processor) -> None:
        assert sample.site is not None
        site = to_host(sample.site)
        order = sorted_into(site)
        ranked = sample.apply(to_host).take(order)
        self._sizes, self._outcome = np.bincount(site), ranked.outcome.astype(np.float32)
        self.sites = len(self._sizes)
        self._starts = np.cumsum(self._sizes) - self._sizes
        self._counts = (to_host(fold)[order] != np.arange(shared.models)[:, None]).astype(np.float32)
        self._counts *= 1 if ranked.weight is None else ranked.weight
        self._terms = np.empty((shared.design.size, len(sample)), np.float32)

        def fill(rows: slice) -> None:
            self._terms[:, rows] = shared.design.matrix(ranked.take(rows))

        Processor(np, processor.threads).blocks(fill, len(sample))
        self._shared = shared.coefficients.astype(np.float32) @ self._terms
        self._columns: list[Floats] = []
        self.loadings = np.empty((shared.models, 0, shared.design.size))
        self.move_to(np.empty((self.sites, shared.models, 0)))
        curvature = self._curvature.sum(axis=0) + np.float32(1e-9)
        self._centres = (self._terms @ curvature / curvature.sum()).astype(float)
        self.pivot = float(np.average(ranked.marker, weights=curvature))

    def add(self, loading: Floats) -> None:
        """One more column. All but the intercept are centred on the rows whose risk is least sure."""
        loading = loading.copy()
        loading[:, 0] -= loading[:, 1:] @ self._centres[1:]
        self._columns.append(loading.astype(np.float32) @ self._terms)
        self.loadings = np.concatenate([self.loadings, loading[:, None]], axis=1)

    def move_to(self, departures: Floats) -> None:
        """Take these coefficients, for each site, fold and column."""
        against = -self._shared
        for column, own in zip(self._columns, departures.T.astype(np.float32), strict=True):
            against -= column * own.repeat(self._sizes, axis=1)
        risk = 1 / (1 + np.exp(against.clip(-60, 60, out=against)))
        self._residual, self._curvature = self._counts * (self._outcome - risk), self._counts * risk * (1 - risk)

    def derivatives(self) -> tuple[Floats, Floats]:
        """The gradient and the negative Hessian of the log likelihood, for each site and fold."""
        gradient = np.stack([self._by_site(self._residual * column) for column in self._columns], axis=-1)
        hessian = np.empty((*gradient.shape, len(self._columns)))
        for i, first in enumerate(self._columns):
            curved = self._curvature * first
            for j, second in enumerate(self._columns[: i + 1]):
                hessian[..., i, j] = hessian[..., j, i] = self._by_site(curved * second)
        return gradient, hessian

    def heterogeneity(self, loadings: Floats) -> Floats:
        """For each of these columns, the z of a score test for its coefficient to differ between sites."""
        share = np.float32(1 / (len(self._counts) - 1))  # each row is in all folds but one
        residual, curvature = share * self._residual.sum(axis=0), share * self._curvature.sum(axis=0)
        columns = loadings.mean(axis=1).astype(np.float32) @ self._terms
        curved = columns * curvature
        totals, sums = self._by_site(curvature)[:, None] + 1e-9, self._by_site(curved)
        scores = self._by_site(columns * residual) - sums / totals * self._by_site(residual)[:, None]
        information = np.maximum(self._by_site(columns * curved) - sums**2 / totals, 0)
        scores -= information * scores.sum(axis=0) / (information.sum(axis=0) + 1e-9)
        excess: Floats = (scores**2 - information).sum(axis=0)
        variance: Floats = (2 * information**2 + information).sum(axis=0)
        z: Floats = excess / np.sqrt(variance + 1e-9)
        return z

    def _by_site(self, values: Floats) -> Floats:
        return np.add.reduceat(values, self._starts, axis=-1).T.astype(float)


class _RandomEffects:
    """The sites' departures, and their distribution.

    Arrays have a site and a fold as their first axes. Each fold has its own mean, and they share the variances.
    """

    def __init__(self, folds: int, sites: int) -> None:
        self._variance: Floats = np.empty(0)
        self._t_weights: Floats = np.empty((sites, 0))  # which are small for an outlying site
        self._covariance: Floats = np.empty((sites, 0, 0))  # of the posterior, averaged over the folds
        self.departures: Floats = np.empty((sites, folds, 0))

    @property
    def intercept_variance(self) -> Floats:
        return self._covariance[:, 0, 0]

    def prior_error(self, rng: np.random.Generator) -> Floats:
        """A draw of the error that shrinkage gives each site's departures, in every fold.

        Resampling a site's rows leaves out how far it may lie from the mean that it is drawn to. With this draw added,
        a resample's departures have the posterior's variance, as in the randomise-then-optimise method.
        """
        rank = self.departures[:, 0, 0].argsort().argsort()  # so that a site's draw does not depend on its name
        pull = np.sqrt(self._t_weights / self._variance) * rng.standard_normal(self._t_weights.shape)[rank]
        error: Floats = np.einsum("sij,sj->si", self._covariance, pull)
        return error[:, None]

    def step(self, gradient: Floats, hessian: Floats) -> float:
        """One Newton step, with the variances updated on its quadratic model. Gives the step's length."""
        kinds = np.minimum(np.arange(gradient.shape[-1]), len(_PRIOR_VARIANCE) - 1)
        self._make_room(_PRIOR_VARIANCE[kinds])
        pull = gradient + np.einsum("sfij,sfj->sfi", hessian, self.departures)
        for _ in range(2):
            precision = (self._t_weights / self._variance)[:, None]
            covariance = np.linalg.inv(hessian + precision[..., None] * np.eye(len(kinds)))
            mean = _mean_departure(covariance, precision, pull, _PRIOR_VARIANCE_OF_MEAN[kinds])
            found = np.einsum("sfij,sfj->sfi", covariance, pull + precision * mean)
            squares = ((found - mean) ** 2).mean(axis=1)
            uncertainty = covariance.diagonal(0, 2, 3).mean(axis=1)
            determined = (1 - precision[:, 0] * uncertainty).sum(axis=0) * (1 - 1 / len(pull))
            self._variance = mackay_variance(
                (self._t_weights * squares).sum(axis=0), determined, _PRIOR_VARIANCE[kinds], 1
            )
            self._t_weights = (_T_DEGREES + 1) / (_T_DEGREES + (squares + uncertainty) / self._variance)
        step = found - self.departures
        length = np.maximum(np.abs(step[..., :1]), 3 * np.abs(step[..., 1:]).max(axis=-1, keepdims=True))
        self.departures = self.departures + step / np.maximum(length / _LONGEST_STEP, 1)
        self._covariance = covariance.mean(axis=1)
        return float(np.quantile(length, 0.99))

    def _make_room(self, prior_variance: Floats) -> None:
        """For new columns. Their variances begin wide, so that the first step can find large departures."""
        if added := len(prior_variance) - len(self._variance):
            self._variance = np.append(self._variance, 4 * prior_variance[-added:])
            self._t_weights = np.pad(self._t_weights, [(0, 0), (0, added)], constant_values=1)
            self.departures = np.pad(self.departures, [(0, 0), (0, 0), (0, added)])


def _mean_departure(covariance: Floats, precision: Floats, pull: Floats, prior_variance: Floats) -> Floats:
    """For each fold, the mean of the sites' departures, by generalised least squares."""
    drawn = precision[..., None] * covariance
    information = ((np.eye(len(prior_variance)) - drawn) * precision[..., None, :]).sum(axis=0)
    score = np.einsum("sfij,sfj->fi", drawn, pull)
    return np.linalg.solve(information + np.diag(1 / prior_variance), score[..., None])[..., 0]
