"""Calibration, the points of the ROC curve, and the decision curve of zones."""

import comparison_study as study
import duckdb
import numpy as np
import polars as pl
import pytest
import statsmodels.api as sm
from polars.testing import assert_frame_equal
from scipy.special import expit, logit
from sklearn.metrics import brier_score_loss, roc_curve
from skmisc.loess import loess
from support import needs_data, published, read

import twocutoff_polars as tc


def risks(n=400, seed=0, slope=0.7, shift=0.4):
    rng = np.random.default_rng(seed)
    log_odds = rng.normal(-0.5, 1.5, n)
    y = rng.binomial(1, expit(shift + slope * log_odds))
    return pl.DataFrame({"id": np.arange(n), "p": expit(log_odds), "y": y, "w": rng.integers(1, 5, n)})


def calibrated(rows, **roles):
    return tc.calibration(rows, risk="p", outcome="y", **roles)


def estimates(found):
    return dict(found["metric", "estimate"].rows())


@needs_data
def test_the_values_of_calibrationcurves():
    found = estimates(tc.calibration(read("study/calibration"), risk="risk", outcome="outcome"))
    assert [found["slope"], found["intercept"], found["brier"]] == pytest.approx(
        [0.82278297, 0.2240468, 0.17703339], abs=1e-6
    )
    assert found["ici"] == pytest.approx(0.04747448, abs=0.002)


@pytest.mark.parametrize(("seed", "slope", "shift"), [(0, 0.7, 0.4), (1, 1, 0), (2, 2.5, -3), (3, -0.5, 0), (4, 0, 2)])
def test_weighted_measures_equal_other_libraries_on_repeated_rows(seed, slope, shift):
    rows = risks(400, seed, slope, shift)
    p, y = (np.repeat(rows[name].to_numpy(), rows["w"]) for name in ("p", "y"))
    binomial, found = sm.families.Binomial(), estimates(calibrated(rows, weights="w"))
    smooth = loess(p, y, span=0.75, degree=2, surface="direct")
    smooth.fit()
    assert found.pop("ici") == pytest.approx(np.abs(smooth.outputs.fitted_values.clip(0, 1) - p).mean(), abs=0.002)
    expected = {
        "intercept": sm.GLM(y, np.ones(len(y)), binomial, offset=logit(p)).fit().params[0],
        "slope": sm.GLM(y, sm.add_constant(logit(p)), binomial).fit().params[1],
        "observed_expected": y.sum() / p.sum(),
        "brier": brier_score_loss(y, p),
    }
    assert found == pytest.approx(expected, abs=1e-6)


def test_the_slopes_limits_are_the_cluster_sandwichs():
    rows = risks(20_000).with_columns(pl.col("id") // 4)
    model = sm.GLM(rows["y"].to_numpy(), sm.add_constant(logit(rows["p"].to_numpy())), sm.families.Binomial())
    expected = model.fit(cov_type="cluster", cov_kwds={"groups": rows["id"].to_numpy()}).conf_int(0.1)[1]
    found = calibrated(rows, subject="id", level=0.9).filter(metric="slope")
    assert found["lower", "upper"].row(0) == pytest.approx(expected, abs=1e-4)


def test_copies_order_and_laziness_change_nothing():
    rows = risks().with_columns(pl.col("p").round(2).clip(0.01, 0.99))
    copies = pl.concat([rows] * 3).sample(fraction=1, shuffle=True, seed=0).lazy()
    assert_frame_equal(calibrated(copies, subject="id").collect(), calibrated(rows))


@pytest.mark.slow
@pytest.mark.parametrize("design", [study.Design(300, 4, weights=True), study.Design(600, verification=True)])
def test_the_intervals_cover(design):
    assert min(study.coverage_of_calibration(design, 300).values()) >= 0.92  # 95%, less 2.5 standard errors


def test_measures_that_do_not_exist_are_null():
    sites = {
        "constant": ([0.2, 0.2, 0.2, 0.2], [0, 0, 0, 1]),
        "no cases": ([0.1, 0.2, 0.3, 0.4], [0, 0, 0, 0]),
        "no risk": ([None] * 4, [0, 0, 1, 1]),
        "parted": ([0.1, 0.2, 0.7, 0.8], [0, 0, 1, 1]),
        "sure and wrong": ([0.0, 0.0, 0.5, 1.0], [0, 1, 1, 0]),
    }
    rows = pl.DataFrame(
        [(site, *row) for site, own in sites.items() for row in zip(*own, strict=True)],
        ["site", "p", "y"],
        orient="row",
    )
    found = calibrated(rows, by="site")
    lacking = dict(found.filter(pl.col("estimate").is_null()).group_by("site").agg("metric").rows())
    every = found["metric"].head(5).to_list()
    assert lacking == {"constant": ["slope"], "no cases": every, "no risk": every, "parted": ["slope"]}
    constant = estimates(found.filter(site="constant"))
    assert (constant["intercept"], constant["ici"]) == pytest.approx((logit(0.25) - logit(0.2), 0.05))
    assert set(found.filter(site="parted")["flags"]) == {"small_sample"}


def test_train_and_test_rows_are_apart(registry):
    adjusted = tc.adjust(registry, "ptau217", "amyloid", ["age"], validate=True)
    test = adjusted.filter(split="test").drop_nulls(["amyloid", "adjusted_risk"])
    found = estimates(tc.calibration(adjusted).filter(split="test"))
    assert found["brier"] == pytest.approx(brier_score_loss(test["amyloid"], test["adjusted_risk"]))


@pytest.mark.parametrize(("marker", "sign"), [("ptau217", 1), ("ab_ratio", -1)])
def test_roc_points_are_scikit_learns(registry, marker, sign):
    adjusted = tc.adjust(registry.with_columns(w=1 + pl.col("id") % 3), marker, "amyloid", by="site", weights="w")
    found, rows = tc.roc(adjusted.lazy()).collect(), adjusted.filter(site="S2").drop_nulls([marker, "amyloid"])
    for score, column, way in (("biomarker", marker, sign), ("adjusted_risk", "adjusted_risk", 1)):
        alarms, hits, cuts = roc_curve(
            rows["amyloid"], way * rows[column], sample_weight=rows["w"], drop_intermediate=False
        )
        own = found.filter(site="S2", score=score)
        assert set(own["direction"]) == {"higher" if way > 0 else "lower"}
        np.testing.assert_allclose(
            own["threshold", "sensitivity", "specificity"], np.c_[way * cuts, hits, 1 - alarms], atol=1e-12
        )


def test_a_site_without_cases_keeps_a_row_of_the_roc_table(registry):
    rows = registry.filter((pl.col("site") != "S1") | (pl.col("amyloid") == 0))
    found = tc.roc(rows, biomarker="ptau217", outcome="amyloid", by="site").filter(site="S1")
    assert found["threshold", "sensitivity"].rows() == [(None, None)]


@needs_data
def test_a_pooled_auc_of_each_sites_own_risk_is_flagged():
    rows = read("heart")
    rows = rows.with_columns(noise=np.random.default_rng(0).normal(size=rows.height))
    adjusted = tc.adjust(rows, "noise", "disease", by="site", direction="higher")
    marker, risk = tc.auc(adjusted, by=[]).iter_rows(named=True)
    assert marker["lower"] < 0.5 < 0.65 < risk["lower"]
    assert (marker["flags"], risk["flags"]) == ("these_sites_only", "includes_prevalence,these_sites_only")


def test_only_groups_that_pool_several_models_are_flagged(registry, adjusted):
    def flagged(frame, **roles):
        return tc.auc(frame, **roles).filter(pl.col("flags").str.contains("includes_prevalence"))["score"].to_list()

    assert flagged(adjusted, by="sex") == ["adjusted_risk"] * 2
    assert flagged(adjusted) == flagged(adjusted.filter(site="S1"), by=[]) == []
    assert flagged(tc.adjust(registry, "ptau217", "amyloid"), by="site") == []


def test_the_net_benefit_of_zones_agrees_with_dcurves():
    zones = tc.classify(published(), "x", 0.223, 0.378, outcome="y", closed="right")
    ours = tc.dca(zones.lazy()).collect()
    tests = zones.select(
        "y", treat_positive=pl.col("zone") == "Positive", treat_not_negative=pl.col("zone") != "Negative"
    )
    theirs = pytest.importorskip("dcurves").dca(
        tests.cast(pl.Float64).to_pandas(), "y", tests.columns[1:], ours["threshold"].to_list()
    )
    assert ours["model"].null_count() == ours.height
    for name, model in {"treat_all": "all", "treat_none": "none", **{name: name for name in tests.columns[1:]}}.items():
        np.testing.assert_allclose(
            ours[name], theirs[theirs["model"] == model]["net_benefit"].astype(float), atol=1e-12
        )
    expected = 0.1 * 285 / 378 - 0.9 * np.array([0, 1]) * 37 / 580
    np.testing.assert_allclose(tc.dca(zones, [0, 0.5], prevalence=0.1)["treat_positive"], expected)


def test_a_frame_with_a_risk_gets_the_zones_strategies_on_request(registry, adjusted, zones):
    assert_frame_equal(tc.dca(zones), tc.dca(adjusted))
    assert_frame_equal(tc.dca(zones, zones=True).drop("treat_positive", "treat_not_negative"), tc.dca(adjusted))
    with pytest.raises(tc.OptionError, match="no zones"):
        tc.dca(adjusted, zones=True)
    with pytest.raises(tc.OptionError, match="needs a risk"):
        tc.dca(registry, outcome="amyloid")


def test_the_fitting_rows_are_marked_apparent(registry):
    model = tc.fit(registry.head(600), "ptau217", "amyloid", "age", validate=True)
    fitted = tc.adjust(registry.head(600), "ptau217", "amyloid", "age")

    def marks(frame, **roles):
        return set(tc.calibration(frame, **roles)["apparent"])

    assert set(tc.calibration(model.data)["split", "apparent"].rows()) == {("train", True), ("test", False)}
    assert marks(fitted) == marks(fitted.lazy().collect()) == {True}
    assert marks(model.predict(registry.tail(600))) == {False}
    assert marks(tc.cross_validate(tc.cutoffs_empirical(fitted, "adjusted_risk"), folds=3)) == {False}
    assert marks(tc.cross_validate(tc.cutoffs_empirical(fitted), folds=3)) == {True}  # which refits no model
    assert marks(fitted.with_columns(theirs=pl.col("age") / 100), risk="theirs") == {None}


def test_a_mirror_without_the_column_gains_it(registry):
    zones = tc.cutoffs_empirical(tc.adjust(registry.head(600), "ptau217", "amyloid"))
    with duckdb.connect() as connection:
        tc.to_duckdb(zones, connection, run="before")
        connection.execute("ALTER TABLE tc_stored_calibration DROP COLUMN apparent")
        tc.to_duckdb(zones, connection, run="now")
        found = connection.sql("SELECT DISTINCT run, apparent FROM tc_calibration ORDER BY 1").fetchall()
    assert found == [("before", None), ("now", True)]
