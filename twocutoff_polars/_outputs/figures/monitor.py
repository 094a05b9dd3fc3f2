"""The table of `monitor` over time, with a panel for each metric. Matplotlib is imported on first use."""

from typing import TYPE_CHECKING

import numpy as np
import polars as pl
lazy from matplotlib.lines import Line2D
lazy from matplotlib.ticker import PercentFormatter

from twocutoff_polars._errors import OptionError, check_keywords
from twocutoff_polars._frame.columns import find_column
from twocutoff_polars._frame.groups import Groups
from twocutoff_polars._frame.lazy import FrameLike, collected
from twocutoff_polars._frame.roles import Column
from twocutoff_polars._outputs.figures.plots import Colors
from twocutoff_polars._outputs.printing import TITLES
from twocutoff_polars._runtime.arrays import Floats
from twocutoff_polars._summaries.monitor import METRICS
lazy from twocutoff_polars._outputs.figures import canvas

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_COLUMNS = ("metric", "n", "estimate", "lower", "upper", "flags")
_ALARMS = {"marker_shift": "o", "poor_fit": "s"}  # and the outline that each draws around its point
_COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00")  # Okabe and Ito's; one for each line
_MOST_TICKS = 12


@check_keywords
def plot_monitor(summary: FrameLike, *, along: Column | None = None, colors: Colors | None = None) -> Figure:
    """The bias, the prevalence and what the cutoffs deliver, with their intervals. Alarms are outlined.

    Args:
        summary: The result of `monitor`.
        along: The key on the horizontal axis, in its sorted order. By default the last, such as the month.
        colors: A list in the legend's order, or a mapping from its entries.

    Returns:
        A Matplotlib figure with a panel for each metric, and a line for each of the six largest groups of other keys.

    Examples:
        >>> zones = tc.cutoffs_empirical(tc.datasets.registry(1, 1000), "ptau217", "amyloid")
        >>> watched = tc.monitor(zones.with_columns(quarter=pl.col("id") % 4), tc.baseline(zones), by="quarter")
        >>> tc.plot_monitor(watched).savefig("monitor.png")
    """
    table = collected(summary)
    if not {"biomarker", *_COLUMNS} <= set(table.columns):
        raise OptionError("plot_monitor draws the result of monitor(), with all of its columns.")
    keys = table[table.columns[table.columns.index("biomarker") : table.columns.index("metric")]]
    if table[[*keys.columns, "metric"]].is_duplicated().any():
        raise OptionError("The table has several results for one group. Add a key that tells them apart.")
    return _draw(table, keys, keys.columns[-1] if along is None else find_column("along", along, keys), colors)


def _draw(table: pl.DataFrame, keys: pl.DataFrame, along: str, colors: Colors | None) -> Figure:
    times = Groups({along: keys[along]}, table.height)
    lines = Groups({key.name: key for key in keys if key.name != along} or {"biomarker": "All rows"}, table.height)
    names = [canvas.site_name(label) for label in lines.labels]
    known = table["estimate"].is_not_null().to_numpy()
    sizes = lines.sum(table["n"].to_numpy() * known).astype(np.int64)
    chosen, note = canvas.choose(sizes, names, "results or a baseline", len(_COLOURS))
    palette = canvas.Look(colors=colors).palette(dict(zip((names[line] for line in chosen), _COLOURS, strict=False)))
    of_metrics = {metric: (table["metric"] == metric).to_numpy() for metric in METRICS}
    drawn = [metric for metric, rows in of_metrics.items() if (rows & known & np.isin(lines.ids, chosen)).any()]
    with canvas.styled():
        figure, all_axes = canvas.panels(len(drawn), (4.6, 2.9))
        for metric, axes in zip(drawn, all_axes, strict=True):
            for place, line in enumerate(chosen):
                rows = lines.row_numbers(line, of_metrics[metric])
                rows = rows[times.ids[rows].argsort()]
                dodge = 0.4 * (place - (len(chosen) - 1) / 2) / len(chosen)
                _draw_line(axes, times.ids[rows] + dodge, table[rows], palette[names[line]])
            _label(axes, metric, along, [canvas.short(canvas.site_name(label), 16) for label in times.labels])
        handles = [Line2D([], [], color=own, marker=".", label=canvas.short(name)) for name, own in palette.items()]
        handles += [_outline(all_axes[0], np.empty(0), np.empty(0), flag) for flag in _ALARMS]
        figure.legend(handles=handles, loc="outside upper center", ncols=4)
        canvas.footnote(figure, [note])
    return figure


def _draw_line(axes: Axes, places: Floats, rows: pl.DataFrame, colour: str) -> None:
    estimate, lower, upper = rows["estimate", "lower", "upper"].cast(pl.Float64).to_numpy().T
    axes.plot(places, estimate, color=colour, marker=".", linewidth=1)
    for flag in _ALARMS:
        raised = rows["flags"].cast(pl.String).fill_null("").str.contains(flag).to_numpy()
        _outline(axes, places[raised], estimate[raised], flag)
    # An open interval runs as far as the highest limit that there is.
    highest = np.max([estimate, upper], where=np.isfinite([estimate, upper]), initial=0)
    axes.vlines(places, lower, np.where(np.isinf(upper), max(float(highest), 1), upper), color=colour, linewidth=1)


def _outline(axes: Axes, places: Floats, values: Floats, flag: str) -> Line2D:
    return axes.plot(places, values, _ALARMS[flag], color="black", fillstyle="none", markersize=9, label=flag)[0]


def _label(axes: Axes, metric: str, along: str, times: list[str]) -> None:
    ticks = range(0, len(times), -(-len(times) // _MOST_TICKS))
    crowded = sum(len(times[tick]) + 2 for tick in ticks) > 40
    axes.set_xticks(ticks, [times[tick] for tick in ticks], rotation=45 * crowded, ha="right" if crowded else "center")
    axes.set(title=TITLES[metric], xlabel=along, xlim=(-0.5, len(times) - 0.5))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    if metric == "bias":
        axes.axhline(0, color="gray", linewidth=0.8, zorder=0)
