"""Cutoffs against each column that they vary with."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from twocutoff_polars._frame.table import Table
from twocutoff_polars._frame.varying import Covariates, stored_lookups
from twocutoff_polars._outputs.figures import canvas
from twocutoff_polars._outputs.figures.canvas import BLUE, PLAIN, RED, Look, Scale
from twocutoff_polars._runtime.arrays import Array
from twocutoff_polars._stats.varying.lookup import Axis, Lookup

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
