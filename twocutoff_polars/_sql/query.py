"""`to_sql`: cutoffs, and a model, as one query. Its zone is the twin of `zone_rule` and of a `Lookup`."""

import json
import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from twocutoff_polars._errors import OptionError, check_choice, check_keywords
from twocutoff_polars._frame.confounders import places_of
from twocutoff_polars._frame.cutoff_table import Entry
from twocutoff_polars._frame.lazy import FrameLike
from twocutoff_polars._frame.zones import closed_ends
from twocutoff_polars._model.model import Model
from twocutoff_polars._runtime.arrays import Floats
from twocutoff_polars._sql import inputs
from twocutoff_polars._sql.dialects import DIALECTS, Dialect
from twocutoff_polars._sql.risk import RiskSql
from twocutoff_polars._sql.syntax import NULL, Sql, Step, bracketed, case
from twocutoff_polars._sql.triage import Triage, read_triage
from twocutoff_polars._stats.covariate_cutoffs import Axis

_ROUNDING = 2e-6  # in log odds: XGBoost adds its trees in single precision, and SQL in double
_ROUNDS = 10  # up to so many trees; beyond them, rounding errors add up like the root of their number
_WITH = {"adjusted_risk": "tc_scored", "reflex": "tc_referred", "zone": "tc_classified"}  # each adds one column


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
        A query for the table's columns, then `adjusted_risk` if there is a model, `reflex` if there is a second test,
        and then `zone`.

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
    added = {"adjusted_risk": RiskSql(database, triage, triage.model).steps()} if triage.model else {}
    added |= _zone_steps(database, triage)
    if len(added) == 1:
        return _comment(database, triage) + database.finished(database.with_column(source, "zone", added["zone"]))
    parts = []
    for name, steps in added.items():
        parts.append(f"{_WITH[name]} AS {bracketed(database.with_column(source, name, steps))}")
        source = _WITH[name]
    return _comment(database, triage) + database.finished(f"WITH {', '.join(parts)}\nSELECT * FROM {source}")


def _comment(database: Dialect, triage: Triage) -> Sql:
    """What a laboratory must know. Names are written as JSON, so that no character of theirs can end the comment."""
    roles = triage.model.roles if triage.model else None
    names = [
        triage.marker,
        *([triage.second.marker] if triage.second else []),
        *triage.cutoffs.keys,
        *triage.cutoffs.vary_with,
    ]
    names += [*filter(None, [triage.name_column]), *roles.by, *roles.confounders] if roles else []
    sites = "A row without a marker, or of a site that has no cutoffs, gets no zone."
    if triage.cutoffs.pooled:
        sites = "A row without a marker gets no zone. A new or misspelt site gets the pooled cutoffs, with no warning."
    if triage.second:
        sites += (
            f" A row whose reflex is true needs {json.dumps(triage.second.marker)}, and is Indeterminate without it."
        )
    paragraphs = [
        f"Triage on {json.dumps(triage.biomarker)}, written by twocutoff_polars. It needs {database.needs}",
        f"It reads {', '.join(map(json.dumps, dict.fromkeys(names)))}, in the study's units and with its labels.",
        f"{sites} A category that the study did not have counts as missing, with no warning. Letter case counts in a "
        "label, whatever the collation. Text that is no number, such as >90, stops the query.",
        "Before use, and after any change to the query or the database, check it on the study's acceptance cases.",
    ]
    return "".join(f"-- {line}\n" for text in paragraphs for line in textwrap.wrap(text, 117, break_on_hyphens=False))


def _zone_steps(dialect: Dialect, triage: Triage) -> dict[str, list[Step]]:
    """The steps that end in the column `zone`, and before it in `reflex` if there is a second test."""
    read, numeric, zone = _test(dialect, triage, "")

    def steps(purpose: str, results: dict[str, Sql]) -> list[Step]:
        values = Step("tc_values", "What is classified, and what chooses its cutoffs", read)
        return [values, inputs.measurements(dialect, numeric), Step("tc_zones", purpose, results)]

    if triage.second is None:
        return {"zone": steps("The cutoffs", {"zone": zone})}
    reflex = steps("The first test's cutoffs", {"reflex": f"({zone} = 'Indeterminate')"})
    more, more_numeric, second_zone = _test(dialect, triage.second, "second_")
    read, numeric = read | more, numeric + more_numeric
    final = case([("first_zone = 'Indeterminate'", "coalesce(second_zone, first_zone)")], "first_zone")
    zones = steps("Each test's cutoffs", {"first_zone": zone, "second_zone": second_zone})
    return {"reflex": reflex, "zone": [*zones, Step("tc_final", "The second test, in the gray zone", {"zone": final})]}


def _test(dialect: Dialect, triage: Triage, prefix: str) -> tuple[dict[str, Sql], list[str], Sql]:
    """The columns that one test reads, those of them that are measurements, and its zone."""
    frozen, measured = triage.cutoffs, f"{prefix}measured"
    keys, bands = inputs.aliases(f"{prefix}key", frozen.keys), inputs.aliases("x", frozen.vary_with)
    value = dialect.column("adjusted_risk") if triage.on_risk else inputs.read_marker(dialect, triage)
    read = {f"any_{measured}": value}
    numeric = [alias for alias, axis in zip(bands, frozen.axes, strict=True) if axis.levels is None]
    read |= {alias: inputs.read_key(dialect, *key) for alias, key in zip(keys, frozen.keys.items(), strict=True)}
    for alias, name, axis in zip(bands, frozen.vary_with, frozen.axes, strict=True):
        read[f"any_{alias}" if alias in numeric else alias] = inputs.read_covariate(dialect, name, axis.levels)

    rounds = max([_ROUNDS, *(scorer.forest.rounds for scorer in triage.scorers.values())])
    rounding = _ROUNDING * (rounds / _ROUNDS) ** 0.5 if triage.on_risk else 0
    zones = [_ZoneSql(dialect, measured, entry, triage.closed, rounding).zone(bands) for entry in frozen.every_entry]
    sites = zip(inputs.in_each_group(dialect, keys, frozen.keys.values()), zones, strict=False)
    zone = case(sites, zones[-1] if frozen.pooled or not keys else NULL)
    return read, [measured, *numeric], case([(f"{measured} IS NOT NULL", zone)])


@dataclass(frozen=True)
class _ZoneSql:
    """One group's zone."""

    dialect: Dialect
    measured: Sql
    entry: Entry
    closed: str
    rounding: float  # in log odds, how near to a cutoff a risk counts as on it

    def zone(self, bands: Sequence[Sql]) -> Sql:
        lookup = self.entry.lookup
        if lookup is None:
            return self._between(self.entry.low, self.entry.high)
        axes = list(zip(bands, lookup.axes, strict=True))
        has_band = " AND ".join(self._has_band(value, axis) for value, axis in axes)
        return case([(has_band, self._of_cells(axes, lookup.pairs))], self._between(*lookup.plain.tolist()))

    def _has_band(self, value: Sql, axis: Axis) -> Sql:
        if axis.levels is None:
            return f"{value} IS NOT NULL"
        return f"({' OR '.join(self._in_each_band(value, axis))})"

    def _in_each_band(self, value: Sql, axis: Axis) -> Iterator[Sql]:
        """Conditions to try in order. The last band of numbers needs none."""
        for label in places_of(axis.levels or ()):
            yield inputs.has_label(self.dialect, value, label)
        for edge in axis.edges:
            yield f"{self.dialect.comparable(value, [edge])} < {self.dialect.number(edge)}"

    def _of_cells(self, axes: Sequence[tuple[Sql, Axis]], pairs: Floats) -> Sql:
        if not axes:
            return self._between(*pairs.tolist())
        *zones, last = (self._of_cells(axes[1:], own) for own in pairs)
        return case(zip(self._in_each_band(*axes[0]), zones, strict=False), last)

    def _between(self, low: float, high: float) -> Sql:
        if np.isnan([low, high]).any():
            return NULL
        rises = self.entry.sign > 0
        closed = closed_ends(self.closed, rises)
        if closed == "none" and low == high:  # a value on a single cutoff stays Indeterminate
            closed = "both"
        if self.rounding and np.isfinite([low, high]).all():  # many patients may lie on a cutoff, but for rounding
            low += self.rounding * low * (1 - low) * (-1 if closed in ("both", "left") else 1)
            high += self.rounding * high * (1 - high) * (1 if closed in ("both", "right") else -1)
        value, number = self.dialect.comparable(self.measured, [low, high]), self.dialect.number
        below = f"{value} {'<' if closed in ('both', 'left') else '<='} {number(low)}"
        above = f"{value} {'>' if closed in ('both', 'right') else '>='} {number(high)}"
        negative, positive = (below, above) if rises else (above, below)
        return case([(negative, "'Negative'"), (positive, "'Positive'")], "'Indeterminate'")
