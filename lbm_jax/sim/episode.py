"""One attempt at a task, by an expert or a policy: its seed, its disturbances, the stages reached, and how it ends."""

import math
from collections.abc import Collection, Sequence
from typing import Literal

import mujoco
import numpy as np
from jaxtyping import Float

from lbm_jax.errors import LbmError, suggest
from lbm_jax.sim.disturbances import Disturbance, random_push
from lbm_jax.sim.tasks.task import Stage, Task
from lbm_jax.sim.world import World

Purpose = Literal["record", "evaluate", "teleop"]
_STREAMS: dict[Purpose, int] = {"record": 1, "evaluate": 2, "teleop": 3}

ALL = "all"


def episode_rng(purpose: Purpose, embodiment: str, seed: int, episode: int) -> np.random.Generator:
    """Returns an episode's random generator. Each robot gets its own scenes, so that a mixture holds more of them."""
    key = (_STREAMS[purpose], episode, *embodiment.encode())
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=key))


class Progress:
    """Tracks how many of a task's stages an episode has reached."""

    def __init__(self, stages: Sequence[Stage], rate_hz: float) -> None:
        self.stages = stages
        self.reached = 0
        self._rate_hz = rate_hz
        self._runs = [0] * len(stages)

    @property
    def done(self) -> bool:
        """Tells whether the last stage, which is success, has been reached."""
        return self.reached == len(self.stages)

    @property
    def working_on(self) -> int:
        """Returns the stage that the instruction is for: a lasting one that was undone, or else the next."""
        undone = (
            number for number, stage in enumerate(self.stages[: self.reached]) if stage.lasting and not stage.test()
        )
        return next(undone, min(self.reached, len(self.stages) - 1))

    def update(self) -> None:
        """Tests the stages that are not reached yet. Call it once per step."""
        for number, stage in list(enumerate(self.stages))[self.reached :]:
            self._runs[number] = self._runs[number] + 1 if stage.test() else 0
            if self._runs[number] > stage.seconds * self._rate_hz:
                self.reached = number + 1


class Episode:
    """Runs one attempt at a task, with its disturbances and its progress."""

    def __init__(
        self, world: World, task: Task, number: int, rng: np.random.Generator, disturb: Collection[str] = ()
    ) -> None:
        """Resets the scene, whose start is the same with and without disturbances. `number` chooses the goal."""
        self.world = world
        self.task = task
        self.goal = task.goals[number % len(task.goals)]
        self.start = task.reset(world, rng)
        if np.shape(self.start) != (world.embodiment.action_size,):
            raise TypeError("reset: return the action that the robot rests at")
        self.progress = Progress(task.stages(world, self.goal), world.embodiment.rate_hz)
        known = _disturbances(world, task, self.goal, rng)
        self._disturbances = {name: each for name, each in known.items() if name in disturb or ALL in disturb}
        self.disturbed: list[str] = []
        self.steps = 0
        self.step_limit = math.ceil(task.time_limit * world.embodiment.rate_hz)
        self.unstable = False

    @property
    def broke_off(self) -> bool:
        """Tells whether the robot has fallen or the simulation has become unstable."""
        return self.unstable or self.world.has_fallen

    def step(self, chunk: Float[np.ndarray, "*steps action"]) -> None:
        """Applies the disturbances, executes the chunk's first action, and updates the progress."""
        for name, disturbance in self._disturbances.items():
            if next(disturbance, False) and name not in self.disturbed:
                self.disturbed.append(name)
        self.steps += 1
        if finite := bool(np.isfinite(chunk).all()):
            self.world.step(chunk)
        # MuJoCo answers a diverged step by resetting the scene.
        self.unstable = not finite or bool(self.world.data.warning[mujoco.mjtWarning.mjWARN_BADQACC].number)
        if not self.broke_off:
            self.progress.update()


def check_disturbances(names: Collection[str], scenes: Sequence[tuple[World, Task]]) -> None:
    """Checks that each named disturbance exists in at least one of the scenes."""
    known = set[str]().union(*(_disturbances(*each, each[1].goals[0], np.random.default_rng(0)) for each in scenes))
    known |= {ALL} if known else set()
    if unknown := sorted(set(names) - known):
        remedy = suggest(unknown[0], known) if known else "Remove the flag."
        raise LbmError(f"--disturb: this task and robot have no '{unknown[0]}'. {remedy}")


def _disturbances(world: World, task: Task, goal: str, rng: np.random.Generator) -> dict[str, Disturbance]:
    own, pushes = rng.spawn(2)
    return ({"push": random_push(world, pushes)} if world.robot.legs else {}) | task.disturbances(world, goal, own)
