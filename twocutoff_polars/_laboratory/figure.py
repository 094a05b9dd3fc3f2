"""The public figure of `robustness`. The drawing, and with it Matplotlib, is imported on first use."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from twocutoff_polars._errors import OptionError, check_keywords
from twocutoff_polars._frame.lazy import FrameLike, collected
from twocutoff_polars._stats.assay_error import EXPECTED

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@check_keywords
def plot_robustness(summary: FrameLike, *, colors: Sequence[str] | Mapping[str, str] | None = None) -> "Figure":
    """The promised metrics and the share reclassified against the bias, with a line for each CV.

    With one bias and several CVs, the CV is on the axis.

    Args:
        summary: The result of `robustness`.
        colors: A list in the legend's order, or a mapping from its entries.

    Returns:
        A Matplotlib figure with a panel for each group, up to the twelve largest.

    Examples:
        >>> zones = tc.cutoffs_empirical(tc.datasets.registry(1, 300), "ptau217", "amyloid")
        >>> tc.plot_robustness(tc.robustness(zones)).savefig("robustness.png")
    """
    from twocutoff_polars._laboratory.drawing import draw_robustness
    from twocutoff_polars._outputs.figures.canvas import Look

    table = collected(summary)
    if not {"biomarker", "method", "cv", "bias", "n", *EXPECTED} <= set(table.columns):
        raise OptionError("plot_robustness draws the result of robustness(), with all of its columns.")
    return draw_robustness(table, Look(colors=colors))
