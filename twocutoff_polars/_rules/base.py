"""What every cutoff rule has in common. Rules see one group at a time, with a marker that rises with disease."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import ClassVar, NamedTuple

import numpy as np

from twocutoff_polars._runtime.arrays import Floats, Integers, Mask
from twocutoff_polars._stats.covariate_cutoffs import Lookup
from twocutoff_polars._stats.quantiles import (
    population_predictive_cutoff,
    population_quantile,
    sample_predictive_cutoff,
    sample_quantile,
    too_few_for,
)
from twocutoff_polars._stats.sample import Ranked, Sample
from twocutoff_polars._stats.values import storable

# What a rule may promise. A rule that does has a field of that name.
TARGETS = ("sens_target", "spec_target", "npv_target", "ppv_target", "prevalence", "confidence")
FEWEST = 5  # the rows that a set needs, for a cutoff to be read from it: the usual least count of a cell


@dataclass(frozen=True)
class Cutoffs:
    """NaN means no result, and an infinite cutoff a target that cannot be met."""

    rule_out: float = math.nan
    rule_in: float = math.nan
    flags: tuple[str, ...] = ()
    extras: Mapping[str, float] = field(default_factory=dict)  # the values of the rule's own columns
    lookup: Lookup | None = None  # where the cutoffs vary with the patient
    second: tuple[float, float] = (math.nan, math.nan)  # the rule-out and rule-in cutoffs of a second test

    def flagged(self, *flags: str) -> Cutoffs:
        return replace(self, flags=self.flags + flags)

    def merged(self) -> Cutoffs:
        """Cutoffs that cross become their midpoint, which meets both targets."""
        if not self.rule_out > self.rule_in:
            return self
        middle = (self.rule_out + self.rule_in) / 2
        return replace(self, rule_out=middle, rule_in=middle).flagged("single_cutoff")


class Estimator(NamedTuple):
    """How a rule-out cutoff is read from the classes, for a sensitivity and for a predictive value."""

    quantile: Callable[[Ranked, float], float]
    predictive_cutoff: Callable[[Ranked, Ranked, float, float | None, float], float]


ESTIMATORS = {
    "population": Estimator(population_quantile, population_predictive_cutoff),
    "sample": Estimator(sample_quantile, sample_predictive_cutoff),
}


@dataclass(frozen=True)
class Rule(ABC):
    """A way to set two cutoffs. Its fields are the keywords of its step, and are stored under those names."""

    name: ClassVar[str]  # as the column `method` has it
    title: ClassVar[str]  # as a figure or the report has it
    columns: ClassVar[tuple[str, ...]] = ()  # that it adds beside `c_L` and `c_H`
    from_data: ClassVar[bool] = True  # whether the cutoffs come from the rows that they classify
    tests: ClassVar[int] = 1  # with two, it reads the sample's `second` too

    @property
    @abstractmethod
    def needs(self) -> tuple[str, ...]:
        """Which of "outcome", "risk" and "subject" it uses, besides the marker."""

    @abstractmethod
    def describe(self, values: str) -> str:
        """The rule in a sentence or two, for the report. `values` says what was classified."""

    def describe_borrowed(self, values: str) -> str:
        """The same, where the classes are those that all sites show."""
        return self.describe(values)

    @abstractmethod
    def solve(self, sample: Sample) -> Cutoffs:
        """The cutoffs of a sample whose marker varies."""

    @property
    def boundary(self) -> str:
        """Which ends belong to the gray zone."""
        return "both"

    @property
    def targets(self) -> dict[str, float | None]:
        return {name: getattr(self, name, None) for name in TARGETS}

    @property
    def promises(self) -> list[str]:
        return [name for name, target in self.targets.items() if target is not None]

    @property
    def bootstrapped(self) -> bool:
        """Whether the cutoffs lack `exact_limits`, so that their intervals need a bootstrap."""
        return self.from_data

    def after_recipe(self, recipe: str | None) -> Rule:
        """The rule as it applies to a risk from this recipe."""
        return self

    def exact_limits(self, sample: Sample, level: float) -> Floats:
        """Rows (rule-out, rule-in) of (lower, upper) confidence limits; NaN for a cutoff that has none."""
        return np.full((2, 2), np.nan)

    def judge(self, zoned: Sample, group: Integers, groups: int) -> Mapping[str, Mask]:
        """Given all rows with their zones, and each row's group: flags, each with the groups that get it."""
        return {}

    def derive(self, sample: Sample) -> Cutoffs:
        """A group's cutoffs, or the flag that says why it has none."""
        if len(sample) > 1 and not sample.borrowed and sample.marker.min() == sample.marker.max():
            return Cutoffs(flags=("constant",))
        found = self.solve(sample)
        rule_out, rule_in = storable(found.rule_out, found.rule_in, sample.marker)
        return replace(found, rule_out=rule_out, rule_in=rule_in)

    def _is_small(self, sample: Sample, cutoffs: Cutoffs) -> bool:
        """Whether a class is too small for any cutoff to deliver its sensitivity or specificity, on average."""
        cases, controls = sample.classes
        if min(len(cases), len(controls)) < FEWEST:
            return True
        targets = self.targets
        if sample.borrowed or targets["confidence"]:
            return False
        sides = (
            (targets["sens_target"], cutoffs.rule_out, cases),
            (targets["spec_target"], -cutoffs.rule_in, controls.mirrored()),
        )
        return any(too_few_for(share, cutoff, own) for share, cutoff, own in sides if share and share < 1)

    def _set(self, name: str, checked: object) -> None:
        """For `__post_init__`, to keep an option in its plain form."""
        object.__setattr__(self, name, checked)


def percent(share: float) -> str:
    return f"{100 * share:g}%"
