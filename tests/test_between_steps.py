"""What a frame remembers, after ordinary Polars operations. test_random_chains.py mixes them at random."""

import duckdb
import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal
from support import CONFOUNDERS, RESULTS, adjust

import twocutoff_polars as tc

MARKERS = ["ptau217", "gfap"]
FIRST_ROW = pl.int_range(pl.len()) == 0


@pytest.fixture(scope="module")
def validated(registry):
    return tc.cutoffs_sensspec(adjust(registry, "ab_ratio", validate=True, subject="id"))


def test_appended_rows_share_the_markers_direction(registry):
    old = tc.cutoffs_empirical(registry.filter(site="S1"), "ab_ratio", "amyloid", by="site")
    both = pl.concat([old, registry.filter(pl.col("site") != "S1")], how="diagonal")
    expected = tc.cutoffs_empirical(registry, "ab_ratio", "amyloid", by="site")
    assert_frame_equal(tc.cutoffs_empirical(both), expected)
    assert set(tc.classify(both, "ab_ratio", 0.08, 0.095).filter(pl.col("ab_ratio") < 0.08)["zone"]) == {"Positive"}
    with pytest.raises(tc.DataError, match=r"1,000 row\(s\) were added"):
        tc.evaluate(both)


def test_a_direction_does_not_outlive_its_marker_or_outcome(registry, adjusted):
    zones = tc.cutoffs_empirical(registry, "ab_ratio", "amyloid")
    for change in ((1 / pl.col("ab_ratio")).alias("ab_ratio"), (1 - pl.col("amyloid")).alias("amyloid")):
        assert set(tc.cutoffs_empirical(zones.with_columns(change))["direction"].drop_nulls()) == {"higher"}
        with pytest.raises(tc.DataError, match=change.meta.output_name()):
            tc.classify(zones.with_columns(change), "ab_ratio", 10, 12)
    healthy = tc.cutoffs_empirical(adjusted, positive=0)
    assert_frame_equal(
        tc.evaluate(healthy), tc.evaluate(tc.cutoffs_empirical(registry, "ptau217", "amyloid", by="site", positive=0))
    )
    for later in (tc.cutoffs_percentile, tc.dca):
        with pytest.raises(tc.DataError, match="other labels"):
            later(healthy)


def test_the_default_direction_of_fixed_cutoffs_is_not_taken_for_a_found_one(registry):
    assert set(
        tc.cutoffs_empirical(tc.classify(registry, "ab_ratio", 0.08, 0.09), outcome="amyloid")["direction"].drop_nulls()
    ) == {"lower"}


def test_a_reversed_site_stays_out_of_pooled_cutoffs(registry):
    rows = registry.with_columns(amyloid=pl.when(site="S3").then(1 - pl.col("amyloid")).otherwise("amyloid"))
    by_site = tc.cutoffs_empirical(rows, "ptau217", "amyloid", by="site")
    pooled = tc.cutoffs_empirical(by_site, by=[])
    expected = tc.cutoffs_empirical(registry.filter(pl.col("site") != "S3"), "ptau217", "amyloid")
    for frame in (pooled, tc.cutoffs_empirical(pooled)):
        assert frame["zone"].head(1000).equals(expected["zone"])
        assert frame.filter(site="S3")["zone"].null_count() == 500
    mended = tc.cutoffs_empirical(by_site.with_columns(registry["amyloid"]))
    assert mended["zone"].null_count() == 0


@pytest.mark.parametrize(
    ("column", "change"),
    [
        ("ab_ratio", pl.col("ab_ratio").log()),
        ("amyloid", pl.col("amyloid").fill_null(0)),
        ("age", pl.when(FIRST_ROW).then(None).otherwise("age")),
        ("sex", pl.col("sex").reverse()),
        ("site", pl.col("site").replace({"S2": "S1"})),
        ("split", pl.col("split").reverse()),
        ("split", pl.col("split").cast(pl.String).replace({"test": "holdout"})),
        ("adjusted_risk", pl.col("adjusted_risk") / 2),
        ("direction", pl.lit("higher")),
    ],
)
def test_a_step_on_the_risk_names_the_column_that_changed(validated, column, change):
    for later in (tc.cutoffs_percentile, lambda frame: tc.cutoffs_sensspec(frame.lazy()).collect()):
        with pytest.raises(tc.DataError, match=f"column '{column}'"):
            later(validated.with_columns(change.alias(column)))


def test_what_may_change(validated):
    renamed = validated.with_columns(pl.col("site").replace({"S1": "Lund"}), pl.col("id") * 7, pl.col("age").cast(str))
    assert tc.cutoffs_sensspec(renamed)["zone"].equals(validated["zone"])
    halved = validated.with_columns(pl.col("adjusted_risk") / 2)
    assert tc.cutoffs_sensspec(halved, risk="adjusted_risk")["T_L"][0] == pytest.approx(validated["T_L"][0] / 2)
    filled = validated.with_columns(pl.col("amyloid").fill_null(0), pl.col("sex").replace({"F": "female"}))
    assert tc.evaluate(filled, by="sex")["n"].sum() == validated["ab_ratio"].count()
    corrected = validated.with_columns(amyloid=pl.when(pl.col("id") < 9).then(1).otherwise("amyloid"))
    assert not tc.evaluate(corrected, outcome="amyloid").equals(tc.evaluate(validated))
    assert_frame_equal(tc.evaluate(validated.drop("twocutoff_check", *CONFOUNDERS)), tc.evaluate(validated))


def test_the_seal_survives_fifteen_digits(validated):
    rounded = validated.with_columns(pl.col(pl.Float64).round_sig_figs(15), pl.col("twocutoff_check").cast(float))
    assert validated["twocutoff_check"].max() < 1e15
    assert tc.cutoffs_percentile(rounded)["zone"].equals(tc.cutoffs_percentile(validated)["zone"])


def test_any_filter_gives_the_result_of_those_rows(adjusted):
    some = adjusted.filter(pl.col("age") > 70, pl.col("id") % 3 > 0)
    roles = {"biomarker": "ptau217", "outcome": "amyloid", "by": "site", "risk": "adjusted_risk"}
    assert tc.cutoffs_sensspec(some)["c_L"].equals(tc.cutoffs_sensspec(some.select(roles.values()), **roles)["c_L"])


@pytest.mark.parametrize("column", ["split", "id", "site", "amyloid", "ab_ratio", "c_L", "direction", "cutoff_rows"])
def test_a_column_that_went_is_named(registry, column):
    zones = tc.cutoffs_empirical(adjust(registry, "ab_ratio", validate=True, subject="id"))
    with pytest.raises(tc.OptionError, match=f"no longer has the column '{column}'"):
        tc.intervals(zones.rename({column: "other"}))


@pytest.mark.parametrize("sealed", [True, False])
@pytest.mark.parametrize(
    "change", [pl.col("value") * 1000, pl.col("c_H") * 2, pl.col("zone").reverse(), pl.lit("lower").alias("direction")]
)
def test_zones_that_no_longer_fit_are_refused_by_every_summary_and_output(registry, sealed, change, tmp_path):
    zones = tc.cutoffs_empirical(adjust(registry.head(500), MARKERS)).with_columns(change)
    zones = zones if sealed else zones.drop("twocutoff_check")
    summaries = [tc.cutoffs, tc.evaluate, tc.confusion, tc.intervals, tc.auc, tc.dca, tc.audit, tc.compare_biomarkers]
    figures = [tc.plot, tc.plot_sites, tc.plot_roc, tc.plot_dca, tc.plot_calibration]
    outputs = [lambda f: tc.report(f, tmp_path / "r.html"), lambda f: tc.to_duckdb(f, duckdb.connect())]
    for later in (*summaries, lambda f: tc.compare(f, f), tc.cross_validate, *figures, *outputs):
        with pytest.raises(tc.DataError, match="'zone' no longer follows from 'value'"):
            later(zones)
    with pytest.raises(tc.DataError):
        tc.compare(zones)


def test_frames_that_point_different_ways_are_not_one_model(registry):
    parts = [registry.filter(site="S1"), registry.filter(site="S2").with_columns(-pl.col("ptau217"))]
    with pytest.raises(tc.DataError, match="'direction' of 'ptau217' is higher in some rows and lower in others"):
        tc.cutoffs_percentile(pl.concat([adjust(part) for part in parts]))


@pytest.mark.parametrize("lazy", [False, True])
def test_nobody_vanishes_from_two_batches(registry, lazy):
    model = tc.fit(registry, MARKERS, "amyloid", ["age"])
    both = pl.concat([model.predict(part) for part in registry.partition_by("site")])
    for marker in ("gfap", "ab_ratio"):
        found = tc.classify(both.lazy() if lazy else both, marker, 0.08, 90).lazy().collect()
        assert_frame_equal(found.select(registry.columns), registry)
    assert_frame_equal(tc.compare_biomarkers(both), tc.compare_biomarkers(model.predict(registry)))
    assert_frame_equal(model.predict(both).select(RESULTS[:2]), both.select(RESULTS[:2]))
    with pytest.raises(tc.DataError, match="source_row"):
        tc.classify(both.sort("value"), "gfap", 80, 90)


def test_a_list_of_markers_leaves_their_columns_out(registry):
    zones = tc.cutoffs_empirical(registry, MARKERS, "amyloid")
    assert not set(MARKERS) & set(zones.columns)
    joined = zones.join(registry.select("id", *MARKERS), on="id")
    assert_frame_equal(tc.evaluate(joined), tc.evaluate(zones))
    with pytest.raises(tc.DataError, match="'gfap' and 'value' no longer agree"):
        tc.cutoffs_empirical(joined.with_columns(pl.col("gfap") / 1000), MARKERS)
    one = tc.adjust(zones.sample(fraction=1, shuffle=True, seed=0), "ptau217", "amyloid", ["gfap"]).sort("id")
    assert (
        one["adjusted_risk"].sort().equals(tc.adjust(registry, "ptau217", "amyloid", ["gfap"])["adjusted_risk"].sort())
    )


def test_a_wide_panel_takes_memory_in_proportion():
    def size_ratio(markers):
        ill = np.arange(100) % 2
        panel = pl.DataFrame(np.random.default_rng(0).normal(ill, 1, (markers, 100)).T).with_columns(ill=ill)
        return tc.cutoffs_empirical(panel, panel.columns[:-1], "ill").estimated_size() / panel.estimated_size()

    assert size_ratio(500) < 1.1 * size_ratio(50) < 15


def test_one_pair_of_cutoffs_is_not_applied_to_several_assays(registry):
    long = registry.unpivot(MARKERS, index="id", variable_name="assay")
    table = pl.DataFrame({"c_L": [0.2], "c_H": [0.4]})
    for cutoffs in ({"c_L": 0.2, "c_H": 0.4}, {"cutoffs": table}):
        with pytest.raises(tc.OptionError, match="several biomarkers"):
            tc.classify(long, "value", biomarker_name="assay", **cutoffs)
    assert tc.classify(long.filter(assay="ptau217"), "value", 0.2, 0.4, biomarker_name="assay")["zone"].count() == 1500


@pytest.mark.parametrize("marker", ["gfap", "ab_ratio"])
def test_a_lazy_frame_goes_back_to_one_row_for_each_person(registry, marker):
    panel = tc.cutoffs_empirical(registry.lazy(), MARKERS, "amyloid", by="site")
    found = tc.evaluate(tc.cutoffs_empirical(panel, marker)).collect()
    assert_frame_equal(found, tc.evaluate(tc.cutoffs_empirical(registry, marker, "amyloid", by="site")))


def test_going_back_invents_no_value(registry):
    panel = tc.cutoffs_empirical(registry, MARKERS, "amyloid").with_columns(log=pl.col("value").log())
    with pytest.raises(tc.DataError, match="'gfap' were filtered out for 1,500 people"):
        tc.adjust(panel.filter(biomarker="ptau217"), "ptau217", "amyloid", ["gfap"])
    with pytest.raises(tc.DataError, match="'log' differs between the rows of one person"):
        tc.cutoffs_empirical(panel, "log")
    assert tc.cutoffs_empirical(panel, "log", biomarker_name="biomarker")["zone"].equals(panel["zone"])
    by_hand = panel.filter(biomarker="gfap").rename({"value": "gfap"})
    assert tc.adjust(by_hand, "gfap", "amyloid")["adjusted_risk"].count() == registry["gfap"].count()


def test_sites_that_were_stacked_apart_are_not_paired_with_each_other(registry):
    a, b, _ = (tc.cutoffs_empirical(rows, MARKERS, "amyloid", by="site") for rows in registry.partition_by("site"))
    apart = pl.concat([a.filter(biomarker="ptau217"), b.filter(biomarker="gfap")])
    assert set(tc.compare_biomarkers(apart, by=[])["n"]) == {0}
    both = pl.concat([a, b])
    assert_frame_equal(*(tc.compare_biomarkers(frame, by=[]) for frame in (both, both.drop_nulls("value"))))


def test_a_label_that_is_renamed_does_not_become_a_missing_outcome(registry):
    rows = registry.with_columns(dx=pl.col("amyloid").replace_strict({0: "CN", 1: "AD"}, default="MCI"))
    zones = tc.cutoffs_empirical(rows, "ptau217", "dx", positive="AD", negative="CN")
    with pytest.raises(tc.DataError, match="'dx' has changed"):
        tc.evaluate(zones.with_columns(pl.col("dx").replace({"AD": "Alzheimer"})))


def test_cutoffs_on_risk_refuse_the_risk_of_a_model_with_other_columns(registry):
    right, other = (tc.fit(registry, "ptau217", "amyloid", names) for names in (["age"], ["egfr"]))
    table = tc.cutoffs(tc.cutoffs_empirical(right.data, "adjusted_risk"))
    with pytest.raises(tc.OptionError, match="other confounders"):
        tc.classify(other.predict(registry), "adjusted_risk", cutoffs=table)
    for model, cutoffs in ((right, table), (other, table.drop("risk_from"))):
        zones = tc.classify(model.predict(registry), "adjusted_risk", cutoffs=cutoffs)
        assert zones["zone"].count() == registry["ptau217"].count()
