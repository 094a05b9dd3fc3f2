"""One transaction on the user's database, which leaves everything else in it as it was."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

import polars as pl

from twocutoff_polars._errors import OptionError, TwoCutoffError
from twocutoff_polars._files import replacing

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection

Connection: TypeAlias = "DuckDBPyConnection"
Target: TypeAlias = "str | os.PathLike[str] | DuckDBPyConnection"


@contextmanager
def transaction(target: Target) -> Iterator[Connection]:
    import duckdb

    if not isinstance(target, str | os.PathLike | duckdb.DuckDBPyConnection):
        raise OptionError(f"target must be a path or a DuckDB connection, got {type(target).__name__}.")
    try:
        with _connected(target) as connection:
            _begin(connection)
            try:
                yield connection
            except BaseException:
                connection.rollback()
                raise
            connection.commit()
    except duckdb.Error as error:
        busy = isinstance(error, duckdb.IOException | duckdb.TransactionException) or "same database" in str(error)
        advice = " If another program or thread has the database open, let it finish and try again." if busy else ""
        raise TwoCutoffError(f"The run was not stored ({error}).{advice}") from error


def _begin(connection: Connection) -> None:
    """A second BEGIN would abort the caller's transaction. Inside one, two statements have the same number."""
    first, second = (connection.execute("SELECT txid_current()").fetchall() for _ in range(2))
    if first == second:
        raise OptionError(
            "The connection is inside a transaction, which was left as it is. Commit or roll it back first."
        )
    connection.begin()


@contextmanager
def _connected(target: Target) -> Iterator[Connection]:
    import duckdb

    if isinstance(target, duckdb.DuckDBPyConnection):
        yield target
        return
    if str(target).startswith(":memory:") or not str(target):
        raise OptionError("A database in memory would be lost at once. Pass a file, or an open connection.")
    path = Path(target).expanduser().absolute()
    if not path.exists() or not path.stat().st_size:
        _create(path)
    with duckdb.connect(path) as connection:
        # DuckDB opens a Parquet or CSV file as a database in memory.
        stored = (
            "FROM duckdb_databases() WHERE database_name = current_database() AND path NOT NULL AND type = 'duckdb'"
        )
        if not connection.execute(stored).fetchall():
            raise OptionError(f"{path} exists, and is not a DuckDB database. Choose another path.")
        yield connection


def _create(path: Path) -> None:
    """An empty database that DuckDB 1.x can open too. It appears whole, and never in place of another writer's."""
    import duckdb

    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{path.name}.{uuid.uuid4().hex}.tmp")
    try:
        duckdb.connect(temporary, config={"storage_compatibility_version": "v1.0.0"}).close()
        with suppress(OSError):  # the file is there already, or the file system has no links
            os.link(temporary, path)
        if not path.exists() or not path.stat().st_size:
            with replacing(path) as empty:
                empty.write_bytes(temporary.read_bytes())
    finally:
        temporary.unlink(missing_ok=True)


@contextmanager
def incoming(connection: Connection, rows: pl.DataFrame) -> Iterator[str]:
    """The name under which a query finds these rows."""
    name = f"tc_incoming_{uuid.uuid4().hex}"
    connection.register(name, rows.to_arrow())
    yield name
    connection.unregister(name)  # after an error, the rollback removes it


def quoted(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def literal(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"
