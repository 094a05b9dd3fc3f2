"""Cutoffs that were set beforehand."""

from dataclasses import dataclass

import numpy as np

from twocutoff_polars._errors import check_choice
from twocutoff_polars._rules.base import Cutoffs, Rule
from twocutoff_polars._stats.sample import Samples

CLOSED = ("both", "left", "right", "none", "positive")


@dataclass(frozen=True)
class Fixed(Rule):
    name = "fixed"
    title = "Fixed"
    from_data = False

    closed: str = "both"
    # What the cutoffs promised where they were derived, if their table says.
    sens_target: float | None = None
    spec_target: float | None = None
    npv_target: float | None = None
    ppv_target: float | None = None
    prevalence: float | None = None
    confidence: float | None = None
    mixed: bool = False  # the table's rows promised different things, so none of the above holds for all

    def __post_init__(self) -> None:
        check_choice("closed", self.closed, CLOSED)

    @property
    def needs(self) -> tuple[str, ...]:
        return ()

    @property
    def boundary(self) -> str:
        return self.closed

    def describe(self, values: str) -> str:
        return f"The cutoffs on the {values} were given, and were not derived in this analysis."

    def solve(self, samples: Samples) -> Cutoffs:
        """No sample yields them: `classify` looks them up."""
        return Cutoffs.gathered(len(samples), []).flagged(no_cutoffs=np.ones(len(samples), bool))
