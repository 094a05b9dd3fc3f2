"""How performance varies between sites, and what a new site should expect."""

from collections import defaultdict
from dataclasses import dataclass, replace
from functools import partial
from typing import Unpack

import numpy as np
import polars as pl

from twocutoff_polars._errors import OptionError, check_keywords, check_proportion
from twocutoff_polars._frame.direction import signs_for_summary
from twocutoff_polars._frame.history import History
from twocutoff_polars._frame.lazy import ArrowStream, FrameT
from twocutoff_polars._frame.roles import (
    Column,
    Names,
    Overrides,
    Roles,
    RolesWithRisk,
)
from twocutoff_polars._frame.table import Table
from twocutoff_polars._runtime.arrays import Floats
from twocutoff_polars._stats.meta_analysis import FEWEST_SITES, Pooled, pool
from twocutoff_polars._stats.proportions import METRICS, SCALE
from twocutoff_polars._stats.roc import aucs_of, effective_sizes
from twocutoff_polars._summaries.borrowing import own_part_of_cutoffs
from twocutoff_polars._summaries.common import classified, counts_of, summarise, texts

MEASURES = [*METRICS, "auc"]
_SCALE = np.append(SCALE, 1)
_SHOWN_BY_THE_ROWS = ("pct_indeterminate", "auc")  # a site's luck with its cutoffs is not hidden in these
_PINNED = (
    "Each site's cutoffs were set on these very rows, which pins it at the target and hides how sites differ. "
    "Run cross_validate first, or use pooled or frozen cutoffs."
)


@check_keywords
def heterogeneity(
    frame: FrameT | ArrowStream,
    *,
    level: float = 0.95,
    biomarker: Names | None = None,
    outcome: Column | None = None,
    by: Names | None = None,
    **roles: Unpack[RolesWithRisk],
) -> FrameT:
    """Each metric and the AUC over the sites, by a binomial random-effects model. It takes three sites.

    Cutoffs that were set at each site meet their target there by construction, so those are refused: run
    `cross_validate` first. After `validate=True` only the test rows count.
    A role that is not given is taken from the earlier steps.

    Args:
        frame: A frame with frozen, pooled or cross-validated zones, and an outcome.
        level: The confidence level.
        biomarker: The marker's column, or a list of them.
        outcome: The column that says who has the disease.
        by: The column or columns that name the sites.
        **roles: The rarer roles, such as `subject` and `weights`.

    Returns:
        A row for each biomarker and `metric`: the number of `sites`, the typical site's `estimate` with `lower` and
        `upper`, the SD between sites in log odds (`tau`), and `prediction_lower` and `prediction_upper`, between
        which a new site's true value should lie.

    Examples:
        >>> zones = tc.classify(tc.datasets.registry(8, 500), "ptau217", 0.22, 0.38, outcome="amyloid")
        >>> row = tc.heterogeneity(zones, by="site").filter(metric="rule_in_specificity").row(0, named=True)
        >>> row["prediction_lower"] < row["lower"] < row["estimate"]
        True
    """
    level = check_proportion("level", level)
    overrides = Overrides(biomarker, outcome, by, **roles)
    call = classified(frame, overrides)
    call = replace(call, roles=replace(call.roles, by=require_sites(call.roles, call.history)))
    call.require("outcome", "subject")
    return summarise(call, partial(heterogeneity_table, level=level))


def require_sites(roles: Roles, history: History) -> tuple[str, ...]:
    if not (sites := roles.by or history.sites):
        raise OptionError("This compares sites. Name their column with by=.")
    return sites


def is_pinned(table: Table) -> bool:
    """Whether the rows of each site set that site's cutoffs, with none held out."""
    zoning = table.history.zoning
    if zoning is None or not zoning.in_sample or table.ours("split"):
        return False
    return table.provenance.has_own_cutoffs(table.roles.by or table.history.sites)


def can_be_pooled(table: Table) -> bool:
    sites = table.roles.by or table.history.sites
    if not sites or not all(map(table.has, sites)) or is_pinned(table):
        return False
    return len(table.grouped(sites, biomarker=False)) >= FEWEST_SITES


def _own_part(table: Table) -> float:
    """How far the rows that judge a site also fixed its cutoffs, in their other folds."""
    zoning = table.history.zoning
    if zoning is None or not table.provenance.has_own_cutoffs(table.roles.by) or table.ours("split"):
        return 0
    return own_part_of_cutoffs(table) if zoning.borrow and table.roles.by == table.history.roles.by else 1


@dataclass(frozen=True)
class SiteMeasures:
    """Arrays have a row for each of the table's groups, and a column for each of `MEASURES`."""

    table: Table
    members: list[list[int]]  # for each biomarker, the groups that are compared
    shares: Floats
    sizes: Floats  # each share's effective sample size
    limits: Floats  # the lower and the upper ones, on the scale of the measures
    own_cutoffs: float  # as `pool` takes it

    @classmethod
    def of(cls, table: Table, level: float) -> SiteMeasures:
        if not table.roles.by:
            table = table.with_keys(table.history.sites)
        groups, counts = table.groups, counts_of(table, "subject")
        compared = groups.count(~table.train) > 0 if table.ours("split") else np.ones(len(groups), bool)
        members: dict[str | None, list[int]] = defaultdict(list)
        for group, name in enumerate(groups.biomarkers):
            members[name] += [group] if compared[group] else []

        signs = np.ones(len(groups), np.int8) if table.history.on_risk else signs_for_summary(table)
        aucs = aucs_of(table.samples(table.sample(table.score, "subject")).oriented(signs))
        sizes = np.zeros(len(groups))
        for own in members.values():
            sizes[own] = effective_sizes(aucs, own)
        shares, of_metrics = counts.proportions()
        limits = aucs.intervals(level)
        return cls(
            table,
            list(members.values()),
            np.column_stack([shares, aucs.value]),
            np.column_stack([of_metrics, sizes]),
            np.concatenate([counts.limits(level), limits[..., None]], axis=2),
            _own_part(table),
        )

    def estimates(self, measure: int) -> Floats:
        return self.shares[:, measure] * float(_SCALE[measure])

    def pooled(self, members: list[int], measure: int, level: float) -> Pooled:
        own_cutoffs = 0 if MEASURES[measure] in _SHOWN_BY_THE_ROWS else self.own_cutoffs
        found = pool(self.shares[members, measure], self.sizes[members, measure], level, own_cutoffs)
        shares = {name: value for name, value in found._asdict().items() if name not in ("sites", "tau")}
        return found._replace(**{name: value * _SCALE[measure] for name, value in shares.items()})


def heterogeneity_table(table: Table, level: float = 0.95) -> pl.DataFrame:
    if is_pinned(table):
        raise OptionError(_PINNED)
    measures, biomarkers = SiteMeasures.of(table, level), table.grouped(())
    found = [measures.pooled(own, measure, level) for own in measures.members for measure in range(len(MEASURES))]
    columns = dict(zip(Pooled._fields, np.array(found, float).reshape(-1, len(Pooled._fields)).T, strict=True))
    return biomarkers.table(
        {
            "method": texts([table.history.method], len(found)),
            "metric": texts(MEASURES, len(biomarkers)),
            **columns | {"sites": columns["sites"].astype(np.int64)},
        },
        each=len(MEASURES),
    )
