"""Decision, ROC and calibration curves, with a panel for each group, or for each site with its markers overlaid."""

import textwrap
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import compress

import numpy as np
import polars as pl
import seaborn as sns
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from twocutoff_polars._frame.table import Table
from twocutoff_polars._outputs.figures import canvas
from twocutoff_polars._outputs.figures.canvas import BLUE, GRAY, GREEN, INK, PLAIN, RED, Look
from twocutoff_polars._outputs.manuscript import tabulate
from twocutoff_polars._runtime.arrays import Floats, Mask
from twocutoff_polars._stats.roc import Roc
from twocutoff_polars._stats.sample import CASE, CONTROL
from twocutoff_polars._summaries.analysis import Analysis
from twocutoff_polars._summaries.calibration import calibration_curves
from twocutoff_polars._summaries.curves import THRESHOLDS, auc_table, cutoff_points, dca_table, roc_curves

_SCORES = {"biomarker": ("Biomarker", INK), "adjusted_risk": ("Adjusted risk", GREEN)}
_STRATEGIES = {  # the legend's entry, the colour, the dashes and the width
    "model": ("Model", BLUE, "-", 2),
    "treat_positive": ("Treat the Positive", INK, "-", 1.5),
    "treat_not_negative": ("Treat all but the Negative", GRAY, "-", 1.5),
    "treat_all": ("Treat all", GREEN, "--", 1.5),
    "treat_none": ("Treat none", RED, ":", 1.5),
}
_MEASURES = {"intercept": "Intercept", "slope": "Slope", "ici": "ICI"}
_OVERLAID = (BLUE, RED, GREEN, "#e08214", "#7b3294", INK)
_LINE_HEIGHT = 11  # points
_INTERVALS = "In parentheses are 95% intervals."
_POOLED = "The risk comes from a model for each site, so its pooled AUC also reflects the sites' prevalences."


def draw_dca(
    analysis: Analysis,
    thresholds: Sequence[float] = THRESHOLDS,
    prevalence: float | None = None,
    zones: bool = False,
    look: Look = PLAIN,
) -> Figure:
    table = analysis.table
    # At a threshold of zero, the net benefit of treating everyone is the prevalence, which sets the panel's height.
    summary = dca_table(table, [0, *thresholds], prevalence, zones)
    shown = [name for name in _STRATEGIES if name in summary.columns and (name != "model" or table.roles.risk)]
    curves = {name: summary[name].to_numpy().reshape(len(table.groups), len(thresholds) + 1) for name in shown}
    palette = look.palette(dict(_STRATEGIES[name][:2] for name in shown))
    usable = ~np.isnan(table.risk) if "model" in shown else np.ones(table.height, bool)
    if "treat_positive" in shown:
        usable &= table.zone >= 0
    with _Layout(table, usable, look).drawing(("Risk threshold", "Net benefit")) as (figure, panels):
        for axes, [group] in panels:
            for name in shown:
                label, _, dashes, width = _STRATEGIES[name]
                benefit, colour = curves[name][group, 1:], palette[label]
                axes.plot(thresholds, benefit, dashes, color=colour, linewidth=width, zorder=1 + width, label=label)
            height = curves["treat_all"][group, 0]
            axes.set_ylim(-0.15 * height, 1.08 * height)
    return figure


def draw_roc(analysis: Analysis, overlay: bool = False, look: Look = PLAIN) -> Figure:
    """An overlay has one curve for each marker: that of the risk if the zones are on it, and else its own."""
    table = analysis.table
    scores = [name for name, role in zip(_SCORES, (table.roles.marker, table.roles.risk), strict=True) if role]
    if overlay:
        scores = scores[-1:] if table.history.on_risk else scores[:1]
    layout = _Layout(table, ~np.isnan(table.marker if "biomarker" in scores else table.risk), look, overlay)
    curves, areas = roc_curves(table, layout.groups), _cells(auc_table(table), "score", "auc", len(table.groups))
    cutoffs = canvas.cutoff_colours(table) if table.history.zoning else {}
    points = cutoff_points(table) if cutoffs else np.empty((len(table.groups), 0, 2))
    entries = dict(_SCORES[name] for name in scores) | cutoffs
    palette = layout.colours_of_markers(look) if overlay else look.palette(entries)
    notes = [_INTERVALS, "Dots mark the cutoffs." if overlay and cutoffs else "", _pooled_note(table, scores)]
    if overlay and table.history.on_risk:
        notes.insert(0, "Each curve is that of the marker's adjusted risk.")
    legend = layout.legend_of_markers(palette) if overlay else []
    with layout.drawing(("1 − specificity", "Sensitivity"), notes, legend) as (figure, panels):
        for axes, groups in panels:
            _unit_square(axes)
            lines = []
            for group in groups:
                for score in scores:
                    entry = layout.biomarkers[group] if overlay else _SCORES[score][0]
                    axes.plot(*_visible(curves[group][score]), color=palette[entry], linewidth=1.4, label=entry)
                    lines.append((f"AUC {areas[group][score]}", palette[entry]))
                for point, name in zip(points[group], cutoffs, strict=False):
                    entry = layout.biomarkers[group] if overlay else name
                    axes.plot(*point, "o", color=palette[entry], label=entry, zorder=4)
            _write(axes, lines)
    return figure


def draw_calibration(analysis: Analysis, overlay: bool = False, look: Look = PLAIN) -> Figure:
    table, count = analysis.table, len(analysis.table.groups)
    layout = _Layout(table, ~np.isnan(table.risk), look, overlay)
    curves = calibration_curves(table, layout.groups)
    measures = _cells(analysis.summary("calibration"), "metric", "estimate", count)
    stated = ["slope"] if overlay else list(_MEASURES)
    areas = _cells(auc_table(table, only_risk=True), "score", "auc", count)
    palette = layout.colours_of_markers(look) if overlay else look.palette({"Adjusted risk": BLUE})
    notes = [
        "Bars and parentheses are 95% intervals. On the dotted line, risk is exact.",
        _pooled_note(table, ["adjusted_risk"]),
    ]
    legend = layout.legend_of_markers(palette) if overlay else []
    with layout.drawing(("Adjusted risk", "Observed share with disease"), notes, legend) as (figure, panels):
        for axes, groups in panels:
            _unit_square(axes)
            above, below = [], []
            for group in groups:
                bins, colour = curves[group], palette[layout.biomarkers[group] if overlay else "Adjusted risk"]
                axes.vlines(bins.predicted, bins.lower, bins.upper, color=colour, linewidth=1)
                axes.plot(bins.predicted, bins.observed, color=colour, marker="o", linewidth=1)
                ink = colour if overlay else INK
                above += [(f"{_MEASURES[name]} {measures[group][name]}", ink) for name in stated]
                below.append((f"AUC {areas[group]['adjusted_risk']}", ink))
            _write(axes, above, at_top=True)
            _write(axes, below)
    return figure


class _Layout:
    """Which groups go in which panel. A group is drawn if it has cases and controls among the `usable` rows."""

    def __init__(self, table: Table, usable: Mask, look: Look, overlay: bool = False) -> None:
        groups = table.groups
        usable = usable & table.counted & ~groups.on_rows(table.uncorrectable, False)
        cases, controls = (groups.count(usable & (table.outcome == label)) for label in (CASE, CONTROL))
        sizes = np.where((cases > 0) & (controls > 0), cases + controls, 0)
        self.biomarkers = [label[0] or str(table.roles.risk) for label in groups.shown_labels]
        self.names = look.labels({name: name for name in self.biomarkers})
        members = defaultdict(list)
        for group in np.flatnonzero(sizes).tolist():
            members[groups.labels[group][1:] if overlay else group].append(group)
        panels = list(members.values())
        chosen, note = canvas.largest(np.array([sizes[own].sum() for own in panels]))
        self.panels = [panels[place] for place in chosen]
        self.groups = [group for own in self.panels for group in own]
        sites = [canvas.title(groups, group, biomarker=False) for group in range(len(groups))]
        named = [
            ", ".join(filter(None, [self.names[name], site])) for name, site in zip(self.biomarkers, sites, strict=True)
        ]
        self._titles = sites if overlay else named
        self._notes = [
            note,
            canvas.not_drawn(compress(named, (sizes == 0) & ~table.uncorrectable), "cases or controls"),
            canvas.not_drawn(compress(named, table.uncorrectable), "outcomes in a range of values"),
        ]

    def colours_of_markers(self, look: Look) -> dict[str, str]:
        many = len(self.names) > len(_OVERLAID)
        colours = sns.color_palette("husl", len(self.names)).as_hex() if many else _OVERLAID
        return look.palette(dict(zip(self.names, colours, strict=False)))

    def legend_of_markers(self, palette: Mapping[str, str]) -> list[Line2D]:
        return [Line2D([], [], color=palette[name], label=text) for name, text in self.names.items()]

    @contextmanager
    def drawing(
        self, labels: tuple[str, str], notes: Sequence[str] = (), legend: Sequence[Artist] = ()
    ) -> Iterator[tuple[Figure, list[tuple[Axes, list[int]]]]]:
        """A figure, and its panels with their groups. Without a `legend`, it lists what was drawn with a label."""
        with canvas.styled():
            figure, all_axes = canvas.panels(len(self.panels), (3.6, 3.3))
            yield figure, list(zip(all_axes, self.panels, strict=True))
            for axes, own in zip(all_axes, self.panels, strict=True):
                axes.set(title=textwrap.fill(self._titles[own[0]], 40), xlabel=labels[0], ylabel=labels[1])
            drawn = {line.get_label(): line for axes in all_axes for line in axes.get_legend_handles_labels()[0]}
            if handles := legend or list(drawn.values()):
                names, columns = [str(own.get_label()) for own in handles], min(len(handles), 2 + len(all_axes))
                figure.legend(handles, names, loc="outside upper center", ncols=columns, columnspacing=1.2)
            canvas.footnote(figure, [*notes, *self._notes])


def _unit_square(axes: Axes) -> None:
    axes.plot([0, 1], [0, 1], color=GRAY, linewidth=0.7, linestyle=":")
    axes.set(xlim=(-0.02, 1.02), ylim=(-0.02, 1.02))


def _cells(summary: pl.DataFrame, item: str, value: str, groups: int) -> list[dict[str, str]]:
    """For each group, the text of each item's value with its interval."""
    rows = tabulate(summary[item, value, "lower", "upper"]).fill_null("unknown").rows()
    each = len(rows) // max(groups, 1)
    return [dict(rows[group * each : (group + 1) * each]) for group in range(groups)]


def _write(axes: Axes, lines: Sequence[tuple[str, str]], *, at_top: bool = False) -> None:
    """Texts with their colours, in the lower right corner or the upper left one, where the curves leave room."""
    corner, side = ((0.03, 0.95), "left") if at_top else ((0.99, 0.03), "right")
    for place, (text, colour) in enumerate(lines):
        shift = (0, _LINE_HEIGHT * (-place if at_top else len(lines) - 1 - place))
        axes.annotate(
            text, corner, shift, xycoords="axes fraction", textcoords="offset points", color=colour, ha=side, size=8.5
        )


def _pooled_note(table: Table, scores: Sequence[str]) -> str:
    return _POOLED if "adjusted_risk" in scores and table.provenance.pools_models.any() else ""


def _visible(curve: Roc) -> tuple[Floats, Floats]:
    """The corners at which the curve enters each 1/500 of its length: all that can be seen."""
    alarms, hits = 1 - curve.specificity, curve.sensitivity
    steps = np.flatnonzero(np.diff(np.floor((alarms + hits) * 500)))
    seen = np.unique(np.r_[0, steps, steps + 1, len(hits) - 1])
    return alarms[seen], hits[seen]
