"""Each site's departures from the shared logistic regression: a mixed model, for all folds in one batch.

Every site has its own intercept, and its own factors on the marker's and the confounders' parts of the log odds. Where
the sites seem to differ in one confounder's part, or clearly differ in a single term, each has a factor on that too.
"""

from dataclasses import dataclass

import numpy as np

from twocutoff_polars._runtime.arrays import Array, to_host
from twocutoff_polars._runtime.device import Processor
from twocutoff_polars._stats.base_margin import LogisticMargin
from twocutoff_polars._stats.design import SCALES
from twocutoff_polars._stats.sample import Sample
from twocutoff_polars._stats.scale import sorted_into

_MARKER = 1  # its column
_LIKELY, _CLEAR = 1.0, 3.5  # z scores
_MOST_FURTHER = 5  # columns of each kind
_MOST_STEPS = 8
_SETTLED = 0.5  # after a Newton step shorter than this, in log odds, the next is negligible


@dataclass(frozen=True)
class SiteMargin(LogisticMargin):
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


def fit_deviations(shared: LogisticMargin, sample: Sample, fold: Array, processor: Processor) -> SiteMargin:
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
    return SiteMargin(design, coefficients, of_sites, distribution.doubt, regressions.pivot)


_RAW_MARKER = 1  # its row in the design


class Regressions:
    """A column is a sum of the design's terms, given by its loading: a row of factors for each fold.

    Arrays over the rows have a line for each fold, and the rows in order of site.
    """

    def __init__(self, shared: LogisticMargin, sample: Sample, fold: Array, processor: Processor) -> None:
        site = to_host(sample.site)
        order = sorted_into(site)
        ranked = sample.apply(to_host).take(order)
        self._sizes, self._outcome = np.bincount(site), ranked.outcome.astype(np.float32)
        self._starts = np.cumsum(self._sizes) - self._sizes
        self._counts = (to_host(fold)[order] != np.arange(shared.models)[:, None]).astype(np.float32)
        self._counts *= 1 if ranked.weight is None else ranked.weight
        self._terms = np.empty((shared.design.size, len(sample)), np.float32)

        def fill(rows: slice) -> None:
            self._terms[:, rows] = shared.design.matrix(ranked.take(rows))

        Processor(np, processor.threads).blocks(fill, len(sample))
        self._shared = shared.coefficients.astype(np.float32) @ self._terms
        self._columns: list[Array] = []
        self.loadings = np.empty((shared.models, 0, shared.design.size))
        self.move_to(np.empty((len(self._sizes), shared.models, 0)))
        curvature = self._curvature.sum(axis=0) + np.float32(1e-9)
        self._centres = (self._terms @ curvature / curvature.sum()).astype(float)
        self.pivot = float(np.average(ranked.marker, weights=curvature))

    def add(self, loading: Array) -> None:
        """One more column. All but the intercept are centred on the rows whose risk is least sure."""
        loading = loading.copy()
        loading[:, 0] -= loading[:, 1:] @ self._centres[1:]
        self._columns.append(loading.astype(np.float32) @ self._terms)
        self.loadings = np.concatenate([self.loadings, loading[:, None]], axis=1)

    def move_to(self, departures: Array) -> None:
        """Take these coefficients, for each site, fold and column."""
        against = -self._shared
        for column, own in zip(self._columns, departures.T.astype(np.float32), strict=True):
            against -= column * own.repeat(self._sizes, axis=1)
        risk = 1 / (1 + np.exp(against.clip(-60, 60, out=against)))
        self._residual, self._curvature = self._counts * (self._outcome - risk), self._counts * risk * (1 - risk)

    def derivatives(self) -> tuple[Array, Array]:
        """The gradient and the negative Hessian of the log likelihood, for each site and fold."""
        gradient = np.stack([self._by_site(self._residual * column) for column in self._columns], axis=-1)
        hessian = np.empty((*gradient.shape, len(self._columns)))
        for i, first in enumerate(self._columns):
            curved = self._curvature * first
            for j, second in enumerate(self._columns[: i + 1]):
                hessian[..., i, j] = hessian[..., j, i] = self._by_site(curved * second)
        return gradient, hessian

    def moments(self) -> Array:
        """The sums of the marker's powers 0, 1 and 2, for each site, fold and class."""
        marker = self._terms[_RAW_MARKER] - np.float32(self._centres[_RAW_MARKER])
        classes = np.stack([self._counts * (1 - self._outcome), self._counts * self._outcome])
        return np.array([self._by_site(own) for own in (classes, classes * marker, classes * (marker * marker))])

    def heterogeneity(self, loadings: Array) -> Array:
        """For each of these columns, the z of a score test for its coefficient to differ between sites."""
        share = np.float32(1 / (len(self._counts) - 1))  # each row is in all folds but one
        residual, curvature = share * self._residual.sum(axis=0), share * self._curvature.sum(axis=0)
        columns = loadings.mean(axis=1).astype(np.float32) @ self._terms
        curved = columns * curvature
        totals, sums = self._by_site(curvature)[:, None] + 1e-9, self._by_site(curved)
        scores = self._by_site(columns * residual) - sums / totals * self._by_site(residual)[:, None]
        information = np.maximum(self._by_site(columns * curved) - sums**2 / totals, 0)
        scores -= information * scores.sum(axis=0) / (information.sum(axis=0) + 1e-9)
        return (scores**2 - information).sum(axis=0) / np.sqrt((2 * information**2 + information).sum(axis=0) + 1e-9)

    def _by_site(self, values: Array) -> Array:
        return np.add.reduceat(values, self._starts, axis=-1).T.astype(float)


# For the intercept, the marker's factor, the confounders' factor, and any further column:
_GUESSES = np.array([0.5, 0.1, 0.1, 0.4]) ** 2  # the variance over the sites, before the data
_OF_THE_MEAN = np.array([10, 0.3, 0.1, 0.15]) ** 2  # how far the sites' mean may lie from the shared model
_TRUST, _OF_THE_TRUST = 0.8, 0.3**2  # the coefficient of a hint before the data, and its variance
_DEGREES = 4
_LONGEST_STEP = 2  # in log odds


class Distribution:
    """Arrays have a site and a fold as their first axes. Each fold has its own mean, and they share the variances."""

    def __init__(self, hints: Array) -> None:
        """`hints` are covariates for the first two columns."""
        sites, folds, _ = hints.shape
        self._hints, self._variance, self._tails = hints, np.empty(0), np.empty((sites, 0))
        self.departures = np.empty((sites, folds, 0))
        self.doubt = np.zeros(sites)  # the variance that is left in each intercept

    def step(self, gradient: Array, hessian: Array) -> float:
        """One Newton step, with the variances updated on its quadratic model. Gives the step's length."""
        kinds = np.minimum(np.arange(gradient.shape[-1]), len(_GUESSES) - 1)
        self._make_room(_GUESSES[kinds])
        pull = gradient + np.einsum("sfij,sfj->sfi", hessian, self.departures)
        for _ in range(2):
            precision = (self._tails / self._variance)[:, None]
            covariance = np.linalg.inv(hessian + precision[..., None] * np.eye(len(kinds)))
            mean = self._mean(covariance, precision, pull, _OF_THE_MEAN[kinds])
            found = np.einsum("sfij,sfj->sfi", covariance, pull + precision * mean)
            squares, doubt = ((found - mean) ** 2).mean(axis=1), covariance.diagonal(0, 2, 3).mean(axis=1)
            determined = (1 - precision[:, 0] * doubt).sum(axis=0) * (1 - 1 / len(pull))
            self._variance = ((self._tails * squares).sum(axis=0) + _GUESSES[kinds]) / (determined + 1)
            self._tails = (_DEGREES + 1) / (_DEGREES + (squares + doubt) / self._variance)
        step = found - self.departures
        length = np.maximum(np.abs(step[..., :1]), 3 * np.abs(step[..., 1:]).max(axis=-1, keepdims=True))
        self.departures, self.doubt = self.departures + step / np.maximum(length / _LONGEST_STEP, 1), doubt[:, 0]
        return float(np.quantile(length, 0.99))

    def _make_room(self, guesses: Array) -> None:
        if added := len(guesses) - len(self._variance):
            self._variance = np.append(self._variance, 4 * guesses[-added:])
            self._tails = np.pad(self._tails, [(0, 0), (0, added)], constant_values=1)
            self.departures = np.pad(self.departures, [(0, 0), (0, 0), (0, added)])

    def _mean(self, covariance: Array, precision: Array, pull: Array, of_the_mean: Array) -> Array:
        """What each site's departures are expected to be, by generalised least squares."""
        columns = len(of_the_mean)
        design = np.tile(np.eye(columns, columns + 2), (*pull.shape[:2], 1, 1))
        design[..., [0, 1], [-2, -1]] = self._hints
        drawn = precision[..., None] * covariance
        information = (design.mT @ ((np.eye(columns) - drawn) * precision[..., None, :]) @ design).sum(axis=0)
        evidence = np.einsum("sfik,sfi->fk", design, np.einsum("sfij,sfj->sfi", drawn, pull))
        evidence[:, -2:] += _TRUST / _OF_THE_TRUST
        ridge = np.diag(1 / np.append(of_the_mean, [_OF_THE_TRUST] * 2))
        return np.einsum("sfik,fk->sfi", design, np.linalg.solve(information + ridge, evidence[..., None])[..., 0])


_TINY = 1e-9


def hints_from(n: Array, sums: Array, squares: Array) -> Array:
    """For each site and fold: how its intercept and its factor on the slope differ from the sites' mean."""
    means, size = sums / np.maximum(n, _TINY), np.maximum(n.sum(axis=-1), _TINY)
    degrees, scatter = np.maximum(size - 2, _TINY), (squares - sums * means).sum(axis=-1) * (size > 2)
    variance = np.maximum(scatter.sum(axis=0) / degrees.sum(axis=0), _TINY)
    distance = _shrunk(means[..., 1] - means[..., 0], variance * size / np.maximum(n.prod(axis=-1), _TINY**2))
    slope = distance / (variance * _shrunk(scatter / degrees / variance, 2 / degrees).clip(0.1))

    share, overall = n[..., 1] / size, n[..., 1].sum(axis=0) / size.sum(axis=0)
    prevalence = _shrunk(share, overall * (1 - overall) / size).clip(1e-3, 1 - 1e-3)
    middle = _shrunk(sums.sum(axis=-1) / size + distance * (0.5 - share), variance / size)
    intercept = np.log(prevalence / (1 - prevalence)) - slope * middle
    factor = slope / np.maximum(np.median(slope, axis=0), 0.3 / np.sqrt(variance))
    hints = np.stack([intercept.clip(-20, 20), factor.clip(0, 3)], axis=-1)
    between = np.median(distance, axis=0) ** 2 * overall * (1 - overall)
    strength = np.minimum(2 * between / (between + variance), 1)
    return (hints - hints.mean(axis=0)) * strength[:, None]


def _shrunk(values: Array, noise: Array) -> Array:
    """Each site's value, drawn towards the sites' mean as far as it is noise."""
    noise = noise + _TINY
    weight = 1 / (noise + noise.min(axis=0) * 3)
    mean = np.average(values, axis=0, weights=weight)
    between = np.average((values - mean) ** 2 - noise, axis=0, weights=weight**2).clip(0) + 0.1 / weight.max(axis=0)
    return mean + (values - mean) * between / (between + noise)
