"""Plays an action chunk at another speed, and smooths it. Action k covers the time from k to k + 1, in steps."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from lbm_jax.client import safety
from lbm_jax.client.robot import Part, Robot
from lbm_jax.robot import geometry

if TYPE_CHECKING:
    from jaxtyping import Float

_STEADY_SECONDS = 0.5  # A force that lasts this long counts as a load, and not as inertia.


def retime(
    robot: Robot, chunk: Float[np.ndarray, "steps action"], speed: float, start: float = 0, count: int | None = None
) -> Float[np.ndarray, "count action"]:
    """Resamples an action chunk into actions that each cover `speed` of its steps, from the time `start`.

    It returns `count` of them, or as many as reach the chunk's end.
    """
    count = math.ceil((len(chunk) - start) / speed - 1e-9) if count is None else count
    edges = np.minimum(np.round(start + speed * np.arange(count + 1), 9), len(chunk))
    if speed == 1 and start % 1 == 0 and start + count <= len(chunk):
        return chunk[int(start) : int(start) + count].astype(np.float32)
    parts = [_retime(part, chunk[:, part.columns].astype(np.float64), edges) for part in robot.parts]
    return np.concatenate(parts, axis=1, dtype=np.float32)


def _retime(
    part: Part, values: Float[np.ndarray, "steps size"], edges: Float[np.ndarray, " edges"]
) -> Float[np.ndarray, "count size"]:
    if part.rotation and part.is_step:
        return _compose(part, part.rotation, values, edges)
    if part.kind == "gripper":
        return _events(values, edges)
    retimed = _sample(values, np.maximum(edges[1:] - 1, 0), part.rotation)  # A target is for the end of its step.
    if (adding := part.moving_as("step", "velocity")).any():
        # The robot goes the same way in less time: steps add up, and velocities scale.
        path = np.cumsum([np.zeros_like(values[0]), *values], axis=0)
        retimed[:, adding] = np.diff(_sample(path[:, adding], edges, None), axis=0)
    for column in np.flatnonzero(part.moving_as("switch", "flag")):
        retimed[:, [column]] = _events(values[:, [column]], edges)
    return retimed


def _sample(
    values: Float[np.ndarray, "steps size"], places: Float[np.ndarray, " count"], rotation: geometry.Convention | None
) -> Float[np.ndarray, "count size"]:
    before = values[np.floor(places).astype(int)]
    after = values[np.ceil(places).astype(int)]
    share = places[:, None] % 1
    return geometry.interpolate_poses(before, after, share, rotation) if rotation else before + share * (after - before)


def _compose(
    part: Part,
    rotation: geometry.Convention,
    steps: Float[np.ndarray, "steps size"],
    edges: Float[np.ndarray, " edges"],
) -> Float[np.ndarray, "count size"]:
    """Retimes delta poses: composes them into a path of poses, and returns the deltas between its poses at `edges`."""
    positions = [np.zeros(3)]
    turns = [np.eye(3)]
    for move, turn in zip(steps[:, :3], geometry.to_matrix(steps[:, 3:], rotation), strict=True):
        positions.append(positions[-1] + (turns[-1] @ move if part.in_own_frame else move))
        turns.append(turns[-1] @ turn if part.in_own_frame else turn @ turns[-1])
    path = _sample(np.concatenate([positions, geometry.from_matrix(np.array(turns), "rows")], axis=1), edges, "rows")
    moves = np.diff(path[:, :3], axis=0)
    matrices = geometry.to_matrix(path[:, 3:], "rows")
    undone = matrices[:-1].swapaxes(1, 2)
    reached = matrices[1:]
    if part.in_own_frame:
        moves = (undone @ moves[..., None])[..., 0]
    between = undone @ reached if part.in_own_frame else reached @ undone
    return np.concatenate([moves, geometry.from_matrix(between, rotation)], axis=1)


def _events(
    values: Float[np.ndarray, "steps size"], edges: Float[np.ndarray, " edges"]
) -> Float[np.ndarray, "count size"]:
    """Retimes discrete commands, using only values that were given.

    Of those in each interval it takes the farthest from the one before, so that none is lost.
    """
    chosen = []
    for first, end in itertools.pairwise(np.floor(edges).astype(int)):
        last = values[max(first - 1, 0)]
        given = values[first:end][::-1] if end > first else last[None]
        chosen.append(given[np.abs(given - last).max(axis=1).argmax()])
    return np.reshape(chosen, (-1, values.shape[1]))


class Pace:
    """Rescales the state of a robot that runs at another speed to what it would be at the demonstrations' pace."""

    def __init__(self, robot: Robot, speed: float) -> None:
        self._robot = robot
        self._speed = speed
        self._loads: dict[str, Float[np.ndarray, " size"]] = {}

    def recorded(self, state: Any) -> Any:
        """Returns the state as at the demonstrations' pace. Call it at every step.

        Velocities grow with the speed, and inertial forces with its square.
        """
        if self._speed == 1 or not isinstance(state, Mapping):
            return state
        seen = dict(state)
        for name, field in self._robot.state.items():
            if field["kind"] not in ("velocity", "wrench") or (values := safety.read(self._robot, state, name)) is None:
                continue
            if field["kind"] == "velocity":
                seen[name] = values / self._speed
            else:
                load = self._loads.setdefault(name, values.copy())
                load += (values - load) * min(1, 1 / (_STEADY_SECONDS * self._robot.rate_hz))
                seen[name] = load + (values - load) / max(self._speed, 1) ** 2  # Below 1, it would amplify noise.
        return seen


def smooth(
    robot: Robot, actions: Float[np.ndarray, "steps action"], fixed: int, seconds: float
) -> Float[np.ndarray, "steps action"]:
    """Returns the nearest path with little acceleration (Whittaker's smoother) that keeps the first `fixed` actions.

    Features shorter than about `seconds` go. Only targets are smoothed.
    """
    bends = np.diff(np.eye(len(actions)), 2, axis=0)
    stiffness = (seconds * robot.rate_hz) ** 4 * bends.T @ bends
    system = np.eye(len(actions) - fixed) + stiffness[fixed:, fixed:]
    smoothed = actions.copy()
    for part in robot.parts:
        columns = part.columns.start + np.flatnonzero(part.moving_as("target"))
        if not seconds or not len(columns):
            continue
        values = actions[:, columns].astype(np.float64)
        values = geometry.convert_pose(values, part.rotation, "rows") if part.rotation else values
        free = np.linalg.solve(system, values[fixed:] - stiffness[fixed:, :fixed] @ values[:fixed])
        smoothed[fixed:, columns] = geometry.from_rows(free, part.rotation) if part.rotation else free
    return smoothed
