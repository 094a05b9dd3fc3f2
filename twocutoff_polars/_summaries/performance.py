"""The cutoffs, and how the zones agree with the outcome."""

from functools import partial
from typing import Any, Unpack, cast

import polars as pl

from twocutoff_polars._errors import check_keywords, check_proportion
from twocutoff_polars._frame.history import history_of
from twocutoff_polars._frame.lazy import ArrowStream, Frame, FrameLike, FrameT, as_frame, like, names_of, only
from twocutoff_polars._frame.roles import (
    Column,
    Names,
    Overrides,
    RolesWithRisk,
)
from twocutoff_polars._frame.table import Table
from twocutoff_polars._frame.zones import ZONES
from twocutoff_polars._stats.proportions import GRAY_SHARE, METRICS, OF_THE_DECIDED, PROMISED
from twocutoff_polars._steps.cutoffs import cutoffs_percentile, cutoffs_sensspec
from twocutoff_polars._summaries.common import (
    checked_prevalence,
    classified,
    counts_before_reflex,
    counts_of,
    flags_column,
    flags_where,
    method_column,
    numbered,
    summarise,
    texts,
)


@check_keywords
def evaluate(
    frame: FrameT | ArrowStream,
    *,
    prevalence: float | None = None,
    biomarker: Names | None = None,
    outcome: Column | None = None,
    by: Names | None = None,
    **roles: Unpack[RolesWithRisk],
) -> FrameT:
    """Each group's diagnostic performance.

    `rule_out_sensitivity` and `rule_in_specificity` count everyone, and are what the targets promise.
    `sensitivity`, `specificity`, `ppv`, `npv` and `accuracy` leave the gray zone out.
    A role that is not given is taken from the earlier steps.

    Args:
        frame: A frame with zones and an outcome.
        prevalence: Give the predictive values, the accuracy and the gray-zone share at this prevalence.
        biomarker: The marker's column, or a list of them.
        outcome: The column that says who has the disease.
        by: Key columns, such as the site. `by=[]` pools all rows.
        **roles: The rarer roles, such as `subject` and `weights`.

    Returns:
        A row for each group: its keys, `method`, the two promised metrics, `pct_indeterminate`, the numbers of `cases`
        and `controls`, `c_L`, `c_H`, `n`, `n_excluded`, the other metrics, `apparent` and `flags`.
        `apparent` marks rows that set their own cutoffs, which do less well on new patients. It is null
        for zones that were made outside the package. With a second test, the metrics are those of the final zones,
        `c_L` and `c_H` are the first test's, and `pct_reflex` is the percent who need the second.

    Examples:
        >>> rows = pl.DataFrame({"x": [1, 2, 3, 4, 5], "ill": [0, 0, 1, 0, 1]})
        >>> zones = tc.classify(rows, "x", 2.5, 3.5, outcome="ill")
        >>> tc.evaluate(zones).select("npv", "ppv", "pct_indeterminate").row(0)
        (1.0, 0.5, 20.0)
    """
    overrides = Overrides(biomarker, outcome, by, **roles)
    return _evaluated(frame, overrides, prevalence)


def _evaluated(frame: FrameT | ArrowStream, roles: Overrides, prevalence: float | None) -> FrameT:
    prevalence = checked_prevalence(prevalence)
    call = classified(frame, roles)
    call.require("outcome")
    return summarise(call, partial(evaluate_table, prevalence=prevalence))


def evaluate_table(table: Table, prevalence: float | None = None) -> pl.DataFrame:
    counts, of_reflex = counts_of(table), {}
    if table.roles.second:
        of_reflex["pct_reflex"] = counts_before_reflex(table).estimates(prevalence)[:, GRAY_SHARE]
    metrics = dict(zip(METRICS, counts.estimates(prevalence).T, strict=True))
    return table.groups.table(
        {
            "method": method_column(table),
            **{name: metrics[name] for name in PROMISED},
            **of_reflex,
            "cases": counts.rows[:, 1::2].sum(axis=1),
            "controls": counts.rows[:, ::2].sum(axis=1),
            "c_L": table.common("c_L"),
            "c_H": table.common("c_H"),
            "n": counts.rows.sum(axis=1),
            "n_excluded": table.groups.sizes - counts.rows.sum(axis=1),
            **{name: metrics[name] for name in OF_THE_DECIDED},
            "apparent": table.provenance.apparent,
            "flags": flags_column(table.flags()),
        }
    )


@check_keywords
def compare(
    frame: FrameT | ArrowStream,
    *others: FrameLike,
    prevalence: float | None = None,
    biomarker: Names | None = None,
    outcome: Column | None = None,
    by: Names | None = None,
    **roles: Unpack[RolesWithRisk],
) -> FrameT:
    """`evaluate` of several frames with zones, in one table.

    A role that is not given is taken from the earlier steps.

    Args:
        frame: A frame with zones. Given no others, an adjusted frame compares the percentile and sens/spec rules,
            and its own if it has another.
        *others: Further frames with zones.
        prevalence: Give the predictive values, the accuracy and the gray-zone share at this prevalence.
        biomarker: The marker's column, or a list of them.
        outcome: The column that says who has the disease.
        by: Key columns, such as the site. `by=[]` pools all rows.
        **roles: The rarer roles, such as `subject` and `weights`.

    Returns:
        The rows of `evaluate` for each frame, sorted by group. A method's second use is named with `_2`.

    Examples:
        >>> adjusted = tc.adjust(tc.datasets.registry(1, 1000), "ptau217", "amyloid", ["age"])
        >>> tc.compare(adjusted)["method"].to_list()
        ['percentile', 'sensspec']
    """
    overrides = Overrides(biomarker, outcome, by, **roles)
    first = as_frame(frame)
    frames = [first, *map(as_frame, others)] if others else _rules_to_compare(first, overrides)
    labels = numbered(history_of(one).method for one in frames)
    parts = [
        _evaluated(one, overrides, prevalence).lazy().with_columns(method=pl.lit(label))
        for one, label in zip(frames, labels, strict=True)
    ]
    keys = dict.fromkeys(name for names in map(names_of, parts) for name in names[: names.index("method")])
    table = pl.concat(parts, how="diagonal_relaxed")
    keys_first = only(table, [*keys, *names_of(table)]).lazy()
    return cast(FrameT, like(first, keys_first.sort(pl.nth(range(len(keys))), nulls_last=True, maintain_order=True)))


def _rules_to_compare(frame: Frame, roles: Overrides) -> list[Frame]:
    history = history_of(frame)
    if history.roles.risk is None or (history.zoning and history.zoning.cross_validation):
        return [frame]
    given: dict[str, Any] = {"weights": roles.weights, "verification": roles.verification}
    frames = {history.method: frame} if history.zoning else {}
    percentile = frames.pop("percentile") if "percentile" in frames else cutoffs_percentile(frame, **given)
    sensspec = frames.pop("sensspec") if "sensspec" in frames else cutoffs_sensspec(frame, **given)
    return [percentile, sensspec, *frames.values()]


@check_keywords
def confusion(
    frame: FrameT | ArrowStream,
    *,
    level: float = 0.95,
    prevalence: float | None = None,
    biomarker: Names | None = None,
    outcome: Column | None = None,
    by: Names | None = None,
    **roles: Unpack[RolesWithRisk],
) -> FrameT:
    """The 3×2 table, with each zone's probability of disease and likelihood ratio.

    The ratio has Koopman's interval and the probability Wilson's, or at a `prevalence` the ratio's through Bayes' rule.
    A role that is not given is taken from the earlier steps.

    Args:
        frame: A frame with zones and an outcome.
        level: The confidence level.
        prevalence: Give the probabilities at this prevalence, in place of the rows' own.
        biomarker: The marker's column, or a list of them.
        outcome: The column that says who has the disease.
        by: Key columns, such as the site. `by=[]` pools all rows.
        **roles: The rarer roles, such as `subject` and `weights`.

    Returns:
        A row for each group and `zone`: `cases`, `controls`, `probability` and `likelihood_ratio` with their limits,
        and `flags`.

    Examples:
        >>> rows = pl.DataFrame({"x": [1, 2, 3, 4, 5], "ill": [0, 0, 1, 0, 1]})
        >>> tc.confusion(tc.classify(rows, "x", 2.5, 3.5, outcome="ill")).select("zone", "cases", "controls").rows()
        [('Negative', 0, 2), ('Indeterminate', 1, 0), ('Positive', 1, 1)]
    """
    level = check_proportion("level", level)
    call = classified(frame, Overrides(biomarker, outcome, by, **roles))
    call.require("outcome", "subject")
    return summarise(call, partial(confusion_table, level=level, prevalence=checked_prevalence(prevalence)))


def confusion_table(table: Table, level: float = 0.95, prevalence: float | None = None) -> pl.DataFrame:
    counts = counts_of(table, "subject")
    probability = counts.probabilities(level, prevalence)
    estimate, lower, upper = counts.likelihood_ratios(level)
    return table.groups.table(
        {
            "method": method_column(table, 3),
            "zone": texts(ZONES.words, len(table.groups)).cast(ZONES.dtype),
            "cases": counts.rows[:, 1::2],
            "controls": counts.rows[:, ::2],
            "probability": probability[0],
            "probability_lower": probability[1],
            "probability_upper": probability[2],
            "likelihood_ratio": estimate,
            "likelihood_ratio_lower": lower,
            "likelihood_ratio_upper": upper,
            "flags": flags_where({"these_sites_only": table.provenance.pools_sites.repeat(3)}),
        },
        each=3,
    )
