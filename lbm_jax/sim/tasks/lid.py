"""A cube lies in a closed box. The right hand swings the lid open by its handle, and puts the cube on the mat."""

import itertools

import mujoco
import numpy as np
from jaxtyping import Float
from scipy.spatial.transform import Rotation

from lbm_jax.sim.disturbances import Disturbance
from lbm_jax.sim.robots.parts import BOX, CAPSULE, TABLE_HEIGHT, X
from lbm_jax.sim.script import Moves, Script, pose
from lbm_jax.sim.tasks import cubes, scenery
from lbm_jax.sim.tasks.task import Stage, Task
from lbm_jax.sim.world import World

_CUBE = ("red",)
_MAT = 0.36, -0.34
_BOX = np.array([0.46, -0.1])
_HALF_BOX = np.array([0.085, 0.13])
_WALL = 0.055
_SPREAD = 0.025  # Of the box's place.
_HANDLE = np.array([-0.135, -0.22, 0.005])  # From the hinge, which runs along the box's left edge.
# Radians. Past the vertical, its weight holds it open.
_OPEN = 1.65
_WIDEST = 1.85
_SENTENCES = (
    "open the {} and put the {} on the mat",
    "lift the lid of the {} and take the {} out",
    "Get what is in the {}: the {} goes on the mat.",
    "please open the {}, then move the {} to the pad",
)
_UNSEEN_SENTENCES = "unpack the {} and leave the {} on the mat", "Raise the cover of the {} and fetch the {}."


class Lid(Task):
    """Opens a box, and moves the cube inside it to the mat."""

    name = "lid"
    time_limit = 20.0

    def add_scene(self, spec: mujoco.MjSpec) -> None:
        scenery.add_table(spec)
        scenery.add_mat(spec, _MAT)
        cubes.add(spec, _CUBE)
        box = scenery.add_free_body(spec, "box")
        for sign, axis in itertools.product((-1, 1), np.eye(2)):
            wall = {"pos": [*sign * axis * _HALF_BOX, _WALL / 2], "size": [*(1 - axis) * _HALF_BOX + 0.004, _WALL / 2]}
            box.add_geom(type=BOX, mass=2, rgba=[0.2, 0.35, 0.6, 1], **wall)
        lid = box.add_body(name="lid", pos=[0, _HALF_BOX[1], _WALL + 0.005])
        lid.add_joint(name="lid", axis=[-1, 0, 0], range=[0, _WIDEST], damping=0.02, armature=0.002)
        lid.add_geom(type=BOX, pos=[0, -_HALF_BOX[1], 0], size=[*_HALF_BOX, 0.004], mass=0.2, rgba=[0.3, 0.5, 0.8, 1])
        handle = {"fromto": [-0.03, 0, 0, 0.05, 0, 0], "rgba": [0.95, 0.8, 0.1, 1]}
        roller = lid.add_body(name="handle", pos=_HANDLE)
        roller.add_joint(axis=X, damping=0.002, armature=1e-4)
        roller.add_geom(type=CAPSULE, size=[0.02, 0, 0], mass=0.03, **handle, **scenery.GRASPABLE)

    def reset(self, world: World, rng: np.random.Generator) -> Float[np.ndarray, " action"]:
        centre = _BOX + rng.uniform(-_SPREAD, _SPREAD, 2)
        joints = cubes.scatter(rng, _inside(centre), colours=_CUBE) | {"box": scenery.upright(centre, TABLE_HEIGHT, 0)}
        return scenery.begin(world, joints, rng)

    def part(self, goal: str) -> str:
        return _CUBE[0]

    def stages(self, world: World, goal: str) -> list[Stage]:
        was_out = False  # Shoving the closed box can also bring the cube to the mat.

        def is_out() -> bool:
            nonlocal was_out
            is_high = world.position(_CUBE[0])[2] > TABLE_HEIGHT + _WALL + cubes.HALF_CUBE
            was_out = was_out or (is_high and cubes.is_held(world, _CUBE[0]))
            return was_out

        return [
            Stage("opened", lambda: _angle(world) > _OPEN),
            Stage("taken out", is_out),
            Stage("placed", lambda: was_out and cubes.lies_alone_on(world, _CUBE[0], _MAT, colours=_CUBE)),
        ]

    def wordings(self, goal: str, reached: int, unseen: bool) -> list[str]:
        sentences = _UNSEEN_SENTENCES if unseen else _SENTENCES
        return scenery.phrases(sentences, ("box", "case"), cubes.names(_CUBE[0], unseen))

    def expert(self, script: Script, goal: str) -> Moves:
        world = script.world
        while not cubes.lies_alone_on(world, _CUBE[0], _MAT, colours=_CUBE):
            if _angle(world) < _OPEN:
                yield from _open(script)
            elif (yield from script.unless(lambda: _angle(world) < _OPEN, cubes.pick(script, _CUBE[0], 0.13))):
                yield from cubes.place(script, _MAT, 0.11)

    def disturbances(self, world: World, goal: str, rng: np.random.Generator) -> dict[str, Disturbance]:
        def shut(delay: float) -> Disturbance:
            """Swings the lid shut `delay` seconds after it was let go."""
            waited = 0
            while waited < delay * world.embodiment.rate_hz:
                waited = waited + 1 if _angle(world) > _OPEN and not world.touching("handle") else 0
                yield False
            world.data.joint("lid").qvel = -6
            yield True

        def knock() -> Disturbance:
            yield from cubes.knock(world, _CUBE[0], rng, _inside(world.position("box")[:2]), _CUBE)

        return {"lid": shut(rng.uniform(0.4, 0.7)), "knock": knock()}


def _inside(centre: Float[np.ndarray, " 2"]) -> cubes.Area:
    x, y = centre
    return (x - 0.035, y - 0.05), (x + 0.02, y + 0.03)


def _angle(world: World) -> float:
    return float(world.data.joint("lid").qpos[0])


def _open(script: Script) -> Moves:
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
    yield from script.move(
        21, right_hand=pose(hinge + _HANDLE + np.array([0, -0.03, 0.2]), pitch=-0.3)
    )  # Out of the lid's way.
