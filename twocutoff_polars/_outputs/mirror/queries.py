"""The queries with which the mirror scores and classifies new results."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import polars as pl

from twocutoff_polars._errors import OptionError
from twocutoff_polars._frame.labels import name_text
from twocutoff_polars._frame.roles import Roles
from twocutoff_polars._frame.table import Table
from twocutoff_polars._model.model import Model
from twocutoff_polars._outputs.mirror.database import Connection, literal
from twocutoff_polars._runtime.arrays import Array
from twocutoff_polars._sql.query import to_sql
from twocutoff_polars._summaries.analysis import Analysis

_SAME = 1e-5  # the most by which one model's scores differ between devices
_NO_QUERY = (
    "tc_classify: run, method and biomarker must choose one row of tc_queries. "
    "A run has rows there if to_duckdb was given model=."
)


class Query(NamedTuple):
    method: str
    biomarker: str
    text: str


def queries_for(analyses: Sequence[Analysis], model: Model) -> list[Query]:
    """One for each method and biomarker that has cutoffs. Cross-validated zones have none."""
    queries = []
    for analysis in analyses:
        zoning = analysis.table.history.zoning
        if zoning is None or zoning.cross_validation:
            continue
        if not _may_have_scored(model, analysis.table):
            raise OptionError(
                f"model= is not the model that gave the risk in the frame of the method {analysis.method!r}. Derive "
                "the cutoffs from model.data or model.predict(), or store that frame in a run of its own."
            )
        for (biomarker,), cutoffs in analysis.summary("rule").group_by("biomarker", maintain_order=True):
            if cutoffs.select(pl.col("c_L").is_not_null().any()).item():
                queries.append(Query(analysis.method, biomarker, to_sql(cutoffs, model=model, table="tc_samples")))
    if not queries:
        raise OptionError("model= needs a frame with cutoffs, and cross-validated or pooled zones have none.")
    return queries


def query_choice(connection: Connection) -> str:
    """An expression for the text that `tc_classify` runs. A method or a biomarker that is alone may go unnamed."""
    stored = connection.execute("SELECT run, method, biomarker, query FROM tc_stored_queries ORDER BY ALL").fetchall()
    methods = Counter(run for run, _ in {(run, method) for run, method, *_ in stored})
    biomarkers = Counter((run, method) for run, method, *_ in stored)
    branches = [
        f"WHEN run = {literal(run)} AND {_names('method', method, methods[run] == 1)} "
        f"AND {_names('biomarker', biomarker, biomarkers[run, method] == 1)} THEN {literal(query)}"
        for run, method, biomarker, query in stored
    ]
    refusal = f"error({literal(_NO_QUERY)})"
    return f"CASE {' '.join(branches)} ELSE {refusal} END" if branches else refusal


def _names(argument: str, name: str, alone: bool) -> str:
    return f"coalesce({argument}, {literal(name)}) = {literal(name)}" if alone else f"{argument} = {literal(name)}"


def _may_have_scored(model: Model, table: Table) -> bool:
    """False if the frame shows that its risk came from elsewhere."""
    scoring, stored = table.history.scoring, model._stored
    if table.history.on_risk and (scoring is None or table.history.roles.risk != "adjusted_risk"):
        return False
    if scoring is None:
        return True
    theirs, ours = scoring.roles, stored.roles
    if _inputs(theirs) != _inputs(ours) or scoring.options not in (None, stored.options):
        return False
    if not all(map(table.has, (theirs.marker, *theirs.keys, *theirs.confounders, "adjusted_risk"))):
        return True
    rows = Table(table.rows, theirs, table.history)
    scores = model._predictor.scores(rows)
    if rows.has("p_disease") and not _agree(rows.floats("p_disease"), scores.p_disease):
        return False
    # A row that trained the model has the risk of the one fold that did not see it, which predict does not repeat.
    untrained = np.ones(rows.height, bool)
    if scoring.options:
        untrained = ~rows.train | ((rows.outcome < 0) & rows.has(theirs.outcome))
    return _agree(rows.floats("adjusted_risk")[untrained], scores.risk[untrained])


def _inputs(roles: Roles) -> list[list[str]]:
    return [[name_text(name) for name in names] for names in (roles.markers, roles.by, roles.confounders)]


def _agree(found: Array, expected: Array) -> bool:
    return np.allclose(found, expected, rtol=0, atol=_SAME, equal_nan=True)
