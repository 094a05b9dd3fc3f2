"""What the AUCs of several sites are worth, as proportions."""

from collections.abc import Sequence

import numpy as np

from twocutoff_polars._runtime.arrays import Array
from twocutoff_polars._stats.roc import Auc


def sizes_of(aucs: Sequence[Auc]) -> Array:
    """The number of trials whose share would be as precise as each AUC.

    A site's own variance is low when its AUC is high by luck. So the sites share Newcombe's model of it, scaled to fit.
    """
    area, variance, cases, controls = (
        np.array([(a.value, a.variance, a.cases, a.controls) for a in aucs]).reshape(-1, 4).T
    )
    known = ~np.isnan(area)
    if not known.any():
        return np.zeros(len(aucs))
    typical = np.average(area[known], weights=np.minimum(cases, controls)[known])
    sizes = (
        cases
        * controls
        / (1 + (cases - 1) * (1 - typical) / (2 - typical) + (controls - 1) * typical / (1 + typical)).clip(1)
    )
    shown = ~np.isnan(variance)
    observed = (variance * sizes)[shown].sum()
    return sizes * ((area * (1 - area))[shown].sum() / observed if observed else 1)
