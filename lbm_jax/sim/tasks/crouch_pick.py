"""Three cubes lie on a low pallet. Atlas crouches, picks up the named one, and stands up with it."""

import mujoco
import numpy as np
from jaxtyping import Float

from lbm_jax.sim.disturbances import Disturbance
from lbm_jax.sim.robots.parts import add_camera
from lbm_jax.sim.script import Moves, Script
from lbm_jax.sim.tasks import cubes, pallet, scenery
from lbm_jax.sim.tasks.task import Stage, Task
from lbm_jax.sim.world import SPECTATOR, World

_PALLET = 0.25
_AREA = (0.39, -0.26), (0.5, 0.02)
_STANDING = 0.82  # The pelvis's height.
_SENTENCES = (
    "pick the {} up from the pallet",
    "crouch and pick up the {}",
    "Get down, take the {}, and stand up.",
    "please fetch the {} from down there",
)
_UNSEEN_SENTENCES = "squat to collect the {}", "Bend your knees and lift the {} off the pallet."


class CrouchPick(Task):
    """Picks the named cube off a low pallet, and stands up with it."""

    name = "crouch_pick"
    robots = ("atlas",)
    goals = tuple(cubes.COLOURS)
    time_limit = 14.0

    def add_scene(self, spec: mujoco.MjSpec) -> None:
        pallet.add(spec, -0.1, _PALLET)
        cubes.add(spec)
        add_camera(spec.worldbody, SPECTATOR, (1.7, -1.75, 1.4), (0.15, 0, 0.72), 46)

    def reset(self, world: World, rng: np.random.Generator) -> Float[np.ndarray, " action"]:
        return scenery.begin(world, cubes.scatter(rng, _AREA, _PALLET), rng)

    def part(self, goal: str) -> str:
        return goal

    def stages(self, world: World, goal: str) -> list[Stage]:
        def stands_with_it() -> bool:
            return cubes.is_held(world, goal) and min(world.position(each)[2] for each in ("pelvis", goal)) > _STANDING

        return [
            Stage("crouched", lambda: pallet.is_crouched(world)),
            Stage("lifted", lambda: cubes.is_held(world, goal), 0.1),
            Stage("stood up", stands_with_it, 0.3),
        ]

    def wordings(self, goal: str, reached: int, unseen: bool) -> list[str]:
        return scenery.phrases(_UNSEEN_SENTENCES if unseen else _SENTENCES, cubes.names(goal, unseen))

    def expert(self, script: Script, goal: str) -> Moves:
        standing, crouched = pallet.postures(script)
        yield from script.move(42, **crouched)
        yield from cubes.pick(script, goal)
        yield from script.move(42, **standing)
        yield from script.move(9)

    def disturbances(self, world: World, goal: str, rng: np.random.Generator) -> dict[str, Disturbance]:
        return {"knock": cubes.knock(world, goal, rng, _AREA)}
