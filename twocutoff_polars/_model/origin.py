"""Whether a model is the one that gave a frame its risk."""

import json
import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from twocutoff_polars._errors import DataError, OptionError
from twocutoff_polars._frame.history import Scoring
from twocutoff_polars._frame.labels import name_text
from twocutoff_polars._frame.privacy import FEW
from twocutoff_polars._frame.table import Table
from twocutoff_polars._model.fitting import Scores
from twocutoff_polars._model.model import Model
from twocutoff_polars._risk.options import FitOptions
from twocutoff_polars._risk.scorer import Scorer, posterior
from twocutoff_polars._runtime.arrays import Floats
from twocutoff_polars._runtime.device import Processor
from twocutoff_polars._stats.sample import Sample

_DEVICE_TOLERANCE = 1e-5  # the most by which one model's scores differ between devices


def may_have_scored(model: Model, table: Table, scores: Scores | None = None) -> bool:
    """False if the frame shows that its risk came from elsewhere. `scores` are the model's, if they are at hand."""
    scoring = table.history.scoring
    if table.history.on_risk and (scoring is None or table.history.roles.risk != "adjusted_risk"):
        return False
    if scoring is None:
        return True
    theirs = scoring.roles
    if not _matches(model, _described(scoring)):
        return False
    if not all(map(table.has, (theirs.marker, *theirs.keys, *theirs.confounders, "adjusted_risk"))):
        return True
    rows = Table(table.rows, theirs, table.history)
    if scores is None:
        scores = model._predictor.scores(rows)
    if rows.has("p_disease") and not _agree(rows.floats("p_disease"), scores.p_disease):
        return False
    # A row that trained the model has the risk of the one fold that did not see it, which predict does not repeat.
    untrained = np.ones(rows.height, bool)
    if scoring.options:
        untrained = ~rows.train | ((rows.outcome < 0) & rows.has(theirs.outcome))
    return _agree(rows.floats("adjusted_risk")[untrained], scores.risk[untrained])


def has_inputs_of(model: Model, scoring: Scoring) -> bool:
    """Whether the model reads the columns that a frame's risk came from."""
    return _matches(model, _described(Scoring(scoring.roles)))


def origins(table: Table) -> list[str | None]:
    """For each group's cutoffs on risk, JSON that tells the model of that risk from others. None if it is not known."""
    history, count = table.history, len(table.groups)
    if history.on_risk and history.roles.risk != "adjusted_risk":
        return [json.dumps({"column": history.roles.risk})] * count
    if not history.on_risk or history.scoring is None:
        return [None] * count
    points: list[dict[str, Any]] = [{}] * count
    if table.has("p_disease") and table.has(history.scoring.roles.marker):
        marker, p_disease = table.floats(str(history.scoring.roles.marker)), table.floats("p_disease")
        rows = (table.groups.rows(group, np.isfinite(marker + p_disease)) for group in range(count))
        points = [_reference_point(marker[own], p_disease[own]) for own in rows]
    return [json.dumps(_described(history.scoring) | point, separators=(",", ":")) for point in points]


def check_columns_of(origins: Iterable[str], scoring: Scoring) -> None:
    """Refuse cutoffs whose `origins` all name other columns than those that this risk came from."""
    theirs = [described["columns"] for described, _ in map(_parsed, origins) if "columns" in described]
    if theirs and _described(scoring)["columns"] not in theirs:
        raise OptionError(
            "These cutoffs were set on the risk of a model with another marker, other keys or other confounders. "
            "Predict with that model. To apply them to this risk all the same, drop the table's column 'risk_from'."
        )


def may_be_origin(model: Model, origin: str, scorers: Iterable[Scorer], sign: int) -> bool:
    """False if one of `origins` shows that the risk came from elsewhere. The scorers are those of its biomarker."""
    described, (marker, p_disease) = _parsed(origin)
    sample = Sample(np.array([sign * marker]), np.zeros(1, np.int8))
    found = (posterior(own.mixture, own.aligned(sample).marker, Processor()) for own in scorers)
    return _matches(model, described) and (math.isnan(marker) or any(_agree(own, p_disease) for own in found))


def _parsed(origin: str) -> tuple[dict[str, Any], tuple[float, float]]:
    """The description, and its reference point."""
    try:
        described = dict(json.loads(origin))
        marker, p_disease = map(float, described.get("point", (np.nan, np.nan)))
    except (ValueError, TypeError) as error:
        raise DataError("The column 'risk_from' of the cutoffs table is damaged. Take the table anew.") from error
    return described, (marker, p_disease)


def _reference_point(marker: Floats, p_disease: Floats) -> dict[str, Any]:
    """The marker value at which `p_disease` is nearest to a half. A model from other rows gives another there."""
    if len(marker) < FEW:
        return {}
    distance = abs(p_disease - 0.5)
    row = np.where(distance == distance.min(), marker, np.inf).argmin()
    return {"point": [float(marker[row]), round(float(p_disease[row]), 6)]}


def _described(scoring: Scoring) -> dict[str, Any]:
    """Its columns, and those of its options that are not the defaults. A prediction does not record the options."""
    roles, usual = scoring.roles, vars(FitOptions())
    columns = [[name_text(name) for name in names] for names in (roles.markers, roles.by, roles.confounders)]
    if scoring.options is None:
        return {"columns": columns}
    options = {name: own for name, own in vars(scoring.options).items() if own != usual[name] and name != "device"}
    return {"columns": columns, "options": options}


def _matches(model: Model, described: Mapping[str, Any]) -> bool:
    """Whether the model agrees with each part that the description has."""
    own = _described(Scoring(model._stored.roles, model._stored.options))
    return "columns" in described and all(described[part] == own[part] for part in own if part in described)


def _agree(found: Floats, expected: Floats | float) -> bool:
    return np.allclose(found, expected, rtol=0, atol=_DEVICE_TOLERANCE, equal_nan=True)
