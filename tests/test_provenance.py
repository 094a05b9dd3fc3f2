"""Frames that were filtered, renamed, merged or concatenated between two calls give the right answer, or a refusal."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

import twocutoff_polars as tc
from twocutoff_polars._frame import verification

PANEL = (["ptau217", "gfap"], "pet")
TARGETS = {"sens_target": 0.95, "spec_target": 0.95}


@pytest.fixture(scope="module")
def referred():
    """ptau217 decides who gets a `pet`. `amyloid` is everyone's truth."""
    people = tc.datasets.registry(2, 4000, seed=2).drop_nulls(["amyloid", "gfap"])
    drawn = pl.Series(np.random.default_rng(1).random(people.height))
    return people.with_columns(pet=pl.when(drawn < (0.05 + 1.5 * pl.col("ptau217")).clip(0, 0.95)).then("amyloid"))


@pytest.fixture(scope="module")
def corrected(referred):
    return tc.cutoffs_empirical(referred, *PANEL, by="site", verification="correct")


def apart(rows, steps):
    return pl.concat(map(steps, rows.partition_by("site")))


def test_a_summary_uses_the_stored_probabilities(corrected, monkeypatch):
    monkeypatch.setattr(verification, "fit_probabilities", None)
    for summary in (tc.evaluate, tc.intervals, tc.auc, tc.confusion):
        whole = summary(corrected, by="sex").filter(biomarker="gfap")
        assert_frame_equal(summary(corrected.filter(biomarker="gfap"), by="sex"), whole)


@pytest.mark.parametrize("step", [tc.adjust, tc.cutoffs_empirical])
def test_a_later_step_keeps_what_a_dropped_marker_showed(corrected, step):
    zones = tc.cutoffs_empirical(step(corrected.filter(biomarker="gfap"), "gfap", "pet"))
    truth = tc.evaluate(zones, outcome="amyloid", verification="ignore", by=[])
    np.testing.assert_allclose(tc.evaluate(zones, by=[])["npv", "ppv"], truth["npv", "ppv"], atol=0.03)


def test_a_partitioned_run_keeps_the_correction(referred, tmp_path):
    referred.write_parquet(tmp_path / "in", partition_by="site")
    with ThreadPoolExecutor(1) as one:
        roles = {"by": "site", "verification": "correct", "executor": one}
        run = tc.run_partitioned(tmp_path / "in", tmp_path / "out", *PANEL, cutoffs="empirical", **roles)
        zones = tc.cutoffs_empirical(tc.adjust(referred, *PANEL, **roles))
    assert_frame_equal(tc.evaluate(run.scan().collect(), by="sex"), tc.evaluate(zones, by="sex"))


def test_probabilities_that_cannot_be_right_are_refused(referred, corrected):
    with pytest.raises(tc.DataError, match="no longer says who was verified"):
        tc.evaluate(corrected.with_columns(pet="amyloid"))
    with pytest.raises(tc.DataError, match="have gone since"):
        tc.cutoffs_empirical(corrected.drop_nulls("pet").with_columns(pet=pl.when(pl.col("id") > 9).then("pet")))
    ignored = tc.cutoffs_empirical(referred, *PANEL, verification="ignore")
    with pytest.raises(tc.DataError, match="'ptau217' have been filtered out"):
        tc.evaluate(ignored.filter(biomarker="gfap"), verification="correct")


@pytest.mark.slow
def test_a_large_panel_is_corrected_or_refused(referred):
    noise = pl.DataFrame(np.random.default_rng(0).normal(size=(3000, 29)))
    rows = referred.head(3000).hstack(noise)
    roles = {"verification": "correct", "direction": "higher"}
    few, many = (
        tc.evaluate(tc.cutoffs_empirical(rows, [*noise.columns[:count], *PANEL[0]], "pet", **roles)).filter(
            biomarker="gfap"
        )
        for count in (0, 9)
    )
    assert many["npv"].item() == pytest.approx(few["npv"].item(), abs=0.02)
    with pytest.raises(tc.DataError, match="up to 30 biomarkers"):
        tc.cutoffs_empirical(rows, [*noise.columns, *PANEL[0]], "pet", **roles)


@pytest.mark.parametrize("borrow", [False, True])
def test_the_risk_is_corrected_where_another_marker_decided(referred, borrow):
    rows = referred.with_columns(site=pl.col("id") % 3)
    gfap = tc.adjust(rows, *PANEL, by="site", verification="correct", borrow=borrow).filter(biomarker="gfap")
    assert gfap["adjusted_risk"].mean() == pytest.approx(gfap["amyloid"].mean(), abs=0.03)


def test_selection_on_its_own_marker_leaves_a_risk_unweighted(referred):
    plain, weighted = (tc.adjust(referred, "ptau217", "pet", verification=way) for way in ("ignore", "correct"))
    assert plain["adjusted_risk"].equals(weighted["adjusted_risk"])


@pytest.mark.parametrize("how", ["renamed", "concatenated"])
def test_sites_that_set_their_own_cutoffs_are_known_without_their_key(registry, how):
    by_site = tc.cutoffs_empirical(registry, "ptau217", "amyloid", by="site")
    zones = (
        by_site if how == "renamed" else apart(registry, lambda own: tc.cutoffs_empirical(own, "ptau217", "amyloid"))
    )
    zones = zones.rename({"site": "centre"})
    with pytest.raises(tc.OptionError, match="these very rows"):
        tc.heterogeneity(zones, by="centre")
    assert_frame_equal(
        tc.heterogeneity(tc.cross_validate(zones, by="centre")), tc.heterogeneity(tc.cross_validate(by_site))
    )
    with pytest.raises(tc.TwoCutoffError):
        tc.cross_validate(zones)
    assert "these_sites_only" in tc.confusion(zones, by=[])["flags"][0]
    assert tc.confusion(zones, by="centre")["flags"][0] == ""


def test_models_that_were_fitted_apart_are_not_taken_for_one(registry):
    adjusted = apart(registry, lambda own: tc.adjust(own, "ptau217", "amyloid", ["age"]))
    assert "includes_prevalence" in tc.auc(adjusted).filter(score="adjusted_risk")["flags"].item()
    zones = tc.cutoffs_sensspec(adjusted, by="site", **TARGETS)
    together = tc.cutoffs_sensspec(tc.adjust(registry, "ptau217", "amyloid", ["age"], by="site"), **TARGETS)
    assert_frame_equal(tc.cutoffs(zones), tc.cutoffs(together))
    with pytest.raises(tc.DataError, match="several models"):
        tc.cross_validate(zones)


@pytest.mark.parametrize("held_out", ["split", "folds"])
def test_subjects_that_were_merged_afterwards_make_the_evidence_apparent(registry, held_out):
    adjusted = tc.adjust(registry, "ptau217", "amyloid", subject="id", validate=held_out == "split")
    zones = tc.cutoffs_empirical(adjusted)
    zones = zones.filter(split="test") if held_out == "split" else tc.cross_validate(zones)
    assert not tc.evaluate(zones)["apparent"].any()
    merged = (tc.cutoffs_empirical(adjusted) if held_out == "split" else zones).with_columns(pl.col("id") // 4)
    assert tc.evaluate(merged)["apparent"].all()
    assert set(tc.verdict(merged)["evidence"]) == {"apparent"}


def test_fixed_cutoffs_on_a_risk_from_these_rows_are_apparent(adjusted):
    assert tc.evaluate(tc.classify(adjusted, "adjusted_risk", 0.05, 0.7))["apparent"].all()


@pytest.mark.parametrize("roles", [{"weights": "age"}, {"verification": "correct"}])
def test_cross_validation_refuses_what_the_step_refuses(registry, adjusted, roles):
    with pytest.raises(tc.OptionError, match="confidence="):
        tc.cross_validate(tc.cutoffs_empirical(registry, "ptau217", "amyloid", confidence=0.9), **roles)
    with pytest.raises(tc.OptionError, match="needs sites"):
        tc.cross_validate(tc.cutoffs_empirical(adjusted, borrow=True), by=[])
    with pytest.raises(tc.DataError, match="fitted without the weights"):
        tc.cross_validate(tc.cutoffs_percentile(adjusted), weights="age")


def test_a_new_weight_for_a_whole_class_is_noticed(registry):
    def weight(of_controls):
        return pl.when(amyloid=1).then(1.0).otherwise(of_controls)

    zones = tc.cutoffs_empirical(registry.with_columns(w=weight(4.0)), "ptau217", "amyloid", weights="w")
    for other in np.arange(0.5, 12, 0.15):
        with pytest.raises(tc.DataError, match="'w' has changed"):
            tc.evaluate(zones.with_columns(w=weight(other)))


def test_the_roles_column_holds_only_what_differs_from_the_defaults(adjusted):
    stored = json.loads(tc.cutoffs_sensspec(adjusted, sens_target=0.9)["twocutoff"][0])
    assert stored == {
        "format": 3,
        "markers": ["ptau217"],
        "outcome": "amyloid",
        "by": ["site"],
        "confounders": ["age", "sex", "egfr"],
        "risk": "adjusted_risk",
        "fit": {"risk": None, "options": {}},
        "method": "sensspec",
        "options": {"sens_target": 0.9},
    }
