"""Things in the data that are allowed, but that a user should hear about."""

from collections import Counter
from collections.abc import Iterable, Sequence
from unicodedata import normalize

import numpy as np

from twocutoff_polars import _flags
from twocutoff_polars._frame.confounders import Confounder
from twocutoff_polars._frame.groups import Groups
from twocutoff_polars._frame.table import Table
from twocutoff_polars._runtime.arrays import Array, thinned
from twocutoff_polars._stats.bins import distinct

_REPEATED = [float(digit * count) for digit in "789" for count in range(2, 8)]
_HIGH = {*_REPEATED, 98.0, 998.0, 9998.0, 88.8, 99.9, 99.99, 888.8, 999.9, 999.99, 8888.8, 9999.9}
_CODES = np.array(sorted({*_HIGH, *(-code for code in _HIGH), *map(float, range(-9, 1))}))
_ANY_PRECISION = {*_CODES.tolist(), *_CODES.astype(np.float32).tolist()}
_MANY = 10  # distinct values, from which a column is a measurement rather than a scale of scores


def suspected_codes(values: Array, low: float, high: float) -> list[float]:
    """Values that look like codes for "missing", given the column's extremes.

    They are negative codes in an otherwise positive column, and zeros or codes such as 999 far from all other values.
    """
    if low not in _ANY_PRECISION and high not in _ANY_PRECISION:
        return []
    codes = _CODES.astype(np.result_type(values.dtype, np.float32))
    some = distinct(thinned(values, 2000).astype(float))
    if np.count_nonzero(some > 0) <= _MANY:  # a scale of scores, in which only a far-out code shows
        top, bottom = some[some < high].max(initial=0), some[some > low].min(initial=np.inf)
        far = (low, low <= -4 and 0 <= bottom < np.inf), (high, high >= 77 and 0 < top < high / 5)
        return [code for code, apart in far if apart and code in _ANY_PRECISION]
    coded = np.isin(values, codes)
    rest = values.compress(~coded & ~np.isnan(values))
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


def codes_by_group(table: Table, groups: Groups, confounders: Sequence[Confounder]) -> list[list[str]]:
    """Each group's suspected codes, as text such as "age=999 (3 rows)"."""
    found: list[list[str]] = [[] for _ in range(len(groups) + 1)]
    if not len(groups):
        return []
    values, starts = groups.ordered(table.marker)
    extremes = zip(np.fmin.reduceat(values, starts).tolist(), np.fmax.reduceat(values, starts).tolist(), strict=True)
    for group, (low, high) in enumerate(extremes):
        own = values[starts[group] : starts[group] + groups.sizes[group]]
        for code in suspected_codes(own, low, high):
            found[group].append(_text(groups.biomarkers[group], code, int((own == code).sum())))
    for confounder in confounders:
        own = confounder.values
        if confounder.levels is None:
            for code in suspected_codes(own, float(np.fmin.reduce(own)), float(np.fmax.reduce(own))):
                for group, count in Counter(groups.ids[own == code].tolist()).items():
                    found[group].append(_text(confounder.name, code, count))
    return found[:-1]


def _text(name: str | None, code: float, count: int) -> str:
    return f"{name}={code:.7g} ({count:,} row{'s' * (count != 1)})"


def _lookalikes(names: Iterable[str | None]) -> set[str]:
    folded = {
        name: normalize("NFKC", "".join(name.split())).casefold().rstrip(".") for name in set(names) if name is not None
    }
    counts = Counter(folded.values())
    return {name for name, fold in folded.items() if counts[fold] > 1}


def _name_flags(groups: Groups) -> list[list[str]]:
    """Flags for groups that lack a key, or whose key is another's but for case or spaces."""
    alike = [_lookalikes(names) for names in zip(*groups.labels, strict=True)]
    return [
        _flags.raised(no_site=None in label[1:], similar_names=any(n in a for n, a in zip(label, alike, strict=True)))
        for label in groups.labels
    ]


def data_flags(
    table: Table, groups: Groups, confounders: Sequence[Confounder] = (), codes: list[list[str]] | None = None
) -> list[list[str]]:
    """Each group's flags for its keys, its marker and these confounders."""
    codes = codes_by_group(table, groups, confounders) if codes is None else codes
    flags = [own + _flags.raised(missing_codes=found) for own, found in zip(_name_flags(groups), codes, strict=True)]
    for confounder in confounders:
        if confounder.levels and (alike := _lookalikes(confounder.levels)):
            rows = np.isin(confounder.values, [confounder.levels.index(level) for level in alike])
            for group in np.unique(groups.ids[rows]).tolist():
                flags[group].append("similar_names")
    return flags
