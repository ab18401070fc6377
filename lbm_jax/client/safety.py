"""What stands between a policy's action and the robot: the embodiment's limits, and holding still."""

from __future__ import annotations

import dataclasses
import logging
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from lbm_jax.client.robot import Part, Robot
from lbm_jax.errors import LbmError, StateRefused
from lbm_jax.robot import geometry

if TYPE_CHECKING:
    from jaxtyping import Float


def is_rotation(values: Float[np.ndarray, "*batch size"], convention: geometry.Convention) -> bool:
    """Returns whether all the values are usable rotations, and not the zeros that a failed driver often gives."""
    if convention == "rows":
        values = np.cross(values[..., :3], values[..., 3:])
    return convention.startswith(("euler", "rotvec")) or bool((np.linalg.norm(values, axis=-1) > 0.5).all())


def check_rotations(robot: Robot, state: Any) -> None:
    """Checks that each pose in the state has a usable rotation."""
    for name, field in robot.state.items():
        pose = read(robot, state, name) if field["kind"] == "pose" else None
        if pose is not None and not is_rotation(pose[3:], field["rotation"]):
            raise LbmError(f"observation['state']['{name}'] has no rotation in it. Give xyz and {field['rotation']}.")


def read(robot: Robot, state: Any, name: str) -> Float[np.ndarray, " size"] | None:
    """Returns a state field's values, or None if they are missing or malformed, which the policy reports itself."""
    return _numbers(robot.state[name], state)


def _numbers(field: Mapping[str, Any], state: Any) -> Float[np.ndarray, " size"] | None:
    try:
        values = np.array(state[field["name"]], np.float64, ndmin=1)
    except (LookupError, TypeError, ValueError):
        return None
    return values if values.shape == (field["size"],) and np.isfinite(values).all() else None


def check_ranges(fields: Iterable[Mapping[str, Any]], observation: Mapping[str, Any]) -> None:
    """Refuses a state, now or in the history, that is far from the training data. `fields` are the described ones."""
    frames = {"observation": observation}
    frames |= {f"observation['history'][{n}]": each for n, each in enumerate(observation.get("history") or ())}
    for field in fields:
        for name, frame in frames.items():
            values = _numbers(field, frame.get("state"))
            if values is not None and (problem := _out_of_range(field, values)):
                units = f", which are {field['units']}" if field.get("units") else ""
                raise StateRefused(
                    f"{name}['state']['{field['name']}'] is far from the training data: {problem}. Check its units"
                    f"{units}. If it is right, give that state field `limits` in the robot's file, and pass the file "
                    "as --robot or robot=."
                )


def _out_of_range(field: Mapping[str, Any], values: Float[np.ndarray, " size"]) -> str | None:
    if not (accepted := field.get("accepted")):
        return None
    low = accepted["low"]
    high = accepted["high"]
    for column in np.flatnonzero((values < low) | (values > high)):
        return f"value {column} is {values[column]:.6g}, and {low[column]:.3g} to {high[column]:.3g} is accepted"
    if (size := np.abs(values[: 3 if field.get("rotation") else None]).max()) < accepted.get("least_size", 0):
        return f"its largest value is only {size:.3g}"
    return None


def resting(robot: Robot, state: Any, first: Float[np.ndarray, " action"]) -> Float[np.ndarray, " action"]:
    """Returns a stand-in for the last command before there is one: the measured state, or else the `first` action."""
    action = first.copy()
    for part in robot.parts:
        if (measured := _measured(robot, part, state)) is not None:
            action[part.columns] = measured
        elif np.isnan(part.rest).any() and part.limits.keys() & {"step", "turn"}:
            logging.getLogger("lbm_jax").warning("The state has no '%s' to limit its first action by.", part.name)
        action[part.columns] = np.where(np.isnan(part.rest), action[part.columns], part.rest)
    return action


def hold_still(robot: Robot, last: Float[np.ndarray, " action"], state: Any) -> Float[np.ndarray, " action"]:
    """Returns the action that keeps the robot still, given its `last` command and its measured `state`."""
    action = last.copy()
    for part in robot.parts:
        held = last[part.columns]
        if part.hold != "last" and (measured := _measured(robot, part, state)) is not None:
            held = np.where(part.moving_as("switch") & (part.kind != "gripper"), held, measured)
        action[part.columns] = np.where(np.isnan(part.rest), held, part.rest)
    return action


def _measured(robot: Robot, part: Part, state: Any) -> Float[np.ndarray, " size"] | None:
    """Returns the measured value of an action field in the action's convention, or None if there is none.

    A state that the policy would refuse also gives None, since it is no place to hold the robot at.
    """
    if not part.measured_by or (values := read(robot, state, part.measured_by)) is None:
        return None
    if _out_of_range(robot.state[part.measured_by], values):
        return None
    if not (part.rotation and (own := robot.state[part.measured_by].get("rotation"))):
        return values
    return geometry.convert_pose(values, own, part.rotation) if is_rotation(values[3:], own) else None


def limit(
    robot: Robot, action: Float[np.ndarray, " action"], last: Float[np.ndarray, " action"], speed: float = 1
) -> tuple[Float[np.ndarray, " action"], list[str]]:
    """Applies the default limits and then the declared ones. Also returns the fields that it changed."""
    limited = action.copy()
    for part in robot.parts:
        for limits in filter(None, (_default_limits(part, last[part.columns], speed), part.limits)):
            limited[part.columns] = _limit(part, limits, limited[part.columns], last[part.columns])
    return limited, [part.name for part in robot.parts if (limited[part.columns] != action[part.columns]).any()]


def limit_chunk(
    robot: Robot, chunk: Float[np.ndarray, "steps action"], state: Any, committed: int
) -> Float[np.ndarray, "steps action"]:
    """Limits each action after the committed ones, for a client that has no executor.

    No default limit applies to the step from the state to the first action: a moving robot trails its commands.
    """
    ranges = [
        {key: value for key, value in part.default_limits.items() if key in ("low", "high")} for part in robot.parts
    ]
    parts = (dataclasses.replace(part, default_limits=each) for part, each in zip(robot.parts, ranges, strict=True))
    at_first = dataclasses.replace(robot, parts=tuple(parts))
    limited = chunk.copy()
    last = limited[committed - 1] if committed else resting(robot, state, chunk[0])
    for part in () if committed else robot.parts:  # The robot may be under way, at a velocity that is not known here.
        last[part.columns] = np.where(part.moving_as("velocity"), chunk[0, part.columns], last[part.columns])
    for step in range(committed, len(chunk)):
        limited[step] = limit(robot if step else at_first, chunk[step], last)[0]
        last = limited[step]
    return limited


def _default_limits(part: Part, last: Float[np.ndarray, " size"], speed: float) -> dict[str, Any]:
    """Returns a field's default limits for this step.

    They grow with the speed, and stop a robot that is outside their range from going further without pulling it.
    """
    plain = slice(3 if part.rotation else None)
    factor = max(speed, 1)
    adds_up = part.moving_as("step", "velocity")[plain]
    limits = {key: np.array(value) for key, value in part.default_limits.items()}
    for key, widest in (("low", np.minimum), ("high", np.maximum)):
        if key in limits:
            limits[key] = np.where(adds_up, factor * limits[key], widest(limits[key], last[plain]))
    return limits | {key: factor * limits[key] for key in limits.keys() & {"step", "turn"}}


def _limit(
    part: Part, limits: Mapping[str, Any], wanted: Float[np.ndarray, " size"], last: Float[np.ndarray, " size"]
) -> Float[np.ndarray, " size"]:
    """Clips a field to its range and then to its step and turn, so a robot outside the range does not jump back."""
    values = wanted.copy()
    plain = slice(3 if part.rotation else None)
    values[plain] = np.clip(values[plain], limits.get("low", -np.inf), limits.get("high", np.inf))
    last = np.where(part.moving_as("step"), part.no_motion(), last)  # A step is itself the change.
    change = values[plain] - last[plain]
    distance = np.linalg.norm(change) if part.rotation else np.abs(change)
    if np.any(over := distance > (step := limits.get("step", np.inf))):
        values[plain] = np.where(over, last[plain] + change * step / np.maximum(distance, step), values[plain])
    if part.rotation and (angle := geometry.angle_between(last[3:], values[3:], part.rotation)) > limits.get("turn", 4):
        values[3:] = geometry.interpolate_poses(last, values, limits["turn"] / angle, part.rotation)[3:]
    return values
