"""What borrowing, `vary_with` and `heterogeneity` deliver, in simulated networks whose truth is known.

    python benchmarks/sites_study.py [borrowing|shapes|designs|bootstrap|varying|heterogeneity]

A miss is the root mean squared distance from 0.95 of what both cutoffs deliver in their site's population, over the
sites with five cases and five controls.
"""

import sys
from functools import partial

import common  # noqa: F401
import numpy as np
import polars as pl
from networks import CONFOUNDERS, KINDS, Network
from scipy import stats
from scipy.optimize import brentq
from scipy.special import expit, logit, ndtr

import twocutoff_polars as tc

FIRST_SEED = 5000


def rms(values):
    return float(np.sqrt(np.mean(np.asarray(values) ** 2)))


def delivery_of(network):
    """As `Network.delivered`, with each site's population drawn once."""
    people = [network._people(np.full(4000, site), np.random.default_rng(0)) for site in range(len(network.sizes))]

    def delivered(site, low, high):
        (_, prior, healthy), spread = people[site], network.spread[site]
        kept = ndtr((healthy + network.effect[site] - np.log(low)) / (0.55 * spread))
        cleared = ndtr((np.log(high) - healthy) / (0.5 * spread))
        return np.average(kept, weights=expit(prior)), np.average(cleared, weights=expit(-prior))

    return delivered


def outcomes_of(data, delivered, **roles):
    """Each site's result alone and borrowing, whether limits cover, and if it has a gray zone."""
    counts = data.group_by("site").agg(fewest=pl.min_horizontal(pl.sum("disease"), (1 - pl.col("disease")).sum()))
    sites = counts.filter(pl.col("fewest") >= 5)["site"].sort()
    alone, borrowed = (
        tc.cutoffs_empirical(data, "marker", "disease", by="site", borrow=borrow, direction="higher", **roles)
        for borrow in (False, True)
    )
    sites = sites.filter(sites.is_in(tc.cutoffs(alone).drop_nulls("c_L")["site"].implode()))
    found = [
        [
            delivered(*row)
            for row in tc.cutoffs(zones).filter(pl.col("site").is_in(sites.implode()))["site", "c_L", "c_H"].rows()
        ]
        for zones in (alone, borrowed)
    ]
    ends = data["marker"].min(), data["marker"].max()
    apart = [[have_a_gray_zone(partial(delivered, site), *ends)] * 2 for site in sites]
    return np.hstack([*found, covered(tc.intervals(borrowed), sites, delivered), apart])


def have_a_gray_zone(delivered, low, high):
    """If not, one cutoff beats both targets, and even the true cutoffs have a miss."""
    cutoff = brentq(lambda value: np.subtract(*delivered(value, value)), low, high, rtol=1e-4)
    return delivered(cutoff, cutoff)[0] < 0.95


def covered(intervals, sites, delivered):
    """Where the two true cutoffs cross, the reported one is their midpoint, so those sites do not count."""
    rows = []
    for site in sites:
        low, high = (intervals.filter(site=site, metric=name).row(0, named=True) for name in ("c_L", "c_H"))
        wide, narrow = delivered(site, low["lower"], high["upper"]), delivered(site, low["upper"], high["lower"])
        merged = low["lower"] == high["lower"] or low["upper"] == high["upper"]
        rows.append([np.nan if merged else wide[side] >= 0.95 >= narrow[side] for side in (0, 1)])
    return np.array(rows, float)


def summary_of(outcomes):
    """The miss as a share of the site's own, also with a gray zone; the sites under 90%; the least coverage."""
    alone, borrowed, covers, apart = np.split(np.vstack(outcomes), 4, axis=1)
    under = (f"{(own[:, 0] < 0.9).mean():.1%}" for own in (alone, borrowed))
    misses = (f"{rms(borrowed[rows] - 0.95) / rms(alone[rows] - 0.95):.2f}" for rows in (..., apart > 0))
    return [*misses, *under, f"{np.nanmean(covers, axis=0).min():.3f}"]


def risk_errors(data, fresh):
    """Alone and borrowing, on the fresh rows of the sites that have a model of their own."""
    models = (tc.fit(data, "marker", "disease", CONFOUNDERS, by="site", borrow=borrow) for borrow in (False, True))
    errors = np.array([model.predict(fresh)["adjusted_risk"] - fresh["true_risk"] for model in models])
    return errors[:, ~np.isnan(errors[0])]


def borrowing():
    print("sites × rows | kind | miss | with a gray zone | under 90%: alone | borrowing | coverage | risk error")
    for sites, rows, seeds in ((40, 100, 30), (8, 100, 100), (20, 1000, 20)):
        for kind in KINDS:
            outcomes, errors = [], []
            for seed in range(FIRST_SEED, FIRST_SEED + seeds):
                network = Network(kind, sites, rows, seed)
                outcomes.append(outcomes_of(data := network.draw(seed), delivery_of(network)))
                errors.append(risk_errors(data, network.draw(seed + seeds, 200)))
            alone, borrowed = np.hstack(errors)
            print(f"{sites} × {rows}", kind, *summary_of(outcomes), f"{rms(borrowed) / rms(alone):.2f}", sep=" | ")


class Shapes:
    """Sites whose classes are not log-normal. Each has its own calibration and prevalence."""

    def __init__(self, kind, sites, rows, seed):
        self.rng = rng = np.random.default_rng([seed, 2])
        self.sizes = np.maximum(20, rows * np.exp(rng.normal(0, 0.7, sites))).astype(int)
        self.factor, self.prevalence = np.exp(rng.normal(0, 0.2, sites)), expit(rng.normal(-0.6, 0.5, sites))
        shapes = {
            "gamma": (stats.gamma(2), stats.gamma(5, scale=1.2)),
            "normal": (stats.norm(0, 2), stats.norm(4, 2.5)),
            "heavy tails": (stats.t(3, 2, 1), stats.t(3, 5.5, 1.2)),
            "flat": (stats.uniform(0, 5), stats.uniform(3, 7)),
        }
        self.classes = [shapes.get(kind) or [*shapes.values()][site % 4] for site in range(sites)]

    def draw(self, rows=None):
        parts = []
        for site, (controls, cases) in enumerate(self.classes):
            size, prevalence = rows or self.sizes[site], self.prevalence[site]
            disease = self.rng.binomial(1, prevalence, size)
            level = np.where(disease, cases.rvs(size, self.rng), controls.rvs(size, self.rng))
            ill, well = prevalence * cases.pdf(level), (1 - prevalence) * controls.pdf(level)
            columns = {"marker": level * self.factor[site], "disease": disease, "true_risk": ill / (ill + well)}
            noise = {name: self.rng.normal(size=size) for name in CONFOUNDERS}
            parts.append(pl.DataFrame({"site": site, **columns, **noise}))
        return pl.concat(parts)

    def delivered(self, site, low, high):
        controls, cases = self.classes[site]
        return cases.sf(low / self.factor[site]), controls.cdf(high / self.factor[site])


def shapes():
    print("sites × rows | shape | miss | with a gray zone | under 90%: alone | borrowing | coverage | risk error")
    for sites, rows, seeds in ((40, 100, 10), (20, 1000, 10)):
        for kind in ("gamma", "normal", "heavy tails", "flat", "all four"):
            networks = [Shapes(kind, sites, rows, FIRST_SEED + seed) for seed in range(seeds)]
            outcomes = [outcomes_of(network.draw(), network.delivered) for network in networks]
            alone, borrowed = np.hstack([risk_errors(network.draw(), network.draw(200)) for network in networks])
            print(f"{sites} × {rows}", kind, *summary_of(outcomes), f"{rms(borrowed) / rms(alone):.2f}", sep=" | ")


def designs(seeds=15):
    """40 sites of 100 rows with an outcome, under each role that changes the effective sample size."""
    print("design | miss ÷ alone | with a gray zone | under 90%: alone | borrowing | coverage")
    for design in ("weights", "verification", "visits"):
        outcomes = []
        for seed in range(FIRST_SEED, FIRST_SEED + seeds):
            network, rng = (
                Network("spectrum", 40, 100 if design == "visits" else 220, seed),
                np.random.default_rng(seed),
            )
            data = network.draw(seed).with_row_index("id")
            drawn = pl.Series(rng.random(data.height)) < data["p_verified"]
            data, roles = {
                "weights": (data.with_columns(w=1 / pl.col("p_verified")).filter(drawn), {"weights": "w"}),
                "verification": (data.with_columns(pl.when(drawn).then("disease")), {"verification": "correct"}),
                "visits": (data[np.repeat(data["id"], rng.integers(1, 5, data.height))], {"subject": "id"}),
            }[design]
            outcomes.append(outcomes_of(data, delivery_of(network), **roles))
        print(design, *summary_of(outcomes), sep=" | ", flush=True)


def bootstrap(seeds=16):
    """Percentile cutoffs of a borrowed model. The truth is what the rule gives with the true risk."""
    print("kind | coverage of c_L | of c_H")
    roles = {"biomarker": "marker", "by": "site", "direction": "higher", "risk": "true_risk"}
    for kind in ("spectrum", "calibration", "unrelated"):
        hits = []
        for seed in range(FIRST_SEED, FIRST_SEED + seeds):
            network = Network(kind, 20, 150, seed)
            truth = tc.cutoffs(tc.cutoffs_percentile(network.draw(0, 30_000), **roles))
            truth = truth.unpivot(["c_L", "c_H"], index="site", variable_name="metric")
            adjusted = tc.adjust(network.draw(seed), "marker", "disease", CONFOUNDERS, by="site", borrow=True)
            hits.append(tc.intervals(tc.cutoffs_percentile(adjusted)).join(truth, on=["site", "metric"]))
        covers = pl.col("value").is_between("lower", "upper")
        shares = (pl.concat(hits).filter(metric=name).select(covers.mean()).item() for name in ("c_L", "c_H"))
        print(kind, *(f"{share:.3f}" for share in shares), sep=" | ", flush=True)


def varying(seeds=40):
    """One site of 4,000 rows, judged on 200,000 fresh ones."""
    print("vary_with | sensitivity, specificity at eGFR under 50 | overall | gray zone | share within 0.02")
    network = Network("calibration", 1, 4000, FIRST_SEED)
    fresh = network.draw(0, 200_000).with_columns(poor=pl.col("egfr") < 50)
    promises = ["rule_out_sensitivity", "rule_in_specificity"]
    for columns in (None, ["egfr"], ["egfr", "age"], ["egfr", "bmi", "sex"], ["sex"]):
        rows = []
        for seed in range(FIRST_SEED, FIRST_SEED + seeds):
            table = tc.cutoffs(tc.cutoffs_empirical(network.draw(seed, 4000), "marker", "disease", vary_with=columns))
            zones = tc.classify(fresh, "marker", cutoffs=table, outcome="disease")
            poor = tc.evaluate(zones, by="poor").filter("poor")[promises].row(0)
            rows.append([*poor, *tc.evaluate(zones)[*promises, "pct_indeterminate"].row(0)])
        within = (np.abs(np.array(rows)[:, :2] - 0.95) <= 0.02).all(axis=1).mean()
        print(columns, *(f"{value:.3f}" for value in np.mean(rows, axis=0)), within, sep=" | ")


def heterogeneity():
    """Sites whose two classes shift together, classified by fixed cutoffs. Each study is one biomarker of long data."""
    print("sites | rows | SD of the shift | the mean's coverage | a new site's: sensitivity, specificity")
    rng = np.random.default_rng(FIRST_SEED)
    for sites, rows, studies in ((8, 100, 800), (8, 1000, 800), (20, 100, 400), (20, 1000, 400), (40, 100, 400)):
        for spread in (0.15, 0.3, 0.5):
            shift = rng.normal(0, spread, studies * sites).repeat(rows)
            place, disease = np.arange(len(shift)) // rows, rng.binomial(1, 0.35, len(shift))
            columns = {
                "x": rng.normal(shift + 2 * disease),
                "y": disease,
                "site": place % sites,
                "study": place // sites,
            }
            table = pl.DataFrame({"biomarker": np.arange(studies).astype(str), "c_L": 0.4, "c_H": 1.6})
            zones = tc.classify(pl.DataFrame(columns), "x", cutoffs=table, biomarker_name="study", outcome="y")
            found, new = tc.heterogeneity(zones, by="site"), ndtr(1.6 + rng.normal(0, spread, 5000))
            cells = []
            for metric in ("rule_out_sensitivity", "rule_in_specificity"):
                own = found.filter(metric=metric)["lower", "upper", "prediction_lower", "prediction_upper"].drop_nulls()
                lower, upper, least, most = own.to_numpy().T[..., None]
                typical = expit(logit(new).mean())
                cells += [((lower <= typical) & (typical <= upper)).mean(), ((least <= new) & (new <= most)).mean()]
            print(sites, rows, spread, *(f"{v:.3f}" for v in (min(cells[::2]), *cells[1::2])), sep=" | ", flush=True)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (borrowing, shapes, designs, bootstrap, varying, heterogeneity)}
    for name in sys.argv[1:] or parts:
        parts[name]()
