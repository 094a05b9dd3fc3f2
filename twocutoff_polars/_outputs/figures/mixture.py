"""The fitted mixture over the data."""

import numpy as np
import seaborn as sns
from matplotlib.figure import Figure

from twocutoff_polars._frame.direction import SIGNS
from twocutoff_polars._frame.privacy import shown_labels
from twocutoff_polars._frame.table import Table
from twocutoff_polars._model.stored import Stored
from twocutoff_polars._outputs.figures import canvas
from twocutoff_polars._outputs.figures.canvas import BLUE, INK, PLAIN, RED, Look, Scale
from twocutoff_polars._runtime.arrays import expit, thinned

_COLOURS = {"Data": "#dcdcdc", "Other component": RED, "Disease component": BLUE, "p_disease": INK}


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
            mixture = scorer.mixture
            to_model, from_model = (
                (scorer.alignment.forth, scorer.alignment.back) if scorer.alignment else (np.asarray,) * 2
            )
            main = mixture.weights >= min(0.02, mixture.weights.max())
            values = sign * from_model(
                np.concatenate([(mixture.means + reach * mixture.sds)[main] for reach in (-3, 3)] * 2)
            )
            if table is not None:
                rows = thinned(table.groups.row_numbers(group, ~np.isnan(table.marker)), 200_000)
                values, weights = table.marker[rows], np.ones(len(rows)) if table.weight is None else table.weight[rows]
            scale = Scale.of(values)
            forth, back = (np.log, np.exp) if scale.log else (np.asarray, np.asarray)
            edges = back(np.linspace(forth(scale.low), forth(scale.high), 41))
            grid = back(np.linspace(forth(scale.low), forth(scale.high), 400))
            # Heights are shares of the rows per bar, so the bars and the curves agree on either scale.
            seen = to_model(sign * grid)
            width = np.diff(forth(edges))[0] * np.abs(np.gradient(seen, forth(grid)))
            top = 0.0
            if table is not None:
                shares = np.histogram(values, edges, weights=weights)[0] / weights.sum()
                axes.stairs(shares, edges, fill=True, color=palette["Data"], label="Data")
                top = shares.max()
            for j, curve in enumerate(width * mixture.densities(seen)):
                disease = j == len(mixture.means) - 1
                kind = "Disease component" if disease else "Other component"
                label = kind if disease or j == 0 else None
                sns.lineplot(x=grid, y=curve, ax=axes, color=palette[kind], label=label, legend=False, estimator=None)
                top = max(top, curve.max() if table is None else min(curve.max(), 1.5 * top))
            # p_disease shares the panel's height, from 0 at the foot to 1 near the top.
            axes.plot(
                grid,
                top * expit(mixture.held_log_odds(seen)),
                color=palette["p_disease"],
                linestyle="--",
                linewidth=1,
                label="p_disease",
            )
            axes.set(
                title=canvas.short(canvas.site_name(labels[group][1:]))
                + ("" if mixture.reliable else " (unreliable fit)"),
                ylim=(0, 1.05 * top),
                ylabel="p_disease",
            )
            axes.set_yticks([0, top / 2, top], ["0", "0.5", "1"])
            scale.apply(axes, "x", names[str(labels[group][0])])
        across = 2 if len(chosen) == 1 else 4
        figure.legend(*all_axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=across)
        canvas.footnote(figure, ["The data and the components are densities, scaled alike to fit the panel.", note])
    return figure
