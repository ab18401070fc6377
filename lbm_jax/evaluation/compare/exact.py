"""The test for a number of trials that was fixed beforehand.

Each start that two policies share is a 2x2 table, and the other trials of a case are one more. The test conditions on
every table's margins. So it is McNemar's exact test on pairs, and Fisher's on unpaired trials. SciPy has no form of it
for several tables, which pooling and partly paired trials need.
"""

import collections
import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from scipy import stats

from lbm_jax.evaluation.compare.trials import Trials


class Evidence(NamedTuple):
    p_value: float  # Two-sided, and not corrected.
    lead: float  # Positive where it favours the first policy.
    paired: int  # Each of these three counts both policies' trials.
    unpaired: int
    unused: int


def exact_test(cases: Sequence[tuple[Trials, Trials]]) -> Evidence:
    tables: collections.Counter[tuple[int, int, int, int]] = collections.Counter()  # Sizes, then successes.
    paired = unpaired = unused = 0
    for first, second in cases:
        ours, theirs = first.succeeded.__getitem__, second.succeeded.__getitem__
        groups = [(first.by_start[start], second.by_start[start]) for start in first.shared_starts(second)]
        shared = [(len(a), len(b), sum(map(ours, a)), sum(map(theirs, b))) for a, b in groups]
        whole = len(first.succeeded), len(second.succeeded), sum(first.succeeded), sum(second.succeeded)
        size, other_size, wins, other_wins = (total - sum(each) for total, *each in zip(whole, *shared, strict=True))
        tables.update(shared)
        paired += whole[0] + whole[1] - size - other_size
        if size and other_size:
            tables[size, other_size, wins, other_wins] += 1
            unpaired += size + other_size
        else:
            unused += size + other_size
    chances, observed = np.ones(1), 0
    for (size, other_size, wins, other_wins), count in tables.items():
        if 0 < wins + other_wins < size + other_size:
            chances = np.convolve(chances, _null(size, other_size, wins + other_wins, count))
            observed += count * wins
    below, above = float(chances[: observed + 1].sum()), float(chances[observed:].sum())
    return Evidence(min(1.0, 2 * min(below, above)), below - above, paired, unpaired, unused)


@functools.lru_cache(maxsize=1024)
def _null(size: int, other_size: int, successes: int, count: int) -> Float[np.ndarray, " wins"]:
    """The chance of each number of the first policy's successes, over `count` such tables, if the two are alike."""
    if size == other_size == 1:
        return stats.binom.pmf(np.arange(count + 1), count, 0.5)
    one = np.exp(stats.hypergeom.logpmf(np.arange(min(size, successes) + 1), size + other_size, successes, size))
    return functools.reduce(np.convolve, [one] * count)


def holm(p_values: Sequence[float]) -> list[float]:
    order, adjusted = np.argsort(p_values), np.empty(len(p_values))
    adjusted[order] = np.maximum.accumulate(np.sort(p_values) * np.arange(len(order), 0, -1))
    return np.minimum(adjusted, 1).tolist()
