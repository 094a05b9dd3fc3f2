"""Applying cutoffs that are already known."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Literal, Unpack

import numpy as np

from twocutoff_polars import _flags
from twocutoff_polars._errors import OptionError, check_keywords, listing
from twocutoff_polars._frame.call import prepare
from twocutoff_polars._frame.columns import find_columns
from twocutoff_polars._frame.cutoff_table import CutoffTable, Entry, GroupCutoffs, check_same_groups, read_stages
from twocutoff_polars._frame.direction import Evidence, signs_for_fixed_cutoffs
from twocutoff_polars._frame.labels import same_names
from twocutoff_polars._frame.lazy import ArrowStream, Frame, FrameLike, FrameT, collected, names_of
from twocutoff_polars._frame.quality import data_flags
from twocutoff_polars._frame.roles import Column, Names, Overrides, Roles, RolesWithDirection
from twocutoff_polars._frame.study_range import far_from_study
from twocutoff_polars._frame.table import Table
from twocutoff_polars._frame.varying import Covariates
from twocutoff_polars._frame.zones import check_cutoffs
from twocutoff_polars._model.origin import check_columns_of
from twocutoff_polars._rules.base import SECOND, Cutoffs
from twocutoff_polars._rules.fixed import Fixed
from twocutoff_polars._runtime.arrays import Floats, Integers
from twocutoff_polars._steps.cutoff_step import CutoffStep, Found, SecondTest, second_test_notes, zoning_of
from twocutoff_polars._steps.requirements import check_roles_suit


@check_keywords
def classify(
    frame: FrameT | ArrowStream,
    biomarker: Names,
    c_L: float | None = None,
    c_H: float | None = None,
    *,
    cutoffs: FrameLike | None = None,
    closed: Literal["both", "left", "right", "none", "positive"] | None = None,
    outcome: Column | None = None,
    by: Names | None = None,
    **roles: Unpack[RolesWithDirection],
) -> FrameT:
    """Apply published or frozen cutoffs: two numbers, or a table.

    The direction comes from the table, else from `direction`, else from an earlier step, else is "higher".
    A role that is not given is taken from the earlier steps.

    Args:
        frame: A Polars frame, or anything that exports an Arrow stream.
        biomarker: The marker's column, or a list of them. "adjusted_risk" classifies on risk.
        c_L: The lower cutoff.
        c_H: The upper cutoff.
        cutoffs: In their place, a table from `cutoffs()` or `tc_cutoffs`. A site that it lacks takes its pooled
            row, whose keys are null, or else gets no zones. A group far outside its study's range is flagged.
            A table from `cutoffs_reflex` applies both stages, with its first test as the `biomarker`.
        closed: Which ends belong to the gray zone, as in `is_between`. By default the table's, or "both".
            With "positive", a value on a cutoff goes toward Positive.
        outcome: The column that says who has the disease.
        by: Key columns, such as the site. `by=[]` pools all rows.
        **roles: The rarer roles, such as `subject` and `weights`.

    Returns:
        The frame with `direction`, `c_L`, `c_H`, `zone` and `cutoff_flags`.

    Examples:
        >>> results = pl.DataFrame({"ptau217": [0.1, 0.3, 0.5]})
        >>> tc.classify(results, "ptau217", 0.223, 0.378)["zone"].to_list()
        ['Negative', 'Indeterminate', 'Positive']
    """
    call = prepare(frame, Overrides(biomarker, outcome, by, **roles))
    direction = roles.get("direction")
    zoning = zoning_of(call, Fixed())
    if (risk := call.overrides.risk) and risk == call.history.roles.risk and not zoning.on_risk:
        raise OptionError(
            f"risk= would change nothing here. To classify on the risk, call classify(frame, {risk!r}, ...)."
        )
    if "auto" in (direction.values() if isinstance(direction, Mapping) else [direction]):
        raise OptionError('Fixed cutoffs have a fixed direction. Pass direction="higher" or "lower".')
    if cutoffs is not None and (c_L is not None or c_H is not None):
        raise OptionError("Pass either c_L and c_H, or cutoffs=, not both.")
    after: CutoffTable | None = None
    if cutoffs is None:
        rule, personal = Fixed("both" if closed is None else closed), False
        frozen = GroupCutoffs({}, [Entry(*check_cutoffs(c_L, c_H), flags=())])
    else:
        given, after = read_stages(collected(cutoffs))
        frozen = _matched_to(call.frame, given)
        _check_scale(given, zoning.on_risk)
        if zoning.on_risk and call.history.scoring:
            check_columns_of(given.origins, call.history.scoring)
        rule, personal = given.rule(closed, _checked_markers(given, call.roles)), given.is_personal
    categorical = tuple(axis.levels is not None for axis in frozen.axes)
    zoning = replace(zoning, rule=rule, vary_with=frozen.vary_with, categorical=categorical)
    one_assay = not zoning.on_risk and "biomarker" not in frozen.keys
    if one_assay and call.roles.stacked and not isinstance(call.overrides.biomarker, str):
        _check_one_assay(call.roles.markers)
    sites = [key for key in frozen.keys if key != "biomarker"]
    call = replace(call, roles=replace(call.roles, by=tuple(dict.fromkeys((*call.roles.by, *sites)))))
    call = call.with_second(_second_column(call.frame, after) if after else None)
    of_second = _matched_to(call.frame, after) if after else None
    if of_second:
        check_same_groups(frozen, of_second)
    check_roles_suit(zoning, call.roles, call.history)
    step = CutoffStep(call, zoning, own_direction=any(entry.sign for entry in frozen.every_entry))

    def find(table: Table) -> Found:
        if one_assay:
            _check_one_assay(table.groups.biomarkers)
        found = _look_up(table, frozen, step.values(table), zoning.on_risk, personal)
        return _with_second(found, table, of_second) if of_second else found

    def warn(table: Table, _: Found, flags: Sequence[Sequence[str]]) -> None:
        name_of = table.groups.first_row if personal else table.groups.name
        skip = ("empty_zone",) if sites else ("empty_zone", "no_site")
        _flags.announce(flags, name_of, skip, second_test_notes(table))

    return step.apply(find, warn)


def _matched_to(frame: Frame, table: CutoffTable) -> GroupCutoffs:
    """The cutoffs under the frame's own names. Any other column of the table that the frame has too is a key."""
    keys = {name: key for name, key in table.keys.items() if name == "biomarker"}
    sites = {name: key for name, key in table.keys.items() if name != "biomarker"}
    keys |= zip(find_columns("The cutoffs table", list(sites), frame), sites.values(), strict=True)
    columns, others = names_of(frame), table.other_columns
    for name, column in zip(same_names(list(others), columns), others.values(), strict=True):
        if name in columns:
            keys[name] = column
    cutoffs = table.grouped(keys)
    return replace(cutoffs, vary_with=find_columns("The cutoffs table", cutoffs.vary_with, frame))


def _second_column(frame: Frame, table: CutoffTable) -> str:
    [name] = same_names(table.biomarkers, columns := names_of(frame))
    if name not in columns:
        raise OptionError(
            f"These cutoffs send the gray zone to {name!r}, which the frame lacks. If nobody has had that test yet, "
            f"add it as nulls: .with_columns(pl.lit(None).alias({name!r}))."
        )
    return str(name)


def _with_second(first: Found, table: Table, frozen: GroupCutoffs) -> Found:
    own = table.of_second_test
    second = _look_up(own, frozen, own.marker, on_risk=False, personal=False)
    cutoffs = replace(first.cutoffs, extras=dict(zip(SECOND, second.cutoffs.pairs.T, strict=True)))
    flags = [[*own, *more] for own, more in zip(first.flags, second.flags, strict=True)]
    return replace(first, cutoffs=cutoffs, flags=flags, second=SecondTest(table, second.signs))


def _check_scale(table: CutoffTable, on_risk: bool) -> None:
    if on_risk and "biomarker" in table.applies_to:
        raise OptionError("These cutoffs apply to the biomarker.")
    if not on_risk and "risk" in table.applies_to:
        raise OptionError('These cutoffs apply to risk: pass "adjusted_risk" as the biomarker.')


def _checked_markers(table: CutoffTable, roles: Roles) -> Sequence[str]:
    """The markers to classify, which the table must have. Long data name theirs in rows, so none is known here."""
    if roles.biomarker_name is not None:
        return ()
    known = table.biomarkers
    if known and (absent := [name for name in same_names(roles.markers, known) if name not in known]):
        raise OptionError(
            f"The cutoffs table is for {listing(map(repr, known))}, not for {absent[0]!r}. If that is the same "
            "assay under another name, rename the column, or change the name in the table's column 'biomarker'."
        )
    return roles.markers


def _check_one_assay(biomarkers: Sequence[str | None]) -> None:
    if len(names := dict.fromkeys(name for name in biomarkers if name is not None)) > 1:
        raise OptionError(
            f"One pair of cutoffs cannot serve several biomarkers ({listing(map(repr, names))}). Filter the frame to "
            "one, or pass a table with a column 'biomarker' as cutoffs=."
        )


def _look_up(table: Table, frozen: GroupCutoffs, values: Floats, on_risk: bool, personal: bool) -> Found:
    """Each group's cutoffs, turned so that disease goes with higher values."""
    groups, entries = table.groups, frozen.of(table.groups)
    signs: Integers = np.ones(len(groups), np.int8)
    opposed = np.zeros(len(groups), bool)
    if not on_risk:
        signs = signs_for_fixed_cutoffs(table, np.array([entry.sign for entry in entries], np.int8))
    if table.roles.outcome and not on_risk:
        opposed = Evidence(table.samples(table.sample(values))).opposed(signs)
    covariates = Covariates.like(table, frozen.vary_with, frozen.axes) if frozen.vary_with else None
    flags, of_data = [], data_flags(table, groups, covariates.columns if covariates else ())
    far = far_from_study(table, [entry.study for entry in entries])
    for entry, own, against, is_far in zip(entries, of_data, opposed.tolist(), far, strict=True):
        own = [flag for flag in own if not (personal and flag in ("no_site", "similar_names"))]
        flags.append([*entry.flags, *own, *_flags.raised(opposite_direction=against, far_from_study=is_far)])
    low, high = np.array([(entry.low, entry.high) for entry in entries]).reshape(-1, 2).T
    lookups = [entry.lookup and entry.lookup.oriented(sign) for entry, sign in zip(entries, signs, strict=True)]
    cutoffs = Cutoffs(np.where(signs > 0, low, -high), np.where(signs > 0, high, -low), lookups=lookups)
    return Found(cutoffs, signs, flags, ~np.isnan(values), np.zeros(table.height, bool), covariates)
