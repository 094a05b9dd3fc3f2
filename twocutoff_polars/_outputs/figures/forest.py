"""The forest plot of one metric."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from twocutoff_polars._frame.table import Table
from twocutoff_polars._outputs.figures import canvas
from twocutoff_polars._outputs.figures.canvas import BLUE, INK, PLAIN, Look
from twocutoff_polars._runtime.arrays import Array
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


def draw_forest(table: Table, metric: str, look: Look = PLAIN) -> Figure:
    measures, measure = SiteMeasures.of(table, 0.95), MEASURES.index(metric)
    estimates, limits, groups = measures.estimates(measure), measures.limits[..., measure], measures.table.groups
    sites = [
        canvas.short(canvas.site_name(label[1 : 1 + len(measures.table.roles.by)]), 28) for label in groups.shown_labels
    ]
    lacking = (canvas.title(groups, group) for own in measures.members for group in own if np.isnan(estimates[group]))
    drawn = [own for members in measures.members if (own := [g for g in members if not np.isnan(estimates[g])])]
    pinned = is_pinned(table) and metric != "auc"
    colour, of_pooled = look.palette({"Sites": BLUE, "Pooled": INK}).values()
    names = look.labels({str(label[0]): str(label[0]) for label in groups.shown_labels})

    notes = ["Lines are 95% confidence intervals.", canvas.not_drawn(lacking, "this figure")]
    notes += ["Each site set its own cutoffs, so these figures are apparent, and are not pooled."] * pinned
    notes += ["Only the test rows count."] * table.ours("split")
    notes += [f"The first {_MOST_BIOMARKERS} of {len(drawn)} biomarkers."] * (len(drawn) > _MOST_BIOMARKERS)
    with canvas.styled():
        height = 1.6 + 0.14 * min(max(map(len, drawn), default=0), _MOST_NAMES)
        figure, all_axes = canvas.panels(min(len(drawn), _MOST_BIOMARKERS), (4.6, height))
        for axes, own in zip(all_axes, drawn, strict=False):
            if len(own) > _MOST_NAMES:
                own.sort(key=estimates.__getitem__)
                notes.append(f"All {len(own):,} sites are drawn, ranked; only some are named.")
            ticks = _draw_sites(axes, estimates[own], limits[:, own], [sites[group] for group in own], colour)
            step = max(1, len(own) / _MOST_NAMES)
            if not pinned:
                ticks |= _draw_pooled(
                    axes, measures.pooled(own, measure, 0.95), max(ticks) + 1.5 * step, step, of_pooled
                )
            axes.set_yticks(list(ticks), list(ticks.values()), size=10 if len(own) < 20 else 8)
            axes.set(ylim=(max(ticks) + step, -step), xlabel=_TITLES.get(metric, metric.capitalize()))
            axes.set_title(names[str(groups.shown_labels[own[0]][0])])
        canvas.footnote(figure, notes)
    return figure


def _draw_sites(axes: Axes, estimates: Array, limits: Array, names: Sequence[str], colour: str) -> dict[float, str]:
    """Gives the names to show, by height."""
    heights, crowded = np.arange(len(names)), len(names) > _MOST_NAMES
    axes.hlines(heights, limits[0], limits[1], color=colour, linewidth=0.4 if crowded else 1.2)
    axes.plot(estimates, heights, "s", color=colour, markersize=1.5 if crowded else 4)
    named = np.linspace(0, len(names) - 1, min(len(names), _MOST_NAMES)).round().astype(int)
    return {height: names[height] for height in named.tolist()}


def _draw_pooled(axes: Axes, pooled: Pooled, height: float, step: float, colour: str) -> dict[float, str]:
    """A diamond for the typical site and a bar for a new one. Gives their names, by height."""
    if np.isnan(pooled.estimate):
        return {}
    axes.axvline(pooled.estimate, color=colour, linestyle=":", linewidth=0.8)
    corners = [pooled.lower, pooled.estimate, pooled.upper, pooled.estimate]
    axes.fill(corners, height + 0.4 * step * np.array([0, 1, 0, -1]), color=colour)
    if np.isnan(pooled.prediction_lower):
        return {height: "Typical site"}
    axes.hlines(height + step, pooled.prediction_lower, pooled.prediction_upper, color=colour, linewidth=3)
    return {height: "Typical site", height + step: "A new site"}
