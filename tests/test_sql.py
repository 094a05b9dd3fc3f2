"""`to_sql` and `acceptance_cases` give the package's own answers in DuckDB, SQLite and PostgreSQL."""

import io
import json
import math
import sqlite3
from functools import cache
from itertools import takewhile

import cohorts
import numpy as np
import polars as pl
import pytest
from databases import ERRORS, opened
from polars.testing import assert_frame_equal
from support import python

import twocutoff_polars as tc
from twocutoff_polars._risk.boosting import Forest
from twocutoff_polars._sql import risk as trees
from twocutoff_polars._sql.dialects import DIALECTS

EXTREMES = [None, math.nan, math.inf, -math.inf, 0.0, -1.0, 5e-324, 1e-200, 1e-40, 9e29, -9e29]
CONFOUNDERS = ["c1", "c2", "c3", "c4", "c5", "kind"]
MODELS = {
    "plain": {},
    "sites": {"by": "site"},
    "two_keys": {"by": ["site", "c2"], "confounders": ["c1", "c5", "kind"]},
    "borrowed": {"by": "site", "borrow": True},
    "original": {"recipe": "original", "xgb_params": {"eta": 0.3}},
    "complete": {"complete_cases": True},
    "three_components": {"k": 3, "xgb_params": {"max_depth": 5, "max_cat_to_onehot": 1}},
    "falling": {"by": "site", "borrow": True, "biomarker": "falling"},
    "both_signs": {"biomarker": "centred", "confounders": []},
    "floor": {"outcome": "misread"},
    "borrowed_floor": {"outcome": "misread", "by": "site", "borrow": True},
}


@pytest.fixture(scope="module", params=DIALECTS)
def database(request):
    with opened(request.param) as database:
        yield database


def study(seed, sites=3, rows_per_site=1500):
    """Gaps and categories tell of the disease, so that the trees use them. Site 0 lacks the category "a"."""
    rows, rng = cohorts.cohort("nonlinear", sites, rows_per_site, seed), np.random.default_rng(seed)
    ill, site = rows["disease"].to_numpy(), rows["site"].to_numpy()
    kind = rng.integers(site == 0, 6)
    kind = np.where((rng.random(rows.height) < 0.4) & (ill == (rows["c1"].to_numpy() > 72)), 4, kind)

    def with_gaps(column, share):
        return column.set(pl.Series(rng.random(rows.height) < share), None)

    return rows.drop("true_risk").with_columns(
        with_gaps(rows["c3"], 0.03 + 0.1 * ill),
        with_gaps(rows["c5"], 0.1 - 0.08 * ill),
        c1=pl.col("c1") / 7 + 2000,  # far from 0, so that single precision shows
        kind=with_gaps(pl.Series(["a", "b'", 'c"', "d\\", "e f", "TRUE"]).gather(kind), 0.05),
        falling=1 / pl.col("marker"),
        centred=pl.col("marker").log() + 1.5,
        misread=ill ^ (rng.random(rows.height) < 0.05),
    )


@cache
def fitted(name):
    return tc.fit(study(1), **{"biomarker": "marker", "outcome": "disease", "confounders": CONFOUNDERS} | MODELS[name])


def on_risk(model):
    return tc.cutoffs(tc.cutoffs_empirical(model.data, "adjusted_risk", sens_target=0.97, spec_target=0.97))


def split_points(model):
    """Each numeric feature's, by the feature's place from the end."""
    for booster, _ in Forest.load(model._stored.trees[0], 0, 1).boosters:
        for tree in json.loads(booster.save_raw("json"))["learner"]["gradient_booster"]["model"]["trees"]:
            nodes = zip(
                *(tree[key] for key in ("left_children", "split_type", "split_indices", "split_conditions")),
                strict=True,
            )
            yield from (
                (at - booster.num_features(), point) for child, kind, at, point in nodes if child > 0 and not kind
            )


def awkward_rows(model, seed):
    """New rows with a site that is new, the study's own values, and values on splits and at the ends of the doubles."""
    rng, roles = np.random.default_rng(seed), model._stored.roles
    rows = pl.concat([study(seed, 4, 150), study(1).sample(300, seed=seed)]).drop("disease")
    rows = rows.with_columns(pl.col("kind").replace("TRUE", "true"))
    odd = {name: list(EXTREMES) for name in (roles.marker, "c1", "c3", "c5")}
    for place, point in set(split_points(model)):
        if -place <= len(roles.confounders) and (name := roles.confounders[place]) in odd:
            halfway = (float(np.float32(point)) + float(np.nextafter(np.float32(point), np.float32(-np.inf)))) / 2
            odd[name] += [point, halfway, math.nextafter(halfway, math.inf), math.nextafter(halfway, -math.inf)]
    odd |= {"kind": ["new", " a ", "A", "NA", "", None], "site": [None, 77]}
    for name, values in odd.items():
        places = np.flatnonzero(rng.random(rows.height) < (0.3 if len(values) > len(EXTREMES) else 0.08))
        drawn = pl.Series([values[i] for i in rng.integers(len(values), size=len(places))], dtype=rows[name].dtype)
        rows = rows.with_columns(rows[name].clone().scatter(places, drawn))
    return rows


def answers(database, rows, cutoffs, model=None, table="samples"):
    database.load(rows, table)
    return database.run(tc.to_sql(cutoffs, model=model, table=table, dialect=database.dialect))


def zones_in(database, rows, cutoffs, model=None):
    return answers(database, rows, cutoffs, model)["zone"].to_list()


def assert_same_risks(found, expected):
    np.testing.assert_allclose(found.cast(pl.Float64).to_numpy(), expected.to_numpy(), rtol=0, atol=1e-5)


def assert_accepted(database, cutoffs, model=None):
    """The cases pass after a trip through a CSV file."""
    cases = pl.read_csv(io.StringIO(tc.acceptance_cases(cutoffs, model=model).write_csv()), infer_schema_length=None)
    found = answers(database, cases, cutoffs, model)
    assert found["zone"].to_list() == cases["expected_zone"].to_list()
    assert set(cases["expected_zone"]) == {"Negative", "Indeterminate", "Positive", None}
    if model:
        assert_same_risks(found["adjusted_risk"], cases["expected_risk"])


def rule(low=0.223, high=0.378, **columns):
    return pl.DataFrame({"biomarker": ["x"], "direction": "higher", "c_L": low, "c_H": high, **columns})


@pytest.mark.slow
@pytest.mark.parametrize("seed", [2, 3])
@pytest.mark.parametrize("name", MODELS)
def test_risks_and_zones_are_those_of_predict_and_classify(database, name, seed):
    model = fitted(name)
    rows, cutoffs = awkward_rows(model, seed), on_risk(model)
    expected = tc.classify(model.predict(rows), "adjusted_risk", cutoffs=cutoffs)
    found = answers(database, rows, cutoffs, model)
    assert found.columns == [*rows.columns, "adjusted_risk", "zone"]
    assert_same_risks(found["adjusted_risk"], expected["adjusted_risk"])
    gaps = ((expected["adjusted_risk"] - expected[end]).abs() for end in ("c_L", "c_H"))
    clear = pl.select(pl.min_horizontal(gaps) > 1e-5).to_series().fill_null(True)
    assert found["zone"].filter(clear).to_list() == expected["zone"].filter(clear).to_list()
    assert min(clear.mean(), 2 * expected["zone"].is_not_null().mean()) > 0.9


def test_those_models_have_every_part():
    assert all(fitted(name).summary()["rounds"].max() > 0 for name in MODELS if name != "both_signs")
    assert all(fitted(name)._stored.newcomers for name in ("borrowed", "falling"))
    floored = fitted("floor")._stored.scorers[0], fitted("borrowed_floor")._stored.newcomers[0]
    assert all(0.03 < scorer.link.floor < scorer.link.ceiling < 0.97 for scorer in floored)
    assert fitted("falling").summary()["direction"][0] == "lower"
    assert fitted("plain")._stored.scorers[0].base_margin.design.products
    query = tc.to_sql(on_risk(model := fitted("three_components")), model=model)
    assert all(part in query for part in ("x6_kind IN (", "NOT x6_kind IN (", "x5_c5 < ", "x5_c5 >= "))


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_acceptance_cases_pass_with_cutoffs_on_risk(database, name):
    assert_accepted(database, on_risk(fitted(name)), fitted(name))


def test_a_reversed_site_and_one_that_could_not_be_fitted(database):
    rows = study(4, 7, 300)
    reversed_at_5 = pl.when(site=5).then(1 - pl.col("disease")).otherwise("disease")
    rows = rows.with_columns(disease=reversed_at_5).with_columns(disease=pl.when(pl.col("site") < 6).then("disease"))
    for borrow in (False, True):
        model = tc.fit(rows, "marker", "disease", ["c1", "kind"], by="site", borrow=borrow)
        cutoffs = rule(0.1, 0.8, biomarker=["marker"], applies_to="risk")
        expected = model.predict(rows)["adjusted_risk"]
        assert expected.null_count() == (0 if borrow else 300)
        assert_same_risks(answers(database, rows, cutoffs, model)["adjusted_risk"], expected)


@pytest.mark.slow
@pytest.mark.parametrize("closed", ["both", "left", "right", "none", "positive"])
@pytest.mark.parametrize("direction", ["higher", "lower"])
def test_values_on_and_beside_cutoffs(database, direction, closed):
    values = [near for at in (0.223, 0.378) for near in (math.nextafter(at, 0), at, math.nextafter(at, 1))]
    rows = pl.DataFrame({"x": [*values, *EXTREMES]})
    for pair in [(0.223, 0.378), (0.223, 0.223), (-math.inf, 0.378), (0.223, math.inf), (math.inf, math.inf)]:
        cutoffs = rule(*pair, direction=direction, closed=closed)
        assert zones_in(database, rows, cutoffs) == tc.classify(rows, "x", cutoffs=cutoffs)["zone"].to_list()


def test_cutoffs_whose_digits_sqlite_misreads(database):
    lows = np.random.default_rng(0).lognormal(size=20_000).round(6).tolist()
    reader = sqlite3.connect(":memory:")
    lows = [*(low for low in lows if reader.execute(f"SELECT {low}").fetchone() != (low,)), lows[0]]
    reader.close()
    for low in lows:
        assert zones_in(database, pl.DataFrame({"x": [low]}), rule(low, low)) == ["Indeterminate"]


@pytest.mark.slow
@pytest.mark.parametrize("marker", ["ptau217", "ab_ratio"])
@pytest.mark.parametrize("vary_with", [None, ["egfr"], ["sex", "egfr", "age"]])
def test_cutoffs_by_site_and_band(database, marker, vary_with):
    rows = tc.datasets.registry(3, 2500, seed=2)
    derived = tc.cutoffs_empirical(
        rows.filter(pl.col("site") != "S3"), marker, "amyloid", by="site", vary_with=vary_with
    )
    cutoffs = tc.cutoffs(derived)
    rows = rows.sample(1500, seed=0).with_columns(sex=pl.when(pl.col("id") % 9 > 0).then("sex").otherwise(pl.lit("X")))
    assert zones_in(database, rows, cutoffs) == tc.classify(rows, marker, cutoffs=cutoffs)["zone"].to_list()
    assert_accepted(database, cutoffs)


def test_bands_with_gaps_between_them(database):
    bands = {"egfr_from": [None, 60.0, 60.0], "egfr_below": [45.0, None, None], "sex_is": [None, "F", "M"]}
    cutoffs = rule([1.0, 2.0, 3.0], [4.0, 5.0, 6.0], biomarker=["x"] * 3, **bands)
    rows = pl.DataFrame({"x": [1.5, 2.5, 5.5]}).join(pl.DataFrame({"sex": ["F", "M", "X", None]}), how="cross")
    rows = rows.join(pl.DataFrame({"egfr": [44.9, 45.0, 60.0, None, math.nan, math.inf]}), how="cross")
    assert zones_in(database, rows, cutoffs) == tc.classify(rows, "x", cutoffs=cutoffs)["zone"].to_list()
    assert_accepted(database, cutoffs)


def test_cutoffs_on_the_marker_with_a_model_for_the_risk(database):
    model = fitted("falling")
    cutoffs = tc.cutoffs(tc.cutoffs_empirical(model.data, by=[], vary_with="c5"))
    rows = awkward_rows(model, 4)
    found, expected = (
        answers(database, rows, cutoffs, model),
        tc.classify(model.predict(rows), "falling", cutoffs=cutoffs),
    )
    assert found["zone"].to_list() == expected["zone"].to_list()
    assert_same_risks(found["adjusted_risk"], expected["adjusted_risk"])
    assert_accepted(database, cutoffs, model)


@pytest.mark.slow
@pytest.mark.parametrize("shape", ["wide", "long"])
def test_one_of_several_biomarkers(database, shape, registry):
    markers, rows = ["ptau217", "ab_ratio"], registry
    if shape == "long":
        rows = registry.unpivot(markers, index=["site", "age", "amyloid"], variable_name="test", value_name="result")
    roles = {"biomarker": "result", "biomarker_name": "test"} if shape == "long" else {"biomarker": markers}
    model = tc.fit(rows, **roles, outcome="amyloid", confounders=["age"], by="site")
    with pytest.raises(tc.OptionError, match="one biomarker"):
        tc.to_sql(on_risk(model), model=model)
    cutoffs, predicted = on_risk(model).filter(biomarker="ab_ratio"), model.predict(rows)
    if shape == "long":
        expected = predicted.select(pl.when(test="ab_ratio").then("adjusted_risk")).to_series()
    else:
        expected = predicted.filter(biomarker="ab_ratio")["adjusted_risk"]
    assert_same_risks(answers(database, rows, cutoffs, model)["adjusted_risk"], expected)
    assert_accepted(database, cutoffs, model)


def test_names_and_labels_stay_text(database, registry):
    names = {"ptau217": 'p"tau\n -- %s', "site": "it's ?", "age": "marker", "sex": "whole_row", "egfr": "source"}
    sites = {"S1": "St Mary's'); DROP TABLE x; --", "S2": "a\\'b\"\n  é $1", "S3": None}
    rows = registry.with_columns(pl.col("site").replace(sites), model=1.0, measured=2.0, tc_inputs=3.0).rename(names)
    model = tc.fit(rows, names["ptau217"], "amyloid", ["marker", "whole_row", "source"], by=names["site"])
    expected = tc.classify(model.predict(rows), "adjusted_risk", cutoffs=on_risk(model))
    found = answers(database, rows, on_risk(model), model, table='my "new"; results')
    assert_frame_equal(found[rows.columns], rows, check_dtypes=False)
    assert_same_risks(found["adjusted_risk"], expected["adjusted_risk"])
    assert found["zone"].to_list() == expected["zone"].to_list()
    assert found["zone"].null_count() == 0


def test_other_column_types(database):
    rows = study(5, 2, 600).with_columns(pl.col("c2").cast(pl.Boolean), pl.col("marker").round(3))
    model = tc.fit(rows, "marker", "disease", ["c1", "c2", "c4"], by="site")
    cutoffs, expected = on_risk(model), model.predict(rows)["adjusted_risk"]
    for types in ({}, {"c1": pl.Float32, "site": pl.Float64}, dict.fromkeys(["marker", "c1", "c2", "site"], pl.String)):
        assert_same_risks(answers(database, rows.cast(types), cutoffs, model)["adjusted_risk"], expected)


def test_a_single_precision_marker_counts_as_it_prints(database):
    if database.dialect == "sqlite":
        pytest.skip("SQLite has no single precision")
    rows = pl.DataFrame({"x": [0.223, 0.378]}, {"x": pl.Float32})
    assert zones_in(database, rows, rule(closed="none")) == ["Negative", "Positive"]


def test_text_is_read_as_a_number_or_as_missing_or_stops_the_query(database):
    rows = pl.DataFrame({"x": ["0.1", " 0.378 ", "1e1", "", "NA", None]})
    assert zones_in(database, rows, rule()) == ["Negative", "Indeterminate", "Positive", None, None, None]
    for text in (">5", "0,5", "5 pg/mL", "1_0", "0x10"):
        with pytest.raises(ERRORS, match=text):
            zones_in(database, pl.DataFrame({"x": [text]}), rule())


@pytest.mark.parametrize("taken", ["zone", "adjusted_risk"])
def test_a_table_that_has_a_result_already_stops_the_query(database, taken):
    model = fitted("plain")
    with pytest.raises(ERRORS, match=f"(?i)(ambiguous|duplicate).*{taken}|{taken}.*ambiguous"):
        answers(database, study(2, 1, 5).with_columns(pl.lit(0.5).alias(taken)), on_risk(model), model)


def test_a_column_that_the_table_lacks_stops_the_query(database):
    with pytest.raises(ERRORS, match="site"):
        zones_in(database, pl.DataFrame({"x": [1.0]}), rule(site="S1"))


def test_a_table_in_a_schema(database):
    database.load(pl.DataFrame({"x": [1.0]}))
    table = "public.samples" if database.dialect == "postgres" else "main.samples"
    assert database.run(tc.to_sql(rule(), table=table, dialect=database.dialect)).rows() == [(1.0, "Positive")]


@pytest.mark.slow
def test_more_trees_than_an_expression_has_levels(database):
    options = {"recipe": "original", "by": "site", "xgb_params": {"eta": 0.005, "max_depth": 1}}
    model = tc.fit(rows := study(6, 3, 200), "marker", "disease", ["c1"], **options)
    assert model.summary()["rounds"].sum() > 1000
    found = answers(database, rows, rule(0.2, 0.6, biomarker=["marker"], applies_to="risk"), model)
    assert_same_risks(found["adjusted_risk"], model.predict(rows)["adjusted_risk"])


def deep_model(depth):
    options = {
        "recipe": "original",
        "by": "site",
        "xgb_params": {"max_depth": depth, "min_child_weight": 0, "eta": 0.5},
    }
    return tc.fit(study(7, 2, 1500), "marker", "disease", CONFOUNDERS, **options)


@pytest.mark.slow
def test_trees_as_deep_as_the_limit_run(database):
    model, rows = deep_model(DIALECTS[database.dialect].deepest_tree), study(8, 2, 100)
    found = answers(database, rows, rule(0.2, 0.6, biomarker=["marker"], applies_to="risk"), model)
    assert_same_risks(found["adjusted_risk"], model.predict(rows)["adjusted_risk"])


def test_many_categories_need_no_join(database):
    rows = study(9, 1, 4000).with_columns(kind=pl.format("k{}", (pl.col("c3").fill_null(0) * 10).cast(int) % 40))
    rows = rows.with_columns(disease=pl.col("disease") | pl.col("kind").str.contains("[137]$").cast(int))
    model = tc.fit(rows, "marker", "disease", ["kind"], recipe="original", xgb_params={"eta": 0.5})
    cutoffs = rule(0.2, 0.6, biomarker=["marker"], applies_to="risk")
    assert_same_risks(answers(database, rows, cutoffs, model)["adjusted_risk"], model.predict(rows)["adjusted_risk"])
    if database.dialect == "duckdb":
        plan = database.connection.execute(f"EXPLAIN (FORMAT JSON) {tc.to_sql(cutoffs, model=model)}").fetchall()
        assert "JOIN" not in plan[0][1]


def test_a_model_past_the_limits_is_refused(monkeypatch):
    cutoffs = rule(0.2, 0.6, biomarker=["marker"], applies_to="risk")
    with pytest.raises(tc.OptionError, match="depth 12, and the limit for SQLite"):
        tc.to_sql(cutoffs, model=deep_model(12), dialect="sqlite")
    monkeypatch.setattr(trees, "_MOST_SPLITS", 10)
    with pytest.raises(tc.OptionError, match="splits, and the limit for a query is 10"):
        tc.to_sql(cutoffs, model=fitted("plain"))


@pytest.mark.parametrize(
    ("cutoffs", "options", "message"),
    [
        (rule(applies_to="risk"), {}, "pass the model"),
        (rule(method="empirical_risk"), {}, "pass the model"),
        (rule(), {"model": "model.zip"}, "result of fit"),
        (rule(), {"dialect": "oracle"}, "dialect must be"),
        (rule(), {"table": "lab."}, "table must be"),
        (rule(site="a\0b"), {}, "NUL"),
        (rule().drop("biomarker"), {}, "needs a column 'biomarker'"),
        (rule().drop("direction"), {}, "direction"),
        (rule().clear(), {}, "no rows"),
        (rule(2.0, 1.0), {}, "must not be above"),
        (pl.concat([rule(), rule()]), {}, "more than one row"),
        (pl.concat([rule(applies_to="risk"), rule(applies_to="biomarker")]), {}, "several values"),
    ],
)
def test_refusals(cutoffs, options, message):
    with pytest.raises(tc.TwoCutoffError, match=message):
        tc.to_sql(cutoffs, **options)


def test_refusals_with_a_model(zones):
    for cutoffs, message in [(rule(), "applies_to"), (rule(applies_to="risk"), "model is for"), (zones, "patients")]:
        with pytest.raises(tc.OptionError, match=message):
            tc.to_sql(cutoffs, model=fitted("plain"))


def test_cases_lie_close_to_each_cutoff_on_risk_on_both_sides():
    cases, cutoffs = tc.acceptance_cases(on_risk(model := fitted("sites")), model=model), on_risk(model)
    assert cases.height < 300
    assert all(column.null_count() for column in cases)
    for site, *pair in cutoffs["site", "c_L", "c_H"].rows():
        for cutoff in pair:
            gaps = cases.filter(site=site)["expected_risk"] - cutoff
            assert (gaps.is_between(-0.02, -1e-5).any(), gaps.is_between(1e-5, 0.02).any()) == (True, True)


def test_cases_need_no_patients_row_and_repeat_none(tmp_path):
    model = fitted("sites")
    model.save(tmp_path / "model.zip")
    cases = tc.acceptance_cases(on_risk(model), model=model)
    assert_frame_equal(tc.acceptance_cases(on_risk(model), model=tc.load(tmp_path / "model.zip")), cases)
    assert cases.join(model.data, ["c1", "c3", "c5"]).is_empty()
    assert cases.join(model.data, "marker").is_empty()


def test_sqlglot_is_imported_on_use():
    assert python("import sys, twocutoff_polars as tc; tc.to_sql; print('sqlglot' in sys.modules)") == "False\n"


def test_labels_in_a_decimal_column_or_before_a_line_end_and_a_note_beside_the_cutoffs(database):
    table = pl.DataFrame(
        {"biomarker": "x", "site": [1, 10], "method": "fixed", "direction": "higher", "c_L": [1, 5], "c_H": 7}
    )
    rows = pl.DataFrame({"x": 3.0, "site": pl.Series([1, 10]).cast(pl.Decimal(6, 2))})
    assert zones_in(database, rows, table.with_columns(approved_by=pl.lit("board"))) == ["Indeterminate", "Negative"]
    rows = pl.DataFrame({"x": 3.0, "sex": ["F\r", "\tM"]})
    assert zones_in(database, rows, table.drop("site").with_columns(sex_is=pl.Series(["F", "M"]))) == [
        "Indeterminate",
        "Negative",
    ]


@pytest.mark.parametrize("column", ["marker", "c1"])
def test_a_size_that_predict_refuses_stops_the_query(database, column):
    model, rows = fitted("plain"), study(2, 1, 5).with_columns(pl.lit(8.98846567431158e307).alias(column))
    with pytest.raises(tc.DataError, match="in size"):
        model.predict(rows)
    with pytest.raises(ERRORS, match="too large to be a measurement"):
        answers(database, rows, on_risk(model), model)


@pytest.mark.slow
@pytest.mark.parametrize(("marker", "eta"), [("ab_ratio", 0.05), ("ptau217", 0.01)])
def test_tied_risks_on_a_cutoff_have_one_zone_in_the_data_the_prediction_and_the_query(database, marker, eta):
    rows = tc.datasets.registry(3, 300, seed=1).with_columns(pl.col("ptau217").round(1), pl.col("ab_ratio").round(2))
    model = tc.fit(rows, marker, "amyloid", ["apoe4"], by="site", recipe="original", xgb_params={"eta": eta})
    assert model.data["adjusted_risk"].equals(model.predict(rows)["adjusted_risk"])
    zones = tc.cutoffs_empirical(model.data, "adjusted_risk", estimator="sample")  # on an observed risk
    assert (zones["adjusted_risk"] - zones["c_L"]).abs().lt(1e-12).sum() > 3
    assert zones_in(database, rows, tc.cutoffs(zones), model) == zones["zone"].to_list()


def test_every_risk_counts_as_on_a_cutoff_that_equals_it_after_many_rounds():
    rows = tc.datasets.registry(1, 3000).select("ptau217", "amyloid", "age", "egfr")
    model = tc.fit(rows, "ptau217", "amyloid", ["age", "egfr"], recipe="original", xgb_params={"eta": 0.005})
    assert model.summary()["rounds"][0] == 500
    risks = model.data["adjusted_risk"]
    cutoffs = rule(risks, risks, biomarker=["ptau217"] * len(risks), applies_to="risk", ward=range(len(risks)))[::10]
    with opened("sqlite") as database:
        found = zones_in(database, rows.with_columns(ward=pl.int_range(pl.len()))[::10], cutoffs, model)
    assert set(found) == {"Indeterminate"}


@pytest.mark.slow
def test_postgresql_gives_the_same_zones_when_it_compiles_the_query(registry):
    model = tc.fit(registry, "ptau217", "amyloid", ["age", "sex", "egfr"], by="site")
    rows = tc.datasets.registry(3, 12_000)
    expected = tc.classify(model.predict(rows), "adjusted_risk", cutoffs=on_risk(model))["zone"].to_list()
    with opened("postgres") as database:
        if database.connection.execute("SELECT pg_jit_available()").fetchall() != [(True,)]:
            pytest.skip("this PostgreSQL has no JIT")
        database.load(rows)
        database.connection.execute("ANALYZE")
        query = tc.to_sql(on_risk(model), model=model, dialect="postgres")
        assert ("JIT:",) in database.connection.execute(f"EXPLAIN {query}").fetchall()
        assert database.run(query)["zone"].to_list() == expected


def test_the_comment_says_what_a_laboratory_needs_and_keeps_names_as_text(database):
    name = "x\r*/ SELECT 1; \n\u2028--"
    query = tc.to_sql(cutoffs := rule(biomarker=[name], site="S1"), dialect=database.dialect)
    comment = " ".join(line[3:] for line in takewhile(lambda line: line.startswith("-- "), query.splitlines()))
    assert all(part in comment for part in (json.dumps(name), '"site"', "units", "acceptance cases"))
    assert ("SET jit = off" in comment) == (database.dialect == "postgres")
    assert zones_in(database, pl.DataFrame({name: 0.5, "site": "S1"}), cutoffs) == ["Positive"]


def test_patients_whose_risk_is_the_cutoff_keep_their_zone(database):
    data = tc.datasets.registry(1, 3000).with_columns(pl.col("ptau217").round(1))
    model = tc.fit(data, "ptau217", "amyloid", ["apoe4"], recipe="original")
    zones = tc.cutoffs_empirical(model.predict(data), "adjusted_risk", "amyloid")
    assert (zones["adjusted_risk"] - zones["c_L"]).abs().lt(1e-12).sum() > 10
    assert zones_in(database, data["ptau217", "apoe4"], tc.cutoffs(zones), model=model) == zones["zone"].to_list()
