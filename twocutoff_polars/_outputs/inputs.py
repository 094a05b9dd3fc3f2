"""Collecting the frames that an output is made from."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import polars as pl

from twocutoff_polars._frame.arguments import column_names, prepare, reads
from twocutoff_polars._frame.lazy import FrameLike, as_frame, positions
from twocutoff_polars._frame.table import Table
from twocutoff_polars._summaries.common import classified, method_labels


def collected(
    frames: Sequence[FrameLike], given: Mapping[str, Any], *needs: str, zoned: bool = True, keep: Iterable[str] = ()
) -> dict[str, Table]:
    """Each frame's role and result columns, by the label of its method. Lazy frames that share a fit run it once."""
    prepared = [(classified if zoned else prepare)(as_frame(frame), given) for frame in frames]
    plans = []
    for frame, roles in prepared:
        schema = frame.collect_schema()
        extra = (roles.marker, roles.outcome, roles.subject, roles.risk, *roles.confounders, "zone", "c_L", "c_H")
        names = [*reads(frame, roles, *needs, maybe=(*extra, *roles.made)), *column_names("keep", keep, schema)]
        plans.append(frame.lazy().select(pl.nth(positions(frame, names))))
    labels = method_labels([frame for frame, _ in prepared])
    return {
        label: Table(rows, roles, apart=True)
        for label, rows, (_, roles) in zip(labels, pl.collect_all(plans, engine="streaming"), prepared, strict=True)
    }
