"""Things in the data that are allowed, but that a user should hear about, such as codes for "missing"."""

from collections import Counter
from collections.abc import Iterable, Sequence
from unicodedata import normalize

import numpy as np

from twocutoff_polars import _flags
from twocutoff_polars._frame.confounders import Confounder
from twocutoff_polars._frame.groups import Groups
from twocutoff_polars._frame.labels import SAS_ZERO, is_text
from twocutoff_polars._frame.table import Table
from twocutoff_polars._runtime.arrays import Array, Floats, Mask, thinned
from twocutoff_polars._stats.ranked import Segments
from twocutoff_polars._stats.values import distinct

_HANDFUL = 5  # rows
_MOST_CODES = 5  # listed for one column


def codes_by_group(table: Table, groups: Groups, confounders: Sequence[Confounder]) -> list[list[str]]:
    """Each group's suspected codes, as text such as "age=999 (3 rows)". Only rows with a marker count."""
    found: list[list[str]] = [[] for _ in range(len(groups) + 1)]
    if not len(groups):
        return []
    values, segments = groups.ordered(table.marker)[0], Segments(groups.sizes)
    for group, codes in _suspects(values, segments).items():
        own = values[segments[group]]
        found[group] += [_text(groups.biomarkers[group], code, int((own == code).sum())) for code in codes]
    measured = ~np.isnan(table.marker)
    for confounder in confounders:
        if confounder.exact is not None and measured.any():
            own = confounder.exact if measured.all() else confounder.exact[measured]
            for code in _suspects(own, Segments.whole(len(own))).get(0, ()):
                for group, count in Counter(groups.ids[measured][own == code].tolist()).items():
                    found[group].append(_text(confounder.name, code, count))
    return found[:-1]


def _text(name: str | None, code: float, count: int) -> str:
    return f"{name}={code:.{10 if 1e6 < abs(code) < 1e10 else 7}g} ({count:,} row{'s' * (count != 1)})"


def _lookalikes(names: Iterable[str | None]) -> set[str]:
    folded = {
        name: normalize("NFKC", "".join(name.split())).casefold().rstrip(".") for name in set(names) if name is not None
    }
    counts = Counter(folded.values())
    return {name for name, fold in folded.items() if counts[fold] > 1}


def _name_flags(groups: Groups) -> dict[str, Mask]:
    """Which groups lack a key, and which have one that is another's but for case or spaces."""
    lacking, alike = np.zeros((2, len(groups)), bool)
    for name, key in groups.keys.items():
        if key.null_count() and name != "biomarker":
            lacking |= key.is_null().to_numpy()
        if is_text(key.dtype) and len(groups) > 1 and (similar := _lookalikes(key.unique())):
            alike |= [label in similar for label in key]
    return {"no_site": lacking, "similar_names": alike}


def _without_a_confounder(groups: Groups, confounders: Sequence[Confounder]) -> list[int]:
    """The groups in which a confounder is wholly missing. In a handful of rows that may be chance."""
    lacking = np.zeros(len(groups), bool)
    for confounder in confounders:
        if (missing := np.isnan(confounder.values)).any():
            lacking |= groups.count(missing) == groups.sizes
    return np.flatnonzero(lacking & (groups.sizes >= _HANDFUL)).tolist()


def data_flags(
    table: Table, groups: Groups, confounders: Sequence[Confounder] = (), codes: list[list[str]] | None = None
) -> list[list[str]]:
    """Each group's flags for its keys, its marker and these confounders."""
    codes = codes_by_group(table, groups, confounders) if codes is None else codes
    coded = np.array(list(map(bool, codes)), bool)
    flags = _flags.of_groups(len(groups), {**_name_flags(groups), "missing_codes": coded})
    for group in _without_a_confounder(groups, confounders):
        flags[group].append("empty_confounder")
    for confounder in confounders:
        if confounder.levels and _lookalikes(confounder.levels):
            values = np.where(np.isnan(table.marker), np.nan, confounder.values)
            used = {level: code for code, level in enumerate(confounder.levels) if (values == code).any()}
            rows = np.isin(values, [used[level] for level in _lookalikes(used)])
            for group in np.unique(groups.ids[rows]).tolist():
                flags[group].append("similar_names")
    return flags


_REPEATED = [float(digit * count) for digit in "789" for count in range(2, 8)]
_HIGH = {*_REPEATED, 98.0, 998.0, 9998.0, 88.8, 99.9, 99.99, 888.8, 999.9, 999.99, 8888.8, 9999.9}
# Stata keeps . and .a to .z in the 27 highest values of its bytes, ints and longs.
_STATA = {float(2**bits - place) for bits in (7, 15, 31) for place in range(1, 28)}
_CODES = np.array(sorted({*_HIGH, *_STATA, *(-code for code in _HIGH), *map(float, range(-9, 1))}))
_ANY_PRECISION = {*_CODES.tolist(), *_CODES.astype(np.float32).tolist()}
_MANY = 10  # distinct values, from which a column is a measurement rather than a scale of scores
_ABSURD = 100  # times further from the median than any other value


def _suspects(values: Array, groups: Segments) -> dict[int, list[float]]:
    """The first few suspected codes of each group that may have some. Most are cleared at a glance."""
    low, high = (groups.reduce(end, values, np.nan) for end in (np.fmin, np.fmax))
    wide = ~(high - low < _ABSURD / 2 * _middle_half(values, groups))
    ends = zip(low.tolist(), high.tolist(), strict=True)
    at_an_end = np.array([not _ANY_PRECISION.isdisjoint(own) for own in ends], bool) | (low <= SAS_ZERO)
    return {
        group: _suspected_codes(values[groups[group]], float(low[group]), float(high[group]), wide[group])[:_MOST_CODES]
        for group in np.flatnonzero(wide | at_an_end).tolist()
    }


def _middle_half(values: Array, groups: Segments) -> Floats:
    """Roughly, each group's interquartile range: that of up to 16 evenly spaced values."""
    places = np.arange(16) * -(-groups.sizes[:, None] // 16)
    some = np.where(places < groups.sizes[:, None], values.take(groups.starts[:, None] + places, mode="clip"), np.nan)
    some.sort()
    count, rows = np.count_nonzero(~np.isnan(some), axis=1), np.arange(len(groups))
    spread: Floats = some[rows, count - 1 - count // 4] - some[rows, count // 4]
    return spread


def _suspected_codes(values: Array, low: float, high: float, wide: bool) -> list[float]:
    """The suspects among some values, given their extremes. Only a `wide` range can have any far out."""
    found = _far_out(values, low, high) if wide else []
    if abs(low) == SAS_ZERO or (low <= 0 and (values == np.float64(SAS_ZERO)).any()):
        found.append(SAS_ZERO)
    if found:
        values = values.compress(~np.isin(values, found))
        low, high = (float(end.reduce(values, initial=np.nan, dtype=float)) for end in (np.fmin, np.fmax))
    if low in _ANY_PRECISION or high in _ANY_PRECISION:
        found += _usual_codes(values, low, high)
    return sorted(set(found))


def _far_out(values: Array, low: float, high: float) -> list[float]:
    """Values beyond a gap that is out of all proportion, even to the long tail of a skewed marker."""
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
