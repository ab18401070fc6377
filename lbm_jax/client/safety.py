"""What stands between a policy's action and the robot: the embodiment's limits, and holding still."""

from __future__ import annotations

import logging
from typing import TYPE_CHECKING, Any

import numpy as np

from lbm_jax.client.robot import Part, Robot
from lbm_jax.errors import LbmError
from lbm_jax.robot import geometry

if TYPE_CHECKING:
    from jaxtyping import Float


def is_rotation(values: Float[np.ndarray, "*batch size"], convention: geometry.Convention) -> bool:
    """A driver that drops out often gives zeros."""
    if convention == "rows":
        values = np.cross(values[..., :3], values[..., 3:])
    return convention.startswith(("euler", "rotvec")) or bool((np.linalg.norm(values, axis=-1) > 0.5).all())


def check_rotations(robot: Robot, state: Any) -> None:
    for name, field in robot.state.items():
        pose = read(robot, state, name) if field["kind"] == "pose" else None
        if pose is not None and not is_rotation(pose[3:], field["rotation"]):
            raise LbmError(f"observation['state']['{name}'] has no rotation in it. Give xyz and {field['rotation']}.")


def read(robot: Robot, state: Any, name: str) -> Float[np.ndarray, " size"] | None:
    """None if it is missing or malformed. The policy says so."""
    try:
        values = np.array(state[name], np.float64, ndmin=1)
    except (LookupError, TypeError, ValueError):
        return None
    return values if values.shape == (robot.state[name]["size"],) and np.isfinite(values).all() else None


def resting(robot: Robot, state: Any, first: Float[np.ndarray, " action"]) -> Float[np.ndarray, " action"]:
    """What stands in for the last command before there is one. Where the state does not say, the `first` action."""
    action = first.copy()
    for part in robot.parts:
        if part.hold == "zero":
            action[part.columns] = part.no_motion()
        elif (measured := _measured(robot, part, state)) is not None:
            action[part.columns] = measured
        elif part.limits.keys() & {"step", "turn"}:
            logging.getLogger("lbm_jax").warning("The state has no '%s' to limit its first action by.", part.name)
    return action


def hold_still(robot: Robot, last: Float[np.ndarray, " action"], state: Any) -> Float[np.ndarray, " action"]:
    action = last.copy()
    for part in robot.parts:
        if part.hold == "zero":
            action[part.columns] = part.no_motion()
        elif part.hold != "last" and (measured := _measured(robot, part, state)) is not None:
            action[part.columns] = measured
    return action


def _measured(robot: Robot, part: Part, state: Any) -> Float[np.ndarray, " size"] | None:
    """In the action's convention."""
    if not part.measured_by or (values := read(robot, state, part.measured_by)) is None:
        return None
    if not (part.rotation and (own := robot.state[part.measured_by].get("rotation"))):
        return values
    return geometry.convert_pose(values, own, part.rotation) if is_rotation(values[3:], own) else None


def limit(
    robot: Robot, action: Float[np.ndarray, " action"], last: Float[np.ndarray, " action"]
) -> tuple[Float[np.ndarray, " action"], list[str]]:
    """Also returns the fields that it changed."""
    limited, changed = action.copy(), []
    for part in robot.parts:
        if part.limits:
            limited[part.columns] = _limit(part, action[part.columns], last[part.columns])
            changed += [part.name] * (not np.array_equal(limited[part.columns], action[part.columns]))
    return limited, changed


def _limit(
    part: Part, wanted: Float[np.ndarray, " size"], last: Float[np.ndarray, " size"]
) -> Float[np.ndarray, " size"]:
    """The range comes first, so that a robot that is outside it does not jump back in."""
    limits, values, plain = part.limits, wanted.copy(), slice(3 if part.rotation else None)
    values[plain] = np.clip(values[plain], limits.get("low", -np.inf), limits.get("high", np.inf))
    last = part.no_motion() if part.is_step else last  # A step is itself the change.
    change = values[plain] - last[plain]
    distance = np.linalg.norm(change) if part.rotation else np.abs(change)
    if np.any(over := distance > (step := limits.get("step", np.inf))):
        values[plain] = np.where(over, last[plain] + change * step / np.maximum(distance, step), values[plain])
    if part.rotation and (angle := geometry.angle_between(last[3:], values[3:], part.rotation)) > limits.get("turn", 4):
        values[3:] = geometry.interpolate_poses(last, values, limits["turn"] / angle, part.rotation)[3:]
    return values
