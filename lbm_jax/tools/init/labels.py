"""Reads what a column's name says: the body part, the quantity, and the axis of a pose."""

import dataclasses
import itertools
import re
from collections.abc import Collection, Sequence
from typing import Literal

from lbm_jax.robot.geometry import Convention

Quantity = Literal["position", "step", "velocity", "effort", "wrench"]

# In each table the first pattern that matches a whole word wins.
_PARTS = {
    "gripper": r"\w*grip\w*|jaw",
    "hand": r"\w*fingers?|thumb|index|middle|ring|pinky|little",
    "eef": r"ee|eef|tcp|tool|effector|cartesian",
    "arm": r"arm|shoulder|elbow|forearm|wrist",
    "leg": r"leg|hip|knee|ankle",
    "head": r"head|neck",
    "torso": r"torso|waist|trunk|spine",
    "base": r"base|wheels?|chassis",
}
_QUANTITIES: dict[Quantity, str] = {
    "wrench": r"wrench",
    "velocity": r"q?vels?|velocity|velocities|speed|twist|[vw][xyz]|dq",
    "effort": r"efforts?|torques?|force|tau",
    "step": r"deltas?|rel|relative|displacement|d(x|y|z|roll|pitch|yaw)",
    "position": r"q?pos|positions?|angles?|target",
}
_SIDES = {"left": "left", "l": "left", "right": "right", "r": "right"}
_JOINT = re.compile(r"joints?|qpos|motors?|j|q")
_AXIS = re.compile(r"d?(x|y|z|roll|pitch|yaw|q[xyzw]|w)")
_ROTATIONS: dict[tuple[str, ...], Convention] = {
    ("roll", "pitch", "yaw"): "euler_xyz",
    ("qx", "qy", "qz", "qw"): "quat_xyzw",
    ("qw", "qx", "qy", "qz"): "quat_wxyz",
    ("r00", "r01", "r02", "r10", "r11", "r12"): "rows",
}


@dataclasses.dataclass(frozen=True)
class Label:
    """Holds what a column's name says. Neighbouring columns with equal labels may form one field."""

    side: str = ""
    part: str = ""
    quantity: Quantity | None = dataclasses.field(default=None, compare=False)
    is_joint: bool = dataclasses.field(default=False, compare=False)
    axis: str = dataclasses.field(default="", compare=False)

    @property
    def name(self) -> str:
        """Returns the side and the part as one name, such as `left_arm`."""
        return "_".join(filter(None, (self.side, self.part)))


def read_label(text: str) -> Label:
    """Parses a column's name in any style: `kLeftShoulderPitch`, `left_shoulder.pos`, `joint_0_vel`."""
    words = [word.lower() for word in re.findall(r"r[01][0-2]\b|[A-Z]+(?![a-z])|[A-Z]?[a-z]+", text)]

    def has(pattern: str) -> bool:
        return any(re.fullmatch(pattern, word) for word in words)

    side = next((_SIDES[word] for word in words if word in _SIDES), "")
    part = next((name for name, pattern in _PARTS.items() if has(pattern)), "hand" if "hand" in words else "")
    if side and part == "torso":  # ALOHA calls each arm's first joint its waist.
        part = "arm"
    quantity = next((name for name, pattern in _QUANTITIES.items() if has(pattern)), None)
    axes = [
        found[1] or found[0] for word in words if (found := _AXIS.fullmatch(word) or re.fullmatch(r"r\d\d()", word))
    ]
    axis = axes[-1] if axes else ""
    if words[-2:] in (["linear", axis], ["angular", axis]):  # As in a ROS Twist.
        quantity = quantity or "velocity"
    if len(axis) == 1 and has(r"quat(ernion)?|orientation"):
        axis = f"q{axis}"
    is_limb = part in ("arm", "hand", "leg", "head", "torso") and axis not in ("x", "y", "z")
    is_joint = (is_limb or has(_JOINT.pattern)) and not has("sin|cos")
    return Label(side, part, quantity, is_joint, axis)


def pose_at(labels: Sequence[Label]) -> tuple[Convention, int] | None:
    """Returns the rotation and size of the pose that these columns start with, if their names spell one."""
    axes = tuple(label.axis for label in labels[:9])
    for names, convention in _ROTATIONS.items():
        if axes[: 3 + len(names)] == ("x", "y", "z", *names):
            return convention, 3 + len(names)
    return None


def unique_name(name: str, taken: Collection[str]) -> str:
    """Returns `name`, with a suffix such as `_2` if it is taken."""
    return next(each for n in itertools.count(1) if (each := name + f"_{n}" * (n > 1)) not in taken)
