"""Tests between two policies: an exact one for a fixed number of trials, and one that may be run as trials come in.

Each start that two policies share is a 2x2 table, and the other trials of a case are one more. The test conditions on
every table's margins. So it is McNemar's exact test on pairs, and Fisher's on unpaired trials. SciPy has no form of it
for several tables, which pooling and partly paired trials need.

Where just one of a pair of trials succeeds, it is either policy's with equal chance if they are alike. The likelihood
ratio of a Beta prior on that chance against one half is then a martingale. By Ville's inequality, the chance that it
ever reaches 1 / level is at most the level.
"""

import collections
import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from scipy import stats
from scipy.special import betaln

from lbm_jax.tools.compare.trials import Trials

_PRIOR = 2.0  # Suits both 0.5 against 0.7 and large gaps. It ignores the budget, so that the budget may be raised.


class Evidence(NamedTuple):
    """Holds the result of one test, and how many trials it used."""

    p_value: float  # Two-sided, and not corrected.
    lead: float  # Positive where it favours the first policy.
    paired: int  # Each of these three counts both policies' trials.
    unpaired: int
    unused: int


def exact_test(cases: Sequence[tuple[Trials, Trials]]) -> Evidence:
    """Runs the exact conditional test on two policies' trials, pooled over the cases."""
    tables: collections.Counter[tuple[int, int, int, int]] = collections.Counter()  # Sizes, then successes.
    paired = unpaired = unused = 0
    for first, second in cases:
        ours = first.succeeded.__getitem__
        theirs = second.succeeded.__getitem__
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
    chances = np.ones(1)
    observed = 0
    for (size, other_size, wins, other_wins), count in tables.items():
        if 0 < wins + other_wins < size + other_size:
            chances = np.convolve(chances, _null(size, other_size, wins + other_wins, count))
            observed += count * wins
    below = float(chances[: observed + 1].sum())
    above = float(chances[observed:].sum())
    return Evidence(min(1.0, 2 * min(below, above)), below - above, paired, unpaired, unused)


@functools.lru_cache(maxsize=1024)
def _null(size: int, other_size: int, successes: int, count: int) -> Float[np.ndarray, " wins"]:
    """Returns the null distribution of the first policy's successes, summed over `count` such tables."""
    if size == other_size == 1:
        return stats.binom.pmf(np.arange(count + 1), count, 0.5)
    one = np.exp(stats.hypergeom.logpmf(np.arange(min(size, successes) + 1), size + other_size, successes, size))
    return functools.reduce(np.convolve, [one] * count)


def holm(p_values: Sequence[float]) -> list[float]:
    """Returns the p-values with Holm's correction, in the same order."""
    order = np.argsort(p_values)
    adjusted = np.empty(len(p_values))
    adjusted[order] = np.maximum.accumulate(np.sort(p_values) * np.arange(len(order), 0, -1))
    return np.minimum(adjusted, 1).tolist()


def sequential_test(
    cases: Sequence[tuple[Trials, Trials]], level: float, *, replay: bool, by_start: bool
) -> tuple[Evidence, int]:
    """Runs the sequential test, and also returns the number of pairs at the first crossing, or else of all pairs.

    `replay` looks back over the history, which needs an order to which later trials only add at the end. `by_start`
    pairs trials by their starts even while none is shared.
    """
    # Neither policy is ahead before the first pair.
    steps = [(-1, 0)]
    paired = 0
    for first, second in cases:
        pairs, matched = _pairs(first, second, by_start)
        steps += [(max(first.times[a], second.times[b]), first.succeeded[a] - second.succeeded[b]) for a, b in pairs]
        paired += 2 * matched
    times, leads = np.array(sorted(steps, key=lambda step: step[0])).T
    wins = np.cumsum(leads > 0)
    losses = np.cumsum(leads < 0)
    log_ratios = betaln(_PRIOR + wins, _PRIOR + losses) - betaln(_PRIOR, _PRIOR) + (wins + losses) * math.log(2)
    looks = np.flatnonzero(np.append((np.diff(times) > 0) & replay, True))
    p_values = np.exp(-np.maximum(log_ratios[looks], 0))
    end = int(looks[np.argmax(p_values <= level) if p_values.min() <= level else -1])
    total = sum(len(each.succeeded) for case in cases for each in case)
    used = 2 * (len(steps) - 1)
    return Evidence(float(p_values.min()), int(wins[end] - losses[end]), paired, used - paired, total - used), end


def _pairs(first: Trials, second: Trials, by_start: bool) -> tuple[list[tuple[int, int]], int]:
    """Returns the indices of paired trials, and how many pairs share a start.

    A trial waits for a partner with its start, so that pairs never change.
    """
    if not (starts := first.shared_starts(second)) and not by_start:
        return list(enumerate(range(min(len(first.succeeded), len(second.succeeded))))), 0
    matched = [pair for start in starts for pair in zip(first.by_start[start], second.by_start[start], strict=False)]
    return [*matched, *zip(first.by_start.get(None, ()), second.by_start.get(None, ()), strict=False)], len(matched)
