"""The public figure functions. The drawing, and with it Matplotlib, is imported on first use."""

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Unpack

from twocutoff_polars._errors import OptionError, check_choice, check_keywords, check_switch
from twocutoff_polars._frame.call import prepare
from twocutoff_polars._frame.history import TABLE_COLUMN
from twocutoff_polars._frame.lazy import FrameLike, as_frame
from twocutoff_polars._frame.roles import Column, Names, Overrides, RolesWithDirection, RolesWithRisk
from twocutoff_polars._summaries.analysis import analyses, share_intervals
from twocutoff_polars._summaries.common import checked_prevalence
from twocutoff_polars._summaries.curves import THRESHOLDS, threshold_grid, weighs_zones
from twocutoff_polars._summaries.heterogeneity import MEASURES, require_sites
lazy from twocutoff_polars._outputs.figures.canvas import Look
lazy from twocutoff_polars._outputs.figures.curves import draw_calibration, draw_dca, draw_roc
lazy from twocutoff_polars._outputs.figures.sites import draw_forest, draw_lookups, draw_sites
lazy from twocutoff_polars._outputs.figures.zones import draw_zones

if TYPE_CHECKING:
    from matplotlib.figure import Figure


type Color = str | tuple[float, float, float]  # as Matplotlib takes one
type Colors = str | Sequence[Color] | Mapping[str, Color]


@check_keywords
def plot(
    frame: FrameLike,
    *others: FrameLike,
    panel_title: str | Sequence[str] | None = None,
    negative_label: str = "Control",
    positive_label: str = "Disease",
    add_table: bool | None = None,
    label: str | Mapping[str, str] | None = None,
    colors: Colors | None = None,
    biomarker: Names | None = None,
    outcome: Column | None = None,
    by: Names | None = None,
    **roles: Unpack[RolesWithRisk],
) -> Figure:
    """Jittered values by outcome, coloured by zone, with dashed cutoffs.

    Where no row has an outcome, the values are drawn by zone, with the count of each.
    A role that is not given is taken from the earlier steps.

    Args:
        frame: A frame with zones.
        *others: Further frames with zones, to draw beside it.
        panel_title: One title for each frame, or for each panel.
        negative_label: What to call those without the disease.
        positive_label: What to call those with it.
        add_table: Put the confusion table under each panel. By default only a single panel with outcomes does.
        label: What the axis calls the marker, with its units; or a mapping from biomarker to that.
        colors: A list in the legend's order, or a mapping from its entries.
        biomarker: The marker's column, or a list of them.
        outcome: The column that says who has the disease.
        by: Key columns, such as the site. `by=[]` pools all rows.
        **roles: The rarer roles, such as `subject` and `weights`.

    Returns:
        A Matplotlib figure with a panel for each frame and group, up to the twelve largest.

    Examples:
        >>> zones = tc.cutoffs_empirical(tc.datasets.registry(1, 300), "ptau217", "amyloid")
        >>> tc.plot(zones, positive_label="PET+").savefig("zones.png")
    """
    if add_table is not None:
        check_switch("add_table", add_table)
    titles = [panel_title] if isinstance(panel_title, str) else panel_title
    overrides = Overrides(biomarker, outcome, by, **roles)
    found = analyses([frame, *others], overrides, "marker")
    return draw_zones(found, titles, (negative_label, positive_label), add_table, Look(label, colors))


@check_keywords
def plot_dca(
    frame: FrameLike,
    thresholds: Iterable[float] = THRESHOLDS,
    *,
    prevalence: float | None = None,
    zones: bool | None = None,
    label: str | Mapping[str, str] | None = None,
    colors: Colors | None = None,
    biomarker: Names | None = None,
    outcome: Column | None = None,
    by: Names | None = None,
    **roles: Unpack[RolesWithDirection],
) -> Figure:
    """The decision curve of the adjusted risk or of the zones, against treating everyone and treating nobody.

    A role that is not given is taken from the earlier steps.

    Args:
        frame: A frame with an outcome, and with a risk or zones.
        thresholds: The risks at which to treat. By default, 0.01 to 0.60 in steps of 0.01.
        prevalence: Mix cases and controls in this proportion, in place of the rows' own. The risks stay as they are.
        zones: Whether to draw the zones' strategies. By default, only where there is no risk.
        label: What to call the marker; or a mapping from biomarker to that.
        colors: A list in the legend's order, or a mapping from its entries.
        biomarker: The marker's column, or a list of them.
        outcome: The column that says who has the disease.
        by: Key columns, such as the site. `by=[]` pools all rows.
        **roles: The rarer roles, such as `subject` and `weights`.

    Returns:
        A Matplotlib figure with a panel for each group, up to the twelve largest.

    Examples:
        >>> adjusted = tc.adjust(tc.datasets.registry(1, 300), "ptau217", "amyloid", ["age"])
        >>> tc.plot_dca(adjusted).savefig("decision_curve.png")
    """
    grid = threshold_grid(thresholds)
    overrides = Overrides(biomarker, outcome, by, **roles)
    frame = as_frame(frame)
    zones = weighs_zones(prepare(frame, overrides), zones)
    [found] = analyses([frame], overrides, "outcome", about="zones" if zones else "prevalence")
    return draw_dca(found, grid, checked_prevalence(prevalence), zones, Look(label, colors))


@check_keywords
def plot_roc(
    frame: FrameLike,
    biomarker: Names | None = None,
    outcome: Column | None = None,
    *,
    overlay: bool = False,
    label: str | Mapping[str, str] | None = None,
    colors: Colors | None = None,
    by: Names | None = None,
    **roles: Unpack[RolesWithDirection],
) -> Figure:
    """The ROC curves of the marker and of the adjusted risk, with their AUCs, and the cutoffs marked.

    A role that is not given is taken from the earlier steps.

    Args:
        frame: The result of a step, or any frame with `biomarker=` and `outcome=`.
        biomarker: The marker's column, or a list of them.
        outcome: The column that says who has the disease.
        overlay: Draw the markers of a site in one panel, each in its own colour.
        label: What to call the marker; or a mapping from biomarker to that.
        colors: A list in the legend's order, or a mapping from its entries. An overlay's entries are the biomarkers.
        by: Key columns, such as the site. `by=[]` pools all rows.
        **roles: The rarer roles, such as `subject` and `weights`.

    Returns:
        A Matplotlib figure with a panel for each group, up to the twelve largest.

    Examples:
        >>> tc.plot_roc(tc.datasets.registry(1, 300), biomarker="gfap", outcome="amyloid").savefig("roc.png")
    """
    check_switch("overlay", overlay)
    overrides = Overrides(biomarker, outcome, by, **roles)
    return draw_roc(analyses([frame], overrides, "outcome", about="auc")[0], overlay, Look(label, colors))


@check_keywords
def plot_calibration(
    frame: FrameLike,
    *,
    overlay: bool = False,
    label: str | Mapping[str, str] | None = None,
    colors: Colors | None = None,
    biomarker: Names | None = None,
    outcome: Column | None = None,
    by: Names | None = None,
    **roles: Unpack[RolesWithDirection],
) -> Figure:
    """The observed share with disease against the adjusted risk, in up to ten bins of equal size.

    The bars are Wilson intervals, widened for repeat visits where there is a `subject`. Each panel states the
    intercept, the slope and the ICI of `calibration`, and the AUC.
    A role that is not given is taken from the earlier steps.

    Args:
        frame: The result of `adjust`, or any frame with `risk=` and `outcome=`.
        overlay: Draw the markers of a site in one panel, each in its own colour.
        label: What to call the marker; or a mapping from biomarker to that.
        colors: A colour for the points, or one for each marker of an overlay: a list, or a mapping by biomarker.
        biomarker: The marker's column, or a list of them.
        outcome: The column that says who has the disease.
        by: Key columns, such as the site. `by=[]` pools all rows.
        **roles: The rarer roles, such as `subject` and `weights`.

    Returns:
        A Matplotlib figure with a panel for each group, up to the twelve largest.

    Examples:
        >>> adjusted = tc.adjust(tc.datasets.registry(1, 300), "ptau217", "amyloid", ["age"])
        >>> tc.plot_calibration(adjusted).savefig("calibration.png")
    """
    check_switch("overlay", overlay)
    overrides = Overrides(biomarker, outcome, by, **roles)
    return draw_calibration(
        analyses([frame], overrides, "risk", "outcome", about="prevalence")[0], overlay, Look(label, colors)
    )


@check_keywords
def plot_sites(
    frame: FrameLike,
    *,
    intervals: FrameLike | None = None,
    label: str | Mapping[str, str] | None = None,
    colors: Colors | None = None,
    biomarker: Names | None = None,
    outcome: Column | None = None,
    by: Names | None = None,
    **roles: Unpack[RolesWithRisk],
) -> Figure:
    """Every group's cutoffs, with their intervals.

    A role that is not given is taken from the earlier steps.

    Args:
        frame: A frame with zones.
        intervals: The result of `intervals` on it. Without it, only intervals that need no bootstrap are drawn.
        label: What the axis calls the marker, with its units; or a mapping from biomarker to that.
        colors: A list in the legend's order, or a mapping from its entries.
        biomarker: The marker's column, or a list of them.
        outcome: The column that says who has the disease.
        by: Key columns, such as the site. `by=[]` pools all rows.
        **roles: The rarer roles, such as `subject` and `weights`.

    Returns:
        A Matplotlib figure with a panel for each biomarker, up to six.

    Examples:
        >>> zones = tc.cutoffs_empirical(tc.datasets.registry(3, 300), "ptau217", "amyloid", by="site")
        >>> tc.plot_sites(zones).savefig("sites.png")
    """
    found = analyses([frame], Overrides(biomarker, outcome, by, **roles))
    share_intervals(found, intervals)
    return draw_sites(found[0], Look(label, colors))


@check_keywords
def plot_forest(
    frame: FrameLike,
    metric: str = "rule_out_sensitivity",
    *,
    label: str | Mapping[str, str] | None = None,
    colors: Colors | None = None,
    biomarker: Names | None = None,
    outcome: Column | None = None,
    by: Names | None = None,
    **roles: Unpack[RolesWithRisk],
) -> Figure:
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
    colors: Colors | None = None,
) -> Figure:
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
    table = analyses([frame], Overrides(), about=None)[0].table.together
    if not table.ours(TABLE_COLUMN):
        raise OptionError("plot_cutoffs draws cutoffs that were derived with vary_with=. For sites, see plot_sites.")
    return draw_lookups(table, Look(label, colors))
