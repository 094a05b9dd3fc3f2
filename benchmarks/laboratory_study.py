"""How often the intervals of `bridge` cover the truth, and how often it says that a relation is not straight.

    python benchmarks/laboratory_study.py [studies [pairs ...]]

Each study is one group of a grouped call. The new lot reads 1 + 0.9 × the old.
"""

import sys

import common  # noqa: F401
import numpy as np
import polars as pl

import twocutoff_polars as tc

CUTOFFS = (10, 45)
SCATTERS = ("constant SD", "constant CV", "whole numbers")


def new_lot(old):
    return 1 + 0.9 * old


def measured(scatter, count, seed=1, bent=False):
    """Samples from 5 to 80 with an SD of 2, or log-normal ones around 20 with a CV of 5%. Bent loses 20% at 50."""
    rng = np.random.default_rng(seed)
    level = rng.uniform(5, 80, count) if scatter == "constant SD" else rng.lognormal(3, 0.8, count)
    truth = np.array([level, new_lot(level) / (1 + bent * level / 200)])
    noise = rng.normal(size=(2, count))
    old, new = truth + noise * [[2], [1.8]] if scatter == "constant SD" else truth * np.exp(0.05 * noise)
    pairs = pl.DataFrame({"old": old, "new": new})
    return pairs.select(pl.all().round()) if scatter == "whole numbers" else pairs


def bridged(scatter, pairs, studies, bent=False):
    rows = measured(scatter, pairs * studies, bent=bent).with_columns(study=pl.int_range(pl.len()) // pairs)
    return tc.bridge(rows, "old", "new", cutoffs=CUTOFFS, by="study")


def coverage(terms, scatter):
    """The true agreement is that of the true new cutoffs, and of the old ones, in many samples."""
    many, moved = measured(scatter, 400_000, seed=2), [new_lot(cutoff) for cutoff in CUTOFFS]
    before = pl.col("old").twocutoff.zone(*CUTOFFS)
    same = [many.select((before == pl.col("new").twocutoff.zone(*own)).mean()).item() for own in (moved, CUTOFFS)]
    truth = dict(zip(terms["term"].head(6), [1.0, 0.9, *moved, *same], strict=True))
    covers = pl.col("term").replace_strict(truth).is_between("lower", "upper")
    return dict(terms.group_by("term", maintain_order=True).agg(covered=covers.mean()).rows())


def flagged(terms):
    return terms["flags"].str.contains("not_linear").mean()


if __name__ == "__main__":
    studies, *sizes = map(int, sys.argv[1:] or [1000])
    for scatter in SCATTERS:
        for pairs in sizes or (20, 40, 100):
            straight, bent = bridged(scatter, pairs, studies), bridged(scatter, pairs, studies // 4, bent=True)
            shares = coverage(straight, scatter) | {"not_linear": flagged(straight), "if bent": flagged(bent)}
            print(scatter, pairs, *(f"{name} {share:.3f}" for name, share in shares.items()), sep=" | ", flush=True)
