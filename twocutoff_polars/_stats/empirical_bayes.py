"""Estimating the variance of a prior from the effects that it shrinks."""

from twocutoff_polars._runtime.arrays import Floats


def mackay_variance(squares: Floats, determined: Floats, prior: Floats | float, prior_count: float) -> Floats:
    """MacKay's fixed-point update of the variance of some effects. A ridge is its reciprocal.

    It is the sum of the `squares` of their posterior means, over the number of them that the data have `determined`:
    their effective degrees of freedom. A `prior` variance counts for `prior_count` more.
    """
    variance: Floats = (squares + prior_count * prior) / (determined + prior_count)
    return variance
