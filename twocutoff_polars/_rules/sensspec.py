"""Cutoffs from risk thresholds that meet a sensitivity and a specificity, mapped to the marker."""

import math
from dataclasses import dataclass, field, replace

import numpy as np

from twocutoff_polars._errors import check_choice, check_proportion, check_switch
from twocutoff_polars._rules.base import ESTIMATORS, FEWEST, Cutoffs, Rule, percent
from twocutoff_polars._runtime.arrays import Floats
from twocutoff_polars._stats.quantiles import sample_quantile
from twocutoff_polars._stats.sample import Ranked, Sample
from twocutoff_polars._stats.smoothing import Curve, risk_curve
from twocutoff_polars._stats.values import storable


@dataclass(frozen=True)
class SensSpec(Rule):
    name = "sensspec"
    title = "Sens/spec"
    columns = ("T_L", "T_H")

    sens_target: float = 0.80
    spec_target: float = 0.80
    enforce_targets: bool = True
    estimator: str = "population"  # of the cutoffs that the targets are enforced with
    literal: bool = field(default=False, kw_only=True)  # the R package's steps; the recipe sets it, and no user

    def __post_init__(self) -> None:
        check_choice("estimator", self.estimator, ESTIMATORS)
        check_switch("enforce_targets", self.enforce_targets)
        for name in ("sens_target", "spec_target"):
            self._set(name, check_proportion(name, getattr(self, name), one=True))

    @property
    def needs(self) -> tuple[str, ...]:
        return ("risk", "outcome")

    def after_recipe(self, recipe: str | None) -> Rule:
        return replace(self, literal=recipe == "original" and not self.enforce_targets)

    def describe(self, values: str) -> str:
        widened = ", and moved outward where needed for both targets to hold" if self.enforce_targets else ""
        return (
            f"Risk thresholds with {percent(self.sens_target)} sensitivity and {percent(self.spec_target)} "
            f"specificity were mapped to the {values} through a LOESS or isotonic curve{widened}. "
            "Any cutoffs that crossed were replaced by one between them."
        )

    def describe_borrowed(self, values: str) -> str:
        return (
            f"Risk thresholds with {percent(self.sens_target)} sensitivity and {percent(self.spec_target)} "
            f"specificity were matched to the same quantiles of the {values}. "
            "Any cutoffs that crossed were replaced by their midpoint."
        )

    def solve(self, sample: Sample) -> Cutoffs:
        assert sample.risk is not None
        by_risk = sample.of_risk()
        if min(map(len, by_risk.classes)) < FEWEST:
            return Cutoffs(flags=("too_few",))
        thresholds, empirical = self._meeting_targets(by_risk, "sample"), self._meeting_targets(sample, self.estimator)
        extras = dict(zip(self.columns, storable(*thresholds, by_risk.marker), strict=True))
        if sample.borrowed:  # a site's own curve would be noisier than these, so equal quantiles are matched
            return Cutoffs(*empirical, extras=extras).merged()
        scored = sample if len(by_risk) == len(sample) else sample.take(~np.isnan(sample.risk))
        curve = risk_curve(scored, self.literal or np.array_equal(scored.marker, by_risk.marker))
        (cases, controls), (case_risks, control_risks) = sample.classes, by_risk.classes
        rule_out = self._mapped(curve, cases, case_risks, self.sens_target)
        rule_in = -self._mapped(curve.mirrored(), controls.mirrored(), control_risks.mirrored(), self.spec_target)
        flags: tuple[str, ...] = ("isotonic",) if curve.isotonic else ()
        if self.enforce_targets and (rule_out > empirical[0] or rule_in < empirical[1]):
            rule_out, rule_in, flags = min(rule_out, empirical[0]), max(rule_in, empirical[1]), (*flags, "widened")
        found = Cutoffs(rule_out, rule_in, flags, extras).merged()
        if self.enforce_targets and self._is_small(sample, found):
            found = found.flagged("small_sample")
        if rule_out > rule_in and not self.literal:
            single = _off_the_values(found.rule_out, rule_out, sample.marker)
            return replace(found, rule_out=single, rule_in=single)
        return found

    def _mapped(self, curve: Curve, values: Ranked, risks: Ranked, target: float) -> float:
        """The rule-out cutoff of a target. Where the curve never meets the threshold, the values give it."""
        threshold = sample_quantile(risks, target)
        mapped = curve.first_reaching(threshold)
        if self.literal:
            return sample_quantile(values, target) if math.isnan(mapped) else mapped
        if math.isnan(mapped):
            mapped = -math.inf if threshold < curve.risk[0] else float(curve.marker[-1])
        # Targets from here on lie below the curve. A looser one must not rule out fewer people than they do.
        off_the_curve = 1 - float(risks.below(curve.risk[:1])[0]) / risks.total + 1e-9
        return max(mapped, sample_quantile(values, max(target, off_the_curve))) if off_the_curve <= 1 else mapped

    def _meeting_targets(self, sample: Sample, estimator: str) -> tuple[float, float]:
        (cases, controls), quantile = sample.classes, ESTIMATORS[estimator].quantile
        return quantile(cases, self.sens_target), -quantile(controls.mirrored(), self.spec_target)


def _off_the_values(cutoff: float, limit: float, values: Floats) -> float:
    """A single cutoff on a recorded value would leave its rows gray, so it moves up towards `limit`."""
    on_it = np.abs(values - cutoff) <= 1e-12 * abs(cutoff)
    return (cutoff + float(values[(values > cutoff) & ~on_it].min(initial=limit))) / 2 if on_it.any() else cutoff
