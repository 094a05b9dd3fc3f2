"""The flow of people through two tests, as a tree of boxes."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from twocutoff_polars._frame.table import Table
from twocutoff_polars._frame.zones import ZONES
from twocutoff_polars._runtime.arrays import Mask
from twocutoff_polars._stats.proportions import GRAY, NEGATIVE, POSITIVE
from twocutoff_polars._stats.sample import CASE, CONTROL


@dataclass(frozen=True)
class Box:
    label: str
    counts: str
    zone: str = ""  # which colours it
    after: Sequence[Box] = ()


def flow(table: Table, with_outcomes: bool) -> Box:
    """All groups together."""

    def box(label: str, rows: Mask, zone: int | None = None, after: Sequence[Box] = ()) -> Box:
        rows = rows & table.counted
        counts = f"{np.count_nonzero(rows):,}"
        if with_outcomes:
            cases, controls = (np.count_nonzero(rows & (table.outcome == of)) for of in (CASE, CONTROL))
            counts += f" ({cases:,} with disease, {controls:,} without)"
        return Box(label, counts, "" if zone is None else ZONES.words[zone], after)

    first, second = table.first_zone, table.roles.second
    gray, tested = first == GRAY, ~np.isnan(table.second)
    settled = [box(word, gray & tested & (table.zone == zone), zone) for zone, word in enumerate(ZONES.words)]
    lacking = [box("Not measured, so Indeterminate", gray & ~tested, GRAY)] if (gray & ~tested).any() else []
    stages = [
        box("Negative", first == NEGATIVE, NEGATIVE),
        box(f"Sent on to {second}", gray, after=[*settled, *lacking]),
        box("Positive", first == POSITIVE, POSITIVE),
    ]
    return box(f"Classified by {table.roles.marker}", first >= 0, after=stages)
