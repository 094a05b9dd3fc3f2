"""The mirror explains itself, and serves a registry that has no outcomes."""

import gzip
import re
import tomllib
from collections import Counter
from datetime import date, timedelta
from itertools import pairwise

import duckdb
import polars as pl
import pytest
from polars.testing import assert_frame_equal
from support import ROOT

import twocutoff_polars as tc

STORED = ROOT / "tests" / "stored"
COMMENTS = """
    SELECT view_name, NULL, comment FROM duckdb_views() WHERE NOT internal
    UNION ALL SELECT function_name, NULL, comment FROM duckdb_functions() WHERE NOT internal
    UNION ALL SELECT table_name, column_name, comment FROM duckdb_columns()
    WHERE table_name IN (SELECT view_name FROM duckdb_views() WHERE NOT internal)"""


def query(path, sql):
    with duckdb.connect(path, read_only=True) as connection:
        return connection.sql(sql).pl()


def comments(path):
    """The comment on each (view, column), and on each view or macro as (name, None). Every one must have its own."""
    found = {(name, column): text for name, column, text in query(path, COMMENTS).rows()}
    assert [key for key, text in found.items() if not (text or "").removesuffix("Made by twocutoff_polars")] == []
    for view in query(path, "SELECT view_name FROM duckdb_views() WHERE NOT internal")["view_name"]:
        assert all((view, column) in found for column in query(path, f"FROM {view} LIMIT 0").columns)
    return found


def stored_mirror(version, folder):
    path = folder / "mirror.duckdb"
    path.write_bytes(gzip.decompress((STORED / f"format_{version}" / "mirror.duckdb.gz").read_bytes()))
    return path


def assert_holds(path, view, expected, where="true"):
    found = query(path, f"SELECT *, group_keys->>'site' AS site FROM {view} WHERE {where}")
    assert_frame_equal(found.select(expected.columns), expected.cast({pl.Enum: pl.String}), check_row_order=False)


@pytest.fixture(scope="module")
def visits(registry):
    """Three visits each, out of order, with weights, a few missing values, and no outcome."""
    row = pl.int_range(pl.len())
    rows = registry.select(
        "site",
        ptau217=pl.when(row % 50 > 0).then("ptau217"),
        id=row % 500,
        w=row % 4,
        collected=pl.Series([date(2027, 1, 1) + timedelta(day * 37 % 181) for day in range(registry.height)]),
    )
    return tc.classify(rows, "ptau217", 0.223, 0.378, by="site", subject="id")


@pytest.fixture(scope="module")
def path(visits, tmp_path_factory):
    tc.to_duckdb(visits, path := tmp_path_factory.mktemp("mirror") / "a.duckdb", weights="w", keep="collected")
    return path


def test_every_text_is_used(path):
    found = comments(path)
    for name, section in tomllib.loads((ROOT / "sql" / "comments.toml").read_text(encoding="utf-8")).items():
        for column, text in section.items():
            assert column == "like" or any(own.startswith(text) for own in found.values()), (name, column)


def test_the_comments_have_the_docs_definitions(path):
    found = comments(path)
    for page, view, column, terms in (
        ("method", "tc_performance", None, ["rule_out_sensitivity", "rule_in_specificity", "pct_indeterminate"]),
        ("comparisons", "tc_calibration", "metric", ["intercept", "slope", "observed_expected", "brier", "ici"]),
        ("concepts", "tc_subjects", "zone", ["Zone"]),
    ):
        text = (ROOT / "docs" / f"{page}.md").read_text(encoding="utf-8").replace("`", "").replace("**", "")
        for term in terms:
            definition = re.search(rf"^\| {term} \| (.*?) \|", text, re.MULTILINE)[1].replace("'", "").lower()
            assert definition in found[view, column or term].replace("'", "").lower()
    manual = (ROOT / "docs" / "sql.md").read_text(encoding="utf-8")
    assert all(f"`{name}" in manual for name, _ in found)


@pytest.mark.slow
def test_comments_survive_the_rebuild_and_cover_the_users_columns(zones, tmp_path):
    names = ["O'Hara\"; DROP TABLE tc_stored_runs; -- $rows ?", "flags", "about", "a.b"]
    rows = zones.with_columns(pl.lit(7).alias(name) for name in names)
    for _ in range(2):
        tc.to_duckdb(rows, path := tmp_path / "a.duckdb", rows, keep=names)
    found = comments(path)
    assert all("source data" in found[view, name] for view in ("tc_subjects", "tc_gray_zone") for name in names)
    assert found["tc_comparison", "percentile_2_npv"].endswith("percentile_2. " + found["tc_performance", "npv"])
    assert query(path, "SELECT sum(n)::BIGINT FROM tc_zone_counts").item() == 2 * zones["zone"].count()


@pytest.mark.parametrize(("version", "source"), [(1, "format_1"), (2, "format_2"), (3, "format_2")])
@pytest.mark.slow
def test_a_stored_mirror_stays_whole_and_has_comments_and_zone_counts(version, source, visits, tmp_path):
    path = stored_mirror(version, tmp_path)
    views = query(path, "SELECT view_name FROM duckdb_views() WHERE NOT internal")["view_name"]
    before = {view: query(path, f"FROM {view}") for view in views}
    expected = tc.count_zones(pl.read_parquet(STORED / source / "zones.parquet")).drop("lower", "upper")
    for _ in range(2):  # the second write rebuilds the file
        tc.to_duckdb(visits, path, run="later")
        comments(path)
        method = "(SELECT json_keys(options)[1] FROM tc_runs WHERE run = 'default')"
        assert_holds(path, "tc_zone_counts", expected, f"run = 'default' AND method = {method}")
    for view, rows in before.items():
        now = query(path, f"FROM {view} WHERE run <> 'later'")
        assert_frame_equal(now.select(rows.columns), rows, check_row_order=False)


def test_the_counts_of_old_runs_follow_weights_and_empty_zones(visits, tmp_path):
    rows = visits.filter((pl.col("zone") != "Positive").fill_null(True) | (pl.col("site") == "S1"))
    rows = rows.filter(pl.col("zone").is_null() | (pl.col("site") != "S3"))
    tc.to_duckdb(rows, path := tmp_path / "a.duckdb", weights="w")
    with duckdb.connect(path) as connection:
        connection.execute(
            "DROP VIEW tc_zone_counts; DROP TABLE tc_stored_zone_counts; UPDATE tc_format SET version = 2"
        )
    tc.to_duckdb(visits, path, run="later")
    assert_holds(path, "tc_zone_counts", tc.count_zones(rows, weights="w").drop("lower", "upper"), "run = 'default'")


@pytest.mark.parametrize("version", [1, 2])
def test_a_users_view_under_a_new_name_is_not_replaced(version, visits, tmp_path):
    with duckdb.connect(path := stored_mirror(version, tmp_path)) as connection:
        connection.execute("CREATE VIEW tc_zone_counts AS SELECT zone, count(*) FROM tc_subjects GROUP BY 1")
    with pytest.raises(tc.OptionError, match="view of its own named tc_zone_counts"):
        tc.to_duckdb(visits, path)
    assert query(path, "FROM tc_format").item() == version


def test_zone_counts_need_no_outcome(path, visits):
    assert_holds(path, "tc_zone_counts", tc.count_zones(visits, weights="w"))


def test_zone_counts_with_an_outcome_that_is_all_null(registry, tmp_path):
    zones = tc.classify(registry.with_columns(amyloid=None), "ptau217", 0.223, 0.378, outcome="amyloid", by="site")
    tc.to_duckdb(zones, path := tmp_path / "a.duckdb")
    assert_holds(path, "tc_zone_counts", tc.count_zones(zones))


def test_zone_counts_of_a_partitioned_run(registry, tmp_path):
    registry.write_parquet(tmp_path / "sites", partition_by="site")
    run = tc.run_partitioned(tmp_path / "sites", tmp_path / "results", "ptau217", "amyloid", cutoffs="empirical")
    run.to_duckdb(path := tmp_path / "a.duckdb")
    assert_holds(path, "tc_zone_counts", tc.count_zones(run.scan()).collect())
    comments(path)


@pytest.fixture(scope="module")
def service():
    """A study's cutoffs and baseline by site, and two later lots, of which the second reads 60% high."""
    rows = tc.datasets.registry(2, 2000, seed=2).with_columns(lot=pl.col("id") % 4)
    study = tc.cutoffs_empirical(rows.filter(pl.col("lot") < 2), "ptau217", "amyloid", by="site")
    value = pl.col("ptau217") * pl.when(lot=3).then(1.6).otherwise(1)
    return tc.cutoffs(study), tc.baseline(study), rows.filter(pl.col("lot") >= 2).select("site", "lot", value)


def test_the_monitor_is_stored_and_replaced(service, tmp_path):
    cutoffs, baseline, new = service
    zones, path = tc.classify(new, "ptau217", cutoffs=cutoffs), tmp_path / "a.duckdb"
    with pytest.warns(tc.TwoCutoffWarning, match="marker_shift"):
        tc.to_duckdb(zones.lazy(), path, baseline=baseline.lazy(), by=["lot", "site"])
    expected = tc.monitor(zones, baseline, by="lot")
    for lot in (2, 3):
        assert_holds(path, "tc_monitor", expected.filter(lot=lot).drop("lot"), f"(group_keys->>'lot') = '{lot}'")
    joined = "tc_monitor SEMI JOIN tc_zone_counts USING (run, method, biomarker, group_label)"
    shifted = query(path, f"SELECT DISTINCT group_label FROM {joined} WHERE flags LIKE '%marker_shift%' ORDER BY 1")
    assert shifted["group_label"].to_list() == ["3 / S1", "3 / S2"]
    tc.to_duckdb(zones, path)
    assert query(path, "FROM tc_monitor").is_empty()


def test_the_monitor_takes_the_baselines_keys_and_a_wrong_baseline_changes_nothing(service, tmp_path):
    _, baseline, new = service
    zones, path = tc.classify(new, "ptau217", 0.223, 0.378), tmp_path / "a.duckdb"
    tc.to_duckdb(zones, path, baseline=baseline)
    for frame, wrong in ((zones.drop("site"), baseline), (zones, baseline.with_columns(biomarker=pl.lit("gfap")))):
        with pytest.raises(tc.OptionError, match="baseline"):
            tc.to_duckdb(frame, path, baseline=wrong)
    assert_holds(path, "tc_monitor", tc.monitor(zones, baseline))
    assert "site" not in query(path, "FROM tc_subjects").columns


def example(path, name):
    return query(path, (ROOT / "sql" / "examples" / f"{name}.sql").read_text(encoding="utf-8"))


def test_zones_by_month(path, visits):
    months = visits.with_columns(month=pl.col("collected").dt.truncate("1mo"))
    counts = tc.count_zones(months, by=["site", "month"])
    found = example(path, "zones_by_month")
    assert found.height == 3 * 6
    assert found["n"].sum() == visits["zone"].count()
    for zone in ("Negative", "Indeterminate", "Positive"):
        assert found[f"share_{zone.lower()}"].to_list() == pytest.approx(counts.filter(zone=zone)["share"].to_list())


def test_changes_of_zone_between_visits(path, visits):
    people = visits.drop_nulls("zone").sort("collected", maintain_order=True).group_by("id").agg("zone")
    expected = Counter(pair for own in people["zone"].to_list() for pair in pairwise(own))
    found = example(path, "zone_changes")
    assert {(start, end): n for start, end, n in found["from_zone", "to_zone", "n"].rows()} == expected
    assert len(expected) == 9
