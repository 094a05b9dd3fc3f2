"""The zone rule. sql/macros.sql has its twin for DuckDB."""

import polars as pl

from twocutoff_polars._numeric.backend import Array

ZONES = pl.Enum(["Negative", "Indeterminate", "Positive"])
DIRECTIONS = pl.Enum(["higher", "lower"])
CLOSED = ("both", "left", "right", "none")


def zone_rule(value: pl.Expr, low: pl.Expr, high: pl.Expr, rises: pl.Expr, closed: str) -> pl.Expr:
    """The zone of Float64 values. `closed` names the ends that belong to the gray zone."""
    below = value < low if closed in ("both", "left") else value <= low
    above = value > high if closed in ("both", "right") else value >= high
    # On a single cutoff with closed="none" a value is both below and above, and stays Indeterminate.
    side = (above.cast(pl.Int8) - below.cast(pl.Int8)) * (2 * rises.cast(pl.Int8) - 1)
    known = value.is_finite() & (low <= high) & high.is_not_nan()  # NaN compares as the largest number
    return pl.when(known).then((side + 1).cast(pl.UInt8)).cat.to(ZONES)


def zone_codes(zones: pl.Series) -> Array:
    """0, 1 or 2 in the order of ZONES, and -1 for null."""
    return zones.to_physical().cast(pl.Int8).fill_null(-1).to_numpy()
