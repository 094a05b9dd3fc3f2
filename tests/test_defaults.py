"""Default calls deliver what they print, in quick versions of the designs of benchmarks/defaults_study.py."""

import designs_cutoffs as designs
import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal
from populations import NORMAL, POPULATIONS, SKEWED

import twocutoff_polars as tc

each_population = pytest.mark.parametrize("population", POPULATIONS, ids=lambda own: own.name)


@pytest.mark.parametrize("digits", [1, 12])
@pytest.mark.parametrize("target", [0.8, 0.95])
def test_a_cutoff_is_the_type_6_quantile_unless_the_samples_own_lies_further_out(digits, target):
    rows = SKEWED.studies(40, 90).with_columns(pl.col("x").round(digits)).filter(pl.col("x") > 0)
    rows = rows.with_columns(pl.when("ill").then(pl.col("x") - 3).otherwise("x"))  # so that the cutoffs do not cross
    found, sample = (designs.cutoffs_of(rows, sens_target=target, estimator=way) for way in ("population", "sample"))
    expected = [np.quantile(own["x"], 1 - target, method="weibull") for own in rows.filter("ill").partition_by("study")]
    np.testing.assert_allclose(found["c_L"], np.minimum(expected, sample["c_L"].to_numpy()), rtol=1e-12)


@each_population
@pytest.mark.parametrize(("cases", "most"), [(30, 0.96), (100, 0.955)])
def test_few_cases_deliver_the_target(population, cases, most):
    delivered, of_the_sample = designs.few_cases(population, cases, studies=1000)
    assert of_the_sample < 0.945 <= delivered <= most


@each_population
def test_repeat_visits_deliver_the_target_or_are_flagged(population):
    assert 0.945 <= designs.repeat_visits(population, 30, 0.95, studies=400)[0] <= 0.96
    assert designs.repeat_visits(population, 10, 1, studies=100)[1] > 0.9
    assert designs.repeat_visits(population, 100, 0.7, studies=200) == pytest.approx((0.95, 0), abs=0.005)


@pytest.mark.parametrize(
    ("step", "options"),
    [
        (tc.cutoffs_empirical, {}),
        (tc.cutoffs_empirical, {"npv_target": 0.95}),
        (tc.cutoffs_empirical, {"vary_with": "age"}),
        (tc.cutoffs_single, {"sens_target": 0.95}),
        (tc.cutoffs_sensspec, {"sens_target": 0.95, "spec_target": 0.95}),
        (tc.cutoffs_reflex, {"first": "ptau217", "second": "ab_ratio"}),
    ],
)
def test_every_rule_with_a_target_takes_copies_of_a_person_for_one(step, options):
    people = tc.adjust(tc.datasets.registry(20, 200), "ptau217", "amyloid", by="site")
    columns = "id", "site", "age", "ptau217", "ab_ratio", "amyloid", "adjusted_risk"
    copies = pl.concat([people.select(columns)] * 8)
    roles = {"outcome": "amyloid", "by": "site", **({} if "first" in options else {"biomarker": "ptau217"})}

    def mean_log_cutoff(rows, **subject):
        return np.ma.masked_invalid(np.log(step(rows, **roles, **options, **subject)["c_L"].to_numpy())).mean()

    once, as_visits = mean_log_cutoff(people.select(columns)), mean_log_cutoff(copies, subject="id")
    assert abs(as_visits - once) < abs(mean_log_cutoff(copies) - once)


def test_a_predictive_value_allows_for_a_heavy_case_that_was_not_drawn():
    rows = NORMAL.studies(200, 2000, 0.2).with_columns(w=pl.when(pl.col("x") < 6.6).then(33).otherwise(1))
    rows = rows.filter(np.random.default_rng(1).random(rows.height) * rows["w"].to_numpy() < 1)
    found = designs.cutoffs_of(rows, weights="w", npv_target=0.99)["c_L"].to_numpy()
    assert np.isfinite(found).mean() < 0.02  # the sample cannot show it: up to 6.6, the NPV is 0.973


@each_population
def test_heavy_weights_deliver_the_target_or_are_flagged(population):
    delivered, flagged = designs.heavy_weights(population, 50, 1170, studies=200)
    assert delivered >= 0.945 or flagged > 0.9
    assert designs.heavy_weights(population, 50, 233, studies=100)[1] > 0.9
    assert designs.heavy_weights(population, 2, 233, studies=100)[1] == 0


@pytest.mark.parametrize(("cases", "flagged"), [(12, True), (19, False)])
@pytest.mark.parametrize("step", [tc.cutoffs_empirical, tc.cutoffs_single])
def test_too_few_cases_for_the_target_are_flagged(step, cases, flagged):
    ill = np.arange(200) < cases
    rows = pl.DataFrame({"x": NORMAL.markers(ill, np.random.default_rng(0)), "ill": ill})
    assert ("small_sample" in step(rows, "x", "ill", sens_target=0.95)["cutoff_flags"][0]) == flagged


@each_population
@pytest.mark.parametrize("design", [(100, 0.3, 0.9), (300, 0.1, 0.8), (1000, 0.03, 0.7)])
def test_a_predictive_value_is_delivered_with_few_cases(population, design):
    with_a_cutoff, delivered = designs.predictive_value(population, *design, studies=500)
    assert with_a_cutoff >= 0.5
    assert delivered >= design[-1] - 0.03


@each_population
def test_a_predictive_value_is_not_overshot_with_many_cases(population):
    assert designs.predictive_value(population, 1000, 0.3, 0.9, studies=300) == pytest.approx((1, 0.9), abs=0.01)


@pytest.mark.slow
@pytest.mark.parametrize(("population", "cross_validated"), [(NORMAL, False), (SKEWED, True)])
def test_equal_markers_seldom_differ_in_their_gray_zones(population, cross_validated):
    assert max(designs.gray_zones_differ(population, 300, cross_validated, studies=200)) <= 0.07


def test_unequal_markers_still_differ_whatever_the_order_of_the_rows():
    rows = designs.equal_markers(NORMAL, 1000, 1).with_columns(y=pl.col("y") - 0.8 * pl.col("ill"))
    one, other = (tc.compare_biomarkers(tc.cutoffs_empirical(own, ["x", "y"], "ill")) for own in (rows, rows.reverse()))
    assert_frame_equal(one, other)
    assert one.filter(metric="pct_indeterminate")["p_value"].item() < 0.001


@pytest.mark.parametrize("other", [{"seed": 1}, {"folds": 10}, {"leave_out": "site"}])
def test_rules_are_not_compared_across_different_folds(registry, other):
    zones = tc.cutoffs_empirical(registry, "ptau217", "amyloid")
    with pytest.raises(tc.OptionError, match="cross-validated in different ways"):
        tc.compare_rules(tc.cross_validate(zones), tc.cross_validate(zones, **other))


def test_two_perfect_results_do_not_differ():
    rows = pl.DataFrame({"x": [0, 9] * 60, "ill": [0, 1] * 60, "group": ["a"] * 10 + ["b"] * 110})
    found = tc.compare_groups(tc.classify(rows, "x", 4, 5, outcome="ill"), "group")
    assert found["p_value"].to_list() == [1] * found.height


@each_population
def test_verifying_the_gray_zone_more_often_stops_the_default(population):
    assert designs.gray_verified_more(population, studies=60) >= 0.95


@pytest.mark.parametrize("strays", [0, 50])
def test_no_target_is_met_where_its_errors_were_not_looked_for(strays):
    assert designs.only_gray_verified(NORMAL, strays, studies=10) == 0


@pytest.mark.slow
def test_the_default_sees_moderate_selection_in_a_small_study():
    assert designs.default_stops(NORMAL, 150, 0.52, studies=100) >= 0.85
    assert designs.default_stops(NORMAL, 150, 0, studies=200) <= 0.05


@pytest.mark.parametrize("of_the_unverified", ["w", 1, 0.1])
def test_weights_that_undo_the_selection_are_not_corrected_twice(of_the_unverified):
    rows = NORMAL.studies(1, 10_000).with_columns(w=pl.when(pl.col("x") > 7).then(1 / 0.9).otherwise(1 / 0.15))
    rows = rows.with_columns(
        pet=pl.when(pl.Series(np.random.default_rng(1).random(10_000)) < 1 / pl.col("w")).then("ill")
    )
    rows = rows.with_columns(w=pl.when(pl.col("pet").is_null()).then(of_the_unverified).otherwise("w"))
    zones = tc.classify(rows, "x", 6.5, 7.6, outcome="pet", weights="w")
    for way in (None, "correct"):
        with pytest.raises(tc.DataError, match="weights 'w' already undo the selection"):
            tc.evaluate(zones, verification=way)
    found = tc.evaluate(zones, verification="ignore")["rule_out_sensitivity"].item()
    assert found == pytest.approx(NORMAL.cases.sf(6.5), abs=0.03)


@pytest.mark.parametrize(
    ("call", "meant"),
    [
        (lambda rows: tc.cutoffs_empirical(rows, risk="adjusted_risk"), r"cutoffs_empirical\(frame, 'adjusted_risk'"),
        (lambda rows: tc.cutoffs_single(rows, risk="adjusted_risk"), r"cutoffs_single\(frame, 'adjusted_risk'"),
        (
            lambda rows: tc.classify(rows, "ptau217", 0.1, 0.7, risk="adjusted_risk"),
            r"classify\(frame, 'adjusted_risk'",
        ),
        (lambda rows: tc.adjust(rows, "ptau217", "amyloid", test_size=0.3), "validate=True"),
        (lambda rows: tc.cross_validate(tc.cutoffs_empirical(rows, by=[]), leave_out="site", folds=3), "Leave it out"),
        (lambda rows: tc.cross_validate(tc.cutoffs_empirical(rows, by=[]), leave_out="site", seed=1), "Leave it out"),
        (lambda rows: tc.cutoffs_empirical(rows, confidence=0.9, estimator="sample"), "Pass one"),
        (
            lambda rows: tc.robustness(tc.cutoffs_empirical(rows), model=tc.fit(rows, "gfap", "amyloid")),
            r"cutoffs_empirical\(frame, 'adjusted_risk'",
        ),
    ],
)
def test_an_argument_that_would_change_nothing_is_refused(adjusted, call, meant):
    with pytest.raises(tc.OptionError, match=meant):
        call(adjusted)
