"""What every policy does around its network: it checks and encodes observations, and decodes action chunks."""

import copy
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from jaxtyping import Bool, Float

from lbm_jax.client.safety import check_ranges
from lbm_jax.errors import LbmError
from lbm_jax.policy import observation as checks
from lbm_jax.policy.description import describe, describe_state
from lbm_jax.policy.manifest import BaseManifest
from lbm_jax.robot import geometry, letterbox
from lbm_jax.robot.batch import Observation, Proprioception, Text
from lbm_jax.robot.codec import Codec
from lbm_jax.robot.embodiment import Embodiment

REMEMBERED_PROMPTS = 256


class Inputs(NamedTuple):
    """Holds the arguments of `Objective.sample_actions` that follow the network."""

    observation: Observation
    text: Text
    start: Float[np.ndarray, "batch time action"]
    committed: Bool[np.ndarray, "batch time"]


class Row(NamedTuple):
    """Holds one checked observation, as a batch of one."""

    body: Proprioception
    text: Text
    start: Float[np.ndarray, "1 time action"]
    committed: Bool[np.ndarray, "1 time"]
    state: Float[np.ndarray, "1 state"]
    images: list[dict[str, np.ndarray]]  # By frame.
    prefix: Float[np.ndarray, "committed action"]


class BasePolicy:
    """Maps a robot's observations to action chunks, through functions that embed a prompt and sample from `Inputs`."""

    def __init__(
        self,
        manifest: BaseManifest,
        codec: Codec,
        embed: Callable[[str], Text],
        sample: Callable[..., Any],
        *,
        any_robot: bool = False,
    ) -> None:
        self.manifest = manifest
        self._codec = codec
        self._embed = embed
        self._sample = sample
        self._embodiments = codec.layout.names if any_robot else manifest.embodiments
        self._accepted = {robot.name: describe_state(manifest, codec, robot) for robot in codec.layout.embodiments}

    def with_robot(self, robot: Embodiment, file: str | None) -> Self:
        """Returns a copy with `robot`, read from `file`, in place of its own embodiment of that name.

        The two may differ only in what training does not depend on, such as limits.
        """
        layout = self.manifest.layout
        if robot.name not in layout.names or not robot.is_same(layout.embodiment(robot.name)):
            raise LbmError(
                f"--robot: the policy has no '{robot.name}' as in {file}. "
                "Only limits, motion, client and gymnasium may differ."
            )
        robots = tuple(robot if each.name == robot.name else each for each in layout.embodiments)
        layout = layout.model_copy(update={"embodiments": robots})
        other = copy.copy(self)
        other.manifest = self.manifest.model_copy(update={"layout": layout})
        other._codec = dataclasses.replace(self._codec, layout=layout)
        other._accepted = self._accepted | {robot.name: describe_state(other.manifest, other._codec, robot)}
        return other

    def accepting_any_state(self) -> Self:
        """Returns a copy that refuses no state for its range, for recorded frames whose actions move no robot."""
        lenient = copy.copy(self)
        lenient._accepted = {name: [] for name in self._accepted}
        return lenient

    @property
    def embodiments(self) -> list[str]:
        """Lists the robots that it drives. A fine-tune of shared weights loses those that it does not train."""
        return list(self._embodiments)

    def history_steps(self, embodiment: str | None = None) -> list[int]:
        """Returns how many robot steps in the past each entry of `observation["history"]` lies, or [] for none."""
        return self._codec.history_steps(self._embodiment(embodiment).name)

    def describe(self, embodiment: str | None = None) -> dict[str, Any]:
        """Returns the robot's rate, cameras, and state and action fields, as plain values."""
        spec = self._embodiment(embodiment)
        return describe(self.manifest, self._codec, spec, self._camera_sets(spec))

    def example_observation(self, embodiment: str | None = None) -> dict[str, Any]:
        """Returns a valid observation, to show the keys, shapes and types. Real images may have any size."""
        spec = self._embodiment(embodiment)
        size = self._codec.settings.image_size
        centre = self._codec.statistics[spec.name].state.centre
        state = {}
        for field in spec.state:
            values, centre = np.split(centre, [field.encoded_size])
            if field.kind == "pose" and field.rotation:
                rotation = geometry.to_matrix(values[3:], "rows") if values[3:].any() else np.eye(3)
                values = np.concatenate([values[:3], geometry.from_matrix(rotation, field.rotation)])
            state[field.name] = values.astype(np.float32)
        images = {camera: np.zeros((size, size, 3), np.uint8) for camera in max(self._camera_sets(spec), key=len)}
        now: dict[str, Any] = {"images": images, "state": state}
        history = [copy.deepcopy(now) for _ in self.history_steps(spec.name)]
        return now | {"prompt": "put the red cube on the mat"} | ({"history": history} if history else {})

    def infer(
        self,
        observation: Mapping[str, Any],
        embodiment: str | None = None,
        seed: int = 0,
        *,
        prefix: Float[np.ndarray, "committed action"] | None = None,
    ) -> dict[str, Float[np.ndarray, "steps action"]]:
        """Returns the action chunk that starts now, under the key `actions`. The same arguments give the same chunk.

        `prefix` holds the actions that the robot is already committed to, for real-time chunking. The chunk begins with
        them and goes on from them.
        """
        return {"actions": self.infer_batch([observation], embodiment, [seed], prefixes=[prefix])["actions"][0]}

    def infer_batch(
        self,
        observations: Sequence[Mapping[str, Any]],
        embodiment: str | None = None,
        seeds: Sequence[int] | None = None,
        *,
        prefixes: Sequence[Float[np.ndarray, "committed action"] | None] | None = None,
    ) -> dict[str, Float[np.ndarray, "batch steps action"]]:
        """Runs `infer` on several observations of one robot at once."""
        spec = self._embodiment(embodiment)
        codec = self._codec
        count = len(observations)
        seeds = [0] * count if seeds is None else seeds
        prefixes = [None] * count if prefixes is None else prefixes
        if not 0 < count == len(seeds) == len(prefixes):
            raise LbmError(f"There are {count} observations. Give at least one, and as many seeds and prefixes.")
        rows = [self._read(spec, *each) for each in zip(observations, seeds, prefixes, strict=True)]
        encoded = self._sample_rows(spec, rows)
        actions = codec.decode_actions(spec.name, encoded, np.concatenate([row.state for row in rows]))
        for chunk, row in zip(actions, rows, strict=True):
            chunk[: len(row.prefix)] = row.prefix  # Exactly, even where the codec clipped it.
        return {"actions": actions}

    def example_inputs(self, embodiment: str) -> Inputs:
        """Returns the network's inputs for `example_observation`."""
        spec = self._embodiment(embodiment)
        row = self.accepting_any_state()._read(spec, self.example_observation(embodiment), 0, None)
        return self._inputs(spec, [row], self._codec.settings.image_frames)

    def _sample_rows(self, spec: Embodiment, rows: Sequence[Row]) -> Float[np.ndarray, "batch time action"]:
        # A robot that sends no history does not pay for it, and a batch keeps one shape whatever is in it.
        views = 1 if len(rows) == len(rows[0].images) == 1 else len(rows) * self._codec.settings.image_frames
        return np.asarray(self._sample(*self._inputs(spec, rows, views)))

    def _inputs(self, spec: Embodiment, rows: Sequence[Row], views: int) -> Inputs:
        """Joins the rows, with capacity for the images of so many frames."""
        settings = self._codec.settings
        cameras = max(1, *map(len, self._camera_sets(spec)))
        frames = 1 + settings.history
        samples = [each for row in rows for each in (row.images + [{}] * frames)[:frames]]
        images = self._codec.encode_images(samples, capacity=cameras * views, cameras=cameras)
        body = Proprioception(*map(np.concatenate, zip(*(row.body for row in rows), strict=True)))
        text = Text(*map(np.concatenate, zip(*(row.text for row in rows), strict=True)))
        start = np.concatenate([row.start for row in rows])
        return Inputs(Observation(body, images), text, start, np.concatenate([row.committed for row in rows]))

    def _read(self, spec: Embodiment, observation: Mapping[str, Any], seed: int, prefix: Any) -> Row:
        codec = self._codec
        if not isinstance(seed, int | np.integer) or seed < 0:
            raise LbmError(f"seed is {seed!r}. Give a whole number that is not negative.")
        frames = checks.read_frames(observation, codec.settings.history).items()
        states = np.stack([checks.read_state(name, frame, spec) for name, frame in frames])
        now, *history = (frame for _, frame in frames)
        check_ranges(self._accepted[spec.name], {"state": now.get("state"), "history": history})
        shown = list(frames)[: codec.settings.image_frames]
        views = [checks.read_images(name, frame, spec, self._camera_sets(spec)) for name, frame in shown]
        optional = {camera for source in self.manifest.sources_of(spec.name) for camera in source.placeholders}
        views = [checks.without_placeholders(images, optional) for images in views]
        bars = self.manifest.bars.get(spec.name, {})
        for images in views:
            images |= {camera: letterbox.as_in_training(image, bars.get(camera)) for camera, image in images.items()}
        text = self._embed(checks.read_prompt(observation))
        prefix = checks.read_prefix(prefix, spec, codec.steps(spec.name))

        # Drawn at the embodiment's own shape, so that adding a wider robot to the policy would not change it.
        shape = codec.steps(spec.name), codec.layout.columns(spec, "action")
        noise = np.random.default_rng(seed).standard_normal(shape, np.float32)
        start = np.zeros((1, codec.settings.horizon, codec.layout.width("action")), np.float32)
        start[0, : noise.shape[0], : noise.shape[1]] = noise
        committed = np.arange(codec.settings.horizon)[None] < len(prefix)
        if len(prefix):
            start[committed] = codec.encode_actions(spec.name, prefix[None], states[:1])[committed]
        return Row(codec.encode_state(spec.name, states[None]), text, start, committed, states[:1], views, prefix)

    def _embodiment(self, name: str | None) -> Embodiment:
        name = name or self.manifest.default_embodiment
        if name is None and len(self._embodiments) == 1:
            name = self._embodiments[0]
        if name is None:
            raise LbmError(
                f"This policy drives several robots. Pass embodiment= one of: {', '.join(self.embodiments)}."
            )
        if name not in self.embodiments:
            self.manifest.check_drives(name)
        return self._codec.layout.embodiment(name)

    def _camera_sets(self, embodiment: Embodiment) -> list[tuple[str, ...]]:
        sources = self.manifest.sources_of(embodiment.name)
        return [cameras for source in sources for cameras in source.camera_sets or [source.cameras]]
