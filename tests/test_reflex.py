"""A second test for the gray zone."""

import io
import math
import warnings

import duckdb
import numpy as np
import polars as pl
import pytest
from databases import opened
from polars.testing import assert_frame_equal
from reflex_study import DESIGNS, Design, delivered
from statsmodels.stats.proportion import proportion_confint
from support import DATA, needs_data, read

import twocutoff_polars as tc
from twocutoff_polars._sql.dialects import DIALECTS

STAGES = ["c_L", "c_H", "second_c_L", "second_c_H"]


@pytest.fixture(scope="module")
def rows():
    """The second test falls with disease, and some lack it."""
    rows = tc.datasets.registry(2, 900, seed=4)
    return rows.with_columns(pl.when(pl.col("id") % 10 > 0).then("ab_ratio"))


@pytest.fixture(scope="module")
def pathway(rows):
    return reflex(rows, by="site")


def reflex(rows, **options):
    return tc.cutoffs_reflex(rows, "ptau217", "ab_ratio", "amyloid", **options)


def through_csv(frame):
    return pl.read_csv(io.StringIO(frame.write_csv()), infer_schema_length=None)


def test_the_cutoffs_are_type_6_quantiles_that_share_the_errors():
    rows, _ = Design(rows=1000).studies(1, np.random.default_rng(1))
    found = tc.cutoffs_reflex(rows, "first", "second", "ill", sens_target=0.9, first_share=0.3).row(0, named=True)
    gray = rows.filter(pl.col("first").is_between(found["c_L"], found["c_H"]))
    for ill, sign, errors, name in ((True, 1, 0.1, "c_L"), (False, -1, 0.05, "c_H")):
        first, second = sign * rows.filter(ill=ill)["first"], sign * gray.filter(ill=ill)["second"]
        rank = 0.7 * errors * (len(first) + 1)
        assert sign * found[name] == pytest.approx(np.quantile(first, 0.3 * errors, method="weibull"))
        expected = np.quantile(second, rank / (len(second) + 1), method="weibull")
        assert sign * found[f"second_{name}"] == pytest.approx(expected)


@pytest.mark.slow
@pytest.mark.parametrize("correlation", [0.3, 0.6])
@pytest.mark.parametrize("name", [name for name in DESIGNS if name not in ("100 people", "200 people")])
def test_the_pathway_delivers_both_targets(name, correlation):
    design = Design(correlation=correlation, **DESIGNS[name])
    sensitivity, specificity, _, gray, alone, flagged = delivered(design, 100 if design.rows > 400 else 300, seed=7)
    if "upper half" in name:
        assert flagged > 0.9
        return
    assert (sensitivity, specificity) == pytest.approx((0.95, 0.95), abs=0.007)
    assert flagged < 0.05
    assert gray < alone / (2 if (name, correlation) == ("400 people", 0.3) else 1.5)


def test_a_small_study_keeps_its_target_by_not_ruling_out_twice():
    sensitivity, specificity, *_, flagged = delivered(Design(rows=100), 100, people=5000)
    assert min(sensitivity, specificity) > 0.945
    assert flagged > 0.5


def test_the_zones_follow_both_stages_and_nobody_vanishes(rows, pathway):
    first = pl.col("ptau217").twocutoff.zone("c_L", "c_H")
    second = pl.col("ab_ratio").twocutoff.zone("second_c_L", "second_c_H", direction="lower")
    needs = first == "Indeterminate"
    expected = pathway.select(zone=pl.when(needs).then(second.fill_null(first)).otherwise(first), reflex=needs)
    assert_frame_equal(pathway.select("zone", "reflex"), expected)
    assert pathway["id"].equals(rows["id"])
    assert set(pathway.filter("reflex", pl.col("ab_ratio").is_null())["zone"]) == {"Indeterminate"}
    assert pathway.select("direction", "second_direction").unique().rows() == [("higher", "lower")]


def test_the_result_depends_on_no_order_no_other_site_and_no_second_test_outside_the_gray_zone(rows, pathway):
    assert_frame_equal(reflex(rows.reverse().lazy(), by="site").collect().reverse(), pathway)
    assert reflex(rows.filter(site="S2"))[STAGES].row(0) == pathway.filter(site="S2")[STAGES].row(0)
    only_gray = rows.with_columns(pl.when(pathway["reflex"]).then("ab_ratio"))
    assert_frame_equal(reflex(only_gray, by="site")["zone", *STAGES], pathway["zone", *STAGES])


def test_each_test_has_its_own_direction_and_the_labels_are_honoured(rows, pathway):
    turned = rows.with_columns(-pl.col("ptau217", "ab_ratio"), pl.col("amyloid").replace_strict({1: "A", 0: "B"}))
    for direction in (None, {"ptau217": "lower", "AB_ratio": "higher"}):
        found = reflex(turned, by="site", positive="A", direction=direction)
        assert found["zone"].equals(pathway["zone"])
        assert found["second_c_L"].equals(-pathway["second_c_H"])
    with pytest.warns(tc.TwoCutoffWarning, match="second_direction_unclear"):
        assert reflex(rows, direction="higher")["second_direction"][0] == "higher"


def test_whole_weights_count_as_copies(rows):
    rows = rows.with_columns(w=1 + pl.col("id") % 3)
    copies = rows.with_columns(copy=pl.int_ranges("w")).explode("copy")
    weighted, copied = reflex(rows, weights="w"), reflex(copies, subject="id")
    assert weighted[STAGES].row(0) == pytest.approx(copied[STAGES].row(0), rel=0.02)
    assert tc.evaluate(weighted)["pct_reflex"].item() == pytest.approx(tc.evaluate(copied)["pct_reflex"].item(), abs=1)


def test_only_the_train_rows_set_the_cutoffs(rows):
    split = tc.adjust(rows, "ptau217", "amyloid", ["age"], validate=True)
    zones = tc.cutoffs_reflex(split, "ptau217", "ab_ratio")
    assert zones[STAGES].row(0) == reflex(rows.filter(split["split"] == "train"))[STAGES].row(0)
    assert tc.evaluate(zones)["apparent"].to_list() == [True, False]


def test_verification_that_only_the_second_test_decided_stops_the_default():
    rng = np.random.default_rng(0)
    rows, _ = Design(rows=6000).studies(1, rng)
    hidden = (rows["second"] < 1.2 * rows["first"] + 0.1) & pl.Series(rng.random(6000) < 0.8)
    rows = rows.with_columns(pl.when(~hidden).then("ill"))
    with pytest.raises(tc.DataError, match="Having an outcome depends on"):
        tc.cutoffs_reflex(rows, "first", "second", "ill")
    zones = tc.cutoffs_reflex(rows, "first", "second", "ill", verification="correct")
    assert tc.evaluate(zones)["pct_reflex"].item() == pytest.approx(100 * zones["reflex"].mean())


def test_ordinary_data_raises_no_flag():
    rows = tc.datasets.registry(2, 900, seed=4)  # a tenth lack the second test
    with warnings.catch_warnings(action="error"):
        assert set(tc.cutoffs(reflex(rows, by="site"))["flags"]) == {""}


def test_the_summaries_describe_the_final_zones(pathway):
    site = pathway.filter(site="S1")
    known = site.drop_nulls(["amyloid", "zone"])
    found = tc.evaluate(site).row(0, named=True)
    assert found["pct_reflex"] == pytest.approx(100 * known["reflex"].mean())
    assert found["rule_out_sensitivity"] == pytest.approx((known.filter(amyloid=1)["zone"] != "Negative").mean())
    limits = tc.intervals(site).filter(metric="pct_reflex")["lower", "upper"].row(0)
    wilson = proportion_confint(known["reflex"].sum(), known.height, method="wilson")
    assert limits == pytest.approx(100 * np.array(wilson))
    assert (
        tc.tabulate(tc.intervals(site))
        .filter(metric="pct_reflex")["estimate"]
        .item()
        .startswith(f"{found['pct_reflex']:.1f} (")
    )
    assert (
        tc.count_zones(site)["n"].to_list() == site["zone"].drop_nulls().value_counts().sort("zone")["count"].to_list()
    )
    at_half = tc.evaluate(site, prevalence=0.5)["pct_reflex"].item()
    assert at_half == pytest.approx(100 * known.group_by("amyloid").agg(pl.mean("reflex"))["reflex"].mean())
    assert tc.verdict(site)["target"].to_list() == [0.95, 0.95]


def test_no_target_is_met_where_the_second_test_was_seldom_done(rows):
    new = tc.datasets.registry(3, 4000).with_columns(pl.col("ab_ratio") * 1.15)
    few = new.with_columns(pl.when(pl.col("id") % 20 == 0).then("ab_ratio"))
    all_tested, seldom = (
        tc.classify(own, "ptau217", cutoffs=tc.cutoffs(reflex(rows)), outcome="amyloid") for own in (new, few)
    )
    assert tc.verdict(all_tested)["verdict"][0] == "missed"
    assert tc.verdict(seldom)["verdict"].to_list() == ["cannot be told"] * 2
    assert [tc.evaluate(own)["flags"].item() for own in (all_tested, seldom)] == ["", "second_missing"]


@pytest.mark.parametrize("coarse", [pl.col("ab_ratio").lt(0.09).cast(pl.Int8), pl.col("ab_ratio").clip(0.088)])
def test_a_second_test_that_cannot_settle_one_side_is_flagged(rows, coarse):
    with pytest.warns(tc.TwoCutoffWarning, match="second_unreachable"):
        reflex(rows.with_columns(coarse))


def test_codes_in_the_second_test_are_listed(rows):
    with pytest.warns(tc.TwoCutoffWarning, match="(?s)missing_codes.*'ab_ratio'"):
        zones = reflex(rows.with_columns(pl.col("ab_ratio").fill_null(-999)))
    assert tc.audit(zones)["missing_codes"].item().startswith("ab_ratio=-999")


def test_cross_validation_derives_both_stages_again(rows):
    held = tc.cross_validate(reflex(rows), leave_out="site")
    frozen = tc.classify(rows.filter(site="S1"), "ptau217", cutoffs=tc.cutoffs(reflex(rows.filter(site="S2"))))
    assert_frame_equal(held.filter(site="S1")["zone", "reflex", *STAGES], frozen["zone", "reflex", *STAGES])
    assert tc.evaluate(held)["method", "apparent"].row(0) == ("reflex_cv", False)


def test_it_is_compared_with_one_test(rows):
    two, one = reflex(rows), tc.cutoffs_empirical(rows, "ptau217", "amyloid")
    found = tc.compare_rules(two, one).filter(metric="pct_indeterminate").row(0, named=True)
    gray = tc.compare(two, one)["pct_indeterminate"]
    assert found["difference"] == pytest.approx(gray[0] - gray[1])
    assert found["lower"] < found["difference"] < found["upper"]


def test_a_later_step_forgets_the_second_test(rows, pathway):
    assert_frame_equal(
        tc.cutoffs_empirical(pathway),
        tc.cutoffs_empirical(rows, "ptau217", "amyloid", by="site"),
        check_column_order=False,
    )


def test_the_table_has_a_row_for_each_stage_and_survives_csv(rows, pathway):
    table = tc.cutoffs(pathway)
    assert table["biomarker", "site", "reflex_stage", "direction"].rows() == [
        (name, site, stage, way)
        for site in ("S1", "S2")
        for name, stage, way in (("ptau217", 1, "higher"), ("ab_ratio", 2, "lower"))
    ]
    again = tc.classify(rows.drop("amyloid"), "ptau217", cutoffs=through_csv(table).reverse())
    assert_frame_equal(again["zone", "reflex", *STAGES], pathway["zone", "reflex", *STAGES])
    assert_frame_equal(tc.cutoffs(again)["c_L", "c_H", "reflex_stage"], table["c_L", "c_H", "reflex_stage"])
    assert_frame_equal(tc.evaluate(through_csv(pathway)), tc.evaluate(pathway))


def test_a_delivery_without_second_results_says_who_needs_one(rows, pathway):
    table, new = tc.cutoffs(pathway), rows.drop("ab_ratio", "amyloid")
    with pytest.raises(tc.OptionError, match="add it as nulls"):
        tc.classify(new, "ptau217", cutoffs=table)
    with warnings.catch_warnings(action="error"):
        zones = tc.classify(new.with_columns(pl.lit(None).alias("ab_ratio")), "ptau217", cutoffs=table)
    assert zones["reflex"].equals(pathway["reflex"])
    assert (zones["zone"] == "Indeterminate").equals(zones["reflex"])


def test_a_second_test_in_the_wrong_unit_is_caught(rows, pathway):
    with pytest.warns(tc.TwoCutoffWarning, match="far_from_study"):
        tc.classify(rows.with_columns(pl.col("ab_ratio") * 1000), "ptau217", cutoffs=tc.cutoffs(pathway))


@pytest.mark.parametrize("dialect", DIALECTS)
def test_the_databases_give_the_same_zones(dialect, rows, pathway):
    table = tc.cutoffs(pathway)
    table = through_csv(pl.concat([table, tc.cutoffs(reflex(rows))], how="diagonal"))
    first, second = (
        [None, math.inf, *(np.nextafter(c, way * c) for c in [*own["c_L"], *own["c_H"]] for way in (0, 1, 2))]
        for own in table.partition_by("reflex_stage")
    )
    grid = pl.DataFrame({"site": ["S1", "S2", "new"]})
    for name, values in (("ptau217", first), ("ab_ratio", second)):
        grid = grid.join(pl.DataFrame({name: values}), how="cross")
    expected, cases = tc.classify(grid, "ptau217", cutoffs=table), tc.acceptance_cases(table)
    assert set(cases["expected_zone"]) == set(expected["zone"]) == {"Negative", "Indeterminate", "Positive", None}
    assert tc.classify(cases, "ptau217", cutoffs=table)["zone"].equals(cases["expected_zone"])
    query = f'SELECT "row", reflex, zone FROM ({tc.to_sql(table, dialect=dialect)}) AS triage'
    with opened(dialect) as database:
        database.load(grid)
        found = database.run(query)
    assert found["zone"].to_list() == expected["zone"].to_list()
    assert found["reflex"].cast(pl.Boolean).to_list() == expected["reflex"].to_list()


def test_the_mirror_holds_both_stages(rows):
    model = tc.fit(rows, "ptau217", "amyloid", ["age"], by="site")
    zones, samples = tc.cutoffs_reflex(model.data, "ptau217", "ab_ratio"), rows.to_arrow()
    with duckdb.connect() as database:
        tc.to_duckdb(zones, database, model=model)
        database.register("samples", samples)
        stored = database.sql("SELECT reflex, second_value FROM tc_subjects ORDER BY row_index").fetchall()
        assert stored == zones["reflex", "ab_ratio"].rows()
        shares = database.sql("SELECT pct_reflex FROM tc_performance ORDER BY group_label").pl()
        assert_frame_equal(shares, tc.evaluate(zones).select("pct_reflex"))
        assert database.sql("FROM tc_comparison").pl().height == 2
        frozen = tc.classify(rows, "ptau217", cutoffs=database.sql("FROM tc_cutoffs").pl())
        assert frozen["zone"].equals(zones["zone"])
        found = database.sql("SELECT zone FROM tc_classify('samples') ORDER BY id").pl()
    assert found["zone"].to_list() == zones.sort("id")["zone"].to_list()


def test_the_report_draws_the_flow(rows, tmp_path):
    named = tc.cutoffs_reflex(rows.rename({"ab_ratio": "<b>"}), "ptau217", "<b>", "amyloid")
    tc.report(named, tmp_path / "report.html")
    page, sent = (tmp_path / "report.html").read_text(encoding="utf-8"), named.filter("reflex")
    assert f"Sent on to &lt;b&gt;</strong><br>{sent.height}</div>" in page
    assert f"Not measured, so Indeterminate</strong><br>{sent['<b>'].null_count()} <" in page
    settled = sent.filter(zone="Positive")
    assert f'<br>{settled.height} <span class="small"><br>{settled["amyloid"].sum()} with disease' in page
    assert "Anything else goes on to &lt;b&gt;. A value of &lt;b&gt; below" in page
    assert "<b>" not in page


def test_monitor_watches_the_first_test(rows, pathway):
    new = tc.classify(rows.drop("amyloid"), "ptau217", cutoffs=tc.cutoffs(pathway))
    found = tc.monitor(new, tc.baseline(pathway)).filter(site="S1")
    assert found["estimate"].is_null().to_list() == [False, False, True, True]


def test_what_is_not_shown_to_work_is_refused(rows, pathway, tmp_path):
    table, long = tc.cutoffs(pathway), rows.with_columns(assay=pl.lit("a"))
    adjusted = tc.adjust(rows, "ptau217", "amyloid")
    refusals = {
        "not a risk": lambda: tc.cutoffs_reflex(adjusted, "adjusted_risk", "ab_ratio"),
        "a step's result": lambda: tc.cutoffs_reflex(adjusted, "ptau217", "adjusted_risk"),
        "long data": lambda: reflex(long, biomarker_name="assay"),
        "another role": lambda: tc.cutoffs_reflex(rows, "ptau217", "ptau217", "amyloid"),
        "one column name": lambda: tc.cutoffs_reflex(rows, ["ptau217", "gfap"], "ab_ratio", "amyloid"),
        "first_share must be": lambda: reflex(rows, first_share=1),
        "Unknown argument 'borrow'": lambda: reflex(rows, borrow=True),
        "not a biomarker": lambda: reflex(rows, direction={"gfap": "higher"}),
        "for one test": lambda: tc.robustness(pathway),
        "Pass both stages": lambda: tc.classify(rows, "ab_ratio", cutoffs=table.filter(reflex_stage=2)),
        "second test a 'direction'": lambda: tc.classify(rows, "ptau217", cutoffs=table.drop("direction")),
        "a row for both stages": lambda: tc.classify(rows, "ptau217", cutoffs=table.head(3)),
        "Repeat a row": lambda: tc.acceptance_cases(table.head(3)),
        "is for 'ptau217'": lambda: tc.classify(rows, "ab_ratio", cutoffs=table),
        "cutoffs must be one of": lambda: tc.run_partitioned(tmp_path, "out", "ptau217", "amyloid", cutoffs="reflex"),
        "no longer follows": lambda: tc.evaluate(pathway.with_columns(pl.col("ab_ratio") * 2)),
        "no longer has the column 'ab_ratio'": lambda: tc.evaluate(pathway.drop("ab_ratio").lazy()),
    }
    for message, call in refusals.items():
        with pytest.raises(tc.TwoCutoffError, match=message):
            call()


@needs_data
def test_real_data():
    liver = pl.read_csv(DATA / "study" / "liver.csv", infer_schema_length=None).filter(cohort="discovery")
    studies = [
        (liver, "FIB4", "NFS", "fibrosis", "S34", "higher"),
        (read("ad_csf"), "tau", "Ab_42", "Class", "Impaired", "lower"),
    ]
    for rows, first, second, outcome, positive, way in studies:
        zones = tc.cutoffs_reflex(rows, first, second, outcome, positive=positive)
        found = tc.evaluate(zones).row(0, named=True)
        assert min(found["rule_out_sensitivity"], found["rule_in_specificity"]) >= 0.95
        assert found["pct_indeterminate"] < found["pct_reflex"]
        assert zones["second_direction"][0] == way
