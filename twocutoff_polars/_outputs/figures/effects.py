"""Each column's effect on the odds, with a line for each site."""

import numpy as np
import polars as pl
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from twocutoff_polars._frame.groups import Groups
from twocutoff_polars._frame.labels import key_text
from twocutoff_polars._frame.privacy import shown_labels
from twocutoff_polars._model.stored import Stored
from twocutoff_polars._outputs.figures import canvas
from twocutoff_polars._outputs.figures.canvas import GRAY, MOST_PANELS, PLAIN, Look, Scale

_COLOURS = ("#2166ac", "#d1332e", "#2a9248", "#c77700", "#7b3294", "#222222")


def draw_effects(model: Stored, effects: pl.DataFrame, look: Look = PLAIN) -> Figure:
    labels = shown_labels({key.name: key for key in model.keys}, int(model.summary["n"].sum()))
    places = {label: place for place, label in enumerate(zip(*map(key_text, model.keys), strict=True))}
    groups = Groups({key.name: effects.get_column(key.name) for key in model.keys}, effects.height)
    sites = [canvas.short(canvas.site_name(labels[places[label]][1:]), 20) or "All" for label in groups.labels]
    rows = effects["biomarker", "column", "importance", "value", "level", "odds_ratio"]
    rows = rows.with_columns(site=pl.Series(sites).gather(groups.ids))
    by_column = sorted(rows.partition_by("biomarker", "column"), key=lambda own: -own["importance"].to_numpy().mean())
    few = len(names := dict.fromkeys(sites)) <= len(_COLOURS)
    palette = look.palette(dict(zip(names, _COLOURS, strict=False)) if few else {"Each site": _COLOURS[0]})
    markers = look.labels({name: name for name in rows["biomarker"].unique()})

    notes = ["Odds are against the median, or the commonest level. Importance is the mean absolute contribution."]
    notes += [f"The {MOST_PANELS} most important of {len(by_column)} columns."] * (len(by_column) > MOST_PANELS)
    unfitted = (canvas.site_name(label) for label, scorer in zip(labels, model.scorers, strict=True) if scorer is None)
    with canvas.styled():
        figure, all_axes = canvas.panels(min(len(by_column), MOST_PANELS), (3.3, 2.7))
        for axes, own in zip(all_axes, by_column, strict=False):
            biomarker, column = own.row(0)[:2]
            _draw_column(axes, own, palette, markers[biomarker] if column == biomarker else canvas.short(column))
            model_name = f"{canvas.short(biomarker, 16)}: " if len(markers) > 1 else ""
            axes.set_title(f"{model_name}importance {own['importance'].to_numpy().mean():.2f}")
        if len(names) > 1:
            lines = [all_axes[0].plot([], [], color=colour)[0] for colour in palette.values()]
            figure.legend(lines, list(palette), loc="outside upper center", ncols=len(palette))
        canvas.footnote(figure, [*notes, canvas.not_drawn(unfitted, "a fit")])
    return figure


def _draw_column(axes: Axes, rows: pl.DataFrame, palette: dict[str, str], label: str) -> None:
    levels = rows["level"].drop_nulls().unique(maintain_order=True).to_list()
    for own in rows.partition_by("site"):
        across = own["level"].replace_strict(levels, range(len(levels)), default=None) if levels else own["value"]
        colour, alpha = (palette["Each site"], 0.3) if "Each site" in palette else (palette[own["site"][0]], 1)
        axes.plot(across, own["odds_ratio"], "o" if levels else "-", color=colour, alpha=alpha)
    if levels:
        axes.set_xticks(
            range(len(levels)), [canvas.short(level, 12) for level in levels], rotation=60 * (len(levels) > 4)
        )
        axes.set(xlim=(-0.5, len(levels) - 0.5), xlabel=label)
    else:
        Scale.of(rows["value"].to_numpy(), rows["value"].drop_nulls().to_numpy()).apply(axes, "x", label)
    odds = rows["odds_ratio"].to_numpy()
    axes.axhline(1, color=GRAY, linewidth=0.7, linestyle=":")
    axes.set(yscale="log", ylabel="Odds ratio", ylim=(min(odds.min() / 1.2, 0.4), max(odds.max() * 1.2, 2.5)))
    axes.yaxis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5) if np.ptp(np.log10(odds)) < 2 else (1,)))
    axes.yaxis.set_minor_locator(ticker.NullLocator())
    axes.yaxis.set_major_formatter("{x:g}")
