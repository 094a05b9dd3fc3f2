"""The two-cutoff figure."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import seaborn as sns
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.transforms import Bbox

from twocutoff_polars._errors import OptionError
from twocutoff_polars._frame.table import Table
from twocutoff_polars._numeric.backend import Array
from twocutoff_polars._outputs import canvas
from twocutoff_polars._outputs.canvas import INK, ZONE_COLOURS, Scale
from twocutoff_polars._outputs.printing import method_name, number
from twocutoff_polars._summaries.common import known

_MOST_POINTS = 1500  # of each outcome, in a panel
_RIGHT = 1.8  # the edge of the axis, which leaves room for the cutoffs' values


def draw_zones(
    tables: Mapping[str, Table], titles: Sequence[str] | None, labels: tuple[str, str], add_table: bool | None
) -> Figure:
    specs, notes, counts = [], [], []
    for place, (method, table) in enumerate(tables.items()):
        usable = known(table.score, table) & (table.zone >= 0)
        chosen, note = canvas.largest(table.groups.count(usable), max(1, canvas.MOST_PANELS // len(tables)))
        specs += [(place, method, table, group, table.groups.row_numbers(group, usable)) for group in chosen]
        notes.append(note)
        counts.append(len(chosen))
    if titles is not None and len(titles) not in (len(tables), len(specs)):
        raise OptionError(f"panel_title needs {len(tables)} title(s), one for each frame, but has {len(titles)}.")
    with_table = len(specs) == 1 if add_table is None else add_table
    cutoffs = {id(t): np.column_stack([t.common("c_L"), t.common("c_H")]) for t in tables.values()}
    # Panels of one biomarker share their axis, so that they can be compared by eye.
    scales = {}
    for name in {_axis_name(table, group) for _, _, table, group, _ in specs}:
        own = [(t, g, rows) for _, _, t, g, rows in specs if _axis_name(t, g) == name]
        values = np.concatenate([t.score[rows] for t, _, rows in own])
        scales[name] = Scale.of(values, np.concatenate([cutoffs[id(t)][g] for t, g, _ in own]))

    with canvas.styled():
        across = counts[0] if len(set(counts)) == 1 and len(counts) > 1 and 1 < counts[0] <= 4 else None
        figure, all_axes = canvas.panels(len(specs), (3.7, 3.2), across, strip=0.75 * with_table)
        for index, (axes, (place, method, table, group, rows)) in enumerate(zip(all_axes, specs, strict=False)):
            name = _axis_name(table, group)
            notes += _panel(axes, table, rows, cutoffs[id(table)][group], scales[name], labels)
            scales[name].apply(axes, "y", name)
            site = canvas.title(table.groups, group, biomarker=False)
            heading = method_name(method) if titles is None else titles[index if len(titles) == len(specs) else place]
            own_title = titles is not None and len(titles) == len(specs)
            axes.set_title(f"{canvas.short(site, 24)} · {heading}" if site and not own_title else heading)
            if with_table:
                _confusion(all_axes[len(specs) + index], table.zone[rows], table.outcome[rows], labels)
        dots = [Line2D([], [], marker="o", linestyle="", color=colour) for colour in ZONE_COLOURS.values()]
        figure.legend(dots, list(ZONE_COLOURS), loc="outside upper center", ncols=3, handletextpad=0.1)
        canvas.footnote(figure, notes)
    return figure


def _axis_name(table: Table, group: int) -> str:
    return "Adjusted risk" if table.roles.on_risk else str(table.groups.biomarkers[group])


def _panel(axes: Axes, table: Table, rows: Array, cutoffs: Array, scale: Scale, labels: tuple[str, str]) -> list[str]:
    """Draw the points and the cutoffs, and say what the reader should be told."""
    rng, notes, ticks = np.random.default_rng(0), [], []
    for outcome, label in enumerate(labels):
        own = rows[table.outcome[rows] == outcome]
        ticks.append(f"{canvas.short(label, 18)}\n(n = {len(own):,})")
        if len(own) > _MOST_POINTS:
            own = rng.choice(own, _MOST_POINTS, replace=False)
            notes.append(f"At most {_MOST_POINTS:,} points of each outcome are drawn; counts use all.")
        values, across = table.score[own], outcome + rng.uniform(-0.3, 0.3, len(own))
        colours = np.array(sns.color_palette(list(ZONE_COLOURS.values())))[table.zone[own]]
        size = 16 if len(rows) < 400 else 8
        for marker, part in (
            ("o", (values >= scale.low) & (values <= scale.high)),
            ("^", values > scale.high),
            ("v", values < scale.low),
        ):
            if part.any():
                heights, inside = np.clip(values[part], scale.low, scale.high), marker == "o"
                style: dict[str, Any] = {"s": size if inside else 26, "alpha": 0.6 if inside else 1, "clip_on": inside}
                axes.scatter(across[part], heights, c=colours[part], marker=marker, linewidths=0, **style)
                notes += [] if inside else ["Triangles lie beyond the axis."]
    low, high = cutoffs
    if np.isfinite(cutoffs).any():
        axes.axhspan(max(low, scale.low), min(high, scale.high), color="#f0f0f0", zorder=0)
    for value, side in [(low, "bottom")] if low == high else [(low, "top"), (high, "bottom")]:
        if np.isfinite(value):
            axes.axhline(value, color=INK, linestyle="--", linewidth=0.9)
            shift = (0, 2 if side == "bottom" else -3)
            axes.annotate(
                number(value), (_RIGHT, value), shift, textcoords="offset points", ha="right", va=side, size=9
            )
    axes.set_xticks([0, 1], ticks)
    axes.set_xlim(-0.5, _RIGHT)
    return notes


def _confusion(axes: Axes, zone: Array, outcome: Array, labels: tuple[str, str]) -> None:
    counts = np.bincount(3 * outcome + zone, minlength=6).reshape(2, 3)
    cells = [
        [canvas.short(label, 14), *(f"{count:,}" for count in row)] for label, row in zip(labels, counts, strict=True)
    ]
    table = axes.table(
        [["", *ZONE_COLOURS], *cells],
        cellLoc="center",
        colWidths=[0.24, 0.23, 0.3, 0.23],
        bbox=Bbox.unit(),
        edges="horizontal",
    )
    axes.set_axis_off()
    table.auto_set_font_size(False)
    table.set_fontsize(9)
    for (row, column), cell in table.get_celld().items():
        cell.set_linewidth(0.5)
        if row == 0 and column:
            cell.get_text().set_color([canvas.RED, "#666666", canvas.BLUE][column - 1])
