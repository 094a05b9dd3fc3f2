"""Whether a model is the one that gave a frame its risk."""

import numpy as np

from twocutoff_polars._frame.labels import name_text
from twocutoff_polars._frame.roles import Roles
from twocutoff_polars._frame.table import Table
from twocutoff_polars._model.model import Model
from twocutoff_polars._runtime.arrays import Array

_SAME = 1e-5  # the most by which one model's scores differ between devices


def may_have_scored(model: Model, table: Table) -> bool:
    """False if the frame shows that its risk came from elsewhere."""
    scoring, stored = table.history.scoring, model._stored
    if table.history.on_risk and (scoring is None or table.history.roles.risk != "adjusted_risk"):
        return False
    if scoring is None:
        return True
    theirs, ours = scoring.roles, stored.roles
    if _inputs(theirs) != _inputs(ours) or scoring.options not in (None, stored.options):
        return False
    if not all(map(table.has, (theirs.marker, *theirs.keys, *theirs.confounders, "adjusted_risk"))):
        return True
    rows = Table(table.rows, theirs, table.history)
    scores = model._predictor.scores(rows)
    if rows.has("p_disease") and not _agree(rows.floats("p_disease"), scores.p_disease):
        return False
    # A row that trained the model has the risk of the one fold that did not see it, which predict does not repeat.
    untrained = np.ones(rows.height, bool)
    if scoring.options:
        untrained = ~rows.train | ((rows.outcome < 0) & rows.has(theirs.outcome))
    return _agree(rows.floats("adjusted_risk")[untrained], scores.risk[untrained])


def _inputs(roles: Roles) -> list[list[str]]:
    return [[name_text(name) for name in names] for names in (roles.markers, roles.by, roles.confounders)]


def _agree(found: Array, expected: Array) -> bool:
    return np.allclose(found, expected, rtol=0, atol=_SAME, equal_nan=True)
