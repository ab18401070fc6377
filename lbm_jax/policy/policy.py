"""A trained policy: observations in, action chunks out, both in the robot's own terms."""

import contextlib
import copy
import functools
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Self

import jax
import numpy as np
from jaxtyping import Float

from lbm_jax.client.safety import check_ranges
from lbm_jax.errors import LbmError
from lbm_jax.model.encoders.text_cache import TextTable
from lbm_jax.model.sampler import Sampler
from lbm_jax.policy import observation as checks
from lbm_jax.policy.bundle import Bundle, Code
from lbm_jax.policy.description import describe, describe_state
from lbm_jax.policy.loading import load_robot, open_bundle, with_robot
from lbm_jax.robot import geometry, letterbox
from lbm_jax.robot.batch import Observation, Proprioception, Text
from lbm_jax.robot.embodiment import Embodiment
from lbm_jax.runtime.compilation_cache import keep_compiled_code

_REMEMBERED_PROMPTS = 256

MAX_EULER_STEPS = 1000


class Parts:
    """Caches the latest text encoder and compiled sampler, so that successive policies can share them."""

    def __init__(self) -> None:
        self._embedders: dict[str, Callable[[str], TextTable]] = {}
        self._samplers: dict[str, Sampler] = {}

    def embedder(self, bundle: Bundle) -> Callable[[str], TextTable]:
        """Returns a function that embeds a prompt with the bundle's text encoder, and remembers recent prompts."""
        key = f"{bundle.manifest.text_encoder} {bundle.manifest.model.text}"
        if key not in self._embedders:
            embed = functools.partial(TextTable.of_one, bundle.text_encoder())
            self._embedders = {key: functools.lru_cache(_REMEMBERED_PROMPTS)(embed)}
        return self._embedders[key]

    def sampler(self, bundle: Bundle, euler_steps: int | None) -> Sampler:
        """Returns a sampler with the bundle's weights, reusing the compiled code if the architecture is the same."""
        manifest = bundle.manifest
        key = f"{bundle.manifest.architecture} {euler_steps}"
        if key in self._samplers:
            return self._samplers[key].with_weights(bundle.weights)
        sampler = Sampler(manifest.skeleton(), bundle.weights, manifest.model, euler_steps)
        self._samplers = {key: sampler.with_weights(None)}
        return sampler


class _Row(NamedTuple):
    """Holds one checked observation, as a batch of one."""

    inputs: tuple[Proprioception, Text, np.ndarray, np.ndarray]  # The sampler's inputs, except the images.
    state: Float[np.ndarray, "1 state"]
    images: list[dict[str, np.ndarray]]  # By frame.
    prefix: Float[np.ndarray, "committed action"]


class Policy:
    """Maps a robot's observations to action chunks. Get one from `Policy.load`."""

    def __init__(
        self, bundle: Bundle, euler_steps: int | None = None, parts: Parts | None = None, *, any_robot: bool = False
    ) -> None:
        """Wraps a bundle. `any_robot` admits robots that it does not drive, so a sweep can score a weight of 0."""
        if euler_steps is not None and not (isinstance(euler_steps, int) and 0 < euler_steps <= MAX_EULER_STEPS):
            raise LbmError(f"The Euler steps are {euler_steps!r}. Give a whole number from 1 to {MAX_EULER_STEPS}.")
        with contextlib.suppress(LbmError):  # Inference needs no cache.
            keep_compiled_code()
        self._manifest = bundle.manifest
        self._codec = bundle.codec
        parts = parts or Parts()
        self._embed = parts.embedder(bundle)
        self._sample = parts.sampler(bundle, euler_steps)
        self._embodiments = self._codec.layout.names if any_robot else self._manifest.embodiments
        self._accepted = {
            robot.name: describe_state(self._manifest, self._codec, robot) for robot in self._codec.layout.embodiments
        }

    @classmethod
    def load(
        cls,
        run: str | os.PathLike[str],
        *,
        euler_steps: int | None = None,
        robot: str | os.PathLike[str] | None = None,
        code: Code = (),
    ) -> Self:
        """Loads a run or a policy: a folder, `gs://...`, `s3://...` or `hf://OWNER/NAME[@REVISION]`.

        `euler_steps` replaces the policy's own number. `robot` is a robot's file, whose `limits` and `motion` apply.
        `code` has the files of your own classes, if the policy was trained with any.
        """
        bundle = open_bundle(run, code)
        if robot is not None:
            bundle = with_robot(bundle, load_robot(os.fspath(robot), None), os.fspath(robot))
        return cls(bundle, euler_steps)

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
        return describe(self._manifest, self._codec, spec, self._camera_sets(spec))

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
        """Runs `infer` on several observations of one robot at once. Each new batch size is compiled."""
        spec = self._embodiment(embodiment)
        codec = self._codec
        count = len(observations)
        seeds = [0] * count if seeds is None else seeds
        prefixes = [None] * count if prefixes is None else prefixes
        if not 0 < count == len(seeds) == len(prefixes):
            raise LbmError(f"There are {count} observations. Give at least one, and as many seeds and prefixes.")
        rows = [self._read(spec, *each) for each in zip(observations, seeds, prefixes, strict=True)]
        inputs, state = jax.tree.map(lambda *parts: np.concatenate(parts), *((row.inputs, row.state) for row in rows))
        cameras = max(1, *map(len, self._camera_sets(spec)))
        frames = 1 + codec.settings.history
        samples = [each for row in rows for each in (row.images + [{}] * frames)[:frames]]
        # A robot that sends no history does not pay for it, and a batch keeps one shape whatever is in it.
        capacity = cameras * (1 if count == len(rows[0].images) == 1 else count * codec.settings.image_frames)
        images = codec.encode_images(samples, capacity=capacity, cameras=cameras)
        encoded = self._sample(Observation(inputs[0], images), *inputs[1:])
        actions = codec.decode_actions(spec.name, np.asarray(encoded), state)
        for chunk, row in zip(actions, rows, strict=True):
            chunk[: len(row.prefix)] = row.prefix  # Exactly, even where the codec clipped it.
        return {"actions": actions}

    def _read(self, spec: Embodiment, observation: Mapping[str, Any], seed: int, prefix: Any) -> _Row:
        codec = self._codec
        if not isinstance(seed, int | np.integer) or seed < 0:
            raise LbmError(f"seed is {seed!r}. Give a whole number that is not negative.")
        frames = checks.read_frames(observation, codec.settings.history).items()
        states = np.stack([checks.read_state(name, frame, spec) for name, frame in frames])
        now, *history = (frame for _, frame in frames)
        check_ranges(self._accepted[spec.name], {"state": now.get("state"), "history": history})
        shown = list(frames)[: codec.settings.image_frames]
        views = [checks.read_images(name, frame, spec, self._camera_sets(spec)) for name, frame in shown]
        optional = {camera for source in self._manifest.sources_of(spec.name) for camera in source.placeholders}
        views = [checks.without_placeholders(images, optional) for images in views]
        bars = self._manifest.bars.get(spec.name, {})
        for images in views:
            images |= {camera: letterbox.as_in_training(image, bars.get(camera)) for camera, image in images.items()}
        text = self._embed(checks.read_prompt(observation)).lookup(np.zeros(1, int))
        prefix = checks.read_prefix(prefix, spec, codec.steps(spec.name))

        # Drawn at the embodiment's own shape, so that adding a wider robot to the policy would not change it.
        noise = np.random.default_rng(seed).standard_normal(codec.statistics[spec.name].action.centre.shape, np.float32)
        start = np.zeros((1, codec.settings.horizon, codec.layout.width("action")), np.float32)
        start[0, : noise.shape[0], : noise.shape[1]] = noise
        committed = np.arange(codec.settings.horizon)[None] < len(prefix)
        if len(prefix):
            start[committed] = codec.encode_actions(spec.name, prefix[None], states[:1])[committed]
        return _Row((codec.encode_state(spec.name, states[None]), text, start, committed), states[:1], views, prefix)

    def _embodiment(self, name: str | None) -> Embodiment:
        name = name or self._manifest.default_embodiment
        if name is None and len(self._embodiments) == 1:
            name = self._embodiments[0]
        if name is None:
            raise LbmError(
                f"This policy drives several robots. Pass embodiment= one of: {', '.join(self.embodiments)}."
            )
        if name not in self.embodiments:
            self._manifest.check_drives(name)
        return self._codec.layout.embodiment(name)

    def _camera_sets(self, embodiment: Embodiment) -> list[tuple[str, ...]]:
        sources = self._manifest.sources_of(embodiment.name)
        return [cameras for source in sources for cameras in source.camera_sets or [source.cameras]]
