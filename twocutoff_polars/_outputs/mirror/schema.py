"""The mirror's tables and views: making them, telling them from the user's own, and migrating them."""

import json
import re
from collections import defaultdict
from collections.abc import Collection
from functools import cache
from itertools import chain
from pathlib import Path
from string import Template

from twocutoff_polars._errors import FormatError, OptionError
from twocutoff_polars._frame.codec import decode_history
from twocutoff_polars._outputs.mirror.database import Connection, literal, quoted
from twocutoff_polars._outputs.mirror.queries import query_choice
from twocutoff_polars._rules import RULES
from twocutoff_polars._rules.base import TARGETS

FORMAT = 2
_MARK = "Made by twocutoff_polars"  # the comment on our views and macros, which replacing one removes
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


@cache
def _sql(name: str) -> str:
    package = Path(__file__).parents[2]
    folder = package / "sql" if (package / "sql").is_dir() else package.parent / "sql"  # a wheel, or a checkout
    return (folder / f"{name}.sql").read_text(encoding="utf-8")


def _defined() -> dict[str, str]:
    """The kind of each object in sql/."""
    source = _sql("tables") + _sql("views") + _sql("macros")
    found = re.findall(r"(TABLE|VIEW|MACRO) (?:IF NOT EXISTS )?(tc_\w+)(\(.*\) AS TABLE)?", source)
    return {name: "MACRO TABLE" if gives_rows else kind for kind, name, gives_rows in found}


def prepare_schema(connection: Connection) -> None:
    """Make the tables, or bring an earlier release's up to date."""
    objects, defined = connection.execute(_OBJECTS).fetchall(), _defined()
    version = _version(connection, [name for name, kind, *_ in objects if kind == "TABLE"])
    for name, kind, comment, definition in objects:
        unmarked_but_ours = version == 1 and re.search("tc_stored_|tc_subjects|tc_zone: ", definition or "")
        ours = version and kind == defined.get(name) and (kind == "TABLE" or comment == _MARK or unmarked_but_ours)
        if name in defined and not ours:
            raise OptionError(
                f"The database has a {kind.split()[0].lower()} of its own named {name}, which the mirror would "
                "replace. Rename it, or use another database or schema."
            )
    if version == 1:
        _from_format_1(connection)
    connection.execute(_sql("tables"))


def _version(connection: Connection, tables: Collection[str]) -> int | None:
    if "tc_format" not in tables or connection.table("tc_format").columns != ["version"]:
        return None
    [(version,)] = connection.execute("SELECT max(version) FROM tc_format").fetchall()
    if version not in (1, FORMAT):
        raise FormatError(
            f"This mirror has format {version}, and this release writes format {FORMAT}. Upgrade twocutoff_polars."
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
    connection.execute("UPDATE tc_format SET version = 2")


def column_types(connection: Connection, table: str) -> dict[str, str]:
    return {name: kind for name, kind, *_ in connection.execute(f"DESCRIBE {table}").fetchall()}


def common_type(kinds: Collection[str]) -> str:
    """A type that holds the values of all of these exactly. DuckDB's own choice may round them, or fail."""
    if len(set(kinds)) == 1:
        return next(iter(kinds))
    if all(map(_WHOLE_NUMBERS.fullmatch, kinds)):
        return "HUGEINT" if "UBIGINT" in kinds else "BIGINT"
    return "VARCHAR"


def define_views(connection: Connection) -> None:
    found = connection.execute("SELECT DISTINCT method FROM tc_stored_performance ORDER BY 1").fetchall()
    methods = ", ".join(map(literal, dict.fromkeys(chain(RULES, *found))))
    views = Template(_sql("views")).substitute(
        rows=_all_rows(connection), methods=methods, queries=query_choice(connection)
    )
    double = "(CASE WHEN typeof({0}) = 'DOUBLE' THEN {0}::DOUBLE ELSE {0}::VARCHAR::DOUBLE END)".format
    macros = Template(_sql("macros")).substitute(x=double("value"), low=double("c_L"), high=double("c_H"))
    marks = (f"COMMENT ON {kind} {name} IS '{_MARK}';" for name, kind in _defined().items() if kind != "TABLE")
    connection.execute(views + macros + "".join(marks))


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
        f"SELECT {', '.join(map(selected, columns, columns.values()))} FROM {table}"
        for table, columns in tables.items()
    )
