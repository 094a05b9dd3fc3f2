"""Where arithmetic runs: NumPy on some threads, or CuPy on a GPU."""

import json
import re
import sys
from collections.abc import Callable, Sequence, Sized
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike
lazy import xgboost

from twocutoff_polars._errors import DeviceError
from twocutoff_polars._runtime.arrays import Array, Floats, to_host
from twocutoff_polars._runtime.threads import map_on_threads, serial_blas

# Rows of one group from which a stage is faster on the GPU. benchmarks/gpu.py measures them.
MIXTURE_CROSSOVER = 20_000
BOOSTING_CROSSOVER = 20_000
_WORTH_STARTING = 1_500_000  # below this, starting CUDA costs a process more than it saves

# Block sizes are fixed, so that sums do not depend on the number of threads.
_CPU_BLOCK = 1 << 14  # rows: a column of doubles takes 128 kB, and stays in the cache
GPU_BLOCK = 1 << 21
_GPU_VALUES = 1 << 26  # in a block's widest array: 512 MB of doubles

_NOT_INSTALLED = "CuPy is not installed; install this package with its cuda12 or cuda13 extra"
_OLDEST_CUPY = (14, 1)  # before it, a sort that ran out of memory gave corrupt results
_SHORTAGE = re.compile(r"(?i)out.?of.?memory|cudaErrorMemoryAllocation|ALLOC_FAILED|bad_alloc|Free memory")


class Setback(NamedTuple):
    """Why work that was meant for the GPU ran on the CPU."""

    flag: str
    sentence: str


@dataclass(frozen=True)
class Processor:
    """An array module, the threads that one group may use, and a hook that long loops call."""

    xp: Any = np
    threads: int = 1
    tick: Callable[[], object] = lambda: None

    @property
    def device(self) -> str:
        return "cuda" if self.xp.__name__ == "cupy" else "cpu"

    @property
    def xgboost_device(self) -> str:
        return _current_gpu() if self.device == "cuda" else "cpu"

    def blocks[R](self, function: Callable[[slice], R], length: int, width: int = 1, terms: int = 1) -> list[R]:
        """Call `function` on consecutive slices of `length` items, each holding `width` rows of `terms` values."""
        on_gpu = self.device == "cuda"
        step = max(1, (min(GPU_BLOCK, _GPU_VALUES // terms) if on_gpu else _CPU_BLOCK) // width)
        slices = [slice(start, min(start + step, length)) for start in range(0, length, step)]
        return map_on_threads(function, slices, 1 if on_gpu else self.threads)

    def empty(self, shape: int | tuple[int, ...], dtype: DTypeLike = float) -> Floats:
        array: Floats = self.xp.empty(shape, dtype)
        return array

    def full(self, shape: int | tuple[int, ...], value: float, dtype: DTypeLike = float) -> Floats:
        array: Floats = self.xp.full(shape, value, dtype)
        return array

    def move(self, array: Array) -> Array:
        return to_host(array) if self.xp is np else self.xp.asarray(array)


@dataclass(frozen=True)
class Hardware:
    """What a batch of groups may use."""

    device: str  # "auto", "cpu" or "cuda"
    threads: int = 1
    tick: Callable[[], object] = lambda: None
    setback: Setback | None = None  # why the batch is not on the GPU, if it was meant to be

    def processor(self, rows: int, crossover: int) -> Processor:
        """For a stage over `rows` rows, which is faster on a GPU from `crossover` rows."""
        return Processor(array_module(self.device, rows, crossover), self.threads, self.tick)

    def run[G: Sized, R](self, job: Callable[[Sequence[G], Hardware], list[R]], groups: Sequence[G]) -> list[R]:
        """Run a job with BLAS on one thread. Under "auto", a job that the GPU lets down runs on the CPU."""
        rows, crossover = max(map(len, groups)), min(MIXTURE_CROSSOVER, BOOSTING_CROSSOVER)
        setback = _start_setback(self.device, rows)
        with serial_blas():
            if setback is None:
                on_gpu = array_module(self.device, rows, crossover) is not np
                try:
                    return job(groups, self)
                except Exception as error:
                    if (setback := setback_of(error, on_gpu)) is None:
                        raise
                release_gpu_memory()
            if self.device == "cuda":
                raise DeviceError(f'{setback.sentence} With device="auto" the fit finishes on the CPU.')
            return job(groups, replace(self, device="cpu", setback=setback))


def array_module(device: str, rows: int, crossover: int) -> Any:
    """NumPy or CuPy, for a stage over a group of `rows` rows."""
    if device == "auto":
        started = gpu_problem.cache_info().currsize > 0
        device = "cpu" if rows < (crossover if started else _WORTH_STARTING) or gpu_problem() else "cuda"
    if device == "cpu":
        return np
    require_gpu()
    import cupy

    return cupy


def gpu_speedup(rows: int) -> float:
    """About how many times faster than one core the GPU fits a group, by the times of benchmarks/gpu.py."""
    return 4e-6 * rows / (0.06 + 8e-8 * rows)


def require_gpu() -> None:
    if problem := gpu_problem():
        raise DeviceError(f'device="cuda" needs a working GPU, but {problem}. Use device="auto" or "cpu" instead.')


@cache
def gpu_problem() -> str | None:
    """Why CUDA cannot be used, or None if it can. XGBoost alone would only warn, and train on the CPU."""
    try:
        return _probe()
    except Exception as error:  # importing CuPy, compiling a kernel and a first allocation each fail in their own way
        if isinstance(error, ModuleNotFoundError) and error.name == "cupy":
            return _NOT_INSTALLED
        return f"CUDA did not start ({_first_line(error)})"


def chosen_gpu() -> int | None:
    """The number of this thread's device. A program that has not imported CuPy has chosen none."""
    with suppress(Exception):  # if CUDA does not start, the probe says why
        return int(sys.modules["cupy"].cuda.runtime.getDevice())
    return None


def with_gpu[R](number: int | None, function: Callable[..., R], *arguments: Any) -> R:
    """Call the function with that device current. CUDA starts every thread on the first."""
    with nullcontext() if number is None or number == chosen_gpu() else sys.modules["cupy"].cuda.Device(number):
        return function(*arguments)


def setback_of(error: Exception, on_gpu: bool) -> Setback | None:
    """What an error says of the GPU, if anything. `on_gpu` says whether the work that raised it used one."""
    from_cupy = type(error).__module__.startswith("cupy")
    from_xgboost = type(error).__name__ == "XGBoostError"
    if (from_cupy or on_gpu) and (isinstance(error, MemoryError) or _SHORTAGE.search(str(error))):
        return Setback("gpu_out_of_memory", f"The GPU ran out of memory ({_first_line(error)}).")
    if from_cupy or (on_gpu and (from_xgboost or isinstance(error, ImportError | OSError))):
        return Setback("gpu_failed", f"The GPU failed ({_first_line(error)}).")
    return None


def release_gpu_memory() -> None:
    """Hand CuPy's spare blocks back, since XGBoost has a pool of its own."""
    with suppress(Exception):  # a device that has just failed may fail again, and the CPU does not need it
        import cupy

        cupy.get_default_memory_pool().free_all_blocks()


def _start_setback(device: str, rows: int) -> Setback | None:
    """For a group that "auto" would start the GPU for. Having no CuPy is no setback."""
    if device != "auto" or rows < _WORTH_STARTING or (problem := gpu_problem()) in (None, _NOT_INSTALLED):
        return None
    flag = "gpu_out_of_memory" if _SHORTAGE.search(str(problem)) else "gpu_failed"
    return Setback(flag, f"The GPU was not used, because {problem}.")


def _probe() -> str | None:
    import cupy

    if tuple(map(int, cupy.__version__.split(".")[:2])) < _OLDEST_CUPY:
        return f"CuPy is version {cupy.__version__}, and must be 14.1 or later"
    probe = xgboost.QuantileDMatrix(cupy.arange(4.0).reshape(2, 2), label=cupy.arange(2.0))
    booster = xgboost.train({"device": _current_gpu()}, probe, num_boost_round=1)
    ran_on = json.loads(booster.save_config())["learner"]["generic_param"]["device"]
    return None if ran_on.startswith("cuda") else "this build of XGBoost cannot use the GPU"


def _current_gpu() -> str:
    """CuPy's device, in XGBoost's words. To XGBoost, a plain "cuda" is always the first."""
    import cupy

    return f"cuda:{cupy.cuda.runtime.getDevice()}"


def _first_line(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).strip()}".splitlines()[0]
