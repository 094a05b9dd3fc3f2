"""The two-cutoff figure."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import seaborn as sns
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.transforms import Bbox

from twocutoff_polars._errors import OptionError
from twocutoff_polars._frame.zones import ZONES
from twocutoff_polars._outputs.figures import canvas
from twocutoff_polars._outputs.figures.canvas import GRAY, INK, PLAIN, ZONE_COLOURS, Look, Scale
from twocutoff_polars._outputs.printing import in_full, method_name
from twocutoff_polars._runtime.arrays import Floats, Integers
from twocutoff_polars._stats.sample import CASE, CONTROL, Sample
from twocutoff_polars._summaries.analysis import Analysis

_MOST_POINTS = 1500  # in each column of a panel
_RISK = "adjusted_risk"
_WIDTH = 1.15  # of the axis for each column, which leaves room for the cutoffs' values


def draw_zones(
    analyses: Sequence[Analysis],
    titles: Sequence[str] | None,
    labels: tuple[str, str] | None,
    add_table: bool | None,
    look: Look = PLAIN,
) -> Figure:
    """The values by outcome, whose classes `labels` names. Without labels, or without outcomes, they are by zone."""
    most = max(1, canvas.MOST_PANELS // len(analyses))
    by_frame, left_out = zip(
        *(_panels_of(analyses, place, most, labels) for place in range(len(analyses))), strict=True
    )
    panels, notes = [panel for own in by_frame for panel in own], list(left_out)
    if titles is not None and len(titles) not in (len(analyses), len(panels)):
        raise OptionError(f"panel_title needs {len(analyses)} title(s), one for each frame, but has {len(titles)}.")
    with_table = len(panels) == 1 and panels[0].labels is not None if add_table is None else add_table
    # Panels of one biomarker share their axis, so that they can be compared by eye.
    scales = {}
    for axis in {panel.axis for panel in panels}:
        own = [panel for panel in panels if panel.axis == axis]
        values = np.concatenate([panel.sample.marker for panel in own])
        scales[axis] = Scale.of(values, np.concatenate([panel.cutoffs for panel in own]))
    names = look.labels({panel.biomarker: panel.biomarker for panel in panels})
    palette = look.palette(ZONE_COLOURS)
    width = 3.7 if all(panel.labels for panel in panels) else 4.2
    each = {len(own) for own in by_frame}
    across = len(by_frame[0]) if len(by_frame) > 1 and each in ({2}, {3}, {4}) else None  # then a row for each frame

    with canvas.styled():
        figure, all_axes = canvas.panels(len(panels), (width, 3.2), across, strip=0.75 if with_table else 0)
        for index, (axes, panel) in enumerate(zip(all_axes, panels, strict=False)):
            notes += _draw_points(axes, panel, scales[panel.axis], palette)
            name = names[panel.biomarker]
            scales[panel.axis].apply(axes, "y", f"Adjusted risk ({name})" if panel.on_risk else name)
            if titles is not None and len(titles) == len(panels):
                axes.set_title(titles[index])
            else:
                heading = method_name(panel.method) if titles is None else titles[panel.frame]
                axes.set_title(f"{canvas.short(panel.site, 24)} · {heading}" if panel.site else heading)
            if with_table:
                _draw_counts(all_axes[len(panels) + index], panel, palette)
        dots = [Line2D([], [], marker="o", linestyle="", color=colour) for colour in palette.values()]
        figure.legend(dots, list(palette), loc="outside upper center", ncols=3, handletextpad=0.1)
        canvas.footnote(figure, notes)
    return figure


class _Panel(NamedTuple):
    frame: int  # the place of its analysis among those drawn
    method: str
    site: str
    biomarker: str
    on_risk: bool
    sample: Sample
    cutoffs: Floats
    counts: Integers  # a row for each outcome, or one for everyone, and a column for each zone
    labels: tuple[str, str] | None  # of the outcomes, if the points are drawn by outcome

    @property
    def axis(self) -> str:
        return _RISK if self.on_risk else self.biomarker


def _panels_of(
    analyses: Sequence[Analysis], place: int, most: int, labels: tuple[str, str] | None
) -> tuple[list[_Panel], str]:
    """Those of one frame's largest groups, and a note if others are left out."""
    analysis = analyses[place]
    table, groups = analysis.table, analysis.table.groups
    labels = labels if analysis.has_outcomes else None
    classes = [table.outcome == CONTROL, table.outcome == CASE] if labels else [np.ones(table.height, bool)]
    counts = np.array([[groups.count(own & (table.zone == zone)) for zone in range(3)] for own in classes])
    method = f" · {method_name(analysis.method)}" if len(analyses) > 1 else ""
    names = [title + method for title in canvas.titles(groups)]
    lack = "rows with a zone and an outcome" if labels else "rows with a zone"
    chosen, note = canvas.choose(counts.sum(axis=(0, 1)), names, lack, most)
    samples = table.samples(table.sample(table.score, "zone"), (table.zone >= 0) & np.any(classes, axis=0))
    panels = []
    for group in chosen:
        cutoffs = analysis.printed_cutoffs[table.together.groups.ids[groups.row_numbers(group)[0]]]
        site = canvas.title(groups, group, biomarker=False)
        biomarker, on_risk = str(groups.shown_labels[group][0]), table.history.on_risk
        own = counts[:, :, group]
        panels.append(_Panel(place, analysis.method, site, biomarker, on_risk, samples[group], cutoffs, own, labels))
    if table.weight is not None or table.correction:
        note += " Points and counts are rows, without their weights."
    if table.roles.second:
        note += f" Points between the lines have the colour that {table.roles.second} gave them, if it was measured."
    return panels, note.strip()


def _draw_points(axes: Axes, panel: _Panel, scale: Scale, palette: Mapping[str, str]) -> list[str]:
    """Draw the points and the cutoffs, and say what the reader should be told."""
    sample, cutoffs = panel.sample, panel.cutoffs
    assert sample.zone is not None
    kind, labels, column = (
        ("outcome", panel.labels, sample.outcome) if panel.labels else ("zone", ZONES.words, sample.zone)
    )
    right = _WIDTH * len(labels) - 0.5
    rng, notes, ticks = np.random.default_rng(0), [], []
    for place, label in enumerate(labels):
        own = np.flatnonzero(column == place)
        ticks.append(f"{canvas.short(label, 18)}\n(n = {len(own):,})")
        if len(own) > _MOST_POINTS:
            own = rng.choice(own, _MOST_POINTS, replace=False)
            notes.append(f"At most {_MOST_POINTS:,} points of each {kind} are drawn; counts use all.")
        values, across = sample.marker[own], place + rng.uniform(-0.3, 0.3, len(own))
        colours = np.array(sns.color_palette(list(palette.values())))[sample.zone[own]]
        size = 16 if len(sample) < 400 else 8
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
                in_full(float(value)), (right, value), shift, textcoords="offset points", ha="right", va=side, size=9
            )
    axes.set_xticks(range(len(labels)), ticks, size=None if panel.labels else 8.5)
    axes.set_xlim(-0.5, right)
    return notes


def _draw_counts(axes: Axes, panel: _Panel, palette: Mapping[str, str]) -> None:
    rows = zip(panel.labels or ["All"], panel.counts, strict=True)
    cells = [[canvas.short(label, 14), *(f"{count:,}" for count in row)] for label, row in rows]
    table = axes.table(
        [["", *palette], *cells],
        cellLoc="center",
        colWidths=[0.24, 0.23, 0.3, 0.23],
        bbox=Bbox.unit(),
        edges="horizontal",
    )
    axes.set_axis_off()
    table.auto_set_font_size(False)
    table.set_fontsize(9)
    headings = ["#666666" if colour == GRAY else colour for colour in palette.values()]  # text needs a darker gray
    for (row, column), cell in table.get_celld().items():
        cell.set_linewidth(0.5)
        if row == 0 and column:
            cell.get_text().set_color(headings[column - 1])
