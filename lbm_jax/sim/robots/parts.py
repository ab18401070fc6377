"""What a stand-in robot is, and the pieces that all of them are built from. x is forward, y left and z up."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence

import mujoco
import numpy as np

Vector = Sequence[float]

X = (1, 0, 0)
Y = (0, 1, 0)
Z = (0, 0, 1)
SIDES = {"right": -1, "left": 1}
LIGHT = (0.78, 0.79, 0.82, 1)
DARK = (0.2, 0.21, 0.23, 1)
BOX = mujoco.mjtGeom.mjGEOM_BOX
CAPSULE = mujoco.mjtGeom.mjGEOM_CAPSULE
SPHERE = mujoco.mjtGeom.mjGEOM_SPHERE

# Every stand-in works at a table of this height, and starts with its hands pointing down at these places.
TABLE_HEIGHT = 0.92
HAND_HOMES = {"right_hand": (0.33, -0.32, 1.07), "left_hand": (0.3, 0.36, 1.07)}

DAMPING_PER_GAIN = 0.04


@dataclasses.dataclass(frozen=True)
class StandIn:
    """Describes the body behind an embodiment.

    A pose field is the site of the same name, and a wrench field the sensors of that name. `joints` lists the joints
    behind every other field; a field of one value over several joints is their sum, as a gripper's width is.
    """

    embodiment: str
    build: Callable[[mujoco.MjSpec], None]
    cameras: tuple[str, ...]
    joints: Mapping[str, Sequence[str]]
    posture: Mapping[str, float]  # The joint angles that inverse kinematics prefers, where they are not zero.
    legs: Sequence[str] = ()  # The joints that carry a free-standing robot.


def add_joint(
    spec: mujoco.MjSpec,
    body: mujoco.MjsBody,
    name: str,
    axis: Vector,
    limits: Vector,
    gain: float,
    *,
    armature: float = 0.1,
    slides: bool = False,
) -> None:
    """Adds a joint with a position servo of the same name."""
    kind = mujoco.mjtJoint.mjJNT_SLIDE if slides else mujoco.mjtJoint.mjJNT_HINGE
    body.add_joint(name=name, type=kind, axis=axis, range=limits, armature=armature)
    servo = spec.add_actuator(name=name, target=name, trntype=mujoco.mjtTrn.mjTRN_JOINT)
    servo.set_to_position(kp=gain, kv=DAMPING_PER_GAIN * gain)


def add_shape(body: mujoco.MjsBody, kind: mujoco.mjtGeom, size: Vector, mass: float, **options: object) -> None:
    """Adds a geom to the robot. Such geoms collide with the scene, and never with each other."""
    padded = [*size, 0, 0][:3]
    body.add_geom(type=kind, size=padded, mass=mass, contype=1, conaffinity=0, **({"rgba": LIGHT} | options))


def add_limb(body: mujoco.MjsBody, end: Vector, radius: float, mass: float) -> None:
    """Adds a capsule from the body's origin to `end`."""
    add_shape(body, CAPSULE, [radius], mass, fromto=[0, 0, 0, *end])


def add_wrench_sensor(spec: mujoco.MjSpec, body: mujoco.MjsBody, name: str) -> None:
    """Adds a site `name`, with the sensors `<name>_force` and `<name>_torque`."""
    body.add_site(name=name)
    for suffix, kind in (("force", mujoco.mjtSensor.mjSENS_FORCE), ("torque", mujoco.mjtSensor.mjSENS_TORQUE)):
        spec.add_sensor(name=f"{name}_{suffix}", type=kind, objtype=mujoco.mjtObj.mjOBJ_SITE, objname=name)


def add_camera(body: mujoco.MjsBody, name: str, position: Vector, target: Vector, fovy: float, up: Vector = Z) -> None:
    """Adds a camera at `position` that looks at `target`. `fovy` is its vertical field of view in degrees."""
    forward = np.subtract(target, position)
    right = np.cross(forward, up)
    body.add_camera(name=name, pos=position, xyaxes=[*right, *np.cross(right, forward)], fovy=fovy)
