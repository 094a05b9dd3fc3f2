"""Values that look like codes for "missing". They are reported, and never dropped."""

import numpy as np

from twocutoff_polars._runtime.arrays import Array, thinned
from twocutoff_polars._stats.bins import distinct

_REPEATED = [float(digit * count) for digit in "789" for count in range(2, 8)]
_HIGH = {*_REPEATED, 98.0, 998.0, 9998.0, 88.8, 99.9, 99.99, 888.8, 999.9, 999.99, 8888.8, 9999.9}
# Stata keeps . and .a to .z in the 27 highest values of its bytes, ints and longs.
_STATA = {float(2**bits - place) for bits in (7, 15, 31) for place in range(1, 28)}
_CODES = np.array(sorted({*_HIGH, *_STATA, *(-code for code in _HIGH), *map(float, range(-9, 1))}))
_ANY_PRECISION = {*_CODES.tolist(), *_CODES.astype(np.float32).tolist()}
_SAS_ZERO = 16.0**-65  # what a zero or a code in a SAS transport file can be read as
_MANY = 10  # distinct values, from which a column is a measurement rather than a scale of scores
_ABSURD = 100  # times further from the median than any other value


def suspected_codes(values: Array, low: float, high: float) -> list[float]:
    """The suspects among a column's values, given its extremes."""
    found = _far_out(values, low, high)
    if abs(low) == _SAS_ZERO or (low <= 0 and (values == np.float64(_SAS_ZERO)).any()):
        found.append(_SAS_ZERO)
    if found:
        values = values.compress(~np.isin(values, found))
        low, high = (float(end.reduce(values, initial=np.nan, dtype=float)) for end in (np.fmin, np.fmax))
    if low in _ANY_PRECISION or high in _ANY_PRECISION:
        found += _usual_codes(values, low, high)
    return sorted(set(found))


def _far_out(values: Array, low: float, high: float) -> list[float]:
    """Values beyond a gap that is out of all proportion, even to the long tail of a skewed marker."""
    some = sorted(value for value in thinned(values, 16).tolist() if value == value)
    middle_half = some[-1 - len(some) // 4] - some[len(some) // 4] if some else 0
    if high - low < _ABSURD / 2 * middle_half:  # the usual case, seen at a glance
        return []
    if high - low <= _MANY and low == np.floor(low):  # a scale of scores
        return []
    different = distinct(values[np.isfinite(values)].astype(float))
    if len(different) > _MANY:
        distance = np.abs(different - np.median(different))
        ascending = np.sort(distance)[len(distance) // 2 :]
        gaps = np.flatnonzero(ascending[1:] > ascending[:-1] * np.maximum(_ABSURD, 10 * ascending[:-1] / ascending[0]))
        if len(gaps):
            return list(different[distance > ascending[gaps[0]]].tolist())
    return []


def _usual_codes(values: Array, low: float, high: float) -> list[float]:
    """Negative codes in an otherwise positive column, and zeros or codes such as 999 far from all other values."""
    codes = _CODES.astype(np.float32 if values.dtype == np.float32 else float)
    some = distinct(thinned(values, 2000).astype(float))
    if np.count_nonzero(some > 0) <= _MANY:  # a scale of scores, in which only a far-out code shows
        top, bottom = some[some < high].max(initial=0), some[some > low].min(initial=np.inf)
        far = (low, low <= -4 and 0 <= bottom < np.inf), (high, high >= 77 and 0 < top < high / 5)
        return [code for code, apart in far if apart and code in _ANY_PRECISION]
    coded = np.isin(values, codes)
    rest = values.compress(~coded & np.isfinite(values))
    if not len(rest):
        return []
    least, most = float(rest.min()), float(rest.max())
    bottom, lower, upper, top = np.quantile(thinned(rest, 20_000), [0.01, 0.25, 0.75, 0.99])
    found = np.unique(values[coded])
    negative = found[found < 0]
    suspects = [*negative] if least > 0 and len(negative) <= 3 else [*found[found < least - 2 * (top - bottom)]]
    suspects += [0.0] if 0 in found and least > upper - lower else []
    suspects += [*found[(found > 0) & (found > most + (top - bottom))]]
    return sorted({float(code) for code in suspects})
