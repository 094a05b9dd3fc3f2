"""Files in each stored format still open whole. Never rewrite those in tests/stored; add a folder for a new format."""

import gzip
import json
import zipfile

import duckdb
import polars as pl
import pytest
from polars.testing import assert_frame_equal
from support import ROOT

import twocutoff_polars as tc
from twocutoff_polars._command.main import main

FOLDER = ROOT / "tests" / "stored" / "format_1"


@pytest.fixture(scope="module")
def stored():
    return pl.read_parquet(FOLDER / "zones.parquet")


def test_a_model(stored):
    unlabelled = stored.filter(pl.col("amyloid").is_null())
    scores = ["p_disease", "adjusted_risk", "direction"]
    model = tc.load(FOLDER / "model.zip")
    assert model.summary()["rounds"].max() > 0
    assert_frame_equal(model.predict(unlabelled).select(scores), unlabelled.select(scores), abs_tol=1e-6)


def test_a_frame_with_roles_and_a_mirror(stored, tmp_path):
    (path := tmp_path / "mirror.duckdb").write_bytes(gzip.decompress((FOLDER / "mirror.duckdb.gz").read_bytes()))
    tc.to_duckdb(stored.head(10), path, run="later")
    with duckdb.connect(path) as connection:
        performance = connection.sql("SELECT *, group_label AS site FROM tc_performance WHERE run = 'default'").pl()
        zones = connection.sql("SELECT zone FROM tc_subjects WHERE run = 'default' ORDER BY id, biomarker DESC").pl()
        assert connection.sql("SELECT version FROM tc_format").fetchall() == [(3,)]
        frozen = connection.sql("FROM tc_cutoffs WHERE run = 'default'").pl()
    assert frozen.select("closed", "applies_to", "sens_target").unique().rows() == [("both", "biomarker", 0.8)]
    assert tc.classify(stored, ["ptau217", "ab_ratio"], cutoffs=frozen)["zone"].equals(stored["zone"])
    expected = tc.evaluate(stored).cast({"split": pl.String}).drop("cases", "controls")  # which were not stored
    assert_frame_equal(performance.select(expected.columns), expected, check_row_order=False)
    assert zones["zone"].to_list() == stored["zone"].to_list()
    assert tc.cross_validate(stored, folds=2)["zone"].null_count() == stored["zone"].null_count()


def test_newer_or_damaged_roles_are_refused(stored):
    roles = json.loads(stored["twocutoff"][0])
    for text, message in ((json.dumps({**roles, "format": 99}), "Upgrade"), (stored["twocutoff"][0][:40], "damaged")):
        with pytest.raises(tc.FormatError, match=message):
            tc.evaluate(stored.with_columns(twocutoff=pl.lit(text)))


@pytest.mark.parametrize("name", ["products", "original"])
def test_a_model_with_products_of_confounders_and_one_of_the_original_recipe(name):
    expected = pl.read_parquet(FOLDER / "predictions.parquet")
    found = tc.load(FOLDER / f"model_{name}.zip").predict(expected)
    assert found["adjusted_risk"].to_list() == pytest.approx(expected[name].to_list(), abs=1e-6)


@pytest.mark.parametrize(("frame", "table"), [("zones", "cutoffs"), ("on_risk", "cutoffs_on_risk")])
def test_a_cutoffs_table(frame, table):
    zones = pl.read_parquet(FOLDER / f"{frame}.parquet")
    values = ["ptau217", "ab_ratio"] if frame == "zones" else "adjusted_risk"
    again = tc.classify(zones, values, cutoffs=pl.read_csv(FOLDER / f"{table}.csv"))
    assert_frame_equal(again.select("zone", "c_L", "c_H"), zones.select("zone", "c_L", "c_H"))


@pytest.mark.parametrize("name", ["on_risk", "predicted"])
def test_the_models_direction_and_risk_serve_a_later_step(name):
    zones = pl.read_parquet(FOLDER / f"{name}.parquet")
    roles = {"biomarker": "ab_ratio", "outcome": "amyloid", "by": "site", "risk": "adjusted_risk"}
    bare = zones.select(roles.values())
    assert tc.evaluate(zones)["method"][0] == {"on_risk": "empirical_risk", "predicted": "fixed"}[name]
    assert_frame_equal(tc.auc(zones), tc.auc(bare, **roles))
    assert tc.cutoffs_sensspec(zones)["zone"].equals(tc.cutoffs_sensspec(bare, **roles)["zone"])


def test_partitioned_results():
    expected = pl.read_csv(FOLDER / "partitioned_performance.csv")
    found = tc.evaluate(pl.scan_parquet(FOLDER / "partitioned")).collect()
    assert_frame_equal(found.select(expected.columns), expected)


def test_a_model_saved_again_is_in_format_3_and_predicts_alike(tmp_path):
    rows, model = pl.read_parquet(FOLDER / "predictions.parquet"), tc.load(FOLDER / "model_products.zip")
    model.save(tmp_path / "model.zip")
    assert_frame_equal(tc.load(tmp_path / "model.zip").predict(rows), model.predict(rows), check_exact=True)
    text = zipfile.ZipFile(tmp_path / "model.zip").read("model.json")
    assert json.loads(text, parse_constant=pytest.fail)["format"] == 3


def test_format_2_with_weights_and_a_correction(tmp_path):
    folder = FOLDER.with_name("format_2")
    zones = pl.read_parquet(folder / "zones.parquet")
    unlabelled = zones.filter(pl.col("amyloid").is_null())
    predicted = tc.load(folder / "model.zip").predict(unlabelled)
    assert_frame_equal(predicted.select("adjusted_risk"), unlabelled.select("adjusted_risk"), abs_tol=1e-6)
    again = tc.classify(zones, ["ptau217", "ab_ratio"], cutoffs=pl.read_csv(folder / "cutoffs.csv"))
    assert again["zone"].equals(zones["zone"])

    (path := tmp_path / "mirror.duckdb").write_bytes(gzip.decompress((folder / "mirror.duckdb.gz").read_bytes()))
    tc.to_duckdb(zones, path, run="later")
    with duckdb.connect(path) as connection:
        performance = connection.sql("SELECT *, group_label AS site FROM tc_performance WHERE run = 'default'").pl()
    expected = tc.evaluate(zones)
    stored = expected.drop("cases", "controls")
    assert_frame_equal(performance.select(stored.columns), stored, check_row_order=False)

    found = tc.evaluate(pl.scan_parquet(folder / "partitioned" / "*" / "*.parquet", hive_partitioning=False)).collect()
    expected = pl.read_csv(folder / "partitioned_performance.csv").drop("flags")
    assert_frame_equal(found.select(expected.columns), expected, check_dtypes=False)


def test_format_3_with_a_floor_and_a_ceiling():
    folder = FOLDER.with_name("format_3")
    expected, model = pl.read_parquet(folder / "floor_predictions.parquet"), tc.load(folder / "floor.zip")
    found = model.explain(expected.select("site", "ptau217", "age", "sex"))
    assert_frame_equal(found.select(expected.columns), expected, abs_tol=1e-5)
    assert 0.03 < found["adjusted_risk"].min() < found["adjusted_risk"].max() < 0.97
    assert "averaged_over_sites" in found["fit_flags"].cast(pl.String).to_list()


def test_format_2_with_a_shared_model_and_a_look_up_table():
    folder = FOLDER.with_name("format_2")
    expected, model = pl.read_parquet(folder / "borrowed_predictions.parquet"), tc.load(folder / "borrowed.zip")
    found = model.explain(expected.select("site", "ptau217", "age", "sex"))
    assert_frame_equal(found.drop("twocutoff"), expected.drop("twocutoff"), abs_tol=1e-5)
    varying, table = pl.read_parquet(folder / "varying.parquet"), pl.read_csv(folder / "varying.csv")
    assert_frame_equal(
        tc.cutoffs(varying)["egfr_from", "sex_is", "c_L", "c_H"], table["egfr_from", "sex_is", "c_L", "c_H"]
    )
    assert tc.classify(varying, "ptau217", cutoffs=table)["zone"].equals(varying["zone"])


def test_format_2_with_a_confidence():
    zones = pl.read_parquet(ROOT / "tests" / "stored" / "format_2" / "borrowed_zones.parquet")
    roles = json.loads(zones["twocutoff"][0]) | {"borrow": False}
    roles["options"]["confidence"] = 0.9
    confident = zones.with_columns(twocutoff=pl.lit(json.dumps(roles)))
    assert_frame_equal(tc.evaluate(confident).drop("method"), tc.evaluate(zones).drop("method"))


def test_format_3_frames_cutoffs_and_a_baseline():
    folder = FOLDER.with_name("format_3")
    zones, expected = pl.read_parquet(folder / "zones.parquet"), pl.read_csv(folder / "performance.csv")
    assert_frame_equal(tc.evaluate(zones).select("c_L", "n", "npv"), expected.select("c_L", "n", "npv"))
    again = tc.classify(zones, ["ptau217", "ab_ratio"], cutoffs=pl.read_csv(folder / "cutoffs.csv"))
    assert again["zone"].equals(zones["zone"])
    bias = tc.monitor(again, pl.read_csv(folder / "baseline.csv")).filter(metric="bias")
    assert (bias["lower"] < 0).sum() == (bias["upper"] > 0).sum() == 4
    with pytest.raises(tc.DataError, match="'w'"):
        tc.evaluate(zones.with_columns(pl.col("w") * 2))


def test_a_rule_folder(tmp_path):
    folder = FOLDER.with_name("format_3")
    rows = pl.read_parquet(folder / "zones.parquet").filter(biomarker="ptau217").select("site", ptau217="value")
    rows.write_csv(delivery := tmp_path / "delivery.csv")
    assert main(["classify", str(delivery), "--rule", str(folder / "rule"), "--out", f"{tmp_path}/zones.parquet"]) == 0
    expected = tc.classify(rows, "ptau217", cutoffs=pl.read_csv(folder / "rule" / "cutoffs.csv"))
    assert pl.read_parquet(tmp_path / "zones.parquet")["zone"].equals(expected["zone"])
