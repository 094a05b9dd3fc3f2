"""`acceptance_cases`: invented results, with the answers that the package gives for them."""

from collections.abc import Sequence

import numpy as np
import polars as pl

from twocutoff_polars._errors import check_keywords
from twocutoff_polars._frame.lazy import FrameLike
from twocutoff_polars._frame.roles import Roles
from twocutoff_polars._frame.table import Table
from twocutoff_polars._frame.varying import Covariates
from twocutoff_polars._frame.zones import ZONES, zone_rule
from twocutoff_polars._model.model import Model
from twocutoff_polars._model.prediction import Predictor
from twocutoff_polars._runtime.arrays import Array, thinned
from twocutoff_polars._sql.profiles import beside, invent_profiles
from twocutoff_polars._sql.triage import Triage, read_triage

_TRIES = 2000  # the most marker values among which to look for risks beside a cutoff
_TOO_CLOSE = 2e-5  # a database's risk may differ by 1e-5, so this near to a cutoff either zone is right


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
    profiles = invent_profiles(triage)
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
    answers.append(ZONES.column(zone_rule(values, low, high, signs, triage.cutoffs.rule.closed)).alias("expected_zone"))
    return cases.hstack(answers).filter(pl.Series(clear))


def _marker_values(triage: Triage, profiles: pl.DataFrame) -> list[list[float | None]]:
    """For each profile. One that has no cutoffs takes another's values, and the first also has a missing value."""
    pairs = _pairs(triage, profiles)
    found = _beside_risks(triage, profiles, pairs) if triage.on_risk else list(map(_on_and_beside, pairs.tolist()))
    spare = next(filter(None, found), [1.0])
    values: list[list[float | None]] = [[*sorted(set(own or spare))] for own in found]
    values[0].append(None)
    return values


def _on_and_beside(pair: Sequence[float]) -> list[float]:
    return [value for cutoff in pair if np.isfinite(cutoff) for value in (cutoff, *beside(cutoff))]


def _beside_risks(triage: Triage, profiles: pl.DataFrame, pairs: Array) -> list[list[float]]:
    """By trying many values, since the risk of recipe="original" may fall as well as rise."""
    tried, places = _plausible_values(triage), np.arange(profiles.height)
    rows = _measured(triage, profiles, places.repeat(len(tried)), np.tile(tried, len(places)))
    found = []
    for risks, pair in zip(_risks(triage, rows).reshape(len(places), -1), pairs, strict=True):
        distances = [side * (risks - cutoff) for cutoff in pair for side in (-1, 1)]
        usable = (np.where(own > _TOO_CLOSE, own, np.inf) for own in distances)
        found.append([float(tried[own.argmin()]) for own in usable if np.isfinite(own.min())])
    return found


def _plausible_values(triage: Triage) -> Array:
    """Short numbers across the mixtures' components. The central ones come first, and so win a tie."""
    components = (scorer.components for scorer in triage.scorers.values())
    spans = [np.linspace(means - 4 * sds, means + 4 * sds, _TRIES // 4).ravel() for _, means, sds in components]
    values = triage.model_sign * thinned(np.sort(np.concatenate(spans)), _TRIES)
    values = np.array([float(f"{value:.5g}") for value in values])
    return values[np.argsort(abs(values - np.median(values)), kind="stable")]


def _measured(triage: Triage, profiles: pl.DataFrame, places: Array, values: Array) -> pl.DataFrame:
    """The profiles at these places, each with a value of the marker."""
    columns = [*(column.gather(places) for column in profiles), pl.Series(triage.marker, values, pl.Float64)]
    if triage.name_column:
        columns.insert(0, pl.Series(triage.name_column, [triage.biomarker] * len(places)))
    return pl.DataFrame(columns)


def _pairs(triage: Triage, rows: pl.DataFrame) -> Array:
    """Each row's lower and upper cutoff."""
    frozen, groups = triage.cutoffs, triage.sites_of(rows)
    entries = frozen.of(groups)
    covariates = Covariates.like(Table(rows, Roles()), frozen.vary_with, frozen.axes)
    plain = np.array([(entry.low, entry.high) for entry in entries])
    return covariates.pairs(groups, [entry.lookup for entry in entries], plain)


def _risks(triage: Triage, rows: pl.DataFrame) -> Array:
    """Those of `predict`, for this one of the model's biomarkers, and without its warnings."""
    assert triage.model is not None
    fitted = triage.model.roles
    roles = Roles((triage.marker,), biomarker_name=triage.name_column, by=fitted.by, confounders=fitted.confounders)
    return Predictor(triage.model).scores(Table(rows, roles)).risk
