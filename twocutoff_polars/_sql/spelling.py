"""Unicode's normal form by plain replacements, for a database that has no function for it."""

import unicodedata
from collections.abc import Collection
from functools import cache
from itertools import groupby, permutations
from typing import TypeAlias

Swap: TypeAlias = tuple[str, str]  # a text, and what replaces it


def composing_swaps(labels: Collection[str]) -> list[Swap]:
    """Made in order, they turn every Unicode form of one of the labels into that label, which is composed."""
    wholes = {unicodedata.normalize("NFD", label): label for label in labels}
    used = set("".join(wholes))
    apart = [(letter, parts) for letter, parts in _decompositions() if used.issuperset(parts)]
    weight = unicodedata.combining
    runs = {"".join(run) for text in wholes for is_mark, run in groupby(text, lambda c: weight(c) > 0) if is_mark}
    pairs = sorted({(a + b, b + a) for run in runs for a, b in permutations(run, 2) if weight(a) > weight(b)})
    in_order = pairs * (max(map(len, runs), default=1) - 1)  # a bubble sort of the accents on one letter
    together = sorted((swap for swap in wholes.items() if swap[0] != swap[1]), key=lambda swap: -len(swap[0]))
    return [*apart, *in_order, *together]


@cache
def _decompositions() -> list[Swap]:
    letters = map(chr, range(0x30000))  # no later plane has any
    return [(letter, parts) for letter in letters if (parts := unicodedata.normalize("NFD", letter)) != letter]
