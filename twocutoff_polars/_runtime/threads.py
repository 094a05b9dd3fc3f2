"""Our own threads, and limits on those that BLAS and OpenMP start."""

import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any, TypeVar

T = TypeVar("T")
R = TypeVar("R")

_this_thread = threading.local()


@cache
def cores() -> int:
    """The cores that this process may use, given its affinity and its container's quota."""
    from loky import cpu_count

    return int(cpu_count())


def map_on_threads(function: Callable[[T], R], items: Sequence[T], threads: int) -> list[R]:
    """Map over `items` on up to `threads` threads. A call made from one of those starts no more."""
    if threads == 1 or len(items) < 2 or hasattr(_this_thread, "in_pool"):
        return [function(item) for item in items]
    with ThreadPoolExecutor(threads, initializer=lambda: setattr(_this_thread, "in_pool", True)) as pool:
        return list(pool.map(function, items))


@contextmanager
def repeating(steps: Sequence[Callable[[], None]], at_once: int) -> Iterator[Callable[[int], None]]:
    """Gives a function that repeats every step some number of times, with `at_once` steps running at a time.

    A step keeps its thread, because XGBoost keeps its cache of margins per thread.
    """
    permits, turnstile = threading.Semaphore(at_once), threading.Lock()

    def repeat(step: Callable[[], None], times: int) -> None:
        for _ in range(times):
            with turnstile:  # steps take turns, so that they finish together and no core waits for the last
                permits.acquire()
            try:
                step()
            finally:
                permits.release()

    def in_order(times: int) -> None:
        for step in steps:
            repeat(step, times)

    def together(times: int) -> None:
        for job in [pool.submit(repeat, step, times) for pool, step in zip(pools, steps, strict=True)]:
            job.result()

    if len(steps) == 1 or at_once == 1:
        yield in_order
        return
    with ExitStack() as stack:
        pools = [stack.enter_context(ThreadPoolExecutor(1)) for _ in steps]
        yield together


@cache
def _libraries(api: str) -> list[Any]:
    from threadpoolctl import ThreadpoolController

    return list(ThreadpoolController().select(user_api=api).lib_controllers)


@contextmanager
def openmp_limit(threads: int) -> Iterator[None]:
    """Limits OpenMP on this thread. Microsoft's is left alone, since its limit holds for the whole process."""
    before = [(library, library.get_num_threads()) for library in _libraries("openmp") if library.prefix != "vcomp"]
    try:
        for library, _ in before:
            library.set_num_threads(threads)
        yield
    finally:
        for library, count in before:
            library.set_num_threads(count)


def _set_blas_threads(counts: Sequence[int]) -> None:
    for library, count in zip(_libraries("blas"), counts, strict=True):
        library.set_num_threads(count)
        # Or threadpoolctl would ignore the thread that restores the count, unless it is this one.
        library.clear_controlling_thread()


class _SerialBlas:
    """Holds BLAS to one thread while any fit runs; overlapping fits restore the setting only once."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._users = 0
        self._before: list[int] = []

    @contextmanager
    def __call__(self) -> Iterator[None]:
        with self._lock:
            if not self._users:
                self._before = [library.get_num_threads() for library in _libraries("blas")]
                _set_blas_threads([1] * len(self._before))
            self._users += 1
        try:
            yield
        finally:
            with self._lock:
                self._users -= 1
                if not self._users:
                    _set_blas_threads(self._before)


serial_blas = _SerialBlas()
