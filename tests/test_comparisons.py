"""compare_rules and compare_groups."""

import comparison_study as study
import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal
from statsmodels.stats.contingency_tables import mcnemar
from statsmodels.stats.multitest import multipletests
from statsmodels.stats.proportion import confint_proportions_2indep
from support import binormal, needs_data, read

import twocutoff_polars as tc
from twocutoff_polars._stats.proportions import METRICS

NUMBERS = ["difference", "lower", "upper", "p_value"]
HARD = study.Design(250, visits=4, weights=True)


@pytest.fixture(scope="module")
def two(registry):
    return tc.cutoffs_empirical(registry, "ptau217", "amyloid")


@pytest.fixture(scope="module")
def one(registry):
    return tc.cutoffs_single(registry, "ptau217", "amyloid")


def metrics(summary):
    return summary.select(METRICS).to_numpy()


@pytest.mark.parametrize("design", [study.Design(), HARD, study.Design(1500, verification=True)])
def test_the_differences_are_those_of_evaluate(design):
    first = tc.cutoffs_empirical(study.simulate(design, 2), "x", **design.roles)
    second = tc.cutoffs_empirical(first, "twin", sens_target=0.8)
    expected = metrics(tc.evaluate(first)) - metrics(tc.evaluate(second))
    np.testing.assert_allclose(tc.compare_rules(first, second)["difference"], expected.ravel(), atol=1e-12)
    levels, found = metrics(tc.evaluate(first, by=["study", "half"])), tc.compare_groups(first, "half")
    expected = levels[1::2] - levels[::2]
    np.testing.assert_allclose(found.filter(pl.col("metric") != "auc")["difference"], expected.ravel(), atol=1e-12)
    areas = tc.auc(first, by=["study", "half"]).filter(score="biomarker")["auc"].to_numpy()
    np.testing.assert_allclose(found.filter(metric="auc")["difference"], areas[1::2] - areas[::2])


def test_rules_get_mcnemars_test_and_holms_adjustment(registry, two, one):
    other = tc.cutoffs_empirical(registry, "gfap", "amyloid")
    found = tc.compare_rules(two, one, other).filter(metric="rule_out_sensitivity")
    assert found["biomarker", "method", "versus_biomarker", "versus"].rows() == [
        ("ptau217", "empirical", "ptau217", "single"),
        ("ptau217", "empirical", "gfap", "empirical_2"),
        ("ptau217", "single", "gfap", "empirical_2"),
    ]
    both = pl.DataFrame({"a": one["zone"], "b": other["zone"], "y": registry["amyloid"]}).drop_nulls()
    kept = both.filter(y=1).select(pl.col("a", "b") != "Negative").to_numpy()
    assert found["n"][2] == both.height
    frozen = (tc.classify(own, name, cutoffs=tc.cutoffs(own)) for own, name in ((one, "ptau217"), (other, "gfap")))
    exact = tc.compare_rules(*frozen).filter(metric="rule_out_sensitivity")["p_value"].item()
    assert exact == pytest.approx(mcnemar(np.bincount(kept @ [2, 1]).reshape(2, 2)).pvalue)
    assert found["p_value"][2] >= exact
    np.testing.assert_allclose(found["p_adjusted"], multipletests(found["p_value"], method="holm")[1])


def test_rules_and_biomarkers_are_compared_alike(registry):
    names = ["gfap", "ptau217"]
    expected = tc.compare_biomarkers(tc.cutoffs_empirical(registry, names, "amyloid")).tail(2)
    found = tc.compare_rules(*(tc.cutoffs_empirical(registry, name, "amyloid") for name in names))
    assert_frame_equal(expected[["metric"]].join(found, "metric", maintain_order="left")[NUMBERS], expected[NUMBERS])


def test_a_rule_does_not_differ_from_itself(two):
    found = tc.compare_rules(two, two)
    assert set(found["difference"]) == {0}
    assert set(found["p_value"]) == {1}
    assert (found["lower"] < 0).all()


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
def test_pairing_survives_any_order(registry, seed):
    rows = (
        registry
        if seed % 2
        else registry.select("amyloid", "ptau217", "gfap").with_columns(pl.col("ptau217", "gfap").round(1))
    )
    first, second = (tc.cutoffs_empirical(rows, name, "amyloid") for name in ("ptau217", "gfap"))
    shuffled = second.sample(fraction=1, shuffle=True, seed=seed)
    expected = tc.compare_rules(first, second)
    assert_frame_equal(tc.compare_rules(first.sort("zone"), shuffled), expected)
    assert_frame_equal(tc.compare_rules(first.lazy().reverse(), shuffled).collect(), expected)


def test_frames_that_cannot_be_paired_are_refused(registry, two, one):
    def without_ids(name):
        return tc.cutoffs_empirical(registry.select("amyloid", name), name, "amyloid").sort("amyloid")

    def held_out(seed):
        return tc.cutoffs_single(tc.adjust(registry, "ptau217", "amyloid", validate=True, seed=seed))

    for message, frames in {
        "1,500 and 500 rows": (two, one.filter(site="S1")),
        "differ in 'id'": (two.head(700), one.tail(700)),
        "differ in 'age'\\.": (two, one.with_columns(pl.col("age") + 1)),
        "identifier": (without_ids("ptau217"), without_ids("gfap")),
        "one outcome": (two, tc.cutoffs_single(registry, "ptau217", "amyloid", positive=0)),
        "different test rows": (held_out(1), held_out(2)),
    }.items():
        with pytest.raises(tc.DataError, match=message):
            tc.compare_rules(*frames)
        with pytest.raises(tc.DataError, match=message):
            tc.compare_rules(frames[0].lazy(), frames[1]).collect()
    for message, frames in {
        "one more frame": (two,),
        "no zones": (two, registry),
        "Pass weights=": (two, tc.cutoffs_single(registry, "ptau217", "amyloid", weights="age")),
        "a row for each biomarker": (two, tc.cutoffs_single(registry, ["ptau217", "gfap"], "amyloid")),
    }.items():
        with pytest.raises(tc.OptionError, match=message):
            tc.compare_rules(*frames)


def test_the_groups_are_those_of_all_frames(registry, two):
    local = tc.cutoffs_empirical(tc.adjust(registry, "ptau217", "amyloid", by="site", validate=True))
    found = tc.compare_rules(two, local).filter(site="S2", split="test")
    rows = (local["site"] == "S2") & (local["split"] == "test")
    expected = metrics(tc.evaluate(two.filter(rows))) - metrics(tc.evaluate(local.filter(rows)))
    np.testing.assert_allclose(found["difference"], expected[0], atol=1e-12)


def test_listed_markers_are_each_compared_with_their_own(registry):
    names = ["ab_ratio", "ptau217"]
    steps = tc.cutoffs_empirical, tc.cutoffs_single
    found = tc.compare_rules(*(step(registry, names, "amyloid") for step in steps))
    apart = [tc.compare_rules(*(step(registry, name, "amyloid") for step in steps)) for name in names]
    assert_frame_equal(found, pl.concat(apart))


@needs_data
@pytest.mark.parametrize(
    ("name", "column", "roles", "expected"),
    [  # pROC's roc.test(paired = FALSE)
        ("asah", "gender", ("s100b", "outcome", "Poor"), [(0.0527272727273, 0.616787759258)]),
        ("asah", "gender", ("ndka", "outcome", "Poor"), [(-0.11487012987, 0.330357476309)]),
        ("asah", "gender", ("wfns", "outcome", "Poor"), [(0.0975649350649, 0.204309705549)]),
        ("study/liver", "Sex", ("FIB4", "fibrosis", "S34"), [(-0.0269543650794, 0.456547166141)]),
        (
            "study/liver",
            "cohort",
            ("FIB4", "fibrosis", "S34"),
            [(0.0622826902711, 0.15262964304), (-0.160551976453, 0.0158683692855)],
        ),
    ],
)
def test_unpaired_delong_is_procs(name, column, roles, expected):
    found = tc.compare_groups(read(name), column, **dict(zip(("biomarker", "outcome", "positive"), roles, strict=True)))
    np.testing.assert_allclose(found["difference", "p_value"], expected, rtol=1e-9)


def test_proportions_of_separate_people_get_agresti_and_caffos_interval():
    rows = pl.concat([binormal(150, 200, 2, 1).with_columns(g=0), binormal(100, 150, 1.5, 2).with_columns(g=1)])
    zones = tc.classify(rows, "x", 0.5, 1.5, outcome="y")
    kept = [zones.filter(pl.col("zone") != "Negative", y=1, g=level).height for level in (1, 0)]
    expected = confint_proportions_2indep(kept[0], 100, kept[1], 150, method="agresti-caffo", alpha=0.1)
    found = tc.compare_groups(zones, "g", level=0.9).filter(metric="rule_out_sensitivity")
    assert found["lower", "upper"].row(0) == pytest.approx(expected, abs=0.001)


def test_a_person_in_both_levels_is_their_own_pair(registry):
    rows = registry.drop_nulls(["ptau217", "gfap"]).with_columns(pl.col("gfap") / 400)
    long = rows.unpivot(["gfap", "ptau217"], index=["id", "amyloid"], variable_name="visit")
    found = tc.compare_groups(tc.classify(long, "value", 0.2, 0.35, outcome="amyloid", subject="id"), "visit")
    frames = (tc.classify(rows, name, 0.2, 0.35, outcome="amyloid", subject="id") for name in ("ptau217", "gfap"))
    assert_frame_equal(found.tail(-1)[NUMBERS], tc.compare_rules(*frames)[NUMBERS])
    paired = tc.compare_biomarkers(rows, biomarker=["gfap", "ptau217"], outcome="amyloid")
    assert found["upper"][0] == pytest.approx(-paired["lower"].item(), abs=1e-4)


def test_copies_of_a_visit_narrow_nothing(two):
    found = tc.compare_groups(pl.concat([two] * 3).lazy(), "sex", subject="id").collect()
    assert_frame_equal(found.drop("n"), tc.compare_groups(two, "sex").drop("n"))


def test_the_reference_level(two):
    found = tc.compare_groups(two, "apoe4", reference=1).filter(metric="npv")
    assert found["apoe4", "versus"].rows() == [(0, 1), (2, 1)]
    assert found["difference"][0] == -tc.compare_groups(two, "apoe4").filter(metric="npv")["difference"][0]
    np.testing.assert_allclose(found["p_adjusted"], multipletests(found["p_value"], method="holm")[1])
    with pytest.raises(tc.DataError, match="not a level of 'sex', which has 'F', 'M'"):
        tc.compare_groups(two, "sex", reference="W")
    with pytest.raises(tc.DataError, match="nothing to compare"):
        tc.compare_groups(two.filter(sex="F"), "sex")
    with pytest.raises(tc.OptionError, match="Did you mean 'sex'"):
        tc.compare_groups(two, "sx")


def test_a_site_that_lacks_the_reference_or_cases_keeps_its_rows(zones):
    rows = zones.filter(
        ~((pl.col("site") == "S1") & (pl.col("sex") == "F")), (pl.col("site") != "S2") | (pl.col("amyloid") == 0)
    )
    found = tc.compare_groups(rows.with_columns(sex=pl.when(pl.col("id") % 10 > 0).then("sex")), "sex")
    areas = found.filter(metric="auc").select("site", "sex", pl.col("p_value").is_null(), "flags")
    assert areas.rows() == [("S1", "M", True, "too_few"), ("S2", "M", True, "too_few"), ("S3", "M", False, "")]
    assert found.filter(site="S2", metric="specificity")["p_value"].item() > 0


@pytest.mark.slow
def test_a_key_or_the_split_can_be_the_column(registry, zones):
    assert tc.compare_groups(zones, "site").filter(metric="auc")["site", "versus"].rows() == [
        ("S2", "S1"),
        ("S3", "S1"),
    ]
    held = tc.adjust(registry, "ab_ratio", "amyloid", validate=True)
    train, test = tc.auc(held).filter(score="biomarker")["auc"]
    assert tc.compare_groups(held, "split")["difference"].item() == pytest.approx(test - train)


@pytest.mark.slow
@pytest.mark.parametrize(
    "rejections",
    [
        lambda: study.size_of_rules(HARD, 600),
        lambda: study.size_of_groups(HARD, 600, "half_of_visits"),
        lambda: study.size_of_groups(study.Design(200), 600, "fifth"),
    ],
    ids=["rules", "people in both levels", "a small level"],
)
def test_a_true_null_is_seldom_rejected(rejections):
    assert max(rejections().values()) <= 0.06


def test_a_true_difference_is_found():
    rows = study.simulate(HARD, 100).with_columns(x=pl.col("x") - 1.5 * (pl.col("half") & pl.col("ill")).cast(int))
    found = study.rejections(tc.compare_groups(tc.classify(rows, "x", study.LOW, study.HIGH, **HARD.roles), "half"))
    assert min(found["auc"], found["rule_out_sensitivity"]) > 0.6
