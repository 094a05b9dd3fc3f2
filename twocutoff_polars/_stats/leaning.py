"""The evidence on which way a marker points."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from twocutoff_polars._stats.roc import area, auc_of
from twocutoff_polars._stats.sample import CASE, Sample


class Lean(NamedTuple):
    """How far cases tend to lie above controls, with van Elteren's weight. The leans of groups add up."""

    value: float = 0.0
    variance: float = 0.0  # if the marker were useless


def lean(sample: Sample) -> Lean:
    cases, controls = sample.classes
    if not len(cases) or not len(controls):
        return Lean()
    m, n = cases.effective, controls.effective
    weight, visits = m * n / (m + n + 1), 1 if sample.subject is None else len(cases) / sample.people(CASE)
    return Lean((area(sample) - 0.5) * weight, weight / 12 * visits)


def falls_clearly(sample: Sample) -> bool:
    """Whether DeLong's 95% interval of the AUC, with rows taken as independent, lies wholly below 0.5."""
    return auc_of(Sample(sample.marker, sample.outcome, weight=sample.weight)).wald()[1] < 0.5


def at_odds(leans: Sequence[Lean], families: Sequence[str | None]) -> list[bool]:
    """Which groups lean so unlike the rest of their family that chance cannot explain it."""
    values, variances = np.array(leans, float).reshape(-1, 2).T
    family = np.unique(np.array(families, str), return_inverse=True)[1]
    typical = np.bincount(family, values) / np.maximum(np.bincount(family, variances), 1e-9)
    return list(map(bool, np.abs(values - typical[family] * variances) > 4 * np.sqrt(variances)))
