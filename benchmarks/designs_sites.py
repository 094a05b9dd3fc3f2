"""Designs of defaults_study.py: borrowing at sites with milder cases, and bands of `vary_with` with few cases."""

import warnings

import numpy as np
import polars as pl
from scipy.special import ndtr, ndtri

import twocutoff_polars as tc

# Each site's rows, the prevalence, how many of the first sites are odd, and the cases at odd and at usual sites: pairs
# of a share of them, and by how many SDs those lie above the population's cases.
MILDER = {
    "2 of 20 sites are milder": ([100] * 20, 0.15, 2, [(1, -0.4)], [(1, 0.6)]),
    "4 of 20 have a mild fifth": ([100] * 20, 0.3, 4, [(0.2, -1.5), (0.8, 1)], [(1, 1)]),
    "80 rows beside two of 500": ([80, 500, 500], 0.3, 1, [(1, -0.2)], [(1, 0.6)]),
}
# For a normal score of the column: the column, the band, and by how many SDs the cases lie lower.
BANDS = {
    "a category": lambda score: (np.where(score < -1.28, "rare", "usual"), score < -1.28, 1.0 * (score < -1.28)),
    "a step": lambda score: (75 + 20 * score, score < -1.25, 1.0 * (score < -1.25)),
    "a slope": lambda score: (75 + 20 * score, score < -1.25, -0.4 * score),
    "no effect": lambda score: (75 + 20 * score, score < -1.25, 0 * score),
}


def markers(population, ill, shift, rng):
    """The cases are shifted by so many SDs, on the scale on which they are normal."""
    return population.at(ill, ndtr(rng.normal(ill * shift)))


def kept(population, cutoffs, shift):
    """The share of such cases at or above each cutoff."""
    return ndtr(shift - ndtri(population.cases.cdf(cutoffs)))


def networks(population, design, studies):
    """Each study is one biomarker of long data, so its sites borrow only from each other."""
    sizes, prevalence, odd_sites, odd, usual = MILDER[design]
    rng, site = np.random.default_rng(len(design)), np.tile(np.arange(len(sizes)).repeat(sizes), studies)
    ill = rng.random(len(site)) < prevalence
    shifts = [rng.choice([by for _, by in own], len(site), p=[share for share, _ in own]) for own in (odd, usual)]
    x = markers(population, ill, np.where(site < odd_sites, *shifts), rng)
    return pl.DataFrame({"study": np.arange(studies).repeat(sum(sizes)).astype(str), "site": site, "x": x, "ill": ill})


def milder_cases(population, design, studies):
    """Figures for the odd sites and for the usual ones."""
    _, prevalence, odd_sites, odd, usual = MILDER[design]
    rows, roles = networks(population, design, studies), {"by": "site", "biomarker_name": "study"}
    alone, borrowed = (
        tc.cutoffs_empirical(rows, "x", "ill", direction="higher", borrow=borrow, **roles) for borrow in (False, True)
    )
    is_odd = tc.cutoffs(alone)["site"].to_numpy() < odd_sites

    def sensitivity(cutoffs):
        return np.where(is_odd, *(sum(p * kept(population, cutoffs, by) for p, by in own) for own in (odd, usual)))

    def gray(low, high):
        of_controls = population.controls.cdf(high) - population.controls.cdf(low)
        return 100 * (prevalence * (sensitivity(low) - sensitivity(high)) + (1 - prevalence) * of_controls)

    pairs = [tc.cutoffs(zones)["c_L", "c_H"].to_numpy().T for zones in (alone, borrowed)]
    own, delivered = (sensitivity(low) for low, _ in pairs)
    limits = tc.intervals(borrowed).filter(metric="c_L")
    covers = (sensitivity(limits["lower"]) >= 0.95) & (sensitivity(limits["upper"]) <= 0.95)
    claimed, extra = tc.borrowing(borrowed)["worth_cases"].to_numpy(), gray(*pairs[1]) - gray(*pairs[0])
    return [
        {
            "alone": own[sites].mean(),
            "borrowing": delivered[sites].mean(),
            "extra gray points": extra[sites].mean(),
            "worth claimed": claimed[sites].mean(),
            "worth delivered": 0.95 * 0.05 / np.mean((delivered[sites] - 0.95) ** 2),
            "coverage": covers[sites].mean(),
        }
        for sites in (is_odd, ~is_odd)
    ]


def thin_band(population, design, rows, studies):
    """The sensitivity delivered in the band and overall, the gray share, and the share of studies that are flagged."""
    rng = np.random.default_rng(rows)
    ill, (column, _, lower) = rng.random(studies * rows) < 0.3, BANDS[design](rng.normal(size=studies * rows))
    data = {"study": np.arange(studies).repeat(rows), "x": markers(population, ill, -lower, rng), "ill": ill}
    zones = tc.cutoffs_empirical(
        pl.DataFrame({**data, "z": column}), "x", "ill", by="study", direction="higher", vary_with="z"
    )
    column, band, lower = BANDS[design](np.tile(ndtri((np.arange(200) + 0.5) / 200), studies))
    fresh = pl.DataFrame({"study": np.arange(studies).repeat(200), "x": 1.0, "z": column})
    low, high = tc.classify(fresh, "x", cutoffs=tc.cutoffs(zones))["c_L", "c_H"].to_numpy().T
    delivered, of_controls = kept(population, low, -lower), population.controls.cdf(high) - population.controls.cdf(low)
    gray = 0.3 * (delivered - kept(population, high, -lower)) + 0.7 * of_controls
    flagged = zones["cutoff_flags"].cast(pl.String).str.contains("small_sample").mean()
    return delivered[band].mean(), delivered.mean(), gray.mean(), flagged


def lines(population):
    warnings.simplefilter("ignore", tc.TwoCutoffWarning)
    for design, studies in zip(MILDER, (50, 20, 80), strict=True):
        for sites, found in zip(("odd", "usual"), milder_cases(population, design, studies), strict=True):
            yield f"{design}, {sites} sites: {', '.join(found)}", found.values()
    for design in BANDS:
        for rows in (200, 1000):
            name = f"vary_with {design}, {rows} rows: delivered in the band, overall, gray share, flagged"
            yield name, thin_band(population, design, rows, 300)
