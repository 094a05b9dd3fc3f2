"""A mirror that was written with a model scores and classifies new results."""

import gzip
from itertools import product

import duckdb
import polars as pl
import pytest
from polars.testing import assert_frame_equal
from support import CONFOUNDERS, OLD_DUCKDB, ROOT, needs_old_duckdb, python

import twocutoff_polars as tc
from twocutoff_polars._outputs.mirror import write as mirror


def fit(rows, marker="ptau217", confounders=CONFOUNDERS, **options):
    return tc.fit(rows, marker, "amyloid", confounders, **{"by": "site", **options})


def on_risk(scored):
    return tc.cutoffs_empirical(scored, "adjusted_risk")


@pytest.fixture(scope="module")
def model(registry):
    return fit(registry, borrow=True)


@pytest.fixture(scope="module")
def new():
    return tc.datasets.registry(4, 100, seed=5).drop("amyloid")


@pytest.fixture
def connection(new):
    with duckdb.connect() as connection:
        connection.execute("CREATE TABLE results AS FROM new")
        yield connection


def assert_classifies(connection, arguments, model, zones, new):
    values = "adjusted_risk" if tc.cutoffs(zones)["applies_to"][0] == "risk" else "ptau217"
    expected = tc.classify(model.predict(new), values, cutoffs=tc.cutoffs(zones)).cast({"zone": pl.String})
    found = connection.sql(f"FROM tc_classify({arguments})").pl()
    assert_frame_equal(found, expected[[*new.columns, "adjusted_risk", "zone"]], rel_tol=0, abs_tol=1e-5)


def test_one_query_scores_and_classifies(connection, model, new):
    tc.to_duckdb(zones := on_risk(model.data), connection, model=model)
    assert_classifies(connection, "'results'", model, zones, new)
    connection.execute("""CREATE SCHEMA lab; CREATE VIEW lab."today's" AS FROM results""")
    assert_classifies(connection, """'lab."today''s"'""", model, zones, new)


def test_each_run_and_method_has_its_query(connection, model, new):
    first, second = on_risk(model.data), tc.cutoffs_empirical(model.data, borrow=False, vary_with=["egfr", "sex"])
    tc.to_duckdb(first, connection, second, tc.cross_validate(second, folds=2), run="it's $1", model=model)
    methods = [tc.cutoffs(zones)["method"][0] for zones in (first, second)]
    assert connection.sql("SELECT method FROM tc_queries ORDER BY 1").pl()["method"].to_list() == methods
    for method, zones in zip(methods, (first, second), strict=True):
        assert_classifies(connection, f"'results', run := 'it''s $1', method := '{method}'", model, zones, new)
    for arguments in ("'results'", "'results', run := 'it''s $1'", "'results', run := 'it''s $1', method := 'other'"):
        with pytest.raises(duckdb.Error, match="must choose one row of tc_queries"):
            connection.execute(f"FROM tc_classify({arguments})")


def test_each_biomarker_has_its_query(connection, registry, new):
    model = fit(registry, ["ptau217", "ab_ratio"])
    tc.to_duckdb(on_risk(model.data), connection, model=model)
    found = connection.sql("SELECT adjusted_risk FROM tc_classify('results', biomarker := 'ab_ratio')").pl()
    assert_frame_equal(found, model.predict(new).filter(biomarker="ab_ratio")[found.columns], abs_tol=1e-5, rel_tol=0)
    with pytest.raises(duckdb.Error, match="must choose one row"):
        connection.execute("FROM tc_classify('results')")


def test_the_rows_of_tc_cutoffs_give_the_stored_query(connection, model):
    tc.to_duckdb(tc.cutoffs_empirical(model.data, borrow=False, vary_with=["egfr", "sex"]), connection, model=model)
    query = tc.to_sql(connection.sql("FROM tc_cutoffs").pl(), model=model, table="tc_samples")
    assert connection.sql("SELECT query FROM tc_queries").fetchall() == [(query,)]


def test_the_query_is_replaced_with_its_run(connection, model, registry, new):
    zones, other = on_risk(model.data), fit(registry, confounders=["age"])
    for run in ("default", "kept"):
        tc.to_duckdb(zones, connection, run=run, model=model)
    tc.to_duckdb(on_risk(other.data), connection, model=other)
    assert_classifies(connection, "'results'", other, on_risk(other.data), new)
    tc.to_duckdb(zones, connection)
    with pytest.raises(duckdb.Error, match="must choose one row"):
        connection.execute("FROM tc_classify('results')")
    assert_classifies(connection, "'results', run := 'kept'", model, zones, new)


def test_a_write_that_fails_leaves_the_query(connection, model, new, monkeypatch):
    tc.to_duckdb(zones := on_risk(model.data), connection, model=model)
    monkeypatch.setattr(mirror, "define_views", lambda connection: connection.execute("FROM nowhere"))
    with pytest.raises(tc.TwoCutoffError, match="not stored"):
        tc.to_duckdb(tc.cutoffs_percentile(model.data), connection, model=model)
    assert connection.sql("SELECT method FROM tc_queries").fetchall() == [(tc.cutoffs(zones)["method"][0],)]
    assert_classifies(connection, "'results'", model, zones, new)


@pytest.mark.parametrize("after_a_write", [False, True])
def test_the_users_own_macro_is_not_replaced(connection, model, after_a_write):
    if after_a_write:
        tc.to_duckdb(on_risk(model.data), connection)
    connection.execute("CREATE OR REPLACE MACRO tc_classify(x) AS TABLE SELECT x")
    with pytest.raises(tc.OptionError, match="macro of its own named tc_classify"):
        tc.to_duckdb(on_risk(model.data), connection, model=model)
    assert connection.sql("FROM tc_classify(7)").fetchall() == [(7,)]


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"validate": True}, {"recipe": "original"}, {"complete_cases": True}])
def test_the_frames_own_model_is_accepted(connection, registry, options, tmp_path):
    fit(registry, **options).save(tmp_path / "model.zip")
    model, adjusted = (
        tc.load(tmp_path / "model.zip"),
        tc.adjust(registry, "ptau217", "amyloid", CONFOUNDERS, by="site", **options),
    )
    unscored = tc.cutoffs_empirical(registry, "ptau217", "amyloid")
    tc.to_duckdb(on_risk(adjusted), connection, on_risk(model.predict(registry)).lazy(), unscored, model=model)
    assert connection.sql("SELECT count(*) FROM tc_queries").fetchall() == [(3,)]


def test_another_model_is_refused(connection, registry):
    own = fit(registry)
    others = [
        fit(registry, confounders=["age"]),
        fit(registry, "gfap"),
        fit(registry, seed=1),
        fit(registry, by=[]),
        fit(registry.head(1400)),
        fit(registry.with_columns(pl.col("age").reverse())),
    ]
    for scored in (own.data, own.predict(registry)):
        for other in others:
            with pytest.raises(tc.OptionError, match="not the model that gave the risk"):
                tc.to_duckdb(on_risk(scored), connection, model=other)
    foreign = tc.classify(registry.with_columns(p=0.5), "p", 0.1, 0.9, risk="p")
    with pytest.raises(tc.OptionError, match="not the model that gave the risk"):
        tc.to_duckdb(foreign, connection, model=own)
    with pytest.raises(tc.OptionError, match="needs a frame with cutoffs"):
        tc.to_duckdb(tc.cross_validate(on_risk(own.data), folds=2), connection, model=own)
    assert connection.sql("SHOW TABLES").fetchall() == [("results",)]


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"borrow": True}, {"recipe": "original", "xgb_params": {"eta": 0.3}}])
def test_to_sql_takes_the_model_of_the_risk_and_no_other(connection, registry, new, options):
    own = fit(registry, "ab_ratio", **options)
    others = [
        fit(registry, "ab_ratio", ["age"], **options),
        fit(registry, "ab_ratio", by=[]),
        fit(registry.head(1400), "ab_ratio", **options),
        fit(registry, "ab_ratio", seed=1, **options),
    ]
    tc.to_duckdb(zones := on_risk(own.data), connection)
    tables = [tc.cutoffs(zones), tc.cutoffs(zones.lazy()), connection.sql("FROM tc_cutoffs").pl()]
    tables += [pl.read_csv(tables[0].write_csv().encode())]
    predicted = tc.cutoffs(tc.classify(own.predict(new), "adjusted_risk", 0.1, 0.9))  # it records no options
    for table in [*tables, predicted]:
        tc.to_sql(table, model=own)
        for other, write in product(others[:3] if table is predicted else others, (tc.to_sql, tc.acceptance_cases)):
            with pytest.raises(tc.OptionError, match="not the model that gave the risk"):
                write(table, model=other)
    assert tc.to_sql(tables[0].drop("risk_from"), model=own) == tc.to_sql(tables[0], model=own)
    with pytest.raises(tc.DataError, match="damaged"):
        tc.to_sql(tables[0].with_columns(pl.col("risk_from").str.head(20)), model=own)


def test_to_sql_refuses_a_model_for_a_risk_from_elsewhere(registry, model):
    foreign = tc.classify(model.data.with_columns(p=0.5), "p", 0.1, 0.9, risk="p")
    with pytest.raises(tc.OptionError, match="not the model that gave the risk"):
        tc.to_sql(tc.cutoffs(foreign).drop("biomarker"), model=model)


def test_a_run_without_a_model_says_so(connection, model):
    tc.to_duckdb(on_risk(model.data), connection)
    with pytest.raises(duckdb.Error, match="if to_duckdb was given model="):
        connection.execute("SELECT zone FROM tc_classify('results')")


@needs_old_duckdb
@pytest.mark.parametrize("released", [False, True])
def test_duckdb_1_1_passes_the_acceptance_cases(model, tmp_path, released):
    path, zones = tmp_path / "mirror.duckdb", on_risk(model.data)
    if released:
        path.write_bytes(gzip.decompress((ROOT / "tests" / "stored" / "format_1" / "mirror.duckdb.gz").read_bytes()))
    tc.to_duckdb(zones, path, run="new", model=model)
    (cases := tc.acceptance_cases(tc.cutoffs(zones), model=model)).write_csv(tmp_path / "cases.csv")
    code = """
import duckdb
connection = duckdb.connect("mirror.duckdb", read_only=True)
connection.execute("CREATE TEMP TABLE cases AS FROM 'cases.csv'")
right = connection.sql("FROM tc_classify('cases', run := 'new') WHERE zone IS NOT DISTINCT FROM expected_zone")
right = right.filter("abs(coalesce(adjusted_risk, -1) - coalesce(expected_risk, -1)) < 1e-5")
print(duckdb.__version__[:3], len(right.fetchall()))"""
    assert python(code, cwd=tmp_path, interpreter=OLD_DUCKDB) == f"1.1 {cases.height}\n"
