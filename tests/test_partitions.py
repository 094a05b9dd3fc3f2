"""Partitioned registries, here and on a Dask cluster on loopback."""

import os
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import duckdb
import polars as pl
import psutil
import pytest
from distributed import Client, LocalCluster
from polars.testing import assert_frame_equal
from support import CONFOUNDERS, RESULTS, adjust

import twocutoff_polars as tc
from twocutoff_polars._partitioned.site import Site

MARKERS = ["ptau217", "ab_ratio"]


@pytest.fixture(scope="module")
def data():
    """One site points the other way, one has no cases, one has no name, and one has a name that paths escape."""
    outcome = pl.when(site="S02").then(1 - pl.col("amyloid")).when(site="S03").then(0).otherwise("amyloid")
    names = pl.col("site").replace({"S04": None, "S05": "Malmö / 50% [a]"})
    return tc.datasets.registry(12, 300, 2).with_columns(amyloid=outcome, site=names)


@pytest.fixture(scope="module")
def local(data):
    return tc.cutoffs_percentile(adjust(data, MARKERS))


@pytest.fixture
def run(data, tmp_path):
    data.write_parquet(tmp_path / "in", partition_by="site")
    return lambda **options: tc.run_partitioned(
        tmp_path / "in", tmp_path / "out", MARKERS, "amyloid", CONFOUNDERS, **options
    )


@pytest.fixture(scope="module")
def client():
    cluster = LocalCluster(n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address="127.0.0.1:0")
    with cluster, Client(cluster) as client:
        yield client


def assert_equals_local(result, local):
    assert_frame_equal(result.cutoffs, tc.cutoffs(local), check_exact=True)
    assert_frame_equal(result.performance, tc.evaluate(local), check_exact=True)
    rows = (
        frame.lazy().sort("id", "biomarker").select("id", "site", *RESULTS).collect()
        for frame in (result.scan(), local)
    )
    assert_frame_equal(*rows, check_exact=True)


@pytest.mark.slow
def test_markers_are_compared_as_in_the_local_results(run, local):
    with pytest.warns(tc.TwoCutoffWarning):
        result = run()
    assert_frame_equal(tc.compare_biomarkers(result.scan(), by=[]).collect(), tc.compare_biomarkers(local, by=[]))


def test_the_results_equal_the_local_ones(run, local, tmp_path):
    with pytest.warns(tc.TwoCutoffWarning, match=r"(?s)too_few at .*S03.*opposite_direction at .*S02") as caught:
        result = run()
    assert len(caught) == 1
    assert_equals_local(result, local)
    assert_frame_equal(tc.evaluate(pl.scan_parquet(tmp_path / "out")).collect(), tc.evaluate(local))
    again = (tc.evaluate(tc.cutoffs_empirical(frame, "gfap")) for frame in (result.scan().collect(), local))
    assert_frame_equal(*again)


@pytest.mark.slow
def test_the_mirror_equals_the_local_one(run, local):
    with duckdb.connect() as connection:
        run().to_duckdb(connection, run="parts", keep="id")
        tc.to_duckdb(local, connection, run="local", keep="id")
        for view, odd in (("performance", "run"), ("intervals", "run"), ("subjects", "run, row_index")):
            sql = f"SELECT * EXCLUDE ({odd}) FROM tc_{view} WHERE run = ? ORDER BY ALL"
            assert_frame_equal(*(connection.sql(sql, params=[name]).pl() for name in ("parts", "local")))


@pytest.mark.slow
def test_a_rerun_fits_only_what_changed(run, data, tmp_path):
    assert [(r.fitted, r.skipped) for r in (run(), run(executor=ThreadPoolExecutor(2)))] == [(12, 0), (0, 12)]
    [file] = (tmp_path / "in" / "site=S07").iterdir()
    pl.read_parquet(file).head(250).write_parquet(file)
    shutil.rmtree(tmp_path / "in" / "site=S08")
    (tmp_path / "out" / "site=S09" / "twocutoff.parquet").write_bytes(b"torn")
    result = run()
    assert (result.fitted, result.skipped) == (2, 9)
    assert pl.scan_parquet(tmp_path / "out").select(pl.len()).collect().item() == 2 * (data.height - 350)
    assert run(seed=1).fitted == run(seed=1, cutoffs="sensspec", cutoff_options={"sens_target": 0.9}).fitted == 11


def test_a_change_of_direction_refits_sites_whose_input_is_unchanged(tmp_path):
    data = tc.datasets.registry(2, 200).with_columns(pl.col("site").str.slice(1).cast(pl.Int64))
    data.write_parquet(tmp_path / "in", partition_by="site")
    first = tc.run_partitioned(tmp_path / "in", tmp_path / "out", "ptau217", "amyloid")
    tc.datasets.registry(1, 3000).with_columns(site=pl.lit(3, pl.Int64), ptau217=1 / pl.col("ptau217")).write_parquet(
        tmp_path / "in", partition_by="site"
    )
    second = tc.run_partitioned(tmp_path / "in", tmp_path / "out", "ptau217", "amyloid")
    assert (set(first.cutoffs["direction"]), set(second.cutoffs["direction"]), second.fitted) == (
        {"higher"},
        {"lower"},
        3,
    )


def test_an_interrupted_run_resumes(run, local, monkeypatch):
    finish, calls = Site.finish, []

    def interrupted(*task):
        calls.append(task)
        if len(calls) == 6:
            raise KeyboardInterrupt
        return finish(*task)

    monkeypatch.setattr(Site, "finish", interrupted)
    with pytest.raises(KeyboardInterrupt):
        run()
    result = run()
    assert (result.fitted, result.skipped) == (7, 5)
    assert_equals_local(result, local)


def test_labels_are_checked_over_all_sites(tmp_path):
    other = pl.when(site="S1").then(pl.lit("CN")).otherwise(pl.lit("MCI"))
    data = tc.datasets.registry(2, 100).with_columns(dx=pl.when(amyloid=1).then(pl.lit("AD")).otherwise(other))
    data.write_parquet(tmp_path / "in", partition_by="site")
    with pytest.raises(tc.DataError, match="negative="):
        tc.run_partitioned(tmp_path / "in", tmp_path / "out", "ptau217", "dx", positive="AD")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"by": "sex"}, "a folder for each value"),
        ({"cutoff_options": {"low_tresh": 0.1}}, "Did you mean 'low_thresh'"),
        ({"cutoffs": "empirical", "cutoff_options": {"confidence": 0.9, "estimator": "sample"}}, "Pass one"),
    ],
)
def test_wrong_options(run, options, message):
    with pytest.raises(tc.OptionError, match=message):
        run(**options)


@pytest.mark.slow
def test_a_dask_executor_gives_the_local_result(client, data, local):
    assert_frame_equal(tc.cutoffs_percentile(adjust(data, MARKERS, executor=client.get_executor(pure=False))), local)


@pytest.mark.slow
def test_a_dask_worker_is_killed_mid_run(client, run, local, tmp_path):
    victim, written = next(iter(client.run(os.getpid).values())), []

    def kill():
        deadline = time.monotonic() + 60
        while not (files := list(tmp_path.glob("out/*/twocutoff.parquet"))) and time.monotonic() < deadline:
            time.sleep(0.002)
        psutil.Process(victim).kill()
        written.append(len(files))

    (killer := threading.Thread(target=kill)).start()
    result = run(executor=client.get_executor(pure=False))
    killer.join()
    assert 0 < written[0] < 12
    assert_equals_local(result, local)
