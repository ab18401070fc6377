"""Experience is episodes with a success mark. This reads their outcomes, and writes the sources that train on them."""

import dataclasses
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import yaml
from jaxtyping import Bool, Float, Int

from lbm_jax.data.datasets.formats import read_dataset
from lbm_jax.data.datasets.provenance import INTERVENTION_KEY, SUCCESS_KEY
from lbm_jax.data.sources.access import Access
from lbm_jax.data.sources.columns import ADVANTAGE_KEY, save_values
from lbm_jax.data.sources.curation import review_path
from lbm_jax.data.sources.source import PlannedSource, Source
from lbm_jax.data.sources.spec import SourceSpec
from lbm_jax.errors import LbmError, suggest
from lbm_jax.io import atomic, plugins, storage
from lbm_jax.practice.rollouts import LANGUAGE_KEY, REWARD_KEY, STATE_KEY, read_outcomes
from lbm_jax.robot.embodiment import Embodiment

_EMBODIMENT_FILE = "./embodiments/{}.yaml"
_KEPT_SHARE = 0.2  # Of the frames in which the policy acted, those with the highest advantage are trained on.


class Outcomes(NamedTuple):
    """Holds the frames of a source's episodes in order, and how each stretch of them ended."""

    frames: Int[np.ndarray, " frames"]  # In the source's index.
    episodes: Int[np.ndarray, " frames"]
    ends: Bool[np.ndarray, " frames"]  # An episode's last frame, or the policy's last before an operator took over.
    succeeded: Bool[np.ndarray, " frames"]  # Only at the last frame of a success.
    by_operator: Bool[np.ndarray, " frames"]
    rewards: Float[np.ndarray, " frames"]  # Of the step that led to the frame, or NaN where there is none.
    timed_out: Bool[np.ndarray, " frames"]  # Only at the last frame of a simulated episode that ran out of time.


@dataclasses.dataclass(frozen=True)
class Experience:
    """Holds one dataset of rollouts as a source. `spec` is that of its file in a round's folder of experience."""

    name: str
    spec: SourceSpec
    source: Source
    outcomes: Outcomes

    @classmethod
    def of_rollouts(cls, name: str, dataset: Path, robot: Embodiment) -> Self:
        """Opens a dataset that `record_rollouts` wrote."""
        stored = read_dataset(dataset).split("train").step_features
        keys = {
            "embodiment": robot.name,
            "dataset": f"../../{Path(*dataset.parts[-3:])}",  # The practice's folder may then be moved.
            "cameras": {each: f"observation/{each}" for each in robot.cameras if f"observation/{each}" in stored},
            "state": STATE_KEY if robot.state else {},
            "action": "action",
            "language": LANGUAGE_KEY,
            "held_out": 0,
            "keep_wild_values": True,  # No sensor misread them.
            "mask_black": False,
        }
        access = Access(datasets={dataset.stem: dataset})
        opened = cls._open(name, dataset, SourceSpec.model_validate(keys), robot, access, SUCCESS_KEY)
        outcomes = opened.outcomes
        # A user's recording gets none, since its rewards may have been written with the outcome in hand.
        rewards = np.roll(np.where(outcomes.ends, np.nan, opened.source.columns[REWARD_KEY][outcomes.frames, 0]), 1)
        is_late = np.array([each.failure == "timeout" for each in read_outcomes(dataset).rollouts if each.seconds])
        timed_out = outcomes.ends & is_late[outcomes.episodes]
        return dataclasses.replace(opened, outcomes=outcomes._replace(rewards=rewards, timed_out=timed_out))

    @classmethod
    def of_recordings(cls, path: Path, access: Access, success_key: str) -> Self:
        """Opens a user's source with all its rollouts, even if it keeps only successes or an operator's frames."""
        planned = PlannedSource.load(path, access)
        spec = planned.spec
        folder = planned.split.folder
        marks = success_key, SUCCESS_KEY, INTERVENTION_KEY
        changes: dict[str, Any] = {
            "dataset": str(storage.absolute(folder)),
            "keep_episodes": tuple(each for each in spec.keep_episodes if each.key not in marks),
            "keep_frames": tuple(each for each in spec.keep_frames if each.key not in marks),
            "stride": 1,
            "held_out": 0.0,
            "held_out_split": None,
            "expect": spec.expect.model_copy(update={"episodes": None, "kept_episodes": None}),
            "values": None,
        }
        for key in ("transform", "format"):
            if code := getattr(spec, key):
                changes[key] = plugins.anchored(code, path.parent)
        if isinstance(spec.exclude, str):
            changes["exclude"] = str((path.parent / storage.local_path(spec.exclude)).absolute())
        if spec.review:
            changes["review"] = str(storage.absolute(review_path(path, spec, folder)))
        spec = spec.model_copy(update=changes)
        return cls._open(f"recorded_{path.stem}", path, spec, planned.embodiment, access, success_key)

    @classmethod
    def _open(cls, name: str, path: Path, spec: SourceSpec, robot: Embodiment, access: Access, key: str) -> Self:
        source = Source(PlannedSource.of(path, spec, robot, access))
        return cls(name, spec, source, _outcomes(source, key))

    def write_judged(
        self, folder: Path, values: Float[np.ndarray, " frames"], advantages: Float[np.ndarray, " frames"]
    ) -> Path:
        """Writes a source that has the values, and keeps the policy's best frames and all of an operator's."""
        by_operator = self.outcomes.by_operator
        lowest = np.quantile(advantages[~by_operator], 1 - _KEPT_SHARE, method="lower") if not by_operator.all() else 0
        values_file = f"{self.name}.safetensors"
        advantages = np.where(by_operator, 1, advantages)
        save_values(folder / values_file, self.source.index, self.outcomes.frames, values, advantages)
        conditions = [each.model_dump(exclude_defaults=True) for each in self.spec.keep_frames]
        conditions.append({"key": ADVANTAGE_KEY, "at_least": float(lowest)})
        return self.write_source(folder, {"values": values_file, "keep_frames": conditions})

    def write_source(self, folder: Path, changes: dict[str, Any]) -> Path:
        """Writes the source's file with these keys changed. It needs the file of `write_embodiments`."""
        path = folder / f"{self.name}.yaml"
        robot = {"embodiment": _EMBODIMENT_FILE.format(self.source.embodiment.name)}
        write_yaml(path, self.spec.model_dump(mode="json", exclude_defaults=True) | robot | changes)
        return path


def write_embodiments(folder: Path, robots: Iterable[Embodiment]) -> None:
    """Writes the robots that the folder's sources name."""
    for robot in robots:
        write_yaml(folder / _EMBODIMENT_FILE.format(robot.name), robot.model_dump(mode="json", exclude_defaults=True))


def write_yaml(path: Path, keys: dict[str, Any]) -> None:
    """Writes an embodiment's, a source's or a mixture's file."""
    atomic.write_bytes(path, yaml.safe_dump({"format_version": 1} | keys, sort_keys=False).encode())


def _outcomes(source: Source, success_key: str) -> Outcomes:
    index = source.index
    kept = source.selection.episodes("training")
    firsts, lasts = source.review.bounds(kept)
    frames = np.concatenate([np.arange(first, last + 1) for first, last in zip(firsts, lasts, strict=True)])
    episodes = index.episode_of(frames)
    is_last = np.diff(episodes, append=-1) != 0

    features = index.split.episode_features | source.columns.features
    marks = [key for key, each in features.items() if each.is_numbers and each.size == 1]
    if success_key not in marks:
        raise LbmError(f"--success: {source.path} has no number or flag '{success_key}'. {suggest(success_key, marks)}")
    if success_key in source.columns.features:
        successes = index.episode_of(np.flatnonzero(source.columns[success_key] > 0))
    else:
        successes = np.flatnonzero(index.column(success_key) > 0)

    by_operator = np.zeros(len(frames), bool)
    if INTERVENTION_KEY in marks and INTERVENTION_KEY in source.columns.features:
        by_operator = source.columns[INTERVENTION_KEY][frames, 0] != 0
    # The policy gets no credit for a success that an operator had to rescue.
    is_taken_over = ~by_operator & np.append(by_operator[1:], False)
    succeeded = is_last & np.isin(episodes, successes)
    no_rewards = np.full(len(frames), np.nan)
    return Outcomes(
        frames, episodes, is_last | is_taken_over, succeeded, by_operator, no_rewards, np.zeros_like(is_last)
    )
