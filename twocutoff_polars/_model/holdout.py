"""Holding people out: the test split and the folds of a cross-validation."""

from collections.abc import Callable, Iterable

import numpy as np

from twocutoff_polars._frame.stacking import source_rows
from twocutoff_polars._frame.table import Table
from twocutoff_polars._runtime.arrays import Array
from twocutoff_polars._stats.sample import Sample, row_hash


def assign(table: Table, sample: Sample, by: Iterable[str], draw: Callable[[Sample], Array]) -> Array:
    """`draw` for each site's rows, so that a person's rows agree across visits and biomarkers.

    The people come in an order that depends on neither the rows' order nor a marker's unit or direction.
    """
    person = table.subject
    if person is None and table.roles.stacked:
        person = np.unique(source_rows(table), return_inverse=True)[1]
    measured = ~np.isnan(sample.marker)
    if person is not None:
        measured = (np.bincount(person, measured) > 0)[person]
    marks = _marks(table, sample.marker, by) if table.subject is None else None
    sites = table.grouped(by, biomarker=person is None)
    people = Sample(sample.marker, sample.outcome, subject=person)
    assigned = np.zeros(table.height, np.int16)
    for site in range(len(sites)):
        rows = sites.row_numbers(site, measured)
        if marks is None:
            assert person is not None
            rows = rows[np.argsort(person[rows])]
        else:
            own = marks[rows]
            if person is not None:
                _, unit = np.unique(person[rows], return_inverse=True)
                own = np.zeros(len(rows), np.uint64)
                np.add.at(own, unit, marks[rows])
                own = own[unit]
            rows = rows[np.lexsort((own, sample.take(rows).digest()))]
        assigned[rows] = draw(people.take(rows))
    return assigned


def _marks(table: Table, marker: Array, by: Iterable[str]) -> Array:
    """A hash of each value's rank in its group, counted from the end that is nearer to zero."""
    groups, marks = table.grouped(by), np.zeros(table.height, np.uint64)
    measured = ~np.isnan(marker)
    places = {name: place for place, name in enumerate(table.roles.markers) if table.roles.stacked}
    for group, name in enumerate(groups.biomarkers):
        rows = groups.rows(group, measured)
        values, rank = np.unique(marker[rows], return_inverse=True)
        if len(values):
            rank = rank if values[0] + values[-1] >= 0 else len(values) - 1 - rank
            which = places.get(str(name), 0)
            marks[rows] = row_hash([np.full(len(rank), which + 1), rank, rank])
    return marks
