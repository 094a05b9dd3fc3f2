"""The forest plot of one metric."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from twocutoff_polars._frame.table import Table
from twocutoff_polars._outputs.figures import canvas
from twocutoff_polars._outputs.figures.canvas import BLUE, INK
from twocutoff_polars._stats.random_effects import Pooled
from twocutoff_polars._summaries.heterogeneity import MEASURES, SiteMeasures, is_pinned

_MOST_NAMES = 45  # with more sites than this they are ranked, and only some are named
_MOST_BIOMARKERS = 6
_TITLES = {
    "rule_out_sensitivity": "Rule-out sensitivity",
    "rule_in_specificity": "Rule-in specificity",
    "pct_indeterminate": "In the gray zone, %",
    **{name: name.upper() for name in ("ppv", "npv", "auc")},
}


def draw_forest(table: Table, metric: str, colour: str = BLUE) -> Figure:
    measures, measure = SiteMeasures.of(table, 0.95), MEASURES.index(metric)
    estimates, limits, groups = measures.estimates(measure), measures.limits[..., measure], measures.table.groups
    drawn = [own for members in measures.members if (own := [g for g in members if not np.isnan(estimates[g])])]
    pinned = is_pinned(measures.table.roles, table.history) and metric != "auc"
    notes = ["Lines are 95% confidence intervals."]
    notes += ["Each site set its own cutoffs, so these figures are apparent, and are not pooled."] if pinned else []
    notes += ["Only the test rows count."] if table.ours("split") else []
    if lacking := sum(map(len, measures.members)) - sum(map(len, drawn)):
        notes.append(f"{lacking:,} group(s) have no such figure, and are left out.")
    if len(drawn) > _MOST_BIOMARKERS:
        notes.append(f"The first {_MOST_BIOMARKERS} of {len(drawn)} biomarkers.")
    drawn = drawn[:_MOST_BIOMARKERS]
    with canvas.styled():
        height = 1.6 + 0.14 * min(max(map(len, drawn), default=0), _MOST_NAMES)
        figure, all_axes = canvas.panels(len(drawn), (4.6, height))
        for axes, own in zip(all_axes, drawn, strict=True):
            if crowded := len(own) > _MOST_NAMES:
                own.sort(key=estimates.__getitem__)
                notes.append(f"All {len(own):,} sites are drawn, ranked; only some are named.")
            axes.hlines(range(len(own)), *limits[:, own], color=colour, linewidth=0.4 if crowded else 1.2)
            axes.plot(estimates[own], range(len(own)), "s", color=colour, markersize=1.5 if crowded else 4)
            named = np.unique(np.linspace(0, len(own) - 1, min(len(own), _MOST_NAMES)).round().astype(int)).tolist()
            ticks = {
                float(place): canvas.site_name(groups.shown_labels[own[place]][1 : 1 + len(measures.table.roles.by)])
                for place in named
            }
            step = max(1, len(own) / _MOST_NAMES)
            if not pinned:
                ticks |= _draw_pooled(axes, measures.pooled(own, measure, 0.95), len(own) - 1 + 1.5 * step, step)
            axes.set_yticks(
                list(ticks), [canvas.short(name, 28) for name in ticks.values()], size=10 if len(own) < 20 else 8
            )
            axes.set(ylim=(max(ticks) + step, -step), xlabel=_TITLES.get(metric, metric.capitalize()))
            axes.set_title(canvas.short(str(groups.shown_labels[own[0]][0])))
        canvas.footnote(figure, notes)
    return figure


def _draw_pooled(axes: Axes, pooled: Pooled, height: float, step: float) -> dict[float, str]:
    """A diamond for the typical site and a bar for a new one. Gives their names, by height."""
    if np.isnan(pooled.estimate):
        return {}
    axes.axvline(pooled.estimate, color=INK, linestyle=":", linewidth=0.8)
    corners = [pooled.lower, pooled.estimate, pooled.upper, pooled.estimate]
    axes.fill(corners, height + 0.4 * step * np.array([0, 1, 0, -1]), color=INK)
    if np.isnan(pooled.prediction_lower):
        return {height: "Typical site"}
    axes.hlines(height + step, pooled.prediction_lower, pooled.prediction_upper, color=INK, linewidth=3)
    return {height: "Typical site", height + step: "A new site"}
