"""Assay error: the expected metrics, the allowable bias, and their figure."""

import numpy as np
import polars as pl
import pytest
from designs_laboratory import rounded_results
from matplotlib.colors import to_hex
from polars.testing import assert_frame_equal
from populations import POPULATIONS
from scipy.special import expit, logit, ndtri
from support import CONFOUNDERS
from verification_study import studies_of

import twocutoff_polars as tc
from twocutoff_polars._stats.proportions import METRICS

PROMISED = ["rule_out_sensitivity", "rule_in_specificity"]
COPIES = 100


def empirical(rows, marker="ptau217", **roles):
    return tc.cutoffs_empirical(rows, marker, "amyloid", **roles)


def remeasured(rows, marker, cv, bias):
    """Copies of the rows, each with an error of its own."""
    copies = pl.concat([rows] * COPIES)
    error = np.random.default_rng(0).lognormal(0, np.log(1 + cv**2) ** 0.5, copies.height)
    return copies.with_columns(pl.col(marker) * (1 + bias) * error)


def assert_agrees(expected, copies, zone):
    """With the zones of remeasured copies, within three standard errors of the smallest class's widest share."""
    rows = copies.with_columns(now=zone).drop_nulls(["now", "amyloid"])
    now, ill = pl.col("now"), pl.col("amyloid") == 1
    simulated = rows.select(
        a=(now != "Negative").filter(ill).mean(),
        b=(now != "Positive").filter(~ill).mean(),
        c=(now == "Indeterminate").mean(),
        d=(now != pl.col("zone")).mean(),
    )
    found = expected.select(*PROMISED, pl.col("pct_indeterminate", "pct_reclassified") / 100)
    assert found.row(0) == pytest.approx(simulated.row(0), abs=3 * (0.25 / rows["amyloid"].sum()) ** 0.5)


@pytest.fixture(scope="module")
def model(registry):
    return tc.fit(registry, "ab_ratio", "amyloid", CONFOUNDERS, by="site")


@pytest.mark.parametrize(
    ("cv", "bias", "expected"), [(0, 0, (0.944, 0.936)), (0.2, 0, (0.934, 0.925)), (0, 0.2, (0.972, 0.887))]
)
def test_the_reference_values(cv, bias, expected):
    normal = ndtri((np.arange(20_000) + 0.5) / 20_000)
    marker = np.exp(np.r_[-0.5728 + 0.5824 * normal, -1.8587 + 0.5814 * normal])
    zones = tc.classify(pl.DataFrame({"x": marker, "y": np.repeat([1, 0], 20_000)}), "x", 0.223, 0.378, outcome="y")
    assert tc.robustness(zones, cv=cv, bias=bias)[PROMISED].row(0) == pytest.approx(expected, abs=5e-4)


@pytest.mark.parametrize("marker", ["ptau217", "ab_ratio"])
@pytest.mark.parametrize(("cv", "bias"), [(0.3, 0), (0.05, -0.1)])
def test_it_agrees_with_simulation_under_each_rows_own_cutoffs(registry, marker, cv, bias):
    zones = tc.cross_validate(empirical(registry, marker, by="site"))
    copies = remeasured(zones, marker, cv, bias)
    zone = pl.col(marker).twocutoff.zone("c_L", "c_H", direction=pl.col("direction"))
    assert_agrees(tc.robustness(zones, cv=cv, bias=bias, by=[]), copies, zone)


def test_zones_on_risk_agree_with_simulation(registry, model):
    zones = tc.classify(model.predict(registry), "adjusted_risk", 0.15, 0.6)
    copies = remeasured(registry.with_columns(zones["zone"]), "ab_ratio", 0.08, 0.05)
    zone = model.predict(copies.drop("zone")).select(pl.col("adjusted_risk").twocutoff.zone(0.15, 0.6)).to_series()
    assert_agrees(tc.robustness(zones, cv=0.08, bias=0.05, model=model, by=[]), copies, zone)


def test_an_out_of_fold_risk_moves_as_the_prediction_does(registry):
    registry = registry.with_columns(pl.col("ab_ratio") + np.linspace(0, 1e-5, registry.height))  # no longer rounded
    model = tc.fit(registry, "ab_ratio", "amyloid", CONFOUNDERS, by="site")
    zones = tc.cutoffs_empirical(model.data, "adjusted_risk")
    before, after = (model.predict(registry.with_columns(pl.col("ab_ratio") * own)) for own in (1, 0.9))
    risks = [logit(frame["adjusted_risk"].to_numpy()) for frame in (zones, before, after)]
    moved = registry.with_columns(risk=expit(risks[0] + risks[2] - risks[1]))
    expected = tc.evaluate(
        tc.classify(moved, "risk", cutoffs=tc.cutoffs(zones)["site", "c_L", "c_H"]), outcome="amyloid"
    )
    assert_frame_equal(tc.robustness(zones, cv=0, bias=-0.1, model=model)[METRICS], expected[METRICS])


ANALYSES = {
    "markers": lambda rows: empirical(rows, ["ptau217", "ab_ratio"], by="site"),
    "weights": lambda rows: empirical(rows.with_columns(w=pl.col("id") % 4), weights="w"),
    "split": lambda rows: tc.cutoffs_percentile(tc.adjust(rows, "gfap", "amyloid", validate=True)),
    "unreachable": lambda rows: empirical(rows.head(60), confidence=0.99),
    "no cutoffs": lambda rows: empirical(rows.filter((pl.col("site") != "S2") | (pl.col("amyloid") == 0)), by="site"),
    "unverified range": lambda rows: tc.classify(
        rows.with_columns(amyloid=pl.when((pl.col("site") != "S2") | (pl.col("ptau217") > 0.2)).then("amyloid")),
        *("ptau217", 0.2, 0.4),
        outcome="amyloid",
        by="site",
        verification="correct",
    ),
    "verification": lambda _: tc.cutoffs_empirical(
        studies_of(1500, 2, "clinic"), "marker", "outcome", by="study", verification="correct"
    ),
}


@pytest.mark.parametrize("name", ANALYSES)
def test_without_error_it_is_evaluate(registry, name):
    zones = ANALYSES[name](registry)
    found, expected = tc.robustness(zones, cv=0, bias=0), tc.evaluate(zones)
    shared = [name for name in found.columns if name in expected.columns]
    assert_frame_equal(found[shared], expected[shared])
    assert set(found["pct_reclassified"].drop_nulls()) == {0}


@pytest.mark.parametrize("markers", ["ptau217", ["ptau217", "ab_ratio"]])
@pytest.mark.parametrize("later", [lambda zones: zones, tc.cross_validate])
@pytest.mark.slow
def test_without_error_zones_on_risk_are_evaluate(registry, markers, later):
    own = tc.fit(registry.head(600), markers, "amyloid", ["age"])
    zones = later(tc.cutoffs_empirical(own.data, "adjusted_risk"))
    found = tc.robustness(zones.lazy(), cv=0, bias=0, model=own, by="sex").collect()
    assert_frame_equal(found[METRICS], tc.evaluate(zones, by="sex")[METRICS])


def test_a_weight_is_as_many_copies(registry):
    rows = registry.with_columns(w=pl.col("id") % 3)
    weighted = tc.classify(rows, "ptau217", 0.2, 0.4, outcome="amyloid", weights="w")
    copied = tc.classify(rows[np.repeat(range(rows.height), rows["w"])], "ptau217", 0.2, 0.4, outcome="amyloid")
    assert_frame_equal(tc.robustness(weighted).drop("n"), tc.robustness(copied).drop("n"))


@pytest.mark.parametrize("closed", ["both", "left", "right", "none"])
@pytest.mark.parametrize("direction", ["higher", "lower"])
def test_a_bias_that_lands_on_a_cutoff_follows_the_boundary_rule(closed, direction):
    def zones(values):
        rows = pl.DataFrame({"x": np.array(values), "y": [0, 0, 1, 0, 1, 1]})
        return tc.classify(rows, "x", 0.11, 0.77, outcome="y", closed=closed, direction=direction)

    found = tc.robustness(zones([0, 0.1, 0.11, 0.7, 0.77, 1]), cv=0, bias=0.1)
    assert_frame_equal(found[METRICS], tc.evaluate(zones([0, 0.11, 0.121, 0.77, 0.847, 1.1]))[METRICS])


@pytest.mark.parametrize(("low", "closed"), [(0, "both"), (0, "right"), (-1, "both"), (1, "both")])
def test_zero_stays_where_it_is(low, closed):
    zones = tc.classify(pl.DataFrame({"x": [0, 0], "y": [0, 1]}), "x", low, 2, outcome="y", closed=closed)
    assert set(tc.robustness(zones)["pct_reclassified"]) == {0}


def test_lazy_and_shuffled_frames_give_the_same(registry):
    zones = empirical(registry, by="site")
    for summary in (tc.robustness, lambda frame: tc.allowable_bias(frame, min_sensitivity=0.9)):
        assert_frame_equal(summary(zones.sample(fraction=1, shuffle=True, seed=1).lazy()).collect(), summary(zones))


@pytest.mark.slow
@pytest.mark.parametrize("cv", [0, 0.04])
@pytest.mark.parametrize("marker", ["ptau217", "ab_ratio", "adjusted_risk"])
def test_the_allowable_bias_is_the_last_that_holds(registry, model, marker, cv):
    model = model if marker == "adjusted_risk" else None
    zones = empirical(model.data if model else registry, marker, by="site")
    allowed = tc.allowable_bias(zones, min_sensitivity=0.9, min_specificity=0.85, cv=cv, model=model)
    assert allowed.height == 3
    for site, low, high in allowed["site", "lowest_bias", "highest_bias"].rows():
        near = tc.robustness(zones.filter(site=site), cv=cv, bias=[low - 1e-5, low, high, high + 1e-5], model=model)
        assert [a >= 0.9 and b >= 0.85 for a, b in near[PROMISED].rows()] == [False, True, True, False]


def test_a_limit_that_never_fails_and_one_that_fails_at_once(registry):
    zones, ends = empirical(registry), ["lowest_bias", "highest_bias"]
    assert tc.allowable_bias(zones, min_sensitivity=0.9)["highest_bias"].item() == np.inf
    assert tc.allowable_bias(zones, min_specificity=0.9)["lowest_bias"].item() == -1
    assert tc.allowable_bias(zones, min_sensitivity=0.99)[ends].row(0) == (None, None)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda f: tc.robustness(f, cv=10), "0.95 for 95%"),
        (lambda f: tc.robustness(f, bias=[0, 20]), "between -1 and 1"),
        (lambda f: tc.robustness(f, bias="0.1"), "got '0.1'"),
        (lambda f: tc.robustness(f, cv=[]), "at least one"),
        (tc.allowable_bias, "min_sensitivity="),
        (lambda f: tc.robustness(f.drop("twocutoff"), biomarker="ptau217", outcome="amyloid"), "with classify"),
        (tc.plot_robustness, "result of robustness"),
        (lambda f: tc.plot_robustness(tc.robustness(f), colors=["rde"]), "not a colour"),
        (lambda f: tc.plot_robustness(tc.robustness(f, cv=np.arange(6) / 50)), "room for 5"),
        (lambda f: tc.plot_robustness(pl.concat([tc.robustness(f)] * 2)), "one analysis at a time"),
    ],
)
def test_wrong_arguments(registry, call, message):
    with pytest.raises(tc.OptionError, match=message):
        call(empirical(registry.lazy()))


def test_a_negative_marker_is_refused(registry):
    with pytest.raises(tc.DataError, match=r"negative in .* not on logs"):
        tc.robustness(empirical(registry.with_columns(pl.col("ptau217").log())))


def test_zones_on_risk_need_their_own_monotone_model(registry, model):
    zones = tc.classify(model.predict(registry), "adjusted_risk", 0.15, 0.6)
    original = tc.fit(registry.head(300), "ptau217", "amyloid", recipe="original")
    with pytest.raises(tc.OptionError, match="as model="):
        tc.robustness(zones)
    with pytest.raises(tc.OptionError, match="another biomarker"):
        tc.robustness(zones, model=original)
    with pytest.raises(tc.OptionError, match='recipe="original"'):
        tc.robustness(tc.cutoffs_empirical(original.data, "adjusted_risk"), model=original)
    with pytest.raises(tc.DataError, match="does not give the risk"):
        tc.robustness(zones, model=tc.fit(registry.gather_every(2), "ab_ratio", "amyloid", CONFOUNDERS, by="site"))
    with pytest.raises(tc.DataError, match="'age' has changed"):
        tc.robustness(zones.with_columns(pl.col("age") + 9), model=model)


def test_the_figure_draws_the_summary_in_the_colours_given(registry):
    summary = tc.robustness(empirical(registry), cv=0.1)
    main, strip = tc.plot_robustness(summary, colors=["#000001", "#000002", "#000003"]).axes
    drawn = {to_hex(line.get_color()): line.get_xydata().tolist() for line in [*main.lines, *strip.lines]}
    names = {"#000001": PROMISED[0], "#000002": "pct_reclassified", "#000003": PROMISED[1]}
    assert drawn == {colour: summary["bias", name].to_numpy().tolist() for colour, name in names.items()}
    assert tc.plot_robustness(tc.robustness(empirical(registry), bias=0)).axes[1].get_xlabel() == "Added CV"


def test_the_figure_says_which_groups_it_leaves_out():
    rows = tc.datasets.registry(14, 100).filter((pl.col("site") != "S01") | (pl.col("amyloid") == 0))
    note = tc.plot_robustness(tc.robustness(empirical(rows, by="site"), cv=0)).get_supxlabel()
    assert "12 largest of 13" in note
    assert "[ptau217, S01]" in note


def test_a_model_of_other_rows_is_refused(registry):
    model, other = (tc.fit(rows, "ptau217", "amyloid", "age") for rows in (registry, registry.head(300)))
    with pytest.raises(tc.DataError, match="does not give the risk"):
        tc.robustness(tc.cutoffs_empirical(model.data, "adjusted_risk"), model=other)


@pytest.mark.parametrize("population", POPULATIONS)
@pytest.mark.parametrize(("cv", "bias"), [(0, -0.01), (0, 0.01), (0.1, -0.1)])
@pytest.mark.parametrize("unit", [1, 2.5, 8.84])
def test_rounded_results_agree_with_rounding_again(population, cv, bias, unit):
    found = rounded_results(population, cv, bias, unit)
    assert found[::2] == pytest.approx(found[1::2], abs=0.01)


@pytest.mark.parametrize("closed", ["both", "left", "right", "none", "positive"])
@pytest.mark.parametrize("direction", ["higher", "lower"])
@pytest.mark.parametrize("cutoffs", [(0.2, 0.4), (0.17, 0.43), (0.3, 0.3), (0.1, np.inf)])
def test_evenly_spread_results_are_rounded_again_exactly(closed, direction, cutoffs):
    def zones(factor):
        rows = pl.DataFrame({"x": (np.arange(0.5, 9500) / 10_000 * factor).round(1), "y": np.arange(9500) % 2})
        return tc.classify(rows, "x", *cutoffs, outcome="y", closed=closed, direction=direction)

    for bias in (-0.2, 0.3):
        found, expected = tc.robustness(zones(1), cv=0, bias=bias), tc.evaluate(zones(1 + bias))
        assert found[PROMISED].row(0) == pytest.approx(expected[PROMISED].row(0), abs=0.003)


def test_rounded_results_allow_some_bias_on_the_marker_and_on_risk(registry):
    def rounded(factor):
        return registry.with_columns((pl.col("ptau217") * factor).round(1).clip(0.1))

    own = tc.fit(rounded(1), "ptau217", "amyloid", "age")
    for score, cutoffs, model in (("ptau217", (0.2, 0.4), None), ("adjusted_risk", (0.15, 0.6), own)):
        zones, moved = (tc.classify(own.predict(rounded(factor)), score, *cutoffs) for factor in (1, 0.95))
        expected = tc.evaluate(moved)[PROMISED].row(0)
        found = tc.robustness(zones, cv=0, bias=-0.05, model=model)[PROMISED].row(0)
        assert found == pytest.approx(expected, abs=0.015)
        allowed = tc.allowable_bias(zones, min_sensitivity=found[0], model=model)
        assert allowed["lowest_bias"].item() == pytest.approx(-0.05, abs=1e-4)
