"""The caller's executor, and the progress bar."""

import sys
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

from twocutoff_polars._errors import OptionError, check_switch
from twocutoff_polars._runtime.device import chosen_gpu

T = TypeVar("T")
R = TypeVar("R")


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


class InlineExecutor(Executor):
    """Runs a job at once, on the caller's thread."""

    def submit(self, fn: Callable[..., R], /, *args: Any, **kwargs: Any) -> Future[R]:
        future: Future[R] = Future()
        future.set_result(fn(*args, **kwargs))
        return future


def check_not_forking(executor: Executor | None) -> None:
    """For work that calls Polars, which deadlocks in a forked process."""
    context = getattr(executor, "_mp_context", None)
    if context is not None and context.get_start_method() == "fork":
        raise OptionError(
            "This executor forks its workers, and Polars hangs in a forked process. Use "
            'ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")), or a ThreadPoolExecutor.'
        )
