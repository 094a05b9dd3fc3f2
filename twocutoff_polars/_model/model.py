"""A fitted model: its summary, its predictions and its personal cutoffs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from os import PathLike
from typing import TYPE_CHECKING, Any, cast

import polars as pl

from twocutoff_polars import _flags
from twocutoff_polars._errors import OptionError, TwoCutoffError, check_keywords
from twocutoff_polars._frame.call import prepare, refuse_overwrite
from twocutoff_polars._frame.columns import find_columns
from twocutoff_polars._frame.confounders import check_confounder_type
from twocutoff_polars._frame.direction import direction_column
from twocutoff_polars._frame.history import (
    CONTRIBUTION,
    CUTOFF_COLUMNS,
    FIT_COLUMNS,
    ROLES_COLUMN,
    History,
    Scoring,
    history_of,
    with_history,
)
from twocutoff_polars._frame.labels import same_names
from twocutoff_polars._frame.lazy import ArrowStream, FrameT, as_frame, dtype_of, like, names_of, with_computed
from twocutoff_polars._frame.roles import Overrides, Roles
from twocutoff_polars._frame.stacking import stacked_markers
from twocutoff_polars._frame.table import Table
from twocutoff_polars._frame.zones import DIRECTIONS
from twocutoff_polars._model.file import Stored, read_model, write_model
from twocutoff_polars._model.fitting import score_schema
from twocutoff_polars._model.prediction import Predictor, effects_table
from twocutoff_polars._risk.recipes import RECIPES
from twocutoff_polars._rules.percentile import Percentile
lazy from twocutoff_polars._outputs.figures.canvas import Look
lazy from twocutoff_polars._outputs.figures.model import draw_effects, draw_mixtures

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_OF_THE_FIT = _flags.about(_flags.FLAGS, "fit")


@dataclass(frozen=True, repr=False, eq=False)
class Model:
    """The result of `fit` or `load`: one fitted model for each biomarker and group."""

    _stored: Stored
    _data: pl.DataFrame | None = None

    def __repr__(self) -> str:
        roles = self._stored.roles
        fitted = sum(scorer is not None for scorer in self._stored.scorers)
        return (
            f"Model(biomarker={list(roles.markers)}, outcome={roles.outcome!r}, confounders={list(roles.confounders)}, "
            f"by={list(roles.by)}; {fitted} of {len(self._stored.scorers)} groups fitted)"
        )

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle holds what `save` holds, and so no patient rows."""
        return Model, (self._stored,)

    @property
    def data(self) -> pl.DataFrame:
        """The rows that were fitted. A loaded model has none.

        Returns:
            What `adjust` returns for them.

        Examples:
            >>> model = tc.fit(tc.datasets.registry(1, 300), "ptau217", "amyloid", ["age"])
            >>> model.data["adjusted_risk"].count()
            300
        """
        if self._data is None:
            raise TwoCutoffError("A saved or pickled model holds no patient rows. Use predict(frame) to score some.")
        return self._data

    @check_keywords
    def summary(self) -> pl.DataFrame:
        """What was fitted in each group.

        Returns:
            One row per group: the mixture, the boosting rounds, the AUC of the risk, the devices and the flags. With
            `validate=True`, `auc` is that of the held-out rows, and `train_auc` that of the others.

        Examples:
            >>> model = tc.fit(tc.datasets.registry(2, 300), "ab_ratio", "amyloid", by="site")
            >>> model.summary().select("site", "direction").rows()
            [('S1', 'lower'), ('S2', 'lower')]
        """
        return self._stored.summary.clone()

    @check_keywords
    def save(self, path: str | PathLike[str]) -> None:
        """Write the model to one versioned file, atomically. It holds no pickle and no patient rows.

        Args:
            path: The file to write or replace.

        Returns:
            Nothing. `load` reads the file.

        Examples:
            >>> tc.fit(tc.datasets.registry(1, 300), "ptau217", "amyloid", ["age"]).save("model.zip")
        """
        write_model(self._stored, path)

    @check_keywords
    def predict(self, frame: FrameT | ArrowStream) -> FrameT:
        """Score new rows. A group that the model never saw gets nulls, and a warning.

        A group whose marker lies far outside the study's range, as in another unit, is scored and gets a warning.

        Args:
            frame: Rows with the model's biomarkers, confounders and keys. They need no outcome.

        Returns:
            The frame with the columns that `adjust` adds.

        Examples:
            >>> model = tc.fit(tc.datasets.registry(1, 1000), "ptau217", "amyloid", ["age"])
            >>> new = pl.DataFrame({"ptau217": [0.1, 0.9], "age": [70, 70]})
            >>> (model.predict(new)["adjusted_risk"] > 0.5).to_list()
            [False, True]
        """
        fitted, given = self._stored.roles, as_frame(frame)
        needed = dict.fromkeys(
            (*fitted.markers, *filter(None, [fitted.biomarker_name]), *fitted.by, *fitted.confounders)
        )
        find_columns("The model", needed, given, stacked_markers(given, history_of(given).roles))
        markers = fitted.markers if fitted.stacked else fitted.marker
        call = prepare(
            given, Overrides(markers, None, fitted.by, fitted.biomarker_name, confounders=fitted.confounders), anew=True
        )
        found = same_names([fitted.outcome, fitted.subject, fitted.weights], names_of(call.frame))
        outcome, subject, weights = (name if call.has(name) else None for name in found)
        own = call.roles
        roles = replace(fitted, markers=own.markers, biomarker_name=own.biomarker_name, by=own.by)
        roles = replace(roles, confounders=own.confounders, outcome=outcome, subject=subject)
        roles = replace(roles, weights=weights, verification=None)
        after = History(replace(roles, risk="adjusted_risk"), Scoring(roles))

        def compute(table: Table) -> dict[str, pl.Series]:
            scores = self._predictor.scores(table)
            _flags.announce(scores.flags, table.groups.name, skip=_OF_THE_FIT)
            return scores.columns(table, after)

        replaces = (*FIT_COLUMNS, *CUTOFF_COLUMNS)
        return cast(
            FrameT, replace(call, roles=roles).step(compute, score_schema(), after, replaces, *roles.confounders)
        )

    @check_keywords
    def explain(self, frame: FrameT | ArrowStream) -> FrameT:
        """Score rows as `predict` does, and say how much each column adds to the log odds of each row's risk.

        Args:
            frame: Rows with the model's biomarkers, confounders and keys.

        Returns:
            What `predict` gives, with `contribution_baseline` for the group's typical patient, and
            `contribution_<column>` for the marker and each confounder. They add up to the logit of `adjusted_risk`.

        Examples:
            >>> model = tc.fit(tc.datasets.registry(1, 1000), "ptau217", "amyloid", ["age"])
            >>> older = model.explain(pl.DataFrame({"ptau217": [0.1], "age": [88]})).row(0, named=True)
            >>> older["contribution_ptau217"] < 0 < older["contribution_age"]
            True
        """
        scored = as_frame(self.predict(frame))
        history = history_of(scored)
        roles = history.roles
        columns = (str(roles.marker), *roles.confounders)
        if "baseline" in columns:
            raise OptionError("The model has a column named 'baseline', as the baseline's contribution is. Rename it.")
        names = [CONTRIBUTION + name for name in ("baseline", *columns)]
        refuse_overwrite(scored, History(), names)

        def compute(rows: pl.DataFrame) -> dict[str, pl.Series]:
            parts = self._predictor.contributions(Table(rows, replace(roles, outcome=None, subject=None)))
            return {name: pl.Series(own, nan_to_null=True) for name, own in zip(names, parts.T, strict=True)}

        reads = [*roles.keys, *columns, "adjusted_risk"]
        explained = with_computed(scored, reads, compute, dict.fromkeys(names, pl.Float64), [ROLES_COLUMN])
        return cast(FrameT, with_history(explained, replace(history, columns=(*history.columns, *names))))

    @check_keywords
    def effects(self) -> pl.DataFrame:
        """What each group's model has learned of the marker and of each confounder.

        Returns:
            For each group and `column`, rows across its range (`value`) or its categories (`level`). `odds_ratio` is
            against the median or the commonest level, with the other columns held fixed. `importance` is the column's
            mean absolute contribution, in log odds.

        Examples:
            >>> model = tc.fit(tc.datasets.registry(1, 2000), "ptau217", "amyloid", ["age", "sex"])
            >>> model.effects().sort("importance")["column"].unique(maintain_order=True).to_list()
            ['sex', 'age', 'ptau217']
        """
        return effects_table(self._stored, self._predictor)

    @check_keywords
    def cutoffs_for(
        self, profiles: FrameT | ArrowStream, *, low_thresh: float = 0.05, high_thresh: float = 0.70
    ) -> FrameT:
        """Personal cutoffs: the marker levels at which the risk of one kind of patient passes two thresholds.

        Args:
            profiles: Rows of confounder values. Without the model's keys or `biomarker`, they repeat for each group.
            low_thresh: Beyond the rule-out cutoff, risk is under this.
            high_thresh: Beyond the rule-in cutoff, risk is at least this.

        Returns:
            The profiles with `direction`, `c_L`, `c_H` and `flags`.

        Examples:
            >>> model = tc.fit(tc.datasets.registry(1, 2000), "ptau217", "amyloid", ["age"])
            >>> younger, older = model.cutoffs_for(pl.DataFrame({"age": [62, 82]}))["c_H"]
            >>> older < younger
            True
        """
        limits = Percentile(low_thresh, high_thresh)
        stored, frame = self._stored, as_frame(profiles)
        if not RECIPES[stored.options.recipe].monotone:
            raise OptionError('cutoffs_for needs a risk that rises with the marker, so not recipe="original".')
        confounders = find_columns("The model", stored.roles.confounders, frame)
        for name in confounders:
            check_confounder_type(name, dtype_of(frame, name))
        by = tuple(map(str, same_names(stored.roles.by, names_of(frame))))
        keys = zip(("biomarker", *by), stored.keys, strict=True)
        if lacking := [key for name, key in keys if name not in names_of(frame)]:
            groups = pl.DataFrame(lacking).unique(maintain_order=True)
            frame = like(frame, frame.lazy().join(groups.lazy(), how="cross", maintain_order="left_right"))
        roles = Roles(biomarker_name="biomarker", by=by, confounders=confounders)
        schema = {"direction": DIRECTIONS.dtype, "c_L": pl.Float64, "c_H": pl.Float64, "flags": pl.String}
        refuse_overwrite(frame, History(), schema)

        def compute(rows: pl.DataFrame) -> dict[str, pl.Series]:
            table = Table(rows, roles)
            found = self._predictor.crossings(table, limits.low_thresh, limits.high_thresh)
            outside = table.groups.count(found.row_flags["outside_data"])
            told = [own + _flags.raised(outside_data=n) for own, n in zip(found.group_flags, outside, strict=True)]
            _flags.announce(told, table.groups.name, skip=_OF_THE_FIT)
            return {
                "direction": direction_column(table.groups, self._predictor.signs(table)),
                "c_L": pl.Series(found.low, nan_to_null=True),
                "c_H": pl.Series(found.high, nan_to_null=True),
                "flags": table.groups.flag_column(found.group_flags, **found.row_flags),
            }

        return cast(FrameT, with_computed(frame, [*roles.keys, *roles.confounders], compute, schema))

    @check_keywords
    def plot_mixture(
        self, *, label: str | Mapping[str, str] | None = None, colors: Sequence[str] | Mapping[str, str] | None = None
    ) -> Figure:
        """Draw each group's fitted components over a histogram of its marker, with `p_disease`.

        Args:
            label: What the axis calls the marker, with its units; or a mapping from biomarker to that.
            colors: A list in the legend's order, or a mapping from its entries.

        Returns:
            A Matplotlib figure. That of a loaded model has no histogram.

        Examples:
            >>> model = tc.fit(tc.datasets.registry(1, 300), "ptau217", "amyloid")
            >>> model.plot_mixture().savefig("mixture.png")
        """
        table = None if self._data is None else Table(self._data, self._stored.roles, history_of(self._data))
        return draw_mixtures(self._stored, table, Look(label, colors))

    @check_keywords
    def plot_effects(
        self, *, label: str | Mapping[str, str] | None = None, colors: Sequence[str] | Mapping[str, str] | None = None
    ) -> Figure:
        """Draw `effects`, with a panel for each column, the most important first, and a line for each site.

        Args:
            label: What the axis calls the marker, with its units; or a mapping from biomarker to that.
            colors: A list in the legend's order, or a mapping from its entries.

        Returns:
            A Matplotlib figure with up to twelve panels.

        Examples:
            >>> model = tc.fit(tc.datasets.registry(2, 300), "ptau217", "amyloid", ["age", "sex"], by="site")
            >>> model.plot_effects(label="p-tau217, pg/mL").savefig("effects.png")
        """
        return draw_effects(self._stored, self.effects(), Look(label, colors))

    @cached_property
    def _predictor(self) -> Predictor:
        return Predictor(self._stored)


@check_keywords
def load(path: str | PathLike[str]) -> Model:
    """Read a model that `Model.save` wrote, with this release or an earlier one.

    Args:
        path: The file.

    Returns:
        The model. It predicts on the CPU, wherever it was fitted.

    Examples:
        >>> tc.fit(tc.datasets.registry(1, 300), "ptau217", "amyloid", ["age"]).save("model.zip")
        >>> tc.load("model.zip")
        Model(biomarker=['ptau217'], outcome='amyloid', confounders=['age'], by=[]; 1 of 1 groups fitted)
    """
    return Model(read_model(path))
