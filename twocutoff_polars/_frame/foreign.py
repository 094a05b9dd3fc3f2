"""Frames from other programs. A column that Polars has no type for becomes text, so that it matters only if used."""

from collections import Counter
from collections.abc import Iterable
from numbers import Number
from typing import Any

import polars as pl

from twocutoff_polars._errors import OptionError


def from_elsewhere(data: Any) -> pl.DataFrame:
    if not hasattr(data, "__arrow_c_stream__") or isinstance(data, pl.Series) or getattr(data, "ndim", 2) != 2:
        raise OptionError(
            f"Expected a Polars frame or a table that exports an Arrow stream, got {type(data).__name__}. "
            "Read a file with pl.read_csv or pl.scan_parquet first."
        )
    import pyarrow

    if hasattr(data, "iloc"):  # pandas, whose own export gives up on the whole frame for one column
        index = [(name, data.index.get_level_values(name)) for name in data.index.names if name not in (None, *data)]
        columns = [(name, _from_pandas(column)) for name, column in [*data.items(), *index]]
    else:
        table = pyarrow.table(data)
        columns = [(name, _from_arrow(column)) for name, column in zip(table.column_names, table, strict=True)]
    names = _told_apart(str(name) for name, _ in columns)
    return pl.DataFrame([column.alias(name) for name, (_, column) in zip(names, columns, strict=True)])


def _from_pandas(column: Any) -> pl.Series:
    import pyarrow

    try:
        values = pyarrow.array(column, from_pandas=True)
    except (pyarrow.ArrowException, TypeError, ValueError, OverflowError):  # such as numbers mixed with text
        values = None
    if values is not None and _is_supported(values.type) and not _numbers_became_dates(column, values.type):
        series = pl.Series(values)
    else:
        series = _texts(None if missing else value for value, missing in zip(column, column.isna(), strict=True))
    return _ordered(series, column.cat.categories) if getattr(column.dtype, "ordered", False) else series


def _ordered(column: pl.Series, levels: Iterable[object]) -> pl.Series:
    """An ordered factor as an Enum. Numbers and dates have an order of their own."""
    if column.dtype not in (pl.String, pl.Categorical):
        return column
    return column.cast(pl.String).cast(pl.Enum(_texts(levels).drop_nulls().unique(maintain_order=True)))


def _numbers_became_dates(column: Any, kind: Any) -> bool:
    """Arrow takes the type from the first cell, and reads later numbers as times since 1970."""
    from pyarrow import types

    return types.is_temporal(kind) and column.dtype == object and any(isinstance(v, Number) for v in column.dropna())


def _from_arrow(column: Any) -> pl.Series:
    series = pl.Series(column) if _is_supported(column.type) else _texts(column.to_pylist())
    if getattr(column.type, "ordered", False):
        return _ordered(series, column.combine_chunks().dictionary.to_pylist())
    return series


def _is_supported(kind: Any) -> bool:
    import pyarrow
    from pyarrow import types

    if types.is_dictionary(kind):
        return _is_supported(kind.value_type)
    odd = (types.is_interval, types.is_union, types.is_decimal256, types.is_run_end_encoded, types.is_list_view)
    if isinstance(kind, pyarrow.BaseExtensionType) or any(test(kind) for test in odd):
        return False
    return all(_is_supported(kind.field(place).type) for place in range(kind.num_fields))


def _texts(values: Iterable[object]) -> pl.Series:
    return pl.Series([None if value is None else str(value) for value in values], dtype=pl.String)


def _told_apart(names: Iterable[str]) -> list[str]:
    """Columns that share a name are all numbered, so that none is taken for another."""
    names = list(names)
    counts = Counter(names)
    return [name if counts[name] == 1 else f"{name} (column {place})" for place, name in enumerate(names, 1)]
