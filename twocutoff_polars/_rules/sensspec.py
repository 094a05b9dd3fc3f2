"""Cutoffs from risk thresholds that meet a sensitivity and a specificity, mapped to the marker."""

import math
from dataclasses import dataclass, replace

import numpy as np

from twocutoff_polars._errors import check_proportion, check_switch
from twocutoff_polars._rules.base import FEWEST, Cutoffs, Rule, percent
from twocutoff_polars._stats.quantiles import highest_keeping, mirrored
from twocutoff_polars._stats.rounding import storable
from twocutoff_polars._stats.sample import Sample
from twocutoff_polars._stats.smoothing import risk_curve


@dataclass(frozen=True)
class SensSpec(Rule):
    name = "sensspec"
    title = "Sens/spec"
    columns = ("T_L", "T_H")

    sens_target: float = 0.80
    spec_target: float = 0.80
    enforce_targets: bool = True

    def __post_init__(self) -> None:
        check_switch("enforce_targets", self.enforce_targets)
        for name in ("sens_target", "spec_target"):
            self._set(name, check_proportion(name, getattr(self, name), one=True))

    @property
    def needs(self) -> tuple[str, ...]:
        return ("risk", "outcome")

    def describe(self, values: str) -> str:
        widened = ", and moved outward where needed for both targets to hold" if self.enforce_targets else ""
        return (
            f"Risk thresholds with {percent(self.sens_target)} sensitivity and {percent(self.spec_target)} "
            f"specificity were mapped to the {values} through a LOESS or isotonic curve{widened}."
        )

    def solve(self, sample: Sample) -> Cutoffs:
        assert sample.risk is not None
        unscored = np.isnan(sample.risk)
        scored = sample.take(~unscored) if unscored.any() else sample
        by_risk = replace(scored, marker=scored.risk)
        if min(map(len, by_risk.classes)) < FEWEST:
            return Cutoffs(flags=("too_few",))
        thresholds, empirical = self._meeting_targets(by_risk), self._meeting_targets(sample)
        curve = risk_curve(scored)
        mapped = curve.first_reaching(thresholds[0]), curve.last_within(thresholds[1])
        rule_out, rule_in = (e if math.isnan(m) else m for m, e in zip(mapped, empirical, strict=True))
        flags: tuple[str, ...] = ("isotonic",) if curve.isotonic else ()
        if self.enforce_targets and (rule_out > empirical[0] or rule_in < empirical[1]):
            rule_out, rule_in, flags = min(rule_out, empirical[0]), max(rule_in, empirical[1]), (*flags, "widened")
        extras = dict(zip(self.columns, storable(*thresholds, by_risk.marker), strict=True))
        return Cutoffs(rule_out, rule_in, flags, extras).merged()

    def _meeting_targets(self, sample: Sample) -> tuple[float, float]:
        cases, controls = sample.classes
        return highest_keeping(cases, self.sens_target), -highest_keeping(mirrored(controls), self.spec_target)
