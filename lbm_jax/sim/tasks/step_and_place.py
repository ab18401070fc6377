"""The mat lies out of reach. Atlas picks up the named cube, steps sideways along the table, and puts it down."""

import mujoco
import numpy as np
from jaxtyping import Float

from lbm_jax.sim.disturbances import Disturbance
from lbm_jax.sim.robots.parts import TABLE_HEIGHT, add_camera
from lbm_jax.sim.script import Moves, Script
from lbm_jax.sim.tasks import cubes, scenery
from lbm_jax.sim.tasks.task import Stage, Task
from lbm_jax.sim.world import SPECTATOR, World

_WAY = 0.66  # Metres to the right.
_MAT = 0.38, -0.34 - _WAY


class StepAndPlace(Task):
    """Carries the named cube sideways to a mat that is out of reach."""

    name = "step_and_place"
    robots = ("atlas",)
    goals = tuple(cubes.COLOURS)
    time_limit = 20.0

    def add_scene(self, spec: mujoco.MjSpec) -> None:
        scenery.add_table(spec, half_width=1.2)
        scenery.add_mat(spec, _MAT)
        cubes.add(spec)
        add_camera(spec.worldbody, SPECTATOR, (-1.3, -2.5, 1.7), (0.1, -0.4, 0.8), 42)

    def reset(self, world: World, rng: np.random.Generator) -> Float[np.ndarray, " action"]:
        return scenery.begin(world, cubes.scatter(rng), rng)

    def part(self, goal: str) -> str:
        return goal

    def stages(self, world: World, goal: str) -> list[Stage]:
        def has_carried() -> bool:
            return cubes.is_held(world, goal) and world.position("left_foot")[1] < -_WAY / 2

        return [
            Stage("lifted", lambda: cubes.is_held(world, goal), 0.1),
            Stage("carried", has_carried),
            Stage("placed", lambda: cubes.lies_alone_on(world, goal, _MAT)),
        ]

    def wordings(self, goal: str, reached: int, unseen: bool) -> list[str]:
        return cubes.onto_mat(goal, unseen, "{} at the end of the table")

    def expert(self, script: Script, goal: str) -> Moves:
        yield from cubes.pick(script, goal)
        yield from script.move(15, right_hand=[0.36, -0.25, TABLE_HEIGHT + 0.14])
        yield from script.walk(0, -_WAY)
        yield from cubes.place(script, _MAT)

    def disturbances(self, world: World, goal: str, rng: np.random.Generator) -> dict[str, Disturbance]:
        return {"knock": cubes.knock(world, goal, rng)}
