"""What one group's model has learned: each column's contribution to a row's log odds, and its partial dependence.

Columns come in one order: the marker, then the confounders. Both parts of the model count: the base margin's terms,
and the trees' SHAP values.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from twocutoff_polars._risk.scorer import Scorer, features, posterior
from twocutoff_polars._runtime.arrays import Floats, thinned
from twocutoff_polars._runtime.device import Processor
from twocutoff_polars._stats.base_margin import LogisticMargin
from twocutoff_polars._stats.design import SCALES, Product
from twocutoff_polars._stats.sample import Sample
from twocutoff_polars._stats.values import distinct

_AT_ONCE = 1 << 15  # rows, to bound the memory of the SHAP values
_SYNTHETIC_ROWS = 200  # over which a partial dependence is averaged
_POINTS = 11  # at which a numeric column's partial dependence is given: the ends, and each tenth between
_ENOUGH_ROWS = 20_000  # for a column's quantiles
_FEW_VALUES = 10  # a column with no more is a count or a grade, whose quantiles are kept as they are


class Effect(NamedTuple):
    importance: float  # the mean absolute contribution
    values: Floats  # on the group's own scale; for categories, the group's codes
    log_odds: Floats  # against the median, or the commonest category


def contributions(scorer: Scorer, sample: Sample, processor: Processor) -> Floats:
    """For each row: the baseline, and then each column's contribution. They add up to the log odds of its risk."""
    sample = scorer.aligned(sample).recoded(scorer.levels)
    blocks = (sample.take(slice(first, first + _AT_ONCE)) for first in range(0, max(len(sample), 1), _AT_ONCE))
    parts = np.vstack([_uncentred_contributions(scorer, block, processor) for block in blocks])
    if scorer.marginals:
        parts = _centred(parts, _uncentred_contributions(scorer, _synthetic_rows(scorer), processor))
    return _of_the_risk(scorer, parts)


def effects(scorer: Scorer) -> list[Effect]:
    """Each column's partial dependence: the mean log odds of synthetic patients who all have one value of it."""
    synthetic, processor, found = _synthetic_rows(scorer), Processor(), []
    parts = _uncentred_contributions(scorer, synthetic, processor)
    parts = _of_the_risk(scorer, _centred(parts, parts))[:, 1:]
    for place, (quantiles, levels) in enumerate(zip(scorer.marginals, (None, *scorer.levels), strict=True)):
        values, reference = _points(quantiles, levels)
        rows = synthetic.take(np.tile(np.arange(len(synthetic)), len(values) + 1))
        columns = [rows.marker, *rows.confounders]
        columns[place] = np.append(values, reference).repeat(len(synthetic)).astype(columns[place].dtype)
        rows = replace(rows, marker=columns[0], confounders=tuple(columns[1:]))
        margins = scorer.margin(rows, posterior(scorer.mixture, rows.marker, processor), processor)
        log_odds = scorer.log_odds(margins).reshape(-1, len(synthetic)).mean(axis=1)
        if place == 0 and scorer.alignment:
            values = scorer.alignment.back(values)
        importance = float(np.abs(parts[:, place]).mean())
        found.append(Effect(importance, values, log_odds[:-1] - log_odds[-1]))
    return found


def marginals(sample: Sample) -> tuple[Floats, ...]:
    """Each column's distribution in a few numbers, which a model can keep in place of its patients.

    They are evenly spaced quantiles of the marker and of each confounder, one for every ten rows at most.
    """
    count = min(50, max(3, len(sample) // 10))
    columns = [thinned(column, _ENOUGH_ROWS).astype(float) for column in (sample.marker, *sample.confounders)]
    weight = np.ones(len(columns[0])) if sample.weight is None else thinned(sample.weight, _ENOUGH_ROWS)
    return tuple(_quantiles(values, weight, count) for values in columns)


def _uncentred_contributions(scorer: Scorer, sample: Sample, processor: Processor) -> Floats:
    base, count = scorer.base_margin, len(sample.confounders)
    if isinstance(base, LogisticMargin):
        parts: Floats = base.design.matrix(sample).T @ (base.coefficients.mean(axis=0)[:, None] * _shares(base, count))
    else:
        parts = np.outer(base.mean_margin(sample, processor), np.eye(count + 2)[0])
    if scorer.forest.rounds and len(sample):
        seen = features(base, sample, posterior(scorer.mixture, sample.marker, processor), processor)
        of_trees = scorer.forest.contributions(seen) / base.models
        of_marker = seen.shape[1] - count  # the posterior counts with the marker
        parts += np.column_stack([of_trees[:, -1], of_trees[:, :of_marker].sum(axis=1), of_trees[:, of_marker:-1]])
    return parts


def _centred(parts: Floats, synthetic: Floats) -> Floats:
    """Each column's mean among the synthetic patients moves to the baseline."""
    means = synthetic[:, 1:].mean(axis=0)
    centred: Floats = parts + np.append(means.sum(), -means)
    return centred


def _shares(base: LogisticMargin, confounders: int) -> Floats:
    """For each term, the shares that go to the baseline and to each column. A product's two columns get half each."""
    terms, shares = base.design.terms, np.zeros((base.design.size, confounders + 2))
    shares[0, 0] = shares[SCALES, 1] = 1
    for place, term in enumerate(terms, SCALES.stop):
        if isinstance(term, Product):
            shares[place] = (shares[SCALES.stop + term.first] + shares[SCALES.stop + term.second]) / 2
        else:
            shares[place, 2 + term.confounder] = 1
    return shares


def _of_the_risk(scorer: Scorer, parts: Floats) -> Floats:
    """From parts of the margin. A floor, a ceiling or an average over sites scales all of a row's parts alike."""
    if scorer.link.is_plain and not scorer.spread:
        return parts
    baseline, change = parts[:, 0], parts[:, 1:].sum(axis=1)
    change[np.abs(change) < 1e-7] = 1e-7
    typical = scorer.log_odds(baseline)
    factor = (scorer.log_odds(baseline + change) - typical) / change
    return np.column_stack([typical, parts[:, 1:] * factor[:, None]])


def _points(quantiles: Floats, levels: Floats | None) -> tuple[Floats, float]:
    """The values to try, and the one to compare them with."""
    present = np.sort(quantiles[~np.isnan(quantiles)])
    if not len(present):
        return np.array([np.nan]), np.nan
    if levels is not None:
        return np.arange(len(levels), dtype=float), float(np.bincount(present.astype(np.intp)).argmax())
    middle, different = present[len(present) // 2], np.unique(present)
    some = different[np.linspace(0, len(different) - 1, _POINTS).round().astype(np.intp)]
    return np.unique([*some, middle]), float(middle)


def _synthetic_rows(scorer: Scorer) -> Sample:
    """Patients who have each column's distribution, with the columns shuffled apart."""
    rng = np.random.default_rng(0)
    copies = -(-_SYNTHETIC_ROWS // len(scorer.marginals[0]))
    marker, *confounders = (rng.permutation(own.repeat(copies)) for own in scorer.marginals)
    return Sample(marker, np.zeros(len(marker), np.int8), tuple(own.astype(np.float32) for own in confounders))


def _quantiles(values: Floats, weight: Floats, count: int) -> Floats:
    """Missing values come last. Unless all are whole numbers, each is the mean of three, and so nobody's own value."""
    order = np.argsort(values)
    running = np.cumsum(weight[order])
    places = (np.arange(count) + np.array([[0.25], [0.5], [0.75]])) / count * running[-1]
    quantiles = values[order[running.searchsorted(places)]]
    middle: Floats = quantiles[1]
    different, present = distinct(values), int(np.count_nonzero(~np.isnan(middle)))
    if len(different) <= _FEW_VALUES and present > 1:
        middle[[0, present - 1]] = different[[0, -1]]  # however rare they are
        return middle
    if np.array_equal(middle, middle.round(), equal_nan=True):
        return middle
    means: Floats = (quantiles[0] + middle + quantiles[2]) / 3
    return means
