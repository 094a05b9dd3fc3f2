"""`to_duckdb`: a run and its summaries."""

import json
import os
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from typing import Unpack

import numpy as np
import polars as pl

from twocutoff_polars._errors import OptionError, TwoCutoffWarning, check_keywords
from twocutoff_polars._frame.bands import bands_as_json
from twocutoff_polars._frame.codec import encode_history
from twocutoff_polars._frame.labels import as_text, key_text
from twocutoff_polars._frame.lazy import FrameLike
from twocutoff_polars._frame.roles import (
    Names,
    Overrides,
    RolesWithRisk,
)
from twocutoff_polars._model.model import Model
from twocutoff_polars._outputs.mirror.database import Connection, Target, incoming, transaction, wipe_free_space
from twocutoff_polars._outputs.mirror.queries import Query, queries_for
from twocutoff_polars._outputs.mirror.rows import RowWriter
from twocutoff_polars._outputs.mirror.schema import column_types, define_views, prepare_schema
from twocutoff_polars._sql.triage import check_model
from twocutoff_polars._summaries.analysis import SUMMARIES, Analysis, analyses
from twocutoff_polars._version import __version__

_TABLES = {name: "cutoffs" if name == "rule" else name for name, summary in SUMMARIES.items() if summary.mirrored}


@check_keywords
def to_duckdb(
    frame: FrameLike,
    target: Target,
    *others: FrameLike,
    run: str = "default",
    keep: Names = (),
    model: Model | None = None,
    biomarker: Names | None = None,
    outcome: str | None = None,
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
        biomarker: The marker's column, or a list of them.
        outcome: The column that says who has the disease.
        by: Key columns, such as the site. `by=[]` pools all rows.
        **roles: The rarer roles, such as `subject` and `weights`.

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
    overrides = Overrides(biomarker, outcome, by, **roles)
    check_model(model)
    results = analyses([frame, *others], overrides, keep=kept)
    write_mirror(target, run, [results], kept, queries=() if model is None else queries_for(results, model))


def check_run(run: object) -> None:
    if not isinstance(run, str) or not run:
        raise OptionError(f"run must be a name, got {run!r}.")


def write_mirror(
    target: Target,
    run: str,
    parts: Iterable[Sequence[Analysis]],
    keep: Sequence[str],
    whole: bool = True,
    queries: Sequence[Query] = (),
) -> None:
    """Write a run from parts that hold different groups, one at a time. `whole` says that one part holds all."""
    with transaction(target) as connection:
        prepare_schema(connection)
        run_id, identifying = _clear(connection, run)
        rows, first_group, options = RowWriter(connection, run_id, keep), 0, {}
        for part in parts:
            curves: list[pl.DataFrame] = []
            for analysis in part:
                table, method = analysis.table, analysis.method
                options[method] = encode_history(replace(table.history, roles=table.roles))
                for name, summary in _summaries(analysis, first_group, whole).items():
                    if name == "decision_curve":  # methods that share a model share its curve
                        if any(summary.equals(curve) for curve in curves):
                            continue
                        curves.append(summary)
                    stored = _labelled(summary, () if name == "heterogeneity" else table.roles.by).with_columns(
                        run=pl.lit(run), method=pl.lit(method)
                    )
                    with incoming(connection, stored) as source:
                        connection.execute(f"INSERT INTO tc_stored_{name} BY NAME FROM {source}")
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


def _clear(connection: Connection, run: str) -> tuple[int, bool | None]:
    """Remove the run. Gives the number for its new rows and, if it was there, whether it may have held identifiers."""
    runs = dict(connection.execute("SELECT run, run_id FROM tc_stored_runs").fetchall())
    for name in (*_TABLES.values(), "groups", "queries", "runs"):
        connection.execute(f"DELETE FROM tc_stored_{name} WHERE run = ?", [run])
    if run not in runs:
        return int(max(runs.values(), default=0) + 1), None
    rows = f"tc_stored_rows_{int(runs[run])}"
    # Its columns differ if it kept some, or if it is of format 1, which stored the subjects' own identifiers.
    identifying = column_types(connection, rows) != column_types(connection, "tc_stored_rows")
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
