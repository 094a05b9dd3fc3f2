"""Sharing groups out over threads, helper processes, a GPU or the caller's executor."""

import math
import threading
from collections.abc import Callable, Iterator, Sequence, Sized
from concurrent.futures import BrokenExecutor, CancelledError, Executor, Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from queue import SimpleQueue
from typing import Any

import numpy as np
lazy from loky.process_executor import ShutdownExecutorError

from twocutoff_polars._runtime.device import (
    BOOSTING_CROSSOVER,
    GPU_BLOCK,
    Hardware,
    array_module,
    gpu_speedup,
    with_gpu,
)
from twocutoff_polars._runtime.threads import cores, serial_blas
from twocutoff_polars._runtime.workers import HELPERS, Workers, run_all

# A rough model of the time, for the runs of benchmarks/scaling.py. No result depends on it.
_GROUP_COST = 1500  # the fixed cost of a group, in rows
_BATCH_COST = 50_000  # the most work, in rows, that a core takes at a time
_THREADED_ROWS = 100_000  # rows of one group for each core's worth that threads gain
_MOST_THREAD_GAIN = 3  # times the speed of one core
_ROWS_A_THREAD = 10_000  # of one group, for each thread that it gets


def run_groups[G: Sized, R](
    job: Callable[[Sequence[G], Hardware], list[R]],
    groups: Sequence[G],
    device: str,
    workers: Workers,
    advance: Callable[[int], object],
) -> list[R]:
    """Each group's result from `job`, which takes a batch of them. `advance` hears how many have just finished."""
    sizes = [len(group) for group in groups]
    costs = [size + _GROUP_COST for size in sizes]
    by_size = sorted(range(len(groups)), key=lambda index: -sizes[index])
    executor, gpu = workers.executor, workers.gpu
    large = 0 if executor else with_gpu(gpu, _count_large, [sizes[index] for index in by_size], device)
    results: dict[int, R] = {}

    def tick() -> None:
        advance(0)

    def finish(batch: list[int], done: list[R]) -> None:
        results.update(zip(batch, done, strict=True))
        advance(len(batch))

    for batch in _batches(by_size[:large], costs, GPU_BLOCK if device == "cuda" else 0):
        threads = min(cores(), max(1, sizes[batch[0]] // _ROWS_A_THREAD))
        finish(batch, with_gpu(gpu, Hardware(device, threads, tick).run, job, [groups[index] for index in batch]))

    cost = sum(costs[index] for index in by_size[large:])
    if batches := _batches(by_size[large:], costs, min(_BATCH_COST, cost // (4 * cores()))):
        task = partial(with_gpu, gpu, _on_one_core, job, device) if executor else partial(_on_one_core, job, "cpu")
        with serial_blas(), _pool(executor, task, cost, len(batches)) as (pool, function):
            for number, done in run_all(pool, function, ([groups[i] for i in batch] for batch in batches), tick):
                finish(batches[number], done)
    return [results[index] for index in range(len(groups))]


def _on_one_core[G: Sized, R](
    job: Callable[[Sequence[G], Hardware], list[R]],
    device: str,
    groups: Sequence[G],
    tick: Callable[[], object] = lambda: None,
) -> list[R]:
    return Hardware(device, 1, tick).run(job, groups)


def _count_large(descending: Sequence[int], device: str) -> int:
    """How many of the largest groups run one after another on the whole machine. The others get a core each.

    A group gets the machine if that speeds it up by more than the number of like groups that could run beside it, or
    if it is so huge that it needs the memory.
    """
    left = sum(descending) + _GROUP_COST * len(descending)
    for count, rows in enumerate(descending):
        speedup = min(1 + rows / _THREADED_ROWS, 0.8 * cores(), _MOST_THREAD_GAIN)
        if array_module(device, rows, BOOSTING_CROSSOVER) is not np:
            speedup = math.inf if device == "cuda" else gpu_speedup(rows)
        side_by_side = min(cores(), left / (rows + _GROUP_COST))
        if max(speedup, 1) < side_by_side and rows <= GPU_BLOCK:
            return count
        left -= rows + _GROUP_COST
    return len(descending)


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


@contextmanager
def _pool[R](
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

    def on_helper(helper: Executor, batch: Any) -> R:
        try:
            return helper.submit(job, batch).result()
        except BrokenExecutor, ShutdownExecutorError:  # it was killed, which costs only time
            return job(batch, tick=tick)

    def enlist(helper: Executor, started: Future[int]) -> None:
        if not started.cancelled() and not started.exception():
            for _ in range(2):  # one batch to work on and one waiting, so that the helper never idles
                free.put(partial(on_helper, helper))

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
