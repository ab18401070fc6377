"""Reports the steps that were skipped for not being finite, and stops a run that has too many."""

import collections
import json
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from lbm_jax.errors import Diverged
from lbm_jax.progress import notice
from lbm_jax.training.config import TrainConfig
from lbm_jax.training.metrics import SKIPPED_FILE
from lbm_jax.training.step import Outcome

_WINDOW = 100  # Steps.
_SHOWN = 3  # Samples.


class Skips:
    def __init__(
        self, config: TrainConfig, name_sample: Callable[[int, int], Mapping[str, Any]], write: Callable[[str], None]
    ) -> None:
        """`name_sample` takes a source's number and a frame. `write` takes a line for the run's list."""
        self._limit, self._name_sample, self._write = min(config.skip_limit, config.steps), name_sample, write
        self._recent: collections.deque[int] = collections.deque(maxlen=self._limit)

    def report(self, step: int, outcome: Outcome) -> None:
        # Where only the gradient overflowed, no sample stands out, and any may be the cause.
        cause, rows = ("loss", outcome.non_finite) if outcome.non_finite.any() else ("gradient", slice(None))
        places = zip(np.asarray(outcome.source)[rows].tolist(), np.asarray(outcome.frame)[rows].tolist(), strict=True)
        samples = [self._name_sample(*place) for place in sorted(set(places))]
        self._write(json.dumps({"step": step, "not_finite": cause, "samples": samples}))
        shown = "; ".join("{source} episode {episode} frame {frame}".format_map(each) for each in samples[:_SHOWN])
        more = f"; and {len(samples) - _SHOWN} more" * (len(samples) > _SHOWN)
        notice(f"Step {step} was skipped: its {cause} is not finite, on {shown}{more}.")
        self._recent.append(step)
        if len(self._recent) == self._limit and step - self._recent[0] < _WINDOW:
            raise Diverged(
                f"Training diverged: {self._limit} of steps {self._recent[0]} to {step} were not finite, and none of "
                f"those was applied. The run's {SKIPPED_FILE} lists their samples. Exclude those episodes, or lower "
                "--config.optimizer.learning_rate. `lbm train` and `lbm finetune` then go on with --allow-changes."
            )
