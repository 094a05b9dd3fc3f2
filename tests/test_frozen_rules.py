"""A rule that leaves the package classifies as it did inside."""

import re
from datetime import datetime

import duckdb
import polars as pl
import pytest
from support import ROOT, adjust, binormal

import twocutoff_polars as tc

COPIES = {
    "15 digits": lambda table: table.with_columns(pl.col("c_L", "c_H").round_sig_figs(15)),
    "row numbers": lambda table: pl.read_csv(table.to_pandas().to_csv().encode()),
    "an index": lambda table: table.with_row_index(),
    "notes": lambda table: table.with_columns(signed_by=pl.lit("QA"), note=pl.int_range(pl.len())),
}


def mirrored(zones):
    tc.to_duckdb(zones, connection := duckdb.connect())
    return connection


@pytest.fixture(scope="module")
def rules(registry):
    ratios = registry.with_columns(ratio=pl.col("ab_ratio") / pl.col("ptau217")).with_row_index()
    adjusted = adjust(ratios, "ratio")
    return {
        "falling": (ratios, "ratio", tc.cutoffs_empirical(ratios, "ratio", "amyloid", by=["site", "apoe4"])),
        "sensspec": (ratios, "ratio", tc.cutoffs_sensspec(adjusted)),
        "on risk": (adjusted, "adjusted_risk", tc.cutoffs_empirical(adjusted, "adjusted_risk", ppv_target=0.9)),
        "closed": (ratios, "ptau217", tc.classify(ratios, "ptau217", 0.2, 0.3, closed="none")),
    }


@pytest.mark.slow
@pytest.mark.parametrize("rule", ["falling", "sensspec", "on risk", "closed"])
@pytest.mark.parametrize("copy", [*COPIES, "mirror"])
def test_every_copy_is_the_whole_rule(rules, rule, copy):
    rows, values, zones = rules[rule]
    table = mirrored(zones).sql("FROM tc_cutoffs") if copy == "mirror" else COPIES[copy](tc.cutoffs(zones))
    again = tc.classify(rows, values, cutoffs=table)
    assert again["zone"].equals(zones["zone"])
    whole = ["direction", "closed", "applies_to", "sens_target", "spec_target", "npv_target", "ppv_target"]
    assert tc.cutoffs(again).select(whole).equals(tc.cutoffs(zones).select(whole))


def test_the_table_says_what_it_promises_and_is_not_contradicted(rules):
    rows, _, zones = rules["on risk"]
    table = tc.cutoffs(zones)
    assert table.select("closed", "applies_to", "sens_target", "ppv_target").row(0) == ("both", "risk", 0.95, 0.9)
    with pytest.raises(tc.OptionError, match="apply to risk"):
        tc.classify(rows, "ratio", cutoffs=table.drop("method"))
    with pytest.raises(tc.OptionError, match="contradicts"):
        tc.classify(rows, "adjusted_risk", cutoffs=table, closed="left")
    with pytest.raises(tc.OptionError, match="'site'"):
        tc.classify(
            rows.select("adjusted_risk"),
            "adjusted_risk",
            cutoffs=table.head(1).drop("applies_to").with_columns(biomarker=pl.lit("adjusted_risk")),
        )


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(6))
def test_cutoffs_as_printed_keep_every_zone(seed, tmp_path, capsys):
    rows = binormal(150, 150, [1.5, 4.5][seed % 2], seed).with_columns(pl.col("x") * [1e-5, -1, 1e6][seed % 3])
    zones = tc.cutoffs_empirical(rows, "x", "y")
    tc.report(zones, tmp_path / "report.html")
    in_report = re.search(r"below (\S+) is.*one above (\S+) is", (tmp_path / "report.html").read_text("utf-8")).groups()
    tc.show(tc.cutoffs(zones), width=400)
    for low, high in (in_report, capsys.readouterr().out.splitlines()[1].split()[3:5]):
        printed = rows.select(pl.col("x").twocutoff.zone(float(low), float(high), direction=zones["direction"][0]))
        assert printed["x"].equals(zones["zone"])
    assert all(len(re.sub(r"e.*|\D", "", text).strip("0")) <= 7 for text in in_report)


def test_the_shipped_queries_honour_the_scale_and_the_boundary(registry, adjusted):
    fixed = tc.classify(registry, "ptau217", 0.25, 0.9, closed="none")
    tc.to_duckdb(fixed, connection := duckdb.connect(), tc.cutoffs_empirical(adjusted, "adjusted_risk"))
    found = connection.sql((ROOT / "sql" / "examples" / "classify_new_values.sql").read_text()).pl()
    assert found.select("method", "zone").rows() == [
        ("fixed", "Negative"),
        ("fixed", "Negative"),
        ("fixed", "Positive"),
    ]
    for file in (*(ROOT / "sql" / "examples").iterdir(), ROOT / "docs" / "sql.md"):
        for query in re.findall(r"SELECT[^;`]*tc_zone\([^;`]*", file.read_text(encoding="utf-8")):
            assert "closed :=" in query
            assert "applies_to" in query


@pytest.mark.parametrize("stored", [False, True])
def test_profiles_outside_the_data_are_flagged(registry, stored):
    model = (
        tc.load(ROOT / "tests/stored/format_1/model.zip")
        if stored
        else tc.fit(registry, "ptau217", "amyloid", ["age", "sex", "egfr"])
    )
    profiles = pl.DataFrame(
        {"age": [70, 200, 70, 70], "sex": "F", "egfr": [80.0, 80.0, 0.08, None], "site": "S1", "biomarker": "ptau217"}
    )
    with pytest.warns(tc.TwoCutoffWarning, match="outside_data"):
        assert model.cutoffs_for(profiles)["flags"].str.contains("outside_data").to_list() == [False, True, True, False]


@pytest.mark.parametrize("complete_cases", [False, True])
def test_personal_cutoffs_agree_with_predict_about_incomplete_profiles(registry, complete_cases):
    model = tc.fit(registry, "ptau217", "amyloid", ["age", "egfr"], complete_cases=complete_cases)
    profiles = pl.DataFrame({"age": [70, 70, None], "egfr": [80, None, None]})
    found, risk = model.cutoffs_for(profiles), model.predict(profiles.with_columns(ptau217=0.3))["adjusted_risk"]
    assert found["c_L"].is_null().equals(risk.is_null())
    assert found["flags"].str.contains("incomplete").equals(risk.is_null())


def test_a_confounder_that_is_wholly_missing_is_flagged(registry):
    rows = registry.with_columns(pl.when(pl.col("site") != "S2").then("egfr"))
    model = tc.fit(registry, "ptau217", "amyloid", ["egfr"], by="site")
    for score in (lambda: tc.adjust(rows, "ptau217", "amyloid", ["egfr"], by="site"), lambda: model.predict(rows)):
        with pytest.warns(tc.TwoCutoffWarning, match=r"empty_confounder at \[biomarker='ptau217', site='S2'\]:"):
            score()
    assert model.predict(rows.filter(site="S2").head(1))["fit_flags"].item() == ""


def test_tables_that_hold_only_part_of_a_rule_are_refused(registry):
    zones = tc.cutoffs_empirical(registry, "ab_ratio", "amyloid", by="site")
    one_site = mirrored(zones).sql("SELECT group_label, c_L, c_H FROM tc_cutoffs WHERE group_label = 'S1'")
    partial = {
        "evaluate": tc.evaluate(zones),
        "group_keys": one_site,
        "no cutoffs": tc.cutoffs(tc.cross_validate(zones)),
    }
    for cause, table in partial.items():
        with pytest.raises(tc.TwoCutoffError, match=cause):
            tc.classify(registry, "ab_ratio", cutoffs=table)


def test_warnings_about_personal_cutoffs_name_no_patient(registry):
    model = tc.fit(registry, "ptau217", "amyloid", ["age"])
    new = pl.DataFrame({"chart": ["ZZ991", "ZZ992"], "ptau217": 0.3, "age": 110.0, "note": ["x", None]})
    with pytest.warns(tc.TwoCutoffWarning, match="outside_data") as caught:
        zones = tc.classify(new, "ptau217", cutoffs=model.cutoffs_for(new))
    assert not any("ZZ99" in str(warning.message) for warning in caught)
    assert not zones["cutoff_flags"].str.contains("no_site").any()


@pytest.mark.parametrize("keys", [["yes", "no"], ["T", "F"], [datetime(2020, 1, 1, 8), datetime(2020, 1, 1, 8, 0, 5)]])
def test_keys_match_whatever_a_reader_made_of_them(keys, registry, tmp_path):
    rows = registry.with_columns(key=pl.Series(keys).gather(pl.int_range(registry.height, eager=True) % 2))
    zones = tc.cutoffs_empirical(rows, "ptau217", "amyloid", by="key")
    tc.cutoffs(zones).write_csv(tmp_path / "rule.csv")
    for read in (duckdb.read_csv, pl.read_csv):
        assert tc.classify(rows, "ptau217", cutoffs=read(str(tmp_path / "rule.csv")))["zone"].equals(zones["zone"])
