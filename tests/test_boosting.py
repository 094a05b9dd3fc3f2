"""Stage 2: the base margin, the trees, and when they stop."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import polars as pl
import pytest
import xgboost
from cohorts import CONFOUNDERS as NOISE
from cohorts import cohort
from scipy.special import expit
from support import error, scored

import twocutoff_polars as tc
from twocutoff_polars._risk import boosting
from twocutoff_polars._risk.recipes import Original, Robust
from twocutoff_polars._runtime.device import Processor
from twocutoff_polars._stats.resampling import deal_folds
from twocutoff_polars._stats.sample import Sample


@pytest.mark.parametrize("rows", [12_000, 40_000])
def test_a_large_group_learns_what_a_line_misses(rows):
    assert error(scored(cohort("nonlinear", 1, rows, 2))) < 0.045


def two_confounders(rows, effect):
    """The log odds move by `effect(a, b, c, d)`, for two normal and two binary confounders."""
    rng = np.random.default_rng(rows)
    columns = [*rng.normal(size=(2, rows)), *rng.integers(0, 2, (2, rows)), rng.random(rows)]
    prior = effect(*columns[:4]) - 0.7
    disease = rng.random(rows) < expit(prior)
    marker = rng.normal(1.6 * disease)
    truth = expit(prior + 1.6 * marker - 1.28)
    return pl.DataFrame(columns, NOISE).with_columns(site=0, marker=marker, disease=disease, true_risk=truth)


@pytest.mark.parametrize(("rows", "most"), [(1500, 0.05), (30_000, 0.015)])
@pytest.mark.parametrize("effect", [lambda a, b, c, d: 2 * (c ^ d) - 1, lambda a, b, c, d: 0.9 * a * b])
@pytest.mark.parametrize("dtype", [pl.Int64, pl.String])
def test_an_effect_that_needs_two_confounders_is_found(rows, most, effect, dtype):
    """Leaving either effect out gives an error above 0.11."""
    assert error(scored(two_confounders(rows, effect).cast({"c3": dtype}))) < most


@pytest.mark.slow
def test_a_fold_has_only_the_products_that_its_own_training_rows_show():
    rng = np.random.default_rng(0)
    a, b, marker = rng.normal(size=(3, 6000))
    fold = np.arange(6000) % 5
    outcome = (rng.random(6000) < expit(np.where(fold == 0, 3 * a * b, 0))).astype(np.int8)
    sample = Sample(np.sort(marker), outcome, (a.astype(np.float32), b.astype(np.float32)), (False, False))
    start = Robust().base_margin(sample, fold, Processor())
    assert len(start.design.products) > 0
    assert start.coefficients[:, -len(start.design.products) :].any(axis=1).tolist() == [False, True, True, True, True]


@pytest.mark.slow
@pytest.mark.parametrize("paired", [False, True])
def test_a_large_groups_saved_model_scores_as_its_folds_do(paired, monkeypatch, tmp_path):
    if paired:
        monkeypatch.setattr(boosting, "_PAIRED_FOLDS", 0)
    data = cohort("nonlinear", 1, 40_000, 5).with_columns(pl.when(pl.int_range(pl.len()) >= 5000).then("disease"))
    model = tc.fit(data, "marker", "disease", NOISE, device="cpu")
    model.save(tmp_path / "model")
    predicted = tc.load(tmp_path / "model").predict(data)
    assert predicted["adjusted_risk"].head(5000).equals(model.data["adjusted_risk"].head(5000))
    assert max(error(predicted), error(model.data)) < 0.03  # the start alone has 0.039
    assert (predicted["adjusted_risk"] - model.data["adjusted_risk"]).abs().mean() < 0.008
    with ThreadPoolExecutor(1) as one:
        assert tc.adjust(data, "marker", "disease", NOISE, device="cpu", executor=one).equals(model.data)


@pytest.mark.slow
def test_trees_that_only_fit_noise_are_soon_given_up():
    noise, signal = (cohort(kind, 20, 3000, 6) for kind in ("vignette", "nonlinear"))
    rounds = [tc.fit(data, "marker", "disease", NOISE, by="site").summary()["rounds"] for data in (noise, signal)]
    assert rounds[0].median() <= 1
    assert rounds[1].median() >= 10


def test_xgb_params_reach_the_booster():
    data = cohort("nonlinear", 1, 3000, 3)
    default, alias, same = (
        scored(data, xgb_params=p)["adjusted_risk"] for p in (None, {"learning_rate": 0.2}, {"eta": 0.2})
    )
    assert alias.equals(same)
    assert not alias.equals(default)


@pytest.mark.parametrize("weight", [1, 3])
def test_our_gradients_grow_the_trees_of_xgboosts_own_logistic_objective(weight):
    rng = np.random.default_rng(0)
    x = rng.random((2000, 3)).astype(np.float32)
    y = (rng.random(2000) < x[:, 0] * x[:, 1]).astype(np.int8)
    params = {"subsample": 1.0, "colsample_bytree": 1.0, "scale_pos_weight": weight, "eta": 0.1, "max_depth": 2}
    sample, schedule, start = Sample(x[:, 0], y), Original().schedule(2000, params), np.zeros((2000, 5), np.float32)
    trainer = boosting.Trainer(sample, x, start, deal_folds(sample, 5, 0), schedule, 123, Processor())
    theirs = xgboost.train({**params, "objective": "binary:logistic", "base_score": 0.5}, xgboost.DMatrix(x, y), 20)
    np.testing.assert_allclose(trainer.refit(0.0, 20)[1], theirs.inplace_predict(x, predict_type="margin"), atol=1e-4)
