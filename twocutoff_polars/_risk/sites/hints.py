"""What the moments of its two classes suggest for a site's intercept and slope, by Fisher's discriminant.

With a strong marker that is more precise than a small site's logistic regression; with a weak one it adds nothing, and
fades. It holds only if the classes are near normal, so the mixed model learns how far to trust it, as a covariate.
"""

import numpy as np

from twocutoff_polars._runtime.arrays import Array

_TINY = 1e-9


def hints_from(n: Array, sums: Array, squares: Array) -> Array:
    """For each site and fold: how its intercept and its factor on the slope differ from the sites' mean."""
    means, size = sums / np.maximum(n, _TINY), np.maximum(n.sum(axis=-1), _TINY)
    degrees, scatter = np.maximum(size - 2, _TINY), (squares - sums * means).sum(axis=-1) * (size > 2)
    variance = np.maximum(scatter.sum(axis=0) / degrees.sum(axis=0), _TINY)
    distance = _shrunk(means[..., 1] - means[..., 0], variance * size / np.maximum(n.prod(axis=-1), _TINY**2))
    slope = distance / (variance * _shrunk(scatter / degrees / variance, 2 / degrees).clip(0.1))

    share, overall = n[..., 1] / size, n[..., 1].sum(axis=0) / size.sum(axis=0)
    prevalence = _shrunk(share, overall * (1 - overall) / size).clip(1e-3, 1 - 1e-3)
    middle = _shrunk(sums.sum(axis=-1) / size + distance * (0.5 - share), variance / size)
    intercept = np.log(prevalence / (1 - prevalence)) - slope * middle
    factor = slope / np.maximum(np.median(slope, axis=0), 0.3 / np.sqrt(variance))
    hints = np.stack([intercept.clip(-20, 20), factor.clip(0, 3)], axis=-1)
    between = np.median(distance, axis=0) ** 2 * overall * (1 - overall)
    strength = np.minimum(2 * between / (between + variance), 1)
    return (hints - hints.mean(axis=0)) * strength[:, None]


def _shrunk(values: Array, noise: Array) -> Array:
    """Each site's value, drawn towards the sites' mean as far as it is noise."""
    noise = noise + _TINY
    weight = 1 / (noise + noise.min(axis=0) * 3)
    mean = np.average(values, axis=0, weights=weight)
    between = np.average((values - mean) ** 2 - noise, axis=0, weights=weight**2).clip(0) + 0.1 / weight.max(axis=0)
    return mean + (values - mean) * between / (between + noise)
