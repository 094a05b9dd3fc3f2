"""The three ways to derive cutoffs from one group's rows, for a marker that rises with disease."""

import math
from dataclasses import dataclass, replace
from typing import ClassVar, TypeAlias

import numpy as np

from twocutoff_polars._errors import OptionError, check_integer, check_proportion, check_switch
from twocutoff_polars._numeric.backend import Array, each_block, picked, spread, threads_for
from twocutoff_polars._numeric.quantiles import (
    highest_clearing,
    highest_guaranteeing,
    highest_keeping,
    mirrored,
    quantile_interval,
)
from twocutoff_polars._numeric.sample import UNLABELLED, Sample
from twocutoff_polars._numeric.smoothing import risk_curve

_FEWEST = 5


@dataclass(frozen=True)
class Cutoffs:
    """NaN means no result, and an infinite cutoff a target that cannot be met."""

    rule_out: float = math.nan
    rule_in: float = math.nan
    flags: tuple[str, ...] = ()
    thresholds: tuple[float, float] = (math.nan, math.nan)

    def flagged(self, *flags: str) -> "Cutoffs":
        return replace(self, flags=self.flags + flags)

    def merged(self) -> "Cutoffs":
        """Cutoffs that cross become their midpoint, which meets both targets."""
        if not self.rule_out > self.rule_in:
            return self
        middle = (self.rule_out + self.rule_in) / 2
        return replace(self, rule_out=middle, rule_in=middle).flagged("single_cutoff")


def _set(rule: object, **values: object) -> None:
    for name, value in values.items():
        object.__setattr__(rule, name, value)


def _sorted_classes(sample: Sample) -> tuple[Array, Array]:
    cases, controls = sample.classes()
    cases.sort()
    controls.sort()
    return cases, controls


def _both_sides(sample: Sample, sens_target: float, spec_target: float) -> tuple[float, float]:
    """The empirical rule, or NaN if a class has too few rows."""
    cases, controls = sample.classes()
    if min(len(cases), len(controls)) < _FEWEST:
        return math.nan, math.nan
    sides = [(cases, sens_target), (np.negative(controls, out=controls), spec_target)]
    rule_out, rule_in = spread(lambda side: highest_keeping(*side), sides, threads_for(len(sample)))
    return rule_out, -rule_in


def _quantile(values: Array, share: float) -> float:
    """R's type 7, at a fraction of the cost of `np.quantile` on a small group."""
    place = share * (len(values) - 1)
    rank = math.floor(place)
    parted = np.partition(values, rank)
    below, above = parted[rank], parted[math.ceil(place) :].min()
    return float(min(below + (place - rank) * (above - below), above))


@dataclass(frozen=True)
class Percentile:
    name: ClassVar[str] = "percentile"
    low_thresh: float = 0.05
    high_thresh: float = 0.70
    low_quantile: float = 0.80
    high_quantile: float = 0.20

    def __post_init__(self) -> None:
        _set(self, **{name: check_proportion(name, value, zero=True, one=True) for name, value in vars(self).items()})
        if self.low_thresh > self.high_thresh:
            raise OptionError(f"low_thresh ({self.low_thresh}) must not be above high_thresh ({self.high_thresh}).")

    def derive(self, sample: Sample, risk: Array) -> Cutoffs:
        marker = sample.marker
        if np.isnan(risk).all():
            return Cutoffs(flags=("too_few",))
        low, high = picked(marker, risk < self.low_thresh), picked(marker, risk >= self.high_thresh)
        flags: tuple[str, ...] = ("fallback",)
        if min(len(low), len(high)) >= _FEWEST:
            rule_out = _off_the_floor(marker, _quantile(low, self.low_quantile))
            rule_in = _quantile(high, self.high_quantile)
            rule_in = rule_in if rule_in < marker.max() else -_off_the_floor(-marker, -rule_in)
            if rule_out <= rule_in:
                return Cutoffs(rule_out, rule_in)
            flags = ("crossed", "fallback")
        return Cutoffs(_quantile(marker, 0.05), _quantile(marker, 0.95), flags)


def _off_the_floor(marker: Array, cutoff: float) -> float:
    """A cutoff on a tied minimum moves to the next value, so that rows at the assay floor are ruled out."""
    if cutoff > marker.min():
        return cutoff
    above = marker[marker > cutoff]
    return float(above.min()) if 0 < len(above) < len(marker) - 1 else cutoff


@dataclass(frozen=True)
class SensSpec:
    name: ClassVar[str] = "sensspec"
    sens_target: float = 0.80
    spec_target: float = 0.80
    enforce_targets: bool = True

    def __post_init__(self) -> None:
        check_switch("enforce_targets", self.enforce_targets)
        for name in ("sens_target", "spec_target"):
            _set(self, **{name: check_proportion(name, getattr(self, name), one=True)})

    def derive(self, sample: Sample, risk: Array) -> Cutoffs:
        unscored = np.isnan(risk)
        scored = ~unscored if unscored.any() else slice(None)
        by_risk = Sample(risk[scored], sample.outcome[scored])
        thresholds = _both_sides(by_risk, self.sens_target, self.spec_target)
        if math.isnan(thresholds[0]):
            return Cutoffs(flags=("too_few",))
        empirical = _both_sides(sample, self.sens_target, self.spec_target)
        curve = risk_curve(sample.marker[scored], by_risk.marker)
        mapped = curve.first_reaching(thresholds[0]), curve.last_within(thresholds[1])
        rule_out, rule_in = (e if math.isnan(m) else m for m, e in zip(mapped, empirical, strict=True))
        flags: tuple[str, ...] = ("isotonic",) if curve.isotonic else ()
        if self.enforce_targets and (rule_out > empirical[0] or rule_in < empirical[1]):
            rule_out, rule_in, flags = min(rule_out, empirical[0]), max(rule_in, empirical[1]), (*flags, "widened")
        return Cutoffs(rule_out, rule_in, flags, thresholds).merged()


@dataclass(frozen=True)
class Empirical:
    name: ClassVar[str] = "empirical"
    sens_target: float | None = None
    spec_target: float | None = None
    npv_target: float | None = None
    ppv_target: float | None = None
    prevalence: float | None = None
    confidence: float | None = None
    seed: int = 123

    def __post_init__(self) -> None:
        _set(self, seed=check_integer("seed", self.seed, 0))
        for name, value in vars(self).items():
            if value is not None and name != "seed":
                _set(self, **{name: check_proportion(name, value, one=name.endswith("_target"))})
        for rate, predictive in (("sens_target", "npv_target"), ("spec_target", "ppv_target")):
            if getattr(self, predictive) is None:
                _set(self, **{rate: getattr(self, rate) or 0.95})
            elif getattr(self, rate) is not None:
                raise OptionError(f"{rate} and {predictive} set the same cutoff. Give one of them.")
        if self.predictive and self.confidence is not None:
            raise OptionError("confidence= works with sens_target and spec_target, not with npv_target or ppv_target.")
        if not self.predictive and self.prevalence is not None:
            raise OptionError(
                "prevalence= changes cutoffs only with npv_target or ppv_target. For predictive values at another "
                "prevalence, use evaluate(prevalence=...)."
            )

    @property
    def predictive(self) -> bool:
        return self.npv_target is not None or self.ppv_target is not None

    def derive(self, sample: Sample, risk: Array | None = None) -> Cutoffs:
        cases, controls = _sorted_classes(sample)
        if not len(cases) or not len(controls):
            return Cutoffs(flags=("too_few",))
        if self.confidence is not None and sample.subject is not None:
            cases, controls = _sorted_classes(one_row_per_subject(sample, self.seed))
        cutoffs = self.of_classes(cases, controls)
        return cutoffs.flagged("small_sample") if min(len(cases), len(controls)) < _FEWEST else cutoffs

    def of_classes(self, cases: Array, controls: Array) -> Cutoffs:
        """The cutoffs, given each class's sorted values."""
        rarity = None if self.prevalence is None else 1 - self.prevalence

        def rule_out(limit: float = math.inf) -> float:
            return self._side(cases, controls, self.sens_target, self.npv_target, self.prevalence, limit)

        def rule_in(limit: float = -math.inf) -> float:
            return -self._side(mirrored(controls), mirrored(cases), self.spec_target, self.ppv_target, rarity, -limit)

        cutoffs = Cutoffs(rule_out(), rule_in()).merged()
        if cutoffs.flags and self.predictive:
            # A smaller zone need not keep its predictive value, so each side is solved again up to the midpoint.
            low, high = rule_out(cutoffs.rule_out), rule_in(cutoffs.rule_in)
            cutoffs = cutoffs if low == high else Cutoffs(low, high)
        return cutoffs.flagged("unreachable") if math.isinf(cutoffs.rule_in - cutoffs.rule_out) else cutoffs

    def _side(
        self,
        kept: Array,
        cleared: Array,
        rate: float | None,
        predictive: float | None,
        prevalence: float | None,
        limit: float,
    ) -> float:
        if rate is None:
            assert predictive is not None
            return highest_clearing(kept, cleared, predictive, prevalence, limit)
        if self.confidence is not None:
            return highest_guaranteeing(kept, rate, self.confidence)
        return min(highest_keeping(kept, rate), limit)

    def exact_limits(self, sample: Sample, level: float, seed: int) -> Array:
        """Rows (rule-out, rule-in) of (lower, upper) order-statistic limits; NaN for a side set by NPV or PPV."""
        cases, controls = _sorted_classes(sample if sample.subject is None else one_row_per_subject(sample, seed))
        limits = np.full((2, 2), np.nan)
        if self.sens_target is not None:
            limits[0] = quantile_interval(cases, self.sens_target, level)
        if self.spec_target is not None:
            limits[1] = mirrored(np.array(quantile_interval(mirrored(controls), self.spec_target, level)))
        return limits


def one_row_per_subject(sample: Sample, seed: int) -> Sample:
    """A seeded choice among each subject's labelled rows."""
    sample = sample.take(sample.outcome != UNLABELLED)
    assert sample.subject is not None
    shuffled = np.random.default_rng(seed).permutation(sample.order())
    return sample.take(shuffled[np.unique(sample.subject[shuffled], return_index=True)[1]])


Rule: TypeAlias = Percentile | SensSpec | Empirical
RULES: dict[str, type[Rule]] = {"percentile": Percentile, "sensspec": SensSpec, "empirical": Empirical}


def derive(rule: Rule, sample: Sample, risk: Array | None) -> Cutoffs:
    """A group's cutoffs, or the flag that says why it has none."""
    if len(sample) > 1 and sample.marker.min() == sample.marker.max():
        return Cutoffs(flags=("constant",))
    cutoffs = rule.derive(sample, risk)
    rule_out, rule_in = (_snapped(cutoff, sample.marker) for cutoff in (cutoffs.rule_out, cutoffs.rule_in))
    return replace(cutoffs, rule_out=rule_out, rule_in=rule_in)


def _snapped(cutoff: float, marker: Array) -> float:
    """The midpoint of 0.30 and 0.34 lies on a recorded 0.32, whichever way its last bit was rounded."""
    if not math.isfinite(cutoff):
        return cutoff
    low, high = cutoff - 4 * math.ulp(cutoff), cutoff + 4 * math.ulp(cutoff)
    near = np.concatenate(each_block(lambda rows: (v := marker[rows])[(v >= low) & (v <= high)], len(marker)))
    return float(near[0]) if len(near) and near.min() == near.max() else cutoff
