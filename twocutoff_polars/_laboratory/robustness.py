"""Whether the cutoffs hold on an assay that is biased, or less precise, beside that of the study."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import product
from numbers import Real
from typing import Unpack

import numpy as np
import polars as pl

from twocutoff_polars._errors import OptionError, check_grid, check_keywords, check_proportion
from twocutoff_polars._frame.lazy import ArrowStream, FrameT
from twocutoff_polars._frame.roles import (
    Names,
    Overrides,
    RolesWithRisk,
)
from twocutoff_polars._frame.table import Table
from twocutoff_polars._laboratory.margins import check_model, margins_of
from twocutoff_polars._model.model import Model
from twocutoff_polars._runtime.arrays import Array
from twocutoff_polars._stats.assay_error import EXPECTED, expected_metrics, turning_points
from twocutoff_polars._summaries.common import (
    classified,
    counts_of,
    flags_column,
    method_column,
    summarise,
    zoned_sample,
)

_PROMISED = ("rule_out_sensitivity", "rule_in_specificity")
_ROUNDING = 1e-12  # a metric that equals its limit meets it


@check_keywords
def robustness(
    frame: FrameT | ArrowStream,
    *,
    cv: float | Iterable[float] = (0, 0.1, 0.2),
    bias: float | Iterable[float] = (-0.2, -0.1, 0, 0.1, 0.2),
    model: Model | None = None,
    biomarker: Names | None = None,
    outcome: str | None = None,
    by: Names | None = None,
    **roles: Unpack[RolesWithRisk],
) -> FrameT:
    """The performance to expect of the frame's cutoffs, if an assay adds imprecision and bias to its values.

    The error is log-normal and in proportion to the value, so the marker must not be negative. Nothing is simulated.
    A role that is not given is taken from the earlier steps.

    Args:
        frame: A frame with zones and an outcome.
        cv: The added coefficient of variation, as a proportion (0.1 for 10%), or a list of them.
        bias: By how much the assay reads higher, as a proportion (-0.1 for 10% lower), or a list of them.
        model: For zones on risk, the model that gave the risk.
        biomarker: The marker's column, or a list of them.
        outcome: The column that says who has the disease.
        by: Key columns, such as the site. `by=[]` pools all rows.
        **roles: The rarer roles, such as `subject` and `weights`.

    Returns:
        A row for each group, `cv` and `bias`: `n`, the metrics of `evaluate`, `pct_reclassified` and `flags`.

    Examples:
        >>> rows = pl.DataFrame({"x": [1, 2, 3, 4, 5], "ill": [0, 0, 0, 1, 1]})
        >>> zones = tc.classify(rows, "x", 2.5, 3.5, outcome="ill")
        >>> tc.robustness(zones, cv=0, bias=[0, 0.2]).select("bias", "pct_indeterminate", "pct_reclassified").rows()
        [(0.0, 20.0, 0.0), (0.2, 0.0, 20.0)]
    """
    errors = list(product(check_grid("cv", cv, _check_cv), check_grid("bias", bias, _check_bias)))
    overrides = Overrides(biomarker, outcome, by, **roles)
    return _summary(frame, overrides, model, partial(_robustness_table, errors=errors))


@check_keywords
def allowable_bias(
    frame: FrameT | ArrowStream,
    *,
    min_sensitivity: float | None = None,
    min_specificity: float | None = None,
    cv: float | Iterable[float] = 0,
    model: Model | None = None,
    biomarker: Names | None = None,
    outcome: str | None = None,
    by: Names | None = None,
    **roles: Unpack[RolesWithRisk],
) -> FrameT:
    """The largest bias each way at which `robustness` keeps the promised metrics at or above their limits.

    A role that is not given is taken from the earlier steps.

    Args:
        frame: A frame with zones and an outcome.
        min_sensitivity: The least `rule_out_sensitivity` that will do.
        min_specificity: The least `rule_in_specificity` that will do. Give either limit, or both.
        cv: The added coefficient of variation, as a proportion (0.1 for 10%), or a list of them.
        model: For zones on risk, the model that gave the risk.
        biomarker: The marker's column, or a list of them.
        outcome: The column that says who has the disease.
        by: Key columns, such as the site. `by=[]` pools all rows.
        **roles: The rarer roles, such as `subject` and `weights`.

    Returns:
        A row for each group and `cv`: `n`, the two metrics without bias, `lowest_bias`, `highest_bias` and `flags`.
        The biases are null if a limit fails without any, and -1 or infinity on a side where none ever fails.

    Examples:
        >>> rows = pl.DataFrame({"x": [1, 2, 4, 5], "ill": [0, 0, 1, 1]})
        >>> zones = tc.classify(rows, "x", 2.5, 3.5, outcome="ill")
        >>> allowed = tc.allowable_bias(zones, min_sensitivity=0.9, min_specificity=0.9)
        >>> allowed.select(pl.col("lowest_bias", "highest_bias").round(3)).row(0)
        (-0.375, 0.75)
    """
    given = zip(_PROMISED, ("min_sensitivity", "min_specificity"), (min_sensitivity, min_specificity), strict=True)
    limits = {metric: check_proportion(name, limit, one=True) for metric, name, limit in given if limit is not None}
    if not limits:
        raise OptionError("Say what must hold: pass min_sensitivity=, min_specificity= or both.")
    cvs = check_grid("cv", cv, _check_cv)
    overrides = Overrides(biomarker, outcome, by, **roles)
    return _summary(frame, overrides, model, partial(_allowable_table, cvs=cvs, limits=limits))


class _Assay:
    """A table's zones, ready to be measured again with any error."""

    def __init__(self, table: Table, model: Model | None) -> None:
        self.table, self.groups = table, len(table.groups)
        zoned = table.zone >= 0
        self._margins = margins_of(table, model)
        self._sample, self._group = zoned_sample(table).take(zoned), table.groups.ids[zoned]
        self._everyone = table.describes_everyone

    def metrics(self, cv: float, bias: float | Array) -> dict[str, Array]:
        """Each group's, under one bias or one for each group."""
        chances = self._margins.chances(cv, np.broadcast_to(bias, self.groups)[self._group])
        values = expected_metrics(self._sample, chances, self._group, self.groups, self._everyone)
        return dict(zip(EXPECTED, values.T, strict=True))

    def summary(self, settings: Sequence[dict[str, float]], results: Sequence[dict[str, Array]]) -> pl.DataFrame:
        """A row for each group and setting. Each setting has its results, with a value for each group."""
        table, each = self.table, len(settings)
        columns = {
            "method": method_column(table, each),
            **{name: np.tile([own[name] for own in settings], self.groups) for name in settings[0]},
            "n": counts_of(table).rows.sum(axis=1).repeat(each),
            **{name: np.column_stack([own[name] for own in results]) for name in results[0]},
            "flags": flags_column(flags for flags in table.flags() for _ in settings),
        }
        return table.groups.table(columns, each)


def _summary(
    frame: FrameT | ArrowStream, roles: Overrides, model: Model | None, compute: Callable[[_Assay], pl.DataFrame]
) -> FrameT:
    call = classified(frame, roles)
    if call.history.zoning is None:
        raise OptionError("The cutoffs behind these zones are not known. Make the zones with classify.")
    if call.history.on_risk:
        check_model(call, model)
    call.require("marker", "outcome")
    return summarise(call, lambda table: compute(_Assay(table, model)), *call.model_columns, "p_disease")


def _robustness_table(assay: _Assay, errors: Sequence[tuple[float, float]]) -> pl.DataFrame:
    settings = [{"cv": cv, "bias": bias} for cv, bias in errors]
    return assay.summary(settings, [assay.metrics(cv, bias) for cv, bias in errors])


def _allowable_table(assay: _Assay, cvs: Sequence[float], limits: dict[str, float]) -> pl.DataFrame:
    return assay.summary([{"cv": cv} for cv in cvs], [_allowable(assay, cv, limits) for cv in cvs])


def _allowable(assay: _Assay, cv: float, limits: dict[str, float]) -> dict[str, Array]:
    """Each promised metric moves one way with the bias, so the biases that will do form one range."""

    def holds(metrics: dict[str, Array]) -> Array:
        return np.all([metrics[name] >= limit - _ROUNDING for name, limit in limits.items()], axis=0)

    def farthest(way: int) -> Array:
        last, _ = turning_points(lambda step: ~holds(assay.metrics(cv, np.expm1(way * step))), assay.groups)
        return np.where(holds(unbiased), np.expm1(way * last) + 0.0, np.nan)

    unbiased = assay.metrics(cv, 0.0)
    return {**{name: unbiased[name] for name in _PROMISED}, "lowest_bias": farthest(-1), "highest_bias": farthest(1)}


def _check_cv(value: object) -> float:
    return check_proportion("cv", value, zero=True)


def _check_bias(value: object) -> float:
    if isinstance(value, Real) and not isinstance(value, bool) and abs(float(value)) < 1:
        return float(value)
    raise OptionError(f"bias must be a proportion between -1 and 1 (-0.1 for 10% lower), got {value!r}.")
