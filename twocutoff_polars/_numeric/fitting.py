"""Both stages, for a batch of groups."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from twocutoff_polars._errors import DeviceError
from twocutoff_polars._numeric import device
from twocutoff_polars._numeric.backend import Array, Backend, expit, module_of, serial_blas, spread, to_host
from twocutoff_polars._numeric.boosting import FOLDS, Forest, Trainer
from twocutoff_polars._numeric.draws import deal_folds
from twocutoff_polars._numeric.em import Problem, fit_mixtures, pose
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
    problems = [group.problem for group in groups if isinstance(group, _Ready)]
    mixtures = iter(fit_mixtures(problems, options.maxit, options.epsilon, first))
    fits = []
    for group in groups:
        if isinstance(group, _Ready):
            second = backend(len(group.sample), device.BOOSTING_CROSSOVER)
            fits.append(_adjust(group, next(mixtures), options, keep, first, second))
        else:
            fits.append(GroupFit((group,)))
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
    marker, outcome, *confounders = spread(lambda column: column[order], columns, threads)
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


def _adjust(
    group: _Ready, mixture: Mixture, options: FitOptions, keep: bool, first: Backend, backend: Backend
) -> GroupFit:
    xp = backend.xp
    mixture = mixture.flattened() if options.robust else mixture
    labelled, rows = group.training.apply(backend.move), backend.move(group.order)
    if (labelled.outcome == UNLABELLED).any():
        known = xp.flatnonzero(labelled.outcome != UNLABELLED)
        labelled, rows = labelled.take(known), rows[known]
    p_labelled = posterior(mixture, labelled.marker, backend)
    start, forest, margin = _boost(labelled, p_labelled, options, backend)
    p_disease, risk = xp.empty(len(group.sample)), xp.full(len(group.sample), np.nan)

    def fill(block: slice) -> None:
        p_disease[rows[block]], risk[rows[block]] = p_labelled[block], expit(margin[block].astype(np.float64))

    backend.blocks(fill, len(rows))

    scorer = Scorer(mixture, group.levels, start, forest)
    if len(labelled) < len(group.sample):
        rest = xp.flatnonzero(xp.isnan(risk))
        p_disease[rest], risk[rest] = scorer.score(group.sample.apply(backend.move).take(rest), backend)
    return GroupFit(
        () if mixture.reliable else ("mixture_unreliable",),
        to_host(p_disease),
        to_host(risk),
        replace(scorer, forest=Forest((), forest.rounds)) if keep else None,
        tuple(forest.dump()) if keep else (),
        (first.device, backend.device),
    )


def _boost(
    sample: Sample, p_disease: Array, options: FitOptions, backend: Backend
) -> tuple[Start | float, Forest, Array]:
    """The start, the trees, and the margin of each labelled row."""
    fold = deal_folds(sample.outcome, sample.subject, FOLDS, options.seed)
    start: Start | float
    if options.robust:
        start = fit_start(sample, fold, FOLDS, backend)
        margins = partial(start.margins, sample, backend)
    else:
        prevalence = float(sample.outcome.mean())
        start = float(np.log(prevalence / (1 - prevalence)))
        margins = partial(backend.xp.full, (len(sample), FOLDS), start, np.float32)
    matrix = features(start, sample, p_disease, backend)
    categorical = (False,) * (matrix.shape[1] - len(sample.categorical)) + sample.categorical
    trainer = Trainer(matrix, sample.outcome, categorical, options, backend)
    forest, margin = trainer.cross_validate(margins, fold)
    if options.robust:
        return start, forest, margin
    forest = trainer.refit(backend.xp.full(len(sample), start, np.float32), forest.rounds)
    return start, forest, backend.xp.full(len(sample), start) + forest.mean_margin(matrix)
