"""`to_sql`: cutoffs, and a model, as one query."""

import json
import textwrap
from typing import Literal

from twocutoff_polars._errors import OptionError, check_choice, check_keywords
from twocutoff_polars._frame.lazy import FrameLike
from twocutoff_polars._model.model import Model
from twocutoff_polars._sql.dialects import DIALECTS, Dialect
from twocutoff_polars._sql.risk import RiskSql
from twocutoff_polars._sql.syntax import Sql, bracketed
from twocutoff_polars._sql.triage import Triage, read_triage
from twocutoff_polars._sql.zones import zone_steps


@check_keywords
def to_sql(
    cutoffs: FrameLike,
    *,
    model: Model | None = None,
    table: str = "samples",
    dialect: Literal["duckdb", "sqlite", "postgres", "postgresql"] = "duckdb",
) -> str:
    """One SELECT that classifies the rows of a database's table. It needs no extension, and no Python.

    Args:
        cutoffs: A table from `cutoffs()` or `tc_cutoffs`, for one biomarker and method.
        model: A model from `fit` or `load`. Cutoffs on risk need the one that gave that risk.
        table: The table or view to read, as "name" or "schema.name". Its columns have the names of the study's.
        dialect: "duckdb", "sqlite", or "postgres" (also "postgresql").

    Returns:
        A query for the table's columns, then `adjusted_risk` if there is a model, and then `zone`.

    Examples:
        >>> import duckdb
        >>> rule = pl.DataFrame({"biomarker": ["ptau217"], "direction": "higher", "c_L": 0.223, "c_H": 0.378})
        >>> database = duckdb.connect().execute("CREATE TABLE samples AS SELECT 0.5::DOUBLE AS ptau217")
        >>> database.execute(tc.to_sql(rule)).fetchall()
        [(0.5, 'Positive')]
    """
    dialect = "postgres" if dialect == "postgresql" else dialect
    check_choice("dialect", dialect, DIALECTS)
    if not isinstance(table, str) or not all(table.split(".")):
        raise OptionError(f'table must be a name, such as "samples" or "lab.samples", got {table!r}.')
    database, triage = DIALECTS[dialect], read_triage(cutoffs, model)
    source = ".".join(map(database.identifier, table.split(".")))
    zones = zone_steps(database, triage)
    if triage.model is None:
        return _comment(database, triage) + database.finished(database.with_column(source, "zone", zones))
    scored = database.with_column(source, "adjusted_risk", RiskSql(database, triage, triage.model).steps())
    classified = database.with_column("tc_scored", "zone", zones)
    parts = f"tc_scored AS {bracketed(scored)}, tc_classified AS {bracketed(classified)}"
    return _comment(database, triage) + database.finished(f"WITH {parts}\nSELECT * FROM tc_classified")


def _comment(database: Dialect, triage: Triage) -> Sql:
    """What a laboratory must know. Names are written as JSON, so that no character of theirs can end the comment."""
    roles = triage.model.roles if triage.model else None
    names = [triage.marker, *triage.cutoffs.keys, *triage.cutoffs.vary_with]
    names += [*filter(None, [triage.name_column]), *roles.by, *roles.confounders] if roles else []
    paragraphs = [
        f"Triage on {json.dumps(triage.biomarker)}, written by twocutoff_polars. It needs {database.needs}",
        f"It reads {', '.join(map(json.dumps, dict.fromkeys(names)))}, in the study's units and with its labels.",
        "A row without a marker, or of a site that has no cutoffs, gets no zone. A category that the study did not "
        "have counts as missing, with no warning. Letter case counts in a label, whatever the collation. Text that is "
        "no number, such as >90, stops the query.",
        "Before use, and after any change to the query or the database, check it on the study's acceptance cases.",
    ]
    return "".join(f"-- {line}\n" for text in paragraphs for line in textwrap.wrap(text, 117, break_on_hyphens=False))
