"""Finds the frames after which a robot is told to do nothing."""

import numpy as np
from jaxtyping import Bool, Float, Int

from lbm_jax.robot import geometry
from lbm_jax.robot.embodiment import Embodiment

_TOP_SPEED_PERCENTILE = 98


def motion(
    embodiment: Embodiment, actions: Float[np.ndarray, "frames action"], following: Float[np.ndarray, "frames action"]
) -> Float[np.ndarray, "frames parts"]:
    """How far each field moves in a step. A pose has two parts, since a turn and a shift do not compare."""
    parts = []
    for field in embodiment.action:
        now, then = (np.nan_to_num(each[:, embodiment.action_columns[field.name]]) for each in (actions, following))
        if field.holds_by == "zero":
            then = np.broadcast_to(geometry.no_motion(field.size, field.rotation), now.shape).astype(now.dtype)
        if field.rotation:
            change = np.subtract(*(geometry.convert_pose(each, field.rotation, "rows") for each in (now, then)))
            parts += [change[:, :3], change[:, 3:]]
        else:
            parts.append(now - then)
    return np.stack([np.abs(part).max(axis=1) for part in parts], axis=1)


def top_speed(moves: Float[np.ndarray, "frames parts"]) -> Float[np.ndarray, " parts"]:
    """Zero for a part that rarely moves, such as a gripper, so that any move of it counts."""
    return np.percentile(moves, _TOP_SPEED_PERCENTILE, axis=0)


def is_idle(
    moving: Bool[np.ndarray, " frames"], remaining: Int[np.ndarray, " frames"], steps: int
) -> Bool[np.ndarray, " frames"]:
    """`moving` covers whole episodes, and `remaining` counts each frame's successors in its own.

    The last `steps` of a pause are never idle, so the move that ends it, or the stop that ends an episode, is learned.
    """
    moves = np.concatenate([[0], np.cumsum(moving)])
    return (remaining >= steps) & (moves[np.minimum(np.arange(len(moving)) + steps + 1, len(moving))] == moves[:-1])
