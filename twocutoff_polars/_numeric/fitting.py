"""Both stages, for a batch of groups."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import cast

import numpy as np

from twocutoff_polars._errors import DeviceError
from twocutoff_polars._numeric import device
from twocutoff_polars._numeric.backend import Array, Backend, expit, module_of, serial_blas, spread, to_host
from twocutoff_polars._numeric.boosting import FOLDS, Trainer
from twocutoff_polars._numeric.draws import deal_folds
from twocutoff_polars._numeric.em import Problem, fit_mixtures, pose
from twocutoff_polars._numeric.forest import Forest
from twocutoff_polars._numeric.logistic import Start, fit_start
from twocutoff_polars._numeric.mixture import Mixture
from twocutoff_polars._numeric.options import FitOptions
from twocutoff_polars._numeric.sample import CASE, CONTROL, UNLABELLED, Sample
from twocutoff_polars._numeric.scorer import Scorer, features, posterior

FEWEST_PER_CLASS = 5


@dataclass(frozen=True)
class GroupFit:
    """A group's scores, in the order of its sample. A group that cannot be fitted has only flags."""

    flags: tuple[str, ...]
    p_disease: Array | None = None
    risk: Array | None = None
    scorer: Scorer | None = None  # its boosters travel as `trees`
    trees: tuple[bytes, ...] = ()
    devices: tuple[str | None, str | None] = (None, None)


@dataclass(frozen=True)
class _Ready:
    """A group's training rows, in order, and the rest."""

    sample: Sample
    order: Array
    training: Sample
    levels: tuple[Array | None, ...]
    problem: Problem


def fit_batch(
    samples: Sequence[Sample],
    options: FitOptions,
    keep: bool,
    threads: int = 1,
    tick: Callable[[], object] = lambda: None,
) -> list[GroupFit]:
    """Fit samples whose markers rise with disease. `keep` asks for the models as well as the scores."""
    with serial_blas():
        try:
            return _fit_batch(samples, options, keep, Backend(np, threads, tick))
        except Exception as error:
            if not device.is_out_of_gpu_memory(error):
                raise
        device.release_gpu_memory()
        if options.device == "cuda":
            raise DeviceError('The GPU ran out of memory. With device="auto" the fit finishes on the CPU.')
        fits = _fit_batch(samples, replace(options, device="cpu"), keep, Backend(np, threads, tick))
        return [replace(fit, flags=(*fit.flags, "gpu_out_of_memory")) for fit in fits]


def _fit_batch(samples: Sequence[Sample], options: FitOptions, keep: bool, cpu: Backend) -> list[GroupFit]:
    def backend(rows: int, crossover: int) -> Backend:
        return replace(cpu, xp=device.array_module(options.device, rows, crossover))

    first = backend(min(map(len, samples)), device.MIXTURE_CROSSOVER)
    groups = [_prepare(sample.apply(first.move), options, first) for sample in samples]
    mixtures = fit_mixtures([g.problem for g in groups if isinstance(g, _Ready)], options.maxit, options.epsilon, first)
    fits = []
    for sample in samples:
        if isinstance(groups[0], str):
            fits.append(GroupFit((str(groups.pop(0)),)))
            continue
        second = backend(len(sample), device.BOOSTING_CROSSOVER)
        # Popped, so that a large group's sorted copy is freed before the boosting needs the memory.
        started = _start(cast(_Ready, groups.pop(0)), mixtures.pop(0), options, second)
        fits.append(replace(_finish(*started, keep), devices=(first.device, second.device)))
    return fits


def _prepare(sample: Sample, options: FitOptions, backend: Backend) -> _Ready | str:
    """The group made ready, or the flag that says why it cannot be fitted."""
    xp = backend.xp
    rows = None if sample.train is None else xp.flatnonzero(sample.train)
    training = replace(sample, train=None) if rows is None else replace(sample, train=None).take(rows)
    if len(training) < 2 * FEWEST_PER_CLASS:
        return "too_few"
    levels = training.levels()
    order = training.order()
    columns = [training.marker, training.outcome, *training.recoded(levels).confounders]
    threads = backend.threads if backend.device == "cpu" and len(order) > 50_000 else 1
    marker, outcome, *confounders = spread(lambda column: column.take(order), columns, threads)
    subject = None if training.subject is None else training.subject[order]
    training = Sample(marker, outcome, tuple(confounders), sample.categorical, subject)
    cases, controls = training.classes()
    if min(_people(training, CASE), _people(training, CONTROL)) < FEWEST_PER_CLASS:
        return "too_few"
    if min(cases[0], controls[0]) == max(cases[-1], controls[-1]):
        return "constant"
    problem = pose(training.marker, cases, controls, options.k)
    return _Ready(sample, order if rows is None else rows[order], training, levels, problem)


def _people(sample: Sample, label: int) -> int:
    members = sample.outcome == label
    return int(members.sum()) if sample.subject is None else len(module_of(members).unique(sample.subject[members]))


def _start(
    group: _Ready, mixture: Mixture, options: FitOptions, backend: Backend
) -> tuple[Sample, Array, Scorer, Trainer]:
    """The group's sample, the places of its labelled training rows, a scorer with no trees yet, and their trainer."""
    xp = backend.xp
    mixture = mixture.flattened() if options.robust else mixture
    labelled, rows = group.training.apply(backend.move), backend.move(group.order)
    if (labelled.outcome == UNLABELLED).any():
        known = xp.flatnonzero(labelled.outcome != UNLABELLED)
        labelled, rows = labelled.take(known), rows[known]
    fold = deal_folds(labelled.outcome, labelled.subject, FOLDS, options.seed)
    start: Start | float
    if options.robust:
        start = fit_start(labelled, fold, FOLDS, backend)
        margins = start.margins(labelled, backend)
    else:
        prevalence = float(labelled.outcome.mean())
        start = float(np.log(prevalence / (1 - prevalence)))
        margins = xp.full((len(labelled), FOLDS), start, np.float32)
    matrix = features(start, labelled, posterior(mixture, labelled.marker, backend), backend)
    categorical = (False,) * (matrix.shape[1] - len(labelled.categorical)) + labelled.categorical
    trainer = Trainer(matrix, categorical, labelled.outcome, margins, fold, options, backend)
    return group.sample, rows.astype(np.uint32), Scorer(mixture, group.levels, start, Forest()), trainer


def _finish(sample: Sample, rows: Array, scorer: Scorer, trainer: Trainer, keep: bool) -> GroupFit:
    backend = trainer.backend
    forest, margin = trainer.cross_validate()
    if isinstance(scorer.start, float):
        forest, margin = trainer.refit(scorer.start, forest.rounds)
    risk = backend.xp.full(len(sample), np.nan)

    def fill(block: slice) -> None:
        risk[rows[block]] = expit(margin[block].astype(np.float64))

    backend.blocks(fill, len(rows))
    p_disease = posterior(scorer.mixture, backend.move(sample.marker), backend)
    if len(rows) < len(sample):
        rest = backend.xp.flatnonzero(backend.xp.isnan(risk))
        others = sample.apply(backend.move).take(rest)
        risk[rest] = replace(scorer, forest=forest).risk(others, p_disease[rest], backend)
    return GroupFit(
        () if scorer.mixture.reliable else ("mixture_unreliable",),
        to_host(p_disease),
        to_host(risk),
        replace(scorer, forest=Forest((), forest.rounds)) if keep else None,
        tuple(forest.dump()) if keep else (),
    )
