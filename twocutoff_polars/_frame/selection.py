"""The default of `verification=`: stop where having an outcome depends on the marker, and that would bias a result.

It is decided once for each biomarker. The evidence of groups adds up, so that sites may be looked at apart.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Literal, TypeAlias

import numpy as np

from twocutoff_polars import _flags
from twocutoff_polars._errors import DataError
from twocutoff_polars._frame.correction import fit_by_site
from twocutoff_polars._frame.table import Table
from twocutoff_polars._runtime.arrays import Array
from twocutoff_polars._stats.inference import ratio
from twocutoff_polars._stats.metrics import METRICS, SCALE, estimates, tabulate
from twocutoff_polars._stats.roc import area
from twocutoff_polars._stats.sample import Sample
from twocutoff_polars._stats.selection import is_selective, selection_tables, shares_by_third

About: TypeAlias = Literal["zones", "auc", "prevalence"]  # what a result rests on
ByBiomarker: TypeAlias = Mapping[str | None, Array]

_ALPHA = 0.001  # for all biomarkers together
_ONE_POINT = 0.01
_ENOUGH = 20_000  # rows of a biomarker, to show any dependence that could move a result
_PROMISES = {
    "rule_out_sensitivity": "rule-out sensitivity",
    "rule_in_specificity": "rule-in specificity",
    "pct_indeterminate": "gray zone's share",
}


def check_verification(table: Table, about: About, zone: Array | None = None, targets: Iterable[str] = ()) -> None:
    """`zone` stands in for the frame's zones. `targets` are those of their rule."""
    if table.roles.verification == "correct":
        flags = [_flags.raised(unverified_range=lacking) for lacking in table.uncorrectable]
        _flags.announce(flags, table.groups.name, notes=table.correction.gaps[:5] if table.correction else ())
    elif table.roles.verification is None and (suspects := selective(evidence(table.together))):
        if about == "zones":
            tables = zone_tables(table.together, table.zone if zone is None else zone)
            refuse_if_moved(suspects, lambda name: moved_metrics(tables[name], targets))
        else:
            means = _means(table.together, about)
            label = "AUC" if about == "auc" else "share with disease"
            refuse_if_moved(suspects, lambda name: {label: ratio(means[name][:2], means[name][2])})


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


def summed(parts: Iterable[tuple[str | None, Array]]) -> dict[str | None, Array]:
    totals: dict[str | None, Array] = {}
    for name, part in parts:
        totals[name] = totals.get(name, 0) + np.asarray(part)
    return totals


def selective(tables: ByBiomarker) -> dict[str | None, Array]:
    """Those biomarkers on which having an outcome clearly depends."""
    if not tables:
        return {}
    clear = is_selective(np.array(list(tables.values())), _ALPHA / len(tables))
    return {name: own for (name, own), found in zip(tables.items(), clear, strict=True) if found}


def zone_tables(table: Table, zone: Array) -> dict[str | None, Array]:
    """Each biomarker's 3×2 table as it stands and as corrected, both scaled to all of its rows."""
    groups, samples = table.groups, _both_ways(table, table.tested)
    tables = [tabulate(replace(one, zone=zone), groups.ids, len(groups), one.label_weight) for one in samples]
    tables[0] = np.nan_to_num(tables[0] * ratio(tables[1].sum(axis=1), tables[0].sum(axis=1))[:, None])
    return summed(zip(groups.biomarkers, np.stack(tables, axis=1), strict=True))


def moved_metrics(tables: Array, targets: Iterable[str]) -> dict[str, Array]:
    names = _PROMISES | {name[:3]: name[:3].upper() for name in targets if name in ("npv_target", "ppv_target")}
    values = estimates(tables) / SCALE
    return {label: values[:, METRICS.index(name)] for name, label in names.items()}


def refuse_if_moved(suspects: ByBiomarker, measure: Callable[[str | None], Mapping[str, Array]]) -> None:
    """`measure` gives some results of a biomarker, each as it stands and as corrected."""
    for name, own in suspects.items():
        label, (plain, corrected) = max(measure(name).items(), key=lambda item: np.nan_to_num(np.ptp(item[1])))
        if abs(plain - corrected) >= _ONE_POINT:
            raise DataError(
                f"Having an outcome depends on {name!r}: {_in_words(shares_by_third(own))}. Among those rows the "
                f"{label} is {plain:.1%}, and among everyone tested about {corrected:.1%}. If the rows without an "
                'outcome are the same population, not sent for the reference test, pass verification="correct" to '
                'describe everyone. If they are another population, pass verification="ignore" to leave them out.'
            )


def _in_words(shares: Sequence[float]) -> str:
    parts = zip(shares, ("lowest", "middle", "highest"), strict=True)
    return "there is one for " + ", ".join(
        f"{share:.0%} of the {part} values" for share, part in parts if share == share
    )


def _both_ways(table: Table, values: Array) -> tuple[Sample, Sample]:
    """The rows as they stand, and corrected for the marker alone."""
    verified = Sample(table.tested, table.verified.astype(np.int8), weight=table.weight)
    plain = table.sample(values)
    return plain, replace(plain, chance=fit_by_site(verified, table.groups, find_gaps=False).chance)


def _means(table: Table, about: About) -> dict[str | None, Array]:
    """For each biomarker: the sum over its rows of their group's result, both ways, and the number of those rows."""

    def result(sample: Sample) -> float:
        cases, controls = sample.classes
        return area(sample) if about == "auc" else float(ratio(cases.total, cases.total + controls.total))

    plain, corrected = (table.samples(one) for one in _both_ways(table, table.tested))
    results = np.array([(result(a), result(b), 1) for a, b in zip(plain, corrected, strict=True)])
    if about == "auc":
        results[:, :2] = np.where(results[:, :1] < 0.5, 1 - results[:, :2], results[:, :2])
    sizes = np.where(np.isnan(results).any(axis=1), 0, list(map(len, plain)))
    return summed(zip(table.groups.biomarkers, np.nan_to_num(results) * sizes[:, None], strict=True))
