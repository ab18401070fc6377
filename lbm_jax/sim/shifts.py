"""Changes to what the cameras see that no recording holds. They leave the physics alone, so starts stay matched."""

from collections.abc import Collection

import mujoco
import numpy as np
from scipy.spatial.transform import Rotation

from lbm_jax.sim.robots.parts import BOX, CAPSULE, SPHERE
from lbm_jax.sim.world import World

SHIFTS = "colours", "distractors", "camera"

# The largest shift on each channel or axis.
_TINT = 0.25
_CAMERA_METRES = 0.02
_CAMERA_RADIANS = np.radians(3)
_DISTRACTORS = {"ball": (SPHERE, (0.95, 0.85, 0.1)), "brick": (BOX, (0.6, 0.2, 0.8)), "pin": (CAPSULE, (0.1, 0.8, 0.8))}
_HALF_SIZE = 0.02
_CLEARANCE = 0.07
_SPREAD = 0.25
_TRIES = 50


def add_distractors(spec: mujoco.MjSpec) -> None:
    """Adds the distractor bodies, which stay under the floor until `Shifts.apply` places them."""
    for name, (kind, colour) in _DISTRACTORS.items():
        body = spec.worldbody.add_body(name=f"distractor_{name}", pos=[0, 0, -1], mocap=True)
        body.add_geom(type=kind, size=[_HALF_SIZE] * 3, rgba=[*colour, 1], contype=0, conaffinity=0)


class Shifts:
    """Applies the named visual shifts to a world, at random for each episode."""

    def __init__(self, world: World, names: Collection[str]) -> None:
        self._world = world
        self._names = names
        model = world.model
        self._scenery = np.flatnonzero(model.geom_bodyid == 0)
        self._cameras = [model.camera(name).id for name in world.robot.cameras]
        self._colours = model.geom_rgba[self._scenery, :3]
        self._places = model.cam_pos[self._cameras]
        self._turns = Rotation.from_quat(model.cam_quat[self._cameras], scalar_first=True)

    def apply(self, part: str, rng: np.random.Generator) -> None:
        """Draws and applies the shifts, once the scene is laid out. Distractors are placed around the body `part`."""
        model = self._world.model
        (colours, distractors, camera) = rng.spawn(3)
        if "colours" in self._names:
            tints = colours.uniform(-_TINT, _TINT, self._colours.shape)
            model.geom_rgba[self._scenery, :3] = np.clip(self._colours + tints, 0, 1)
        if "camera" in self._names:
            moves, turns = camera.uniform(-1, 1, (2, len(self._cameras), 3))
            model.cam_pos[self._cameras] = self._places + _CAMERA_METRES * moves
            turned = self._turns * Rotation.from_rotvec(_CAMERA_RADIANS * turns)
            model.cam_quat[self._cameras] = turned.as_quat(scalar_first=True)
        for name in _DISTRACTORS if "distractors" in self._names else ():
            self._lay(model.body(f"distractor_{name}").mocapid[0], part, distractors)
            self._world.update_poses()
        self._world.update_poses()

    def _lay(self, mocap: int, part: str, rng: np.random.Generator) -> None:
        """Places a distractor on a free spot of the scenery, at about the part's height."""
        model = self._world.model
        data = self._world.data
        hit = np.zeros(1, np.int32)
        for offset in rng.uniform(-_SPREAD, _SPREAD, (_TRIES, 2)):
            place = self._world.position(part) + np.array([*offset, _SPREAD])
            drop = mujoco.mj_ray(model, data, place, np.array([0, 0, -1.0]), None, True, -1, hit)
            place[2] += _HALF_SIZE - drop
            is_clear = np.linalg.norm(data.xipos - place, axis=1).min() > _CLEARANCE
            if is_clear and hit[0] in self._scenery and drop < 1.5 * _SPREAD:
                data.mocap_pos[mocap] = place
                return
