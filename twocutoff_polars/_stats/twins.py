"""Whether a sample without subjects holds the same people several times."""

import numpy as np

from twocutoff_polars._runtime.arrays import thinned
from twocutoff_polars._stats.sample import Sample

_PROBES = 400  # rows
_STRANGER = 25  # a neighbour this far down the list is somebody else


def has_twins(sample: Sample) -> bool:
    """Whether a row's nearest neighbour shares its outcome, though one a little further off says little of it."""
    if len(sample) < 4 * _STRANGER:
        return False
    columns = np.array([np.unique(own, return_inverse=True)[1] for own in (sample.marker, *sample.confounders)], float)
    columns = (columns - columns.mean(axis=1, keepdims=True)) / np.maximum(columns.std(axis=1, keepdims=True), 1e-9)
    columns[0] /= 4  # the marker changes most between visits
    probes, squares = thinned(np.arange(len(sample)), _PROBES), (columns**2).sum(axis=0)
    near = far = 0
    for probe in probes.tolist():
        distance = squares - 2 * columns[:, probe] @ columns
        distance[probe] = np.inf
        near += sample.outcome[distance.argmin()] != sample.outcome[probe]
        far += sample.outcome[np.argpartition(distance, _STRANGER)[_STRANGER]] != sample.outcome[probe]
    by_chance = 2 * sample.outcome.mean() * (1 - sample.outcome.mean()) * len(probes)
    return bool(far >= max(15, by_chance / 2) and near < far / 4)
