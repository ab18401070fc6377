"""One stand-in robot in one scene: its physics, and the senses that a real robot would have."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import mujoco
import numpy as np
from jaxtyping import Float, UInt8

from lbm_jax.robot.embodiment import Field, load_embodiment
from lbm_jax.sim.balance import FEET
from lbm_jax.sim.cameras import RayCamera
from lbm_jax.sim.controller import WholeBodyController, site_pose
from lbm_jax.sim.robots.parts import StandIn, add_camera

IMAGE_SIZE = 64
SPECTATOR = "spectator"

_PHYSICS_HZ = 150  # At least.
# Metres: of the pelvis, and from the feet to the centre of mass.
_FALLEN_HEIGHT = 0.35
_FALLEN_LEAN = 0.35


def fill_preview(chunk: Float[np.ndarray, "*given action"], steps: int) -> Float[np.ndarray, "steps action"]:
    """Returns the first `steps` actions of a chunk, repeating the last action if it is too short."""
    chunk = np.atleast_2d(chunk)
    return chunk[np.minimum(np.arange(steps), len(chunk) - 1)]


class World:
    """Simulates a robot in a scene. Tasks may read all of it, and a policy gets only `state` and `images`."""

    def __init__(self, robot: StandIn, add_scene: Callable[[mujoco.MjSpec], None]) -> None:
        self.robot = robot
        self.embodiment = load_embodiment(robot.embodiment)
        self._substeps = math.ceil(_PHYSICS_HZ / self.embodiment.rate_hz)
        spec = mujoco.MjSpec()
        spec.compiler.degree = False
        spec.option.timestep = 1 / (self.embodiment.rate_hz * self._substeps)
        spec.option.integrator = mujoco.mjtIntegrator.mjINT_IMPLICITFAST
        # Together these keep a grasped object from creeping out of the fingers.
        spec.option.cone = mujoco.mjtCone.mjCONE_ELLIPTIC
        spec.option.impratio = 10
        robot.build(spec)  # First, so that the robot's joints have the same addresses with and without the scene.
        self._controller = WholeBodyController(spec.compile(), robot, self.embodiment)
        self.preview_steps = self._controller.preview_steps
        spec.worldbody.add_geom(
            name="floor", type=mujoco.mjtGeom.mjGEOM_PLANE, size=[0, 0, 1], rgba=[0.33, 0.35, 0.38, 1]
        )
        add_scene(spec)
        if not spec.camera(SPECTATOR):
            add_camera(spec.worldbody, SPECTATOR, (1.75, -1.2, 1.85), (0.2, -0.05, 0.85), 48)
        self.model = spec.compile()
        self.data = mujoco.MjData(self.model)

        self._cameras = {name: RayCamera(self.model, name, IMAGE_SIZE, IMAGE_SIZE) for name in robot.cameras}
        # A contact names a geom or a flex, and the other as -1.
        self._geom_owners = np.array([*map(self._owner, self.model.geom_bodyid), ""], object)
        flexes = (mujoco.mj_id2name(self.model, mujoco.mjtObj.mjOBJ_FLEX, each) for each in range(self.model.nflex))
        self._flex_owners = np.array([*flexes, ""], object)
        self._addresses = {
            field: np.array([self.model.joint(joint).qposadr[0] for joint in joints])
            for field, joints in robot.joints.items()
        }
        servos = (self.model.joint(joint) for joint in self.model.actuator_trnid[:, 0])
        self._compensated = np.array([joint.dofadr[0] for joint in servos if joint.name not in robot.legs])

    @property
    def home_action(self) -> Float[np.ndarray, " action"]:
        """Returns the action at which the robot stands in its home posture."""
        return self._controller.home_action.copy()

    @property
    def has_fallen(self) -> bool:
        """Tells whether a robot with legs has fallen. Toppling onto a table counts."""
        if not self.robot.legs:
            return False
        right, left = (self.data.site(name).xpos for name in FEET)
        lean = (self.data.body("pelvis").subtree_com - (right + left) / 2)[:2]
        return bool(self.data.qpos[2] < _FALLEN_HEIGHT or np.linalg.norm(lean) > _FALLEN_LEAN)

    def position(self, body: str) -> Float[np.ndarray, " 3"]:
        """Returns a body's position in the world frame."""
        return self.data.body(body).xpos.copy()

    def touching(self, body: str) -> set[str]:
        """Returns the names of the bodies in contact with `body`.

        A hand with its fingers is `right_hand` or `left_hand`, and scenery is `world`.
        """
        pairs = self._geom_owners[self.data.contact.geom] + self._flex_owners[self.data.contact.flex]
        return set(pairs[(pairs == body).any(axis=1)].ravel()) - {body}

    def reset(self, action: Float[np.ndarray, " action"], joints: Mapping[Any, Any]) -> None:
        """Puts the robot at rest at `action`, and sets joints by name or id. A free one has xyz and wxyz."""
        mujoco.mj_resetData(self.model, self.data)
        positions = self._controller.reset(action)
        self.data.qpos[: len(positions)] = positions
        for name, pose in joints.items():
            self.data.joint(name).qpos = pose
        self.update_poses()
        self.data.ctrl = self._controller.joint_targets(fill_preview(action, self.preview_steps), self.data)
        mujoco.mj_forward(self.model, self.data)
        for _ in range(2):  # Contacts take up their loads.
            self.step(action)

    def step(self, chunk: Float[np.ndarray, "*steps action"]) -> None:
        """Executes one action, or a chunk's first. A humanoid needs the rest to shift its weight before a step."""
        previous = self.data.ctrl.copy()
        target = self._controller.joint_targets(fill_preview(chunk, self.preview_steps), self.data)
        # Joint torques that cancel gravity above the legs. Nothing outside the robot holds it up.
        self.data.qfrc_applied[self._compensated] = self.data.qfrc_bias[self._compensated]
        for substep in range(1, self._substeps + 1):
            self.data.ctrl = previous + (target - previous) * (substep / self._substeps)
            mujoco.mj_step(self.model, self.data)
        self.update_poses()  # mj_step leaves them one substep behind the joints.

    def update_poses(self) -> None:
        """Recomputes the poses of bodies, cameras and cloth from the joint positions."""
        for update in (mujoco.mj_kinematics, mujoco.mj_comPos, mujoco.mj_camlight, mujoco.mj_flex):
            update(self.model, self.data)

    def state(self) -> dict[str, Float[np.ndarray, " size"]]:
        """Returns the robot's proprioception, by state field."""
        return {field.name: self._sense(field).astype(np.float32) for field in self.embodiment.state}

    def images(self) -> dict[str, UInt8[np.ndarray, "height width 3"]]:
        """Renders each of the robot's cameras."""
        return {name: camera.render(self.data) for name, camera in self._cameras.items()}

    def _owner(self, body: int) -> str:
        above = body
        while above and not self.model.body(above).name.endswith("_palm"):
            above = self.model.body_parentid[above]
        return str(self.model.body(above or body).name.replace("_palm", "_hand"))

    def _sense(self, field: Field) -> Float[np.ndarray, " size"]:
        if field.kind == "pose":
            return site_pose(self.data, field.name)
        if field.kind == "wrench":
            return np.concatenate([self.data.sensor(f"{field.name}_{part}").data for part in ("force", "torque")])
        return self.data.qpos[self._addresses[field.name]].reshape(field.size, -1).sum(axis=1)
