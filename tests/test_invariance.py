"""Things that must change no result."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import duckdb
import numpy as np
import polars as pl
import pytest
from cohorts import CONFOUNDERS as NOISE
from cohorts import cohort
from polars.testing import assert_frame_equal
from support import RESULTS, adjust, chain

import twocutoff_polars as tc

SEEDS = pytest.mark.parametrize("seed", range(3))
OPTIONS = [{}, {"validate": True}, {"validate": True, "subject": "person"}]
STEPS = [
    tc.cutoffs_percentile,
    tc.cutoffs_sensspec,
    lambda frame: tc.cutoffs_empirical(frame, sens_target=0.8, spec_target=0.8, confidence=0.9),
    lambda frame: tc.cutoffs_empirical(frame, npv_target=0.97, ppv_target=0.9),
]


def draw(seed):
    """Rounded markers, so that there are ties, and one confounder that tells all rows apart."""
    data = tc.datasets.registry(3, 300, seed)
    return data.with_columns(pl.col("ptau217").round(2), pl.col("age") + pl.col("id") / 1000, person=pl.col("id") // 2)


def same(a, b):
    assert_frame_equal(a, b, check_exact=True)


@pytest.mark.slow
@SEEDS
@pytest.mark.parametrize("marker", ["ptau217", ["ptau217", "ab_ratio"]])
def test_row_order(seed, marker):
    data = draw(seed)
    a, b = (adjust(rows, marker, **OPTIONS[seed]) for rows in (data, data.sample(fraction=1, shuffle=True, seed=seed)))
    for step in (*STEPS, lambda frame: tc.cross_validate(tc.cutoffs_sensspec(frame), folds=2)):
        same(*(step(frame).sort("id", maintain_order=True).select(RESULTS) for frame in (a, b)))
    same(*(tc.intervals(tc.cutoffs_percentile(frame), n_boot=3) for frame in (a, b)))


def test_row_order_among_identical_rows():
    data = draw(0).select("ptau217", "amyloid", "sex")
    a, b = (tc.adjust(rows, "ptau217", "amyloid", "sex", validate=True) for rows in (data, data.reverse()))
    same(a.sort(pl.all()), b.sort(pl.all()))


@pytest.mark.slow
def test_workers():
    data = cohort("plasma", 70, 200, 0)  # enough for the default pool to start a helper process

    def run(executor=None):
        return tc.adjust(data, "marker", "disease", NOISE, by="site", executor=executor)

    spawned = ProcessPoolExecutor(2, multiprocessing.get_context("spawn"))
    expected = run()
    for executor in (ThreadPoolExecutor(1), ThreadPoolExecutor(3), spawned):
        with executor:
            same(run(executor), expected)
    same(run(), expected)  # by now the helper has started


@pytest.mark.parametrize("rows", [12_000, 40_000])
def test_threads_within_one_large_group(rows):
    data = cohort("nonlinear", 1, rows, 0)
    with ThreadPoolExecutor(1) as one:
        same(
            *(tc.adjust(data, "marker", "disease", NOISE, device="cpu", executor=executor) for executor in (None, one))
        )


@SEEDS
@pytest.mark.parametrize("engine", [pytest.param("in-memory", marks=pytest.mark.slow), "streaming"])
@pytest.mark.slow
def test_eager_or_lazy(seed, engine):
    data, markers = draw(seed), ["ptau217", "gfap"]
    eager, lazy = (chain(rows, markers, **OPTIONS[seed]) for rows in (data, data.lazy()))
    same(lazy.collect(engine=engine), eager)
    summaries = [tc.cutoffs, tc.evaluate, tc.compare, tc.confusion, tc.auc, tc.dca, tc.audit, tc.compare_biomarkers]
    for summary in (*summaries, lambda f: tc.intervals(f, n_boot=2), lambda f: tc.cross_validate(f, folds=2)):
        plan = summary(lazy if seed == 0 else eager.lazy())
        expected = summary(eager)
        assert plan.collect_schema() == expected.schema
        same(plan.collect(engine=engine), expected)


@pytest.mark.parametrize(
    "convert", [pl.DataFrame.to_arrow, pl.DataFrame.to_pandas, lambda f: duckdb.from_arrow(f.to_arrow())]
)
def test_arrow_input(registry, zones, convert):
    same(adjust(convert(registry))["adjusted_risk"].to_frame(), zones["adjusted_risk"].to_frame())
    same(tc.evaluate(convert(zones)), tc.evaluate(zones))


@pytest.mark.slow
@SEEDS
def test_negating_the_marker_mirrors_the_cutoffs(seed):
    data = draw(seed)
    a, b = (adjust(rows, **OPTIONS[seed]) for rows in (data, data.with_columns(-pl.col("ptau217"))))
    assert set(b["direction"]) == {"lower"}
    for step in STEPS:
        same(step(a).select(RESULTS), step(b).with_columns(c_L=-pl.col("c_H"), c_H=-pl.col("c_L")).select(RESULTS))
        ours, theirs = (tc.intervals(step(frame), n_boot=3) for frame in (a, b))
        assert ours.filter(metric="c_L")["lower"].equals(-theirs.filter(metric="c_H")["upper"])


@SEEDS
@pytest.mark.parametrize("factor", [1000, 0.037])
def test_a_change_of_unit_scales_the_cutoffs(seed, factor):
    data = draw(seed)
    a, b = (adjust(rows, **OPTIONS[seed]) for rows in (data, data.with_columns(pl.col("ptau217") * factor)))
    for step in STEPS:
        scaled = step(b).with_columns(pl.col("c_L", "c_H") / factor)
        assert_frame_equal(step(a).select(RESULTS), scaled.select(RESULTS), rel_tol=1e-6)


@SEEDS
def test_a_site_alone_or_among_others(seed):
    kinds = pl.concat_str(pl.col("site").replace({"S2": "z"}), pl.col("apoe4"))  # other sites have other categories
    data = draw(seed).with_columns(sex=kinds).filter(pl.col("id") != 5)
    among, alone = (chain(rows, direction="higher", **OPTIONS[seed]) for rows in (data, data.filter(site="S2")))
    same(among.filter(site="S2"), alone)
    same(tc.intervals(among, n_boot=3).filter(site="S2"), tc.intervals(alone, n_boot=3))


@SEEDS
def test_a_validated_fit_is_a_plain_fit_on_its_training_rows(seed):
    data, subject = draw(seed), [None, None, "person"][seed]
    validated = chain(data, validate=True, subject=subject)
    plain = chain(data.filter(validated["split"] == "train"), subject=subject)
    same(validated.filter(split="train").select(RESULTS), plain.select(RESULTS))


@pytest.mark.parametrize("roles", [{}, {"weights": "w"}, {"subject": "person"}])
@pytest.mark.parametrize("options", [{}, {"npv_target": 0.8, "spec_target": 0.7}])
def test_groups_that_are_solved_together_get_what_each_gets_alone(roles, options):
    """Sites of every size, with ties that run across sites, even weights at some, and one with no cases."""
    rng = np.random.default_rng(3)
    site = np.repeat(np.arange(8), [2, 3, 9, 25, 40, 70, 150, 12])
    ill = (rng.random(len(site)) < 0.4) & (site < 7)
    weights = np.where(site % 2, 2.5, rng.uniform(1, 9, len(site)))
    rows = pl.DataFrame({"site": site, "x": rng.normal(2 * ill).round(1), "ill": ill, "w": weights})
    rows = rows.with_columns(person=pl.int_range(pl.len()) // 2).sample(fraction=1, shuffle=True, seed=0)

    def results(rows):
        zones = tc.cutoffs_empirical(rows, "x", "ill", by="site", direction="higher", **roles, **options)
        return [summary(zones) for summary in (tc.cutoffs, tc.intervals, tc.auc)]

    together = results(rows)
    for (name,), own in rows.filter(pl.col("ill").n_unique().over("site") == 2).group_by("site"):
        for found, alone in zip(together, results(own), strict=True):
            assert_frame_equal(found.filter(site=name), alone, rel_tol=1e-12, abs_tol=1e-14)
    assert together[0]["flags"][-1] == "too_few"
