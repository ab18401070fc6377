"""From commanded poses to joint targets: footwork and balance where there are legs, then inverse kinematics."""

from collections.abc import Mapping

import mink
import mujoco
import numpy as np
from jaxtyping import Float

from lbm_jax.robot import geometry
from lbm_jax.robot.embodiment import Embodiment
from lbm_jax.sim.balance import FEET, PREVIEW_STEPS, Balance, Footwork
from lbm_jax.sim.robots.parts import HAND_HOMES, StandIn

# Position and orientation costs by body part. The torso's x and y are left to the centre of mass.
_POSE_COSTS: dict[str, tuple[float | tuple[float, ...], float]] = {
    "hand": (5.0, 2.0),
    "foot": (100.0, 100.0),
    "torso": ((0.1, 0.1, 5.0), 5.0),
}
_BALANCE_COST = (50.0, 50.0, 0.0)
_POSTURE_COST = 0.1
_POSTURE_GAIN = 0.2
_SETTLING_STEPS = 60
_FREE_BOW = 0.1  # Radians.


def site_pose(data: mujoco.MjData, name: str) -> Float[np.ndarray, " 9"]:
    """Returns a site's position, followed by the first two rows of its rotation matrix."""
    site = data.site(name)
    return np.concatenate([site.xpos, site.xmat[:6]])


class WholeBodyController:
    """Turns a stand-in's actions into targets for its joint servos."""

    def __init__(self, model: mujoco.MjModel, robot: StandIn, embodiment: Embodiment) -> None:
        """Sets up inverse kinematics, and finds the home posture. `model` is the robot without its scene."""
        self._robot = robot
        self._columns = embodiment.action_columns
        self._seconds = 1 / embodiment.rate_hz
        self.preview_steps = PREVIEW_STEPS if robot.legs else 1
        self._address = {model.joint(i).name: model.jnt_qposadr[i] for i in range(model.njnt)}
        self._servos = model.jnt_qposadr[model.actuator_trnid[:, 0]]
        self._limits = model.jnt_range[model.actuator_trnid[:, 0]].T

        posture = model.qpos0.copy()
        for joint, angle in robot.posture.items():
            posture[self._address[joint]] = angle
        self._plan = mink.Configuration(model, posture)
        self._poses = {
            field.name: mink.FrameTask(field.name, "site", *_POSE_COSTS[field.name.split("_")[-1]], lm_damping=0.1)
            for field in embodiment.action
            if field.kind == "pose"
        }
        relax = mink.PostureTask(model, _POSTURE_COST, gain=_POSTURE_GAIN)
        relax.set_target(posture)
        self._centre = mink.ComTask(_BALANCE_COST) if robot.legs else None
        self._tasks = [*self._poses.values(), relax, *([self._centre] if self._centre else [])]
        self._joint_limits = [mink.ConfigurationLimit(model)]

        home = {name: site_pose(self._plan.data, name) for name in self._poses}
        home |= {name: np.array([*position, 1, 0, 0, 0, 1, 0]) for name, position in HAND_HOMES.items() if name in home}
        self._stand(home, _SETTLING_STEPS)
        self._home = self._plan.q
        self.home_action = np.concatenate(
            [
                home[field.name] if field.name in home else self._read(field.name, field.size)
                for field in embodiment.action
            ]
        )

    def reset(self, action: Float[np.ndarray, " action"]) -> Float[np.ndarray, " qpos"]:
        """Starts afresh at `action`, which is near `home_action`, and returns the robot's joint positions there."""
        self._plan.update(self._home)
        self._stand(poses := self._commanded(action), 4)
        if self._centre:
            feet = np.array([poses[name] for name in FEET], np.float64)
            self._footwork = Footwork(feet)
            self._balance = Balance(self._plan.model, feet[:, :2].mean(axis=0), self._seconds)
        return self._plan.q

    def joint_targets(
        self, preview: Float[np.ndarray, "preview_steps action"], data: mujoco.MjData
    ) -> Float[np.ndarray, " servos"]:
        """Returns the servos' targets for the first action of `preview`."""
        action = preview[0]
        poses = self._commanded(preview[0])
        if self._centre:
            commanded = np.stack([preview[:, self._columns[name]] for name in FEET], axis=1)
            footsteps = self._footwork.advance(commanded, np.array([site_pose(data, name) for name in FEET]))
            self._centre.set_target(np.append(self._balance.advance(footsteps, data), 0))
            poses |= dict(zip(FEET, footsteps.poses, strict=True))
        self._settle(poses, 1)
        positions = self._plan.q
        if self._centre:  # No action moves this joint, and a bow would point the cameras at the feet.
            bow = -np.arcsin(self._plan.data.site("torso").xmat[6])
            positions[self._address["neck_pitch"]] -= max(0, bow - _FREE_BOW)
        for name in self._columns.keys() - self._poses.keys():
            joints = self._robot.joints[name]
            values = action[self._columns[name]]
            positions[[self._address[joint] for joint in joints]] = values * len(values) / len(joints)
        return np.clip(positions[self._servos], *self._limits)

    def _read(self, name: str, size: int) -> Float[np.ndarray, " size"]:
        return self._home[[self._address[joint] for joint in self._robot.joints[name]]].reshape(size, -1).sum(axis=1)

    def _commanded(self, action: Float[np.ndarray, " action"]) -> dict[str, Float[np.ndarray, " 9"]]:
        return {name: action[self._columns[name]] for name in self._poses}

    def _stand(self, poses: Mapping[str, Float[np.ndarray, " 9"]], steps: int) -> None:
        if self._centre:
            self._centre.set_target(np.mean([poses[name][:3] for name in FEET], axis=0))
        self._settle(poses, steps)

    def _settle(self, poses: Mapping[str, Float[np.ndarray, " 9"]], steps: int) -> None:
        stacked = np.array(list(poses.values()), np.float64)
        for name, position, matrix in zip(
            poses, stacked[:, :3], geometry.to_matrix(stacked[:, 3:], "rows"), strict=True
        ):
            quaternion = np.empty(4)
            mujoco.mju_mat2Quat(quaternion, matrix.ravel())
            self._poses[name].set_target(mink.SE3(np.concatenate([quaternion, position])))
        for _ in range(steps):
            velocity = mink.solve_ik(self._plan, self._tasks, self._seconds, "daqp", 1e-4, limits=self._joint_limits)
            self._plan.integrate_inplace(velocity, self._seconds)
