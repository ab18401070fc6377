"""How often `lbm compare` finds a difference, in simulated comparisons whose true success rates are known."""

import argparse
import statistics
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from lbm_jax.cli.tables import print_table
from lbm_jax.tools.compare.analysis import Comparison, analyse
from lbm_jax.tools.compare.trials import Entry, Trials


def simulate(
    rates: Sequence[float],
    count: int,
    *,
    paired: bool,
    sequential: bool,
    rollouts: int = 200,
    tasks: int = 1,
    shared: float = 0.0,
) -> list[list[Comparison]]:
    """The differences found in each of `count` reports. In the share `shared` of starts, luck is the same for all.

    The sequential test replays the history, so it finds what a look after every pair would.
    """
    random, found, episodes = np.random.default_rng(0), [], range(rollouts)
    starts = episodes if paired else [None] * rollouts
    for _ in range(count):
        luck = random.random((len(rates), tasks, rollouts))
        luck = np.where(random.random((tasks, rollouts)) < shared, luck[0], luck)
        entries = [
            Entry(str(n), "log", Path(), {("", str(t)): Trials(row, starts, episodes) for t, row in enumerate(rows)})
            for n, rows in enumerate((luck < np.reshape(rates, (-1, 1, 1))).tolist())
        ]
        sections = analyse(entries, 0.05, rollouts if sequential else None)
        found.append([each for section in sections for each in section.comparisons if each.better])
    return found


def false_positives(rates: Sequence[float], found: Sequence[Sequence[Comparison]]) -> int:
    """The reports that call a policy better than one that is at least as good."""
    return sum(any(rates[int(c.better)] <= min(rates[int(n)] for n in c.policies) for c in each) for each in found)


def true_positives(rates: Sequence[float], found: Sequence[Sequence[Comparison]]) -> int:
    return sum(any(rates[int(c.better)] > min(rates[int(n)] for n in c.policies) for c in each) for each in found)


SCENARIOS = {
    "False positives: 0.5, 0.5": ((0.5, 0.5), {}),
    "False positives: 0.9, 0.9": ((0.9, 0.9), {}),
    "False positives: 0.5, 0.5, half of the luck shared": ((0.5, 0.5), {"shared": 0.5}),
    "False positives: five at 0.5": ((0.5,) * 5, {}),
    "False positives: 0.5, 0.5, 0.9, 0.9": ((0.5, 0.5, 0.9, 0.9), {}),
    "False positives: three at 0.5, three tasks and pooled": ((0.5,) * 3, {"tasks": 3}),
    "Power: 0.5, 0.7": ((0.5, 0.7), {}),
    "Power: 0.5, 0.7, half of the luck shared": ((0.5, 0.7), {"shared": 0.5}),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--comparisons", type=int, default=2000)
    count, rows = parser.parse_args().comparisons, []
    for name, (rates, settings) in SCENARIOS.items():
        rows.append([name])
        for sequential, paired in ((False, True), (False, False), (True, True), (True, False)):
            found = simulate(rates, count, paired=paired, sequential=sequential, **settings)
            power = name.startswith("Power")
            cell = f"{(true_positives if power else false_positives)(rates, found) / count:.1%}"
            if power and sequential:
                cell += f" (median {statistics.median(each[0].after if each else 200 for each in found):.0f})"
            rows[-1].append(cell)
    print_table(["200 rollouts each", "Paired", "Unpaired", "Sequential, paired", "Sequential, unpaired"], rows)
