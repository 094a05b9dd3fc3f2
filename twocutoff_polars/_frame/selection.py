"""The default of `verification=`: stop where having an outcome depends on the marker, and that would bias a result.

It is decided once for each biomarker. The evidence of groups adds up, so that sites may be looked at apart.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal, TypeAlias, TypeVar

import numpy as np

from twocutoff_polars import _flags
from twocutoff_polars._errors import DataError
from twocutoff_polars._frame.correction import NEGLIGIBLE, fit_by_site, gap_notes, out_of_reach
from twocutoff_polars._frame.table import Table
from twocutoff_polars._runtime.arrays import Array
from twocutoff_polars._stats.inference import ratio
from twocutoff_polars._stats.metrics import METRICS, SCALE, estimates, tabulate
from twocutoff_polars._stats.roc import area
from twocutoff_polars._stats.sample import Sample
from twocutoff_polars._stats.selection import is_selective, selection_tables, shares_by_third

About: TypeAlias = Literal["zones", "auc", "prevalence"]  # what a result rests on
T = TypeVar("T", Array, "Impact")

_ALPHA = 0.001  # for all biomarkers together
_ONE_POINT = 0.01
_ENOUGH = 20_000  # rows of a biomarker, to show any dependence that could move a result
_PROMISES = {
    "rule_out_sensitivity": "rule-out sensitivity",
    "rule_in_specificity": "rule-in specificity",
    "pct_indeterminate": "gray zone's share",
}


@dataclass(frozen=True)
class Impact:
    """What a correction for the marker would change. Those of groups add up."""

    sums: Array  # as it stands and as corrected: a 3×2 table, or a mean's numerator and denominator
    reach: Array  # the rows in a range with no outcome, and all rows

    def __add__(self, other: "Impact") -> "Impact":
        return Impact(self.sums + other.sums, self.reach + other.reach)


def check_verification(table: Table, about: About, zone: Array | None = None, targets: Iterable[str] = ()) -> None:
    """`zone` stands in for the frame's zones. `targets` are those of their rule."""
    if table.roles.verification == "correct":
        flags = [_flags.raised(unverified_range=lacking) for lacking in table.uncorrectable]
        _flags.announce(flags, table.groups.name, notes=gap_notes(table))
    elif table.roles.verification is None and (suspects := selective(evidence(table.together))):
        refuse_if_moved(suspects, impacts(table.together, about, zone), about, targets)


def evidence(table: Table) -> dict[str | None, Array]:
    """Each biomarker's table of `selection_tables`. There are none if every row has an outcome."""
    if not table.has(table.roles.outcome) or not table.height or table.outcome.min() >= 0:
        return {}
    groups = table.groups
    if table.height <= (wanted := _ENOUGH * len(set(groups.biomarkers))):
        rows = np.arange(table.height)
    else:  # evenly spaced, but out of step with any pattern of the rows
        rows = np.linspace(0, table.height, wanted + 1).astype(np.intp)
        rows = np.random.default_rng(0).integers(rows[:-1], rows[1:])
    rows = rows[~np.isnan(table.tested[rows]) & (groups.ids[rows] < len(groups))]
    if table.verified[rows].all():
        return {}
    if table.has(table.roles.subject) and table.subject is not None:  # one row of each person in each group
        rows = np.random.default_rng(0).permutation(rows[np.argsort(table.tested[rows])])
        rows = rows[np.unique(table.subject[rows] * len(groups) + groups.ids[rows], return_index=True)[1]]
    tables = selection_tables(table.tested[rows], table.verified[rows], groups.ids[rows], len(groups))
    return summed(zip(groups.biomarkers, tables, strict=True))


def summed(parts: Iterable[tuple[str | None, T]]) -> dict[str | None, T]:
    totals: dict[str | None, T] = {}
    for name, part in parts:
        totals[name] = totals[name] + part if name in totals else part
    return totals


def selective(tables: Mapping[str | None, Array]) -> dict[str | None, Array]:
    """Those biomarkers on which having an outcome clearly depends."""
    if not tables:
        return {}
    clear = is_selective(np.array(list(tables.values())), _ALPHA / len(tables))
    return {name: own for (name, own), found in zip(tables.items(), clear, strict=True) if found}


def impacts(table: Table, about: About, zone: Array | None = None) -> dict[str | None, Impact]:
    """Each biomarker's. A group with no outcome at all takes no part, as it takes none in any result."""
    groups, plain = table.groups, table.sample(table.tested)
    chance = fit_by_site(Sample(table.tested, table.verified.astype(np.int8), weight=table.weight), groups).chance
    reach = out_of_reach(table, chance).T * (groups.count(table.verified) > 0)[:, None]
    both_ways = plain, replace(plain, chance=np.where(chance == 0, 1, chance))
    if about == "zones":
        zone = table.zone if zone is None else zone
        sums = [tabulate(replace(one, zone=zone), groups.ids, len(groups), one.label_weight) for one in both_ways]
        sums[0] = sums[0] * ratio(sums[1].sum(axis=1), sums[0].sum(axis=1))[:, None]
    else:
        means = np.array([[_mean(own, about) for own in table.samples(one)] for one in both_ways])
        means = np.where((means[0] < 0.5) & (about == "auc"), 1 - means, means)
        sums = [np.column_stack([own, ~np.isnan(own)]) * reach[:, 1:] for own in means]
    return summed(zip(groups.biomarkers, map(Impact, np.nan_to_num(np.stack(sums, axis=1)), reach), strict=True))


def _mean(sample: Sample, about: About) -> float:
    cases, controls = sample.classes
    return area(sample) if about == "auc" else float(ratio(cases.total, cases.total + controls.total))


def refuse_if_moved(
    suspects: Mapping[str | None, Array], found: Mapping[str | None, Impact], about: About, targets: Iterable[str]
) -> None:
    for name, own in suspects.items():
        start = f"Having an outcome depends on {name!r}: {_in_words(shares_by_third(own))}."
        leave_out = 'pass verification="ignore" to leave them out.'
        if (unreached := ratio(*found[name].reach)) > NEGLIGIBLE:
            raise DataError(
                f"{start} {unreached:.0%} of the rows lie in a range where nobody has one, and no correction can reach "
                f"those. Verify some of them. If the rows without an outcome are another population, {leave_out}"
            )
        if consequence := _consequence(found[name], about, targets):
            without = ", and no confidence=," if "confidence" in targets else ""
            raise DataError(
                f"{start} {consequence} If the rows without an outcome are the same population, not sent for the "
                f'reference test, pass verification="correct"{without} to describe everyone. If they are another '
                f"population, {leave_out}"
            )


def _consequence(impact: Impact, about: About, targets: Iterable[str]) -> str | None:
    """A sentence on the result that moves most, if that matters."""
    if about == "zones":
        names = _PROMISES | {name[:3]: name[:3].upper() for name in targets if name in ("npv_target", "ppv_target")}
        values = estimates(impact.sums) / SCALE
        results = {label: values[:, METRICS.index(name)] for name, label in names.items()}
    else:
        results = {"AUC" if about == "auc" else "share with disease": ratio(*impact.sums.T)}
    label, (plain, corrected) = max(results.items(), key=lambda item: np.nan_to_num(np.ptp(item[1])))
    moved = abs(plain - corrected) >= _ONE_POINT
    return (
        f"Among those rows the {label} is {plain:.1%}, and among everyone tested about {corrected:.1%}."
        if moved
        else None
    )


def _in_words(shares: Sequence[float]) -> str:
    parts = zip(shares, ("lowest", "middle", "highest"), strict=True)
    return "there is one for " + ", ".join(
        f"{share:.0%} of the {part} values" for share, part in parts if share == share
    )
