"""How sites and patients differ: cutoffs side by side, the forest plot, and cutoffs against a covariate."""

from collections.abc import Mapping, Sequence, Sized

import numpy as np
import seaborn as sns
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from twocutoff_polars._frame.table import Table
from twocutoff_polars._frame.varying import Covariates, stored_lookups
from twocutoff_polars._outputs.figures import canvas
from twocutoff_polars._outputs.figures.canvas import BLUE, INK, PLAIN, Look, Scale
from twocutoff_polars._outputs.printing import TITLES
from twocutoff_polars._runtime.arrays import Floats, Mask
from twocutoff_polars._stats.covariate_cutoffs import Axis, Lookup
from twocutoff_polars._stats.meta_analysis import Pooled
from twocutoff_polars._summaries.analysis import Analysis
from twocutoff_polars._summaries.heterogeneity import MEASURES, SiteMeasures, is_pinned

_MOST_NAMES = 45  # with more sites than this they are ranked, and only some are named

_MOST_BIOMARKERS = 6
_MOST_GROUPS = 4  # whose look-up tables are drawn


def draw_sites(analysis: Analysis, look: Look = PLAIN) -> Figure:
    groups, history, summary = analysis.table.together.groups, analysis.table.history, analysis.summary("cutoffs")
    cutoffs, limits = summary["c_L", "c_H"].to_numpy(), analysis.cutoff_limits
    falls = summary["direction"].eq_missing("lower").to_numpy()
    drawn = np.isfinite(cutoffs).any(axis=1)
    names = np.array([str(label[0]) for label in groups.shown_labels], object)
    biomarkers = list(dict.fromkeys(names[drawn]))
    notes = [_biomarkers_note(len(biomarkers))]
    axis_labels = look.labels({name: f"Adjusted risk ({name})" if history.on_risk else name for name in biomarkers})
    palette = look.palette(canvas.cutoff_colours(analysis.table))
    members = [np.flatnonzero(drawn & (names == name)) for name in biomarkers[:_MOST_BIOMARKERS]]
    with canvas.styled():
        figure, all_axes = canvas.panels(len(members), (4.6, 1.3 + _height_of(members)))
        for axes, name, own in zip(all_axes, biomarkers, members, strict=False):
            if len(own) > _MOST_NAMES:
                own = own[np.argsort(np.nan_to_num(cutoffs[own], posinf=0, neginf=0).sum(axis=1), kind="stable")]
                notes.append(f"All {len(own):,} groups are drawn, ranked by their cutoffs; only some are named.")
            scale = Scale.of(cutoffs[own].ravel(), [*cutoffs[own].ravel(), *_typical(limits[own])])
            _draw_cutoffs(axes, cutoffs[own], limits[own], falls[own], scale, list(palette.values()))
            scale.apply(axes, "x", axis_labels[name])
            sites = [_site_name(groups.shown_labels[group][1:]) or "All" for group in own]
            _label_rows(axes, _named_rows(sites), len(own))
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


def draw_forest(table: Table, metric: str, look: Look = PLAIN) -> Figure:
    measures, measure = SiteMeasures.of(table, 0.95), MEASURES.index(metric)
    estimates, limits, groups = measures.estimates(measure), measures.limits[..., measure], measures.table.groups
    sites = [_site_name(label[1 : 1 + len(measures.table.roles.by)]) for label in groups.shown_labels]
    lacking = (canvas.title(groups, group) for own in measures.members for group in own if np.isnan(estimates[group]))
    drawn = [own for members in measures.members if (own := [g for g in members if not np.isnan(estimates[g])])]
    pinned = is_pinned(table) and metric != "auc"
    colour, of_pooled = look.palette({"Sites": BLUE, "Pooled": INK}).values()
    names = look.labels({str(label[0]): str(label[0]) for label in groups.shown_labels})

    notes = ["Lines are 95% confidence intervals.", canvas.not_drawn(lacking, "this figure")]
    notes += ["Each site set its own cutoffs, so these figures are apparent, and are not pooled."] * pinned
    notes += ["Only the test rows count."] * table.ours("split")
    notes.append(_biomarkers_note(len(drawn)))
    with canvas.styled():
        height = 1.6 + _height_of(drawn)
        figure, all_axes = canvas.panels(min(len(drawn), _MOST_BIOMARKERS), (4.6, height))
        for axes, own in zip(all_axes, drawn, strict=False):
            if len(own) > _MOST_NAMES:
                own.sort(key=estimates.__getitem__)
                notes.append(f"All {len(own):,} sites are drawn, ranked; only some are named.")
            _draw_estimates(axes, estimates[own], limits[:, own], colour)
            ticks = _named_rows([sites[group] for group in own])
            step = max(1, len(own) / _MOST_NAMES)
            if not pinned:
                ticks |= _draw_pooled(
                    axes, measures.pooled(own, measure, 0.95), max(ticks) + 1.5 * step, step, of_pooled
                )
            _label_rows(axes, ticks, len(own))
            unit = ", %" if metric == "pct_indeterminate" else ""
            axes.set(ylim=(max(ticks) + step, -step), xlabel=TITLES[metric] + unit)
            axes.set_title(names[str(groups.shown_labels[own[0]][0])])
        canvas.footnote(figure, notes)
    return figure


def draw_lookups(table: Table, look: Look = PLAIN) -> Figure:
    groups, names, lookups, signs = table.groups, table.history.vary_with, stored_lookups(table), table.signs()
    sizes = groups.sizes * [lookup is not None for lookup in lookups]
    chosen, note = canvas.choose(sizes, canvas.titles(groups), "a table", _MOST_GROUPS)
    notes = ["Dotted lines are the cutoffs for a patient who lacks a value.", note]
    notes += ["The other columns are held at their commonest band."] * (len(names) > 1)
    markers = [str(label[0]) for label in groups.shown_labels]
    labels = look.labels({name: "Adjusted risk" if table.history.on_risk else name for name in markers})
    palette = list(look.palette(canvas.CUTOFF_COLOURS).items())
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


def _biomarkers_note(count: int) -> str:
    return f"The first {_MOST_BIOMARKERS} of {count} biomarkers." if count > _MOST_BIOMARKERS else ""


def _height_of(panels: Sequence[Sized]) -> float:
    """The inches that the names of the fullest panel's sites take."""
    return 0.14 * min(max(map(len, panels), default=0), _MOST_NAMES)


def _site_name(label: Sequence[str | None]) -> str:
    return canvas.short(canvas.site_name(label), 28)


def _named_rows(names: Sequence[str]) -> dict[float, str]:
    """The names to show, by height: all of them, or evenly spaced ones."""
    heights = np.linspace(0, len(names) - 1, min(len(names), _MOST_NAMES)).round().astype(int)
    return {height: names[height] for height in heights.tolist()}


def _label_rows(axes: Axes, names: Mapping[float, str], sites: int) -> None:
    axes.set_yticks(list(names), list(names.values()), size=10 if sites < 20 else 8)


def _typical(limits: Floats) -> Floats:
    """The range of most finite limits, so that one very wide interval does not squeeze the rest."""
    finite = limits[np.isfinite(limits)]
    return np.quantile(finite, [0.02, 0.98], method="nearest") if len(finite) else finite


def _draw_cutoffs(axes: Axes, cutoffs: Floats, limits: Floats, falls: Mask, scale: Scale, colours: list[str]) -> None:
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


def _draw_estimates(axes: Axes, estimates: Floats, limits: Floats, colour: str) -> None:
    heights, crowded = np.arange(len(estimates)), len(estimates) > _MOST_NAMES
    axes.hlines(heights, limits[0], limits[1], color=colour, linewidth=0.4 if crowded else 1.2)
    axes.plot(estimates, heights, "s", color=colour, markersize=1.5 if crowded else 4)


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


def _slices(lookup: Lookup, columns: Sequence[Floats]) -> list[Floats]:
    """For each column, the pairs of its bands, with the other columns at their commonest band."""
    bands = (axis.band_of(values) for axis, values in zip(lookup.axes, columns, strict=True))
    commonest = [int(np.bincount(own[own >= 0], minlength=1).argmax()) for own in bands]
    return [np.moveaxis(lookup.pairs, place, -2)[tuple(np.delete(commonest, place))] for place in range(len(columns))]


def _draw_steps(axes: Axes, axis: Axis, cutoffs: Floats, values: Floats, colour: str, label: str) -> None:
    if axis.levels is None:
        scale = Scale.of(values, axis.edges)
        edges = [scale.low, *axis.edges, scale.high]
    else:
        edges = list(np.arange(len(axis) + 1) - 0.5)
        axes.set_xticks(
            range(len(axis)), [canvas.short(level, 14) for level in axis.levels], rotation=45 * (len(axis) > 4)
        )
    axes.stairs(cutoffs, edges, baseline=None, color=colour, linewidth=2, label=label)
