"""How often `far_from_study` is raised for ordinary groups, and for groups in a wrong unit.

Each real marker is split in two at random: one half is the study, and groups are drawn from the other. The simulated
marker is like p-tau217, with a study of 1,000.
"""

import json
import warnings
from pathlib import Path

import numpy as np
import polars as pl

import twocutoff_polars as tc

DATA = Path(__file__).parents[2] / "shared" / "data"
SIZES, STUDIES, DRAWS = (1, 5, 10, 30, 100), 5, 10


def markers(rng):
    """Each marker's kind, direction, values and outcomes."""
    for name, source in json.loads((DATA / "sources.json").read_text()).items():
        rows = pl.read_csv(DATA / f"{name}.csv", infer_schema_length=None)
        for marker in source["biomarkers"]:
            ill = pl.col(source["outcome"]).cast(pl.String) == source["positive"]
            own = rows.select(x=marker["column"], y=ill).drop_nulls()
            yield "real", marker["direction"], own.cast({"x": pl.Float64})
    for _ in range(5):
        ill = rng.random(2000) < 0.4
        values = np.exp(rng.normal(1.2 * ill - 2, 0.45 + 0.1 * ill))
        yield "simulated", "higher", pl.DataFrame({"x": values, "y": ill})


def groups(rows, direction, rng):
    """Groups of each kind and size."""
    x, ill = rows.sort("x", descending=direction == "lower").to_numpy().T
    cases = x[ill == 1]
    kinds = {"as the study": x, "healthy": x[ill == 0], "cases": cases, "sickest half": cases[len(cases) // 2 :]}
    kinds |= {"x 10": x * 10, "/ 10": x / 10, "x 1000": x * 1000, "/ 1000": x / 1000, "logged": np.log(x[x > 0])}
    drawn = [(kind, rng.choice(own, n)) for kind, own in kinds.items() for n in SIZES for _ in range(DRAWS)]
    drawn += [("most extreme", end) for n in SIZES[:3] for end in (x[:n], x[-n:])]
    sizes = [len(values) for _, values in drawn]
    keys = {"group": np.arange(len(drawn)), "kind": [kind for kind, _ in drawn], "n": sizes}
    values = np.concatenate([values for _, values in drawn])
    return pl.DataFrame({name: np.repeat(key, sizes) for name, key in keys.items()} | {"x": values})


def main():
    warnings.simplefilter("ignore", tc.TwoCutoffWarning)
    rng, found = np.random.default_rng(0), []
    for data, direction, rows in markers(rng):
        for seed in range(STUDIES):
            shuffled = rows.sample(fraction=1, shuffle=True, seed=seed)
            table = tc.cutoffs(tc.cutoffs_empirical(shuffled[::2], "x", "y", direction=direction))
            zones = tc.classify(groups(shuffled[1::2], direction, rng), "x", cutoffs=table, by="group")
            far = pl.col("cutoff_flags").str.contains("far_from_study")
            found.append(zones.unique("group", maintain_order=True).select("kind", "n", data=pl.lit(data), far=far))
    rates = pl.concat(found).group_by("data", "kind", "n", maintain_order=True).agg(pl.col("far").mean() * 100)
    tc.show(rates.pivot("n", index=["data", "kind"], values="far"), digits=2)


if __name__ == "__main__":
    main()
