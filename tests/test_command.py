"""The command `twocutoff`, as a data manager meets it."""

import csv
import json
import re
import shlex
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import duckdb
import polars as pl
import pytest
from polars.testing import assert_frame_equal
from support import ROOT

import twocutoff_polars as tc
from twocutoff_polars._command.main import main
from twocutoff_polars._command.options import in_option_terms
from twocutoff_polars._flags import FLAGS

ROWS = tc.datasets.registry(2, 900).select("id", "site", "age", "sex", "egfr", "ptau217", "amyloid")
STUDY = ROWS.filter(pl.col("id") % 3 > 0)
NEW = ROWS.filter(pl.col("id") % 3 == 0).with_columns(pl.col("id").cast(pl.String).str.zfill(6))
DERIVE = "derive study.csv --biomarker ptau217 --outcome amyloid"
CLASSIFY = "classify new.csv --rule rule --out zones.parquet"


@pytest.fixture(scope="module")
def prepared(tmp_path_factory):
    folder = tmp_path_factory.mktemp("command")
    STUDY.write_csv(folder / "study.csv")
    NEW.write_csv(folder / "new.csv")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        assert main(shlex.split(f"{DERIVE} --by site --pooled --out rule")) == 0
    return folder


@pytest.fixture
def run(prepared, tmp_path, monkeypatch, capsys):
    """In a folder with the study, a delivery and a rule. Checks the status, and gives what was said."""
    shutil.copytree(prepared, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)

    def run(line, status=0):
        before = contents()
        found, said = main(shlex.split(line)), capsys.readouterr()
        assert found == status, said.err
        if status in (2, 130):
            assert (len(said.err.splitlines()), contents() == before) == (1, True), said.err
        return said.err if status else said.out

    return run


@pytest.fixture
def no_report(monkeypatch):
    """Drawing takes most of the time of `derive`."""
    monkeypatch.setattr(tc, "report", lambda *_: None)


def contents():
    return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}


def zones():
    return pl.read_parquet("zones.parquet")


def query(path, text):
    with duckdb.connect(path) as connection:
        return connection.execute(text).fetchall()


def expected_zones():
    cutoffs = tc.cutoffs(tc.cutoffs_empirical(STUDY, "ptau217", "amyloid", by="site"))
    return tc.classify(NEW, "ptau217", cutoffs=cutoffs)["zone"]


def fail_with(error):
    def fail(*_, **__):
        raise error

    return fail


def test_the_default_rule_has_95_percent_targets_and_gives_the_librarys_zones(run):
    assert pl.read_parquet("rule/cutoffs.parquet")["sens_target", "spec_target"].unique().rows() == [(0.95, 0.95)]
    assert query("rule/mirror.duckdb", "SELECT DISTINCT run, method FROM tc_cutoffs") == [("study", "empirical")]
    assert Path("rule/report.html").stat().st_size
    assert "bias" in run(f"{CLASSIFY} --duckdb registry.duckdb --run q1")
    assert zones()["zone"].equals(expected_zones())
    assert zones().columns[: NEW.width] == NEW.columns
    assert query("registry.duckdb", "SELECT count(*) FROM tc_monitor WHERE run = 'q1'") == [(8,)]


@pytest.mark.slow
def test_confounders_give_cutoffs_on_the_risk(run):
    run(f"{DERIVE} --confounders age sex egfr --subject id --sens-target 0.9 --out risk")
    model = tc.fit(STUDY, "ptau217", "amyloid", ["age", "sex", "egfr"], subject="id")
    cutoffs = tc.cutoffs(tc.cutoffs_empirical(model.data, "adjusted_risk", sens_target=0.9))
    expected = tc.classify(model.predict(NEW), "adjusted_risk", cutoffs=cutoffs)
    unread = NEW.with_columns(amyloid=pl.lit("pending"))
    unread.write_csv("new.csv", separator=";", decimal_comma=True)
    run("classify new.csv --rule risk --out zones.parquet --duckdb risk/mirror.duckdb --run q1")
    assert_frame_equal(zones()["adjusted_risk", "zone"], expected["adjusted_risk", "zone"])
    assert zones()["amyloid"].equals(unread["amyloid"])


SAVED = {
    "semicolons": NEW.write_csv(separator=";", decimal_comma=True),
    "quoted decimal commas": NEW.write_csv(decimal_comma=True),
    "tabs": NEW.write_csv(separator="\t", null_value="NA"),
    "windows": NEW.write_csv(include_bom=True, line_terminator="\r\n", null_value="#N/A"),
    "quotes": NEW.write_csv(quote_style="always"),
    "padded": "\n" + NEW.write_csv().replace(",", ", ").upper() + "\n\n",
    "empty rows": NEW.write_csv().replace("\n", "\n  \n", 2) + ",,,,,,\n",
    "unused twins": NEW.write_csv().replace("age,sex", "age,age"),
    "apostrophes": NEW.with_columns(sex=pl.Series(["'s", *["#"] * (len(NEW) - 2), "James'"])).write_csv(),
    "notes": NEW.with_columns(sex=pl.lit('two\nlines, "quoted"')).write_csv(),
}


@pytest.mark.parametrize("form", SAVED)
def test_csv_as_people_save_it(run, form):
    Path("new.csv").write_bytes(SAVED[form].encode())
    run(CLASSIFY)
    assert zones()["zone"].equals(expected_zones())
    assert zones().to_series().equals(NEW["id"])


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_a_name_is_not_a_pattern_and_a_folder_is_not_a_key(run, suffix):
    Path("site=S9").mkdir()
    getattr(NEW, f"write_{suffix}")(f"site=S9/q[1].{suffix}")
    getattr(NEW.head(50), f"write_{suffix}")(f"site=S9/q1.{suffix}")
    run(CLASSIFY.replace("new.csv", f"site=S9/q[1].{suffix}"))
    assert zones()["zone"].equals(expected_zones())


def test_a_type_may_change_late_in_a_large_file(run):
    many = pl.concat([NEW] * 50).with_columns(pl.col("ptau217").fill_null(0.3))
    Path("new.csv").write_text(many.write_csv() + 'X-1,S1,"old, frail",F,70,<0.05,\n')
    assert main(shlex.split(CLASSIFY)) in (0, 3)
    assert (len(zones()), zones()["id", "zone"].row(-1)) == (len(many) + 1, ("X-1", "Negative"))


PLAIN = NEW.write_csv()
LINE = "1,S1,70,F,80,0.3,1\n"


@pytest.mark.parametrize(
    ("content", "says"),
    [
        (b"", "no rows"),
        (PLAIN.partition("\n")[0], "no rows"),
        (PLAIN + "1,S1,70\n", "Line 602 .* 3 cell"),
        (PLAIN + "1,S1,70,F,80,0,3,1\n", "Line 602 .* 8 cell"),
        (PLAIN + "1,S1,70,F,80,0,3,\n", "number of cells|8 cell"),
        (PLAIN + LINE * 30_000 + "1,S1,70,F,80,0,3,\n", "Line 30602"),
        (PLAIN + '1,S1,70,",80,0.3,1\n' * 2, "stray quotes"),
        (PLAIN.replace("egfr", "ptau217"), "2 columns named 'ptau217'"),
        (PLAIN.replace("ptau217", "ptau"), "'ptau217', which the file lacks"),
        (PLAIN.replace("F", "É").encode("latin-1"), "--encoding"),
        (PLAIN + '1,S1,70,F,80,"0,3",1\n', "not a number"),
        ("site;ptau217\nS1;1,234\n", "--decimal ','.*thousands"),
        ("site;ptau217\nS1;1.234\nS1;987\n", "thousands"),
        ("site,ptau217\nS1,NA\n", "No row can be classified"),
    ],
    ids=lambda value: str(value)[-24:],
)
def test_a_doubtful_file_is_refused_with_its_cause(run, content, says):
    Path("new.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
    assert re.search(says, run(CLASSIFY, 2))


@pytest.mark.parametrize(
    ("content", "option"),
    [
        (f"Results\n{PLAIN}".encode(), "--skip 1"),
        (f"Results,,,,,,\n,,,,,,\n{PLAIN}".encode(), "--skip 2"),
        (PLAIN.replace("F", "É").encode("latin-1"), "--encoding latin-1"),
        (PLAIN.encode("utf-16"), "--encoding utf-16"),
    ],
    ids=lambda value: str(value)[:18],
)
def test_the_advice_on_a_file_can_be_followed(run, content, option):
    Path("new.csv").write_bytes(content)
    assert option.split()[0] in run(CLASSIFY, 2)
    run(f"{CLASSIFY} {option}")
    assert zones()["zone"].equals(expected_zones())


@pytest.mark.usefixtures("no_report")
def test_the_advice_on_words_can_be_pasted_and_the_rule_remembers_it(run):
    words = "1,S1,70,F,80,QNS,1\n2,S1,70,F,80,--,1\n3,S1,70,F,80,below LOD,0\n"
    Path("study.csv").write_text(STUDY.write_csv() + words)
    [advice] = re.findall(r"for example with (.*?) \. ", run(f"{DERIVE} --out words", 2))
    run(f"{DERIVE} --out words {advice} --missing ptau217 -1")
    Path("new.csv").write_text(PLAIN + words + "4,S1,70,F,80,-1.0,\n")
    run("classify new.csv --rule words --out zones.parquet")
    assert zones()["zone"].tail(4).to_list() == [None, None, "Negative", None]


@pytest.mark.usefixtures("no_report")
def test_the_advice_on_outcomes_can_be_followed(run):
    STUDY.with_columns(pl.col("amyloid").replace_strict({0: "CN", 1: "AD"})).write_csv("study.csv")
    assert "disease with --positive." in run(f"{DERIVE} --out labels", 2)
    run(f"{DERIVE} --out labels --positive AD --direction higher --weights age")
    verified = (pl.col("ptau217") > 0.25) | (pl.col("id") % 4 == 0)
    STUDY.with_columns(amyloid=pl.when(verified).then("amyloid")).write_csv("study.csv")
    assert "--verification correct" in run(f"{DERIVE} --out selected", 2)
    run(f"{DERIVE} --out selected --verification correct")


def test_no_flag_that_the_command_can_raise_advises_a_keyword():
    for name in FLAGS.keys() - {"gpu_failed", "gpu_out_of_memory"}:
        assert not re.search(r"\w=|pl\.col", in_option_terms(FLAGS[name].advice or "")), name
    assert in_option_terms("At [site='A', weights='x']") == "At [site='A', weights='x']"


@pytest.mark.parametrize(
    ("line", "says"),
    [
        ("", "--help"),
        (DERIVE, "--out"),
        (f"{DERIVE} --out x --sens-target 95", "--sens-target: must be a proportion"),
        (f"{DERIVE} --out x --by sight", "--by names the column 'sight', which the file lacks. Did you mean 'site'"),
        (f"{DERIVE} --out x --pooled", "--pooled needs --by"),
        (f"{DERIVE} --out x --missing QNS", "--missing takes a column"),
        (f"{DERIVE} --out x --value ptau217 low NUMBER", "--value takes"),
        (f"{DERIVE} --out rule", "--overwrite"),
        (f"{DERIVE} --out . --overwrite", "current folder"),
        (f"{DERIVE} --out new.csv --overwrite", "is a file"),
        (CLASSIFY.replace("new.csv", "none.csv"), "no file"),
        (CLASSIFY.replace("--rule rule", "--rule ."), "rule.json"),
        (f"{CLASSIFY} --duckdb x.duckdb", "--run"),
        (f"{CLASSIFY} --duckdb study.csv --run q1", "not a DuckDB database"),
        (f"{CLASSIFY} --duckdb study.csv --run q1 --overwrite", "not a DuckDB database"),
        (f"{CLASSIFY} --duckdb rule/mirror.duckdb --run study", "has a run 'study'"),
        (f"{CLASSIFY} --out study.csv", "--overwrite"),
        (f"{CLASSIFY} --out new.csv --overwrite", "would replace"),
        (f"{CLASSIFY} --out rule/cutoffs.parquet --overwrite", "would replace"),
        (f"{CLASSIFY} --out zones.xlsx", ".parquet or .csv"),
    ],
)
def test_bad_input_gets_one_line_and_changes_nothing(run, line, says):
    assert says in run(line, 2)


@pytest.mark.parametrize(
    ("change", "flag"),
    [
        (pl.col("ptau217") * 1000, "far_from_study"),
        (pl.col("ptau217") * 1.5, "marker_shift"),
        (pl.col("site").replace("S2", "S9"), "pooled_cutoffs"),
    ],
)
def test_a_flagged_delivery_is_still_written(run, change, flag):
    NEW.with_columns(change).write_csv("new.csv")
    assert f"flagged: {flag}" in run(CLASSIFY, 3)
    assert zones()["zone"].count() == NEW["ptau217"].count()


def test_a_bad_lot_is_named_and_a_small_delivery_is_not_flagged(run):
    bad = pl.col("id").cast(int) % 2 == 0
    lots = NEW.with_columns(
        pl.col("ptau217") * (1 + 0.8 * bad), lot=pl.when(bad).then(pl.lit("B")).otherwise(pl.lit("A"))
    )
    lots.write_csv("new.csv")
    said = run(f"{CLASSIFY} --by lot --duckdb registry.duckdb --run q1", 3)
    assert ("lot='B'" in said, "lot='A'" in said) == (True, False)
    assert query("registry.duckdb", "SELECT count(*) FROM tc_monitor") == [(16,)]
    NEW.head(3).write_csv("new.csv")
    assert "few_results" in run(f"{CLASSIFY} --overwrite")


@pytest.mark.usefixtures("no_report")
def test_overwrite_replaces_a_rule_but_keeps_other_runs_and_the_users_files(run):
    for _ in range(2):
        run(f"{CLASSIFY} --duckdb rule/mirror.duckdb --run q1 --overwrite")
    run(f"{DERIVE} --out rule --overwrite")
    assert len(pl.read_parquet("rule/cutoffs.parquet")) == 1
    assert query("rule/mirror.duckdb", "SELECT run FROM tc_runs ORDER BY 1") == [("q1",), ("study",)]
    Path("rule/notes.txt").touch()
    assert "notes.txt" in run(f"{DERIVE} --out rule --overwrite", 2)


@pytest.mark.usefixtures("no_report")
@pytest.mark.parametrize(("error", "status"), [(OSError("No space left"), 2), (KeyboardInterrupt(), 130)])
def test_nothing_is_left_half_written(run, monkeypatch, error, status):
    monkeypatch.setattr("twocutoff_polars._outputs.mirror.write.define_views", fail_with(error))
    run(f"{DERIVE} --out other", status)
    run(f"{DERIVE} --out rule --overwrite", status)
    run(f"{CLASSIFY} --duckdb registry.duckdb --run q1", status)


@pytest.mark.usefixtures("no_report")
def test_labels_do_not_become_formulas_and_still_classify(run):
    names = pl.col("site").replace({"S1": "=1+1", "S2": "'=1+1"}).alias("@site")
    STUDY.with_columns(names).write_csv("study.csv")
    NEW.with_columns(names, note=pl.lit("a;+cmd"), change=pl.lit("-4")).write_csv("new.csv")
    run(f"{DERIVE} --by @site --out odd")
    run("classify new.csv --rule odd --out zones.csv")
    for name in ("odd/cutoffs.csv", "zones.csv"):
        cells = [cell for row in csv.reader(Path(name).read_text("utf-8-sig").splitlines()) for cell in row]
        assert not [cell for cell in cells if re.search("(^|;)[-=+@]", cell) and cell != "-4"]
    written = pl.read_csv("zones.csv")
    assert (written["zone"].to_list(), written["change"][0]) == (expected_zones().to_list(), -4)


def test_a_newer_damaged_or_edited_rule_is_refused(run):
    index, copy = Path("rule/rule.json"), Path("rule/cutoffs.csv")
    copy.write_bytes(copy.read_bytes().replace(b"S1", b"S3"))
    assert "editing it changes no cutoff" in run(CLASSIFY, 2)
    copy.unlink()
    run(CLASSIFY)
    Path("rule/baseline.parquet").write_text("")
    assert "has changed" in run(f"{CLASSIFY} --overwrite", 2)
    index.write_text(json.dumps({"format": 2}))
    assert "Upgrade" in run(f"{CLASSIFY} --overwrite", 2)
    index.write_text("{")
    assert "damaged" in run(f"{CLASSIFY} --overwrite", 2)


def test_a_rule_of_format_1_still_classifies(run):
    """The index as format 1 spells it. Its tables have versions and tests of their own."""
    checksums = json.loads(Path("rule/rule.json").read_text())["sha256"]
    columns = {"biomarker": "ptau217", "outcome": "amyloid", "by": ["site"], "confounders": []}
    coding = {"censored": "half", "missing": {"ptau217": ["QNS"]}, "values": {"ptau217": {"high": 9.0}}}
    index = {"format": 1, "columns": columns | {"subject": None, "weights": None}, "coding": coding}
    Path("rule/rule.json").write_text(json.dumps(index | {"sha256": checksums}))
    Path("new.csv").write_text("site,ptau217\nS1,<0.1\nS1,QNS\nS1,high\nS1,0.3\n")
    assert main(shlex.split(CLASSIFY)) in (0, 3)
    assert zones()["ptau217"].to_list() == [0.05, None, 9, 0.3]


@pytest.mark.slow
def test_the_examples_in_the_docs(run):
    page = (ROOT / "docs" / "command.md").read_text(encoding="utf-8")
    exec(re.findall(r"```python\n(.*?)```", page, re.DOTALL)[0], {})
    examples = re.findall(r"^    twocutoff (.*?)(?:  # exits with (\d))?$", page, re.MULTILINE)
    assert len(examples) > 2
    for line, status in examples:
        said = run(line, int(status or 0))
        assert not status or said.partition("]")[0] in page


@pytest.mark.slow
def test_help_comes_without_the_heavy_imports():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    assert project["scripts"] == {"twocutoff": f"{main.__module__}:main"}
    command = [sys.executable, "-X", "importtime", "-m", "twocutoff_polars", "derive", "--help"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, encoding="utf-8", check=True)
    assert "--sens-target" in done.stdout
    assert not re.search(r"\| +(duckdb|scipy|xgboost|matplotlib)$", done.stderr, re.MULTILINE)
