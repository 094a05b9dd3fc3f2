"""How far each row is from its cutoffs: the factors on its marker that would put it on them."""

from typing import Any, NamedTuple

import numpy as np
import polars as pl

from twocutoff_polars._errors import DataError, OptionError
from twocutoff_polars._frame.call import Call
from twocutoff_polars._frame.checks import check_risk
from twocutoff_polars._frame.codec import history_of
from twocutoff_polars._frame.lazy import only
from twocutoff_polars._frame.table import Table
from twocutoff_polars._frame.zones import zone_rule
from twocutoff_polars._model.model import Model
from twocutoff_polars._model.provenance import has_inputs_of, may_have_scored
from twocutoff_polars._runtime.arrays import Array, expit
from twocutoff_polars._stats.assay_error import turning_points, zone_chances
from twocutoff_polars._stats.metrics import GRAY, NEGATIVE

_ROUNDING = 1e-14  # of a factor
_OWN_MODEL = "Pass the model that gave the risk, and take the zones from its .data or its .predict(rows)."


class Margins(NamedTuple):
    low: Array
    high: Array
    sign: Array  # the marker's
    closed: str

    def chances(self, cv: float, bias: Array) -> Array:
        """For each zone, each row's chance of it. `bias` has a value for each row."""
        if cv > _ROUNDING:
            return zone_chances(self.low, self.high, self.sign, cv, bias)
        # 10% more than 0.1 is on a cutoff of 0.11, though not in binary.
        factor, slack = 1 + bias, _ROUNDING * (bias != 0)
        low, high = (np.where(np.abs(end / factor - 1) <= slack, factor, end) for end in (self.low, self.high))
        return np.eye(3)[:, zone_rule(factor, low, high, self.sign, self.closed)]


def check_model(call: Call[Any], model: object) -> None:
    """Zones on risk need the model that gave it, and a risk that follows the marker one way."""
    if not isinstance(model, Model):
        raise OptionError(
            "These zones are on risk, so an error in the marker reaches them through the model. "
            "Pass the result of fit() as model=."
        )
    if call.history.scoring is None:
        raise OptionError(f"No model of this package is known to have given this risk. {_OWN_MODEL}")
    plan = call.frame.lazy()  # so that the model checks its columns, and computes nothing
    roles = history_of(model.predict(plan)).roles
    if not has_inputs_of(model, call.history.scoring):
        raise OptionError(f"This risk came from another biomarker, other keys or other confounders. {_OWN_MODEL}")
    try:
        model.cutoffs_for(only(plan, [*roles.keys, *roles.confounders]).lazy())
    except OptionError as refusal:
        raise OptionError(f"The model cannot say at which marker a risk passes a cutoff: {refusal}") from refusal


def margins_of(table: Table, model: Model | None) -> Margins:
    """For the rows that have a zone. `model` is used if that is on risk."""
    zoned = table.zone >= 0
    if len(negative := np.flatnonzero(zoned & (table.marker < 0))):
        raise DataError(
            f"{table.roles.marker!r} is negative in {len(negative):,} row(s){table.where(pl.Series(negative))}, and an "
            "error in percent has no meaning there. Classify on the scale that the assay reports, not on logs or "
            "z-scores, and set readings below zero to zero."
        )
    low, high, sign = _through_model(table, model) if model and table.history.on_risk else _on_marker(table)
    return Margins(low[zoned], high[zoned], sign[zoned], table.history.boundary)


def _on_marker(table: Table) -> tuple[Array, Array, Array]:
    sign, zero = table.directions("direction"), table.marker == 0
    with np.errstate(all="ignore"):
        low, high = table.floats("c_L") / table.marker, table.floats("c_H") / table.marker
    side = (table.zone - GRAY) * sign  # which no factor changes, for a value of zero
    low = np.where(zero, np.where(side < 0, np.inf, -np.inf), low)
    high = np.where(zero, np.where(side > 0, -np.inf, np.inf), high)
    return low, high, sign


def _through_model(table: Table, model: Model) -> tuple[Array, Array, Array]:
    """An out-of-fold risk is not the model's prediction, so it moves by as much as that does, in log odds."""
    assert table.history.scoring is not None
    assert table.history.zoning is not None
    check_risk(table)
    if not table.history.zoning.cross_validation and not may_have_scored(model, table):
        raise DataError(f"The model does not give the risk of these rows. {_OWN_MODEL}")
    roles, risk = table.history.scoring.roles, table.score
    as_fitted = Table(table.rows, roles)
    scores = model._predictor.scores(as_fitted)
    sign = as_fitted.groups.on_rows(scores.signs, 0)

    def zones(towards_disease: Array) -> Array:
        marker = pl.Series(str(roles.marker), table.marker * np.exp(sign * towards_disease))
        moved = model._predictor.scores(Table(table.rows.with_columns(marker), roles)).risk
        change = _log_odds(moved) - _log_odds(scores.risk)
        own = np.where(change == 0, risk, expit(_log_odds(risk) + change))
        return zone_rule(own, table.floats("c_L"), table.floats("c_H"), np.abs(sign), table.history.boundary)

    def factor_to_leave(zone: int) -> Array:
        before, after = turning_points(lambda step: zones(step) > zone, table.height)
        return np.exp(sign * (before + after) / 2)

    with np.errstate(invalid="ignore"):  # rows without a risk
        rule_out, rule_in = factor_to_leave(NEGATIVE), factor_to_leave(GRAY)
    return np.minimum(rule_out, rule_in), np.maximum(rule_out, rule_in), sign


def _log_odds(risk: Array) -> Array:
    held = risk.clip(1e-300, 1 - 1e-16)
    return np.log(held) - np.log1p(-held)
