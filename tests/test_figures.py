"""Figures and the report."""

import io
import re
from html.parser import HTMLParser

import matplotlib as mpl
import matplotlib.pyplot as plt
import numpy as np
import polars as pl
import pytest
from matplotlib.collections import PathCollection
from matplotlib.colors import to_hex
from matplotlib.text import Text
from support import CONFOUNDERS, adjust, published

import twocutoff_polars as tc
from twocutoff_polars._outputs.figures.canvas import BLUE, GRAY, GREEN, RED

FIGURES = [tc.plot, tc.plot_dca, tc.plot_roc, tc.plot_calibration, tc.plot_sites]
NASTY = r"<b>$\nope$ & _x"


def texts(figure):
    figure.savefig(io.BytesIO(), format="png", dpi=30)
    return [text.get_text() for text in figure.findobj(Text)]


def points(axes):
    dots = [c for c in axes.collections if isinstance(c, PathCollection)]
    return np.concatenate([c.get_offsets()[:, 1] for c in dots]), np.array(
        [to_hex(f) for c in dots for f in c.get_facecolors()]
    )


def test_points_have_their_zones_colour_and_the_table_counts_them():
    zones = tc.classify(published(), "x", 0.223, 0.378, outcome="y", closed="right")
    figure = tc.plot(zones, positive_label="PET+")
    axes, strip = figure.axes
    values, colours = points(axes)
    assert [set(values[colours == colour]) for colour in (RED, GRAY, BLUE)] == [{0.223}, {0.224, 0.378}, {0.379, 0.9}]
    assert [(line.get_ydata()[0], line.get_linestyle()) for line in axes.lines] == [(0.223, "--"), (0.378, "--")]
    figure.draw_without_rendering()
    assert strip.tables[0].get_window_extent().y0 >= 0
    cells = strip.tables[0].get_celld()
    assert [cells[2, column].get_text().get_text() for column in range(4)] == ["PET+", "21", "72", "285"]


def test_a_panel_for_each_method_and_group(adjusted, zones):
    figure = tc.plot(zones, tc.cutoffs_sensspec(adjusted), panel_title=["A", "B"])
    assert [axes.get_title() for axes in figure.axes] == [f"S{site} · {title}" for title in "AB" for site in (1, 2, 3)]
    assert not any(axes.tables for axes in figure.axes)
    with pytest.raises(tc.OptionError, match="panel_title"):
        tc.plot(zones, panel_title=["A", "B"])


def test_curves_show_the_summaries(adjusted):
    zones = tc.cutoffs_empirical(adjusted.filter(site="S1"))
    lines = {to_hex(line.get_color()): line.get_ydata() for line in tc.plot_dca(zones).axes[0].lines}
    for colour, name in ((BLUE, "model"), (GREEN, "treat_all"), (RED, "treat_none")):
        np.testing.assert_allclose(lines[colour], tc.dca(zones)[name])
    roc = tc.plot_roc(zones)
    areas = [
        f"AUC {auc:.3f} ({low:.3f}–{high:.3f})" for auc, low, high in tc.auc(zones)["auc", "lower", "upper"].rows()
    ]
    assert set(areas) <= set(texts(roc))
    points = set(tc.roc(zones).filter(score="biomarker").select(1 - pl.col("specificity"), "sensitivity").rows())
    assert set(map(tuple, roc.axes[0].lines[1].get_xydata())) <= points
    slope = tc.tabulate(tc.calibration(zones)).filter(metric="slope")["estimate"].item()
    assert {f"Slope {slope}", areas[1]} <= set(texts(tc.plot_calibration(zones)))
    assert roc.axes[0].lines[-2].get_ydata()[0] == tc.evaluate(zones)["rule_out_sensitivity"].item()
    x, y = tc.plot_calibration(zones).axes[0].lines[-1].get_data()
    assert np.abs(x - y).max() < 0.2


@pytest.mark.parametrize("given", [False, True])
def test_plot_sites_draws_the_intervals(adjusted, given):
    zones = (
        tc.cutoffs_percentile(adjusted) if given else tc.cutoffs_empirical(adjusted, sens_target=0.9, spec_target=0.97)
    )
    intervals = tc.intervals(zones, n_boot=5)
    axes = tc.plot_sites(zones, intervals=intervals if given else None).axes[0]
    drawn = [segment[:, 0] for segment in axes.collections[1].get_segments()]
    np.testing.assert_allclose(drawn, intervals.filter(metric="c_L").select("lower", "upper"))


@pytest.mark.slow
def test_users_text_stays_text_and_nothing_global_changes(registry):
    data = registry.with_columns(pl.col("site") + NASTY).rename({"ptau217": NASTY})
    model = tc.fit(data, NASTY, "amyloid", CONFOUNDERS, by="site")
    before = dict(mpl.rcParams)
    for figure in (*(draw(tc.cutoffs_empirical(model.data.lazy())) for draw in FIGURES), model.plot_mixture()):
        assert any(f"S1{NASTY}" in text for text in texts(figure))
        assert figure._repr_png_().startswith(b"\x89PNG")
    assert dict(mpl.rcParams) == before
    assert plt.get_fignums() == []


def test_a_wild_value_ruins_no_figure(registry, tmp_path):
    data = registry.filter(site="S1").with_columns(
        pl.when(id=1).then(9999).otherwise("ptau217").alias("ptau217"), pl.col("amyloid").fill_null(0)
    )
    model = tc.fit(data, "ptau217", "amyloid")
    figure = tc.plot(tc.cutoffs_empirical(model.data))
    assert figure.axes[0].get_ylim()[1] < 10
    assert "Triangles lie beyond the axis." in texts(figure)
    model.save(tmp_path / "model.zip")
    for same in (model, tc.load(tmp_path / "model.zip")):
        assert same.plot_mixture().axes[0].get_xlim()[1] < 10


def test_200_sites():
    zones = tc.cutoffs_empirical(tc.datasets.registry(200, 100), "ptau217", "amyloid", by="site")
    figure = tc.plot(zones)
    assert len(figure.axes) == 12
    assert "12 largest of 200" in figure.get_supxlabel()
    axes = tc.plot_sites(zones).axes[0]
    assert len(points(axes)[0]) == 400
    assert len(axes.get_yticklabels()) <= 45


def test_the_decision_curve_of_zones(registry):
    zones = tc.cutoffs_empirical(registry, "ptau217", "amyloid")
    lines = {line.get_label(): line.get_ydata() for line in tc.plot_dca(zones).axes[0].lines}
    assert "Model" not in lines
    np.testing.assert_allclose(lines["Treat the Positive"], tc.dca(zones)["treat_positive"])
    np.testing.assert_allclose(lines["Treat all but the Negative"], tc.dca(zones)["treat_not_negative"])


@pytest.mark.parametrize(("draw", "score"), [(tc.plot_roc, "biomarker"), (tc.plot_calibration, "adjusted_risk")])
def test_an_overlay_has_a_panel_for_each_site(registry, draw, score):
    adjusted = adjust(registry, ["ab_ratio", "gfap"])
    figure = draw(adjusted, overlay=True, label={"gfap": "GFAP"}, colors={"gfap": "black"})
    assert [axes.get_title() for axes in figure.axes] == ["S1", "S2", "S3"]
    assert [text.get_text() for text in figure.legends[0].texts] == ["ab_ratio", "GFAP"]
    assert [to_hex(line.get_color()) for line in figure.axes[1].lines[1:]] == [BLUE, "#000000"]
    areas = tc.tabulate(tc.auc(adjusted)).filter(site="S2", score=score)["auc"]
    written = {text.get_text(): text.get_color() for text in figure.axes[1].texts}
    assert [written[f"AUC {area}"] for area in areas] == [BLUE, "#000000"]


@pytest.mark.slow
@pytest.mark.parametrize("draw", FIGURES)
def test_a_figure_takes_a_label_and_colours(zones, draw):
    def colours(figure):
        dots = {to_hex(face) for axes in figure.axes for own in axes.collections for face in own.get_facecolors()}
        return dots | {to_hex(line.get_color()) for axes in figure.axes for line in axes.lines}

    label = "Plasma phosphorylated tau 217 by Lumipulse (pg/mL)"
    for given in (label, {"ptau217": label, "gfap": "GFAP"}):
        figure = draw(zones, label=given, colors=["#123456"])
        assert any(label in text.replace("\n", " ") for text in texts(figure))
        assert "#123456" in colours(figure)
    for message, options in {
        "Did you mean 'ptau217'": {"label": {"ptau": "x"}},
        "label takes a text": {"label": 3},
        "not in the legend": {"colors": {"Nothing": "red"}},
        "not a colour": {"colors": "reddish"},
    }.items():
        with pytest.raises(tc.OptionError, match=message):
            draw(zones, **options)


def test_the_calibration_figure_needs_no_marker(adjusted):
    assert texts(tc.plot_calibration(adjusted.drop("ptau217"))) == texts(tc.plot_calibration(adjusted))


def test_one_label_cannot_serve_two_markers(registry):
    with pytest.raises(tc.OptionError, match="mapping"):
        tc.plot(tc.cutoffs_empirical(registry, ["ptau217", "gfap"], "amyloid"), label="pg/mL")


def test_every_figure_names_the_sites_that_it_lacks(registry):
    rows = registry.with_columns(
        amyloid=pl.when(site="S1").then(0).otherwise("amyloid"), ptau217=pl.when(pl.col("site") != "S2").then("ptau217")
    )
    model = tc.fit(rows, "ptau217", "amyloid", by="site")
    zones = tc.cutoffs_empirical(model.data)
    for figure in (*(draw(zones) for draw in FIGURES), tc.plot_roc(zones, overlay=True), model.plot_mixture()):
        assert re.search(r"Not drawn.*\[ptau217, S1\], \[ptau217, S2\]", figure.get_supxlabel().replace("\n", " "))


def test_a_single_cutoff_is_drawn_once(registry):
    zones = tc.cutoffs_single(registry, "ab_ratio", "amyloid", by="site")
    figure = tc.plot_sites(zones)
    assert [text.get_text() for text in figure.legends[0].texts] == ["Cutoff"]
    assert len(points(figure.axes[0])[0]) == 3
    first = tc.evaluate(zones).row(0, named=True)
    [dot] = tc.plot_roc(zones).axes[0].lines[-1].get_xydata()
    assert dot == pytest.approx([1 - first["specificity"], first["sensitivity"]])


def test_the_mixture_takes_a_label_and_colours(registry):
    figure = tc.fit(registry, "ptau217", "amyloid").plot_mixture(label="pg/mL", colors={"p_disease": "#123456"})
    assert figure.axes[0].get_xlabel().startswith("pg/mL")
    assert figure.axes[0].lines[-1].get_color() == "#123456"


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += re.sub(r"\s+", " ", data)


@pytest.mark.slow
def test_the_report(registry, tmp_path):
    data = pl.concat([registry, registry.head(6).with_columns(site=pl.lit("tiny"))])
    data = data.with_columns(pl.col("site") + NASTY, who=pl.format("PATIENT-{}", "id"))
    adjusted = adjust(data, "ab_ratio", subject="who", validate=True)
    zones = tc.cutoffs_empirical(adjusted)
    zones.lazy().twocutoff.report(tmp_path / "report.html", tc.cutoffs_sensspec(adjusted), title="<script>")
    page = Page(tmp_path / "report.html")
    first, metric = tc.cutoffs(zones).row(0, named=True), tc.intervals(zones).row(0, named=True)
    for expected in (
        f"S1{NASTY}. A value of ab_ratio below {first['c_L']:.4g} is Positive",
        f"{100 * metric['estimate']:.1f} ({100 * metric['lower']:.1f}–{100 * metric['upper']:.1f})",
        "Too few people",
        "from the biomarker and age, sex, egfr",
        f"twocutoff_polars {tc.__version__}",
        "not a medical device",
    ):
        assert expected in page.text
    assert "PATIENT" not in page.text
    assert not {"b", "script", "link", "a"} & {tag for tag, _ in page.tags}
    sources = [attributes["src"] for _, attributes in page.tags if "src" in attributes]
    assert len(sources) == 11  # zones, cutoffs and two forests for each frame, and three curves for both
    assert all(source.startswith("data:image/png") for source in sources)


def test_the_report_of_fixed_cutoffs_states_the_boundary_rule(tmp_path):
    tc.classify(published(), "x", 0.223, 0.378, outcome="y", closed="right").twocutoff.report(tmp_path / "r.html")
    text = Page(tmp_path / "r.html").text
    assert "at or below 0.223 is Negative" in text
    assert "11.8 (8.6–16.2)" in text


def test_calibration_bars_allow_for_repeat_visits(adjusted):
    def widths(frame, **roles):
        bars = tc.plot_calibration(frame, **roles).axes[0].collections[0].get_segments()
        return np.array([bar[1, 1] - bar[0, 1] for bar in bars])

    once = adjusted.filter(site="S1").drop_nulls("amyloid").head(300)
    copies = pl.concat([once] * 4)
    np.testing.assert_allclose(widths(copies, subject="id"), widths(once))
    assert (widths(copies) < 0.6 * widths(once)).all()


@pytest.mark.slow
def test_intervals_go_to_the_frame_that_they_came_from(adjusted, tmp_path):
    first, second = (tc.cutoffs_empirical(adjusted, npv_target=target) for target in (0.85, 0.9))
    limits = tc.intervals(second, level=0.5)
    tc.report(first, tmp_path / "r.html", second, intervals=limits)
    row = limits.filter(metric="c_L").row(0, named=True)
    before, after = Page(tmp_path / "r.html").text.split("The rule: Empirical (2)")
    assert f"({row['lower']:.4g}–{row['upper']:.4g})" in after
    assert f"({row['lower']:.4g}–{row['upper']:.4g})" not in before
    for output in (tc.plot_sites, lambda frame, **given: tc.report(frame, tmp_path / "r.html", **given)):
        for wrong in (limits, tc.evaluate(first), tc.intervals(tc.cutoffs_percentile(adjusted), n_boot=0)):
            with pytest.raises(tc.OptionError, match="another run"):
                output(first, intervals=wrong)


def test_figures_of_zones_on_risk_say_whose_risk_it_is(registry):
    zones = tc.cutoffs_empirical(tc.adjust(registry, ["ptau217", "gfap"], "amyloid", "age"), "adjusted_risk")
    labels = {axes.get_ylabel() for axes in tc.plot(zones, label={"gfap": "GFAP"}).axes}
    assert labels == {"Adjusted risk (ptau217)", "Adjusted risk (GFAP)"}
    assert "adjusted risk" in tc.plot_roc(zones, overlay=True).get_supxlabel()
