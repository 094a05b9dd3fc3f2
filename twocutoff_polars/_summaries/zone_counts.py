"""How many rows fall in each zone."""

from functools import partial
from typing import Unpack

import numpy as np
import polars as pl

from twocutoff_polars._errors import check_keywords, check_proportion
from twocutoff_polars._frame.lazy import ArrowStream, FrameT
from twocutoff_polars._frame.roles import Names, Overrides, RareRoles
from twocutoff_polars._frame.table import Table
from twocutoff_polars._frame.zones import ZONES
from twocutoff_polars._stats.proportions import Counts
from twocutoff_polars._stats.sample import Sample
from twocutoff_polars._summaries.common import classified, summarise, texts


@check_keywords
def count_zones(
    frame: FrameT | ArrowStream,
    *,
    level: float = 0.95,
    biomarker: Names | None = None,
    by: Names | None = None,
    **roles: Unpack[RareRoles],
) -> FrameT:
    """The number and the share of rows in each zone. It needs no outcome.

    Every classified row counts, verified or not, and train and test rows count together. The interval is Wilson's, at
    the effective sample size.
    A role that is not given is taken from the earlier steps.

    Args:
        frame: A frame with zones.
        level: The confidence level.
        biomarker: The marker's column, or a list of them.
        by: Key columns, such as the site and the month. `by=[]` pools all rows.
        **roles: The rarer roles, such as `subject` and `weights`.

    Returns:
        A row for each group and `zone`: the number of rows `n`, and their weighted `share` of the group's classified
        rows, from 0 to 1, with `lower` and `upper`.

    Examples:
        >>> zones = tc.classify(pl.DataFrame({"x": [1, 2, 3, 4, 5]}), "x", 2.5, 3.5)
        >>> tc.count_zones(zones).select("zone", "n", "share").rows()
        [('Negative', 2, 0.4), ('Indeterminate', 1, 0.2), ('Positive', 2, 0.4)]
    """
    level = check_proportion("level", level)
    call = classified(frame, Overrides(biomarker, by=by, **roles))
    call.require("subject", "weights")
    return summarise(call, partial(count_zones_table, level=level), about=None, apart=False)


def count_zones_table(table: Table, level: float = 0.95) -> pl.DataFrame:
    table = table.together
    alike = np.zeros(table.height, np.int8)
    sample = Sample(table.score, alike, subject=table.subject, zone=table.zone, weight=table.weight)
    counts = Counts(sample, table.groups.ids, len(table.groups))
    share, lower, upper = counts.zone_shares(level)
    zones = texts(ZONES.words, len(table.groups)).cast(ZONES.dtype)
    return table.groups.table(
        {"zone": zones, "n": counts.rows[:, ::2], "share": share, "lower": lower, "upper": upper}, each=3
    )
