import numpy as np
import polars as pl
import pytest
from coverage_study import closed_form_coverage
from designs_intervals import clustered, large_clusters
from polars.testing import assert_frame_equal
from populations import NORMAL
from scipy.stats import binom, binomtest
from support import adjust, binormal, published

import twocutoff_polars as tc
from twocutoff_polars._risk import stages
from twocutoff_polars._runtime.workers import InlineExecutor


def limits(table, metric):
    return table.filter(metric=metric).select("lower", "upper").row(0)


def test_metrics_have_wilson_intervals():
    table = tc.intervals(tc.classify(published(), "x", 0.223, 0.378, outcome="y", closed="right"), level=0.9)
    assert limits(table, "npv") == pytest.approx(binomtest(424, 445).proportion_ci(0.9, "wilson"))
    assert np.divide(limits(table, "pct_indeterminate"), 100) == pytest.approx(
        binomtest(191, 958).proportion_ci(0.9, "wilson")
    )
    assert limits(table, "c_L") == (None, None)


@pytest.mark.parametrize("n", [40, 300])
def test_an_empirical_cutoff_has_the_order_statistic_interval(n):
    frame = binormal(n, n, 1.0)
    cases = np.r_[-np.inf, frame.filter(y=1)["x"].sort()]
    lower = max(r for r in range(n) if binom.cdf(r - 1, n, 0.05) <= 0.025)
    upper = min(r for r in range(n) if binom.sf(r - 1, n, 0.05) <= 0.025)
    assert limits(tc.intervals(tc.cutoffs_empirical(frame, "x", "y")), "c_L") == (cases[lower], cases[upper])
    assert (lower == 0) == (n == 40)


@pytest.mark.slow
@pytest.mark.parametrize(("cases", "visits"), [(30, 1), (30, 4), (200, 4)])
def test_intervals_cover_and_are_not_needlessly_wide(cases, visits):
    found = closed_form_coverage(cases, visits, studies=1000, seed=cases + visits)
    assert pl.concat(found.values())["coverage"].min() >= 0.92
    assert found["metrics"]["width"].max() < 1.35


@pytest.mark.slow
@pytest.mark.parametrize(
    ("design", "cases", "visits"), [("enriched", 100, 4), ("case-control", 30, 1), ("rising", 60, 1)]
)
def test_intervals_cover_under_weights_and_correction(design, cases, visits):
    found = closed_form_coverage(cases, visits, studies=600, seed=cases, design=design)
    assert pl.concat(found.values())["coverage"].min() >= 0.92


def test_a_zones_probability_has_the_interval_of_the_predictive_value(zones):
    for prevalence in (None, 0.15):
        positive = tc.confusion(zones, prevalence=prevalence).filter(zone="Positive")
        ppv = tc.intervals(zones, prevalence=prevalence, n_boot=0).filter(metric="ppv")
        np.testing.assert_allclose(positive.select("^probability.*$"), ppv["estimate", "lower", "upper"])
        np.testing.assert_allclose(ppv["estimate"], tc.evaluate(zones, prevalence=prevalence)["ppv"])


def test_cutoff_intervals_need_the_rows_that_the_cutoffs_came_from(registry):
    zones = tc.cutoffs_empirical(registry, "ptau217", "amyloid", by="site")

    def known(table):
        return table.filter(metric="c_L")["lower"].is_not_null().to_list()

    assert known(tc.intervals(zones)) == [True] * 3
    assert known(tc.intervals(zones.filter(pl.col("id") != 2))) == [False, True, True]
    assert known(tc.intervals(zones, by=[])) == [False]
    assert known(tc.intervals(tc.cross_validate(zones))) == [False] * 3
    assert known(tc.intervals(tc.cutoffs_empirical(adjust(registry, validate=True)))) == [True, False] * 3
    assert tc.intervals(zones, by=[]).filter(metric="ppv")["lower"].item() > 0.5


def test_the_bootstrap_refits_the_model_with_copies_in_one_fold(zones, monkeypatch):
    deal, seen = stages.deal_folds, []

    def spy(sample, folds, seed):
        subject, fold = sample.subject, deal(sample, folds, seed)
        seen.append((len(set(subject)) < len(subject), len(set(zip(subject, fold, strict=True))) == len(set(subject))))
        return fold

    monkeypatch.setattr(stages, "deal_folds", spy)
    site = zones.filter(site="S1")
    found = tc.intervals(site, n_boot=20, executor=InlineExecutor()).tail(2)  # a helper process would have no spy
    assert seen == [(True, True)] * 20
    assert (found["lower"] < found["estimate"]).all()
    assert (found["estimate"] < found["upper"]).all()
    assert_frame_equal(found, tc.intervals(site, n_boot=20).tail(2))
    assert not found.equals(tc.intervals(site, n_boot=20, seed=1).tail(2))


def test_intervals_survive_50_rows_with_3_cases():
    frame, options = binormal(3, 47).with_row_index("id"), {"npv_target": 0.98, "estimator": "sample"}
    for subject in (None, "id"):
        with pytest.warns(tc.TwoCutoffWarning, match="small_sample"):
            table = tc.intervals(tc.cutoffs_empirical(frame, "x", "y", subject=subject, **options))
        assert table.filter(metric="npv")["flags"].item() == "small_sample"
        assert table["lower"].null_count() == 0


def test_failed_resamples_are_counted():
    zones = tc.cutoffs_sensspec(tc.adjust(binormal(6, 60), "x", "y"))
    with pytest.warns(tc.TwoCutoffWarning, match="failed_resamples"):
        found = tc.intervals(zones, n_boot=40).row(-1, named=True)
    assert 0 < found["n_failed"] < 40
    assert found["lower"] < found["upper"]


@pytest.mark.parametrize("step", [tc.cutoffs_percentile, tc.cutoffs_sensspec, tc.cutoffs_empirical])
def test_leaving_a_site_out_equals_doing_so_by_hand(registry, step):
    held = tc.cross_validate(step(adjust(registry, "ab_ratio", by=[])), leave_out="site").filter(site="S2")
    model = tc.fit(registry.filter(pl.col("site") != "S2"), "ab_ratio", "amyloid", ["age", "sex", "egfr"])
    by_hand = tc.classify(model.predict(registry.filter(site="S2")), "ab_ratio", cutoffs=tc.cutoffs(step(model.data)))
    columns = ["c_L", "c_H", "zone", *["adjusted_risk"] * (step is not tc.cutoffs_empirical)]  # that one has no model
    assert_frame_equal(held.select(columns), by_hand.select(columns))


def test_each_fold_is_classified_by_the_others(registry):
    data = registry.with_columns(person=pl.col("id") // 2)
    zones = tc.cutoffs_empirical(data, ["ptau217", "gfap"], "amyloid", by="site", subject="person")
    crossed = tc.cross_validate(zones, folds=4)
    assert crossed.group_by("site", "person").agg(pl.col("fold").n_unique())["fold"].max() == 1
    assert tc.evaluate(crossed)["method"][0] == "empirical_cv"
    held = crossed.filter(site="S1", fold=3)
    others = zones.filter(~pl.col("person").is_in(held["person"].implode()), site="S1")
    assert tc.cutoffs(held)["c_L"].equals(tc.cutoffs(tc.cutoffs_empirical(others))["c_L"])


def test_cross_validation_on_risk_refits_the_model(adjusted):
    crossed = tc.cross_validate(tc.cutoffs_empirical(adjusted, "adjusted_risk"), folds=3)
    assert not crossed["adjusted_risk"].equals(adjusted["adjusted_risk"])
    assert crossed.select(pl.col("adjusted_risk").twocutoff.zone("c_L", "c_H")).to_series().equals(crossed["zone"])


def test_a_key_cannot_be_left_out(zones):
    with pytest.raises(tc.OptionError, match=r"by=\[\]"):
        tc.cross_validate(zones, leave_out="site")
    pooled = tc.cross_validate(tc.cutoffs_percentile(zones, by=[]), leave_out="site")
    assert tc.evaluate(pooled, by="site")["c_L"].n_unique() == 3


def test_large_clusters_that_mean_nothing_hardly_widen_an_interval():
    rows = clustered(NORMAL, 30, 200, 0, 1)

    def widths(subject):
        zones = tc.cutoffs_empirical(rows, "x", "ill", subject=subject)
        table = pl.DataFrame({"biomarker": ["x", "y"], "c_L": 6.4, "c_H": 7.6})
        both = tc.classify(rows, ["x", "y"], cutoffs=table, outcome="ill", subject=subject)
        summaries = tc.intervals(zones), tc.auc(zones), tc.compare_biomarkers(both)
        return pl.concat([own["upper"] - own["lower"] for own in summaries])

    assert (widths("unit") / widths(None)).max() < 1.6


@pytest.mark.slow
def test_intervals_cover_with_large_clusters():
    for _, (coverage, width) in large_clusters(NORMAL, 30, 0.1, size=100):
        assert coverage >= 0.92
        assert width < 1.5


@pytest.mark.parametrize("subject", [None, "id"])
def test_rows_without_weight_hide_no_small_sample(subject):
    rows = clustered(NORMAL, 1, 600, 0, 1).with_row_index("id").with_columns(w=pl.col("id").lt(40).cast(float))
    roles = {"outcome": "ill", "weights": "w", "subject": subject}
    table = pl.DataFrame({"biomarker": ["x", "y"], "c_L": 6.4, "c_H": 7.6})
    zones = tc.classify(rows, ["x", "y"], cutoffs=table, **roles)
    risks = tc.calibration(rows.with_columns(p=pl.col("x") / 20), risk="p", **roles)
    halves = tc.compare_groups(zones.with_columns(half=pl.col("id") % 2), "half")
    for summary in (tc.intervals(zones).drop_nulls("lower"), tc.auc(zones), halves, risks):
        assert summary["flags"].str.contains("small_sample").all()
