"""A chunk at another speed. Action k of a chunk covers the time from k to k + 1, counted in the chunk's own steps."""

from __future__ import annotations

import itertools
import math
from typing import TYPE_CHECKING

import numpy as np

from lbm_jax.client.robot import Part, Robot
from lbm_jax.robot import geometry

if TYPE_CHECKING:
    from jaxtyping import Float


def retime(
    robot: Robot, chunk: Float[np.ndarray, "steps action"], speed: float, start: float = 0, count: int | None = None
) -> Float[np.ndarray, "count action"]:
    """Actions that each cover `speed` steps, from the time `start`: `count` of them, or as many as reach the end."""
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
    before, after, share = (
        values[np.floor(places).astype(int)],
        values[np.ceil(places).astype(int)],
        places[:, None] % 1,
    )
    return geometry.interpolate_poses(before, after, share, rotation) if rotation else before + share * (after - before)


def _compose(
    part: Part,
    rotation: geometry.Convention,
    steps: Float[np.ndarray, "steps size"],
    edges: Float[np.ndarray, " edges"],
) -> Float[np.ndarray, "count size"]:
    """Follows the steps to a path of poses, and takes the steps between other points of that."""
    positions, turns = [np.zeros(3)], [np.eye(3)]
    for move, turn in zip(steps[:, :3], geometry.to_matrix(steps[:, 3:], rotation), strict=True):
        positions.append(positions[-1] + (turns[-1] @ move if part.in_own_frame else move))
        turns.append(turns[-1] @ turn if part.in_own_frame else turn @ turns[-1])
    path = _sample(np.concatenate([positions, geometry.from_matrix(np.array(turns), "rows")], axis=1), edges, "rows")
    moves, matrices = np.diff(path[:, :3], axis=0), geometry.to_matrix(path[:, 3:], "rows")
    undone, reached = matrices[:-1].swapaxes(1, 2), matrices[1:]
    if part.in_own_frame:
        moves = (undone @ moves[..., None])[..., 0]
    between = undone @ reached if part.in_own_frame else reached @ undone
    return np.concatenate([moves, geometry.from_matrix(between, rotation)], axis=1)


def _events(
    values: Float[np.ndarray, "steps size"], edges: Float[np.ndarray, " edges"]
) -> Float[np.ndarray, "count size"]:
    """Only commands that were given: of those in each stretch, the farthest from the one before, so none is lost."""
    chosen = []
    for first, end in itertools.pairwise(np.floor(edges).astype(int)):
        last = values[max(first - 1, 0)]
        given = values[first:end][::-1] if end > first else last[None]
        chosen.append(given[np.abs(given - last).max(axis=1).argmax()])
    return np.reshape(chosen, (-1, values.shape[1]))
