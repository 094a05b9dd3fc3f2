"""Polars' own ways to name columns: `pl.col`, selectors and named expressions."""

import duckdb
import polars as pl
import polars.selectors as cs
import pytest
from polars.testing import assert_frame_equal

import twocutoff_polars as tc

ROWS = tc.datasets.registry(2, 300, seed=4).with_columns(w=1 + pl.col("id") % 3, visit=1, twice=2 * pl.col("ptau217"))
ZONES = tc.cutoffs_empirical(ROWS, "ptau217", "amyloid", by="site")
RATIO = (pl.col("ptau217") / pl.col("ab_ratio")).alias("ratio")
SUMMARIES = ["evaluate", "confusion", "intervals", "verdict", "cutoffs", "baseline", "robustness", "compare"]

# Each takes `c`, which turns a name into a way to name that column.
CALLS = {
    "adjust": lambda c: tc.adjust(ROWS, c("ptau217"), c("amyloid"), [c("age"), "sex"], by=c("site"), weights=c("w")),
    "panel": lambda c: tc.cutoffs_empirical(ROWS, [c("ptau217"), c("gfap")], c("amyloid"), subject=c("id")),
    "varying": lambda c: tc.cutoffs_empirical(ROWS, c("ptau217"), c("amyloid"), vary_with=c("sex")),
    "long": lambda c: tc.cutoffs_single(ROWS, c("ptau217"), c("amyloid"), biomarker_name=c("site")),
    "reflex": lambda c: tc.cutoffs_reflex(ROWS, c("gfap"), c("ptau217"), c("amyloid")),
    "classify": lambda c: tc.classify(ROWS, c("ptau217"), 0.2, 0.4, outcome=c("amyloid"), by=c("site")),
    "table": lambda c: tc.classify(ROWS, c("ptau217"), cutoffs=tc.cutoffs(ZONES)),
    "on risk": lambda c: tc.classify(
        ROWS.with_columns(p=pl.col("w") / 4), c("p"), 0.3, 0.6, risk=c("p"), outcome=c("amyloid")
    ),
    "leave out": lambda c: tc.cross_validate(tc.cutoffs_empirical(ROWS, "gfap", "amyloid"), leave_out=c("site")),
    "auc": lambda c: tc.auc(ROWS, c("ptau217"), c("amyloid"), by=c("site")),
    "roc": lambda c: tc.roc(ROWS, c("ptau217"), c("amyloid")),
    "audit": lambda c: tc.audit(ROWS, c("ptau217"), c("amyloid"), c("age")),
    "cohort": lambda c: tc.cohort(ZONES, [c("age"), c("w")], categories=c("w")),
    "groups": lambda c: tc.compare_groups(ZONES, c("sex"), by=c("site")),
    "rules": lambda c: tc.compare_rules(ZONES, tc.cutoffs_single(ZONES), by=c("site")),
    "markers": lambda c: tc.compare_biomarkers(ROWS, [c("ptau217"), c("gfap")], c("amyloid"), visit=c("visit")),
    "count": lambda c: tc.count_zones(ZONES, by=c("sex")),
    "monitor": lambda c: tc.monitor(ZONES, tc.baseline(ZONES), by=c("sex"), biomarker=c("ptau217")),
    "bridge": lambda c: tc.bridge(ROWS, c("ptau217"), c("twice"), by=c("site")),
    **{name: lambda c, name=name: getattr(tc, name)(ZONES, by=c("sex"), outcome=c("amyloid")) for name in SUMMARIES},
}


@pytest.mark.parametrize("name", CALLS)
def test_pl_col_is_as_good_as_a_name(name):
    assert_frame_equal(CALLS[name](pl.col), CALLS[name](str))


@pytest.mark.parametrize("lazy", [False, True])
def test_selectors_stand_for_the_columns_that_they_match(lazy):
    rows = ROWS.lazy() if lazy else ROWS
    selected = tc.adjust(
        rows, cs.matches("^(ptau217|gfap)$"), cs.starts_with("amy"), cs.by_name("age") | cs.ends_with("gfr")
    )
    markers = [name for name in ROWS.columns if name in ("ptau217", "gfap")]
    assert_frame_equal(selected, tc.adjust(rows, markers, "amyloid", ["age", "egfr"]))


@pytest.mark.parametrize("lazy", [False, True])
def test_a_named_expression_becomes_the_biomarker(lazy):
    rows = ROWS.lazy() if lazy else ROWS
    for given, names in ((RATIO, "ratio"), (["gfap", RATIO], ["gfap", "ratio"])):
        expected = tc.cutoffs_empirical(rows.with_columns(RATIO), names, "amyloid")
        assert_frame_equal(tc.cutoffs_empirical(rows, given, "amyloid"), expected)
    frozen = tc.cutoffs(tc.cutoffs_empirical(rows, RATIO, "amyloid"))
    expected = tc.classify(rows.with_columns(RATIO), "ratio", cutoffs=frozen)
    assert_frame_equal(tc.classify(rows, RATIO, cutoffs=frozen), expected)
    expected = tc.cutoffs_reflex(rows.with_columns(RATIO), "gfap", "ratio", "amyloid")
    assert_frame_equal(tc.cutoffs_reflex(rows, "gfap", RATIO, "amyloid"), expected)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"biomarker": pl.col("ptau217") / pl.col("gfap")}, "alias"),
        ({"biomarker": RATIO.alias("gfap")}, "alias"),
        ({"biomarker": cs.float().log()}, "one new column"),
        ({"biomarker": pl.col("tau").log().alias("log_tau")}, "cannot compute 'log_tau'"),
        ({"biomarker": pl.col("ptau21")}, "Did you mean 'ptau217'"),
        ({"confounders": cs.starts_with("apo_")}, "matches no column"),
        ({"confounders": pl.col("age", "bmi")}, "lacks"),
        ({"confounders": pl.col("age").log()}, "with_columns"),
        ({"confounders": cs.by_name("age", "amyloid")}, "is the outcome"),
        ({"outcome": cs.numeric()}, "takes one column"),
    ],
)
def test_an_expression_that_is_unclear_is_refused(arguments, message):
    with pytest.raises(tc.OptionError, match=message):
        tc.adjust(ROWS, **{"biomarker": "ptau217", "outcome": "amyloid", **arguments})


def test_the_mirror_keeps_selected_columns():
    tc.to_duckdb(ZONES, connection := duckdb.connect(), keep=cs.by_name("age") | cs.ends_with("gfr"))
    assert {"age", "egfr"} <= set(connection.sql("FROM tc_subjects").columns)


@pytest.mark.slow
def test_a_partitioned_run_notices_another_expression_under_the_same_name(tmp_path):
    ROWS.write_parquet(tmp_path / "in", partition_by="site")

    def run(marker):
        roles = marker, pl.col("amyloid"), cs.by_name("age")
        options = {"by": pl.col("site"), "cutoffs": "empirical", "cutoff_options": {"vary_with": pl.col("sex")}}
        return tc.run_partitioned(tmp_path / "in", tmp_path / "out", *roles, **options)

    assert (run(RATIO).fitted, run(RATIO).fitted) == (2, 0)
    other = run((pl.col("gfap") / pl.col("ab_ratio")).alias("ratio"))
    assert other.fitted == 2
    assert other.scan().select((pl.col("ratio") == pl.col("gfap") / pl.col("ab_ratio")).all()).collect().item()
