import warnings

import numpy as np
import polars as pl
import pytest
from cohorts import cohort
from polars.testing import assert_frame_equal
from sklearn.metrics import roc_auc_score
from support import CONFOUNDERS, HIDDEN, adjust, error, scored

import twocutoff_polars as tc
from twocutoff_polars._model import fitting
from twocutoff_polars._runtime import device
from twocutoff_polars._stats.resampling import deal_folds
from twocutoff_polars._stats.sample import Sample

# The root mean squared error of benchmarks/vignette.R against the true risk, on cohort(kind, 20, 1000, seed=1).
R_ERROR = {"vignette": 0.0900, "plasma": 0.0842, "weak": 0.1156, "nonlinear": 0.0973}


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "share"), [("vignette", 0.7), ("plasma", 0.7), ("weak", 0.7), ("nonlinear", 0.85)])
def test_risk_is_closer_to_the_truth_than_the_r_baseline_and_does_not_flatter(kind, share):
    frame = scored(cohort(kind, 20, 1000, 1))
    assert error(frame) <= share * R_ERROR[kind]
    sites = frame.partition_by("site")
    gain = [
        roc_auc_score(s["disease"], s["adjusted_risk"]) - roc_auc_score(s["disease"], s["true_risk"]) for s in sites
    ]
    assert np.mean(gain) <= 0.005


@pytest.mark.slow
def test_the_original_recipe_has_the_r_baselines_error_and_its_optimism():
    frame = scored(cohort("plasma", 20, 1000, 1), recipe="original")
    assert error(frame) == pytest.approx(R_ERROR["plasma"], rel=0.05)
    assert roc_auc_score(frame["disease"], frame["adjusted_risk"]) > roc_auc_score(frame["disease"], frame["true_risk"])


def test_rows_keep_their_order_and_columns(registry, adjusted):
    added = ["p_disease", "adjusted_risk", "direction", "fit_flags", "fit_rounds"]
    assert adjusted.columns == [*registry.columns, *added, *HIDDEN]
    assert_frame_equal(adjusted.select(registry.columns), registry)
    assert adjusted["adjusted_risk"].null_count() == 0  # though many lack an outcome, and some a confounder
    assert set(adjusted["fit_flags"]) == {""}


def test_clean_data_raises_no_warning(registry):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert adjust(registry).twocutoff.cutoffs_sensspec().twocutoff.evaluate().height == 3


def test_a_rows_own_outcome_does_not_reach_its_risk():
    rng = np.random.default_rng(0)
    noise = pl.DataFrame(rng.normal(size=(6000, 21)), [f"c{i}" for i in range(21)])
    data = noise.with_columns(y=rng.integers(0, 2, 6000), site=np.arange(6000) % 30)
    frame = tc.adjust(data, "c0", "y", noise.columns[1:], by="site", xgb_params={"max_depth": 6, "eta": 0.3})
    assert roc_auc_score(frame["y"], frame["adjusted_risk"]) < 0.52


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("shape", ["wave", "xor"])
def test_a_sharp_boundary_is_not_taken_for_repeat_visits(seed, shape):
    rng = np.random.default_rng(seed)
    x, c, d = rng.normal(size=(3, 1000))
    margin = {"wave": x + 1.5 * np.sin(4 * c), "xor": x / 4 + c * d}[shape]
    rows = pl.DataFrame({"x": x, "c": c, "d": d, "y": rng.random(1000) < 1 / (1 + np.exp(-12 * margin))})
    summary = tc.fit(rows, "x", "y", ["c"] if shape == "wave" else ["c", "d"]).summary().row(0, named=True)
    assert summary["auc"] > 0.93
    assert summary["rounds"] > 0 or shape == "xor"  # which the base margin's products fit


def test_repeat_visits_share_a_fold():
    rng = np.random.default_rng(1)
    people = pl.DataFrame({"id": range(300), "y": rng.integers(0, 2, 300), "x": rng.normal(size=300)})
    visits = pl.concat([people.with_columns(c=rng.normal(size=300), d=rng.normal(size=300))] * 6)
    options = {"direction": "higher", "xgb_params": {"max_depth": 8, "eta": 0.3}}
    with pytest.raises(tc.DataError, match="Pass subject="):
        tc.adjust(visits, "x", "y", ["c", "d"], **options)
    honest = tc.adjust(visits, "x", "y", ["c", "d"], subject="id", **options)
    assert roc_auc_score(visits["y"], honest["adjusted_risk"]) < 0.6


@pytest.mark.parametrize("cases", [5, 7, 333])
def test_folds_are_stratified(cases):
    outcome = np.r_[np.ones(cases, np.int8), np.zeros(501, np.int8)]
    fold = deal_folds(Sample(np.zeros(len(outcome)), outcome), 5, 1)
    for rows in (outcome == 1, outcome == 0, outcome >= 0):
        assert np.ptp(np.bincount(fold[rows], minlength=5)) <= 1


@pytest.mark.parametrize(("marker", "sign"), [("ptau217", 1), ("ab_ratio", -1)])
def test_risk_is_monotone_in_the_marker(registry, marker, sign):
    model = tc.fit(registry, marker, "amyloid", CONFOUNDERS, xgb_params={"eta": 0.01})
    grid = np.sort(np.r_[registry[marker].drop_nulls(), -1e9, 0, 1e9])
    for age, sex, egfr in [(60, "F", 90), (85, "M", 35), (70, None, None)]:
        rows = pl.DataFrame({marker: grid}).with_columns(age=age, sex=pl.lit(sex, pl.String), egfr=egfr)
        assert (sign * np.diff(model.predict(rows)["adjusted_risk"]) >= -1e-7).all()


def test_a_categorical_confounder_is_used():
    rng = np.random.default_rng(2)
    level = rng.integers(0, 30, 6000)
    truth = np.where(level % 2, 0.8, 0.2)
    data = pl.DataFrame({"x": rng.normal(size=6000), "kind": [f"k{i}" for i in level], "y": rng.random(6000) < truth})
    assert np.abs(tc.adjust(data, "x", "y", "kind")["adjusted_risk"].to_numpy() - truth).mean() < 0.06


def test_complete_cases_fits_as_if_the_other_rows_were_absent(registry):
    frame = adjust(registry, complete_cases=True)
    complete = adjust(registry.drop_nulls("egfr"))
    assert frame.drop_nulls("egfr")["adjusted_risk"].equals(complete["adjusted_risk"])
    assert frame["adjusted_risk"].is_null().equals(registry["egfr"].is_null())
    assert tc.audit(frame)["n_incomplete"].sum() == registry.drop_nulls("amyloid")["egfr"].null_count()


def test_validation_holds_out_a_stratified_share(registry):
    model = tc.fit(registry, "ptau217", "amyloid", CONFOUNDERS, by="site", validate=True, test_size=0.3)
    shares = model.data.group_by("site", "amyloid").agg(share=(pl.col("split") == "test").mean())
    assert shares.drop_nulls()["share"].to_numpy() == pytest.approx(0.3, abs=0.01)
    assert shares.filter(pl.col("amyloid").is_null())["share"].sum() == 0
    test = model.data.filter(site="S1", split="test")
    assert model.summary()["auc"][0] == pytest.approx(roc_auc_score(test["amyloid"], test["adjusted_risk"]))
    assert tc.evaluate(tc.cutoffs_percentile(model.data))["split"].to_list() == ["train", "test"] * 3


def test_a_person_has_one_split_across_biomarkers_and_visits(registry):
    wide = adjust(registry, ["ptau217", "gfap"], validate=True)
    visits = registry.with_columns(person=pl.col("id") // 3 + 10_000 * pl.col("site").rank("dense"))
    long = visits.unpivot(["ptau217", "gfap"], index=["person", "site", "amyloid", *CONFOUNDERS], variable_name="assay")
    long = adjust(long, "value", biomarker_name="assay", subject="person", validate=True)
    for frame, person in ((wide, "id"), (long, "person")):
        assert frame.group_by(person).agg(pl.col("split").n_unique())["split"].max() == 1
        assert (frame["split"] == "test").any()


def test_a_list_of_biomarkers_and_long_data_equal_single_fits(registry):
    markers = ["ptau217", "ab_ratio"]
    wide = adjust(registry, markers)
    long = registry.unpivot(markers, index=["id", "site", "amyloid", *CONFOUNDERS], variable_name="assay")
    long = adjust(long, "value", biomarker_name="assay", direction={"ab_ratio": "lower"})
    assert wide["id"].head(4).to_list() == [1, 1, 2, 2]
    for marker in markers:
        single = adjust(registry, marker)["adjusted_risk"]
        assert wide.filter(biomarker=marker)["adjusted_risk"].equals(single)
        assert long.filter(assay=marker)["adjusted_risk"].equals(single)
    assert_frame_equal(tc.auc(wide), tc.auc(long))


def test_adjusting_again_starts_from_the_users_rows(registry, adjusted):
    before = adjust(registry, ["gfap", "ab_ratio"], validate=True).twocutoff.cutoffs_sensspec()
    assert_frame_equal(adjust(before), adjusted, check_column_order=False)
    assert_frame_equal(adjust(adjusted, ["gfap", "ptau217"]), adjust(registry, ["gfap", "ptau217"]))


def test_any_number_of_keys(registry):
    table = tc.fit(registry, "ptau217", "amyloid", "age", by=["site", "sex"], k=3).summary()
    assert table.select("site", "sex").rows() == [(site, sex) for site in ("S1", "S2", "S3") for sex in "FM"]
    assert (table["mean_1"] < table["mean_2"]).all()
    assert table.select(pl.sum_horizontal("^weight_.$")).to_series().to_numpy() == pytest.approx(1)


def test_a_site_that_points_the_other_way_gets_no_cutoffs_unless_the_direction_was_given(registry):
    flipped = registry.with_columns(amyloid=pl.when(site="S3").then(1 - pl.col("amyloid")).otherwise("amyloid"))
    with pytest.warns(tc.TwoCutoffWarning, match=r"S3.*direction=.*biomarker_name="):
        found = adjust(flipped)
    for zones in (tc.cutoffs_percentile(found), tc.cutoffs_empirical(flipped, "ptau217", "amyloid", by="site")):
        assert tc.cutoffs(zones)["c_L"].is_null().to_list() == [False, False, True]
        assert "opposite_direction" in tc.cutoffs(zones)["flags"][2]
    pooled = tc.cutoffs_sensspec(found, by=[])
    assert pooled.filter(site="S3")["zone"].null_count() == 500
    assert pooled["c_L"][0] == tc.cutoffs_sensspec(found.filter(pl.col("site") != "S3"), by=[])["c_L"][0]
    given = tc.cutoffs(tc.cutoffs_sensspec(adjust(flipped, direction="higher")))
    assert given["c_L"].null_count() == 0
    assert "opposite_direction" in given["flags"][2]


def test_direction_is_judged_within_sites():
    rng = np.random.default_rng(0)
    site = np.repeat([0, 1], 500)
    y = rng.random(1000) < np.where(site, 0.1, 0.9)
    data = pl.DataFrame({"x": rng.normal(y + 10 * site), "y": y, "site": site})
    assert tc.adjust(data, "x", "y", by="site")["direction"][0] == "higher"
    assert tc.adjust(data, "x", "y")["direction"][0] == "lower"


def test_unusable_sites_get_nulls_and_one_warning(registry):
    constant = registry.filter(site="S1").with_columns(site=pl.lit("flat"), ptau217=1.0)
    few = registry.head(8).with_columns(site=pl.lit("tiny"))
    unmeasured = registry.head(50).with_columns(site=pl.lit("void"), ptau217=pl.lit(None, pl.Float64))
    with pytest.warns(tc.TwoCutoffWarning) as caught:
        frame = adjust(pl.concat([registry, constant, few, unmeasured]))
    assert len(caught) == 1
    assert caught[0].filename.endswith("support.py")
    assert all(name in str(caught[0].message) for name in ("flat", "tiny", "void"))
    table = tc.evaluate(tc.cutoffs_percentile(frame))
    assert table["flags"].to_list()[3:] == ["constant", "too_few", "too_few"]
    assert table["n_excluded"].to_list()[3:] == [500, 8, 50]


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(30))
def test_awkward_small_groups_give_sound_results(seed):
    rng = np.random.default_rng(seed)
    n = int(rng.integers(10, 60))
    y = np.r_[np.ones(5), np.zeros(5), rng.random(n - 10) < 0.3]
    x = [
        y + 0.0,
        (rng.normal(size=n) + y).round(),
        np.r_[3.0, np.zeros(n - 1)],
        rng.lognormal(9 * y, 4),
        1e-9 * (y + rng.random(n)),
    ][seed % 5]
    data = pl.DataFrame({"x": x, "y": y, "same": 1, "gaps": np.where(rng.random(n) < 0.7, np.nan, y), "none": None})
    frame = tc.adjust(data, "x", "y", ["same", "gaps", "none"], k=2 + seed % 3, recipe=["robust", "original"][seed % 2])
    assert frame["adjusted_risk"].is_between(0, 1).all(ignore_nulls=False)
    assert frame["p_disease"].is_between(0, 1).all(ignore_nulls=False)
    row = tc.evaluate(tc.cutoffs_sensspec(frame)).row(0, named=True)
    assert min(row["rule_out_sensitivity"], row["rule_in_specificity"]) >= 0.8
    assert tc.cutoffs_percentile(frame).select(pl.col("c_L") <= pl.col("c_H")).to_series().all(ignore_nulls=False)


@pytest.mark.skipif(not device.gpu_problem(), reason="this machine has a GPU")
def test_cuda_without_a_gpu_is_refused_at_the_call(registry):
    with pytest.raises(tc.DeviceError, match="needs a working GPU"):
        adjust(registry.lazy(), device="cuda")


def test_running_out_of_device_memory_finishes_on_the_cpu(registry, adjusted, monkeypatch):
    shortage = type("OutOfMemoryError", (MemoryError,), {"__module__": "cupy.cuda.memory"})
    real = fitting.fit_batch

    def short(samples, hardware, **options):
        if hardware.device != "cpu":
            raise shortage
        return real(samples, hardware, **options)

    monkeypatch.setattr(fitting, "fit_batch", short)
    monkeypatch.setattr(device, "release_gpu_memory", lambda: None)
    with pytest.warns(tc.TwoCutoffWarning, match="finished on the CPU"):
        frame = adjust(registry.filter(site="S1"))
    assert frame["adjusted_risk"].equals(adjusted.filter(site="S1")["adjusted_risk"])


def test_progress_shows_only_when_watched_or_asked_for(registry, capsys):
    adjust(registry)
    assert capsys.readouterr() == ("", "")
    adjust(registry, progress=True)
    assert "3/3" in capsys.readouterr().err


@pytest.mark.slow
def test_repeat_visits_do_not_push_percentile_cutoffs_up():
    people = cohort("plasma", 1, 30_000, 0).with_row_index("id")
    visits = pl.concat([people] * 3).with_columns(site=pl.col("id") // 300)
    truth, small = (tc.cutoffs(tc.cutoffs_percentile(f))["c_L"] for f in (scored(people), scored(visits, subject="id")))
    assert small.median() == pytest.approx(truth.item(), rel=0.04)
