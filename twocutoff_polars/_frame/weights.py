"""Reading sampling weights."""

import numpy as np
import polars as pl

from twocutoff_polars._errors import DataError
from twocutoff_polars._frame.numbers import Where
from twocutoff_polars._runtime.arrays import Array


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
    # Their squares must not overflow. A power of two loses no digit.
    return values if 1e-30 < highest < 1e30 else np.ldexp(values, -np.frexp(highest)[1])
