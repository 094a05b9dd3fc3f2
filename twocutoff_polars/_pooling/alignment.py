"""Bringing each site's marker to a common level and unit.

Only the scale is chosen with the outcomes. A site's level comes from its values alone, so it tells no fold of its
held-out rows. That also removes a difference in prevalence, which the site's own intercept then restores.
"""

import math
from dataclasses import dataclass

import numpy as np

from twocutoff_polars._runtime.arrays import Array
from twocutoff_polars._stats.sample import Sample
from twocutoff_polars._stats.scale import Cells, Scale, choose_scale, sorted_into, weighted_median

_OTHER_UNIT = math.log(2)  # a prevalence alone does not change the spread this much


@dataclass(frozen=True)
class Alignment:
    """`centre` and `unit` are one site's, or arrays with an entry for each."""

    scale: Scale
    centre: Array
    unit: Array

    def forth(self, marker: Array) -> Array:
        return (self.scale.forth(marker) - self.centre) / self.unit

    def back(self, aligned: Array) -> Array:
        return self.scale.back(aligned * self.unit + self.centre)

    def of(self, sites: Array) -> "Alignment":
        return Alignment(self.scale, self.centre[sites], self.unit[sites])


def align(training: Sample, sites: int) -> Alignment:
    """For each site, and then for a typical one."""
    assert training.site is not None
    rows = sorted_into(training.site, training.marker)
    ranked = Sample(training.marker, training.outcome, weight=training.weight, site=training.site).take(rows)
    scale = _scale_of(ranked, sites)
    cells = Cells.of(ranked.site, sites, ranked.weight)
    mean, sd = cells.moments(cells.winsorised(scale.forth(ranked.marker)))
    size, varies = cells.size, sd > 0
    level, unit = weighted_median(mean, np.sqrt(size)), weighted_median(sd[varies], np.sqrt(size[varies]))
    own_unit = np.abs(np.log(np.where(varies, sd, unit) / unit)) > _OTHER_UNIT + 4 / np.sqrt(size) + 2 / size
    noise, squares = unit**2 / size, (mean - level) ** 2
    between = max(weighted_median(squares / 0.455 - noise, size), 0)  # 0.455 is the median of chi-squared
    between = np.maximum(between, squares - 6 * noise)
    centre = np.where(own_unit, mean, level + (mean - level) * between / (between + noise))
    return Alignment(scale, np.append(centre, level), np.append(np.where(own_unit, sd, unit), unit))


def _scale_of(ranked: Sample, sites: int) -> Scale:
    labelled = ranked.take(ranked.outcome >= 0)
    assert labelled.site is not None
    cell = 2 * labelled.site + labelled.outcome
    rows = sorted_into(cell)
    weight = None if labelled.weight is None else labelled.weight[rows]
    return choose_scale(labelled.marker[rows], Cells.of(cell[rows], 2 * sites, weight))
