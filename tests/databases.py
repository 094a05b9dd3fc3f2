"""DuckDB, SQLite and a PostgreSQL server of the tests' own, each of which runs a query on a frame."""

import datetime
import os
import secrets
import shutil
import socket
import sqlite3
import subprocess
import tempfile
from contextlib import closing, contextmanager
from decimal import Decimal
from pathlib import Path

import duckdb
import polars as pl
import psycopg
import pytest

ACCOUNT = {"user": "tests", "password": secrets.token_hex(), "dbname": "postgres"}
ERRORS = (duckdb.Error, sqlite3.Error, psycopg.Error)
TYPES = {pl.Float64: "DOUBLE PRECISION", pl.Float32: "REAL", pl.Int64: "BIGINT", pl.Boolean: "BOOLEAN"}
TYPES |= {pl.Decimal(6, 2): "NUMERIC(6, 2)", pl.Date: "DATE", pl.Time: "TIME", pl.Datetime("us"): "TIMESTAMP"}
# What makes each database ignore letter case or accents, print fewer digits, or read dates and backslashes otherwise.
ODD_SETTINGS = {
    "duckdb": ["SET default_collation = 'nocase.noaccent'"],
    "sqlite": [],
    "postgres": [
        "SET extra_float_digits = -3",
        "SET DateStyle = 'German, DMY'",
        "SET standard_conforming_strings = off",
        "CREATE COLLATION nocase (provider = icu, locale = 'und-u-ks-level1', deterministic = false)",
    ],
}
sqlite3.register_adapter(Decimal, float)
for kind in (datetime.date, datetime.time, datetime.datetime):
    sqlite3.register_adapter(kind, str)


def quoted(name):
    return '"' + name.replace('"', '""') + '"'


class Database:
    def __init__(self, dialect, connection, odd=False):
        self.dialect, self.connection, self._text = dialect, connection, "TEXT COLLATE nocase" if odd else "TEXT"
        for setting in ODD_SETTINGS[dialect] if odd else ():
            connection.execute(setting)

    def load(self, rows, table="samples"):
        """The rows as a table, numbered in the column `row`."""
        rows, name = rows.with_row_index("row").cast({"row": pl.Int64}), quoted(table)
        columns = ", ".join(f"{quoted(own.name)} {TYPES.get(own.dtype, self._text)}" for own in rows)
        self.connection.execute(f"DROP TABLE IF EXISTS {name}")
        self.connection.execute(f"CREATE TABLE {name} ({columns})")
        if self.dialect == "duckdb":
            self.connection.execute(f"INSERT INTO {name} FROM rows")
        elif self.dialect == "sqlite":
            self.connection.executemany(f"INSERT INTO {name} VALUES ({', '.join('?' * rows.width)})", rows.rows())
        else:
            with self.connection.cursor().copy(f"COPY {name} FROM STDIN") as copy:
                for row in rows.rows():
                    copy.write_row(row)

    def run(self, query):
        cursor = self.connection.execute(query)
        names = [column[0] for column in cursor.description]
        found = pl.DataFrame(cursor.fetchall(), names, orient="row", infer_schema_length=None, strict=False)
        return found.sort("row").drop("row")


@contextmanager
def opened(dialect, odd=False):
    if dialect == "postgres":
        with postgres_server() as port, psycopg.connect(host="127.0.0.1", port=port, **ACCOUNT, autocommit=True) as own:
            yield Database(dialect, own, odd)
    else:
        with closing({"duckdb": duckdb, "sqlite": sqlite3}[dialect].connect(":memory:")) as own:
            yield Database(dialect, own, odd)


@contextmanager
def postgres_server():
    """Gives the port of a new server on loopback. PostgreSQL refuses to run as root."""
    initdb = shutil.which("initdb") or max(Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=None)
    if initdb is None:
        pytest.skip("no PostgreSQL server is installed (initdb was not found)")
    user = "nobody" if hasattr(os, "geteuid") and os.geteuid() == 0 else None
    with tempfile.TemporaryDirectory() as folder:

        def run(program, *arguments):
            command = [Path(initdb).resolve().with_name(program), "--pgdata", "data", *arguments]
            subprocess.run(command, cwd=folder, user=user, check=True, stdout=subprocess.DEVNULL, timeout=120)

        if user:
            shutil.chown(folder, user)
        Path(folder, "password").write_text(ACCOUNT["password"])
        run(
            "initdb", "--username=tests", "--pwfile=password", "--auth=scram-sha-256", "-E", "UTF8", "--no-locale", "-N"
        )
        port = free_port()
        settings = f"-p {port} -c listen_addresses=127.0.0.1 -c unix_socket_directories= -c fsync=off"
        run("pg_ctl", "start", "--wait", "--log", "log", "-o", settings)
        try:
            yield port
        finally:
            run("pg_ctl", "stop", "--wait", "--mode", "immediate")


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]
