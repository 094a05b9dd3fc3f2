"""The DuckDB mirror. Its tables, views and macros are defined in sql/."""

import json
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from datetime import UTC, datetime
from itertools import chain
from pathlib import Path
from string import Template
from typing import TYPE_CHECKING, TypeAlias

import numpy as np
import polars as pl

from twocutoff_polars._errors import FormatError, OptionError, TwoCutoffError, check_keywords
from twocutoff_polars._frame.codec import encode_history
from twocutoff_polars._frame.groups import key_text
from twocutoff_polars._frame.lazy import FrameLike
from twocutoff_polars._frame.roles import Labels, Names, Overrides
from twocutoff_polars._frame.table import Table
from twocutoff_polars._rules import RULES
from twocutoff_polars._summaries.analysis import SUMMARIES, Analysis, analyses
from twocutoff_polars._version import __version__

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection

Target: TypeAlias = "str | os.PathLike[str] | DuckDBPyConnection"
FORMAT = 1
_MIRRORED = [name for name, summary in SUMMARIES.items() if summary.mirrored]
_VIEW_COLUMNS = ("run", "biomarker", "group_label", "group_keys", "split", "method", "direction", "closed", "zone")


@check_keywords
def to_duckdb(
    frame: FrameLike,
    target: Target,
    *others: FrameLike,
    run: str = "default",
    keep: Names = (),
    biomarker: Names | None = None,
    biomarker_name: str | None = None,
    outcome: str | None = None,
    positive: Labels | None = None,
    negative: Labels | None = None,
    by: Names | None = None,
    subject: str | None = None,
    risk: str | None = None,
) -> None:
    """Store classified frames and their summaries in DuckDB, replacing the run of that name in one transaction.

    A role that is not given is taken from the earlier steps.

    Args:
        frame: A frame with zones.
        target: A path, or an open DuckDB connection.
        *others: Further frames with zones, which join the same run.
        run: The run's name. Other runs stay as they are.
        keep: Columns to store besides those of the roles and the results.
        biomarker: The marker's column, or a list of them.
        biomarker_name: For long data, the column that names each row's biomarker.
        outcome: The column that says who has the disease.
        positive: The outcome label or labels that mean disease.
        negative: Those that mean its absence.
        by: Key columns, such as the site. `by=[]` pools all rows.
        subject: The column that identifies a person with repeat visits.
        risk: A column of probabilities, in place of `adjusted_risk`.

    Returns:
        Nothing. Query the views, such as `tc_cutoffs` and `tc_performance`.

    Examples:
        >>> import duckdb
        >>> zones = tc.cutoffs_empirical(tc.datasets.registry(2, 300), "ptau217", "amyloid", by="site")
        >>> tc.to_duckdb(zones, connection := duckdb.connect())
        >>> connection.sql("SELECT group_label FROM tc_cutoffs ORDER BY 1").fetchall()
        [('S1',), ('S2',)]
    """
    check_run(run)
    kept = [keep] if isinstance(keep, str) else list(keep)
    roles = Overrides(biomarker, biomarker_name, outcome, positive, negative, by, subject, risk=risk)
    write_mirror(target, run, [analyses([frame, *others], roles, keep=kept)], kept)


def check_run(run: object) -> None:
    if not isinstance(run, str) or not run:
        raise OptionError(f"run must be a name, got {run!r}.")


def write_mirror(target: Target, run: str, parts: Iterable[Sequence[Analysis]], keep: Sequence[str]) -> None:
    """Write a run from parts that hold different groups, one part at a time."""
    with _transaction(target) as connection:
        connection.execute(_sql("tables"))
        run_id = _clear(connection, run)
        rows_table, first_group, options = f"tc_stored_rows_{run_id}", 0, {}
        for part in parts:
            models = []
            for analysis in part:
                table, method = analysis.table, analysis.method
                options[method] = encode_history(replace(table.history, roles=table.roles))
                summaries = _summaries(analysis, first_group)
                model = (table.history.scoring, table.roles.by, options[method]["cross_validation"])
                if model in models:
                    summaries.pop("decision_curve", None)
                models.append(model)
                for name, summary in summaries.items():
                    stored = _labelled(summary, table).with_columns(run=pl.lit(run), method=pl.lit(method))
                    _query(connection, f"INSERT INTO tc_stored_{name} BY NAME FROM tc_incoming", stored)
                rows = _rows(table, run_id, first_group, keep)
                if not first_group:
                    shape = "FROM tc_stored_rows UNION ALL BY NAME (FROM tc_incoming LIMIT 0)"
                    _query(connection, f"CREATE OR REPLACE TABLE {rows_table} AS {shape}", rows)
                _query(connection, f"INSERT INTO {rows_table} BY NAME FROM tc_incoming", rows)
                first_group += len(table.groups)
        now = datetime.now(UTC).replace(tzinfo=None)
        values = [run, run_id, json.dumps(options, ensure_ascii=False), __version__, now]
        connection.execute("INSERT INTO tc_stored_runs VALUES (?, ?, ?, ?, ?)", values)
        _define_views(connection)


def _sql(name: str) -> str:
    package = Path(__file__).parents[1]
    folder = package / "sql" if (package / "sql").is_dir() else package.parent / "sql"  # a wheel, or a checkout
    return (folder / f"{name}.sql").read_text(encoding="utf-8")


@contextmanager
def _transaction(target: Target) -> Iterator["DuckDBPyConnection"]:
    import duckdb

    if not isinstance(target, str | os.PathLike | duckdb.DuckDBPyConnection):
        raise OptionError(f"target must be a path or a DuckDB connection, got {type(target).__name__}.")
    connection = target if isinstance(target, duckdb.DuckDBPyConnection) else _open(Path(target).expanduser())
    try:
        connection.begin()
        try:
            yield connection
        except BaseException:
            connection.rollback()
            raise
        connection.commit()
    finally:
        if connection is not target:
            connection.close()


def _open(path: Path) -> "DuckDBPyConnection":
    import duckdb

    path = path.absolute()
    try:
        if not path.exists():  # in the storage format that DuckDB 1.x can open too
            path.parent.mkdir(parents=True, exist_ok=True)
            duckdb.connect(path, config={"storage_compatibility_version": "v1.0.0"}).close()
        return duckdb.connect(path)
    except (duckdb.IOException, duckdb.ConnectionException) as error:
        raise TwoCutoffError(
            f"{path} cannot be opened for writing. If another program has it open, close it there. ({error})"
        ) from error


def _clear(connection: "DuckDBPyConnection", run: str) -> int:
    """Remove the run, and give the number for its new rows."""
    [(version,)] = connection.execute("SELECT max(version) FROM tc_format").fetchall()
    if version != FORMAT:
        raise FormatError(
            f"This mirror has format {version}, and this release writes format {FORMAT}. Upgrade twocutoff_polars."
        )
    runs = dict(connection.execute("SELECT run, run_id FROM tc_stored_runs").fetchall())
    for name in (*_MIRRORED, "groups", "runs"):
        connection.execute(f"DELETE FROM tc_stored_{name} WHERE run = ?", [run])
    return int(runs.get(run, max(runs.values(), default=0) + 1))


def _define_views(connection: "DuckDBPyConnection") -> None:
    numbers = connection.execute("SELECT run_id FROM tc_stored_runs ORDER BY 1").fetchall()
    tables = ["tc_stored_rows", *(f"tc_stored_rows_{int(number)}" for (number,) in numbers)]
    found = connection.execute("SELECT DISTINCT method FROM tc_stored_performance ORDER BY 1").fetchall()
    methods = dict.fromkeys(chain(RULES, *found))
    views = Template(_sql("views")).substitute(
        rows=" UNION ALL BY NAME ".join(f"SELECT * FROM {table}" for table in tables),
        methods=", ".join("'" + method.replace("'", "''") + "'" for method in methods),
    )
    double = "(CASE WHEN typeof({0}) = 'DOUBLE' THEN {0}::DOUBLE ELSE {0}::VARCHAR::DOUBLE END)".format
    macros = Template(_sql("macros")).substitute(x=double("value"), low=double("c_L"), high=double("c_H"))
    connection.execute(views + macros)


def _query(connection: "DuckDBPyConnection", sql: str, incoming: pl.DataFrame) -> None:
    connection.register("tc_incoming", incoming.to_arrow())
    connection.execute(sql)
    connection.unregister("tc_incoming")


def _summaries(analysis: Analysis, first_group: int) -> dict[str, pl.DataFrame]:
    table = analysis.table
    closed = pl.Series([table.history.boundary] * len(table.groups), dtype=pl.String)
    groups = table.groups.table({"group_id": first_group + np.arange(len(table.groups)), "closed": closed})
    summaries = {name: analysis.summary(name) for name in _MIRRORED if analysis.offers(name)}
    if "intervals" in summaries:
        is_cutoff = pl.col("metric").is_in(["c_L", "c_H"])
        summaries["intervals"] = summaries["intervals"].filter(~is_cutoff | pl.col("lower").is_not_null())
    return {"groups": groups.drop({"split"} - set(table.roles.by), strict=False), **summaries}


def _labelled(summary: pl.DataFrame, table: Table) -> pl.DataFrame:
    """The summary with `group_label` and `group_keys` in place of its keys."""
    by = table.roles.by
    keys = [summary.get_column(name) for name in by]
    rest = pl.DataFrame([column for column in summary if column.name not in by])
    if not by:
        return rest.with_columns(group_label=pl.lit("all"), group_keys=pl.lit("{}"))
    label = pl.DataFrame({str(i): pl.Series(key_text(key), dtype=pl.String) for i, key in enumerate(keys)})
    label = label if len(by) == 1 else label.select(pl.concat_str(pl.all().fill_null(""), separator=" / "))
    encoded = pl.DataFrame(keys).to_struct().struct.json_encode()
    return rest.with_columns(group_label=label.to_series(), group_keys=encoded)


def _rows(table: Table, run_id: int, first_group: int, keep: Sequence[str]) -> pl.DataFrame:
    roles = table.roles
    columns = {
        "run_id": pl.Series(np.full(table.height, run_id, np.int32)),
        "group_id": pl.Series(table.groups.ids.astype(np.int64) + first_group),
        "row_index": table.column("source_row") if table.ours("source_row") else pl.Series(np.arange(table.height)),
        "subject": table.column(str(roles.subject)).cast(pl.String) if roles.subject else None,
        "is_test": pl.Series(~table.train) if table.ours("split") else None,
        "value": pl.Series(table.score, nan_to_null=True),
        "outcome": pl.Series(table.outcome).replace(-1, None),
        "p_disease": table.column("p_disease") if table.history.scoring and table.has("p_disease") else None,
        "adjusted_risk": pl.Series(table.risk, nan_to_null=True) if roles.risk else None,
        "falls": pl.Series(table.directions("direction")).replace(0, None) < 0 if table.has("direction") else None,
        **{name: pl.Series(table.floats(name), nan_to_null=True) for name in ("c_L", "c_H") if table.has(name)},
        "zone_code": pl.Series(table.zone).replace(-1, None),
    }
    taken = {name.lower() for name in (*columns, *_VIEW_COLUMNS)}
    for name in keep:
        free = name
        while free.lower() in taken:  # DuckDB's names ignore letter case
            free += "_kept"
        taken.add(free.lower())
        column = table.column(name)
        columns[free] = column.cast(pl.String) if column.dtype in (pl.Categorical, pl.Enum) else column
    rows = pl.DataFrame({name: column for name, column in columns.items() if column is not None})
    return rows if table.blank is None else rows.filter(pl.Series(~table.blank))
