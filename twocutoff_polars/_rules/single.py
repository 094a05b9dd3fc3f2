"""One cutoff, which leaves nobody Indeterminate."""

from dataclasses import dataclass, replace

import numpy as np

from twocutoff_polars._errors import OptionError, check_choice, check_proportion
from twocutoff_polars._rules.base import ESTIMATORS, Cutoffs, Rule, percent
from twocutoff_polars._runtime.arrays import Floats
from twocutoff_polars._stats.quantiles import rate_limits, sample_quantile
from twocutoff_polars._stats.ranked import Ranked
from twocutoff_polars._stats.sample import Samples
from twocutoff_polars._stats.values import STORED_DIGITS
from twocutoff_polars._stats.variance import Tails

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
        return ("outcome", "subject")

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
        if self.promises and self.estimator == "population":
            goal += " in the population, on average"
        return f"The one cutoff is the value of the {values} that {goal}. A value on it is Positive."

    def derive(self, samples: Samples) -> Cutoffs:
        """Rounding moves the two ends apart. The lower one keeps a value that lay on the cutoff Positive."""
        found = super().derive(samples)
        return replace(found, rule_in=found.rule_out)

    def solve(self, samples: Samples) -> Cutoffs:
        (cases, controls), quantile = samples.classes, ESTIMATORS[self.estimator].quantile
        if self.sens_target:
            cutoff = quantile(cases, self.sens_target)
        elif self.spec_target:
            past_a_control = _next_above(-sample_quantile(controls.mirrored(), self.spec_target), samples)
            cutoff = np.maximum(past_a_control, -quantile(controls.mirrored(), self.spec_target))
        else:
            cutoff = np.array([_youden(cases.group(group), controls.group(group)) for group in range(len(samples))])
        cutoffs = Cutoffs(cutoff, cutoff)
        return cutoffs.flagged(unreachable=cutoffs.infinite, small_sample=self._is_small(samples, cutoffs))

    def exact_limits(self, samples: Samples, level: float) -> Floats:
        """Youden's cutoff gets none. It is the place of a flat maximum, for which the bootstrap does not hold."""
        limits = np.full((len(samples), 2), np.nan)
        if self.sens_target:
            limits[:] = [rate_limits(Tails.of(*one.classes), self.sens_target, level) for one in samples]
        elif self.spec_target:
            mirrored = [rate_limits(Tails.of(*one.classes).mirrored(), self.spec_target, level) for one in samples]
            lower, upper = -np.array(mirrored).T[::-1]
            limits[:, 0], limits[:, 1] = lower, _next_above(upper, samples)
        return np.stack([limits, limits], axis=1)


def _youden(cases: Ranked, controls: Ranked) -> float:
    """The best cutoff is always a case's value. Of equally good ones, this is the highest."""
    index = controls.below(cases.values) / controls.total - cases.below(cases.values) / cases.total
    return float(cases.values[index >= index.max() - _TIE][-1])


def _next_above(values: Floats, samples: Samples) -> Floats:
    """The lowest value of a case or a control that, as a stored cutoff, leaves `values` Negative; else infinity."""
    clear, lowest = values * (1 + np.sign(values) * _LAST_DIGITS), np.full(len(values), np.inf)
    for own in samples.classes:
        place = own.count_below(clear, "right")
        lowest = np.where(place < own.sizes, np.minimum(lowest, own.at(np.minimum(place, own.sizes - 1))), lowest)
    return lowest
