"""Cutoffs from risk thresholds that meet a sensitivity and a specificity, mapped to the marker."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from twocutoff_polars._errors import check_choice, check_proportion, check_switch
from twocutoff_polars._rules.base import ESTIMATORS, FEWEST, Cutoffs, Rule, percent
from twocutoff_polars._runtime.arrays import Floats, Mask
from twocutoff_polars._stats.quantiles import sample_quantile
from twocutoff_polars._stats.ranked import Ranked
from twocutoff_polars._stats.sample import CASE, CONTROL, Sample, Samples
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
        return ("risk", "outcome", "subject")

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

    def has_enough(self, samples: Samples) -> Mask:
        if samples.borrowed_risk:
            return np.ones(len(samples), bool)
        rows = samples.rows
        assert rows.risk is not None
        usable = ~np.isnan(rows.risk) & (rows.label_weight_or_ones() > 0)
        cases, controls = (samples.groups.count(usable & (rows.outcome == label)) for label in (CASE, CONTROL))
        return np.minimum(cases, controls) >= FEWEST

    def solve(self, samples: Samples) -> Cutoffs:
        assert samples.rows.risk is not None
        by_risk = samples.of_risk()
        thresholds, empirical = self._meeting_targets(by_risk, "sample"), self._meeting_targets(samples, self.estimator)
        extras = dict(zip(self.columns, storable(thresholds.pairs, by_risk.rows.marker, by_risk.groups).T, strict=True))
        if samples.borrowed:  # a site's own curve would be noisier than these, so equal quantiles are matched
            return replace(empirical, extras=extras).merged()
        curves = samples.take(~np.isnan(samples.rows.risk)).each(self._curve)
        (cases, controls), (case_risks, control_risks) = samples.classes, by_risk.classes
        mirrored = [curve.mirrored() for curve in curves]
        rule_out = self._mapped(curves, cases, case_risks, self.sens_target)
        rule_in = -self._mapped(mirrored, controls.mirrored(), control_risks.mirrored(), self.spec_target)
        flags = {"isotonic": np.array([curve.isotonic for curve in curves], bool)}
        if self.enforce_targets:
            flags["widened"] = (rule_out > empirical.rule_out) | (rule_in < empirical.rule_in)
            rule_out, rule_in = np.minimum(rule_out, empirical.rule_out), np.maximum(rule_in, empirical.rule_in)
        found = Cutoffs(rule_out, rule_in, flags, extras).merged()
        if self.enforce_targets:
            found = found.flagged(small_sample=self._is_small(samples, found))
        for group in () if self.literal else np.flatnonzero(rule_out > rule_in).tolist():
            values = samples.rows.marker[samples.groups[group]]
            found.rule_out[group] = found.rule_in[group] = _off_the_values(
                found.rule_out[group], rule_out[group], values
            )
        return found

    def _curve(self, sample: Sample) -> Curve:
        assert sample.risk is not None
        return risk_curve(sample, self.literal or np.array_equal(sample.marker, sample.risk))

    def _mapped(self, curves: Sequence[Curve], values: Ranked, risks: Ranked, target: float) -> Floats:
        """The rule-out cutoffs of a target. Where a curve never meets the threshold, the values give it."""
        thresholds = sample_quantile(risks, target)
        mapped = np.array(list(map(Curve.first_reaching, curves, thresholds.tolist(), strict=True)))
        if self.literal:
            return np.where(np.isnan(mapped), sample_quantile(values, target), mapped)
        lowest_risk, last_marker = np.array([(curve.risk[0], curve.marker[-1]) for curve in curves]).T
        mapped = np.where(np.isnan(mapped), np.where(thresholds < lowest_risk, -np.inf, last_marker), mapped)
        # Targets from here on lie below the curve. A looser one must not rule out fewer people than they do.
        off_the_curve = 1 - risks.below(lowest_risk) / risks.totals + 1e-9
        strictest = sample_quantile(values, off_the_curve.clip(target, 1))
        return np.where(off_the_curve <= 1, np.maximum(mapped, strictest), mapped)

    def _meeting_targets(self, samples: Samples, estimator: str) -> Cutoffs:
        (cases, controls), quantile = samples.classes, ESTIMATORS[estimator].quantile
        return Cutoffs(quantile(cases, self.sens_target), -quantile(controls.mirrored(), self.spec_target))


def _off_the_values(cutoff: float, limit: float, values: Floats) -> float:
    """A single cutoff on a recorded value would leave its rows gray, so it moves up towards `limit`."""
    on_it = np.abs(values - cutoff) <= 1e-12 * abs(cutoff)
    return (cutoff + float(values[(values > cutoff) & ~on_it].min(initial=limit))) / 2 if on_it.any() else cutoff
