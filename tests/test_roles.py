"""Every step and summary, crossed with every role.

Each role has a study that needs it, and a plain study whose answer it must give:

    weights       integer weights                        the population, in which each row is repeated that often
    verification  one marker decides who has an outcome  the same people, all verified
    subject       three copies of each person's row      the single rows
    split         validate=True                          the train rows and the test rows, as frames of their own
    panel         a list of two markers                  each marker alone
    falling       negated markers                        the mirrored result

The same call is made a third time with the role withheld, and must then miss the answer or stop, unless its cell says
that the role has no bearing. All studies have two markers and three sites, so each role also meets panels and keys.
"""

import inspect
import operator
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from pathlib import Path

import duckdb
import numpy as np
import polars as pl
import polars.selectors as cs
import pytest
from polars.testing import assert_frame_equal
from scipy.stats import norm, qmc

import twocutoff_polars as tc

# same     The plain study's numbers, to rounding.
# near     Those numbers within the NEAR limits, and under `subject` the intervals' widths within WIDTH.
# inert    The role has no bearing on this result, which is near the plain study's with the role and without it.
# train    The same as from the train rows alone. `test` is the like, and `sides` is both, one after the other.
# pairs    Differences between the markers' own results.
# less     The cases that set the rule-out cutoff of x were sampled thinly, so their effective sample size is smaller.
# sample   It describes the rows as they were sampled, and so is the same with the role and without it.
# count    It counts the repeat visits, or the test rows.
# refused  An OptionError that names the role, for a call that works without it.
TABLE = """
call                           weights  verification  subject  split  panel  falling
adjust                         near     near          near     train  same   same
fit                            near     near          near     train  same   same
run_partitioned                near     near          near     train  same   same
cutoffs_percentile             near     near          inert    train  same   same
cutoffs_sensspec               near     near          inert    train  same   same
cutoffs_empirical              near     near          inert    train  same   same
cutoffs_empirical:ppv_target   near     near          inert    train  same   same
cutoffs_empirical:confidence   refused  refused       same     train  same   same
cutoffs_empirical:borrow       near     near          inert    train  same   same
cutoffs_empirical:vary_with    near     near          inert    train  same   same
cutoffs_single                 near     near          inert    train  same   same
classify                       same     near          near     sides  same   same
cross_validate                 near     near          near     train  same   same
cross_validate:confidence      refused  refused       near     train  same   same
cutoffs                        near     near          inert    train  same   same
evaluate                       same     near          inert    sides  same   same
evaluate:prevalence            same     near          inert    sides  same   same
compare                        same     near          inert    sides  same   same
confusion                      same     near          near     sides  same   same
auc                            same     near          near     sides  same   same
roc                            same     near          inert    sides  same   same
calibration                    same     near          near     sides  same   inert
dca                            same     near          inert    sides  same   same
intervals                      same     near          near     sides  same   same
intervals:cutoffs              near     near          near     train  same   same
compare_biomarkers             same     near          near     sides  pairs  same
compare_rules                  same     near          near     sides  same   same
compare_groups                 same     near          near     sides  same   same
heterogeneity                  near     near          near     test   same   same
borrowing                      less     less          near     train  same   same
verdict                        same     near          near     sides  same   same
cohort                         near     near          inert    inert  same   inert
audit                          sample   sample        count    count  same   inert
count_zones                    same     inert         near     inert  same   same
baseline                       near     near          near     inert  same   inert
monitor                        near     near          near     inert  same   near
robustness                     same     near          inert    sides  same   same
allowable_bias                 same     near          inert    sides  same   same
to_duckdb                      same     near          inert    sides  same   same
"""
EXEMPT = {
    "cutoffs_reflex": "takes two markers as columns, so test_reflex.py crosses it with the roles",
    "plot": "draws the rows, with the table of `confusion`",
    "plot_bridge": "draws `bridge`",
    "plot_calibration": "draws the curve behind `calibration`",
    "plot_cutoffs": "draws the table of `cutoffs`",
    "plot_dca": "draws `dca`",
    "plot_forest": "draws `intervals` and `heterogeneity`",
    "plot_roc": "draws `roc`",
    "plot_sites": "draws `cutoffs` and `intervals`",
    "report": "lays out the summaries and the figures",
    "show": "prints any frame, and reads no role",
    "tabulate": "takes a summary, not patients",
    "plot_monitor": "takes a summary, not patients",
    "plot_robustness": "takes a summary, not patients",
    "to_sql": "takes a table of cutoffs, not patients",
    "acceptance_cases": "takes a table of cutoffs, not patients",
    "bridge": "takes pairs of measurements, which have no roles",
    "transfer": "takes pairs of measurements, which have no roles",
}

NEAR = 0.02  # for a share or a risk
NEAR_CUTOFF = 0.03  # a marker's SD within a class is 0.2
NEAR_RATIO = 0.05  # of any other number above 1
NEAR_RANGE = 0.1  # of an end of the study's range, which has two digits and is there to tell units apart
NEAR_ERROR = 0.5  # of its own 95% interval, for an estimate that is less sure than that
WIDTH = 0.15  # three copies that were taken for three people would narrow an interval by 42%
MARKERS = ("x", "z")
SITES = ("A", "B", "C")
SIZE = 2048  # people at each site


# The studies


@cache
def people():
    """Sobol points have less noise than random ones, so that a small sample shows a small bias."""
    points = np.vstack([qmc.Sobol(6, seed=seed).random(SIZE) for seed in range(len(SITES))])
    ill, draw, x, z, sex, age = points.T
    ill, male = ill < 0.375, sex < 0.5
    x, z = norm.ppf(x, 1 + 0.4 * ill + 0.1 * male, 0.2), norm.ppf(z, 1 + 0.35 * ill + 0.1 * age, 0.2)
    columns = {"site": np.repeat(SITES, SIZE), "sex": np.where(male, "M", "F"), "age": age, "x": x, "z": z}
    rows = pl.DataFrame({**columns, "ill": ill.astype(int), "draw": draw}).with_row_index("person")
    return rows.with_columns(batch=pl.col("person") % 3, score="x", risk=1 / (1 + (12.9 - 10 * pl.col("x")).exp()))


@dataclass(frozen=True, eq=False)
class Study:
    rows: pl.DataFrame
    roles: dict = field(default_factory=dict)
    markers: tuple = MARKERS
    validate: bool = False
    scale: Callable = operator.pos  # from the values in `people` to those in `rows`
    direction: str = "auto"

    @property
    def options(self):
        return {"by": "site", "direction": self.direction, **self.roles}

    @property
    def model_options(self):
        return {**self.options, "validate": True, "test_size": 0.4} if self.validate else self.options

    @property
    def falls(self):
        return self.scale(2) < self.scale(1)

    @property
    def named(self):
        return list(self.markers) if len(self.markers) > 1 else self.markers[0]

    @cached_property
    def model(self):
        return tc.fit(self.rows, self.named, "ill", ["age"], **self.model_options)

    def step(self, step, **options):
        """A step that needs no model, which comes first unless there is to be a split."""
        if self.validate:
            return step(self.model.data, **options)
        return step(self.rows, self.named, "ill", **self.options, **options)

    def classified(self, *cutoffs):
        low, high = sorted(map(self.scale, cutoffs))
        table = pl.DataFrame({"biomarker": self.markers, "c_L": low, "c_H": high})
        way = "lower" if self.falls and self.direction == "auto" else "higher"
        rows = self.model.data if self.validate else self.rows
        options = {**self.options, "direction": way, "outcome": "ill", "risk": "risk"}
        return tc.classify(rows, self.named, cutoffs=table, **options)

    @cached_property
    def zones(self):
        """Frozen cutoffs and a frozen risk, so that a summary's answer does not rest on a derivation."""
        return self.classified(1.15, 1.35)

    @cached_property
    def other_zones(self):
        return self.classified(1.05, 1.25)


@dataclass(frozen=True)
class Design:
    given: Study
    withheld: Study
    plain: Study


def repeated(rows, times):
    return rows.with_columns(copy=pl.int_ranges(times)).explode("copy").drop("copy")


@cache
def design(role):
    rows, x = people(), pl.col("x")
    plain = everyone()
    if role == "weights":
        rows = rows.with_columns(w=pl.when(x < 1.2).then(3).otherwise(1) + pl.when(ill=0, sex="F").then(2).otherwise(0))
        return Design(Study(rows, {"weights": "w"}), Study(rows), Study(repeated(rows, "w"), {"subject": "person"}))
    if role == "verification":
        probability = 0.3 + 0.65 * (-(((x - 1.5) / 0.25) ** 2)).exp()
        rows = rows.with_columns(ill=pl.when(pl.col("draw") < probability).then("ill"))
        return Design(Study(rows, {"verification": "correct"}), Study(rows, {"verification": "ignore"}), plain)
    if role == "subject":
        return Design(Study(repeated(rows, 3), {"subject": "person"}), Study(repeated(rows, 3)), plain)
    if role == "split":
        return Design(Study(rows, validate=True), plain, plain)
    if role == "panel":
        return Design(plain, alone("x"), plain)
    negated = Study(rows.with_columns(-pl.col(MARKERS)), scale=operator.neg)
    return Design(negated, replace(negated, direction="higher"), plain)


@cache
def everyone():
    return Study(people())


@cache
def alone(marker):
    return Study(people(), markers=(marker,))


@cache
def side(name):
    held = design("split").given.model.data.filter(split=name)
    return Study(people().filter(pl.col("person").is_in(held["person"].implode())))


# The calls, each of which gives a small table


def long(rows, study):
    """A step's rows, with the marker's name, and once for each person. Rows that were held out are left aside."""
    rows = rows if "biomarker" in rows.columns else rows.with_columns(biomarker=pl.lit(study.named))
    rows = rows.filter(split="train") if "split" in rows.columns else rows
    return rows.unique(["biomarker", "person"], keep="first", maintain_order=True)


def risks(rows, study):
    """Copies of a row have one out-of-fold risk only if they share a fold."""
    each = pl.col("adjusted_risk").n_unique().over(sorted({"biomarker", "person"} & {*rows.columns}))
    rows = long(rows.with_columns(risks_each=each), study)
    return rows.group_by("biomarker", "site").agg(pl.mean("adjusted_risk"), pl.max("risks_each"))


def cutoffs(rows, study):
    return long(rows, study).group_by("biomarker", "site", "direction").agg(pl.mean("c_L", "c_H"))


def predicted(study):
    new = people().filter(pl.col("person") % 10 == 0).with_columns(study.scale(pl.col(MARKERS))).drop("ill")
    fitted = risks(study.model.data, study).drop("adjusted_risk")
    return fitted.join(risks(study.model.predict(new), study).drop("risks_each"), ["biomarker", "site"])


def partitioned(study):
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(1) as executor:
        source, destination = Path(folder, "in"), Path(folder, "out")
        study.rows.filter(site="A").write_parquet(source, partition_by="site")
        options = {"cutoff_options": {"low_thresh": 0.2}, "executor": executor, **study.model_options}
        rows = tc.run_partitioned(source, destination, study.named, "ill", ["age"], **options).scan().collect()
    return risks(rows, study).join(cutoffs(rows, study), ["biomarker", "site"])


def mirrored_performance(study):
    with duckdb.connect() as connection:
        tc.to_duckdb(study.zones, connection)
        found = connection.sql("FROM tc_performance").pl()
    found = found.select("biomarker", "group_label", "split", "n", "sensitivity", "specificity", "ppv", "npv")
    return found if study.validate else found.drop("split")


def roc_at(study):
    """The curve has a point for each value, so take the last one with a specificity of 0.9."""
    curve = tc.roc(study.zones).filter(pl.col("specificity") > 0.9 + 1e-9, score="biomarker")
    return curve.group_by(cs.string() | cs.enum() | cs.categorical()).agg(cs.float().sort_by("specificity").first())


def empirical(**options):
    return lambda study: cutoffs(study.step(tc.cutoffs_empirical, **options), study)


def cross_validated(**options):
    """Random folds differ from study to study, so the cutoffs are those of given folds."""

    def call(study):
        zones = study.step(tc.cutoffs_empirical, **options)
        dealt = tc.cross_validate(zones).group_by("person").agg(pl.col("fold").n_unique())
        return cutoffs(tc.cross_validate(zones, leave_out="batch"), study).with_columns(folds_each=dealt["fold"].max())

    return call


def assayed(study):
    """An error in percent needs values above 0, so here a marker falls as the reciprocal, whose bias is the inverse."""
    if not study.falls:
        return study.zones, 1
    return replace(study, rows=study.rows.with_columns(pl.col(MARKERS).neg().pow(-1)), scale=lambda x: 1 / x).zones, -1


def robustness(study):
    zones, power = assayed(study)
    return tc.robustness(zones, cv=0, bias=1.1**power - 1).drop("bias")


def allowable_bias(study):
    zones, power = assayed(study)
    found = tc.allowable_bias(zones, min_sensitivity=0.75, min_specificity=0.6)
    factors = [(1 + pl.col(name)) ** power for name in ("lowest_bias", "highest_bias")][::power]
    return found.with_columns(lowest_bias=factors[0] - 1, highest_bias=factors[1] - 1)


def baseline(study):
    """One quantile of each class, and the standard error of a share of the controls."""
    found = tc.baseline(study.zones).filter(normal_score=study.scale(-0.5))
    classes = study.scale(pl.col("controls", "cases")).name.prefix("quantile_")
    return found.select("biomarker", "site", classes, lower=0.0, upper=0.5 / pl.col("n_controls").sqrt())


def of_zones(summary, *arguments, **options):
    return lambda study: summary(study.zones, *arguments, **options)


def cutoff_intervals(study):
    found = tc.intervals(study.step(tc.cutoffs_empirical), n_boot=0).filter(pl.col("metric").is_in(["c_L", "c_H"]))
    return found.filter(split="train").drop("split") if study.validate else found


CALLS = {
    "adjust": lambda s: risks(tc.adjust(s.rows, s.named, "ill", ["age"], **s.model_options), s),
    "fit": predicted,
    "run_partitioned": partitioned,
    "cutoffs_percentile": lambda s: cutoffs(tc.cutoffs_percentile(s.model.data, low_thresh=0.2), s),
    "cutoffs_sensspec": lambda s: cutoffs(tc.cutoffs_sensspec(s.model.data, sens_target=0.9, spec_target=0.9), s),
    "cutoffs_empirical": empirical(),
    "cutoffs_empirical:ppv_target": empirical(ppv_target=0.8, npv_target=0.9),
    "cutoffs_empirical:confidence": empirical(confidence=0.95),
    "cutoffs_empirical:borrow": empirical(borrow=True),
    "cutoffs_empirical:vary_with": empirical(vary_with="sex"),
    "cutoffs_single": lambda s: cutoffs(s.step(tc.cutoffs_single, sens_target=0.9), s),
    "classify": lambda s: tc.confusion(s.classified(1.2, 1.3)),
    "cross_validate": cross_validated(),
    "cross_validate:confidence": cross_validated(confidence=0.95),
    "cutoffs": lambda s: tc.cutoffs(s.step(tc.cutoffs_empirical)),
    "evaluate": of_zones(tc.evaluate),
    "evaluate:prevalence": of_zones(tc.evaluate, prevalence=0.6),
    "compare": lambda s: tc.compare(s.zones, s.other_zones),
    "confusion": of_zones(tc.confusion),
    "auc": of_zones(tc.auc),
    "roc": roc_at,
    "calibration": of_zones(tc.calibration),
    "dca": of_zones(tc.dca, [0.1, 0.3, 0.5], zones=True),
    "intervals": of_zones(tc.intervals),
    "intervals:cutoffs": cutoff_intervals,
    "compare_biomarkers": of_zones(tc.compare_biomarkers),
    "compare_rules": lambda s: tc.compare_rules(s.zones, s.other_zones),
    "compare_groups": of_zones(tc.compare_groups, "sex"),
    "heterogeneity": of_zones(tc.heterogeneity),
    "borrowing": lambda s: tc.borrowing(s.step(tc.cutoffs_empirical, borrow=True)),
    "verdict": of_zones(tc.verdict, sens_target=0.6, spec_target=0.6),
    "cohort": lambda s: tc.cohort(s.zones, ["score", "sex"]).filter(pl.col("among") != "no outcome"),
    "audit": of_zones(tc.audit),
    "count_zones": of_zones(tc.count_zones),
    "baseline": baseline,
    "monitor": lambda s: tc.monitor(s.zones, tc.baseline(s.zones)),
    "robustness": robustness,
    "allowable_bias": allowable_bias,
    "to_duckdb": mirrored_performance,
}


@cache
def result(call, study):
    return CALLS[call](study).cast({cs.enum() | cs.categorical(): pl.String})


# The comparison

COUNTS = cs.matches(r"^(n|n_.*|cases|controls)$")  # of rows, whatever they stand for
LIMITS = cs.matches(r"(^|_)(lower|upper)$")
TESTS = cs.matches(r"^(p_value|p_adjusted|p_unlike|tau)$")
NOT_COMPARABLE = {
    "weights": COUNTS | LIMITS | TESTS,
    "verification": COUNTS | LIMITS | TESTS,
    "subject": COUNTS | TESTS,
}


def mirrored(table):
    columns = {*table.columns}
    if {"c_L", "c_H"} <= columns:
        table = table.with_columns(c_L=-pl.col("c_H"), c_H=-pl.col("c_L"))
    if "study_low" in columns:
        table = table.with_columns(study_low=-pl.col("study_high"), study_high=-pl.col("study_low"))
    if {"threshold", "direction"} <= columns:
        table = table.with_columns(-pl.col("threshold"))
    if "direction" in columns:
        table = table.with_columns(pl.col("direction").replace({"higher": "lower"}))
    if {"metric", "estimate"} <= columns:
        is_cutoff = pl.col("metric").is_in(["c_L", "c_H"])
        opposites = {"estimate": "estimate", "lower": "upper", "upper": "lower"}
        table = table.with_columns(
            pl.col("metric").replace({"c_L": "c_H", "c_H": "c_L"}),
            *(pl.when(is_cutoff).then(-pl.col(other)).otherwise(own).alias(own) for own, other in opposites.items()),
        )
    return table


def answer(call, role, cell):
    if cell in ("train", "test"):
        return result(call, side(cell))
    if cell == "sides":
        return pl.concat(result(call, side(name)).with_columns(split=pl.lit(name)) for name in ("train", "test"))
    if role == "panel":
        return pl.concat(result(call, alone(marker)) for marker in MARKERS)
    plain = result(call, design(role).plain)
    return mirrored(plain) if role == "falling" else plain


def comparable(table):
    """Sorted by its labels, with percentages as shares, and a standardised difference as that of two halves."""
    table = table.drop("flags", strict=False)
    table = table.with_columns(cs.matches("^(pct_.*|percent)$") / 100, cs.matches("^smd$") / 2)
    if "metric" in table.columns:
        table = table.with_columns(
            cs.float() / pl.when(pl.col("metric").str.starts_with("pct_")).then(100).otherwise(1)
        )
    return table.sort(sorted(table.select(cs.string()).columns), maintain_order=True)


def nearness(table, name):
    values = table[name].cast(pl.Float64).to_numpy()
    if name in ("c_L", "c_H", "threshold", "mean") or "c_L" in table.get_column("metric", default=[]):
        return NEAR_CUTOFF
    if name in ("study_low", "study_high"):
        return NEAR_RANGE * abs(values)
    allowed = np.where(abs(values) > 1, NEAR_RATIO * abs(values), NEAR)
    prefix = "" if name in ("estimate", "difference", "auc") else f"{name}_"
    if f"{prefix}upper" not in table.columns:
        return allowed
    return np.fmax(allowed, NEAR_ERROR * (table[f"{prefix}upper"] - table[f"{prefix}lower"]).to_numpy())


def differences(found, expected, role, exact):
    found, expected = comparable(found), comparable(expected)
    if found.height != expected.height or {*found.columns} != {*expected.columns}:
        return [f"{found.height} rows of {found.columns}, for {expected.height} of {expected.columns}"]
    problems = []
    for name in expected.drop(NOT_COMPARABLE.get(role, cs.empty())).columns:
        if not expected[name].dtype.is_numeric():
            problems += [] if found[name].equals(expected[name]) else [f"{name}: {found[name]} for {expected[name]}"]
            continue
        own, right = (table[name].cast(pl.Float64).to_numpy() for table in (found, expected))
        allowed = 1e-9 * np.maximum(abs(right), 1) if exact else nearness(expected, name)
        if role == "subject" and name.endswith("lower"):
            continue
        if role == "subject" and name.endswith("upper"):
            lower = name.replace("upper", "lower")
            own, right = ((table[name] - table[lower]).to_numpy() for table in (found, expected))
            allowed = WIDTH * right
        wrong = ~((own == right) | (abs(own - right) <= allowed) | (np.isnan(own) & np.isnan(right)))
        problems += [f"{name}: {own[wrong]} for {right[wrong]}"] if wrong.any() else []
    return problems


ANSWERS = ("same", "near", "inert", "train", "test", "sides")
HEADER, *LINES = (line.split() for line in TABLE.strip().splitlines())
CELLS = [(call, role, cell) for call, *cells in LINES for role, cell in zip(HEADER[1:], cells, strict=True)]


def cells(*kinds):
    """By role, so that neighbouring tests share their studies."""
    return sorted((cell for cell in CELLS if cell[2] in kinds), key=lambda cell: cell[1])


@pytest.mark.slow
@pytest.mark.parametrize(("call", "role", "cell"), cells(*ANSWERS))
def test_the_known_answer(call, role, cell):
    expected, exact = answer(call, role, cell), cell not in ("near", "inert")
    assert expected.height
    problems = differences(result(call, design(role).given), expected, role, exact)
    assert not problems, "\n".join(problems)
    try:
        without = differences(result(call, design(role).withheld), expected, role, exact)
    except tc.DataError as error:
        without = [str(error)]
    assert bool(without) == (cell != "inert"), "\n".join(without) or "it would pass if the role were ignored"


@pytest.mark.parametrize(("call", "role", "cell"), cells("refused"))
def test_the_declared_refusal(call, role, cell):
    assert result(call, design(role).withheld).height
    with pytest.raises(tc.OptionError, match=f"{role}="):
        result(call, design(role).given)


@pytest.mark.parametrize(("call", "role", "cell"), cells("pairs"))
def test_the_difference_between_two_markers(call, role, cell):
    def metrics(marker):
        own = result("auc", alone(marker)).filter(score="biomarker")["auc"]
        return result("evaluate", alone(marker)).with_columns(own)

    for row in result(call, design(role).given).iter_rows(named=True):
        first, second = (metrics(row[name]).filter(site=row["site"])[row["metric"]] for name in ("biomarker", "versus"))
        assert row["difference"] == pytest.approx((first - second).item(), abs=1e-9)


@pytest.mark.parametrize(("call", "role", "cell"), cells("less"))
def test_the_loss_of_effective_sample_size(call, role, cell):
    given, withheld = (result(call, study) for study in (design(role).given, design(role).withheld))
    assert (given["worth_cases"] < 0.8 * withheld["worth_cases"]).filter(given["biomarker"] == "x").to_list() == [
        True
    ] * 3


@pytest.mark.parametrize(("call", "role", "cell"), cells("sample"))
def test_the_description_of_the_sample(call, role, cell):
    given, study = result(call, design(role).given), design(role).withheld
    assert_frame_equal(given, result(call, study))
    assert given.filter(biomarker="x")["cases"].sum() == study.rows["ill"].sum()


@pytest.mark.parametrize(("call", "role", "cell"), cells("count"))
def test_the_count_of_rows(call, role, cell):
    column, count = {"subject": ("repeat_visits", 2 * SIZE), "split": ("n_test", round(0.4 * SIZE))}[role]
    assert {*result(call, design(role).given)[column]} == {count}
    assert not any(result(call, design(role).withheld)[column])


def test_every_function_that_takes_a_frame_is_in_the_table_or_exempt():
    def takes_frame(function):
        return inspect.isfunction(function) and any(
            "Frame" in str(argument.annotation) for argument in inspect.signature(function).parameters.values()
        )

    public = {name for name in tc.__all__ if takes_frame(getattr(tc, name))} | {"run_partitioned"}
    assert sorted([*{call.partition(":")[0] for call in CALLS}, *EXEMPT]) == sorted(public)
    assert [call for call, *_ in LINES] == list(CALLS)
    assert len(cells(*ANSWERS, "pairs", "less", "sample", "count", "refused")) == len(CELLS)
