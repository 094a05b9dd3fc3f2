"""What the report says, for each kind of study."""

import html
import re

import numpy as np
import polars as pl
import pytest
from cohorts import CONFOUNDERS, cohort
from support import DATA, adjust, needs_data, published

import twocutoff_polars as tc

ROLES = {"biomarker": "ptau217", "outcome": "amyloid"}


@pytest.fixture
def read(tmp_path, monkeypatch):
    """The text of a report. Its figures are drawn, but not rendered."""
    monkeypatch.setattr("twocutoff_polars._outputs.report.page.png", lambda figure: b"png")

    def text_of(frame, *others, **options):
        tc.report(frame, tmp_path / "report.html", *others, **options)
        body = (tmp_path / "report.html").read_text(encoding="utf-8").split("<body>")[1]
        body = re.sub(r"<[^>]*>", "", re.sub(r"</t[hd]>", " ", body))
        return " ".join(html.unescape(body).split())

    return text_of


def cell(summary, column="estimate", /, **where):
    return tc.tabulate(summary.filter(**where))[column].item()


@needs_data
def test_the_liver_study_needs_no_statistic_by_hand(read):
    liver = pl.read_csv(DATA / "study" / "liver.csv")
    roles, targets = {"outcome": "fibrosis", "positive": "S34"}, {"sens_target": 0.9, "spec_target": 0.9}
    discovery, validation = liver.filter(cohort="discovery"), liver.filter(pl.col("cohort") != "discovery")

    people = tc.cohort(liver, ["Age", "Sex", "BMI"], biomarker="FIB4", by="cohort", **roles)
    assert people.filter(column="Age", among="cases")["n"].to_list() == [149, 31, 32]
    markers = tc.compare_biomarkers(tc.cutoffs_empirical(discovery, ["FIB4", "NFS"], **roles, **targets))
    assert 0 <= markers.filter(metric="auc")["p_value"].item() <= 1

    derived = tc.cutoffs_empirical(discovery, "FIB4", **roles, **targets)
    assert set(tc.verdict(derived)["verdict", "evidence"].rows()) == {("cannot be told", "apparent")}
    zones = tc.classify(validation, "FIB4", cutoffs=tc.cutoffs(derived), by="cohort", **roles)
    youden = tc.cutoffs(tc.cutoffs_single(discovery, "FIB4", **roles))
    one = tc.classify(validation, "FIB4", cutoffs=youden, by="cohort", **roles)
    assert (tc.compare_rules(zones, one).filter(metric="pct_indeterminate")["lower"] > 0).all()
    assert tc.compare_groups(zones, "Sex", by=[])["p_value"].null_count() == 0

    model = tc.fit(discovery, "FIB4", confounders=["Age", "Sex", "BMI"], **roles)
    assert model.effects().sort("importance")["column"][-1] == "FIB4"
    predicted = model.predict(validation)
    assert tc.tabulate(tc.calibration(predicted, by="cohort"))["estimate"].count() == 10
    assert (tc.auc(predicted, by="cohort")["lower"] > 0.5).all()
    assert tc.dca(zones, [0.1])["treat_not_negative"].count() == 2
    left_out = tc.cross_validate(tc.cutoffs_empirical(liver, "FIB4", **roles, **targets), leave_out="cohort")
    assert set(tc.heterogeneity(left_out)["sites"]) == {3}

    text = read(zones, cohort=["Age", "Sex", "BMI"], subgroups="Sex")
    assert "The sensitivity target of 90% was missed in “validation 2”." in text[:300]
    assert "validation 2 78.1 (61.2–89.0) missed" in text
    assert not re.search(r"rules? (the disease )?(out|in)\b", text)


def test_published_cutoffs_promise_nothing_until_they_are_given_targets(read):
    zones = tc.classify(published(), "x", 0.223, 0.378, outcome="y", closed="right")
    assert "promise nothing" in read(zones)
    text = read(zones, sens_target=0.9, spec_target=0.98)
    assert "The sensitivity target of 90% was met. The specificity target of 98% was missed." in text
    assert "Judged on new patients, if the cutoffs came from other people" in text
    assert not re.search(r"rules? (the disease )?(out|in)\b|promise nothing", text)


def test_apparent_figures_are_called_so(read, registry):
    text = read(tc.cutoffs_empirical(registry, **ROLES), sens_target=0.5)
    assert "Whether the sensitivity target of 50% was met cannot be told." in text
    assert "Apparent. Rows that took part" in text


def test_a_derivation_opens_with_the_rule_and_what_it_should_deliver(read, adjusted):
    zones = tc.cutoffs_empirical(adjusted, "adjusted_risk")
    text, held_out, own = read(zones), tc.intervals(tc.cross_validate(zones)), tc.intervals(zones)
    held_out = held_out.with_columns(
        lower=np.minimum(held_out["lower"], own["lower"]), upper=np.maximum(held_out["upper"], own["upper"])
    )
    opening = text.split("Who was included")[0]
    assert opening.index("The rule") < opening.index("is Negative;") < opening.index("What it should deliver")
    promised = ("rule_out_sensitivity", "rule_in_specificity", "pct_indeterminate")
    assert "S2 " + " ".join(cell(held_out, site="S2", metric=metric) for metric in promised) in opening
    assert "cannot be told" not in text


def test_other_rows_than_those_of_the_derivation_get_the_verdict_first(read, registry):
    zones = tc.cutoffs_empirical(registry, **ROLES, by="site")
    validation = tc.classify(tc.datasets.registry(3, 200), cutoffs=tc.cutoffs(zones), **ROLES)
    for frame in (validation, zones.filter(pl.col("age") > 75), tc.cross_validate(zones)):
        text = read(frame)
        assert "in care. Verdict" in text
        assert not re.search("should deliver|Validated", text)
    assert "should deliver" in read(zones.filter(site="S1"))


def test_the_flow_accounts_for_everyone(read, registry):
    rows = registry.with_columns(pl.when(pl.col("id") % 50 > 0).then("ptau217"), w=pl.col("id") % 3)
    zones = tc.classify(rows, "ptau217", 0.2, 0.4, outcome="amyloid", weights="w")
    text, lacking = read(zones), rows["ptau217"].null_count()
    assert re.search(f"Eligible{rows.height:,} ?Tested for ptau217{rows.height - lacking:,}", text)
    assert f"No result{lacking}" in text
    assert "rows of 750 people" in read(zones.with_columns(person=pl.int_range(pl.len()) // 2), subject="person")
    for (zone,), own in zones.drop_nulls("zone").group_by("zone"):
        ill, well, unknown = own["amyloid"].sum(), (own["amyloid"] == 0).sum(), own["amyloid"].null_count()
        assert f"{zone}{own.height} {ill} with disease {well} without {unknown} with no diagnosis" in text


def test_the_unit_the_assay_and_the_reference_are_told_as_text(read, registry):
    zones = tc.cutoffs_empirical(registry, **ROLES)
    text = read(zones, label="p-tau217 (pg/mL)", assay="<b>Simoa</b>", reference="amyloid PET.")
    assert "A value of p-tau217 (pg/mL) below" in text
    assert "The assay was <b>Simoa</b>. The reference standard was amyloid PET. The outcome" in text
    with pytest.raises(tc.OptionError, match="assay takes a text"):
        read(zones, assay=3)


def test_the_report_says_what_the_zones_allow_for(read, adjusted):
    for zones, sentence in (
        (tc.cutoffs_percentile(adjusted), "not adjusted for “age”, “sex” or “egfr”: only the risk is, which served"),
        (tc.cutoffs_empirical(adjusted, "adjusted_risk"), "on the adjusted risk, so they allow for “age”, “sex” and"),
        (tc.cutoffs_empirical(adjusted, vary_with="egfr"), "allow for “egfr”. They are not adjusted for “age” or"),
    ):
        assert sentence in read(zones).split("Methods")[1]


def test_the_report_claims_no_bands_and_no_single_pair_that_are_not_there(read, registry):
    few = tc.cutoffs_empirical(registry.drop_nulls("amyloid").head(19), **ROLES, vary_with="age")
    assert "not_varied" in few["cutoff_flags"][0]
    assert not re.search("differ between patients|for each band", read(few))
    assert "Within a group, the cutoffs allow for nothing" in read(tc.cutoffs_empirical(registry, **ROLES, by="sex"))


def test_the_methods_spell_the_label_as_the_data_do(read, registry):
    rows = registry.with_columns(pet=pl.format("A{}", "amyloid"))
    assert "“pet”, with “A1” as disease." in read(tc.cutoffs_empirical(rows, "ptau217", "pet", positive="a1"))


def test_the_methods_say_where_the_subject_was_used(read, registry):
    rows = registry.with_columns(person=pl.col("id") // 2)
    early, late = (tc.adjust(rows, **ROLES, subject=subject) for subject in ("person", None))
    text = read(tc.cutoffs_empirical(early))
    assert all(
        part in text for part in ("should deliver", "one fold of the fit", "allowed for repeat", "the intervals")
    )
    text = read(tc.cutoffs_empirical(late), subject="person")
    assert "one person's in the intervals" in text
    assert not re.search("should deliver|one fold of the fit|allowed for repeat", text)


def test_a_cutoff_on_its_own_limit_is_printed_within_it(read):
    rows = pl.DataFrame({"ill": np.arange(400) % 2, "x": np.random.default_rng(0).normal(5, 1, 400)})
    for shift in np.linspace(1, 1.01, 4):
        zones = tc.cutoffs_empirical(
            rows.with_columns(pl.col("x") * shift + pl.col("ill")), "x", "ill", confidence=0.975
        )
        cells = re.findall(r"(\d\.\d{3}) \((\d\.?\d*)–(\d\.?\d*)\)", read(zones).split("should deliver")[0])
        assert cells
        assert all(float(lower) <= float(cutoff) <= float(upper) for cutoff, lower, upper in cells)


def test_the_methods_give_the_rounds(read):
    model = tc.fit(cohort("nonlinear", 1, 6000, 1), "marker", "disease", CONFOUNDERS)
    assert (rounds := model.summary()["rounds"].item()) > 1
    assert f"the number of boosting rounds: {rounds}." in read(tc.cutoffs_empirical(model.data))


def test_the_cautions_are_those_that_call_for_action(read, adjusted):
    zones = tc.cutoffs_sensspec(adjusted, sens_target=0.95, spec_target=0.95)
    assert "widened" in ",".join(tc.cutoffs(zones)["flags"])
    before, methods = read(zones).split("Methods")
    assert ("Read these before" in before, "moved outward, so that" in before) == (False, False)
    assert "Note: A cutoff was moved outward" in methods
    assert "Read these before using the cutoffs. There are so few" in read(tc.cutoffs_empirical(adjusted.head(60)))


def test_the_cohort_table_suits_each_column(read, registry):
    rows = registry.with_columns(crp=(pl.col("age") / 6).exp() / 1e5, apoe=pl.col("id") % 3, stage=pl.col("id") % 7)
    names = ["age", "crp", "apoe", "stage"]
    table = tc.cohort(rows, names, categories="stage", **ROLES).filter(among="cases")
    ill, well = (rows.drop_nulls("ptau217").filter(amyloid=label) for label in (1, 0))
    assert table.filter("skewed")["column"].to_list() == ["crp"]
    assert table.drop_nulls("level")["column"].to_list() == ["stage"] * 7
    quartiles = table.filter(column="crp")["q1", "median", "q3"].row(0)
    assert quartiles == pytest.approx(np.quantile(ill["crp"].drop_nulls(), [0.25, 0.5, 0.75]))
    gap = (ill["age"].mean() - well["age"].mean()) / ((ill["age"].var() + well["age"].var()) / 2) ** 0.5
    assert table.filter(column="age")["smd"].item() == pytest.approx(gap)
    shares = np.array([(own["stage"] == 2).mean() for own in (ill, well)])
    expected = (shares[0] - shares[1]) / np.sqrt((shares * (1 - shares)).mean())
    assert table.filter(level="2")["smd"].item() == pytest.approx(expected)
    weighted = tc.cohort(rows.with_columns(w=1 + 9 * (pl.col("id") % 5 == 0)), "crp", weights="w", **ROLES)
    repeated = np.sort(np.repeat(ill["crp"].to_numpy(), 1 + 9 * (ill["id"].to_numpy() % 5 == 0)))
    assert weighted["median"][0] == repeated[(len(repeated) - 1) // 2]
    assert tc.cohort(rows.head(15), "crp", **ROLES)["median"].count() == 0
    text = read(tc.cutoffs_empirical(rows, **ROLES), cohort=names, categories="stage")
    assert re.search(r"crp, median \[quartiles\] \S+ \[\S+–\S+\].* apoe, mean \(SD\).* stage: 6", text)
    assert f" {gap:.2f} " in text


def test_forty_left_out_sites_give_a_table(read):
    rows = tc.datasets.registry(40, 300).with_columns(pl.col("ptau217") / (1 + (pl.col("site") == "S07")))
    zones = tc.cross_validate(tc.cutoffs_empirical(rows, **ROLES), leave_out="site")
    text = read(zones)
    for site, estimate in tc.tabulate(tc.verdict(zones, by="site"))["site", "estimate"].rows()[::2]:
        assert f"{site} {estimate} {'missed*' if site == 'S07' else ''}" in text
    assert text.count("is Negative;") == 1
    assert "some miss by chance" in text
    assert cell(tc.heterogeneity(zones), "prediction", metric="rule_out_sensitivity") in text
    assert "without each value of “site” in turn" in text
    assert "S07" not in read(zones, by=[]).split("cutoffs No single pair")[0]


def test_the_tables_are_those_of_the_summaries(read, registry):
    adjusted = adjust(registry, by=[])
    zones = tc.cutoffs_empirical(adjusted, npv_target=0.98, ppv_target=0.7, prevalence=0.1)
    text = read(zones.lazy(), subgroups="sex")
    for expected in (
        "NPV, % (target 98%)",
        "for a prevalence of 10%",
        cell(tc.intervals(zones, prevalence=0.1), metric="pct_indeterminate"),
        cell(tc.intervals(zones, by="sex"), metric="rule_in_specificity", sex="M"),
        cell(tc.compare_groups(zones, "sex"), "difference", metric="auc"),
        cell(tc.auc(zones), "auc", score="adjusted_risk"),
        cell(tc.calibration(zones), metric="slope"),
        "age, mean (SD) " + cell(tc.cohort(zones), "value", column="age", among="cases"),
    ):
        assert expected in text


def test_the_look_up_table_is_printed_in_full(read):
    zones = tc.cutoffs_empirical(tc.datasets.registry(1, 3000), **ROLES, vary_with="egfr")
    text, table = read(zones), tc.cutoffs(zones)
    for start, end, low, high in table["egfr_from", "egfr_below", "c_L", "c_H"].drop_nulls().rows():
        assert f"egfr from {start:g} to below {end:g} higher values {low:g} {high:g}" in text
    assert table.height > 3
    assert "Anyone else" in text
    assert "looked up by “egfr”" in read(tc.classify(tc.datasets.registry(1, 500), cutoffs=table, **ROLES))


@pytest.mark.slow
def test_borrowing_is_told(read, registry):
    zones = tc.cutoffs_sensspec(adjust(registry, borrow=True))
    text = read(zones)
    assert f"{100 * tc.borrowing(zones)['borrowed_rule_out'][0]:.1f}" in text.split("How much each site borrowed")[1]
    assert all(words in text for words in ("shared one model", "empirical Bayes", "the same quantiles"))
    assert not any(words in text for words in ("isotonic", "observed value", "a model of its own. Each value"))
    for part in (read(zones.filter(site="S1")), read(zones, by=[])):
        assert "How much each site borrowed" not in part


@pytest.mark.slow
def test_the_methods_follow_the_model(read, registry):
    def methods(frame, **roles):
        return read(tc.cutoffs_empirical(frame), **roles).split("Methods")[1]

    assert "eta 0.05 up to 5,000 rows with a diagnosis and then rising" in methods(adjust(registry))
    assert "eta 0.1," in methods(adjust(registry, xgb_params={"learning_rate": 0.1}))
    assert "eta 0.05," in methods(adjust(registry, recipe="original"))
    predicted = methods(tc.fit(registry, **ROLES, confounders="age").predict(registry))
    assert ("fitted beforehand" in predicted, "XGBoost" in predicted) == (True, False)
    late = methods(adjust(registry.with_columns(w=1 + pl.col("id") % 2)), weights="w")
    assert all(words in late for words in ("Rows were weighted by “w”", "The derivation was not weighted"))


def test_one_cutoff_leaves_nobody_indeterminate(read, registry):
    text = read(tc.cutoffs_single(registry, "ab_ratio", "amyloid", sens_target=0.9))
    assert re.search(r"ab_ratio at or below (\S+) is Positive; one above \1 is Negative\. (?!Anything)", text)
    assert "specificity target" not in text.lower()


@pytest.mark.slow
def test_users_text_stays_text(registry, tmp_path):
    rows = registry.with_columns(pl.format("<i>{}", "sex").alias("<u>"))
    zones = tc.cutoffs_empirical(rows, **ROLES, vary_with="<u>")
    tc.report(zones, tmp_path / "r.html", subgroups="<u>")
    page = (tmp_path / "r.html").read_text(encoding="utf-8")
    assert "&lt;u&gt;: &lt;i&gt;F" in page
    assert not re.search("<[iu]>", page)


@pytest.mark.parametrize("column", ["age", "amyloid", "ptau217", "absent"])
def test_subgroups_must_be_categories_of_their_own(read, zones, column):
    with pytest.raises(tc.TwoCutoffError, match=column):
        read(zones, subgroups=column)
