"""Frames as pandas, DuckDB and spreadsheets hand them over."""

import datetime
import decimal
import io
import re

import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pytest
from polars.testing import assert_frame_equal
from support import MARKERS, needs_data, real

import twocutoff_polars as tc

N = 240
RNG = np.random.default_rng(0)
ILL = np.arange(N) % 2
ROWS = {"x": np.exp(RNG.normal(ILL, 0.6)).round(3), "y": ILL, "age": RNG.integers(50, 90, N)}
HALVES = np.arange(N) // (N // 2)
ODD = {
    "mixed": pd.Series([9, "20 or more"] * (N // 2)),
    "bytes": pd.Series([b"East", b"West"]).take(HALVES).to_numpy(),
    "latin-1": pd.Series([b"Malm\xf6", b"Lund"]).take(HALVES).to_numpy(),
    "intervals": pd.cut(ROWS["age"], [0, 70, 100]),
    "periods": pd.period_range("2020-01", periods=2, freq="M").take(HALVES),
    "durations": pd.to_timedelta(HALVES, unit="D"),
    "times": [datetime.time(8 + half) for half in HALVES],
    "zoned": pd.to_datetime(HALVES, unit="D", utc=True),
    "huge": [10**30 + int(half) for half in HALVES],
    "complex": HALVES * 1j,
    "sparse": pd.arrays.SparseArray(HALVES),
    "lists": [[half, "a"] for half in HALVES],
    "dicts": [{"a": int(half)} for half in HALVES],
    "decimals": [decimal.Decimal(int(half)) / 4 for half in HALVES],
    "halves": HALVES.astype(np.float16),
    "labelled": pd.Categorical([1.0, "Refused"] * (N // 2)),
    "nothing": [None] * N,
}


def pair(frame, **roles):
    return tc.cutoffs(tc.cutoffs_empirical(frame, "x", "y", **roles)).select("c_L", "c_H").row(0)


def test_an_unused_column_never_matters():
    expected = pair(pl.DataFrame(ROWS))
    frame = pd.DataFrame({**ROWS, **ODD, 7: 1}).set_index("age")
    assert pair(pd.concat([frame, frame[["mixed"]]], axis=1)) == expected
    odd = "INTERVAL 1 MONTH AS a, union_value(n := 1) AS b, uuid() AS c, 1::HUGEINT AS d, 1 AS e, 2 AS e"
    assert pair(duckdb.from_df(pd.DataFrame(ROWS)).select(f"*, {odd}")) == expected


@pytest.mark.slow
@pytest.mark.parametrize("kind", ODD)
@pytest.mark.parametrize("role", ["biomarker", "outcome", "by", "subject", "confounders", "biomarker_name", "keep"])
def test_any_column_in_any_role_works_or_gets_our_error(kind, role):
    frame = pd.DataFrame({**ROWS, "odd": ODD[kind]})
    roles = {"biomarker": "x", "outcome": "y"} | ({} if role == "keep" else {role: "odd"})
    try:
        zones = tc.cutoffs_empirical(tc.adjust(frame, **roles))
        tc.to_duckdb(zones, connection := duckdb.connect(), keep=["odd"] if role == "keep" else [])
    except tc.TwoCutoffError as error:
        refused = str(error)
    else:
        refused = None
        assert connection.sql("SELECT count(*) FROM tc_subjects").fetchall() == [(N,)]
    assert refused is None or (role != "keep" and re.search("'odd'|No group can be used", refused))


def test_bytes_are_text():
    frame = pd.DataFrame({**ROWS, "site": ODD["bytes"], "y": np.where(ILL, b"AD ", b"CN ")})
    assert tc.cutoffs(tc.cutoffs_empirical(frame, "x", "y", by="site", positive="AD"))["site"].to_list() == [
        "East",
        "West",
    ]
    with pytest.raises(tc.DataError, match="encoding="):
        pair(frame.assign(site=ODD["latin-1"]), by="site", positive="AD")


@pytest.mark.parametrize("word", ["NA", " n/a", "#N/A", "#DIV/0!", "#VALUE!", "#NAME?", "#WERT!", ".", ".b", "<NA>"])
def test_text_for_missing_means_the_same_in_every_role(word):
    clean = pl.DataFrame({**ROWS, "site": HALVES, "sex": RNG.choice(["F", "M"], N)}).with_row_index("row")
    gaps = [pl.when(pl.col("row") % 23 != place).then(name).alias(name) for place, name in enumerate(clean.columns[1:])]
    clean = clean.with_columns(gaps)
    text = clean.with_columns(pl.exclude("row").cast(pl.String).fill_null(word))
    found, expected = (tc.adjust(frame, "x", "y", ["age", "sex"], by="site") for frame in (text, clean))
    assert found["adjusted_risk"].equals(expected["adjusted_risk"])
    assert_frame_equal(tc.audit(found).drop("site"), tc.audit(expected).drop("site"))
    with pytest.raises(tc.DataError, match="subject 'sex' is missing"):
        tc.adjust(text, "x", "y", subject="sex")


@pytest.mark.parametrize(
    ("text", "typed"),
    [
        (["007", "012"], [7, 12]),
        (["1.50", "2.00"], [1.5, 2.0]),
        (["FALSE", "TRUE"], [False, True]),
        (["2020-01-01", "2021-01-01"], [datetime.datetime(2020, 1, 1), datetime.datetime(2021, 1, 1)]),
        (["9007199254740992", "9007199254740993"], [2**53, 2**53 + 1]),
    ],
)
def test_a_key_is_the_same_whatever_type_was_guessed(text, typed):
    frames = [pl.DataFrame(ROWS).with_columns(site=pl.Series(labels).gather(HALVES)) for labels in (text, typed)]
    for first, second in (frames, frames[::-1]):
        model, zones = tc.fit(first, "x", "y", by="site"), tc.cutoffs_empirical(first, "x", "y", by="site")
        assert model.predict(second)["adjusted_risk"].equals(model.predict(first)["adjusted_risk"])
        assert tc.classify(second, "x", cutoffs=tc.cutoffs(zones))["c_L"].equals(zones["c_L"])


def test_a_category_is_the_same_whatever_type_was_guessed():
    grade = pl.Series(["01", "02", "X"]).gather(np.where(RNG.random(N) < 0.6, ILL, 2))
    rows = pl.DataFrame(ROWS).with_columns(grade=grade, carrier=(grade == "02").cast(pl.String).str.to_uppercase())
    known = rows.filter(pl.col("grade") != "X")
    typed = known.with_columns(pl.col("grade").cast(pl.Float64), pl.col("carrier") == "TRUE")
    model = tc.fit(rows, "x", "y", ["grade", "carrier"])
    assert_frame_equal(*(model.predict(frame).select("adjusted_risk", "fit_flags") for frame in (typed, known)))
    assert_frame_equal(*(tc.adjust(frame, "x", "y", "carrier")["adjusted_risk"].to_frame() for frame in (typed, known)))


def test_different_labels_never_merge():
    rows = pl.DataFrame(ROWS).with_columns(site=pl.Series(["1.1", "1.10"]).gather(HALVES))
    table = tc.cutoffs(tc.cutoffs_empirical(rows, "x", "y", by="site"))
    assert tc.classify(rows, "x", cutoffs=table.head(1))["zone"].count() == N // 2
    for frame, cutoffs in ((rows.cast({"site": float}), table), (rows, table.head(1).cast({"site": float}))):
        with pytest.raises(tc.DataError, match="Read it as text in both"):
            tc.classify(frame, "x", cutoffs=cutoffs)


@pytest.mark.parametrize(
    ("word", "zone"), [("<LOD", "Negative"), ("BLQ", "Negative"), ("not detected", "Negative"), (">ULOQ", "Positive")]
)
def test_following_the_advice_keeps_the_results(word, zone):
    rows = pl.DataFrame(ROWS).with_columns(
        x=pl.when(pl.int_range(N) < 9).then(pl.lit(word)).otherwise(pl.col("x").cast(str))
    )
    for attempt in (lambda: pair(rows), lambda: rows.select(pl.col("x").twocutoff.parse())):
        with pytest.raises(tc.DataError) as error:
            attempt()
        advice = re.search(r"pl\.col\('x'\)\.twocutoff\.parse\(.*?\)", str(error.value))[0]
        assert set(tc.cutoffs_empirical(rows.with_columns(eval(advice)), "x", "y")["zone"].head(9)) == {zone}


@pytest.mark.parametrize("grades", [["neg", "trace", "1+", "2+"], ["0", "1", "2", "3+"], ["low", "mid", "high", "top"]])
def test_grades_are_an_order(grades):
    rows = pl.DataFrame(ROWS).with_columns(x=pl.Series(grades).gather(ILL * 2 + HALVES))
    with pytest.raises(tc.DataError, match=r"values=\{.*in their order") as error:
        pair(rows)
    assert "missing=" not in str(error.value)
    assert pair(
        rows.with_columns(pl.col("x").twocutoff.parse(values={g: i for i, g in enumerate(grades) if not g.isdigit()}))
    ) == (1.5, 1.5)


def test_a_censored_value_lies_beyond_its_limit_also_after_a_csv():
    lab = pl.DataFrame({"x": ["<4", "≤4", "4", "60", ">=60", ">60"]}).with_columns(pl.col("x").twocutoff.parse())
    for frame in (lab, lab.with_columns(pl.col("x").round_sig_figs(15))):
        assert tc.classify(frame, "x", 4, 60)["zone"].to_list() == ["Negative", *["Indeterminate"] * 4, "Positive"]


@pytest.mark.slow
@pytest.mark.parametrize("code", [101, 32741, 2147483621, -9e29, 16.0**-65, 123456.7])
@pytest.mark.parametrize("column", ["x", "z"])
def test_codes_from_stata_and_sas_and_absurd_values_are_flagged_and_break_nothing(code, column, tmp_path):
    rows = pl.DataFrame(ROWS).with_columns(z=pl.col("x").reverse())
    coded = rows.with_columns(pl.when(pl.int_range(N) < 12).then(code).otherwise(column).alias(column))
    zones = tc.cutoffs_sensspec(tc.adjust(coded, "x", "y", ["z"]))
    assert "missing_codes" in tc.evaluate(zones)["flags"].item()
    assert zones["adjusted_risk"].is_between(0, 1).all(ignore_nulls=False)
    printed = float(re.fullmatch(rf"{column}=(.*) \(12 rows\)", tc.audit(zones)["missing_codes"].item())[1])
    assert coded.select(pl.col(column).twocutoff.parse(missing=[printed]))[column].null_count() == 12
    if abs(code) > 1e29:
        tc.report(zones, tmp_path / "report.html")


@pytest.mark.parametrize("spread", [0.3, 1, 3])
def test_a_long_tail_is_not_absurd(spread):
    rng = np.random.default_rng(1)
    rows = pl.DataFrame({"x": np.exp(rng.normal(0, spread, 60_000)), "study": np.arange(60_000) // 60})
    assert (tc.audit(rows, biomarker="x", by="study")["missing_codes"] != "").mean() <= 0.002


@needs_data
@pytest.mark.parametrize(("name", "column"), MARKERS)
def test_no_real_marker_has_an_absurd_value(name, column):
    data, roles = real(name, column)
    assert re.fullmatch(r"|.*=0 \(\d+ rows?\)", tc.audit(data, **roles)["missing_codes"].item())


def test_names_are_found_whatever_their_case_and_padding():
    rows = pl.DataFrame(ROWS).with_columns(site=HALVES)
    loud = rows.rename({"x": "\ufeffX", "y": " y ", "age": "AGE", "site": "Site"})
    model = tc.fit(rows, "x", "y", ["age"], by="site")
    assert tc.adjust(loud, "x", "y", ["age"], by="site", direction={"x": "higher"})["adjusted_risk"].equals(
        model.data["adjusted_risk"]
    )
    assert model.predict(loud)["adjusted_risk"].equals(model.predict(rows)["adjusted_risk"])
    assert model.cutoffs_for(loud.head(1))["c_L"].equals(model.cutoffs_for(rows.head(1))["c_L"])
    zones = tc.cutoffs_empirical(model.data)
    assert tc.classify(loud, "x", cutoffs=tc.cutoffs(zones).rename(str.upper))["zone"].equals(zones["zone"])
    with pytest.raises(tc.OptionError, match="lacks"):
        tc.adjust(loud.with_columns(Age=1), "x", "y", ["age"])


@pytest.mark.parametrize("read", [lambda text: pl.read_csv(text.encode()), lambda text: pd.read_csv(io.StringIO(text))])
def test_a_misread_file_is_named_as_such(read):
    for separator in ";\t|":
        with pytest.raises(tc.OptionError, match=re.escape(f"separator={separator!r}")):
            pair(read(pl.DataFrame(ROWS).write_csv(separator=separator)))
    with pytest.raises(tc.OptionError, match=r"title above its header.*skip_?rows=2"):
        pair(read("Memory clinic export,,\nMarch,,\n" + pl.DataFrame(ROWS).write_csv()))


def test_numbers_below_a_date_do_not_become_dates():
    rows = pd.DataFrame({"x": [0.1, 0.5], "age": [pd.Timestamp(1950, 3, 1).to_pydatetime(), 82.5]})
    assert tc.classify(rows, "x", 0.2, 0.4)["age"][1] == "82.5"
    with pytest.raises(tc.DataError, match="dates among its numbers") as error:
        tc.classify(rows, "age", 0.2, 0.4)
    assert "1950" not in str(error.value)


@pytest.mark.parametrize("word", ["OOR >", "saturated", "Undetermined", "nicht nachweisbar"])
def test_an_unknown_word_is_never_suggested_as_missing(word):
    with pytest.raises(tc.DataError, match=r"values=\{") as error:
        tc.classify(pl.DataFrame({"x": ["0.1", "0.3", word]}), "x", 0.2, 0.4)
    assert "missing=" not in str(error.value)


def test_the_zero_of_a_sas_transport_file_is_a_control():
    rows = pl.DataFrame({"x": [1, 2, 3, 4], "ill": [5.397605346934028e-79, 1.0] * 2})
    assert tc.auc(rows, biomarker="x", outcome="ill")["auc"].item() == 0.75


def test_old_macintosh_line_ends_are_named():
    with pytest.raises(tc.OptionError, match="carriage return"):
        tc.cutoffs_empirical(pl.read_csv(b"x,ill\r1,0\r2,1\r"), "ill", "x")
