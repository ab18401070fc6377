"""Stand-ins for Atlas and its test stand. The joint counts are Atlas's; their split, sizes and masses are guesses."""

import mujoco

from lbm_jax.sim.robots.parts import (
    BOX,
    DARK,
    SIDES,
    SPHERE,
    StandIn,
    X,
    Y,
    Z,
    add_camera,
    add_joint,
    add_limb,
    add_shape,
    add_wrench_sensor,
)

_PELVIS_HEIGHT = 0.8925  # Puts the soles on the floor with the knees bent as in `_LEG_POSTURE`.
_WAIST_HEIGHT = 0.12
_ARM = ("shoulder_pitch", "shoulder_roll", "shoulder_yaw", "elbow", "wrist_yaw", "wrist_pitch", "wrist_roll")
_LEG = ("hip_yaw", "hip_roll", "hip_pitch", "knee", "ankle_pitch", "ankle_roll", "toe")
_GRIPPER = ("thumb_swivel", *(f"{finger}_{part}" for finger in ("thumb", "index", "ring") for part in ("base", "tip")))
_SPLAY = 0.45  # A gripper's joints read zero when it is open, with the fingers spread by this angle.


def _named(side: str, joints: tuple[str, ...]) -> list[str]:
    return [f"{side}_{joint}" for joint in joints]


def _add_gripper(spec: mujoco.MjSpec, palm: mujoco.MjsBody, side: str) -> None:
    """Adds a thumb opposite two fingers. Each tip bends back as far as its base bends in, so the pads stay parallel."""
    add_shape(palm, BOX, [0.028, 0.04, 0.025], 0.6, pos=[0, 0, -0.04], rgba=DARK)
    palm.add_site(name=f"{side}_hand", pos=[0, 0, -0.145])
    inward = -SIDES[side]
    for finger, x, y, half_width in (
        ("thumb", 0, inward, 0.022),
        ("index", 0.014, -inward, 0.012),
        ("ring", -0.014, -inward, 0.012),
    ):
        base = palm.add_body(name=f"{side}_{finger}", pos=[x, 0.035 * y, -0.065], euler=[_SPLAY * y, 0, 0])
        gain = 16 if finger == "thumb" else 8
        if finger == "thumb":
            add_joint(spec, base, f"{side}_thumb_swivel", Z, (-1, 1), gain, armature=0.003)
        add_joint(spec, base, f"{side}_{finger}_base", (-y, 0, 0), (-0.2, 1), gain, armature=0.003)
        add_shape(base, BOX, [half_width, 0.006, 0.0275], 0.05, pos=[0, 0, -0.0275])
        tip = base.add_body(name=f"{side}_{finger}_tip", pos=[0, 0, -0.055], euler=[-_SPLAY * y, 0, 0])
        add_joint(spec, tip, f"{side}_{finger}_tip", (y, 0, 0), (-0.2, 1), gain, armature=0.003)
        add_shape(tip, BOX, [half_width, 0.006, 0.02], 0.04, pos=[0, 0, -0.02], rgba=DARK)


def _add_arm(spec: mujoco.MjSpec, shoulder: mujoco.MjsBody, side: str) -> None:
    names = _named(side, _ARM)
    upper = shoulder.add_body(name=f"{side}_upper_arm", pos=[0, 0.14 * SIDES[side], 0])
    outward = sorted((0, 2 * SIDES[side]))  # An elbow that swung in front of the chest would block the cameras.
    for name, axis, limits in zip(names[:3], (Y, X, Z), ((-3, 1.2), outward, (-2, 2)), strict=True):
        add_joint(spec, upper, name, axis, limits, 1500)
    add_limb(upper, (0, 0, -0.34), 0.042, 2.5)
    forearm = upper.add_body(name=f"{side}_forearm", pos=[0, 0, -0.34])
    add_joint(spec, forearm, names[3], Y, (-2.6, -0.1), 1000)
    add_limb(forearm, (0, 0, -0.32), 0.03, 1.5)
    palm = forearm.add_body(name=f"{side}_palm", pos=[0, 0, -0.32])
    for name, axis in zip(names[4:], (Z, Y, X), strict=True):
        add_joint(spec, palm, name, axis, (-2.6, 2.6), 300, armature=0.02)
    add_wrench_sensor(spec, palm, f"{side}_wrist_wrench")
    _add_gripper(spec, palm, side)


def _add_upper_body(spec: mujoco.MjSpec, torso: mujoco.MjsBody, *, articulated: bool) -> None:
    add_shape(torso, BOX, [0.09, 0.15, 0.19], 22, pos=[0, 0, 0.19])
    torso.add_site(name="torso", pos=[0, 0, 0.19])
    head = torso.add_body(name="head", pos=[0, 0, 0.44])
    add_joint(spec, head, "neck_yaw", Z, (-1.5, 1.5), 300)
    if articulated:
        add_joint(spec, head, "neck_pitch", Y, (-0.8, 0.8), 300)
        add_joint(spec, head, "neck_roll", X, (-0.5, 0.5), 300)
    add_shape(head, SPHERE, [0.1], 3, pos=[0.01, 0, 0.06], rgba=DARK)
    for side, sign in SIDES.items():
        add_camera(head, f"head_{side}", (0.12, 0.04 * sign, 0.05), (0.38, -0.1, -0.51), 44, up=X)
        shoulder = torso.add_body(name=f"{side}_shoulder", pos=[0, 0.08 * sign, 0.34])
        if articulated:
            add_joint(spec, shoulder, f"{side}_clavicle", Z, (-0.3, 0.3), 4000)
        add_limb(shoulder, (0, 0.14 * sign, 0), 0.05, 1)
        _add_arm(spec, shoulder, side)


def _add_leg(spec: mujoco.MjSpec, pelvis: mujoco.MjsBody, side: str) -> None:
    names = _named(side, _LEG)
    thigh = pelvis.add_body(name=f"{side}_thigh", pos=[0, 0.11 * SIDES[side], -0.05])
    for name, axis, limits in zip(names[:3], (Z, X, Y), ((-1, 1), (-0.7, 0.7), (-2.3, 0.8)), strict=True):
        add_joint(spec, thigh, name, axis, limits, 6000, armature=0.3)
    add_limb(thigh, (0, 0, -0.41), 0.065, 7)
    shin = thigh.add_body(name=f"{side}_shin", pos=[0, 0, -0.41])
    add_joint(spec, shin, names[3], Y, (0.05, 2.6), 6000, armature=0.3)
    add_limb(shin, (0, 0, -0.41), 0.045, 3.5)
    foot = shin.add_body(name=f"{side}_foot", pos=[0, 0, -0.41])
    add_joint(spec, foot, names[4], Y, (-1.3, 0.8), 6000, armature=0.3)
    add_joint(spec, foot, names[5], X, (-0.5, 0.5), 6000, armature=0.3)
    add_shape(foot, BOX, [0.11, 0.06, 0.02], 1.2, pos=[0.01, 0, -0.04], rgba=DARK)
    foot.add_site(name=f"{side}_foot", pos=[0.03, 0, -0.06])
    add_wrench_sensor(spec, foot, f"{side}_foot_wrench")
    toe = foot.add_body(name=f"{side}_toe", pos=[0.12, 0, -0.045])
    add_joint(spec, toe, names[6], Y, (-0.8, 0.2), 1000)
    add_shape(toe, BOX, [0.03, 0.06, 0.0145], 0.2, pos=[0.03, 0, 0], rgba=DARK)


def _build_free_standing(spec: mujoco.MjSpec) -> None:
    pelvis = spec.worldbody.add_body(name="pelvis", pos=[0, 0, _PELVIS_HEIGHT])
    pelvis.add_freejoint()
    add_shape(pelvis, BOX, [0.08, 0.14, 0.08], 10, pos=[0, 0, 0.02], rgba=DARK)
    torso = pelvis.add_body(name="torso", pos=[0, 0, _WAIST_HEIGHT])
    for name, axis in (("torso_yaw", Z), ("torso_pitch", Y), ("torso_roll", X)):
        add_joint(spec, torso, name, axis, (-0.8, 0.8), 4000, armature=0.3)
    _add_upper_body(spec, torso, articulated=True)
    for side in SIDES:
        _add_leg(spec, pelvis, side)


def _build_on_stand(spec: mujoco.MjSpec) -> None:
    height = _PELVIS_HEIGHT + _WAIST_HEIGHT
    torso = spec.worldbody.add_body(name="torso", pos=[0, 0, height])
    add_shape(torso, BOX, [0.06, 0.06, height / 2], 20, pos=[0, 0, -height / 2], rgba=DARK)
    _add_upper_body(spec, torso, articulated=False)


_ARM_POSTURE = {
    f"{side}_{joint}": angle
    for side, sign in SIDES.items()
    for joint, angle in (
        ("shoulder_pitch", -0.4),
        ("shoulder_roll", 0.7 * sign),
        ("shoulder_yaw", -0.6 * sign),
        ("elbow", -1.6),
        ("wrist_pitch", 1.6),
    )
}
_LEG_POSTURE = {
    f"{side}_{joint}": angle
    for side in SIDES
    for joint, angle in (("hip_pitch", -0.3), ("knee", 0.6), ("ankle_pitch", -0.3))
}
_COMMANDED = {"neck_yaw": ["neck_yaw"]} | {f"{side}_gripper": _named(side, _GRIPPER) for side in SIDES}
_UPPER_JOINTS = ["neck_yaw", *(name for side in SIDES for name in _named(side, _ARM + _GRIPPER))]
_SPINE_JOINTS = ["neck_pitch", "neck_roll", "right_clavicle", "left_clavicle", "torso_yaw", "torso_pitch", "torso_roll"]
_LEG_JOINTS = [name for side in SIDES for name in _named(side, _LEG)]

ATLAS = StandIn(
    embodiment="atlas",
    build=_build_free_standing,
    cameras=("head_left", "head_right"),
    joints=_COMMANDED | {"joint_positions": _UPPER_JOINTS + _SPINE_JOINTS + _LEG_JOINTS},
    posture=_ARM_POSTURE | _LEG_POSTURE,
    legs=_LEG_JOINTS,
)
ATLAS_MTS = StandIn(
    embodiment="atlas_mts",
    build=_build_on_stand,
    cameras=("head_left", "head_right"),
    joints=_COMMANDED | {"joint_positions": _UPPER_JOINTS},
    posture=_ARM_POSTURE,
)
