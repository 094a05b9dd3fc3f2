"""The figure and the report of zones that have no outcome, or hardly any."""

import html
import re

import polars as pl
import pytest

import twocutoff_polars as tc
from twocutoff_polars._outputs.report import page

ROW = pl.int_range(pl.len())
OUTCOMES = {"no role": None, "all null": pl.lit(None), "null text": pl.lit(None, pl.String)}


def classify(rows, outcome=None, **roles):
    if outcome is not None:
        rows, roles = rows.with_columns(amyloid=outcome), {"outcome": "amyloid", **roles}
    return tc.classify(rows, "ptau217", 0.223, 0.378, **{"by": "site", **roles})


def ticks(figure):
    return [label.get_text() for axes in figure.axes for label in axes.get_xticklabels()]


def as_ticks(counts):
    return [f"{zone}\n(n = {n})" for zone, n in counts["zone", "n"].rows()]


def as_row(counts):
    return " ".join(f"{n} {share}" for n, share in tc.tabulate(counts)["n", "share"].rows())


@pytest.fixture
def read(tmp_path, monkeypatch):
    """The text of a report, and its figures."""

    def contents(frame, *others, **options):
        figures = []
        monkeypatch.setattr(page, "png", lambda figure: figures.append(figure) or b"png")
        tc.report(frame, tmp_path / "report.html", *others, **options)
        body = (tmp_path / "report.html").read_text(encoding="utf-8").split("<body>")[1]
        return " ".join(html.unescape(re.sub(r"<[^>]*>", "", re.sub(r"</t[hd]>", " ", body))).split()), figures

    return contents


@pytest.mark.parametrize("outcome", OUTCOMES.values(), ids=OUTCOMES)
def test_the_figure_and_the_report_count_the_zones(registry, read, outcome):
    zones = classify(registry, outcome)
    counts = tc.count_zones(zones)
    assert ticks(tc.plot(zones.lazy())) == as_ticks(counts)
    text, figures = read(zones, sens_target=0.9, cohort="age", subgroups="sex")
    assert ticks(figures[0]) == as_ticks(counts)
    assert "There is no verdict, because nobody here has a diagnosis." in text
    assert f"S2 {as_row(counts.filter(site='S2'))}" in text
    assert f"S3, F {as_row(tc.count_zones(zones, by=['site', 'sex']).filter(site='S3', sex='F'))}" in text
    assert "age, mean (SD)" in text
    assert not re.search("(?i)sensitivity|AUC|with disease|None|not shown", text)


def test_a_study_and_a_delivery_side_by_side(registry, read):
    study, delivery = classify(registry, pl.col("amyloid"), by=[]), classify(registry, by=[])
    figure = tc.plot(study, delivery, add_table=True)
    assert [text.split("\n")[0] for text in ticks(figure)[:2]] == ["Control", "Disease"]
    assert ticks(figure)[2:5] == as_ticks(tc.count_zones(delivery))
    cells = figure.axes[-1].tables[0].get_celld()
    assert [int(cells[1, zone].get_text().get_text()) for zone in (1, 2, 3)] == tc.count_zones(delivery)["n"].to_list()
    text, _ = read(study, delivery)
    assert (text.count("How well the cutoffs perform"), text.count("nobody here has a diagnosis")) == (1, 1)
    assert text.count(as_row(tc.count_zones(study))) == 2  # some of the study's rows have no outcome either


def test_zones_on_a_predicted_risk_with_weights_and_visits(registry, read):
    model = tc.fit(registry, "ptau217", "amyloid", ["age"])
    new = model.predict(registry.drop("amyloid").with_columns(w=1 + ROW % 3, id=ROW // 2))
    zones = tc.classify(new, "adjusted_risk", 0.2, 0.8, weights="w", subject="id")
    text, figures = read(zones)
    assert as_row(tc.count_zones(zones)) in text
    assert "Percentages are weighted" in text
    assert [ticks(figure) for figure in figures] == [as_ticks(tc.count_zones(zones))]


def test_a_few_outcomes_are_neither_judged_nor_drawn(registry, read):
    zones = classify(registry, pl.when(ROW % 500 < 4).then(ROW % 2))
    text, figures = read(zones)
    assert "no group has five people with a diagnosis" in text
    assert [ticks(figure) for figure in figures] == [as_ticks(tc.count_zones(zones))]


@pytest.mark.parametrize("outcome", [None, pl.lit(None)], ids=["no role", "all null"])
@pytest.mark.parametrize(("rows", "people", "shown"), [(4, 4, False), (12, 4, False), (5, 5, True)])
def test_fewer_than_five_people_are_not_described(registry, read, outcome, rows, people, shown):
    data = registry.with_columns(
        site=pl.when(ROW.lt(rows)).then(pl.lit("Tiny")).otherwise("site"),
        sex=pl.when(ROW.is_between(600, 599 + rows)).then(pl.lit("Rare")).otherwise("sex"),
        id=pl.when((ROW % 600).lt(rows)).then(ROW // 600 * 600 + ROW % people).otherwise(ROW),
    )
    text, figures = read(classify(data, outcome, subject="id"), cohort="sex", subgroups="sex")
    titles = " ".join(axes.get_title() for figure in figures for axes in figure.axes)
    assert ("Tiny" in text, "Tiny" in titles, "Rare" in text) == (shown,) * 3
    assert "are not shown" in text
    with pytest.raises(tc.DataError, match="fewer than 5 people"):
        read(classify(registry.head(4), outcome))


def test_a_group_in_which_few_have_a_zone_is_not_counted(registry, read):
    kept = pl.when((pl.col("site") != "S1") | ROW.lt(3)).then("zone")
    zones = classify(registry).select("site", "ptau217", zone=kept)
    text, figures = read(zones, biomarker="ptau217", by="site")
    assert "S1" not in text.split("How people were classified")[1]
    assert len(figures[0].axes) == 2
