"""One offline HTML file, for a reader who does not code."""

import os
from typing import Unpack

from twocutoff_polars._files import replacing
from twocutoff_polars._frame.arguments import RoleArguments
from twocutoff_polars._frame.lazy import FrameLike, as_frame
from twocutoff_polars._outputs.inputs import collected


def report(
    frame: FrameLike,
    path: str | os.PathLike[str],
    *others: FrameLike,
    title: str = "Two-cutoff biomarker report",
    intervals: FrameLike | None = None,
    **roles: Unpack[RoleArguments],
) -> None:
    """Write a self-contained HTML report on this and other classified frames. It holds no patient identifiers.

    Cutoffs whose intervals need a bootstrap show them only if the result of `intervals()` is passed in.
    """
    from twocutoff_polars._outputs.report_page import render

    tables = collected([frame, *others], roles, "marker", "outcome")
    page = render(title, tables, None if intervals is None else as_frame(intervals).lazy().collect())
    with replacing(path) as temporary:
        temporary.write_text(page, encoding="utf-8")
