"""One offline HTML file, for a reader who does not code."""

import os

from twocutoff_polars._errors import check_keywords
from twocutoff_polars._files import replacing
from twocutoff_polars._frame.lazy import FrameLike
from twocutoff_polars._frame.roles import Labels, Names, Overrides, Verification
from twocutoff_polars._summaries.analysis import analyses, share_intervals


@check_keywords
def report(
    frame: FrameLike,
    path: str | os.PathLike[str],
    *others: FrameLike,
    title: str = "Two-cutoff biomarker report",
    intervals: FrameLike | None = None,
    biomarker: Names | None = None,
    biomarker_name: str | None = None,
    outcome: str | None = None,
    positive: Labels | None = None,
    negative: Labels | None = None,
    by: Names | None = None,
    subject: str | None = None,
    weights: str | None = None,
    verification: Verification | None = None,
    risk: str | None = None,
) -> None:
    """Write a self-contained HTML report. It holds no patient identifiers.

    A role that is not given is taken from the earlier steps.

    Args:
        frame: A frame with zones and an outcome.
        path: The file to write or replace.
        *others: Further frames with zones, which get a section each.
        title: The report's heading.
        intervals: The result of `intervals` on these frames. Without it, cutoffs that need a bootstrap show none.
        biomarker: The marker's column, or a list of them.
        biomarker_name: For long data, the column that names each row's biomarker.
        outcome: The column that says who has the disease.
        positive: The outcome label or labels that mean disease.
        negative: Those that mean its absence.
        by: Key columns, such as the site. `by=[]` pools all rows.
        subject: The column that identifies a person with repeat visits.
        weights: A column of sampling weights: how many people of the population each row stands for.
        verification: Where the marker decided who got an outcome, "correct" for that, or "ignore" the other rows.
        risk: A column of probabilities, in place of `adjusted_risk`.

    Returns:
        Nothing.

    Examples:
        >>> zones = tc.cutoffs_empirical(tc.datasets.registry(1, 300), "ptau217", "amyloid")
        >>> tc.report(zones, "report.html", title="p-tau217 in the memory clinic")
    """
    from twocutoff_polars._outputs.report.page import render

    roles = Overrides(
        biomarker, biomarker_name, outcome, positive, negative, by, subject, weights, verification, risk=risk
    )
    found = analyses([frame, *others], roles, "marker", "outcome")
    share_intervals(found, intervals)
    page = render(title, found)
    with replacing(path) as temporary:
        temporary.write_text(page, encoding="utf-8")
