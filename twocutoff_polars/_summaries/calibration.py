"""`calibration`: how well a risk agrees with the outcome."""

from collections.abc import Sequence
from functools import partial
from typing import Unpack

import numpy as np
import polars as pl

from twocutoff_polars import _flags
from twocutoff_polars._errors import check_keywords, check_proportion
from twocutoff_polars._frame.call import prepare
from twocutoff_polars._frame.lazy import ArrowStream, FrameT
from twocutoff_polars._frame.roles import (
    Column,
    Names,
    Overrides,
    RolesWithDirection,
)
from twocutoff_polars._frame.table import Table
from twocutoff_polars._runtime.threads import map_on_threads
from twocutoff_polars._stats.calibration import MEASURES, Calibration, CalibrationBins, Estimate, calibration_bins
from twocutoff_polars._summaries.common import SMALL_SAMPLE, flags_column, summarise, texts


@check_keywords
def calibration(
    frame: FrameT | ArrowStream,
    *,
    level: float = 0.95,
    biomarker: Names | None = None,
    outcome: Column | None = None,
    by: Names | None = None,
    **roles: Unpack[RolesWithDirection],
) -> FrameT:
    """How well the adjusted risk agrees with the outcome.

    A true risk has an `intercept` of 0, a `slope` of 1, an `observed_expected` ratio of 1 and an `ici` near 0. The
    lower the `brier` score, the better. The definitions are those of R's CalibrationCurves.
    A role that is not given is taken from the earlier steps.

    Args:
        frame: The result of `adjust` or `Model.predict`, or any frame with `risk=` and `outcome=`.
        level: The confidence level.
        biomarker: The marker's column, or a list of them.
        outcome: The column that says who has the disease.
        by: Key columns, such as the site. `by=[]` pools all rows.
        **roles: The rarer roles, such as `subject` and `weights`.

    Returns:
        A row for each group and `metric`: `estimate`, `lower`, `upper`, `flags` and `apparent`. That marks the rows
        that the model was fitted to, and is null for a risk from outside the package.

    Examples:
        >>> rows = pl.DataFrame({"p": [0.25] * 4 + [0.75] * 4, "ill": [0, 0, 0, 1, 0, 1, 1, 1]})
        >>> found = tc.calibration(rows, risk="p", outcome="ill")
        >>> found.filter(pl.col("metric").is_in(["slope", "brier"]))["estimate"].round(4).to_list()
        [1.0, 0.1875]
    """
    level = check_proportion("level", level)
    overrides = Overrides(biomarker, outcome, by, **roles)
    call = prepare(frame, overrides)
    call.require("risk", "outcome", "subject")
    return summarise(call, partial(calibration_table, level=level), about="prevalence")


def calibration_table(table: Table, level: float = 0.95) -> pl.DataFrame:
    groups, samples = table.groups, table.samples(table.sample(table.risk, "subject"))
    uncorrectable = table.uncorrectable

    pooled = table.provenance.pools_sites

    def of_group(group: int) -> tuple[list[Estimate], list[str]]:
        own = Calibration(samples[group], level)
        return own.measures(), _flags.raised(
            these_sites_only=pooled[group],
            small_sample=0 < own.fewest < SMALL_SAMPLE,
            unverified_range=uncorrectable[group],
        )

    found = map_on_threads(of_group, range(len(groups)), samples.threads)
    estimate, lower, upper = np.array([measures for measures, _ in found], float).reshape(-1, 3).T
    columns = {
        "metric": texts(MEASURES, len(groups)),
        "estimate": estimate,
        "lower": lower,
        "upper": upper,
        "flags": flags_column(flags for _, flags in found for _ in MEASURES),
        "apparent": table.provenance.apparent_risk.gather(np.arange(len(groups)).repeat(len(MEASURES))),
    }
    return groups.table(columns, each=len(MEASURES))


def calibration_curves(table: Table, groups: Sequence[int]) -> dict[int, CalibrationBins]:
    samples = table.samples(table.sample(table.risk, "subject"))
    return {group: calibration_bins(samples[group], 0.95) for group in groups}
