"""Running an eager computation on a frame: at once for a DataFrame, and inside the plan for a LazyFrame."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias, TypeVar

import polars as pl

from twocutoff_polars._frame.foreign import from_elsewhere

Frame: TypeAlias = pl.DataFrame | pl.LazyFrame
Compute: TypeAlias = Callable[[pl.DataFrame], pl.DataFrame]
Columns: TypeAlias = Callable[[pl.DataFrame], Mapping[str, pl.Series]]
_PACKED = "__twocutoff_packed"

# The kind of frame that a function gives back: a LazyFrame for a LazyFrame, and a DataFrame for anything else.
if TYPE_CHECKING:
    import typing_extensions

    FrameT = typing_extensions.TypeVar("FrameT", bound=Frame, default=pl.DataFrame)
else:
    FrameT = TypeVar("FrameT", bound=Frame)


class ArrowStream(Protocol):
    def __arrow_c_stream__(self, requested_schema: Any = None) -> Any: ...


FrameLike: TypeAlias = pl.DataFrame | pl.LazyFrame | ArrowStream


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


def like(frame: Frame, plan: pl.LazyFrame) -> Frame:
    """The plan, collected unless `frame` is lazy."""
    return plan if isinstance(frame, pl.LazyFrame) else plan.collect()
