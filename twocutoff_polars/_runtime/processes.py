"""Helper processes. They start afresh on every platform, never import the user's script, and leave when idle."""

import atexit
import math
import multiprocessing
import os
import sys
import threading
import time
from concurrent.futures import BrokenExecutor, Future
from contextlib import suppress
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess
from typing import Any

_COST_A_PROCESS = 60_000  # the work, in rows, that repays the start of one more process
_LEAST_SHARE = 15_000  # the work that is worth sending to one that has started
_IDLE_SECONDS = 60
_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "POLARS_MAX_THREADS"), "1")


class HelperProcesses:
    """Each helper is an executor of its own, so that one can be added while others work."""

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
        from loky import ProcessPoolExecutor

        if number in self._executors:
            with suppress(BrokenExecutor):  # it was killed
                return self._executors[number], self._executors[number].submit(int)
        fresh = self._executors[number] = ProcessPoolExecutor(
            1, timeout=_IDLE_SECONDS, initializer=_start, env=_ONE_THREAD
        )
        return fresh, fresh.submit(int)

    def kill(self) -> None:
        with self._lock:
            while self._executors:
                self._executors.popitem()[1].shutdown(wait=False, kill_workers=True)


def _start() -> None:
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
