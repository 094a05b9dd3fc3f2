"""One cutoff, which leaves nobody Indeterminate."""

import math
from dataclasses import dataclass, replace

import numpy as np

from twocutoff_polars._errors import OptionError, check_choice, check_proportion
from twocutoff_polars._rules.base import ESTIMATORS, Cutoffs, Rule, percent
from twocutoff_polars._runtime.arrays import Floats
from twocutoff_polars._stats.quantiles import rate_limits, sample_quantile
from twocutoff_polars._stats.sample import CASE, CONTROL, Ranked, Sample
from twocutoff_polars._stats.values import STORED_DIGITS
from twocutoff_polars._stats.variance import Tails, design_effect_at

_TIE = 1e-12  # indices as close as this differ only by rounding
_LAST_DIGITS = 2 * 10.0 ** (1 - STORED_DIGITS)  # storing a cutoff moves it by less than this share


@dataclass(frozen=True)
class Single(Rule):
    name = "single"
    title = "Single"

    sens_target: float | None = None
    spec_target: float | None = None
    estimator: str = "population"

    def __post_init__(self) -> None:
        check_choice("estimator", self.estimator, ESTIMATORS)
        for name in self.promises:
            self._set(name, check_proportion(name, getattr(self, name), one=True))
        if len(self.promises) > 1:
            raise OptionError(
                "One cutoff holds one target. For both sens_target and spec_target, use cutoffs_empirical."
            )

    @property
    def needs(self) -> tuple[str, ...]:
        return ("outcome",)

    @property
    def boundary(self) -> str:
        return "positive"

    @property
    def bootstrapped(self) -> bool:
        return False

    def describe(self, values: str) -> str:
        if self.sens_target:
            goal = f"gives at least {percent(self.sens_target)} sensitivity"
        elif self.spec_target:
            goal = f"gives at least {percent(self.spec_target)} specificity"
        else:
            goal = "has the highest sum of sensitivity and specificity (Youden's index)"
        return f"The one cutoff is the value of the {values} that {goal}. A value on it is Positive."

    def derive(self, sample: Sample) -> Cutoffs:
        """Rounding moves the two ends apart. The lower one keeps a value that lay on the cutoff Positive."""
        found = super().derive(sample)
        return replace(found, rule_in=found.rule_out)

    def solve(self, sample: Sample) -> Cutoffs:
        cases, controls = sample.classes
        if not len(cases) or not len(controls):
            return Cutoffs(flags=("too_few",))
        quantile = ESTIMATORS[self.estimator].quantile
        if self.sens_target:
            cutoff = quantile(cases, self.sens_target)
        elif self.spec_target:
            past_a_control = _next_above(-sample_quantile(controls.mirrored(), self.spec_target), sample)
            cutoff = max(past_a_control, -quantile(controls.mirrored(), self.spec_target))
        else:
            cutoff = _youden(cases, controls)
        cutoffs = Cutoffs(cutoff, cutoff, ("unreachable",) if math.isinf(cutoff) else ())
        return cutoffs.flagged("small_sample") if self._is_small(sample, cutoffs) else cutoffs

    def exact_limits(self, sample: Sample, level: float) -> Floats:
        """Youden's cutoff gets none. It is the place of a flat maximum, for which the bootstrap does not hold."""
        cases, controls = sample.classes
        lower = upper = math.nan
        if len(cases) and len(controls):
            tails = Tails.of(cases, controls)
            if self.sens_target:
                effect = design_effect_at(sample, CASE, self.sens_target)
                lower, upper = rate_limits(tails, self.sens_target, level, effect)
            elif self.spec_target:
                effect = design_effect_at(sample, CONTROL, self.spec_target)
                mirrored = rate_limits(tails.mirrored(), self.spec_target, level, effect)
                lower, upper = -mirrored[1], _next_above(-mirrored[0], sample)
        return np.array([(lower, upper), (lower, upper)])


def _youden(cases: Ranked, controls: Ranked) -> float:
    """The best cutoff is always a case's value. Of equally good ones, this is the highest."""
    index = controls.below(cases.values) / controls.total - cases.below(cases.values) / cases.total
    return float(cases.values[index >= index.max() - _TIE][-1])


def _next_above(value: float, sample: Sample) -> float:
    """The lowest value of a case or a control that, as a stored cutoff, leaves `value` Negative; else infinity."""
    clear = value + abs(value) * _LAST_DIGITS
    return float(min(own.values.min(where=own.values > clear, initial=math.inf) for own in sample.classes))
