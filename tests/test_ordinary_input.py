"""Missing values of any bits, labels that look like something else, ordered levels, and absurd sizes."""

import ast
import io
import re

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from polars.testing import assert_frame_equal

import twocutoff_polars as tc
from twocutoff_polars._stats.sample import Sample

GRADES = ["none", "mild", "moderate", "severe"]
# As a null is read, as 0/0 gives it, as CUDA gives it, and R's NA.
NANS = [0x7FF8000000000000, 0xFFF8000000000000, 0x7FFFFFFFE0000000, 0x7FF00000000007A2]


@pytest.fixture(scope="module")
def rows():
    return tc.datasets.registry(2, 300, seed=1)


def with_nan(column, bits):
    values = column.cast(pl.Float64).to_numpy().copy()
    values[::5] = np.array([bits], np.uint64).view(float)[0]
    return pl.Series(column.name, values)


@pytest.mark.slow
@pytest.mark.parametrize("bits", NANS)
def test_any_nan_is_a_null(rows, bits):
    coded = rows.with_columns(with_nan(rows["egfr"], bits), with_nan(rows["ptau217"].round(2).reverse(), bits))
    one, other = (
        tc.cross_validate(tc.cutoffs_sensspec(tc.adjust(frame, "ptau217", "amyloid", ["age", "egfr"], validate=True)))
        for frame in (coded, coded.fill_nan(None))
    )
    assert_frame_equal(one.fill_nan(None), other, check_exact=True)
    assert tc.compare_rules(one, other)["difference"].drop_nulls().abs().max() == 0


def test_the_hash_of_a_row_does_not_see_the_bits_of_a_nan():
    column = np.array([0x7FC00000, 0xFFC00000, 0x7FFFFFFF], np.uint32).view(np.float32)
    assert len(set(Sample(np.zeros(3), np.zeros(3, np.int8), (column,), (False,)).digest())) == 1


@pytest.mark.parametrize("name", ["Na", "NA", "Null"])
@pytest.mark.parametrize("long", [False, True])
def test_a_biomarker_may_have_any_name(rows, name, long):
    rows, roles = rows.rename({"ptau217": name, "gfap": "K"}), {"biomarker": [name, "K"]}
    if long:
        rows = rows.unpivot([name, "K"], index=["id", "amyloid"], variable_name="assay")
        roles = {"biomarker": "value", "biomarker_name": "assay"}
    model = tc.fit(rows, outcome="amyloid", direction={name: "higher"}, **roles)
    zones = tc.cutoffs_empirical(model.data)
    table = pl.read_csv(tc.cutoffs(zones).write_csv().encode())
    assert set(table["biomarker"]) == {name, "K"}
    assert tc.classify(rows, cutoffs=table, **roles)["zone"].equals(zones["zone"])
    assert model.predict(rows)["adjusted_risk"].count() == zones["zone"].count()


@pytest.mark.slow
@pytest.mark.parametrize("source", ["enum", "pandas", "arrow"])
def test_ordered_levels_keep_their_order(rows, source, tmp_path):
    plain = rows.with_columns(grade=pl.Series(np.resize(GRADES, rows.height)))
    frame = plain.cast({"grade": pl.Enum(GRADES)})
    if source != "enum":
        frame = plain.to_pandas().assign(grade=lambda own: pd.Categorical(own["grade"], GRADES, ordered=True))
        frame = pa.Table.from_pandas(frame) if source == "arrow" else frame
    model = tc.fit(frame, "ptau217", "amyloid", ["grade"])
    assert model.data["adjusted_risk"].equals(tc.adjust(plain, "ptau217", "amyloid", ["grade"])["adjusted_risk"])
    model.save(tmp_path / "model.zip")
    zones = tc.cutoffs_empirical(model.data, vary_with="grade")
    shown = [
        tc.cohort(zones)["level"],
        tc.evaluate(zones, by="grade")["grade"],
        tc.cutoffs(zones)["grade_is"],
        tc.load(tmp_path / "model.zip").effects()["level"],
    ]
    assert [levels.drop_nulls().unique(maintain_order=True).to_list() for levels in shown] == [GRADES] * 4
    assert set(tc.compare_groups(zones, "grade")["versus"]) == {"none"}


def test_pandas_intervals_and_ordered_biomarkers_keep_their_order(rows):
    frame = rows.to_pandas().assign(band=lambda own: pd.cut(own["egfr"], [5, 70, 100, 300]))
    found = tc.auc(frame.dropna(subset="band"), biomarker="ptau217", outcome="amyloid", by="band")
    assert found["band"].to_list() == ["(5, 70]", "(70, 100]", "(100, 300]"]
    long = rows.unpivot(["ptau217", "gfap"], index="amyloid").cast({"variable": pl.Enum(["ptau217", "gfap"])})
    found = tc.auc(long, biomarker="value", biomarker_name="variable", outcome="amyloid")
    assert found["biomarker"].to_list() == ["ptau217", "gfap"]


def test_a_row_without_a_marker_raises_no_flag(rows):
    unused = pl.col("id") < 4
    coded = rows.with_columns(
        age=pl.when(unused).then(999).otherwise("age"), sex=pl.when(unused).then(pl.lit("f")).otherwise("sex")
    )
    assert set(tc.adjust(coded, "ptau217", "amyloid", ["age", "sex"])["fit_flags"]) == {"missing_codes,similar_names"}
    coded = coded.with_columns(ptau217=pl.when(~unused).then("ptau217"))
    assert set(tc.adjust(coded, "ptau217", "amyloid", ["age", "sex"])["fit_flags"]) == {""}


@pytest.mark.parametrize(
    ("read", "advice"),
    [
        (lambda text: pl.read_csv(text.encode()), "skip_rows=1"),
        (lambda text: pd.read_csv(io.StringIO(text)), r"with skiprows=1\."),
        (lambda text: pl.read_csv(text.encode(), new_columns=["Title", "__UNNAMED__1"]), r"with read_options=.*1"),
    ],
)
def test_the_advice_on_a_title_fits_the_reader(read, advice):
    with pytest.raises(tc.OptionError, match=advice):
        tc.classify(read("Title,\ncode,tau\nk1,1.5\n"), "tau", 1, 2)


def test_a_correction_is_advised_only_where_it_can_work():
    rows = tc.datasets.registry(1, 3000).with_columns(pet=pl.when(pl.col("ptau217") > 0.25).then("amyloid"))
    with pytest.raises(tc.DataError, match="no correction can reach") as stop:
        tc.cutoffs_empirical(rows, "ptau217", "pet")
    assert '"correct"' not in str(stop.value)


@pytest.mark.parametrize("code", [2.0**127, 2.0**1023, -1e300])
@pytest.mark.parametrize("column", ["ptau217", "egfr"])
def test_an_absurd_value_is_refused_with_advice_that_works(rows, code, column):
    coded = rows.with_columns(pl.when(pl.col("id") < 4).then(code).otherwise(column).alias(column))
    with pytest.raises(tc.DataError, match=f"{column}.* or more in size") as stop:
        tc.adjust(coded, "ptau217", "amyloid", ["egfr"])
    codes = ast.literal_eval(re.search(r"missing=(\[.*\])", str(stop.value))[1])
    cleaned = coded.with_columns(pl.col(column).twocutoff.parse(missing=codes))
    assert cleaned[column].equals(rows.select(pl.when(pl.col("id") >= 4).then(column).cast(pl.Float64)).to_series())


@pytest.mark.parametrize(
    "call",
    [
        lambda rows: tc.cutoffs_empirical(rows.clear(), "ptau217", "amyloid", vary_with="egfr"),
        lambda rows: tc.adjust(rows.with_columns(pl.col("ptau217") * 1e-200), "ptau217", "amyloid"),
        lambda rows: tc.adjust(rows.with_columns(w=10.0 ** (pl.col("id") % 20)), "ptau217", "amyloid", weights="w"),
        lambda rows: tc.adjust(rows, "ptau217", "amyloid", xgb_params={"alpha": 1e300}),
        lambda rows: tc.adjust(rows, "ptau217", "amyloid", xgb_params={"lambda": 1e-300}),
        lambda rows: tc.auc(rows, biomarker="ptau217", outcome="amyloid", level=1 - 1e-16),
        lambda rows: tc.sample_size(0.95, 0.85, alpha=1e-17),
        lambda rows: tc.sample_size(0.95, 0.85, prevalence=1e-300),
        lambda rows: tc.transfer(rows.rename({"site": "flags"}), "ptau217", "gfap", cutoffs=(0.2, 0.3), by="flags"),
        lambda rows: tc.cutoffs_empirical(
            rows.rename({"site": "sex_is"}), "gfap", "amyloid", by="sex_is", vary_with="sex"
        ),
    ],
)
def test_input_past_a_limit_gets_one_of_our_errors(rows, call):
    with pytest.raises(tc.TwoCutoffError):
        call(rows)
