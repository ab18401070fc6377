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
    """It is reached once `test` has held for `seconds`, or a later stage is reached."""

    name: str
    test: Callable[[], bool]
    seconds: float = 0
    lasting: bool = False  # If it is undone, the instruction goes back to it.


class Task(abc.ABC):
    """A scene, and the goals that an instruction can name in it. It keeps no state: episodes run at once."""

    name: str
    time_limit: float  # Simulated seconds.
    robots: Sequence[str] = "atlas", "atlas_mts", "ramen", "solo"
    goals: Sequence[str] = ("default",)

    @abc.abstractmethod
    def add_scene(self, spec: mujoco.MjSpec) -> None: ...

    @abc.abstractmethod
    def reset(self, world: World, rng: np.random.Generator) -> Float[np.ndarray, " action"]:
        """Lays out a new scene with `world.reset`, and returns the action that the robot rests at."""

    @abc.abstractmethod
    def part(self, goal: str) -> str:
        """The body that `goal` is about, or the first of them."""

    @abc.abstractmethod
    def stages(self, world: World, goal: str) -> Sequence[Stage]:
        """Every goal has the same names. The last one is success."""

    @abc.abstractmethod
    def wordings(self, goal: str, reached: int, unseen: bool) -> Sequence[str]:
        """The instructions after so many stages, short of the last: those of recordings, or others that none has."""

    @abc.abstractmethod
    def expert(self, script: Script, goal: str) -> Moves: ...

    def disturbances(self, world: World, goal: str, rng: np.random.Generator) -> dict[str, Disturbance]:
        """By name. A robot with legs can be pushed in any task."""
        return {}
