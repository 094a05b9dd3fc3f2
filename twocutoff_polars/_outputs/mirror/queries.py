"""The queries with which the mirror scores and classifies new results."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import polars as pl

from twocutoff_polars._errors import OptionError
from twocutoff_polars._model.model import Model
from twocutoff_polars._model.provenance import may_have_scored
from twocutoff_polars._outputs.mirror.database import Connection, literal
from twocutoff_polars._sql.query import to_sql
from twocutoff_polars._summaries.analysis import Analysis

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
        if not may_have_scored(model, analysis.table):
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
    refusal = f"error({literal(_NO_QUERY)})::VARCHAR"  # without a type, it would be taken for a null
    return f"CASE {' '.join(branches)} ELSE {refusal} END" if branches else refusal


def _names(argument: str, name: str, alone: bool) -> str:
    return f"coalesce({argument}, {literal(name)}) = {literal(name)}" if alone else f"{argument} = {literal(name)}"
