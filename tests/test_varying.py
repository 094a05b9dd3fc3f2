"""Cutoffs that vary with the patient, and the table that a laboratory installs."""

import io

import designs_sites
import duckdb
import numpy as np
import polars as pl
import pytest
from networks import Network
from polars.testing import assert_frame_equal
from populations import NORMAL, POPULATIONS
from support import DATA, ROOT, needs_data

import twocutoff_polars as tc

NETWORK = Network("calibration", 1, 4000, seed=3)
PROMISES = ["rule_out_sensitivity", "rule_in_specificity"]


def zones_of(data, columns, **options):
    return tc.cutoffs_empirical(data, "ptau217", "amyloid", vary_with=columns, **options)


def on_fresh_rows(columns, seed, change=lambda frame: frame, **options):
    table = tc.cutoffs(
        tc.cutoffs_empirical(change(NETWORK.draw(seed, 4000)), "marker", "disease", vary_with=columns, **options)
    )
    fresh = NETWORK.draw(0, 100_000).with_columns(poor=pl.col("egfr") < 50)
    return tc.classify(fresh if options else change(fresh), "marker", cutoffs=table, outcome="disease")


def test_both_targets_hold_with_poor_kidneys_and_the_gray_zone_shrinks():
    runs = [[on_fresh_rows(columns, seed) for columns in (None, ["egfr", "age"])] for seed in range(1, 6)]
    plain, varying = (
        np.mean([tc.evaluate(run[way], by="poor")[PROMISES].row(1) for run in runs], axis=0) for way in (0, 1)
    )
    assert plain[1] < 0.85
    assert varying == pytest.approx([0.95, 0.95], abs=0.02)
    assert np.mean([np.diff(tc.compare(*run)["pct_indeterminate"]) for run in runs]) < 0


@pytest.mark.slow
@pytest.mark.parametrize("share", [0.2, 0.45, 0.6])
def test_a_floor_does_not_cost_any_band_its_targets(share):
    floor = NETWORK.draw(0, 4000)["marker"].quantile(share)
    runs = (
        on_fresh_rows("egfr", seed, lambda frame: frame.with_columns(pl.col("marker").clip(floor)))
        for seed in range(1, 5)
    )
    found = np.mean([tc.evaluate(zones, by="poor")[PROMISES].to_numpy() for zones in runs], axis=0)
    assert found.min() > 0.93


@pytest.mark.slow
def test_a_band_whose_few_cases_are_milder_is_widened_and_a_small_study_flagged():
    in_band, overall, _, flagged = designs_sites.thin_band(NORMAL, "a category", 200, 200)
    assert (in_band > 0.91, overall > 0.94, flagged) == (True, True, 1)
    in_band, overall, _, flagged = designs_sites.thin_band(NORMAL, "a category", 1000, 60)
    assert (in_band > 0.93, overall > 0.945, flagged) == (True, True, 0)


@pytest.mark.slow
@pytest.mark.parametrize("population", POPULATIONS, ids=lambda own: own.name)
def test_no_band_hides_a_step_in_the_cases(population):
    in_band, overall, *_ = designs_sites.thin_band(population, "a step", 1000, 300)
    assert (in_band > 0.92, overall > 0.945) == (True, True)


@pytest.mark.parametrize("label", [0, 1])
def test_a_step_in_either_class_keeps_its_edge_beside_a_slope(label):
    rng = np.random.default_rng(0)
    ill, egfr = rng.binomial(1, 0.4, 2000), rng.uniform(20, 120, 2000)
    marker = rng.normal(2 * ill - egfr / 100 + (-1.5 if label else 1.5) * (ill == label) * (egfr < 40))
    rows = pl.DataFrame({"ptau217": marker, "amyloid": ill, "egfr": egfr})
    fresh = pl.DataFrame({"ptau217": 0.0, "egfr": [39.9, 40.0]})
    below, above = tc.classify(fresh, "ptau217", cutoffs=tc.cutoffs(zones_of(rows, "egfr")))["c_L" if label else "c_H"]
    assert abs(below - above) > 0.5


def test_a_band_that_mixes_unlike_patients_holds_its_target():
    rng = np.random.default_rng(0)
    ill, egfr = rng.binomial(1, 0.35, 100_000), rng.uniform(20, 90, 100_000)
    rows = pl.DataFrame({"ptau217": rng.normal(np.where(ill, 4, 2.0 * (egfr < 43))), "amyloid": ill, "egfr": egfr})
    by_band = tc.evaluate(zones_of(rows, "egfr").with_columns(band=pl.col("egfr") // 5), by="band")
    assert by_band[PROMISES].to_numpy().min() > 0.935


def test_the_sample_estimator_gives_narrower_bands_that_hold_in_the_rows():
    data = tc.datasets.registry(1, 700).drop_nulls("egfr")
    population, sample = (zones_of(data, "egfr", estimator=way) for way in ("population", "sample"))
    assert ((population["c_L"] <= sample["c_L"]) & (population["c_H"] >= sample["c_H"])).all()
    assert not population["c_L", "c_H"].equals(sample["c_L", "c_H"])
    assert min(tc.evaluate(sample)[PROMISES].row(0)) >= 0.95


def test_codes_for_missing_in_a_column_are_flagged(registry):
    coded = registry.with_columns(pl.col("egfr").fill_null(-99))
    table = tc.cutoffs(zones_of(registry, "egfr"))
    for zones in (zones_of(coded, "egfr"), tc.classify(coded, "ptau217", cutoffs=table)):
        assert zones["cutoff_flags"][0] == "missing_codes"
        assert "egfr=-99" in tc.audit(zones)["missing_codes"][0]


def test_weights_undo_an_enriched_design():
    def enriched(frame):
        frame = frame.with_columns(w=pl.when(pl.col("marker") > 0.25).then(1).otherwise(3))
        return frame.filter(1 / pl.col("w") > pl.Series(np.random.default_rng(0).random(frame.height)))

    found = [tc.evaluate(on_fresh_rows("egfr", seed, enriched, weights="w"))[PROMISES].row(0) for seed in range(1, 5)]
    assert np.mean(found, axis=0) == pytest.approx([0.95, 0.95], abs=0.012)


@pytest.mark.parametrize("seed", range(5))
def test_a_column_with_no_effect_leaves_them_nearly_flat(seed):
    data = NETWORK.draw(seed, 4000).with_columns(noise=np.random.default_rng(seed).normal(50, 10, 4000))
    table = tc.cutoffs(tc.cutoffs_empirical(data, "marker", "disease", vary_with=["noise", "sex"]))
    assert (table["c_L", "c_H"].to_numpy() / table["c_L", "c_H"].row(-1)) == pytest.approx(1, abs=0.09)


@needs_data
def test_the_psa_reference():
    """The reference's slopes have a standard error of 0.022 a year, which is 25% at ten years from the middle."""
    men = pl.read_csv(DATA / "study" / "psa.csv").group_by("id").last()
    table = tc.cutoffs(
        tc.cutoffs_empirical(men, "total_psa", "cancer", vary_with="age", sens_target=0.9, spec_target=0.9)
    )
    banded = tc.classify(men, "total_psa", cutoffs=table)
    for name, reference in (("c_L", [1.343, 1.840, 2.519]), ("c_H", [1.880, 3.150, 5.279])):
        line = np.polyfit(banded["age"], np.log(banded[name]), 1)
        assert np.exp(np.polyval(line, [55, 65, 75])) == pytest.approx(reference, rel=0.25)


@pytest.fixture(scope="module", params=[("ptau217", ["egfr"]), ("ab_ratio", ["age", "sex", "apoe4"])])
def varied(request):
    marker, columns = request.param
    data = tc.datasets.registry(2, 2000, seed=5)
    return data, marker, tc.cutoffs_empirical(data, marker, "amyloid", by="site", vary_with=columns)


def test_the_rows_meet_both_targets_and_the_edges_are_round(varied):
    complete = varied[2].drop_nulls("egfr") if varied[1] == "ptau217" else varied[2]
    assert tc.evaluate(complete)[PROMISES].to_numpy().min() >= 0.95
    edges = tc.cutoffs(varied[2]).select(pl.col("^(egfr|age)_from$")).to_series().drop_nulls()
    assert (edges % 5 == 0).all()


def test_the_table_gives_the_same_zones_from_csv_the_mirror_and_a_plan(varied):
    data, marker, zones = varied
    table = tc.cutoffs(zones)
    tc.to_duckdb(zones, connection := duckdb.connect())
    shuffled = pl.read_csv(io.StringIO(table.sample(fraction=1, shuffle=True, seed=0).write_csv()))
    for copy in (table, shuffled, connection.sql("FROM tc_cutoffs").pl()):
        again = tc.classify(data.lazy(), marker, cutoffs=copy)
        assert_frame_equal(again.select("c_L", "c_H", "zone").collect(), zones.select("c_L", "c_H", "zone"))
        found = tc.cutoffs(again).drop("method", "^study_.*$").collect()
        assert_frame_equal(found, table.drop("method", "^study_.*$"), check_row_order=False)


def test_the_whole_table_survives_a_filter_and_files(varied, tmp_path):
    zones = varied[2]
    zones.write_parquet(tmp_path / "zones.parquet")
    one_each = zones.group_by("site").head(1)
    for copy in (one_each, pl.read_parquet(tmp_path / "zones.parquet"), pl.read_csv(io.StringIO(one_each.write_csv()))):
        assert_frame_equal(tc.cutoffs(copy).drop("^study_.*$"), tc.cutoffs(zones).drop("^study_.*$"))


def test_the_shipped_query_agrees_with_classify():
    zones = zones_of(tc.datasets.registry(1, 3000), "egfr")
    tc.to_duckdb(zones, connection := duckdb.connect())
    found = connection.sql((ROOT / "sql" / "examples" / "cutoffs_by_band.sql").read_text()).pl()
    expected = tc.classify(found.select(ptau217="value", egfr="egfr"), "ptau217", cutoffs=tc.cutoffs(zones))
    assert found["zone"].to_list() == expected["zone"].to_list()
    assert (found.height, found["zone"].n_unique() > 1) == (3, True)


def test_a_row_that_lacks_a_value_or_has_a_new_category_gets_the_plain_cutoffs(registry):
    table = tc.cutoffs(zones_of(registry, ["egfr", "sex"]))
    plain = tc.cutoffs(zones_of(registry, None))["c_L", "c_H"].row(0)
    new = pl.DataFrame({"ptau217": 0.3, "egfr": [None, 40.0, np.nan, 40.0], "sex": ["F", "X", "M", " F"]})
    assert [pair == plain for pair in tc.classify(new, "ptau217", cutoffs=table)["c_L", "c_H"].rows()] == [True] * 3 + [
        False
    ]


def test_a_laboratorys_own_table():
    table = pl.DataFrame(
        {"creatinine_from": [None, 1.3, 2.0], "creatinine_below": [1.3, 1.5, None], "c_L": [1, 2, 3], "c_H": 5}
    )
    new = pl.DataFrame({"x": 1.5, "creatinine": pl.Series([1.29, 1.3, 1.7, None], dtype=pl.Float32)})
    with pytest.warns(tc.TwoCutoffWarning, match="no_cutoffs"):
        zones = tc.classify(new, "x", cutoffs=table)
    assert zones["zone", "cutoff_flags"].rows() == [
        ("Indeterminate", ""),
        ("Negative", ""),
        *[(None, "no_cutoffs")] * 2,
    ]
    with pytest.raises(tc.DataError, match="overlap"):
        tc.classify(new, "x", cutoffs=table.with_columns(pl.col("creatinine_below") + 0.1))
    with pytest.raises(tc.OptionError, match="'creatinine', which the frame lacks"):
        tc.classify(new.drop("creatinine"), "x", cutoffs=table)


def test_a_covariate_that_has_changed_since_is_noticed(registry):
    with pytest.raises(tc.DataError, match="'egfr' has changed"):
        tc.evaluate(zones_of(registry, "egfr").with_columns(pl.col("egfr") / 2))


def test_cross_validation_makes_a_table_without_each_fold(registry):
    held = tc.cross_validate(zones_of(registry, "egfr")).filter(fold=2)
    table = tc.cutoffs(zones_of(registry.join(held, on="id", how="anti"), "egfr"))
    assert tc.classify(held.select(registry.columns), "ptau217", cutoffs=table)["c_H"].equals(held["c_H"])


def test_numbers_that_were_read_as_text(registry):
    text = registry.with_columns(pl.col("egfr").cast(pl.String).fill_null("NA"))
    assert_frame_equal(tc.cutoffs(zones_of(text, "egfr")), tc.cutoffs(zones_of(registry, "egfr")))
    with pytest.raises(tc.DataError, match="numbers as text"):
        zones_of(text.lazy(), "egfr").collect()


def test_partitions_give_the_same_table(registry, tmp_path):
    registry.write_parquet(tmp_path / "in", partition_by="site")
    options = {"cutoffs": "empirical", "cutoff_options": {"vary_with": ["egfr", "sex"]}}
    run = tc.run_partitioned(tmp_path / "in", tmp_path / "out", "ptau217", "amyloid", **options)
    assert_frame_equal(
        run.cutoffs.drop("flags"), tc.cutoffs(zones_of(registry, ["egfr", "sex"], by="site")).drop("flags")
    )


@pytest.mark.parametrize("seed", range(30))
def test_any_columns_give_a_table_that_holds_the_targets_on_its_rows(seed):
    rng = np.random.default_rng(seed)
    n = int(rng.integers(40, 400))
    kinds = [
        rng.normal(size=n) * 1e-4,
        rng.exponential(size=n) ** 4,
        rng.random(n) < 0.03,
        np.ones(n),
        rng.poisson(4, n),
        rng.choice(list("abc"), n),
        np.where(rng.random(n) < 0.93, 0, rng.normal(size=n)),
    ]
    columns = {f"z{place}": kinds[place] for place in rng.choice(len(kinds), rng.integers(1, 4), replace=False)}
    y = rng.binomial(1, 0.4, n)
    data = pl.DataFrame(
        {"x": [rng.normal(y), rng.poisson(2 + 2 * y), -np.exp(rng.normal(4 * y))][seed % 3], "y": y, **columns}
    )
    zones = tc.cutoffs_empirical(data, "x", "y", vary_with=list(columns))
    assert min(tc.evaluate(zones)[PROMISES].row(0)) >= 0.95
    assert tc.classify(data, "x", cutoffs=pl.read_csv(io.StringIO(tc.cutoffs(zones).write_csv())))["zone"].equals(
        zones["zone"]
    )


def test_the_figure_draws_the_table(varied):
    figure, table = tc.plot_cutoffs(varied[2]), tc.cutoffs(varied[2]).filter(site="S1")
    assert len(figure.axes) == 2 * {"ptau217": 1, "ab_ratio": 3}[varied[1]]
    assert set(figure.axes[0].patches[0].get_data().values) <= set(table["c_L"])


@pytest.mark.parametrize(
    ("columns", "options", "message"),
    [
        (["age", "sex", "egfr", "apoe4"], {}, "up to 3"),
        ("egfr", {"npv_target": 0.9}, "not npv_target"),
        ("egfr", {"confidence": 0.9}, "not npv_target"),
        ("amyloid", {}, "another role"),
        ("site", {"by": "site"}, "another role"),
        ("efgr", {}, "Did you mean 'egfr'"),
    ],
)
def test_refusals(registry, columns, options, message):
    with pytest.raises(tc.OptionError, match=message):
        zones_of(registry.lazy(), columns, **options)
