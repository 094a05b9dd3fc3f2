"""Who does the work: the caller's executor or our helper processes, with a progress bar."""

import atexit
import math
import multiprocessing
import os
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import BrokenExecutor, Executor, Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess
from queue import Empty, SimpleQueue
from typing import Any

lazy from loky import ProcessPoolExecutor
lazy from tqdm import tqdm

from twocutoff_polars._errors import OptionError, check_switch
from twocutoff_polars._runtime.device import chosen_gpu

# Work is counted in rows. These serve the runs with many sites in benchmarks/scaling.py.
_COST_A_PROCESS = 60_000  # the work that repays the start of one more process
_LEAST_SHARE = 15_000  # the work that repays sending it to one that has started
_IDLE_SECONDS = 60  # after which a helper leaves, and gives its memory back
_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "POLARS_MAX_THREADS"), "1")


@dataclass(frozen=True)
class Workers:
    """Who does the work, and whether to show its progress."""

    executor: Executor | None = None
    progress: bool | None = None
    gpu: int | None = field(default=None, init=False)  # the caller's, for work on other threads, Polars' included

    def __post_init__(self) -> None:
        if self.executor is not None and not isinstance(self.executor, Executor):
            raise OptionError(
                f"executor must be a concurrent.futures.Executor, got {type(self.executor).__name__}. "
                "For Dask, pass client.get_executor(pure=False)."
            )
        if self.progress is not None:
            check_switch("progress", self.progress)
        if isinstance(self.executor, ThreadPoolExecutor | InlineExecutor | None):  # a process has devices of its own
            object.__setattr__(self, "gpu", chosen_gpu())

    @contextmanager
    def bar(self, total: int, unit: str) -> Iterator[Callable[[int], object]]:
        """Gives a function that advances the bar. Unasked, it shows only in a terminal or notebook, after a second."""
        watched = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
        if not (watched if self.progress is None else self.progress):
            yield lambda done: None
            return
        with tqdm(total=total, unit=unit, desc="Fitting", delay=0 if self.progress else 1, miniters=0) as bar:
            yield bar.update


class InlineExecutor(Executor):
    """Runs a job at once, on the caller's thread."""

    def submit[R](self, fn: Callable[..., R], /, *args: Any, **kwargs: Any) -> Future[R]:
        future: Future[R] = Future()
        future.set_result(fn(*args, **kwargs))
        return future


def run_all[T, R](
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


def check_not_forking(executor: Executor | None) -> None:
    """For work that calls Polars, which deadlocks in a forked process."""
    context = getattr(executor, "_mp_context", None)
    if context is not None and context.get_start_method() == "fork":
        raise OptionError(
            "This executor forks its workers, and Polars hangs in a forked process. Use "
            'ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")), or a ThreadPoolExecutor.'
        )


class HelperProcesses:
    """They start afresh on every platform, never import the user's script, and leave when idle.

    Each helper is an executor of its own, so that one can be added while others work.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._executors: dict[int, Any] = {}
        self._recent_cost, self._last_call = 0, -math.inf
        atexit.register(self._executors.clear)  # any later, and loky prints an error as it cleans up

    def hire(self, cost: int, most: int) -> list[tuple[Any, Future[int]]]:
        """As many executors as the work repays, each with a future that ends when it has started.

        A run of small calls repays them as one large call does.
        """
        if multiprocessing.current_process().daemon:  # it may not have children
            return []
        with self._lock:
            now = time.monotonic()
            self._recent_cost = cost + self._recent_cost * (now - self._last_call < _IDLE_SECONDS)
            self._last_call = now
            count = min(most, cost // _LEAST_SHARE, self._recent_cost // _COST_A_PROCESS)
            return [self._greet(number) for number in range(count)]

    def _greet(self, number: int) -> tuple[Any, Future[int]]:
        if number in self._executors:
            with suppress(BrokenExecutor):  # it was killed
                return self._executors[number], self._executors[number].submit(int)
        fresh = self._executors[number] = ProcessPoolExecutor(
            1, timeout=_IDLE_SECONDS, initializer=_start_helper, env=_ONE_THREAD
        )
        return fresh, fresh.submit(int)

    def kill(self) -> None:
        with self._lock:
            while self._executors:
                self._executors.popitem()[1].shutdown(wait=False, kill_workers=True)


def _start_helper() -> None:
    threading.Thread(target=_leave_with, args=(multiprocessing.parent_process(),), daemon=True).start()
    # XGBoost imports scikit-learn if it can, which takes longer than all the rest and is of no use here.
    sys.modules["sklearn"] = None  # type: ignore[assignment]
    import xgboost  # noqa: F401


def _leave_with(parent: BaseProcess) -> None:
    """A parent that is killed cannot dismiss its helpers, and one that waits on a pipe to it would wait for ever."""
    # Windows goes on giving a dead parent's id. There, and only there, loky gives a handle to wait on.
    handles = [] if parent.sentinel is None else [parent.sentinel]
    while os.getppid() == parent.pid and not wait(handles, 0.25):
        pass
    os._exit(1)


HELPERS = HelperProcesses()
