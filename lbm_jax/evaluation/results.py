"""Success counts and scores, with 95% intervals in which episodes are the independent units."""

import collections
import dataclasses
import statistics
from collections.abc import Sequence
from typing import Self

import numpy as np
from jaxtyping import Float, Int
from scipy import stats
from scipy.stats import binomtest

from lbm_jax.evaluation.log import Case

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


@dataclasses.dataclass(frozen=True)
class Result:
    """Summarises one robot at one task. Its fields are the keys of `lbm eval --json`."""

    embodiment: str
    task: str
    episodes: int
    successes: int
    interval: Interval  # Wilson's, at 95%.
    score: float | None  # The mean of the episodes' best rewards. The stand-ins give no reward.
    score_interval: Interval | None
    seconds: float | None  # The mean simulated time of the successes.
    followed: int
    moved_original: int
    held_steps: int  # At which the executor had no action, in all the episodes.
    seam_acceleration: dict[str, float]  # The mean over the changes of chunk.
    stages: dict[str, int]  # The episodes that reached each.
    failures: dict[str, int]  # By cause.

    @classmethod
    def of(cls, case: Case) -> Self:
        """Summarises a case's rollouts."""
        outcomes = case.rollouts
        times = [outcome.seconds for outcome in outcomes if outcome.succeeded]
        seams = {
            name: [each for outcome in outcomes for each in outcome.seam_accelerations[name]]
            for name in outcomes[0].seam_accelerations
        }
        scores = [outcome.score for outcome in outcomes if outcome.score is not None]
        if scores:  # Leaving out an episode that broke before its first reward would raise the mean.
            scores += [min(scores)] * (len(outcomes) - len(scores))
        return cls(
            case.embodiment,
            case.task,
            episodes=len(outcomes),
            successes=len(times),
            interval=wilson(len(times), len(outcomes)),
            score=statistics.fmean(scores) if scores else None,
            score_interval=mean_interval(np.array(scores)),
            seconds=statistics.fmean(times) if times else None,
            followed=sum(outcome.followed for outcome in outcomes),
            moved_original=sum(outcome.moved_original for outcome in outcomes),
            held_steps=sum(outcome.held_steps for outcome in outcomes),
            seam_acceleration={name: statistics.fmean(each) for name, each in seams.items() if each},
            stages=case.stage_counts,
            failures=dict(collections.Counter(str(each.failure) for each in outcomes if each.failure).most_common()),
        )


def wilson(wins: int, total: int) -> Interval:
    """Returns Wilson's 95% interval of a success rate."""
    low, high = binomtest(wins, total).proportion_ci(0.95, "wilson")
    return float(low), float(high)


def results_table(results: Sequence[Result], *, swapped: bool = False) -> tuple[list[str], list[list[str]]]:
    """Returns the headings and rows of the results' table. `swapped` selects the columns of an instruction swap."""
    last = ["Moved original", "Did as told"] if swapped else ["Time", "Stages", "Failures"]
    scored = ["Score", "95% interval"] if any(result.score is not None for result in results) else []
    rows = []
    for result in results:
        total = result.episodes
        (low, high) = result.interval
        cells = [result.embodiment, result.task, f"{result.successes}/{total}", f"{low:.0%} to {high:.0%}"]
        if scored:
            cells.append("-" if result.score is None else f"{result.score:.3f}")
            cells.append("{:.3f} to {:.3f}".format(*result.score_interval) if result.score_interval else "-")
        if swapped:
            cells += [f"{result.moved_original}/{total}", f"{result.followed}/{total}"]
        else:
            cells.append("-" if result.seconds is None else f"{result.seconds:.1f} s")
            cells.append(" > ".join(map(str, result.stages.values())))
            cells.append(", ".join(f"{count} {cause}" for cause, count in result.failures.items()) or "-")
        rows.append(cells)
    return ["Simulated robot", "Task", "Success", "95% interval", *scored, *last], rows
