"""The laboratory's figures: the curves of `robustness`, and the line and the differences of `bridge`."""

from collections.abc import Callable, Sequence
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
from twocutoff_polars._outputs.figures.canvas import BLUE, GRAY, INK, RED, ZONE_COLOURS, Look
from twocutoff_polars._outputs.printing import TITLES, number
from twocutoff_polars._rules.base import percent
from twocutoff_polars._stats.inference import z_score
from twocutoff_polars._stats.passing_bablok import Line

# In the order of the zones whose colours they take.
_CURVES = {metric: TITLES[metric] for metric in ("rule_out_sensitivity", "pct_reclassified", "rule_in_specificity")}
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


def draw_bridge(
    groups: Groups,
    line_of: Callable[[int], Line],
    cutoffs: Sequence[Sequence[float]],
    names: tuple[str, str],
    look: Look,
) -> Figure:
    """`cutoffs` has each group's, on the old lot, and `names` are those of the old and the new results."""
    palette = look.palette({"Samples": INK, "Passing–Bablok line": BLUE, "No change": GRAY, "Cutoffs": RED})
    chosen, left_out = canvas.largest(groups.sizes, canvas.MOST_PANELS // 2)
    old, new = map(canvas.short, names)
    with canvas.styled():
        figure, all_axes = canvas.panels(2 * len(chosen), (4.4, 3.6), across=2)
        for group, left, right in zip(chosen, all_axes[::2], all_axes[1::2], strict=True):
            line, site = line_of(group), canvas.short(canvas.site_name(groups.labels[group] if groups.keys else ()))
            _draw_line(left, line, cutoffs[group], palette)
            unit = _draw_differences(right, line, palette)
            fitted = f"Slope {number(line.slope)}, intercept {number(line.intercept)}"
            left.set(title=f"{site}: {fitted.lower()}" if site else fitted, xlabel=old, ylabel=new)
            right.set(title="Bland–Altman", xlabel="Mean of the two results", ylabel=f"New minus old{unit}")
        figure.legend(*all_axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=4)
        canvas.footnote(figure, ["On the right are the mean difference and the 95% limits of agreement.", left_out])
    return figure


def _draw_line(axes: Axes, line: Line, cutoffs: Sequence[float], palette: dict[str, str]) -> None:
    axes.scatter(line.old, line.new, s=12, alpha=0.5, linewidths=0, color=palette["Samples"], label="Samples")
    ends = np.array([line.old.min(), line.old.max()])
    axes.plot(ends, list(map(line.at, ends)), color=palette["Passing–Bablok line"], label="Passing–Bablok line")
    if marked := [cutoff for cutoff in cutoffs if np.isfinite(cutoff)]:
        axes.plot(marked, list(map(line.at, marked)), "D", color=palette["Cutoffs"], label="Cutoffs")
    axes.set_ylim(axes.get_ylim())  # in other units, the line of no change lies far off
    axes.plot(ends, ends, ":", color=palette["No change"], label="No change")


def _draw_differences(axes: Axes, line: Line, palette: dict[str, str]) -> str:
    """Gives their unit, for the axis."""
    means, differences, unit = (line.old + line.new) / 2, line.new - line.old, ""
    if min(line.old.min(), line.new.min()) > 0:
        differences, unit = 100 * differences / means, ", % of the mean"
    axes.scatter(means, differences, s=12, alpha=0.5, linewidths=0, color=palette["Samples"])
    axes.axhline(0, color=palette["No change"], linestyle=":")
    bias, reach = float(differences.mean()), z_score(0.95) * float(differences.std(ddof=1))
    for height, dashes in ((bias - reach, "--"), (bias, "-"), (bias + reach, "--")):
        axes.axhline(height, color=INK, linestyle=dashes, linewidth=0.9)
        axes.annotate(number(height), (1.01, height), xycoords=("axes fraction", "data"), va="center", size=8.5)
    return unit
