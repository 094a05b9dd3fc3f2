"""Where one group's arithmetic runs: NumPy on some threads, or CuPy."""

from collections.abc import Callable, Sequence, Sized
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np

from twocutoff_polars._errors import DeviceError
from twocutoff_polars._runtime import device
from twocutoff_polars._runtime.arrays import Array, to_host
from twocutoff_polars._runtime.device import Setback
from twocutoff_polars._runtime.threads import map_on_threads, serial_blas

G = TypeVar("G", bound=Sized)
R = TypeVar("R")

# Block sizes are fixed, so that sums do not depend on the number of threads.
CPU_BLOCK = 1 << 14
GPU_BLOCK = 1 << 21
_GPU_VALUES = 1 << 26  # in a block's widest array: 512 MB of doubles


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
        return device.current_gpu() if self.device == "cuda" else "cpu"

    def blocks(self, function: Callable[[slice], R], length: int, width: int = 1, terms: int = 1) -> list[R]:
        """Call `function` on consecutive slices of `length` items, each holding `width` rows of `terms` values."""
        on_gpu = self.device == "cuda"
        step = max(1, (min(GPU_BLOCK, _GPU_VALUES // terms) if on_gpu else CPU_BLOCK) // width)
        slices = [slice(start, min(start + step, length)) for start in range(0, length, step)]
        return map_on_threads(function, slices, 1 if on_gpu else self.threads)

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
        return Processor(device.array_module(self.device, rows, crossover), self.threads, self.tick)

    def run(self, job: Callable[[Sequence[G], "Hardware"], list[R]], groups: Sequence[G]) -> list[R]:
        """Run a job with BLAS on one thread. Under "auto", a job that the GPU lets down runs on the CPU."""
        rows, crossover = max(map(len, groups)), min(device.MIXTURE_CROSSOVER, device.BOOSTING_CROSSOVER)
        setback = device.start_setback(self.device, rows)
        with serial_blas():
            if setback is None:
                on_gpu = device.array_module(self.device, rows, crossover) is not np
                try:
                    return job(groups, self)
                except Exception as error:
                    if (setback := device.setback_of(error, on_gpu)) is None:
                        raise
                device.release_gpu_memory()
            if self.device == "cuda":
                raise DeviceError(f'{setback.sentence} With device="auto" the fit finishes on the CPU.')
            return job(groups, replace(self, device="cpu", setback=setback))
