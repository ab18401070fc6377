"""What a task provides. It may read the simulator; a policy never does."""

import abc
import dataclasses
from collections.abc import Callable, Sequence

import mujoco
import numpy as np
from jaxtyping import Float

from lbm_jax.sim.disturbances import Disturbance
from lbm_jax.sim.script import Moves, Script
from lbm_jax.sim.world import World


@dataclasses.dataclass(frozen=True)
class Stage:
    """Defines one milestone of a task.

    It is reached once `test` has held for `seconds`, or a later stage is reached.
    """

    name: str
    test: Callable[[], bool]
    seconds: float = 0
    lasting: bool = False  # If it is undone, the instruction goes back to it.


class Task(abc.ABC):
    """Defines a scene, and the goals that an instruction can name in it. It keeps no state: episodes run at once."""

    name: str
    time_limit: float  # Simulated seconds.
    robots: Sequence[str] = "atlas", "atlas_mts", "ramen", "solo"
    goals: Sequence[str] = ("default",)

    @abc.abstractmethod
    def add_scene(self, spec: mujoco.MjSpec) -> None:
        """Adds the task's scenery and objects to a model that already holds the robot."""

    @abc.abstractmethod
    def reset(self, world: World, rng: np.random.Generator) -> Float[np.ndarray, " action"]:
        """Lays out a new scene with `world.reset`, and returns the action that the robot rests at."""

    @abc.abstractmethod
    def part(self, goal: str) -> str:
        """Returns the name of the body that `goal` is about, or of the first such body."""

    @abc.abstractmethod
    def stages(self, world: World, goal: str) -> Sequence[Stage]:
        """Returns a goal's stages in order. Their names are the same for every goal, and the last one is success."""

    @abc.abstractmethod
    def wordings(self, goal: str, reached: int, unseen: bool) -> Sequence[str]:
        """Returns the instructions for a goal once `reached` stages are done, which is never all of them.

        They are those of the recordings, or with `unseen` others that no recording has.
        """

    @abc.abstractmethod
    def expert(self, script: Script, goal: str) -> Moves:
        """Yields the scripted actions that reach `goal`."""

    def disturbances(self, world: World, goal: str, rng: np.random.Generator) -> dict[str, Disturbance]:
        """Returns the task's own disturbances by name. A robot with legs can also be pushed, in any task."""
        return {}
