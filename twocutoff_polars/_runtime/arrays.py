"""Arrays that may live on the host, in NumPy, or on a GPU, in CuPy."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

# CuPy's arrays stand in for these on a GPU.
type Floats = NDArray[np.floating[Any]]
type Integers = NDArray[np.integer[Any]]
type Mask = NDArray[np.bool_]
type Array = NDArray[Any]  # for code that takes any of them
type Numbers = Array | np.floating[Any] | float  # or a single one


def module_of(array: Array) -> Any:
    if isinstance(array, np.ndarray):
        return np
    if hasattr(array, "__cuda_array_interface__"):
        import cupy

        return cupy
    return array.__array_namespace__()


def to_host(array: Array) -> Array:
    anywhere: Any = array  # only CuPy's arrays have `get`
    return np.asarray(anywhere.get() if hasattr(array, "__cuda_array_interface__") else array)


def thinned(array: Array, most: int) -> Array:
    """At most `most` evenly spaced entries of a vector, on the host."""
    return to_host(array[:: max(1, -(-array.shape[0] // most))])


def expit(margin: Floats) -> Floats:
    xp = module_of(margin)
    odds_against: Floats = xp.exp(-xp.maximum(margin, -700.0))  # any lower would overflow
    return 1 / (1 + odds_against)


def logit(risk: Floats, least: float) -> Floats:
    """The log odds of a risk that is held `least` away from 0 and 1."""
    held = risk.clip(least, 1 - least)
    return np.log(held / (1 - held))
