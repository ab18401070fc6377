"""What `lbm improve` was asked to do, how each round went, and whether its policy is kept."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import pydantic
from jaxtyping import Float
from scipy.stats import binomtest, norm

from lbm_jax.evaluation.log import Case
from lbm_jax.evaluation.results import Interval, wilson
from lbm_jax.io.schema import Document, Schema
from lbm_jax.policy.loading import Step

RECORD_FILE = "improve.json"

# A policy that is no better passes in at most this share of the rounds. A stricter test would waste most real gains.
_SIGNIFICANCE = 0.2


class Request(Schema):
    """Holds the options that a resumed practice must repeat. The keys are the command's flags."""

    step: Step | None = None
    robot: str | None = None
    embodiment: str | None = None
    task: str | None = None
    recordings: tuple[str, ...] = ()
    success: str | None = None
    episodes: int = 200
    execute_steps: int | None = None
    disturb: tuple[str, ...] = ()
    demonstrations: float = 0.25
    seed: int = 0
    config: dict[str, Any] = pydantic.Field(default={})


class Rate(Schema):
    """Counts successes, with Wilson's 95% interval."""

    successes: int
    episodes: int
    interval: Interval

    @classmethod
    def of(cls, cases: Sequence[Case]) -> Self:
        """Pools the rollouts of several robots and tasks."""
        successes = _successes(cases)
        return cls.counted(int(successes.sum()), len(successes))

    @classmethod
    def counted(cls, successes: int, episodes: int) -> Self:
        """Returns the rate of so many successes."""
        return cls(successes=successes, episodes=episodes, interval=wilson(successes, episodes))

    def __str__(self) -> str:
        return "{}/{} ({:.0%} to {:.0%})".format(self.successes, self.episodes, *self.interval)


class Round(Schema):
    """Records one round. Round 0 only plays the starting policy, and a round from recordings plays nothing."""

    number: int
    kept: Rate  # The best policy before this round.
    new: Rate | None = None  # This round's policy, from the same starts.
    gain: Interval | None = None  # At 95%, paired by start.
    is_better: bool = False
    value_explains: float | None = None  # A share of the returns' variance, in episodes that it did not learn from.
    tasks: dict[str, tuple[int, ...]] = pydantic.Field(
        default={}
    )  # The successes of `kept` and `new`, by robot and task.

    @classmethod
    def of(cls, number: int, kept: Sequence[Case], new: Sequence[Case], value_explains: float | None) -> Self:
        """Compares two policies on the same starts, with a one-sided sign test of those that only one solved."""
        tasks = {
            f"{cases[0].embodiment}/{cases[0].task}": tuple(int(_successes([each]).sum()) for each in cases)
            for cases in zip(*filter(None, (kept, new)), strict=True)
        }
        if not new:
            return cls(number=number, kept=Rate.of(kept), tasks=tasks)
        changes = _successes(new) - _successes(kept)
        wins = int((changes > 0).sum())
        chance = binomtest(wins, np.count_nonzero(changes), alternative="greater").pvalue if wins else 1
        return cls(
            number=number,
            kept=Rate.of(kept),
            new=Rate.of(new),
            gain=_paired_interval(changes),
            is_better=bool(chance <= _SIGNIFICANCE),
            value_explains=value_explains,
            tasks=tasks,
        )

    def cells(self) -> list[str]:
        """Returns the round's row under `HEADINGS`."""
        gain = "{:+.0%} to {:+.0%}".format(*self.gain) if self.gain else "-"
        explains = "-" if self.value_explains is None else f"{self.value_explains:.0%}"
        choice = "new" if self.is_better else "earlier"
        return [str(self.number), str(self.kept), str(self.new or "-"), gain, explains, choice if self.number else "-"]


HEADINGS = "Round", "Earlier policy", "New policy", "Gain", "Value explains", "Kept"


class Record(Document):
    """Holds the contents of `improve.json`."""

    run: str
    run_id: str
    request: Request
    recordings: dict[str, str] = pydantic.Field(default={})  # A digest of each one's episodes and review.
    rounds: tuple[Round, ...] = ()

    @property
    def leading_round(self) -> int:
        """Returns the round whose policy trains on. A gain too small to be kept yet is not thrown away."""
        last = self.rounds[-1]
        return last.number if last.new and last.new.successes >= last.kept.successes else self.best_round

    @property
    def best_round(self) -> int:
        """Returns the number of the round whose policy is kept."""
        return max((each.number for each in self.rounds if each.is_better), default=0)


def _successes(cases: Sequence[Case]) -> Float[np.ndarray, " episodes"]:
    return np.array([each.succeeded for case in cases for each in case.rollouts], float)


def _paired_interval(changes: Float[np.ndarray, " episodes"]) -> Interval:
    """Returns Agresti and Min's 95% interval of a paired difference, which adds half a start of each of four kinds."""
    count = len(changes) + 2
    mean = changes.sum() / count
    margin = norm.ppf(0.975) * np.sqrt(((np.count_nonzero(changes) + 1) / count - mean**2) / count)
    return max(-1.0, float(mean - margin)), min(1.0, float(mean + margin))
