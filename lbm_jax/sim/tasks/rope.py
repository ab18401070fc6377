"""A rope is tied down at one end. Atlas takes the other, and lays it around a peg and onto a mat."""

import mujoco
import numpy as np
from jaxtyping import Float

from lbm_jax.sim import disturbances
from lbm_jax.sim.disturbances import Disturbance
from lbm_jax.sim.robots.parts import BOX, CAPSULE, DARK, SPHERE, TABLE_HEIGHT
from lbm_jax.sim.script import Moves, Script, pose
from lbm_jax.sim.tasks import cubes, scenery
from lbm_jax.sim.tasks.task import Stage, Task
from lbm_jax.sim.world import World

_LINKS = 14
_LINK = 0.048
_THICKNESS = 0.012
_END = f"rope_{_LINKS - 1}"
_KNOT = 0.5, 0.16
_PEG_AREA = (0.38, -0.14), (0.41, -0.08)
# From the peg.
_MAT = np.array([-0.09, 0.11])
_HALF_MAT = 0.05
_PAST, _AROUND = np.radians([220, 275])  # Of winding. It begins with about 140 degrees.
_LOOKING_RIGHT = -0.45  # The neck's yaw. At 0, the rope's end lies outside the cameras' view.
_CLEAR_OF_THE_VIEW = 0.42, -0.52, TABLE_HEIGHT + 0.15
_DEEPER = pose([0, 0, 0.012]) - pose([0, 0, 0])  # The fingertips then touch the table. Any higher, the rope slips out.
_SENTENCES = (
    "lay the {} around the {}",
    "wrap the {} around the {}",
    "Loop the {} round the {}.",
    "please take the end of the {} behind the {} and back",
)
_UNSEEN_SENTENCES = "hook the {} about the {}", "Route the {} so that it goes around the {}."


class Rope(Task):
    """Lays a rope around a peg."""

    name = "rope"
    robots = ("atlas",)
    time_limit = 14.0

    def add_scene(self, spec: mujoco.MjSpec) -> None:
        scenery.add_table(spec)
        peg = spec.worldbody.add_body(name="peg", pos=[0, 0, TABLE_HEIGHT], mocap=True)
        smooth = {"friction": [0.2, 0.005, 0.0001], "priority": 2, "rgba": cubes.COLOURS["blue"]}
        peg.add_geom(type=CAPSULE, fromto=[0, 0, 0, 0, 0, 0.05], size=[0.022, 0, 0], **smooth)
        mat = {"pos": [*_MAT, 0], "size": [_HALF_MAT, _HALF_MAT, 0.001], "rgba": DARK}
        peg.add_geom(type=BOX, contype=0, conaffinity=0, **mat)
        body = spec.worldbody
        place = [*_KNOT, TABLE_HEIGHT + _THICKNESS]
        body.add_geom(type=SPHERE, pos=place, size=[0.022, 0, 0], rgba=DARK, contype=0, conaffinity=0)
        for name in (f"rope_{number}" for number in range(_LINKS)):
            body = body.add_body(name=name, pos=place)
            place = [0, -_LINK, 0]
            body.add_joint(name=name, type=mujoco.mjtJoint.mjJNT_BALL, damping=0.004, armature=2e-5)
            colour = cubes.COLOURS["red"] if name == _END else (0.95, 0.85, 0.3, 1)
            link = {"fromto": [0, 0, 0, *place], "size": [_THICKNESS, 0, 0], "mass": 0.015, "rgba": colour}
            body.add_geom(name=name, type=CAPSULE, contype=0, **link, **scenery.GRASPABLE)  # It does not touch itself.
        body.add_geom(type=SPHERE, pos=[0, -_LINK - 0.012, 0], size=[0.02, 0, 0], mass=0.005, rgba=colour, contype=0)

    def reset(self, world: World, rng: np.random.Generator) -> Float[np.ndarray, " action"]:
        waves = np.sin(np.linspace(0, rng.uniform(5, 9), _LINKS) + rng.uniform(0, 2 * np.pi))
        bends = np.diff(rng.uniform(0.1, 0.35) * waves + rng.uniform(-0.1, 0.02), prepend=0)
        joints = {f"rope_{number}": scenery.upright([0, 0], 0, bend)[3:] for number, bend in enumerate(bends)}
        world.model.body("peg").pos[:2] = rng.uniform(*_PEG_AREA)
        return scenery.begin(world, joints, rng)

    def part(self, goal: str) -> str:
        return _END

    def stages(self, world: World, goal: str) -> list[Stage]:
        return [
            Stage("grasped", lambda: bool(world.touching(_END) & scenery.HANDS), 0.2),
            Stage("past the peg", lambda: _winding(world) > _PAST),
            Stage("laid", lambda: _is_laid(world), 0.2),
        ]

    def wordings(self, goal: str, reached: int, unseen: bool) -> list[str]:
        return scenery.phrases(_UNSEEN_SENTENCES if unseen else _SENTENCES, ("rope", "cord"), ("peg", "blue post"))

    def expert(self, script: Script, goal: str) -> Moves:
        world = script.world
        while not _is_laid(world):
            yield from script.move(21, neck_yaw=[_LOOKING_RIGHT], right_hand=_CLEAR_OF_THE_VIEW)
            yield from script.grasp(_END, 1.25, right_hand=lambda: _end(world) - _DEEPER)
            x, y, _ = world.position("peg")
            for steps, place, yaw in ((27, (x - 0.11, y - 0.13), 0.5), (36, (x - 0.1, y + 0.12), 0)):
                yield from script.move(steps, right_hand=pose([*place, TABLE_HEIGHT + 0.04], yaw=yaw), neck_yaw=[0])
            yield from script.lift(6, -0.015, "right_hand")
            yield from script.release("right_hand")
            yield from script.move(6)

    def disturbances(self, world: World, goal: str, rng: np.random.Generator) -> dict[str, Disturbance]:
        slide = np.array([-rng.uniform(0.08, 0.12), 0.02])
        return {"knock": disturbances.knock(world, [_END], lambda: _end(world)[:3], lambda: slide, rng)}


def _end(world: World) -> Float[np.ndarray, " 9"]:
    """Returns the hand's pose with its fingers on both sides of the last link."""
    along = world.data.geom(_END).xpos - world.position(_END)
    yaw = (np.arctan2(along[1], along[0]) + np.pi / 4) % np.pi - np.pi / 4
    return pose(world.data.geom(_END).xpos + np.array([0, 0, 0.006]), yaw=yaw)


def _points(world: World) -> Float[np.ndarray, "links 3"]:
    last = world.model.body(_END).id
    return world.data.xipos[last + 1 - _LINKS : last + 1]


def _winding(world: World) -> float:
    """Returns the rope's clockwise angle about the peg in radians, from the knot to the end."""
    x, y, _ = (_points(world) - world.position("peg")).T
    angles = np.unwrap(np.arctan2(y, x))
    return float(angles[0] - angles[-1])


def _is_laid(world: World) -> bool:
    is_down = (abs(_points(world)[:, 2] - TABLE_HEIGHT) < 2 * _THICKNESS).all()
    is_there = (abs((_points(world)[-1] - world.position("peg"))[:2] - _MAT) < _HALF_MAT).all()
    return bool(is_down and is_there) and _winding(world) > _AROUND and world.touching(_END) <= {"world", "peg"}
