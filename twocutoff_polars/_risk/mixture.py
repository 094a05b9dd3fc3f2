"""Stage 1: a Gaussian mixture of the marker, fitted by accelerated EM for a batch of groups at once.

Near a point, EM is a linear map whose eigenvalues are the shares of missing information. One pass over the data
gives that map, and a leap applies it many times in closed form. A leap of one is an EM step and an endless leap is
a Newton step, so the fit follows EM's own path and converges as Newton's method does. A leap that lowers the
likelihood is taken back and shortened.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from twocutoff_polars._runtime.arrays import Floats, Integers, module_of, thinned, to_host
from twocutoff_polars._runtime.device import Processor
from twocutoff_polars._stats.values import rank_edges

_WIDTH = 4096  # longer samples are fitted on bins first, and then on all rows; benchmarks/floors.py times it
_ROWS_TO_START = 1 << 16  # evenly spaced, which give the starting values
_SD_FLOOR = 0.01  # times the interquartile range; without a floor, the likelihood is unbounded at tied values
_LONGEST_LEAP = 4.0**12  # in EM steps: as good as endless
_LEAP_TO_CONVERGE = 16  # a shorter leap promises little only because EM is slow
_ROOT_2 = 2**0.5

type _Moments = tuple[Floats, Floats, Floats]
type _Evaluate = Callable[[Integers, Floats], _Moments]


@dataclass(frozen=True)
class Mixture:
    """Components by ascending mean; the last is the disease component."""

    weights: Floats
    means: Floats
    sds: Floats
    loglik: float = 0.0
    iterations: int = 0
    reliable: bool = True
    low: float = -np.inf  # the posterior is held flat below this marker value
    high: float = np.inf  # and above this one

    def densities(self, marker: Floats) -> Floats:
        """A row for each component: its density, times its weight."""
        weights, means, sds = self.weights[:, None], self.means[:, None], self.sds[:, None]
        densities: Floats = weights / (sds * np.sqrt(2 * np.pi)) * np.exp(-0.5 * ((marker - means) / sds) ** 2)
        return densities

    def log_odds(self, marker: Floats) -> Floats:
        xp = module_of(marker)
        terms: list[Floats] = [
            float(np.log(weight / sd)) - 0.5 * ((marker - float(mean)) / float(sd)) ** 2
            for weight, mean, sd in zip(self.weights, self.means, self.sds, strict=True)
        ]
        others = terms[0]
        for term in terms[1:-1]:
            others = xp.logaddexp(others, term)
        return terms[-1] - others

    @property
    def held_range(self) -> tuple[float, float]:
        """The marker values beyond which the posterior is held flat."""
        # A million SDs away the posterior is 0 or 1, and further out the squares would lose their difference.
        reach = 1e6 * float(self.sds.max())
        return float(max(self.low, self.means[0] - reach)), float(min(self.high, self.means[-1] + reach))

    def held_log_odds(self, marker: Floats) -> Floats:
        return self.log_odds(module_of(marker).clip(marker, *self.held_range))

    def flattened(self) -> Mixture:
        """The same mixture, with its posterior held flat past the turning points on either side."""
        precision = self.sds**-2.0
        curvature = precision[:-1] - precision[-1]
        with np.errstate(divide="ignore", invalid="ignore"):
            turns = ((self.means * precision)[:-1] - self.means[-1] * precision[-1]) / curvature
        low = turns[curvature > 0].max(initial=-np.inf)
        high = turns[curvature < 0].min(initial=np.inf)
        return replace(self, low=self._turning_point(low, -1), high=self._turning_point(high, 1))

    def _turning_point(self, nearest: float, side: int) -> float:
        """The odds against all other components cannot turn before those against one do, at `nearest`."""
        if len(self.means) == 2 or np.isinf(nearest):
            return float(nearest)
        grid = nearest + side * np.linspace(0, np.ptp(self.means) + 10 * self.sds.max(), 20_001)
        turned = np.flatnonzero(side * np.diff(self.log_odds(grid)) < 0)
        return float(grid[max(int(turned[0]) - 1, 0)] if len(turned) else grid[-1])


@dataclass(frozen=True)
class Problem:
    """One group's values, and the parameters that EM starts from."""

    values: Floats  # sorted
    start: Floats  # rows: weights, means, SDs
    sd_floor: float
    counts: Floats | None = None  # the rows' weights, with a mean of one


def pose(values: Floats, cases: Floats, controls: Floats, k: int, counts: Floats | None = None) -> Problem:
    """Start from the moments of the classes. All three arrays are sorted; controls are split by quantile."""
    share = cases.shape[0] / (cases.shape[0] + controls.shape[0])
    some = thinned(values, _ROWS_TO_START)
    lower, upper = np.interp([0.25, 0.75], np.linspace(0, 1, len(some)), some)
    floor = _SD_FLOOR * float(upper - lower or some.std(ddof=1) or values[-1] - values[0])
    healthy = thinned(controls, _ROWS_TO_START)
    healthy = healthy if len(healthy) >= 2 * (k - 1) else np.repeat(healthy, k)
    parts = [*np.array_split(healthy, k - 1), thinned(cases, _ROWS_TO_START)]
    weights = [(1 - share) * len(part) / len(healthy) for part in parts[:-1]] + [share]
    start = [weights, [part.mean() for part in parts], [max(part.std(ddof=1), floor) for part in parts]]
    return Problem(values, np.array(start), floor, counts)


def fit_mixtures(problems: Sequence[Problem], maxit: int, epsilon: float, processor: Processor) -> list[Mixture]:
    """Fit each problem. A result depends on its own problem alone, bit for bit."""
    xp = processor.xp
    batches: dict[int, list[tuple[int, Floats, Floats]]] = defaultdict(list)
    for index, problem in enumerate(problems):
        values, counts = _condensed(xp, problem.values, problem.counts)
        batches[values.shape[0]].append((index, values, counts))
    fits: dict[int, Mixture] = {}
    for batch in batches.values():
        indices, all_values, all_counts = zip(*batch, strict=True)
        evaluate = partial(_batch_moments, processor, xp.stack(all_values), xp.asarray(np.stack(all_counts)))
        fits.update(zip(indices, _maximise(evaluate, [problems[i] for i in indices], maxit, epsilon, 1.0), strict=True))
    return [
        _polish(problem, fits[index], maxit, epsilon, processor) if problem.values.shape[0] > _WIDTH else fits[index]
        for index, problem in enumerate(problems)
    ]


def _condensed(xp: Any, values: Floats, weights: Floats | None) -> tuple[Floats, Floats]:
    """Values with counts, padded to one of a few widths so that groups of like size stack."""
    n = values.shape[0]
    edges = np.arange(n + 1) if n <= _WIDTH else rank_edges(n, _WIDTH // 2 - 32)
    size = len(edges) - 1
    step = max(32, 1 << max(size.bit_length() - 2, 0))
    rows, counts = np.zeros(-(-size // step) * step, np.int64), np.zeros(-(-size // step) * step)
    rows[:size], counts[:size] = (edges[:-1] + edges[1:] - 1) // 2, np.diff(edges)
    if weights is not None:
        counts[:size] = np.add.reduceat(to_host(weights), edges[:-1])
    return xp.take(values, xp.asarray(rows)), counts


def _polish(problem: Problem, rough: Mixture, maxit: int, epsilon: float, processor: Processor) -> Mixture:
    """Refine a fit to binned values on all rows."""
    xp, values = processor.xp, problem.values
    full = values.shape[0] // _WIDTH

    def folded(column: Floats) -> tuple[Floats, Floats]:
        """In full lines, and the rest."""
        rest = xp.reshape(column[full * _WIDTH - 1 :], (1, -1))[:, 1:]
        return xp.reshape(column[: full * _WIDTH], (full, _WIDTH)), rest

    lines, rest = folded(values)
    counts, rest_counts = (None, None) if problem.counts is None else folded(problem.counts)

    def evaluate(_: Integers, parameters: Floats) -> _Moments:
        processor.tick()

        def of_block(block: slice) -> _Moments:
            return _moments(xp, lines[block, :], None if counts is None else counts[block, :], parameters)

        parts = [
            *processor.blocks(of_block, full, _WIDTH, parameters[0].size),
            _moments(xp, rest, rest_counts, parameters),
        ]
        loglik, within, between = (np.concatenate(p).sum(axis=0, keepdims=True) for p in zip(*parts, strict=True))
        return loglik, within, between

    restart = Problem(values, np.array([rough.weights, rough.means, rough.sds]), problem.sd_floor)
    return _maximise(evaluate, [restart], maxit, epsilon, _LONGEST_LEAP / 256, spent=rough.iterations)[0]


def _maximise(
    evaluate: _Evaluate, problems: Sequence[Problem], maxit: int, epsilon: float, first_leap: float, spent: int = 0
) -> list[Mixture]:
    """Leap until each problem has converged. `spent` iterations count against `maxit` already."""
    parameters = np.stack([problem.start for problem in problems])
    floor = np.array([[problem.sd_floor] for problem in problems])
    n = np.array([problem.values.shape[0] for problem in problems], float)
    tolerance = np.maximum(epsilon, 1e-13 * n)  # a smaller gain is lost in the rounding of the sum
    leap, iterations = np.full(len(n), first_leap), np.full(len(n), spent)
    converged, active = np.zeros(len(n), bool), np.arange(len(n))
    loglik, within, between = evaluate(active, parameters)
    while len(active := active[~converged[active] & (iterations[active] < maxit)]):
        a = active
        trial, promised = _leap(parameters[a], within[a], between[a], n[a], floor[a], leap[a])
        converged[a] = (promised < tolerance[a]) & (leap[a] >= _LEAP_TO_CONVERGE)
        if converged[a].all():
            break
        moments = evaluate(a, trial)
        gain = moments[0] - loglik[a]
        better = ((gain > 0) | (leap[a] == 1)) & ~converged[a]
        converged[a] |= (leap[a] == 1) & (np.abs(gain) < tolerance[a])
        for state, new in zip((parameters, loglik, within, between), (trial, *moments), strict=True):
            state[a[better]] = new[better]
        leap[a] = np.where(better, np.minimum(4 * leap[a], _LONGEST_LEAP), np.maximum(leap[a] / 8, 1))
        iterations[a] += 1
    reliable = converged & (parameters[:, 2] > floor).all(axis=1)
    fits = []
    for i, fitted in enumerate(parameters):
        weights, means, sds = fitted[:, np.argsort(fitted[1])]
        fits.append(Mixture(weights, means, sds, float(loglik[i]), int(iterations[i]), bool(reliable[i])))
    return fits


def _leap(
    parameters: Floats, within: Floats, between: Floats, n: Floats, floor: Floats, leap: Floats
) -> tuple[Floats, Floats]:
    """The parameters after `leap` linearised EM steps, and the gain that a quadratic model promises."""
    weights, means, sds = parameters[:, 0], parameters[:, 1], parameters[:, 2]
    size = n[:, None] * weights
    gradient = within[..., 0].copy()
    gradient[..., 0] -= size
    scale = np.repeat(size[..., None] ** -0.5, 3, axis=2)
    scale[..., 2] *= (sds > floor) | (gradient[..., 2] > 0)  # an SD that presses on its floor stays there
    scale = scale.reshape(len(n), -1)
    missing = -between
    for j in range(weights.shape[1]):
        missing[:, 3 * j : 3 * j + 3, 3 * j : 3 * j + 3] += within[:, j]
    rates, axes = np.linalg.eigh(missing * scale[:, :, None] * scale[:, None, :])
    along = (axes * (gradient.reshape(scale.shape) * scale)[:, :, None]).sum(axis=1)
    # The sum of `leap` powers of each rate. Rates above one lead away from a saddle, and their growth is capped.
    log_rates = np.log(np.maximum(rates, 1e-300))
    log_rates[log_rates == 0] = 1e-16
    growth = np.minimum(leap[:, None] * log_rates, np.maximum(log_rates, 2.0))
    stretch = np.expm1(growth) / np.expm1(log_rates)
    step = ((axes * (stretch * along)[:, None, :]).sum(axis=2) * scale).reshape(gradient.shape)
    promised = (along**2 * stretch * (1 - 0.5 * (1 - rates) * stretch)).sum(axis=1)

    # Only a plain EM step may shrink a weight or a variance without limit.
    least = np.where(leap == 1, 1e-12, 0.25)[:, None]
    mass = np.maximum(1 + step[..., 0], least)
    shift = step[..., 1] / mass
    variance = np.maximum(1 + _ROOT_2 * step[..., 2] / mass - shift**2, least)
    weights = np.maximum(weights * mass, 1e-30)
    weights /= weights.sum(axis=1, keepdims=True)
    return np.stack([weights, means + sds * shift, np.maximum(sds * np.sqrt(variance), floor)], axis=1), promised


def _batch_moments(
    processor: Processor, values: Floats, counts: Floats, active: Integers, parameters: Floats
) -> _Moments:
    xp = processor.xp

    def of_block(block: slice) -> _Moments:
        rows = xp.asarray(active[block])
        return _moments(xp, xp.take(values, rows, axis=0), xp.take(counts, rows, axis=0), parameters[block])

    parts = processor.blocks(of_block, len(active), values.shape[1], parameters[0].size)
    loglik, within, between = (np.concatenate(part) for part in zip(*parts, strict=True))
    return loglik, within, between


def _moments(xp: Any, values: Floats, counts: Floats | None, parameters: Floats) -> _Moments:
    """The E step on lines of values: the log likelihood, and second moments of the scores.

    A component's scores are 1, u and (u² - 1)/√2 for the standardised value u, which are orthonormal under it.
    """
    weights, means, sds = parameters[:, 0], parameters[:, 1], parameters[:, 2]
    local = xp.asarray(np.array([np.log(weights / sds) - 0.5 * np.log(2 * np.pi), means, 1 / sds])[..., None])
    u = (values[:, None, :] - local[1, ...]) * local[2, ...]
    square = u * u
    log_joint = local[0, ...] - 0.5 * square
    peak = xp.max(log_joint, axis=1, keepdims=True)
    joint = xp.exp(xp.maximum(log_joint - peak, -200.0))
    total = xp.sum(joint, axis=1, keepdims=True)
    log_density = (peak + xp.log(total))[:, 0, :]
    scores = xp.stack([xp.ones_like(u), u, (square - 1) / _ROOT_2], axis=2)
    shared = scores * (joint / total)[:, :, None, :]
    counted = shared
    if counts is not None:
        counted, log_density = shared * counts[:, None, None, :], log_density * counts
    flat = (values.shape[0], 3 * means.shape[1], values.shape[1])
    between = xp.reshape(counted, flat) @ xp.reshape(shared, flat).mT
    return to_host(xp.sum(log_density, axis=1)), to_host(counted @ scores.mT), to_host(between)
