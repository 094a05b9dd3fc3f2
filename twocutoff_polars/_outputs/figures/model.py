"""What a model has learned: the fitted mixture over the data, and each column's partial dependence."""

from collections.abc import Callable

import numpy as np
import polars as pl
import seaborn as sns
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from twocutoff_polars._frame.direction import SIGNS
from twocutoff_polars._frame.groups import Groups
from twocutoff_polars._frame.labels import key_text
from twocutoff_polars._frame.privacy import shown_labels
from twocutoff_polars._frame.table import Table
from twocutoff_polars._model.file import Stored
from twocutoff_polars._outputs.figures import canvas
from twocutoff_polars._outputs.figures.canvas import BLUE, GRAY, GREEN, INK, MOST_PANELS, PLAIN, RED, Look, Scale
from twocutoff_polars._risk.scorer import Scorer
from twocutoff_polars._runtime.arrays import Floats, expit, thinned

_COLOURS = {"Data": "#dcdcdc", "Other component": RED, "Disease component": BLUE, "p_disease": INK}

_SITE_COLOURS = (BLUE, RED, GREEN, "#c77700", "#7b3294", INK)

_MOST_ROWS = 200_000  # in a histogram


def draw_mixtures(model: Stored, table: Table | None, look: Look = PLAIN) -> Figure:
    fitted = np.array([scorer is not None for scorer in model.scorers])
    labels = shown_labels({key.name: key for key in model.keys}, int(model.summary["n"].sum()))
    titles = [canvas.short(canvas.site_name(label)) for label in labels]
    chosen, note = canvas.choose(model.summary["n"].to_numpy() * fitted, titles, "a fit")
    names, palette = look.labels({str(label[0]): str(label[0]) for label in labels}), look.palette(_COLOURS)
    with canvas.styled():
        figure, all_axes = canvas.panels(len(chosen), (3.9, 2.9))
        for axes, group in zip(all_axes, chosen, strict=True):
            scorer, sign = model.scorers[group], SIGNS[model.summary["direction"][group]]
            assert scorer is not None
            if table is None:
                values, data = sign * _span_of(scorer), None
            else:
                rows = thinned(table.groups.row_numbers(group, ~np.isnan(table.marker)), _MOST_ROWS)
                values = table.marker[rows]
                data = values, np.ones(len(rows)) if table.weight is None else table.weight[rows]
            scale = Scale.of(values)
            _draw_mixture(axes, scorer, sign, scale, data, palette)
            unreliable = "" if scorer.mixture.reliable else " (unreliable fit)"
            axes.set_title(canvas.short(canvas.site_name(labels[group][1:])) + unreliable)
            scale.apply(axes, "x", names[str(labels[group][0])])
        across = 2 if len(chosen) == 1 else 4
        figure.legend(*all_axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=across)
        canvas.footnote(figure, ["The data and the components are densities, scaled alike to fit the panel.", note])
    return figure


def draw_effects(model: Stored, effects: pl.DataFrame, look: Look = PLAIN) -> Figure:
    """Each column's partial dependence as an odds ratio, with a line for each site."""
    labels = shown_labels({key.name: key for key in model.keys}, int(model.summary["n"].sum()))
    places = {label: place for place, label in enumerate(zip(*map(key_text, model.keys), strict=True))}
    groups = Groups({key.name: effects.get_column(key.name) for key in model.keys}, effects.height)
    sites = [canvas.short(canvas.site_name(labels[places[label]][1:]), 20) or "All" for label in groups.labels]
    rows = effects["biomarker", "column", "importance", "value", "level", "odds_ratio"]
    rows = rows.with_columns(site=pl.Series(sites).gather(groups.ids))
    by_column = sorted(rows.partition_by("biomarker", "column"), key=lambda own: -own["importance"].to_numpy().mean())
    few = len(names := dict.fromkeys(sites)) <= len(_SITE_COLOURS)
    palette = look.palette(dict(zip(names, _SITE_COLOURS, strict=False)) if few else {"Each site": _SITE_COLOURS[0]})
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


def _span_of(scorer: Scorer) -> Floats:
    """Marker values that span the main components. Each comes twice, or `Scale` would leave the extremes out."""
    mixture = scorer.mixture
    main = mixture.weights >= min(0.02, float(mixture.weights.max()))
    ends = np.concatenate([(mixture.means + reach * mixture.sds)[main] for reach in (-3, 3)] * 2)
    return scorer.alignment.back(ends) if scorer.alignment else ends


def _draw_mixture(
    axes: Axes, scorer: Scorer, sign: int, scale: Scale, data: tuple[Floats, Floats] | None, palette: dict[str, str]
) -> None:
    """The components and the posterior, over a histogram of `data`: marker values and their weights."""
    mixture = scorer.mixture
    forth: Callable[..., Floats] = np.log if scale.log else np.asarray
    back: Callable[..., Floats] = np.exp if scale.log else np.asarray
    edges = back(np.linspace(forth(scale.low), forth(scale.high), 41))
    grid = back(np.linspace(forth(scale.low), forth(scale.high), 400))
    # Heights are shares of the rows per bar, so the bars and the curves agree on either scale.
    seen = scorer.alignment.forth(sign * grid) if scorer.alignment else sign * grid
    width = np.diff(forth(edges))[0] * np.abs(np.gradient(seen, forth(grid)))
    top = 0.0
    if data is not None:
        values, weights = data
        shares = np.histogram(values, edges, weights=weights)[0] / weights.sum()
        axes.stairs(shares, edges, fill=True, color=palette["Data"], label="Data")
        top = float(shares.max())
    for component, curve in enumerate(width * mixture.densities(seen)):
        disease = component == len(mixture.means) - 1
        kind = "Disease component" if disease else "Other component"
        label = kind if disease or component == 0 else None
        sns.lineplot(x=grid, y=curve, ax=axes, color=palette[kind], label=label, legend=False, estimator=None)
        top = max(top, curve.max() if data is None else min(curve.max(), 1.5 * top))
    # p_disease shares the panel's height, from 0 at the foot to 1 near the top.
    posterior = top * expit(mixture.held_log_odds(seen))
    axes.plot(grid, posterior, color=palette["p_disease"], linestyle="--", linewidth=1, label="p_disease")
    axes.set(ylim=(0, 1.05 * top), ylabel="p_disease")
    axes.set_yticks([0, top / 2, top], ["0", "0.5", "1"])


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
