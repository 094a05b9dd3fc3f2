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
from support import ROOT, python

import twocutoff_polars as tc
from twocutoff_polars._flags import FLAGS

RELEASED = ROOT / "tests" / "stored" / "docs_0.1.0"
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page):
    return re.findall(r"^```(\w*)\n(.*?)^```$", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)


def agrees(printed, shown):
    """Words and counts must be equal. Boosted risks differ a little between XGBoost versions, and so may the rest."""
    if not re.fullmatch(r"-?\d*\.\d+", shown):
        return printed == shown
    return abs(float(printed) - float(shown)) <= (0.01 if abs(float(shown)) <= 1 else 1.0)


def test_the_comparison_of_printed_tables_is_strict():
    assert agrees("0.884", "0.879")
    assert not any(agrees(*pair) for pair in [("0.88", "0.92"), ("1166", "1165"), ("19.7", "21.0"), ("S1", "S2")])


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page)], ids=lambda page: page.name)
def test_every_code_block_runs_and_prints_what_the_page_shows(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "120")
    names, printed = {}, ""
    for language, code in blocks(page):
        if language == "python":
            with redirect_stdout(io.StringIO()) as output:
                exec(code, names)
            printed = output.getvalue()
        elif language == "text":
            assert all(agrees(*pair) for pair in zip(printed.split(), code.split(), strict=True)), printed
        elif language == "sql":
            with duckdb.connect("registry.duckdb") as connection:
                assert connection.execute(code).fetchall()
        else:  # .ci/run runs the second of these, and test_examples the end of the first
            assert (page.name, language) == ("README.md", "sh")
            assert code.strip().endswith(("python examples/registry.py", "pytest"))


@pytest.mark.parametrize("page", sorted(RELEASED.glob("*.txt")), ids=lambda page: page.stem)
def test_the_code_in_the_released_docs_still_runs(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    exec(page.read_text(encoding="utf-8"), {})
    assert capsys.readouterr().out or list(tmp_path.iterdir())


def test_links_lead_somewhere():
    for page in PAGES:
        for target in re.findall(r"\]\(([^)#]+)", page.read_text(encoding="utf-8")):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"


def test_the_docs_name_every_function_argument_and_flag():
    api, data = ((ROOT / "docs" / name).read_text(encoding="utf-8") for name in ("api.md", "data.md"))
    for name in tc.__all__:
        assert name in api
        if inspect.isfunction(function := getattr(tc, name)):
            assert all(argument in api for argument in inspect.signature(function).parameters), name
    assert all(f"`{flag}`" in data for flag in FLAGS)


@pytest.mark.parametrize(
    ("example", "says", "writes"),
    [
        ("registry", "referrals", ["registry.duckdb", "zones.png", "report.html"]),
        ("vignette", "treat_all", ["vignette_both.png"]),
        ("alzheimers_csf", "Ab_42      sensspec  lower", ["alzheimers_csf.png"]),
        ("study", "fixed_risk", ["cutoffs.csv", "model.zip", "validation.html"]),
        ("unlike_sites", "borrow=True: 0 of 40", ["forest.png", "cutoffs_by_egfr.csv"]),
        ("laboratory", "\n0 failures in", ["triage.sql", "acceptance.csv", "laboratory.duckdb"]),
        ("dask_cluster", "Second run: 0 sites fitted, 12 skipped", ["cluster.duckdb"]),
    ],
)
def test_examples(example, says, writes, tmp_path):
    script = ROOT / "examples" / f"{example}.py"
    done = subprocess.run([sys.executable, script], cwd=tmp_path, capture_output=True, encoding="utf-8", timeout=300)
    assert done.returncode == 0, done.stderr
    assert says in done.stdout
    assert all((tmp_path / "output" / name).stat().st_size for name in writes)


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
