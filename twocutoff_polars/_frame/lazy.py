"""Running an eager computation on a frame: at once for a DataFrame, and inside the plan for a LazyFrame."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import wraps
from typing import Any, Concatenate, ParamSpec, Protocol, TypeAlias, cast, overload

import polars as pl

from twocutoff_polars._errors import OptionError

P = ParamSpec("P")
Frame: TypeAlias = pl.DataFrame | pl.LazyFrame
Compute: TypeAlias = Callable[[pl.DataFrame], pl.DataFrame]
_PACKED = "__twocutoff_packed"


class ArrowStream(Protocol):
    def __arrow_c_stream__(self, requested_schema: Any = None) -> Any: ...


FrameLike: TypeAlias = pl.DataFrame | pl.LazyFrame | ArrowStream


class FrameFunction(Protocol[P]):
    """A LazyFrame gives a LazyFrame; anything else gives a DataFrame."""

    @overload
    def __call__(self, frame: pl.LazyFrame, /, *args: P.args, **kwargs: P.kwargs) -> pl.LazyFrame: ...
    @overload
    def __call__(self, frame: pl.DataFrame | ArrowStream, /, *args: P.args, **kwargs: P.kwargs) -> pl.DataFrame: ...


def as_frame(data: object) -> Frame:
    if isinstance(data, pl.DataFrame | pl.LazyFrame):
        return data
    if not hasattr(data, "__arrow_c_stream__") or isinstance(data, pl.Series):
        raise OptionError(
            f"Expected a Polars frame or a table that exports an Arrow stream, got {type(data).__name__}. "
            "Read a file with pl.read_csv or pl.scan_parquet first."
        )
    import pyarrow

    return pl.DataFrame(pyarrow.table(data))


def framewise(function: Callable[Concatenate[Frame, P], Frame]) -> FrameFunction[P]:
    """Let a function of a Polars frame take Arrow data too."""

    @wraps(function)
    def wrapper(frame: FrameLike, /, *args: P.args, **kwargs: P.kwargs) -> Frame:
        return function(as_frame(frame), *args, **kwargs)

    return cast(FrameFunction[P], wrapper)


# These two spare a DataFrame its schema, which it would build anew for every column on each call.
def names_of(frame: Frame) -> list[str]:
    return frame.columns if isinstance(frame, pl.DataFrame) else frame.collect_schema().names()


def dtype_of(frame: Frame, name: str) -> pl.DataType:
    return frame.get_column(name).dtype if isinstance(frame, pl.DataFrame) else frame.collect_schema()[name]


def positions(frame: Frame, names: Iterable[str]) -> list[int]:
    # By position, because Polars takes a name such as "^a$" or "*" for a pattern.
    columns = names_of(frame)
    return [columns.index(name) for name in dict.fromkeys(names)]


def frame_of(columns: Mapping[str, pl.Series]) -> pl.DataFrame:
    """`pl.DataFrame(columns)`, in a third of the time."""
    named = [column.alias(name) for name, column in columns.items()]
    return named[0].to_frame().hstack(named[1:]) if named else pl.DataFrame()


def gather(frame: Frame, names: Iterable[str]) -> pl.DataFrame:
    """Just these columns, computed."""
    if isinstance(frame, pl.DataFrame):
        return frame_of({name: frame.get_column(name) for name in names})
    return frame.select(pl.nth(positions(frame, names))).collect(engine="streaming")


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
    frame: Frame, reads: Sequence[str], compute: Compute, schema: Mapping[str, Any], drop: Iterable[str] = ()
) -> Frame:
    """Add the columns that `compute` makes from those in `reads`, in place of `drop` and of any of the same name."""
    present = names_of(frame)
    stale = [name for name in {*drop, *schema} if name in present]
    if isinstance(frame, pl.DataFrame):
        kept = frame.clone()
        for name in stale:
            kept.drop_in_place(name)
        return kept.hstack(compute(gather(frame, reads)))
    # The cache keeps a later filter or head above the computation, and makes a branched plan run it once.
    return frame.with_columns(_packed(frame, reads, compute, schema)).drop(stale).unnest(_PACKED).cache()


def summarised(frame: Frame, reads: Sequence[str], compute: Compute) -> Frame:
    """The table that `compute` makes from the columns in `reads`. It must accept a frame with no rows."""
    if isinstance(frame, pl.DataFrame):
        return compute(gather(frame, reads))
    present = frame.collect_schema()
    schema = compute(pl.DataFrame(schema={name: present[name] for name in reads})).schema
    return frame.select(_packed(frame, reads, compute, schema)).unnest(_PACKED).cache()


def stacked(frames: Sequence[Frame]) -> Frame:
    """The frames one under another; lazy if the first is."""
    combined = pl.concat([frame.lazy() for frame in frames], how="diagonal_relaxed")
    return combined if isinstance(frames[0], pl.LazyFrame) else combined.collect()
