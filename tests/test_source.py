"""The source as an editor and a reader meet it: signatures, docstrings, layers, and adding a rule."""

import doctest
import inspect
import re
from dataclasses import dataclass

import jedi
import numpy as np
import polars as pl
import pytest
from support import ROOT, python, to_15_digits

import twocutoff_polars as tc
from twocutoff_polars._frame.call import prepare
from twocutoff_polars._frame.roles import Overrides
from twocutoff_polars._namespace import ExprNamespace
from twocutoff_polars._rules import RULES
from twocutoff_polars._rules.base import Cutoffs, Rule
from twocutoff_polars._steps.derivation import derive_cutoffs

FUNCTIONS = {name: own for name in tc.__all__ if inspect.isfunction(own := getattr(tc, name))}
FUNCTIONS |= {f"datasets.{name}": getattr(tc.datasets, name) for name in tc.datasets.__all__}
METHODS = {
    f"{owner.__name__}.{name}": own
    for owner in (tc.Model, tc.PartitionedRun, ExprNamespace)
    for name, own in vars(owner).items()
    if inspect.isfunction(own) and not name.startswith("_")
}
PUBLIC = FUNCTIONS | METHODS | {"Model.data": tc.Model.data.fget}
LAYERS = [
    "_runtime",
    "_stats",
    "_rules",
    "_pooling",
    "_risk",
    "_frame",
    "_model",
    "_steps",
    "_summaries",
    "_sql",
    "_outputs",
    "_partitioned",
    "_laboratory",
    "_command",
]


def arguments(function):
    return [name for name in inspect.signature(function).parameters if name != "self"]


@pytest.mark.parametrize("name", PUBLIC)
def test_the_docstring_has_every_argument_the_result_and_an_example_that_runs(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = inspect.getdoc(PUBLIC[name])
    assert sorted(re.findall(r"^    \*?(\w+): ", text.split("Returns:")[0], re.MULTILINE)) == sorted(
        arguments(PUBLIC[name])
    )
    assert "\nReturns:\n" in text
    failed, tried = doctest.DocTestRunner().run(
        doctest.DocTestParser().get_doctest(text, {"tc": tc, "pl": pl}, name, "", 0)
    )
    assert (failed, tried > 0) == (0, True)


@pytest.mark.slow
@pytest.mark.parametrize("name", [*FUNCTIONS, "load('').predict", "load('').cutoffs_for"])
def test_the_main_roles_are_explicit_arguments(name, tmp_path, monkeypatch):
    monkeypatch.setattr(jedi.settings, "cache_directory", tmp_path)
    function = FUNCTIONS.get(name) or METHODS["Model." + name.rpartition(".")[2]]
    script = jedi.Script(f"import twocutoff_polars as tc\ntc.{name}(", project=jedi.Project(ROOT))
    [signature] = script.get_signatures()
    code = inspect.unwrap(function).__code__
    count = code.co_argcount + code.co_kwonlyargcount + bool(code.co_flags & inspect.CO_VARARGS)
    explicit = [own for own in arguments(function) if own in code.co_varnames[:count]]
    assert [own.name for own in signature.params][: len(explicit)] == explicit  # after them, Jedi guesses at **roles
    assert explicit == arguments(function)[: len(explicit)]
    assert not {"biomarker", "outcome", "by"} & set(arguments(function)[len(explicit) :])


@pytest.mark.parametrize("name", [name for name, own in (FUNCTIONS | METHODS).items() if arguments(own)])
def test_a_misspelt_argument_gets_the_closest_one(name):
    last = arguments(PUBLIC[name])[-1]
    with pytest.raises(tc.OptionError, match=f"Did you mean '{last}'"):
        PUBLIC[name](**{last + last[-1]: None})


@pytest.mark.parametrize("layer", LAYERS)
def test_imports_point_down(layer):
    for file in (ROOT / "twocutoff_polars" / layer).rglob("*.py"):
        source = file.read_text(encoding="utf-8")
        imported = set(re.findall(r"^from twocutoff_polars\.(\w+)", source, re.MULTILINE))
        assert not imported & set(LAYERS[LAYERS.index(layer) + 1 :]), file
        if layer in ("_stats", "_rules", "_pooling", "_risk"):
            assert not re.search(r"import (polars|threading)|from (concurrent|threadpoolctl)", source), file


@pytest.mark.slow
def test_a_study_needs_neither_statsmodels_nor_scikit_learn(tmp_path):
    code = """
import sys
sys.modules.update(dict.fromkeys(["statsmodels", "sklearn"]))
import twocutoff_polars as tc
zones = tc.cutoffs_empirical(tc.adjust(tc.datasets.registry(1, 300), ["ptau217", "gfap", "ab_ratio"], "amyloid"))
tc.report(zones, "report.html")
print(tc.compare_biomarkers(zones).height)"""
    assert python(code, cwd=tmp_path) == "9\n"


@dataclass(frozen=True)
class Medians(Rule):
    name = "medians"
    title = "Class medians"
    needs = ("outcome",)

    def describe(self, values):
        return f"The cutoffs are the medians of the {values} in the two classes."

    def solve(self, samples):
        cases, controls = ([np.median(one.classes[place].values) for one in samples] for place in (0, 1))
        return Cutoffs(np.array(controls), np.array(cases))


def test_a_new_rule_is_one_class_and_one_entry(registry, monkeypatch, tmp_path):
    monkeypatch.setitem(RULES, "medians", Medians)
    zones = derive_cutoffs(prepare(registry, Overrides("ab_ratio", outcome="amyloid")), Medians())
    assert zones["c_L"][0] == to_15_digits(registry.filter(amyloid=1)["ab_ratio"].median())
    low = tc.intervals(zones, n_boot=50).filter(metric="c_L").row(0, named=True)
    assert low["lower"] < low["estimate"] < low["upper"]
    assert tc.evaluate(tc.cross_validate(zones))["method"].item() == "medians_cv"
    tc.report(zones, tmp_path / "report.html")
    assert "medians of the biomarker" in (tmp_path / "report.html").read_text(encoding="utf-8")
