"""The paired test between the winner and the baseline, on seeds that the search never saw."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Self

import numpy as np
from scipy import stats

LEVEL = 0.05


@dataclasses.dataclass(frozen=True)
class Comparison:
    difference: float  # The mean of the winner's score less the baseline's.
    interval: tuple[float, float]
    p_value: float  # Two-sided.

    @classmethod
    def of(cls, winner: Sequence[float], baseline: Sequence[float], episodes: int | None = None) -> Self:
        """Student's test. `episodes` is each score's number of them, if the scores are success rates.

        A few rates may agree by chance, as at 0 and 1. So the error is never taken for less than that of counting.
        """
        differences, count = np.subtract(winner, baseline), len(winner)
        mean, variance = float(differences.mean()), float(differences.var(ddof=1)) / count
        if episodes:
            rates = (np.sum([winner, baseline], axis=1) * episodes + 1) / (count * episodes + 2)  # Agresti and Caffo's.
            variance = max(variance, float((rates * (1 - rates)).sum()) / (count * episodes + 2))
        error, student = max(math.sqrt(variance), 1e-12), stats.t(count - 1)
        margin = float(student.isf(LEVEL / 2)) * error
        return cls(mean, (mean - margin, mean + margin), 2 * float(student.sf(abs(mean) / error)))


def seed_noise(groups: Sequence[Sequence[float]]) -> float | None:
    """The standard deviation between seeds, pooled over groups that each share a mixture."""
    freedom = sum(len(each) - 1 for each in groups if each)
    return math.sqrt(sum(float(np.var(each)) * len(each) for each in groups if each) / freedom) if freedom else None
