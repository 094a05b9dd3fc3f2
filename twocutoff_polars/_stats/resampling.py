"""Seeded, stratified draws: folds, the test split and bootstrap resamples. A subject's rows stay together.

The draws follow the order of the rows, so callers first put them in one that depends only on their values.
"""

import math
from collections.abc import Iterator

import numpy as np

from twocutoff_polars._runtime.arrays import Integers, Mask, module_of, to_host
from twocutoff_polars._stats.sample import CASE, CONTROL, UNLABELLED, Sample, row_hash

_ENOUGH_SETS = 40  # a Poisson count with this mean falls under a quarter of it about once in 250 million times
_LONGEST_DEAL = 1 << 17  # a longer deal repeats itself, which costs less than shuffling millions of rows


def deal_folds(sample: Sample, folds: int, seed: int) -> Integers:
    """A fold for each row, with cases, controls and unlabelled rows each spread evenly."""
    xp = module_of(sample.outcome)
    unit, stratum = _units(sample)
    fold: Integers = xp.empty(len(stratum), np.int16)
    dealt, rng = 0, np.random.default_rng([seed, 0])
    for label in (CASE, CONTROL, UNLABELLED):
        members = stratum == label
        if not (count := int(members.sum())):
            continue
        deck = ((dealt + np.arange(min(count, _LONGEST_DEAL))) % folds).astype(np.int16)
        rng.shuffle(deck)
        fold[members] = xp.asarray(deck if count == len(deck) else np.resize(deck, count))
        dealt += count
    return fold[unit]


def draw_test(sample: Sample, share: float, seed: int) -> Mask:
    """Which rows to hold out: `share` of the cases and of the controls."""
    unit, stratum = _units(sample)
    test = np.zeros(len(stratum), bool)
    for label in (CASE, CONTROL):
        members = np.flatnonzero(stratum == label)
        rng = np.random.default_rng([seed, label + 3])
        test[rng.choice(members, int(share * len(members) + 0.5), replace=False)] = True
    return test[unit]


def resample_counts(sample: Sample, seed: int) -> Iterator[Integers]:
    """Endless bootstrap resamples, each given as the number of copies of every row."""
    unit, stratum = _units(sample)
    strata = [members for label in (CASE, CONTROL, UNLABELLED) if len(members := np.flatnonzero(stratum == label))]
    rng = np.random.default_rng(seed)
    while True:
        counts = np.empty(len(stratum), np.intp)
        for members in strata:
            counts[members] = np.bincount(rng.integers(len(members), size=len(members)), minlength=len(members))
        yield counts[unit]


def poisson_copies(seeds: Integers, count: int) -> Iterator[Integers]:
    """So many Poisson bootstrap resamples. Rows with the same seed get the same number of copies, in any table."""
    steps = np.cumsum([math.exp(-1) / math.factorial(copies) for copies in range(12)])
    quantiles = steps.searchsorted((np.arange(1 << 16) + 0.5) / (1 << 16)).astype(np.int8)
    for salt in np.arange(count)[:, None]:
        yield quantiles.take((row_hash([seeds, salt, salt, salt]) >> np.uint64(48)).view(np.int64))


def one_row_per_subject(sample: Sample, seed: int) -> Sample:
    """A seeded choice among each subject's labelled rows."""
    if sample.subject is None:
        return sample
    sample = sample.take(sample.outcome != UNLABELLED)
    assert sample.subject is not None
    shuffled = np.random.default_rng(seed).permutation(sample.order())
    return sample.take(shuffled[np.unique(sample.subject[shuffled], return_index=True)[1]])


def has_repeat_visits(sample: Sample) -> bool:
    """Whether the rows fall into many small sets that share all of their confounders, and their outcome too.

    Independent rows that share their confounders still differ in outcome, since the marker varies among them.
    """
    if not sample.confounders:
        return False
    rows = np.nan_to_num(np.column_stack(sample.confounders), nan=np.inf)
    _, person, visits = np.unique(rows, axis=0, return_inverse=True, return_counts=True)
    cases, share = np.bincount(person, sample.outcome), sample.outcome.mean()
    expected = (1 - share**visits - (1 - share) ** visits).sum()  # sets with both outcomes, among independent rows
    return bool(expected >= _ENOUGH_SETS and np.count_nonzero(cases % visits) < expected / 4)


def _units(sample: Sample) -> tuple[Integers | slice, Integers]:
    """Each row's unit, numbered by first appearance, and each unit's outcome: a case if any of its rows is."""
    outcome, subject = sample.outcome, sample.subject
    if subject is None:
        return slice(None), outcome
    _, first, unit = np.unique(to_host(subject), return_index=True, return_inverse=True)
    unit = np.argsort(np.argsort(first))[unit]
    stratum = np.full(len(first), UNLABELLED, np.int8)
    np.maximum.at(stratum, unit, to_host(outcome))
    xp = module_of(outcome)
    return xp.asarray(unit), xp.asarray(stratum)
