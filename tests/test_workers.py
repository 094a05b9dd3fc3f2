"""Helper processes, in scripts as people write and interrupt them."""

import os
import signal
import subprocess
import sys
import time
from concurrent.futures import BrokenExecutor
from contextlib import suppress

import psutil
import pytest

from twocutoff_polars._runtime.threads import cores
from twocutoff_polars._runtime.workers import HelperProcesses

pytestmark = pytest.mark.skipif(cores() < 2, reason="one core needs no workers")


@pytest.mark.slow
@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_a_script_without_a_main_guard_runs_once(tmp_path, method):
    (script := tmp_path / "script.py").write_text(f"""
import multiprocessing, psutil, twocutoff_polars as tc
multiprocessing.set_start_method("{method}" if "{method}" in multiprocessing.get_all_start_methods() else "spawn")
print("started")
frame = tc.adjust(tc.datasets.registry(150, 200), "ptau217", "amyloid", ["age"], by="site")
print(frame["adjusted_risk"].null_count(), len(psutil.Process().children()) > 0)""")
    done = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stdout) == (0, "started\n0 True\n")
    assert "Traceback" not in done.stderr


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="sends a POSIX signal")
@pytest.mark.parametrize("lazy", [False, True])
def test_ctrl_c_stops_the_workers(tmp_path, lazy):
    """The script outlives the interrupt, as a notebook does, and then reports whether anything still works."""
    (script := tmp_path / "script.py").write_text(f"""
import signal, time, psutil, polars as pl, twocutoff_polars as tc
from twocutoff_polars._runtime import scheduler
signal.signal(signal.SIGINT, signal.default_int_handler)
data = tc.datasets.registry(40_000, 60)
batches, real = [], scheduler.run_all
def counted(*arguments):
    for result in real(*arguments):
        batches.append(1)
        if len(batches) == 20:
            print("fitting", flush=True)
        yield result
scheduler.run_all = counted
try:
    tc.adjust(data.lazy() if {lazy} else data, "ptau217", "amyloid", by="site").lazy().collect(engine="streaming")
except KeyboardInterrupt:
    time.sleep(2)
    before = len(batches)
    time.sleep(1)
    helpers = [p for p in psutil.Process().children() if p.status() != "zombie" and "LokyProcess" in str(p.cmdline())]
    print(len(batches) - before, len(helpers), flush=True)""")
    with subprocess.Popen([sys.executable, script], stdout=subprocess.PIPE, text=True) as child:
        try:
            assert child.stdout.readline() == "fitting\n"
            child.send_signal(signal.SIGINT)
            assert child.communicate(timeout=60)[0] == "0 0\n"
        finally:
            child.kill()


# Stand-ins for the two kinds of BLAS, with no more than the methods that threadpoolctl asks of any library.
OTHER_BLAS = """
import threading, types, threadpoolctl
class Other(threadpoolctl.LibController):
    user_api, internal_api, filename_prefixes, state = "blas", "other", ("_multiarray_umath",), {}()
    get_num_threads = lambda self: getattr(self.state, "count", 7)
    set_num_threads = lambda self, count: setattr(self.state, "count", count)
    get_version = lambda self: None
threadpoolctl.register(Other)
"""


@pytest.mark.slow
@pytest.mark.parametrize("state", [None, "threading.local", "types.SimpleNamespace"])
def test_any_blas_has_one_thread_during_a_fit_and_gets_its_own_back(state):
    """In a process of its own, since an earlier fit that lost the setting would hide the loss."""
    script = """
import scipy.linalg, twocutoff_polars as tc
from concurrent.futures import ThreadPoolExecutor
from threadpoolctl import ThreadpoolController
from twocutoff_polars._risk import stages
from twocutoff_polars._runtime.threads import map_on_threads, serial_blas
libraries = ThreadpoolController().select(user_api="blas")
blas = lambda *_: {pool["num_threads"] for pool in libraries.info()}
during, real = set(), stages._finish
stages._finish = lambda *arguments: during.update(blas()) or real(*arguments)
def work():
    before = blas()
    for sites in (1, 2, 3, 4, 1):
        rows = tc.datasets.registry(sites, 300)
        tc.fit(rows, "ptau217", "amyloid", by="site").predict(rows)
        tc.cutoffs_empirical(rows, "ptau217", "amyloid", by="site", vary_with="egfr")
        assert during == {1} and blas() == before, (before, during, blas())
    assert map_on_threads(blas, range(4), 2) == [{1}] * 4 and blas() == before
work()
with ThreadPoolExecutor(1) as other:
    before = blas(), other.submit(blas).result()
    other.submit((first := serial_blas()).__enter__).result()
    with serial_blas():  # the first to begin is not the last to end
        other.submit(first.__exit__, None, None, None).result()
        assert blas() == {1}
    assert (blas(), other.submit(blas).result()) == before
    with libraries.limit(limits=1):  # no thread of ours has kept control of OpenBLAS
        assert blas() == {1}
with libraries.limit(limits=2):  # the user's own limit
    work()"""
    subprocess.run(
        [sys.executable, "-c", (OTHER_BLAS.format(state) if state else "") + script], check=True, timeout=120
    )


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="OpenMP's limit is not per thread there")
def test_a_small_fit_starts_no_openmp_team_and_leaves_the_limit_alone():
    script = """
import psutil, xgboost, twocutoff_polars as tc
from threadpoolctl import threadpool_info
limits = lambda: {pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "openmp"}
before, started, real = limits(), [], xgboost.Booster.boost
def boost(*arguments, **options):
    threads = psutil.Process().num_threads()
    real(*arguments, **options)
    started.append(psutil.Process().num_threads() - threads)
xgboost.Booster.boost = boost
tc.adjust(tc.datasets.registry(1, 1000), "ptau217", "amyloid", "age")
assert max(started) <= 0 and limits() == before, (started, before, limits())"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=120)


@pytest.mark.slow
def test_small_calls_share_a_helper_once_they_repay_it_and_a_dead_one_is_replaced():
    helpers = HelperProcesses()
    try:
        assert [len(helpers.hire(25_000, 3)) for _ in range(4)] == [0, 0, 1, 1]
        assert helpers.hire(1000, 3) == []
        [(helper, _)] = helpers.hire(25_000, 3)
        with pytest.raises(BrokenExecutor):
            helper.submit(os._exit, 1).result(60)
        assert [started.result(60) for _, started in helpers.hire(500_000, 2)] == [0, 0]
    finally:
        helpers.kill()


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="sends a POSIX signal")
def test_a_killed_helper_costs_only_time_and_a_killed_parent_leaves_none(tmp_path):
    (script := tmp_path / "script.py").write_text("""
import os, psutil, twocutoff_polars as tc
from twocutoff_polars._runtime import scheduler
data, real = tc.datasets.registry(300, 100), scheduler.run_all
fit = lambda: tc.adjust(data, "ptau217", "amyloid", by="site")["adjusted_risk"]
living = lambda: [p for p in psutil.Process().children() if p.status() != "zombie"]
helpers = lambda: [p for p in living() if "LokyProcess" in str(p.cmdline())]
def killing(*arguments):
    for number, result in enumerate(real(*arguments)):
        if number == 5:
            print(len([helper.kill() for helper in helpers()]) > 0)
        yield result
expected = fit()
fit()
scheduler.run_all = killing
print(fit().equals(expected))
scheduler.run_all = real
print(fit().equals(expected), *(helper.pid for helper in helpers()), flush=True)
os.kill(os.getpid(), 9)""")
    with subprocess.Popen([sys.executable, script], stdout=subprocess.PIPE, text=True) as child:
        words = [word for _ in range(3) for word in child.stdout.readline().split()]
    assert words[:3] == ["True"] * 3
    assert words[3:]

    def running(pid):
        with suppress(psutil.NoSuchProcess):
            return psutil.Process(int(pid)).status() != "zombie"

    deadline = time.monotonic() + 20
    while any(map(running, words[3:])) and time.monotonic() < deadline:
        time.sleep(0.1)
    assert not any(map(running, words[3:]))


def test_a_helper_leaves_when_the_handle_of_its_parent_says_so():
    """As on Windows, where `os.getppid()` does not change when the parent dies."""
    script = """
import multiprocessing, os, threading, types
from twocutoff_polars._runtime.workers import _leave_with
handle, alive = multiprocessing.Pipe(duplex=False)
threading.Timer(0.6, lambda: (print("parent gone", flush=True), alive.close())).start()
_leave_with(types.SimpleNamespace(pid=os.getppid(), sentinel=handle))"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stdout, done.stderr) == (1, "parent gone\n", "")
