"""Where the job's time goes on one core, and the error of a model that knows the true terms.

python benchmarks/floors.py
"""

import time
from collections import Counter

import common
import numpy as np
import xgboost
from cohorts import cohort
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import StratifiedKFold, cross_val_predict

from twocutoff_polars._risk import boosting, recipes, stages
from twocutoff_polars._runtime.workers import InlineExecutor

STAGES = {
    "XGBoost": [(boosting, "_matrix"), *((xgboost.Booster, name) for name in ("__init__", "boost", "predict"))],
    "Base margin": [(recipes.Robust, "base_margin"), (recipes.LogisticMargin, "margins")],
    "Mixture": [(stages, "fit_mixtures"), (stages, "posterior")],
}
WORK = [("plasma", 1, 1000, 100), ("plasma", 200, 250, 2), ("nonlinear", 1, 200_000, 2), ("plasma", 1, 2_000_000, 1)]
seconds = Counter()


def clocked(function, stage):
    def call(*args, **kwargs):
        start = time.perf_counter()
        result = function(*args, **kwargs)
        seconds[stage] += time.perf_counter() - start
        return result

    return call


def profile():
    for stage, functions in STAGES.items():
        for owner, name in functions:
            setattr(owner, name, clocked(getattr(owner, name), stage))
    common.job(cohort("plasma", 2, 300))
    print(
        "| Sites × rows | " + " | ".join(STAGES) + " | Rest of `adjust` | Cutoffs and `evaluate` |\n" + "|---" * 6 + "|"
    )
    for kind, sites, rows, repeats in WORK:
        seconds.clear()
        cohorts = (cohort(kind, sites, rows, 2027 + i) for i in range(repeats))
        adjust, rest = np.sum([common.job_in_parts(data, executor=InlineExecutor())[:2] for data in cohorts], axis=0)
        parts = [*(seconds[stage] for stage in STAGES), adjust - seconds.total(), rest]
        print(f"| {sites} × {rows:,} {kind} | " + " | ".join(f"{part / sum(parts):.0%}" for part in parts) + " |")


def best_risk(site):
    """Out-of-fold risk from a logistic regression on just the terms that made the `plasma` cohort."""
    terms = np.column_stack([np.log(site["marker"]), site["c1", "c3", "c4"], np.maximum(0, 70 - site["c5"])])
    terms = (terms - terms.mean(axis=0)) / terms.std(axis=0)
    folds = StratifiedKFold(5, shuffle=True, random_state=0)
    return cross_val_predict(LogisticRegression(alpha=1 / 3), terms, site["disease"], cv=folds, method="predict_proba")[
        :, 1
    ]


if __name__ == "__main__":
    profile()
    for sites, rows in (100, 1000), (200, 250):
        data = cohort("plasma", sites, rows, 2027)
        best = np.concatenate([best_risk(site) for site in data.partition_by("site")])
        ours = common.job(data)["adjusted_risk"]
        print(f"{sites} × {rows:,}: error {common.error(ours, data):.3f}, true terms {common.error(best, data):.3f}")
