"""Identifiers stay home."""

import datetime
import pickle
import warnings

import duckdb
import polars as pl
import pytest

import twocutoff_polars as tc

ROW = pl.int_range(pl.len())
PRIVATE = {
    "record": (pl.format("MRN{}", ROW + 1000), "MRN1"),
    "who": (
        pl.format(
            "Ada {}-Smith", (ROW // 3).map_elements(lambda n: "".join(chr(97 + int(d)) for d in str(n)), pl.String)
        ),
        "Smith",
    ),
    "born": (pl.lit(datetime.date(1951, 1, 1)) + pl.duration(days=ROW % 7), "1951"),
    "seen": (pl.format("1{}/03/1951", ROW % 7), "1951"),
    "patient_id": (ROW // 6 + 731000, "7310"),
}


@pytest.mark.parametrize("name", PRIVATE)
@pytest.mark.parametrize("role", ["biomarker", "outcome", "confounders", "by", "biomarker_name", "risk"])
def test_no_error_warning_or_report_prints_a_private_column(registry, name, role, tmp_path):
    column, secret = PRIVATE[name]
    if (name, role) == ("patient_id", "biomarker"):
        pytest.skip("any numbers make a marker")
    rows, told = registry.head(240).with_columns(column.alias(name)), []
    roles = {"biomarker": "ptau217", "outcome": "amyloid", role: name}
    with warnings.catch_warnings(record=True, action="always") as caught:
        try:
            zones = (
                tc.cutoffs_empirical(tc.adjust(rows, **roles))
                if role == "confounders"
                else tc.cutoffs_empirical(rows, **roles)
            )
            tc.report(zones, tmp_path / "report.html")
            lines = (tmp_path / "report.html").read_text(encoding="utf-8").splitlines()
            told += [line for line in lines if "base64" not in line]
            told += [axes.get_title() + axes.get_ylabel() for axes in tc.plot(zones).axes]
        except tc.TwoCutoffError as error:
            told.append(str(error))
    assert told
    assert not [text for text in (*told, *(str(warning.message) for warning in caught)) if secret in text]


@pytest.mark.parametrize("name", PRIVATE)
@pytest.mark.parametrize("option", ["cohort", "subgroups"])
def test_the_report_refuses_to_describe_a_private_column(registry, name, option, tmp_path):
    column, secret = PRIVATE[name]
    zones = tc.cutoffs_empirical(registry.head(240).with_columns(column.alias(name)), "ptau217", "amyloid")
    with pytest.raises(tc.TwoCutoffError, match=r"identifier|date") as refusal:
        tc.report(zones, tmp_path / "report.html", **{option: name})
    assert secret not in str(refusal.value)


def test_names_with_three_visits_each_are_no_confounder(registry):
    with pytest.raises(tc.DataError, match="looks like an identifier"):
        tc.adjust(registry.head(300).with_columns(who=PRIVATE["who"][0]), "ptau217", "amyloid", ["who"])


def test_forty_sites_keep_their_names():
    rows = tc.datasets.registry(40, 12).rename({"site": "site_id"})
    with pytest.warns(tc.TwoCutoffWarning, match="site_id='S0"):
        tc.cutoffs_empirical(rows, "ptau217", "amyloid", by="site_id")


def test_the_mirror_numbers_its_subjects_unless_they_are_kept(registry):
    rows = registry.with_columns(record=pl.format("MRN{}", pl.col("id") % 700))
    zones = tc.cutoffs_empirical(rows, "ptau217", "amyloid", subject="record")
    tc.to_duckdb(zones, connection := duckdb.connect(), zones.reverse(), keep="id")
    stored = connection.sql("FROM tc_subjects").pl()
    assert "MRN" not in stored.write_csv()
    assert stored.select(pl.col("id") % 700, "subject").n_unique() == stored["subject"].n_unique() == 700
    tc.to_duckdb(zones, connection, keep="record")
    assert connection.sql("SELECT count(*) FROM tc_subjects WHERE subject = record").fetchall() == [(1500,)]


def test_a_pickled_model_holds_no_rows(registry):
    model = tc.fit(registry.with_columns(record=pl.format("MRN{}", "id")), "ptau217", "amyloid", subject="record")
    assert b"MRN" not in pickle.dumps(model)
    with pytest.raises(tc.TwoCutoffError, match="no patient rows"):
        _ = pickle.loads(pickle.dumps(model)).data
