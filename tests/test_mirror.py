import json
import subprocess
import sys

import duckdb
import polars as pl
import pytest
from polars.testing import assert_frame_equal
from support import ROOT, adjust, python

import twocutoff_polars as tc
from twocutoff_polars._outputs.mirror import write as mirror

VIEWS = [
    "runs",
    "cutoffs",
    "performance",
    "confusion",
    "decision_curve",
    "intervals",
    "comparison",
    "subjects",
    "gray_zone",
    "zone_counts",
    "monitor",
]


def query(path, sql):
    with duckdb.connect(path) as connection:
        return connection.sql(sql).pl()


def contents(path):
    return [query(path, f"FROM tc_{view} ORDER BY ALL") for view in VIEWS]


@pytest.fixture(scope="module")
def frames(registry):
    adjusted = adjust(registry, ["ptau217", "ab_ratio"], validate=True, subject="id")
    return {
        "percentile": tc.cutoffs_percentile(adjusted),
        "sensspec": tc.cutoffs_sensspec(adjusted),
        "empirical": tc.cutoffs_empirical(adjusted),
    }


@pytest.fixture(scope="module")
def path(frames, tmp_path_factory):
    first, *others = frames.values()
    first.lazy().twocutoff.to_duckdb(
        path := tmp_path_factory.mktemp("mirror") / "twocutoff.duckdb", *others, keep="age"
    )
    return path


@pytest.mark.parametrize(
    ("view", "summary", "method"),
    [
        ("cutoffs", tc.cutoffs, "sensspec"),
        ("performance", tc.evaluate, "percentile"),
        ("confusion", tc.confusion, "empirical"),
        ("decision_curve", tc.dca, "percentile"),
        (
            "intervals",
            lambda f: tc.intervals(f).filter(pl.col("split").eq("train") | ~pl.col("metric").str.starts_with("c_")),
            "empirical",
        ),
    ],
)
def test_views_equal_the_polars_results(path, frames, view, summary, method):
    expected = summary(frames[method]).cast({pl.Enum: pl.String})
    found = query(path, f"SELECT *, group_label AS site FROM tc_{view} WHERE method = '{method}'")
    assert_frame_equal(found.select(expected.columns), expected, check_row_order=False, check_exact=True)


def test_rows(path, frames):
    found = query(path, "FROM tc_subjects WHERE method = 'sensspec' ORDER BY row_index, biomarker DESC")
    shared = ["biomarker", "value", "split", "direction", "p_disease", "adjusted_risk", "c_L", "c_H", "zone", "age"]
    assert_frame_equal(
        found.select(shared), frames["sensspec"].select(shared).cast({pl.Enum: pl.String}), check_exact=True
    )
    assert found["outcome"].to_list() == frames["sensspec"]["amyloid"].to_list()
    assert not {"sex", "egfr", "gfap"} & set(found.columns)
    rule = "tc_zone(value, c_L, c_H, direction := direction, closed := closed)"
    assert query(path, f"FROM tc_subjects WHERE zone IS DISTINCT FROM {rule}").is_empty()
    assert query(path, "FROM tc_gray_zone").height == sum((f["zone"] == "Indeterminate").sum() for f in frames.values())


def test_the_methods_side_by_side(path, frames):
    found = query(path, "FROM tc_comparison ORDER BY biomarker, group_label, split DESC")
    for method, frame in frames.items():
        assert found[f"{method}_npv"].to_list() == tc.evaluate(frame)["npv"].to_list()
    assert json.loads(query(path, "FROM tc_runs")["options"].item())["sensspec"]["options"]["sens_target"] == 0.8
    assert query(path, "FROM tc_decision_curve")["method"].unique().to_list() == ["percentile"]  # one model, one curve


def test_a_process_with_only_duckdb_reads_every_view(path):
    code = f"""
import sys
sys.modules.update(dict.fromkeys(["twocutoff_polars", "polars", "pyarrow", "pandas", "numpy"]))
import duckdb
connection = duckdb.connect(sys.argv[1], read_only=True)
print([len(connection.execute(f"FROM tc_{{view}}").fetchall()) for view in {VIEWS}])
print(connection.execute("SELECT tc_zone(0.5, 0.1, 0.2)").fetchone()[0])"""
    assert python(code, path).splitlines() == [str([table.height for table in contents(path)]), "Positive"]


def test_an_attached_mirror_works(path):
    with duckdb.connect() as connection:
        connection.execute(f"ATTACH '{path}' AS m (READ_ONLY)")
        assert connection.execute("SELECT count(*), m.tc_zone(1, 2, 3) FROM m.tc_subjects").fetchall() == [
            (9000, "Negative")
        ]


@pytest.mark.parametrize(
    "example",  # those that need dates and repeat visits are in test_mirror_comments.py
    sorted(file for file in (ROOT / "sql" / "examples").glob("*.sql") if not file.match("zone*")),
    ids=lambda file: file.stem,
)
def test_example_queries(path, example):
    assert query(path, example.read_text()).height > 0


def test_a_run_is_replaced_and_the_others_stay(zones, tmp_path):
    path = tmp_path / "a.duckdb"
    tc.to_duckdb(zones, path, run="a", keep=["id", "sex"])
    tc.to_duckdb(zones.head(600), path, run="b", keep="age")
    tc.to_duckdb(zones.head(10), path, run="a")
    assert query(path, "SELECT run, count(*), count(age) FROM tc_subjects GROUP BY 1 ORDER BY 1").rows() == [
        ("a", 10, 0),
        ("b", 600, 600),
    ]
    assert query(path, "SELECT run, group_label FROM tc_cutoffs ORDER BY ALL").rows() == [
        ("a", "S1"),
        ("b", "S1"),
        ("b", "S2"),
    ]
    assert "sex" not in query(path, "FROM tc_subjects").columns


@pytest.mark.slow
@pytest.mark.parametrize("how", ["raise RuntimeError", "os._exit(9)"])
def test_a_failed_or_killed_write_leaves_the_earlier_run_whole(zones, tmp_path, how):
    tc.to_duckdb(zones, path := tmp_path / "a.duckdb")
    before = contents(path)
    code = f"""
import os, sys, twocutoff_polars as tc
from twocutoff_polars._outputs.mirror import write as mirror
define = mirror.define_views
def die(connection):
    define(connection)
    print("written", flush=True)
    {how}
mirror.define_views = die
tc.cutoffs_empirical(tc.datasets.registry(2, 100_000), "gfap", "amyloid").twocutoff.to_duckdb(sys.argv[1])"""
    done = subprocess.run([sys.executable, "-c", code, path], capture_output=True, text=True)
    assert done.returncode
    assert done.stdout == "written\n"
    for now, then in zip(contents(path), before, strict=True):
        assert_frame_equal(now, then)


def test_a_connection_stays_open_and_usable_after_a_failure(zones, monkeypatch):
    with duckdb.connect() as connection:
        tc.to_duckdb(zones, connection)
        monkeypatch.setattr(mirror, "define_views", lambda connection: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            tc.to_duckdb(zones.head(5), connection)
        assert connection.execute("SELECT count(*) FROM tc_subjects").fetchall() == [(1500,)]


def test_users_text_stays_text(registry, tmp_path):
    text = "O'Hara\"; DROP TABLE tc_stored_runs; -- $rows ?"
    data = registry.with_columns(pl.lit(7).alias(text), Zone=pl.lit("mine"), run=1, site=pl.col("site") + text)
    zones = tc.cutoffs_empirical(data, "ptau217", "amyloid", by=["site", text, "run"])
    tc.to_duckdb(zones, path := tmp_path / "it's.duckdb", run=text, keep=[text, "Zone"])
    row = query(path, "FROM tc_subjects ORDER BY row_index").row(0, named=True)
    assert (row["run"], row[text], row["Zone_kept"], row["group_label"]) == (text, 7, "mine", f"S1{text} / 7 / 1")
    assert json.loads(row["group_keys"]) == {"site": f"S1{text}", text: 7, "run": 1}


def test_a_frame_without_an_outcome_or_keys(registry, tmp_path):
    tc.to_duckdb(tc.classify(registry, "gfap", 90, 150, closed="right"), path := tmp_path / "a.duckdb")
    assert query(path, "SELECT group_label, c_L FROM tc_cutoffs").rows() == [("all", 90)]
    assert query(path, "SELECT DISTINCT closed FROM tc_subjects").item() == "right"
    assert query(path, "FROM tc_comparison").is_empty()


def test_a_newer_mirror_is_left_alone(zones, tmp_path):
    with duckdb.connect(path := tmp_path / "a.duckdb") as connection:
        connection.execute("CREATE TABLE tc_format AS SELECT 99 AS version")
    with pytest.raises(tc.FormatError, match="format 99"):
        tc.to_duckdb(zones, path)
    assert query(path, "SHOW TABLES")["name"].to_list() == ["tc_format"]


@pytest.mark.parametrize("name", ["auc", "calibration", "verdict"])
def test_the_papers_summaries(adjusted, name):
    zones = tc.cutoffs_empirical(adjusted)
    tc.to_duckdb(zones, connection := duckdb.connect())
    expected = getattr(tc, name)(zones)
    assert_frame_equal(connection.sql(f"SELECT *, group_label AS site FROM tc_{name}").pl()[expected.columns], expected)
