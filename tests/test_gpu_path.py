"""The code that runs on a GPU, run on a stand-in for CuPy that refuses to mix host and device arrays.

This checks the logic and the transfers on any machine. Only test_gpu.py checks CUDA itself.
"""

import sys
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from types import ModuleType

import numpy as np
import polars as pl
import pytest
import xgboost
from cohorts import CONFOUNDERS as NOISE
from cohorts import cohort
from stand_in import MOVED, cupy_error, stand_in
from support import scored

import twocutoff_polars as tc
from twocutoff_polars._risk import boosting
from twocutoff_polars._risk.boosting import Training
from twocutoff_polars._runtime import device, scheduler
from twocutoff_polars._runtime.workers import InlineExecutor


def boost_as_a_gpu_does(monkeypatch):
    """One booster for all folds, whose margins come from each new tree and not from XGBoost's cache."""
    build = boosting.Trainer.__init__

    def keeping_features(self, sample, features, *rest):
        monkeypatch.setattr(boosting, "Training", lambda matrix, _, *others: Training(matrix, features, *others))
        build(self, sample, features, *rest)

    monkeypatch.setattr(boosting.Trainer, "__init__", keeping_features)
    monkeypatch.setattr(boosting, "_SEPARATE_FOLDS", 10**9)


def test_its_way_of_tracking_margins_agrees_with_the_cache(monkeypatch):
    data = cohort("nonlinear", 1, 8000, 4)
    expected = scored(data, device="cpu")["adjusted_risk"]
    boost_as_a_gpu_does(monkeypatch)
    np.testing.assert_allclose(scored(data, device="cpu")["adjusted_risk"], expected, atol=1e-5)


def cohort_with_gaps(sites, rows):
    row = pl.int_range(pl.len())
    return cohort("nonlinear", sites, rows, 4).with_columns(
        pl.when(row % 7 > 0).then("disease"), pl.when(row % 11 > 0).then("c5"), pl.format("sex {}", "c2").alias("c2")
    )


@pytest.mark.parametrize(("sites", "rows"), [(3, 400), pytest.param(1, 21_000, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"validate": True, "subject": "person"},
        {"recipe": "original"},
        {"weights": "w"},
        {"borrow": True, "weights": "w", "subject": "person"},
    ],
)
def test_it_gives_the_cpus_risks(sites, rows, options, monkeypatch):
    data = cohort_with_gaps(sites, rows).with_columns(person=pl.int_range(pl.len()) // 2, w=pl.col("c4") + 1)
    options = {**options, "xgb_params": {"eta": 0.3, "scale_pos_weight": 1.1 if "recipe" in options else 1}}
    boost_as_a_gpu_does(monkeypatch)  # or, over many rounds, a last bit would tip some split
    cpu = tc.fit(data, "marker", "disease", NOISE, by="site", device="cpu", executor=InlineExecutor(), **options)
    monkeypatch.undo()
    stand_in(monkeypatch)
    gpu = tc.fit(data, "marker", "disease", NOISE, by="site", device="cuda", **options)
    assert set(gpu.summary()["xgb_device"]) == {"cuda"}
    np.testing.assert_allclose(gpu.data["adjusted_risk"], cpu.data["adjusted_risk"], atol=1e-5)


@pytest.mark.parametrize("options", [{}, {"borrow": True, "weights": "w", "subject": "person"}])
def test_it_gives_the_cpus_floor_and_ceiling(options, monkeypatch):
    row = pl.int_range(pl.len())
    data = cohort("plasma", 3, 1000, 4).with_columns(person=row // 2, w=pl.col("c4") + 1)
    data = data.with_columns(pl.col("disease") ^ (row % 15 == 0).cast(pl.Int64))
    cpu = tc.adjust(data, "marker", "disease", NOISE, by="site", device="cpu", executor=InlineExecutor(), **options)
    stand_in(monkeypatch)
    gpu = tc.adjust(data, "marker", "disease", NOISE, by="site", device="cuda", **options)
    assert gpu["adjusted_risk"].min() > 0.03
    np.testing.assert_allclose(gpu["adjusted_risk"], cpu["adjusted_risk"], atol=1e-5)


@pytest.mark.slow
def test_each_column_crosses_once(monkeypatch):
    data = cohort("nonlinear", 1, 600_000, 4)
    stand_in(monkeypatch)
    MOVED.clear()
    frame = tc.adjust(data, "marker", "disease", NOISE, device="cuda")
    assert MOVED.count(data.height) == len(["marker", "disease", *NOISE, "p_disease", "adjusted_risk"])
    assert ((frame["adjusted_risk"] - frame["true_risk"]) ** 2).mean() ** 0.5 < 0.02


@pytest.mark.parametrize("threads", [False, True])
@pytest.mark.parametrize("call", ["eager", "in-memory", "streaming", "cross_validate", "partitioned"])
def test_every_thread_and_xgboost_use_the_callers_device(call, threads, monkeypatch, tmp_path):
    cupy, data = stand_in(monkeypatch), cohort("plasma", 2, 300)
    devices, build = [], xgboost.Booster.__init__
    monkeypatch.setattr(
        xgboost.Booster, "__init__", lambda self, p, *rest: devices.append(p["device"]) or build(self, p, *rest)
    )
    with ThreadPoolExecutor(1) as pool, cupy.cuda.Device(1):
        options = {"device": "cuda", "executor": pool if threads else None}
        if call == "partitioned":
            data.write_parquet(tmp_path / "sites", partition_by="site")
            tc.run_partitioned(tmp_path / "sites", tmp_path / "results", "marker", "disease", **options)
        elif call == "cross_validate":
            tc.cross_validate(tc.cutoffs_percentile(scored(data, device="cuda")), executor=options["executor"])
        elif call == "eager":
            scored(data, **options)
        else:
            scored(data.lazy(), **options).collect(engine=call)
        assert pool.submit(cupy.cuda.runtime.getDevice).result() == 0
    assert set(devices) == {"cuda:1"}


@pytest.mark.slow
@pytest.mark.parametrize("borrow", [False, True])
def test_blocks_shrink_as_the_terms_grow(borrow, monkeypatch):
    data = cohort("nonlinear", 4 if borrow else 1, 5000 if borrow else 20_000, 4)
    stand_in(monkeypatch)
    expected = scored(data, device="cuda", borrow=borrow)["adjusted_risk"]
    monkeypatch.setattr(device, "_GPU_VALUES", 100_000)
    sizes, real = [], device.Processor.blocks

    def blocks(self, function, *rest, **named):
        def measured(rows):
            (pool := sys.modules["cupy"].get_default_memory_pool()).largest = 0
            found = function(rows)
            sizes.append(pool.largest)
            return found

        return real(self, measured, *rest, **named)

    monkeypatch.setattr(device.Processor, "blocks", blocks)
    np.testing.assert_allclose(scored(data, device="cuda", borrow=borrow)["adjusted_risk"], expected, atol=1e-5)
    assert 8 * 90_000 < max(sizes) <= 8 * 100_000


def test_the_stand_in_is_strict(monkeypatch):
    cupy = stand_in(monkeypatch)
    values = cupy.asarray(np.array([1, np.nan], np.float32))
    assert (values + np.float32(0)).view(np.uint32).get()[1] == 0x7FFFFFFF
    for refused in (
        lambda: range(cupy.arange(3)[2]),
        lambda: values + np.ones(2),
        lambda: cupy.sum(values, initial=0),
        lambda: cupy.nanquantile,
    ):
        with pytest.raises((TypeError, AttributeError)):
            refused()


FAILURES = [
    (cupy_error("OutOfMemoryError", "allocating 8 bytes", MemoryError), "gpu_out_of_memory"),
    (MemoryError("std::bad_alloc"), "gpu_out_of_memory"),
    (cupy_error("CUBLASError", "CUBLAS_STATUS_ALLOC_FAILED"), "gpu_out_of_memory"),
    (cupy_error("CompileException", "nvrtc: error", Exception), "gpu_failed"),
    (OSError("cannot make the kernel cache"), "gpu_failed"),
]


@pytest.mark.slow
@pytest.mark.parametrize(("error", "flag"), FAILURES)
@pytest.mark.parametrize("at_start", [False, True])
def test_auto_ends_on_the_cpu_with_the_true_reason(error, flag, at_start, monkeypatch):
    def fail(*_):
        raise error

    data = cohort("plasma", 1, 21_000)
    expected = scored(data, device="cpu")
    monkeypatch.setattr(device, "_WORTH_STARTING", 0)
    monkeypatch.setattr(device, "_probe", fail if at_start else lambda: None)
    monkeypatch.setattr(device, "gpu_problem", cache(device.gpu_problem.__wrapped__))
    monkeypatch.setitem(sys.modules, "cupy", cupy := ModuleType("cupy"))
    cupy.asarray = fail
    with pytest.warns(tc.TwoCutoffWarning, match=f"(?s){flag}.*{error}"):
        found = scored(data)
    assert found["adjusted_risk"].equals(expected["adjusted_risk"])
    with pytest.raises(tc.DeviceError, match=str(error)):
        scored(data, device="cuda")


def test_a_shortage_on_the_host_is_not_blamed_on_the_gpu():
    assert device.setback_of(MemoryError(), on_gpu=False) is None


def test_groups_move_to_the_gpu_as_their_turn_comes(monkeypatch):
    stand_in(monkeypatch)
    monkeypatch.setattr(scheduler, "GPU_BLOCK", 0)
    moved, build = [], boosting.Trainer.__init__
    monkeypatch.setattr(boosting.Trainer, "__init__", lambda *given: moved.append(MOVED.count(777)) or build(*given))
    for sites in (1, 3):
        MOVED.clear()
        scored(cohort("plasma", sites, 777), device="cuda")
    assert moved[0] == moved[1] < moved[2]
