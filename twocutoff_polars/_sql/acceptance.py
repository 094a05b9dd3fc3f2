"""`acceptance_cases`: invented patients, with the answers that the package gives for them.

A profile is a patient without a marker value. Profiles come from the cutoffs and the stored model, which hold no rows.
"""

import math
from collections.abc import Sequence
from itertools import product
from typing import Any

import numpy as np
import polars as pl

from twocutoff_polars._errors import check_keywords
from twocutoff_polars._frame.labels import as_text, is_text
from twocutoff_polars._frame.lazy import FrameLike
from twocutoff_polars._frame.roles import Roles
from twocutoff_polars._frame.table import Table
from twocutoff_polars._frame.varying import Covariates
from twocutoff_polars._frame.zones import ZONES, after_second_test, zone_rule
from twocutoff_polars._model.model import Model
from twocutoff_polars._model.prediction import Predictor
from twocutoff_polars._runtime.arrays import Floats, Integers, thinned
from twocutoff_polars._sql.triage import Triage, read_triage
from twocutoff_polars._stats.covariate_cutoffs import Axis, Lookup

_TRIES = 2000  # the most marker values among which to look for risks beside a cutoff
_TOO_CLOSE = 2e-5  # a database's risk may differ by 1e-5, so this near to a cutoff either zone is right

type _Profile = dict[str, Any]  # a value for each column
_SHARES = (0.5, 0.15, 0.85)  # how far along a confounder's range a typical, a low and a high value lie
_UNSEEN = "never seen"


@check_keywords
def acceptance_cases(cutoffs: FrameLike, *, model: Model | None = None) -> pl.DataFrame:
    """Invented results with their right answers, on which a laboratory checks its installation of `to_sql`.

    They lie on and beside each cutoff of each site and band, and include missing values and unseen labels. For a cutoff
    on risk they lie on both sides, but not on it. No row is a patient's.

    Args:
        cutoffs: The table that `to_sql` was given.
        model: The model that it was given, if any.

    Returns:
        The columns that the query reads, then `expected_risk` if there is a model, and then `expected_zone`.

    Examples:
        >>> rule = pl.DataFrame({"biomarker": ["ptau217"], "direction": "higher", "c_L": 0.223, "c_H": 0.378})
        >>> tc.acceptance_cases(rule).head(3).rows()
        [(0.222999, 'Negative'), (0.223, 'Indeterminate'), (0.223001, 'Indeterminate')]
    """
    triage = read_triage(cutoffs, model)
    profiles = _invent_profiles(triage)
    markers = _marker_values(triage, profiles)
    places = np.arange(profiles.height).repeat([len(own) for own in markers])
    cases = _measured(triage, profiles, places, [value for own in markers for value in own])
    values, answers = cases.get_column(triage.marker).to_numpy(), []
    (low, high), clear = _pairs(triage, cases).T, np.ones(cases.height, bool)
    if triage.model:
        risk = _risks(triage, cases)
        answers.append(pl.Series("expected_risk", risk.round(8), nan_to_null=True))
        if triage.on_risk:
            values, clear = risk, ~(np.minimum(abs(risk - low), abs(risk - high)) < _TOO_CLOSE)
    signs = np.array([entry.sign for entry in triage.entries_for(cases)])
    zone = zone_rule(values, low, high, signs, triage.closed)
    if triage.second:
        return _with_second_test(triage.second, cases, answers, zone)
    return cases.hstack([*answers, ZONES.column(zone).alias("expected_zone")]).filter(pl.Series(clear))


def _with_second_test(second: Triage, cases: pl.DataFrame, answers: list[pl.Series], zone: Integers) -> pl.DataFrame:
    """Each case without the second test, and with results on and beside its cutoffs, whether it needs it or not."""
    pairs = _pairs(second, cases)
    results = [[*sorted(set(_on_and_beside(pair))), None] for pair in pairs.tolist()]
    places = np.arange(cases.height).repeat([len(own) for own in results])
    rows = _measured(second, cases, places, [value for own in results for value in own])
    signs = np.array([entry.sign for entry in second.entries_for(rows)])
    low, high = pairs[places].T
    of_second = zone_rule(rows.get_column(second.marker).to_numpy(), low, high, signs, second.closed)
    final = ZONES.column(after_second_test(zone[places], of_second)).alias("expected_zone")
    return rows.hstack([*(own.gather(places) for own in answers), final])


def _invent_profiles(triage: Triage) -> pl.DataFrame:
    """Each site has a typical patient in each band. One of those also gets each other value, and each gap, in turn."""
    sites, bands = _sites(triage), triage.cutoffs.vary_with
    choices = _confounder_values(triage)
    typical = {name: values[0] for name, values in choices.items()}
    profiles, with_cutoffs = [], []
    for site, entry in zip(sites.to_dicts() or [{}], triage.entries_for(sites), strict=True):
        own = [typical | band | site for band in _in_each_band(bands, entry.lookup)]
        profiles += own
        with_cutoffs += own if entry.has_cutoffs else []
    first = (with_cutoffs or profiles)[0]
    if pooled := triage.cutoffs.pooled:
        new = {name: (*_unseen(sites.get_column(name)), None)[0] for name in triage.cutoffs.keys}
        profiles += [first | band | new for band in _in_each_band(bands, pooled.entries[0].lookup)]
    # With a weak marker, only a patient who is unusual in every way reaches a cutoff on risk.
    for place in (1, 2):
        profiles.append(first | {name: values[place % len(values)] for name, values in choices.items()})
    for name, axis in zip(bands, triage.cutoffs.axes, strict=True):
        choices.setdefault(name, [_UNSEEN] if axis.levels else [])
    choices |= {key.name: _unseen(key) for key in sites}
    profiles += [first | {name: value} for name, values in choices.items() for value in (*values, None)]
    kinds = {key.name: key.dtype for key in sites if not key.dtype.is_integer()}  # an unseen one may need more bits
    columns = [pl.Series(name, [own.get(name) for own in profiles], kinds.get(name), strict=False) for name in choices]
    return pl.DataFrame(columns).unique(maintain_order=True) if columns else pl.DataFrame(height=1)


def _sites(triage: Triage) -> pl.DataFrame:
    """Every group that the cutoffs or the model have. With no keys, it has one row and no column."""
    of_model = [key.gather(triage.model_groups) for key in triage.model.keys[1:]] if triage.model else []
    of_cutoffs = [key.alias(name) for name, key in triage.cutoffs.keys.items()]
    if not of_model or not of_cutoffs:
        return _plain(of_model or of_cutoffs) if of_model or of_cutoffs else pl.DataFrame(height=1)
    left, right = _plain(of_model), _plain(of_cutoffs)
    if shared := {name: dtype for name, dtype in left.schema.items() if name in right.columns}:
        right = pl.DataFrame([key.cast(shared.get(key.name, key.dtype), strict=False) for key in right])
        return left.join(right, list(shared), "full", nulls_equal=True, coalesce=True, maintain_order="left_right")
    return left.join(right, how="cross", maintain_order="left_right")


def _plain(keys: Sequence[pl.Series]) -> pl.DataFrame:
    return pl.DataFrame([as_text(key).alias(key.name) if is_text(key.dtype) else key for key in keys])


def _unseen(key: pl.Series) -> list[Any]:
    """A label of the key's type that it lacks, if one is easy to make."""
    if key.dtype.is_integer():
        return [max(key.drop_nulls(), default=0) + 1]
    return [_UNSEEN] if is_text(key.dtype) else []


def _confounder_values(triage: Triage) -> dict[str, list[Any]]:
    """The first of each confounder's values is the typical one."""
    if (model := triage.model) is None:
        return {}
    scorer = next(iter(triage.scorers.values()))
    return {
        name: _round_numbers(*ends or (0, 0)) if levels is None else [*levels, _UNSEEN]
        for name, levels, ends in zip(model.roles.confounders, model.levels, scorer.ranges, strict=True)
    }


def _round_numbers(low: float, high: float) -> list[float]:
    """Between whole numbers, they are whole too."""
    decimals = 1 - math.floor(math.log10(high - low or 1))
    if low == int(low) and high == int(high):
        decimals = min(decimals, 0)
    return [float(round(low + share * (high - low), decimals)) for share in _SHARES]


def _in_each_band(names: Sequence[str], lookup: Lookup | None) -> list[_Profile]:
    """A patient at the start of each cell, and one just short of each edge."""
    if lookup is None:
        return [{}]
    profiles = [dict(zip(names, cell, strict=True)) for cell in product(*map(_starts, lookup.axes))]
    for name, axis in zip(names, lookup.axes, strict=True):
        profiles += [profiles[0] | {name: _beside(edge)[0]} for edge in axis.edges]
    return profiles


def _starts(axis: Axis) -> Sequence[Any]:
    if axis.levels is not None:
        return axis.levels
    return [_beside(axis.edges[0])[0], *axis.edges] if axis.edges else [1.0]


def _marker_values(triage: Triage, profiles: pl.DataFrame) -> list[list[float | None]]:
    """For each profile. One that has no cutoffs takes another's values, and the first also has a missing value."""
    pairs = _pairs(triage, profiles)
    found = _beside_risks(triage, profiles, pairs) if triage.on_risk else list(map(_on_and_beside, pairs.tolist()))
    spare = next(filter(None, found), [1.0])
    values: list[list[float | None]] = [[*sorted(set(own or spare))] for own in found]
    values[0].append(None)
    return values


def _on_and_beside(pair: Sequence[float]) -> list[float]:
    return [value for cutoff in pair if np.isfinite(cutoff) for value in (cutoff, *_beside(cutoff))]


def _beside_risks(triage: Triage, profiles: pl.DataFrame, pairs: Floats) -> list[list[float]]:
    """By trying many values, since the risk of recipe="original" may fall as well as rise."""
    tried, places = _plausible_values(triage), np.arange(profiles.height)
    rows = _measured(triage, profiles, places.repeat(len(tried)), np.tile(tried, len(places)))
    found = []
    for risks, pair in zip(_risks(triage, rows).reshape(len(places), -1), pairs, strict=True):
        distances = [side * (risks - cutoff) for cutoff in pair for side in (-1, 1)]
        usable = (np.where(own > _TOO_CLOSE, own, np.inf) for own in distances)
        found.append([float(tried[own.argmin()]) for own in usable if np.isfinite(own.min())])
    return found


def _plausible_values(triage: Triage) -> Floats:
    """Short numbers across the mixtures' components. The central ones come first, and so win a tie."""
    components = (scorer.components for scorer in triage.scorers.values())
    spans = [np.linspace(means - 4 * sds, means + 4 * sds, _TRIES // 4).ravel() for _, means, sds in components]
    values = triage.model_sign * thinned(np.sort(np.concatenate(spans)), _TRIES)
    values = np.array([float(f"{value:.5g}") for value in values])
    return values[np.argsort(abs(values - np.median(values)), kind="stable")]


def _measured(
    triage: Triage, profiles: pl.DataFrame, places: Integers, values: Floats | Sequence[float | None]
) -> pl.DataFrame:
    """The profiles at these places, each with a value of the marker."""
    columns = [*(column.gather(places) for column in profiles), pl.Series(triage.marker, values, pl.Float64)]
    if triage.name_column:
        columns.insert(0, pl.Series(triage.name_column, [triage.biomarker] * len(places)))
    return pl.DataFrame(columns)


def _pairs(triage: Triage, rows: pl.DataFrame) -> Floats:
    """Each row's lower and upper cutoff."""
    frozen, groups = triage.cutoffs, triage.sites_of(rows)
    entries = frozen.of(groups)
    covariates = Covariates.like(Table(rows, Roles()), frozen.vary_with, frozen.axes)
    plain = np.array([(entry.low, entry.high) for entry in entries])
    return covariates.pairs(groups, [entry.lookup for entry in entries], plain)


def _risks(triage: Triage, rows: pl.DataFrame) -> Floats:
    """Those of `predict`, for this one of the model's biomarkers, and without its warnings."""
    assert triage.model is not None
    fitted = triage.model.roles
    roles = Roles((triage.marker,), biomarker_name=triage.name_column, by=fitted.by, confounders=fitted.confounders)
    return Predictor(triage.model).scores(Table(rows, roles)).risk


def _beside(value: float) -> tuple[float, float]:
    """Two short numbers, one on each side of the value, which differ from it in about its sixth digit."""
    decimals = 5 - math.floor(math.log10(abs(value) or 1))
    return round(value - 10.0**-decimals, decimals), round(value + 10.0**-decimals, decimals)
