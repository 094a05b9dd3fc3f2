"""Which way each biomarker points. It is decided once for all groups, and only here.

A sign is +1 if higher values mean disease, -1 if lower ones do, and 0 if that is not known. Steps write their answer
to the column `direction`. A step that may depart from the model's answer first copies that to `fit_direction`.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

import numpy as np
import polars as pl

from twocutoff_polars._errors import DataError, OptionError, suggestion
from twocutoff_polars._frame.groups import Groups
from twocutoff_polars._frame.roles import Roles
from twocutoff_polars._frame.table import Table
from twocutoff_polars._frame.zones import DIRECTIONS
from twocutoff_polars._runtime.arrays import Floats, Integers, Mask
from twocutoff_polars._stats.roc import falls_clearly, outlying, wilcoxons
from twocutoff_polars._stats.sample import Samples

SIGNS = {"higher": 1, "lower": -1, "auto": 0}
WORDS = {1: "higher", -1: "lower", 0: None}


def direction_column(groups: Groups, signs: Integers) -> pl.Series:
    return DIRECTIONS.column(groups.on_rows(np.where(signs == 0, -1, signs < 0).astype(np.int8), -1))


def check_direction_names(direction: object, biomarkers: Collection[str]) -> None:
    for name in direction if isinstance(direction, Mapping) else ():
        if name not in biomarkers:
            raise OptionError(f"direction names {name!r}, which is not a biomarker. {suggestion(name, biomarkers)}")


def asked_signs(roles: Roles, biomarkers: Sequence[str | None]) -> Integers:
    if isinstance(asked := roles.direction, str):
        return np.full(len(biomarkers), SIGNS[asked], np.int8)
    return np.array([SIGNS[asked.get(str(name), "auto")] for name in biomarkers], np.int8)


def _z_scores(biomarkers: Sequence[str | None], wilcoxons: Floats) -> Floats:
    """For each group, the evidence of all the groups of its biomarker."""
    names = {name: place for place, name in enumerate(dict.fromkeys(biomarkers))}
    which, scores = np.array([names[name] for name in biomarkers], np.intp), np.empty(len(names))
    for place in names.values():
        value, variance = map(math.fsum, wilcoxons[which == place].T.tolist())
        scores[place] = value / math.sqrt(variance or math.nan)
    return scores[which]


def found_signs(biomarkers: Sequence[str | None], wilcoxons: Floats) -> Integers:
    return np.where(_z_scores(biomarkers, wilcoxons) < 0, -1, 1).astype(np.int8)


def doubtful(roles: Roles, biomarkers: Sequence[str | None], wilcoxons: Floats) -> Mask:
    """Which groups have a direction that had to be found, and could as well be the other."""
    unclear: Mask = np.abs(_z_scores(biomarkers, wilcoxons)) < 1.96
    return unclear & (asked_signs(roles, biomarkers) == 0)


def first_known(preferred: Integers, fallback: Integers) -> Integers:
    return np.asarray(np.where(preferred != 0, preferred, fallback), np.int8)


class Evidence:
    """What the outcomes of each group's usable rows say of a marker."""

    def __init__(self, samples: Samples) -> None:
        if samples.rows.p_verified is not None:
            samples = Samples(replace(samples.rows, p_verified=None), samples.groups)
        self._samples, self.wilcoxons = samples, wilcoxons(samples)

    def opposed(self, signs: Integers, pools: Sequence[str | None] | None = None) -> Mask:
        """Which groups clearly point against their sign.

        Among many tiny sites some do so by chance. So where the groups of each of the `pools` borrow from each
        other, a group must also be at odds with the rest of them.
        """
        against = self.wilcoxons[:, 0] * signs < 0
        if pools is not None:
            against &= outlying(self.wilcoxons, pools)
        if against.any():
            against[against] = falls_clearly(self._samples.only(against).oriented(signs[against]))
        return np.asarray(against)


def decide(table: Table, evidence: Evidence | None = None, earlier: Integers | None = None) -> Integers:
    """Each group's sign: as asked, or else the `earlier` one, or else as the rows show."""
    biomarkers = table.groups.biomarkers
    if biomarkers:
        check_direction_names(table.overrides.direction, [str(name) for name in dict.fromkeys(biomarkers)])
    signs = asked_signs(table.roles, biomarkers)
    if earlier is not None and table.overrides.direction is None:
        signs = first_known(signs, earlier)
    if signs.all():
        return signs
    if table.roles.outcome is None:
        raise OptionError('Without an outcome the direction cannot be found. Pass direction="higher" or "lower".')
    evidence = evidence or Evidence(table.samples(table.sample(table.marker), table.train))
    return first_known(signs, found_signs(biomarkers, evidence.wilcoxons))


def signs_for_cutoffs(table: Table, uses_risk: bool, evidence: Evidence | None) -> Integers:
    """For a step that derives cutoffs on the marker. It follows the model, or a direction found for these rows."""
    history, roles = table.history, table.roles
    if history.scoring:
        same_cases = roles.labelling == history.scoring.roles.labelling
        if table.overrides.direction is None and (uses_risk or same_cases):
            return first_known(asked_signs(roles, table.groups.biomarkers), model_signs(table))
    elif history.derived_rule and not history.on_risk and table.has("direction"):
        trusted = table.provenance.changes.checked and table.provenance.unchanged
        return decide(table, evidence, _shared(table, "direction") if trusted else None)
    return decide(table, evidence)


def signs_for_summary(table: Table) -> Integers:
    """A summary describes the direction that the frame has, unless the call gives another or relabels the cases."""
    column = _marker_column(table)
    if column is None or table.overrides.direction is not None or table.provenance.changes.relabelled:
        return decide(table)
    own = table.signs(column)
    return own if own.all() else first_known(own, decide(table))


def signs_for_fixed_cutoffs(table: Table, frozen: Integers) -> Integers:
    """The signs that came with the cutoffs, else the call's, else an earlier step's, else "higher"."""
    biomarkers, signs = table.groups.biomarkers, frozen
    if table.overrides.direction is not None:
        asked = asked_signs(table.roles, biomarkers)
        if len(clash := np.flatnonzero(asked * frozen < 0)):
            ways = WORDS[int(asked[clash[0]])], WORDS[int(frozen[clash[0]])]
            raise OptionError(f"direction={ways[0]!r} contradicts the cutoffs table, which has {ways[1]!r}.")
        signs = first_known(signs, asked)
    of_other_sites = {name: sign for name, sign in zip(biomarkers, frozen.tolist(), strict=True) if sign}
    signs = first_known(signs, np.array([of_other_sites.get(name, 0) for name in biomarkers]))
    if not signs.any() and (column := _marker_column(table)):
        signs = _earlier_signs(table, column)
    return first_known(signs, np.ones_like(signs))


def _earlier_signs(table: Table, column: str) -> Integers:
    """Rows that were added since share their biomarker's."""
    signs = first_known(table.signs(column), _shared(table, column))
    changed = list(table.provenance.changes.columns)
    if table.provenance.changes.relabelled and table.roles.outcome == table.history.roles.outcome:
        changed.append(str(table.roles.outcome))
    unasked_fall = (signs < 0) & (asked_signs(table.roles, table.groups.biomarkers) == 0)
    if column in changed or (changed and unasked_fall.any()):
        raise DataError(
            f"The column {changed[0]!r} has changed since an earlier step set the direction, so that may no longer "
            'hold. Pass direction="higher" or "lower".'
        )
    return signs


def model_signs(table: Table) -> Integers:
    return _shared(table, model_column(table))


def model_column(table: Table) -> str:
    return "fit_direction" if table.ours("fit_direction") else "direction"


def check_one_direction(table: Table, column: str) -> None:
    for name, signs in _ways(table, column).items():
        if len(signs) > 1:
            raise DataError(
                f"The {column!r} of {name!r} is higher in some rows and lower in others, as when frames that were "
                "analysed apart are concatenated. Run the steps on all rows together."
            )


def barred_rows(table: Table) -> Mask:
    """Rows that an earlier step saw oppose a direction which it had found. They get no cutoffs, and give none."""
    history, steps = table.history, {}
    if history.scoring:
        steps["fit_flags"] = history.scoring.roles
    if history.derived_rule and table.has("cutoff_flags"):
        steps["cutoff_flags"] = history.roles
    barred = np.zeros(table.height, bool)
    for column, roles in steps.items():
        if (marked := table.marked(column, "opposite_direction")).any() and table.provenance.unchanged:
            asked = asked_signs(roles, table.groups.biomarkers) | asked_signs(table.roles, table.groups.biomarkers)
            barred |= marked & table.groups.on_rows(asked == 0, False)
    return barred


def _marker_column(table: Table) -> str | None:
    """Where the last step left the marker's direction. Zones on risk have the risk's in `direction`."""
    column = "fit_direction" if table.history.on_risk else "direction"
    return column if table.ours(column) else None


def _ways(table: Table, column: str) -> dict[str | None, set[int]]:
    """The signs that each biomarker's rows have."""
    signs, starts = table.groups.ordered(table.directions(column))
    ends = np.minimum.reduceat(signs, starts).tolist(), np.maximum.reduceat(signs, starts).tolist()
    ways: dict[str | None, set[int]] = defaultdict(set)
    for name, lowest, highest in zip(table.groups.biomarkers, *ends, strict=True):
        ways[name] |= {lowest, highest} - {0}
    return ways


def _shared(table: Table, column: str) -> Integers:
    """Each group's sign, if the rows of its biomarker agree on one."""
    ways = _ways(table, column)
    return np.array([sum(ways[name]) for name in table.groups.biomarkers], np.int8)
