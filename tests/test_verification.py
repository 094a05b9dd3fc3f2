"""Registries in which the marker decided who got an outcome."""

import duckdb
import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal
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
        ([231, 32, 166, 27, 54, 140], [(0.83647, 0.02450), (0.73840, 0.03886)]),  # hepatic scans
        ([195, 232, 996, 5, 39, 1221], [(0.81886, 0.06320), (0.59188, 0.01929)]),  # SPECT
    ],
)
def test_begg_and_greenes_estimates(counts, expected):
    cells = pl.DataFrame({"x": [1, 1, 1, 0, 0, 0], "y": [1, 0, None] * 2})
    zones = tc.classify(cells[np.repeat(range(6), counts)], "x", 0.5, 0.5, outcome="y", verification="correct")
    for row, (estimate, error) in zip(tc.intervals(zones).iter_rows(named=True), expected, strict=False):
        assert row["estimate"] == pytest.approx(estimate, abs=1e-5)
        assert (row["upper"] - row["lower"]) / 3.92 == pytest.approx(error, rel=0.02)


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


@pytest.mark.parametrize(("rows", "studies"), [(60, 600), (600, 600), (30_000, 10)])
def test_outcomes_missing_at_random_seldom_stop_it(rows, studies):
    assert np.mean([stops(one) for one in studies_of(rows, studies, "random").partition_by("study")]) < 1 / 200


def test_copies_of_a_row_are_no_evidence():
    studies = studies_of(300, 1000, "random").partition_by("study")
    assert np.mean([stops(pl.concat([one] * 4)) for one in studies]) < 1 / 200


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


def test_a_marker_is_corrected_for_the_one_that_led_to_verification():
    rows = studies_of(40_000, 1, "rising")
    rows = rows.with_columns(other=pl.col("disease") + np.random.default_rng(0).normal(size=rows.height))
    zones = tc.cutoffs_empirical(rows, ["marker", "other"], "outcome", verification="correct")
    truth = tc.evaluate(zones, outcome="disease", verification="ignore")
    np.testing.assert_allclose(tc.evaluate(zones)["npv", "ppv"], truth["npv", "ppv"], atol=0.015)


def test_a_range_with_nobody_verified_gets_no_number(referred):
    rows = referred.with_columns(outcome=pl.when((pl.col("marker") > 0.15) | (pl.col("study") > 0)).then("outcome"))
    with pytest.warns(tc.TwoCutoffWarning, match=r"study=0\], nobody with a value from 0\.0\d+ to 0\.15"):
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
