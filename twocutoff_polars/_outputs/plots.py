"""The public figure functions. The drawing, and with it Matplotlib, is imported on first use."""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Unpack

from twocutoff_polars._errors import check_switch
from twocutoff_polars._frame.arguments import RoleArguments
from twocutoff_polars._frame.lazy import FrameLike, as_frame
from twocutoff_polars._outputs.inputs import collected
from twocutoff_polars._summaries.curves import THRESHOLDS, threshold_grid

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def plot(
    frame: FrameLike,
    *others: FrameLike,
    panel_title: str | Sequence[str] | None = None,
    negative_label: str = "Control",
    positive_label: str = "Disease",
    add_table: bool | None = None,
    **roles: Unpack[RoleArguments],
) -> "Figure":
    """Jittered values by outcome, coloured by zone, with dashed cutoffs: a panel for each method and group.

    `panel_title` has one title for each frame or for each panel. `add_table` puts the confusion table under each
    panel; by default only a single panel gets it. At most twelve panels are drawn, for the largest groups.
    """
    from twocutoff_polars._outputs.plot_zones import draw_zones

    if add_table is not None:
        check_switch("add_table", add_table)
    titles = [panel_title] if isinstance(panel_title, str) else panel_title
    tables = collected([frame, *others], roles, "score", "outcome")
    return draw_zones(tables, titles, (negative_label, positive_label), add_table)


def plot_dca(frame: FrameLike, thresholds: Iterable[float] = THRESHOLDS, **roles: Unpack[RoleArguments]) -> "Figure":
    """The decision curve of the adjusted risk, against treating everyone and treating nobody."""
    from twocutoff_polars._outputs.plot_curves import draw_dca

    grid = threshold_grid(thresholds)
    [table] = collected([frame], roles, "risk", "outcome", zoned=False).values()
    return draw_dca(table, grid)


def plot_roc(frame: FrameLike, **roles: Unpack[RoleArguments]) -> "Figure":
    """The ROC curves of the marker and of the adjusted risk, with the two cutoffs marked."""
    from twocutoff_polars._outputs.plot_curves import draw_roc

    [table] = collected([frame], roles, "outcome", zoned=False).values()
    return draw_roc(table)


def plot_calibration(frame: FrameLike, **roles: Unpack[RoleArguments]) -> "Figure":
    """The observed share with disease against the adjusted risk, in up to ten bins of equal size."""
    from twocutoff_polars._outputs.plot_curves import draw_calibration

    [table] = collected([frame], roles, "risk", "outcome", zoned=False).values()
    return draw_calibration(table)


def plot_sites(frame: FrameLike, *, intervals: FrameLike | None = None, **roles: Unpack[RoleArguments]) -> "Figure":
    """Each group's cutoffs, with their intervals.

    Exact intervals are drawn unasked. Bootstrap intervals can take minutes, so they are drawn only if the result of
    `intervals()` is passed in.
    """
    from twocutoff_polars._outputs.plot_sites import draw_sites

    [table] = collected([frame], roles).values()
    return draw_sites(table, None if intervals is None else as_frame(intervals).lazy().collect())
