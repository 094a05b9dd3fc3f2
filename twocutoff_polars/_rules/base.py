"""What every cutoff rule has in common. Rules see all groups at once, with markers that rise with disease."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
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
from twocutoff_polars._stats.ranked import Ranked
from twocutoff_polars._stats.sample import Sample, Samples
from twocutoff_polars._stats.values import storable

# What a rule may promise. A rule that does has a field of that name.
TARGETS = ("sens_target", "spec_target", "npv_target", "ppv_target", "prevalence", "confidence")
SECOND = ("second_rule_out", "second_rule_in")  # the extras that hold the cutoffs of a second test
FEWEST = 5  # the rows that a set needs, for a cutoff to be read from it: the usual least count of a cell


@dataclass(frozen=True)
class Cutoffs:
    """An entry for each group. NaN means no result, and an infinite cutoff a target that cannot be met."""

    rule_out: Floats
    rule_in: Floats
    flags: Mapping[str, Mask] = field(default_factory=dict)  # each with the groups that get it
    extras: Mapping[str, Floats] = field(default_factory=dict)  # the rule's own columns, or a second test's cutoffs
    lookups: Sequence[Lookup | None] = ()  # where the cutoffs vary with the patient

    @classmethod
    def gathered(cls, count: int, parts: Iterable[tuple[Mask | Integers, Cutoffs]]) -> Cutoffs:
        """From those of some of the groups. The others have none."""
        pairs = np.full((2, count), np.nan)
        flags: dict[str, Mask] = defaultdict(lambda: np.zeros(count, bool))
        extras: dict[str, Floats] = defaultdict(lambda: np.full(count, np.nan))
        for groups, own in parts:
            pairs[:, groups] = own.rule_out, own.rule_in
            for name, holds in own.flags.items():
                flags[name][groups] = holds
            for name, values in own.extras.items():
                extras[name][groups] = values
        return cls(pairs[0], pairs[1], dict(flags), dict(extras))

    def __len__(self) -> int:
        return len(self.rule_out)

    @property
    def pairs(self) -> Floats:
        return np.column_stack([self.rule_out, self.rule_in])

    @property
    def infinite(self) -> Mask:
        return np.isinf(self.rule_out) | np.isinf(self.rule_in)

    def extra(self, name: str) -> Floats:
        return self.extras.get(name, np.full(len(self), np.nan))

    def flagged(self, **conditions: Mask) -> Cutoffs:
        more = {flag: holds | self.flags.get(flag, False) for flag, holds in conditions.items()}
        return replace(self, flags={**self.flags, **more})

    def merged(self) -> Cutoffs:
        """Cutoffs that cross become their midpoint, which meets both targets."""
        low, high, crossed = self.rule_out.copy(), self.rule_in.copy(), self.rule_out > self.rule_in
        low[crossed] = high[crossed] = (low[crossed] + high[crossed]) / 2
        return replace(self, rule_out=low, rule_in=high).flagged(single_cutoff=crossed)


class Estimator(NamedTuple):
    """How a rule-out cutoff is read from the classes, for a sensitivity and for a predictive value."""

    quantile: Callable[[Ranked, float], Floats]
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
    def solve(self, samples: Samples) -> Cutoffs:
        """The cutoffs of groups that have enough rows, and whose marker varies."""

    def has_enough(self, samples: Samples) -> Mask:
        """Which groups the rule can solve."""
        return samples.smaller_class > 0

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

    def exact_limits(self, samples: Samples, level: float) -> Floats:
        """For each group, rows (rule-out, rule-in) of (lower, upper) limits; NaN for a cutoff that has none."""
        return np.full((len(samples), 2, 2), np.nan)

    def judge(self, zoned: Sample, group: Integers, groups: int) -> Mapping[str, Mask]:
        """Given all rows with their zones, and each row's group: flags, each with the groups that get it."""
        return {}

    def derive(self, samples: Samples) -> Cutoffs:
        """Each group's cutoffs, or the flag that says why it has none."""
        marker, groups = samples.rows.marker, samples.groups
        constant = (groups.sizes > 1) & ~groups.varies(marker) & (not samples.borrowed)
        usable = self.has_enough(samples) & ~constant
        found = Cutoffs.gathered(len(samples), [(usable, self.solve(samples.only(usable)))] if usable.any() else [])
        rule_out, rule_in = storable(found.pairs, marker, groups).T
        found = replace(found, rule_out=rule_out, rule_in=rule_in)
        return found.flagged(constant=constant, too_few=~usable & ~constant)

    def limits(self, samples: Samples, level: float) -> Floats:
        """`exact_limits`, and NaN for a group that lacks a class."""
        limits = np.full((len(samples), 2, 2), np.nan)
        if not self.bootstrapped and (usable := self.has_enough(samples)).any():
            limits[usable] = self.exact_limits(samples.only(usable), level)
        return limits

    def _is_small(self, samples: Samples, cutoffs: Cutoffs) -> Mask:
        """Where a class is too small for any cutoff to deliver its sensitivity or specificity, on average."""
        (cases, controls), targets = samples.classes, self.targets
        small = samples.smaller_class < FEWEST
        if samples.borrowed or targets["confidence"]:
            return small
        sides = (
            (targets["sens_target"], cutoffs.rule_out, cases),
            (targets["spec_target"], -cutoffs.rule_in, controls.mirrored()),
        )
        for share, cutoff, own in sides:
            if share and share < 1:
                small |= too_few_for(share, cutoff, own)
        return small

    def _set(self, name: str, checked: object) -> None:
        """For `__post_init__`, to keep an option in its plain form."""
        object.__setattr__(self, name, checked)


def percent(share: float) -> str:
    return f"{100 * share:g}%"
