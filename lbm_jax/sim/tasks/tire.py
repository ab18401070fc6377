"""A tire of 5 kg lies on a bench. Atlas stands it on its far edge and tips it over, so that its white wall is up."""

import functools

import mujoco
import numpy as np
from jaxtyping import Float

from lbm_jax.sim import disturbances
from lbm_jax.sim.disturbances import Disturbance
from lbm_jax.sim.robots.parts import CAPSULE
from lbm_jax.sim.script import Moves, Script
from lbm_jax.sim.tasks import scenery
from lbm_jax.sim.tasks.task import Stage, Task
from lbm_jax.sim.world import World

_BENCH = 0.76
_AREA = (0.39, -0.24), (0.44, -0.15)
_RADIUS = 0.14
_TUBE = 0.032
_SEGMENTS = 16
_KILOGRAMS = 5.0
_TIPPED = 2.05  # Radians.
_HOOKED = 0, *[0.45, -0.2] * 3  # With the fingertips around it. It would roll out of a pinch.
_SENTENCES = "turn the {} over", "flip the {}", "Tip the {} onto its other side.", "please get the {} white side up"
_UNSEEN_SENTENCES = "invert the {}", "Put the {} upside down."


class Tire(Task):
    """Turns a tire over."""

    name = "tire"
    robots = ("atlas",)
    time_limit = 14.0

    def add_scene(self, spec: mujoco.MjSpec) -> None:
        scenery.add_table(spec, _BENCH, 0.75)
        tire = scenery.add_free_body(spec, "tire")
        angles = (np.arange(_SEGMENTS + 1) + 0.5) * 2 * np.pi / _SEGMENTS
        ring = _RADIUS * np.column_stack([np.cos(angles), np.sin(angles), 0 * angles])
        for ends in np.stack([ring[:-1], ring[1:]], axis=1):
            rubber = {"size": [_TUBE, 0, 0], "mass": _KILOGRAMS / _SEGMENTS, "rgba": [0.08, 0.08, 0.09, 1]}
            tire.add_geom(type=CAPSULE, fromto=ends.ravel(), **rubber, **scenery.GRASPABLE)
            paint = {"size": [0.6 * _TUBE, 0, 0], "mass": 0, "rgba": [1, 1, 1, 1], "contype": 0, "conaffinity": 0}
            tire.add_geom(type=CAPSULE, fromto=(ends - [0, 0, 0.45 * _TUBE]).ravel(), **paint)

    def reset(self, world: World, rng: np.random.Generator) -> Float[np.ndarray, " action"]:
        tire = scenery.upright(rng.uniform(*_AREA), _BENCH + _TUBE, rng.uniform(-0.1, 0.1))
        return scenery.begin(world, {"tire": tire}, rng)

    def part(self, goal: str) -> str:
        return "tire"

    def stages(self, world: World, goal: str) -> list[Stage]:
        return [
            Stage("raised", lambda: _tilt(world) > 0.5),
            Stage("on its edge", lambda: _tilt(world) > np.pi / 2),
            Stage("turned over", lambda: _is_over(world)),
        ]

    def wordings(self, goal: str, reached: int, unseen: bool) -> list[str]:
        return scenery.phrases(_UNSEEN_SENTENCES if unseen else _SENTENCES, ("tire", "wheel", "black ring"))

    def expert(self, script: Script, goal: str) -> Moves:
        world = script.world
        while _tilt(world) < np.pi / 2:
            yield from script.grasp("tire", 0.5, right_hand=lambda: _rim(world, -1))
            yield from script.move(6, right_gripper=_HOOKED)
            yield from script.follow(54, right_hand=functools.partial(_swing, _rim(world, 1)))
            yield from script.release("right_hand")
            yield from script.move(24, right_hand=[0.36, -0.25, 1.15])
        yield from script.unless(lambda: _is_over(world), script.move(45))

    def disturbances(self, world: World, goal: str, rng: np.random.Generator) -> dict[str, Disturbance]:
        def slide() -> Float[np.ndarray, " 2"]:
            return disturbances.slide_within(world.position("tire"), _AREA, rng)

        return {"knock": disturbances.knock(world, ["tire"], lambda: _rim(world, -1), slide, rng)}


def _rim(world: World, side: int) -> Float[np.ndarray, " 3"]:
    return world.position("tire") + np.array([0, side * _RADIUS, -0.018])


def _swing(pivot: Float[np.ndarray, " 3"], phase: float) -> Float[np.ndarray, " 3"]:
    """Returns the hand's position at a phase of the flip, as the tire rolls on its far edge and in the fingers."""
    angle = phase * _TIPPED
    rim = [0, _TUBE * angle - 2 * _RADIUS * np.cos(angle), 1.9 * _RADIUS * np.sin(angle)]
    return pivot + rim


def _tilt(world: World) -> float:
    return float(np.arccos(np.clip(world.data.body("tire").xmat[8], -1, 1)))


def _is_over(world: World) -> bool:
    return _tilt(world) > np.pi - 0.1 and world.position("tire")[2] > _BENCH and scenery.is_at_rest(world, "tire")
