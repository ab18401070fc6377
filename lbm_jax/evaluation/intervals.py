"""95% confidence intervals of means, with episodes as the independent units."""

import numpy as np
from jaxtyping import Float, Int
from scipy import stats

Interval = tuple[float, float]


def ratio_interval(
    numerators: Float[np.ndarray, " episodes"],
    denominators: Float[np.ndarray, " episodes"] | Int[np.ndarray, " episodes"],
) -> Interval | None:
    """Returns Student's interval of one sum over another, by the delta method. One episode gives none."""
    count = len(numerators)
    if count < 2 or not denominators.sum():
        return None
    ratio = numerators.sum() / denominators.sum()
    residuals = (numerators - ratio * denominators) / denominators.mean()
    margin = stats.t.ppf(0.975, count - 1) * stats.sem(residuals)
    return float(ratio - margin), float(ratio + margin)


def mean_interval(values: Float[np.ndarray, " episodes"]) -> Interval | None:
    """Returns Student's interval of a mean. One episode gives none."""
    return ratio_interval(values, np.ones(len(values)))
