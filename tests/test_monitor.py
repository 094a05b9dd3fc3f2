"""`count_zones`, `baseline`, `monitor` and `plot_monitor`: the rule in service, with no outcomes."""

import io
import warnings

import monitor_study
import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal
from scipy.optimize import minimize
from scipy.stats import binomtest, norm

import twocutoff_polars as tc

SD, GAP = 0.5, 1.165  # on the log scale, for an AUC of 0.95
LOW, HIGH = 1.4, 2.3
X = pl.col("x")


def people(n, prevalence=0.36, factor=1.0, seed=0, gap=GAP, **keys):
    rng = np.random.default_rng(seed)
    ill = rng.random(n) < prevalence
    return pl.DataFrame({"x": factor * rng.lognormal(gap * ill, SD), "ill": ill, **keys})


def zoned(rows, low=LOW, high=HIGH, **options):
    return tc.classify(rows, "x", low, high, **options)


def baseline_of(rows, **options):
    return tc.baseline(zoned(rows, outcome="ill", **options))


def watch(rows, baseline, by=None, **options):
    return tc.monitor(zoned(rows.drop("ill"), **options), baseline, by=by)


def limits(found, metric):
    return found.filter(metric=metric).select("lower", "estimate", "upper").row(0)


def covers(found, **truths):
    return all(limits(found, metric)[0] <= truth <= limits(found, metric)[2] for metric, truth in truths.items())


@pytest.fixture(scope="module")
def study():
    return baseline_of(people(1000, seed=1))


@pytest.fixture(scope="module")
def large():
    return baseline_of(people(100_000, seed=1))


def test_zone_shares_have_wilsons_interval_and_count_unverified_rows():
    rows = people(400).with_columns(ill=pl.when(X > 2).then("ill"))
    zones = zoned(rows, outcome="ill")
    with pytest.raises(tc.DataError, match="verification"):
        tc.baseline(zones)
    for zone, n, share, *ends in tc.count_zones(zones).drop("biomarker").rows():
        assert (n, share) == ((zones["zone"] == zone).sum(), n / 400)
        assert ends == pytest.approx(binomtest(n, 400).proportion_ci(method="wilson"))


def test_the_baseline_has_the_true_quantiles(large):
    middle = large.filter(pl.col("normal_score").abs() <= 2)
    expected = SD * middle[["normal_score"]].to_numpy() + [0, GAP]
    assert np.log(middle["controls", "cases"].to_numpy()) == pytest.approx(expected, abs=0.02)


def test_the_baseline_holds_nobodys_value_and_ignores_the_most_extreme():
    rows = people(60)
    found = baseline_of(rows)
    assert not np.isclose(found["controls", "cases"].to_numpy().reshape(-1, 1), rows["x"].to_numpy(), 1e-6).any()
    assert_frame_equal(found, baseline_of(rows.with_columns(pl.when(X.max() == X).then(1e4).otherwise(X).alias("x"))))


def test_a_class_of_few_people_is_left_out_however_many_visits_they_have():
    small = people(200, site="B").with_row_index("id").with_columns(pl.col("id") % 9)
    rows = pl.concat([people(200, site="A").with_row_index("id", 100), small])
    with pytest.warns(tc.TwoCutoffWarning, match="no_baseline at .*site='B'"):
        assert {*baseline_of(rows, by="site", subject="id")["site"]} == {"A"}


@pytest.mark.parametrize("factor", [0.001, 0.8, 1.3, 1000])
def test_large_samples_give_the_truth(large, factor):
    found = watch(people(100_000, 0.2, factor), large)
    low, high = np.log(np.array([LOW, HIGH]) / factor)
    expected = [0.2, norm.sf(low, GAP, SD), norm.cdf(high, 0, SD)]
    assert found["estimate"][0] + 1 == pytest.approx(factor, rel=0.01)
    assert found["estimate"][1:].to_list() == pytest.approx(expected, abs=0.01)
    assert {*found["flags"]} == {"marker_shift"}


def test_it_agrees_with_maximum_likelihood_for_known_classes(large):
    rows = people(2000, 0.3, 1.2)
    logs = np.log(rows["x"].to_numpy())

    def loss(own):
        return -np.log((1 - own[1]) * norm.pdf(logs, own[0], SD) + own[1] * norm.pdf(logs, own[0] + GAP, SD)).sum()

    best, steps = minimize(loss, [0, 0.5], method="Nelder-Mead").x, 1e-3 * np.eye(2)
    curvature = [[loss(best + a + b) - loss(best + a) - loss(best + b) + loss(best) for a in steps] for b in steps]
    errors = 1e-3 * np.sqrt(np.diag(np.linalg.inv(curvature)))
    found = watch(rows, large)
    both = np.log1p(limits(found, "bias")), limits(found, "prevalence")
    for (lower, estimate, upper), right, error in zip(both, best, errors, strict=True):
        assert estimate == pytest.approx(right, abs=0.6 * error)
        assert upper - lower == pytest.approx(2 * 1.96 * error, rel=0.15)


@pytest.mark.parametrize("prevalence", [0, 0.02, 0.6, 1])
def test_another_prevalence_raises_no_alarm(study, prevalence):
    with warnings.catch_warnings(action="error"):
        found = watch(people(500, prevalence), study)
    assert covers(found, bias=0, prevalence=prevalence)
    assert found["estimate"][:2].to_list() == pytest.approx([0, prevalence], abs=0.1)


@pytest.mark.parametrize("prevalence", [0.02, 0.24])
def test_a_bias_that_a_lower_prevalence_hides_is_caught(study, prevalence):
    with pytest.warns(tc.TwoCutoffWarning, match="marker_shift"):
        watch(people(500, prevalence, 1.3), study)


def test_a_clear_but_small_bias_raises_no_alarm(large):
    found = watch(people(100_000, factor=1.03), large)
    assert (limits(found, "bias")[0] > 0, found["flags"][0]) == (True, "")


def test_many_groups_do_not_multiply_the_false_alarms(large):
    found = watch(people(60_000, month=np.arange(60_000) % 200), large, by="month").filter(metric="bias")
    assert 3 <= ((found["lower"] > 0) | (found["upper"] < 0)).sum() <= 20
    assert {*found["flags"]} == {""}


def test_a_weak_marker_gets_a_wide_interval():
    lower, _, upper = limits(watch(people(500, gap=0.4), baseline_of(people(1000, seed=1, gap=0.4))), "bias")
    assert upper - lower > 0.35


def test_mixed_units_fit_poorly(study):
    with pytest.warns(tc.TwoCutoffWarning, match="poor_fit"):
        watch(pl.concat([people(400), people(100, factor=100)]), study)


@pytest.mark.parametrize(
    "reported",
    [(X * 2).round() / 2, X.clip(0.9, 5), pl.when(X > 0.9).then(X).otherwise(0).alias("x"), X.clip(1.5)],
    ids=["rounded", "limits", "zeros", "floor above the cutoff"],
)
@pytest.mark.parametrize("closed", ["both", "none"])
def test_rounding_and_limits_are_censoring(reported, closed):
    study, rows = (people(50_000, factor=f, seed=seed).with_columns(reported) for f, seed in ((1, 1), (1.2, 2)))
    options = {"low": 1, "high": 2.5, "closed": closed}
    truth = tc.evaluate(zoned(rows, outcome="ill", **options))["rule_out_sensitivity", "rule_in_specificity"].row(0)
    found = watch(rows, baseline_of(study), **options)
    assert covers(found, bias=0.2)
    assert found["estimate"][1:].to_list() == pytest.approx([0.36, *truth], abs=0.02)
    assert {*found["flags"]} == {"marker_shift"}


@pytest.mark.parametrize(("scale", "direction"), [(X.log() - 0.4, "higher"), (-X, "lower"), (X.pow(-1), "lower")])
def test_markers_of_either_sign_and_direction(scale, direction):
    study = people(50_000, seed=1).with_columns(scale)
    low, high = sorted(pl.DataFrame({"x": [LOW, HIGH]}).select(scale)["x"])
    rows, options = people(50_000, 0.5).with_columns(scale * 1.2), {"low": low, "high": high, "direction": direction}
    truth = tc.evaluate(zoned(rows, outcome="ill", **options))["rule_out_sensitivity", "rule_in_specificity"].row(0)
    found = watch(rows, baseline_of(study, **options), **options)
    assert found["estimate"].to_list() == pytest.approx([0.2, 0.5, *truth], abs=0.02)


def test_groups_that_say_too_little_get_nulls_and_a_flag(study):
    parts = people(19, lot="few"), people(50, lot="tied").with_columns(x=1.0), people(50, factor=np.nan, lot="void")
    with pytest.warns(tc.TwoCutoffWarning, match="constant at"):
        found = watch(pl.concat(parts), study, by="lot")
    assert found["estimate"].is_null().all()
    assert found["flags"][::4].to_list() == ["few_results", "constant", "few_results"]


@pytest.mark.parametrize("strays", [0, 0.015])
@pytest.mark.parametrize("digits", [1, 6])
def test_a_pile_of_zeros_raises_no_alarm(strays, digits):
    """As on an assay that subtracts a blank, where a few results may come out below zero."""

    def zones(seed):
        rng = np.random.default_rng(seed)
        ill = rng.random(2000) < 0.4
        x = np.where(rng.random(2000) < strays, -rng.random(2000), (rng.lognormal(1.1 * ill, 0.45) - 1).clip(0))
        return tc.classify(pl.DataFrame({"x": x.round(digits), "ill": ill}), "x", 0.4, 1.1, outcome="ill")

    found = pl.concat(tc.monitor(zones(seed), tc.baseline(zones(100 + seed))).head(1) for seed in range(20))
    assert (found["flags"] != "").sum() <= 3
    assert found["estimate"].mean() == pytest.approx(0, abs=0.03)


@pytest.mark.parametrize("values", [[0, 1], [-1, 1], [-5, -4, -3], [1, 1, 1, 1, 9], [1e-25, 1, 1e25]])
def test_odd_values_give_ordered_limits(study, values):
    rows = people(60).with_columns(x=pl.Series(np.resize(values, 60).astype(float)))
    with warnings.catch_warnings(action="error", category=RuntimeWarning):
        found = watch(rows, study)
    assert (found["lower"] <= found["estimate"] + 1e-12).all(ignore_nulls=False)
    assert (found["estimate"] <= found["upper"] + 1e-12).all(ignore_nulls=False)


def test_zones_on_risk_and_cutoffs_that_vary_have_no_delivered_metrics(adjusted):
    on_risk, varying = tc.cutoffs_empirical(adjusted, "adjusted_risk"), tc.cutoffs_empirical(adjusted, vary_with="sex")
    for zones in (on_risk, varying):
        found = tc.monitor(zones, tc.baseline(zones))
        assert found["estimate"].is_null().to_list() == [False, False, True, True] * 3
        assert covers(found, bias=0)


def test_a_baseline_survives_csv_any_order_and_a_lazy_plan():
    rows = pl.concat([people(500, site="007"), people(500, factor=3, seed=1, site="8")])
    baseline = baseline_of(rows, by="site")
    assert_frame_equal(tc.baseline(zoned(rows.reverse().lazy(), outcome="ill", by="site")).collect(), baseline)
    stored = pl.read_csv(io.StringIO(baseline.reverse().with_row_index().write_csv()))
    found = tc.monitor(zoned(rows.reverse().lazy()), stored).collect()
    assert_frame_equal(found, watch(rows, baseline))
    assert (found["site"][::4].to_list(), {*found["flags"]}) == (["007", "8"], {""})


def test_a_new_site_takes_the_pooled_rows_and_never_those_with_no_site():
    rows = pl.concat([people(500, site="A"), people(500, seed=1, site="A").with_columns(site=None)], how="vertical")
    own, pooled, new = baseline_of(rows, by="site"), baseline_of(rows), people(300, seed=2, site="B")
    assert watch(new, own).select("estimate", "flags").row(0) == (None, "no_baseline")
    found = watch(new, pl.concat([pooled, own], how="diagonal"))
    assert {*found["flags"]} == {"pooled_baseline"}
    assert_frame_equal(found.drop("site", "flags"), watch(new, pooled).drop("flags"))


@pytest.mark.parametrize(
    ("change", "error", "says"),
    [
        (lambda own: own.with_columns(format=2).drop("cases"), tc.FormatError, "format 2"),
        (lambda own: own.head(20), tc.FormatError, "damaged"),
        (lambda own: pl.concat([own, own]), tc.FormatError, "damaged"),
        (lambda own: own.with_columns(pl.col("controls").round()), tc.FormatError, "digits"),
        (lambda own: own.with_columns(n_cases=None), tc.FormatError, "damaged"),
        (lambda own: own.drop("cases"), tc.OptionError, "no column 'cases'"),
        (lambda own: own.with_columns(biomarker=pl.lit("gfap")), tc.OptionError, "is for 'gfap'"),
        (lambda own: own.with_columns(site=pl.lit("A")), tc.OptionError, "column 'site'"),
    ],
)
def test_an_unusable_baseline_is_refused_at_the_call(study, change, error, says):
    with pytest.raises(error, match=says):
        watch(people(50).lazy(), change(study))


def test_the_figure_draws_each_estimate_and_outlines_the_alarm(study):
    rows = pl.concat(people(500, factor=f, seed=q, quarter=q) for q, f in ((10, 1.5), (2, 1), (9, 1)))
    found = watch(rows, study, by="quarter")
    figure = tc.plot_monitor(found.reverse())
    line, shifted, *_ = figure.axes[0].lines
    assert len(figure.axes) == 4
    assert [tick.get_text() for tick in figure.axes[0].get_xticklabels()] == ["2", "9", "10"]
    assert line.get_ydata().tolist() == found.filter(metric="bias")["estimate"].to_list()
    assert shifted.get_xdata().tolist() == [2]
    assert len(tc.plot_monitor(watch(rows, study).head(2)).axes) == 2
    with pytest.raises(tc.OptionError, match="result of monitor"):
        tc.plot_monitor(study)


@pytest.mark.slow
def test_false_alarms_power_and_coverage():
    studies = monitor_study.Studies(monitor_study.Design(monitor_study.lognormal()), 1000)
    sicker, hidden = (studies.scenario(*monitor_study.SCENARIOS[name]) for name in ("Sicker", "Hidden bias"))
    assert sicker[0] <= 0.07
    assert hidden[1] >= 0.85
    assert min(*sicker[3:], *hidden[3:]) >= 0.92
