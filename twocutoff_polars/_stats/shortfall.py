"""Whether a proportion falls short of a target."""

import numpy as np

from twocutoff_polars._runtime.arrays import Array
from twocutoff_polars._stats.inference import ratio, z_score


def shortfall_p_value(share: Array, upper: Array, target: Array, level: float) -> Array:
    """The exact binomial chance of a share this low, if the truth were on the target.

    The number of trials is the one that gives Wilson's interval this `upper` limit. So it is the rows' own number
    where they are independent and equal, and otherwise allows for all that the interval allows for.
    """
    from scipy.special import betainc

    trials = ratio(z_score(level) ** 2 * upper * (1 - upper), (upper - share) ** 2)
    chance = betainc(trials * (1 - share), trials * share + 1, 1 - target)
    return np.where((upper == 1) & ~np.isnan(target), 1.0, chance)
