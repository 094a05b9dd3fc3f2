"""Nothing of the user's is lost: their databases, their folders and their permissions."""

import datetime
import decimal
import gzip
import multiprocessing
import os
import stat
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import duckdb
import polars as pl
import pytest
import xgboost
from support import OLD_DUCKDB, ROOT, needs_old_duckdb, python

import twocutoff_polars as tc

NOON = datetime.datetime(2020, 1, 2, 12, 0, 0, 5)
EVERY_TYPE = {
    **{str(t): pl.Series([100]).cast(t) for t in (pl.Int8, pl.UInt64, pl.Int128, pl.UInt128, pl.Float16, pl.Float32)},
    "decimal": pl.Series([decimal.Decimal("1.25")]),
    "flag": pl.Series([True]),
    "bytes": pl.Series([b"\xff"]),
    "category": pl.Series(["a"], dtype=pl.Categorical),
    "enum": pl.Series(["a"], dtype=pl.Enum(["a"])),
    "date": pl.Series([NOON.date()]),
    "time": pl.Series([NOON.time()]),
    **{f"naive {unit}": pl.Series([NOON]).dt.cast_time_unit(unit) for unit in ("ms", "us", "ns")},
    **{f"zoned {unit}": pl.Series([NOON]).cast(pl.Datetime(unit, "UTC")) for unit in ("ms", "us", "ns")},
    "nanosecond": pl.Series([1]).cast(pl.Datetime("ns", "UTC")),
    **{f"span {unit}": pl.Series([1]).cast(pl.Duration(unit)) for unit in ("ms", "ns")},
    "list": pl.Series([[1, 2]]),
    "array": pl.Series([[1, 2]], dtype=pl.Array(pl.Int64, 2)),
    "struct": pl.Series([{"a": 1}]),
    "times": pl.Series([{"a": [NOON.time()]}]),
    "map": pl.Series([{"a": 1}], dtype=pl.Map(pl.String, pl.Int64)),
    "null": pl.Series([None]),
    "object": pl.Series([Path("a")], dtype=pl.Object),
}


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def rows_of(connection, sql):
    return connection.execute(sql).fetchall()


def test_the_callers_transaction_stays_whole(zones):
    connection = duckdb.connect()
    connection.execute("CREATE TABLE mine (a INTEGER); BEGIN; INSERT INTO mine VALUES (1)")
    with pytest.raises(tc.OptionError, match="inside a transaction"):
        tc.to_duckdb(zones, connection)
    connection.commit()
    assert rows_of(connection, "FROM mine") == [(1,)]


@pytest.mark.parametrize(
    ("mirror_first", "create", "read"),
    [
        (False, "VIEW TC_Cutoffs AS SELECT 42", "FROM tc_cutoffs"),
        (False, "TEMP TABLE tc_subjects AS SELECT 42", "FROM tc_subjects"),
        (False, "TABLE tc_format AS SELECT 42 AS mine", "FROM tc_format"),
        (False, "TABLE tc_stored_rows_1 AS SELECT 42", "FROM tc_stored_rows_1"),
        (False, "MACRO tc_zone() AS 42", "SELECT tc_zone()"),
        (True, "VIEW tc_gray_zone AS SELECT 42", "FROM tc_gray_zone"),
    ],
)
def test_the_users_own_objects_are_not_replaced(zones, mirror_first, create, read):
    connection = duckdb.connect()
    if mirror_first:
        tc.to_duckdb(zones, connection)
    connection.execute(f"CREATE OR REPLACE {create}")
    with pytest.raises(tc.TwoCutoffError):
        tc.to_duckdb(zones, connection)
    assert rows_of(connection, read) == [(42,)]


def test_a_run_that_is_not_stored_is_an_error(registry, zones):
    registry.write_parquet("a.parquet")
    registry.write_csv("a.csv")
    Path("notes.duckdb").write_text("mine")
    tc.to_duckdb(zones, "locked.duckdb")
    for target in ("a.parquet", "a.csv", "notes.duckdb", ":memory:", duckdb.connect("locked.duckdb", read_only=True)):
        with pytest.raises(tc.TwoCutoffError):
            tc.to_duckdb(zones, target)
    assert Path("notes.duckdb").read_text() == "mine"


def test_a_failed_first_write_blocks_no_retry(zones):
    Path("a.duckdb").touch()
    with pytest.raises(tc.DataError):
        tc.to_duckdb(tc.classify(zones, "gfap", 1, 2, subject="egfr"), "b.duckdb")
    for path in ("a.duckdb", "b.duckdb"):
        tc.to_duckdb(zones, path)
        assert rows_of(duckdb.connect(path), "SELECT count(*) FROM tc_subjects") == [(1500,)]


def test_a_second_writer_stores_its_run_or_gets_our_error(zones):
    def write(run):
        try:
            tc.to_duckdb(zones, "a.duckdb", run=run)
        except tc.TwoCutoffError:
            return None
        return run, 1500

    with ThreadPoolExecutor(3) as writers:
        stored = sorted(filter(None, writers.map(write, "abc")))
    assert rows_of(duckdb.connect("a.duckdb"), "SELECT run, count(*) FROM tc_subjects GROUP BY 1 ORDER BY 1") == stored


def test_kept_columns_keep_their_values_across_runs_and_frames(zones):
    values, connection = [2**53 + 1, 0.5, NOON.date(), "007"], duckdb.connect()
    frames = [zones.head(1).with_columns(visit=pl.Series([value])) for value in values]
    tc.to_duckdb(frames[0], connection, *frames[1:], run="together", keep="visit")
    for number, frame in enumerate(frames):
        tc.to_duckdb(frame.rename({"visit": "Visit"}), connection, run=f"apart {number}", keep="Visit")
    assert rows_of(connection, "SELECT visit FROM tc_subjects ORDER BY run, method") == [(str(v),) for v in values * 2]


def test_each_models_decision_curve_is_stored(registry):
    models = [tc.fit(registry, "ptau217", "amyloid", confounders) for confounders in (["age"], ["age", "egfr"])]
    first, second = (tc.cutoffs_empirical(model.predict(registry)) for model in models)
    tc.to_duckdb(first, connection := duckdb.connect(), second, tc.cutoffs_percentile(second))
    assert rows_of(connection, "SELECT DISTINCT method FROM tc_decision_curve ORDER BY 1") == [
        ("empirical",),
        ("empirical_2",),
    ]


@needs_old_duckdb
def test_kept_columns_of_every_type_open_in_duckdb_1_1(zones):
    released = ROOT / "tests" / "stored" / "format_1" / "mirror.duckdb.gz"
    Path("old.duckdb").write_bytes(gzip.decompress(released.read_bytes()))
    code = """
import sys, duckdb
connection = duckdb.connect(sys.argv[1], read_only=True)
for (view,) in connection.sql("SELECT view_name FROM duckdb_views() WHERE NOT internal").fetchall():
    connection.sql(f"SELECT COLUMNS(*)::VARCHAR FROM {view}").fetchall()
row = connection.sql("SELECT Int128, time, nanosecond, list[2] FROM tc_subjects WHERE run = 'all'").fetchone()
print(duckdb.__version__[:3], *row)"""
    for path in ("new.duckdb", "old.duckdb"):
        tc.to_duckdb(zones.head(1).with_columns(**EVERY_TYPE), path, run="all", keep=list(EVERY_TYPE))
        printed = python(code, path, interpreter=OLD_DUCKDB)
        assert printed == "1.1 100 12:00:00.000005 1970-01-01 00:00:00.000000001+00:00 2\n"


@pytest.mark.skipif(os.name != "posix", reason="POSIX permissions")
def test_rewriting_a_file_keeps_its_permissions_and_its_links(registry):
    Path("model.zip").touch(0o640)
    Path("latest.zip").symlink_to("model.zip")
    tc.fit(registry, "ptau217", "amyloid").save("latest.zip")
    assert (stat.S_IMODE(Path("model.zip").stat().st_mode), Path("latest.zip").is_symlink()) == (0o640, True)
    assert tc.load("model.zip").summary().height == 1


def put(path, rows):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    rows.drop("site").write_parquet(path)


def run(source="source", marker="ptau217", **options):
    return tc.run_partitioned(source, "results", marker, "amyloid", ["age"], cutoffs="empirical", **options)


@pytest.fixture
def source(registry):
    for (site,), rows in registry.partition_by("site", as_dict=True).items():
        put(f"source/site={site}/part.parquet", rows)


@pytest.mark.usefixtures("source")
def test_a_partitioned_run_deletes_only_what_it_wrote(registry):
    mine = ["results/_incomplete/notes.txt", "results/backup/twocutoff.parquet", "results/site=S7/twocutoff.parquet"]
    for path in mine:
        put(path, registry)
    run()
    Path("source/site=S3").rename("source/_site S3")
    assert run().cutoffs.height == 2
    assert [Path(path).exists() for path in (*mine, "results/site=S3/twocutoff.parquet")] == [True, True, True, False]


@pytest.mark.usefixtures("source")
def test_another_analysis_is_replaced_only_when_asked(registry):
    run()
    put("elsewhere/site=Z/part.parquet", registry)
    for other in ({"marker": "gfap"}, {"positive": 0}, {"source": "elsewhere"}):
        with pytest.raises(tc.OptionError, match="replace=True"):
            run(**other)
    assert (run().skipped, run(marker="gfap", replace=True).fitted) == (3, 3)


def test_every_data_file_is_read_and_no_leftover(registry):
    for number, name in enumerate(["000000_0", "b.PARQUET", "_year=2020/c.parq"]):
        put(
            f"age=65/source/site=S1/{name}",
            registry.slice(500 * number, 500).cast({"apoe4": [pl.Int8, pl.Int64][number % 2]}),
        )
    for name in ("site=S1/_temporary/0/a.parquet", "site=S1/.staging/a.parquet", "site=S1/a.parquet.tmp", "_tmp/a"):
        put(f"age=65/source/{name}", registry)
    Path("age=65/source/site=S1/README.txt").write_text("notes")
    assert run("age=65/source").scan().collect().sort("id")["age"].equals(registry["age"])


@pytest.mark.usefixtures("source")
@pytest.mark.parametrize(
    "spoil",
    [
        lambda file: file.write_bytes(file.read_bytes()[:200]),
        lambda file: file.write_bytes(b""),
        lambda file: file.unlink(),
        lambda file: file.with_name("more.csv").write_text("a,b"),
        lambda file: file.with_name("more.parquet").symlink_to("gone"),
        lambda file: pl.read_parquet(file).drop("ptau217").write_parquet(file.with_name("more.parquet")),
    ],
)
def test_an_unreadable_site_is_an_error_and_keeps_its_result(spoil):
    before = run().files[1].read_bytes()
    spoil(Path("source/site=S2/part.parquet"))
    with pytest.raises(tc.TwoCutoffError, match="S2"):
        run()
    assert Path("results/site=S2/twocutoff.parquet").read_bytes() == before


@pytest.mark.parametrize(
    ("folders", "sites"),
    [
        (["01", "1", "007"], ["007", "01", "1"]),
        (["1.1", "1.10", "2"], ["1.1", "1.10", "2"]),
        (["10", "9", "NA"], [9, 10, None]),
    ],
)
def test_a_folders_label_keeps_its_spelling(registry, folders, sites):
    for folder, rows in zip(folders, registry.partition_by("site"), strict=True):
        put(f"source/site={folder}/part.parquet", rows)
    assert run().cutoffs["site"].to_list() == sites


@pytest.mark.usefixtures("source")
def test_another_xgboost_fits_again(monkeypatch):
    run()
    monkeypatch.setattr(xgboost, "__version__", "9.9")
    assert run().fitted == 3


@pytest.mark.usefixtures("source")
@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="nothing forks here")
def test_a_forking_pool_is_refused():
    with (
        ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool,
        pytest.raises(tc.OptionError, match="spawn"),
    ):
        run(executor=pool)


def test_a_key_in_another_letter_case_names_the_same_column(tmp_path):
    tc.datasets.registry(2, 200).write_parquet(tmp_path / "in", partition_by="site")
    tc.run_partitioned(tmp_path / "in", tmp_path / "out", "ptau217", "amyloid")
    (tmp_path / "in" / "site=S1").rename(tmp_path / "in" / "Site=S1")
    run = tc.run_partitioned(tmp_path / "in", tmp_path / "out", "ptau217", "amyloid")
    assert run.cutoffs["site"].to_list() == ["S1", "S2"]
    assert len(list((tmp_path / "out").iterdir())) == 2


def test_an_earlier_run_does_not_pass_off_a_later_one(tmp_path):
    tc.datasets.registry(2, 200).write_parquet(tmp_path / "in", partition_by="site")
    earlier = tc.run_partitioned(tmp_path / "in", tmp_path / "out", "ptau217", "amyloid")
    tc.run_partitioned(tmp_path / "in", tmp_path / "out", "ptau217", "amyloid", cutoffs="sensspec")
    for use in (earlier.scan, lambda: earlier.to_duckdb(tmp_path / "x.duckdb")):
        with pytest.raises(tc.DataError, match="replaced"):
            use()
