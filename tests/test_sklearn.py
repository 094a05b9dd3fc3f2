"""The scikit-learn estimator."""

import inspect
import pickle
from doctest import DocTestParser, DocTestRunner

import numpy as np
import polars as pl
import pytest
from sklearn.compose import ColumnTransformer
from sklearn.impute import SimpleImputer
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import check_dataframe_column_names_consistency, parametrize_with_checks
from support import python

import twocutoff_polars as tc
from twocutoff_polars.sklearn import TwoCutoffClassifier

ROWS = tc.datasets.registry(1, 800, seed=2).drop_nulls(["ptau217", "amyloid"]).with_columns(w=1 + pl.col("id") % 3)
X, Y = ROWS["age", "ptau217", "sex", "egfr"], ROWS["amyloid"]
CANNOT_APPLY = {
    "check_sample_weight_equivalence_on_dense_data": "A sampling weight of two is one person, and not two rows.",
    "check_estimators_pickle": "It predicts for rows without the biomarker, which have no class. See the test below.",
    "check_fit2d_1feature": "It has three cases, and a model needs five. See the test below.",
}


@pytest.mark.slow
@parametrize_with_checks([TwoCutoffClassifier()], expected_failed_checks=lambda _: CANNOT_APPLY, xfail_strict=True)
def test_the_estimator_checks(estimator, check):
    check(estimator)


def test_it_checks_the_names_of_columns():
    check_dataframe_column_names_consistency("TwoCutoffClassifier", TwoCutoffClassifier())


@pytest.mark.parametrize("weights", [None, "w"])
@pytest.mark.parametrize("convert", [pl.DataFrame.clone, lambda frame: frame.to_pandas().rename_axis("patient")])
def test_it_gives_what_the_steps_give(convert, weights):
    fitted = TwoCutoffClassifier("ptau217", sens_target=0.9).fit(convert(X), Y, weights and ROWS[weights])
    model = tc.fit(ROWS, "ptau217", "amyloid", ["age", "sex", "egfr"], weights=weights)
    cutoffs = tc.cutoffs(tc.cutoffs_empirical(model.data, "adjusted_risk", sens_target=0.9))
    expected = tc.classify(model.predict(X), "adjusted_risk", cutoffs=cutoffs)
    np.testing.assert_array_equal(fitted.predict_proba(convert(X))[:, 1], expected["adjusted_risk"])
    assert fitted.predict_zone(convert(X)).tolist() == expected["zone"].to_list()
    assert fitted.predict(convert(X)).tolist() == (expected["adjusted_risk"] > 0.5).to_list()


def test_it_works_in_a_pipeline_and_in_cross_validation():
    numbers = ColumnTransformer([("filled", SimpleImputer(), ["ptau217", "age", "egfr"])])
    pipeline = make_pipeline(numbers, TwoCutoffClassifier(biomarker=0))
    scores = cross_val_score(pipeline, X.to_pandas(), Y.to_numpy(), cv=3, scoring="roc_auc")
    assert scores.mean() == pytest.approx(tc.auc(ROWS, "ptau217", "amyloid")["auc"].item(), abs=0.02)


def test_zones_need_to_know_which_label_is_the_disease():
    labels, coded = np.where(Y, "AD", "CN"), TwoCutoffClassifier("ptau217").fit(X, Y)
    named = TwoCutoffClassifier("ptau217", positive="AD").fit(X, labels)
    np.testing.assert_array_equal(named.predict_zone(X), coded.predict_zone(X))
    np.testing.assert_array_equal(named.predict_proba(X), coded.predict_proba(X)[:, ::-1])
    np.testing.assert_array_equal(named.predict(X) == "AD", coded.predict(X))
    with pytest.raises(tc.OptionError, match="positive="):
        TwoCutoffClassifier("ptau217").fit(X, labels).predict_zone(X)


def test_it_survives_pickling_and_needs_no_confounder():
    fitted = TwoCutoffClassifier().fit(marker := X["ptau217"].to_numpy()[:, None], Y)
    copy = pickle.loads(pickle.dumps(fitted))
    np.testing.assert_array_equal(copy.predict_proba(marker), fitted.predict_proba(marker))
    np.testing.assert_array_equal(copy.predict_zone(marker), fitted.predict_zone(marker))


def test_a_row_without_the_biomarker_gets_no_answer():
    fitted = TwoCutoffClassifier("ptau217").fit(X, Y)
    new = X.head(2).with_columns(ptau217=pl.Series([None, 3.0]))
    assert np.isnan(fitted.predict_proba(new)).tolist() == [[True, True], [False, False]]
    assert fitted.predict_zone(new).tolist() == [None, "Positive"]
    with pytest.raises(tc.DataError, match="lack the biomarker"):
        fitted.predict(new)


def test_the_example_runs():
    example = DocTestParser().get_doctest(inspect.getdoc(TwoCutoffClassifier), {"tc": tc, "pl": pl}, "", "", 0)
    assert tuple(DocTestRunner().run(example)) == (0, 4)


@pytest.mark.slow
def test_a_plain_import_does_not_load_it():
    assert python("import sys, twocutoff_polars as tc; tc.adjust; print('sklearn' in sys.modules)") == "False\n"


def test_a_lazy_frame_is_collected():
    rows = tc.datasets.registry(1, 300).drop_nulls("amyloid")
    X, y = rows.select("ptau217", "age"), rows["amyloid"]
    eager, lazy = (TwoCutoffClassifier("ptau217").fit(own, y).predict_proba(own) for own in (X, X.lazy()))
    np.testing.assert_array_equal(eager, lazy)
