"""Plays a policy in simulation, and records each episode with its outcome as RLDS."""

import collections
import dataclasses
import functools
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgpack
import numpy as np
from jaxtyping import Float

from lbm_jax.data.datasets.base import Feature
from lbm_jax.data.datasets.images import encode_quickly
from lbm_jax.data.datasets.provenance import SUCCESS_KEY
from lbm_jax.data.datasets.rlds.writer import DatasetWriter
from lbm_jax.errors import LbmError
from lbm_jax.evaluation.cases import Setting
from lbm_jax.evaluation.closed_loop import Effort, play
from lbm_jax.evaluation.log import Case, Protocol, Rollout
from lbm_jax.evaluation.rollout import MakeScene
from lbm_jax.io import atomic
from lbm_jax.io.schema import Document, load_json
from lbm_jax.policy.base import BasePolicy
from lbm_jax.robot.embodiment import Embodiment
from lbm_jax.robot.letterbox import Bars, as_in_training

STATE_KEY = "observation/state"
LANGUAGE_KEY = "language_instruction"
REWARD_KEY = "reward"

_OUTCOMES_FILE = "lbm_rollouts.json"
_SUFFIX = ".msgpack"


class _Outcomes(Document):
    """Records how a dataset's rollouts were played, and how they ended."""

    protocol: Protocol
    case: Case


class _RecordingScene:
    """Wraps a scene, and saves each episode to a file of its own as it ends. It records what a policy may see.

    It also records the rewards, for the value.
    """

    def __init__(
        self, make_scene: MakeScene, robot: Embodiment, cameras: Mapping[str, Bars | None], folder: Path
    ) -> None:
        """Takes the policy's own robot and cameras. A scene may have more of both, in another order."""
        self._scene = make_scene()
        self._fields = [field.name for field in robot.state]
        self._cameras = cameras
        self._folder = folder

    def __getattr__(self, name: str) -> Any:
        return getattr(self._scene, name)

    def start(self, episode: int) -> np.random.Generator:
        self._steps: dict[str, list[Any]] = collections.defaultdict(list)
        self._shapes: dict[str, tuple[int, ...]] = {}
        return self._scene.start(episode)

    def step(self, preview: Float[np.ndarray, "preview_steps action"]) -> None:
        scene = self._scene
        images = scene.images()
        state = scene.state()
        for camera in self._cameras.keys() & images.keys():
            image = as_in_training(images[camera], self._cameras[camera])
            self._shapes[f"observation/{camera}"] = image.shape
            self._steps[f"observation/{camera}"].append(encode_quickly(image))
        self._steps[STATE_KEY].append(np.concatenate([[], *(state[name] for name in self._fields)]).tolist())
        self._steps[LANGUAGE_KEY].append(scene.prompt())
        self._steps["action"].append(preview[0].tolist())
        scene.step(preview)
        self._steps[REWARD_KEY].append(scene.reward())

    def outcome(self) -> Rollout:
        outcome = self._scene.outcome()
        episode = {"outcome": outcome.model_dump(mode="json"), "shapes": self._shapes, "steps": self._steps}
        atomic.write_bytes(self._folder / f"{outcome.episode}{_SUFFIX}", msgpack.packb(episode))
        return outcome


def record_rollouts(policy: BasePolicy, setting: Setting, protocol: Protocol, effort: Effort, out: Path) -> Case:
    """Plays and records the episodes that `out` lacks, and returns the outcomes of all of them."""
    under_way = out.with_name(f"{out.name}.unfinished")
    if not out.exists():
        earlier = [Rollout.model_validate(_read(file)["outcome"]) for file in under_way.glob(f"*{_SUFFIX}")]
        robot = policy.manifest.layout.embodiment(setting.embodiment)
        bars = policy.manifest.bars.get(robot.name, {})
        cameras = {each: bars.get(each) for source in policy.manifest.sources_of(robot.name) for each in source.cameras}
        make_scene: Any = functools.partial(_RecordingScene, setting.make_scene, robot, cameras, under_way)
        case = play(policy, dataclasses.replace(setting, make_scene=make_scene), protocol, effort, earlier=earlier)
        with atomic.creating_folder(out) as folder:
            _write_dataset(folder, robot, case, under_way)
            outcomes = _Outcomes(protocol=protocol, case=case)
            atomic.write_bytes(folder / _OUTCOMES_FILE, outcomes.model_dump_json().encode())
    shutil.rmtree(under_way, ignore_errors=True)
    return read_outcomes(out)


def read_outcomes(dataset: Path) -> Case:
    """Returns the outcomes of a dataset that `record_rollouts` wrote."""
    return load_json(dataset / _OUTCOMES_FILE, _Outcomes).case


def _read(file: Path) -> dict[str, Any]:
    return dict(msgpack.unpackb(file.read_bytes()))


def _write_dataset(folder: Path, robot: Embodiment, case: Case, episodes: Path) -> None:
    """Joins the episodes' files in their order, so that the dataset does not depend on which ended first."""
    files = {each.episode: episodes / f"{each.episode}{_SUFFIX}" for each in case.rollouts if each.seconds}
    if not files:
        raise LbmError(f"No rollout of {case.task} took a step: {case.rollouts[0].refusal}")
    shapes = _read(next(iter(files.values())))["shapes"]
    features = {key: Feature("image", tuple(shape), "uint8") for key, shape in sorted(shapes.items())}
    features |= {STATE_KEY: Feature("tensor", (robot.state_size,), "float32")} if robot.state else {}
    features |= {"action": Feature("tensor", (robot.action_size,), "float32"), LANGUAGE_KEY: Feature("text")}
    features[REWARD_KEY] = Feature("tensor", (), "float32")
    about = {SUCCESS_KEY: Feature("tensor", (), "bool")}
    description = f"A policy's rollouts of {case.task} on a simulated {robot.name}. Not real robot data."
    with DatasetWriter(folder, "rollouts", features, about, description=description) as writer:
        for episode, file in files.items():
            steps = _read(file)["steps"]
            numbers = {key: np.array(steps[key], np.float32) for key in (STATE_KEY, "action", REWARD_KEY)}
            writer.add(steps | numbers, {SUCCESS_KEY: case.rollouts[episode].succeeded})
