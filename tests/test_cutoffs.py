"""The three ways to derive cutoffs."""

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal
from scipy.stats import binom, norm
from sklearn.isotonic import IsotonicRegression
from skmisc.loess import loess as reference_loess
from support import MARKERS, SOURCES, adjust, binormal, needs_data, real, to_15_digits

import twocutoff_polars as tc
from twocutoff_polars._stats import smoothing
from twocutoff_polars._stats.sample import Sample


def row(zones):
    return tc.cutoffs(zones).row(0, named=True)


def percentile(x, risk, **options):
    frame = pl.DataFrame({"x": x, "r": risk})
    return tc.cutoffs_percentile(frame, biomarker="x", risk="r", direction="higher", **options)


def test_percentile_cutoffs_are_type_7_quantiles_of_the_risk_groups(adjusted):
    site = adjusted.filter(site="S1")
    x, risk = site["ptau217"].to_numpy(), site["adjusted_risk"].to_numpy()
    found = row(tc.cutoffs_percentile(site, low_thresh=0.1, high_quantile=0.33))
    expected = np.quantile(x[risk < 0.1], 0.8), np.quantile(x[risk >= 0.7], 0.33)
    assert (found["c_L"], found["c_H"]) == pytest.approx(expected, rel=1e-14)


@pytest.mark.parametrize(("low_rows", "flags"), [(4, "fallback"), (5, "")])
def test_fewer_than_five_rows_fall_back(low_rows, flags):
    x = np.arange(101.0)
    found = row(percentile(x, np.select([x < low_rows, x > 80], [0.01, 0.7], 0.05)))
    assert found["flags"] == flags
    assert (found["c_L"], found["c_H"]) == pytest.approx((5, 95) if flags else (3.2, 84.8))


def test_crossed_percentile_cutoffs_fall_back_and_are_not_merged():
    x = np.arange(101.0)
    with pytest.warns(tc.TwoCutoffWarning, match="crossed"):
        found = row(percentile(x, np.where(x % 2, 0.01, 0.9)))
    assert (found["c_L"], found["c_H"], found["flags"]) == (5, 95, "crossed,fallback")


def test_rows_at_the_assay_floor_and_ceiling_are_decided():
    x = np.r_[[0.05] * 30, np.linspace(0.06, 0.99, 40), [1.0] * 30]
    zones = percentile(x, np.select([x == 0.05, x == 1], [0.01, 0.9], 0.3))
    assert zones["zone"].to_list() == ["Negative"] * 30 + ["Indeterminate"] * 40 + ["Positive"] * 30


def test_inaccurate_percentile_cutoffs_are_flagged(adjusted):
    with pytest.warns(tc.TwoCutoffWarning, match="low_accuracy"):
        zones = tc.cutoffs_percentile(adjusted, low_thresh=0.98, high_thresh=0.98, low_quantile=0.9, high_quantile=0.5)
    table = tc.evaluate(zones)
    assert table["flags"].str.contains("low_accuracy").equals(table["rule_out_sensitivity"] < 0.8)


def assert_loess_agrees(x, risk):
    grid, smooth = smoothing.loess(*smoothing.by_marker(Sample(x, np.zeros(len(x), np.int8), risk=risk)))
    np.testing.assert_allclose(grid, np.quantile(x, np.linspace(0, 1, 200)), atol=1e-9)
    np.testing.assert_allclose(
        smooth, reference_loess(x, risk, span=0.75, degree=2, surface="direct").predict(grid).values, atol=0.01
    )


@pytest.mark.parametrize("marker", ["ptau217", "gfap"])
@pytest.mark.parametrize("rows", [60, 1500])
def test_loess_agrees_with_netlibs(marker, rows):
    frame = adjust(tc.datasets.registry(1, rows, rows), marker).drop_nulls(marker)
    assert_loess_agrees(frame[marker].to_numpy(), frame["adjusted_risk"].to_numpy())


@needs_data
@pytest.mark.parametrize(("name", "column"), MARKERS)
def test_loess_agrees_on_real_markers(name, column):
    data, roles = real(name, column)
    frame = tc.adjust(data.head(1000), confounders=SOURCES[name]["confounders"], **roles)
    assert_loess_agrees(frame[column].cast(pl.Float64).to_numpy(), frame["adjusted_risk"].to_numpy())


def test_a_threshold_maps_through_a_known_curve():
    rng = np.random.default_rng(0)
    x = rng.uniform(0, 10, 2000)
    frame = pl.DataFrame({"x": x, "r": x**2 / 100, "y": rng.random(2000) < x**2 / 100})
    options = {"biomarker": "x", "outcome": "y", "risk": "r", "sens_target": 0.95, "spec_target": 0.95}
    found = row(tc.cutoffs_sensspec(frame, enforce_targets=False, **options))
    assert (found["c_L"], found["c_H"]) == pytest.approx((10 * found["T_L"] ** 0.5, 10 * found["T_H"] ** 0.5), abs=0.01)
    on_risk = row(tc.cutoffs_empirical(frame, "r", "y", estimator="sample"))
    assert (found["T_L"], found["T_H"], found["flags"]) == (on_risk["c_L"], on_risk["c_H"], "")


@pytest.mark.parametrize("rows", [1000, 300_000])
def test_a_curve_that_dips_becomes_isotonic(rows):
    x = np.random.default_rng(0).uniform(0, 6, rows)
    risk = 0.4 + 0.3 * np.sin(x) + 0.04 * x
    curve = smoothing.risk_curve(Sample(x, np.zeros(rows, np.int8), risk=risk))
    assert curve.isotonic
    np.testing.assert_allclose(curve.risk, IsotonicRegression().fit(x, risk).predict(curve.marker), atol=1e-4)


def test_on_a_flat_step_the_gray_zone_widens():
    curve = smoothing.Curve(np.arange(5.0), np.array([0.1, 0.5, 0.5, 0.5, 0.9]), isotonic=True)
    assert (curve.first_reaching(0.5), -curve.mirrored().first_reaching(-0.5), curve.first_reaching(0.3)) == (
        1,
        3,
        pytest.approx(0.5),
    )
    assert np.isnan([curve.first_reaching(0.05), curve.mirrored().first_reaching(-0.95)]).all()


@pytest.mark.parametrize("target", [0.8, 0.9, 0.97, 1.0])
def test_sensspec_targets_hold_on_the_marker_scale(target):
    adjusted = adjust(tc.datasets.registry(8, 300, 5), ["ptau217", "ab_ratio", "gfap"])
    table = tc.evaluate(tc.cutoffs_sensspec(adjusted, sens_target=target, spec_target=target))
    assert table.select(pl.min_horizontal("rule_out_sensitivity", "rule_in_specificity").min()).item() >= target
    mapped = tc.evaluate(tc.cutoffs_sensspec(adjusted, sens_target=target, spec_target=target, enforce_targets=False))
    assert mapped["pct_indeterminate"].sum() <= table["pct_indeterminate"].sum()
    assert not mapped["flags"].str.contains("widened").any()


@pytest.mark.parametrize("seed", range(20))
def test_empirical_cutoffs_equal_a_search_of_every_value(seed):
    rng = np.random.default_rng(seed)
    frame = binormal(int(rng.integers(5, 120)), int(rng.integers(5, 120)), 1.0, seed).with_columns(pl.col("x").round(1))
    cases, controls = (frame.filter(y=y)["x"].to_numpy() for y in (1, 0))
    target = [0.9, 0.95, 0.93, 1.0][seed % 4]
    low = max(v for v in cases if (cases >= v).mean() >= target)
    high = min(v for v in controls if (controls <= v).mean() >= target)
    options = {"sens_target": target, "spec_target": target, "estimator": "sample"}
    found = row(tc.cutoffs_empirical(frame, "x", "y", direction="higher", **options))
    assert (found["c_L"], found["c_H"]) == ((low, high) if low <= high else pytest.approx([(low + high) / 2] * 2))


@pytest.mark.parametrize("seed", range(20))
@pytest.mark.parametrize("estimator", ["sample", "population"])
def test_predictive_targets_give_the_largest_zones_that_meet_them(seed, estimator):
    frame = binormal(150, 250, [1.2, 3.0][seed % 2], seed).with_columns(pl.col("x").round(2))
    prevalence = [None, None, 0.2, 0.6][seed % 4]
    zones = tc.cutoffs_empirical(
        frame, "x", "y", npv_target=0.93, ppv_target=0.85, prevalence=prevalence, estimator=estimator
    )
    found = tc.evaluate(zones, prevalence=prevalence).row(0, named=True)
    assert found["c_L"] <= found["c_H"]
    assert found["npv"] >= 0.93 - 1e-9 if np.isfinite(found["c_L"]) else "unreachable" in found["flags"]
    assert found["ppv"] >= 0.85 - 1e-9 if np.isfinite(found["c_H"]) else "unreachable" in found["flags"]
    if not seed % 2 and estimator == "sample":
        x, y = frame["x"].to_numpy(), frame["y"].to_numpy()
        weight = np.ones(400) if prevalence is None else np.where(y, prevalence / 150, (1 - prevalence) / 250)
        met = [v for v in x if (x < v).sum() >= 20 and np.average(1 - y[x < v], weights=weight[x < v]) >= 0.93 - 1e-9]
        assert found["c_L"] == max(met, default=-np.inf)


def test_one_extreme_case_does_not_make_a_positive_zone():
    frame = pl.concat([binormal(100, 100, 0.3), pl.DataFrame({"x": [50.5], "y": [1]})])
    with pytest.warns(tc.TwoCutoffWarning, match="unreachable"):
        zones = tc.cutoffs_empirical(frame, "x", "y", ppv_target=0.95)
    assert row(zones)["c_H"] == np.inf
    assert "Positive" not in zones["zone"].to_list()


@pytest.mark.parametrize("cases", [58, 59, 93, 400])
def test_confidence_picks_the_binomial_order_statistic(cases):
    frame = binormal(cases, 300)
    ranks = [rank for rank in range(1, cases) if binom.sf(rank - 1, cases, 0.05) >= 0.95]
    found = row(tc.cutoffs_empirical(frame, "x", "y", confidence=0.95))
    assert found["c_L"] == to_15_digits(frame.filter(y=1)["x"].sort()[max(ranks) - 1] if ranks else -np.inf)
    assert ("unreachable" in found["flags"]) == (cases < 59)


@pytest.mark.slow
@pytest.mark.parametrize("visits", [1, 3])
def test_the_guarantee_holds(visits):
    rng = np.random.default_rng(visits)
    person = np.repeat(np.arange(1500 * 200), visits)
    y = person % 2
    x = 1.5 * y + 0.8 * rng.normal(size=1500 * 200)[person] + 0.6 * rng.normal(size=len(y))
    frame = pl.DataFrame({"x": x, "y": y, "study": person // 200, "person": person})
    table = tc.cutoffs(tc.cutoffs_empirical(frame, "x", "y", by="study", subject="person", confidence=0.95))
    assert (norm.sf(table["c_L"], 1.5) >= 0.95).mean() >= 0.94
    assert (norm.cdf(table["c_H"]) >= 0.95).mean() >= 0.94


def test_classifying_on_risk_shrinks_the_gray_zone_and_keeps_the_markers_direction():
    adjusted = tc.adjust(tc.datasets.registry(1, 6000), "ab_ratio", "amyloid", ["age", "apoe4"])
    on_marker, on_risk = tc.cutoffs_empirical(adjusted), tc.cutoffs_empirical(adjusted, "adjusted_risk")
    table = tc.compare(on_marker, on_risk)
    assert table["method"].to_list() == ["empirical", "empirical_risk"]
    assert table["pct_indeterminate"][1] < table["pct_indeterminate"][0] - 5
    assert (row(on_marker)["direction"], row(on_risk)["direction"]) == ("lower", "higher")
    for later in (
        tc.auc,
        lambda f: tc.cutoffs(tc.cutoffs_percentile(f)),
        lambda f: tc.cutoffs(tc.cutoffs_empirical(f)),
    ):
        assert_frame_equal(later(on_risk), later(adjusted))


def test_a_step_replaces_the_step_before(adjusted):
    assert_frame_equal(tc.cutoffs_percentile(tc.cutoffs_sensspec(adjusted)), tc.cutoffs_percentile(adjusted))


def test_another_marker_on_an_adjusted_frame_gets_its_own_direction(registry, adjusted):
    assert_frame_equal(
        tc.evaluate(tc.cutoffs_empirical(adjusted, "ab_ratio")),
        tc.evaluate(tc.cutoffs_empirical(registry, "ab_ratio", "amyloid", by="site")),
    )
    with pytest.raises(tc.OptionError, match="run adjust first"):
        tc.cutoffs_percentile(adjusted, biomarker="ab_ratio")


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize("outcome", [0, 1])
def test_one_wild_value_moves_no_cutoff_by_more_than_15_percent(seed, outcome):
    data = tc.datasets.registry(1, 500, seed).with_columns(pl.col("amyloid").fill_null(pl.col("ptau217") > 0.3))
    place = (data["amyloid"] == outcome).arg_true()[0]
    wild = data.with_columns(data["ptau217"].clone().scatter(place, 9999.0))
    for step in (tc.cutoffs_percentile, tc.cutoffs_sensspec, tc.cutoffs_empirical):
        before, after = (step(adjust(frame)).select("c_L", "c_H").row(0) for frame in (data, wild))
        assert after == pytest.approx(before, rel=0.15)


@pytest.mark.parametrize("seed", range(4))
def test_cutoffs_stay_sound_with_36_percent_of_values_at_the_floor(seed):
    data = tc.datasets.registry(1, 3000, seed)
    floor = data["ptau217"].quantile(0.36)
    adjusted = adjust(data.with_columns(pl.col("ptau217").clip(floor)))
    for step in (tc.cutoffs_percentile, tc.cutoffs_sensspec, tc.cutoffs_empirical):
        zones = step(adjusted)
        assert set(zones.filter(ptau217=floor)["zone"]) == {"Negative"}
        found = tc.evaluate(zones).row(0, named=True)
        assert min(found["rule_out_sensitivity"], found["rule_in_specificity"]) >= 0.8
    assert "assay_floor" in tc.audit(adjusted)["flags"].item()


@pytest.mark.slow
@pytest.mark.parametrize("enforce", [True, False])
def test_a_stricter_target_never_narrows_the_gray_zone(enforce):
    adjusted = adjust(tc.datasets.registry(30, 120, 2).with_columns(pl.col("gfap") // 10), ["ab_ratio", "gfap"])
    steps = (
        tc.cutoffs_sensspec(adjusted, sens_target=target, spec_target=target, enforce_targets=enforce)
        for target in np.linspace(0.5, 1, 11)
    )
    gray = np.array([tc.evaluate(zones)["pct_indeterminate"].fill_null(0) for zones in steps])
    assert (np.diff(gray, axis=0) >= 0).all()


@pytest.mark.slow
def test_a_skewed_marker_gets_its_loess_unless_the_recipe_is_literal():
    rows = tc.datasets.registry(60, 1000)
    for recipe, expected in (("robust", 0), ("original", 1)):
        zones = tc.cutoffs_sensspec(adjust(rows, recipe=recipe), enforce_targets=False)
        assert tc.cutoffs(zones)["flags"].str.contains("isotonic").mean() == pytest.approx(expected, abs=0.1)


def test_a_direction_that_the_data_do_not_support_is_flagged():
    rows = binormal(150, 150, shift=0, seed=2)
    for step in (tc.cutoffs_empirical, tc.adjust):
        with pytest.warns(tc.TwoCutoffWarning, match="uncertain_direction"):
            step(rows, "x", "y")
    assert tc.auc(rows, biomarker="x", outcome="y")["flags"].item() == "uncertain_direction"
    assert row(tc.cutoffs_empirical(rows, "x", "y", direction="higher"))["flags"] == ""
