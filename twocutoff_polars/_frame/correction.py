"""`verification="correct"`: each row's chance of having an outcome, for each biomarker at each site.

Steps leave it in a column, since rows that are filtered later may no longer show it.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from twocutoff_polars._frame.groups import Groups
from twocutoff_polars._frame.history import CHANCE_COLUMN, History
from twocutoff_polars._frame.roles import Roles
from twocutoff_polars._risk.verification import fit_chances
from twocutoff_polars._runtime.arrays import Array
from twocutoff_polars._stats.sample import Sample
from twocutoff_polars._stats.selection import unverified_range

if TYPE_CHECKING:
    from twocutoff_polars._frame.table import Table

_LARGEST_PANEL = 10  # listed markers, each of which may have led to the others' verification


@dataclass(frozen=True)
class Correction:
    chance: Array  # NaN where nothing can be corrected
    scores: Array | None = None
    whole: bool = True  # whether the rows without an outcome are all still there
    gaps: Sequence[str] = ()  # a sentence for each range in which nobody has an outcome


def sites_of(roles: Roles, history: History) -> tuple[str, ...]:
    """Every key that this call or an earlier step has used."""
    return tuple(dict.fromkeys((*(history.scoring.roles.by if history.scoring else ()), *history.roles.by, *roles.by)))


def correction_of(table: "Table") -> Correction:
    """The earlier step's chances, unless these rows give the same ones, or better ones through new keys."""
    roles, history = table.roles, table.history
    same_outcome = roles.outcome == history.roles.outcome and not table.changes.outcomes_edited
    if not (table.ours(CHANCE_COLUMN) and table.has(CHANCE_COLUMN) and same_outcome) or table.changes.added:
        return estimate(table)
    stored = table.floats(CHANCE_COLUMN)
    weight = 1 if table.weight is None else table.weight / table.weight.mean()
    whole = abs(np.nansum(weight * (table.verified - stored))) < 1e-3  # as it is when they are fitted
    if whole and all(map(table.has, (*sites_of(roles, history), *roles.confounders))):
        fresh = estimate(table)
        new_keys = sites_of(roles, history) != sites_of(history.roles, history)
        if new_keys or np.allclose(fresh.chance, stored, equal_nan=True):
            return fresh
    return Correction(stored, whole=whole)


def estimate(table: "Table", copies: Array | None = None) -> Correction:
    """From the table's rows, or from a resample that has so many `copies` of each."""
    confounders = [confounder.values for confounder in table.confounders]
    categorical = [confounder.levels is not None for confounder in table.confounders]
    panel = _panel(table)
    weight = table.weight if copies is None else copies * (1.0 if table.weight is None else table.weight)
    sample = Sample(
        table.tested,
        table.verified.astype(np.int8),
        (*confounders, *panel),
        (*categorical, *[False] * len(panel)),
        weight=weight,
    )
    return fit_by_site(sample, table.grouped(sites_of(table.roles, table.history)), find_gaps=copies is None)


def fit_by_site(sample: Sample, sites: Groups, find_gaps: bool = True) -> Correction:
    """The sample's outcome says which rows have one."""
    chance, parts, gaps = np.full(len(sample), np.nan), [], []
    measured = ~np.isnan(sample.marker)
    if sample.weight is not None:
        chance[measured & (sample.weight == 0)] = 1
        measured &= sample.weight > 0
    for site in range(len(sites)):
        rows = sites.rows(site, measured)
        own = sample.take(rows)
        if own.outcome.all():
            chance[rows] = 1
        elif find_gaps and (gap := unverified_range(own.marker, own.outcome == 1)):
            gaps.append(f"At {sites.name(site)}, nobody with a value from {gap[0]:.4g} to {gap[1]:.4g} has an outcome.")
        elif own.outcome.any():
            chance[rows], scores = fit_chances(own.recoded(own.levels()))
            parts.append((rows, scores))
    all_scores = np.zeros((len(sample), max((scores.shape[1] for _, scores in parts), default=0)))
    for rows, scores in parts:
        all_scores[rows, : scores.shape[1]] = scores
    return Correction(chance, all_scores if parts else None, gaps=gaps)


def for_groups(correction: Correction, table: "Table") -> Correction:
    """A group has no chances if some of its rows have none. Train and test rows apart lack the others' scores."""
    lacking = table.groups.count(np.isnan(correction.chance) & ~np.isnan(table.tested)) > 0
    correction = replace(correction, chance=np.where(table.groups.on_rows(lacking, False), np.nan, correction.chance))
    return replace(correction, scores=None, whole=False) if table.ours("split") else correction


def _panel(table: "Table") -> list[Array]:
    """For listed markers: the values of the others in each row's source row, by their turn after its own."""
    markers = table.roles.markers
    if not (table.roles.stacked and len(markers) <= _LARGEST_PANEL and table.has("source_row")):
        return []
    groups, source = table.grouped(()), table.column("source_row").rank("dense").fill_null(0).to_numpy()
    which = groups.on_rows(np.arange(len(groups)), 0)
    ranks = np.full((int(source.max(initial=0)) + 1, len(groups)), np.nan, np.float32)
    ranks[source, which] = np.unique(table.marker, return_inverse=True)[1]
    ranks[source[np.isnan(table.marker)], which[np.isnan(table.marker)]] = np.nan
    return [ranks[source, (which + turn) % len(groups)] for turn in range(1, len(groups))]
