"""The cutoffs, and how the zones agree with the outcome."""

from typing import Unpack

import numpy as np
import polars as pl

from twocutoff_polars._errors import check_proportion
from twocutoff_polars._frame.arguments import RoleArguments, reads
from twocutoff_polars._frame.lazy import Frame, FrameLike, as_frame, framewise, stacked, summarised
from twocutoff_polars._frame.roles import stored_roles
from twocutoff_polars._frame.table import Table
from twocutoff_polars._frame.zones import ZONES
from twocutoff_polars._numeric.metrics import METRICS, estimates, ratio
from twocutoff_polars._steps.cutoffs import cutoffs_percentile, cutoffs_sensspec
from twocutoff_polars._steps.direction import WORDS
from twocutoff_polars._summaries.common import (
    CUTOFFS_AND_FLAGS,
    classified,
    flags_column,
    method_column,
    method_labels,
    summarise,
    tables_of,
    texts,
)


@framewise
def cutoffs(frame: Frame, **roles: Unpack[RoleArguments]) -> Frame:
    """Each group's cutoffs, at full precision. `classify(cutoffs=...)` applies this table to other rows."""
    frame, own = classified(frame, roles)
    names = reads(frame, own, maybe=("zone", "direction", "T_L", "T_H", *CUTOFFS_AND_FLAGS))
    return summarised(frame, names, lambda rows: cutoffs_table(Table(rows, own)))


def cutoffs_table(table: Table) -> pl.DataFrame:
    signs = table.signs("direction") if table.has("direction") else np.zeros(len(table.groups))
    return table.groups.table(
        {
            "method": method_column(table),
            "direction": texts(WORDS[int(sign)] for sign in signs),
            **{name: table.common(name) for name in ("c_L", "c_H", "T_L", "T_H")},
            "flags": flags_column(table.flags()),
        }
    )


@framewise
def evaluate(frame: Frame, *, prevalence: float | None = None, **roles: Unpack[RoleArguments]) -> Frame:
    """Each group's diagnostic performance.

    `sensitivity`, `specificity`, `ppv`, `npv` and `accuracy` leave the gray zone out. `rule_out_sensitivity` and
    `rule_in_specificity` count everyone, and are what the targets promise. With `prevalence`, the predictive values,
    the accuracy and the gray-zone share are those of a population with that prevalence.
    """
    prevalence = None if prevalence is None else check_proportion("prevalence", prevalence)
    frame, own = classified(frame, roles)
    return summarise(
        frame, own, lambda table: evaluate_table(table, prevalence), "outcome", maybe=("zone", *CUTOFFS_AND_FLAGS)
    )


def evaluate_table(table: Table, prevalence: float | None) -> pl.DataFrame:
    counts = tables_of(table).counts
    return table.groups.table(
        {
            "method": method_column(table),
            "c_L": table.common("c_L"),
            "c_H": table.common("c_H"),
            "n": counts.sum(axis=1),
            "n_excluded": table.groups.sizes - counts.sum(axis=1),
            **dict(zip(METRICS, estimates(counts, prevalence).T, strict=True)),
            "flags": flags_column(table.flags()),
        }
    )


@framewise
def compare(frame: Frame, *others: FrameLike, prevalence: float | None = None, **roles: Unpack[RoleArguments]) -> Frame:
    """`evaluate()` of this and other classified frames, stacked.

    Given no others, an adjusted frame compares the percentile method with the sens/spec method.
    """
    frames = [frame, *map(as_frame, others)]
    own = stored_roles(frame)
    if not others and own and own.risk and not own.cross_validation:
        frames = [
            frame if own.method == "percentile" else cutoffs_percentile(frame),
            frame if own.method == "sensspec" else cutoffs_sensspec(frame),
        ]
    parts = [
        evaluate(one, prevalence=prevalence, **roles).with_columns(method=pl.lit(label))
        for one, label in zip(frames, method_labels(frames), strict=True)
    ]
    schemas = [part.collect_schema().names() for part in parts]
    keys = list(dict.fromkeys(name for names in schemas for name in names[: names.index("method")]))
    table = stacked(parts)
    order = table.collect_schema().names()
    places = [order.index(name) for name in dict.fromkeys([*keys, *order])]
    return table.select(pl.nth(places)).sort(pl.nth(range(len(keys))), nulls_last=True, maintain_order=True)


@framewise
def confusion(frame: Frame, *, level: float = 0.95, **roles: Unpack[RoleArguments]) -> Frame:
    """The 3×2 table, with each zone's probability of disease and likelihood ratio.

    The ratio has Koopman's score interval, and the probability has those limits put through Bayes' rule.
    """
    level = check_proportion("level", level)
    frame, own = classified(frame, roles)
    return summarise(frame, own, lambda table: confusion_table(table, level), "outcome", maybe=("zone", own.subject))


def confusion_table(table: Table, level: float) -> pl.DataFrame:
    tables = tables_of(table)
    cases, controls = tables.counts[:, 1::2], tables.counts[:, ::2]
    odds = ratio(cases.sum(axis=1), controls.sum(axis=1))[:, None]
    estimate, lower, upper = tables.likelihood_ratios(level)
    return table.groups.table(
        {
            "method": method_column(table, 3),
            "zone": texts(ZONES.categories, len(table.groups)).cast(ZONES),
            "cases": cases,
            "controls": controls,
            "probability": ratio(cases, cases + controls),
            "probability_lower": 1 - 1 / (1 + odds * lower),
            "probability_upper": 1 - 1 / (1 + odds * upper),
            "likelihood_ratio": estimate,
            "likelihood_ratio_lower": lower,
            "likelihood_ratio_upper": upper,
        },
        each=3,
    )
