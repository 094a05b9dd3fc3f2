"""Decision, ROC and calibration curves, with a panel for each group."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import seaborn as sns
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from twocutoff_polars._frame.table import Table
from twocutoff_polars._outputs.figures import canvas
from twocutoff_polars._outputs.figures.canvas import BLUE, GRAY, GREEN, INK, RED
from twocutoff_polars._runtime.arrays import Array
from twocutoff_polars._stats.sample import CASE, CONTROL
from twocutoff_polars._summaries.analysis import Analysis
from twocutoff_polars._summaries.curves import THRESHOLDS, Roc, calibration_curves, cutoff_points, dca_table, roc_curves

_ROC_STYLES = {"biomarker": ("Biomarker", INK), "adjusted_risk": ("Adjusted risk", GREEN)}


@contextmanager
def _panels(
    table: Table, values: Array, labels: tuple[str, str], note: str = ""
) -> Iterator[tuple[Figure, list[Axes], list[int]]]:
    """A figure, its panels and their groups: the largest of those that have cases and controls with `values`."""
    usable = ~np.isnan(values) & table.counted & ~table.groups.on_rows(table.uncorrectable, False)
    cases, controls = (table.groups.count(usable & (table.outcome == label)) for label in (CASE, CONTROL))
    chosen, left_out = canvas.largest(np.where((cases > 0) & (controls > 0), cases + controls, 0))
    with canvas.styled():
        figure, all_axes = canvas.panels(len(chosen), (3.6, 3.3))
        yield figure, all_axes, chosen
        for axes, group in zip(all_axes, chosen, strict=True):
            axes.set(title=canvas.title(table.groups, group), xlabel=labels[0], ylabel=labels[1])
        handles, names = all_axes[0].get_legend_handles_labels()
        if handles:
            columns = min(len(names), 2 + len(chosen))
            figure.legend(handles, names, loc="outside upper center", ncols=columns, columnspacing=1.2)
        canvas.footnote(figure, [note, left_out])


def _line(axes: Axes, x: Array, y: Array, **style: object) -> None:
    sns.lineplot(x=x, y=y, ax=axes, estimator=None, sort=False, legend=False, **style)


def _unit_square(axes: Axes) -> None:
    axes.plot([0, 1], [0, 1], color=GRAY, linewidth=0.7, linestyle=":")
    axes.set(xlim=(-0.02, 1.02), ylim=(-0.02, 1.02))


def draw_dca(analysis: Analysis, thresholds: Sequence[float] = THRESHOLDS, prevalence: float | None = None) -> Figure:
    table = analysis.table
    # At a threshold of zero, the net benefit of treating everyone is the prevalence, which sets the panel's height.
    summary = dca_table(table, [0, *thresholds], prevalence)["model", "treat_all", "treat_none"]
    curves = summary.to_numpy().reshape(len(table.groups), len(thresholds) + 1, 3)
    with _panels(table, table.risk, ("Risk threshold", "Net benefit")) as (figure, all_axes, chosen):
        for axes, curve in zip(all_axes, curves[chosen], strict=True):
            prevalence, (model, everyone, nobody) = curve[0, 1], curve[1:].T
            _line(axes, np.array(thresholds), model, color=BLUE, linewidth=2, label="Model", zorder=3)
            axes.plot(thresholds, everyone, color=GREEN, linestyle="--", label="Treat all")
            axes.plot(thresholds, nobody, color=RED, linestyle=":", label="Treat none")
            axes.set_ylim(-0.15 * prevalence, 1.08 * prevalence)
    return figure


def draw_roc(analysis: Analysis) -> Figure:
    table = analysis.table
    values = table.marker if table.roles.marker else table.risk
    with _panels(table, values, ("1 − specificity", "Sensitivity")) as (figure, all_axes, chosen):
        for axes, curves in zip(all_axes, roc_curves(table, chosen), strict=True):
            _unit_square(axes)
            for place, (name, curve) in enumerate(curves.items()):
                label, colour = _ROC_STYLES[name]
                _line(axes, *_visible(curve), color=colour, linewidth=1.4, label=label)
                height = 0.04 + 0.08 * (len(curves) - 1 - place)
                axes.text(0.98, height, f"AUC {curve.area:.3f}", color=colour, ha="right")
        if table.history.zoning:
            for axes, points in zip(all_axes, cutoff_points(table)[chosen], strict=True):
                for point, colour, label in zip(
                    points, (RED, BLUE), ("Rule-out cutoff", "Rule-in cutoff"), strict=True
                ):
                    axes.plot(*point, "o", color=colour, label=label, zorder=4)
    return figure


def _visible(curve: Roc) -> tuple[Array, Array]:
    """The corners at which the curve enters each 1/500 of its length: all that can be seen."""
    steps = np.flatnonzero(np.diff(((curve.alarms + curve.hits) * 500).astype(int)))
    seen = np.unique(np.r_[0, steps, steps + 1, len(curve.hits) - 1])
    return curve.alarms[seen], curve.hits[seen]


def draw_calibration(analysis: Analysis) -> Figure:
    table, labels = analysis.table, ("Adjusted risk", "Observed share with disease")
    note = "Bars are 95% intervals. On the dotted line, risk is exact."
    with _panels(table, table.risk, labels, note) as (figure, all_axes, chosen):
        for axes, bins in zip(all_axes, calibration_curves(table, chosen), strict=True):
            _unit_square(axes)
            axes.vlines(bins.predicted, bins.lower, bins.upper, color=BLUE, linewidth=1)
            _line(axes, bins.predicted, bins.observed, color=BLUE, marker="o", linewidth=1)
    return figure
