"""Identifiers stay home."""

import datetime
import gzip
import pickle
import subprocess
import sys
import warnings

import duckdb
import numpy as np
import polars as pl
import pytest
from matplotlib.text import Text
from support import ROOT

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


@pytest.mark.slow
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


@pytest.fixture
def told(tmp_path, monkeypatch):
    """All the text of a report, that of its figures included."""
    drawn = []
    texts = lambda figure: drawn.extend(text.get_text() for text in figure.findobj(Text)) or b"png"  # noqa: E731
    monkeypatch.setattr("twocutoff_polars._outputs.report.page.png", texts)

    def text_of(frame, **options):
        drawn.clear()
        tc.report(frame, tmp_path / "report.html", **options)
        return (tmp_path / "report.html").read_text(encoding="utf-8") + " ".join(drawn)

    return text_of


def with_rare_level(registry, people, visits=1):
    """`rare` and `clinic` have the level "Amish", which sorts first, in so many people."""
    rows = registry.drop_nulls(["amyloid", "ptau217"]).head(900)
    rare = people * visits > ROW
    return rows.with_columns(
        rare=pl.when(rare).then(pl.lit("Amish")).otherwise("sex"),
        clinic=pl.when(rare).then(pl.lit("Amish")).otherwise("site"),
        who=pl.when(rare).then(-1 - ROW // visits).otherwise("id"),
    )


def derive(rows, **options):
    return tc.cutoffs_empirical(rows, "ptau217", "amyloid", subject="who", **options)


LEVELS = {
    "subgroup": lambda rows: (derive(rows), {"subgroups": "rare", "cohort": "rare"}),
    "site": lambda rows: (derive(rows, by="clinic"), {"subgroups": "sex"}),
    "late key": lambda rows: (derive(rows), {"by": "clinic"}),
    "borrowed": lambda rows: (derive(rows, by="clinic", borrow=True), {}),
    "left out": lambda rows: (tc.cross_validate(derive(rows), leave_out="clinic"), {}),
    "left out, then pooled": lambda rows: (tc.cross_validate(derive(rows), leave_out="clinic"), {"by": []}),
    "band": lambda rows: (derive(rows, vary_with="rare"), {}),
    "frozen band": lambda rows: (
        tc.classify(
            rows, "ptau217", cutoffs=tc.cutoffs(derive(rows, vary_with="rare")), outcome="amyloid", subject="who"
        ),
        {},
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", LEVELS)
@pytest.mark.parametrize(("people", "visits"), [(4, 3), (5, 1)])
def test_the_report_names_a_level_only_from_five_people(registry, told, kind, people, visits):
    zones, options = LEVELS[kind](with_rare_level(registry, people, visits))
    text = told(zones, **options)
    assert ("Amish" in text) == (people == 5)
    assert people == 5 or "not shown" in text
    assert ("How much each site borrowed" in text) == (kind == "borrowed")


def test_a_rare_number_gets_no_band(registry, told):
    zones = derive(
        with_rare_level(registry, 0).with_columns(dose=pl.when(ROW < 2).then(77).otherwise(ROW % 2)), vary_with="dose"
    )
    assert 77.0 in tc.cutoffs(zones)["dose_from"]
    assert "dose from 77" not in told(zones)


def test_few_diagnoses_hide_a_sites_performance_and_not_its_cutoffs(registry, told):
    rows = registry.with_columns(pl.when((pl.col("site") != "S1") | (ROW < 3)).then("amyloid"))
    text = told(tc.classify(rows, "ptau217", 0.2, 0.4, outcome="amyloid", by="site"))
    verdict, rest = text.split('<section class="details">')
    described, performance = rest.split("How people were classified")
    assert ["S1" in part for part in (verdict, described, performance)] == [False, True, False]


@pytest.mark.parametrize("verification", ["ignore", "correct"])
def test_the_levels_that_are_shown_keep_their_figures(registry, told, verification):
    rows = registry.with_columns(rare=pl.when(ROW < 2).then(pl.lit("Amish")).otherwise("sex"))
    zones = tc.cutoffs_empirical(rows, "ptau217", "amyloid", verification=verification)
    text, found = told(zones, subgroups="rare"), tc.intervals(zones, by="rare").filter(rare="M")
    for metric in ("rule_out_sensitivity", "rule_in_specificity", "pct_indeterminate"):
        assert tc.tabulate(found.filter(metric=metric))["estimate"].item() in text


def test_a_report_with_nothing_left_to_compare_or_to_show(registry, told):
    rows = with_rare_level(registry.with_columns(sex=pl.lit("F")), 2)
    assert "Amish" not in told(derive(rows), subgroups="rare")
    with pytest.raises(tc.DataError, match="fewer than 5 people"):
        told(derive(rows).head(4))


@pytest.fixture
def visits(registry):
    rng = np.random.default_rng(1)
    rows = registry.head(100).with_columns(mrn=pl.Series([rng.bytes(5).hex() for _ in range(100)]))
    return tc.cutoffs_empirical(rows, "ptau217", "amyloid", subject="mrn")


def identifiers_in(folder, zones):
    stored = b"".join(file.read_bytes() for file in folder.rglob("*") if file.is_file())
    return sum(mrn[:8].encode() in stored for mrn in zones["mrn"])


OWN = """
    CREATE SCHEMA mine; CREATE SEQUENCE serial; CREATE TYPE mood AS ENUM ('calm');
    CREATE TABLE mine.notes (id INTEGER PRIMARY KEY DEFAULT nextval('serial'), mood mood);
    INSERT INTO mine.notes (mood) VALUES ('calm'); COMMENT ON TABLE mine.notes IS 'kept';
    CREATE VIEW seen AS FROM a.mine.notes; CREATE MACRO twice(x) AS 2 * x"""


@pytest.mark.filterwarnings("error:The run")
def test_replacing_a_run_wipes_it_and_keeps_all_else(visits, tmp_path):
    tc.to_duckdb(visits, path := tmp_path / "a.duckdb", keep="mrn")
    tc.to_duckdb(visits, path, run="other", keep="age")
    with duckdb.connect(path) as connection:
        connection.execute(OWN)
    path.chmod(0o640)
    (link := tmp_path / "link.duckdb").symlink_to(path)
    assert identifiers_in(tmp_path, visits) == 100
    tc.to_duckdb(visits, link)
    assert identifiers_in(tmp_path, visits) == 0
    assert (path.stat().st_mode & 0o777, link.is_symlink(), len(list(tmp_path.iterdir()))) == (0o640, True, 2)
    with duckdb.connect(path) as connection:
        connection.execute("INSERT INTO mine.notes (mood) VALUES ('calm')")
        for query, expected in {
            "SELECT sum(twice(id)) FROM seen": 6,
            "SELECT comment FROM duckdb_tables() WHERE table_name = 'notes'": "kept",
            "SELECT count(age) FROM tc_subjects": 100,
            "SELECT tags['storage_version'] FROM duckdb_databases() WHERE database_name = 'a'": "v1.0.0+",
        }.items():
            assert connection.execute(query).fetchall() == [(expected,)]


@pytest.mark.slow
@pytest.mark.parametrize("through", ["connection", "path"])
def test_an_open_connection_gets_advice_that_works(visits, tmp_path, through):
    with duckdb.connect(path := tmp_path / "a.duckdb") as connection:
        tc.to_duckdb(visits, connection, keep="mrn")
        with pytest.warns(tc.TwoCutoffWarning, match="close every connection") as caught:
            tc.to_duckdb(visits, connection if through == "connection" else path)
        assert caught[0].filename == __file__
        with pytest.warns(tc.TwoCutoffWarning, match="close every connection"):  # a retry that came too soon
            tc.to_duckdb(visits, path)
        connection.execute("CREATE TABLE later AS SELECT 1")
    tc.to_duckdb(visits, path)
    assert identifiers_in(tmp_path, visits) == 0
    with duckdb.connect(path) as connection:
        assert connection.execute("FROM later").fetchall() == [(1,)]


@pytest.mark.slow
def test_a_kill_during_the_wipe_loses_nothing_and_the_next_write_finishes_it(visits, tmp_path):
    (folder := tmp_path / "mirror").mkdir()
    visits.write_parquet(tmp_path / "zones.parquet")
    tc.to_duckdb(visits, path := folder / "a.duckdb", keep="mrn")
    code = """
import os, sys, polars as pl, twocutoff_polars as tc
os.fsync = lambda file: os._exit(9)
tc.to_duckdb(pl.read_parquet(sys.argv[1]).head(50), sys.argv[2])"""
    assert subprocess.run([sys.executable, "-c", code, tmp_path / "zones.parquet", path]).returncode == 9
    with duckdb.connect(path) as connection:
        assert connection.execute("SELECT count(*) FROM tc_subjects").fetchall() == [(50,)]
    tc.to_duckdb(visits, path)
    assert identifiers_in(folder, visits) == 0


@pytest.mark.filterwarnings("error:The run")
@pytest.mark.parametrize("stored", [None, "format_1", "format_2"])
@pytest.mark.slow
def test_no_subject_number_is_given_twice(visits, tmp_path, stored):
    path, given = tmp_path / "a.duckdb", set()
    if stored:
        path.write_bytes(gzip.decompress((ROOT / "tests" / "stored" / stored / "mirror.duckdb.gz").read_bytes()))
    tc.to_duckdb(visits, path, run="kept", subject="id", keep="id")
    for run in ("kept", "default", "second", "second", "default"):
        if run != "kept":
            tc.to_duckdb(visits, path, run=run)
        with duckdb.connect(path) as connection:
            own = set(connection.execute("SELECT subject FROM tc_subjects WHERE run = ?", [run]).fetchall())
        assert (len(own), own & given) == (100, set())
        given |= own
