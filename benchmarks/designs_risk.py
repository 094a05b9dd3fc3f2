"""Designs of defaults_study.py: risks under a reference test that is sometimes wrong, and what a floor costs."""

import warnings
from unittest.mock import patch

import numpy as np
import polars as pl
from cohorts import CONFOUNDERS, cohort
from populations import SKEWED
from scipy.special import expit, logit

import twocutoff_polars as tc
from twocutoff_polars._risk import recipes
from twocutoff_polars._risk.link import PLAIN_LINK
from twocutoff_polars._runtime.workers import InlineExecutor

RISK, TRUTH = pl.col("adjusted_risk"), pl.col("true_risk")


def studies_of(population, count, rows):
    """In the columns of cohorts.py."""
    found = population.studies(count, rows, seed=rows).rename({"study": "site", "x": "marker", "ill": "disease"})
    evidence = population.cases.logpdf(found["marker"]) - population.controls.logpdf(found["marker"])
    return found.with_columns(true_risk=expit(logit(0.3) + evidence))


def misread(rows, share):
    """The reference test is wrong for this share of people. The true risk becomes that of a positive test."""
    wrong = pl.Series(np.random.default_rng(1).random(rows.height) < share)
    return rows.with_columns(pl.col("disease").cast(pl.Boolean) ^ wrong, true_risk=share + (1 - 2 * share) * TRUTH)


def with_and_without(rows, **options):
    """The risks as they are fitted, and with no floor or ceiling."""
    confounders = [name for name in CONFOUNDERS if name in rows.columns]
    options |= {"by": "site", "device": "cpu", "executor": InlineExecutor()}
    fitted = tc.adjust(rows, "marker", "disease", confounders, **options)
    with patch.object(recipes, "fit_link", lambda *_, **__: PLAIN_LINK):
        return fitted, tc.adjust(rows, "marker", "disease", confounders, **options)


def tails(scored):
    """Stated and true: the risk in each study's lowest tenth, and the chance of a negative test in its highest."""
    place = (RISK.rank("ordinal") / pl.len()).over("site")
    low, high = (np.array(scored.filter(own).select(RISK, TRUTH).mean().row(0)) for own in (place <= 0.1, place > 0.9))
    return [*low, *(1 - high)]


def cost(fitted, plain):
    """The error against the true risk, as a multiple of that with no floor, and the share of studies that get one."""
    errors = [own.group_by("site").agg(((RISK - TRUTH) ** 2).mean().sqrt())[:, 1].mean() for own in (fitted, plain)]
    changed = fitted.filter(plain["adjusted_risk"] != RISK)["site"].n_unique()
    return errors[0] / errors[1], changed / fitted["site"].n_unique()


def falls_back(scored):
    return tc.cutoffs(tc.cutoffs_percentile(scored))["flags"].str.contains("fallback").mean()


def imperfect(name, rows, **options):
    fitted, plain = with_and_without(rows, **options)
    yield f"{name}: low stated, true; high stated, true", tails(fitted)
    yield f"{name}: the same with no floor", tails(plain)
    yield f"{name}: error ratio, with a floor", cost(fitted, plain)
    yield f"{name}: the percentile rule falls back, and with no floor", [falls_back(fitted), falls_back(plain)]


def lines(population):
    warnings.simplefilter("ignore", tc.TwoCutoffWarning)
    studies = studies_of(population, 50, 2000)
    for share in (0.05, 0.025):
        yield from imperfect(f"2,000 rows, {share:.1%} wrong", misread(studies, share))
    yield "2,000 rows, none wrong: error ratio, with a floor", cost(*with_and_without(studies))
    if population is not SKEWED:  # as the cohorts' markers are
        return
    yield from imperfect("plasma, 2,000 rows, 5% wrong", misread(cohort("plasma", 20, 2000, 1), 0.05))
    yield from imperfect("plasma, 20 x 100 borrowing, 5% wrong", misread(cohort("plasma", 20, 100), 0.05), borrow=True)
    for kind in ("plasma", "nonlinear"):
        for sites, rows, borrow in ((80, 250, False), (40, 1000, False), (2, 30_000, False), (40, 250, True)):
            found = cost(*with_and_without(cohort(kind, sites, rows, 1), borrow=borrow))
            yield f"{kind}, {sites} x {rows:,}, borrow={borrow}, none wrong: error ratio, with a floor", found
