"""Helper processes, in scripts as people write and interrupt them."""

import signal
import subprocess
import sys

import pytest
from support import adjust
from threadpoolctl import threadpool_info

from twocutoff_polars._numeric import fitting
from twocutoff_polars._numeric.backend import cores

pytestmark = pytest.mark.skipif(cores() < 2, reason="one core needs no workers")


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


@pytest.mark.skipif(sys.platform == "win32", reason="sends a POSIX signal")
@pytest.mark.parametrize("lazy", [False, True])
def test_ctrl_c_stops_the_workers(tmp_path, lazy):
    """The script outlives the interrupt, as a notebook does, and then reports whether anything still works."""
    (script := tmp_path / "script.py").write_text(f"""
import signal, time, psutil, polars as pl, twocutoff_polars as tc
from twocutoff_polars._numeric import parallel
signal.signal(signal.SIGINT, signal.default_int_handler)
data = tc.datasets.registry(40_000, 60)
batches, real = [], parallel.run_all
def counted(*arguments):
    for result in real(*arguments):
        batches.append(1)
        if len(batches) == 20:
            print("fitting", flush=True)
        yield result
parallel.run_all = counted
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


def test_blas_has_one_thread_during_a_fit_and_gets_its_own_back(registry, monkeypatch):
    def blas():
        return {pool["num_threads"] for pool in threadpool_info() if "numpy" in pool["filepath"]}

    before, during, real = blas(), set(), fitting._finish
    monkeypatch.setattr(fitting, "_finish", lambda *arguments: during.update(blas()) or real(*arguments))
    adjust(registry)
    assert during <= {1}
    assert blas() == before
