"""Whether the cutoffs kept their promises, and on what evidence."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Unpack

import numpy as np
import polars as pl

from twocutoff_polars._errors import OptionError, check_keywords, check_proportion
from twocutoff_polars._frame.history import History
from twocutoff_polars._frame.lazy import ArrowStream, FrameT
from twocutoff_polars._frame.roles import (
    Column,
    Names,
    Overrides,
    RolesWithRisk,
)
from twocutoff_polars._frame.table import Table
from twocutoff_polars._rules.base import FEWEST
from twocutoff_polars._rules.fixed import Fixed
from twocutoff_polars._runtime.arrays import Array, Floats, Mask
from twocutoff_polars._stats.inference import holm, ratio, shortfall_p_value
from twocutoff_polars._stats.proportions import METRICS, NEGATIVE, POSITIVE
from twocutoff_polars._summaries.common import SMALL_SAMPLE, classified, counts_of, method_column, summarise, texts

MISSED, MET, UNTOLD = VERDICTS = ("missed", "met", "cannot be told")
LEVEL, ALPHA = 0.95, 0.05


@dataclass(frozen=True)
class Targets:
    """Those that a call gave, in place of the rule's."""

    sens_target: float | None = None
    spec_target: float | None = None

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if value is not None:
                check_proportion(name, value, one=True)

    def of_metrics(self, history: History) -> dict[str, float | None]:
        """The metrics to judge. A side without any target still has its rate, so that every group has rows."""
        if not has_one_promise(history) and not (self.sens_target or self.spec_target):
            raise OptionError(
                "The rows of the cutoffs table had different targets. Classify with each part of it in turn, or say "
                "what to judge by with sens_target= and spec_target=."
            )
        promised: Mapping[str, float | None] = history.zoning.rule.targets if history.zoning else {}
        sides = (
            ("rule_out_sensitivity", self.sens_target or promised.get("sens_target"), "npv"),
            ("rule_in_specificity", self.spec_target or promised.get("spec_target"), "ppv"),
        )
        targets: dict[str, float | None] = {}
        for rate, of_rate, predictive in sides:
            both = {rate: of_rate, predictive: promised.get(f"{predictive}_target")}
            judged = [metric for metric, target in both.items() if target] or [rate]
            targets |= {metric: both[metric] for metric in judged}
        return targets


_AS_PROMISED = Targets()


@check_keywords
def verdict(
    frame: FrameT | ArrowStream,
    *,
    sens_target: float | None = None,
    spec_target: float | None = None,
    biomarker: Names | None = None,
    outcome: Column | None = None,
    by: Names | None = None,
    **roles: Unpack[RolesWithRisk],
) -> FrameT:
    """Whether each group met each target of its cutoffs, missed it, or cannot be told.

    A target is met if the 95% interval lies wholly at or above it, in rows that did not set the cutoffs, and if the
    zone that holds its errors has enough verified people (and most of those who need a second test have it).
    It is missed if the interval lies wholly below it, and a one-sided exact test agrees at 5%. Predictive values are
    judged at the prevalence that the cutoffs were made for, if they name one.
    A role that is not given is taken from the earlier steps.

    Args:
        frame: A frame with zones and an outcome.
        sens_target: The rule-out sensitivity to judge by, in place of the one that came with the cutoffs.
        spec_target: The rule-in specificity, likewise.
        biomarker: The marker's column, or a list of them.
        outcome: The column that says who has the disease.
        by: Key columns, such as the site. `by=[]` pools all rows.
        **roles: The rarer roles, such as `subject` and `weights`.

    Returns:
        A row for each group and `metric`: `target`, `estimate`, `lower`, `upper`, the `verdict` (null without a
        target), and the `evidence`: "apparent", "test rows", "cross-validated", "left out", "fixed", or "unknown" for
        zones that were made outside the package. `p_value` tests for a shortfall, and `p_adjusted` has Holm's
        adjustment over all the groups and targets of a biomarker.

    Examples:
        >>> zones = tc.classify(tc.datasets.registry(1, 2000), "ptau217", 0.35, 0.6, outcome="amyloid")
        >>> tc.verdict(zones, sens_target=0.95, spec_target=0.95).select("metric", "verdict").rows()
        [('rule_out_sensitivity', 'missed'), ('rule_in_specificity', 'met')]
    """
    targets = Targets(sens_target, spec_target)
    overrides = Overrides(biomarker, outcome, by, **roles)
    call = classified(frame, overrides)
    call.require("outcome", "subject")
    return summarise(call, partial(verdict_table, given=targets))


def verdict_table(table: Table, given: Targets = _AS_PROMISED) -> pl.DataFrame:
    groups, counts, prevalence = table.groups, counts_of(table, "subject"), intended_prevalence(table)
    targets = given.of_metrics(table.history)
    judged = [METRICS.index(metric) for metric in targets]
    estimate, (lower, upper) = counts.estimates(prevalence)[:, judged], counts.limits(LEVEL, prevalence)[:, :, judged]
    target = np.tile(np.array(list(targets.values()), float), (len(groups), 1))
    evidence = table.provenance.evidence

    p_value = shortfall_p_value(estimate, upper, target, LEVEL)
    missed = (upper < target) & (p_value < ALPHA)  # with a few rows, Wilson's interval alone is too quick to condemn
    met = (lower >= target) & table.provenance.validated[:, None] & _shows_errors(table, list(targets))
    met &= ~table.lacks_second_tests[:, None]
    verdicts = texts(np.select([missed, met], [MISSED, MET], UNTOLD).ravel().tolist())
    columns = {
        "method": method_column(table, len(targets)),
        "metric": texts(targets, len(groups)),
        "target": target,
        "estimate": estimate,
        "lower": lower,
        "upper": upper,
        "verdict": verdicts.set(pl.Series(np.isnan(target).ravel()), None),
        "evidence": texts(evidence.repeat(len(targets)).tolist()),
        "p_value": p_value,
        "p_adjusted": _adjusted(p_value, np.array(groups.biomarkers, object)),
    }
    return groups.table(columns, each=len(targets))


def has_one_promise(history: History) -> bool:
    rule = history.zoning and history.zoning.rule
    return not (isinstance(rule, Fixed) and rule.mixed)


def intended_prevalence(table: Table) -> float | None:
    """The prevalence that the cutoffs were made for, if they name one."""
    return table.history.zoning.rule.targets["prevalence"] if table.history.zoning else None


def _shows_errors(table: Table, metrics: Sequence[str]) -> Mask:
    """For each group and metric: whether enough of the zone that holds its errors was verified, to have found them.

    All of a tiny zone will do, or most of another. So will a fair number, if the zone was not passed over, or if that
    is corrected for.
    """
    groups, zoned = table.groups, (table.zone >= 0) & table.counted
    overall = ratio(groups.count(zoned & table.verified), groups.count(zoned))
    shown = []
    for metric in metrics:
        rows = zoned & (table.zone == (NEGATIVE if metric in ("rule_out_sensitivity", "npv") else POSITIVE))
        verified, size = groups.count(rows & table.verified), groups.count(rows)
        share = ratio(verified, size)
        fair = (verified >= SMALL_SAMPLE) & (table.corrects | (share >= overall / 4))
        shown.append((share == 1) | ((verified >= FEWEST) & (share >= 0.5)) | fair)
    return np.column_stack(shown)


def _adjusted(p_values: Floats, biomarkers: Array) -> Floats:
    adjusted = p_values.copy()
    for name in set(biomarkers):
        own = biomarkers == name
        adjusted[own] = holm(p_values[own].ravel()).reshape(-1, p_values.shape[1])
    return adjusted
