"""Verification bias on a frame: the default, which stops for it, and `verification="correct"`, which weighs it away.

The correction is by inverse probability weights. The first call that needs each row's probability of verification
estimates it, and a step stores it, since rows that are filtered later may no longer show it.
"""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from twocutoff_polars._errors import DataError, listing
from twocutoff_polars._frame.checksum import Changes
from twocutoff_polars._frame.groups import Groups
from twocutoff_polars._frame.history import PROBABILITY_COLUMN
from twocutoff_polars._frame.reading import Reader
from twocutoff_polars._frame.stacking import source_rows
from twocutoff_polars._runtime.arrays import Array, Floats, Integers, logit
from twocutoff_polars._stats.inference import ratio
from twocutoff_polars._stats.proportions import GRAY, METRICS, SCALE, estimates
from twocutoff_polars._stats.sample import Sample
from twocutoff_polars._stats.verification import (
    auc_of_levels,
    fit_probabilities,
    is_selective,
    post_stratified,
    selection_tables,
    shares_by_third,
    strata_tables,
    unverified_rows,
)

type About = Literal["zones", "auc", "prevalence"]  # what a result rests on
type ByBiomarker = dict[str | None, Array]  # tables that add up over groups, so that sites may be read apart

NEGLIGIBLE = 0.01  # the share of a group that may have no probability at all, and by which a result may be off
LARGEST_PANEL = 30  # markers, each of which may have led to the others' verification; the time grows with the cube
_ENOUGH = 20_000  # rows of a biomarker, to show any dependence that could move a result
_PROMISES = {
    "rule_out_sensitivity": "rule-out sensitivity",
    "rule_in_specificity": "rule-in specificity",
    "pct_indeterminate": "gray zone's share",
}


# The correction


@dataclass(frozen=True)
class Correction:
    probability: Floats  # 0 in a range of values in which nobody has an outcome
    whole: bool = True  # whether the rows without an outcome are all still there

    @property
    def positive(self) -> Floats:
        """A row that had no chance has no outcome to weigh, so 1 will do for it."""
        return np.where(self.probability == 0, 1, self.probability)


def correction_of(reader: Reader, changes: Changes, for_step: bool) -> Correction:
    """The stored probabilities, unless the call begins another analysis, or is a step that has more to go by."""
    roles, history = reader.roles, reader.history
    if not reader.ours(PROBABILITY_COLUMN):
        _check_whole_panel(reader)
        panel = _panel(reader)
        _check_not_corrected_already(reader, panel)
        return Correction(_estimate(reader, panel, []))
    same_outcome = history.roles.outcome in (None, roles.outcome)
    anew = history.roles.outcome is None or not reader.ours("direction")  # as for `adjust`, or for another marker
    edited = bool(changes.outcomes_edited or changes.added or changes.columns)
    if anew or not same_outcome or (for_step and edited):
        if same_outcome and _is_thinned(reader):
            raise DataError(
                "The rows without an outcome have gone since an earlier step, so the probability of having one cannot "
                f"be estimated again. Run this step on all rows. If all were verified, drop {PROBABILITY_COLUMN!r}."
            )
        return Correction(_estimate(reader, _panel(reader), _earlier(reader)))
    knows_more = not {*roles.by} <= {*history.sites} or roles.second not in (None, history.roles.second)
    if for_step and knows_more and not _is_thinned(reader):
        return Correction(_estimate(reader, _panel(reader), _earlier(reader)))

    stored = reader.floats(PROBABILITY_COLUMN)
    weight = 1 if reader.weight is None else reader.weight / reader.weight.mean()
    # Among the rows that they were fitted to, the probabilities add up to the number verified.
    whole = bool(abs(np.nansum(weight * (reader.verified - stored))) < 1e-3 + 1e-6 * reader.height)
    if changes.outcomes_edited and not whole:
        raise DataError(
            f"Outcomes in {roles.outcome!r} have changed since a step estimated {PROBABILITY_COLUMN!r}, so that no "
            "longer says who was verified. Run the step again."
        )
    return Correction(stored, whole)


def stabilised(reader: Reader, correction: Correction) -> Floats | None:
    """For a risk model: the probability, over what the model's own marker and confounders say of it.

    Selection on those does not bias a risk, so weighing for it would only add variance. None if there is no other.
    """
    if not reader.ours(PROBABILITY_COLUMN) and len(reader.grouped(())) < 2:
        return None
    relative = correction.positive / Correction(_estimate(reader, [], [])).positive
    return None if np.allclose(relative[~np.isnan(relative)], 1) else relative


def gap_note(reader: Reader, group: int, correction: Correction) -> str:
    values = reader.tested[reader.groups.rows(group, (correction.probability == 0) & reader.counted)]
    return (
        f"At {reader.groups.name(group)}, {len(values):,} row(s) with values from {values.min():.4g} to "
        f"{values.max():.4g} lie where nobody at their site has an outcome."
    )


def _estimate(reader: Reader, panel: Sequence[Floats], earlier: Sequence[Floats]) -> Floats:
    """For each biomarker at each site: from its values, the other markers' ranks, `earlier`, and the confounders."""
    numeric = (*panel, *earlier)
    predictors = (*numeric, *(confounder.values for confounder in reader.confounders))
    categorical = (*[False] * len(numeric), *(confounder.levels is not None for confounder in reader.confounders))
    sample = Sample(reader.tested, reader.verified.astype(np.int8), predictors, categorical, weight=reader.weight)
    sites = reader.grouped(dict.fromkeys((*filter(reader.has, reader.history.sites), *reader.roles.by)))
    probability = np.where(np.isnan(sample.marker), np.nan, sample.outcome)
    for site in range(len(sites)):
        rows = sites.row_numbers(site, ~np.isnan(sample.marker) & reader.counted)
        for values in (sample.marker, *numeric):
            rows = rows[~unverified_rows(values[rows], reader.verified[rows])]
        own = sample.take(rows)
        if own.outcome.any() and not own.outcome.all():
            own = replace(
                own, confounders=(*map(_ranks, own.confounders[: len(panel)]), *own.confounders[len(panel) :])
            )
            probability[rows] = fit_probabilities(own.recoded(own.levels()))
    return probability


def _earlier(reader: Reader) -> list[Floats]:
    """The log odds of the stored probabilities, which keep what markers and columns that have gone would show."""
    if not reader.has(PROBABILITY_COLUMN):
        return []
    return [logit(reader.floats(PROBABILITY_COLUMN), 1e-6).astype(np.float32)]


def _is_thinned(reader: Reader) -> bool:
    """Whether most of the unverified rows, which the stored probabilities imply, have been filtered out."""
    if not reader.has(PROBABILITY_COLUMN):
        return False
    stored = reader.floats(PROBABILITY_COLUMN)
    implied = np.sum(1 / stored[reader.verified & (stored > 0)] - 1)
    return bool(np.count_nonzero(~reader.verified & (stored > 0)) + 1 < implied / 4)


def _check_not_corrected_already(reader: Reader, panel: Sequence[Floats]) -> None:
    """Sampling weights that are close to the inverse probabilities, in size and in pattern, are those.

    The probabilities are here those of the rows, since such weights may say anything of the rows without an outcome.
    """
    if reader.weight is None:
        return
    roles = replace(reader.roles, weights=None, confounders=reader.roles.confounders if reader.corrects else ())
    probability = _estimate(Reader(reader.rows, roles, reader.history), panel, [])
    if not (rows := reader.verified & reader.counted & (probability > 0)).any():
        return
    needed = -np.log(probability[rows])
    if np.mean((np.log(reader.weight[rows]) - needed) ** 2) < needed.var() / 4:
        raise DataError(
            f"The weights {reader.roles.weights!r} already undo the selection: they are close to one over the "
            'probability of having an outcome. Pass verification="ignore", so that it is corrected once, by them.'
        )


def _check_whole_panel(reader: Reader) -> None:
    present = set(reader.grouped(()).biomarkers)
    if reader.roles.stacked and present and (gone := [name for name in reader.roles.markers if name not in present]):
        raise DataError(
            f"The rows of {listing(map(repr, gone))} have been filtered out, and may have decided who was verified. "
            'Pass verification="correct" to the step, and filter afterwards.'
        )


def _panel(reader: Reader) -> list[Floats]:
    """For each row, the same person's other markers. Visits in long data are averaged."""
    groups = reader.grouped(())
    if len(groups) < 2:
        return [reader.second] if reader.roles.second else []
    if reader.roles.stacked and reader.has("source_row"):
        person: Integers = np.unique(source_rows(reader), return_inverse=True)[1]
    elif reader.has(reader.roles.subject) and reader.subject is not None:
        person = reader.subject
    else:
        return []
    if len(groups) > LARGEST_PANEL:
        raise DataError(
            f'verification="correct" takes up to {LARGEST_PANEL} biomarkers, and there are {len(groups):,}. Run them '
            "in parts, and list those that decided who was verified in every part."
        )
    which, measured = groups.on_rows(np.arange(len(groups)), 0), ~np.isnan(reader.marker)
    cells, size = (person * len(groups) + which)[measured], (person.max() + 1) * len(groups)
    means = ratio(np.bincount(cells, reader.marker[measured], size), np.bincount(cells, minlength=size))
    return [means.reshape(-1, len(groups))[person, (which + turn) % len(groups)] for turn in range(1, len(groups))]


def _ranks(values: Array) -> Floats:
    return np.where(np.isnan(values), np.nan, np.unique(values, return_inverse=True)[1]).astype(np.float32)


# The default


def stop_if_biased(
    reader: Reader, about: About, targets: Collection[str], zone: Integers | None, derived_in: Groups | None
) -> None:
    """Where having an outcome depends on the marker, and that moves the result.

    `targets` are those of the zones, and `derived_in` the groups whose own rows set their cutoffs.
    """
    if suspects := selective(selection_evidence(reader, zone, derived_in)):
        _check_not_corrected_already(reader, [])
        refuse_if_moved(suspects, strata_of(reader, zone), about, targets, reader.roles.weights)


def selection_evidence(reader: Reader, zone: Integers | None = None, derived_in: Groups | None = None) -> ByBiomarker:
    """Each biomarker's table of `selection_tables`. There are none if every row has an outcome."""
    if not reader.has(reader.roles.outcome) or not reader.height or reader.outcome.min() >= 0:
        return {}
    groups = reader.groups
    if reader.height <= (wanted := _ENOUGH * len(set(groups.biomarkers))):
        rows = np.arange(reader.height)
    else:  # evenly spaced, but out of step with any pattern of the rows
        rows = np.linspace(0, reader.height, wanted + 1).astype(np.intp)
        rows = np.random.default_rng(0).integers(rows[:-1], rows[1:])
    rows = rows[~np.isnan(reader.tested[rows]) & reader.counted[rows] & (groups.ids[rows] < len(groups))]
    if reader.verified[rows].all():
        return {}
    if reader.has(reader.roles.subject) and reader.subject is not None:  # one row of each person in each group
        rows = np.random.default_rng(0).permutation(rows[np.argsort(reader.tested[rows])])
        rows = rows[np.unique(reader.subject[rows] * len(groups) + groups.ids[rows], return_index=True)[1]]
    verified = reader.verified[rows]
    gray = np.zeros(len(rows), bool) if zone is None else zone[rows] == GRAY
    on_cutoff = np.zeros(len(rows))
    if derived_in is not None:
        # Verified rows place the cutoffs, so at each end of a gray zone one is in or out by construction.
        site, seen = derived_in.ids[rows], gray & verified
        on_cutoff = seen * 2 / np.maximum(np.bincount(site, seen), 2)[site]
    tables = selection_tables(reader.tested[rows], verified, gray, on_cutoff, groups.ids[rows], len(groups))
    return summed(zip(groups.biomarkers, tables, strict=True))


def summed(parts: Iterable[tuple[str | None, Array]]) -> ByBiomarker:
    totals: ByBiomarker = {}
    for name, part in parts:
        totals[name] = totals[name] + part if name in totals else part
    return totals


def selective(tables: ByBiomarker) -> ByBiomarker:
    """Those biomarkers on which having an outcome clearly depends."""
    if not tables:
        return {}
    clear = is_selective(np.array(list(tables.values())))
    return {name: own for (name, own), found in zip(tables.items(), clear, strict=True) if found}


def strata_of(reader: Reader, zone: Integers | None) -> ByBiomarker:
    """Each biomarker's `strata_tables`. A group with no outcome at all takes no part, as it takes none in a result."""
    groups, tables = reader.groups, []
    zone = np.zeros(reader.height, np.int8) if zone is None else zone
    sample = replace(reader.plain_sample(reader.tested), zone=zone)
    usable = ~np.isnan(reader.tested) & (zone >= 0) & (reader.verified == (reader.outcome >= 0))
    for group in range(len(groups)):
        own = sample.take(groups.rows(group, usable))
        tables.append(strata_tables(own) * (own.outcome >= 0).any())
    return summed(zip(groups.biomarkers, tables, strict=True))


def refuse_if_moved(
    suspects: ByBiomarker, strata: ByBiomarker, about: About, targets: Collection[str], weights: str | None
) -> None:
    leave_out = 'pass verification="ignore" to leave them out.'
    if weights:
        leave_out += f" Pass that too if the weights {weights!r} already undo the selection."
    for name, evidence in suspects.items():
        start = f"Having an outcome depends on {name!r}: {_in_words(shares_by_third(evidence))}."
        if (unreached := ratio(strata[name][..., -1].sum(), strata[name].sum())) > NEGLIGIBLE:
            raise DataError(
                f"{start} {unreached:.0%} of the rows lie in a range where nobody has one, and no correction can reach "
                f"those. Verify some of them. If the rows without an outcome are another population, {leave_out}"
            )
        results = _both_ways(strata[name], about, targets)
        label, (plain, corrected) = max(results.items(), key=lambda item: np.nan_to_num(np.ptp(item[1])))
        if abs(plain - corrected) >= NEGLIGIBLE:
            without = ", and no confidence=," if "confidence" in targets else ""
            raise DataError(
                f"{start} Among those rows the {label} is about {plain:.1%}, and among everyone tested about "
                f"{corrected:.1%}. If the rows without an outcome are the same population, not sent for the reference "
                f'test, pass verification="correct"{without} to describe everyone. If they are another population, '
                f"{leave_out}"
            )


def _both_ways(strata: Floats, about: About, targets: Collection[str]) -> dict[str, Floats]:
    """The results that are at stake, among the verified and among everyone."""
    tables = np.array([strata[..., :2], post_stratified(strata)])
    if about == "auc":
        return {"AUC": auc_of_levels(tables.sum(axis=2))}
    if about == "prevalence":
        return {"share with disease": ratio(tables[..., 1].sum(axis=(1, 2)), tables.sum(axis=(1, 2, 3)))}
    names = _PROMISES | {name[:3]: name[:3].upper() for name in targets if name in ("npv_target", "ppv_target")}
    values = estimates(tables.sum(axis=1).reshape(2, 6)) / SCALE
    return {label: values[:, METRICS.index(name)] for name, label in names.items()}


def _in_words(shares: Floats) -> str:
    parts = zip(shares, ("lowest", "middle", "highest"), strict=True)
    return "there is one for " + ", ".join(
        f"{share:.0%} of the {part} values" for share, part in parts if share == share
    )
