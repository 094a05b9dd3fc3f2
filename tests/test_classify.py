"""Fixed cutoffs, and the zone rule on every path."""

import itertools
import math

import duckdb
import numpy as np
import polars as pl
import pytest
from support import adjust, binormal

import twocutoff_polars as tc

LOW, HIGH = 0.223, 0.378
EDGES = [v for c in (LOW, HIGH) for v in (math.nextafter(c, 0), c, math.nextafter(c, 1))]
VALUES = [*EDGES, -1.0, 0.3, 7.0, None, math.nan, math.inf, -math.inf]


@pytest.fixture(scope="module")
def sql():
    with duckdb.connect() as connection:
        tc.classify(binormal(5, 5), "x", 0, 1).twocutoff.to_duckdb(connection)
        yield connection


def plain_rule(value, low, high, direction, closed):
    if value is None or not math.isfinite(value):
        return None
    if pl.Series([value]).is_between(low, high, closed=closed).item() or (value == low == high and closed == "none"):
        return "Indeterminate"
    below = value < low or (value == low and closed in ("right", "none"))
    return "Negative" if below == (direction == "higher") else "Positive"


@pytest.mark.parametrize(
    ("direction", "closed"), list(itertools.product(["higher", "lower"], ["both", "left", "right", "none"]))
)
@pytest.mark.parametrize(("low", "high"), [(LOW, HIGH), (LOW, LOW), (-math.inf, HIGH), (LOW, math.inf)])
def test_every_path_agrees_on_boundaries_adjacent_doubles_and_missing_values(sql, direction, closed, low, high):
    frame = pl.DataFrame({"x": VALUES, "id": range(len(VALUES))})
    expected = [plain_rule(value, low, high, direction, closed) for value in VALUES]
    options = {"direction": direction, "closed": closed}
    assert tc.classify(frame, "x", low, high, **options)["zone"].to_list() == expected
    assert frame.select(pl.col("x").twocutoff.zone(low, high, **options))["x"].to_list() == expected
    columns = frame.lazy().with_columns(a=low, b=high, way=pl.lit(direction))
    by_column = pl.col("x").twocutoff.zone("a", pl.col("b"), direction=pl.col("way"), closed=closed)
    assert columns.select(by_column).collect()["x"].to_list() == expected
    sql.register("rows", frame.to_arrow())
    query = "SELECT tc_zone(x, ?, ?, direction := ?, closed := ?) FROM rows ORDER BY id"
    assert [zone for (zone,) in sql.execute(query, [low, high, direction, closed]).fetchall()] == expected


def test_a_float32_lies_on_the_cutoff_that_it_prints_as(sql):
    frame = pl.DataFrame({"x": pl.Series([LOW, HIGH], dtype=pl.Float32)})
    assert frame.select(pl.col("x").twocutoff.zone(LOW, np.float32(HIGH)))["x"].to_list() == ["Indeterminate"] * 2
    query = "SELECT tc_zone(0.223::FLOAT, 0.223, 0.378), tc_zone(0.378::FLOAT, 0.223, 0.378), tc_zone(1, 0.223, 0.378)"
    assert sql.execute(query).fetchall() == [("Indeterminate", "Indeterminate", "Positive")]


def test_missing_or_crossed_cutoffs_give_no_zone(sql):
    frame = pl.DataFrame({"x": 0.5, "a": [None, 0.0, math.nan, 0.0, 2.0], "b": [1.0, None, 1.0, math.nan, 1.0]})
    assert frame.select(pl.col("x").twocutoff.zone("a", "b"))["x"].null_count() == 5
    sql.register("rows", frame.to_arrow())
    assert sql.execute("SELECT count(tc_zone(x, a, b)) FROM rows").fetchall() == [(0,)]
    with pytest.raises(duckdb.Error, match="direction must be"):
        sql.execute("SELECT tc_zone(1, 0, 2, direction := 'up')").fetchall()


def test_frozen_cutoffs_give_the_same_zones_also_after_a_csv(registry, tmp_path):
    markers = ["ptau217", "ab_ratio"]
    derived = tc.cutoffs_sensspec(adjust(registry, markers))
    tc.cutoffs(derived).write_csv(tmp_path / "cutoffs.csv")
    for table in (tc.cutoffs(derived), pl.scan_csv(tmp_path / "cutoffs.csv")):
        again = tc.classify(registry, markers, cutoffs=table)
        assert again.select("zone", "direction", "c_L").equals(derived.select("zone", "direction", "c_L"))


def test_a_site_that_the_table_lacks_gets_null_zones_and_a_warning(registry, zones):
    with pytest.warns(tc.TwoCutoffWarning, match="no_cutoffs at .*S3"):
        frame = tc.classify(registry, "ptau217", cutoffs=tc.cutoffs(zones).head(2), outcome="amyloid")
    assert frame.group_by("site").agg(pl.col("zone").null_count()).sort("site")["zone"].to_list() == [0, 0, 500]
    assert tc.evaluate(frame)["n_excluded"][2] == 500


def test_keys_match_across_types():
    frame = pl.DataFrame({"site": [1.0, 2.0], "x": [5.5, 5.5]})
    table = pl.DataFrame({"site": ["1", "2"], "c_L": [6, 1], "c_H": [7, 2]})
    assert tc.classify(frame, "x", cutoffs=table)["zone"].to_list() == ["Negative", "Positive"]


def test_where_the_direction_comes_from(registry):
    adjusted = adjust(registry, "ab_ratio")
    assert tc.classify(registry, "ab_ratio", 0.08, 0.09)["direction"][0] == "higher"
    assert tc.classify(adjusted, "ab_ratio", 0.08, 0.09)["direction"][0] == "lower"
    with pytest.warns(tc.TwoCutoffWarning, match="opposite_direction"):
        obeyed = tc.classify(adjusted, "ab_ratio", 0.08, 0.09, direction="higher")
    assert obeyed.filter(pl.col("ab_ratio") > 0.09)["zone"].unique().to_list() == ["Positive"]
    with pytest.raises(tc.OptionError, match="contradicts"):
        tc.classify(registry, "ab_ratio", cutoffs=tc.cutoffs(tc.cutoffs_empirical(adjusted)), direction="higher")


def test_cutoffs_are_not_applied_to_the_wrong_thing(registry, adjusted, zones):
    on_risk = tc.cutoffs_empirical(adjusted, "adjusted_risk")
    assert tc.classify(adjusted, "adjusted_risk", cutoffs=tc.cutoffs(on_risk))["zone"].equals(on_risk["zone"])
    for frame, marker, table, message in [
        (adjusted, "ptau217", tc.cutoffs(on_risk), "apply to risk"),
        (adjusted, "adjusted_risk", tc.cutoffs(zones), "apply to the biomarker"),
        (registry, "gfap", tc.cutoffs(zones), "is for 'ptau217', not for 'gfap'"),
        (registry, "ptau217", pl.concat([tc.cutoffs(zones)] * 2), "more than one row"),
    ]:
        with pytest.raises(tc.TwoCutoffError, match=message):
            tc.classify(frame, marker, cutoffs=table)
