"""Three coloured cubes lie at random places on a table. The right hand puts the named one on the mat."""

import mujoco
import numpy as np
from jaxtyping import Float

from lbm_jax.sim.disturbances import Disturbance
from lbm_jax.sim.script import Moves, Script
from lbm_jax.sim.tasks import cubes, scenery
from lbm_jax.sim.tasks.task import Stage, Task
from lbm_jax.sim.world import World

_MAT = 0.36, -0.34


class PickPlace(Task):
    """Puts the named cube on the mat."""

    name = "pick_place"
    goals = tuple(cubes.COLOURS)
    time_limit = 8.0

    def add_scene(self, spec: mujoco.MjSpec) -> None:
        scenery.add_table(spec)
        scenery.add_mat(spec, _MAT)
        cubes.add(spec)

    def reset(self, world: World, rng: np.random.Generator) -> Float[np.ndarray, " action"]:
        return scenery.begin(world, cubes.scatter(rng), rng)

    def part(self, goal: str) -> str:
        return goal

    def stages(self, world: World, goal: str) -> list[Stage]:
        return [
            Stage("lifted", lambda: cubes.is_held(world, goal), 0.1),
            Stage("placed", lambda: cubes.lies_alone_on(world, goal, _MAT)),
        ]

    def wordings(self, goal: str, reached: int, unseen: bool) -> list[str]:
        return cubes.onto_mat(goal, unseen)

    def expert(self, script: Script, goal: str) -> Moves:
        while not cubes.lies_alone_on(script.world, goal, _MAT):
            yield from cubes.pick(script, goal)
            yield from cubes.place(script, _MAT)

    def disturbances(self, world: World, goal: str, rng: np.random.Generator) -> dict[str, Disturbance]:
        return {"knock": cubes.knock(world, goal, rng)}
