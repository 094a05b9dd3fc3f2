"""Decision, ROC and calibration curves, with a panel for each group."""

from collections.abc import Callable

import numpy as np
import seaborn as sns
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from twocutoff_polars._frame.table import Table
from twocutoff_polars._numeric.backend import Array
from twocutoff_polars._numeric.metrics import cell_of, net_benefit, wilson
from twocutoff_polars._numeric.roc import auc_of
from twocutoff_polars._numeric.sample import CASE, CONTROL
from twocutoff_polars._outputs import canvas
from twocutoff_polars._outputs.canvas import BLUE, GRAY, GREEN, INK, RED
from twocutoff_polars._summaries.common import known
from twocutoff_polars._summaries.curves import scores_of


def _by_group(
    table: Table, values: Array, labels: tuple[str, str], draw: Callable[[Axes, int, Array], None], note: str = ""
) -> Figure:
    """Call `draw(axes, group, rows)` for each group that has cases and controls among its rows with `values`."""
    groups, usable = table.groups, known(values, table)
    cases, controls = (groups.count(usable & (table.outcome == label)) for label in (CASE, CONTROL))
    chosen, left_out = canvas.largest((cases + controls) * (cases > 0) * (controls > 0))
    with canvas.styled():
        figure, all_axes = canvas.panels(len(chosen), (3.6, 3.3))
        for axes, group in zip(all_axes, chosen, strict=True):
            draw(axes, group, groups.row_numbers(group, usable))
            axes.set(title=canvas.title(groups, group), xlabel=labels[0], ylabel=labels[1])
        handles, names = all_axes[0].get_legend_handles_labels()
        if handles:
            figure.legend(
                handles, names, loc="outside upper center", ncols=min(len(names), 2 + len(chosen)), columnspacing=1.2
            )
        canvas.footnote(figure, [note, left_out])
    return figure


def _line(axes: Axes, x: Array, y: Array, **style: object) -> None:
    sns.lineplot(x=x, y=y, ax=axes, estimator=None, sort=False, legend=False, **style)


def draw_dca(table: Table, thresholds: Array) -> Figure:
    def draw(axes: Axes, _: int, rows: Array) -> None:
        risk, is_case = table.risk[rows], table.outcome[rows] == CASE
        model, everyone = net_benefit(risk[is_case], risk[~is_case], thresholds)
        _line(axes, thresholds, model, color=BLUE, linewidth=2, label="Model", zorder=3)
        axes.plot(thresholds, everyone, color=GREEN, linestyle="--", label="Treat all")
        axes.plot(thresholds, np.zeros(len(thresholds)), color=RED, linestyle=":", label="Treat none")
        axes.set_ylim(-0.15 * is_case.mean(), 1.08 * is_case.mean())

    return _by_group(table, table.risk, ("Risk threshold", "Net benefit"), draw)


def draw_roc(table: Table) -> Figure:
    from sklearn.metrics import roc_curve

    scores = scores_of(table)
    styles = {"biomarker": ("Biomarker", INK), "adjusted_risk": ("Adjusted risk", GREEN)}
    zoned = table.roles.method is not None and table.has("zone")
    cell = cell_of(table.zone, table.outcome) if zoned else None

    def draw(axes: Axes, group: int, rows: Array) -> None:
        axes.plot([0, 1], [0, 1], color=GRAY, linewidth=0.7, linestyle=":")
        for place, (name, (values, signs)) in enumerate(scores.items()):
            own = rows[~np.isnan(values[rows])]
            if len(own):
                score, is_case = signs[group] * values[own], table.outcome[own] == CASE
                alarms, hits, _ = roc_curve(is_case, score)
                # The corners at which the curve enters each 1/500 of its length: all that can be seen.
                steps = np.flatnonzero(np.diff(((alarms + hits) * 500).astype(int)))
                seen = np.unique(np.r_[0, steps, steps + 1, len(hits) - 1])
                label, colour = styles[name]
                _line(axes, alarms[seen], hits[seen], color=colour, linewidth=1.4, label=label)
                area = auc_of(score[is_case], score[~is_case]).value
                axes.text(0.98, 0.04 + 0.08 * (len(scores) - 1 - place), f"AUC {area:.3f}", color=colour, ha="right")
        if cell is not None:
            negative, gray, positive = counts = np.bincount(cell[rows], minlength=7)[:6].reshape(3, 2)
            if counts.sum(axis=0).all():
                for called, colour, label in (
                    (gray + positive, RED, "Rule-out cutoff"),
                    (positive, BLUE, "Rule-in cutoff"),
                ):
                    axes.plot(*called / (negative + gray + positive), "o", color=colour, label=label, zorder=4)
        axes.set(xlim=(-0.02, 1.02), ylim=(-0.02, 1.02))

    first = next(iter(scores.values()), (table.marker,))[0]
    return _by_group(table, first, ("1 − specificity", "Sensitivity"), draw)


def draw_calibration(table: Table) -> Figure:
    def draw(axes: Axes, _: int, rows: Array) -> None:
        risk, is_case = table.risk[rows], table.outcome[rows] == CASE
        edges = np.quantile(risk, np.linspace(0, 1, min(10, max(2, len(rows) // 20)) + 1)[1:-1])
        bins = np.searchsorted(edges, risk)
        n = np.bincount(bins)
        predicted, observed = (np.bincount(bins, values)[n > 0] / n[n > 0] for values in (risk, is_case))
        axes.plot([0, 1], [0, 1], color=GRAY, linewidth=0.7, linestyle=":")
        axes.vlines(predicted, *wilson(observed, n[n > 0], 0.95), color=BLUE, linewidth=1)
        _line(axes, predicted, observed, color=BLUE, marker="o", linewidth=1)
        axes.set(xlim=(-0.02, 1.02), ylim=(-0.02, 1.02))

    note = "Bars are 95% intervals. On the dotted line, risk is exact."
    return _by_group(table, table.risk, ("Adjusted risk", "Observed share with disease"), draw, note)
