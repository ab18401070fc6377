"""Images by ray casting: flat colours shaded by the surface normal. It needs no GL, so it runs anywhere."""

import mujoco
import numpy as np
from jaxtyping import Float, Int, UInt8

RENDERER = "rays"

_SKY = (0.86, 0.89, 0.93)
_TOWARDS_LIGHT = np.array([-0.3, 0.2, 0.93])
_AMBIENT = 0.6
_RANGE = 10.0  # Metres.


class RayCamera:
    """Renders one of a model's cameras by casting a ray per pixel."""

    def __init__(self, model: mujoco.MjModel, name: str, height: int, width: int) -> None:
        self._model = model
        self._id = model.camera(name).id
        self._shape = (height, width, 3)
        pitch = 2 * np.tan(np.radians(model.cam_fovy[self._id]) / 2) / height
        x, y = np.meshgrid(np.arange(width) - (width - 1) / 2, (height - 1) / 2 - np.arange(height))
        # A MuJoCo camera looks along its -z, with y up.
        rays = np.stack([x * pitch, y * pitch, -np.ones_like(x)], axis=-1).reshape(-1, 3)
        self._rays = rays / np.linalg.norm(rays, axis=-1, keepdims=True)

    def render(
        self, data: mujoco.MjData, axes: Float[np.ndarray, "3 3"] | None = None
    ) -> UInt8[np.ndarray, "height width 3"]:
        """Renders an RGB image. The columns of `axes`, if given, replace the camera's own axes."""
        count = len(self._rays)
        rays = self._rays @ (data.cam_xmat[self._id].reshape(3, 3) if axes is None else axes).T
        hit = np.empty(count, np.int32)
        distance = np.empty(count)
        normal = np.zeros((count, 3))
        origin = data.cam_xpos[self._id]
        mujoco.mj_multiRay(
            self._model, data, origin, rays.ravel(), None, True, -1, hit, distance, normal.ravel(), count, _RANGE
        )
        model = self._model
        for flex in np.flatnonzero(model.flex_dim == 2):  # MuJoCo's rays pass through cloth.
            corners = model.flex_elem[model.flex_elemdataadr[flex] :][: 3 * model.flex_elemnum[flex]].reshape(-1, 3)
            found, depths, normals = _meet_triangles(
                rays, data.flexvert_xpos[model.flex_vertadr[flex] + corners] - origin
            )
            nearer = (hit[found] < 0) | (depths < distance[found])
            hit[found[nearer]] = model.ngeom + flex
            normal[found[nearer]] = normals[nearer]
            distance[found[nearer]] = depths[nearer]
        # A ray that misses reports geom -1, the last column, and no normal.
        colours = np.vstack([model.geom_rgba[:, :3], model.flex_rgba[:, :3], np.array(_SKY) / _AMBIENT])
        light = _AMBIENT + (1 - _AMBIENT) * np.maximum(normal @ _TOWARDS_LIGHT, 0)
        shaded = (255 * colours.T.astype(np.float32)).take(hit, axis=1) * light.astype(np.float32)
        return np.ascontiguousarray(shaded.astype(np.uint8).T).reshape(self._shape)


def _meet_triangles(
    rays: Float[np.ndarray, "rays 3"], triangles: Float[np.ndarray, "triangles 3 3"]
) -> tuple[Int[np.ndarray, " met"], Float[np.ndarray, " met"], Float[np.ndarray, "met 3"]]:
    """Returns which rays from the origin hit a triangle, at what distance, and the normal that faces each."""
    directions = (triangles / np.linalg.norm(triangles, axis=-1, keepdims=True)).reshape(-1, 3)
    middle = directions.mean(axis=0)
    near = np.flatnonzero(rays @ middle >= (directions @ middle).min())
    # A ray is a sum of a triangle's corners, with no negative weight if it meets it.
    weights = np.linalg.pinv(triangles).transpose(0, 2, 1) @ rays[near].T
    closeness = np.where((weights >= 0).all(axis=1), weights.sum(axis=1), 0)
    met = closeness.any(axis=0)
    first = triangles[closeness.argmax(axis=0)[met]]
    normals = np.cross(first[:, 1] - first[:, 0], first[:, 2] - first[:, 0])
    normals *= -np.sign((normals * first[:, 0]).sum(axis=1, keepdims=True))
    return near[met], 1 / closeness.max(axis=0)[met], normals / np.linalg.norm(normals, axis=1, keepdims=True)
