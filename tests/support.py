"""Shared by the tests: the real data sets, the published table, and short forms of common calls."""

import json
import subprocess
import sys
from pathlib import Path

import cohorts
import numpy as np
import polars as pl
import pytest

import twocutoff_polars as tc

ROOT = Path(__file__).parents[1]
DATA = ROOT.parent / "shared" / "data"
CONFOUNDERS = ["age", "sex", "egfr"]
HIDDEN = ["twocutoff_check", "twocutoff"]
RESULTS = ["p_disease", "adjusted_risk", "c_L", "c_H", "zone"]

needs_data = pytest.mark.skipif(not DATA.is_dir(), reason="the real data sets (../shared/data) are not here")
OLD_DUCKDB = ROOT / ".venv" / "duckdb-1.1" / "bin" / "python"  # .ci/run installs it
needs_old_duckdb = pytest.mark.skipif(
    not OLD_DUCKDB.exists(), reason="DuckDB 1.1 is not installed beside the environment"
)
SOURCES = json.loads((DATA / "sources.json").read_text()) if DATA.is_dir() else {}
EXPECTED = json.loads((DATA / "expected.json").read_text()) if DATA.is_dir() else {}
MARKERS = [(name, marker["column"]) for name, source in SOURCES.items() for marker in source["biomarkers"]]


def read(name):
    return pl.read_csv(DATA / f"{name}.csv", infer_schema_length=None)


def real(name, column):
    """A real marker's labelled rows, and the roles that go with them."""
    source = SOURCES[name]
    direction = next(marker["direction"] for marker in source["biomarkers"] if marker["column"] == column)
    roles = {"biomarker": column, "outcome": source["outcome"], "positive": source["positive"], "direction": direction}
    return read(name).drop_nulls([column, source["outcome"]]), roles


def adjust(frame, marker="ptau217", **options):
    return tc.adjust(frame, marker, "amyloid", CONFOUNDERS, **{"by": "site", **options})


def chain(frame, marker="ptau217", **options):
    return adjust(frame, marker, **options).twocutoff.cutoffs_sensspec(sens_target=0.95, spec_target=0.95)


def binormal(cases, controls, shift=2.0, seed=0):
    rng = np.random.default_rng(seed)
    y = np.r_[np.ones(cases, int), np.zeros(controls, int)]
    return pl.DataFrame({"x": rng.normal(shift * y), "y": y})


def published():
    """Rows that give a published table of Elecsys pTau217 against amyloid PET, many of them on its cutoffs."""
    cells = [(0.379, 1, 285), (0.9, 0, 37), (0.378, 1, 72), (0.224, 0, 119), (0.223, 1, 21), (0.223, 0, 424)]
    return pl.DataFrame([(x, y) for x, y, count in cells for _ in range(count)], ["x", "y"], orient="row")


def python(code, *arguments, interpreter=sys.executable, **options):
    """Run code in a fresh interpreter, and give what it prints."""
    done = subprocess.run([interpreter, "-c", code, *map(str, arguments)], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def scored(data, **options):
    return tc.adjust(data, "marker", "disease", cohorts.CONFOUNDERS, by="site", **options)


def error(frame):
    return ((frame["adjusted_risk"] - frame["true_risk"]) ** 2).mean() ** 0.5


def to_15_digits(value):
    """A cutoff is stored with 15 digits."""
    return pytest.approx(value, rel=1e-14, abs=0)
