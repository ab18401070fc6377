"""Noise between an expert and its robot. The expert's own actions are recorded, so they show the way back."""

import numpy as np
from jaxtyping import Float
from scipy.ndimage import gaussian_filter1d

from lbm_jax.robot import geometry
from lbm_jax.robot.embodiment import Embodiment
from lbm_jax.sim.curves import eased
from lbm_jax.sim.footwork import FEET

_SECONDS = 0.25  # Of the smoothing. An offset then lasts about as long as a policy follows one chunk.
_RADIANS_PER_METRE = 3.0


class Jostling:
    def __init__(self, robot: Embodiment, metres: float, steps: int, rng: np.random.Generator) -> None:
        """`metres` is the standard deviation along each axis, of every pose but the feet's."""
        names = [field.name for field in robot.action if field.kind == "pose" and field.name not in FEET]
        self._columns, width = [robot.action_columns[name] for name in names], _SECONDS * robot.rate_hz
        noise = gaussian_filter1d(rng.normal(size=(steps, len(names), 6)), width, axis=0, mode="wrap")
        noise *= metres * np.sqrt(2 * np.sqrt(np.pi) * width) * eased(np.arange(steps) / (2 * width))[:, None, None]
        noise[..., 3:] *= _RADIANS_PER_METRE
        self._offsets = iter(geometry.convert_pose(noise, "rotvec", "rows"))

    def __call__(self, chunk: Float[np.ndarray, "steps action"]) -> Float[np.ndarray, "steps action"]:
        """Once for each step."""
        moved = chunk.copy()
        for columns, offset in zip(self._columns, next(self._offsets), strict=True):
            moved[:, columns] = geometry.absolute_poses(np.tile(offset, (len(chunk), 1, 1)), chunk[:, columns])[:, 0]
        return moved
