"""The evidence on which way a marker points."""

from typing import NamedTuple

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
