"""The choice between the CPU and a GPU."""

from functools import cache
from typing import Any

import numpy as np

from twocutoff_polars._errors import DeviceError

# Rows of one group from which a stage is faster on the GPU. benchmarks/gpu.py measures them.
MIXTURE_CROSSOVER = 20_000
BOOSTING_CROSSOVER = 20_000
_WORTH_STARTING = 1_500_000  # below this, starting CUDA costs a process more than it saves


@cache
def gpu_problem() -> str | None:
    """Why CUDA cannot be used, or None if it can. XGBoost alone would only warn, and train on the CPU."""
    try:
        import cupy
    except ImportError:
        return "CuPy is not installed; install this package with its cuda12 or cuda13 extra"
    import json

    import xgboost

    try:
        probe = xgboost.QuantileDMatrix(cupy.arange(4.0).reshape(2, 2), label=cupy.arange(2.0))
        booster = xgboost.train({"device": "cuda"}, probe, num_boost_round=1)
    except (RuntimeError, xgboost.core.XGBoostError) as error:
        return f"CUDA did not start ({str(error).splitlines()[0]})"
    ran_on = json.loads(booster.save_config())["learner"]["generic_param"]["device"]
    return None if ran_on.startswith("cuda") else "this build of XGBoost cannot use the GPU"


def require_gpu() -> None:
    if problem := gpu_problem():
        raise DeviceError(f'device="cuda" needs a working GPU, but {problem}. Use device="auto" or "cpu" instead.')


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
    """About how many times faster than one core the GPU fits a group."""
    return 4e-6 * rows / (0.06 + 8e-8 * rows)


def is_out_of_gpu_memory(error: Exception) -> bool:
    """Whether CuPy or XGBoost raised `error` for lack of device memory."""
    if type(error).__module__.startswith("cupy"):
        return isinstance(error, MemoryError) or "cudaErrorMemoryAllocation" in str(error)
    return type(error).__name__ == "XGBoostError" and (
        "cudaErrorMemoryAllocation" in str(error) or "Free memory" in str(error)
    )


def release_gpu_memory() -> None:
    """Hand CuPy's spare blocks back, since XGBoost has a pool of its own."""
    import cupy

    cupy.get_default_memory_pool().free_all_blocks()
