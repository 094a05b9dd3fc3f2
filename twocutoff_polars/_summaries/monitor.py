"""`monitor`: whether new results, which have no outcomes, still look like those of the study."""

from dataclasses import replace
from functools import partial
from itertools import compress
from typing import Unpack

import numpy as np
import polars as pl

from twocutoff_polars import _flags
from twocutoff_polars._errors import OptionError, check_keywords, check_proportion, listing
from twocutoff_polars._frame.columns import find_columns
from twocutoff_polars._frame.labels import key_text, same_names
from twocutoff_polars._frame.lazy import ArrowStream, Frame, FrameLike, FrameT, collected
from twocutoff_polars._frame.roles import Names, Overrides, RareRoles, Roles
from twocutoff_polars._frame.table import Table
from twocutoff_polars._frame.zones import zone_rule
from twocutoff_polars._runtime.arrays import Floats, Integers, Mask
from twocutoff_polars._stats.inference import holm
from twocutoff_polars._stats.marker_shift import Values, fit_shift, share_below
from twocutoff_polars._stats.proportions import GRAY
from twocutoff_polars._stats.sample import Sample
from twocutoff_polars._summaries.baseline import Baseline, Classes
from twocutoff_polars._summaries.common import classified, flags_column, summarise, texts

METRICS = ("bias", "prevalence", "rule_out_sensitivity", "rule_in_specificity")
FEWEST_RESULTS = 20  # as an effective sample size; the chi-square distribution does not hold for fewer
# The share of people that a shift or a misfit must move to raise a flag. For a normal class it is an eighth of an SD.
_MATTERS = 0.05
_FIT_SHARE = 0.2  # the test of fit runs at this share of 1 - level, so that it adds few false alarms
_UNLIKE_SITE = (
    "A site flagged pooled_baseline is compared with all of the study's sites. It may always have read differently, "
    "which matters only if it uses their cutoffs."
)


@check_keywords
def monitor(
    frame: FrameT | ArrowStream,
    baseline: FrameLike,
    *,
    level: float = 0.95,
    biomarker: Names | None = None,
    by: Names | None = None,
    **roles: Unpack[RareRoles],
) -> FrameT:
    """Whether the marker has shifted since the study, and what the cutoffs now deliver. It needs no outcome.

    The new values are fitted as a mixture of the study's cases and controls, all multiplied by 1 + bias, so sicker
    patients are not taken for a biased assay. It warns with `marker_shift` where the bias is clear and large enough to
    matter, and with `poor_fit` where no bias explains the values. Both allow for the number of groups.
    A role that is not given is taken from the earlier steps.

    Args:
        frame: New rows with zones, as from `classify`.
        baseline: The table from `baseline`. A site that it lacks takes its pooled rows, if it has any.
        level: The confidence level. False alarms of `marker_shift`, in all groups together, are held to 1 - `level`.
        biomarker: The marker's column, or a list of them.
        by: Key columns, such as the month or the reagent lot. The baseline's own keys are always added.
        **roles: The rarer roles, such as `subject` and `weights`.

    Returns:
        A row for each group and `metric`: the number of results `n`, `estimate`, `lower`, `upper` and `flags`.
        `bias` is a proportion, as in `robustness` (0.2 reads 20% high). `prevalence` is the share of cases.
        `rule_out_sensitivity` and `rule_in_specificity` are null for zones on risk, for cutoffs that vary, and
        where there is a second test.

    Examples:
        >>> rows = tc.datasets.registry(1, 3000)
        >>> zones = tc.cutoffs_empirical(rows.head(2000), "ptau217", "amyloid")
        >>> new = tc.classify(rows.tail(1000).drop("amyloid"), "ptau217", cutoffs=tc.cutoffs(zones))
        >>> bias = tc.monitor(new, tc.baseline(zones)).row(0, named=True)
        >>> bias["metric"], bias["lower"] < 0 < bias["upper"], bias["flags"]
        ('bias', True, '')
    """
    level = check_proportion("level", level)
    call = classified(frame, Overrides(biomarker, by=by, **roles))
    call.require("marker", "subject", "weights")
    study = Baseline(collected(baseline))
    call = replace(call, roles=replace(call.roles, by=_keys_with(study, call.roles, call.frame)))
    return summarise(call, partial(_monitored, study=study, level=level), about=None, apart=False)


def monitor_table(table: Table, baseline: pl.DataFrame, level: float = 0.95) -> pl.DataFrame:
    """`monitor` of a table, whose rows must hold the baseline's keys."""
    study = Baseline(baseline)
    return _monitored(table.with_keys(_keys_with(study, table.roles, table.rows)).together, study, level)


def _keys_with(study: Baseline, roles: Roles, frame: Frame) -> tuple[str, ...]:
    """The baseline's keys, and then those of the roles."""
    known = sorted({str(name) for name in key_text(study.keys["biomarker"])})
    if known and roles.biomarker_name is None and {*same_names(roles.markers, known)}.isdisjoint(known):
        raise OptionError(
            f"The baseline is for {listing(map(repr, known))}, not for {roles.markers[0]!r}. If that is the same assay "
            "under another name, rename the column."
        )
    return tuple(dict.fromkeys((*find_columns("The baseline", study.sites, frame), *roles.by)))


def _monitored(table: Table, study: Baseline, level: float) -> pl.DataFrame:
    """The table's first keys are the baseline's."""
    groups, alike = table.groups, np.zeros(table.height, np.int8)
    samples = table.samples(Sample(table.marker, alike, subject=table.subject, weight=table.weight))
    matched = study.of(groups, table.roles.by[: len(study.sites)])
    cutoffs, inclusive, signs = _frozen_cutoffs(table)
    results, tests = np.full((len(groups), len(METRICS), 3), np.nan), np.full((len(groups), 4), np.nan)
    flags = [_flags.raised(pooled_baseline=pooled) for _, pooled in matched]
    for group, (sample, (classes, _)) in enumerate(zip(samples, matched, strict=True)):
        new = Values.of(sample)
        if classes is None:
            flags[group].append("no_baseline")
        elif new.size < FEWEST_RESULTS:
            flags[group].append("few_results")
        elif len(new.values) < 2:
            flags[group].append("constant")
        else:
            shift = fit_shift(new, *classes, level)
            thresholds = list(map(new.threshold, cutoffs[group], inclusive[group], strict=True))
            delivered = _delivered(classes, thresholds, signs[group], shift.factor, level)
            results[group] = shift.factor - 1, shift.prevalence, *delivered
            tests[group] = shift.p_shift, shift.moved, shift.p_fit, shift.misfit
    p_shift, moved, p_fit, misfit = tests.T
    alarms = {
        "marker_shift": (holm(p_shift) < 1 - level) & (moved >= _MATTERS),
        "poor_fit": (holm(p_fit) < _FIT_SHARE * (1 - level)) & (misfit >= _MATTERS),
    }
    for flag, raised in alarms.items():
        for own in compress(flags, raised):
            own.append(flag)
    unlike = any({"pooled_baseline", "marker_shift"} <= {*own} for own in flags)
    _flags.announce(flags, groups.name, notes=[_UNLIKE_SITE] if unlike else ())
    columns = {
        "metric": texts(METRICS, len(groups)),
        "n": np.array([len(sample) for sample in samples], np.int64).repeat(len(METRICS)),
        **dict(zip(("estimate", "lower", "upper"), np.moveaxis(results, 2, 0), strict=True)),
        "flags": flags_column(own for own in flags for _ in METRICS),
    }
    return groups.table(columns, len(METRICS))


def _frozen_cutoffs(table: Table) -> tuple[Floats, Mask, Integers]:
    """Each group's c_L and c_H, whether a value on each counts as below it, and its sign.

    The cutoffs are NaN unless one pair on the marker serves all of the group's rows.
    """
    low, high, signs = table.common("c_L"), table.common("c_H"), table.signs()
    known = (signs != 0) & (not (table.history.on_risk or table.history.vary_with or table.roles.second))
    sides = [(zone_rule(own, low, high, signs, table.history.boundary) - GRAY) * signs for own in (low, high)]
    cutoffs = np.where(known[:, None], np.column_stack([low, high]), np.nan)
    return cutoffs, np.column_stack([sides[0] < 0, sides[1] <= 0]), signs


def _delivered(classes: Classes, thresholds: list[float], sign: int, factor: Floats, level: float) -> list[Floats]:
    """The rule-out sensitivity and the rule-in specificity, with their limits."""
    lower, higher = classes if sign > 0 else classes[::-1]
    above = 1 - share_below(higher, thresholds[0], factor, level)[[0, 2, 1]]
    below = share_below(lower, thresholds[1], factor, level)
    return [above, below] if sign > 0 else [below, above]
