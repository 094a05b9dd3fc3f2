"""Sampling weights, through every step, summary and output."""

import duckdb
import numpy as np
import polars as pl
import pytest
from cohorts import cohort
from polars.testing import assert_frame_equal
from support import RESULTS, adjust, chain, error, scored

import twocutoff_polars as tc

# From svyratio of R's survey package, on the rows of the test: the estimate and its standard error.
SURVEY = {
    "sensitivity": (0.878151260504, 0.03328),
    "specificity": (0.809368191721, 0.03079),
    "ppv": (0.544270833333, 0.05508),
    "npv": (0.962435233161, 0.01068),
    "accuracy": (0.823529411765, 0.02551),
    "rule_out_sensitivity": (0.927318295739, 0.02023),
    "rule_in_specificity": (0.868913857678, 0.02193),
    "pct_indeterminate": (0.333333333333, 0.02517),
}


@pytest.fixture(scope="module")
def weighted(registry):
    return registry.with_columns(w=np.random.default_rng(0).integers(0, 5, registry.height))


def repeated(frame):
    return frame[np.repeat(np.arange(frame.height), frame["w"])]


def test_metrics_agree_with_rs_survey():
    i = np.arange(1, 401)
    rows = pl.DataFrame(
        {"x": i * 37 % 101 / 50 + (i % 3 == 0) * 0.9, "y": i % 3 == 0, "w": 1 + i * 7 % 5 + 2 * (i % 3 != 0)}
    )
    table = tc.intervals(tc.classify(rows, "x", 1.1, 1.75, outcome="y", weights="w")).head(8)
    for metric, estimate, lower, upper in table["metric", "estimate", "lower", "upper"].rows():
        scale = 100 if metric.startswith("pct_") else 1
        assert estimate / scale == pytest.approx(SURVEY[metric][0], abs=1e-11)
        assert (upper - lower) / scale / 3.92 == pytest.approx(SURVEY[metric][1], rel=0.1)


@pytest.mark.parametrize("targets", [{}, {"sens_target": 0.8}, {"npv_target": 0.9, "ppv_target": 0.8}])
@pytest.mark.parametrize("marker", ["ptau217", "ab_ratio"])
def test_whole_numbers_act_as_repeated_rows(weighted, marker, targets):
    rows = weighted.with_columns(p=pl.col("ptau217").clip(0, 1))
    roles = {"by": "site", "risk": "p", "estimator": "sample", **targets}
    ours = tc.cutoffs_empirical(rows, marker, "amyloid", weights="w", **roles)
    theirs = tc.cutoffs_empirical(repeated(rows), marker, "amyloid", **roles)
    counts = "n", "n_excluded", "cases", "controls"
    assert_frame_equal(tc.evaluate(ours).drop(counts), tc.evaluate(theirs).drop(counts))
    assert_frame_equal(tc.dca(ours), tc.dca(theirs))
    np.testing.assert_allclose(tc.auc(ours)["auc"], tc.auc(theirs)["auc"])
    for name in ("probability", "likelihood_ratio"):
        np.testing.assert_allclose(tc.confusion(ours)[name], tc.confusion(theirs)[name])
    assert tc.evaluate(ours)["n"].sum() == rows.drop_nulls([marker, "amyloid"]).height


@pytest.mark.parametrize("value", [1, 2.5])
def test_even_weights_change_nothing(registry, value):
    ours, plain = chain(registry.with_columns(w=value), weights="w"), chain(registry)
    assert_frame_equal(ours.select(RESULTS), plain.select(RESULTS), check_exact=True)
    for summary in (tc.confusion, tc.auc, lambda zones: tc.intervals(zones, n_boot=3)):
        assert_frame_equal(summary(ours), summary(plain), check_exact=True)


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["robust", "original"])
@pytest.mark.parametrize("rows", [4000, 30_000])
def test_the_model_of_a_case_control_sample_is_the_populations(rows, recipe):
    everyone = cohort("plasma", 1, rows, 0)
    chance = np.where(everyone["disease"], 1, 0.2)
    sample = everyone.with_columns(w=1 / chance).filter(np.random.default_rng(0).random(rows) < chance)
    ours, plain = scored(sample, weights="w", recipe=recipe), scored(sample, recipe=recipe)
    assert error(ours) < 0.7 * error(plain)
    assert np.average(ours["adjusted_risk"], weights=ours["w"]) == pytest.approx(everyone["disease"].mean(), abs=0.02)


@pytest.mark.parametrize("rows", [1000, 10_000])
def test_the_mixture_is_that_of_repeated_rows(rows):
    sample = cohort("plasma", 1, rows, 0).with_columns(w=pl.when(pl.col("disease") == 1).then(1).otherwise(3))
    ours, theirs = tc.fit(sample, "marker", "disease", weights="w"), tc.fit(repeated(sample), "marker", "disease")
    assert_frame_equal(*(model.summary().select("^(weight|mean|sd)_.$") for model in (ours, theirs)), rel_tol=1e-4)


def test_every_rule_finds_the_populations_cutoffs():
    everyone = cohort("plasma", 1, 60_000, 0)
    chance = np.where(everyone["marker"] > everyone["marker"].median(), 1, 0.2) * np.where(everyone["c1"] > 72, 1, 0.5)
    sample = everyone.with_columns(w=1 / chance).filter(np.random.default_rng(0).random(len(chance)) < chance)
    whole, part = scored(everyone), scored(sample, weights="w")
    for step in (tc.cutoffs_percentile, tc.cutoffs_empirical, lambda f: tc.cutoffs_sensspec(f, sens_target=0.95)):
        np.testing.assert_allclose(step(part)["c_L", "c_H"].row(0), step(whole)["c_L", "c_H"].row(0), rtol=0.04)
    held_out = tc.evaluate(tc.cross_validate(tc.cutoffs_empirical(part)))
    assert held_out["rule_out_sensitivity"].item() == pytest.approx(0.95, abs=0.005)


def test_neither_the_order_of_rows_nor_the_unit_of_weight_matters(weighted):
    other = weighted.with_columns(pl.col("w") * 1e200).sample(fraction=1, shuffle=True, seed=1)
    assert_frame_equal(tc.evaluate(chain(weighted, weights="w")), tc.evaluate(chain(other, weights="w")), rel_tol=1e-4)


@pytest.mark.parametrize(
    ("value", "word"), [(-1.0, "negative"), (np.inf, "infinite"), (None, "missing"), (np.nan, "missing")]
)
def test_a_bad_weight_is_refused(weighted, value, word):
    rows = weighted.drop_nulls("ptau217").cast({"w": pl.Float64})
    rows[3, "w"] = value
    for step in (
        lambda: adjust(rows, weights="w"),
        lambda: tc.cutoffs_empirical(rows, "ptau217", "amyloid", weights="w"),
    ):
        with pytest.raises(tc.DataError, match=f"'w' is {word} in 1 row"):
            step()


def test_weights_cannot_be_lost_or_changed_unnoticed(weighted):
    zones = tc.cutoffs_empirical(weighted, "ptau217", "amyloid", weights="w")
    with pytest.raises(tc.OptionError, match="'w'"):
        tc.evaluate(zones.drop("w"))
    with pytest.raises(tc.DataError, match="'w' has changed"):
        tc.evaluate(zones.with_columns(pl.col("w").reverse()))
    with pytest.raises(tc.OptionError, match="confidence="):
        tc.cutoffs_empirical(zones, confidence=0.9)


@pytest.mark.slow
def test_the_outputs_are_weighted(weighted, tmp_path):
    zones = chain(weighted, weights="w")
    tc.to_duckdb(zones, connection := duckdb.connect())
    query = "SELECT weighted_avg(outcome, sampling_weight) FROM tc_subjects WHERE zone = 'Positive'"
    assert connection.sql(query).fetchall()[0][0] == pytest.approx(tc.evaluate(zones, by=[])["ppv"].item())
    tc.report(zones, tmp_path / "report.html")
    assert "weighted by “w”" in (tmp_path / "report.html").read_text(encoding="utf-8")
    weighted.write_parquet(tmp_path / "in", partition_by="site")
    run = tc.run_partitioned(tmp_path / "in", tmp_path / "out", "ptau217", "amyloid", weights="w", cutoffs="empirical")
    assert_frame_equal(run.performance, tc.evaluate(tc.cutoffs_empirical(zones)), check_dtypes=False)
    assert (
        connection.sql("SELECT ppv FROM tc_performance ORDER BY group_label")
        .pl()["ppv"]
        .equals(tc.evaluate(zones)["ppv"])
    )


def test_the_model_keeps_earlier_weights_and_the_percentile_rule_needs_them(weighted):
    earlier = tc.cutoffs_empirical(weighted, "ptau217", "amyloid", weights="w")
    assert adjust(earlier)["adjusted_risk"].equals(adjust(weighted, weights="w")["adjusted_risk"])
    with pytest.raises(tc.DataError, match="Pass weights= to adjust"):
        tc.cutoffs_percentile(adjust(weighted), weights="w")
