"""What a Python user would write: scikit-learn's mixture, `xgboost.cv` and a LOWESS, site by site."""

import numpy as np
import xgboost
from cohorts import CONFOUNDERS
from joblib import Parallel, cpu_count, delayed
from sklearn.metrics import roc_curve
from sklearn.mixture import GaussianMixture
from statsmodels.nonparametric.smoothers_lowess import lowess

PARAMS = {"objective": "binary:logistic", "max_depth": 3, "eta": 0.05, "subsample": 0.8, "colsample_bytree": 0.8}


def fit_site(x, y, confounders, threads):
    mixture = GaussianMixture(2, random_state=123).fit(x[:, None])
    p_disease = mixture.predict_proba(x[:, None])[:, mixture.means_.argmax()]
    params = {**PARAMS, "nthread": threads, "seed": 123}
    train = xgboost.DMatrix(np.column_stack([p_disease, confounders]), label=y, nthread=threads)
    rounds = len(xgboost.cv(params, train, 500, nfold=5, stratified=True, early_stopping_rounds=20))
    risk = xgboost.train(params, train, rounds).predict(train)

    low, high = x[risk < 0.05], x[risk >= 0.70]
    enough = min(len(low), len(high)) >= 5
    percentile = (np.quantile(low, 0.8), np.quantile(high, 0.2)) if enough else np.quantile(x, [0.05, 0.95])
    alarms, hits, thresholds = roc_curve(y, risk)
    grid, smooth = lowess(risk, x, frac=0.75, it=0, delta=0.01 * np.ptp(x)).T
    targets = thresholds[hits >= 0.8][0], thresholds[alarms <= 0.2][-1]
    sensspec = np.interp(targets, np.maximum.accumulate(smooth), grid)
    return risk, [np.bincount(2 * np.digitize(x, np.sort(pair)) + y, minlength=6) for pair in (percentile, sensspec)]


def run(data):
    """Each row's risk. The sites must be contiguous."""
    sites = data.partition_by("site")
    workers = min(cpu_count(), len(sites))
    columns = ((s["marker"].to_numpy(), s["disease"].to_numpy(), s[CONFOUNDERS].to_numpy()) for s in sites)
    fits = Parallel(workers)(delayed(fit_site)(*site, cpu_count() // workers) for site in columns)
    return np.concatenate([risk for risk, _ in fits])
