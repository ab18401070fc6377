"""The pieces that the built-in tasks share."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import mujoco
import numpy as np
from jaxtyping import Float

from lbm_jax.sim.robots.parts import BOX, TABLE_HEIGHT
from lbm_jax.sim.script import Target
from lbm_jax.sim.world import World

HANDS = {"right_hand", "left_hand"}
WOOD = 0.62, 0.58, 0.52, 1
# MuJoCo's default contact is so soft on a light body that fingers sink 5 mm into it.
GRASPABLE: dict[str, Any] = {
    "solimp": [0.99, 0.999, 0.001, 0.5, 2],
    "solref": [0.015, 1],
    "priority": 1,
    "friction": [1.2, 0.005, 0.0001],
}
HALF_MAT = 0.07
STRAIGHT_AHEAD = 0.26  # The neck's yaw at which the cameras look at the middle, and not at the right hand's place.

_START_SPREAD = np.array([0.04, 0.04, 0.02])


def add_table(spec: mujoco.MjSpec, height: float = TABLE_HEIGHT, half_width: float = 0.6, **top: Any) -> None:
    """Adds a table in front of the robot. `top` has further options for the top's geom."""
    spec.worldbody.add_geom(type=BOX, pos=[0.52, 0, height - 0.03], size=[0.32, half_width, 0.03], rgba=WOOD, **top)
    spec.worldbody.add_geom(type=BOX, pos=[0.6, 0, height / 2 - 0.03], size=[0.05, half_width / 2, height / 2 - 0.03])


def add_mat(spec: mujoco.MjSpec, centre: Target, half: float = HALF_MAT) -> None:
    """Adds a square mat of half-width `half` on the table. It collides with nothing."""
    mat = {"pos": [*centre, TABLE_HEIGHT], "size": [half, half, 0.001], "rgba": [0.35, 0.34, 0.33, 1]}
    spec.worldbody.add_geom(type=BOX, contype=0, conaffinity=0, **mat)


def add_free_body(spec: mujoco.MjSpec, name: str) -> mujoco.MjsBody:
    """Adds a body with a free joint of the same name, and returns it."""
    body = spec.worldbody.add_body(name=name)
    body.add_freejoint(name=name)
    return body


def upright(place: Target, height: float, yaw: float) -> Float[np.ndarray, " 7"]:
    """Returns a free joint's position, xyz and wxyz, for an upright body turned by `yaw`."""
    return np.array([*place, height, np.cos(yaw / 2), 0, 0, np.sin(yaw / 2)])


def begin(
    world: World, joints: Mapping[Any, Any], rng: np.random.Generator, neck_yaw: float = 0
) -> Float[np.ndarray, " action"]:
    """Resets the world with the right hand a little off its home, and returns the starting action."""
    start = world.home_action
    columns = world.embodiment.action_columns
    start[columns["right_hand"]][:3] += rng.uniform(-_START_SPREAD, _START_SPREAD)
    if neck_yaw:
        start[columns["neck_yaw"]] = neck_yaw
    world.reset(start, joints)
    return start


def is_at_rest(world: World, body: str) -> bool:
    """Tells whether a free body is still, with nothing but the scenery touching it."""
    return world.touching(body) <= {"world"} and bool(np.linalg.norm(world.data.joint(body).qvel[:3]) < 0.02)


def phrases(sentences: Sequence[str], *words: Sequence[str]) -> list[str]:
    """Returns every way to fill in each sentence."""
    return [sentence.format(*chosen) for sentence, *chosen in itertools.product(sentences, *words)]
