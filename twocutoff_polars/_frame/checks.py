"""Whether what earlier steps left on a frame still holds for the rows in hand."""

from collections.abc import Collection
from typing import NoReturn

import numpy as np
import polars as pl

from twocutoff_polars import _flags
from twocutoff_polars._errors import DataError, listing
from twocutoff_polars._frame.direction import check_one_direction, model_column
from twocutoff_polars._frame.groups import Groups
from twocutoff_polars._frame.history import SECOND_CUTOFFS, TABLE_COLUMN
from twocutoff_polars._frame.numbers import numbers
from twocutoff_polars._frame.table import Table
from twocutoff_polars._frame.varying import stored_pairs
from twocutoff_polars._frame.verification import About, stop_if_biased
from twocutoff_polars._frame.zones import after_second_test, zone_rule
from twocutoff_polars._runtime.arrays import Integers

_REMEDY = "Make such changes before the first step, and run the steps again."


def check_for_summary(table: Table) -> None:
    """A summary describes results, so they must belong to the rows that they stand beside."""
    check_zones(table)
    _check_lookups(table)
    _check_listed_markers(table)
    _check_inputs(table, new_outcome=table.overrides.names_outcome)


def check_for_step(table: Table, uses_risk: bool) -> None:
    """A step replaces the zones before it, but keeps the risk, the split and the stacking, and may build on them."""
    _check_listed_markers(table)
    if table.history.scoring or table.ours("split") or (table.roles.stacked and table.provenance.changes.added):
        _check_inputs(table, new_outcome=_other_labelling(table))
    if table.history.scoring:
        check_one_direction(table, model_column(table))
        if uses_risk:
            check_risk(table)


def check_risk(table: Table, refit: bool = False) -> None:
    """The risk must be what the model gives for these rows, unless the call vouches for it by naming it."""
    table.risk  # noqa: B018 (a risk in percent has an error of its own)
    if table.overrides.risk is not None:
        return
    if table.history.fit_options and table.provenance.changes.outcomes_edited and not _other_labelling(table):
        _refuse(str(table.roles.outcome))
    advice = " A cutoff step uses the risk as it stands if you pass risk='adjusted_risk'."
    if changed := table.provenance.changed_model_columns:
        _refuse(*changed, advice=advice)
    keys = table.history.scoring.roles.by if table.history.scoring else ()
    if all(map(table.has, keys)) and table.provenance.several_models(keys if refit else (*keys, *table.roles.by)):
        merged = "".join(f"the column {key!r} has changed, or " for key in keys)
        raise DataError(
            f"One group holds the risks of several models, as when {merged}frames that were adjusted apart are "
            f"concatenated. Run the steps on all rows together, with by=.{advice}"
        )


def check_verification(table: Table, about: About) -> None:
    """For a result that compares `about` with the outcome."""
    if table.roles.verification == "correct":
        flags = [_flags.raised(unverified_range=lacking) for lacking in table.uncorrectable]
        _flags.announce(flags, table.groups.name, notes=table.gap_notes())
    elif table.roles.verification is None:
        zoning, whole = table.history.zoning, table.together
        targets = zoning.rule.promises if zoning else ()
        derived_in = whole.grouped(filter(table.has, table.history.roles.by)) if zoning and zoning.in_sample else None
        check_selection(whole, about, targets, table.zone if about == "zones" else None, derived_in)


def check_selection(
    table: Table, about: About, targets: Collection[str], zone: Integers | None, derived_in: Groups | None
) -> None:
    """Stop where a test that the result rests on has decided who got an outcome."""
    stop_if_biased(table, about, targets, zone, derived_in)
    if table.roles.second and about == "zones":
        stop_if_biased(table.of_second_test, about, targets, zone, derived_in)


def check_zones(table: Table) -> None:
    """Each row's zone must follow from its value and its cutoffs."""
    needed = table.zone_columns
    if table.history.zoning is None or not all(map(table.has, needed)):
        return
    expected = table.first_zone
    if table.roles.second:
        low, high = map(table.floats, SECOND_CUTOFFS)
        of_second = zone_rule(table.second, low, high, table.directions("second_direction"), table.history.boundary)
        expected = after_second_test(expected, of_second)
    if len(wrong := np.flatnonzero(expected != table.zone)):
        raise DataError(
            f"In {len(wrong):,} row(s){table.where(pl.Series(wrong))}, the 'zone' no longer follows from "
            f"{listing(map(repr, needed[:-2]), 8)} and {needed[-2]!r}, so one of these has changed since the cutoffs "
            "were set. Run the cutoff step again. For zones of your own, drop the column 'twocutoff' and name the "
            "roles."
        )


def _check_lookups(table: Table) -> None:
    """Each row's cutoffs must be those that its table gives."""
    names = table.history.vary_with
    if names and all(map(table.has, (*names, TABLE_COLUMN, "c_L", "c_H"))):
        expected, found = stored_pairs(table, names), np.column_stack([table.floats("c_L"), table.floats("c_H")])
        if (np.abs(expected - found) > 0).any():
            _refuse(*names)


def _other_labelling(table: Table) -> bool:
    return table.roles.labelling != table.history.roles.labelling


def _check_inputs(table: Table, new_outcome: bool) -> None:
    """`new_outcome` says that the call means the outcome to differ."""
    changes, outcome = table.provenance.changes, table.roles.outcome
    if changes.added:
        raise DataError(
            f"{changes.added:,} row(s) were added after the last step, so they have no results: their 'twocutoff' is "
            "null. Run the steps again on all rows, or give the new rows theirs with Model.predict or classify."
        )
    if changes.columns:
        _refuse(*(changes.columns if changes.columns[0] in table.history.weighting else changes.columns[:1]))
    if changes.relabelled and not new_outcome:
        _refuse(str(outcome), advice=f" A summary takes the new outcome if you pass outcome={outcome!r}.")


def _check_listed_markers(table: Table) -> None:
    """A stacked frame may have its markers' own columns too, through a join. They must agree with `value`."""
    if not (table.roles.stacked and table.has("value") and any(map(table.has, table.roles.markers))):
        return
    groups, values = table.grouped(()), table.floats("value")
    for group, name in enumerate(groups.biomarkers):
        if name in table.roles.markers and table.has(name):
            rows = groups.row_numbers(group)
            own = numbers(table.rows.get_column(name).gather(rows)).to_numpy()
            if not np.array_equal(own, values[rows], equal_nan=True):
                raise DataError(f"The columns {name!r} and 'value' no longer agree. {_REMEDY}")


def _refuse(*names: str, advice: str = "") -> NoReturn:
    raise DataError(
        f"The column {' or '.join(map(repr, names))} has changed since an earlier step used it, so that step's "
        f"results no longer fit these rows. {_REMEDY}{advice}"
    )
