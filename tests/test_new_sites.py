"""A site without cutoffs of its own takes the table's pooled row, in `classify` and in SQL."""

import io

import polars as pl
import pytest
from databases import opened
from polars.testing import assert_frame_equal

import twocutoff_polars as tc
from twocutoff_polars._sql.dialects import DIALECTS

pytestmark = pytest.mark.filterwarnings("ignore::twocutoff_polars.TwoCutoffWarning")
SITE = pl.col("site")
ROWS = tc.datasets.registry(4, 400, seed=3).with_columns(SITE.replace("S4", None))
STUDY = ROWS.filter(SITE.is_in(["S1", "S2"]))
BANDS = {"vary_with": ["egfr", "sex"]}
TABLES = {
    "plain": ({}, {}),
    "bands": (BANDS, BANDS),
    "bands at the sites": (BANDS, {}),
    "pooled bands": ({}, BANDS),
    "two keys": ({"by": ["site", "sex"]}, {}),
}


def table_of(rows=STUDY, marker="ptau217", **options):
    return tc.cutoffs(tc.cutoffs_empirical(rows, marker, "amyloid", **options))


def parts(kind="plain", rows=STUDY, marker="ptau217"):
    own, pooled = TABLES[kind]
    return [table_of(rows, marker, **{"by": "site"} | own), table_of(STUDY, marker, **pooled)]


def joined(tables):
    return pl.concat(tables, how="diagonal")


def zones(table, rows=ROWS, marker="ptau217"):
    return tc.classify(rows, marker, cutoffs=table)


def is_pooled(frame):
    return frame["cutoff_flags"].str.contains("pooled_cutoffs")


@pytest.fixture(scope="module", params=DIALECTS)
def database(request):
    with opened(request.param) as database:
        yield database


@pytest.mark.parametrize("kind", TABLES)
def test_a_new_site_takes_the_pooled_row(kind):
    own, pooled = parts(kind)
    new = ~ROWS["site"].is_in(["S1", "S2"]).fill_null(False)
    expected = zones(pooled)["zone"].zip_with(new, zones(own)["zone"])
    table = joined([own, pooled])
    for given in (table, joined([pooled, own]), pl.read_csv(io.StringIO(table.write_csv()))):
        with pytest.warns(tc.TwoCutoffWarning, match="pooled_cutoffs at .*'S3'"):
            found = zones(given)
        assert found["zone"].equals(expected)
        assert is_pooled(found).equals(new)
    assert zones(own).filter(new)["zone"].is_null().all()
    assert tc.evaluate(found, outcome="amyloid").filter(site="S3")["flags"].str.contains("pooled_cutoffs").all()
    again = zones(tc.cutoffs(found))
    assert_frame_equal(again["zone", "cutoff_flags"], found["zone", "cutoff_flags"])


def test_each_biomarker_has_its_own_pooled_row():
    markers = ["ptau217", "ab_ratio", "gfap"]
    table = joined([table_of(marker=markers, by="site"), table_of(marker=markers[:2])])
    found = zones(table, marker=markers).filter(site="S3")
    for marker in markers[:2]:
        expected = zones(table_of(marker=marker), marker=marker).filter(site="S3")
        assert found.filter(biomarker=marker)["zone"].equals(expected["zone"])
    assert found.filter(biomarker="gfap")["cutoff_flags"].unique().to_list() == ["no_cutoffs"]


@pytest.mark.parametrize("kind", ["plain", "bands"])
def test_the_row_of_patients_without_a_site_is_not_a_pooled_one(kind):
    own, pooled = parts(kind, ROWS.filter(SITE.ne_missing("S3")))
    assert zones(own).filter(site="S3")["zone"].is_null().all()
    both = zones(joined([own, pooled]))
    assert both["zone"].equals(zones(own)["zone"].fill_null(zones(pooled)["zone"]))
    assert is_pooled(both).equals(ROWS["site"].eq_missing("S3"))


def test_a_row_that_pools_patients_with_and_without_a_site_is_a_pooled_one():
    adjusted = tc.adjust(ROWS.filter(SITE.ne_missing("S3")), "ptau217", "amyloid", by="site")
    table = joined([table_of(adjusted), table_of(adjusted, by=[])])
    assert is_pooled(zones(table)).equals(ROWS["site"].eq_missing("S3"))


def test_a_profile_with_a_missing_confounder_is_not_a_pooled_row():
    model = tc.fit(STUDY, "ptau217", "amyloid", ["age"])
    table = model.cutoffs_for(pl.DataFrame({"age": [70, None]}))
    assert zones(table, pl.DataFrame({"ptau217": 0.3, "age": 71}))["zone"].item() is None


@pytest.mark.parametrize("kind", ["plain", "bands"])
def test_a_site_with_too_few_takes_it_but_not_one_that_points_the_other_way(kind):
    third = ROWS.filter(site="S3")
    few = zones(joined(parts(kind, STUDY.vstack(third.filter(amyloid=0).head(3)))), third)
    assert few["zone"].equals(zones(parts(kind)[1], third)["zone"])
    assert is_pooled(few).all()
    opposed = third.head(150).with_columns(amyloid=1 - pl.col("amyloid")).cast(STUDY.schema)
    assert zones(joined(parts(kind, STUDY.vstack(opposed))), third)["zone"].is_null().all()


def test_two_pooled_rows_are_refused():
    own, pooled = parts()
    with pytest.raises(tc.DataError, match="more than one row"):
        zones(joined([own, pooled, pooled]))


def test_a_new_site_in_another_unit_gets_both_flags():
    found = zones(joined(parts()), ROWS.filter(site="S3").with_columns(pl.col("ptau217") * 1000))
    assert found["cutoff_flags"].str.contains("far_from_study,pooled_cutoffs").all()


def test_transfer_keeps_the_pooled_row():
    table = joined(parts(rows=ROWS.filter(SITE.ne_missing("S3"))))
    moved = tc.transfer(STUDY.head(50).with_columns(new=2 * pl.col("ptau217")), "ptau217", "new", cutoffs=table)
    found, expected = zones(moved, ROWS.with_columns(pl.col("ptau217") * 2)), zones(table)
    assert found["zone"].equals(expected["zone"])
    assert is_pooled(found).equals(is_pooled(expected))


def check_sql(database, table, model=None):
    query = tc.to_sql(table, model=model, dialect=database.dialect)
    cases = tc.acceptance_cases(table, model=model)
    assert cases.filter(site="never seen")["expected_zone"].drop_nulls().n_unique() == 3
    for rows in (ROWS["site", "sex", "egfr", "ptau217"].gather_every(8), cases):
        expected = zones(table, model.predict(rows), "adjusted_risk") if model else zones(table, rows)
        database.load(rows)
        assert database.run(query)["zone"].to_list() == expected["zone"].to_list()
    assert expected["zone"].to_list() == cases["expected_zone"].to_list()


@pytest.mark.slow
@pytest.mark.parametrize("kind", TABLES)
def test_sql_gives_the_same_zones(database, kind):
    few = ROWS.filter(site="S3", amyloid=0).head(3)
    check_sql(database, joined(parts(kind)[::-1]))
    check_sql(database, joined(parts(kind, ROWS.filter(SITE.ne_missing("S3")).vstack(few))))


def test_sql_gives_the_same_zones_on_risk(database):
    model = tc.fit(STUDY, "ptau217", "amyloid", ["egfr"])
    tables = [tc.cutoffs(tc.cutoffs_empirical(model.data, "adjusted_risk", by=by)) for by in ("site", [])]
    check_sql(database, joined(tables), model)


def test_sql_takes_a_table_of_the_pooled_row_alone(database):
    check_sql(database, joined(parts()).tail(1))
