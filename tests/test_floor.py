"""The floor and the ceiling of the risk, where the reference test is sometimes wrong."""

import numpy as np
import polars as pl
import pytest
from cohorts import CONFOUNDERS, cohort
from designs_risk import cost, misread, tails, with_and_without
from polars.testing import assert_frame_equal
from scipy.optimize import minimize
from scipy.special import expit, logit

import twocutoff_polars as tc
from twocutoff_polars._risk.link import Link, fit_link
from twocutoff_polars._runtime.device import Processor

DATA = misread(cohort("plasma", 3, 2000, 1), 0.07)
PROFILE = pl.DataFrame({"c1": 72, "c2": 0, "c3": 27.0, "c4": 0, "c5": 80})


@pytest.fixture(scope="module")
def model():
    return tc.fit(DATA, "marker", "disease", CONFOUNDERS)


def drawn(link, rows=5000):
    rng = np.random.default_rng(0)
    margin = rng.normal(-1, 3, rows)
    return (rng.random(rows) < link.risk(margin)).astype(np.int8), margin


@pytest.mark.parametrize("truth", [Link(0.2, 1.5, 0.05, 0.9), Link(floor=0.04), Link(ceiling=0.9)])
def test_the_link_is_the_likeliest_on_the_weighted_rows(truth):
    (outcome, margin), weight = drawn(truth), np.tile([0.5, 1.5], 2500)

    def loss(point):
        risk = point[2] + (point[3] - point[2]) * expit(point[0] + point[1] * margin)
        return -weight @ np.log(np.where(outcome, risk, 1 - risk))

    best = minimize(loss, truth, bounds=[(-1, 1), (0.5, 2), (0, 0.2), (0.8, 1)], tol=1e-12).x
    found = fit_link(outcome, weight, margin, Processor())
    assert found[:2] == pytest.approx(best[:2], abs=0.01)
    assert found[2:] == pytest.approx(best[2:], abs=5e-4)
    assert found == fit_link(outcome[::-1], weight[::-1], margin[::-1], Processor())


@pytest.mark.parametrize("truth", [Link(), Link(0.5, 0.6), Link(0, 50)])
def test_a_curve_from_0_to_1_is_left_alone_even_if_its_slope_is_off(truth):
    outcome, margin = drawn(truth)
    assert fit_link(outcome, None, margin, Processor()).is_plain


@pytest.mark.parametrize("options", [{}, {"borrow": True}])
def test_stated_risks_hold_at_both_ends(options):
    fitted, plain = with_and_without(misread(cohort("plasma", 4, 2000, 2), 0.05), **options)
    low, true_low, high, true_high = tails(fitted)
    assert 1 / 1.5 < low / true_low < 1.5
    assert 1 / 1.5 < high / true_high < 1.5
    assert tails(plain)[0] < true_low / 3
    assert cost(fitted, plain)[0] < 0.85


@pytest.mark.parametrize("kind", ["plasma", "weak"])
def test_clean_data_mostly_keep_their_risks_exactly(kind):
    ratio, changed = cost(*with_and_without(cohort(kind, 20, 500, 1)))
    assert ratio < 1.03
    assert changed <= 0.15


def test_the_original_recipe_has_none():
    model = tc.fit(DATA.filter(site=0), "marker", "disease", recipe="original", xgb_params={"eta": 0.3})
    assert model._stored.scorers[0].link.is_plain


def test_repeat_visits_are_no_further_evidence():
    rows = misread(cohort("plasma", 10, 300, 1), 0).with_row_index("person")
    model = tc.fit(pl.concat([rows] * 8), "marker", "disease", by="site", subject="person")
    assert sum(not scorer.link.is_plain for scorer in model._stored.scorers) <= 2


def test_a_sites_risks_depend_on_neither_the_order_nor_the_other_sites():
    rows = DATA.with_row_index("id")
    together = tc.adjust(rows, "marker", "disease", CONFOUNDERS, by="site").filter(site=1)
    shuffled = rows.filter(site=1).sample(fraction=1, shuffle=True, seed=0)
    alone = tc.adjust(shuffled, "marker", "disease", CONFOUNDERS, by="site").sort("id")
    assert alone["adjusted_risk"].min() > 0.04
    assert alone["adjusted_risk"].equals(together["adjusted_risk"])


@pytest.mark.parametrize("borrow", [False, True])
def test_explanations_add_up_and_a_saved_model_keeps_the_floor(borrow, tmp_path):
    model, rows = tc.fit(DATA, "marker", "disease", CONFOUNDERS, by="site", borrow=borrow), cohort("plasma", 4, 100)
    model.save(tmp_path / "model.zip")
    found = tc.load(tmp_path / "model.zip").explain(rows)
    assert_frame_equal(found, model.explain(rows), check_exact=True)
    found = found.drop_nulls("adjusted_risk")
    assert found.height == (400 if borrow else 300)
    assert 0.04 < found["adjusted_risk"].min() < found["adjusted_risk"].max() < 0.97
    total = found.select(pl.sum_horizontal("^contribution_.*$")).to_series()
    np.testing.assert_allclose(total, logit(found["adjusted_risk"].to_numpy()), atol=1e-5)


def test_effects_are_the_odds_ratios_of_the_predictions():
    model = tc.fit(DATA, "marker", "disease")
    effects = model.effects()
    log_odds = logit(model.predict(effects.select(marker="value"))["adjusted_risk"].to_numpy())
    at_median = log_odds[effects["odds_ratio"].to_numpy() == 1]
    np.testing.assert_allclose(effects["odds_ratio"].log(), log_odds - at_median, atol=1e-9)
    assert effects["importance"][0] == pytest.approx(model.explain(DATA)["contribution_marker"].abs().mean(), rel=0.03)


def test_personal_cutoffs_exist_only_above_the_floor(model):
    found = model.cutoffs_for(PROFILE, low_thresh=0.15)
    risks = model.predict(PROFILE.join(pl.DataFrame({"marker": found["c_L", "c_H"].row(0)}), how="cross"))
    assert risks["adjusted_risk"].to_list() == pytest.approx([0.15, 0.7], abs=0.01)
    assert model.cutoffs_for(PROFILE).select("c_L", "flags").row(0) == (-np.inf, "unreachable")


def test_the_percentile_rule_says_why_it_falls_back(model):
    with pytest.warns(tc.TwoCutoffWarning, match="fallback.*the risk has a floor"):
        tc.cutoffs_percentile(model.data)
    assert "fallback" not in tc.cutoffs(tc.cutoffs_percentile(model.data, low_thresh=0.1))["flags"][0]


def test_robustness_goes_through_the_floor(model):
    cutoffs = tc.cutoffs(tc.cutoffs_empirical(model.data, "adjusted_risk", sens_target=0.85, spec_target=0.95))
    rows = DATA.filter(site=0)

    def zones(rows):
        return tc.classify(model.predict(rows), "adjusted_risk", cutoffs=cutoffs)

    found = tc.robustness(zones(rows), bias=[0.2], cv=[0], model=model)
    expected = tc.evaluate(zones(rows.with_columns(pl.col("marker") * 1.2)))
    for metric in ("rule_out_sensitivity", "rule_in_specificity"):
        assert found[metric][-1] == pytest.approx(expected[metric][0], abs=1e-3)
