"""Registries in which the marker decided who got an outcome."""

import duckdb
import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal
from statsmodels.stats.proportion import proportion_confint
from verification_study import delivered, stops, studies_of

import twocutoff_polars as tc

pytestmark = pytest.mark.filterwarnings("ignore:.*(mixture_unreliable|empty_zone)")


@pytest.fixture(scope="module")
def referred():
    return studies_of(2000, 3, "rising")


def empirical(rows, **roles):
    return tc.cutoffs_empirical(rows, "marker", "outcome", **{"by": "study", "verification": "correct", **roles})


@pytest.mark.parametrize(
    ("counts", "expected"),
    [
        ([231, 32, 166, 27, 54, 140], [0.83647, 0.73840]),  # hepatic scans
        ([195, 232, 996, 5, 39, 1221], [0.81886, 0.59188]),  # SPECT
    ],
)
def test_begg_and_greenes_estimates_with_the_sandwich_error(counts, expected):
    cells = pl.DataFrame({"x": [1, 1, 1, 0, 0, 0], "y": [1, 0, None] * 2})
    zones = tc.classify(cells[np.repeat(range(6), counts)], "x", 0.5, 0.5, outcome="y", verification="correct")
    table = np.reshape(counts, (2, 3))
    weights = table.sum(axis=1) / table[:, :2].sum(axis=1)
    for place, (row, estimate) in enumerate(zip(tc.intervals(zones).iter_rows(named=True), expected, strict=False)):
        residuals = weights * (np.eye(2)[place] - estimate)
        error = np.sqrt(table[:, place] @ residuals**2) / (table[:, place] @ weights)
        assert row["estimate"] == pytest.approx(estimate, abs=1e-5)
        n = estimate * (1 - estimate) / error**2  # Korn and Graubard's effective sample size
        lower, upper = proportion_confint(estimate * n, n, method="wilson")
        assert row["upper"] - row["lower"] == pytest.approx(upper - lower, rel=0.02)


@pytest.mark.slow
@pytest.mark.parametrize("pattern", ["rising", "clinic"])
@pytest.mark.parametrize(("rows", "studies"), [(600, 200), (3000, 40)])
def test_corrected_cutoffs_deliver_their_targets(pattern, rows, studies):
    found, sensitivity, specificity, gray = delivered(empirical(studies_of(rows, studies, pattern)))
    assert found == studies
    assert (sensitivity, specificity) == pytest.approx((0.95, 0.95), abs=0.01)
    assert abs(gray) < 1


def test_the_default_stops_whatever_would_be_biased(referred, tmp_path):
    adjusted = tc.adjust(referred, "marker", "outcome", ["c1"], by="study")
    zones = tc.cutoffs_percentile(adjusted)
    referred.write_parquet(tmp_path / "in", partition_by="study")
    calls = [
        *(tc.cutoffs_empirical, tc.cutoffs_sensspec, tc.evaluate, tc.confusion, tc.intervals, tc.dca, tc.plot),
        lambda frame: tc.evaluate(frame.lazy()).collect(),
        lambda frame: tc.report(frame, tmp_path / "report.html"),
        lambda frame: tc.to_duckdb(frame, duckdb.connect()),
        lambda _: tc.run_partitioned(tmp_path / "in", tmp_path / "out", "marker", "outcome", by="study"),
    ]
    for call in calls:
        with pytest.raises(
            tc.DataError, match=r'depends on .marker.: there is one for \d+% of the lowest.*"correct".*"ignore"'
        ):
            call(zones)
    assert not (tmp_path / "out").exists()
    assert tc.cutoffs(zones).height == tc.audit(zones).height == 3


@pytest.mark.slow
@pytest.mark.parametrize(("rows", "studies", "level"), [(60, 600, 0.04), (600, 600, 0.0083), (30_000, 10, 0.001)])
def test_outcomes_missing_at_random_stop_it_no_more_often_than_its_level(rows, studies, level):
    assert np.mean([stops(one) for one in studies_of(rows, studies, "random").partition_by("study")]) <= level


@pytest.mark.slow
def test_copies_of_a_row_are_no_evidence():
    studies = studies_of(300, 1000, "random").partition_by("study")
    assert np.mean([stops(pl.concat([one] * 4)) for one in studies]) < 1 / 200


@pytest.mark.filterwarnings("ignore::twocutoff_polars.TwoCutoffWarning")
@pytest.mark.parametrize("rule", [{}, {"estimator": "sample"}, {"npv_target": 0.9, "ppv_target": 0.85}], ids=str)
def test_the_rows_that_place_the_cutoffs_of_many_small_sites_are_no_evidence(rule):
    zones = empirical(studies_of(40, 200, "random"), verification=None, **rule)
    assert_frame_equal(tc.evaluate(zones, by=[]), tc.evaluate(zones, by=[], verification="ignore"))
    with pytest.raises(tc.DataError, match="Having an outcome depends on"):
        empirical(studies_of(40, 200, "clinic"), verification=None, **rule)


def test_a_dependence_that_moves_nothing_is_let_through():
    rows = studies_of(100_000, 1, "random")
    lost = (pl.col("marker") < pl.col("marker").median()) & (pl.int_range(pl.len()) % 50 == 0)
    assert not stops(rows.with_columns(outcome=pl.when(~lost).then("disease")))


def test_sites_that_verify_different_shares_are_no_evidence(referred):
    rows = referred.with_columns(pl.col("marker") * (1 + pl.col("study")))
    rows = rows.with_columns(outcome=pl.when(pl.int_range(pl.len()) % 4 <= pl.col("study")).then("disease"))
    assert_frame_equal(
        tc.evaluate(empirical(rows, verification=None)), tc.evaluate(empirical(rows, verification="ignore"))
    )


def test_ignoring_uses_the_rows_with_an_outcome(referred):
    ignored, dropped = empirical(referred, verification="ignore"), empirical(referred.drop_nulls(), verification=None)
    assert_frame_equal(tc.intervals(ignored), tc.intervals(dropped))


def test_labels_that_were_left_out_are_not_unverified(referred):
    rows = referred.with_columns(pl.col("outcome").fill_null(2))
    found = [tc.evaluate(empirical(rows, positive=1, negative=0, verification=way)) for way in (None, "correct")]
    assert_frame_equal(*found)


def test_the_correction_survives_filters_and_pooling(referred):
    zones = empirical(referred)
    metrics = ["rule_out_sensitivity", "npv", "ppv"]
    assert_frame_equal(tc.evaluate(zones.drop_nulls("outcome"))[metrics], tc.evaluate(zones)[metrics])
    assert_frame_equal(tc.intervals(zones.filter(study=1).reverse()), tc.intervals(zones).filter(study=1))
    pooled = tc.cutoffs_empirical(zones, by=[])
    assert pooled["outcome_chance"].equals(zones["outcome_chance"])
    assert 0.95 <= tc.evaluate(pooled)["rule_out_sensitivity"].item() < 0.953


def test_a_range_with_nobody_verified_gets_no_number(referred):
    rows = referred.with_columns(outcome=pl.when((pl.col("marker") > 0.15) | (pl.col("study") > 0)).then("outcome"))
    with pytest.warns(tc.TwoCutoffWarning, match=r"study=0\], .* from 0\.0\d+ to 0\.1\d+ lie where nobody"):
        zones = empirical(rows)
    assert tc.cutoffs(zones)["c_L"].is_null().to_list() == [True, False, False]
    with pytest.raises(tc.DataError, match="cannot be corrected"):
        tc.cutoffs_empirical(zones, by=[])
    with pytest.warns(tc.TwoCutoffWarning, match="unverified_range"):
        first = tc.evaluate(
            tc.classify(rows, "marker", 0.2, 0.4, outcome="outcome", by="study", verification="correct")
        )[0]
    assert first.select("ppv", "pct_indeterminate", "flags").row(0) == (None, None, "unverified_range")


def test_resamples_and_folds_are_corrected(referred):
    adjusted = tc.adjust(referred.filter(study=0), "marker", "outcome", ["c1"], verification="correct")
    zones = tc.cutoffs_sensspec(adjusted, sens_target=0.95, spec_target=0.95)
    low = tc.intervals(zones, n_boot=40).filter(metric="c_L").row(0, named=True)
    assert low["lower"] < low["estimate"] < low["upper"]
    assert tc.evaluate(tc.cross_validate(zones))["rule_out_sensitivity"].item() == pytest.approx(0.95, abs=0.02)


def test_the_audit_and_the_outputs_show_who_was_verified(tmp_path):
    rows = studies_of(10_000, 2, "clinic")
    zones = empirical(rows)
    shares = tc.audit(zones, by=[]).select("verified_negative", "verified_indeterminate", "verified_positive").row(0)
    assert shares == pytest.approx((0.1, 0.9, 0.3), abs=0.04)
    tc.report(zones, tmp_path / "report.html", by=[])
    assert f"{100 * shares[1]:.1f}" in (tmp_path / "report.html").read_text(encoding="utf-8")
    rows.write_parquet(tmp_path / "in", partition_by="study")
    roles = {"by": "study", "verification": "correct", "cutoffs": "empirical"}
    run = tc.run_partitioned(tmp_path / "in", tmp_path / "out", "marker", "outcome", **roles)
    assert_frame_equal(run.performance.drop("flags"), tc.evaluate(zones).drop("flags"), check_dtypes=False)


def test_the_default_stops_where_only_high_values_are_verified(referred):
    rows = referred.with_columns(outcome=pl.when(pl.col("marker") > 0.2).then("disease"))
    for call in (tc.cutoffs_empirical, tc.auc):
        with pytest.raises(tc.DataError, match="range where nobody has one"):
            call(rows, biomarker="marker", outcome="outcome")


@pytest.mark.slow
def test_filtering_out_an_unverified_range_describes_the_rest(referred, tmp_path):
    rows = referred.with_columns(outcome=pl.when((pl.col("marker") > 0.15) | (pl.col("study") > 0)).then("outcome"))
    adjusted = tc.adjust(rows, "marker", "outcome", by="study", verification="correct")
    with pytest.warns(tc.TwoCutoffWarning, match="unverified_range"):
        tc.report(tc.cutoffs_empirical(adjusted), tmp_path / "report.html")
    assert tc.cutoffs(tc.cutoffs_empirical(adjusted.filter(pl.col("outcome_chance") > 0)))["c_L"].count() == 3


def test_a_low_share_or_a_stray_row_is_no_unverified_range():
    rows = studies_of(2000, 40, "random").with_columns(
        outcome=pl.when(pl.int_range(pl.len()) % 16 == 0).then("outcome")
    )
    assert tc.cutoffs(empirical(rows))["c_L"].null_count() == 0
    stray = pl.concat([rows, rows[1].with_columns(study=pl.col("study") + 99)])
    with pytest.warns(tc.TwoCutoffWarning, match="unverified_range"):
        zones = empirical(stray)
    assert tc.evaluate(zones, by=[])["npv"].item() > 0.9


def test_rows_with_an_outcome_stand_for_the_others_once_those_are_gone():
    adjusted = tc.adjust(studies_of(20_000, 1, "rising"), "marker", "outcome", ["c1"], verification="correct")
    labelled = adjusted.drop_nulls("outcome")
    pairs = [tc.cutoffs_percentile(rows)["c_L", "c_H"].row(0) for rows in (adjusted, labelled)]
    np.testing.assert_allclose(*pairs, rtol=0.04)
    low = tc.intervals(tc.cutoffs_sensspec(labelled, sens_target=0.95), n_boot=10).filter(metric="c_L")
    assert low["lower"].item() < low["estimate"].item() * 1.02
    with pytest.raises(tc.DataError, match="have gone since"):
        tc.adjust(labelled, "marker", "outcome")
    with pytest.raises(tc.OptionError, match="outcome_chance"):
        tc.evaluate(tc.cutoffs_empirical(labelled).drop("outcome_chance"))
    with pytest.raises(tc.DataError, match="'outcome_chance' has changed"):
        tc.evaluate(tc.cutoffs_empirical(adjusted).with_columns(pl.col("outcome_chance").clip(0.5)))


@pytest.mark.slow
@pytest.mark.parametrize("pattern", ["rising", "clinic"])
def test_a_marker_is_corrected_for_the_one_that_led_to_verification(pattern):
    rows = studies_of(40_000, 1, pattern).with_row_index("id")
    rows = rows.with_columns(other=pl.col("marker").log() + np.random.default_rng(0).normal(0, 0.5, rows.height))
    long = rows.unpivot(["marker", "other"], index=["id", "outcome", "disease"])
    listed = tc.cutoffs_empirical(rows, ["marker", "other"], "outcome", verification="correct")
    for zones in (
        listed,
        tc.cutoffs_empirical(listed, "other"),
        tc.cutoffs_empirical(empirical(rows), "other"),
        tc.cutoffs_empirical(long, "value", "outcome", biomarker_name="variable", subject="id", verification="correct"),
    ):
        truth = tc.evaluate(zones, outcome="disease", verification="ignore")
        np.testing.assert_allclose(tc.evaluate(zones)["npv", "ppv"], truth["npv", "ppv"], atol=0.015)


def test_markers_differ_in_the_gray_share_of_everyone_who_was_tested(referred):
    rows = referred.with_columns(other=pl.col("marker") * 1.2)
    table = pl.DataFrame({"biomarker": ["marker", "other"], "c_L": 0.2, "c_H": 0.35})
    zones = tc.classify(rows, ["marker", "other"], cutoffs=table, outcome="outcome", verification="correct")
    first, second = tc.evaluate(zones)["pct_indeterminate"]
    found = tc.compare_biomarkers(zones).filter(metric="pct_indeterminate")["difference"].item()
    assert found == pytest.approx(first - second)
