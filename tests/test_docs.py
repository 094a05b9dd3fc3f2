"""The README, the docs and the examples run, and the package works once installed."""

import inspect
import io
import os
import re
import shutil
import subprocess
import sys
from contextlib import redirect_stdout

import duckdb
import pytest
import xgboost
from support import ROOT, python

import twocutoff_polars as tc
from twocutoff_polars._flags import FLAGS

RELEASED = ROOT / "tests" / "stored" / "docs_0.1.0"
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# The pages show what this XGBoost prints, and under it every digit must agree. Other versions grow slightly different
# trees, so `agrees` allows for that, from the block on in which a page first fits a model.
XGBOOST_OF_THE_DOCS = "3.5."
FITS_A_MODEL = re.compile(r"\b(adjust|fit|run_partitioned)\(")


def blocks(page):
    return re.findall(r"^```(\w*)\n(.*?)^```$", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)


def agrees(printed, shown, other_trees=False):
    """The same text. With other trees, a decimal may be off by 1 in its last place, or by 2% up to 10 there."""

    def is_close(own, right):
        same_places = len(own.partition(".")[2]) == len(right.partition(".")[2])
        own, right = (int(number.replace(".", "")) for number in (own, right))
        return same_places and abs(own - right) <= (min(max(0.02 * right, 1), 10) if other_trees else 0)

    own, right = (re.split(r"(\d+\.\d+)", " ".join(text.split())) for text in (printed, shown))
    return own[::2] == right[::2] and all(map(is_close, own[1::2], right[1::2], strict=True))


def test_the_comparison_of_printed_tables_is_strict():
    assert agrees("S1  0.884\n", "S1 0.884")
    for pair in [("0.884", "0.883"), ("20.1", "19.8"), ("(−0.004 to 0.145)", "(−0.003 to 0.145)")]:
        assert agrees(*pair, other_trees=True)
        assert not agrees(*pair)
    numbers = [
        ("1.03", "2.0"),
        ("1.03", "1.06"),
        ("0.961", "0.950"),
        ("19.7", "20.2"),
        ("0.80", "0.8"),
        ("-0.1", "0.1"),
    ]
    for pair in [*numbers, ("1166", "1165"), ("S1", "S2"), ("0.1", "0.1 0.2")]:
        assert not agrees(*pair, other_trees=True), pair


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page)], ids=lambda page: page.name)
def test_every_code_block_runs_and_prints_what_the_page_shows(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "120")
    names, printed, other_trees = {}, "", False
    for language, code in blocks(page):
        if language == "python":
            with redirect_stdout(io.StringIO()) as output:
                exec(code, names)
            printed = output.getvalue()
            if FITS_A_MODEL.search(code) and not xgboost.__version__.startswith(XGBOOST_OF_THE_DOCS):
                other_trees = True
        elif language == "text":
            assert agrees(printed, code, other_trees), f"It prints\n{printed}\nbut the page shows\n{code}"
        elif language == "sql":
            with duckdb.connect("registry.duckdb") as connection:
                assert connection.execute(code).fetchall()
        else:  # .ci/run runs the second of these, and test_examples the end of the first
            assert (page.name, language) == ("README.md", "sh")
            assert code.strip().endswith(("python examples/registry.py", "pytest -n 2"))


@pytest.mark.slow
@pytest.mark.parametrize("page", sorted(RELEASED.glob("*.txt")), ids=lambda page: page.stem)
def test_the_code_in_the_released_docs_still_runs(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    exec(page.read_text(encoding="utf-8"), {})
    assert capsys.readouterr().out or list(tmp_path.iterdir())


def anchors(page):
    headings = re.findall(r"^#+ (.*)$", page.read_text(encoding="utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_links_lead_somewhere():
    for page in PAGES:
        for name, anchor in re.findall(r"\]\((?!https://)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
            target = page.parent / name if name else page
            assert target.exists(), f"{page.name} links to {name}"
            assert not anchor or anchor in anchors(target), f"{page.name} links to {name}#{anchor}"


def test_the_contents_list_every_page():
    contents = ROOT / "docs" / "README.md"
    listed = re.findall(r"\]\(([^)#]+)", contents.read_text(encoding="utf-8"))
    assert {*listed, contents.name} == {page.name for page in contents.parent.glob("*.md")}


def test_the_docs_name_every_function_argument_and_flag():
    api = (ROOT / "docs" / "api.md").read_text(encoding="utf-8")
    for name in tc.__all__:
        assert name in api
        if inspect.isfunction(function := getattr(tc, name)):
            assert all(argument in api for argument in inspect.signature(function).parameters), name
    assert all(f"`{flag}`" in api for flag in FLAGS)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("example", "says", "writes"),
    [
        ("registry", "referrals", ["registry.duckdb", "zones.png", "report.html"]),
        ("vignette", "treat_all", ["vignette_both.png"]),
        ("alzheimers_csf", "Ab_42      sensspec  lower", ["alzheimers_csf.png"]),
        ("study", "fixed_risk", ["cutoffs.csv", "model.zip", "validation.html"]),
        ("unlike_sites", "borrow=True: 0 of 40", ["forest.png", "cutoffs_by_egfr.csv"]),
        ("laboratory", "\n0 failures in", ["triage.sql", "acceptance.csv", "laboratory.duckdb"]),
        ("service", "marker_shift,pooled_baseline", ["baseline.csv", "monitor.png"]),
        ("dask_cluster", "Second run: 0 sites fitted, 12 skipped", ["cluster.duckdb"]),
    ],
)
def test_examples(example, says, writes, tmp_path):
    script = ROOT / "examples" / f"{example}.py"
    done = subprocess.run([sys.executable, script], cwd=tmp_path, capture_output=True, encoding="utf-8", timeout=300)
    assert done.returncode == 0, done.stderr
    assert says in done.stdout
    assert all((tmp_path / "output" / name).stat().st_size for name in writes)


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_installed_package_runs_outside_the_checkout(source, tmp_path):
    pip = [sys.executable, "-m", "pip", "--quiet"]
    offline = ["--no-deps", "--no-index", "--no-build-isolation"]
    if source == "wheel":
        subprocess.run([*pip, "wheel", *offline, "--wheel-dir", tmp_path, ROOT], check=True)
        [requirement] = tmp_path.glob("*.whl")
    elif shutil.which("git") and (ROOT / ".git").exists():
        requirement = f"git+{ROOT.as_uri()}"
    else:
        pytest.skip("this is not a git checkout")
    subprocess.run([*pip, "install", *offline, "--target", tmp_path / "site", requirement], check=True)
    code = """
import duckdb, polars as pl, twocutoff_polars as tc
tc.datasets.registry(2, 300).write_parquet("registry.parquet")
plan = pl.scan_parquet("registry.parquet").twocutoff.adjust("ptau217", "amyloid", ["age", "sex", "egfr"], by="site")
zones = plan.twocutoff.cutoffs_percentile().collect()
zones.twocutoff.to_duckdb("registry.duckdb")
zones.twocutoff.report("report.html")
print(tc.__file__, duckdb.connect("registry.duckdb").execute("FROM tc_performance").fetchall().__len__(), sep="\\n")"""
    where, rows = python(code, cwd=tmp_path, env={**os.environ, "PYTHONPATH": str(tmp_path / "site")}).splitlines()
    assert (where.startswith(str(tmp_path)), rows) == (True, "2")
