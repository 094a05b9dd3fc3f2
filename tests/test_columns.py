"""Registry columns as they really arrive."""

import datetime
import io

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal
from support import CONFOUNDERS, RESULTS, adjust, chain

import twocutoff_polars as tc
from twocutoff_polars._model.fitting import Fitting

ROW = pl.int_range(pl.len())


@pytest.fixture(scope="module")
def data():
    return tc.datasets.registry(2, 200, 4).with_columns(pl.when(ROW % 17 > 0).then("ptau217"))


@pytest.fixture(scope="module")
def clean(data):
    return chain(data)


def as_text(name, missing):
    return (" " + pl.col(name).cast(pl.String) + "\u00a0").fill_null(missing).alias(name)


def labels(yes, no):
    text = pl.col("amyloid").replace_strict({1: yes, 0: no})
    return pl.when(ROW % 2 == 0).then(text.str.to_uppercase() + " ").otherwise(text).alias("amyloid")


SAME = {
    **{
        f"text with {m!r}": [as_text(c, m) for c in ("ptau217", "age", "egfr", "amyloid")]
        for m in ("", " ", "NA", "N/A", ".", "NaN")
    },
    "NaN": [pl.col("ptau217", "egfr", "amyloid").cast(pl.Float64).fill_null(np.nan)],
    "infinity": [pl.col("ptau217", "egfr").fill_null(np.inf)],
    "Float32": [pl.col("ptau217", "age", "amyloid").cast(pl.Float32)],
    "Decimal": [pl.col("ptau217", "egfr", "amyloid").cast(pl.Decimal(9, 3))],
    "small integers": [pl.col("age", "egfr", "amyloid").cast(pl.UInt8)],
    "Categorical": [pl.col("ptau217", "age", "sex", "site", "amyloid").cast(pl.String).cast(pl.Categorical)],
    "Enum": [pl.col("sex").cast(pl.Enum(["M", "X", "F"])), pl.col("site").cast(pl.Enum(["S1", "S2", "S9"]))],
    "padded category": [pl.when(ROW % 3 == 0).then(pl.col("sex") + " ").otherwise("sex")],
    "Boolean": [pl.col("amyloid").cast(pl.Boolean)],
    **{
        pair[0]: [labels(*pair)]
        for pair in [("Yes", "No"), ("true", "false"), ("Positive", "negative"), ("case", "Control")]
    },
    "our names in other case": [pl.lit(1).alias(name) for name in ("Zone", "C_L", "DIRECTION", "TwoCutoff")],
}


@pytest.mark.slow
@pytest.mark.parametrize("form", SAME)
def test_the_same_result_as_a_clean_frame(data, clean, form):
    zones = chain(data.with_columns(SAME[form]))
    assert_frame_equal(zones.select(RESULTS), clean.select(RESULTS), check_exact=True)
    for summary in (tc.evaluate, tc.auc, tc.audit):
        assert_frame_equal(summary(zones).drop("site"), summary(clean).drop("site"), check_exact=True)


def test_an_integer_marker(data):
    whole = data.with_columns((pl.col("ptau217") * 1000).round())
    assert_frame_equal(chain(whole.cast({"ptau217": pl.Int32})).select(RESULTS), chain(whole).select(RESULTS))


@pytest.mark.slow
@pytest.mark.parametrize("by", ["site", []])
@pytest.mark.parametrize("marker", ["ptau217", ["ptau217", "gfap"]])
def test_wholly_empty_rows(data, by, marker, recwarn):
    lines = data.write_csv().splitlines()
    padded = pl.read_csv(io.StringIO("\n".join([*lines[:50], "," * 9, *lines[50:], "," * 9])))
    zones, expected = chain(padded, marker, by=by, validate=True), chain(data, marker, by=by, validate=True)
    assert zones.height == 402 * zones.height // padded.height
    for summary in (tc.evaluate, tc.cutoffs, tc.confusion, lambda f: tc.intervals(tc.cutoffs_empirical(f))):
        assert_frame_equal(summary(zones), summary(expected))
    assert_frame_equal(*(tc.evaluate(tc.cross_validate(frame, folds=2)) for frame in (zones, expected)))
    assert tc.audit(zones).filter(biomarker="ptau217")["n_empty"].sum() == 2
    assert not [w for w in recwarn if "no_site" in str(w.message)]


@pytest.mark.slow
@pytest.mark.parametrize("lazy", [False, True])
def test_any_column_name(data, clean, lazy, tmp_path):
    names = {
        "ptau217": "^p-tau [ng/L]$",
        "amyloid": "Aβ 'status'",
        "site": "^.*$",
        "age": "*",
        "sex": '"sex"',
        "id": "^id$",
    }
    frame = pl.DataFrame({names.get(column.name, column.name): column for column in data})
    frame = frame.lazy() if lazy else frame
    roles = {"by": "^.*$", "confounders": ["*", '"sex"', "egfr"], "outcome": "Aβ 'status'"}
    zones = tc.cutoffs_sensspec(tc.adjust(frame, "^p-tau [ng/L]$", **roles), sens_target=0.95, spec_target=0.95)
    assert_frame_equal(zones.lazy().select(RESULTS).collect(), clean.select(RESULTS))
    both = tc.cutoffs_empirical(frame, ["^p-tau [ng/L]$", "gfap"], "Aβ 'status'", by="^.*$", subject="^id$")
    for summary in (tc.compare, tc.auc, tc.audit, tc.dca, tc.confusion):
        assert summary(zones).lazy().collect().columns[:2] == ["biomarker", "^.*$"]
    assert tc.compare_biomarkers(both).lazy().collect().height == 6
    frozen = tc.classify(frame, "^p-tau [ng/L]$", cutoffs=tc.cutoffs(zones))
    assert frozen.lazy().collect()["zone"].equals(clean["zone"])
    tc.to_duckdb(zones, tmp_path / "a.duckdb", both, keep=["*"])
    assert tc.plot_sites(both).axes


def spoilt(name, text):
    return pl.when(ROW == 300).then(pl.lit(text)).otherwise(pl.col(name).cast(pl.String)).alias(name)


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        (spoilt("ptau217", "<0.05"), {}, r"'ptau217'.*site='S2'.*'<0.05'.*parse\(censored="),
        (spoilt("ptau217", "0,25"), {}, r"'0,25'.*parse\(decimal=\",\""),
        (spoilt("ptau217", "haemolysed"), {}, r"parse\(missing=\['haemolysed'\]"),
        (spoilt("ptau217", "1,262"), {}, "separate thousands"),
        (spoilt("age", ">89"), {}, r"'age'.*'>89'.*parse"),
        (pl.col("egfr").cast(pl.String).str.replace(".", ",", literal=True), {}, "decimal="),
        (pl.col("amyloid") + 1, {}, "labels 1, 2.*positive="),
        (labels("AD", "CN"), {}, "'AD.*'CN.*positive="),
        (labels("AD", "CN"), {"positive": "A.D."}, "'a.d.', which is not among"),
        (spoilt("amyloid", "MCI"), {"positive": 1}, "'MCI'.*S2.*negative="),
        (spoilt("amyloid", "unknown"), {}, "'unknown'.*S2.*positive=.*negative="),
        (pl.lit(0).alias("amyloid"), {}, "No group can be used.*0 cases"),
        (pl.lit(datetime.date(2020, 1, 1)).alias("age"), {}, "'age' is a date"),
        (pl.format("2020-01-{}", ROW % 20 + 10).alias("age"), {}, "'age' holds dates"),
        (pl.format("P{}", "id").alias("age"), {}, "'age' looks like an identifier"),
        (pl.col("id").alias("age"), {}, "'age' looks like an identifier"),
        (pl.when(ROW > 5).then("id").alias("id"), {"subject": "id"}, "'id' is missing in 5 row"),
    ],
)
def test_an_error_shows_the_values_and_gives_the_fix(data, change, options, message):
    with pytest.raises(tc.TwoCutoffError, match=message):
        adjust(data.with_columns(change), **options)


def test_named_labels(data, clean):
    for change, options in [
        (pl.col("amyloid") + 1, {"positive": 2}),
        (labels("AD", "CN"), {"positive": "ad"}),
        (labels("AD", "CN"), {"negative": "CN"}),
        (1 - pl.col("amyloid").alias("amyloid"), {"positive": False}),
        (labels("AD", "CN").fill_null("MCI"), {"positive": ["AD", "PCA"][:1], "negative": "CN"}),
    ]:
        assert_frame_equal(tc.evaluate(chain(data.with_columns(amyloid=change), **options)), tc.evaluate(clean))


def test_limits_are_refused_before_any_fit(monkeypatch):
    monkeypatch.setattr(Fitting, "fit", lambda *arguments: pytest.fail("a fit began"))
    big = tc.datasets.registry(1, 100_001)
    with pytest.raises(tc.DataError, match="100,001 groups; the limit is 100,000"):
        adjust(big, by="id")
    with pytest.raises(tc.DataError, match=r"1,001 categories.*limit is 1,000"):
        adjust(big.with_columns(sex=pl.format("k{}", ROW % 1001)))


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [0.05 - 0.05e-12, 1700 + 1700e-12, 0.3, -2, None, None, 999, 5]),
        ({"censored": "half", "missing": [999]}, [0.025, 1700 + 1700e-12, 0.3, -2, None, None, None, 2.5]),
        ({"censored": "null", "missing": ["999.0", -2]}, [None, None, 0.3, None, None, None, None, None]),
    ],
)
def test_parse(options, expected):
    text = pl.DataFrame({"x": ["<0.05", "> 1700", " 0.3", "−2", "n/a", None, "999", "≤5"]})
    assert text.select(pl.col("x").twocutoff.parse(**options))["x"].to_list() == expected


def test_parse_of_commas_words_and_numbers():
    def parsed(values, **options):
        return pl.LazyFrame({"x": values}).select(pl.col("x").twocutoff.parse(**options)).collect()["x"].to_list()

    assert parsed(["0,25", "<0,1", "QNS", "888,8"], decimal=",", missing=["qns", 888.8]) == [
        0.25,
        0.1 - 0.1e-12,
        None,
        None,
    ]
    assert parsed([1, -4, None], missing=[-4]) == [1, None, None]
    for values, decimal in ((["1.234"], ","), (["1,234"], "."), (["3 pg/mL"], ".")):
        with pytest.raises(tc.DataError, match=values[0]):
            parsed(values, decimal=decimal)


@pytest.mark.parametrize(
    ("column", "code", "suspected"),
    [
        ("ptau217", -4, True),
        ("ptau217", -1, True),
        ("ptau217", 888.8, True),
        ("age", 999, True),
        ("egfr", -9, True),
        ("apoe4", 99, True),
        ("apoe4", -9, True),
        ("age", 88, False),
        ("egfr", 99, False),
    ],
)
def test_missing_codes_are_reported_and_never_dropped(data, column, code, suspected, recwarn):
    coded = data.with_columns(pl.when(ROW.is_between(300, 302)).then(code).otherwise(column).alias(column))
    frame = tc.adjust(coded, "ptau217", "amyloid", [*CONFOUNDERS, "apoe4"], by="site")
    assert any("missing_codes at [biomarker='ptau217', site='S2']:" in str(w.message) for w in recwarn) == suspected
    assert tc.audit(frame)["missing_codes"].to_list() == ["", f"{column}={code} (3 rows)" * suspected]
    assert frame["adjusted_risk"].slice(300, 3).null_count() == 0


def test_sites_that_are_missing_or_spelt_two_ways(data):
    site = pl.when(ROW < 30).then(None).when(ROW < 60).then(pl.lit(" ")).when(ROW < 130).then(pl.lit("s1 "))
    with pytest.warns(tc.TwoCutoffWarning, match=r"(?s)similar_names at .*'S1'.*'s1 '.*no_site"):
        table = tc.audit(adjust(data.with_columns(site=site.otherwise("site"))))
    assert table.select("site", "n_rows").rows() == [("S1", 70), ("S2", 200), ("s1 ", 70), (None, 60)]


def test_audit_accounts_for_every_row(data, clean):
    table = tc.audit(clean, by=[]).row(0, named=True)
    used = data.drop_nulls(["ptau217", "amyloid"])
    assert (table["n_used"], table["cases"], table["n_no_marker"]) == (used.height, used["amyloid"].sum(), 24)
    assert table["n_rows"] == sum(
        table[f"n_{why}"] for why in ("used", "empty", "no_marker", "no_outcome", "incomplete")
    )
    with pytest.warns(tc.TwoCutoffWarning, match="visits_ignored"):
        visits = tc.audit(pl.concat([clean, clean.slice(1, 10)]), subject="id")
    assert visits["repeat_visits"].to_list() == [10, 0]
    floored = tc.audit(data.with_columns(pl.col("ptau217").clip(0.15)), biomarker="ptau217")
    assert floored["floor_share"].item() == pytest.approx((data["ptau217"] <= 0.15).mean())


@pytest.mark.slow
def test_long_columns_of_small_whole_numbers_give_the_same_result():
    """Above 100,000 rows they are held as bytes, which a site alone is not."""
    data = tc.datasets.registry(12, 9000).with_columns(
        pl.col("ptau217").round(2), pl.col("egfr").fill_null(0).clip(0, 255)
    )
    data = data.with_columns(
        pl.when(pl.col("egfr") > 0).then(pl.col("egfr").clip(60)).otherwise(0), pl.col("amyloid").fill_null(0)
    )
    among, alone = (
        tc.adjust(rows, "ptau217", "amyloid", ["age", "apoe4", "egfr"], by="site") for rows in (data, data.head(9000))
    )
    assert_frame_equal(among.head(9000), alone, check_exact=True)
    assert "egfr=0" in tc.audit(among)["missing_codes"][0]
