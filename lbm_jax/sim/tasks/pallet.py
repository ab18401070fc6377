"""A pallet that is so low that Atlas must crouch to reach it."""

import mujoco
import numpy as np
from jaxtyping import Float

from lbm_jax.sim.robots.parts import BOX
from lbm_jax.sim.script import Script, pose
from lbm_jax.sim.tasks import scenery
from lbm_jax.sim.world import World

# How far the torso goes down, in metres, and bows forward, in radians.
_CROUCH = 0.42
_BOW = 0.6
_CROUCHED = 0.7  # The pelvis's height.

Posture = dict[str, Float[np.ndarray, " size"]]  # The targets of the torso and the hands.


def add(spec: mujoco.MjSpec, left: float, height: float) -> None:
    """Adds the pallet, with its middle so many metres to the left of where the robot starts."""
    spec.worldbody.add_geom(type=BOX, pos=[0.56, left, height / 2], size=[0.23, 0.35, height / 2], rgba=scenery.WOOD)


def is_crouched(world: World) -> bool:
    """Tells whether the robot is well on its way down."""
    return bool(world.position("pelvis")[2] < _CROUCHED)


def postures(script: Script) -> tuple[Posture, Posture]:
    """Returns the posture of the robot as it stands now, and its crouch in the same place."""
    standing = {name: pose(script.position(name)) for name in ("torso", "right_hand", "left_hand")}
    crouched = {name: at[:3] + np.array([0.08, 0, -0.55]) for name, at in standing.items()}
    crouched["torso"] = pose(script.position("torso") + np.array([0.05, 0, -_CROUCH]), pitch=_BOW)
    return standing, crouched
