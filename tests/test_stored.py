"""Files in each stored format still open whole. Never rewrite those in tests/stored; add a folder for a new format."""

import gzip
import json

import duckdb
import polars as pl
import pytest
from polars.testing import assert_frame_equal
from support import ROOT

import twocutoff_polars as tc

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
    expected = tc.evaluate(stored).cast({"split": pl.String})
    assert_frame_equal(performance.select(expected.columns), expected, check_row_order=False)
    assert zones["zone"].to_list() == stored["zone"].to_list()
    assert tc.cross_validate(stored, folds=2)["zone"].null_count() == stored["zone"].null_count()


def test_newer_or_damaged_roles_are_refused(stored):
    roles = json.loads(stored["twocutoff"][0])
    for text, message in ((json.dumps({**roles, "format": 2}), "Upgrade"), (stored["twocutoff"][0][:40], "damaged")):
        with pytest.raises(tc.FormatError, match=message):
            tc.evaluate(stored.with_columns(twocutoff=pl.lit(text)))
