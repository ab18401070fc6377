"""Takes the kinks out of a chunk. All of it is known, so this adds no lag."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from lbm_jax.client.robot import Robot
from lbm_jax.robot import geometry

if TYPE_CHECKING:
    from jaxtyping import Float


def smooth(
    robot: Robot, actions: Float[np.ndarray, "steps action"], fixed: int, seconds: float
) -> Float[np.ndarray, "steps action"]:
    """The nearest path with little acceleration (Whittaker's smoother) that keeps the first `fixed` actions.

    Features shorter than about `seconds` go. Only targets are smoothed.
    """
    bends = np.diff(np.eye(len(actions)), 2, axis=0)
    stiffness = (seconds * robot.rate_hz) ** 4 * bends.T @ bends
    system, smoothed = np.eye(len(actions) - fixed) + stiffness[fixed:, fixed:], actions.copy()
    for part in robot.parts:
        columns = part.columns.start + np.flatnonzero(part.moving_as("target"))
        if not seconds or not len(columns):
            continue
        values = actions[:, columns].astype(np.float64)
        values = geometry.convert_pose(values, part.rotation, "rows") if part.rotation else values
        free = np.linalg.solve(system, values[fixed:] - stiffness[fixed:, :fixed] @ values[:fixed])
        smoothed[fixed:, columns] = geometry.from_rows(free, part.rotation) if part.rotation else free
    return smoothed
