"""Whether this call sees the analysis that earlier steps made, and whose rows set its cutoffs and its risk.

The history says what the steps were told, and the checksum what they saw. Nothing else compares those with a call.
"""

from collections.abc import Iterable
from functools import cached_property

import numpy as np
import polars as pl

from twocutoff_polars._frame.checksum import Changes, changed_model_columns, changes_in, models_of_rows
from twocutoff_polars._frame.history import TABLE_COLUMN
from twocutoff_polars._frame.reading import Reader
from twocutoff_polars._runtime.arrays import Array, Mask


class Provenance:
    """Arrays have an entry for each of the reader's groups."""

    def __init__(self, reader: Reader) -> None:
        self._reader, self._history, self._roles = reader, reader.history, reader.roles

    # Which rows and columns are as they were

    @cached_property
    def changes(self) -> Changes:
        return changes_in(self._reader)

    @property
    def unchanged(self) -> bool:
        """Whether the last step's findings about the marker's direction still hold."""
        return not (self.changes.added or self.changes.columns or self.changes.relabelled)

    @property
    def changed_model_columns(self) -> tuple[str, ...]:
        scoring = self._history.scoring
        return changed_model_columns(self._reader, scoring.roles) if scoring and self.changes.checked else ()

    @property
    def same_as_model(self) -> bool:
        """Whether `adjust` has already looked at these very groups and outcomes, in this direction."""
        scoring, roles = self._history.scoring, self._roles
        if scoring is None or scoring.options is None or not self.changes.checked or self.changes.outcomes_edited:
            return False
        then = scoring.roles
        same = (then.by, then.labelling, then.direction) == (roles.by, roles.labelling, roles.direction)
        return same and self._reader.overrides.direction is None

    @property
    def same_as_rule(self) -> bool:
        """Whether the cutoffs were derived for these groups, from these outcomes, weighted in this way."""
        zoning, then, roles = self._history.zoning, self._history.roles, self._roles
        if zoning is None or not zoning.in_sample or self.changes.outcomes_edited:
            return False
        same = (then.by, then.labelling, then.risk) == (roles.by, roles.labelling, roles.risk)
        return same and then.weighting == roles.weighting

    # Whose rows set the cutoffs and the risk

    @cached_property
    def evidence(self) -> Array:
        """What each group's performance rests on. Nothing records which rows fixed cutoffs came from."""
        history, groups = self._history, len(self._reader.groups)
        if history.zoning is None:
            return np.full(groups, "unknown")
        if how := history.zoning.cross_validation:
            # With its subject known, a person seen at two sites was left out with either.
            whole = "leave_out" in how and self._roles.subject == history.roles.subject
            kind = "left out" if "leave_out" in how else "cross-validated"
            return np.full(groups, kind if whole or not self._splits_people("fold") else "apparent")
        if history.derived_rule or (history.on_risk and history.fit_options):
            return np.where(self._trained, "apparent", "test rows")
        return np.full(groups, "fixed")

    @property
    def validated(self) -> Mask:
        """Which groups' rows can show that a target is met."""
        return ~np.isin(self.evidence, ("apparent", "unknown"))

    @property
    def apparent(self) -> pl.Series:
        """Whether each group's rows set their own zones; null for zones from elsewhere."""
        return _known(self.evidence == "apparent", self._history.zoning is not None)

    @property
    def apparent_risk(self) -> pl.Series:
        """Whether the model of the risk was fitted to each group's rows; null for a risk from elsewhere."""
        history, risk = self._history, self._roles.risk
        refitted = history.zoning and history.zoning.cross_validation and history.zoning.uses_risk
        fitted = (self.evidence == "apparent" if refitted else self._trained) & (history.fit_options is not None)
        return _known(fitted, history.scoring is not None and risk is not None and self._reader.ours(risk))

    @property
    def _trained(self) -> Mask:
        """Which groups hold people of the training rows."""
        return (self._reader.groups.count(self._reader.train) > 0) | self._splits_people("split")

    def _splits_people(self, column: str) -> bool:
        """Whether a person's rows lie in several of the folds, or on both sides of the split, that a step dealt."""
        reader, history = self._reader, self._history
        if not (reader.ours(column) and reader.has(self._roles.subject)) or reader.subject is None:
            return False
        if not reader.has(column):  # then only the subject that the step was given is known to have stayed whole
            return self._roles.subject != history.roles.subject
        dealer = history.scoring.roles if column == "split" and history.scoring else history.roles
        groups = reader.grouped(filter(reader.has, dealer.by))
        part = reader.train if column == "split" else reader.floats(column)
        people = pl.DataFrame({"group": groups.ids, "person": reader.subject, "part": part})
        people = people.filter(~np.isnan(reader.tested)).unique()
        return people.n_unique(["group", "person"]) < people.height

    @cached_property
    def concatenated(self) -> bool:
        """Whether one of the rule's groups holds cutoffs from several derivations.

        Sites that were run separately and put together do, and so do those whose key has been renamed or merged.
        """
        reader, zoning = self._reader, self._history.zoning
        if zoning is None or not zoning.rule.from_data or (zoning.cross_validation and not reader.has("fold")):
            return False
        keys = [key for key in self._history.roles.by if reader.has(key)]
        groups = reader.grouped([*keys, "fold"] if zoning.cross_validation else keys)
        if zoning.vary_with:
            marks = [reader.column(TABLE_COLUMN).rank("dense").to_numpy()] if reader.has(TABLE_COLUMN) else []
        else:
            marks = [reader.floats(name) for name in ("c_L", "c_H", "cutoff_rows") if reader.has(name)]
        return any(groups.varies(own).any() for own in marks)

    def several_models(self, by: Iterable[str]) -> bool:
        """Whether a group of these keys holds the risks of several models."""
        reader = self._reader
        if self._history.scoring is None or not self.changes.checked:
            return False
        return bool(reader.grouped(by).varies(models_of_rows(reader)).any())

    def has_own_cutoffs(self, sites: Iterable[str]) -> bool:
        """Whether each site's cutoffs come from that site's rows, under whatever name the sites now go."""
        reader, keys, sites = self._reader, self._history.roles.by, tuple(sites)
        if self._history.derived_rule is None:
            return False
        if set(keys) & set(sites) or not all(map(reader.has, keys)) or self.concatenated:
            return True
        return bool(keys and reader.height) and len(reader.grouped((*keys, *sites))) == len(reader.grouped(keys))

    @cached_property
    def pools_models(self) -> Mask:
        """Which groups hold the risks of several sites' models. Those tell sites apart by their prevalence alone."""
        reader, scoring = self._reader, self._history.scoring
        if scoring and self.changes.checked:
            return reader.groups.varies(models_of_rows(reader)) | self._pools(filter(reader.has, scoring.roles.by))
        return self._pools(scoring.roles.by if scoring else ())

    @cached_property
    def pools_sites(self) -> Mask:
        """Which groups hold several of the sites that an earlier step kept apart."""
        reader, zoning, sites = self._reader, self._history.zoning, self._history.sites
        # A key that has gone may be among the call's own, under another name.
        pools = self._pools(filter(reader.has, sites) if reader.overrides.by else sites) | self.pools_models
        if zoning and zoning.in_sample and not zoning.vary_with and reader.has("c_L"):
            pools |= reader.groups.varies(reader.floats("c_L"))
        return pools

    def _pools(self, keys: Iterable[str]) -> Mask:
        reader = self._reader
        pooled = [key for key in keys if key not in self._roles.by]
        if not pooled or not all(map(reader.has, pooled)):
            return np.full(len(reader.groups), bool(pooled))
        return reader.groups.varies(reader.grouped(pooled, biomarker=False).ids)


def _known(answers: Mask, known: bool) -> pl.Series:
    return pl.Series(answers if known else [None] * len(answers), dtype=pl.Boolean)
