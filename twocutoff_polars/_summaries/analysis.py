"""A frame's results, collected and checked, from which the figures, the report and the mirror take their tables."""

import warnings
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from twocutoff_polars._errors import OptionError, TwoCutoffError, TwoCutoffWarning
from twocutoff_polars._frame.call import Call, prepare
from twocutoff_polars._frame.columns import find_columns
from twocutoff_polars._frame.labels import key_text
from twocutoff_polars._frame.lazy import FrameLike, collected, only
from twocutoff_polars._frame.roles import Overrides
from twocutoff_polars._frame.table import Table
from twocutoff_polars._frame.verification import About
from twocutoff_polars._runtime.arrays import Floats, Mask
from twocutoff_polars._runtime.workers import Workers
from twocutoff_polars._steps.cross_validate import cross_validate
from twocutoff_polars._steps.rederivation import Rederivation
from twocutoff_polars._summaries.audit import audit_table
from twocutoff_polars._summaries.borrowing import borrowing_table
from twocutoff_polars._summaries.calibration import calibration_table
from twocutoff_polars._summaries.common import ZONE_COLUMNS, check_results, classified, numbered
from twocutoff_polars._summaries.curves import auc_table, dca_table
from twocutoff_polars._summaries.cutoffs import cutoffs_table, printable_cutoffs, rule_table
from twocutoff_polars._summaries.heterogeneity import can_be_pooled, heterogeneity_table
from twocutoff_polars._summaries.intervals import intervals_table
from twocutoff_polars._summaries.performance import confusion_table, evaluate_table
from twocutoff_polars._summaries.verdict import has_one_promise, intended_prevalence, verdict_table
from twocutoff_polars._summaries.zone_counts import count_zones_table


class Summary(NamedTuple):
    compute: Callable[[Table], pl.DataFrame]
    needs: tuple[str, ...] = ()  # roles without which there is no such table
    apart: bool = True  # whether train and test rows are separate groups
    mirrored: bool = True
    suits: Callable[[Table], bool] = lambda _: True
    needs_all_sites: bool = False


def _intervals_at_prevalence(table: Table) -> pl.DataFrame:
    return intervals_table(table, prevalence=intended_prevalence(table))


def _names_prevalence(table: Table) -> bool:
    return intended_prevalence(table) is not None


def _can_be_judged(table: Table) -> bool:
    return has_one_promise(table.history)


def _borrowed(table: Table) -> bool:
    zoning = table.history.zoning
    return bool(zoning and zoning.borrow) and table.provenance.same_as_rule


SUMMARIES = {
    "cutoffs": Summary(cutoffs_table, apart=False, mirrored=False),
    "rule": Summary(rule_table, apart=False),
    "zone_counts": Summary(count_zones_table, apart=False),
    "performance": Summary(evaluate_table, ("outcome",)),
    "confusion": Summary(confusion_table, ("outcome",)),
    "intervals": Summary(intervals_table, ("outcome",)),
    "decision_curve": Summary(dca_table, ("outcome", "risk")),
    "heterogeneity": Summary(heterogeneity_table, ("outcome",), suits=can_be_pooled, needs_all_sites=True),
    "audit": Summary(audit_table, ("marker",), apart=False, mirrored=False),
    "verdict": Summary(verdict_table, ("outcome",), suits=_can_be_judged, needs_all_sites=True),
    "at_prevalence": Summary(_intervals_at_prevalence, ("outcome",), mirrored=False, suits=_names_prevalence),
    "auc": Summary(auc_table, ("outcome", "marker")),
    "calibration": Summary(calibration_table, ("outcome", "risk")),
    "borrowing": Summary(borrowing_table, ("outcome",), apart=False, mirrored=False, suits=_borrowed),
}


class Analysis:
    """Each summary is made when it is first asked for."""

    def __init__(self, table: Table, method: str, about: About | None) -> None:
        """`method` is the label that tells this analysis from the others in one output."""
        check_results(table, about)
        self.table, self.method = table, method
        self._made: dict[str, pl.DataFrame] = {}
        self._given_limits: Floats | None = None

    def offers(self, name: str) -> bool:
        summary = SUMMARIES[name]
        return all(getattr(self.table.roles, role) for role in summary.needs) and summary.suits(self.table)

    @property
    def has_outcomes(self) -> bool:
        """Whether any row has both a marker and an outcome. An outcome column that is all null counts as none."""
        return bool((self.table.outcome[~np.isnan(self.table.marker)] >= 0).any())

    def summary(self, name: str) -> pl.DataFrame:
        if name not in self._made:
            summary = SUMMARIES[name]
            self._made[name] = summary.compute(self.table if summary.apart else self.table.together)
        return self._made[name]

    def grouped_by(self, keys: Iterable[str]) -> Analysis:
        """The same zones, tabulated by other keys."""
        table, by = self.table, tuple(dict.fromkeys(keys))
        if by == table.roles.by:
            return self
        return Analysis(table.with_keys(by), self.method, None)

    @cached_property
    def by_site(self) -> Analysis:
        """With each site apart that a step has used or left out, unless the call named its own keys."""
        table = self.table
        sites = filter(table.has, table.history.sites) if table.overrides.by is None else ()
        return self.grouped_by([*table.roles.by, *sites])

    def cross_validated(self) -> Analysis | None:
        """The same rows, held out in turn. None unless they are all, and just, those that set the cutoffs."""
        rows, zoning = self.table.rows, self.table.history.zoning
        if not (zoning and zoning.in_sample and self.has_outcomes and self.table.train.all()):
            return None
        if self.table.roles.subject != self.table.history.roles.subject:  # the derivation took visits for people
            return None
        try:
            as_derived = prepare(rows, Overrides()).table(rows)
            if not Rederivation(as_derived, Workers()).intact.all():
                return None
            with warnings.catch_warnings(action="ignore", category=TwoCutoffWarning):  # they would be about the folds
                return analyses([cross_validate(rows)], self.table.overrides)[0]
        except TwoCutoffError:  # a column that the derivation needs has gone, or frames were concatenated
            return None

    def expected(self, held_out: Analysis) -> pl.DataFrame:
        """The intervals of the `cross_validated` rows, at the cutoffs' prevalence if they name one.

        They miss the error of the folds' own cutoffs and models, so they are extended to those of these rows.
        """
        name = "at_prevalence" if self.offers("at_prevalence") else "intervals"
        return held_out.summary(name).with_columns(
            lower=pl.min_horizontal("lower", self.summary(name)["lower"]),
            upper=pl.max_horizontal("upper", self.summary(name)["upper"]),
        )

    @cached_property
    def printed_cutoffs(self) -> Floats:
        """For each group (train and test together), cutoffs that a reader can copy."""
        return printable_cutoffs(self.table.together)

    @property
    def cutoff_limits(self) -> Floats:
        """For each group (train and test together) and cutoff: the limits that were given, or else the exact ones."""
        if self._given_limits is not None:
            return self._given_limits
        if not self.offers("intervals"):
            return np.full((len(self.table.together.groups), 2, 2), np.nan)
        return self._limits_in(self.summary("intervals"))

    def take_intervals(self, intervals: pl.DataFrame) -> tuple[Mask, Mask]:
        """Use the rows of `intervals` that came from this analysis. Gives those, and the rows about its groups."""
        keys, none = [*self.table.groups.keys, "method", "metric"], np.zeros(intervals.height, bool)
        if not self.offers("intervals") or not {*keys, "estimate", "lower", "upper"} <= set(intervals.columns):
            return none, none
        own = self.summary("intervals")
        expected = dict(zip(labels_in(own, keys), own["estimate"].to_numpy(), strict=True))
        labels = labels_in(intervals, keys)
        about = np.array([label in expected for label in labels], bool)
        estimates = np.array([expected.get(label, np.nan) for label in labels]), intervals["estimate"].to_numpy()
        agree = about & np.isclose(*estimates, rtol=1e-9, atol=0, equal_nan=True)
        if agree.any() and agree[about].all():
            self._given_limits = self._limits_in(intervals.filter(pl.Series(agree)))
            return agree, about
        return none, about

    def _limits_in(self, intervals: pl.DataFrame) -> Floats:
        groups = self.table.together.groups
        places = {label: group for group, label in enumerate(groups.labels)}
        limits = np.full((len(groups), 2, 2), np.nan)
        for side, name in enumerate(("c_L", "c_H")):
            rows = intervals.filter(pl.col("metric") == name, pl.col("lower").is_not_null())
            for label, ends in zip(labels_in(rows, list(groups.keys)), rows["lower", "upper"].rows(), strict=True):
                limits[places[label], side] = ends
        return limits


def labels_in(summary: pl.DataFrame, keys: Sequence[str]) -> list[tuple[str | None, ...]]:
    """The keys of each row, as `Groups.labels` has them."""
    return list(zip(*(key_text(summary.get_column(key)) for key in keys), strict=True))


def analyses(
    frames: Sequence[FrameLike],
    overrides: Overrides,
    *needs: str,
    about: About | None = "zones",
    keep: Iterable[str] = (),
) -> list[Analysis]:
    """Collect the frames' role and result columns. Lazy frames that share a fit run it once.

    `about` is what will be compared with the outcome. None is for zones whose selection has been checked already.
    """
    calls: list[Call[Any]] = [
        (classified if about in ("zones", None) else prepare)(frame, overrides) for frame in frames
    ]
    plans = []
    for call in calls:
        call.require(*needs)
        call.require_columns(call.roles.outcome, call.roles.weights)
        extra = (*call.roles.confounders, *ZONE_COLUMNS, "p_disease", *find_columns("keep", keep, call.frame))
        plans.append(only(call.frame, call.reads(*extra)).lazy())
    parts = zip(
        calls, pl.collect_all(plans, engine="streaming"), numbered(c.history.method for c in calls), strict=True
    )
    return [Analysis(call.table(rows, apart=True), method, about) for call, rows, method in parts]


def share_intervals(among: Sequence[Analysis], given: FrameLike | None) -> None:
    """Give each analysis the user's intervals for it. Intervals of any other run are refused."""
    if given is None:
        return
    intervals = collected(given)
    taken, about = np.any([one.take_intervals(intervals) for one in among], axis=0)
    if not taken.any() or (about & ~taken).any():
        raise OptionError(
            "intervals must be the result of intervals() on this frame, but its groups, method or estimates are "
            "those of another run."
        )
