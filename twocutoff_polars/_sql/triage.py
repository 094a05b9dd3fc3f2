"""What a laboratory applies: one biomarker's cutoffs, and perhaps its model."""

from dataclasses import dataclass, replace

import polars as pl

from twocutoff_polars import _flags
from twocutoff_polars._errors import DataError, OptionError, listing
from twocutoff_polars._frame.cutoff_table import (
    ORIGIN_COLUMN,
    CutoffTable,
    Entry,
    GroupCutoffs,
    check_not_patients,
    check_same_groups,
    read_stages,
)
from twocutoff_polars._frame.direction import SIGNS
from twocutoff_polars._frame.groups import Groups
from twocutoff_polars._frame.labels import same_names
from twocutoff_polars._frame.lazy import FrameLike, collected
from twocutoff_polars._model.file import Stored
from twocutoff_polars._model.model import Model
from twocutoff_polars._model.origin import may_be_origin
from twocutoff_polars._risk.scorer import Scorer


@dataclass(frozen=True)
class Triage:
    biomarker: str
    cutoffs: GroupCutoffs  # its keys leave the biomarker out, and each entry with cutoffs has a sign
    closed: str
    on_risk: bool
    model: Stored | None  # it may have other biomarkers too
    second: Triage | None = None  # the test that the gray zone is sent to

    @property
    def name_column(self) -> str | None:
        """For a model of long data, the column that names each row's biomarker."""
        return self.model.roles.biomarker_name if self.model else None

    @property
    def marker(self) -> str:
        """The column that holds the biomarker's values."""
        return self.model.roles.markers[0] if self.model and self.name_column else self.biomarker

    @property
    def model_groups(self) -> list[int]:
        """The places of the model's groups for this biomarker."""
        names = self.model.summary["biomarker"].to_list() if self.model else []
        return [place for place, name in enumerate(names) if name == self.biomarker]

    @property
    def scorers(self) -> dict[int, Scorer]:
        """Those of the groups that were fitted, by their places."""
        scorers = self.model.scorers if self.model else ()
        return {place: scorer for place in self.model_groups if (scorer := scorers[place])}

    @property
    def model_sign(self) -> int:
        """-1 if the model's marker falls with disease, and else 1."""
        return SIGNS[self.model.summary["direction"][self.model_groups[-1]]] if self.model else 1

    def sites_of(self, rows: pl.DataFrame) -> Groups:
        """The rows, grouped as the cutoffs are."""
        return Groups({name: rows.get_column(name) for name in self.cutoffs.keys}, rows.height)

    def entries_for(self, rows: pl.DataFrame) -> list[Entry]:
        """The cutoffs of each row's site."""
        entries = self.cutoffs.of(sites := self.sites_of(rows))
        return [entries[site] for site in sites.ids]


def read_triage(cutoffs: FrameLike, model: Model | None) -> Triage:
    check_model(model)
    check_not_patients(rows := collected(cutoffs))
    first, second = read_stages(rows)
    triage = replace(_of_one_test(first, model), second=_of_one_test(second, None) if second else None)
    if triage.second:
        check_same_groups(triage.cutoffs, triage.second.cutoffs)
    if triage.second and triage.name_column:
        raise OptionError("A second test needs a column of its own, and this model is for long data.")
    return triage


def _of_one_test(table: CutoffTable, model: Model | None) -> Triage:
    stored = None if model is None else model._stored
    on_risk = _applies_to_risk(table, stored)
    frozen = table.grouped(_keys(table))
    biomarker = _biomarker(table, stored)
    if not on_risk and any(entry.sign == 0 and entry.has_cutoffs for entry in frozen.every_entry):
        raise DataError('The cutoffs table must give each pair a \'direction\': "higher" or "lower".')
    triage = Triage(biomarker, _of_one_biomarker(frozen, on_risk), table.rule().closed, on_risk, stored)
    if stored and not triage.scorers:
        raise DataError(f"The model has no fitted group for {biomarker!r}. See the flags in model.summary().")
    if model and on_risk:
        _check_origins(table, model, triage)
    flags = [set(entry.flags) for entry in frozen.every_entry]
    if stored and any("transferred" in own for own in flags):
        raise OptionError(
            "These cutoffs were transferred to a new lot, but the model reads the old lot's scale. Leave model= out, "
            "or convert the new results to the old scale and use the old cutoffs."
        )
    _flags.announce(flags, lambda group: f"group {group + 1} of the cutoffs", skip=["pooled_cutoffs"])
    return triage


def _of_one_biomarker(frozen: GroupCutoffs, on_risk: bool) -> GroupCutoffs:
    """Without the biomarker as a key. A risk always rises with disease."""
    return replace(
        frozen,
        keys={name: key for name, key in frozen.keys.items() if name != "biomarker"},
        entries=[replace(entry, sign=1) if on_risk else entry for entry in frozen.entries],
        pooled=frozen.pooled and _of_one_biomarker(frozen.pooled, on_risk),
    )


def check_model(model: object) -> None:
    if not isinstance(model, Model | None):
        raise OptionError(f"model must be the result of fit() or load(), got {type(model).__name__}.")


def _applies_to_risk(table: CutoffTable, model: Stored | None) -> bool:
    scales = table.applies_to
    if len(scales) > 1:
        raise DataError("The cutoffs table has several values of 'applies_to'. Filter it to one run and method.")
    if model and not scales:
        raise OptionError('With a model, the cutoffs table needs a column \'applies_to\': "biomarker" or "risk".')
    if "risk" in scales and not model:
        raise OptionError("These cutoffs apply to risk, so pass the model that gives it as model=.")
    return "risk" in scales


def _keys(table: CutoffTable) -> dict[str, pl.Series]:
    """Every column that the cutoffs could depend on. If the database lacks one, its query stops.

    The keys come before the method, so a later column with one value is a note, unless the query reads it anyway.
    """
    names = [column.name for column in table.columns.values()]
    later = names[names.index("method") :] if "method" in names else []
    keys, read = dict(table.keys), [*table.keys, *table.vary_with]
    for name, column in table.other_columns.items():
        [spelt] = same_names([name], read)
        if spelt in read:
            keys[spelt] = column
        elif name != "group_label" and (name not in later or column.n_unique() > 1):
            keys[name] = column
    return keys


def _biomarker(table: CutoffTable, model: Stored | None) -> str:
    modelled = model.summary["biomarker"].unique(maintain_order=True).to_list() if model else []
    names = list(dict.fromkeys(same_names(table.biomarkers or modelled, modelled)))
    if len(names) > 1 and table.biomarkers:
        raise OptionError(
            f"A query classifies one biomarker, and the cutoffs table has {listing(map(repr, names))}. Filter it to "
            "one, and make a query for each."
        )
    if len(names) != 1 or names[0] is None:
        raise OptionError("The cutoffs table needs a column 'biomarker', with the name of the marker's column.")
    if model and names[0] not in modelled:
        raise OptionError(f"The cutoffs are for {names[0]!r}, but the model is for {listing(map(repr, modelled))}.")
    return names[0]


def _check_origins(table: CutoffTable, model: Model, triage: Triage) -> None:
    scorers = [*triage.scorers.values(), *model._stored.newcomers.values()]
    if not all(may_be_origin(model, own, scorers, triage.model_sign) for own in table.origins):
        raise OptionError(
            f"model= is not the model that gave the risk of these cutoffs, as their column {ORIGIN_COLUMN!r} shows. "
            "Pass that model, or derive the cutoffs from model.data or model.predict()."
        )
