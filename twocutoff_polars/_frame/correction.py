"""`verification="correct"`: each row's chance of having an outcome, for each biomarker at each site.

Steps leave it in a column, since rows that are filtered later may no longer show it. It is 0 in a range of values in
which nobody has an outcome.
"""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from twocutoff_polars._errors import DataError
from twocutoff_polars._frame.groups import Groups
from twocutoff_polars._frame.history import CHANCE_COLUMN, History
from twocutoff_polars._frame.roles import Roles
from twocutoff_polars._risk.verification import fit_chances
from twocutoff_polars._runtime.arrays import Array
from twocutoff_polars._stats.inference import ratio
from twocutoff_polars._stats.sample import Sample
from twocutoff_polars._stats.selection import unverified_range

if TYPE_CHECKING:
    from twocutoff_polars._frame.table import Table

NEGLIGIBLE = 0.01  # the share of a group that may have no chance at all
_LARGEST_PANEL = 10  # markers, each of which may have led to the others' verification


@dataclass(frozen=True)
class Correction:
    chance: Array
    scores: Array | None = None  # if these very rows gave the chances
    whole: bool = True  # whether the rows without an outcome are all still there


def sites_of(roles: Roles, history: History) -> tuple[str, ...]:
    """Every key that this call or an earlier step has used."""
    return tuple(dict.fromkeys((*(history.scoring.roles.by if history.scoring else ()), *history.roles.by, *roles.by)))


def correction_of(table: "Table") -> Correction:
    """The earlier step's chances, unless these rows give the same ones, or better ones through new keys."""
    roles, history, changes = table.roles, table.history, table.changes
    if not table.ours(CHANCE_COLUMN) or changes.outcomes_edited or history.roles.outcome not in (None, roles.outcome):
        return estimate(table)
    starts_over = history.roles.outcome is None or not table.ours("direction")
    if starts_over or changes.added or changes.columns:
        _check_not_thinned(table)
        return estimate(table)
    stored = table.floats(CHANCE_COLUMN)
    weight = 1 if table.weight is None else table.weight / table.weight.mean()
    whole = bool(
        abs(np.nansum(weight * (table.verified - stored))) < 1e-3 + 1e-6 * table.height
    )  # as it is when they are fitted
    if whole and all(map(table.has, (*sites_of(roles, history), *roles.confounders))):
        fresh = estimate(table)
        new_keys = sites_of(roles, history) != sites_of(history.roles, history)
        if new_keys or np.allclose(fresh.chance, stored, equal_nan=True):
            return fresh
    return Correction(stored, whole=whole)


def _check_not_thinned(table: "Table") -> None:
    if table.has(CHANCE_COLUMN) and table.verified.all() and (table.floats(CHANCE_COLUMN) < 0.99).any():
        raise DataError(
            "The rows without an outcome have gone since an earlier step, so the chance of having one cannot be "
            f"estimated again. Run this step on all rows. If they have all been verified since, drop {CHANCE_COLUMN!r}."
        )


def estimate(table: "Table", copies: Array | None = None) -> Correction:
    """From the table's rows, or from a resample that has so many `copies` of each."""
    confounders = [confounder.values for confounder in table.confounders]
    categorical = [confounder.levels is not None for confounder in table.confounders]
    others = [*_panel(table), *(_ranks(table.floats(name)) for name in table.roles.earlier_markers if table.has(name))]
    weight = table.weight if copies is None else copies * (1.0 if table.weight is None else table.weight)
    sample = Sample(
        table.tested,
        table.verified.astype(np.int8),
        (*others, *confounders),
        (*[False] * len(others), *categorical),
        weight=weight,
    )
    return fit_by_site(sample, table.grouped(sites_of(table.roles, table.history)), find_gaps=copies is None)


def fit_by_site(sample: Sample, sites: Groups, find_gaps: bool = True) -> Correction:
    """The sample's outcome says which rows have one."""
    measured = ~np.isnan(sample.marker)
    chance, parts = np.where(measured, sample.outcome, np.nan), []
    if sample.weight is not None:
        measured &= sample.weight > 0
    for site in range(len(sites)):
        rows = sites.row_numbers(site, measured)
        while find_gaps and (gap := unverified_range(sample.marker[rows], sample.outcome[rows] == 1)):
            rows = rows[(sample.marker[rows] < gap[0]) | (sample.marker[rows] > gap[1])]
        own = sample.take(rows)
        if own.outcome.any() and not own.outcome.all():
            chance[rows], scores = fit_chances(own.recoded(own.levels()))
            parts.append((rows, scores))
    all_scores = np.zeros((len(sample), max((scores.shape[1] for _, scores in parts), default=0)))
    for rows, scores in parts:
        all_scores[rows, : scores.shape[1]] = scores
    return Correction(chance, all_scores if parts else None)


def out_of_reach(table: "Table", chance: Array) -> Array:
    """For each group: the weight of the rows that had no chance of an outcome, and that of all rows."""
    groups, weight = table.groups, ~np.isnan(table.tested) * (1.0 if table.weight is None else table.weight)
    return np.array([np.bincount(groups.ids, own, len(groups) + 1)[:-1] for own in (weight * (chance == 0), weight)])


def gap_notes(table: "Table") -> list[str]:
    """A sentence for each of the first few groups that cannot be corrected."""
    notes = []
    for group in np.flatnonzero(table.uncorrectable)[:5].tolist():
        values = table.tested[table.groups.rows(group, (table.own_correction.chance == 0) & table.counted)]
        notes.append(
            f"At {table.groups.name(group)}, {len(values):,} row(s) with values from {values.min():.4g} to "
            f"{values.max():.4g} lie where nobody at their site has an outcome."
        )
    return notes


def for_groups(correction: Correction, table: "Table") -> Correction:
    """A group that cannot be corrected has no chances. Train and test rows apart lack the others' scores."""
    chance = np.where(correction.chance == 0, 1, correction.chance)  # such a row has no outcome to weigh
    correction = replace(correction, chance=np.where(table.groups.on_rows(table.uncorrectable, False), np.nan, chance))
    return replace(correction, scores=None, whole=False) if table.ours("split") else correction


def _ranks(values: Array) -> Array:
    return np.where(np.isnan(values), np.nan, np.unique(values, return_inverse=True)[1]).astype(np.float32)


def _panel(table: "Table") -> list[Array]:
    """For each row, the same person's other markers, by their turn after its own. Visits in long data are averaged."""
    groups = table.grouped(())
    if not 1 < len(groups) <= _LARGEST_PANEL:
        return []
    if table.roles.stacked and table.has("source_row"):
        person = table.column("source_row").rank("dense").fill_null(0).to_numpy().astype(np.intp)
    elif table.has(table.roles.subject) and table.subject is not None:
        person = table.subject
    else:
        return []
    which, measured = groups.on_rows(np.arange(len(groups)), 0), ~np.isnan(table.marker)
    cells, size = (person * len(groups) + which)[measured], (person.max() + 1) * len(groups)
    means = ratio(np.bincount(cells, table.marker[measured], size), np.bincount(cells, minlength=size))
    ranks = np.column_stack([_ranks(column) for column in means.reshape(-1, len(groups)).T])
    return [ranks[person, (which + turn) % len(groups)] for turn in range(1, len(groups))]
