"""Real data against pROC and mixtools, and published figures."""

import math

import numpy as np
import polars as pl
import pytest
from support import EXPECTED, MARKERS, SOURCES, needs_data, published, read, real, to_15_digits

import twocutoff_polars as tc

SPIKES = {"LYVE1", "insulin"}  # a pile at the assay floor makes the likelihood unbounded
each_marker = pytest.mark.parametrize(("name", "column"), MARKERS)


@needs_data
def test_every_data_set_is_covered():
    assert (len(SOURCES), len(MARKERS)) == (11, 20)


@needs_data
@each_marker
def test_auc_and_its_interval_match_proc(name, column):
    data, roles = real(name, column)
    expected = EXPECTED[name][column]
    found = tc.auc(data, **roles).select("auc", "lower", "upper").row(0)
    assert found[0] == pytest.approx(expected["auc"], abs=1e-9)
    if tc.audit(data, **roles).select(pl.min_horizontal("cases", "controls")).item() >= 60:
        assert found[1:] == pytest.approx(expected["auc_delong_95"], abs=1e-9)
    else:  # DeLong's lower limit is too high there
        assert found[1] < expected["auc_delong_95"][0] < found[0] < found[2]


@needs_data
@each_marker
def test_the_whole_method(name, column):
    data, roles = real(name, column)
    model = tc.fit(data, confounders=SOURCES[name]["confounders"], **roles)
    summary = model.summary().row(0, named=True)
    if column in SPIKES:
        assert "mixture_unreliable" in summary["flags"]
    else:
        assert summary["loglik"] == pytest.approx(EXPECTED[name][column]["mixture"]["loglik"], abs=1e-3)
        assert "mixture_unreliable" not in summary["flags"]
    rising = model.data.sort(column, descending=roles["direction"] == "lower")
    assert (np.diff(rising["p_disease"]) >= 0).all()
    percentile = tc.cutoffs(tc.cutoffs_percentile(model.data))
    assert percentile["c_L"].item() <= percentile["c_H"].item()
    for target in (0.8, 0.9, 0.95):
        row = tc.evaluate(tc.cutoffs_sensspec(model.data, sens_target=target, spec_target=target)).row(0, named=True)
        assert row["c_L"] <= row["c_H"]
        assert min(row["rule_out_sensitivity"], row["rule_in_specificity"]) >= target


@needs_data
@each_marker
def test_empirical_cutoffs_match(name, column):
    data, roles = real(name, column)
    for expected in EXPECTED[name][column]["cutoffs"]:
        zones = tc.cutoffs_empirical(
            data, **roles, sens_target=expected["target"], spec_target=expected["target"], estimator="sample"
        )
        row = tc.cutoffs(zones).row(0, named=True)
        pair = sorted([expected["rule_out"], expected["rule_in"]])
        pair = [sum(pair) / 2] * 2 if expected["crossed"] else pair
        assert [row["c_L"], row["c_H"]] == to_15_digits(pair)
        exact = pl.col(column).twocutoff.zone(*pair, direction=roles["direction"])
        assert expected["crossed"] or zones["zone"].equals(data.select(exact).to_series())
        assert ("single_cutoff" in row["flags"]) == expected["crossed"]


@needs_data
@each_marker
def test_the_direction_is_found(name, column):
    data, roles = real(name, column)
    # The zeros in the heart data's cholesterol stand for missing, and are mostly cases.
    expected = "lower" if column == "chol" else roles["direction"]
    assert tc.cutoffs_empirical(data, **{**roles, "direction": None})["direction"][0] == expected


@needs_data
def test_four_heart_sites_run_grouped():
    zones = tc.adjust(read("heart"), ["thalach", "chol"], "disease", ["age", "sex"], by="site")
    table = tc.cutoffs(tc.cutoffs_sensspec(zones))
    assert table.height == 8
    assert table.filter(biomarker="thalach")["c_L"].null_count() == 0
    assert "constant" in table.filter(biomarker="chol", site="Switzerland")["flags"].item()


@needs_data
def test_a_site_without_cases_does_not_stop_the_others():
    data = read("pancreas")
    with pytest.warns(tc.TwoCutoffWarning, match="too_few at .*UCL"):
        adjusted = tc.adjust(data, "LYVE1", "pdac", ["age", "sex", "creatinine"], by="sample_origin")
    table = tc.cutoffs(tc.cutoffs_percentile(adjusted))
    assert adjusted.height == data.height
    assert table.filter(pl.col("c_L").is_null())["sample_origin"].to_list() == ["UCL"]


@needs_data
@pytest.mark.parametrize(
    ("name", "first", "second", "z", "p"),
    [
        ("asah", "s100b", "ndka", 1.3907700257356, 0.1642951752231),
        ("ad_csf", "tau", "Ab_42", 0.5974016444509, 0.5502392560930),
    ],
)
def test_paired_delong_matches_proc(name, first, second, z, p):
    """The figures are those of pROC::roc.test(method = "delong", paired = TRUE)."""
    source = SOURCES[name]
    table = tc.compare_biomarkers(
        read(name), biomarker=[first, second], outcome=source["outcome"], positive=source["positive"]
    )
    row = table.row(0, named=True)
    error = (row["upper"] - row["lower"]) / (2 * 1.959963984540054)
    assert math.fabs(row["difference"]) / error == pytest.approx(z, abs=1e-9)
    assert row["p_value"] == pytest.approx(p, abs=1e-9)


@pytest.mark.parametrize("dtype", [pl.Float64, pl.Float32, pl.Decimal(6, 3), pl.String])
def test_the_published_table_to_the_printed_digit(dtype):
    zones = published().cast({"x": dtype}).twocutoff.classify("x", 0.223, 0.378, outcome="y", closed="right")
    printed = [
        f"{r['cases']} {r['controls']} "
        f"{100 * r['probability']:.1f} ({100 * r['probability_lower']:.1f}-{100 * r['probability_upper']:.1f}) "
        f"{r['likelihood_ratio']:.2f} ({r['likelihood_ratio_lower']:.2f}-{r['likelihood_ratio_upper']:.2f})"
        for r in zones.twocutoff.confusion(prevalence=378 / 958).iter_rows(named=True)
    ]
    assert printed == [
        "21 424 4.7 (3.2-6.9) 0.08 (0.05-0.11)",
        "72 119 37.7 (31.7-44.0) 0.93 (0.71-1.20)",
        "285 37 88.5 (84.9-91.4) 11.82 (8.65-16.25)",
    ]
