"""The verdict on each target, and the cohort table."""

import datetime

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal
from scipy.stats import binom, norm
from support import adjust, binormal

import twocutoff_polars as tc

ROLES = {"biomarker": "ptau217", "outcome": "amyloid"}


def every_result(cases):
    """A site for each number of its cases that a cutoff may keep."""
    kept, place = np.divmod(np.arange((cases + 1) * cases), cases)
    rows = pl.DataFrame({"kept": kept, "x": 2.0 * (place < kept), "y": 1})
    rows = pl.concat([rows, pl.DataFrame({"kept": np.arange(cases + 1), "x": 0.0, "y": 0}, rows.schema)])
    return tc.classify(rows, "x", 1, 1.5, outcome="y", by="kept")


@pytest.mark.parametrize("target", [0.8, 0.9, 0.95])
@pytest.mark.parametrize("cases", [1, 3, 10, 20, 32, 75, 300])
def test_a_site_on_its_target_is_rarely_called_missed_or_met(cases, target):
    found = tc.verdict(every_result(cases), sens_target=target).filter(metric="rule_out_sensitivity")
    chance = binom.pmf(found["kept"], cases, target)
    assert chance[found["verdict"] == "missed"].sum() <= 0.05
    assert chance[found["verdict"] == "met"].sum() <= 0.03
    np.testing.assert_allclose(found["p_value"], binom.cdf(found["kept"], cases, target), rtol=1e-6, atol=1e-300)


def test_the_three_verdicts():
    found = tc.verdict(every_result(100), sens_target=0.9).filter(metric="rule_out_sensitivity")["verdict"]
    assert found.to_list() == ["missed"] * 85 + ["cannot be told"] * 11 + ["met"] * 5


def test_apparent_figures_never_meet_a_target_but_can_miss_one():
    zones = tc.cutoffs_empirical(binormal(2000, 2000), "x", "y")
    found = tc.verdict(zones, sens_target=0.8, spec_target=0.99)
    assert found["lower"][0] > 0.8
    assert found["verdict", "evidence"].rows() == [("cannot be told", "apparent"), ("missed", "apparent")]
    assert tc.verdict(tc.cross_validate(zones), sens_target=0.8)["verdict"][0] == "met"


def test_the_evidence_follows_the_steps(registry, adjusted):
    pooled = tc.cutoffs_empirical(registry, **ROLES)
    held = tc.verdict(tc.cutoffs_empirical(adjust(registry, validate=True)))
    assert set(held["split", "evidence"].rows()) == {("train", "apparent"), ("test", "test rows")}
    for frame, evidence in (
        (tc.cross_validate(pooled), "cross-validated"),
        (tc.cross_validate(pooled, leave_out="site"), "left out"),
        (tc.classify(registry, cutoffs=tc.cutoffs(pooled), **ROLES), "fixed"),
        (tc.classify(adjusted, "adjusted_risk", 0.1, 0.7), "apparent"),
    ):
        assert set(tc.verdict(frame)["evidence"]) == {evidence}


def test_a_rule_without_targets_gets_no_verdict(zones):
    found = tc.verdict(zones)
    assert (found["estimate"].count(), found["verdict"].count(), found["p_value"].count()) == (6, 0, 0)
    with pytest.raises(tc.OptionError, match="sens_target"):
        tc.verdict(zones, sens_target=95)


@pytest.mark.parametrize("roles", [{}, {"subject": "who"}, {"weights": "w"}, {"verification": "correct"}])
def test_predictive_values_are_judged_at_the_cutoffs_prevalence_under_every_role(registry, roles):
    rows = registry.with_columns(who=pl.col("id") // 2, w=1 + pl.col("id") % 3)
    frozen = tc.cutoffs(tc.cutoffs_empirical(rows, **ROLES, npv_target=0.98, ppv_target=0.7, prevalence=0.1))
    zones = tc.classify(rows, cutoffs=frozen, **ROLES, by="site", **roles)
    found, shared = tc.verdict(zones.lazy()).collect(), ["site", "metric", "estimate", "lower", "upper"]
    assert found["target"].to_list() == [0.98, 0.7] * 3
    expected = tc.intervals(zones, prevalence=0.1).filter(pl.col("metric").is_in(["npv", "ppv"]))
    assert_frame_equal(found[shared], expected[shared], check_row_order=False)


def test_among_forty_sites_on_target_a_miss_rarely_survives_adjustment():
    def study(seed):
        rows = binormal(4000, 4000, 2.0, seed).with_columns(site=pl.int_range(pl.len()) % 40)
        zones = tc.classify(rows, "x", 2 - 1.644854, 1.644854, outcome="y", by="site")
        return tc.verdict(zones, sens_target=0.95, spec_target=0.95)

    studies = [study(seed) for seed in range(100)]
    assert 0.01 < (pl.concat(studies)["verdict"] == "missed").mean() < 0.05
    assert np.mean([one["p_adjusted"].min() < 0.05 for one in studies]) <= 0.05


@pytest.mark.slow
@pytest.mark.parametrize("people", [30, 300])
@pytest.mark.parametrize("design", ["visits", "weights", "verification", "prevalence"])
def test_sites_on_target_are_rarely_condemned_in_any_design(design, people):
    rng, sites, z = np.random.default_rng(1), 2000, 1.644854
    rows = binormal(sites * people // 3, sites * people * 2 // 3).with_row_index("who")
    rows, rule, roles = rows.with_columns(site=pl.col("who") % sites), {"sens_target": 0.95, "spec_target": 0.95}, {}
    if design == "visits":
        rows, roles = pl.concat([rows] * 3), {"subject": "who"}
        noise = pl.Series(rng.normal(size=rows.height))
        rows = rows.with_columns(x=2 * pl.col("y") + 0.8 * (pl.col("x") - 2 * pl.col("y")) + 0.6 * noise)
    elif design == "prevalence":
        kept = norm.cdf(2 - z)  # of either class, in its own zone
        rule = {"npv_target": 1 / (1 + 0.05 * 0.2 / (kept * 0.8)), "ppv_target": 1 / (1 + 0.05 * 0.8 / (kept * 0.2))}
        rule["prevalence"] = 0.2
    else:
        rows = rows.with_columns(w=1 / (0.3 + 0.7 / (1 + (1 - pl.col("x")).exp())))
        seen = pl.Series(rng.random(rows.height)) < 1 / rows["w"]
        rows = rows.filter(seen) if design == "weights" else rows.with_columns(pl.when(seen).then("y"))
        roles = {"weights": "w"} if design == "weights" else {"verification": "correct"}
    cutoffs = pl.DataFrame({"c_L": 2 - z, "c_H": z, **rule})
    found = tc.verdict(tc.classify(rows, "x", cutoffs=cutoffs, outcome="y", **roles), by="site")["verdict"]
    assert (found == "missed").mean() <= 0.05
    assert (found == "met").mean() <= 0.03


def test_the_cohort_table_equals_polars(registry):
    found = tc.cohort(registry.lazy(), ["egfr", "apoe4", "sex"], **ROLES, by="site").collect()
    cases, own = registry.filter(site="S2", amyloid=1), found.filter(site="S2", among="cases")
    egfr = cases["egfr"]
    assert own["level"].to_list() == [None, "(missing)", "0", "1", "2", "F", "M"]
    assert own["n", "mean", "sd"].row(0) == pytest.approx((egfr.count(), egfr.mean(), egfr.std()))
    women = cases["sex"] == "F"
    assert own["n", "percent"].row(5) == pytest.approx((women.sum(), 100 * women.mean()))
    assert tc.tabulate(own)["value"].gather([0, 5]).to_list() == [
        f"{egfr.mean():.1f} ({egfr.std():.1f})",
        f"{women.sum()} ({women.mean():.1%})",
    ]


def test_the_cohort_table_weighs_as_copies_would(registry):
    rows = registry.with_columns(w=1 + (pl.col("age") > 72) * 2)
    copies = rows[np.repeat(np.arange(rows.height), rows["w"])]
    weighted, copied = (
        tc.cohort(frame, ["age", "sex"], **ROLES, **roles) for frame, roles in ((rows, {"weights": "w"}), (copies, {}))
    )
    assert_frame_equal(weighted["mean", "percent"], copied["mean", "percent"])


def test_the_cohort_table_corrects_for_verification():
    rows = binormal(10_000, 10_000).with_columns(copy=pl.col("x"))
    seen = np.random.default_rng(1).random(rows.height) < 1 / (1 + np.exp(1 - rows["x"].to_numpy()))
    rows = rows.with_columns(pl.when(pl.Series(seen)).then("y"))
    plain, corrected = (
        tc.cohort(rows, "copy", biomarker="x", outcome="y", verification=how).filter(among="cases")["mean"].item()
        for how in ("ignore", "correct")
    )
    assert abs(corrected - 2) < 0.05 < 0.2 < plain - 2


def test_the_cohort_table_shows_no_single_person(registry):
    rows = registry.with_columns(job=pl.when(pl.col("id") < 7).then(pl.lit("bishop")).otherwise(pl.lit("clerk")))
    rows = rows.with_columns(who=pl.col("id") // 6, born=datetime.date(1951, 1, 1))
    assert "bishop" in tc.cohort(rows, "job", **ROLES)["level"]
    assert set(tc.cohort(rows, "job", **ROLES, subject="who")["level"]) == {"clerk", "(other)"}
    assert tc.cohort(rows.head(4), ["age", "sex"], **ROLES)["n", "percent", "mean"].count().row(0) == (0, 0, 0)
    for column in ("id", "born", "who"):
        with pytest.raises(tc.TwoCutoffError, match=r"identifi|date"):
            tc.cohort(rows, column, **ROLES, subject="who")


def test_a_stacked_table_keeps_the_targets_of_the_biomarker_that_is_classified(registry):
    tables = [
        tc.cutoffs(tc.cutoffs_empirical(registry, marker, "amyloid", npv_target=0.9, prevalence=prevalence))
        for marker, prevalence in (("ptau217", 0.6), ("gfap", 0.3))
    ]
    alone, stacked = (tc.classify(registry, **ROLES, cutoffs=table) for table in (tables[0], pl.concat(tables)))
    assert_frame_equal(tc.verdict(stacked), tc.verdict(alone))

    both = tc.classify(registry, ["ptau217", "gfap"], outcome="amyloid", cutoffs=pl.concat(tables))
    with pytest.raises(tc.OptionError, match="different targets"):
        tc.verdict(both)
    assert tc.verdict(both, sens_target=0.9)["target"].to_list() == [0.9, None, 0.9, None]


@pytest.mark.parametrize(("copies", "honest"), [(1, True), (3, False)])
def test_visits_that_were_held_out_one_by_one_validate_nothing(registry, copies, honest):
    visits = pl.concat([registry.head(400).with_row_index("person")] * copies)
    folds = tc.cross_validate(tc.cutoffs_empirical(visits, **ROLES))
    split = tc.cutoffs_empirical(tc.adjust(visits, **ROLES, confounders="age", validate=True))
    for zones in (folds, split):
        assert (tc.verdict(zones, subject="person")["evidence"] != "apparent").any() == honest


def test_a_small_sd_keeps_its_digits():
    rows = pl.DataFrame({"x": range(40), "y": [0, 1] * 20, "ph": 7.4 + np.repeat([-0.004, 0.004], 20)})
    assert tc.tabulate(tc.cohort(rows, "ph", biomarker="x", outcome="y"))["value"][0] == "7.4000 (0.0041)"


def test_zones_from_elsewhere_are_not_validated(registry, tmp_path):
    rows = registry.select("ptau217", "amyloid", zone=pl.col("ptau217").twocutoff.zone(0.08, 0.9))
    roles = {"biomarker": "ptau217", "outcome": "amyloid"}
    assert tc.evaluate(rows, **roles)["apparent"].to_list() == [None]
    found = tc.verdict(rows, sens_target=0.9, spec_target=0.9, **roles)
    assert set(found["verdict", "evidence"].rows()) == {("cannot be told", "unknown")}
    tc.report(rows, tmp_path / "report.html", sens_target=0.9, **roles)
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert "Of unknown origin" in page
    assert "Validated" not in page
