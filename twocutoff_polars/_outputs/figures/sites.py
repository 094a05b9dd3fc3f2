"""How sites and patients differ: cutoffs side by side, the forest plot, and cutoffs against a covariate."""

from collections.abc import Sequence

import numpy as np
import seaborn as sns
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from twocutoff_polars._frame.table import Table
from twocutoff_polars._frame.varying import Covariates, stored_lookups
from twocutoff_polars._outputs.figures import canvas
from twocutoff_polars._outputs.figures.canvas import BLUE, INK, PLAIN, RED, Look, Scale
from twocutoff_polars._runtime.arrays import Array
from twocutoff_polars._stats.covariate_cutoffs import Axis, Lookup
from twocutoff_polars._stats.meta_analysis import Pooled
from twocutoff_polars._summaries.analysis import Analysis
from twocutoff_polars._summaries.heterogeneity import MEASURES, SiteMeasures, is_pinned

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


_MOST_GROUPS = 4


def draw_lookups(table: Table, look: Look = PLAIN) -> Figure:
    groups, names, lookups, signs = table.groups, table.history.vary_with, stored_lookups(table), table.signs()
    sizes = groups.sizes * [lookup is not None for lookup in lookups]
    chosen, note = canvas.choose(sizes, canvas.titles(groups), "a table", _MOST_GROUPS)
    notes = ["Dotted lines are the cutoffs for a patient who lacks a value.", note]
    notes += ["The other columns are held at their commonest band."] * (len(names) > 1)
    markers = [str(label[0]) for label in groups.shown_labels]
    labels = look.labels({name: "Adjusted risk" if table.history.on_risk else name for name in markers})
    palette = list(look.palette({"Rule-out cutoff": RED, "Rule-in cutoff": BLUE}).items())
    with canvas.styled():
        figure, all_axes = canvas.panels(len(chosen) * len(names), (3.7, 3.0), len(names) if len(names) > 1 else None)
        panels = iter(all_axes)
        for group in chosen:
            lookup = lookups[group]
            assert lookup is not None
            columns = [values[groups.rows(group)] for values in Covariates.like(table, names, lookup.axes).values]
            slices = _slices(lookup, columns)
            cutoffs = np.vstack([*slices, lookup.plain]).ravel()
            for name, axis, pairs, values in zip(names, lookup.axes, slices, columns, strict=True):
                axes = next(panels)
                for side, (entry, colour) in enumerate(palette[:: signs[group] or 1]):
                    _draw_steps(axes, axis, pairs[:, side], values, colour, entry)
                    axes.axhline(lookup.plain[side], color=colour, linestyle=":", linewidth=0.9)
                Scale.of(cutoffs, cutoffs).apply(axes, "y", labels[markers[group]])
                axes.set(xlabel=canvas.short(name), title=canvas.title(groups, group, biomarker=False))
        figure.legend(*all_axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=2)
        canvas.footnote(figure, notes)
    return figure


def _slices(lookup: Lookup, columns: Sequence[Array]) -> list[Array]:
    """For each column, the pairs of its bands."""
    bands = (axis.band_of(values) for axis, values in zip(lookup.axes, columns, strict=True))
    commonest = [int(np.bincount(own[own >= 0], minlength=1).argmax()) for own in bands]
    return [lookup.pairs[*commonest[:place], :, *commonest[place + 1 :]] for place in range(len(columns))]


def _draw_steps(axes: Axes, axis: Axis, cutoffs: Array, values: Array, colour: str, label: str) -> None:
    if axis.levels is None:
        scale = Scale.of(values, axis.edges)
        edges = [scale.low, *axis.edges, scale.high]
    else:
        edges = list(np.arange(len(axis) + 1) - 0.5)
        axes.set_xticks(
            range(len(axis)), [canvas.short(level, 14) for level in axis.levels], rotation=45 * (len(axis) > 4)
        )
    axes.stairs(cutoffs, edges, baseline=None, color=colour, linewidth=2, label=label)
