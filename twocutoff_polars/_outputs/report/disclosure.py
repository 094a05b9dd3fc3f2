"""Small-cell suppression: the report's tables and figures are made from groups of at least five people."""

from dataclasses import replace

import numpy as np
import polars as pl

from twocutoff_polars._frame.privacy import one_for_each_person
from twocutoff_polars._frame.table import Table
from twocutoff_polars._runtime.arrays import Integers, Mask
from twocutoff_polars._summaries.analysis import Analysis
from twocutoff_polars._summaries.cohort import FEWEST_PEOPLE


def described(analysis: Analysis) -> Analysis:
    """Without the groups that have too few people, or too few with a marker."""
    table = analysis.table.together
    # Where a key's values are people, as its numbering shows, several rows are still one person.
    if any(one_for_each_person(table.groups.keys[key].n_unique(), table.height) for key in table.roles.by):
        return _without(analysis, np.ones(table.height, bool))
    return _without(analysis, _in_small_groups(table, np.ones(table.height, bool), measured(table)))


def evaluated(analysis: Analysis) -> Analysis:
    """Also without those whose performance rests on too few. Train and test rows count apart."""
    analysis = described(analysis)
    table = analysis.table
    return _without(analysis, _in_small_groups(table, measured(table) & (table.outcome >= 0)))


def counted(analysis: Analysis) -> Analysis:
    """As `described`, and also without the groups in which too few have a zone."""
    analysis = described(analysis)
    table = analysis.table
    return _without(analysis, _in_small_groups(table, (table.zone >= 0) & table.counted))


def people(table: Table, rows: Mask | Integers, cell: Integers, cells: int) -> Integers:
    """How many people are in each of so many cells, given some rows and the cell of each."""
    if table.subject is not None:
        cell = np.unique(table.subject[rows] * cells + cell) % cells
    return np.bincount(cell, minlength=cells)


def measured(table: Table) -> Mask:
    return ~np.isnan(table.marker) & table.counted


def _in_small_groups(table: Table, *kinds: Mask) -> Mask:
    """The rows of each group that has some people of one of these kinds, but too few."""
    groups = table.groups
    counts = np.array([people(table, rows, groups.ids[rows], len(groups) + 1)[:-1] for rows in kinds])
    too_few = (counts > 0) & (counts < FEWEST_PEOPLE)
    return groups.on_rows(too_few.sum(axis=0) > 0, False)


def _without(analysis: Analysis, hidden: Mask) -> Analysis:
    if not hidden.any():
        return analysis
    table, kept = analysis.table, ~hidden
    rest = Table(table.rows.filter(pl.Series(kept)), table.roles, table.history, table.overrides, apart=True)
    if correction := table.correction:  # the other rows keep their probabilities, so that their figures stay the same
        rest.together.correction = replace(correction, probability=correction.probability[kept])
    return Analysis(rest, analysis.method, None)
