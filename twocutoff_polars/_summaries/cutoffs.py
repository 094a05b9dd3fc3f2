"""`cutoffs`: each group's cutoffs, as a table to keep."""

from typing import Unpack

import numpy as np
import polars as pl

from twocutoff_polars._errors import check_keywords
from twocutoff_polars._frame.bands import band_schema, rows_of
from twocutoff_polars._frame.cutoff_table import ORIGIN_COLUMN, RANGE_COLUMNS, STAGE_COLUMN
from twocutoff_polars._frame.direction import WORDS
from twocutoff_polars._frame.history import RULE_COLUMNS, SECOND_CUTOFFS, TABLE_COLUMN
from twocutoff_polars._frame.lazy import ArrowStream, FrameT
from twocutoff_polars._frame.roles import Column, Names, Overrides, RolesWithRisk
from twocutoff_polars._frame.study_range import study_ranges
from twocutoff_polars._frame.table import Table
from twocutoff_polars._frame.varying import stored_lookups
from twocutoff_polars._model.origin import origins
from twocutoff_polars._rules.base import TARGETS
from twocutoff_polars._runtime.arrays import Floats
from twocutoff_polars._stats.sample import Sample
from twocutoff_polars._stats.values import shortest
from twocutoff_polars._summaries.common import classified, flags_column, method_column, summarise, texts


@check_keywords
def cutoffs(
    frame: FrameT | ArrowStream,
    *,
    biomarker: Names | None = None,
    outcome: Column | None = None,
    by: Names | None = None,
    **roles: Unpack[RolesWithRisk],
) -> FrameT:
    """Each group's cutoffs, at full precision. `classify(cutoffs=...)` applies this table to other rows.

    A role that is not given is taken from the earlier steps.

    Args:
        frame: A frame with zones.
        biomarker: The marker's column, or a list of them.
        outcome: The column that says who has the disease.
        by: Key columns, such as the site. `by=[]` pools all rows.
        **roles: The rarer roles, such as `subject` and `weights`.

    Returns:
        A row for each group: its keys, `method`, `direction`, `c_L`, `c_H`, `T_L`, `T_H`, the boundary rule
        `closed`, what the cutoffs `applies_to`, the rule's targets, `flags`, `risk_from`, by which `to_sql` knows the
        model of a risk, and `study_low` and `study_high`, by which `classify` knows a wrong unit. Cutoffs that vary
        with the patient have a row for each band, and one with no band for patients who lack a value. Those of
        `cutoffs_reflex` have a row for each `reflex_stage`.

    Examples:
        >>> zones = tc.classify(pl.DataFrame({"ptau217": [0.1, 0.5]}), "ptau217", 0.223, 0.378)
        >>> tc.cutoffs(zones).select("biomarker", "direction", "c_L", "c_H").row(0)
        ('ptau217', 'higher', 0.223, 0.378)
    """
    call = classified(frame, Overrides(biomarker, outcome, by, **roles))
    return summarise(call, rule_table, "p_disease", about=None, apart=False)


def cutoffs_table(table: Table) -> pl.DataFrame:
    """A row for each group, with the cutoffs that all of its rows share."""
    history, count = table.history, len(table.groups)
    targets = history.zoning.rule.targets if history.zoning else dict.fromkeys(TARGETS)
    return table.groups.table(
        {
            "method": method_column(table),
            "direction": texts(WORDS[sign] for sign in table.signs().tolist()),
            **{name: table.common(name) for name in ("c_L", "c_H", *RULE_COLUMNS)},
            "closed": texts([history.boundary if history.zoning else None], count),
            "applies_to": texts([history.zoning.applies_to if history.zoning else None], count),
            **{name: np.full(count, target, float) for name, target in targets.items()},
            "flags": flags_column(table.flags()),
        }
    )


def rule_table(table: Table) -> pl.DataFrame:
    """`cutoffs_table`, with the origin of its risk, the study's range, and a row for each band or stage."""
    summary = cutoffs_table(table).hstack([texts(origins(table)).alias(ORIGIN_COLUMN), *_study_ranges(table, table)])
    if table.roles.second:
        return _with_second_stage(summary, table)
    if table.history.zoning is None or not table.ours(TABLE_COLUMN):
        return summary
    names = table.history.vary_with
    groups, bands = [], []
    pairs: list[Floats] = [np.empty((0, 2))]
    for group, lookup in enumerate(stored_lookups(table)):
        own, cutoffs = rows_of(names, lookup) if lookup else ([{}], summary[group]["c_L", "c_H"].to_numpy())
        groups += [group] * len(own)
        bands += own
        pairs.append(cutoffs)
    schema = band_schema(names, table.history.zoning.categorical)
    low, high = (pl.Series(own, nan_to_null=True) for own in np.vstack(pairs).T)
    summary = summary[groups].with_columns(c_L=low, c_H=high) if groups else summary
    place = summary.columns.index("c_L")
    return pl.DataFrame([*summary[:, :place], *pl.DataFrame(bands, schema), *summary[:, place:]])


def _with_second_stage(summary: pl.DataFrame, table: Table) -> pl.DataFrame:
    """Each group's row, followed by that of its second test."""
    low, high = (pl.Series(table.common(name), nan_to_null=True) for name in SECOND_CUTOFFS)
    second = summary.with_columns(
        *_study_ranges(table, table.of_second_test),
        biomarker=pl.lit(table.roles.second),
        direction=texts(WORDS[sign] for sign in table.signs("second_direction").tolist()),
        c_L=low,
        c_H=high,
    )
    in_turn = np.arange(2 * summary.height).reshape(2, -1).T.ravel()
    both = pl.concat([summary, second])[in_turn]
    stage = pl.Series(STAGE_COLUMN, [1, 2] * summary.height, pl.Int8)
    return both.insert_column(both.columns.index("method") + 1, stage)


def _study_ranges(table: Table, of: Table) -> list[pl.Series]:
    """Those of one of the table's tests. A group's is known if it still has all the rows that gave its cutoffs."""
    zoning, needed = table.history.zoning, filter(None, ("cutoff_rows", table.roles.weights))
    ranges = np.full((len(table.groups), 2), np.nan)
    if zoning and zoning.in_sample and not zoning.on_risk and all(map(table.has, needed)):
        used = ~np.isnan(table.floats("c_L") + table.marker) & table.train & table.counted
        intact = table.groups.count(used) >= table.common("cutoff_rows")
        samples = of.samples(Sample(of.marker, of.outcome), used)
        ranges[intact] = np.reshape(study_ranges(samples.only(intact)), (-1, 2))
    return [pl.Series(name, own, nan_to_null=True) for name, own in zip(RANGE_COLUMNS, ranges.T, strict=True)]


def printable_cutoffs(table: Table) -> Floats:
    """Each group's cutoffs with as few digits as leave the zones of the rows that they came from unchanged.

    Without those rows they cannot be shortened.
    """
    cutoffs = np.column_stack([table.common("c_L"), table.common("c_H")])
    if table.history.derived_rule and table.has("cutoff_rows"):
        derived_from = table.common("cutoff_rows")
        for group, sample in enumerate(table.samples(table.sample(table.score))):
            if len(sample) >= derived_from[group]:
                cutoffs[group] = shortest(cutoffs[group, 0], cutoffs[group, 1], sample.marker)
        if table.history.derived_rule.boundary == "positive":  # its one cutoff is shortened on the rule-out side
            cutoffs[:] = np.where(table.signs() > 0, cutoffs[:, 0], cutoffs[:, 1])[:, None]
    return cutoffs


def printable_second_cutoffs(table: Table) -> Floats:
    """The same for a second test."""
    cutoffs = np.column_stack([table.common(name) for name in SECOND_CUTOFFS])
    if table.history.derived_rule and table.has("cutoff_rows"):
        intact = table.groups.count(~np.isnan(table.marker) & table.counted) >= table.common("cutoff_rows")
        for group in np.flatnonzero(intact).tolist():
            cutoffs[group] = shortest(cutoffs[group, 0], cutoffs[group, 1], table.second[table.groups.rows(group)])
    return cutoffs
