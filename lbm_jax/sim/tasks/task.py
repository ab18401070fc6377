"""What a task provides. It may read the simulator; a policy never does."""

from collections.abc import Iterator
from typing import Protocol

import mujoco
import numpy as np
from jaxtyping import Float

from lbm_jax.sim.world import World


class Task(Protocol):
    """A scene, and the goals that an instruction can name in it."""

    name: str
    goals: tuple[str, ...]
    time_limit: float  # Simulated seconds.

    def add_scene(self, spec: mujoco.MjSpec) -> None: ...

    def reset(self, world: World, rng: np.random.Generator) -> Float[np.ndarray, " action"]:
        """Lays out a new scene, and returns the action that the robot rests at."""

    def wordings(self, goal: str, *, unseen: bool) -> list[str]:
        """The instructions for `goal`: those that recordings use, or others that they never do."""

    def expert(
        self, world: World, start: Float[np.ndarray, " action"], goal: str, rng: np.random.Generator
    ) -> Iterator[Float[np.ndarray, " action"]]:
        """A demonstration. The caller steps the world after each action."""

    def achieved(self, world: World, goal: str) -> bool: ...

    def position(self, world: World, goal: str) -> Float[np.ndarray, " 3"]:
        """Where the object is that `goal` is about."""
