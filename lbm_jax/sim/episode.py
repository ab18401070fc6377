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
    """Each robot gets its own scenes, so that a mixture holds more of them."""
    key = (_STREAMS[purpose], episode, *embodiment.encode())
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=key))


class Progress:
    def __init__(self, stages: Sequence[Stage], rate_hz: float) -> None:
        self.stages = stages
        self.reached = 0
        self._rate_hz = rate_hz
        self._runs = [0] * len(stages)

    @property
    def done(self) -> bool:
        return self.reached == len(self.stages)

    @property
    def working_on(self) -> int:
        """The stage that the instruction is for."""
        undone = (
            number for number, stage in enumerate(self.stages[: self.reached]) if stage.lasting and not stage.test()
        )
        return next(undone, min(self.reached, len(self.stages) - 1))

    def update(self) -> None:
        for number, stage in list(enumerate(self.stages))[self.reached :]:
            self._runs[number] = self._runs[number] + 1 if stage.test() else 0
            if self._runs[number] > stage.seconds * self._rate_hz:
                self.reached = number + 1


class Episode:
    def __init__(
        self, world: World, task: Task, number: int, rng: np.random.Generator, disturb: Collection[str] = ()
    ) -> None:
        """The start is the same with and without disturbances."""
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
        return self.unstable or self.world.has_fallen

    def step(self, chunk: Float[np.ndarray, "*steps action"]) -> None:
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
    """Each has to be known to one of the scenes."""
    known = set[str]().union(*(_disturbances(*each, each[1].goals[0], np.random.default_rng(0)) for each in scenes))
    known |= {ALL} if known else set()
    if unknown := sorted(set(names) - known):
        remedy = suggest(unknown[0], known) if known else "Remove the flag."
        raise LbmError(f"--disturb: this task and robot have no '{unknown[0]}'. {remedy}")


def _disturbances(world: World, task: Task, goal: str, rng: np.random.Generator) -> dict[str, Disturbance]:
    own, pushes = rng.spawn(2)
    return ({"push": random_push(world, pushes)} if world.robot.legs else {}) | task.disturbances(world, goal, own)
