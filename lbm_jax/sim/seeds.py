"""Random streams for scenes. Each purpose draws from its own, whatever seeds a user gives."""

from typing import Literal

import numpy as np

Purpose = Literal["record", "evaluate", "teleop"]
_STREAMS: dict[Purpose, int] = {"record": 1, "evaluate": 2, "teleop": 3}


def episode_rng(purpose: Purpose, embodiment: str, seed: int, episode: int) -> np.random.Generator:
    """Each robot gets its own scenes, so that a mixture holds more of them."""
    key = (_STREAMS[purpose], episode, *embodiment.encode())
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=key))
