"""Cutoffs read straight from the values of the cases and the controls."""

import math
from dataclasses import dataclass

import numpy as np

from twocutoff_polars._errors import OptionError, check_integer, check_proportion
from twocutoff_polars._rules.base import FEWEST, Cutoffs, Rule, percent
from twocutoff_polars._runtime.arrays import Array
from twocutoff_polars._stats.quantiles import (
    highest_clearing,
    highest_guaranteeing,
    highest_keeping,
    mirrored,
    quantile_interval,
)
from twocutoff_polars._stats.resampling import one_row_per_subject
from twocutoff_polars._stats.sample import Sample


@dataclass(frozen=True)
class Empirical(Rule):
    name = "empirical"
    title = "Empirical"
    bootstrap_holds_from = 300

    sens_target: float | None = None
    spec_target: float | None = None
    npv_target: float | None = None
    ppv_target: float | None = None
    prevalence: float | None = None
    confidence: float | None = None
    seed: int = 123

    def __post_init__(self) -> None:
        self._set("seed", check_integer("seed", self.seed, 0))
        for name, value in vars(self).items():
            if value is not None and name != "seed":
                self._set(name, check_proportion(name, value, one=name.endswith("_target")))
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
        return self.predictive

    def describe(self, values: str) -> str:
        names = ("sensitivity", "NPV", "specificity", "PPV")
        targets = zip((self.sens_target, self.npv_target, self.spec_target, self.ppv_target), names, strict=True)
        text = f"The cutoffs are the observed values of the {values} that give at least "
        text += " and ".join(f"{percent(target)} {name}" for target, name in targets if target)
        if self.prevalence:
            text += f" at a prevalence of {percent(self.prevalence)}"
        if self.confidence:
            text += f", each with {percent(self.confidence)} confidence"
        return text + "."

    def solve(self, sample: Sample) -> Cutoffs:
        if not all(map(len, sample.classes)):
            return Cutoffs(flags=("too_few",))
        if self.confidence is not None:
            sample = one_row_per_subject(sample, self.seed)
        cutoffs = self._of_classes(*sample.classes)
        return cutoffs.flagged("small_sample") if min(map(len, sample.classes)) < FEWEST else cutoffs

    def _of_classes(self, cases: Array, controls: Array) -> Cutoffs:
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
        """Order statistics, for each side that is set by a sensitivity or a specificity."""
        cases, controls = one_row_per_subject(sample, seed).classes
        limits = np.full((2, 2), np.nan)
        if self.sens_target is not None:
            limits[0] = quantile_interval(cases, self.sens_target, level)
        if self.spec_target is not None:
            limits[1] = mirrored(np.array(quantile_interval(mirrored(controls), self.spec_target, level)))
        for end in (0, 1):  # the limits of crossed cutoffs merge, as the cutoffs do
            merged = Cutoffs(*limits[:, end]).merged()
            limits[:, end] = merged.rule_out, merged.rule_in
        return limits
