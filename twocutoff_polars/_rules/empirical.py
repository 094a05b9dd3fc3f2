"""Cutoffs that are empirical quantiles of the cases and the controls, or that meet a predictive value."""

import math
from dataclasses import dataclass, replace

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
from twocutoff_polars._stats.ranked import Ranked
from twocutoff_polars._stats.resampling import one_row_per_subject
from twocutoff_polars._stats.sample import CASE, CONTROL, Sample, Samples
from twocutoff_polars._stats.variance import Tails, design_effect_of

type _Goal = tuple[float | None, float | None, float | None]  # a rate or a predictive value, and the kept class's share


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
        if self.confidence is not None and self.estimator == "sample":
            raise OptionError(
                'confidence= sets the cutoffs by itself, so estimator="sample" would change nothing. Pass one.'
            )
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
        return ("outcome", "subject")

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
            text += " in the population, on average, by counting one unseen error beyond each"
            text += "" if self.predictive else " (the type 6 quantile)"
        return text + "." if self.predictive else text + ". Any cutoffs that crossed were replaced by their midpoint."

    def solve(self, samples: Samples) -> Cutoffs:
        if self.confidence is not None and samples.rows.subject is not None:
            chosen = [replace(one_row_per_subject(one, self.seed), subject=None) for one in samples]
            return self.derive(Samples.joined(chosen))
        cutoffs = self._of_classes(*samples.classes)
        return cutoffs.flagged(unreachable=cutoffs.infinite, small_sample=self._is_small(samples, cutoffs))

    def exact_limits(self, samples: Samples, level: float) -> Floats:
        (cases, controls), limits = samples.classes, np.empty((len(samples), 2, 2))
        plain = cases.even & controls.even & (samples.rows.subject is None and not self.predictive)
        if self.sens_target and self.spec_target:  # order statistics, which are all that plain rows need
            limits[:, 0] = quantile_interval(cases, self.sens_target, level)
            limits[:, 1] = quantile_interval(controls.mirrored(), self.spec_target, level)
        for group in np.flatnonzero(~plain).tolist():
            sample, tails = samples[group], Tails.of(cases.group(group), controls.group(group))
            limits[group, 0] = _limits(tails, self._rule_out, level, sample, CASE)
            limits[group, 1] = _limits(tails.mirrored(), self._rule_in, level, sample, CONTROL)
        limits[:, 1] = -limits[:, 1, ::-1]
        for end in (0, 1):  # the limits of crossed cutoffs merge, as the cutoffs do
            limits[:, :, end] = Cutoffs(limits[:, 0, end], limits[:, 1, end]).merged().pairs
        return limits

    def _of_classes(self, cases: Ranked, controls: Ranked) -> Cutoffs:
        def up_to(limits: Cutoffs) -> Cutoffs:
            return Cutoffs(
                self._side(cases, controls, self._rule_out, limits.rule_out),
                -self._side(controls.mirrored(), cases.mirrored(), self._rule_in, -limits.rule_in),
            )

        endless = np.full(len(cases.groups), np.inf)
        cutoffs = up_to(Cutoffs(endless, -endless)).merged()
        if self.predictive and (crossed := cutoffs.flags["single_cutoff"]).any():
            # A smaller zone need not keep its predictive value, so each side is solved again up to the midpoint.
            again = up_to(Cutoffs(*np.where(crossed, cutoffs.rule_out, [endless, -endless])))
            return again.flagged(single_cutoff=crossed & (again.rule_out == again.rule_in))
        return cutoffs

    def _side(self, kept: Ranked, cleared: Ranked, goal: _Goal, limits: Floats) -> Floats:
        (rate, predictive, prevalence), estimator = goal, ESTIMATORS[self.estimator]
        if rate is None:
            assert predictive is not None
            return np.array(
                [
                    estimator.predictive_cutoff(kept.group(group), cleared.group(group), predictive, prevalence, limit)
                    for group, limit in enumerate(limits.tolist())
                ]
            )
        if self.confidence is not None:
            return highest_guaranteeing(kept, rate, self.confidence)
        return np.minimum(estimator.quantile(kept, rate), limits)


def _limits(tails: Tails, goal: _Goal, level: float, sample: Sample, kept: int) -> tuple[float, float]:
    """`kept` is the outcome that `tails` has as its cases."""
    rate, predictive, prevalence = goal
    if rate is not None:
        return rate_limits(tails, rate, level)
    assert predictive is not None
    end = sample_predictive_cutoff(tails.cases, tails.controls, predictive, prevalence, math.inf)
    labelled = sample.outcome >= 0
    zone = labelled & ((sample.marker if kept == CASE else -sample.marker) <= end)
    effect = design_effect_of(sample, zone if zone.any() else labelled, sample.outcome == kept)
    return predictive_limits(tails, predictive, prevalence, level, effect)
