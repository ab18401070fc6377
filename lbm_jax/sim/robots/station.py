"""7-joint arms with parallel grippers at a table: a stand-in for a Ramen station, and one arm to fine-tune for."""

import mujoco

from lbm_jax.sim.robots.parts import (
    BOX,
    DARK,
    SIDES,
    TABLE_HEIGHT,
    StandIn,
    Vector,
    X,
    Y,
    Z,
    add_camera,
    add_joint,
    add_limb,
    add_shape,
    add_wrench_sensor,
)


def _arm_joints(side: str) -> list[str]:
    return [f"{side}_joint_{number}" for number in range(1, 8)]


def _add_arm(spec: mujoco.MjSpec, side: str, place: Vector) -> mujoco.MjsBody:
    names = _arm_joints(side)
    base = spec.worldbody.add_body(name=f"{side}_base", pos=[*place, TABLE_HEIGHT + 0.3])
    add_shape(base, BOX, [0.06, 0.06, (TABLE_HEIGHT + 0.26) / 2], 20, pos=[0, 0, -(TABLE_HEIGHT + 0.34) / 2], rgba=DARK)
    upper = base.add_body(name=f"{side}_upper_arm")
    for name, axis in zip(names[:3], (Z, Y, Z), strict=True):
        add_joint(spec, upper, name, axis, (-2.8, 2.8), 1500)
    add_limb(upper, (0, 0, 0.36), 0.045, 4)
    forearm = upper.add_body(name=f"{side}_forearm", pos=[0, 0, 0.36])
    add_joint(spec, forearm, names[3], Y, (0.1, 2.9), 1000)
    add_limb(forearm, (0, 0, 0.4), 0.035, 3)
    hand = forearm.add_body(name=f"{side}_palm", pos=[0, 0, 0.4], euler=[0, 3.141592653589793, 0])
    for name, axis in zip(names[4:], (Z, Y, Z), strict=True):
        add_joint(spec, hand, name, axis, (-2.8, 2.8), 300, armature=0.02)
    add_wrench_sensor(spec, hand, f"{side}_wrist_wrench")
    add_shape(hand, BOX, [0.022, 0.065, 0.035], 0.8, pos=[0, 0, -0.065])
    hand.add_site(name=f"{side}_hand", pos=[0, 0, -0.16])
    for jaw, sign in (("plus", 1), ("minus", -1)):
        finger = hand.add_body(name=f"{side}_finger_{jaw}", pos=[0, 0, -0.1])
        add_joint(spec, finger, f"{side}_finger_{jaw}", (0, sign, 0), (0, 0.055), 1000, armature=0.3, slides=True)
        pad = {"pos": [0, 0.005 * sign, -0.036], "rgba": DARK}
        add_shape(finger, BOX, [0.018, 0.005, 0.036], 0.05, **pad)
    return hand


def _build_ramen(spec: mujoco.MjSpec) -> None:
    hands = {side: _add_arm(spec, side, (-0.08, 0.25 * sign)) for side, sign in SIDES.items()}
    add_camera(hands["right"], "wrist_right_plus", (0.07, 0, -0.04), (-0.005, 0, -0.2), 70, up=X)
    add_camera(spec.worldbody, "scene_left", (0.72, -0.05, TABLE_HEIGHT + 0.55), (0.38, -0.11, TABLE_HEIGHT), 46)


def _build_solo(spec: mujoco.MjSpec) -> None:
    """Builds the single arm. Its cameras' positions and directions differ from all the other stand-ins'."""
    hand = _add_arm(spec, "right", (-0.1, -0.05))
    add_camera(hand, "wrist", (-0.075, 0, -0.03), (0.005, 0, -0.21), 78, up=X)
    add_camera(spec.worldbody, "side", (0.62, 0.3, TABLE_HEIGHT + 0.6), (0.38, -0.1, TABLE_HEIGHT), 40)


def _posture(*sides: str) -> dict[str, float]:
    angles = {"joint_2": 0.5, "joint_4": 1.9, "joint_6": 0.74, "finger_plus": 0.05, "finger_minus": 0.05}
    return {f"{side}_{joint}": angle for side in sides for joint, angle in angles.items()}


RAMEN = StandIn(
    embodiment="ramen",
    build=_build_ramen,
    cameras=("scene_left", "wrist_right_plus"),
    joints={"joint_positions": _arm_joints("right") + _arm_joints("left")}
    | {f"{side}_gripper": [f"{side}_finger_plus", f"{side}_finger_minus"] for side in SIDES},
    posture=_posture(*SIDES),
)
SOLO = StandIn(
    embodiment="solo",
    build=_build_solo,
    cameras=("side", "wrist"),
    joints={"joint_positions": _arm_joints("right"), "right_gripper": ["right_finger_plus", "right_finger_minus"]},
    posture=_posture("right"),
)
