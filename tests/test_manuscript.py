"""tabulate."""

import math

import polars as pl
import pytest
from polars.testing import assert_frame_equal
from support import published

import twocutoff_polars as tc


@pytest.mark.parametrize(
    ("metric", "values", "cell"),
    [
        ("npv", (0.9512, 0.933, 0.9634), "95.1 (93.3–96.3)"),
        ("pct_indeterminate", (19.94, 17.53, 22.58), "19.9 (17.5–22.6)"),
        ("sensitivity", (-0.0001, -0.0312, 0.0294), "0.0 (−3.1 to 2.9)"),
        ("auc", (0.0123, 0.0011, 0.0234), "0.012 (0.001–0.023)"),
        ("c_L", (0.22349, -math.inf, 0.25), "0.2235 (−∞ to 0.25)"),
        ("c_H", (12345.6, 11000.0, math.inf), "12346 (11000–∞)"),
        ("c_H", (0.378, None, None), "0.378"),
        ("slope", (0.82278, 0.66023, 0.98534), "0.82 (0.66–0.99)"),
        ("intercept", (0.00038678, -0.00081378, 0.00123143), "0.000387 (−0.000814 to 0.001231)"),
        ("ppv", (math.nan, None, None), None),
    ],
)
def test_each_kind_of_number_has_its_form(metric, values, cell):
    schema = {"metric": pl.String, **dict.fromkeys(("estimate", "lower", "upper"), pl.Float64)}
    assert tc.tabulate(pl.DataFrame([(metric, *values)], schema, orient="row")).row(0) == (metric, cell)


def test_the_published_table():
    found = tc.tabulate(
        tc.confusion(tc.classify(published(), "x", 0.223, 0.378, outcome="y", closed="right")), digits=4
    )
    assert found.columns[2:] == ["zone", "cases", "controls", "probability", "likelihood_ratio", "flags"]
    assert found.row(2)[3:-1] == (285, 37, "88.5 (84.6–91.5)", "11.82 (8.65–16.25)")


def test_p_values_and_prediction_intervals():
    summary = pl.DataFrame(
        {
            "dose": [0.125, 0.25],
            "metric": "specificity",
            "estimate": 0.9,
            "lower": 0.85,
            "upper": 0.94,
            "prediction_lower": [0.6, None],
            "prediction_upper": [0.98, None],
            "p_value": [0.00099, 0.04321],
        }
    )
    found = tc.tabulate(summary, decimals=0)
    assert found.columns == ["dose", "metric", "estimate", "prediction", "p_value"]
    assert found.drop("metric").rows() == [
        (0.125, "90 (85–94)", "60–98", "<0.001"),
        (0.25, "90 (85–94)", None, "0.043"),
    ]


def test_limits_without_a_known_estimate_belong_to_the_column_before_them():
    summary = pl.DataFrame({"term": "age", "odds_ratio": 2.345, "lower": 1.2, "upper": 4.567})
    assert tc.tabulate(summary).row(0) == ("age", "2.35 (1.20–4.57)")


@pytest.mark.parametrize(
    "summary", [tc.auc, tc.calibration, tc.confusion, lambda zones: tc.compare_groups(zones, "sex")]
)
def test_every_summary_is_tabulated_lazily_too(zones, summary):
    found = tc.tabulate(summary(zones))
    assert not any(dtype.is_float() for dtype in found.dtypes)
    assert_frame_equal(tc.tabulate(summary(zones.lazy())).collect(), found)


def test_a_table_without_intervals_is_refused(zones):
    for table in (tc.evaluate(zones), pl.DataFrame({"estimate": "a", "lower": "b", "upper": "c"})):
        with pytest.raises(tc.OptionError, match="with intervals"):
            tc.tabulate(table)
