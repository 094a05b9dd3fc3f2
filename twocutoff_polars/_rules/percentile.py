"""Cutoffs from the marker's percentiles among low-risk and high-risk rows."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from twocutoff_polars._errors import OptionError, check_proportion
from twocutoff_polars._rules.base import FEWEST, Cutoffs, Rule, percent
from twocutoff_polars._runtime.arrays import Floats, Integers, Mask
from twocutoff_polars._stats.proportions import METRICS, estimates, tabulate
from twocutoff_polars._stats.quantiles import quantile
from twocutoff_polars._stats.ranked import Ranked
from twocutoff_polars._stats.sample import Sample, Samples

_LOW_ACCURACY = 0.80  # the default targets of the sens/spec rule, since this one has none
_PROMISES = [METRICS.index("rule_out_sensitivity"), METRICS.index("rule_in_specificity")]


@dataclass(frozen=True)
class Percentile(Rule):
    name = "percentile"
    title = "Percentile"

    low_thresh: float = 0.05
    high_thresh: float = 0.70
    low_quantile: float = 0.80
    high_quantile: float = 0.20

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            self._set(name, check_proportion(name, value, zero=True, one=True))
        if self.low_thresh > self.high_thresh:
            raise OptionError(f"low_thresh ({self.low_thresh}) must not be above high_thresh ({self.high_thresh}).")

    @property
    def needs(self) -> tuple[str, ...]:
        return ("risk",)

    def describe(self, values: str) -> str:
        return (
            f"The rule-out cutoff is the {percent(self.low_quantile)} point of the {values}, counted towards disease, "
            f"among people with a risk under {percent(self.low_thresh)}. The rule-in cutoff is its "
            f"{percent(self.high_quantile)} point among those with a risk of at least {percent(self.high_thresh)}. "
            "Where those gave no usable pair, the 5th and 95th percentiles of everyone were taken."
        )

    def judge(self, zoned: Sample, group: Integers, groups: int) -> Mapping[str, Mask]:
        tables = tabulate(zoned, group, groups, zoned.label_weight)
        low: Mask = np.any(estimates(tables)[:, _PROMISES] < _LOW_ACCURACY, axis=1)
        return {"low_accuracy": low}

    def has_enough(self, samples: Samples) -> Mask:
        assert samples.rows.risk is not None
        return samples.groups.count(~np.isnan(samples.rows.risk)) > 0

    def solve(self, samples: Samples) -> Cutoffs:
        rule_out, rule_in, fallback, crossed = np.array(samples.each(self._of_group)).T
        return Cutoffs(rule_out, rule_in, {"fallback": fallback > 0, "crossed": crossed > 0})

    def _of_group(self, sample: Sample) -> tuple[float, float, bool, bool]:
        """The cutoffs, whether they are the fallback's, and whether that is because the rule's own crossed."""
        marker, risk = sample.marker, sample.risk
        assert risk is not None
        low, high = (
            Ranked.of(marker, sample.weight, own) for own in (risk < self.low_thresh, risk >= self.high_thresh)
        )
        if enough := min(len(low), len(high)) >= FEWEST:
            rule_out = _off_the_floor(marker, quantile(low, self.low_quantile))
            rule_in = -_off_the_floor(-marker, -quantile(high, self.high_quantile))
            if rule_out <= rule_in:
                return rule_out, rule_in, False, False
        everyone = Ranked.of(marker, sample.weight, np.ones(len(marker), bool))
        return quantile(everyone, 0.05), quantile(everyone, 0.95), True, enough


def _off_the_floor(marker: Floats, cutoff: float) -> float:
    """A cutoff on a tied minimum moves to the next value, so that rows at the detection limit are ruled out."""
    if cutoff > marker.min():
        return cutoff
    above = marker[marker > cutoff]
    return float(above.min()) if 0 < len(above) < len(marker) - 1 else cutoff
