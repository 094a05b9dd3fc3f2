"""A fitted model: its summary, its predictions and its personal cutoffs."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from os import PathLike
from typing import TYPE_CHECKING, Any, overload

import numpy as np
import polars as pl

from twocutoff_polars import _flags
from twocutoff_polars._errors import OptionError, TwoCutoffError
from twocutoff_polars._frame.arguments import add_columns, column_names, prepare, reads, refuse_overwrite
from twocutoff_polars._frame.confounders import Confounder, as_categories, as_numbers, check_confounder_type
from twocutoff_polars._frame.groups import key_text
from twocutoff_polars._frame.lazy import ArrowStream, Frame, FrameLike, as_frame, with_computed
from twocutoff_polars._frame.quality import codes_by_group
from twocutoff_polars._frame.roles import CUTOFF_COLUMNS, FIT_COLUMNS, Roles
from twocutoff_polars._frame.table import Table
from twocutoff_polars._numeric.backend import Array, Backend, cores, serial_blas, spread
from twocutoff_polars._numeric.fitting import GroupFit
from twocutoff_polars._numeric.forest import Forest
from twocutoff_polars._numeric.roc import auc_of
from twocutoff_polars._numeric.rules import Percentile
from twocutoff_polars._numeric.sample import Sample
from twocutoff_polars._numeric.scorer import Scorer
from twocutoff_polars._steps.direction import SIGNS, WORDS, direction_column
from twocutoff_polars._steps.model_file import Stored, read_model, write_model
from twocutoff_polars._steps.scoring import SCORE_SCHEMA, Fitting, Scores, oriented

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_OF_THE_FIT = ("mixture_unreliable", "gpu_out_of_memory")  # flags that `fit` has already warned of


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
        return Model, (self._stored, self._data)

    def holding(self, data: pl.DataFrame) -> "Model":
        return Model(self._stored, data)

    @property
    def data(self) -> pl.DataFrame:
        """What `adjust` returns for the rows that were fitted."""
        if self._data is None:
            raise TwoCutoffError("A saved model holds no patient rows. Use predict(frame) to score some.")
        return self._data

    def summary(self) -> pl.DataFrame:
        """One row per group: the mixture, the boosting rounds, the AUC of the risk, the devices and the flags.

        With `validate=True`, `auc` is that of the held-out rows, and `train_auc` that of the others.
        """
        return self._stored.summary.clone()

    def save(self, path: str | PathLike[str]) -> None:
        """Write one versioned file, atomically. It holds no pickle and no patient rows."""
        write_model(self._stored, path)

    @overload
    def predict(self, frame: pl.LazyFrame) -> pl.LazyFrame: ...
    @overload
    def predict(self, frame: pl.DataFrame | ArrowStream) -> pl.DataFrame: ...
    def predict(self, frame: FrameLike) -> Frame:
        """Score new rows, adding the columns that `adjust` adds. A group never seen gets nulls and a warning."""
        frame, roles = self._prepared(as_frame(frame))

        def compute(rows: pl.DataFrame) -> pl.DataFrame:
            table = Table(rows, roles)
            confounders = self._confounders(table)
            signs, flags = self._group_facts(table, confounders)
            for own, codes in zip(flags, codes_by_group(table, table.groups, confounders), strict=True):
                own += ["missing_codes"] * bool(codes)
            p_disease, risk = np.full((2, table.height), np.nan)
            jobs = list(self._jobs(table, confounders, ~np.isnan(table.marker)))
            backend = Backend(np, self._threads)

            def score(job: tuple[Scorer, int, Array, Sample]) -> None:
                scorer, sign, where, sample = job
                p_disease[where], risk[where] = scorer.score(oriented(sample, sign), backend)

            with serial_blas():
                spread(score, jobs, cores() // self._threads)
            if self._stored.roles.options["complete_cases"]:
                risk[~_sample(table, confounders).complete()] = np.nan
            _flags.announce(flags, table.groups.name, skip=_OF_THE_FIT)
            return Scores(p_disease, risk, signs, flags).columns(table)

        names = reads(frame, replace(roles, made=()), "marker", "confounders", maybe=[roles.outcome])
        scored = replace(roles, risk="adjusted_risk", scored=True)
        return add_columns(frame, scored, names, compute, SCORE_SCHEMA, (*FIT_COLUMNS, *CUTOFF_COLUMNS))

    @overload
    def cutoffs_for(
        self, profiles: pl.LazyFrame, *, low_thresh: float = ..., high_thresh: float = ...
    ) -> pl.LazyFrame: ...
    @overload
    def cutoffs_for(
        self, profiles: pl.DataFrame | ArrowStream, *, low_thresh: float = ..., high_thresh: float = ...
    ) -> pl.DataFrame: ...
    def cutoffs_for(self, profiles: FrameLike, *, low_thresh: float = 0.05, high_thresh: float = 0.70) -> Frame:
        """Personal cutoffs: for each row of confounder values, the marker levels at which risk passes the thresholds.

        Beyond the rule-out cutoff risk is under `low_thresh`; beyond the rule-in cutoff it is at least `high_thresh`.
        Profiles that lack the model's keys or biomarker are repeated for each of them.
        """
        limits = Percentile(low_thresh, high_thresh)
        stored, frame = self._stored, as_frame(profiles)
        if stored.roles.options["recipe"] != "robust":
            raise OptionError('cutoffs_for needs a risk that rises with the marker, so not recipe="original".')
        column_names("The model", stored.roles.confounders, frame.collect_schema())
        if lacking := [key for key in stored.keys if key.name not in frame.collect_schema()]:
            groups = pl.DataFrame(lacking).unique(maintain_order=True)
            crossed = frame.lazy().join(groups.lazy(), how="cross", maintain_order="left_right")
            frame = crossed if isinstance(frame, pl.LazyFrame) else crossed.collect()
        roles = Roles(biomarker_name="biomarker", by=stored.roles.by, confounders=stored.roles.confounders)
        schema = {"direction": SCORE_SCHEMA["direction"], "c_L": pl.Float64, "c_H": pl.Float64, "flags": pl.String}
        refuse_overwrite(frame, roles, schema)

        def compute(rows: pl.DataFrame) -> pl.DataFrame:
            table = Table(rows, roles)
            confounders = self._confounders(table)
            signs, flags = self._group_facts(table, confounders)
            cutoffs = np.full((2, table.height), np.nan)
            for scorer, sign, where, sample in self._jobs(table, confounders, None):
                rule_out = scorer.crossing(sample, limits.low_thresh, Backend())[1]
                rule_in = scorer.crossing(sample, limits.high_thresh, Backend())[0]
                cutoffs[:, where] = (sign * np.array([rule_out, np.maximum(rule_in, rule_out)]))[::sign]
            _flags.announce(flags, table.groups.name, skip=_OF_THE_FIT)
            usual, endless = (
                table.groups.spread([_flags.joined([*own, *extra]) for own in flags], pl.String)
                for extra in ([], ["unreachable"])
            )
            low, high = (pl.Series(side, nan_to_null=True) for side in cutoffs)
            row_flags = endless.zip_with(pl.Series(np.isinf(cutoffs).any(axis=0)), usual)
            return pl.DataFrame(
                dict(zip(schema, (direction_column(table.groups, signs), low, high, row_flags), strict=True))
            )

        return with_computed(frame, reads(frame, roles, "confounders"), compute, schema)

    def plot_mixture(self) -> "Figure":
        """Each group's fitted components over a histogram of its marker, with `p_disease`."""
        from twocutoff_polars._outputs.plot_mixture import draw_mixtures

        return draw_mixtures(self._stored, self._data)

    def _prepared(self, frame: Frame) -> tuple[Frame, Roles]:
        fitted, schema = self._stored.roles, frame.collect_schema()
        needed = (*fitted.markers, *fitted.by, *fitted.confounders, *filter(None, [fitted.biomarker_name]))
        column_names("The model", dict.fromkeys(needed), schema)
        for name in fitted.confounders:
            check_confounder_type(name, schema[name])
        given = {"biomarker": list(fitted.markers) if fitted.stacked else fitted.marker, "by": fitted.by}
        frame, roles = prepare(frame, {**given, "biomarker_name": fitted.biomarker_name}, anew=True)
        outcome, subject = (name if name in schema else None for name in (fitted.outcome, fitted.subject))
        return frame, replace(fitted, made=roles.made, options={}, outcome=outcome, subject=subject)

    def _confounders(self, table: Table) -> list[Confounder]:
        """Read as they were in training, whatever they look like here."""
        return [
            as_numbers(table.rows.get_column(name), table.where)
            if levels is None
            else as_categories(table.rows.get_column(name), levels)
            for name, levels in zip(self._stored.roles.confounders, self._stored.levels, strict=True)
        ]

    def _group_facts(self, table: Table, confounders: Sequence[Confounder]) -> tuple[list[int], list[list[str]]]:
        """The sign and the flags of each of the table's groups."""
        summary = self._stored.summary
        ways = dict(zip(summary["biomarker"], summary["direction"], strict=True))
        texts = summary["flags"].to_list()
        flags = [
            [f for f in _flags.split(texts[self._places[label]]) if f not in ("missing_codes", "similar_names")]
            if label in self._places
            else ["unseen_group"]
            for label in table.groups.labels
        ]
        for confounder in confounders:
            if confounder.levels is not None:
                for group in np.unique(table.groups.ids[confounder.values == len(confounder.levels)]).tolist():
                    flags[group].append("unseen_level")
        return [SIGNS.get(ways.get(name, ""), 0) for name in table.groups.biomarkers], flags

    def _jobs(
        self, table: Table, confounders: Sequence[Confounder], wanted: Array | None
    ) -> Iterator[tuple[Scorer, int, Array, Sample]]:
        """For each of the table's groups that has a model: that model, its sign, the rows and their values."""
        sample, ways = _sample(table, confounders), self._stored.summary["direction"].to_list()
        for group, label in enumerate(table.groups.labels):
            if (place := self._places.get(label)) is not None and (scorer := self._scorer(place)):
                rows = table.groups.rows(group, wanted)
                yield scorer, SIGNS[ways[place]], rows, sample.take(rows)

    @cached_property
    def _places(self) -> dict[tuple[str | None, ...], int]:
        return {label: place for place, label in enumerate(zip(*map(key_text, self._stored.keys), strict=True))}

    @cached_property
    def _threads(self) -> int:
        """For each group; the rest of the cores go to other groups."""
        return max(1, cores() // len(self._stored.scorers))

    @cached_property
    def _loaded(self) -> dict[int, Scorer]:
        return {}

    def _scorer(self, place: int) -> Scorer | None:
        if place not in self._loaded and (scorer := self._stored.scorers[place]):
            forest = Forest.load(self._stored.trees[place], scorer.forest.rounds, self._threads)
            self._loaded[place] = replace(scorer, forest=forest)
        return self._loaded.get(place)


def _sample(table: Table, confounders: Sequence[Confounder]) -> Sample:
    """The rows without their outcome, which a prediction must not depend on."""
    categorical = tuple(confounder.levels is not None for confounder in confounders)
    return Sample(table.marker, np.zeros(table.height, np.int8), tuple(c.values for c in confounders), categorical)


def load(path: str | PathLike[str]) -> Model:
    """Read a model that `Model.save` wrote. It predicts on the CPU, wherever it was fitted."""
    return Model(read_model(path))


def model_of(fitting: Fitting, scores: Scores, fits: Sequence[GroupFit]) -> Model:
    table, k = fitting.table, fitting.options.k
    components = np.full((3, k, len(fits)), np.nan)
    for group, (fit, sign) in enumerate(zip(fits, scores.signs, strict=True)):
        if fit.scorer:
            mixture = fit.scorer.mixture
            components[:, :, group] = np.array([mixture.weights, sign * mixture.means, mixture.sds])[:, ::sign]

    def of_scorers(read: Any, dtype: Any) -> pl.Series:
        return pl.Series([fit.scorer and read(fit.scorer) for fit in fits], dtype=dtype)

    def aucs(wanted: Array) -> Array:
        rows, scored = Sample(scores.risk, table.outcome), wanted & ~np.isnan(scores.risk)
        return np.array([auc_of(*rows.take(table.groups.rows(g, scored)).classes()).value for g in range(len(fits))])

    test = fitting.test
    summary = table.groups.table(
        {
            "direction": pl.Series([WORDS[sign] for sign in scores.signs]),
            "n": np.array([len(s) if s.train is None else int(s.train.sum()) for s in fitting.samples]),
            **{
                f"{name}_{j + 1}": components[i, j] for i, name in enumerate(("weight", "mean", "sd")) for j in range(k)
            },
            "loglik": of_scorers(lambda scorer: scorer.mixture.loglik, pl.Float64),
            "iterations": of_scorers(lambda scorer: scorer.mixture.iterations, pl.Int64),
            "rounds": of_scorers(lambda scorer: scorer.forest.rounds, pl.Int64),
            **({"auc": aucs(fitting.measured)} if test is None else {"auc": aucs(test), "train_auc": aucs(~test)}),
            "em_device": pl.Series([fit.devices[0] for fit in fits], dtype=pl.String),
            "xgb_device": pl.Series([fit.devices[1] for fit in fits], dtype=pl.String),
            "flags": pl.Series([_flags.joined(own) for own in scores.flags]),
        }
    )
    levels = tuple(confounder.levels for confounder in table.confounders)
    roles = replace(table.roles, made=(), new_labels=False, new_direction=False)
    return Model(Stored(roles, levels, summary, tuple(fit.scorer for fit in fits), tuple(fit.trees for fit in fits)))
