"""A box with a hinged lid: adding it to a scene, opening and shutting it, and making it fall shut."""

import itertools

import mujoco
import numpy as np
from jaxtyping import Float
from scipy.spatial.transform import Rotation

from lbm_jax.sim.disturbances import Disturbance
from lbm_jax.sim.robots.parts import BOX, CAPSULE, TABLE_HEIGHT, X
from lbm_jax.sim.script import Moves, Script, Target, pose
from lbm_jax.sim.tasks import scenery
from lbm_jax.sim.world import World

WALL = 0.055  # Its height.

_SPREAD = 0.025  # Of its place.
_HALF_BOX = np.array([0.085, 0.13])
_HANDLE = np.array([-0.135, -0.22, 0.005])  # From the hinge, which runs along the box's left edge.
# Radians. Past the vertical, the lid's weight holds it open.
_SHUT = 0.05
_OPEN = 1.65
_WIDEST = 1.85


def add(spec: mujoco.MjSpec) -> None:
    """Adds the bodies `box`, `lid` and `handle`. The table is the box's floor."""
    box = scenery.add_free_body(spec, "box")
    for sign, axis in itertools.product((-1, 1), np.eye(2)):
        wall = {"pos": [*sign * axis * _HALF_BOX, WALL / 2], "size": [*(1 - axis) * _HALF_BOX + 0.004, WALL / 2]}
        box.add_geom(type=BOX, mass=2, rgba=[0.2, 0.35, 0.6, 1], **wall)
    lid = box.add_body(name="lid", pos=[0, _HALF_BOX[1], WALL + 0.005])
    lid.add_joint(name="lid", axis=[-1, 0, 0], range=[0, _WIDEST], damping=0.02, armature=0.002)
    lid.add_geom(type=BOX, pos=[0, -_HALF_BOX[1], 0], size=[*_HALF_BOX, 0.004], mass=0.2, rgba=[0.3, 0.5, 0.8, 1])
    handle = {"fromto": [-0.03, 0, 0, 0.05, 0, 0], "rgba": [0.95, 0.8, 0.1, 1]}
    roller = lid.add_body(name="handle", pos=_HANDLE)
    roller.add_joint(axis=X, damping=0.002, armature=1e-4)
    roller.add_geom(type=CAPSULE, size=[0.02, 0, 0], mass=0.03, **handle, **scenery.GRASPABLE)


def random_pose(rng: np.random.Generator, place: Target) -> Float[np.ndarray, " 7"]:
    """Returns a pose for the box's free joint, on the table near `place`."""
    return scenery.upright(np.array(place) + rng.uniform(-_SPREAD, _SPREAD, 2), TABLE_HEIGHT, 0)


def is_open(world: World) -> bool:
    """Tells whether the lid is past the vertical."""
    return _angle(world) > _OPEN


def is_shut(world: World) -> bool:
    """Tells whether the lid lies on the box."""
    return _angle(world) < _SHUT


def holds(world: World, body: str) -> bool:
    """Tells whether a body lies within the walls, and no hand touches it."""
    offset = world.position(body) - world.position("box")
    return bool((abs(offset) < [*_HALF_BOX, WALL]).all()) and not world.touching(body) & scenery.HANDS


def open_lid(script: Script) -> Moves:
    """Swings the lid open by its handle, with the right hand."""
    world = script.world
    yield from script.grasp("handle", right_hand=lambda: pose(world.position("handle")))
    hinge = world.position("lid")
    start = _angle(world)

    def arc(phase: float) -> Float[np.ndarray, " 9"]:
        """Returns the hand's pose. The fingers tilt, since a wrist at shoulder height cannot point them down."""
        turn = Rotation.from_rotvec([-start - phase * (_WIDEST - 0.05 - start), 0, 0])
        return pose(hinge + turn.apply(_HANDLE), roll=0.6 * phase, pitch=-0.4 * phase)

    yield from script.follow(36, right_hand=arc)
    yield from script.grip(7, 0, "right_hand")
    yield from script.move(8, right_hand=script.position("right_hand") + np.array([-0.03, -0.05, 0.06]))
    out_of_the_way = pose(hinge + _HANDLE + np.array([0, -0.03, 0.2]), pitch=-0.3)
    yield from script.move(21, right_hand=out_of_the_way)


def shut_lid(script: Script) -> Moves:
    """Pushes the open lid from behind with the left hand, until it falls."""
    hinge = script.world.position("lid")
    behind = hinge + np.array([-0.03, 0.2, 0.12])
    yield from script.move(21, left_hand=behind)
    yield from script.move(24, left_hand=hinge + np.array([-0.03, 0.03, 0.12]))
    yield from script.move(21, left_hand=behind)


def fall_shut(world: World, rng: np.random.Generator) -> Disturbance:
    """Returns a disturbance that swings the lid shut, about half a second after it was let go."""
    delay = rng.uniform(0.4, 0.7)  # Drawn at once, since the task's other disturbances share `rng`.

    def disturbance() -> Disturbance:
        waited = 0
        while waited < delay * world.embodiment.rate_hz:
            waited = waited + 1 if is_open(world) and not world.touching("handle") else 0
            yield False
        world.data.joint("lid").qvel = -6
        yield True

    return disturbance()


def _angle(world: World) -> float:
    return float(world.data.joint("lid").qpos[0])
