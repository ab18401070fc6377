"""Holds an episode while it is recorded, and adds a kept one to an RLDS dataset as a shard of its own."""

import collections
import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Float

from lbm_jax.data.datasets.base import Feature
from lbm_jax.data.datasets.episodes import open_dataset
from lbm_jax.data.datasets.formats import read_dataset
from lbm_jax.data.datasets.images import encode_quickly
from lbm_jax.data.datasets.provenance import (
    INTERVENTION_KEY,
    RECORDING_FILE,
    SUCCESS_KEY,
    TELEOP_FILE,
    TeleopNote,
    check_out,
)
from lbm_jax.data.datasets.rlds.writer import FLAGS, DatasetWriter, read_info, sole_writer
from lbm_jax.errors import LbmError
from lbm_jax.io import atomic
from lbm_jax.io.schema import load_json
from lbm_jax.robot.embodiment import Embodiment
from lbm_jax.sim.demonstration import LANGUAGE_KEYS
from lbm_jax.sim.recording import step_features
from lbm_jax.tools.teleop.rig import Seen

MAX_SECONDS = 600
MAX_BYTES = 10**9

_ATTEMPT = "episode_metadata/attempt"
_POLICY = "episode_metadata/policy"
_ABOUT = {
    _ATTEMPT: Feature("tensor", (), "int64"),
    SUCCESS_KEY: Feature("tensor", (), "bool"),
    _POLICY: Feature("text"),
}


class Take:
    """Holds one episode in memory while it is recorded."""

    def __init__(self, rate_hz: float) -> None:
        self.columns: dict[str, list[Any]] = collections.defaultdict(list)
        self.seconds = 0.0
        self._rate_hz = rate_hz
        self._bytes = 0

    @property
    def is_full(self) -> bool:
        """Tells whether the episode has reached its limit of time or bytes."""
        return self.seconds >= MAX_SECONDS or self._bytes >= MAX_BYTES

    def add(self, seen: Seen, action: Float[np.ndarray, " action"], by_operator: bool) -> None:
        """Appends one step: an observation, and the action that was taken after it."""
        images = {f"observation/{name}": encode_quickly(each) for name, each in seen.images.items()}
        texts = {key: seen.wordings[number % len(seen.wordings)] for number, key in enumerate(LANGUAGE_KEYS)}
        numbers = {"observation/state": np.concatenate([*seen.state.values(), []]), "action": action.copy()}
        for key, value in {**images, **texts, **numbers, INTERVENTION_KEY: by_operator}.items():
            self.columns[key].append(value)
        self._bytes += sum(map(len, images.values()))
        self.seconds = len(self.columns["action"]) / self._rate_hz


class Recorder:
    """Writes kept episodes to a dataset.

    Get one from `recording`. `kept` counts the episodes that the folder held when it was last written.
    """

    def __init__(self, out: Path, note: TeleopNote, lock: contextlib.ExitStack) -> None:
        self.out = out
        self._note = note
        self._lock = lock
        self._features: dict[str, Feature] = {}
        self._claim()
        self.next_attempt = int(np.asarray(open_dataset(out)[-1].metadata[_ATTEMPT])) + 1 if self.kept else 0

    def expect(self, embodiment: Embodiment, seen: Seen) -> None:
        """Fixes the features, before anyone spends time on an episode that would not fit."""
        shapes = {name: each.shape for name, each in seen.images.items()}
        self._features = step_features(embodiment, shapes) | {INTERVENTION_KEY: Feature("tensor", (), "bool")}
        self._check_features()

    def keep(self, take: Take, attempt: int, outcome: bool | None, policy: str) -> None:
        """Writes an episode to disk before it returns. If it raises, the dataset is as it was."""
        try:  # The folder may have been moved, emptied or replaced since the last episode.
            self._claim()
            self._check_features()
        except LbmError as error:
            cause = str(error).removeprefix("--out: ").partition(". ")[0]
            raise LbmError(f"{cause}. Move that folder away, or put the recording back.") from None
        note = self._note
        count = len(take.columns["action"])
        success = not note.simulated if outcome is None else outcome  # A real robot's operator is its judge.
        steps = {**take.columns, "reward": (np.arange(count) == count - 1) * success, "discount": np.ones(count)}
        robot = f"a MuJoCo stand-in for {note.embodiment}. Not real robot data" if note.simulated else note.embodiment
        about = f"Teleoperation of {robot}."
        with DatasetWriter(self.out, "teleop", self._features, _ABOUT, description=about, locked=True) as writer:
            writer.add(steps, {_ATTEMPT: attempt, SUCCESS_KEY: success, _POLICY: policy})
        self.kept += 1

    def _claim(self) -> None:
        """Locks the folder that is at the path now. Starts it, or continues one with the same note."""
        out = self.out
        self._lock.close()
        check_out(out, TELEOP_FILE)
        self._lock.enter_context(sole_writer(out))
        has_episodes = bool(read_info(out))
        if has_episodes and (old := load_json(out / TELEOP_FILE, TeleopNote)) != self._note:
            what = f"{old.simulated.task} with seed {old.simulated.seed}" if old.simulated else "a --rig"
            raise LbmError(
                f"--out: {out} holds {what} on {old.embodiment} at {old.rate_hz:g} Hz. "
                "Repeat those options to continue it, or name a new folder."
            )
        atomic.write_json(out / TELEOP_FILE, self._note.model_dump())
        if self._note.simulated:  # With it, the stand-in's built-in source and `lbm eval` know the dataset.
            atomic.write_json(out / RECORDING_FILE, self._note.simulated.model_dump())
        else:
            (out / RECORDING_FILE).unlink(missing_ok=True)
        self.kept = len(open_dataset(out)) if has_episodes else 0

    def _check_features(self) -> None:
        if not self.kept:
            return
        stored = read_dataset(self.out).split("train").step_features
        own = self._features | FLAGS
        for key in sorted(stored.keys() | own.keys()):
            if _form(stored.get(key)) != _form(own.get(key)):
                raise LbmError(f"--out: '{key}' in {self.out} is not as this robot gives it. Name a new folder.")


@contextlib.contextmanager
def recording(out: Path, note: TeleopNote) -> Iterator[Recorder]:
    """Yields a recorder, and keeps other writers out of its folder."""
    with contextlib.ExitStack() as lock:
        yield Recorder(out, note, lock)


def _form(feature: Feature | None) -> tuple[Any, ...] | None:
    return (feature.kind, feature.shape) if feature else None
