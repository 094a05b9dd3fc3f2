"""Things in the data that are allowed, but that a user should hear about."""

from collections import Counter
from collections.abc import Iterable, Sequence
from unicodedata import normalize

import numpy as np

from twocutoff_polars import _flags
from twocutoff_polars._frame.codes import suspected_codes
from twocutoff_polars._frame.confounders import Confounder
from twocutoff_polars._frame.groups import Groups
from twocutoff_polars._frame.table import Table

_HANDFUL = 5  # rows
_MOST_CODES = 5  # listed for one column


def codes_by_group(table: Table, groups: Groups, confounders: Sequence[Confounder]) -> list[list[str]]:
    """Each group's suspected codes, as text such as "age=999 (3 rows)". Only rows with a marker count."""
    found: list[list[str]] = [[] for _ in range(len(groups) + 1)]
    if not len(groups):
        return []
    values, starts = groups.ordered(table.marker)
    extremes = zip(np.fmin.reduceat(values, starts).tolist(), np.fmax.reduceat(values, starts).tolist(), strict=True)
    for group, (low, high) in enumerate(extremes):
        own = values[starts[group] : starts[group] + groups.sizes[group]]
        for code in suspected_codes(own, low, high)[:_MOST_CODES]:
            found[group].append(_text(groups.biomarkers[group], code, int((own == code).sum())))
    measured = ~np.isnan(table.marker)
    for confounder in confounders:
        if confounder.exact is not None and measured.any():
            own = confounder.exact[measured]
            for code in suspected_codes(own, float(np.fmin.reduce(own)), float(np.fmax.reduce(own)))[:_MOST_CODES]:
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


def _name_flags(groups: Groups) -> list[list[str]]:
    """Flags for groups that lack a key, or whose key is another's but for case or spaces."""
    alike = [_lookalikes(names) for names in zip(*groups.labels, strict=True)]
    return [
        _flags.raised(no_site=None in label[1:], similar_names=any(n in a for n, a in zip(label, alike, strict=True)))
        for label in groups.labels
    ]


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
    flags = [own + _flags.raised(missing_codes=found) for own, found in zip(_name_flags(groups), codes, strict=True)]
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
