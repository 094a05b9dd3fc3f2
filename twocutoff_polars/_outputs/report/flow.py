"""STARD's flow of participants, as a tree of boxes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from twocutoff_polars._frame.table import Table
from twocutoff_polars._frame.zones import ZONES
from twocutoff_polars._runtime.arrays import Mask
from twocutoff_polars._stats.proportions import GRAY
from twocutoff_polars._stats.sample import CASE, CONTROL, UNLABELLED
from twocutoff_polars._stats.variance import Subjects

_DIAGNOSES = {CASE: "with disease", CONTROL: "without", UNLABELLED: "with no diagnosis"}


@dataclass(frozen=True)
class Box:
    label: str
    count: int
    details: Sequence[str] = ()
    zone: str = ""  # which colours it
    after: Sequence[Box] = ()


def flows(table: Table, with_outcomes: bool, names: Mapping[str, str]) -> list[Box]:
    """One for each biomarker, with all of its groups together. `names` says what to call each."""
    markers = table.grouped((), blank_rows=True)
    return [
        _flow(table, markers.ids == place, with_outcomes, names[name])
        for place, (name, *_) in enumerate(markers.shown_labels)
        if name is not None and name in names
    ]


def _flow(table: Table, eligible: Mask, with_outcomes: bool, marker: str) -> Box:
    def box(label: str, rows: Mask, *after: Box) -> Box:
        return Box(label, int(rows.sum()), after=[one for one in after if one.count or one.zone])

    def result(zone: int, rows: Mask, label: str = "") -> Box:
        counts = {of: np.count_nonzero(rows & (table.outcome == of)) for of in _DIAGNOSES if with_outcomes}
        details = [f"{count:,} {_DIAGNOSES[of]}" for of, count in counts.items() if count or of != UNLABELLED]
        return Box(label or ZONES.words[zone], int(rows.sum()), details, ZONES.words[zone])

    measured, first = eligible & ~np.isnan(table.marker), table.first_zone if table.roles.second else table.zone
    zones = [result(zone, eligible & (first == zone)) for zone in range(3)]
    if second := table.roles.second:
        gray, tested = eligible & (first == GRAY), ~np.isnan(table.second)
        settled = [result(zone, gray & tested & (table.zone == zone)) for zone in range(3)]
        if (gray & ~tested).any():
            settled.append(result(GRAY, gray & ~tested, "Not measured, so Indeterminate"))
        zones[GRAY] = box(f"Sent on to {second}", gray, *settled)
    tested_box = box(f"Tested for {marker}", measured, *zones, box("Not classified", measured & (first < 0)))
    everyone = box("Eligible", eligible, tested_box, box("No result", eligible & ~measured))
    if table.subject is None:
        return everyone
    return replace(everyone, details=[f"rows of {Subjects.of(table.subject).count(eligible):,} people"])
