"""Sites that borrow from each other, against networks whose truth is known."""

import pickle

import designs_sites
import numpy as np
import polars as pl
import pytest
import real_sites
import sites_study
from networks import CONFOUNDERS, Network
from polars.testing import assert_frame_equal
from populations import POPULATIONS
from scipy.special import expit
from scipy.stats import norm
from support import ROOT, needs_data

import twocutoff_polars as tc

NETWORK = Network("spectrum", 16, 80, seed=11)
DATA = NETWORK.draw(11)
PAIR = ["c_L", "c_H"]


def zones_of(data, **options):
    return tc.cutoffs_empirical(data, "marker", "disease", **{"by": "site", "borrow": True, **options})


def pairs(data, **options):
    return tc.cutoffs(zones_of(data, **options))[PAIR].to_numpy()


def fit(data, **options):
    return tc.fit(data, "marker", "disease", CONFOUNDERS, **{"by": "site", "borrow": True, **options})


def error(frame):
    return sites_study.rms(frame["adjusted_risk"] - frame["true_risk"])


def miss(found, network=NETWORK):
    return sites_study.rms([np.array(network.delivered(site, *pair)) - 0.95 for site, pair in enumerate(found)])


def at_site_0(change):
    return DATA.with_columns(marker=pl.when(site=0).then(change(pl.col("marker"))).otherwise("marker"))


@pytest.fixture(scope="module")
def model():
    return fit(DATA)


def test_borrowing_cuts_the_miss_and_its_intervals_cover():
    networks = [Network("spectrum", 40, 100, seed) for seed in range(20, 24)]
    outcomes = [
        sites_study.outcomes_of(own.draw(seed), sites_study.delivery_of(own)) for seed, own in enumerate(networks)
    ]
    alone, borrowed, covers, _ = np.split(np.vstack(outcomes), 4, axis=1)
    assert sites_study.rms(borrowed - 0.95) < 0.7 * sites_study.rms(alone - 0.95)
    assert (borrowed[:, 0] < 0.9).mean() <= 0.03
    assert np.nanmean(covers) >= 0.92


@pytest.mark.slow
@pytest.mark.parametrize("population", POPULATIONS, ids=lambda own: own.name)
@pytest.mark.parametrize("design", designs_sites.MILDER)
def test_a_site_with_milder_cases_keeps_its_sensitivity_and_claims_no_more(population, design):
    odd, usual = designs_sites.milder_cases(population, design, 20)
    assert min(odd["borrowing"], odd["coverage"]) >= 0.92
    assert usual["extra gray points"] <= 3
    assert usual["worth claimed"] <= usual["worth delivered"]


@pytest.mark.parametrize("rule", ["empirical", "single", "sensspec"])
@pytest.mark.parametrize("sign", [1, -1])
def test_every_rule_heeds_a_sites_own_tail(rule, sign):
    """A fifth of site 0's class lies among the other class. With the sign of -1, that class is the controls."""
    rng, place = np.random.default_rng(0), np.arange(3000)
    member, site = place % 3 == 0, place // 150
    marker = rng.normal(np.where((site == 0) & (place % 5 == 0), 0, 2.5) * member)
    data = pl.DataFrame({"site": site, "marker": sign * marker, "disease": member == (sign > 0)})
    adjusted = tc.adjust(data.with_columns(z=place % 7), "marker", "disease", "z", by="site", borrow=True)
    zones = getattr(tc, f"cutoffs_{rule}")(adjusted, **{"sens_target" if sign > 0 else "spec_target": 0.95})
    cutoff = sign * tc.cutoffs(zones)["c_L" if sign > 0 else "c_H"][0]
    assert (marker[member & (site == 0)] >= cutoff).mean() >= 0.94


@pytest.mark.parametrize("cases", [0, 3])
def test_a_site_whose_results_all_sit_at_the_limit_gets_zones(cases):
    """Where its cases sit there too, nobody can be ruled out."""
    rng, place = np.random.default_rng(0), np.arange(600)
    site, ill = place // 100, place % 100 < np.where(place < 100, cases, 25)
    marker = np.where(ill & (site > 0), rng.uniform(15, 38, 600), 45)
    zones = zones_of(pl.DataFrame({"site": site, "marker": marker, "disease": ill}), direction="lower")
    assert set(zones.filter(site=0)["zone"]) == {"Indeterminate" if cases else "Negative"}


def test_a_frame_whose_cutoffs_were_pooled_before_format_3_is_not_blamed_for_filtered_rows():
    zones = pl.read_parquet(ROOT / "tests" / "stored" / "format_2" / "borrowed_zones.parquet")
    assert (tc.borrowing(zones)["worth_cases"] > 0).all()
    limits = tc.intervals(zones).filter(pl.col("metric").is_in(PAIR))
    assert limits.select(pl.col("estimate").is_between("lower", "upper").all(ignore_nulls=False)).item()
    with pytest.raises(tc.DataError, match="on all rows"):
        tc.borrowing(zones.filter(pl.col("marker") > 0.1))


def test_the_risk_is_closer_to_the_truth_in_and_out_of_sample(model):
    alone, fresh = fit(DATA, borrow=False), NETWORK.draw(1, 200)
    assert error(model.predict(fresh)) < 0.65 * error(alone.predict(fresh).drop_nulls("adjusted_risk"))
    assert error(model.data) < 0.65 * error(alone.data.drop_nulls("adjusted_risk"))


def test_the_risk_is_out_of_fold():
    noise = Network("calibration", 150, 25, 3).draw(3).with_columns(pl.col("disease").shuffle(0))
    adjusted = fit(noise, direction="higher").data
    assert tc.auc(adjusted, by=[]).filter(score="adjusted_risk")["auc"].item() < 0.53


def test_the_risk_rises_with_the_marker_at_every_site_and_at_a_new_one(model):
    grid = pl.DataFrame({"marker": np.geomspace(1e-3, 100, 200)}).join(pl.DataFrame({"site": range(17)}), how="cross")
    risks = model.predict(grid.join(DATA[CONFOUNDERS].head(1), how="cross"))
    assert risks.select((pl.col("adjusted_risk").diff().over("site") >= 0).all()).item()


def test_a_large_site_ends_at_its_own_cutoffs():
    rng = np.random.default_rng(0)
    disease = rng.binomial(1, 0.4, 40_000)
    large = pl.DataFrame({"site": 99, "marker": rng.uniform(0.02, 0.3, 40_000) + 0.2 * disease, "disease": disease})
    data = pl.concat([DATA[large.columns], large], how="vertical_relaxed")
    assert pairs(data)[-1] == pytest.approx(pairs(data, borrow=False)[-1], rel=0.005)


def test_a_site_with_few_cases_gets_cutoffs_and_says_what_they_rest_on():
    data = DATA.filter(
        (pl.col("site") > 1)
        | (pl.col("disease") == 0)
        | (pl.col("disease").cum_sum().over("site") <= 2 * pl.col("site"))
    )
    for zones in (zones_of(data), tc.cutoffs_sensspec(fit(data).data, sens_target=0.95, spec_target=0.95)):
        found = tc.borrowing(zones)
        assert found["cases"].to_list()[:2] == [0, 2]
        assert found["flags"].str.contains("rests_on_others").to_list()[:3] == [True, True, False]
        assert found["borrowed_rule_out"][0] > 0.999
        assert found["borrowed_rule_out"][1] > found["borrowed_rule_out"][2:].max()
        assert miss(tc.cutoffs(zones)[PAIR].rows()[:2]) < 0.05


@pytest.mark.parametrize("factor", [1e-3, 12, 1e4])
def test_a_site_in_other_units_neither_spoils_the_rest_nor_is_dragged_to_them(model, factor):
    data = at_site_0(lambda marker: marker * factor)
    found = pairs(data)
    found[0] /= factor
    assert found[0] == pytest.approx(pairs(DATA)[0], rel=0.12)
    assert miss(found) < 1.1 * miss(pairs(DATA))
    assert tc.borrowing(zones_of(data))["p_unlike"][0] > 0.99
    assert error(fit(data).data) < 1.1 * error(model.data)


@pytest.mark.parametrize("factor", [1e-3, 12])
def test_so_too_for_a_marker_with_negative_values(factor):
    logged = DATA.with_columns(pl.col("marker").log() + 1.5)
    data = logged.with_columns(marker=pl.col("marker") * pl.when(site=0).then(factor).otherwise(1))
    found = pairs(data)
    found[0] /= factor
    assert np.exp(found[0] - 1.5) == pytest.approx(pairs(DATA, borrow=False)[0], rel=0.02)
    assert np.exp(found[1:] - 1.5) == pytest.approx(pairs(at_site_0(lambda marker: marker * factor))[1:], rel=0.02)
    assert error(fit(data).data) < 0.075


def test_a_reversed_site_stays_out():
    data, others = at_site_0(lambda marker: 0.05 / marker), DATA.filter(pl.col("site") > 0)
    found = tc.cutoffs(zones_of(data))
    assert (found["c_L"][0], found["flags"][0]) == (None, "opposite_direction")
    assert found[PAIR].to_numpy()[1:] == pytest.approx(pairs(others))
    adjusted = fit(data).data
    assert adjusted.filter(pl.col("site") > 0)["adjusted_risk"].equals(fit(others).data["adjusted_risk"])
    assert adjusted["fit_flags"][0] == "opposite_direction"


def test_tiny_sites_of_a_weak_marker_are_not_taken_for_reversed():
    rng = np.random.default_rng(1)
    disease = rng.binomial(1, 0.15, 6000)
    data = pl.DataFrame({"site": np.arange(6000) % 400, "marker": rng.normal(0.4 * disease), "disease": disease})
    assert tc.cutoffs(zones_of(data))["c_L"].null_count() == 0


def test_a_new_site_gets_the_risk_averaged_over_sites():
    network = Network("calibration", 360, 300, 5)
    model = fit(network.draw(5).filter(pl.col("site") < 60))
    with pytest.warns(tc.TwoCutoffWarning, match="averaged_over_sites"):
        new = model.predict(network.draw(6, 100).filter(pl.col("site") >= 60))
    bins = new.group_by((pl.col("adjusted_risk") * 5).floor()).agg(
        pl.mean("adjusted_risk").alias("risk"), pl.mean("true_risk")
    )
    assert (bins["risk"] - bins["true_risk"]).abs().max() < 0.04


@pytest.mark.parametrize("kind", ["platforms", "unrelated"])
def test_or_none_where_the_sites_are_too_unlike(kind):
    data = Network(kind, 24, 100, 2).draw(2)
    new = fit(data).predict(data.head(3).with_columns(site=-1))
    assert new.select("adjusted_risk", "fit_flags").unique().rows() == [(None, "unseen_group")]


def test_a_site_without_outcomes_is_scored_as_a_new_one():
    data = DATA.with_columns(disease=pl.when(pl.col("site") > 0).then("disease"))
    model = fit(data)
    own = model.data.filter(site=0)
    assert own["fit_flags"].unique().to_list() == ["averaged_over_sites"]
    assert own["adjusted_risk"].equals(model.predict(data.filter(site=0).with_columns(site=99))["adjusted_risk"])


def test_a_model_survives_its_file_and_a_pickle(tmp_path):
    data = at_site_0(lambda marker: 0.05 / marker).with_columns(other=-pl.col("marker") + pl.col("age") / 500)
    model = tc.fit(data, ["marker", "other"], "disease", CONFOUNDERS, by="site", borrow=True)
    model.save(tmp_path / "model.zip")
    new = data.with_columns(pl.col("site") * 2)
    for copy in (tc.load(tmp_path / "model.zip"), pickle.loads(pickle.dumps(model))):
        assert_frame_equal(copy.predict(new), model.predict(new), check_exact=True)


def test_a_falling_marker_mirrors_a_rising_one(model):
    falling = DATA.with_columns(-pl.col("marker"))
    assert pairs(falling) == pytest.approx(-pairs(DATA)[:, ::-1])
    assert fit(falling).data["adjusted_risk"].equals(model.data["adjusted_risk"])


def test_the_order_of_the_rows_does_not_matter(model):
    shuffled = DATA.with_row_index().sample(fraction=1, shuffle=True, seed=0)
    assert pairs(shuffled) == pytest.approx(pairs(DATA), rel=1e-12)
    assert fit(shuffled).data.sort("index")["adjusted_risk"].to_list() == pytest.approx(
        model.data["adjusted_risk"].to_list()
    )


@pytest.mark.parametrize("floor", [0.1, 0.2, 0.27])
def test_ties_at_the_assay_floor(floor):
    """The highest holds nine controls in ten. A cutoff on the floor rules nobody out."""
    network = Network("calibration", 80, 100, 4)
    data, delivered = network.draw(4).with_columns(pl.col("marker").clip(floor)), sites_study.delivery_of(network)
    alone, borrowed = (
        np.array([delivered(site, low if low > floor else 1e-9, high) for site, (low, high) in enumerate(found)])
        for found in (pairs(data, borrow=False), pairs(data))
    )
    assert (borrowed < 0.9).sum() <= (alone < 0.9).sum() / 2
    assert borrowed.mean(axis=0).min() > 0.94


def test_a_score_keeps_its_targets_with_cutoffs_on_its_values():
    rng = np.random.default_rng(2)
    disease = rng.binomial(1, 0.4, 3000)
    score = np.rint(rng.normal(3 + 3 * disease, 1.5))
    data = pl.DataFrame({"site": np.arange(3000) % 30, "marker": score, "disease": disease})
    assert set(pairs(data, estimator="sample").ravel()) <= set(score)
    assert norm.sf(np.ceil(pairs(data)[:, 0]) - 0.5, 6, 1.5).mean() >= 0.945


def test_weights_give_the_populations_cutoffs():
    network = Network("calibration", 20, 300, 7)
    data = network.draw(7).with_columns(p_drawn=pl.when(pl.col("marker") > 0.25).then(1.0).otherwise(0.3))
    data = data.filter(pl.col("p_drawn") > pl.Series(np.random.default_rng(0).random(data.height))).with_columns(
        w=1 / pl.col("p_drawn")
    )
    without = min(miss(pairs(data), network), miss(pairs(data, weights="w", borrow=False), network))
    assert miss(pairs(data, weights="w"), network) < 0.6 * without
    rescaled = data.with_columns(pl.col("w") * (1 + 10 * pl.col("site")))
    assert pairs(rescaled, weights="w") == pytest.approx(pairs(data, weights="w"))


def test_weights_undo_a_case_control_design():
    data = Network("calibration", 20, 300, 7).draw(7).with_columns(w=3 - 2 * pl.col("disease"))
    data = data.filter(pl.int_range(pl.len()) % pl.col("w") == 0)
    assert error(fit(data, weights="w").data) < 0.6 * error(fit(data).data)


def test_a_correction_for_verification():
    network = Network("calibration", 60, 400, 8)
    data = network.draw(8)
    data = data.with_columns(
        disease=pl.when(pl.col("p_verified") > pl.Series(np.random.default_rng(0).random(data.height))).then("disease")
    )
    corrected, ignored = (miss(pairs(data, verification=choice), network) for choice in ("correct", "ignore"))
    assert corrected < 0.5 * ignored


def test_copies_of_a_person_are_no_more_evidence(model):
    copies = pl.concat([DATA.with_row_index("id")] * 4)
    found, once = (tc.borrowing(zones) for zones in (zones_of(copies, subject="id"), zones_of(DATA)))
    assert found["worth_cases"].to_list() == pytest.approx(once["worth_cases"].to_list(), rel=0.15)
    assert error(fit(copies, subject="id").data) < 1.15 * error(model.data)


def test_test_rows_shape_nothing():
    adjusted = fit(DATA, validate=True).data
    train = adjusted.filter(split="train").select(DATA.columns)
    assert tc.cutoffs(tc.cutoffs_empirical(adjusted))[PAIR].to_numpy() == pytest.approx(pairs(train))
    assert adjusted.filter(split="train")["adjusted_risk"].equals(fit(train).data["adjusted_risk"])


def test_later_steps_follow_the_model(model):
    assert tc.cutoffs(tc.cutoffs_empirical(model.data))[PAIR].to_numpy() == pytest.approx(pairs(DATA))
    for options in ({"borrow": False}, {"by": []}):
        assert tc.cutoffs(tc.cutoffs_empirical(model.data, **options))["method"][0] == "empirical"
    on_risk = tc.cutoffs(tc.cutoffs_empirical(model.data, "adjusted_risk"))
    fresh = tc.evaluate(tc.classify(model.predict(NETWORK.draw(1, 3000)), "adjusted_risk", cutoffs=on_risk))
    assert sites_study.rms(fresh["rule_out_sensitivity", "rule_in_specificity"].to_numpy() - 0.95) < 0.035


def test_cross_validation_borrows_in_each_fold():
    held = tc.cross_validate(zones_of(DATA)).filter(fold=1)
    expected = pairs(DATA.join(held, on="marker", how="anti"))
    assert tc.cutoffs(held)[PAIR].to_numpy() == pytest.approx(expected)


def test_predictive_values_hold_at_each_sites_own_prevalence():
    table = tc.cutoffs(zones_of(DATA, npv_target=0.95, ppv_target=0.9))
    misses = [
        sites_study.rms(
            tc.evaluate(tc.classify(NETWORK.draw(1, 5000), "marker", cutoffs=own, outcome="disease"))[
                "npv"
            ].drop_nulls()
            - 0.95
        )
        for own in (table, tc.cutoffs(zones_of(DATA, npv_target=0.95, ppv_target=0.9, borrow=False)))
    ]
    assert misses[0] < 0.8 * misses[1]


@pytest.mark.slow
def test_the_bootstrap_allows_for_the_shrinkage_of_sites_with_few_outcomes():
    site, covered = np.arange(40).repeat(300), []
    roles = {"biomarker": "x", "outcome": "y", "by": "site", "verification": "ignore"}
    for rng in map(np.random.default_rng, range(3)):
        x = rng.normal(0, 1.5, len(site))
        risk = expit(2 * x + rng.normal(-0.5, 0.8, 40)[site])
        verified = (site < 15) | (np.arange(len(site)) % 300 < 10)
        rows = pl.DataFrame({"site": site, "x": x, "y": np.where(verified, rng.binomial(1, risk), np.nan)})
        truth = tc.cutoffs(tc.cutoffs_percentile(rows.with_columns(p=risk), direction="higher", risk="p", **roles))
        found = tc.intervals(tc.cutoffs_percentile(tc.adjust(rows, borrow=True, **roles)), n_boot=79)
        found = found.join(truth.unpivot(PAIR, index="site", variable_name="metric"), on=["site", "metric"])
        covered.append(
            found.filter(pl.col("site") >= 15).select(pl.col("value").is_between("lower", "upper").mean()).item()
        )
    assert np.mean(covered) >= 0.93


def test_the_bootstrap_does_not_depend_on_the_sites_names():
    def limits(rows):
        return tc.intervals(tc.cutoffs_percentile(fit(rows).data), n_boot=5).filter(metric="c_L")["lower", "upper"]

    assert_frame_equal(limits(DATA), limits(DATA.with_columns(-pl.col("site"))).reverse())


def test_without_all_sites_there_is_no_interval_and_no_account():
    some = zones_of(DATA).filter(pl.col("site") < 8)
    assert tc.intervals(some).filter(metric="c_L")["lower"].null_count() == 8
    with pytest.raises(tc.DataError, match="on all rows"):
        tc.borrowing(some)


def test_two_sites_give_the_plain_result():
    two = DATA.filter(pl.col("site") < 2)
    assert (pairs(two) == pairs(two, borrow=False)).all()
    assert fit(two).data["adjusted_risk"].equals(fit(two, borrow=False).data["adjusted_risk"])


def test_a_large_site_that_the_shared_model_does_not_suit_has_its_own():
    data = Network("calibration", 10, 400, 9).draw(9, 1500)
    data = data.with_columns(
        disease=pl.when(pl.col("site") == 0, (pl.col("bmi") - 27).abs() < 1).then(1).otherwise("disease")
    )
    assert fit(data).summary()["flags"].str.contains("stands_alone").to_list() == [True] + [False] * 9


@pytest.mark.parametrize("seed", range(40))
@pytest.mark.slow
def test_any_few_rows_give_cutoffs_in_order_or_our_error(seed):
    rng = np.random.default_rng(seed)
    n = int(rng.integers(35, 90))
    disease = rng.binomial(1, rng.uniform(0.15, 0.85), n)
    marker = [
        rng.normal(2 * disease),
        rng.poisson(1 + disease),
        np.exp(rng.normal(5 * disease, 5)),
        rng.binomial(1, 0.1 + 0.8 * disease),
    ][seed % 4]
    data = pl.DataFrame(
        {"site": rng.integers(0, rng.integers(3, 30), n), "marker": marker, "disease": disease, "z": rng.normal(size=n)}
    )
    try:
        adjusted = tc.adjust(data, "marker", "disease", "z", by="site", borrow=True)
    except tc.DataError:
        assert min(disease.sum(), n - disease.sum()) < 5
        return
    assert adjusted.filter(pl.col("marker").n_unique().over("site") > 1)["adjusted_risk"].null_count() == 0
    for step in (tc.cutoffs_empirical, tc.cutoffs_sensspec):
        found = tc.intervals(step(adjusted), n_boot=0).filter(pl.col("metric").is_in(PAIR)).drop_nulls("estimate")
        assert (found["estimate"].to_numpy()[::2] <= found["estimate"].to_numpy()[1::2]).all()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: zones_of(DATA, by=[]), "needs sites"),
        (lambda: fit(DATA, by=None), "needs sites"),
        (lambda: fit(DATA, recipe="original"), "needs recipe"),
        (lambda: zones_of(DATA, borrow="yes"), "True or False"),
        (lambda: zones_of(DATA, confidence=0.9), "cannot borrow"),
        (lambda: zones_of(DATA, vary_with="egfr"), "cannot borrow"),
        (lambda: tc.borrowing(zones_of(DATA, borrow=False)), "with borrow=True"),
        (lambda: tc.run_partitioned("a", "b", "marker", "disease", borrow=True), "all in one place"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(tc.OptionError, match=message):
        call()


@needs_data
@pytest.mark.parametrize("name", real_sites.STUDIES)
@pytest.mark.slow
def test_real_networks(name):
    scores = []
    for seed in range(3):
        train, test = real_sites.parts_of(name, seed)
        for way in real_sites.WAYS.values():
            risk = real_sites.ours(train, test, real_sites.STUDIES[name][1], **way)[1]
            scores.append([real_sites.miss(train, test, **way), real_sites.log_loss(risk, test)])
    alone, pooled, borrowing = np.reshape(scores, (3, 3, 2)).mean(axis=0)
    assert (borrowing < alone).all()
    assert (borrowing < 1.1 * pooled).all()


def test_a_site_with_one_value_gets_no_result():
    data = at_site_0(lambda marker: 0 * marker + 1)
    assert tc.cutoffs(zones_of(data)).select("c_L", "flags").row(0) == (None, "constant")
    assert fit(data).data.select("adjusted_risk", "fit_flags").row(0) == (None, "constant")


@pytest.mark.parametrize("rows", [150, 1000])
def test_a_site_that_reports_logarithms_keeps_its_own_cutoffs(rows):
    data = NETWORK.draw(2, rows).with_columns(marker=pl.when(site=0).then(pl.col("marker").log()).otherwise("marker"))
    assert pairs(data)[0] == pytest.approx(pairs(data, borrow=False)[0], abs=0.05)


def test_ordinary_tiny_sites_raise_no_warning():
    data = Network("calibration", 100, 20, 1).draw(1, 6)
    flags = tc.cutoffs(zones_of(data))["flags"]
    assert set(flags.str.split(",").explode()) <= {"rests_on_others", "single_cutoff"}
    assert "rests_on" not in tc.cutoffs(tc.cutoffs_empirical(fit(data).data, by=[]))["flags"][0]
