"""One offline HTML file, for a reader who does not code."""

import os
from collections.abc import Mapping
from typing import Unpack

from twocutoff_polars._errors import check_keywords
from twocutoff_polars._files import replacing
from twocutoff_polars._frame.columns import find_columns
from twocutoff_polars._frame.lazy import FrameLike, as_frame
from twocutoff_polars._frame.roles import Column, Names, Overrides, RolesWithRisk
from twocutoff_polars._summaries.analysis import analyses
from twocutoff_polars._summaries.verdict import Targets
lazy from twocutoff_polars._outputs.figures.canvas import Look
lazy from twocutoff_polars._outputs.report.page import Request, render
lazy from twocutoff_polars._outputs.report.text import Study


@check_keywords
def report(
    frame: FrameLike,
    path: str | os.PathLike[str],
    *others: FrameLike,
    title: str = "Two-cutoff biomarker report",
    intervals: FrameLike | None = None,
    sens_target: float | None = None,
    spec_target: float | None = None,
    label: str | Mapping[str, str] | None = None,
    assay: str | None = None,
    reference: str | None = None,
    cohort: Names | None = None,
    categories: Names | None = None,
    subgroups: Names | None = None,
    biomarker: Names | None = None,
    outcome: Column | None = None,
    by: Names | None = None,
    **roles: Unpack[RolesWithRisk],
) -> None:
    """Write a self-contained HTML report. It holds no patient identifiers.

    For the rows that cutoffs were derived from, it opens with the rule and with what that should deliver on new
    patients, for which it runs `cross_validate`. For any other rows, it opens with the `verdict`.
    Without outcomes, it gives the cutoffs and the count in each zone, and no verdict.
    Groups, subgroups and bands of fewer than five people are left out.
    A role that is not given is taken from the earlier steps.

    Args:
        frame: A frame with zones.
        path: The file to write or replace.
        *others: Further frames with zones, which get a section each.
        title: The report's heading.
        intervals: The result of `intervals` on these frames. Without it, cutoffs that need a bootstrap show none.
        sens_target: The rule-out sensitivity to judge by, in place of the one that came with the cutoffs.
        spec_target: The rule-in specificity, likewise.
        label: What to call the biomarker, with its unit, as in "p-tau217 (pg/mL)"; or a mapping from biomarker to that.
        assay: The assay and its platform, for the Methods.
        reference: The reference standard that gave the diagnosis, for the Methods.
        cohort: The columns of the cohort table. By default the confounders, and those that the cutoffs vary with.
        categories: Which of its numeric columns hold categories. By default, those of up to five whole numbers.
        subgroups: Columns, such as the sex, whose levels are compared as by `compare_groups`.
        biomarker: The marker's column, or a list of them.
        outcome: The column that says who has the disease.
        by: Key columns, such as the site. `by=[]` pools all rows.
        **roles: The rarer roles, such as `subject` and `weights`.

    Returns:
        Nothing.

    Examples:
        >>> zones = tc.cutoffs_empirical(tc.datasets.registry(1, 300), "ptau217", "amyloid")
        >>> tc.report(zones, "report.html", title="p-tau217 in the memory clinic")
    """
    overrides = Overrides(biomarker, outcome, by, **roles)
    frames = [as_frame(one) for one in (frame, *others)]
    request = Request(
        Targets(sens_target, spec_target),
        None if cohort is None else find_columns("cohort", cohort, frames[0]),
        () if subgroups is None else find_columns("subgroups", subgroups, frames[0]),
        None if categories is None else find_columns("categories", categories, frames[0]),
        Look(label),
        Study(assay, reference),
    )
    columns = dict.fromkeys((*(request.cohort or ()), *request.subgroups))
    found = analyses(frames, overrides, "marker", keep=list(columns))
    page = render(title, found, intervals, request)
    with replacing(path) as temporary:
        temporary.write_text(page, encoding="utf-8")
