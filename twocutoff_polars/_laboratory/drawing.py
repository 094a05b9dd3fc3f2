"""The table of `robustness` as curves, with a panel for each group."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import polars as pl
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, MaxNLocator

from twocutoff_polars._errors import OptionError
from twocutoff_polars._frame.groups import Groups
from twocutoff_polars._outputs.figures import canvas
from twocutoff_polars._outputs.figures.canvas import INK, ZONE_COLOURS, Look
from twocutoff_polars._rules.base import percent

_CURVES = {  # in the order of the zones whose colours they take
    "rule_out_sensitivity": "Rule-out sensitivity",
    "pct_reclassified": "Reclassified",
    "rule_in_specificity": "Rule-in specificity",
}
_ERRORS = {"bias": "Bias", "cv": "Added CV"}
_STYLES: list[tuple[Any, str]] = [("-", "o"), ("--", "s"), (":", "^"), ("-.", "D"), ((0, (5, 1, 1, 1, 1, 1)), "v")]


def draw_robustness(summary: pl.DataFrame, look: Look) -> Figure:
    palette = look.palette(dict(zip(_CURVES.values(), ZONE_COLOURS.values(), strict=True)))
    colour_of = dict(zip(_CURVES, palette.values(), strict=True))
    along, across = ("cv", "bias") if summary["bias"].n_unique() == 1 < summary["cv"].n_unique() else ("bias", "cv")
    levels = summary[across].unique().sort().to_list()
    if len(levels) > len(_STYLES):
        raise OptionError(f"A figure has room for {len(_STYLES)} values of {across}. Filter the table to those.")
    keys = summary.columns[: summary.columns.index("method")]
    groups = Groups({name: summary.get_column(name) for name in keys}, summary.height)
    parts = [summary[groups.row_numbers(group)].sort(along) for group in range(len(groups))]
    if any(part["cv", "bias"].is_duplicated().any() for part in parts):
        raise OptionError("The table has several results for one group, cv and bias. Draw one analysis at a time.")
    drawable = np.array([all(part[name].count() for name in _CURVES) for part in parts], bool)
    titles = [canvas.short(canvas.site_name(label)) for label in groups.labels]
    sizes = np.array([part["n"][0] for part in parts]) * drawable
    chosen, left_out = canvas.choose(sizes, titles, "cutoffs, cases or controls")
    with canvas.styled():
        figure, all_axes = canvas.panels(len(chosen), (3.9, 3.1), strip=1.0)
        for group, axes, strip in zip(chosen, all_axes, all_axes[len(chosen) :], strict=False):
            for level, (dashes, marker) in zip(levels, _STYLES, strict=False):
                own = parts[group].filter(pl.col(across) == level)
                for name, colour in colour_of.items():
                    where = strip if name == "pct_reclassified" else axes
                    where.plot(own[along], own[name], color=colour, linestyle=dashes, marker=marker, markersize=3)
            _label(axes, strip, titles[group], _ERRORS[along])
        _legend(figure, colour_of, [f"{_ERRORS[across]} {percent(level)}" for level in levels])
        canvas.footnote(figure, [left_out])
    return figure


def _label(axes: Axes, strip: Axes, title: str, error: str) -> None:
    axes.set(title=title, ylabel="Expected performance")
    axes.sharex(strip)
    axes.tick_params(labelbottom=False)
    strip.set(xlabel=error, ylabel="Reclassified", ylim=(0, None))
    strip.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
    strip.yaxis.set_major_formatter("{x:g}%")
    for axis in (axes.yaxis, strip.xaxis):
        axis.set_major_formatter(FuncFormatter(lambda share, _: percent(round(share, 9) + 0.0)))


def _legend(figure: Figure, colour_of: dict[str, str], levels: Sequence[str]) -> None:
    curves = [Line2D([], [], color=colour, label=_CURVES[name]) for name, colour in colour_of.items()]
    styles = [
        Line2D([], [], color=INK, linestyle=dashes, marker=marker, markersize=3, label=level)
        for level, (dashes, marker) in zip(levels, _STYLES, strict=False)
    ]
    figure.legend(handles=[*curves, *styles], loc="outside upper center", ncols=3)
