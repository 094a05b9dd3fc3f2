"""Invented patients, without their marker. They come from the cutoffs and the stored model, which hold no rows."""

import math
from collections.abc import Sequence
from itertools import product
from typing import Any, TypeAlias

import polars as pl

from twocutoff_polars._frame.labels import as_text, is_text
from twocutoff_polars._sql.triage import Triage, has_cutoffs
from twocutoff_polars._stats.varying.lookup import Axis, Lookup

Profile: TypeAlias = dict[str, Any]  # a value for each column
_SHARES = (0.5, 0.15, 0.85)  # how far along a confounder's range its values lie
_UNSEEN = "never seen"


def invent_profiles(triage: Triage) -> pl.DataFrame:
    """Each site has a typical patient in each band. One of those also gets each other value, and each gap, in turn."""
    sites, bands = _sites(triage), triage.cutoffs.vary_with
    choices = _confounder_values(triage)
    typical = {name: values[0] for name, values in choices.items()}
    profiles, with_cutoffs = [], []
    for site, entry in zip(sites.to_dicts() or [{}], triage.entries_for(sites), strict=True):
        own = [typical | band | site for band in _in_each_band(bands, entry.lookup)]
        profiles += own
        with_cutoffs += own if has_cutoffs(entry) else []
    first = (with_cutoffs or profiles)[0]
    # With a weak marker, only a patient who is unusual in every way reaches a cutoff on risk.
    for place in (1, 2):
        profiles.append(first | {name: values[place % len(values)] for name, values in choices.items()})
    for name, axis in zip(bands, triage.cutoffs.axes, strict=True):
        choices.setdefault(name, [_UNSEEN] if axis.levels else [])
    choices |= {key.name: _unseen(key) for key in sites}
    profiles += [first | {name: value} for name, values in choices.items() for value in (*values, None)]
    kinds = {key.name: key.dtype for key in sites if not key.dtype.is_integer()}  # an unseen one may need more bits
    columns = [pl.Series(name, [own.get(name) for own in profiles], kinds.get(name), strict=False) for name in choices]
    return pl.DataFrame(columns).unique(maintain_order=True) if columns else pl.DataFrame(height=1)


def beside(value: float) -> tuple[float, float]:
    """Two short numbers, one on each side of the value, which differ from it in about its sixth digit."""
    decimals = 5 - math.floor(math.log10(abs(value) or 1))
    return round(value - 10.0**-decimals, decimals), round(value + 10.0**-decimals, decimals)


def _sites(triage: Triage) -> pl.DataFrame:
    """Every group that the cutoffs or the model have. With no keys, it has one row and no column."""
    of_model = [key.gather(triage.model_groups) for key in triage.model.keys[1:]] if triage.model else []
    of_cutoffs = [key.alias(name) for name, key in triage.cutoffs.keys.items()]
    if not of_model or not of_cutoffs:
        return _plain(of_model or of_cutoffs) if of_model or of_cutoffs else pl.DataFrame(height=1)
    left, right = _plain(of_model), _plain(of_cutoffs)
    if shared := {name: dtype for name, dtype in left.schema.items() if name in right.columns}:
        right = pl.DataFrame([key.cast(shared.get(key.name, key.dtype), strict=False) for key in right])
        return left.join(right, list(shared), "full", nulls_equal=True, coalesce=True, maintain_order="left_right")
    return left.join(right, how="cross", maintain_order="left_right")


def _plain(keys: Sequence[pl.Series]) -> pl.DataFrame:
    return pl.DataFrame([as_text(key).alias(key.name) if is_text(key.dtype) else key for key in keys])


def _unseen(key: pl.Series) -> list[Any]:
    """A label of the key's type that it lacks, if one is easy to make."""
    if key.dtype.is_integer():
        return [max(key.drop_nulls(), default=0) + 1]
    return [_UNSEEN] if is_text(key.dtype) else []


def _confounder_values(triage: Triage) -> dict[str, list[Any]]:
    """The first of each confounder's values is the typical one."""
    if (model := triage.model) is None:
        return {}
    scorer = next(iter(triage.scorers.values()))
    return {
        name: _round_numbers(*ends or (0, 0)) if levels is None else [*levels, _UNSEEN]
        for name, levels, ends in zip(model.roles.confounders, model.levels, scorer.ranges, strict=True)
    }


def _round_numbers(low: float, high: float) -> list[float]:
    """Between whole numbers, they are whole too."""
    decimals = 1 - math.floor(math.log10(high - low or 1))
    if low == int(low) and high == int(high):
        decimals = min(decimals, 0)
    return [float(round(low + share * (high - low), decimals)) for share in _SHARES]


def _in_each_band(names: Sequence[str], lookup: Lookup | None) -> list[Profile]:
    """A patient at the start of each cell, and one just short of each edge."""
    if lookup is None:
        return [{}]
    profiles = [dict(zip(names, cell, strict=True)) for cell in product(*map(_starts, lookup.axes))]
    for name, axis in zip(names, lookup.axes, strict=True):
        profiles += [profiles[0] | {name: beside(edge)[0]} for edge in axis.edges]
    return profiles


def _starts(axis: Axis) -> Sequence[Any]:
    if axis.levels is not None:
        return axis.levels
    return [beside(axis.edges[0])[0], *axis.edges] if axis.edges else [1.0]
