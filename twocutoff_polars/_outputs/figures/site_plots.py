"""The public figures of how sites and patients differ. The drawing is imported on first use."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Unpack

from twocutoff_polars._errors import OptionError, check_choice, check_keywords
from twocutoff_polars._frame.history import TABLE_COLUMN
from twocutoff_polars._frame.lazy import FrameLike
from twocutoff_polars._frame.roles import (
    Names,
    Overrides,
    RolesWithRisk,
)
from twocutoff_polars._summaries.analysis import analyses
from twocutoff_polars._summaries.heterogeneity import MEASURES, require_sites

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@check_keywords
def plot_forest(
    frame: FrameLike,
    metric: str = "rule_out_sensitivity",
    *,
    label: str | Mapping[str, str] | None = None,
    colors: Sequence[str] | Mapping[str, str] | None = None,
    biomarker: Names | None = None,
    outcome: str | None = None,
    by: Names | None = None,
    **roles: Unpack[RolesWithRisk],
) -> "Figure":
    """One metric at every site, with the typical site's and what a new site should expect.

    A role that is not given is taken from the earlier steps.

    Args:
        frame: A frame with zones and an outcome.
        metric: A metric of `evaluate`, or "auc".
        label: What to call the marker, with its units; or a mapping from biomarker to that.
        colors: A list of two, for the sites and for what is pooled.
        biomarker: The marker's column, or a list of them.
        outcome: The column that says who has the disease.
        by: The column or columns that name the sites.
        **roles: The rarer roles, such as `subject` and `weights`.

    Returns:
        A Matplotlib figure with a panel for each biomarker, up to six.

    Examples:
        >>> pooled = tc.cutoffs_empirical(tc.datasets.registry(5, 300), "ptau217", "amyloid")
        >>> tc.plot_forest(pooled, "rule_in_specificity", by="site").savefig("forest.png")
    """
    from twocutoff_polars._outputs.figures.canvas import Look
    from twocutoff_polars._outputs.figures.forest import draw_forest

    check_choice("metric", metric, MEASURES)
    overrides = Overrides(biomarker, outcome, by, **roles)
    table = analyses([frame], overrides, "outcome", "subject")[0].table
    require_sites(table.roles, table.history)
    return draw_forest(table, metric, Look(label, colors))


@check_keywords
def plot_cutoffs(
    frame: FrameLike,
    *,
    label: str | Mapping[str, str] | None = None,
    colors: Sequence[str] | Mapping[str, str] | None = None,
) -> "Figure":
    """The cutoffs against each column that they vary with.

    Args:
        frame: The result of `cutoffs_empirical` with `vary_with`, or of `classify` with such a table.
        label: What to call the marker, with its units; or a mapping from biomarker to that.
        colors: A list in the legend's order, or a mapping from its entries.

    Returns:
        A Matplotlib figure with a panel for each column and group, up to the four largest groups.

    Examples:
        >>> zones = tc.cutoffs_empirical(tc.datasets.registry(1, 2000), "ptau217", "amyloid", vary_with="egfr")
        >>> tc.plot_cutoffs(zones).savefig("cutoffs.png")
    """
    from twocutoff_polars._outputs.figures.canvas import Look
    from twocutoff_polars._outputs.figures.lookups import draw_lookups

    table = analyses([frame], Overrides(), about=None)[0].table.together
    if not table.ours(TABLE_COLUMN):
        raise OptionError("plot_cutoffs draws cutoffs that were derived with vary_with=. For sites, see plot_sites.")
    return draw_lookups(table, Look(label, colors))
