import json
import pickle
import zipfile

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal
from support import CONFOUNDERS

import twocutoff_polars as tc

SCORES = ["p_disease", "adjusted_risk"]


def fit(data, marker="ptau217", **options):
    return tc.fit(data, marker, "amyloid", CONFOUNDERS, by="site", xgb_params={"eta": 0.02}, **options)


@pytest.fixture(scope="module")
def model(registry):
    model = fit(registry, ["ptau217", "ab_ratio"])
    assert model.summary()["rounds"].max() > 0
    return model


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["robust", "original"])
def test_predictions_equal_the_fits_own_for_rows_it_did_not_train_on(registry, recipe, tmp_path):
    model = fit(registry.lazy(), ["ptau217", "ab_ratio"], recipe=recipe)
    model.save(tmp_path / "model.zip")
    new, expected = (
        registry.filter(pl.col("amyloid").is_null()).drop("amyloid"),
        model.data.filter(pl.col("amyloid").is_null()),
    )
    for same in (model, tc.load(tmp_path / "model.zip"), pickle.loads(pickle.dumps(model))):
        assert_frame_equal(same.predict(new).select(SCORES), expected.select(SCORES), abs_tol=1e-7)
        assert_frame_equal(same.summary(), model.summary())
    assert_frame_equal(model.predict(new.lazy()).collect(), model.predict(new))


def test_data_is_what_adjust_returns(registry, adjusted):
    assert_frame_equal(tc.fit(registry, "ptau217", "amyloid", CONFOUNDERS, by="site").data, adjusted)


def test_the_summary_is_on_the_markers_own_scale(model):
    falling = model.summary().filter(biomarker="ab_ratio")
    assert (falling["mean_1"] > 0).all()
    assert (falling["mean_1"] < falling["mean_2"]).all()


def test_an_unseen_group_or_category_warns(registry, model):
    new = registry.head(3).with_columns(
        site=pl.Series(["S1", "S1", "S9"]), sex=pl.Series(["X", None, "F"]), age=70, egfr=60, ptau217=0.3
    )
    with pytest.warns(tc.TwoCutoffWarning, match="(?s)unseen_group at .*S9.*unseen_level"):
        risk = model.predict(new).filter(biomarker="ptau217")["adjusted_risk"]
    assert risk[0] == risk[1]
    assert risk[2] is None
    with pytest.raises(tc.OptionError, match="'egfr'"):
        model.predict(new.drop("egfr"))


def test_personal_cutoffs_are_where_risk_passes_the_thresholds(model):
    profiles = pl.DataFrame({"age": [82, 60], "sex": "F", "egfr": [40, 95]})
    found = model.cutoffs_for(profiles, low_thresh=0.1, high_thresh=0.6)
    assert found.height == 12
    assert_frame_equal(model.cutoffs_for(profiles.lazy(), low_thresh=0.1, high_thresh=0.6).collect(), found)
    for row in found.filter(flags="").iter_rows(named=True):
        values = [np.nextafter(row["c_L"], -1), row["c_L"], row["c_H"], np.nextafter(row["c_H"], 9)]
        rows = pl.DataFrame({"ptau217": values, "ab_ratio": values, **{k: row[k] for k in ("site", *CONFOUNDERS)}})
        risk = model.predict(rows).filter(biomarker=row["biomarker"])["adjusted_risk"].to_list()
        below, at_low, at_high, above = risk if row["direction"] == "higher" else risk[::-1]
        assert below < 0.1 <= at_low <= at_high < 0.6 <= above


def test_a_threshold_that_risk_never_passes(model):
    found = model.cutoffs_for(pl.DataFrame({"age": [70], "sex": "F", "egfr": 80, "site": "S1"}), low_thresh=1e-9)
    assert found["flags"].to_list() == ["unreachable"] * 2
    assert (found["c_H"][0], found["c_L"][1]) == (np.inf, -np.inf)


def test_the_file_holds_no_pickle_and_no_patient_rows(tmp_path):
    data = tc.datasets.registry(1, 5000).with_columns(
        pl.col("ptau217") + pl.col("id") * 1e-9, who=pl.format("PATIENT{}", "id")
    )
    fit(data, subject="who").save(tmp_path / "model.zip")
    with zipfile.ZipFile(tmp_path / "model.zip") as archive:
        assert {name.rsplit(".")[-1] for name in archive.namelist()} <= {"json", "parquet", "ubj"}
        assert not any(b"PATIENT" in archive.read(name) for name in archive.namelist())
        text = archive.read("model.json").decode()
    assert sum(repr(value) in text for value in data["ptau217"]) <= 25  # the quantiles of the normal-score scale
    with pytest.raises(tc.TwoCutoffError, match="no patient rows"):
        _ = tc.load(tmp_path / "model.zip").data


def test_a_damaged_file_is_a_clear_error_or_harmless(registry, model, tmp_path):
    model.save(path := tmp_path / "model.zip")
    whole, expected, refused = path.read_bytes(), model.predict(registry.head(20)), 0
    flips = [whole[:at] + bytes([whole[at] ^ 0x55]) + whole[at + 1 :] for at in range(0, len(whole), len(whole) // 150)]
    for content in (b"", b"a,b\n1,2\n", whole[: len(whole) // 2], pickle.dumps({}), *flips):
        path.write_bytes(content)
        try:
            assert tc.load(path).predict(registry.head(20)).equals(expected)
        except tc.FormatError:
            refused += 1
    assert refused > 140


def test_a_newer_file_is_refused(tmp_path):
    with zipfile.ZipFile(tmp_path / "model.zip", "w") as archive:
        archive.writestr("model.json", json.dumps({"format": 99}))
    with pytest.raises(tc.FormatError, match=r"format 99.*Upgrade"):
        tc.load(tmp_path / "model.zip")


def test_a_failed_save_leaves_the_earlier_file(model, tmp_path, monkeypatch):
    model.save(path := tmp_path / "model.zip")
    before = path.read_bytes()
    monkeypatch.setattr(zipfile.ZipFile, "writestr", lambda *arguments: (_ for _ in ()).throw(OSError("disk full")))
    with pytest.raises(OSError, match="disk full"):
        model.save(path)
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [before]


def test_a_risk_does_not_depend_on_how_other_rows_spell_a_category(registry):
    data = registry.with_columns(carrier=pl.col("apoe4").replace_strict({0: "FALSE", 1: "TRUE", 2: "both"}))
    model, new = (
        tc.fit(data, "ptau217", "amyloid", "carrier"),
        pl.DataFrame({"ptau217": 0.3, "carrier": ["true", "TRUE"]}),
    )
    assert model.predict(new)["adjusted_risk"].n_unique() == 1
