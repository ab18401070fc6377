"""Reads steps out of commanded foot poses, which may be noisy: when each foot is up, and where it stands."""

import dataclasses

import numpy as np
from jaxtyping import Bool, Float
from scipy.ndimage import uniform_filter1d

from lbm_jax.robot.geometry import wrap_angle

FEET = "right_foot", "left_foot"

_LIFTED = 0.035  # Metres. A lower command leaves the foot planted: a whole chunk may be 2 cm off.
_NOISE_STEPS, _BLEND_STEPS = 5, 7  # The widths of two moving averages.
_PAST = _NOISE_STEPS // 2 + _BLEND_STEPS // 2
_SLIP_GAIN = 0.2


@dataclasses.dataclass(frozen=True)
class Footsteps:
    poses: Float[np.ndarray, "feet 9"]  # For now.
    heading: float
    places: Float[np.ndarray, "steps feet 2"]  # From now on.
    swinging: Bool[np.ndarray, "steps feet"]


class Footwork:
    """The floor is level, so the soles are kept so too."""

    def __init__(self, feet: Float[np.ndarray, "feet 9"]) -> None:
        self._past, self._prints, self._floor = np.tile(feet, (_PAST, 1, 1)), _footprints(feet), feet[:, 2].min()

    def advance(self, commanded: Float[np.ndarray, "steps feet 9"], measured: Float[np.ndarray, "feet 9"]) -> Footsteps:
        path = np.concatenate([self._past, commanded])
        self._past = path[1 : _PAST + 1]
        path = uniform_filter1d(path, _NOISE_STEPS, axis=0, mode="nearest")
        heights = path[..., 2]
        lifted = (heights > _LIFTED) & (heights > heights[:, ::-1])  # It cannot jump.
        lift = uniform_filter1d(lifted.astype(float), _BLEND_STEPS, axis=0, mode="nearest")[_PAST:]
        swinging, path = lift > 1e-6, path[_PAST:]
        # In a walk, a planted foot is left where it really stands, or the legs would strain against each other.
        error = _footprints(np.where(swinging[0, :, None], path[0], measured)) - self._prints
        error[:, 2] = wrap_angle(error[:, 2])
        self._prints += np.where(swinging[0], lift[0], _SLIP_GAIN * swinging.any())[:, None] * error
        x, y, yaw = self._prints.T
        cos, sin, zero = np.cos(yaw), np.sin(yaw), np.zeros(2)
        poses = np.stack(
            [x, y, self._floor + lift[0] * np.maximum(path[0, :, 2], 0), cos, -sin, zero, sin, cos, zero], axis=1
        )
        places = np.where(np.logical_or.accumulate(swinging)[..., None], path[..., :2], self._prints[:, :2])
        return Footsteps(poses, float(np.arctan2(sin.sum(), cos.sum())), places, swinging)


def _footprints(feet: Float[np.ndarray, "feet 9"]) -> Float[np.ndarray, "feet 3"]:
    """x, y and yaw."""
    return np.column_stack([feet[:, :2], np.arctan2(feet[:, 6], feet[:, 3])])
