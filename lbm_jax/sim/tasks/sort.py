"""Three cubes go on three mats. The instruction names one cube and its mat, and the next once that is done."""

import functools
import itertools

import mujoco
import numpy as np
from jaxtyping import Float

from lbm_jax.sim.disturbances import Disturbance
from lbm_jax.sim.script import Moves, Script
from lbm_jax.sim.tasks import cubes, scenery
from lbm_jax.sim.tasks.task import Stage, Task
from lbm_jax.sim.world import World

_MATS = {"far": (0.49, -0.32), "middle": (0.38, -0.32), "near": (0.27, -0.32)}
_HALF_MAT = 0.045


class Sort(Task):
    """Puts three cubes on three mats, with an instruction for each in turn."""

    name = "sort"
    goals = tuple(map(" ".join, itertools.permutations(cubes.COLOURS)))  # In the order of the mats.
    time_limit = 24.0

    def add_scene(self, spec: mujoco.MjSpec) -> None:
        scenery.add_table(spec)
        for mat in _MATS.values():
            scenery.add_mat(spec, mat, _HALF_MAT)
        cubes.add(spec)

    def reset(self, world: World, rng: np.random.Generator) -> Float[np.ndarray, " action"]:
        return scenery.begin(world, cubes.scatter(rng), rng)

    def part(self, goal: str) -> str:
        return goal.split()[0]

    def stages(self, world: World, goal: str) -> list[Stage]:
        def has_sorted(count: int) -> bool:
            return not any(each in goal.split()[:count] for each in _unsorted(world, goal))

        return [
            Stage(f"{mat} mat", functools.partial(has_sorted, count), lasting=True)
            for count, mat in enumerate(_MATS, 1)
        ]

    def wordings(self, goal: str, reached: int, unseen: bool) -> list[str]:
        return cubes.onto_mat(goal.split()[reached], unseen, f"{list(_MATS)[reached]} {{}}")

    def expert(self, script: Script, goal: str) -> Moves:
        while left := _unsorted(script.world, goal):
            colour, mat = next(iter(left.items()))
            yield from cubes.pick(script, colour)
            yield from cubes.place(script, mat)

    def disturbances(self, world: World, goal: str, rng: np.random.Generator) -> dict[str, Disturbance]:
        return {"knock": cubes.knock(world, self.part(goal), rng)}


def _unsorted(world: World, goal: str) -> dict[str, tuple[float, float]]:
    pairs = zip(goal.split(), _MATS.values(), strict=True)
    return {colour: mat for colour, mat in pairs if not cubes.lies_alone_on(world, colour, mat, _HALF_MAT)}
