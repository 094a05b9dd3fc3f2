"""Passing–Bablok regression, and cutoffs carried over to a new lot."""

import statistics
import tracemalloc
from fractions import Fraction
from itertools import combinations

import duckdb
import numpy as np
import polars as pl
import pytest
from laboratory_study import SCATTERS, bridged, coverage, flagged, measured
from polars.testing import assert_frame_equal
from scipy.stats import binomtest, norm
from support import needs_data, read

import twocutoff_polars as tc

LIMITS = ["estimate", "lower", "upper"]


@pytest.fixture(scope="module")
def pairs():
    return measured("constant CV", 90, seed=2).with_columns(site=pl.format("S{}", pl.int_range(pl.len()) % 3 + 1))


@pytest.fixture(scope="module")
def table(registry):
    return tc.cutoffs(tc.cutoffs_empirical(registry, "gfap", "amyloid", by="site"))


@needs_data
def test_the_ferritin_lots_agree_with_mcr():
    terms = tc.bridge(read("study/ferritin"), "old_lot", "new_lot", by="period")
    slopes = [1.0405405, 0.9995291, 0.9272508, 0.9439828, 0.8991736, 0.9873588, 0.9658847]  # method.reg="PBequi"
    assert terms.filter(term="slope")["estimate"].to_list() == pytest.approx(slopes, abs=5e-6)
    assert terms.filter(period=5)["estimate"].to_list() == pytest.approx([0.3867769, 0.8991736], abs=5e-7)


@pytest.mark.parametrize("unit", [1000, 0.001, 18.016])
@pytest.mark.parametrize("scatter", SCATTERS)
def test_the_answer_is_the_same_in_any_unit(scatter, unit):
    rows = measured(scatter, 150)
    same, other = (
        tc.bridge(rows.with_columns(pl.col("new") * own), "old", "new", cutoffs=(10, 45)) for own in (1, unit)
    )
    np.testing.assert_allclose(other[LIMITS][:4] / unit, same[LIMITS][:4], rtol=1e-7, atol=1e-9)
    assert other["flags"].equals(same["flags"])


@pytest.mark.parametrize("seed", [0, *range(2, 11)])  # the ties of seed 1 count as coarse results
def test_the_line_is_that_of_exact_arithmetic_on_tied_decimals(seed):
    tenths = (measured("constant SD", 40, seed) / 2).select(pl.all().round().cast(int))
    slopes = [
        Fraction(b[1] - a[1], b[0] - a[0]) if a[0] != b[0] else np.inf
        for a, b in combinations(tenths.rows(), 2)
        if a != b
    ]
    slope = statistics.median(map(abs, slopes))
    intercept = statistics.median(new - slope * old for old, new in tenths.rows()) / 10
    assert tc.bridge(tenths / 10, "old", "new")["estimate"].to_list() == pytest.approx([intercept, slope], abs=1e-12)


def test_neither_row_order_nor_laziness_nor_incomplete_rows_matter(pairs, table):
    incomplete = pl.DataFrame(
        {"old": [1, None, np.inf], "new": [np.nan, None, 3.0], "site": ["S1", None, "S2"]}, strict=False
    )
    other = pl.concat([pairs, incomplete]).sample(fraction=1, shuffle=True, seed=1).lazy()
    for function in (tc.bridge, tc.transfer):
        lazy, eager = (function(own, "old", "new", cutoffs=table, by="site") for own in (other, pairs))
        assert_frame_equal(lazy.collect(), eager)


@pytest.mark.slow
@pytest.mark.parametrize("scatter", SCATTERS)
def test_intervals_cover_and_straight_lines_are_seldom_flagged(scatter):
    terms = bridged(scatter, 30, 300)
    covered, error = coverage(terms, scatter), 3 * (0.05 * 0.95 / 300) ** 0.5
    assert min(covered.values()) > 0.95 - error
    assert flagged(terms) < 0.01 + 3 * (0.01 / 300) ** 0.5


@pytest.mark.slow
@pytest.mark.parametrize("size", [39, 40, 50])
def test_whole_numbers_bias_no_size_of_study(size):
    rng = np.random.default_rng(0)
    level = rng.lognormal(1.4, 0.8, 300 * size)
    old, new = (np.round(own * rng.normal(1, 0.03, len(level))) for own in (level, level + 0.3))
    rows = pl.DataFrame({"old": old, "new": new, "study": np.arange(300).repeat(size)})
    low = tc.bridge(rows, "old", "new", cutoffs=(3, 6), by="study").filter(term="c_L")
    assert low["estimate"].mean() == pytest.approx(3.3, abs=0.1)  # a tenth of the rounding
    assert ((low["lower"] <= 3.3) & (low["upper"] >= 3.3)).mean() > 0.95 - 3 * (0.05 * 0.95 / 300) ** 0.5


def test_a_bend_and_a_cutoff_out_of_range_are_flagged_and_reach_classify():
    bent = measured("constant CV", 100, bent=True)
    with pytest.warns(tc.TwoCutoffWarning, match=r"(?s)outside_range at \[all pairs\].*not_linear"):
        moved = tc.transfer(bent, "old", "new", cutoffs=(10, 900))
    assert (
        tc.classify(bent, "new", cutoffs=moved)["cutoff_flags"][0] == "empty_zone,not_linear,outside_range,transferred"
    )


def test_a_lot_that_only_changes_the_unit_keeps_every_zone():
    old = np.arange(1, 41) / 100
    terms = tc.bridge(pl.DataFrame({"old": old, "new": (old * 1.1).round(3)}), "old", "new", cutoffs=(0.07, 0.29))
    assert terms["estimate"][2:5].to_list() == [0.077, 0.319, 1]
    assert set(terms["flags"]) == {""}


@pytest.mark.parametrize("closed", ["both", "none"])
def test_agreement_is_that_of_classify(closed):
    rows = measured("whole numbers", 200)
    before = pl.DataFrame({"c_L": [10], "c_H": [30], "direction": ["lower"], "closed": [closed]})
    terms = tc.bridge(rows, "old", "new", cutoffs=before, level=0.9)
    zone = tc.classify(rows, "old", cutoffs=before)["zone"]
    for term, own in {
        "agreement": tc.transfer(rows, "old", "new", cutoffs=before),
        "agreement_unchanged": before,
    }.items():
        same = binomtest((tc.classify(rows, "new", cutoffs=own)["zone"] == zone).sum(), 200)
        expected = (same.statistic, *same.proportion_ci(0.9, "wilson"))
        assert terms.filter(term=term)[LIMITS].row(0) == pytest.approx(expected)


def test_each_site_gets_its_own_line_and_the_rest_of_the_rule_stays(pairs, table):
    moved = tc.transfer(pairs, "old", "new", cutoffs=table.reverse(), by="site")
    changed = ["c_L", "c_H", "flags", "study_low", "study_high"]
    assert_frame_equal(moved.drop(changed), table.drop(changed))
    for site, low in table["site", "c_L"].rows():
        intercept, slope = tc.bridge(pairs.filter(site=site), "old", "new")["estimate"]
        assert moved.filter(site=site)["c_L"].item() == pytest.approx(intercept + slope * low)


def test_a_key_that_the_table_lacks_becomes_one_for_classify(registry, pairs, table):
    moved = tc.transfer(pairs.rename({"site": "lot"}), "old", "new", cutoffs=table, by="lot")
    assert (moved.columns[:4], moved.height) == (["biomarker", "lot", "site", "method"], 9)
    zones = tc.classify(registry.with_columns(lot=pl.lit("S2")), "gfap", cutoffs=moved)
    assert tc.cutoffs(zones)["c_H"].to_list() == moved.filter(lot="S2")["c_H"].to_list()


def test_bands_missing_and_infinite_cutoffs_are_carried_through(pairs):
    bands = pl.DataFrame(
        {"band": [1, 2, 3], "edge": [60, 70, None], "c_L": [10, -np.inf, None], "c_H": [20, 30, None]}, strict=False
    )
    bands = bands.with_columns(flags=pl.Series(["", "unreachable", "too_few"]))
    moved, terms = (function(pairs, "old", "new", cutoffs=bands) for function in (tc.transfer, tc.bridge))
    assert_frame_equal(moved["band", "edge"], bands["band", "edge"])
    assert moved["flags"].to_list()[:2] == ["transferred", "transferred,unreachable"]
    assert moved["c_L"].to_list()[1:] == [-np.inf, None]
    assert terms.filter(term="c_H")["band", "edge", "estimate"].rows() == moved["band", "edge", "c_H"].rows()


def test_the_mirrors_table_is_transferred_too(registry, pairs, table):
    with duckdb.connect() as connection:
        tc.to_duckdb(tc.cutoffs_empirical(registry, "gfap", "amyloid", by="site"), connection)
        mirrored = connection.sql("FROM tc_cutoffs").pl()
    moved = (tc.transfer(pairs, "old", "new", cutoffs=own, by="site") for own in (mirrored, table))
    assert_frame_equal(*(tc.classify(registry, "gfap", cutoffs=own)["c_L", "zone"] for own in moved))


@pytest.mark.slow
def test_memory_at_the_limit_is_that_of_one_groups_slopes():
    rows = measured("constant CV", 10_000).with_columns(half=pl.int_range(pl.len()) % 2)
    tc.bridge(rows.head(10), "old", "new")  # loads SciPy
    tracemalloc.start()
    tc.bridge(rows, "old", "new", cutoffs=(10, 45), by="half")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 110e6


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda f: f.head(9), "9 sample.*from 10"),
        (lambda f: f.with_columns(new=None), "0 sample"),
        (lambda f: pl.concat([f] * 56), "to 5,000"),
        (lambda f: f.with_columns(-pl.col("new")), "does not clearly rise"),
        (lambda f: f.with_columns(pl.col("new").shuffle(1)), "does not clearly rise"),
        (lambda f: f.with_columns(old=1), "does not clearly rise"),
        (lambda f: f.with_columns(old=1, new=1), "does not clearly rise"),
        (lambda f: f.with_columns(new=pl.lit("<5")), "parse"),
    ],
)
def test_pairs_that_give_no_line(pairs, change, message):
    with pytest.raises(tc.DataError, match=message):
        tc.bridge(change(pairs), "old", "new")


def test_pairs_need_cutoffs_and_a_new_key_needs_pairs(pairs, table):
    with pytest.raises(tc.DataError, match=r"no row for the pairs at \[site='S3'\]"):
        tc.transfer(pairs, "old", "new", cutoffs=table.head(2), by="site")
    with pytest.raises(tc.DataError, match=r"no pairs for the cutoffs at \[site='S2'\]"):
        tc.transfer(pairs.filter(site="S1").with_columns(lot=2), "old", "new", cutoffs=table, by=["site", "lot"])


def test_sites_without_pairs_keep_their_cutoffs(pairs, table):
    some = pairs.filter(site="S2")
    moved, all_moved = (tc.transfer(own, "old", "new", cutoffs=table, by="site") for own in (some.lazy(), pairs))
    assert_frame_equal(moved.collect(), pl.concat([table[0], all_moved[1], table[2]]))
    assert set(tc.bridge(some, "old", "new", cutoffs=table, by="site")["site"]) == {"S2"}


@pytest.mark.parametrize(
    ("cutoffs", "message"),
    [
        (lambda _: (20, 10), "always the lower"),
        (lambda _: 10, r"takes \(c_L, c_H\)"),
        (lambda _: None, r"takes \(c_L, c_H\)"),
        (lambda table: table.with_columns(applies_to=pl.lit("risk")), "same scale on every lot"),
        (lambda table: table.with_columns(biomarker="site"), "one assay"),
    ],
)
def test_wrong_cutoffs_fail_at_the_call(pairs, table, cutoffs, message):
    with pytest.raises(tc.OptionError, match=message):
        tc.transfer(pairs.lazy(), "old", "new", cutoffs=cutoffs(table))


def test_several_biomarkers_are_matched_by_name(pairs, table):
    markers = table.drop("biomarker").rename({"site": "biomarker"})
    moved = tc.transfer(pairs.rename({"site": "biomarker"}), "old", "new", cutoffs=markers, by="biomarker")
    assert_frame_equal(moved["c_L", "c_H"], tc.transfer(pairs, "old", "new", cutoffs=table, by="site")["c_L", "c_H"])


def test_coarse_rounding_does_not_hide_a_bias():
    rng = np.random.default_rng(0)
    level = rng.lognormal(np.log(4.5), 0.8, (40, 400))
    old, new = (np.rint(level * factor * rng.normal(1, 0.04, level.shape)).ravel() for factor in (1, 1.1))
    pairs = pl.DataFrame({"old": old, "new": new, "study": np.arange(40).repeat(400)})
    slopes = tc.bridge(pairs, "old", "new", by="study").filter(term="slope")
    assert slopes["flags"].str.contains("coarse_results").all()
    assert slopes["estimate"].mean() == pytest.approx(1.1, abs=0.01)
    assert (slopes["lower"].le(1.1) & slopes["upper"].ge(1.1)).mean() > 0.85
    assert_frame_equal(tc.bridge(pairs.head(400).reverse(), "old", "new"), tc.bridge(pairs.head(400), "old", "new"))


def test_patients_rows_are_no_cutoffs(zones):
    with pytest.raises(tc.OptionError, match="patients' rows"):
        tc.transfer(pl.DataFrame({"a": range(20), "b": range(20)}), "a", "b", cutoffs=zones)


def test_transferred_cutoffs_cannot_go_with_the_old_lots_model(registry):
    model, level = tc.fit(registry, "ptau217", "amyloid", "age"), np.geomspace(0.05, 2, 30)
    table = tc.cutoffs(tc.cutoffs_empirical(model.data, "ptau217"))
    moved = tc.transfer(pl.DataFrame({"a": level, "b": 1.3 * level}), "a", "b", cutoffs=table)
    with pytest.raises(tc.OptionError, match="old lot's scale"):
        tc.to_sql(moved, model=model)


def test_a_look_up_table_keeps_its_bands(registry):
    zones, level = (
        tc.cutoffs_empirical(registry, "ptau217", "amyloid", vary_with=["egfr", "sex"]),
        np.geomspace(0.05, 2, 30),
    )
    moved = tc.transfer(pl.DataFrame({"a": level, "b": 2 * level}), "a", "b", cutoffs=tc.cutoffs(zones))
    assert tc.classify(registry.with_columns(pl.col("ptau217") * 2), "ptau217", cutoffs=moved)["zone"].equals(
        zones["zone"]
    )


@pytest.mark.parametrize("factor", [88.4, 0.1, 1 / 18])
def test_an_exact_change_of_unit_moves_nobody_who_lies_on_a_cutoff(factor):
    pairs = pl.DataFrame({"old": np.arange(1.0, 61)}).with_columns(new=pl.col("old") * factor)
    for low in range(5, 40):
        table = tc.transfer(pairs, "old", "new", cutoffs=pl.DataFrame({"c_L": [low], "c_H": [low + 4]}))
        assert tc.classify(pairs, "new", cutoffs=table)["zone"].equals(tc.classify(pairs, "old", low, low + 4)["zone"])


def test_the_figure_has_the_line_and_the_limits_of_agreement():
    rng = np.random.default_rng(0)
    old = rng.lognormal(size=60)
    pairs = pl.DataFrame({"old": old, "$new$": 1.1 * old * rng.lognormal(0, 0.05, 60), "site": ["a", "b"] * 30})
    terms = dict(tc.bridge(pairs, "old", "$new$", cutoffs=(0.5, 2)).select("term", "estimate").rows())
    left, right = tc.plot_bridge(pairs, "old", "$new$", cutoffs=(0.5, 2)).axes
    line, cutoffs, _ = left.lines
    np.testing.assert_allclose(line.get_ydata(), terms["intercept"] + terms["slope"] * line.get_xdata())
    np.testing.assert_allclose(cutoffs.get_ydata(), [terms["c_L"], terms["c_H"]])
    differences = 200 * (pairs["$new$"] - old) / (pairs["$new$"] + old)
    expected = differences.mean() + norm.ppf([0.025, 0.5, 0.975]) * differences.std()
    np.testing.assert_allclose([own.get_ydata()[0] for own in right.lines[1:]], expected)
    by_site = tc.plot_bridge(pairs.with_columns(pl.col("old") - 1), "old", "$new$", by="site").axes
    assert [axes.get_title()[:2] for axes in by_site[::2]] == ["a:", "b:"]
    assert by_site[1].get_ylabel() == "New minus old"
