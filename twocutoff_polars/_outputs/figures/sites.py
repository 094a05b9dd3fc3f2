"""The groups' cutoffs side by side."""

import numpy as np
import seaborn as sns
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from twocutoff_polars._outputs.figures import canvas
from twocutoff_polars._outputs.figures.canvas import PLAIN, Look, Scale
from twocutoff_polars._runtime.arrays import Array
from twocutoff_polars._summaries.analysis import Analysis

_MOST_NAMES = 45  # with more sites than this they are ranked, and only some are named


def draw_sites(analysis: Analysis, look: Look = PLAIN) -> Figure:
    groups, history, summary = analysis.table.together.groups, analysis.table.history, analysis.summary("cutoffs")
    cutoffs, limits = summary["c_L", "c_H"].to_numpy(), analysis.cutoff_limits
    falls = summary["direction"].eq_missing("lower").to_numpy()
    drawn = np.isfinite(cutoffs).any(axis=1)
    names = np.array([str(label[0]) for label in groups.shown_labels], object)
    biomarkers = list(dict.fromkeys(names[drawn]))
    notes = [f"The first 6 of {len(biomarkers)} biomarkers." if len(biomarkers) > 6 else ""]
    axis_labels = look.labels({name: f"Adjusted risk ({name})" if history.on_risk else name for name in biomarkers})
    palette = look.palette(canvas.cutoff_colours(analysis.table))
    members = [np.flatnonzero(drawn & (names == name)) for name in biomarkers[:6]]
    most = max(map(len, members), default=0)
    with canvas.styled():
        figure, all_axes = canvas.panels(len(members), (4.6, 1.3 + 0.14 * min(most, _MOST_NAMES)))
        for axes, name, own in zip(all_axes, biomarkers, members, strict=False):
            if len(own) > _MOST_NAMES:
                own = own[np.argsort(np.nan_to_num(cutoffs[own], posinf=0, neginf=0).sum(axis=1), kind="stable")]
                notes.append(f"All {len(own):,} groups are drawn, ranked by their cutoffs; only some are named.")
            scale = Scale.of(cutoffs[own].ravel(), [*cutoffs[own].ravel(), *_typical(limits[own])])
            _panel(axes, cutoffs[own], limits[own], falls[own], scale, list(palette.values()))
            scale.apply(axes, "x", axis_labels[name])
            ticks = np.unique(np.linspace(0, len(own) - 1, min(len(own), _MOST_NAMES)).round().astype(int))
            labels = [canvas.short(canvas.site_name(groups.shown_labels[own[i]][1:]) or "All", 28) for i in ticks]
            axes.set_yticks(ticks, labels, size=10 if len(own) < 20 else 8)
        dots = [Line2D([], [], marker="o", linestyle="", color=colour) for colour in palette.values()]
        figure.legend(dots, list(palette), loc="outside upper center", ncols=2)
        if not np.isnan(limits).all():
            notes.append("Lines are confidence intervals; one that reaches the edge may go on beyond it.")
        elif history.zoning and history.zoning.rule.bootstrapped and not history.zoning.cross_validation:
            notes.append("Intervals for these cutoffs need a bootstrap, which was not run.")
        notes.append(
            canvas.not_drawn((canvas.title(groups, group) for group in np.flatnonzero(~drawn).tolist()), "cutoffs")
        )
        canvas.footnote(figure, notes)
    return figure


def _typical(limits: Array) -> Array:
    """The range of most finite limits, so that one very wide interval does not squeeze the rest."""
    finite = limits[np.isfinite(limits)]
    return np.quantile(finite, [0.02, 0.98], method="nearest") if len(finite) else finite


def _panel(axes: Axes, cutoffs: Array, limits: Array, falls: Array, scale: Scale, colours: list[str]) -> None:
    """`colours` are those of the rule-out and the rule-in cutoff, or that of the only one."""
    place, crowded = np.arange(len(cutoffs)), len(cutoffs) > _MOST_NAMES
    axes.hlines(place, *np.clip(cutoffs, scale.low, scale.high).T, color="#e2e2e2", linewidth=1.5 if crowded else 7)
    for side in range(len(colours)):
        own = np.where(falls == side, colours[0], colours[-1])
        height = place + (0 if crowded or len(colours) == 1 else 0.16 * side - 0.08)
        left, right = np.clip(limits[:, side], scale.low, scale.high).T
        axes.hlines(
            height, left, right, colors=own.tolist(), linewidth=0.5 if crowded else 1.3, alpha=0.6 if crowded else 1
        )
        palette = {colour: colour for colour in colours}
        style = {"s": 7 if crowded else 34, "linewidth": 0, "zorder": 3, "legend": False}
        sns.scatterplot(x=cutoffs[:, side], y=height, hue=own, palette=palette, ax=axes, **style)
    margin = max(0.6, 0.01 * len(cutoffs))
    axes.set_ylim(len(cutoffs) - 1 + margin, -margin)
