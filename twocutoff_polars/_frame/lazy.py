"""Frames: taking them from other libraries, and computing on them at once or inside a lazy plan.

A foreign column that Polars has no type for becomes text, so that it matters only if it is used.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from numbers import Number
from typing import Any, Protocol, TypeVar

import polars as pl
lazy import pyarrow
lazy from pyarrow import types

from twocutoff_polars._errors import OptionError

type Frame = pl.DataFrame | pl.LazyFrame
type Compute = Callable[[pl.DataFrame], pl.DataFrame]
type Columns = Callable[[pl.DataFrame], Mapping[str, pl.Series]]
_PACKED = "__twocutoff_packed"

# The kind of frame that a function gives back: a LazyFrame for a LazyFrame, and a DataFrame for anything else.
FrameT = TypeVar("FrameT", bound=Frame, default=pl.DataFrame)


class ArrowStream(Protocol):
    def __arrow_c_stream__(self, requested_schema: Any = None) -> Any: ...


type FrameLike = pl.DataFrame | pl.LazyFrame | ArrowStream


def as_frame(data: object) -> Frame:
    return data if isinstance(data, pl.DataFrame | pl.LazyFrame) else from_elsewhere(data)


def collected(data: object) -> pl.DataFrame:
    frame = as_frame(data)
    return frame if isinstance(frame, pl.DataFrame) else frame.collect(engine="streaming")


# These two spare a DataFrame its schema, which it would build anew for every column on each call.
def names_of(frame: Frame) -> list[str]:
    return frame.columns if isinstance(frame, pl.DataFrame) else frame.collect_schema().names()


def dtype_of(frame: Frame, name: str) -> pl.DataType:
    return frame.get_column(name).dtype if isinstance(frame, pl.DataFrame) else frame.collect_schema()[name]


def positions(frame: Frame, names: Iterable[str]) -> list[int]:
    """Columns are picked by position, because Polars takes a name such as "^a$" or "*" for a pattern."""
    places = {name: place for place, name in enumerate(names_of(frame))}
    return [places[name] for name in dict.fromkeys(names)]


def only(frame: Frame, names: Iterable[str]) -> Frame:
    if isinstance(frame, pl.DataFrame):
        return frame[list(dict.fromkeys(names))]
    return frame.select(pl.nth(positions(frame, names)))


def without(frame: Frame, names: Iterable[str]) -> Frame:
    present, unwanted = names_of(frame), set(names)
    return frame if unwanted.isdisjoint(present) else only(frame, (name for name in present if name not in unwanted))


def gather(frame: Frame, names: Iterable[str]) -> pl.DataFrame:
    """Just these columns, computed."""
    return collected(only(frame, names))


def _packed(frame: pl.LazyFrame, reads: Sequence[str], compute: Compute, schema: Mapping[str, Any]) -> pl.Expr:
    """One call with all rows, under either engine. Parquet scans still read only the columns in `reads`."""
    names = list(dict.fromkeys(reads))
    inputs = pl.struct([pl.nth(position).alias(str(i)) for i, position in enumerate(positions(frame, names))])

    def call(packed: pl.Series) -> pl.Series:
        rows = packed.struct.unnest()
        rows.columns = names
        return compute(rows).to_struct()

    return inputs.map_batches(call, return_dtype=pl.Struct(schema)).alias(_PACKED)


def with_computed(
    frame: Frame, reads: Sequence[str], compute: Columns, schema: Mapping[str, Any], drop: Iterable[str] = ()
) -> Frame:
    """Add the columns that `compute` makes from those in `reads`, in place of `drop` and of any of the same name."""
    stale = [*drop, *schema]

    def added(rows: pl.DataFrame) -> list[pl.Series]:
        columns = compute(rows)
        return [columns[name].alias(name) for name in schema]

    if isinstance(frame, pl.DataFrame):
        kept, new = collected(without(frame, stale)), added(gather(frame, reads))
        return kept.hstack(new) if kept.width else pl.DataFrame(new)
    packed = frame.with_columns(_packed(frame, reads, lambda rows: pl.DataFrame(added(rows)), schema))
    # The cache keeps a later filter or head above the computation, and makes a branched plan run it once.
    return without(packed, stale).lazy().unnest(_PACKED).cache()


def table_from(frame: Frame, reads: Sequence[str], compute: Compute) -> Frame:
    """The table that `compute` makes from the columns in `reads`. It must accept a frame with no rows."""
    if isinstance(frame, pl.DataFrame):
        return compute(gather(frame, reads))
    present = frame.collect_schema()
    schema = compute(pl.DataFrame(schema={name: present[name] for name in reads})).schema
    return frame.select(_packed(frame, reads, compute, schema)).unnest(_PACKED).cache()


def table_from_all(
    inputs: Sequence[tuple[Frame, list[str]]], compute: Callable[[Sequence[pl.DataFrame]], pl.DataFrame]
) -> Frame:
    """The table that `compute` makes from some columns of each frame. It is lazy if the first frame is."""
    if isinstance(inputs[0][0], pl.DataFrame):
        return compute([gather(frame, reads) for frame, reads in inputs])
    # Each frame travels through the plan as one cell, so that their heights may differ.
    names = [str(number) for number in range(len(inputs))]
    cells = [
        frame.lazy().select(pl.struct(pl.nth(positions(frame, reads))).implode().alias(name))
        for name, (frame, reads) in zip(names, inputs, strict=True)
    ]

    def unpacked(row: pl.DataFrame) -> pl.DataFrame:
        return compute([cell.explode(empty_as_null=False).struct.unnest() for cell in row])

    return table_from(pl.concat(cells, how="horizontal"), names, unpacked)


def like(frame: Frame, plan: pl.LazyFrame) -> Frame:
    """The plan, collected unless `frame` is lazy."""
    return plan if isinstance(frame, pl.LazyFrame) else plan.collect()


def from_elsewhere(data: Any) -> pl.DataFrame:
    if not hasattr(data, "__arrow_c_stream__") or isinstance(data, pl.Series) or getattr(data, "ndim", 2) != 2:
        raise OptionError(
            f"Expected a Polars frame or a table that exports an Arrow stream, got {type(data).__name__}. "
            "Read a file with pl.read_csv or pl.scan_parquet first."
        )
    if hasattr(data, "iloc"):  # pandas, whose own export gives up on the whole frame for one column
        index = [(name, data.index.get_level_values(name)) for name in data.index.names if name not in (None, *data)]
        columns = [(name, _from_pandas(column)) for name, column in [*data.items(), *index]]
    else:
        table = pyarrow.table(data)
        columns = [(name, _from_arrow(column)) for name, column in zip(table.column_names, table, strict=True)]
    names = _told_apart(str(name) for name, _ in columns)
    return pl.DataFrame([column.alias(name) for name, (_, column) in zip(names, columns, strict=True)])


def _from_pandas(column: Any) -> pl.Series:
    try:
        values = pyarrow.array(column, from_pandas=True)
    except pyarrow.ArrowException, TypeError, ValueError, OverflowError:  # such as numbers mixed with text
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
    return types.is_temporal(kind) and column.dtype == object and any(isinstance(v, Number) for v in column.dropna())


def _from_arrow(column: Any) -> pl.Series:
    series = pl.Series(column) if _is_supported(column.type) else _texts(column.to_pylist())
    if getattr(column.type, "ordered", False):
        return _ordered(series, column.combine_chunks().dictionary.to_pylist())
    return series


def _is_supported(kind: Any) -> bool:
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
