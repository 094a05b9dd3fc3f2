"""`to_duckdb`: a run's summaries, and its rows without their identifiers."""

import json
import os
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from typing import NamedTuple, Unpack

import numpy as np
import polars as pl

from twocutoff_polars._errors import OptionError, TwoCutoffWarning, check_keywords
from twocutoff_polars._frame.bands import bands_as_json
from twocutoff_polars._frame.columns import find_columns
from twocutoff_polars._frame.history import encode_history_in_full
from twocutoff_polars._frame.labels import as_text, key_text
from twocutoff_polars._frame.lazy import FrameLike, as_frame, collected
from twocutoff_polars._frame.roles import Column, Names, Overrides, RolesWithRisk
from twocutoff_polars._frame.table import Table
from twocutoff_polars._model.model import Model
from twocutoff_polars._model.origin import may_have_scored
from twocutoff_polars._outputs.mirror.database import (
    Connection,
    Target,
    column_types,
    common_type,
    define_views,
    incoming,
    prepare_schema,
    quoted,
    transaction,
    wipe_free_space,
)
from twocutoff_polars._sql.query import to_sql
from twocutoff_polars._sql.triage import check_model
from twocutoff_polars._steps.cutoff_step import reflex_column
from twocutoff_polars._summaries.analysis import SUMMARIES, Analysis, analyses
from twocutoff_polars._summaries.baseline import Baseline
from twocutoff_polars._summaries.monitor import monitor_table
from twocutoff_polars._version import __version__

_TABLES = {name: "cutoffs" if name == "rule" else name for name, summary in SUMMARIES.items() if summary.mirrored}

_VIEW_COLUMNS = ("run", "biomarker", "group_label", "group_keys", "split", "method", "direction", "closed", "zone")
_IN_EVERY_DUCKDB = (
    *(pl.Boolean, pl.String, pl.Binary, pl.Date, pl.Decimal, pl.Float32, pl.Float64),
    *(pl.Int8, pl.Int16, pl.Int32, pl.Int64, pl.UInt8, pl.UInt16, pl.UInt32, pl.UInt64),
)


@check_keywords
def to_duckdb(
    frame: FrameLike,
    target: Target,
    *others: FrameLike,
    run: str = "default",
    keep: Names = (),
    model: Model | None = None,
    baseline: FrameLike | None = None,
    biomarker: Names | None = None,
    outcome: Column | None = None,
    by: Names | None = None,
    **roles: Unpack[RolesWithRisk],
) -> None:
    """Store classified frames and their summaries in DuckDB, replacing the run of that name in one transaction.

    Given a path, it also wipes the replaced run from the file's bytes.
    A role that is not given is taken from the earlier steps.

    Args:
        frame: A frame with zones.
        target: A path, or an open DuckDB connection.
        *others: Further frames with zones, which join the same run.
        run: The run's name. Other runs stay as they are.
        keep: Further columns to store. The subject is stored as a running number, unless its column is among them.
        model: The model that gave the frames' risk. With it, `FROM tc_classify('a_table')` classifies new results.
        baseline: The study's table from `baseline`. With it, `tc_monitor` holds `monitor` of each frame, which warns.
        biomarker: The marker's column, or a list of them.
        outcome: The column that says who has the disease.
        by: Key columns, such as the site. `by=[]` pools all rows.
        **roles: The rarer roles, such as `subject` and `weights`.

    Returns:
        Nothing. Query the views, such as `tc_cutoffs` and `tc_performance`. Each view and column has a comment.

    Examples:
        >>> import duckdb
        >>> zones = tc.cutoffs_empirical(tc.datasets.registry(2, 300), "ptau217", "amyloid", by="site")
        >>> tc.to_duckdb(zones, connection := duckdb.connect())
        >>> connection.sql("SELECT group_label FROM tc_cutoffs ORDER BY 1").fetchall()
        [('S1',), ('S2',)]
    """
    check_run(run)
    overrides = Overrides(biomarker, outcome, by, **roles)
    check_model(model)
    frames = [as_frame(one) for one in (frame, *others)]
    kept = list(find_columns("keep", keep, frames[0]))
    study = None if baseline is None else collected(baseline)
    sites = () if study is None else find_columns("The baseline", Baseline(study).sites, frames[0])
    results = analyses(frames, overrides, keep=[*kept, *sites])
    queries = () if model is None else _queries_for(results, model)
    write_mirror(target, run, [results], kept, queries=queries, baseline=study)


def check_run(run: object) -> None:
    if not isinstance(run, str) or not run:
        raise OptionError(f"run must be a name, got {run!r}.")


class Query(NamedTuple):
    """With it, the mirror scores and classifies new results."""

    method: str
    biomarker: str
    text: str


def write_mirror(
    target: Target,
    run: str,
    parts: Iterable[Sequence[Analysis]],
    keep: Sequence[str],
    whole: bool = True,
    queries: Sequence[Query] = (),
    baseline: pl.DataFrame | None = None,
) -> None:
    """Write a run from parts that hold different groups, one at a time. `whole` says that one part holds all."""
    with transaction(target) as connection:
        prepare_schema(connection)
        run_id, identifying = _clear(connection, run)
        rows, first_group, options = _RowWriter(connection, run_id, keep), 0, {}
        for part in parts:
            curves: list[pl.DataFrame] = []
            for analysis in part:
                table, method = analysis.table, analysis.method
                options[method] = encode_history_in_full(replace(table.history, roles=table.roles))
                for name, summary in _summaries(analysis, first_group, whole).items():
                    if name == "decision_curve":  # methods that share a model share its curve
                        if any(summary.equals(curve) for curve in curves):
                            continue
                        curves.append(summary)
                    stored = _labelled(summary, () if name == "heterogeneity" else table.roles.by)
                    _insert(connection, name, stored, run, method)
                if baseline is not None:
                    _insert(connection, "monitor", _monitored(table, baseline), run, method)
                rows.write(table, first_group)
                first_group += len(table.groups)
        now = datetime.now(UTC).replace(tzinfo=None)
        values = [run, run_id, json.dumps(options, ensure_ascii=False), __version__, now]
        connection.execute("INSERT INTO tc_stored_runs VALUES (?, ?, ?, ?, ?)", values)
        for query in queries:
            connection.execute("INSERT INTO tc_stored_queries VALUES (?, ?, ?, ?)", [run, *query])
        define_views(connection)
    obstacle = None if identifying is None else wipe_free_space(target)
    # A path warns whatever this run held, since it may be the retry that an earlier warning asked for.
    if obstacle and (identifying or isinstance(target, str | os.PathLike)):
        warnings.warn(
            f"The run {run!r} is stored, but what it held before, identifiers included, may still be in the file's "
            f"bytes, because {obstacle}. To remove that, close every connection to the file, and write the run again "
            "with the file's path as the target. If that fails too, write the runs to a new file and delete this one.",
            TwoCutoffWarning,
            stacklevel=4,
        )


def _queries_for(analyses: Sequence[Analysis], model: Model) -> list[Query]:
    """One for each method and biomarker that has cutoffs. Cross-validated zones have none."""
    queries = []
    for analysis in analyses:
        zoning = analysis.table.history.zoning
        if zoning is None or zoning.cross_validation:
            continue
        if not may_have_scored(model, analysis.table):
            raise OptionError(
                f"model= is not the model that gave the risk in the frame of the method {analysis.method!r}. Derive "
                "the cutoffs from model.data or model.predict(), or store that frame in a run of its own."
            )
        rule, roles = analysis.summary("rule"), analysis.table.roles
        tests = {(roles.marker,): rule} if roles.second else rule.partition_by("biomarker", as_dict=True)
        for (biomarker,), cutoffs in tests.items():
            if cutoffs.select(pl.col("c_L").is_not_null().any()).item():
                queries.append(Query(analysis.method, biomarker, to_sql(cutoffs, model=model, table="tc_samples")))
    if not queries:
        raise OptionError("model= needs a frame with cutoffs, and cross-validated or pooled zones have none.")
    return queries


def _clear(connection: Connection, run: str) -> tuple[int, bool | None]:
    """Remove the run. Gives the number for its new rows and, if it was there, whether it may have held identifiers."""
    runs = dict(connection.execute("SELECT run, run_id FROM tc_stored_runs").fetchall())
    for name in (*_TABLES.values(), "monitor", "groups", "queries", "runs"):
        connection.execute(f"DELETE FROM tc_stored_{name} WHERE run = ?", [run])
    if run not in runs:
        return int(max(runs.values(), default=0) + 1), None
    rows = f"tc_stored_rows_{int(runs[run])}"
    # Its columns differ if it kept some, or if it is of format 1, which stored the subjects' own identifiers.
    own, usual = (set(column_types(connection, table).items()) for table in (rows, "tc_stored_rows"))
    identifying = not own <= usual or ("sampling_weight", "DOUBLE") not in own
    connection.execute(f"DROP TABLE {rows}")
    return int(runs[run]), identifying


def _summaries(analysis: Analysis, first_group: int, whole: bool) -> dict[str, pl.DataFrame]:
    table = analysis.table
    closed = pl.Series([table.history.boundary] * len(table.groups), dtype=pl.String)
    groups = table.groups.table({"group_id": first_group + np.arange(len(table.groups)), "closed": closed})
    wanted = (name for name in _TABLES if whole or not SUMMARIES[name].needs_all_sites)
    summaries = {_TABLES[name]: analysis.summary(name) for name in wanted if analysis.offers(name)}
    summaries["cutoffs"] = bands_as_json(summaries["cutoffs"])
    if "intervals" in summaries:
        is_cutoff = pl.col("metric").is_in(["c_L", "c_H"])
        summaries["intervals"] = summaries["intervals"].filter(~is_cutoff | pl.col("lower").is_not_null())
    return {"groups": groups.drop({"split"} - set(table.roles.by), strict=False), **summaries}


def _monitored(table: Table, baseline: pl.DataFrame) -> pl.DataFrame:
    """The run's keys come first, so that the labels are those of the other views unless the baseline adds a key."""
    summary = monitor_table(table, baseline)
    keys = summary.columns[1 : summary.columns.index("metric")]
    return _labelled(summary, list(dict.fromkeys((*table.roles.by, *keys))))


def _insert(connection: Connection, name: str, summary: pl.DataFrame, run: str, method: str) -> None:
    with incoming(connection, summary.with_columns(run=pl.lit(run), method=pl.lit(method))) as source:
        connection.execute(f"INSERT INTO tc_stored_{name} BY NAME FROM {source}")


def _labelled(summary: pl.DataFrame, by: Sequence[str]) -> pl.DataFrame:
    """The summary with `group_label` and `group_keys` in place of its keys."""
    keys = [summary.get_column(name) for name in by]
    rest = pl.DataFrame([column for column in summary if column.name not in by])
    if not by:
        return rest.with_columns(group_label=pl.lit("all"), group_keys=pl.lit("{}"))
    label = pl.DataFrame({str(i): pl.Series(key_text(key), dtype=pl.String) for i, key in enumerate(keys)})
    label = label if len(by) == 1 else label.select(pl.concat_str(pl.all().fill_null(""), separator=" / "))
    plain = (key.dtype.is_integer() or key.dtype.is_float() or key.dtype in (pl.Boolean, pl.Date) for key in keys)
    keys = [key if is_plain else as_text(key).alias(key.name) for key, is_plain in zip(keys, plain, strict=True)]
    encoded = pl.DataFrame(keys).to_struct().struct.json_encode()
    return rest.with_columns(group_label=label.to_series(), group_keys=encoded)


class _RowWriter:
    """Writes one run's table of rows, a frame or a site at a time."""

    def __init__(self, connection: Connection, run_id: int, keep: Sequence[str]) -> None:
        self._connection, self._run_id, self._keep = connection, run_id, keep
        self._table = f"tc_stored_rows_{run_id}"
        self._people: dict[str | None, int] = {}
        [(self._first,)] = connection.execute("SELECT last_subject + 1 FROM tc_stored_counter").fetchall()
        connection.execute(f"CREATE TABLE {self._table} AS FROM tc_stored_rows")

    def write(self, table: Table, first_group: int) -> None:
        columns = self._results(table, first_group)
        taken, kept = {name.lower() for name in (*columns, *_VIEW_COLUMNS)}, []
        for name, own in zip(self._keep, find_columns("keep", self._keep, table.rows), strict=True):
            while name.lower() in taken:  # DuckDB's names ignore letter case
                name += "_kept"
            taken.add(name.lower())
            kept.append(name)
            columns[name] = _storable(table.rows.get_column(own))
        rows = pl.DataFrame([column.alias(name) for name, column in columns.items() if column is not None])
        with incoming(self._connection, rows if table.blank is None else rows.filter(pl.Series(~table.blank))) as name:
            self._make_room(name, kept)
            self._connection.execute(f"INSERT INTO {self._table} BY NAME FROM {name}")

    def _make_room(self, source: str, kept: Sequence[str]) -> None:
        """Give the table the kept columns, in types that hold the earlier rows and these."""
        if not kept:
            return
        before, now = column_types(self._connection, self._table), column_types(self._connection, source)
        for name in kept:
            if name not in before:
                self._connection.execute(f"ALTER TABLE {self._table} ADD COLUMN {quoted(name)} {now[name]}")
            elif (kind := common_type([before[name], now[name]])) != before[name]:
                self._connection.execute(f"ALTER TABLE {self._table} ALTER {quoted(name)} TYPE {kind}")

    def _subjects(self, table: Table) -> pl.Series | None:
        """A running number that one person has throughout the run, and nobody in another; or their kept identifier."""
        if table.roles.subject is None:
            return None
        ids = table.column(table.roles.subject)
        if table.roles.subject in find_columns("keep", self._keep, table.rows):
            return as_text(ids)
        different = ids.unique(maintain_order=True)
        labels = (label and label.strip() for label in key_text(different))
        numbers = [label and self._people.setdefault(label, self._first + len(self._people)) for label in labels]
        self._connection.execute("UPDATE tc_stored_counter SET last_subject = ?", [self._first + len(self._people) - 1])
        return ids.replace_strict(different, numbers, default=None, return_dtype=pl.Int64).cast(pl.String)

    def _results(self, table: Table, first_group: int) -> dict[str, pl.Series | None]:
        roles = table.roles
        return {
            "run_id": pl.Series(np.full(table.height, self._run_id, np.int32)),
            "group_id": pl.Series(table.groups.ids.astype(np.int64) + first_group),
            "row_index": table.column("source_row") if table.ours("source_row") else pl.Series(np.arange(table.height)),
            "subject": self._subjects(table),
            "is_test": pl.Series(~table.train) if table.ours("split") else None,
            "value": pl.Series(table.score, nan_to_null=True),
            "outcome": pl.Series(table.outcome).replace(-1, None),
            "p_disease": table.column("p_disease") if table.history.scoring and table.has("p_disease") else None,
            "adjusted_risk": pl.Series(table.risk, nan_to_null=True) if roles.risk else None,
            "falls": pl.Series(table.directions("direction")).replace(0, None) < 0 if table.has("direction") else None,
            **{name: pl.Series(table.floats(name), nan_to_null=True) for name in ("c_L", "c_H") if table.has(name)},
            "zone_code": pl.Series(table.zone).replace(-1, None),
            "sampling_weight": pl.Series(table.floats(roles.weights), nan_to_null=True) if roles.weights else None,
            "outcome_chance": pl.Series(table.p_verified, nan_to_null=True) if table.correction else None,
            "reflex": reflex_column(table.first_zone) if roles.second else None,
            "second_value": pl.Series(table.second, nan_to_null=True) if roles.second else None,
        }


def _storable(column: pl.Series) -> pl.Series:
    """The same values, in a type that DuckDB 1.0 can read. Text takes what no such type holds."""
    column, dtype = column.alias("kept"), column.dtype
    if _is_portable(dtype):
        return column
    if dtype == pl.Float16:
        return column.cast(pl.Float32)
    if dtype in (pl.Datetime, pl.Duration) and (coarse := column.dt.cast_time_unit("us")).cast(dtype).equals(column):
        return coarse
    if dtype.is_nested():
        return pl.Series([None if v is None else json.dumps(v, default=str) for v in column.to_list()], dtype=pl.String)
    if dtype in (pl.Object, pl.Extension):
        return pl.Series([None if value is None else str(value) for value in column.to_list()], dtype=pl.String)
    return column.dt.to_string("iso") if dtype.is_temporal() else as_text(column)


def _is_portable(dtype: object) -> bool:
    if isinstance(dtype, pl.List | pl.Array):
        return _is_portable(dtype.inner)
    if isinstance(dtype, pl.Struct):
        return bool(dtype.fields) and all(_is_portable(field.dtype) for field in dtype.fields)
    return dtype in _IN_EVERY_DUCKDB or (isinstance(dtype, pl.Datetime) and dtype.time_zone is None)
