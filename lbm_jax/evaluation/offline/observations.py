"""Recorded frames as the observations that a robot would have sent."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from jaxtyping import Float, Int

from lbm_jax.data.datasets.image_reader import read_samples
from lbm_jax.data.sources.source import Source
from lbm_jax.policy.base import BasePolicy


def observe(source: Source, frame: int, history_steps: Sequence[int]) -> dict[str, Any]:
    """Returns a frame's images, state and history, as `Policy.infer` takes them."""
    frames = np.array([frame])
    states = list(source.chunks(frames, 1).state)
    if history_steps:
        earlier, their_states, known = (each[0] for each in source.history(frames, history_steps))
        count = int(np.cumprod(known).sum())
        frames = np.append(frames, earlier[:count])
        states = [*states, *their_states[:count]]
    columns = source.embodiment.state_columns
    now, *history = (
        {"images": images, "state": {name: state[place] for name, place in columns.items()}}
        for images, state in zip(read_samples(source.images(frames)), states, strict=True)
    )
    return now | {"history": history}


class Replay:
    """Runs a policy on recorded frames. A frame gets the same instruction and the same noise every time."""

    def __init__(self, policy: BasePolicy, source: Source, seed: int, draws: int = 1) -> None:
        self.source = source
        self._policy = policy
        self._seed = seed
        self.draws = draws
        self._instructions = source.instructions()
        self._texts = self._instructions.texts
        self.history_steps = policy.history_steps(source.embodiment.name)

    def observe(self, frame: int) -> dict[str, Any]:
        """Returns a frame's observation, with one of its instructions."""
        prompt = self._texts[self._instructions.choose(np.array([frame]), self._rng(frame))[0]]
        return observe(self.source, frame, self.history_steps) | {"prompt": prompt}

    def other_instruction(self, frame: int, candidates: Int[np.ndarray, " frames"]) -> str | None:
        """Draws an instruction of the `candidates` that is not among this frame's own, or None if there is none."""
        own, others = (self._instructions.alternatives(each) for each in (np.array([frame]), candidates))
        rows = np.setdiff1d(others, own)  # Both have row 0, which is no text.
        return self._texts[self._rng(frame).choice(rows)] if len(rows) else None

    def predict(self, frame: int, observation: Mapping[str, Any]) -> Float[np.ndarray, "steps action"]:
        """Samples one action chunk with the frame's own noise."""
        return self._policy.infer(observation, self.source.embodiment.name, self._first_seed(frame))["actions"]

    def sample(self, frame: int, observation: Mapping[str, Any]) -> Float[np.ndarray, "draws steps action"]:
        """Samples several chunks in one batch. The first has the noise of `predict`."""
        seeds = [self._first_seed(frame) + draw for draw in range(self.draws)]
        return self._policy.infer_batch([observation] * self.draws, self.source.embodiment.name, seeds)["actions"]

    def _first_seed(self, frame: int) -> int:
        return int(self._rng(frame).integers(2**31))

    def _rng(self, frame: int) -> np.random.Generator:
        return np.random.default_rng([self._seed, frame])


def with_images_of(observation: Mapping[str, Any], other: Mapping[str, Any], cameras: Sequence[str]) -> dict[str, Any]:
    """Swaps those cameras' images for the other observation's, in the history too, which would give them away."""
    donors = [other, *other["history"]]
    frames = []
    for age, frame in enumerate([observation, *observation["history"]]):
        images = donors[min(age, len(donors) - 1)]["images"]
        frames.append({**frame, "images": frame["images"] | {camera: images[camera] for camera in cameras}})
    return frames[0] | {"history": frames[1:]}
