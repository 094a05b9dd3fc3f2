"""Both stages, for a batch of groups."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from twocutoff_polars import _flags
from twocutoff_polars._risk.boosting import Forest, Trainer
from twocutoff_polars._risk.explanation import marginals
from twocutoff_polars._risk.link import Link
from twocutoff_polars._risk.mixture import Mixture, Problem, fit_mixtures, pose
from twocutoff_polars._risk.options import FitOptions
from twocutoff_polars._risk.recipes import RECIPES
from twocutoff_polars._risk.scorer import Scorer, features, posterior
from twocutoff_polars._runtime.arrays import Floats, Integers, to_host
from twocutoff_polars._runtime.device import BOOSTING_CROSSOVER, MIXTURE_CROSSOVER, Hardware, Processor, Setback
from twocutoff_polars._stats.base_margin import FOLDS
from twocutoff_polars._stats.resampling import deal_folds, has_repeat_visits
from twocutoff_polars._stats.sample import CASE, CONTROL, UNLABELLED, Sample
from twocutoff_polars._stats.variance import scaled_to_effective_size

_FEWEST_PER_CLASS = FOLDS  # so that each fold holds out a case and a control
# A forest of this many rounds, and one more for so many rows, is examined for repeat visits. The limit only spares
# ordinary fits the time of that check.
_SUSPECT_ROUNDS, _ROWS_PER_ROUND = 30, 100


@dataclass(frozen=True)
class GroupFit:
    """A group's scores, in the order of its sample. A group that cannot be fitted has only flags."""

    flags: tuple[str, ...]
    p_disease: Floats | None = None
    risk: Floats | None = None
    scorer: Scorer | None = None  # its boosters travel as `trees`
    trees: tuple[bytes, ...] = ()
    rounds: int | None = None
    devices: tuple[str | None, str | None] = (None, None)
    setback: Setback | None = None
    newcomer: Scorer | None = None  # for a site that a model shared by several has not seen


def fit_batch(samples: Sequence[Sample], hardware: Hardware, options: FitOptions, keep: bool) -> list[GroupFit]:
    """Fit samples whose markers rise with disease. `keep` asks for the models as well as the scores."""
    first = hardware.processor(min(map(len, samples)), MIXTURE_CROSSOVER)
    fits: dict[int, GroupFit] = {}
    ready: dict[int, _Ready] = {}
    for index, sample in enumerate(samples):
        try:
            ready[index] = _prepare(sample.apply(first.move), options, first)
        except _UnfitError as error:
            fits[index] = GroupFit((str(error),))
    mixtures = fit_mixtures([group.problem for group in ready.values()], options.maxit, options.epsilon, first)
    for index, mixture in zip(list(ready), mixtures, strict=True):
        second = hardware.processor(len(samples[index]), BOOSTING_CROSSOVER)
        # Popped, so that a large group's sorted copy is freed before the boosting needs the memory.
        fit = _finish(*_before_trees(ready.pop(index), mixture, options, second, keep), options, keep)
        fits[index] = replace(fit, setback=hardware.setback, devices=(first.device, second.device))
    return [fits[index] for index in range(len(samples))]


@dataclass(frozen=True)
class _Ready:
    """A group, ready for its mixture. `order` gives the places of its sorted `training` rows in its `sample`."""

    sample: Sample
    order: Integers
    training: Sample
    levels: tuple[Floats | None, ...]
    problem: Problem


class _UnfitError(Exception):
    """Its message is the flag that says why a group cannot be fitted."""


def _prepare(sample: Sample, options: FitOptions, processor: Processor) -> _Ready:
    rows = None if sample.train is None else processor.xp.flatnonzero(sample.train)
    training = sample if rows is None else replace(sample, train=None).take(rows)
    if min(training.people(CASE), training.people(CONTROL)) < _FEWEST_PER_CLASS:
        raise _UnfitError("too_few")
    levels, order = training.levels(), training.order()
    training = training.recoded(levels).apply(lambda column: column.take(order))
    cases, controls = (training.marker.compress(training.outcome == label) for label in (CASE, CONTROL))
    if min(cases[0], controls[0]) == max(cases[-1], controls[-1]):
        raise _UnfitError("constant")
    training = training.without_even_weights()
    counts = None if training.weight is None else training.weight / training.weight.mean()
    problem = pose(training.marker, cases, controls, options.k, counts)
    return _Ready(sample, order if rows is None else rows[order], training, levels, problem)


def _before_trees(
    group: _Ready, mixture: Mixture, options: FitOptions, processor: Processor, keep: bool
) -> tuple[Sample, Integers, Scorer, Trainer, Callable[[Floats], Link]]:
    """The group's sample, the places of its labelled training rows, a scorer, and what fits its trees and link."""
    recipe = RECIPES[options.recipe]
    mixture = recipe.posterior_of(mixture)
    labelled, rows = group.training.apply(processor.move), processor.move(group.order)
    if (labelled.outcome == UNLABELLED).any():
        known = processor.xp.flatnonzero(labelled.outcome != UNLABELLED)
        labelled, rows = labelled.take(known), rows[known]
    if (weight := labelled.label_weight) is not None:
        # The penalties weigh against the effective sample size.
        labelled = replace(labelled, weight=scaled_to_effective_size(weight), p_verified=None)
    fold = deal_folds(labelled, FOLDS, options.seed)
    base_margin = recipe.base_margin(labelled, fold, processor)
    trainer = Trainer(
        labelled,
        features(base_margin, labelled, posterior(mixture, labelled.marker, processor), processor),
        base_margin.margins(labelled, processor),
        fold,
        recipe.schedule(len(labelled), options.xgb_params or {}),
        options.seed,
        processor,
    )
    ranges, quantiles = (labelled.ranges(), marginals(labelled)) if keep else ((), ())
    return (
        group.sample,
        rows.astype(np.uint32),
        Scorer(mixture, group.levels, base_margin, Forest(), ranges, quantiles),
        trainer,
        recipe.link_fitter(labelled, processor),
    )


def _finish(
    sample: Sample,
    rows: Integers,
    scorer: Scorer,
    trainer: Trainer,
    link_for: Callable[[Floats], Link],
    options: FitOptions,
    keep: bool,
) -> GroupFit:
    processor, recipe = trainer.processor, RECIPES[options.recipe]
    forest, margin = recipe.grow(trainer, scorer.base_margin)
    scorer = replace(scorer, link=link_for(margin))
    memorised = _may_memorise(sample, rows, forest) and has_repeat_visits(sample.apply(to_host).take(to_host(rows)))
    rows, risk = rows[: len(margin)], processor.xp.full(len(sample), np.nan)

    def fill(block: slice) -> None:
        risk[rows[block]] = scorer.link.risk(margin[block].astype(np.float64))

    processor.blocks(fill, len(rows))
    p_disease = posterior(scorer.mixture, processor.move(sample.marker), processor)
    if len(rows) < len(sample):
        rest = processor.xp.flatnonzero(processor.xp.isnan(risk))
        others = sample.apply(processor.move).take(rest)
        risk[rest] = replace(scorer, forest=forest).risk(others, p_disease[rest], processor)
    return GroupFit(
        tuple(_flags.raised(mixture_unreliable=not scorer.mixture.reliable, visits_ignored=memorised)),
        to_host(p_disease),
        to_host(risk),
        replace(scorer, forest=Forest((), forest.rounds)) if keep else None,
        tuple(forest.dump()) if keep else (),
        forest.rounds,
    )


def _may_memorise(sample: Sample, rows: Integers, forest: Forest) -> bool:
    """Trees that learn people by heart, from their visits in other folds, go on gaining for many rounds."""
    return sample.subject is None and forest.rounds >= _SUSPECT_ROUNDS + len(rows) // _ROWS_PER_ROUND
