"""The user's database: one transaction on it, and the mirror's tables and views within it.

The mirror's objects are made, told from the user's own, and migrated here. Everything else is left as it was.
"""

import json
import os
import re
import tomllib
import uuid
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from itertools import chain
from pathlib import Path
from string import Template
from tempfile import TemporaryDirectory

import polars as pl
lazy import duckdb

from twocutoff_polars._errors import FormatError, OptionError, TwoCutoffError
from twocutoff_polars._files import replacing
from twocutoff_polars._frame.history import decode_history
from twocutoff_polars._rules import RULES
from twocutoff_polars._rules.base import TARGETS

type Connection = duckdb.DuckDBPyConnection
type Target = str | os.PathLike[str] | Connection
_IN_USE = re.compile("same database|already attached")
_IN_A_FILE = "FROM duckdb_databases() WHERE database_name = current_database() AND path NOT NULL AND type = 'duckdb'"

_NO_QUERY = (
    "tc_classify: run, method and biomarker must choose one row of tc_queries. "
    "A run has rows there if to_duckdb was given model=."
)

_FORMAT = 3
_MARK = "Made by twocutoff_polars"  # ends the comment on our views and macros, which replacing one removes
_IN_FORMAT_1 = re.compile(  # which marked none of them
    "tc_(runs|cutoffs|performance|confusion|decision_curve|intervals|comparison|subjects|gray_zone|zone)"
)
_WHOLE_NUMBERS = re.compile(r"U?(TINYINT|SMALLINT|INTEGER|BIGINT)")
_OBJECTS = """
    SELECT lower(name), kind, comment, definition FROM (
        SELECT database_name, schema_name, table_name AS name, 'TABLE' AS kind, comment, '' AS definition
        FROM duckdb_tables()
        UNION ALL SELECT database_name, schema_name, view_name, 'VIEW', comment, sql FROM duckdb_views()
        UNION ALL SELECT database_name, schema_name, function_name,
            CASE function_type WHEN 'table_macro' THEN 'MACRO TABLE' ELSE 'MACRO' END, comment, macro_definition
        FROM duckdb_functions() WHERE NOT internal
    )
    WHERE database_name IN (current_database(), 'temp') AND schema_name = current_schema() AND name ILIKE 'tc%'"""


@contextmanager
def transaction(target: Target) -> Iterator[Connection]:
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
    if isinstance(target, duckdb.DuckDBPyConnection):
        return "it was written through an open connection" if target.execute(_IN_A_FILE).fetchall() else None
    try:
        _rebuild(Path(target).expanduser().resolve())
    except (duckdb.Error, OSError) as error:
        return f"it could not be rebuilt ({error})"
    return None


def prepare_schema(connection: Connection) -> None:
    """Make the tables, or bring an earlier release's up to date."""
    objects, defined = connection.execute(_OBJECTS).fetchall(), _defined()
    version = _version(connection, [name for name, kind, *_ in objects if kind == "TABLE"])
    for name, kind, comment, definition in objects:
        of_format_1 = version == 1 and _IN_FORMAT_1.fullmatch(name)
        unmarked_but_ours = of_format_1 and re.search("tc_stored_|tc_subjects|tc_zone: ", definition or "")
        marked = (comment or "").endswith(_MARK)
        ours = version and kind == defined.get(name) and (kind == "TABLE" or marked or unmarked_but_ours)
        if name in defined and not ours:
            raise OptionError(
                f"The database has a {kind.split()[0].lower()} of its own named {name}, which the mirror would "
                "replace. Rename it, or use another database or schema."
            )
    if version == 1:
        _from_format_1(connection)
    connection.execute(_sql("tables"))
    if version in (1, 2):
        define_views(connection)
        connection.execute(_sql("zone_counts_of_old_runs"))
        connection.execute("UPDATE tc_format SET version = ?", [_FORMAT])


def define_views(connection: Connection) -> None:
    found = connection.execute("SELECT DISTINCT method FROM tc_stored_performance ORDER BY 1").fetchall()
    methods = list(dict.fromkeys(chain(RULES, *found)))
    views = Template(_sql("views")).substitute(
        rows=_all_rows(connection), methods=", ".join(map(_literal, methods)), queries=_query_choice(connection)
    )
    double = "(CASE WHEN typeof({0}) = 'DOUBLE' THEN {0}::DOUBLE ELSE {0}::VARCHAR::DOUBLE END)".format
    macros = Template(_sql("macros")).substitute(x=double("value"), low=double("c_L"), high=double("c_H"))
    connection.execute(views + macros)
    connection.execute("".join(_comments(connection, methods)))


@contextmanager
def incoming(connection: Connection, rows: pl.DataFrame) -> Iterator[str]:
    """The name under which a query finds these rows."""
    name = f"tc_incoming_{uuid.uuid4().hex}"
    connection.register(name, rows.to_arrow())
    yield name
    connection.unregister(name)  # after an error, the rollback removes it


def column_types(connection: Connection, table: str) -> dict[str, str]:
    return {name: kind for name, kind, *_ in connection.execute(f"DESCRIBE {table}").fetchall()}


def common_type(kinds: Collection[str]) -> str:
    """A type that holds the values of all of these exactly. DuckDB's own choice may round them, or fail."""
    if len(set(kinds)) == 1:
        return next(iter(kinds))
    if all(map(_WHOLE_NUMBERS.fullmatch, kinds)):
        return "HUGEINT" if "UBIGINT" in kinds else "BIGINT"
    return "VARCHAR"


def quoted(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def _literal(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"


@contextmanager
def _connected(target: Target) -> Iterator[Connection]:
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


def _begin(connection: Connection) -> None:
    """A second BEGIN would abort the caller's transaction. Inside one, two statements have the same number."""
    first, second = (connection.execute("SELECT txid_current()").fetchall() for _ in range(2))
    if first == second:
        raise OptionError(
            "The connection is inside a transaction, which was left as it is. Commit or roll it back first."
        )
    connection.begin()


def _rebuild(path: Path) -> None:
    """DuckDB never wipes a block, so all that is live, the user's own objects too, moves to a new file.

    Attaching the old file fails if this process has it open, and keeps writers out until the new one has its place.
    """
    with TemporaryDirectory(".tmp", f".{path.name}.", path.parent) as private, duckdb.connect() as connection:
        connection.execute(f"ATTACH {_literal(str(path))} AS old (READ_ONLY)")
        if Path(f"{path}.wal").exists():
            raise OSError("another writer has left its log")
        [(tags,)] = connection.execute("SELECT tags FROM duckdb_databases() WHERE database_name = 'old'").fetchall()
        with replacing(path, Path(private)) as fresh:
            fresh.unlink()  # DuckDB does not take an empty file
            version = _literal(tags["storage_version"].split()[0].rstrip("+"))
            connection.execute(f"ATTACH {_literal(str(fresh))} AS new (STORAGE_VERSION {version})")
            connection.execute("COPY FROM DATABASE old TO new; CHECKPOINT new; DETACH new")
            if os.name == "nt":  # Windows replaces only a file that nobody has open
                connection.close()


@cache
def _sql(name: str, suffix: str = "sql") -> str:
    package = Path(__file__).parents[2]
    folder = package / "sql" if (package / "sql").is_dir() else package.parent / "sql"  # a wheel, or a checkout
    return (folder / f"{name}.{suffix}").read_text(encoding="utf-8")


def _defined() -> dict[str, str]:
    """The kind of each object in sql/."""
    source = _sql("tables") + _sql("views") + _sql("macros")
    found = re.findall(r"(TABLE|VIEW|MACRO) (?:IF NOT EXISTS )?(tc_\w+)(\(.*\) AS TABLE)?", source)
    return {name: "MACRO TABLE" if gives_rows else kind for kind, name, gives_rows in found}


def _comments(connection: Connection, methods: Sequence[str]) -> Iterator[str]:
    """The statements that attach sql/comments.toml. Replacing a view drops its comments, so each write repeats them."""
    sections = tomllib.loads(_sql("comments", "toml"))
    for name, kind in _defined().items():
        if kind == "TABLE":
            continue
        own = sections[name]
        yield f"COMMENT ON {kind} {name} IS {_literal(own['about'] + ' ' + _MARK)};"
        if kind != "VIEW":
            continue
        texts = sections["shared"] | sections.get(own.get("like"), {}) | own
        if name == "tc_comparison":
            texts |= {f"{m}_{column}": f"For the method {m}. {text}" for m in methods for column, text in texts.items()}
        columns = list(column_types(connection, name))
        if "tc_subjects" in (name, own.get("like")):  # the kept columns follow those of tc_stored_rows
            *_, last = column_types(connection, "tc_stored_rows")
            texts |= dict.fromkeys(columns[columns.index(last) + 1 :], sections["kept"]["about"])
        for column in filter(texts.__contains__, columns):
            yield f"COMMENT ON COLUMN {name}.{quoted(column)} IS {_literal(texts[column])};"


def _version(connection: Connection, tables: Collection[str]) -> int | None:
    if "tc_format" not in tables or connection.table("tc_format").columns != ["version"]:
        return None
    [(version,)] = connection.execute("SELECT max(version) FROM tc_format").fetchall()
    if version not in range(1, _FORMAT + 1):
        raise FormatError(
            f"This mirror has format {version}, and this release writes format {_FORMAT}. Upgrade twocutoff_polars."
        )
    return int(version)


def _from_format_1(connection: Connection) -> None:
    """Format 1 kept the boundary rule, the scale and the targets only in each run's JSON. It had no weights."""
    for name in ("sampling_weight", "outcome_chance"):
        connection.execute(f"ALTER TABLE tc_stored_rows ADD COLUMN {name} DOUBLE")
    connection.execute("ALTER TABLE tc_stored_performance ADD COLUMN apparent BOOLEAN DEFAULT false")
    added = {"closed": "VARCHAR", "applies_to": "VARCHAR", **dict.fromkeys(TARGETS, "DOUBLE")}
    for name, kind in added.items():
        connection.execute(f"ALTER TABLE tc_stored_cutoffs ADD COLUMN {name} {kind}")
    update = f"UPDATE tc_stored_cutoffs SET {', '.join(f'{name} = ?' for name in added)} WHERE run = ? AND method = ?"
    apparent = "UPDATE tc_stored_performance SET apparent = split IS DISTINCT FROM 'test' WHERE run = ? AND method = ?"
    for run, options in connection.execute("SELECT run, options FROM tc_stored_runs").fetchall():
        for method, stored in json.loads(options).items():
            if zoning := decode_history(stored).zoning:
                values = [zoning.rule.boundary, zoning.applies_to, *zoning.rule.targets.values()]
                connection.execute(update, [*values, run, method])
                if zoning.in_sample:
                    connection.execute(apparent, [run, method])
    connection.execute("ALTER TABLE tc_stored_cutoffs ADD COLUMN bands JSON")
    connection.execute("ALTER TABLE tc_stored_confusion ADD COLUMN flags VARCHAR DEFAULT ''")


def _all_rows(connection: Connection) -> str:
    """A query for the rows of every run, in which a kept column has one type."""
    numbers = connection.execute("SELECT run_id FROM tc_stored_runs ORDER BY 1").fetchall()
    names = ["tc_stored_rows", *(f"tc_stored_rows_{int(number)}" for (number,) in numbers)]
    tables = {table: column_types(connection, table) for table in names}
    kinds = defaultdict(set)
    for name, kind in chain.from_iterable(columns.items() for columns in tables.values()):
        kinds[name.lower()].add(kind)

    def selected(name: str, kind: str) -> str:
        common = common_type(kinds[name.lower()])
        return quoted(name) if kind == common else f"{quoted(name)}::{common} AS {quoted(name)}"

    return " UNION ALL BY NAME ".join(
        f"SELECT {', '.join(map(selected, columns, columns.values(), strict=True))} FROM {table}"
        for table, columns in tables.items()
    )


def _query_choice(connection: Connection) -> str:
    """An expression for the text that `tc_classify` runs. A method or a biomarker that is alone may go unnamed."""
    stored = connection.execute("SELECT run, method, biomarker, query FROM tc_stored_queries ORDER BY ALL").fetchall()
    methods = Counter(run for run, _ in {(run, method) for run, method, *_ in stored})
    biomarkers = Counter((run, method) for run, method, *_ in stored)
    branches = [
        f"WHEN run = {_literal(run)} AND {_names('method', method, methods[run] == 1)} "
        f"AND {_names('biomarker', biomarker, biomarkers[run, method] == 1)} THEN {_literal(query)}"
        for run, method, biomarker, query in stored
    ]
    refusal = f"error({_literal(_NO_QUERY)})::VARCHAR"  # without a type, it would be taken for a null
    return f"CASE {' '.join(branches)} ELSE {refusal} END" if branches else refusal


def _names(argument: str, name: str, alone: bool) -> str:
    return f"coalesce({argument}, {_literal(name)}) = {_literal(name)}" if alone else f"{argument} = {_literal(name)}"
