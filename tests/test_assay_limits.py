"""Heaps at an assay's limits, and the zones that they leave almost empty."""

import numpy as np
import polars as pl
import pytest
from populations import NORMAL, POPULATIONS

import twocutoff_polars as tc


def floored():
    """A tenth of the cases lie at the floor, and four stray values below it."""
    x = pl.when(pl.int_range(pl.len()) < 4).then(6.6).otherwise(pl.col("x").clip(6.7))
    return NORMAL.studies(1, 1300).with_columns(x=x)


@pytest.mark.parametrize(("way", "limit"), [(1, "floor"), (-1, "ceiling")])
def test_a_heap_is_seen_past_stray_values(way, limit):
    found = tc.audit(floored().with_columns(pl.col("x") * way), biomarker="x", outcome="ill")
    assert found[f"{limit}_share"].item() == (floored()["x"] == 6.7).mean()
    assert found["flags"].item() == f"assay_{limit}"


@pytest.mark.parametrize("step", [0.25, 0.5, 1])
@pytest.mark.parametrize("population", POPULATIONS)
def test_coarse_rounding_is_no_heap(population, step):
    rows = population.studies(50, 400).with_columns((pl.col("x") / step).round())
    lowest = rows.group_by("study").agg(share=(pl.col("x") == pl.min("x")).mean()).sort("study")["share"]
    found = tc.audit(rows, biomarker="x", by="study")
    assert not found.filter(lowest < 0.05)["flags"].str.contains("assay").any()


def test_a_zone_of_stray_values_is_flagged():
    with pytest.warns(tc.TwoCutoffWarning, match="empty_zone"):
        zones = tc.cutoffs_empirical(floored(), "x", "ill")
    assert (zones["zone"] == "Negative").sum() == 4


@pytest.mark.parametrize("outcome", ["ill", None])
def test_a_zone_that_is_small_for_a_rare_disease_is_not(outcome):
    zones = tc.classify(NORMAL.studies(1, 20_000, prevalence=0.003), "x", 6.4, 9, outcome=outcome)
    assert np.mean((zones["zone"] == "Positive").to_numpy()) < 0.003
    assert set(zones["cutoff_flags"]) == {""}
