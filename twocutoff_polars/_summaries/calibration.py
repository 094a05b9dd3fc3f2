"""Whether a risk can be taken at its word."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import polars as pl

from twocutoff_polars import _flags
from twocutoff_polars._errors import check_keywords, check_proportion
from twocutoff_polars._frame.lazy import ArrowStream, FrameT
from twocutoff_polars._frame.preparation import prepare
from twocutoff_polars._frame.roles import Direction, Labels, Names, Overrides, Verification
from twocutoff_polars._frame.table import Table
from twocutoff_polars._stats.calibration import MEASURES, Calibration, Estimate
from twocutoff_polars._stats.risks import CalibrationBins, calibration_bins
from twocutoff_polars._summaries.common import SMALL_SAMPLE, flags_column, pools_sites, summarise, texts


@check_keywords
def calibration(
    frame: FrameT | ArrowStream,
    *,
    level: float = 0.95,
    biomarker: Names | None = None,
    biomarker_name: str | None = None,
    outcome: str | None = None,
    positive: Labels | None = None,
    negative: Labels | None = None,
    by: Names | None = None,
    subject: str | None = None,
    weights: str | None = None,
    verification: Verification | None = None,
    direction: Direction | None = None,
    risk: str | None = None,
) -> FrameT:
    """How well the adjusted risk agrees with the outcome.

    A true risk has an `intercept` of 0, a `slope` of 1, an `observed_expected` ratio of 1 and an `ici` near 0. The
    lower the `brier` score, the better. The definitions are those of R's CalibrationCurves.
    A role that is not given is taken from the earlier steps.

    Args:
        frame: The result of `adjust` or `Model.predict`, or any frame with `risk=` and `outcome=`.
        level: The confidence level.
        biomarker: The marker's column, or a list of them.
        biomarker_name: For long data, the column that names each row's biomarker.
        outcome: The column that says who has the disease.
        positive: The outcome label or labels that mean disease.
        negative: Those that mean its absence.
        by: Key columns, such as the site. `by=[]` pools all rows.
        subject: The column that identifies a person with repeat visits.
        weights: A column of sampling weights: how many people of the population each row stands for.
        verification: Where the marker decided who got an outcome, "correct" for that, or "ignore" the other rows.
        direction: "auto", "higher" or "lower", or a mapping from biomarker to one of those.
        risk: A column of probabilities, in place of `adjusted_risk`.

    Returns:
        A row for each group and `metric`: `estimate`, `lower`, `upper` and `flags`.

    Examples:
        >>> rows = pl.DataFrame({"p": [0.25] * 4 + [0.75] * 4, "ill": [0, 0, 0, 1, 0, 1, 1, 1]})
        >>> found = tc.calibration(rows, risk="p", outcome="ill")
        >>> found.filter(pl.col("metric").is_in(["slope", "brier"]))["estimate"].round(4).to_list()
        [1.0, 0.1875]
    """
    level = check_proportion("level", level)
    roles = Overrides(
        biomarker, biomarker_name, outcome, positive, negative, by, subject, weights, verification, direction, risk
    )
    call = prepare(frame, roles)
    call.require("risk", "outcome", "subject")
    return summarise(call, partial(calibration_table, level=level), about="prevalence")


def calibration_table(table: Table, level: float = 0.95) -> pl.DataFrame:
    groups, samples = table.groups, table.samples(table.sample(table.risk, "subject"))
    uncorrectable = table.uncorrectable

    pooled = pools_sites(table)

    def of_group(group: int) -> tuple[list[Estimate], list[str]]:
        own = Calibration(samples[group], level)
        return own.measures(), _flags.raised(
            these_sites_only=pooled[group],
            small_sample=0 < own.fewest < SMALL_SAMPLE,
            unverified_range=uncorrectable[group],
        )

    found = groups.each(of_group)
    estimate, lower, upper = np.array([measures for measures, _ in found], float).reshape(-1, 3).T
    columns = {
        "metric": texts(MEASURES, len(groups)),
        "estimate": estimate,
        "lower": lower,
        "upper": upper,
        "flags": flags_column(flags for _, flags in found for _ in MEASURES),
    }
    return groups.table(columns, each=len(MEASURES))


def calibration_curves(table: Table, groups: Sequence[int]) -> dict[int, CalibrationBins]:
    samples = table.samples(table.sample(table.risk, "subject"))
    return {group: calibration_bins(samples[group], 0.95) for group in groups}
