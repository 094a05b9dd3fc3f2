"""Our own threads, and limits on those that BLAS and OpenMP start."""

import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cache
from typing import Any

lazy from loky import cpu_count
lazy from threadpoolctl import ThreadpoolController

_this_thread = threading.local()


@cache
def cores() -> int:
    """The cores that this process may use, given its affinity and its container's quota."""
    return int(cpu_count())


def map_on_threads[T, R](function: Callable[[T], R], items: Sequence[T], threads: int) -> list[R]:
    """Map over `items` on up to `threads` threads. Neither BLAS nor a call made from one of those starts more."""
    if threads == 1 or len(items) < 2 or hasattr(_this_thread, "in_pool"):
        return [function(item) for item in items]
    with serial_blas(), ThreadPoolExecutor(threads, initializer=_join_pool) as pool:
        return list(pool.map(function, items))


def _join_pool() -> None:
    _this_thread.in_pool = True
    _libraries("blas").limit(limits=1)  # a limit that is per thread ends with the thread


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
def _libraries(api: str) -> Any:
    """Microsoft's OpenMP is left out, since its limit holds for the whole process."""
    found = ThreadpoolController()
    return found.select(user_api=api) if api == "blas" else found.select(prefix=["libgomp", "libiomp", "libomp"])


@contextmanager
def _limit(api: str, threads: int) -> Iterator[None]:
    """Limits "blas" or "openmp" from this thread. The library decides whether that holds for other threads too."""
    limiter = _libraries(api).limit(limits=threads)
    try:
        yield
    finally:
        limiter.restore_original_limits()


def openmp_limit(threads: int) -> AbstractContextManager[None]:
    return _limit("openmp", threads)


class _SerialBlas:
    """Holds BLAS to one thread, whether its limit is per thread (MKL) or for the process (OpenBLAS on pthreads).

    Each user sets and restores its own limit. Users overlap in any order, so the limit of the process is held by a
    thread that outlives them all: a user then finds it at one, and leaves it at one.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._users = 0
        self._holder = ExitStack()

    @contextmanager
    def __call__(self) -> Iterator[None]:
        try:
            with self._lock:
                self._users += 1
                if self._users == 1:
                    self._start_holder()
            with _limit("blas", 1):
                yield
        finally:
            with self._lock:
                self._users -= 1
                if not self._users:
                    self._holder.close()

    def _start_holder(self) -> None:
        held, done = threading.Event(), threading.Event()

        def hold() -> None:
            with _limit("blas", 1):
                held.set()
                done.wait()

        _libraries("blas")  # found on this thread, so that an error reaches the caller
        (holder := threading.Thread(target=hold, daemon=True)).start()
        self._holder.callback(holder.join)
        self._holder.callback(done.set)
        held.wait()


serial_blas = _SerialBlas()
