"""The code that runs on a GPU, run on a stand-in for CuPy that refuses to mix host and device arrays.

This checks the logic and the transfers on any machine. Only test_gpu.py checks CUDA itself.
"""

import sys
from functools import cache
from types import ModuleType, SimpleNamespace

import numpy as np
import polars as pl
import pytest
import xgboost
from cohorts import CONFOUNDERS as NOISE
from cohorts import cohort
from support import scored

import twocutoff_polars as tc
from twocutoff_polars._risk.boosting import trainer as boosting
from twocutoff_polars._risk.boosting.folds import Training
from twocutoff_polars._runtime import device, scheduler
from twocutoff_polars._runtime.workers import InlineExecutor

MOVED = []  # the size of each array that crossed, either way


def inner(value, strict=True):
    if isinstance(value, list | tuple):
        return type(value)(inner(item, strict) for item in value)
    if isinstance(value, dict):
        return {name: inner(item, strict) for name, item in value.items()}
    if strict and isinstance(value, np.ndarray) and value.ndim:
        raise TypeError("a host array met a device array")
    return value.data if isinstance(value, OnDevice) else value


def outer(value):
    if isinstance(value, tuple):
        return tuple(map(outer, value))
    return OnDevice(np.asarray(value)) if isinstance(value, np.ndarray | np.generic) else value


def on_device(function):
    return lambda *args, **kwargs: outer(function(*inner(args), **inner(kwargs)))


class OnDevice(np.lib.mixins.NDArrayOperatorsMixin):
    __cuda_array_interface__ = None

    def __init__(self, data):
        self.data = data

    def get(self):
        MOVED.append(self.data.size)
        return self.data.copy()

    def __array__(self, *args, **kwargs):
        raise TypeError("a device array was read on the host")

    def __array_ufunc__(self, ufunc, method, *args, **kwargs):
        return on_device(getattr(ufunc, method))(*args, **kwargs)

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        found = getattr(self.data, name)
        return on_device(found) if callable(found) else outer(found)


for name in ("getitem", "setitem", "len", "bool", "int", "float", "index"):
    setattr(OnDevice, f"__{name}__", on_device(getattr(np.ndarray, f"__{name}__")))


def asarray(array):
    if not isinstance(array, OnDevice):
        MOVED.append(np.size(array))
    return OnDevice(np.asarray(inner(array, strict=False)))


def stand_in(monkeypatch):
    cupy = ModuleType("cupy")
    cupy.__getattr__, cupy.asarray = lambda name: on_device(getattr(np, name)), asarray
    cupy.cuda = SimpleNamespace(runtime=SimpleNamespace(getDevice=lambda: 1))
    monkeypatch.setitem(sys.modules, "cupy", cupy)
    monkeypatch.setattr(device, "gpu_problem", lambda: None)

    def patch(owner, name, wrap):
        real = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args, **kwargs: wrap(real)(*args, **kwargs))

    for name in ("DMatrix", "QuantileDMatrix"):
        patch(xgboost, name, on_device)
    for name in ("boost", "inplace_predict"):
        patch(xgboost.Booster, name, on_device)
    patch(
        xgboost.Booster,
        "__init__",
        lambda real: lambda self, p=(), *rest: real(self, dict(p, device="cpu"), *rest),
    )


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


@pytest.mark.parametrize(("sites", "rows"), [(3, 400), (1, 21_000)])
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


def test_each_column_crosses_once(monkeypatch):
    data = cohort("nonlinear", 1, 600_000, 4)
    stand_in(monkeypatch)
    MOVED.clear()
    frame = tc.adjust(data, "marker", "disease", NOISE, device="cuda")
    assert MOVED.count(data.height) == len(["marker", "disease", *NOISE, "p_disease", "adjusted_risk"])
    assert ((frame["adjusted_risk"] - frame["true_risk"]) ** 2).mean() ** 0.5 < 0.02


def test_xgboost_gets_cupys_device(monkeypatch):
    stand_in(monkeypatch)
    devices, build = [], xgboost.Booster.__init__
    monkeypatch.setattr(
        xgboost.Booster, "__init__", lambda self, p, *rest: devices.append(p["device"]) or build(self, p, *rest)
    )
    scored(cohort("plasma", 1, 300), device="cuda")
    assert devices == ["cuda:1"]


def cupy_error(name, text, base=RuntimeError):
    return type(name, (base,), {"__module__": "cupy_backends.cuda"})(text)


FAILURES = [
    (cupy_error("OutOfMemoryError", "allocating 8 bytes", MemoryError), "gpu_out_of_memory"),
    (MemoryError("std::bad_alloc"), "gpu_out_of_memory"),
    (cupy_error("CUBLASError", "CUBLAS_STATUS_ALLOC_FAILED"), "gpu_out_of_memory"),
    (cupy_error("CompileException", "nvrtc: error", Exception), "gpu_failed"),
    (OSError("cannot make the kernel cache"), "gpu_failed"),
]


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
