"""`classify` and `predict` flag a group that lies far outside the study's range, and no ordinary group."""

import io
import json
import warnings
import zipfile

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal
from support import MARKERS, needs_data, read, real

import twocutoff_polars as tc

RANGE = ["study_low", "study_high"]
X = pl.col("x")


def patients(rows, prevalence=0.4, seed=0, shift=1.2):
    rng = np.random.default_rng(seed)
    y = (np.arange(rows) < prevalence * rows).astype(int)
    return pl.DataFrame({"x": np.exp(rng.normal(shift * y - 2, 0.5)), "y": y, "age": rng.integers(50, 90, rows)})


def table_of(study, **options):
    return tc.cutoffs(tc.cutoffs_empirical(study, "x", "y", **options))


def without_ranges(model, folder):
    """The model, as a file that has none is read."""
    model.save(folder / "new.zip")
    with zipfile.ZipFile(folder / "new.zip") as new, zipfile.ZipFile(folder / "old.zip", "w") as old:
        manifest = json.loads(new.read("model.json"))
        del manifest["study_ranges"]
        for name in new.namelist():
            old.writestr(name, json.dumps(manifest) if name == "model.json" else new.read(name))
    return tc.load(folder / "old.zip")


def far(rule, rows, marker="x", **options):
    """Each row's flag, which must come with a warning."""
    with warnings.catch_warnings(record=True) as heard:
        warnings.simplefilter("always")
        if isinstance(rule, tc.Model):
            flags = rule.predict(rows)["fit_flags"]
        else:
            flags = tc.classify(rows, marker, cutoffs=rule, **options)["cutoff_flags"]
    found = flags.str.contains("far_from_study")
    assert found.any() == any("far_from_study" in str(own.message) for own in heard)
    return found


@pytest.fixture(scope="module", params=["table", "csv", "bands", "model", "saved model", "older model"])
def rule(request, tmp_path_factory):
    study, kind, folder = patients(1000), request.param, tmp_path_factory.mktemp("rule")
    if "model" not in kind:
        table = table_of(study, vary_with="age" if kind == "bands" else None)
        return pl.read_csv(io.StringIO(table.write_csv())) if kind == "csv" else table
    model = tc.fit(study, "x", "y")
    older = without_ranges(model, folder)
    return {"model": model, "saved model": tc.load(folder / "new.zip"), "older model": older}[kind]


@pytest.mark.parametrize(
    ("mistake", "rows"), [(X * 10, 200), (X / 10, 30), (X * 88.4, 10), (X * 1000, 1), (X / 1000, 3), (X.log(), 30)]
)
def test_another_unit_is_flagged(rule, mistake, rows):
    assert far(rule, patients(rows, seed=1).with_columns(mistake)).all()


def test_ordinary_groups_are_not(rule):
    many, one = patients(5000, seed=2).sort("x"), patients(1)
    groups = [patients(500, 0, 3), patients(500, 1, 4), many.tail(1000), many.clear()]
    groups += [end for count in (1, 3, 10) for end in (many.head(count), many.tail(count))]
    groups += [one.with_columns(x=pl.lit(value, pl.Float64)) for value in (0, -0.01, 20, None)]
    groups += [patients(500, 0, 5).with_columns(pl.when(X > 0.2).then(X).otherwise(0))]  # mostly not detected
    groups += [many.with_columns(pl.when(pl.col("age") < 55).then(X))]  # mostly missing
    assert not any(far(rule, rows).any() for rows in groups)


def test_one_extreme_patient_may_come_many_times():
    visits = patients(40).with_columns(x=6 + X, id=1)
    assert far(table_of(patients(1000)), visits).all()
    assert not far(table_of(patients(1000)), visits, subject="id").any()


def test_only_the_site_in_another_unit_is_flagged_and_it_keeps_its_zones():
    rows = patients(200, seed=1).with_columns(site=pl.col("age") % 2).with_columns(X * 1000 ** pl.col("site"))
    table = table_of(patients(1000))
    assert far(table, rows, by="site").to_list() == (rows["site"] == 1).to_list()
    with pytest.warns(tc.TwoCutoffWarning, match="far_from_study"):
        zones = tc.classify(rows.lazy(), "x", cutoffs=table, by="site").collect()
    assert zones["zone"].equals(tc.classify(rows, "x", cutoffs=table.drop(RANGE), by="site")["zone"])


@pytest.mark.parametrize("scale", [1 / X, -X, X.log(), X.log() + 2])
def test_falling_and_signed_markers(scale, tmp_path):
    study, new = patients(1000).with_columns(scale.alias("x")), patients(300, seed=1).with_columns(scale.alias("x"))
    model = tc.fit(study, "x", "y")
    for rule in (table_of(study), model, without_ranges(model, tmp_path)):
        assert not any(far(rule, rows).any() for rows in new.partition_by("y"))
        assert far(rule, new.with_columns(X * 1000)).all()


def test_a_study_of_a_rare_disease_still_spans_its_cases():
    study = patients(4000, 0.005, shift=2.5)
    for rule in (table_of(study), tc.fit(study, "x", "y")):
        assert not far(rule, patients(300, 1, 1, shift=2.5)).any()


def test_the_range_ignores_weights_and_order_and_is_nobodys_value():
    study = patients(300)
    ends = table_of(study)[RANGE]
    assert ends.dtypes == [pl.Float64] * 2
    assert not study["x"].is_in(ends.row(0)).any()
    assert_frame_equal(table_of(study.reverse().with_columns(w=9 - 8 * pl.col("y")), weights="w")[RANGE], ends)


@pytest.mark.filterwarnings("ignore::twocutoff_polars.TwoCutoffWarning")
def test_the_range_is_null_where_it_is_not_known():
    study = patients(600).with_columns(site=pl.col("age") % 2)
    zones = tc.cutoffs_empirical(study, "x", "y", by="site")
    unknown = [
        tc.classify(study, "x", cutoffs=tc.cutoffs(zones)),
        zones.filter(zone="Positive"),
        tc.cutoffs_empirical(study, "x", "y", weights="age").drop("age"),
        tc.cutoffs_empirical(tc.adjust(study, "x", "y"), "adjusted_risk"),
        tc.cutoffs_empirical(patients(10), "x", "y"),
    ]
    assert all(tc.cutoffs(own)[name].is_null().all() for own in unknown for name in RANGE)
    assert_frame_equal(tc.cutoffs(zones.filter(site=1).lazy()).collect(), tc.cutoffs(zones).filter(site=1))
    held_out = tc.cutoffs_empirical(tc.adjust(study, "x", "y", validate=True))
    assert tc.cutoffs(held_out)["study_low"].item() > 0
    assert_frame_equal(tc.cutoffs(held_out)[RANGE], tc.cutoffs(held_out.filter(split="train"))[RANGE])


def test_the_range_is_no_key_and_may_be_typed_by_hand():
    table = pl.DataFrame({"biomarker": "x", "direction": "higher", "c_L": 0.2, "c_H": 0.4})
    ranged, rows = table.with_columns(study_low=0.05, study_high=2), patients(50).with_columns(X * 1000, study_low=7)
    assert far(ranged, rows).all()
    assert not far(table, rows).any()
    assert tc.to_sql(ranged) == tc.to_sql(table)
    assert_frame_equal(tc.acceptance_cases(ranged), tc.acceptance_cases(table))
    with pytest.raises(tc.DataError, match="study_low must not be above"):
        tc.classify(rows, "x", cutoffs=ranged.with_columns(study_low=3))


def test_transfer_moves_the_range_with_the_cutoffs():
    table, rows = table_of(patients(1000)), patients(100, seed=1)
    pairs = rows.with_columns(new=1000 * X)
    moved = tc.transfer(pairs, "x", "new", cutoffs=table)
    assert far(moved, rows).all()
    assert not far(moved, rows.with_columns(X * 1000)).any()
    assert tc.transfer(pairs, "x", "new", cutoffs=table.drop(RANGE)).columns == table.drop(RANGE).columns
    assert not {*RANGE} & {*tc.bridge(pairs, "x", "new", cutoffs=table).columns}


def test_a_shared_model_checks_its_sites_and_new_ones(tmp_path):
    study = patients(1200).with_columns(site=pl.col("age") % 4)
    model, rows = tc.fit(study, "x", "y", by="site", borrow=True), patients(200, seed=1)
    rows = rows.with_columns(site=9 * (pl.col("age") % 2))
    for own in (model, without_ranges(model, tmp_path)):
        assert not far(own, rows).any()
        assert far(own, rows.with_columns(X / 100)).all()


@needs_data
@pytest.mark.filterwarnings("ignore::twocutoff_polars.TwoCutoffWarning")
@pytest.mark.parametrize(("name", "column"), MARKERS)
def test_neither_class_of_a_real_marker_is_flagged(name, column):
    rows, roles = real(name, column)
    table = tc.cutoffs(tc.cutoffs_empirical(rows.gather_every(2), **roles))
    assert not far(table, rows.gather_every(2, 1), column, by=roles["outcome"]).any()


@needs_data
@pytest.mark.filterwarnings("ignore::twocutoff_polars.TwoCutoffWarning")
@pytest.mark.parametrize("other", [10.929 * (X - 2.15), X / 100])
def test_hba1c_in_another_unit_is_flagged_both_ways(other):
    usual = read("nhanes").select(x="gh", y="dx")
    converted = usual.with_columns(other.alias("x"))
    assert far(table_of(usual), converted.head(20)).all()
    assert far(table_of(converted), usual.head(20)).all()
