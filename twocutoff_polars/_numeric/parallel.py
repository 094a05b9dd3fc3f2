"""Spreading groups over threads, processes, a GPU or the caller's executor, with a progress bar."""

import math
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError, Executor, Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

import numpy as np

from twocutoff_polars._errors import OptionError, check_switch
from twocutoff_polars._numeric import device
from twocutoff_polars._numeric.backend import GPU_BLOCK, cores
from twocutoff_polars._numeric.fitting import GroupFit, fit_batch
from twocutoff_polars._numeric.helpers import HELPERS
from twocutoff_polars._numeric.options import FitOptions
from twocutoff_polars._numeric.sample import Sample

T = TypeVar("T")
R = TypeVar("R")

_GROUP_COST = 1500  # the fixed cost of a group, in rows
_BATCH_COST = 12_000
_THREADED_ROWS = 100_000  # rows of one group for each core's worth that threads gain
_MOST_THREAD_GAIN = 3
_ROWS_A_THREAD = 10_000


@dataclass(frozen=True)
class Workers:
    """Who does the work, and whether to show its progress."""

    executor: Executor | None = None
    progress: bool | None = None

    def __post_init__(self) -> None:
        if self.executor is not None and not isinstance(self.executor, Executor):
            raise OptionError(
                f"executor must be a concurrent.futures.Executor, got {type(self.executor).__name__}. "
                "For Dask, pass client.get_executor(pure=False)."
            )
        if self.progress is not None:
            check_switch("progress", self.progress)

    @contextmanager
    def bar(self, total: int, unit: str) -> Iterator[Callable[[int], object]]:
        """Gives a function that advances the bar. Unasked, it shows only in a terminal or notebook, after a second."""
        watched = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
        if not (watched if self.progress is None else self.progress):
            yield lambda done: None
            return
        from tqdm import tqdm

        with tqdm(total=total, unit=unit, desc="Fitting", delay=0 if self.progress else 1, miniters=0) as bar:
            yield bar.update


def run_all(
    executor: Executor, function: Callable[[T], R], jobs: Iterable[T], waiting: Callable[[], object] = lambda: None
) -> Iterator[tuple[int, R]]:
    """Each job's number and result, as it finishes. If this ends early, jobs that have not begun are cancelled."""
    pending: dict[Future[R], int] = {}
    # Not concurrent.futures.wait: it locks every pending future on each call, and Ctrl-C can leave them locked.
    finished: SimpleQueue[Future[R]] = SimpleQueue()
    try:
        for number, job in enumerate(jobs):
            pending[future := executor.submit(function, job)] = number
            future.add_done_callback(finished.put)
        while pending:
            try:
                future = finished.get(timeout=0.25)  # the timeout lets Ctrl-C through on Windows
            except Empty:
                waiting()
            else:
                yield pending.pop(future), future.result()
    finally:
        for future in pending:
            future.cancel()


def placed(samples: Sequence[Sample], options: FitOptions, workers: Workers) -> list[Sample]:
    """The samples, on the GPU if this process will fit them there, so that they cross to the device only once."""
    moved = list(samples)
    with suppress(MemoryError):  # the fit meets the same shortage, and deals with it
        for index in _share_out(samples, options, workers)[0]:
            if (xp := device.array_module(options.device, len(samples[index]), device.MIXTURE_CROSSOVER)) is not np:
                moved[index] = samples[index].apply(xp.asarray)
    return moved


def fit_groups(
    samples: Sequence[Sample], options: FitOptions, workers: Workers, keep: bool, advance: Callable[[int], object]
) -> list[GroupFit]:
    """Fit every sample; `advance` hears how many have just finished."""
    costs = [len(sample) + _GROUP_COST for sample in samples]
    whole_machine, shared = _share_out(samples, options, workers)
    fits: dict[int, GroupFit] = {}

    def tick() -> None:
        advance(0)

    for batch in _batches(whole_machine, costs, GPU_BLOCK if options.device == "cuda" else 0):
        threads = min(cores(), max(1, len(samples[batch[0]]) // _ROWS_A_THREAD))
        fits.update(zip(batch, fit_batch([samples[i] for i in batch], options, keep, threads, tick), strict=True))
        advance(len(batch))
    total = sum(costs[index] for index in shared)
    if batches := _batches(shared, costs, min(_BATCH_COST, total // (4 * cores()))):
        job = partial(fit_batch, options=options if workers.executor else replace(options, device="cpu"), keep=keep)
        with _pool(workers.executor, job, total, len(batches)) as (executor, function):
            for number, done in run_all(executor, function, ([samples[i] for i in b] for b in batches), tick):
                fits.update(zip(batches[number], done, strict=True))
                advance(len(done))
    return [fits[index] for index in range(len(samples))]


def _share_out(samples: Sequence[Sample], options: FitOptions, workers: Workers) -> tuple[list[int], list[int]]:
    """The groups to fit one after another on the whole machine, and those that get a core each; largest first.

    A group gets the machine if that speeds it up by more than the number of like groups that could run beside it.
    """
    by_size = sorted(range(len(samples)), key=lambda index: -len(samples[index]))
    if workers.executor:
        return [], by_size
    total = sum(map(len, samples)) + _GROUP_COST * len(samples)
    for count, index in enumerate(by_size):
        rows = len(samples[index])
        speedup = min(1 + rows / _THREADED_ROWS, 0.8 * cores(), _MOST_THREAD_GAIN)
        if device.array_module(options.device, rows, device.BOOSTING_CROSSOVER) is not np:
            speedup = math.inf if options.device == "cuda" else device.speedup(rows)
        if (
            max(speedup, 1) < min(cores(), total / (rows + _GROUP_COST)) and rows <= GPU_BLOCK
        ):  # huge groups need the memory
            return by_size[:count], by_size[count:]
        total -= rows + _GROUP_COST
    return by_size, []


def _batches(indices: list[int], costs: list[int], most: int) -> list[list[int]]:
    batches: list[list[int]] = []
    room = 0
    for index in indices:
        if not batches or costs[index] > room:
            batches.append([])
            room = most
        batches[-1].append(index)
        room -= costs[index]
    return batches


class InlineExecutor(Executor):
    """Runs a job at once, on the caller's thread."""

    def submit(self, fn: Callable[..., R], /, *args: Any, **kwargs: Any) -> Future[R]:
        future: Future[R] = Future()
        future.set_result(fn(*args, **kwargs))
        return future


@contextmanager
def _pool(
    given: Executor | None, job: Callable[..., R], cost: int, batches: int
) -> Iterator[tuple[Executor, Callable[..., R]]]:
    """An executor, and the job to give it. If the caller is interrupted, our own workers stop too.

    A small group spends much of its time in Python, which threads cannot share. So where there is enough work, helper
    processes take over the other cores, each as soon as it has started. This process never waits for them to start.
    """
    count = min(cores(), batches)
    if given:
        yield given, job
        return
    stop = threading.Event()
    free: SimpleQueue[Callable[[Any], R]] = SimpleQueue()

    def tick() -> None:
        if stop.is_set() or not threading.main_thread().is_alive():
            raise CancelledError

    def on_a_free_core(batch: Any) -> R:
        core = free.get()
        try:
            tick()
            return core(batch)
        finally:
            free.put(core)

    def enlist(helper: Executor, started: Future[int]) -> None:
        if not started.cancelled() and not started.exception():
            for _ in range(2):  # one batch to work on and one waiting, so that the helper never idles
                free.put(lambda batch: helper.submit(job, batch).result())

    helpers = HELPERS.hire(cost, count - 1)
    for _ in range(count - len(helpers)):
        free.put(partial(job, tick=tick))
    with ThreadPoolExecutor(count + len(helpers)) as threads:
        try:
            for helper, started in helpers:
                started.add_done_callback(partial(enlist, helper))
            yield threads, on_a_free_core
        except BaseException:
            if helpers:
                HELPERS.kill()
            raise
        finally:
            stop.set()
            threads.shutdown(cancel_futures=True)
