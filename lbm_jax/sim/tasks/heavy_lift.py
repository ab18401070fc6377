"""A crate of 10 kg stands on a bench. Atlas lifts it by its two handles, and holds it up for a second."""

import functools

import mujoco
import numpy as np
from jaxtyping import Float

from lbm_jax.sim import disturbances
from lbm_jax.sim.disturbances import Disturbance
from lbm_jax.sim.robots.parts import BOX, SIDES
from lbm_jax.sim.script import Moves, Script, pose
from lbm_jax.sim.tasks import scenery
from lbm_jax.sim.tasks.task import Stage, Task
from lbm_jax.sim.world import World

_BENCH = 0.76
_AREA = (0.34, -0.05), (0.42, 0.05)
_HALF_CRATE = np.array([0.1, 0.19, 0.05])
_HALF_HANDLE = np.array([0.05, 0.028, 0.035])
_KILOGRAMS = 10.0
_RAISED = 0.12
_CLAMPED = 0, *[1, 0.3] * 3  # With the fingertips curled in. Parallel ones would spread, and let it slide.
_SENTENCES = "lift the {}", "pick up the {} with both hands", "Raise the {} off the bench.", "please hold the {} up"
_UNSEEN_SENTENCES = "hoist the {}", "Heave the {} into the air."


class HeavyLift(Task):
    """Lifts a heavy crate with both hands, and holds it up."""

    name = "heavy_lift"
    robots = ("atlas",)
    time_limit = 12.0

    def add_scene(self, spec: mujoco.MjSpec) -> None:
        scenery.add_table(spec, _BENCH)
        crate = scenery.add_free_body(spec, "crate")
        crate.add_geom(type=BOX, size=_HALF_CRATE, mass=_KILOGRAMS, rgba=[0.85, 0.45, 0.1, 1])
        for side, sign in SIDES.items():
            place = [0, sign * (_HALF_CRATE[1] - _HALF_HANDLE[1]), _HALF_CRATE[2] + _HALF_HANDLE[2]]
            crate.add_geom(name=f"{side}_handle", type=BOX, pos=place, size=_HALF_HANDLE, mass=0, **scenery.GRASPABLE)

    def reset(self, world: World, rng: np.random.Generator) -> Float[np.ndarray, " action"]:
        crate = scenery.upright(rng.uniform(*_AREA), _BENCH + _HALF_CRATE[2], rng.uniform(-0.15, 0.15))
        return scenery.begin(world, {"crate": crate}, rng, scenery.STRAIGHT_AHEAD)

    def part(self, goal: str) -> str:
        return "crate"

    def stages(self, world: World, goal: str) -> list[Stage]:
        return [
            Stage("gripped", lambda: world.touching("crate") >= scenery.HANDS, 0.1),
            Stage("lifted", lambda: _is_up(world, 0.02)),
            Stage("held", lambda: _is_up(world, _RAISED), 1),
        ]

    def wordings(self, goal: str, reached: int, unseen: bool) -> list[str]:
        return scenery.phrases(_UNSEEN_SENTENCES if unseen else _SENTENCES, ("crate", "heavy box", "orange case"))

    def expert(self, script: Script, goal: str) -> Moves:
        handles = {f"{side}_hand": functools.partial(_handle, script.world, side) for side in SIDES}
        while True:
            yield from script.grasp("crate", 1, **handles)
            yield from script.move(6, right_gripper=_CLAMPED, left_gripper=_CLAMPED)
            yield from script.lift(36, _RAISED + 0.06, *handles)
            if _is_up(script.world, _RAISED):
                break
            yield from script.release(*handles)
        yield from script.move(30)

    def disturbances(self, world: World, goal: str, rng: np.random.Generator) -> dict[str, Disturbance]:
        def slide() -> Float[np.ndarray, " 2"]:
            return disturbances.slide_within(world.position("crate"), _AREA, rng)

        return {"knock": disturbances.knock(world, ["crate"], lambda: _handle(world, "right")[:3], slide, rng)}


def _handle(world: World, side: str) -> Float[np.ndarray, " 9"]:
    handle = world.data.geom(f"{side}_handle")
    return pose(handle.xpos - [0, 0, 0.01], yaw=np.arctan2(handle.xmat[3], handle.xmat[0]))


def _is_up(world: World, height: float) -> bool:
    """Tells whether the crate is raised by `height`, in both hands and touching nothing else."""
    is_high = world.position("crate")[2] > _BENCH + _HALF_CRATE[2] + height
    return is_high and world.touching("crate") == scenery.HANDS
