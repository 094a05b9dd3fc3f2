"""Applying cutoffs that are already known."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Literal, Unpack

import numpy as np

from twocutoff_polars import _flags
from twocutoff_polars._errors import OptionError, check_keywords, listing
from twocutoff_polars._frame.call import prepare
from twocutoff_polars._frame.cutoff_table import Frozen, read_cutoffs
from twocutoff_polars._frame.direction import Evidence, signs_for_fixed_cutoffs
from twocutoff_polars._frame.lazy import ArrowStream, FrameLike, FrameT
from twocutoff_polars._frame.quality import data_flags
from twocutoff_polars._frame.roles import (
    Names,
    Overrides,
    RolesWithDirection,
)
from twocutoff_polars._frame.table import Table
from twocutoff_polars._frame.varying import Covariates
from twocutoff_polars._rules.base import Cutoffs
from twocutoff_polars._rules.fixed import Fixed
from twocutoff_polars._steps.cutoff_step import CutoffStep, Found, zoning_of


@check_keywords
def classify(
    frame: FrameT | ArrowStream,
    biomarker: Names,
    c_L: float | None = None,
    c_H: float | None = None,
    *,
    cutoffs: FrameLike | None = None,
    closed: Literal["both", "left", "right", "none", "positive"] | None = None,
    outcome: str | None = None,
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
        cutoffs: In their place, a table from `cutoffs()` or `tc_cutoffs`. A group that it lacks gets no zones.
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
    if "auto" in (direction.values() if isinstance(direction, Mapping) else [direction]):
        raise OptionError('Fixed cutoffs have a fixed direction. Pass direction="higher" or "lower".')
    if cutoffs is not None and (c_L is not None or c_H is not None):
        raise OptionError("Pass either c_L and c_H, or cutoffs=, not both.")
    if cutoffs is None:
        frozen = Frozen.pair(c_L, c_H, closed)
    else:
        frozen = read_cutoffs(cutoffs, call.frame, call.roles, zoning.on_risk, closed)
    categorical = tuple(axis.levels is not None for axis in frozen.axes)
    zoning = replace(zoning, rule=frozen.rule, vary_with=frozen.vary_with, categorical=categorical)
    one_assay = not zoning.on_risk and "biomarker" not in frozen.keys
    if one_assay and isinstance(biomarker, Sequence) and not isinstance(biomarker, str):
        _check_one_assay(biomarker)
    sites = [key for key in frozen.keys if key != "biomarker"]
    call = replace(call, roles=replace(call.roles, by=tuple(dict.fromkeys((*call.roles.by, *sites)))))
    step = CutoffStep(call, zoning, own_direction=any(entry.sign for entry in frozen.entries))

    def find(table: Table) -> Found:
        if one_assay:
            _check_one_assay(table.groups.biomarkers)
        return _look_up(table, frozen, step.values(table), zoning.on_risk)

    def warn(table: Table, _: Found, flags: Sequence[Sequence[str]]) -> None:
        name_of = table.groups.first_row if frozen.personal else table.groups.name
        _flags.announce(flags, name_of, skip=("empty_zone",) if sites else ("empty_zone", "no_site"))

    return step.apply(find, warn)


def _check_one_assay(biomarkers: Sequence[str | None]) -> None:
    if len(names := dict.fromkeys(name for name in biomarkers if name is not None)) > 1:
        raise OptionError(
            f"One pair of cutoffs cannot serve several biomarkers ({listing(map(repr, names))}). Filter the frame to "
            "one, or pass a table with a column 'biomarker' as cutoffs=."
        )


def _look_up(table: Table, frozen: Frozen, values: np.ndarray, on_risk: bool) -> Found:
    groups, entries = table.groups, frozen.of(table.groups)
    signs = np.ones(len(groups), np.int8)
    opposed = [False] * len(groups)
    if not on_risk:
        signs = signs_for_fixed_cutoffs(table, np.array([entry.sign for entry in entries], np.int8))
    if table.roles.outcome and not on_risk:
        opposed = Evidence(table.samples(table.sample(values))).opposed(signs)
    covariates = Covariates.like(table, frozen.vary_with, frozen.axes) if frozen.vary_with else None
    cutoffs, of_data = [], data_flags(table, groups, covariates.columns if covariates else ())
    for entry, sign, own, against in zip(entries, signs.tolist(), of_data, opposed, strict=True):
        own = [flag for flag in own if not (frozen.personal and flag in ("no_site", "similar_names"))]
        flags = (*entry.flags, *own, *_flags.raised(opposite_direction=against))
        pair = (entry.low, entry.high) if sign > 0 else (-entry.high, -entry.low)
        cutoffs.append(Cutoffs(*pair, flags, lookup=entry.lookup and entry.lookup.oriented(sign)))
    return Found(cutoffs, signs, ~np.isnan(values), np.zeros(table.height, bool), covariates)
