"""One stand-in robot in one scene: its physics, and the senses that a real robot would have."""

import math
from collections.abc import Callable

import mujoco
import numpy as np
from jaxtyping import Float, UInt8

from lbm_jax.robot.embodiment import Field, load_embodiment
from lbm_jax.sim.cameras import RayCamera
from lbm_jax.sim.controller import WholeBodyController, site_pose
from lbm_jax.sim.robots.parts import StandIn, add_camera

IMAGE_SIZE = 64
SPECTATOR = "spectator"

_PHYSICS_HZ = 150  # At least.
_FALLEN_DROP = 0.4  # Metres that the pelvis has sunk.


class World:
    def __init__(self, robot: StandIn, add_scene: Callable[[mujoco.MjSpec], None]) -> None:
        self.robot, self.embodiment = robot, load_embodiment(robot.embodiment)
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
        spec.worldbody.add_geom(
            name="floor", type=mujoco.mjtGeom.mjGEOM_PLANE, size=[0, 0, 1], rgba=[0.33, 0.35, 0.38, 1]
        )
        add_camera(spec.worldbody, SPECTATOR, (1.75, -1.2, 1.85), (0.2, -0.05, 0.85), 48)
        add_scene(spec)
        self.model = spec.compile()
        self.data = mujoco.MjData(self.model)

        self._cameras = {name: RayCamera(self.model, name, IMAGE_SIZE, IMAGE_SIZE) for name in robot.cameras}
        self._addresses = {
            field: np.array([self.model.joint(joint).qposadr[0] for joint in joints])
            for field, joints in robot.joints.items()
        }
        servos = (self.model.joint(joint) for joint in self.model.actuator_trnid[:, 0])
        self._compensated = np.array([joint.dofadr[0] for joint in servos if joint.name not in robot.legs])

    @property
    def home_action(self) -> Float[np.ndarray, " action"]:
        return self._controller.home_action.copy()

    @property
    def has_fallen(self) -> bool:
        return bool(self.robot.legs) and bool(self.data.qpos[2] < self.model.qpos0[2] - _FALLEN_DROP)

    def reset(self, action: Float[np.ndarray, " action"], objects: dict[str, Float[np.ndarray, " 7"]]) -> None:
        """Puts the robot at rest at `action`, and each free object at its position and wxyz quaternion."""
        mujoco.mj_resetData(self.model, self.data)
        positions = self._controller.reset(action)
        self.data.qpos[: len(positions)] = positions
        for name, pose in objects.items():
            self.data.joint(name).qpos = pose
        self.data.ctrl = self._controller.joint_targets(action)
        mujoco.mj_forward(self.model, self.data)
        for _ in range(2):  # Contacts take up their loads.
            self.step(action)

    def step(self, action: Float[np.ndarray, " action"]) -> None:
        previous, target = self.data.ctrl.copy(), self._controller.joint_targets(action)
        # Joint torques that cancel gravity above the legs. Nothing outside the robot holds it up.
        self.data.qfrc_applied[self._compensated] = self.data.qfrc_bias[self._compensated]
        for substep in range(1, self._substeps + 1):
            self.data.ctrl = previous + (target - previous) * (substep / self._substeps)
            mujoco.mj_step(self.model, self.data)
        # mj_step leaves the poses of bodies and cameras one substep behind the joints.
        mujoco.mj_kinematics(self.model, self.data)
        mujoco.mj_camlight(self.model, self.data)

    def state(self) -> dict[str, Float[np.ndarray, " size"]]:
        return {field.name: self._sense(field).astype(np.float32) for field in self.embodiment.state}

    def images(self) -> dict[str, UInt8[np.ndarray, "height width 3"]]:
        return {name: camera.render(self.data) for name, camera in self._cameras.items()}

    def _sense(self, field: Field) -> Float[np.ndarray, " size"]:
        if field.kind == "pose":
            return site_pose(self.data, field.name)
        if field.kind == "wrench":
            return np.concatenate([self.data.sensor(f"{field.name}_{part}").data for part in ("force", "torque")])
        return self.data.qpos[self._addresses[field.name]].reshape(field.size, -1).sum(axis=1)
