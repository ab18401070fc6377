"""What a run concludes from its metrics: its best checkpoint, and whether it overfits or waits for data."""

import json
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from lbm_jax.data.frames import Source
from lbm_jax.files.buckets import BucketPath
from lbm_jax.policy.fetching import Best
from lbm_jax.progress import notice
from lbm_jax.training import validation
from lbm_jax.training.record import RunRecord

Validations = dict[int, dict[str, float]]  # Lines of the metrics by step, without their null values.

_OVERFIT = 1.1  # The held-out loss over its lowest.
_WAITING_SHARE = 0.3
_WAITING_SECONDS = 5  # Less is a hiccup, or the start of the loader's workers.


def read_validations(path: Path) -> Validations:
    """Reads the lines of `metrics.jsonl` that have a finite held-out loss. The last line may be half written."""
    lines = path.read_text().splitlines(keepends=True) if path.exists() else []
    parsed = (json.loads(line) for line in lines if line.endswith("\n") and f'"{validation.LOSS}"' in line)
    finite = ({key: value for key, value in line.items() if value is not None} for line in parsed)
    return {line["step"]: line for line in finite if validation.LOSS in line}


def find_best(validations: Validations, record: RunRecord, kept: Collection[int]) -> Best | None:
    """Chooses among the kept steps. One from before a change of the data or the model is only a last resort."""
    lines = {step: line for step, line in validations.items() if step in kept}
    lines = _since_the_last_change(lines, record) or lines
    if not lines:
        return None
    measure = validation.BEST_BY if all(validation.BEST_BY in line for line in lines.values()) else validation.LOSS
    step = min(lines, key=lambda step: lines[step][measure])
    return Best(step=step, measure=measure, value=lines[step][measure])


class Warnings:
    """Says each of its warnings once in a job."""

    def __init__(self, record: RunRecord, sources: Sequence[Source], start: int) -> None:
        self._record = record
        self._sources = sources
        self._start = start
        self._step = start
        self._waited = 0.0
        self._seconds = 0.0
        self._said: set[str] = set()

    def check_waiting(self, step: int, values: Mapping[str, float]) -> None:
        """Takes each line of the metrics. It judges every stretch in which the loop has waited `_WAITING_SECONDS`."""
        if "data_wait" not in values:
            return
        seconds = (step - self._step) * self._record.batch_size / values["samples_per_second"]
        is_first = self._step == self._start  # That line includes the loader's start.
        self._step = step
        if is_first:
            return
        self._seconds += seconds
        self._waited += seconds * values["data_wait"]
        if self._waited < _WAITING_SECONDS:
            return
        if (share := self._waited / self._seconds) > _WAITING_SHARE:
            self._say("waiting", f"training waits for data {share:.0%} of the time. {self._loader_remedy()}")
        self._waited = self._seconds = 0.0

    def check_overfitting(self, validations: Validations) -> None:
        lines = {
            step: line for step, line in _since_the_last_change(validations, self._record).items() if "loss" in line
        }
        if not lines:
            return
        now = lines[max(lines)]
        lowest = min(lines.values(), key=lambda line: line[validation.LOSS])
        if now[validation.LOSS] > _OVERFIT * lowest[validation.LOSS] and now["loss"] < lowest["loss"]:
            self._say(
                "overfitting",
                f"the run overfits. From step {lowest['step']} to {now['step']} the training loss fell, and the "
                f"held-out loss rose from {lowest[validation.LOSS]:.3g} to {now[validation.LOSS]:.3g}. Evaluate "
                "`--step best` beside the last step. More episodes, or fewer --config.steps, would help.",
            )

    def _loader_remedy(self) -> str:
        size = self._record.model.image.size
        for source in self._sources:
            for camera in source.spec.cameras.values():
                height, width, *_ = source.index.split.step_features[camera.key].shape or (None, None)
                if height and width and min(height, width) > 1.5 * size:
                    return (
                        f"The images of {source.name} are {width} x {height}, and the model sees {size} px. Import "
                        f"them with `--size {size}`, or copy the dataset with `lbm data resize --size {size}`."
                    )
        is_remote = any(isinstance(source.index.split.folder, BucketPath) for source in self._sources)
        place = "out of its bucket" if is_remote else "to a faster disk"
        return f"Raise --config.workers above {self._record.workers} if CPUs are idle, or copy the data {place}."

    def _say(self, kind: str, text: str) -> None:
        if kind not in self._said:
            self._said.add(kind)
            notice(f"Warning: {text}")


def _since_the_last_change(validations: Validations, record: RunRecord) -> Validations:
    """Leaves out the steps up to an allowed change, which were measured with other statistics or data."""
    changed = max((change.step for change in record.changes), default=0)
    return {step: line for step, line in validations.items() if step > changed}
