"""Wrong names, types and options fail at the call, even on a LazyFrame."""

import polars as pl
import pytest
from support import adjust

import twocutoff_polars as tc


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"biomarker": "ptau"}, "Did you mean 'ptau217'"),
        ({"by": "sites"}, "Did you mean 'site'"),
        ({"confounders": ["age", "age"]}, "twice"),
        ({"confounders": ["amyloid"]}, "is the outcome"),
        ({"confounders": ["ptau217"]}, "is the biomarker"),
        ({"confounders": ["id"], "subject": "id"}, "is the subject"),
        ({"biomarker": "amyloid"}, "both the biomarker and the outcome"),
        ({"biomarker": pl.Series([0.2])}, "takes column names"),
        ({"biomarker": []}, "a list of columns"),
        ({"biomarker": "when"}, "must hold numbers"),
        ({"by": "amyloid"}, "cannot be a key"),
        ({"direction": "up"}, "direction must be one of"),
        ({"direction": {"ptau": "lower"}}, "Did you mean 'ptau217'"),
        ({"positive": "a", "negative": "A"}, "both positive and negative"),
        ({"confounder": "age"}, "Did you mean 'confounders'"),
        ({"k": 1}, "k must be a whole number"),
        ({"test_size": 20}, "proportion"),
        ({"validate": "yes"}, "True or False"),
        ({"recipe": "R"}, "recipe must be"),
        ({"device": "gpu"}, "device must be"),
        ({"executor": 4}, "Executor"),
        ({"xgb_params": {"max_dept": 2}}, "Did you mean 'max_depth'"),
        ({"xgb_params": {"eta": -1}}, "proportion"),
        ({"xgb_params": {"eta": 0.1, "learning_rate": 0.2}}, "twice"),
        ({"xgb_params": {"num_parallel_tree": 3}}, "all be alike"),
        ({"xgb_params": {"scale_pos_weight": 3}}, "only with recipe"),
        ({"xgb_params": {"seed": 1}}, "pass seed="),
        ({"xgb_params": {"objective": "reg:squarederror"}}, "binary:logistic"),
    ],
)
def test_adjust(registry, options, message):
    frame = registry.lazy().with_columns(when=pl.date(2020, 1, 1))
    with pytest.raises(tc.OptionError, match=message):
        tc.adjust(frame, **{"biomarker": "ptau217", "outcome": "amyloid", **options})


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda f: tc.cutoffs_empirical(f, sens_taget=0.9), "Unknown argument 'sens_taget'.*mean 'sens_target'"),
        (lambda f: tc.cutoffs_percentile(f, sens_target=0.9), "Unknown argument 'sens_target'"),
        (lambda f: tc.cutoffs_sensspec(f, npv_target=0.9), "Unknown argument 'npv_target'"),
        (lambda f: tc.cutoffs_empirical(f, 0.9), "takes column names"),
        (lambda f: tc.cutoffs_empirical(f, sens_target=95), "0.95 for 95%"),
        (lambda f: tc.cutoffs_empirical(f, sens_target=0.9, npv_target=0.9), "set the same cutoff"),
        (lambda f: tc.cutoffs_empirical(f, prevalence=0.2), "only with npv_target"),
        (lambda f: tc.cutoffs_empirical(f, ppv_target=0.9, confidence=0.95), "confidence="),
        (lambda f: tc.cutoffs_empirical(f, "adjusted_risk", direction="lower"), "always has"),
        (lambda f: tc.cutoffs_percentile(f, low_thresh=0.8), "must not be above"),
        (lambda f: tc.classify(f, "ptau217", 0.4, 0.2), "always the lower"),
        (lambda f: tc.classify(f, "ptau217", 0.4), "both be numbers"),
        (lambda f: tc.classify(f, "ptau217", 0.1, 0.2, closed="open"), "closed must be"),
        (lambda f: tc.classify(f, ["ptau217", "gfap"], 0.1, 0.2), "several biomarkers"),
        (tc.evaluate, "has no zones"),
        (tc.cross_validate, "follows a step that derives cutoffs"),
        (tc.compare_biomarkers, "several biomarkers"),
        (lambda f: tc.auc(f, level=95), "proportion"),
        (lambda f: tc.dca(f.drop("amyloid")), "no longer has the column 'amyloid'"),
        (lambda f: tc.auc(f.with_columns(score=1), by="score"), "Rename it"),
        (lambda f: tc.cutoffs_percentile(f.with_columns(zone=1)), "has its own"),
        (lambda f: tc.evaluate("zones.csv"), "pl.read_csv"),
    ],
)
def test_later_calls(adjusted, call, message):
    with pytest.raises(tc.OptionError, match=message):
        call(adjusted.lazy())


@pytest.mark.parametrize("name", ["direction", "adjusted_risk", "twocutoff", "value"])
def test_a_users_own_column_is_never_overwritten(registry, name):
    with pytest.raises(tc.OptionError, match=f"{name!r}.*its own"):
        adjust(registry.with_columns(pl.lit("mine").alias(name)), ["ptau217"])


def test_no_rows(registry):
    with pytest.raises(tc.DataError, match="no rows"):
        adjust(registry.clear())
    assert tc.classify(registry.clear(), "ptau217", 0.1, 0.2, outcome="amyloid", by="site").height == 0


@pytest.mark.parametrize("later", [tc.cutoffs_percentile, tc.cutoffs_sensspec, tc.dca])
def test_a_risk_turned_into_percent_is_refused(adjusted, later):
    with pytest.raises(tc.DataError, match="Divide percentages by 100"):
        later(adjusted.with_columns(pl.col("adjusted_risk") * 100))


def test_too_many_confounders_are_refused_at_the_call(registry):
    names = [f"c{number}" for number in range(301)]
    with pytest.raises(tc.OptionError, match="301 confounders; the limit is 300"):
        tc.adjust(registry.lazy().with_columns(pl.lit(1).alias(name) for name in names), "ptau217", "amyloid", names)
