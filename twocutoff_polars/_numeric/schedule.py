"""How a group of a given size is boosted: XGBoost's parameters, and when to stop."""

import math
from dataclasses import dataclass
from typing import Any

from twocutoff_polars._numeric.options import XGB_DEFAULTS, FitOptions

SMALL_GROUP = 5000
_TINY_GROUP = 500  # below this, trees change the error against the true risk by about 1%, either way
_LEAST_GAIN = 2e-5  # in log loss, per round
_LONGEST_STEP = 0.3


@dataclass(frozen=True)
class Stopping:
    every: int  # rounds between two looks at the loss; the first look comes after one round
    patience: int
    least_gain: float  # per round
    most_rounds: int
    trial: int | None  # the standard errors that the first round must gain for there to be a second


def schedule(rows: int, options: FitOptions) -> tuple[dict[str, Any], Stopping]:
    if not options.robust:
        return {**XGB_DEFAULTS, "max_bin": 256, **options.xgb_params}, Stopping(1, 20, 0.0, 500, None)
    small, usual = rows < SMALL_GROUP, XGB_DEFAULTS["eta"]
    params: dict[str, Any] = {
        **XGB_DEFAULTS,
        # Short steps average out the noise in the leaves, which falls with the root of the rows.
        "eta": usual if small else min(usual * math.sqrt(rows / SMALL_GROUP), _LONGEST_STEP),
        "max_bin": min(64, max(16, rows // 10)) if small else 256,
        **options.xgb_params,
        "monotone_constraints": "(1,1)",  # the posterior and the marker
    }
    patience = 3 if small else 6  # a small group's loss is noisy, and waiting for it to fall again would reward luck
    least_gain = _LEAST_GAIN * min(1.0, params["eta"] / usual)
    return params, Stopping(3, patience, least_gain, 2000, 2 if rows < _TINY_GROUP else 1)
