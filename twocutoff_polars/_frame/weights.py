"""Reading sampling weights."""

import numpy as np
import polars as pl

from twocutoff_polars._errors import DataError
from twocutoff_polars._frame.numbers import Where
from twocutoff_polars._runtime.arrays import Array

_WIDEST = 1e12  # the largest ratio of two weights. Beyond it, a sum in double precision loses the lighter rows


def read_weights(name: str, values: Array, measured: Array, where: Where) -> Array | None:
    """The weights, or None if they are all the same. A row without a value needs none."""
    if not len(values):
        return None
    lowest, highest = values.min(), values.max()
    if not 0 <= lowest <= highest < np.inf:
        faults = {"missing": np.isnan(values), "negative": values < 0, "infinite": np.isinf(values)}
        for fault, marked in faults.items():
            if len(rows := np.flatnonzero(marked & measured)):
                raise DataError(
                    f"The weight {name!r} is {fault} in {len(rows):,} row(s){where(pl.Series(rows))}. Each row with a "
                    "value needs a finite weight of 0 or more. Correct those rows, or filter them out."
                )
        values = np.where(measured, values, values[measured].max(initial=0))
        lowest, highest = values.min(), values.max()
    if not highest and measured.any():
        raise DataError(f"The weight {name!r} is 0 in every row.")
    if lowest == highest:
        return None
    if len(light := np.flatnonzero((values > 0) & (values < highest / _WIDEST))):
        raise DataError(
            f"The weight {name!r} is as large as {highest:.3g}, which is over {_WIDEST:g} times that of {len(light):,} "
            f"row(s){where(pl.Series(light))}. Check the largest weights, or give such light rows a weight of 0."
        )
    # Their squares must not overflow. A power of two loses no digit.
    return values if 1 / _WIDEST < highest < _WIDEST else np.ldexp(values, -np.frexp(highest)[1])
