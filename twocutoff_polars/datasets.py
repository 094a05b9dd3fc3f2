"""Simulated cohorts, for trying the package out. No row describes a real person."""

import numpy as np
import polars as pl

from twocutoff_polars._errors import check_integer, check_keywords
from twocutoff_polars._runtime.arrays import Array, Floats, expit

__all__ = ["registry", "vignette"]


@check_keywords
def vignette(n: int = 1000, seed: int = 123) -> pl.DataFrame:
    """The design of the R package's vignette: a normal marker, `PTAU`, and five confounders that are pure noise.

    NumPy's random numbers are not R's, so the rows differ from the vignette's own.

    Args:
        n: The number of people.
        seed: Seeds the simulation.

    Returns:
        A row for each person: `PTAU`, `AGE`, `SEX`, `BMI`, `HTN`, `DM` and `DISEASE`.

    Examples:
        >>> tc.datasets.vignette(n=200).shape
        (200, 7)
    """
    n, rng = check_integer("n", n, 1), np.random.default_rng(seed)
    disease = rng.binomial(1, 0.35, n)
    return pl.DataFrame(
        {
            "PTAU": rng.normal(25 + 10 * disease, 8),
            "AGE": rng.normal(35, 7, n).round(),
            "SEX": rng.integers(0, 2, n),
            "BMI": rng.normal(25, 4, n),
            "HTN": rng.binomial(1, 0.3, n),
            "DM": rng.binomial(1, 0.2, n),
            "DISEASE": disease,
        }
    )


@check_keywords
def registry(sites: int = 4, rows_per_site: int = 2000, seed: int = 123) -> pl.DataFrame:
    """A memory-clinic registry with three plasma markers, and amyloid status for about 60% of people.

    `ptau217` and `gfap` rise with amyloid, and `ab_ratio` falls. Age and APOE ε4 raise the risk; poor kidney function
    raises the first two markers without it. Each site has its own assay calibration and prevalence.

    Args:
        sites: The number of sites.
        rows_per_site: The number of people at each.
        seed: Seeds the simulation.

    Returns:
        A row for each person: `id`, `site`, `age`, `sex`, `apoe4`, `egfr`, the three markers and `amyloid`.

    Examples:
        >>> tc.datasets.registry(sites=2, rows_per_site=100).shape
        (200, 10)
    """
    sites, each = check_integer("sites", sites, 1), check_integer("rows_per_site", rows_per_site, 1)
    n, rng = sites * each, np.random.default_rng(seed)
    site = np.repeat(np.arange(sites), each)
    age = rng.normal(72, 8, n).clip(45, 98).round()
    apoe4 = rng.binomial(2, 0.2, n)
    egfr = rng.normal(80 - 0.8 * (age - 72), 17).clip(10, 130).round()
    amyloid = rng.binomial(1, expit(rng.normal(-1.1, 0.25, sites)[site] + 0.07 * (age - 72) + 1.2 * apoe4))
    kidney = np.maximum(0, 70 - egfr)

    def marker(level: float, shift: Array, noise: float, drift: float, digits: int) -> Floats:
        return np.round(level * np.exp(rng.normal(shift, noise) + rng.normal(0, drift, sites)[site]), digits)

    def sometimes(values: Array, share: float) -> pl.Series:
        return pl.Series(values).set(pl.Series(rng.random(n) >= share), None)

    return pl.DataFrame(
        {
            "id": np.arange(1, n + 1),
            "site": pl.Series([f"S{i + 1:0{len(str(sites))}}" for i in range(sites)]).gather(site),
            "age": age,
            "sex": pl.Series(["F", "M"]).gather(rng.integers(0, 2, n)),
            "apoe4": apoe4,
            "egfr": sometimes(egfr, 0.97),
            "ptau217": marker(0.14, 1.2 * amyloid + 0.018 * kidney, 0.5, 0.12, 3),
            "ab_ratio": sometimes(marker(0.095, -0.17 * amyloid, 0.12, 0.03, 4), 0.9),
            "gfap": sometimes(marker(95, 0.45 * amyloid + 0.02 * (age - 72) + 0.008 * kidney, 0.42, 0.1, 1), 0.8),
            "amyloid": sometimes(amyloid, 0.6),
        }
    )
