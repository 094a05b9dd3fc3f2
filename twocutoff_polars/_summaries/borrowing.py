"""What borrowed cutoffs rest on, and how sure they are."""

from dataclasses import dataclass

import numpy as np
import polars as pl

from twocutoff_polars._errors import DataError, OptionError, check_keywords
from twocutoff_polars._frame.lazy import ArrowStream, FrameT
from twocutoff_polars._frame.roles import Overrides
from twocutoff_polars._frame.table import Table
from twocutoff_polars._runtime.arrays import Floats, Mask
from twocutoff_polars._runtime.workers import Workers
from twocutoff_polars._stats.sample import CASE, CONTROL
from twocutoff_polars._steps.cutoff_step import cutoff_values
from twocutoff_polars._steps.rederivation import Rederivation
from twocutoff_polars._summaries.common import classified, flags_column, summarise

_USUAL_TARGET = 0.95  # at which precision is judged, where the rule has no sensitivity or specificity as its target


@dataclass(frozen=True)
class BorrowedLimits:
    limits: Floats  # as `Rule.exact_limits` gives them, for each group
    members: Mask  # which groups borrowed
    unchanged: Mask  # which groups' cutoffs these rows still give


@check_keywords
def borrowing(frame: FrameT | ArrowStream) -> FrameT:
    """How much each site's cutoffs took from the other sites.

    Args:
        frame: The result of a cutoff step that borrowed, with all of its rows.

    Returns:
        A row for each group. `cases` and `controls` count its own rows, and `worth_cases` and `worth_controls` are
        effective sample sizes: how many it would need for cutoffs as precise, even if its cases are milder than the
        others'. `borrowed_rule_out` and `borrowed_rule_in` are the shares of that precision that came from the others.
        `p_unlike` is the probability that it has other units or another test.

    Examples:
        >>> zones = tc.cutoffs_empirical(tc.datasets.registry(12, 100), "ptau217", "amyloid", by="site", borrow=True)
        >>> tc.borrowing(zones)["borrowed_rule_out"].mean() > 0.25
        True
    """
    call = classified(frame, Overrides())
    zoning = call.history.zoning
    if zoning is None or not zoning.borrow or zoning.cross_validation:
        raise OptionError("borrowing describes the result of a cutoff step with borrow=True, before cross_validate.")
    call.require("outcome", "subject")
    return summarise(call, borrowing_table, about=None, apart=False)


def borrowing_table(table: Table) -> pl.DataFrame:
    groups, again = table.groups, Rederivation(table, Workers())
    own = np.column_stack([groups.count(again.usable & (table.outcome == label)) for label in (CONTROL, CASE)])
    sizes, shares, unlike = own.astype(float), np.zeros(own.shape), np.full(len(groups), np.nan)
    if not _unchanged(again).all():
        raise DataError(
            "These rows no longer give the frame's cutoffs, as when some were filtered out. Call borrowing on all "
            "rows, and filter its result."
        )
    targets = again.zoning.rule.targets
    for members, pool in again.pools():
        unlike[members] = pool.p_unlike
        for label, target in ((CASE, targets["sens_target"]), (CONTROL, targets["spec_target"])):
            sizes[members, label] = pool.effective_size(label, target or _USUAL_TARGET)
            shares[members, label] = 1 - pool.own_effective_size(label) / sizes[members, label]
    return groups.table(
        {
            "cases": own[:, CASE],
            "controls": own[:, CONTROL],
            "worth_cases": sizes[:, CASE],
            "worth_controls": sizes[:, CONTROL],
            "borrowed_rule_out": shares[:, CASE],
            "borrowed_rule_in": shares[:, CONTROL],
            "p_unlike": unlike,
            "flags": flags_column(table.flags()),
        }
    )


def borrowed_limits(again: Rederivation, level: float) -> BorrowedLimits:
    count, targets = len(again.table.groups), again.zoning.rule.targets
    limits, borrowed = np.full((count, 2, 2), np.nan), np.zeros(count, bool)
    for members, pool in again.pools():
        borrowed[members] = True
        for side, (label, target) in enumerate(((CASE, targets["sens_target"]), (CONTROL, targets["spec_target"]))):
            if target and target < 1:
                limits[members, side] = pool.limits(label, target, level)
    if again.zoning.rule.boundary == "positive":  # one cutoff, in both places
        limits[:] = np.fmin(limits[:, :1], limits[:, 1:])
    crossed = limits[:, :1] > limits[:, 1:]  # the limits of crossed cutoffs merge, as the cutoffs do
    return BorrowedLimits(np.where(crossed, limits.mean(axis=1, keepdims=True), limits), borrowed, _unchanged(again))


def own_part_of_cutoffs(table: Table) -> float:
    """The mean share of a borrowed cutoff's precision that a site's own rows give."""
    shares = [
        pool.own_effective_size(label) / pool.effective_size(label, _USUAL_TARGET)
        for _, pool in Rederivation(table, Workers()).pools()
        for label in (CASE, CONTROL)
    ]
    return float(np.concatenate(shares).mean()) if shares else 1


def _unchanged(again: Rederivation) -> Mask:
    """A borrowed cutoff depends on every site's rows, so only deriving it again shows that they are all there.

    Frames before format 3 were pooled in another way, so there only each site's own rows can be counted.
    """
    table = again.table
    if table.history.stored_format < 3 and getattr(again.zoning.rule, "estimator", None) == "sample":
        counted = table.groups.count(again.usable & ~np.isnan(table.score)) == table.common("cutoff_rows")
        return np.full(len(counted), (counted | np.isnan(table.common("c_L"))).all())
    found = cutoff_values(again.zoning.rule, again.as_derived(), again.signs)
    same = [np.isclose(found[name], table.common(name), rtol=1e-7, atol=0) for name in ("c_L", "c_H")]
    return (same[0] & same[1]) | np.isnan(table.common("c_L"))
