"""What a policy's frozen encoders make of recorded frames. The value is learned from these features."""

import functools
from pathlib import Path

import jax
import numpy as np
from jaxtyping import Float, Int

from lbm_jax.data.datasets.image_reader import read_samples
from lbm_jax.data.sources.source import Source
from lbm_jax.io import cache
from lbm_jax.model.params import Weights
from lbm_jax.policy.base import REMEMBERED_PROMPTS
from lbm_jax.policy.bundle import Bundle
from lbm_jax.policy.manifest import load_arrays, save_arrays
from lbm_jax.progress import progress_bar
from lbm_jax.robot.batch import Observation, Text

_BATCH = 32


class FrameEncoder:
    """Encodes frames with one policy's weights, and keeps each dataset's features in `folder`."""

    def __init__(self, bundle: Bundle, folder: Path) -> None:
        skeleton = bundle.manifest.skeleton()

        def summarise(weights: Weights, observation: Observation, text: Text) -> jax.Array:
            return skeleton.bind(weights).summarise(observation, text)

        self._summarise = functools.partial(jax.jit(summarise), jax.device_put(bundle.weights))
        self._embed = functools.lru_cache(REMEMBERED_PROMPTS)(bundle.text_encoder().embed)
        self._codec = bundle.codec
        self._folder = folder

    def features(self, source: Source, frames: Int[np.ndarray, " frames"]) -> Float[np.ndarray, "frames features"]:
        """Returns a row for each frame, in half precision."""
        key = [source.digest(), source.spec.model_dump(mode="json", exclude={"dataset"}), len(frames)]
        file = self._folder / f"{cache.digest(key)}.safetensors"
        if not file.exists():
            save_arrays(file, {"features": self._encode_all(source, frames)})
        return load_arrays(file)["features"]

    def _encode_all(self, source: Source, frames: Int[np.ndarray, " frames"]) -> Float[np.ndarray, "frames features"]:
        instructions = source.instructions()
        rows = instructions.choose(frames, np.random.default_rng(0))
        parts = []
        with progress_bar("Encoding frames", len(frames)) as update:
            for first in range(0, len(frames), _BATCH):
                places = np.minimum(first + np.arange(_BATCH), len(frames) - 1)  # One shape, so that it compiles once.
                texts = [self._embed(instructions.texts[row]) for row in rows[places]]
                text = Text(*map(np.concatenate, zip(*texts, strict=True)))
                parts.append(np.asarray(self._summarise(self._observe(source, frames[places]), text), np.float16))
                update(places[-1] + 1)
        return np.concatenate(parts)[: len(frames)]

    def _observe(self, source: Source, frames: Int[np.ndarray, " batch"]) -> Observation:
        codec = self._codec
        name = source.embodiment.name
        seen = frames[:, None]
        states = source.chunks(frames, 1).state[:, None]
        known = np.ones(seen.shape, bool)
        if codec.settings.history:
            history = source.history(frames, codec.history_steps(name))
            seen = np.concatenate([seen, history.frames], axis=1)
            states = np.concatenate([states, history.states], axis=1)
            known = np.concatenate([known, history.known], axis=1)
        shown = known & (np.arange(1 + codec.settings.history) < codec.settings.image_frames)
        pixels = iter(read_samples(source.real_images(seen[shown])))
        cameras = max(1, len(source.views))
        images = codec.encode_images(
            [next(pixels) if is_shown else {} for is_shown in shown.ravel()],
            capacity=len(frames) * codec.settings.image_frames * cameras,
            cameras=cameras,
        )
        return Observation(codec.encode_state(name, states, known), images)
