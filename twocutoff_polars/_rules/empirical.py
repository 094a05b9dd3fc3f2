"""Cutoffs that are empirical quantiles of the cases and the controls, or that meet a predictive value."""

import math
from dataclasses import dataclass

import numpy as np

from twocutoff_polars._errors import OptionError, check_choice, check_integer, check_proportion
from twocutoff_polars._rules.base import ESTIMATORS, Cutoffs, Rule, percent
from twocutoff_polars._runtime.arrays import Floats
from twocutoff_polars._stats.quantiles import (
    highest_guaranteeing,
    predictive_limits,
    quantile_interval,
    rate_limits,
    sample_predictive_cutoff,
)
from twocutoff_polars._stats.resampling import one_row_per_subject
from twocutoff_polars._stats.sample import CASE, CONTROL, Ranked, Sample
from twocutoff_polars._stats.variance import Tails, design_effect_at, design_effect_of

_Goal = tuple[float | None, float | None, float | None]  # a rate or a predictive value, and the kept class's share


@dataclass(frozen=True)
class Empirical(Rule):
    name = "empirical"
    title = "Empirical"

    sens_target: float | None = None
    spec_target: float | None = None
    npv_target: float | None = None
    ppv_target: float | None = None
    prevalence: float | None = None
    confidence: float | None = None
    seed: int = 123
    estimator: str = "population"

    def __post_init__(self) -> None:
        check_choice("estimator", self.estimator, ESTIMATORS)
        self._set("seed", check_integer("seed", self.seed, 0))
        for name in self.promises:
            self._set(name, check_proportion(name, getattr(self, name), one=name.endswith("_target")))
        for rate, predictive in (("sens_target", "npv_target"), ("spec_target", "ppv_target")):
            if getattr(self, predictive) is None:
                self._set(rate, getattr(self, rate) or 0.95)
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

    @property
    def needs(self) -> tuple[str, ...]:
        return ("outcome",) if self.confidence is None else ("outcome", "subject")

    @property
    def bootstrapped(self) -> bool:
        return False

    @property
    def _rule_out(self) -> _Goal:
        return self.sens_target, self.npv_target, self.prevalence

    @property
    def _rule_in(self) -> _Goal:
        return self.spec_target, self.ppv_target, None if self.prevalence is None else 1 - self.prevalence

    def describe(self, values: str) -> str:
        names = ("sensitivity", "NPV", "specificity", "PPV")
        targets = zip((self.sens_target, self.npv_target, self.spec_target, self.ppv_target), names, strict=True)
        text = f"The cutoffs on the {values} were set to give at least "
        text += " and ".join(f"{percent(target)} {name}" for target, name in targets if target)
        if self.prevalence:
            text += f" at a prevalence of {percent(self.prevalence)}"
        if self.confidence:
            text += f", each with {percent(self.confidence)} confidence"
        elif self.estimator == "population":
            text += " in the population, on average, by counting one unseen error beyond each (the type 6 quantile)"
        return text + "." if self.predictive else text + ". Any cutoffs that crossed were replaced by their midpoint."

    def solve(self, sample: Sample) -> Cutoffs:
        if not all(map(len, sample.classes)):
            return Cutoffs(flags=("too_few",))
        if self.confidence is not None:
            sample = one_row_per_subject(sample, self.seed)
        cutoffs = self._of_classes(*sample.classes)
        return cutoffs.flagged("small_sample") if self._is_small(sample, cutoffs) else cutoffs

    def exact_limits(self, sample: Sample, level: float) -> Floats:
        cases, controls = sample.classes
        if not len(cases) or not len(controls):
            return np.full((2, 2), np.nan)
        plain = sample.subject is None and cases.is_even and controls.is_even
        if self.sens_target and self.spec_target and plain:  # which needs no `Tails`
            rule_out = quantile_interval(cases, self.sens_target, level)
            rule_in = quantile_interval(controls.mirrored(), self.spec_target, level)
        else:
            tails = Tails.of(cases, controls)
            rule_out = _limits(tails, self._rule_out, level, sample, CASE)
            rule_in = _limits(tails.mirrored(), self._rule_in, level, sample, CONTROL)
        limits = np.array([rule_out, (-rule_in[1], -rule_in[0])])
        for end in (0, 1):  # the limits of crossed cutoffs merge, as the cutoffs do
            merged = Cutoffs(*limits[:, end]).merged()
            limits[:, end] = merged.rule_out, merged.rule_in
        return limits

    def _of_classes(self, cases: Ranked, controls: Ranked) -> Cutoffs:
        def rule_out(limit: float = math.inf) -> float:
            return self._side(cases, controls, self._rule_out, limit)

        def rule_in(limit: float = -math.inf) -> float:
            return -self._side(controls.mirrored(), cases.mirrored(), self._rule_in, -limit)

        cutoffs = Cutoffs(rule_out(), rule_in()).merged()
        if cutoffs.flags and self.predictive:
            # A smaller zone need not keep its predictive value, so each side is solved again up to the midpoint.
            low, high = rule_out(cutoffs.rule_out), rule_in(cutoffs.rule_in)
            cutoffs = cutoffs if low == high else Cutoffs(low, high)
        return cutoffs.flagged("unreachable") if math.isinf(cutoffs.rule_in - cutoffs.rule_out) else cutoffs

    def _side(self, kept: Ranked, cleared: Ranked, goal: _Goal, limit: float) -> float:
        rate, predictive, prevalence = goal
        if rate is None:
            assert predictive is not None
            return ESTIMATORS[self.estimator].predictive_cutoff(kept, cleared, predictive, prevalence, limit)
        if self.confidence is not None:
            return highest_guaranteeing(kept, rate, self.confidence)
        return min(ESTIMATORS[self.estimator].quantile(kept, rate), limit)


def _limits(tails: Tails, goal: _Goal, level: float, sample: Sample, kept: int) -> tuple[float, float]:
    """`kept` is the outcome that `tails` has as its cases."""
    rate, predictive, prevalence = goal
    if rate is not None:
        return rate_limits(tails, rate, level, design_effect_at(sample, kept, rate))
    assert predictive is not None
    end = sample_predictive_cutoff(tails.cases, tails.controls, predictive, prevalence, math.inf)
    labelled = sample.outcome >= 0
    zone = labelled & ((sample.marker if kept == CASE else -sample.marker) <= end)
    effect = design_effect_of(sample, zone if zone.any() else labelled, sample.outcome == kept)
    return predictive_limits(tails, predictive, prevalence, level, effect)
