"""`baseline`: the distributions of a study's cases and controls, as a table to keep, and its reader."""

from typing import NamedTuple, Unpack

import numpy as np
import polars as pl

from twocutoff_polars import _flags
from twocutoff_polars._errors import FormatError, OptionError, check_keywords
from twocutoff_polars._frame.groups import Groups, have_no_site
from twocutoff_polars._frame.labels import same_names
from twocutoff_polars._frame.lazy import ArrowStream, FrameT
from twocutoff_polars._frame.numbers import numbers
from twocutoff_polars._frame.roles import Column, Names, Overrides, RareRoles
from twocutoff_polars._frame.table import Table
from twocutoff_polars._stats.marker_shift import SCORES, Distribution, Values
from twocutoff_polars._stats.sample import CASE, CONTROL, Sample
from twocutoff_polars._summaries.common import classified, summarise

FORMAT = 1
FEWEST_IN_CLASS = 10  # people, so that no quantile rests on one of them
_COLUMNS = ("normal_score", "controls", "cases", "n_controls", "n_cases", "format")


class Classes(NamedTuple):
    controls: Distribution
    cases: Distribution


@check_keywords
def baseline(
    zones: FrameT | ArrowStream,
    *,
    biomarker: Names | None = None,
    outcome: Column | None = None,
    by: Names | None = None,
    **roles: Unpack[RareRoles],
) -> FrameT:
    """Each group's distribution of the marker in cases and in controls, with which `monitor` compares new results.

    The quantiles are smoothed, and leave out the two people at each end, so the table holds nobody's own value. A group
    with fewer than ten cases or ten controls is left out, with a warning. Rows with no site count only under
    `by=[]`. Train and test rows count together.
    A role that is not given is taken from the earlier steps.

    Args:
        zones: The study: a frame with zones and an outcome.
        biomarker: The marker's column, or a list of them.
        outcome: The column that says who has the disease.
        by: Key columns, such as the site. `by=[]` pools all rows.
        **roles: The rarer roles, such as `subject` and `weights`.

    Returns:
        A row for each group and `normal_score` from -4 to 4: the quantiles `controls` and `cases`, the effective sample
        sizes `n_controls` and `n_cases`, and the table's `format`.

    Examples:
        >>> zones = tc.cutoffs_empirical(tc.datasets.registry(1, 1000), "ptau217", "amyloid")
        >>> tc.baseline(zones).filter(normal_score=0).select(pl.col("controls", "cases").round(2)).row(0)
        (0.15, 0.47)
    """
    call = classified(zones, Overrides(biomarker, outcome, by, **roles))
    call.require("marker", "outcome", "subject")
    return summarise(call, baseline_table, apart=False)


def baseline_table(table: Table) -> pl.DataFrame:
    table = table.together
    found = [_classes_of(sample) for sample in table.samples(table.sample(table.marker, "subject"))]
    _flags.announce([_flags.raised(no_baseline=own is None) for own in found], table.groups.name)
    no_site = have_no_site(table.groups.keys, len(found))  # such a group would be read back as the pooled one
    kept = {group: own for group, own in enumerate(found) if own and not no_site[group]}
    quantiles = np.array([[one.quantiles for one in own] for own in kept.values()]).reshape(-1, 2, len(SCORES))
    sizes = np.array([[one.size for one in own] for own in kept.values()], float).reshape(-1, 2).round(1)
    columns = (
        np.tile(SCORES, len(kept)),
        *quantiles.swapaxes(0, 1),
        *sizes.T.repeat(len(SCORES), axis=1),
        np.full(len(kept) * len(SCORES), FORMAT),
    )
    groups = np.array(list(kept), np.intp).repeat(len(SCORES))
    return table.groups.table(dict(zip(_COLUMNS, columns, strict=True)), groups)


def _classes_of(sample: Sample) -> Classes | None:
    def distribution(label: int) -> Distribution | None:
        own = sample.take((sample.outcome == label) & (sample.label_weight_or_ones() > 0))
        return Distribution.of(Values.of(own)) if own.people(label) >= FEWEST_IN_CLASS else None

    controls, cases = distribution(CONTROL), distribution(CASE)
    return Classes(controls, cases) if controls and cases else None


class Baseline:
    """A table from `baseline`, whose rows may be in any order, and whose keys may have been read as other types.

    Attributes:
        keys: Each group's biomarker and site keys. Columns before `biomarker`, such as row numbers, are not keys.
        classes: Each group's distributions.
    """

    def __init__(self, rows: pl.DataFrame) -> None:
        columns = dict(zip(map(str, same_names(rows.columns, ("biomarker", *_COLUMNS))), rows, strict=True))
        if "format" in columns and (newest := numbers(columns["format"]).to_numpy().max(initial=0)) > FORMAT:
            raise FormatError(
                f"The baseline has format {newest:g}, and this release reads up to {FORMAT}. Upgrade twocutoff_polars."
            )
        if lacking := [name for name in ("biomarker", *_COLUMNS) if name not in columns]:
            raise OptionError(f"baseline takes the table from baseline(). This one has no column {lacking[0]!r}.")
        names = list(columns)[list(columns).index("biomarker") :]
        groups = Groups({name: columns[name] for name in names if name not in _COLUMNS}, rows.height)
        values = np.array([numbers(columns[name]).to_numpy() for name in _COLUMNS])
        self.keys, self._pooled = groups.keys, np.flatnonzero(have_no_site(groups.keys, len(groups)))
        self.classes: list[Classes] = []
        for group in range(len(groups)):
            own = values[:, groups.rows(group)]
            scores, controls, cases, *sizes, _ = own = own[:, own[0].argsort()]
            whole = np.array_equal(scores, SCORES) and np.isfinite(own).all() and (own[3:] > 0).all()
            if not (whole and (np.diff(own[1:3]) > 0).all()):
                raise FormatError(
                    f"The baseline is damaged at {groups.name(group)}: it needs one row for each normal_score from -4 "
                    "to 4, with rising quantiles. Keep the table from baseline() whole, with all its keys and digits."
                )
            self.classes.append(Classes(Distribution(controls, sizes[0][0]), Distribution(cases, sizes[1][0])))

    @property
    def sites(self) -> list[str]:
        return [name for name in self.keys if name != "biomarker"]

    def of(self, groups: Groups, sites: tuple[str, ...]) -> list[tuple[Classes | None, bool]]:
        """Each group's classes, and whether they are the pooled ones, whose site keys are all null.

        `sites` are the groups' own names for those keys.
        """
        keys = dict(zip(("biomarker", *sites), self.keys.values(), strict=True))
        spare = groups.places_among({"biomarker": keys["biomarker"].gather(self._pooled)})
        places = [
            self._pooled[other] if own is None and other is not None else own
            for own, other in zip(groups.places_among(keys), spare, strict=True)
        ]
        return [(None, False) if place is None else (self.classes[place], place in self._pooled) for place in places]
