"""Every public method through every interface, on small and large inputs, in milliseconds.

python benchmarks/interfaces.py > benchmarks/interfaces.md
"""

import io
import platform
import tempfile
from pathlib import Path

import common
import duckdb
import polars as pl

import twocutoff_polars as tc
from twocutoff_polars._runtime.threads import cores

SHAPES = [(1, 1000), (1000, 1), (1, 2_000_000), (1000, 2000)]
MODEL = ("ptau217", "amyloid", ["age", "sex", "egfr"])
VIEWS = [
    "runs",
    "cutoffs",
    "performance",
    "confusion",
    "decision_curve",
    "intervals",
    "comparison",
    "calibration",
    "verdict",
]


def finished(result):
    if isinstance(result, pl.LazyFrame):
        result.collect()
    elif hasattr(result, "savefig"):
        result.savefig(io.BytesIO(), format="png")


def milliseconds(call):
    try:
        first = common.timed(lambda: finished(call()))[0]
    except tc.DataError:  # sites of one row can be neither fitted nor drawn
        return "–"
    seconds = first if first > 3 else common.timed(lambda: finished(call()), 1 if first > 0.3 else 3)[0]
    return f"{1000 * seconds:,.0f}" if seconds >= 0.01 else f"{1000 * seconds:.1f}"


def interfaces(frame, name, *arguments, **options):
    function, arrow = getattr(tc, name), frame.to_arrow()
    calls = [
        lambda: getattr(frame.twocutoff, name)(*arguments, **options),
        lambda: getattr(frame.lazy().twocutoff, name)(*arguments, **options),
        lambda: function(frame, *arguments, **options),
        lambda: function(arrow, *arguments, **options),
    ]
    return " / ".join(map(milliseconds, calls))


def column(sites, rows, folder):
    data = tc.datasets.registry(sites, rows, 2027)
    keys = {"by": "site"} if rows > 1 else {"by": []}  # tiny sites share a model and cutoffs, and are tabulated apart
    model = tc.fit(data, *MODEL, **keys)
    adjusted, apart = model.data, {} if rows > 1 else {"by": "site"}
    zones, pairs = tc.cutoffs_empirical(adjusted), tc.cutoffs_empirical(data, ["ptau217", "gfap"], "amyloid", **keys)
    profile, mirror = (
        pl.DataFrame({"age": [82], "sex": "F", "egfr": 40, "site": data["site"][0]}),
        folder / "mirror.duckdb",
    )
    text, arrow = data.select(pl.col("ptau217").cast(pl.String)), data.to_arrow()
    yield (
        "one pass: a Polars `group_by` and `quantile`",
        milliseconds(lambda: data.group_by("site").agg(pl.col("ptau217").quantile(0.5))),
    )
    for name in ("adjust", "fit"):
        yield name, interfaces(data, name, *MODEL, **keys)
    for name in ("cutoffs_percentile", "cutoffs_sensspec", "cutoffs_empirical"):
        yield name, interfaces(adjusted, name)
    yield "classify", interfaces(data, "classify", "ptau217", cutoffs=tc.cutoffs(zones))
    yield "cross_validate (empirical)", interfaces(zones, "cross_validate")
    for name in ("cutoffs", "evaluate", "compare", "confusion", "auc", "dca", "intervals", "audit"):
        yield name, interfaces(zones, name, **apart)
    for name in ("roc", "calibration", "verdict", "cohort"):
        yield name, interfaces(zones, name, **apart)
    yield "count_zones", interfaces(zones, "count_zones", **apart)
    yield "cutoffs_reflex", interfaces(data, "cutoffs_reflex", "ptau217", "ab_ratio", "amyloid", **keys)
    yield "baseline", interfaces(zones, "baseline")
    yield "monitor", interfaces(zones, "monitor", tc.baseline(zones))
    yield "cutoffs_single", interfaces(adjusted, "cutoffs_single")
    yield "cutoffs_empirical, varying", interfaces(adjusted, "cutoffs_empirical", vary_with=["egfr", "sex"])
    yield "compare_rules", interfaces(zones, "compare_rules", tc.cutoffs_single(adjusted))
    yield "compare_groups", interfaces(zones, "compare_groups", "sex")
    yield "robustness", interfaces(zones, "robustness")
    yield "allowable_bias", interfaces(zones, "allowable_bias", min_sensitivity=0.9)
    pooled = tc.classify(data, "ptau217", 0.22, 0.38, outcome="amyloid", by="site")
    yield "heterogeneity", interfaces(pooled, "heterogeneity")
    yield "adjust, borrowing", interfaces(data, "adjust", *MODEL, by="site", borrow=True)
    yield "cutoffs_empirical, borrowing", interfaces(data, "cutoffs_empirical", *MODEL[:2], by="site", borrow=True)
    yield "compare_biomarkers", interfaces(pairs, "compare_biomarkers", **apart)
    for name in ("plot", "plot_dca", "plot_roc", "plot_calibration", "plot_sites"):
        yield name, interfaces(zones, name)
    yield "report", interfaces(zones, "report", folder / "report.html")
    yield "to_duckdb", interfaces(zones, "to_duckdb", mirror, **apart)
    yield (
        "Model.predict",
        " / ".join(milliseconds(lambda f=f: model.predict(f)) for f in (data, data.lazy(), data, arrow)),
    )
    yield "Model.explain", milliseconds(lambda: model.explain(data))
    yield "Model.effects", milliseconds(model.effects)
    yield "to_sql", milliseconds(lambda: tc.to_sql(tc.cutoffs(zones), model=model))
    yield "Model.cutoffs_for", milliseconds(lambda: model.cutoffs_for(profile))
    yield "Model.plot_mixture", milliseconds(model.plot_mixture)
    yield "Model.save", milliseconds(lambda: model.save(folder / "model.zip"))
    yield "load", milliseconds(lambda: tc.load(folder / "model.zip"))
    for name, frame, expression in (
        ("Expr.zone", data, pl.col("ptau217").twocutoff.zone(0.2, 0.4)),
        ("Expr.parse", text, pl.col("ptau217").twocutoff.parse()),
    ):
        yield name, " / ".join(milliseconds(lambda f=f, e=expression: f.select(e)) for f in (frame, frame.lazy()))
    queries = {f"tc_{view}": f"FROM tc_{view}" for view in VIEWS}
    queries |= {
        view: f"SELECT group_label, zone, avg(value) FROM {view} GROUP BY ALL"
        for view in ("tc_subjects", "tc_gray_zone")
    }
    queries["tc_zone"] = (
        "SELECT tc_zone(value, c_L, c_H, direction := direction), count(*) FROM tc_subjects GROUP BY ALL"
    )
    with duckdb.connect(mirror) as connection:
        for name, sql in queries.items():
            yield f"SQL {name}", milliseconds(lambda sql=sql: connection.sql(sql).pl())


def main():
    columns = []
    for shape in SHAPES:
        with tempfile.TemporaryDirectory() as folder:
            columns.append(dict(column(*shape, Path(folder))))
    print("# Every method through every interface\n")
    print(
        f"Milliseconds on {cores()} cores ({platform.machine()}), from `python benchmarks/interfaces.py`. A cell holds"
    )
    print("DataFrame / LazyFrame / plain function / Arrow input. Figures include drawing a PNG. Sites of one row share")
    print("a model and cutoffs, and are summarised apart. Frames are classified by `cutoffs_empirical`.\n")
    print("| Method | " + " | ".join(f"{sites * rows:,} rows, {sites:,} site(s)" for sites, rows in SHAPES) + " |")
    print("|---" * (1 + len(SHAPES)) + "|")
    for name in columns[0]:
        print(f"| {name} | " + " | ".join(cells[name] for cells in columns) + " |")


if __name__ == "__main__":
    main()
