"""A run's rows, with the columns that it keeps, and without identifiers."""

import json
from collections.abc import Sequence

import numpy as np
import polars as pl

from twocutoff_polars._frame.columns import find_columns
from twocutoff_polars._frame.labels import as_text, key_text
from twocutoff_polars._frame.table import Table
from twocutoff_polars._outputs.mirror.database import Connection, incoming, quoted
from twocutoff_polars._outputs.mirror.schema import column_types, common_type

_VIEW_COLUMNS = ("run", "biomarker", "group_label", "group_keys", "split", "method", "direction", "closed", "zone")
_IN_EVERY_DUCKDB = (
    *(pl.Boolean, pl.String, pl.Binary, pl.Date, pl.Decimal, pl.Float32, pl.Float64),
    *(pl.Int8, pl.Int16, pl.Int32, pl.Int64, pl.UInt8, pl.UInt16, pl.UInt32, pl.UInt64),
)


class RowWriter:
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
