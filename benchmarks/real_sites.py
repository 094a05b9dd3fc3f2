"""Borrowing on two real networks, fitted on part of each site and tested on the rest, beside lme4's `glmer`.

    python benchmarks/real_sites.py

The marker is age, and the outcome death. It reads ../shared/data/study, and needs R with lme4.
"""

import subprocess
import tempfile
from pathlib import Path

import common
import numpy as np
import polars as pl
from networks import CONFOUNDERS, Network

import twocutoff_polars as tc

DATA = common.HERE.parents[1] / "shared" / "data" / "study"
STUDIES = {
    "impact": ("study", ["motor_score", "pupil"], pl.lit(100)),
    "stroke": ("hospital", ["sex", "systolic", "conscious"], pl.len() // 2),
}
WAYS = {"alone": {"by": "site"}, "pooled": {}, "borrowing": {"by": "site", "borrow": True}}


def parts_of(name, seed):
    """The rows to fit, and the test rows of the sites that have five of each class in both parts."""
    site, _, fitted = STUDIES[name]
    data = pl.read_csv(DATA / f"{name}.csv").rename({site: "site", "age": "marker", "died": "disease"})
    data = data.sample(fraction=1, shuffle=True, seed=seed).with_columns(
        test=(pl.int_range(pl.len()) >= fitted).over("site")
    )
    fewest = pl.min_horizontal(pl.sum("disease"), (1 - pl.col("disease")).sum()).over("site", "test")
    return data.filter(~pl.col("test")), data.with_columns(fewest=fewest).filter(
        "test", pl.min("fewest").over("site") >= 5
    )


def miss(train, test, **way):
    table = tc.cutoffs(tc.cutoffs_empirical(train, "marker", "disease", direction="higher", **way))
    found = tc.evaluate(tc.classify(test, "marker", cutoffs=table, outcome="disease", by="site"))
    return np.sqrt(np.mean((found["rule_out_sensitivity", "rule_in_specificity"].to_numpy() - 0.95) ** 2))


def log_loss(risk, test):
    return float(-np.log(np.where(test["disease"], risk, 1 - np.asarray(risk))).mean())


def ours(train, test, confounders, **way):
    """The seconds to fit, and the test rows' risks."""
    seconds, model = common.timed(lambda: tc.fit(train, "marker", "disease", confounders, direction="higher", **way))
    return seconds, model.predict(test)["adjusted_risk"]


def glmer(train, test, formula):
    with tempfile.TemporaryDirectory() as name:
        train.write_csv(Path(name, "train.csv"))
        test.write_csv(Path(name, "test.csv"))
        seconds = subprocess.check_output([common.rscript(), common.HERE / "glmer.R", name, formula]).split()[-1]
        return float(seconds), pl.read_csv(Path(name, "risk.csv"))["risk"]


def main(seeds=10):
    print("data | way | miss | log loss | seconds")
    for name, (_, confounders, _) in STUDIES.items():
        rows = {way: [] for way in (*WAYS, "glmer")}
        for seed in range(5000, 5000 + seeds):
            train, test = parts_of(name, seed)
            for way, options in WAYS.items():
                seconds, risk = ours(train, test, confounders, **options)
                rows[way].append([miss(train, test, **options), log_loss(risk, test), seconds])
            seconds, risk = glmer(train, test, f"disease ~ marker + {' + '.join(confounders)} + (1 + marker | site)")
            rows["glmer"].append([np.nan, log_loss(risk, test), seconds])
        for way, own in rows.items():
            print(name, way, *(f"{value:.4f}" for value in np.mean(own, axis=0)), sep=" | ", flush=True)

    print("40 × 100, spectrum | error against the true risk | seconds")
    rows = []
    for seed in range(5000, 5000 + seeds):
        network = Network("spectrum", 40, 100, seed)
        train, test = network.draw(seed), network.draw(seed + seeds, 200)
        logged = (rows.with_columns(pl.col("marker").log()) for rows in (train, test))
        formula = f"disease ~ marker + {' + '.join(CONFOUNDERS)} + (1 + marker | site)"
        runs = ours(train, test, CONFOUNDERS, **WAYS["borrowing"]), glmer(*logged, formula)
        rows.append([[common.error(risk, test), seconds] for seconds, risk in runs])
    for way, own in zip(("borrowing", "glmer, given the log"), np.mean(rows, axis=0), strict=True):
        print(way, *(f"{value:.4f}" for value in own), sep=" | ")


if __name__ == "__main__":
    main()
