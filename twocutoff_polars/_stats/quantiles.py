"""Quantiles as cutoffs, and their confidence limits. Each function is written for the rule-out side.

Those that give arrays take many groups at once, each with a value. Those that give numbers take one group.

The limits are order statistics where rows weigh the same. Otherwise they invert a score test: they enclose the cutoffs
at which it cannot tell the metric from its target.
"""

import math
from bisect import bisect_right
from functools import lru_cache

import numpy as np
lazy from scipy.special import betaincc

from twocutoff_polars._runtime.arrays import Floats, Mask
from twocutoff_polars._stats.inference import ratio, z_score
from twocutoff_polars._stats.ranked import Ranked
from twocutoff_polars._stats.values import distinct, rank_edges, tie_starts
from twocutoff_polars._stats.variance import Tails, design_effect_at, with_pseudo_observation

_SMALLEST_ZONE = 20  # rows: the fewest in which one error still meets a target of 95%
_FEWEST_ROWS = 5  # in a zone that also counts an unseen error; benchmarks/defaults_study.py has what that delivers
SHORTFALL = 0.005  # of a target, which is lost in rounding it to a percentage
_MISSED = 1 / 3  # of a thinly sampled case; it serves the clinic of benchmarks/verification_study.py
_MOST_CUTOFFS = 4000  # that are tried in each class, for speed
_ROUNDING = 1e-12


def quantile(own: Ranked, share: float) -> float:
    """R's type 7, in which each value sits at the middle of its weight."""
    if own.weights is not None:  # tied values share a place, so that their order cannot matter
        starts = tie_starts(own.values)
        first, last = own.mass(starts), own.mass(np.append(starts[1:], len(own)))
        half = (last - first) / np.diff(starts, append=len(own)) / 2
        places = np.column_stack([first + half, last - half]).ravel()
        return float(np.interp(places[0] + share * np.ptp(places), places, own.values[starts].repeat(2)))
    below, part = divmod(share * (len(own) - 1), 1)
    low, high = own.values[int(below)], own.values[min(int(below) + 1, len(own) - 1)]
    return float(low + part * (high - low))


def sample_quantile(cases: Ranked, share: Floats | float) -> Floats:
    """For each group, the largest value with at least `share` of `cases` at or above it."""
    lost = cases.count_within((1 - share + _ROUNDING) * cases.totals)
    return cases.at(np.minimum(lost, cases.sizes - 1))


def population_quantile(cases: Ranked, share: Floats | float) -> Floats:
    """The value that has `share` of the population at or above it, on average. It is never above `sample_quantile`.

    This is Hyndman and Fan's type 6: the k-th of n values has k/(n + 1) of the population below it. Under weights, k is
    the weight up to and with that value, and the 1 is a mean weight. Where the other class shows that rows further out
    were sampled more thinly than that value, a case among them may have been missed, and room is left for part of one.

    With repeat visits, the 1 is a person, who counts for as many rows as the design effect.
    """
    if cases.subjects is not None:
        further_rows = _design_effect_for(share, cases) - 1
        share = (share + further_rows * (share - 0.5) / (cases.sizes + 1)).clip(0, 1)
    value, step = _type_6(cases, share)
    thinner = np.maximum(_weight_of_one(value, cases) - step, 0)
    return _type_6(cases, np.minimum(share + _MISSED * thinner / cases.totals, 1))[0] if thinner.any() else value


def _type_6(cases: Ranked, share: Floats | float) -> tuple[Floats, Floats]:
    """The quantile, and the weight of the case at it or just above it."""
    value = sample_quantile(cases, share)
    first, end = cases.count_below(value), cases.count_below(value, "right")
    below = cases.mass(first)
    step = (cases.mass(end) - below) / (end - first)  # tied values share their weight, so their order cannot matter
    part = ((1 - share) * cases.totals * (1 + 1 / cases.sizes) - below) / step
    previous = cases.at(np.maximum(first - 1, 0))
    return np.where(part > 1 - _ROUNDING, value, previous + np.maximum(part, 0) * (value - previous)), step


def _weight_of_one(cutoffs: Floats, cases: Ranked) -> Floats:
    """What a case up to the cutoff is expected to weigh, judging by both classes. 0 if weights are even."""
    if cases.other_class is None:
        return np.zeros(len(cutoffs))
    expected = Tails.of(cases, cases.other_class).below(np.nextafter(cutoffs, np.inf))[2][:, 1]
    return np.where(cases.even & cases.other_class.even, 0.0, expected)


def _design_effect_for(share: Floats | float, cases: Ranked) -> Floats:
    """That of repeat visits, on the share of the cases that a cutoff for `share` keeps."""
    return design_effect_at(cases, sample_quantile(cases, share))


def too_few_for(share: float, cutoffs: Floats, cases: Ranked) -> Mask:
    """Where even the lowest case would, on average, have less than `share` of the population above it.

    Under weights, the cases count by what one weighs up to the cutoff. Controls show that too, if none was drawn.
    """
    size: Floats = np.minimum(cases.sizes, ratio(cases.totals, _weight_of_one(cutoffs, cases)))
    size = size / _design_effect_for(share, cases)
    return size / (size + 1) < share - SHORTFALL


def highest_guaranteeing(cases: Ranked, share: float, confidence: float) -> Floats:
    """The largest value with `share` of the population at or above it, at that confidence; else minus infinity."""
    rank = np.array([_safe_rank(size, share, 1 - confidence) for size in cases.sizes.tolist()], np.intp)
    return np.where(rank > 0, cases.at(np.maximum(rank - 1, 0)), -np.inf)


def sample_predictive_cutoff(
    cases: Ranked, controls: Ranked, target: float, prevalence: float | None, limit: float
) -> float:
    """The largest cutoff up to `limit` below which controls are at least `target` of the rows; else minus infinity."""
    return _largest_zone(cases, controls, target, prevalence, limit, unseen=0, fewest=_SMALLEST_ZONE)


def population_predictive_cutoff(
    cases: Ranked, controls: Ranked, target: float, prevalence: float | None, limit: float
) -> float:
    """The same for the population, on average. As in `population_quantile`, the case that ends the zone counts too.

    The zone ends just past its last control, since no row shows what lies between that and the next case.
    """
    end = _largest_zone(cases, controls, target, prevalence, limit, unseen=1, fewest=_FEWEST_ROWS)
    if (effect := design_effect_at(cases, np.array([end])).item()) > 1:
        end = _largest_zone(cases, controls, target, prevalence, limit, unseen=effect, fewest=_FEWEST_ROWS)
    if math.isinf(end) or end == limit:
        return end
    last = float(controls.values[controls.values.searchsorted(end) - 1])
    return max(last + (end - last) / 100, math.nextafter(last, end))


def quantile_interval(cases: Ranked, share: float, level: float) -> Floats:
    """Each group's limits for the value that has `share` of the population at or above it. Rows must weigh the same."""
    confidence = 0.5 + level / 2
    lower = highest_guaranteeing(cases, share, confidence)
    upper = -highest_guaranteeing(cases.mirrored(), 1 - share, confidence)
    return np.column_stack([lower, upper])


def rate_limits(tails: Tails, target: float, level: float) -> tuple[float, float]:
    """For the cutoff that keeps `target` of the cases, whatever they weigh, and however often they come."""
    effect = _design_effect_for(target, tails.cases).item()
    if tails.cases.even.all() and effect == 1:
        [[lower, upper]] = quantile_interval(tails.cases, target, level).tolist()
        return lower, upper
    cases, cutoffs = tails.cases, _candidates(tails)
    totals, squares, expected = tails.below(cutoffs)
    lost = _typical_weights(totals, squares, expected)[:, 1]
    kept = _per(squares[-1, 1] - squares[:, 1], totals[-1, 1] - totals[:, 1])
    variance = cases.total * target * (1 - target) * (target * lost + (1 - target) * kept)
    return _not_rejected(
        cutoffs, totals[:, 1] - (1 - target) * cases.total, effect * variance, effect * lost / 2, level
    )


def predictive_limits(
    tails: Tails, target: float, prevalence: float | None, level: float, effect: float = 1
) -> tuple[float, float]:
    """For the cutoff below which `target` of the people are controls."""
    cutoffs, factor = _candidates(tails), _case_factor(tails.cases, tails.controls, prevalence)
    totals, squares, expected = tails.below(cutoffs)
    right, wrong = (_typical_weights(totals, squares, expected) * [1, factor]).T
    size = totals[:, 0] + factor * totals[:, 1]
    variance = size * target * (1 - target) * (target * wrong + (1 - target) * right)
    return _not_rejected(
        cutoffs, factor * totals[:, 1] - (1 - target) * size, effect * variance, effect * wrong / 2, level
    )


def _largest_zone(
    cases: Ranked, controls: Ranked, target: float, prevalence: float | None, limit: float, unseen: float, fewest: int
) -> float:
    """Controls only raise the predictive value, so the largest zone ends just before a case, or at `limit`."""
    ends = cases.values if math.isinf(limit) else np.append(cases.values[cases.values < limit], limit)
    missed, cleared = np.searchsorted(cases.values, ends), np.searchsorted(controls.values, ends)
    right, wrong = controls.mass(cleared), cases.mass(missed)
    if unseen and target < 1:  # no sample can show that a target of 1 holds in the population
        after = np.searchsorted(cases.values, ends, "right").clip(missed + 1, len(cases))
        of_the_next = (cases.mass(after) - wrong) / np.maximum(after - missed, 1)
        wrong = wrong + unseen * np.maximum(of_the_next, _weight_of_one(ends, cases))
    wrong = wrong * _case_factor(cases, controls, prevalence)
    met = (missed + cleared >= fewest) & (cleared > 0) & (right >= (target - _ROUNDING) * (right + wrong))
    return float(ends[met][-1]) if met.any() else -math.inf


@lru_cache(maxsize=4096)
def _safe_rank(n: int, share: float, alpha: float) -> int:
    """The highest rank whose value has `share` of the population above it, but with probability `alpha`."""
    return bisect_right(range(n), alpha, key=lambda below: betaincc(below + 1, n - below, 1 - share))  # binomial CDF


def _case_factor(cases: Ranked, controls: Ranked, prevalence: float | None) -> float:
    """What a case counts for, beside a control, in a population with this prevalence."""
    return 1.0 if prevalence is None else prevalence * controls.total / ((1 - prevalence) * cases.total)


def _candidates(tails: Tails) -> Floats:
    """Of a large class, only some values are tried. They lie closest at its ends."""
    values = [
        own.values[rank_edges(len(own), _MOST_CUTOFFS)[:-1]] if len(own) > _MOST_CUTOFFS else own.values
        for own in (tails.cases, tails.controls)
    ]
    return distinct(np.concatenate([*values, [np.inf]]))


def _typical_weights(totals: Floats, squares: Floats, expected: Floats) -> Floats:
    """Σw²/Σw, which turns a total weight into Kish's effective sample size."""
    totals, squares = with_pseudo_observation(totals, squares, expected)
    return _per(squares, totals)


def _per(squares: Floats, totals: Floats) -> Floats:
    return squares / np.where(totals > 0, totals, 1)


def _not_rejected(
    cutoffs: Floats, excess: Floats, variance: Floats, slack: Floats, level: float
) -> tuple[float, float]:
    """`excess` is the weight of the cases that each cutoff loses beyond its allowance.

    `slack` is the continuity correction: half of one case.
    """
    reach = z_score(level) * np.sqrt(variance) + slack
    not_too_high = np.flatnonzero(excess <= reach)[-1]
    surely_low = np.flatnonzero((excess < -reach)[: not_too_high + 1] & (slack[: not_too_high + 1] > 0))
    lower = float(cutoffs[min(int(surely_low[-1]), len(cutoffs) - 2)]) if len(surely_low) else -math.inf
    return lower, float(cutoffs[not_too_high])
