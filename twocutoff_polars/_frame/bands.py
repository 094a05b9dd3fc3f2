"""The bands of cutoffs that vary with the patient, as columns of a table of cutoffs.

Cutoffs that vary have a row for each cell, and one with no band for patients who lack a value. A numeric column `egfr`
has its bands in `egfr_from` and `egfr_below`, which are null at an open end. A categorical `sex` has them in `sex_is`.
"""

import json
import math
from collections.abc import Mapping, Sequence
from itertools import product
from typing import Any

import numpy as np
import polars as pl

from twocutoff_polars._errors import DataError
from twocutoff_polars._frame.confounders import places_of
from twocutoff_polars._frame.labels import key_text
from twocutoff_polars._frame.numbers import numbers
from twocutoff_polars._runtime.arrays import Floats
from twocutoff_polars._stats.covariate_cutoffs import Axis, Lookup

type Band = dict[str, Any]  # its values in those columns
_MOST_CELLS = 100_000  # a limit on memory: hand-typed bands whose edges all differ multiply


def band_schema(names: Sequence[str], categorical: Sequence[bool]) -> dict[str, Any]:
    """The columns that hold the bands of these covariates."""
    schema: dict[str, Any] = {}
    for name, is_text in zip(names, categorical, strict=True):
        schema |= {f"{name}_is": pl.String} if is_text else {f"{name}_from": pl.Float64, f"{name}_below": pl.Float64}
    return schema


def bands_of(name: str, axis: Axis) -> list[Band]:
    if axis.levels is not None:
        return [{f"{name}_is": level} for level in axis.levels]
    ends = zip((None, *axis.edges), (*axis.edges, None), strict=True)
    return [{f"{name}_from": low, f"{name}_below": high} for low, high in ends]


def rows_of(names: Sequence[str], lookup: Lookup) -> tuple[list[Band], Floats]:
    """Each row's band, and its pair of cutoffs."""
    cells = product(*map(bands_of, names, lookup.axes, strict=True))
    bands = [{key: value for part in cell for key, value in part.items()} for cell in cells]
    if all(value is None for value in bands[0].values()):  # the columns have one value in this group
        return [{}], lookup.plain[None]
    return [*bands, {}], np.vstack([lookup.pairs.reshape(-1, 2), lookup.plain])


def bands_as_json(summary: pl.DataFrame) -> pl.DataFrame:
    """A table of cutoffs with one column `bands` in place of those, as the mirror has it."""
    names = summary.columns[summary.columns.index("direction") + 1 : summary.columns.index("c_L")]
    if not names:
        return summary
    rest = [column for column in summary if column.name not in names]
    return pl.DataFrame([*rest, summary[names].to_struct().struct.json_encode().alias("bands")])


class Bands:
    """Those columns of a table of cutoffs that hold bands."""

    def __init__(self, columns: Mapping[str, pl.Series]) -> None:
        self._ends: dict[str, Floats] = {}
        self._labels: dict[str, list[str | None]] = {}
        self.names: list[str] = []
        self.columns: list[str] = []
        for column, values in columns.items():
            name, _, suffix = column.rpartition("_")
            if suffix == "is" and name:
                self._labels[name], own = _spelt_alike(key_text(values)), [column]
            elif suffix == "from" and f"{name}_below" in columns:
                own = [column, f"{name}_below"]
                self._ends[name] = np.column_stack([numbers(columns[end]).to_numpy() for end in own])
            else:
                continue
            self.names.append(name)
            self.columns += own

    def lookup(self, rows: Sequence[int], pairs: Floats) -> Lookup:
        """From one group's rows of the table. A cell that no row covers has no cutoffs."""
        axes = tuple(self._axis(name, rows) for name in self.names)
        if math.prod(map(len, axes)) > _MOST_CELLS:
            raise DataError(f"The bands of the cutoffs table make over {_MOST_CELLS:,} cells for one group.")
        cells, plain = np.full((*map(len, axes), 2), np.nan), np.full(2, np.nan)
        uses, plain_rows = np.zeros(cells.shape[:-1], int), 0
        for row in rows:
            spans = tuple(self._span(name, axis, row) for name, axis in zip(self.names, axes, strict=True))
            if all(span == slice(None) for span in spans):
                plain, plain_rows = pairs[row], plain_rows + 1
            else:
                cells[spans] = pairs[row]
                uses[spans] += 1
        if max(uses.max(), plain_rows) > 1:
            raise DataError(
                "The cutoffs table has bands that overlap, or repeats a row. Filter it to one run and method."
            )
        if not uses.any():
            cells[:] = plain
        return Lookup(axes, cells, plain)

    def _axis(self, name: str, rows: Sequence[int]) -> Axis:
        if name in self._labels:
            return Axis(levels=tuple(dict.fromkeys(filter(None, self._labels[name]))) or ("",))
        ends = self._ends[name][rows]
        return Axis(tuple(np.unique(ends[np.isfinite(ends)]).tolist()))

    def _span(self, name: str, axis: Axis, row: int) -> slice:
        if axis.levels is not None:
            label = self._labels[name][row]
            return slice(None) if label is None else slice(place := axis.levels.index(label), place + 1)
        start, end = (axis.edges.index(own) + 1 if math.isfinite(own) else None for own in self._ends[name][row])
        return slice(start, end)


def _spelt_alike(labels: Sequence[str | None]) -> list[str | None]:
    """Sites that were fitted apart may spell one category in different ways."""
    first: dict[str, str] = {}
    spelling = {own: first.setdefault(next(iter(places_of([own]))), own) for own in dict.fromkeys(filter(None, labels))}
    return [label and spelling[label] for label in labels]


def bands_from_json(bands: pl.Series) -> dict[str, pl.Series]:
    rows = [json.loads(text or "{}") for text in bands]
    return {name: pl.Series(name, [row.get(name) for row in rows], strict=False) for name in rows[0]}
