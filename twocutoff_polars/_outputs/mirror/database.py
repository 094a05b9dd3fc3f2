"""One transaction on the user's database, which leaves everything else in it as it was."""

import os
import re
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, TypeAlias

import polars as pl

from twocutoff_polars._errors import OptionError, TwoCutoffError
from twocutoff_polars._files import replacing

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection

Connection: TypeAlias = "DuckDBPyConnection"
Target: TypeAlias = "str | os.PathLike[str] | DuckDBPyConnection"
_IN_USE = re.compile("same database|already attached")
_IN_A_FILE = "FROM duckdb_databases() WHERE database_name = current_database() AND path NOT NULL AND type = 'duckdb'"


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
        busy = isinstance(error, duckdb.IOException | duckdb.TransactionException) or _IN_USE.search(str(error))
        advice = " If another program or thread has the database open, let it finish and try again." if busy else ""
        raise TwoCutoffError(f"The run was not stored ({error}).{advice}") from error


def wipe_free_space(target: Target) -> str | None:
    """Take deleted values out of the file's bytes. If that cannot be done, gives the reason."""
    import duckdb

    if isinstance(target, duckdb.DuckDBPyConnection):
        return "it was written through an open connection" if target.execute(_IN_A_FILE).fetchall() else None
    try:
        _rebuild(Path(target).expanduser().resolve())
    except (duckdb.Error, OSError) as error:
        return f"it could not be rebuilt ({error})"
    return None


def _rebuild(path: Path) -> None:
    """DuckDB never wipes a block, so all that is live, the user's own objects too, moves to a new file.

    Attaching the old file fails if this process has it open, and keeps writers out until the new one has its place.
    """
    import duckdb

    with TemporaryDirectory(".tmp", f".{path.name}.", path.parent) as private, duckdb.connect() as connection:
        connection.execute(f"ATTACH {literal(str(path))} AS old (READ_ONLY)")
        if Path(f"{path}.wal").exists():
            raise OSError("another writer has left its log")
        [(tags,)] = connection.execute("SELECT tags FROM duckdb_databases() WHERE database_name = 'old'").fetchall()
        with replacing(path, Path(private)) as fresh:
            fresh.unlink()  # DuckDB does not take an empty file
            version = literal(tags["storage_version"].split()[0].rstrip("+"))
            connection.execute(f"ATTACH {literal(str(fresh))} AS new (STORAGE_VERSION {version})")
            connection.execute("COPY FROM DATABASE old TO new; CHECKPOINT new; DETACH new")
            if os.name == "nt":  # Windows replaces only a file that nobody has open
                connection.close()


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
        if not connection.execute(_IN_A_FILE).fetchall():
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
