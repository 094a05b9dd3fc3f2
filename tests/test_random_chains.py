"""Random Polars operations between two calls give the raw frame's result, or one of our errors."""

import io
import random
from dataclasses import dataclass
from functools import cache

import polars as pl
import pytest
from polars.testing import assert_frame_equal

import twocutoff_polars as tc

ROW = pl.col("id")
RAW = tc.datasets.registry(3, 150, seed=2).with_columns(pl.col("age") + ROW / 1000, person=ROW // 2)
NEW_SITE = RAW.filter(site="S1").with_columns(ROW + 1000, pl.col("person") + 1000, site=pl.lit("S9"))
CONFOUNDERS = ["age", "sex"]
MODEL = tc.fit(tc.datasets.registry(3, 200, seed=3), ["ab_ratio", "ptau217"], "amyloid", CONFOUNDERS, by="site")


def adjusted(rows, marker="ab_ratio", **options):
    return tc.adjust(rows, marker, "amyloid", CONFOUNDERS, by="site", **options)


FIRST = {
    "empirical": lambda rows: tc.cutoffs_empirical(rows, "ab_ratio", "amyloid", by="site", subject="person"),
    "panel": lambda rows: tc.cutoffs_empirical(rows, ["ab_ratio", "ptau217"], "amyloid", by="site"),
    "fixed": lambda rows: tc.classify(rows, "ab_ratio", 0.08, 0.09, outcome="amyloid", by="site", direction="lower"),
    "validated": lambda rows: tc.cutoffs_sensspec(adjusted(rows, validate=True, subject="person")),
    "on risk": lambda rows: tc.cutoffs_empirical(adjusted(rows), "adjusted_risk"),
    "predicted": lambda rows: tc.cutoffs_empirical(MODEL.predict(rows)),
}
STEPS = {
    "percentile": tc.cutoffs_percentile,
    "sensspec": tc.cutoffs_sensspec,
    "empirical": tc.cutoffs_empirical,
    "pooled": lambda frame: tc.cutoffs_empirical(frame, by=[]),
    "other marker": lambda frame: tc.cutoffs_empirical(frame, "gfap"),
    "classify": lambda frame: tc.classify(frame, "ab_ratio", 0.07, 0.1),
    "cross_validate": lambda frame: tc.cross_validate(frame, folds=2),
}
SUMMARIES = {
    **{summary.__name__: summary for summary in (tc.cutoffs, tc.evaluate, tc.confusion, tc.auc, tc.dca)},
    "intervals": lambda frame: tc.intervals(frame, n_boot=0),
    "compare_biomarkers": tc.compare_biomarkers,
}


@dataclass
class Operation:
    name: str
    on_results: object
    on_raw: object = None  # the same change to the raw frame; None if the result must not change
    harmless: bool = False  # it must not be refused


def through(write, read):
    def trip(frame):
        getattr(frame, write)(file := io.BytesIO())
        return read(io.BytesIO(file.getvalue()))

    return trip


def both(name, function, **options):
    return Operation(name, function, function, **options)


def of_marker(name, change):
    """The change to `ab_ratio`, wherever the frame has it."""

    def function(frame):
        if "biomarker" not in frame.columns:
            return frame.with_columns(ab_ratio=change(pl.col("ab_ratio")))
        changed = pl.when(biomarker="ab_ratio").then(change(pl.col("value")))
        return frame.with_columns(value=changed.otherwise("value"))

    return both(name, function)


def recoded(name, column, change, raw=False):
    def function(frame):
        return frame.with_columns(change(pl.col(column)).alias(column))

    return Operation(name, function, function if raw else None)


def operations(rng, columns, is_step):
    column = rng.choice([name for name in columns if not name.startswith("twocutoff") and name != "id"])
    regions = pl.DataFrame({"site": ["S1", "S2", "S3", "S9"], "region": ["north", "north", "south", "south"]})
    swap = {"train": "test", "test": "train", "higher": "lower", "lower": "higher", "Negative": "Positive"}
    return [
        Operation("shuffle", lambda f: f.sample(fraction=1, shuffle=True, seed=1), harmless=True),
        Operation("sort", lambda f: f.sort("id", descending=True, maintain_order=True), harmless=True),
        Operation("join", lambda f: f.join(regions, on="site", suffix=str(f.width)), harmless=True),
        Operation("drop unrelated", lambda f: f.drop("apoe4", "egfr", strict=False), harmless=True),
        Operation("Parquet", through("write_parquet", pl.read_parquet), harmless=True),
        Operation("CSV", through("write_csv", lambda file: pl.read_csv(file, infer_schema_length=None)), harmless=True),
        Operation("in pieces", lambda f: pl.concat(f.partition_by("site")[::-1]), harmless=True),
        both("filter", lambda f: f.filter(pl.col("site") != "S2"), harmless=True),
        both("append", lambda f: pl.concat([f, NEW_SITE.select(set(NEW_SITE.columns) & {*f.columns})], how="diagonal")),
        Operation(f"drop {column}", lambda f: f.drop(column, strict=False)),
        Operation(f"rename {column}", lambda f: f.rename({column: f"my {f.width} {column}"}, strict=False)),
        of_marker("rescale", lambda x: x * 1000),
        of_marker("invert", lambda x: 1 / x),
        of_marker("correct a few", lambda x: pl.when(ROW % 40 == 0).then(x * 2).otherwise(x)),
        recoded("flip the outcome", "amyloid", lambda y: 1 - y, raw=True),
        recoded("flip a few outcomes", "amyloid", lambda y: pl.when(ROW % 9 == 0).then(1 - y).otherwise(y), raw=True),
        recoded("outcome as words", "amyloid", lambda y: y.cast(pl.Boolean), raw=True),
        # A summary takes the results as they stand, and these columns are not among them.
        recoded("recode a confounder", "age", lambda age: age.clip(65, 80) + ROW / 1000, raw=is_step),
        *(recoded(f"recode {name}", name, lambda c: c.cast(pl.String).replace(swap)) for name in ("split", "zone")),
        recoded("recode direction", "direction", lambda c: c.cast(pl.String).replace(swap)),
        recoded("rescale a cutoff", "c_H", lambda c: c * 1.5),
        *([recoded("invert the risk", "adjusted_risk", lambda risk: 1 - risk)] if is_step else []),
    ]


def essence(result, is_step):
    if not is_step:
        return result.cast({pl.Enum: pl.String}).sort(pl.nth(range(min(4, result.width))), maintain_order=True)
    keys = [name for name in ("id", "biomarker") if name in result.columns]
    return result.drop_nulls("zone").sort(keys).select(*keys, "c_L", "c_H", pl.col("zone").cast(pl.String))


def attempt(call, frame):
    try:
        return call(frame)
    except tc.TwoCutoffError as error:
        return error


@cache
def untouched(first):
    return FIRST[first](RAW)


@cache
def suits(first, later):
    return not isinstance(attempt(later, untouched(first)), Exception)


def is_compared(rng, gentle):
    """Run one chain, and say whether it got as far as comparing two results.

    Most chains that are drawn freely get refused. A gentle one has a call that suits its frame, and at most one
    operation that is not harmless.
    """
    first, is_step = rng.choice(list(FIRST)), rng.random() < 0.5
    calls, frame, raw, done = STEPS if is_step else SUMMARIES, untouched(first), RAW, []
    possible = operations(rng, frame.columns, is_step)
    if gentle:
        calls = {name: call for name, call in calls.items() if suits(first, call)}
        possible = [operation for operation in possible if operation.harmless] + [rng.choice(possible)]
    name, later = rng.choice(list(calls.items()))
    chosen = rng.sample(possible, rng.randint(1, 3))
    # A change to a column that is then dropped leaves no trace, so columns go first.
    for operation in sorted(chosen, key=lambda operation: not operation.name.startswith(("drop", "rename"))):
        try:
            frame = operation.on_results(frame)
        except pl.exceptions.PolarsError:  # the frame lacks its column
            continue
        raw = operation.on_raw(raw) if operation.on_raw else raw
        done.append(operation)
    story = f"{first}, {[operation.name for operation in done]}, {name}"
    found = attempt(later, frame)
    if isinstance(found, Exception) and not all(operation.harmless for operation in done):
        return False
    again = untouched(first) if raw is RAW else attempt(FIRST[first], raw)
    if isinstance(again, Exception):
        return False
    expected = attempt(later, again)
    if isinstance(expected, Exception):
        assert isinstance(found, Exception), story
        return False
    assert not isinstance(found, Exception), f"{story}: {found}"
    assert not is_step or set(found["id"]) == set(frame["id"]), story
    try:
        assert_frame_equal(essence(found, is_step), essence(expected, is_step))
    except AssertionError as error:
        pytest.fail(f"{story}: {error}")
    return True


@pytest.mark.parametrize("batch", range(8))
@pytest.mark.slow
def test_only_the_raw_frames_result_or_our_error(batch):
    """A refusal always passes, so at least half of the chains must end in a comparison."""
    rng = random.Random(batch)
    compared = [is_compared(rng, gentle) for gentle in [False] * 60 + [True] * 45]
    assert sum(compared) >= len(compared) / 2


@pytest.mark.parametrize("column", ["biomarker", "value"])
def test_a_panel_without_one_of_its_columns_counts_nobody_twice(column):
    found = attempt(STEPS["other marker"], untouched("panel").drop(column))
    assert isinstance(found, Exception) or found.height == RAW.height
