"""How performance varies between sites."""

import duckdb
import numpy as np
import polars as pl
import pytest
from designs_intervals import huge_sites
from networks import Network
from polars.testing import assert_frame_equal
from populations import NORMAL
from scipy.integrate import quad
from scipy.optimize import minimize
from scipy.special import expit, logit
from scipy.stats import binom, norm, t, ttest_1samp
from sites_study import delivery_of
from support import DATA, needs_data

import twocutoff_polars as tc
from twocutoff_polars._stats.meta_analysis import pool

SITES = tc.datasets.registry(8, 400, seed=2)


def frozen(data=SITES, **roles):
    return tc.classify(data, "ptau217", 0.22, 0.38, outcome="amyloid", by="site", **roles)


@needs_data
def test_the_audit_c_studies():
    tables = enumerate(pl.read_csv(DATA / "study" / "auditc.csv").rows())
    cells = [(1, 1), (0, 1), (1, 0), (0, 0)]
    rows = [(study, *cell) for study, counts in tables for cell, n in zip(cells, counts, strict=True) for _ in range(n)]
    zones = tc.classify(pl.DataFrame(rows, ["study", "x", "y"], orient="row"), "x", 0.5, 0.5, outcome="y", by="study")
    found = tc.heterogeneity(zones).row(0, named=True)
    mean, error, variance = 2.5897, 0.4869 * (14 / 13) ** 0.5, 2.8666  # the error has Bessel's correction
    assert (found["sites"], logit(found["estimate"]), found["tau"] ** 2) == pytest.approx(
        (14, mean, variance), abs=1e-3
    )
    assert (mean - logit(found["lower"])) / t.ppf(0.975, 13) == pytest.approx(error, abs=0.01)
    assert found["prediction_lower"] == pytest.approx(
        expit(mean - t.ppf(0.975, 12) * np.hypot(variance**0.5, error)), abs=0.01
    )


@pytest.mark.slow
def test_the_fit_is_that_of_plain_integration():
    hits, sizes = np.array([19, 40, 12, 7, 55]), np.array([20, 40, 18, 7, 70])

    def deviance(point):
        def of_site(x, n):
            return quad(lambda u: binom.pmf(x, n, expit(point[0] + point[1] * u)) * norm.pdf(u), -8, 8)[0]

        return -np.log(list(map(of_site, hits, sizes, strict=True))).sum()

    mean, tau = minimize(deviance, [2.5, 1.5]).x
    found = pool(hits / sizes, sizes, 0.95)
    assert (found.estimate, found.tau) == pytest.approx((expit(mean), tau), abs=2e-3)


def test_with_no_sampling_error_the_typical_site_has_students_interval():
    log_odds = np.random.default_rng(0).normal(1, 0.5, 6)
    found = pool(expit(log_odds), np.full(6, 1e5), 0.95)
    assert logit([found.lower, found.upper]) == pytest.approx(ttest_1samp(log_odds, 0).confidence_interval(), abs=2e-3)


@pytest.mark.slow
def test_the_prediction_interval_covers_a_new_site():
    rng, covered = np.random.default_rng(0), []
    for _ in range(200):
        sizes = rng.integers(20, 120, 15)
        found = pool(rng.binomial(sizes, expit(rng.normal(2.5, 0.6, 15))) / sizes, sizes, 0.95)
        covered.append(np.diff(norm.cdf(logit([found.prediction_lower, found.prediction_upper]), 2.5, 0.6)))
    assert 0.92 <= np.mean(covered) <= 0.98


def test_apparent_figures_are_refused_and_other_kinds_are_not():
    own = tc.cutoffs_empirical(SITES, "ptau217", "amyloid", by="site")
    with pytest.raises(tc.OptionError, match="cross_validate"):
        tc.heterogeneity(own.lazy())
    pooled = tc.cutoffs_empirical(SITES, "ptau217", "amyloid")
    with pytest.raises(tc.OptionError, match="by="):
        tc.heterogeneity(pooled)
    for found in (
        tc.heterogeneity(pooled, by="site"),
        *map(tc.heterogeneity, (tc.cross_validate(own), tc.cross_validate(pooled, leave_out="site"))),
    ):
        assert found["sites"].to_list() == [8] * 9
        assert found.select(
            (pl.col("prediction_lower") < pl.col("lower")).all() & (pl.col("lower") < pl.col("estimate")).all()
        ).item()


def test_after_a_split_only_the_test_rows_count():
    zones = tc.cutoffs_empirical(tc.adjust(SITES, "ptau217", "amyloid", by="site", validate=True, test_size=0.4))
    assert_frame_equal(tc.heterogeneity(zones), tc.heterogeneity(zones.filter(split="test")))


def test_copies_of_a_person_and_even_weights_change_little():
    found = tc.heterogeneity(
        frozen(pl.concat([SITES] * 3).with_columns(w=7), subject="id", weights="w").lazy()
    ).collect()
    assert_frame_equal(found.drop("tau"), tc.heterogeneity(frozen()).drop("tau"), rel_tol=0.01)


def test_two_sites_give_no_figure():
    found = tc.heterogeneity(frozen(SITES.filter(pl.col("site") < "S3")))
    assert found.select("sites", "estimate").unique().rows() == [(2, None)]


def test_the_mirror_has_it():
    own = tc.cutoffs_empirical(SITES, "ptau217", "amyloid", by="site")
    tc.to_duckdb(frozen(), connection := duckdb.connect(), own)
    expected = tc.heterogeneity(frozen())
    assert_frame_equal(connection.sql("FROM tc_heterogeneity").pl().select(expected.columns), expected)


def test_an_interval_pooled_over_sites_says_so():
    for summary in (tc.intervals, tc.confusion, tc.auc):
        assert summary(frozen(), by=[])["flags"].unique().to_list() == ["these_sites_only"]
    assert not tc.intervals(frozen())["flags"].str.contains("these_sites").any()
    assert not tc.intervals(frozen().filter(site="S1"), by=[])["flags"].str.contains("these_sites").any()


def test_the_forest_plot_draws_every_site_and_the_prediction():
    [axes] = tc.plot_forest(frozen(), "npv").axes
    assert [label.get_text() for label in axes.get_yticklabels()][-3:] == ["S8", "Typical site", "A new site"]
    assert list(axes.lines[0].get_xdata()) == pytest.approx(tc.evaluate(frozen())["npv"].to_list())
    expected = tc.heterogeneity(frozen()).filter(metric="npv")["prediction_lower", "prediction_upper"].row(0)
    assert axes.collections[-1].get_segments()[0][:, 0] == pytest.approx(expected)
    [axes] = tc.plot_forest(tc.cutoffs_empirical(SITES, "ptau217", "amyloid", by="site")).axes
    assert len(axes.get_yticks()) == 8


@pytest.mark.slow
@pytest.mark.parametrize("borrow", [False, True])
def test_where_sites_set_their_own_cutoffs_the_prediction_covers_what_those_deliver(borrow):
    covered = []
    for seed in range(6):
        network = Network("spectrum", 40, 120, seed)
        zones = tc.cutoffs_empirical(network.draw(seed), "marker", "disease", by="site", borrow=borrow)
        found = tc.heterogeneity(tc.cross_validate(zones)).filter(pl.col("metric").str.starts_with("rule"))
        delivered = delivery_of(network)
        truth = np.array([delivered(*row) for row in tc.cutoffs(zones).drop_nulls("c_L")["site", "c_L", "c_H"].rows()])
        covered.append((found["prediction_lower"].to_numpy() < truth) & (truth < found["prediction_upper"].to_numpy()))
    assert np.vstack(covered).mean() >= 0.92


def test_apparent_figures_are_refused_under_another_name_for_the_sites():
    own = tc.cutoffs_empirical(SITES.with_columns(region=pl.col("site") < "S4"), "ptau217", "amyloid", by="site")
    with pytest.raises(tc.OptionError, match="cross_validate"):
        tc.heterogeneity(own, by="region")
    assert tc.heterogeneity(tc.cutoffs_empirical(SITES, "ptau217", "amyloid", by="sex"), by="site")["sites"][0] == 8


@pytest.mark.slow
def test_a_huge_site_does_not_narrow_the_prediction():
    assert min(huge_sites(NORMAL, 1, studies=60)) >= 0.92
