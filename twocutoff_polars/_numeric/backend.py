"""Where arrays live and how work on them is spread: NumPy on some threads, or CuPy."""

import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any, TypeAlias, TypeVar

import numpy as np

Array: TypeAlias = Any  # an array of NumPy, CuPy or another array module
T = TypeVar("T")
R = TypeVar("R")

# Block sizes are fixed, so that sums do not depend on the number of threads.
CPU_BLOCK = 1 << 14
GPU_BLOCK = 1 << 21
_PASS_BLOCK = 1 << 18


@dataclass(frozen=True)
class Backend:
    """An array module, the threads that one group may use, and a hook that long loops call."""

    xp: Any = np
    threads: int = 1
    tick: Callable[[], object] = lambda: None

    @property
    def device(self) -> str:
        return "cuda" if self.xp.__name__ == "cupy" else "cpu"

    def blocks(self, function: Callable[[slice], R], length: int, width: int = 1) -> list[R]:
        """Call `function` on consecutive slices of `length` items, each item holding `width` rows."""
        on_gpu = self.device == "cuda"
        step = max(1, (GPU_BLOCK if on_gpu else CPU_BLOCK) // width)
        slices = [slice(start, min(start + step, length)) for start in range(0, length, step)]
        return spread(function, slices, 1 if on_gpu else self.threads)

    def move(self, array: Array) -> Array:
        return to_host(array) if self.xp is np else self.xp.asarray(array)


_this_thread = threading.local()


def spread(function: Callable[[T], R], items: Sequence[T], threads: int) -> list[R]:
    """Map over `items` on up to `threads` threads. Work that is already spread is not spread again."""
    if threads == 1 or len(items) < 2 or hasattr(_this_thread, "in_pool"):
        return [function(item) for item in items]
    with ThreadPoolExecutor(threads, initializer=lambda: setattr(_this_thread, "in_pool", True)) as pool:
        return list(pool.map(function, items))


def threads_for(rows: int) -> int:
    """The threads that are worth starting for a pass over this many rows."""
    return cores() if rows > 2 * _PASS_BLOCK else 1


def each_block(function: Callable[[slice], R], rows: int) -> list[R]:
    """A simple pass over host arrays, in blocks that stay in the cache, on all cores."""
    if rows <= _PASS_BLOCK:
        return [function(slice(0, rows))]
    blocks = [slice(first, first + _PASS_BLOCK) for first in range(0, rows, _PASS_BLOCK)]
    return spread(function, blocks, threads_for(rows))


def by_blocks(function: Callable[[slice], Array], rows: int, dtype: type) -> Array:
    """The vector whose blocks `function` gives."""
    result: Array = np.empty(rows, dtype)
    each_block(lambda block: result.__setitem__(block, function(block)), rows)
    return result


def module_of(array: Array) -> Any:
    if isinstance(array, np.ndarray):
        return np
    if hasattr(array, "__cuda_array_interface__"):
        import cupy

        return cupy
    return array.__array_namespace__()


def to_host(array: Array) -> Array:
    return array.get() if hasattr(array, "__cuda_array_interface__") else np.asarray(array)


def picked(values: Array, mask: Array) -> Array:
    """`values[mask]`, in a quarter of the time where the mask has no long runs."""
    if not isinstance(values, np.ndarray) or len(values) <= _PASS_BLOCK:
        return values.take(mask.nonzero()[0])
    return np.concatenate(each_block(lambda block: picked(values[block], mask[block]), len(values)))


def thinned(array: Array, most: int) -> Array:
    """At most `most` evenly spaced entries of a vector, on the host."""
    return to_host(array[:: max(1, -(-array.shape[0] // most))])


def expit(margin: Array) -> Array:
    xp = module_of(margin)
    return 1 / (1 + xp.exp(-xp.maximum(margin, -700.0)))


@cache
def cores() -> int:
    """The cores that this process may use, given its affinity and its container's quota."""
    from loky import cpu_count

    return int(cpu_count())


@cache
def _blas_libraries() -> list[Any]:
    from threadpoolctl import ThreadpoolController

    return list(ThreadpoolController().select(user_api="blas").lib_controllers)


def _set_blas_threads(counts: Sequence[int]) -> None:
    for library, count in zip(_blas_libraries(), counts, strict=True):
        library.set_num_threads(count)
        # Or threadpoolctl would ignore the thread that restores the count, unless it is this one.
        if hasattr(library, "clear_controlling_thread"):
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
                self._before = [library.get_num_threads() for library in _blas_libraries()]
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
