"""What a model has learned."""

import numpy as np
import polars as pl
import pytest
from cohorts import CONFOUNDERS, cohort
from polars.testing import assert_frame_equal
from scipy.special import logit
from support import ROOT

import twocutoff_polars as tc

PARTS = pl.col("^contribution_.*$")
DATA = cohort("nonlinear", 4, 2500, 1).with_columns(
    pl.col("c4").replace_strict({0: "none", 1: "one", 2: "two"}), c5=pl.when(pl.int_range(pl.len()) % 9 > 0).then("c5")
)


def gap(explained):
    return np.nanmax(
        np.abs(explained.select(PARTS).to_numpy().sum(axis=1) - logit(explained["adjusted_risk"].to_numpy()))
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    "options", [{}, {"by": "site"}, {"by": "site", "borrow": True}, {"recipe": "original"}, {"complete_cases": True}]
)
def test_contributions_add_up_to_the_logit_of_the_risk(options):
    data = DATA.with_columns(-pl.col("marker"))
    model = tc.fit(data, "marker", "disease", CONFOUNDERS, **options)
    assert model.summary()["rounds"].max() > 0
    explained = model.explain(data.with_columns(pl.col("site") + 1).lazy()).collect()
    assert gap(explained) < 1e-4
    assert explained["contribution_c1"].is_null().equals(explained["adjusted_risk"].is_null())


def test_so_too_with_a_booster_for_each_fold_several_markers_and_a_released_model(registry):
    data = cohort("nonlinear", 1, 25_000, 2)
    assert gap(tc.fit(data, "marker", "disease", CONFOUNDERS).explain(data.head(500))) < 1e-4
    explained = tc.fit(registry, ["ptau217", "ab_ratio"], "amyloid", "age").explain(registry)
    assert explained.select(PARTS).columns == ["contribution_baseline", "contribution_value", "contribution_age"]
    assert gap(explained) < 1e-4
    folder = ROOT / "tests" / "stored" / "format_1"
    assert gap(tc.load(folder / "model_products.zip").explain(pl.read_parquet(folder / "predictions.parquet"))) < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"by": "site", "borrow": True}])
def test_they_recover_the_true_effects_and_give_noise_next_to_nothing(options):
    """Age adds 0.07 a year, and APOE 1.2 an allele. Poor kidneys raise the marker, which discounts it."""
    data = cohort("plasma", 1, 40_000, 3).with_columns(site=pl.int_range(pl.len()) % 20)
    model = tc.fit(data, "marker", "disease", CONFOUNDERS, **options)
    explained = model.explain(data)

    def slope(rows, name):
        return np.polyfit(rows[name], rows[f"contribution_{name}"], 1)[0]

    assert [slope(explained, "c1"), slope(explained, "c4")] == pytest.approx([0.07, 1.2], rel=0.1)
    assert slope(explained.filter(pl.col("c5").is_between(40, 65)), "c5") == pytest.approx(
        0.018 * 1.35 / 0.525**2, rel=0.2
    )
    assert explained["contribution_c2"].abs().mean() < 0.04
    assert explained.select(PARTS.exclude("contribution_baseline").mean().abs()).to_numpy().max() < 0.1

    effects = model.effects()
    importance = dict(effects.group_by("column").agg(pl.mean("importance")).rows())
    assert importance == pytest.approx(
        {name: explained[f"contribution_{name}"].abs().mean() for name in importance}, abs=0.06
    )
    assert effects.filter(column="c4", value=1)["odds_ratio"].log().mean() == pytest.approx(1.2, rel=0.1)


def test_effects_of_a_falling_marker_and_of_categories_survive_a_file(tmp_path):
    model = tc.fit(
        DATA.with_columns(marker=1 / pl.col("marker")), "marker", "disease", CONFOUNDERS, by="site", borrow=True
    )
    own = model.effects().filter(site=2)
    assert own.filter(column="marker")["value"].is_sorted()
    assert own.filter(column="marker")["odds_ratio"].is_sorted(descending=True)
    assert own.filter(column="marker", odds_ratio=1)["value"].item() == pytest.approx(
        1 / DATA.filter(site=2)["marker"].median(), rel=0.1
    )
    levels = dict(own.filter(column="c4")["level", "odds_ratio"].rows())
    assert 1 == levels["none"] < levels["one"] < levels["two"]
    model.save(tmp_path / "model.zip")
    assert_frame_equal(tc.load(tmp_path / "model.zip").effects(), model.effects())


def test_the_figure_draws_the_table(registry):
    model = tc.fit(registry, "ptau217", "amyloid", ["age", "sex"], by="site")
    figure = model.plot_effects(label="p-tau217, pg/mL")
    assert [axes.get_xlabel() for axes in figure.axes] == ["p-tau217, pg/mL (log scale)", "age", "sex"]
    expected = model.effects().filter(site="S1", column="age")["odds_ratio"]
    assert list(figure.axes[1].lines[0].get_ydata()) == expected.to_list()


def test_a_rare_strong_column_shows():
    rng = np.random.default_rng(0)
    carrier = rng.random(20_000) < 0.008
    disease = rng.binomial(1, np.where(carrier, 0.85, 0.22))
    data = pl.DataFrame({"x": rng.normal(disease), "y": disease, "carrier": carrier})
    found = tc.fit(data, "x", "y", "carrier").effects().filter(column="carrier", value=1).row(0, named=True)
    assert found["odds_ratio"] > 10
    assert found["importance"] > 0.03


def test_a_new_risk_takes_the_old_contributions_away(registry):
    model = tc.fit(registry, "ptau217", "amyloid", "age")
    explained = model.explain(registry)
    assert_frame_equal(model.explain(explained), explained)
    assert not model.predict(explained).select(PARTS).width
    assert tc.cutoffs_empirical(explained).select(PARTS).width == 3
