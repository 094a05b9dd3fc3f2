"""One cutoff: its value, and that nobody is Indeterminate."""

import io

import comparison_study as study
import duckdb
import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal
from sklearn.metrics import roc_curve
from support import MARKERS, binormal, needs_data, real, to_15_digits

import twocutoff_polars as tc

GOALS = [{}, {"sens_target": 0.9}, {"spec_target": 0.9}]


def youden(y, x, weights=None):
    alarms, hits, thresholds = roc_curve(y, x, sample_weight=weights, drop_intermediate=False)
    return thresholds[np.argmax(hits - alarms)]


@needs_data
@pytest.mark.parametrize(("name", "column"), MARKERS)
def test_youdens_cutoff_is_scikit_learns(name, column):
    rows, roles = real(name, column)
    sign = 1 if roles["direction"] == "higher" else -1
    expected = sign * youden(rows[roles["outcome"]] == roles["positive"], sign * rows[column])
    zones = tc.cutoffs_single(rows, **roles)
    assert tc.cutoffs(zones)["c_L", "c_H"].row(0) == to_15_digits((expected, expected))
    assert (zones["zone"] == "Positive").to_list() == (sign * rows[column] >= sign * expected).to_list()


@pytest.mark.parametrize("seed", range(10))
def test_each_goal_is_the_best_point_of_the_weighted_roc_curve(seed):
    rng = np.random.default_rng(seed)
    rows = binormal(60, 90, 1.2, seed).with_columns(pl.col("x").round(1 + seed % 3), w=rng.uniform(1, 5, 150))
    alarms, hits, thresholds = roc_curve(rows["y"], rows["x"], sample_weight=rows["w"], drop_intermediate=False)
    expected = [youden(rows["y"], rows["x"], rows["w"]), thresholds[hits >= 0.9][0], thresholds[alarms <= 0.1][-1]]
    for sign in (1, -1):
        turned = rows.with_columns(pl.col("x") * sign)
        assert [
            sign * tc.cutoffs_single(turned, "x", "y", weights="w", estimator="sample", **goal)["c_L"][0]
            for goal in GOALS
        ] == expected


@pytest.mark.slow
@pytest.mark.parametrize("goal", GOALS)
@pytest.mark.parametrize("sign", [1, -1])
def test_nobody_is_indeterminate_wherever_the_rule_goes(goal, sign):
    rows = binormal(80, 120, seed=3).with_columns(pl.col("x") * sign)  # of 17 digits
    zones = tc.cutoffs_single(rows.lazy(), "x", "y", **goal).collect()
    table = pl.read_csv(io.StringIO(tc.cutoffs(zones).write_csv()))
    cutoff = table["c_L"].item()
    assert table["c_H"].item() == cutoff == float(f"{cutoff:.15g}")
    assert tc.classify(rows, "x", cutoffs=table)["zone"].equals(zones["zone"])
    assert set(zones["zone"]) == set(tc.cross_validate(zones)["zone"]) == {"Negative", "Positive"}

    values = [np.nextafter(cutoff, -sign * np.inf).item(), cutoff, np.nextafter(cutoff, sign * np.inf).item()]
    expected = ["Negative", "Positive", "Positive"]
    assert tc.classify(pl.DataFrame({"x": values}), "x", cutoffs=table)["zone"].to_list() == expected
    with duckdb.connect() as connection:
        tc.to_duckdb(zones, connection)
        query = "SELECT tc_zone(?::DOUBLE, c_L, c_H, direction := direction, closed := closed) FROM tc_cutoffs"
        assert [connection.execute(query, [value]).fetchone()[0] for value in values] == expected


@pytest.mark.parametrize(
    ("direction", "expected"), [("higher", ["Indeterminate", "Positive"]), ("lower", ["Positive", "Indeterminate"])]
)
def test_a_value_on_either_of_two_cutoffs_goes_toward_positive(direction, expected):
    zones = tc.classify(pl.DataFrame({"x": [1.0, 2.0]}), "x", 1, 2, direction=direction, closed="positive")
    assert zones["zone"].to_list() == expected
    with duckdb.connect() as connection:
        tc.to_duckdb(zones, connection)
        query = (
            "SELECT tc_zone(value, c_L, c_H, direction := direction, closed := closed) FROM tc_subjects ORDER BY value"
        )
        assert [zone for (zone,) in connection.execute(query).fetchall()] == expected


def test_values_that_differ_beyond_the_stored_digits_keep_the_specificity():
    rows = pl.DataFrame({"x": [0.1, 0.2, 0.3, 0.1 + 0.2, 0.5, 0.6], "y": [0, 0, 0, 1, 1, 1]})
    assert tc.evaluate(tc.cutoffs_single(rows, "x", "y", spec_target=1))["specificity"].item() == 1


def test_goals_that_cannot_be_had():
    rows = pl.DataFrame({"x": [1, 2, 3, 4, 4], "y": [0, 0, 1, 1, 0]})
    zones = tc.cutoffs_single(rows, "x", "y", spec_target=1)
    assert set(zones["zone"]) == {"Negative"}
    assert "unreachable" in zones["cutoff_flags"][0]
    with pytest.raises(tc.OptionError, match="cutoffs_empirical"):
        tc.cutoffs_single(rows, "x", "y", sens_target=0.9, spec_target=0.9)
    with pytest.raises(tc.OptionError, match="proportion"):
        tc.cutoffs_single(rows, "x", "y", sens_target=90)


def test_one_cutoff_on_risk_ignores_the_order_of_the_rows(adjusted):
    one, other = (tc.cutoffs(tc.cutoffs_single(rows, "adjusted_risk")) for rows in (adjusted, adjusted.reverse()))
    assert_frame_equal(one, other)
    assert set(one["method"]) == {"single_risk"}


def test_youdens_cutoff_has_no_interval_and_a_targets_covers():
    found = tc.intervals(tc.cutoffs_single(binormal(80, 120), "x", "y"))
    assert found.filter(pl.col("lower").is_null())["metric"].to_list() == ["c_L", "c_H"]
    assert min(study.coverage_of_single(study.Design(300), 400).values()) >= 0.94


def test_a_figure_prints_one_cutoff_that_gives_the_same_zones():
    for sign in (1, -1):
        zones = tc.cutoffs_single(binormal(80, 120).with_columns(pl.col("x") * sign), "x", "y")
        [printed] = (float(text.get_text()) for text in tc.plot(zones).axes[0].texts)
        again = tc.classify(zones, "x", printed, printed, closed="positive")
        assert again["zone"].equals(zones["zone"])
