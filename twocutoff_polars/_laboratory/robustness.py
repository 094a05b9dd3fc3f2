"""Whether the cutoffs hold on an assay that is biased, or less precise, beside that of the study."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from itertools import product
from numbers import Real
from typing import TYPE_CHECKING, Any, NamedTuple, Unpack

import numpy as np
import polars as pl

from twocutoff_polars._errors import DataError, OptionError, check_grid, check_keywords, check_proportion
from twocutoff_polars._frame.call import Call
from twocutoff_polars._frame.checks import check_risk
from twocutoff_polars._frame.history import history_of
from twocutoff_polars._frame.lazy import ArrowStream, FrameLike, FrameT, collected, only
from twocutoff_polars._frame.roles import Column, Names, Overrides, RolesWithRisk
from twocutoff_polars._frame.table import Table
from twocutoff_polars._frame.zones import zone_rule
from twocutoff_polars._model.model import Model
from twocutoff_polars._model.origin import has_inputs_of, may_have_scored
from twocutoff_polars._runtime.arrays import Floats, Integers, Mask, expit, logit
from twocutoff_polars._runtime.threads import cores, map_on_threads
from twocutoff_polars._stats.assay_error import (
    EXPECTED,
    Rounding,
    expected_metrics,
    expected_tables,
    merged,
    nearest_results,
    share_below,
    turning_points,
)
from twocutoff_polars._stats.inference import ratio
from twocutoff_polars._stats.proportions import GRAY, METRICS, NEGATIVE, estimates
from twocutoff_polars._stats.sample import CASE, CONTROL
from twocutoff_polars._summaries.common import (
    classified,
    counts_of,
    flags_column,
    method_column,
    summarise,
    zoned_sample,
)
lazy from twocutoff_polars._laboratory.drawing import draw_robustness
lazy from twocutoff_polars._outputs.figures.canvas import Look

if TYPE_CHECKING:
    from matplotlib.figure import Figure


_PROMISED = {"rule_out_sensitivity": CASE, "rule_in_specificity": CONTROL}
_ROUNDING = 1e-12  # a metric that equals its limit meets it

_FACTOR_ROUNDING = 1e-14  # the relative rounding error of a cutoff divided by a marker, with room to spare
_LEAST_RISK = 1e-16  # the least that a double can take away from 1
_OWN_MODEL = "Pass the model that gave the risk, and take the zones from its .data or its .predict(rows)."


@check_keywords
def robustness(
    frame: FrameT | ArrowStream,
    *,
    cv: float | Iterable[float] = (0, 0.1, 0.2),
    bias: float | Iterable[float] = (-0.2, -0.1, 0, 0.1, 0.2),
    model: Model | None = None,
    biomarker: Names | None = None,
    outcome: Column | None = None,
    by: Names | None = None,
    **roles: Unpack[RolesWithRisk],
) -> FrameT:
    """The performance to expect of the frame's cutoffs, if an assay adds imprecision and bias to its values.

    The error is log-normal and in proportion to the value, so the marker must not be negative. Nothing is simulated.
    Rounded results are rounded again after the error. A role that is not given is taken from the earlier steps.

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
    outcome: Column | None = None,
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


@check_keywords
def plot_robustness(summary: FrameLike, *, colors: Sequence[str] | Mapping[str, str] | None = None) -> Figure:
    """The promised metrics and the share reclassified against the bias, with a line for each CV.

    With one bias and several CVs, the CV is on the axis.

    Args:
        summary: The result of `robustness`.
        colors: A list in the legend's order, or a mapping from its entries.

    Returns:
        A Matplotlib figure with a panel for each group, up to the twelve largest.

    Examples:
        >>> zones = tc.cutoffs_empirical(tc.datasets.registry(1, 300), "ptau217", "amyloid")
        >>> tc.plot_robustness(tc.robustness(zones)).savefig("robustness.png")
    """
    table = collected(summary)
    if not {"biomarker", "method", "cv", "bias", "n", *EXPECTED} <= set(table.columns):
        raise OptionError("plot_robustness draws the result of robustness(), with all of its columns.")
    return draw_robustness(table, Look(colors=colors))


def _check_cv(value: object) -> float:
    return check_proportion("cv", value, zero=True)


def _check_bias(value: object) -> float:
    if isinstance(value, Real) and not isinstance(value, bool) and abs(float(value)) < 1:
        return float(value)
    raise OptionError(f"bias must be a proportion between -1 and 1 (-0.1 for 10% lower), got {value!r}.")


class _Assay:
    """A table's zones, ready to be measured again with any error."""

    def __init__(self, table: Table, model: Model | None) -> None:
        self.table, self.groups = table, len(table.groups)
        zoned, factors = table.zone >= 0, _factors_of(table, model)
        group = table.groups.ids[zoned]
        # Rounded results repeat, and each costs several normal integrals.
        columns = [group, factors.low, factors.high, factors.reach, factors.tilt, factors.sign]
        self._sample, rows = merged(zoned_sample(table).take(zoned), columns)
        self._factors, self._group = factors.take(rows), group[rows]
        self._everyone = table.describes_everyone

    def metrics(self, cv: float, bias: float) -> dict[str, Floats]:
        """Each group's."""
        probabilities = self._factors.probabilities(cv, np.full(len(self._sample), bias))
        values = expected_metrics(self._sample, probabilities, self._group, self.groups, self._everyone)
        return dict(zip(EXPECTED, values.T, strict=True))

    def promised(self, metric: str, cv: float) -> Callable[[Floats], Floats]:
        """That metric, as a function of each group's bias. It rests on one class, so the other rows are left out."""
        rows = self._sample.outcome == _PROMISED[metric]
        factors, sample, group = self._factors.take(rows), self._sample.take(rows), self._group[rows]

        def under(bias: Floats) -> Floats:
            tables = expected_tables(sample, factors.probabilities(cv, bias[group]), group, self.groups)
            return estimates(tables)[:, METRICS.index(metric)]

        return under

    def summary(self, settings: Sequence[dict[str, float]], results: Sequence[dict[str, Floats]]) -> pl.DataFrame:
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
    if call.roles.second:
        raise OptionError("Assay error is worked out for one test. Classify on the first stage of the cutoffs alone.")
    if call.history.on_risk:
        _check_model(call, model)
    elif model is not None:
        raise OptionError(
            "These zones are on the marker, so model= would change nothing. Leave it out, or set the cutoffs on the "
            "risk: cutoffs_empirical(frame, 'adjusted_risk')."
        )
    call.require("marker", "outcome")
    return summarise(call, lambda table: compute(_Assay(table, model)), *call.model_columns, "p_disease")


def _check_model(call: Call[Any], model: object) -> None:
    """Zones on risk need the model that gave it, and a risk that follows the marker one way."""
    if not isinstance(model, Model):
        raise OptionError(
            "These zones are on risk, so an error in the marker reaches them through the model. "
            "Pass the result of fit() as model=."
        )
    if call.history.scoring is None:
        raise OptionError(f"No model of this package is known to have given this risk. {_OWN_MODEL}")
    plan = call.frame.lazy()  # so that the model checks its columns, and computes nothing
    roles = history_of(model.predict(plan)).roles
    if not has_inputs_of(model, call.history.scoring):
        raise OptionError(f"This risk came from another biomarker, other keys or other confounders. {_OWN_MODEL}")
    try:
        model.cutoffs_for(only(plan, [*roles.keys, *roles.confounders]).lazy())
    except OptionError as refusal:
        raise OptionError(f"The model cannot say at which marker a risk passes a cutoff: {refusal}") from refusal


def _robustness_table(assay: _Assay, errors: Sequence[tuple[float, float]]) -> pl.DataFrame:
    settings = [{"cv": cv, "bias": bias} for cv, bias in errors]
    return assay.summary(settings, map_on_threads(lambda error: assay.metrics(*error), errors, cores()))


def _allowable_table(assay: _Assay, cvs: Sequence[float], limits: dict[str, float]) -> pl.DataFrame:
    return assay.summary([{"cv": cv} for cv in cvs], [_allowable(assay, cv, limits) for cv in cvs])


def _allowable(assay: _Assay, cv: float, limits: dict[str, float]) -> dict[str, Floats]:
    """Each promised metric moves one way with the bias, so the biases that will do form one range."""

    metrics = [(assay.promised(name, cv), limit) for name, limit in limits.items()]

    def holds(bias: Floats) -> Mask:
        return np.asarray(np.all([under(bias) >= limit - _ROUNDING for under, limit in metrics], axis=0))

    def farthest(way: int) -> Floats:
        last, _ = turning_points(lambda step: ~holds(np.expm1(way * step)), assay.groups)
        return np.where(holds(np.zeros(assay.groups)), np.expm1(way * last) + 0.0, np.nan)

    unbiased = assay.metrics(cv, 0.0)
    return {**{name: unbiased[name] for name in _PROMISED}, "lowest_bias": farthest(-1), "highest_bias": farthest(1)}


class _Factors(NamedTuple):
    """How far each row is from its cutoffs: the factors on its marker that would put it on them."""

    low: Floats
    high: Floats
    reach: Floats  # with `tilt`, where the value truly lay; see `share_below`
    tilt: Floats
    sign: Integers  # the marker's
    closed: str

    def take(self, rows: Mask | Integers) -> _Factors:
        return _Factors(
            self.low[rows], self.high[rows], self.reach[rows], self.tilt[rows], self.sign[rows], self.closed
        )

    def probabilities(self, cv: float, bias: Floats) -> Floats:
        """For each zone, each row's probability of it. `bias` has a value for each row."""
        if cv > _FACTOR_ROUNDING:
            return self._spread(cv, bias)
        # 10% more than 0.1 is on a cutoff of 0.11, though not in binary.
        factor, slack = 1 + bias, _FACTOR_ROUNDING * (bias != 0)
        low, high = (np.where(np.abs(end / factor - 1) <= slack, factor, end) for end in (self.low, self.high))
        probabilities: Floats = 1.0 * (zone_rule(factor, low, high, self.sign, self.closed) == np.arange(3)[:, None])
        if (rounded := (self.reach > 0) & (bias != 0)).any():
            probabilities[:, rounded] = self.take(rounded)._spread(cv, bias[rounded])
        return probabilities

    def _spread(self, cv: float, bias: Floats) -> Floats:
        below, not_above = (share_below(end, self.reach, self.tilt, cv, bias) for end in (self.low, self.high))
        rising = np.array([below, not_above - below, 1 - not_above])
        return np.where(self.sign > 0, rising, rising[::-1])


def _factors_of(table: Table, model: Model | None) -> _Factors:
    """For the rows that have a zone. Zones on risk have a `model`."""
    zoned = table.zone >= 0
    if len(negative := np.flatnonzero(zoned & (table.marker < 0))):
        raise DataError(
            f"{table.roles.marker!r} is negative in {len(negative):,} row(s){table.where(pl.Series(negative))}, and an "
            "error in percent has no meaning there. Classify on the scale that the assay reports, not on logs or "
            "z-scores, and set readings below zero to zero."
        )
    step, tilt = np.zeros((2, table.height))
    sample = table.sample(table.marker)
    for group in range(len(table.groups)):
        rows = table.groups.row_numbers(group, zoned)
        step[rows], tilt[rows] = Rounding.of(sample.take(rows))
    # A zero that was rounded stands for the half step above it. Any other stays zero.
    reach = np.minimum(step / 2, np.where(table.marker == 0, step / 4, np.inf))
    middle = np.maximum(table.marker, reach)
    low, high, sign = _through_model(table, model, middle, step) if model else _on_marker(table, middle, step)
    reach = np.asarray(np.nan_to_num(ratio(reach, middle)))
    return _Factors(low[zoned], high[zoned], reach[zoned], tilt[zoned], sign[zoned], table.history.boundary)


def _on_marker(table: Table, middle: Floats, step: Floats) -> tuple[Floats, Floats, Integers]:
    """A rounded result changes its zone halfway between the two results that lie around the cutoff."""
    sign, value, closed = table.directions("direction"), table.marker, table.history.boundary
    side = (table.zone - GRAY) * sign
    low, high, factors = table.floats("c_L"), table.floats("c_H"), []
    for cutoff, way in ((low, -1), (high, 1)):
        nearest = np.full(table.height, np.nan)
        for rows in map(table.groups.rows, range(len(table.groups))):
            nearest[rows] = nearest_results(value[rows], step[rows], cutoff[rows])
        beyond = (zone_rule(nearest, low, high, sign, closed) - GRAY) * sign
        edge = nearest + step * np.where(beyond == way, -way, way) / 2
        factor = ratio(np.where((step > 0) & np.isfinite(cutoff), edge, cutoff), middle)
        factors.append(np.where(middle == 0, np.where(side == way, -way, way) * np.inf, factor))
    return factors[0], factors[1], sign


def _through_model(table: Table, model: Model, middle: Floats, step: Floats) -> tuple[Floats, Floats, Integers]:
    """An out-of-fold risk is not the model's prediction, so it moves by as much as that does, in log odds."""
    assert table.history.scoring is not None
    assert table.history.zoning is not None
    check_risk(table)
    roles, risk = table.history.scoring.roles, table.score
    as_fitted = Table(table.rows, roles)
    scores = model._predictor.scores(as_fitted)
    if not table.history.zoning.cross_validation and not may_have_scored(model, table, scores):
        raise DataError(f"The model does not give the risk of these rows. {_OWN_MODEL}")
    sign = as_fitted.groups.on_rows(scores.signs, 0)

    def zones(towards_disease: Floats) -> Integers:
        value = middle * np.exp(sign * towards_disease)
        rounded = table.marker + step * np.rint(ratio(value - table.marker, step))
        marker = pl.Series(str(roles.marker), np.where(step > 0, rounded, value))
        moved = model._predictor.scores(Table(table.rows.with_columns(marker), roles)).risk
        change = logit(moved, _LEAST_RISK) - logit(scores.risk, _LEAST_RISK)
        own = np.where(change == 0, risk, expit(logit(risk, _LEAST_RISK) + change))
        return zone_rule(own, table.floats("c_L"), table.floats("c_H"), np.abs(sign), table.history.boundary)

    def factor_to_leave(zone: int) -> Floats:
        before, after = turning_points(lambda towards: zones(towards) > zone, table.height)
        log_factor: Floats = sign * (before + after) / 2
        return np.exp(log_factor)

    with np.errstate(invalid="ignore"):  # rows without a risk
        rule_out, rule_in = factor_to_leave(NEGATIVE), factor_to_leave(GRAY)
    return np.minimum(rule_out, rule_in), np.maximum(rule_out, rule_in), sign
