import gc

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal
from sklearn.metrics import roc_auc_score
from statsmodels.stats.contingency_tables import mcnemar
from statsmodels.stats.multitest import multipletests
from statsmodels.stats.proportion import confint_proportions_2indep
from support import binormal, published

import twocutoff_polars as tc
from twocutoff_polars._frame.table import Table

MARKERS = ["ptau217", "ab_ratio", "gfap"]


@pytest.fixture(scope="module")
def table():
    extra = pl.DataFrame({"x": [None, 0.5, 0.1], "y": [1, None, None]})
    return tc.classify(pl.concat([published(), extra]), "x", 0.223, 0.378, outcome="y", closed="right")


def test_metrics_by_hand(table):
    found = tc.evaluate(table).row(0, named=True)
    expected = {
        "n": 958,
        "n_excluded": 3,
        "sensitivity": 285 / 306,
        "specificity": 424 / 461,
        "ppv": 285 / 322,
        "npv": 424 / 445,
        "accuracy": 709 / 767,
        "rule_out_sensitivity": 357 / 378,
        "rule_in_specificity": 543 / 580,
        "pct_indeterminate": 100 * 191 / 958,
    }
    assert {name: found[name] for name in expected} == pytest.approx(expected)


def test_another_prevalence_equals_a_population_with_that_prevalence(table):
    rarer = pl.concat([table, *[table.filter(y=0)] * 3])
    expected, found = tc.evaluate(rarer), tc.evaluate(table, prevalence=378 / (378 + 4 * 580))
    assert_frame_equal(found.drop("n", "controls"), expected.drop("n", "controls"))


def test_an_empty_denominator_gives_null(table):
    found = tc.evaluate(table.filter(y=0), prevalence=0.3).row(0, named=True)
    assert (found["sensitivity"], found["ppv"], found["specificity"]) == (None, None, 424 / 461)


def test_regrouping_keeps_the_zones(zones):
    pooled, by_sex = tc.evaluate(zones, by=[]), tc.evaluate(zones, by=["site", "sex"])
    assert pooled.select("c_L", "n").row(0) == (None, tc.evaluate(zones)["n"].sum())
    assert by_sex["c_L"].gather_every(2).equals(tc.evaluate(zones)["c_L"])
    assert_frame_equal(by_sex.filter(sex="F").drop("sex"), tc.evaluate(zones.filter(sex="F")))


def test_a_frame_from_elsewhere(zones):
    foreign = zones.select("site", "amyloid", zone=pl.col("zone").cast(pl.String).str.to_uppercase(), p="adjusted_risk")
    assert tc.evaluate(foreign, outcome="amyloid", by="site")["npv"].equals(tc.evaluate(zones)["npv"])
    assert tc.evaluate(foreign, outcome="amyloid")["n_excluded"].item() == zones["amyloid"].null_count()
    assert tc.dca(foreign, outcome="amyloid", by="site", risk="p")["model"].equals(tc.dca(zones)["model"])


def test_compare(adjusted, zones):
    both = adjusted.twocutoff.compare()
    assert both["method"].to_list() == ["percentile", "sensspec"] * 3
    assert_frame_equal(both.filter(method="percentile"), tc.evaluate(zones))
    strict, pooled = tc.cutoffs_empirical(adjusted), tc.cutoffs_empirical(adjusted, by=[])
    assert tc.compare(strict)["method"].to_list() == ["percentile", "sensspec", "empirical"] * 3
    mixed = tc.compare(pooled, strict)
    assert mixed.columns == both.columns
    assert mixed["method"].to_list() == ["empirical_2"] * 3 + ["empirical"]


@pytest.mark.parametrize("seed", range(5))
def test_likelihood_ratio_limits_are_koopmans(seed):
    found = tc.confusion(tc.classify(binormal(80, 120, 1.0, seed), "x", 0, 1, outcome="y"), level=0.9)
    for row in found.iter_rows(named=True):
        options = {"method": "score", "compare": "ratio", "alpha": 0.1, "correction": False}
        expected = confint_proportions_2indep(row["cases"], 80, row["controls"], 120, **options)
        assert (row["likelihood_ratio_lower"], row["likelihood_ratio_upper"]) == pytest.approx(expected, rel=1e-7)


def test_an_infinite_ratio_spoils_nothing():
    frame = binormal(50, 50, 12.0).with_columns(r=pl.col("y") * 1.0)
    found = tc.confusion(tc.classify(frame, "x", 5, 6, outcome="y"))
    assert found["likelihood_ratio"].to_list() == [0, None, np.inf]
    assert found["probability_upper"][2] == 1
    assert 0.9 < found["probability_lower"][2] < 1
    assert found["probability_lower"][0] == 0
    assert 0 < found["probability_upper"][0] < 0.1
    assert tc.dca(frame, [0, 0.5, 0.999], outcome="y", risk="r")["model"].to_list() == [0.5] * 3
    ratios = binormal(50, 50).with_columns(x=pl.when(pl.int_range(100) == 70).then(np.inf).otherwise("x"))
    assert_frame_equal(
        *(tc.auc(f, biomarker="x", outcome="y") for f in (ratios, ratios.filter(pl.col("x").is_finite())))
    )
    with pytest.raises(tc.OptionError, match="threshold"):
        tc.dca(frame, [1.0], outcome="y", risk="r")


def test_net_benefit_agrees_with_dcurves(adjusted):
    site = adjusted.filter(site="S1").drop_nulls("amyloid").with_columns(pl.col("adjusted_risk").round(2))
    ours = tc.dca(site)
    columns = site.select("amyloid", "adjusted_risk").to_pandas()
    theirs = pytest.importorskip("dcurves").dca(
        columns, "amyloid", ["adjusted_risk"], thresholds=ours["threshold"].to_list()
    )
    assert ours.height == 60
    for name, model in (("model", "adjusted_risk"), ("treat_all", "all"), ("treat_none", "none")):
        np.testing.assert_allclose(
            ours[name], theirs[theirs["model"] == model]["net_benefit"].astype(float), atol=1e-12
        )


def test_a_risk_of_zero_is_treated_at_threshold_zero():
    frame = pl.DataFrame({"r": [0.0, 0.0, 0.5, 0.9], "y": [1, 0, 1, 0]})
    assert tc.dca(frame, [0], risk="r", outcome="y").select("model", "treat_all").row(0) == (0.5, 0.5)


def test_auc_of_both_scores(adjusted):
    site = adjusted.filter(site="S2").drop_nulls("amyloid")
    found = tc.auc(adjusted).filter(site="S2")
    assert found["score"].to_list() == ["biomarker", "adjusted_risk"]
    assert found["auc"].to_list() == pytest.approx(
        [roc_auc_score(site["amyloid"], site[c]) for c in ("ptau217", "adjusted_risk")]
    )


def test_copies_of_a_visit_do_not_narrow_an_interval():
    once = binormal(80, 120).with_row_index("id")
    thrice = pl.concat([once] * 3)
    for summary in (tc.auc, tc.confusion, tc.intervals):
        a, b = (
            summary(tc.classify(f, "x", 0.5, 1.5, outcome="y", subject=s)) for f, s in ((once, None), (thrice, "id"))
        )
        assert_frame_equal(a.select("^.*(lower|upper)$"), b.select("^.*(lower|upper)$"))


def test_a_useless_marker_does_not_score_above_chance_in_subgroups():
    rng = np.random.default_rng(0)
    frame = pl.DataFrame({"x": rng.normal(size=12_000), "y": np.arange(12_000) % 2, "g": np.arange(12_000) // 30})
    zones = tc.cutoffs_empirical(frame, "x", "y", sens_target=0.5, spec_target=0.5)
    for table in (tc.auc(frame, biomarker="x", outcome="y", by="g"), tc.auc(zones, by="g")):
        assert table["auc"].mean() == pytest.approx(0.5, abs=0.015)
    assert tc.evaluate(tc.cross_validate(zones), by="g")["accuracy"].mean() == pytest.approx(0.5, abs=0.015)


def test_biomarkers_are_compared_on_the_people_who_have_both(registry):
    frozen = tc.cutoffs(tc.cutoffs_empirical(registry, MARKERS, "amyloid"))
    zones = tc.classify(registry, MARKERS, cutoffs=frozen, outcome="amyloid")
    found = tc.compare_biomarkers(zones)
    both = registry.drop_nulls(["ab_ratio", "gfap", "amyloid"])
    pair = found.filter(biomarker="ab_ratio", versus="gfap")
    assert pair["n"].to_list() == [both.height] * 3
    auc = roc_auc_score(both["amyloid"], -both["ab_ratio"]) - roc_auc_score(both["amyloid"], both["gfap"])
    shared = zones.filter(pl.col("id").is_in(both["id"].implode()), pl.col("biomarker") != "ptau217")
    metrics = tc.evaluate(shared)
    gaps = [metrics[name][0] - metrics[name][1] for name in ("accuracy", "pct_indeterminate")]
    assert pair["difference"].to_list() == pytest.approx([auc, *gaps])
    gray = [shared.filter(biomarker=name)["zone"].eq("Indeterminate").to_numpy() for name in ("ab_ratio", "gfap")]
    assert pair["p_value"][2] == pytest.approx(mcnemar(np.bincount(2 * gray[0] + gray[1]).reshape(2, 2)).pvalue)
    aucs = found.filter(metric="auc")
    np.testing.assert_allclose(aucs["p_adjusted"], multipletests(aucs["p_value"], method="holm")[1])


def test_long_data_is_paired_by_subject_and_visit(registry):
    wide = tc.compare_biomarkers(registry, biomarker=MARKERS, outcome="amyloid", by="site")
    long = (
        registry.unpivot(MARKERS, index=["id", "site", "amyloid"], variable_name="assay").drop_nulls("value").reverse()
    )
    roles = {"biomarker": "value", "biomarker_name": "assay", "outcome": "amyloid", "by": "site"}
    assert_frame_equal(tc.compare_biomarkers(long, subject="id", **roles), wide)
    twice = pl.concat([long.with_columns(month=0), long.with_columns(month=6)])
    assert_frame_equal(tc.compare_biomarkers(twice, subject="id", visit="month", **roles).drop("n"), wide.drop("n"))
    with pytest.raises(tc.DataError, match="visit="):
        tc.compare_biomarkers(twice, subject="id", **roles)
    with pytest.raises(tc.OptionError, match="subject="):
        tc.compare_biomarkers(long, **roles)


def test_show_prints_every_column(zones, capsys):
    table = tc.evaluate(zones)
    table.twocutoff.show(width=80)
    printed = capsys.readouterr().out
    assert set(table.columns) <= set(printed.split())
    assert max(map(len, printed.splitlines())) <= 80
    assert f"{table['npv'][0]:.3f}" in printed


def test_rows_that_set_their_own_cutoffs_are_marked(registry, zones):
    assert tc.evaluate(zones)["apparent"].all()
    assert not tc.evaluate(tc.cross_validate(zones))["apparent"].any()
    assert not tc.evaluate(tc.classify(zones, "ptau217", 0.2, 0.4))["apparent"].any()
    split = tc.evaluate(tc.cutoffs_empirical(tc.adjust(registry, "ptau217", "amyloid", validate=True)))
    assert dict(split["split", "apparent"].rows()) == {"train": True, "test": False}


def test_a_decision_curve_at_a_prevalence_is_that_of_a_sample_that_has_it(adjusted):
    rows = adjusted.drop_nulls(["amyloid", "adjusted_risk"]).filter(site="S1")
    diluted = pl.concat([rows, rows.filter(amyloid=0)])
    np.testing.assert_allclose(
        tc.dca(rows, prevalence=diluted["amyloid"].mean())["model", "treat_all"], tc.dca(diluted)["model", "treat_all"]
    )


def test_zones_on_risk_are_compared_by_the_auc_of_risk(registry):
    adjusted = tc.adjust(registry.drop_nulls(), ["ab_ratio", "gfap"], "amyloid", ["age", "apoe4"])
    zones = tc.cutoffs_empirical(adjusted, "adjusted_risk")
    first, second = tc.auc(zones).filter(score="adjusted_risk")["auc"]
    assert tc.compare_biomarkers(zones).filter(metric="auc")["difference"].item() == pytest.approx(first - second)


def test_what_was_promised_is_printed_first_and_the_rest_is_labelled(zones, capsys):
    found = tc.evaluate(zones)
    assert found.columns[3:8] == [
        "rule_out_sensitivity",
        "rule_in_specificity",
        "pct_indeterminate",
        "cases",
        "controls",
    ]
    assert found["cases", "controls"].rows() == (
        tc.confusion(zones).group_by("site", maintain_order=True).agg(pl.sum("cases", "controls")).drop("site").rows()
    )
    for table, labelled in ((found, True), (tc.intervals(zones, n_boot=0), True), (tc.roc(zones), False)):
        tc.show(table)
        assert ("leave the gray zone out" in capsys.readouterr().out) == labelled


def test_a_call_frees_its_arrays_without_the_garbage_collector(zones):
    gc.collect()
    gc.disable()
    try:
        before = sum(type(own) is Table for own in gc.get_objects())
        tc.evaluate(tc.cutoffs_empirical(zones))
        assert sum(type(own) is Table for own in gc.get_objects()) == before
    finally:
        gc.enable()
