"""Pictures by ray casting: flat colours shaded by the surface normal. It needs no GL, so it runs anywhere."""

import mujoco
import numpy as np
from jaxtyping import UInt8

RENDERER = "rays"

_SKY = (0.86, 0.89, 0.93)
_TOWARDS_LIGHT = np.array([-0.3, 0.2, 0.93])
_AMBIENT = 0.6
_RANGE = 10.0  # Metres.


class RayCamera:
    def __init__(self, model: mujoco.MjModel, name: str, height: int, width: int) -> None:
        self._model, self._id, self._shape = model, model.camera(name).id, (height, width, 3)
        pitch = 2 * np.tan(np.radians(model.cam_fovy[self._id]) / 2) / height
        x, y = np.meshgrid(np.arange(width) - (width - 1) / 2, (height - 1) / 2 - np.arange(height))
        # A MuJoCo camera looks along its -z, with y up.
        rays = np.stack([x * pitch, y * pitch, -np.ones_like(x)], axis=-1).reshape(-1, 3)
        self._rays = rays / np.linalg.norm(rays, axis=-1, keepdims=True)
        # A ray that misses reports geom -1, the last column, and no normal.
        self._colours = 255 * np.vstack([model.geom_rgba[:, :3], np.array(_SKY) / _AMBIENT]).T.astype(np.float32)

    def render(self, data: mujoco.MjData) -> UInt8[np.ndarray, "height width 3"]:
        count = len(self._rays)
        rays = self._rays @ data.cam_xmat[self._id].reshape(3, 3).T
        hit, distance, normal = np.empty(count, np.int32), np.empty(count), np.zeros(3 * count)
        origin = data.cam_xpos[self._id]
        mujoco.mj_multiRay(
            self._model, data, origin, rays.ravel(), None, True, -1, hit, distance, normal, count, _RANGE
        )
        light = _AMBIENT + (1 - _AMBIENT) * np.maximum(normal.reshape(-1, 3) @ _TOWARDS_LIGHT, 0)
        shaded = self._colours.take(hit, axis=1) * light.astype(np.float32)
        return np.ascontiguousarray(shaded.astype(np.uint8).T).reshape(self._shape)
