"""The test that stays valid however often it is run as trials come in.

Where just one of a pair of trials succeeds, it is either policy's with equal chance if they are alike. The likelihood
ratio of a Beta prior on that chance against one half is then a martingale. By Ville's inequality, the chance that it
ever reaches 1 / level is at most the level.
"""

import math
from collections.abc import Sequence

import numpy as np
from scipy.special import betaln

from lbm_jax.evaluation.compare.exact import Evidence
from lbm_jax.evaluation.compare.trials import Trials

_PRIOR = 2.0  # Suits both 0.5 against 0.7 and large gaps. It ignores the budget, so that the budget may be raised.


def sequential_test(
    cases: Sequence[tuple[Trials, Trials]], level: float, *, replay: bool, by_start: bool
) -> tuple[Evidence, int]:
    """Also gives the number of pairs at the first crossing, or else of all.

    `replay` looks back over the history. That needs an order to which later trials only add at the end.
    `by_start` keeps to the starts even while none is shared.
    """
    steps, paired = [(-1, 0)], 0  # It begins level.
    for first, second in cases:
        pairs, matched = _pairs(first, second, by_start)
        steps += [(max(first.times[a], second.times[b]), first.succeeded[a] - second.succeeded[b]) for a, b in pairs]
        paired += 2 * matched
    times, leads = np.array(sorted(steps, key=lambda step: step[0])).T
    wins, losses = np.cumsum(leads > 0), np.cumsum(leads < 0)
    log_ratios = betaln(_PRIOR + wins, _PRIOR + losses) - betaln(_PRIOR, _PRIOR) + (wins + losses) * math.log(2)
    looks = np.flatnonzero(np.append((np.diff(times) > 0) & replay, True))
    p_values = np.exp(-np.maximum(log_ratios[looks], 0))
    end = int(looks[np.argmax(p_values <= level) if p_values.min() <= level else -1])
    total, used = sum(len(each.succeeded) for case in cases for each in case), 2 * (len(steps) - 1)
    return Evidence(float(p_values.min()), int(wins[end] - losses[end]), paired, used - paired, total - used), end


def _pairs(first: Trials, second: Trials, by_start: bool) -> tuple[list[tuple[int, int]], int]:
    """Their indices, and how many share a start. A trial waits for its start's partner, so that pairs never change."""
    if not (starts := first.shared_starts(second)) and not by_start:
        return list(enumerate(range(min(len(first.succeeded), len(second.succeeded))))), 0
    matched = [pair for start in starts for pair in zip(first.by_start[start], second.by_start[start], strict=False)]
    return [*matched, *zip(first.by_start.get(None, ()), second.by_start.get(None, ()), strict=False)], len(matched)
