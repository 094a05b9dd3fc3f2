"""Bringing each site's marker to a common level and unit.

Only the scale is chosen with the outcomes. A site's level comes from its values alone, so it tells no fold of its
held-out rows. That also removes a difference in prevalence, which the site's own intercept then restores.
"""

import math
from dataclasses import dataclass

import numpy as np

from twocutoff_polars._runtime.arrays import Floats, Integers
from twocutoff_polars._stats.sample import Sample
from twocutoff_polars._stats.scale import Cells, Scale, choose_scale, sorted_into, weighted_median

_OTHER_UNIT = math.log(2)  # in log SD; a prevalence alone does not change the spread this much
_MEDIAN_CHI_SQUARED = 0.455  # of one degree of freedom
_OUTLYING_CHI_SQUARED = 6  # about the 1.5% point; a site beyond it is shrunk less, so that it keeps its own level


@dataclass(frozen=True)
class Alignment:
    """`centre` and `unit` are one site's, or have an entry for each."""

    scale: Scale
    centre: Floats
    unit: Floats

    def forth(self, marker: Floats) -> Floats:
        return (self.scale.forth(marker) - self.centre) / self.unit

    def back(self, aligned: Floats | float) -> Floats:
        return self.scale.back(aligned * self.unit + self.centre)

    def of(self, sites: Integers | int) -> Alignment:
        return Alignment(self.scale, self.centre[sites], self.unit[sites])


def align(training: Sample, sites: int) -> Alignment:
    """For each site, and then for a typical one. The levels are shrunk towards the typical one by empirical Bayes."""
    assert training.site is not None
    rows = sorted_into(training.site, training.marker)
    ranked = Sample(training.marker, training.outcome, weight=training.weight, site=training.site).take(rows)
    scale = _scale_of(ranked, sites)
    cells = Cells.of(training.site[rows], sites, ranked.weight)
    mean, sd = cells.moments(cells.winsorised(scale.forth(ranked.marker)))
    size, varies = cells.size, sd > 0
    level, unit = weighted_median(mean, np.sqrt(size)), weighted_median(sd[varies], np.sqrt(size[varies]))
    # The log SD of n normal rows has a standard error of 0.7/√n, so these terms put chance out of reach.
    own_unit = np.abs(np.log(np.where(varies, sd, unit) / unit)) > _OTHER_UNIT + 4 / np.sqrt(size) + 2 / size
    noise, squares = unit**2 / size, (mean - level) ** 2
    usual_variance = max(weighted_median(squares / _MEDIAN_CHI_SQUARED - noise, size), 0)
    between = np.maximum(usual_variance, squares - _OUTLYING_CHI_SQUARED * noise)
    centre = np.where(own_unit, mean, level + (mean - level) * between / (between + noise))
    return Alignment(scale, np.append(centre, level), np.append(np.where(own_unit, sd, unit), unit))


def _scale_of(ranked: Sample, sites: int) -> Scale:
    labelled = ranked.take(ranked.outcome >= 0)
    assert labelled.site is not None
    cell = 2 * labelled.site + labelled.outcome
    rows = sorted_into(cell)
    weight = None if labelled.weight is None else labelled.weight[rows]
    return choose_scale(labelled.marker[rows], Cells.of(cell[rows], 2 * sites, weight))
