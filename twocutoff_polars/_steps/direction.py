"""Which way each biomarker points. It is decided once, never group by group."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np
import polars as pl

from twocutoff_polars._errors import OptionError
from twocutoff_polars._frame.arguments import check_direction_names
from twocutoff_polars._frame.groups import Groups
from twocutoff_polars._frame.roles import Roles
from twocutoff_polars._frame.table import Table
from twocutoff_polars._frame.zones import DIRECTIONS
from twocutoff_polars._numeric.backend import Array
from twocutoff_polars._numeric.roc import Auc, auc_of, overall_sign
from twocutoff_polars._numeric.sample import Sample

SIGNS = {"higher": 1, "lower": -1}
WORDS = {1: "higher", -1: "lower", 0: None}


def decide(roles: Roles, biomarkers: Sequence[str | None], aucs: Sequence[Auc]) -> dict[str | None, int]:
    """Each biomarker's sign: as asked, or else from its groups' AUCs."""
    evidence: dict[str | None, list[Auc]] = defaultdict(list)
    for name, auc in zip(biomarkers, aucs, strict=True):
        evidence[name].append(auc)
    if roles.new_direction and evidence and isinstance(roles.direction, Mapping):
        check_direction_names(roles.direction, [str(name) for name in evidence])
    return {name: SIGNS.get(roles.asked_direction(name)) or overall_sign(own) for name, own in evidence.items()}


def group_aucs(table: Table, usable: Array) -> list[Auc]:
    """The marker's AUC in each group, on the usable rows."""
    rows = Sample(table.marker, table.outcome)
    return [auc_of(*rows.take(table.groups.rows(g, usable)).classes()) for g in range(len(table.groups))]


def is_settled(table: Table) -> bool:
    """Whether an earlier step's direction stands."""
    return table.has(table.roles.marker_direction) and not table.roles.new_direction


def marker_signs(table: Table, aucs: Sequence[Auc] | None = None) -> Array:
    """Each group's sign for the marker: the one already settled, or else one decided now."""
    roles, groups = table.roles, table.groups
    if is_settled(table):
        return table.signs(str(roles.marker_direction))
    if "auto" not in map(roles.asked_direction, groups.biomarkers):
        aucs = [Auc()] * len(groups)
    elif roles.outcome is None:
        raise OptionError('Without an outcome the direction cannot be found. Pass direction="higher" or "lower".')
    elif aucs is None:
        aucs = group_aucs(table, ~np.isnan(table.marker) & table.train)
    decided = decide(roles, groups.biomarkers, aucs)
    return np.array([decided[name] for name in groups.biomarkers], np.int8)


def direction_column(groups: Groups, signs: Sequence[int] | Array) -> pl.Series:
    return groups.spread([WORDS[int(sign)] for sign in signs], DIRECTIONS)
