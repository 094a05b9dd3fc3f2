"""What the figures share: style, panels, and an axis that survives skew and wild values."""

import io
import textwrap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import compress
from typing import Any

import matplotlib as mpl
import numpy as np
import seaborn as sns
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.colors import is_color_like, to_hex
from matplotlib.figure import Figure

from twocutoff_polars._errors import DataError, OptionError, listing, suggestion
from twocutoff_polars._frame.groups import Groups
from twocutoff_polars._frame.table import Table
from twocutoff_polars._outputs.printing import number
from twocutoff_polars._runtime.arrays import Floats, Integers, thinned
from twocutoff_polars._stats.sample import LARGEST

RED, GRAY, BLUE, GREEN, INK = "#d1332e", "#8c8c8c", "#2166ac", "#2a9248", "#222222"
ZONE_COLOURS = {"Negative": RED, "Indeterminate": GRAY, "Positive": BLUE}
CUTOFF_COLOURS = {"Rule-out cutoff": RED, "Rule-in cutoff": BLUE}
MOST_PANELS = 12
_LONGEST_LINE = 48  # characters of an axis label


class NothingToDrawError(DataError):
    """The report leaves such a figure out."""


@dataclass(frozen=True)
class Look:
    """The user's own labels and colours, which take the place of a figure's."""

    label: str | Mapping[str, str] | None = None
    colors: str | Sequence[Any] | Mapping[str, Any] | None = None

    def labels(self, defaults: Mapping[str, str], shorten: bool = True) -> dict[str, str]:
        """What to call each biomarker."""
        label = {} if self.label is None else self.label
        if isinstance(label, str):
            if len(defaults) > 1:
                raise OptionError(f"label needs a mapping, since the figure shows {listing(map(repr, defaults))}.")
            label = dict.fromkeys(defaults, label)
        if not isinstance(label, Mapping) or not all(isinstance(text, str) for text in label.values()):
            raise OptionError(f"label takes a text, or a mapping from biomarker to text, got {label!r}.")
        if defaults and label and defaults.keys().isdisjoint(label):
            raise OptionError(f"label names no biomarker of this figure. {suggestion(next(iter(label)), defaults)}")
        return {name: label.get(name, short(text) if shorten else text) for name, text in defaults.items()}

    def palette(self, defaults: Mapping[str, str]) -> dict[str, str]:
        """The colour of each entry of the legend."""
        colors = [self.colors] if isinstance(self.colors, str) else {} if self.colors is None else self.colors
        if not isinstance(colors, Mapping | Sequence):
            raise OptionError(
                f"colors takes a list of colours, or a mapping from the legend's entries, got {colors!r}."
            )
        given = colors if isinstance(colors, Mapping) else dict(zip(defaults, colors, strict=False))
        for name, colour in given.items():
            if name not in defaults:
                raise OptionError(f"colors names {name!r}, which is not in the legend. {suggestion(name, defaults)}")
            if not is_color_like(colour):
                raise OptionError(f"colors has {colour!r}, which is not a colour. Try one such as 'navy' or '#0072b2'.")
        return {**defaults, **{name: to_hex(colour) for name, colour in given.items()}}


PLAIN = Look()


@dataclass(frozen=True)
class Scale:
    """Limits that leave wild values out, on a log scale if the values are positive and skewed."""

    low: float
    high: float
    log: bool

    @classmethod
    def of(cls, values: Floats, include: Sequence[float] | Floats = ()) -> Scale:
        values = np.sort(thinned(values[np.isfinite(values)], 50_000))
        if not len(values):
            return cls(0.0, 1.0, log=False)
        tail = min(max(1, len(values) // 100), (len(values) - 1) // 2)
        low, middle, high = values[[tail, len(values) // 2, -1 - tail]]
        extra = np.array(include, float)
        extra = extra[np.abs(extra) <= LARGEST]
        # A choice of appearance only: nearly a decade of range, with most of it above the median.
        log = bool(low > 0 and high > 8 * low and high - middle > 2.5 * (middle - low) and (extra > 0).all())
        if log:
            values, extra, low, high = np.log(values[values > 0]), np.log(extra), np.log(low), np.log(high)
        reach = 0.5 * (high - low)
        shown = np.concatenate([values[(values >= low - reach) & (values <= high + reach)], extra])
        margin = 0.04 * (np.ptp(shown) or max(abs(shown[0]), 1.0))
        limits = np.array([shown.min() - margin, shown.max() + margin])
        low, high = np.exp(limits) if log else limits
        return cls(low, high, log)

    def apply(self, axes: Axes, which: str, label: str) -> None:
        axis: Axis = getattr(axes, f"{which}axis")
        if self.log:
            axes.set(**{f"{which}scale": "log"})
            decades = np.log10(self.high / self.low)
            axis.set_major_locator(
                ticker.LogLocator(subs=(1, 2, 5) if decades < 2.3 else (1, 3) if decades < 4 else (1,))
            )
            axis.set_minor_locator(ticker.NullLocator())
        axis.set_major_formatter(ticker.FuncFormatter(self._tick_text))
        axes.set(
            **{
                f"{which}lim": (self.low, self.high),
                f"{which}label": textwrap.fill(f"{label} (log scale)" if self.log else label, _LONGEST_LINE),
            }
        )

    def _tick_text(self, value: float, _: int) -> str:
        is_rounded_zero = not self.log and abs(value) <= 1e-9 * (self.high - self.low)
        return "0" if is_rounded_zero else number(value, 6)


class _Picture(Figure):
    """A Figure that a notebook displays, though pyplot knows nothing of it."""

    def _repr_png_(self) -> bytes:
        return png(self)


def png(figure: Figure, dpi: int = 110) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=dpi)
    return buffer.getvalue()


@contextmanager
def styled() -> Iterator[None]:
    """Our style, for the drawing only. Users' text is never read as mathematics."""
    sizes: Any = {"font.size": 10, "axes.titlesize": 10.5, "legend.fontsize": 9, "figure.labelsize": 8.5}
    plain: Any = {"text.parse_math": False, "text.usetex": False, "axes.spines.top": False, "axes.spines.right": False}
    with mpl.rc_context({**sns.axes_style("ticks"), **sizes, **plain, "legend.frameon": False}):
        yield


def panels(
    count: int, size: tuple[float, float], across: int | None = None, strip: float = 0
) -> tuple[Figure, list[Axes]]:
    """A figure and its panels. With `strip`, in inches, a bare strip lies under each; those follow in the list."""
    if not count:
        raise NothingToDrawError(
            "There is nothing to draw: no group has the values and outcomes that this figure needs."
        )
    across = across or (count if count <= 3 else 2 if count == 4 else 3 if count in (5, 6, 9) else 4)
    down = -(-count // across)
    scale = 1.35 if count == 1 else 1
    width, height = size[0] * scale, size[1] * scale
    figure = _Picture(figsize=(width * across, (height + strip) * down + 0.4))
    figure.set_layout_engine("constrained", w_pad=0.08, h_pad=0.06)
    heights = [height - 1, strip] if strip else [height]
    grid = figure.add_gridspec(down * len(heights), across, height_ratios=heights * down)
    cells = (grid[i // across * len(heights) + part, i % across] for part in range(len(heights)) for i in range(count))
    return figure, [figure.add_subplot(cell) for cell in cells]


def largest(sizes: Integers, most: int = MOST_PANELS) -> tuple[list[int], str]:
    """The groups to draw, in their order, and a note if some with data are left out."""
    filled = np.flatnonzero(sizes)
    chosen = np.sort(filled[np.argsort(-sizes[filled], kind="stable")[:most]])
    note = f"The {len(chosen)} largest of {len(filled):,} groups. Filter the frame for others, or pool with by=[]."
    return chosen.tolist(), note if len(chosen) < len(filled) else ""


def choose(sizes: Integers, names: Sequence[str], lack: str, most: int = MOST_PANELS) -> tuple[list[int], str]:
    """As `largest`, with a note that also names the groups of size 0, and says what they `lack`."""
    chosen, note = largest(sizes, most)
    return chosen, f"{note} {not_drawn(compress(names, sizes == 0), lack)}".strip()


def not_drawn(names: Iterable[str], lack: str) -> str:
    listed = listing(f"[{name}]" for name in names)
    return f"Not drawn, for lack of {lack}: {listed}." if listed else ""


def cutoff_colours(table: Table) -> dict[str, str]:
    """The legend's entries for the cutoffs: one, if the rule leaves no gray zone."""
    if table.history.boundary == "positive" and np.array_equal(
        table.floats("c_L"), table.floats("c_H"), equal_nan=True
    ):
        return {"Cutoff": BLUE}
    return CUTOFF_COLOURS


def footnote(figure: Figure, notes: Sequence[str]) -> None:
    if text := " ".join(note for note in dict.fromkeys(notes) if note):
        figure.supxlabel(textwrap.fill(text, int(figure.get_figwidth() * 14.5)), color="#555555")


def short(text: str, most: int = 36) -> str:
    return text if len(text) <= most else text[: most - 1] + "…"


def site_name(label: Sequence[str | None]) -> str:
    return ", ".join("(missing)" if part is None else part for part in label)


def title(groups: Groups, group: int, *, biomarker: bool = True) -> str:
    return short(site_name(groups.shown_labels[group][0 if biomarker else 1 :]))


def titles(groups: Groups) -> list[str]:
    return [title(groups, group) for group in range(len(groups))]
