"""CUDA against the CPU. XGBoost bins and samples columns differently on a GPU, so risks agree as two seeds do.

Each test also runs on the stand-in for CuPy, so that it stays in working order where there is no GPU.
"""

import os

import numpy as np
import polars as pl
import pytest
from cohorts import CONFOUNDERS, cohort
from polars.testing import assert_frame_equal
from stand_in import stand_in
from support import python

import twocutoff_polars as tc
from twocutoff_polars._runtime import device

RISK_BITS = 0x3F << 16  # of twocutoff_check


@pytest.fixture(autouse=True, params=["cuda", "stand_in"])
def gpu(request, monkeypatch):
    if request.param == "stand_in":
        stand_in(monkeypatch)
    elif problem := device.gpu_problem():
        pytest.skip(f"no GPU: {problem}")


def fit(data, **options):
    return tc.fit(data, "marker", "disease", CONFOUNDERS, by="site", **options)


def rmse(a, b):
    return float(((a - b) ** 2).mean() ** 0.5)


@pytest.mark.slow
@pytest.mark.parametrize(("sites", "rows", "k"), [(6, 700, 2), (2, 900, 3), (1, 150_000, 2)])
def test_the_mixture_is_the_same(sites, rows, k):
    data = cohort("plasma", sites, rows, 1)
    cuda, cpu = fit(data, device="cuda", k=k), fit(data, device="cpu", k=k)
    assert set(cuda.summary()["em_device"]) == set(cuda.summary()["xgb_device"]) == {"cuda"}
    assert set(cpu.summary()["xgb_device"]) == {"cpu"}
    np.testing.assert_allclose(cuda.summary()["loglik"], cpu.summary()["loglik"], atol=1e-5)
    np.testing.assert_allclose(cuda.data["p_disease"], cpu.data["p_disease"], atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["robust", "original"])
def test_risks_and_cutoffs_differ_no_more_than_between_seeds(recipe):
    data = cohort("nonlinear", 1, 30_000, 2)
    cuda, cpu = (
        [fit(data, device=where, recipe=recipe, seed=seed).data for seed in range(5)] for where in ("cuda", "cpu")
    )
    between_seeds = max(rmse(cpu[0]["adjusted_risk"], other["adjusted_risk"]) for other in cpu[1:])
    assert rmse(cuda[0]["adjusted_risk"], cpu[0]["adjusted_risk"]) < 1.5 * between_seeds
    for step in (tc.cutoffs_percentile, tc.cutoffs_sensspec):
        a, b = (np.array([step(frame).select("c_L", "c_H").row(0) for frame in frames]) for frames in (cuda, cpu))
        assert (np.abs(a.mean(axis=0) - b.mean(axis=0)) <= np.ptp(a, axis=0) + np.ptp(b, axis=0) + 1e-12).all(), (a, b)


@pytest.mark.slow
@pytest.mark.parametrize("rows", [800, 60_000])
def test_categories_gaps_ties_subjects_and_a_falling_marker(rows):
    data = tc.datasets.registry(2, rows, seed=3).with_columns(person=pl.col("id") // 2)
    options = {"by": "site", "subject": "person", "validate": True}
    cuda, cpu = (
        tc.adjust(data, "ab_ratio", "amyloid", ["age", "sex", "egfr"], device=where, **options)
        for where in ("cuda", "cpu")
    )
    of_risk = ["adjusted_risk", "fit_rounds", "twocutoff_check", "twocutoff"]
    assert_frame_equal(cuda.drop(of_risk), cpu.drop(of_risk), abs_tol=1e-4)
    assert (cuda["twocutoff_check"] | RISK_BITS).equals(cpu["twocutoff_check"] | RISK_BITS)
    assert cuda["adjusted_risk"].is_null().equals(cpu["adjusted_risk"].is_null())
    assert rmse(cuda["adjusted_risk"], cpu["adjusted_risk"]) < 0.03
    shuffled = tc.adjust(data.reverse(), "ab_ratio", "amyloid", ["age", "sex", "egfr"], device="cuda", **options)
    assert_frame_equal(shuffled.reverse(), cuda)


def test_auto_chooses_by_size():
    small, large = cohort("plasma", 1, 1000, 4), cohort("plasma", 1, 2 * device.BOOSTING_CROSSOVER, 4)
    summary = fit(pl.concat([small, large.with_columns(pl.col("site") + 1)])).summary()
    assert summary["xgb_device"].to_list() == summary["em_device"].to_list() == ["cpu", "cuda"]


def test_auto_finishes_on_the_cpu_when_device_memory_runs_out():
    import cupy

    data, pool = cohort("plasma", 1, 2 * device.BOOSTING_CROSSOVER, 5), cupy.get_default_memory_pool()
    pool.free_all_blocks()
    pool.set_limit(pool.used_bytes() + (8 << 20))
    try:
        with pytest.warns(tc.TwoCutoffWarning, match="finished on the CPU"):
            model = fit(data)
        with pytest.raises(tc.DeviceError, match="ran out of memory"):
            fit(data, device="cuda")
    finally:
        pool.set_limit(0)
    assert model.summary()["xgb_device"].item() == "cpu"
    assert model.data["adjusted_risk"].equals(fit(data, device="cpu").data["adjusted_risk"])


@pytest.mark.slow
def test_a_model_from_the_gpu_loads_without_one(tmp_path):
    data = cohort("nonlinear", 1, 20_000, 6).with_columns(pl.when(pl.int_range(pl.len()) >= 500).then("disease"))
    model = fit(data, device="cuda")
    assert model.summary()["rounds"].item() > 0
    model.save(tmp_path / "model.zip")
    data.head(500).write_parquet(tmp_path / "new.parquet")
    code = (
        "import sys; sys.modules['cupy'] = None\n"
        "import polars as pl, twocutoff_polars as tc\n"
        "print(*tc.load(sys.argv[1]).predict(pl.read_parquet(sys.argv[2]))['adjusted_risk'])"
    )
    hidden = {**os.environ, "CUDA_VISIBLE_DEVICES": ""}
    risks = python(code, tmp_path / "model.zip", tmp_path / "new.parquet", env=hidden).split()
    np.testing.assert_allclose(np.array(risks, float), model.data["adjusted_risk"].head(500), atol=1e-5)


@pytest.mark.slow
def test_weights_and_borrowing():
    data = cohort("nonlinear", 40, 800, 3).with_columns(w=pl.col("c4") + 1)
    cuda, cpu = (fit(data, device=where, borrow=True, weights="w") for where in ("cuda", "cpu"))
    assert set(cuda.summary()["xgb_device"]) == {"cuda"}
    errors = [rmse(model.data["adjusted_risk"], data["true_risk"]) for model in (cuda, cpu)]
    assert errors[0] < 1.1 * errors[1]
