"""What becomes of the zones when an assay multiplies each value by a log-normal factor with median 1 + bias.

A rounded result stands for all the values within half a step of it, and is rounded again after the error.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
lazy from scipy.special import ndtr

from twocutoff_polars._runtime.arrays import Array, Floats, Integers, Mask
from twocutoff_polars._stats.inference import ratio
from twocutoff_polars._stats.proportions import GRAY, METRICS, estimates
from twocutoff_polars._stats.sample import Sample, row_hash
from twocutoff_polars._stats.values import distinct, sums_by

EXPECTED = [*METRICS, "pct_reclassified"]
_REACH, _HALVINGS = 16.0, 26  # a search covers factors up to e^16 either way, and ends within a millionth
_FINEST_STEP = 1e-4  # of a value; finer rounding changes nothing that shows
_FARTHEST = 9  # SDs of the error, beyond which a normal tail is lost in the rounding of a double
_ON_GRID = 0.01  # in steps: the most by which a value that was stored with few digits misses its place
_ON_CUTOFF = 1e-6  # in steps: the arithmetic's own error
_UNEVEN = 1.6  # the ratio of two gaps that are both one step, as 2 and 3 are for a step of 2.5


class Rounding(NamedTuple):
    """For each row: the step that its value was rounded to, or 0, and how its class's density slopes over that step."""

    step: Floats
    tilt: Floats  # from -1 to 1: the density at the step's upper end over that at its middle, less 1

    @classmethod
    def of(cls, sample: Sample) -> Rounding:
        """Of one group, whose marker is not negative. Results that are off the others' grid count as exact."""
        values, none = sample.marker, np.zeros(len(sample))
        different, counts = np.unique(values, return_counts=True)
        if len(gaps := np.diff(different[counts > 1])) == 0:
            return cls(none, none)
        gaps = np.diff(different) if len(gaps) < 5 else gaps  # so few ties may lie several steps apart
        if len(usual := _usual_gaps(gaps)) < 2:
            return cls(none, none)
        positive = different[different > usual.mean() / 2]
        step = float(np.median(positive / np.rint(positive / usual.mean())))
        places, slack = np.rint(values / step), max(_ON_GRID * step, float(np.ptp(usual)))
        rounded = (np.abs(values - step * places) < slack) & (places < 1 / _FINEST_STEP)
        if rounded.mean() < 0.5:
            return cls(none, none)
        places = np.where(rounded, places, 0).astype(np.intp)
        cell = 3 * (places + 1) + sample.outcome + 1  # so a class's neighbours are three cells away
        weight = np.where(sample.outcome >= 0, np.nan_to_num(sample.label_weight_or_ones()), 1)
        mass = sums_by(cell, weight * rounded * (1 + (places == 0)), cell.max() + 4)  # zero has half a step
        # The lowest and the highest value may be an assay's limits, beyond which nothing is seen.
        inner = places > places[rounded].min(), places < places[rounded].max()
        rise = inner[0] * (mass[cell] - mass[cell - 3]) + inner[1] * (mass[cell + 3] - mass[cell])
        tilt = np.nan_to_num(ratio(rise, 2 * mass[cell] * np.add(*inner, dtype=float))).clip(-1, 1)
        return cls(step * rounded, tilt * rounded)


def _usual_gaps(gaps: Floats) -> Floats:
    """Those that are one step of the rounding: the gaps of the commonest size.

    Results that were converted to another unit, and rounded again, have two sizes that differ in the last digit.
    """
    _, kind, often = np.unique(np.log(gaps).round(2), return_inverse=True, return_counts=True)
    commonest = np.argsort(-often, kind="stable")
    of_two_sizes = gaps[np.isin(kind, commonest[:2])]
    converted = 2 * len(of_two_sizes) > len(gaps) and of_two_sizes.max() < _UNEVEN * of_two_sizes.min()
    return of_two_sizes if converted and often.max() > 1 else gaps[kind == commonest[0]]


def nearest_results(values: Floats, step: Floats, cutoffs: Floats) -> Floats:
    """For one group's rows, the result that the rounding allows next to each one's cutoff. NaN for an exact value."""
    with np.errstate(all="ignore"):
        steps = np.rint((cutoffs - values) / step)
        on_grid = values + step * steps
        on_grid = np.where(np.abs(on_grid - cutoffs) < _ON_CUTOFF * step, cutoffs, on_grid)
    if not len(recorded := distinct(values[step > 0])):
        return np.full(len(values), np.nan)
    closest = recorded[((recorded[1:] + recorded[:-1]) / 2).searchsorted(on_grid)]
    nearest: Floats = np.select([steps == 0, np.abs(closest - on_grid) < step / 2], [values, closest], on_grid)
    return nearest


def share_below(factor: Floats, reach: Floats, tilt: Floats, cv: float, bias: Floats) -> Floats:
    """The probability that the error leaves a value under `factor` times what it was said to be.

    It truly lay from 1 - `reach` to 1 + `reach` times that, with a density that is linear, as `Rounding` has it.
    """
    spread = max(math.sqrt(math.log1p(cv**2)), 1e-15)
    bound = factor.clip(1e-100, 1e100) / (1 + bias)  # no factor takes a value down to a cutoff of zero or less
    shares: Floats = ndtr(np.log(bound) / spread)
    margin = math.exp(_FARTHEST * spread)
    near = np.flatnonzero((reach > 0) & (bound * margin > 1 - reach) & (bound / margin < 1 + reach))
    bound, reach, tilt = bound[near], reach[near], tilt[near]
    ends = np.array([1 - reach, 1 + reach])
    z = np.log(bound / ends.clip(1e-200)) / spread
    below = ndtr(z)
    # The integrals of Φ(z), and of the true value times that, between the two ends.
    plain, moment = (
        np.diff(ends**k * below + (bound * math.exp(k * spread**2 / 2)) ** k * ndtr(-z - k * spread), axis=0)[0] / k
        for k in (1, 2)
    )
    shares[near] = ((plain + tilt * (moment - plain) / reach) / (2 * reach)).clip(0, 1)
    return shares


def merged(sample: Sample, columns: Sequence[Array]) -> tuple[Sample, Integers]:
    """One row for all that agree in outcome, zone and `columns`, with their weight. Also gives that row's number."""
    assert sample.zone is not None
    parts = [own.astype(float).view(np.uint64) for own in (sample.outcome, sample.zone, *columns)]
    _, rows, kind = np.unique(row_hash(parts), return_index=True, return_inverse=True)
    weight = sums_by(kind, sample.weight)
    p_verified = None
    if sample.p_verified is not None:
        p_verified = np.where(weight > 0, ratio(weight, sums_by(kind, sample.label_weight)), 1)
    return replace(sample.take(rows), weight=weight, p_verified=p_verified), rows


def expected_tables(sample: Sample, probabilities: Floats, group: Integers, groups: int) -> Floats:
    """Each group's 3×2 table, in which every row is spread over the zones by its `probabilities`."""
    cell, weight = 3 * group.astype(np.intp) + sample.outcome + 1, sample.label_weight
    in_zones = [sums_by(cell, own if weight is None else own * weight, 3 * groups) for own in probabilities]
    return np.hstack([own.reshape(-1, 3)[:, 1:] for own in in_zones])


def expected_metrics(sample: Sample, probabilities: Floats, group: Integers, groups: int, everyone: bool) -> Floats:
    """For each group, the columns in EXPECTED. Every row has a zone.

    `everyone` says that the percentages are those of all rows, with an outcome or without.
    """
    tables, label_weight = expected_tables(sample, probabilities, group, groups), sample.label_weight_or_ones()
    metrics = dict(zip(METRICS, estimates(tables).T, strict=True))
    weight = np.where(sample.outcome >= 0, label_weight, 0)
    if everyone:
        weight = np.ones(len(sample)) if sample.weight is None else sample.weight

    total = np.bincount(group, weight, groups)

    def percent(of_rows: Floats) -> Floats:
        share = ratio(np.bincount(group, weight * of_rows, groups), total)
        return np.where(np.isnan(tables).any(axis=1), np.nan, 100 * share)

    metrics["pct_indeterminate"] = percent(probabilities[GRAY])
    metrics["pct_reclassified"] = percent(1 - probabilities[sample.zone, np.arange(len(sample))])
    return np.column_stack([metrics[name] for name in EXPECTED])


def turning_points(reached: Callable[[Floats], Mask], count: int) -> tuple[Floats, Floats]:
    """For `count` conditions that turn true as a log factor rises: the last one before that, and the first after.

    Both are infinite for a condition that never turns. Zero is tried first, so it never lies between them.
    """
    before, after = np.full(count, -_REACH), np.full(count, _REACH)
    for _ in range(_HALVINGS):
        middle = (before + after) / 2
        past = reached(middle)
        before, after = np.where(past, before, middle), np.where(past, middle, after)
    beyond = np.select([before == -_REACH, after == _REACH], [-np.inf, np.inf], 0)
    return before + beyond, after + beyond
