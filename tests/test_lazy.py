import os
import re

import polars as pl
import pytest
from polars.testing import assert_frame_equal
from support import adjust, python

import twocutoff_polars as tc
from twocutoff_polars._model.fitting import Fitting

ENGINES = pytest.mark.parametrize("engine", ["in-memory", "streaming"])


@pytest.fixture
def fits(monkeypatch):
    """The number of rows in each fit that runs."""
    seen, run = [], Fitting.run
    monkeypatch.setattr(Fitting, "run", lambda self, *a, **k: seen.append(self.table.height) or run(self, *a, **k))
    return seen


@ENGINES
def test_nothing_is_fitted_before_collect_and_a_branched_plan_fits_once(registry, fits, engine):
    adjusted = adjust(registry.lazy())
    plan = pl.concat([adjusted.twocutoff.compare(), adjusted.twocutoff.cutoffs_empirical().twocutoff.evaluate()])
    plan.collect_schema()
    assert fits == []
    assert plan.collect(engine=engine).height == 9
    assert fits == [1500]


def test_an_output_of_several_lazy_frames_fits_once(registry, fits, tmp_path):
    adjusted = adjust(registry.lazy())
    tc.to_duckdb(tc.cutoffs_percentile(adjusted), tmp_path / "a.duckdb", tc.cutoffs_sensspec(adjusted))
    assert fits == [1500]


@ENGINES
@pytest.mark.parametrize(
    "later",
    [
        lambda f: f.head(7),
        lambda f: f.filter(pl.col("age") > 80),
        lambda f: f.filter(site="S2").select("id", "zone"),
        lambda f: f.filter(pl.col("zone") == "Positive").slice(3, 5),
    ],
)
def test_a_later_filter_or_head_never_changes_what_is_fitted(registry, zones, fits, engine, later, tmp_path):
    registry.write_parquet(path := tmp_path / "registry.parquet", row_group_size=100)
    plan = later(adjust(pl.scan_parquet(path)).twocutoff.cutoffs_percentile())
    assert_frame_equal(plan.collect(engine=engine), later(zones))
    assert fits == [1500]


@pytest.mark.parametrize(("marker", "needed"), [("ptau217", 6), (["ptau217", "gfap"], 7)])
def test_only_the_needed_parquet_columns_are_read(registry, tmp_path, marker, needed):
    registry.write_parquet(path := tmp_path / "registry.parquet")
    plan = adjust(pl.scan_parquet(path), marker).twocutoff.cutoffs_percentile().twocutoff.evaluate()
    assert set(re.findall(r"PROJECT (\S+) COLUMNS", plan.explain())) == {f"{needed}/10"}


@ENGINES
def test_errors_and_warnings_keep_their_type_through_the_engine(registry, engine):
    with pytest.raises(tc.DataError, match="positive="):
        adjust(registry.lazy().with_columns(pl.col("amyloid") + 1)).collect(engine=engine)
    with pytest.warns(tc.TwoCutoffWarning, match="too_few"):
        adjust(registry.lazy().head(505)).collect(engine=engine)


@pytest.mark.slow
@ENGINES
def test_no_deadlock_with_one_polars_thread(engine):
    code = f"""
import twocutoff_polars as tc
data = tc.datasets.registry(2, 140_000).lazy()
zones = data.twocutoff.adjust("ptau217", "amyloid", ["sex"], by="site").twocutoff.cutoffs_sensspec()
print(zones.twocutoff.evaluate().collect(engine="{engine}").height)"""
    assert python(code, env={**os.environ, "POLARS_MAX_THREADS": "1"}, timeout=120) == "2\n"


def test_roles_survive_filters_joins_parquet_and_csv(zones, tmp_path):
    zones.write_parquet(tmp_path / "z.parquet")
    zones.write_csv(tmp_path / "z.csv")
    joined = zones.join(pl.DataFrame({"site": ["S1", "S2", "S3"], "region": "north"}), on="site")
    for frame in (pl.scan_parquet(tmp_path / "z.parquet"), pl.scan_csv(tmp_path / "z.csv"), joined.lazy()):
        assert_frame_equal(tc.evaluate(frame).collect(), tc.evaluate(zones))
    assert_frame_equal(tc.evaluate(zones.filter(site="S2")), tc.evaluate(zones).filter(site="S2"))
    assert tc.evaluate(zones.clear()).schema == tc.evaluate(zones).schema


def test_importing_loads_no_heavy_library():
    heavy = "{'numpy', 'xgboost', 'scipy', 'sklearn', 'duckdb', 'matplotlib', 'pandas', 'pyarrow', 'statsmodels'}"
    code = f"import sys, twocutoff_polars; print({heavy} & set(sys.modules))"
    assert python(code) == "set()\n"


def test_the_namespace_offers_every_function_of_a_frame(registry):
    assert {"adjust", "fit", "evaluate", "plot", "to_duckdb"} <= set(dir(registry.twocutoff))
    assert "confounders" in registry.twocutoff.adjust.__doc__
    with pytest.raises(AttributeError, match="Did you mean 'evaluate'"):
        registry.twocutoff.evalute()
