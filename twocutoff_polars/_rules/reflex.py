"""Cutoffs for a first test, and for a second that its gray zone is sent to. The targets are those of the whole pathway.

Each side has a share of errors to spend. The first test spends its part as `Empirical` would. The second gets what is
left, among the people in the gray zone. By Tukey's rule for blocks, each error that either test makes in the sample
stands for 1/(n + 1) of the class, however the tests correlate.
"""

from dataclasses import dataclass, field

import numpy as np

from twocutoff_polars._errors import check_choice, check_proportion
from twocutoff_polars._rules.base import SECOND, Cutoffs, Rule, percent
from twocutoff_polars._rules.empirical import Empirical
from twocutoff_polars._runtime.arrays import Floats, Mask
from twocutoff_polars._stats.quantiles import SHORTFALL, population_quantile
from twocutoff_polars._stats.ranked import Ranked
from twocutoff_polars._stats.sample import CASE, CONTROL, Sample, Samples
from twocutoff_polars._stats.values import distinct, storable, sums_by
from twocutoff_polars._stats.variance import effective_rows

_STRATA, _PER_STRATUM = 5, 10  # five remove most confounding by a number, as Cochran showed
_MOST_BEYOND = 0.4  # of the gray zone. With less, the targets hold in benchmarks/reflex_study.py


@dataclass(frozen=True)
class Reflex(Rule):
    name = "reflex"
    title = "Reflex"
    tests = 2

    sens_target: float = 0.95
    spec_target: float = 0.95
    first_share: float = 0.5
    second_direction: str = field(default="auto", kw_only=True)  # as it was asked for

    def __post_init__(self) -> None:
        check_choice("direction", self.second_direction, ("higher", "lower", "auto"))
        for name in ("sens_target", "spec_target", "first_share"):
            self._set(name, check_proportion(name, getattr(self, name)))

    @property
    def needs(self) -> tuple[str, ...]:
        return ("outcome", "subject")

    @property
    def bootstrapped(self) -> bool:
        return False

    @property
    def _first(self) -> Empirical:
        return Empirical(self._of_first(self.sens_target), self._of_first(self.spec_target))

    def _of_first(self, target: float) -> float:
        return 1 - self.first_share * (1 - target)

    def describe(self, values: str) -> str:
        return (
            f"The cutoffs of both tests were set to give {percent(self.sens_target)} sensitivity and "
            f"{percent(self.spec_target)} specificity over the whole pathway, on average in the population, as type 6 "
            f"quantiles. The first test was allowed {percent(self.first_share)} of the errors. The second test's "
            "cutoffs came from the first gray zone, with the errors that were left. Any there who lacked it were "
            "represented by people with the same diagnosis and a similar first result."
        )

    def exact_limits(self, samples: Samples, level: float) -> Floats:
        return self._first.exact_limits(samples, level)

    def solve(self, samples: Samples) -> Cutoffs:
        first, (cases, controls) = self._first.derive(samples), samples.classes
        low, high = map(samples.groups.on_rows, (first.rule_out, first.rule_in))
        gray = samples.take((low <= samples.rows.marker) & (samples.rows.marker <= high))
        tested = Samples.joined([_tested(one) for one in gray])
        (gray_cases, gray_controls), both = tested.classes, tested.smaller_class > 0
        second = Cutoffs(np.full(len(both), -np.inf), np.full(len(both), np.inf))
        if both.any():
            second.rule_out[both] = self._second_rule_out(
                gray_cases.only(both), cases.only(both), first.rule_out[both], self.sens_target
            )
            second.rule_in[both] = -self._second_rule_out(
                gray_controls.only(both).mirrored(),
                controls.only(both).mirrored(),
                -first.rule_in[both],
                self.spec_target,
            )
        assert gray.rows.second is not None
        rule_out, rule_in = storable(second.merged().pairs, gray.rows.second, gray.groups).T
        values, groups = tested.rows.marker, tested.groups
        settled = np.minimum(
            groups.count(values < groups.on_rows(rule_out)), groups.count(values > groups.on_rows(rule_in))
        )
        flags = {
            **first.flags,
            "small_sample": self._is_small(samples, first),  # by the pathway's targets
            "second_unreachable": (first.rule_out < first.rule_in)
            & (second.infinite | (settled == 0) & _is_piled(tested)),
            "second_extrapolated": np.array([_mostly_beyond(one) for one in gray], bool),
        }
        return Cutoffs(first.rule_out, first.rule_in, flags, dict(zip(SECOND, (rule_out, rule_in), strict=True)))

    def _second_rule_out(self, gray: Ranked, cases: Ranked, first: Floats, target: float) -> Floats:
        """From the `gray` cases' second results, given all `cases` and their `first` cutoff. -∞ if no error is left."""
        one = cases.totals / cases.sizes
        blocks, below = cases.totals + one, cases.below(first)
        # A cutoff on the lowest case may lose more than it was allowed, and one on a tie less.
        on_a_case = (below == 0) | (cases.count_below(first, "right") > cases.count_below(first))
        spent = np.where(on_a_case, below + one, (1 - self._of_first(target)) * blocks)
        lost = ((1 - target) * blocks - spent) / (gray.totals + one)  # as a share of the gray zone's cases
        least = 1 / (effective_rows(gray) + 1)  # what even the lowest of them loses
        too_few = (least - lost) * gray.totals / cases.totals > SHORTFALL
        return np.where(too_few, -np.inf, population_quantile(gray, (1 - lost).clip(0, 1)))


def _is_piled(tested: Samples) -> Mask:
    """Where a tenth of the results are tied at one end, so that a cutoff there has nobody beyond it."""
    values, groups = tested.rows.marker, tested.groups
    ends = (groups.on_rows(groups.reduce(end, values, 0.0)) for end in (np.minimum, np.maximum))
    return np.maximum(*(groups.count(values == end) for end in ends)) > np.maximum(groups.sizes / 10, 1)


def _tested(gray: Sample) -> Sample:
    """Those who have the second test, with it as their marker, weighted to stand for their whole class in the zone.

    The weights are post-stratified on the first test, which often decides who gets the second.
    """
    assert gray.second is not None
    has, weight = ~np.isnan(gray.second), gray.label_weight
    if not has.all():
        weight = gray.label_weight_or_ones().copy()
        for label in (CASE, CONTROL):
            if (has & (rows := gray.outcome == label)).any():
                weight[rows] *= _inverse_shares(gray.marker[rows], has[rows], weight[rows])
    return Sample(gray.second, gray.outcome, subject=gray.subject, weight=weight).take(has)


def _inverse_shares(first: Floats, has: Mask, weight: Floats) -> Floats:
    """For each row, one over the share of its stratum that has the second test. Every stratum has some who do."""
    known = np.sort(first[has])
    strata = min(max(len(known) // _PER_STRATUM, 1), _STRATA)
    edges = distinct(known[np.arange(strata) * len(known) // strata])[1:]
    stratum = edges.searchsorted(first, "right")
    return (sums_by(stratum, weight) / sums_by(stratum, weight * has))[stratum]


def _mostly_beyond(gray: Sample) -> bool:
    """Whether much of the gray zone lies beyond the first results of all who have the second test, at one end."""
    assert gray.second is not None
    known = gray.marker[~np.isnan(gray.second)]
    if not len(known):
        return False
    beyond = max(np.count_nonzero(gray.marker < known.min()), np.count_nonzero(gray.marker > known.max()))
    return bool(beyond > _MOST_BEYOND * len(gray))
