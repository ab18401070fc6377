"""Rotations and poses as flat vectors, and paths between them. A pose is xyz followed by a rotation."""

from __future__ import annotations

from typing import TYPE_CHECKING, Literal

import numpy as np
from scipy.spatial.transform import Rotation

if TYPE_CHECKING:  # A robot's own computer need not have it.
    from jaxtyping import Float

# `rows` is the first two rows of the matrix. `euler_xyz` is roll, pitch and yaw about the fixed axes, in radians,
# and `euler_zxy` turns about the fixed z, x and y axes in that order.
Convention = Literal["rows", "euler_xyz", "euler_zxy", "rotvec", "quat_xyzw", "quat_wxyz"]
ROTATION_SIZE: dict[Convention, int] = {
    "rows": 6,
    "euler_xyz": 3,
    "euler_zxy": 3,
    "rotvec": 3,
    "quat_xyzw": 4,
    "quat_wxyz": 4,
}

STRIDE = 0.22  # Metres.

_STEP_HEIGHT = 0.07


def to_matrix(values: Float[np.ndarray, "*batch n"], convention: Convention) -> Float[np.ndarray, "*batch 3 3"]:
    """Converts rotations from `convention` to rotation matrices."""
    if convention == "rows":
        return _orthonormalise(values)
    flat = np.array(values, np.float64).reshape(-1, values.shape[-1])
    if convention.startswith("euler"):
        rotation = Rotation.from_euler(convention[-3:], flat)
    elif convention == "rotvec":
        rotation = Rotation.from_rotvec(flat)
    else:
        flat[~flat.any(axis=-1), 0 if convention == "quat_wxyz" else 3] = 1  # Datasets pad with zero quaternions.
        rotation = Rotation.from_quat(flat, scalar_first=convention == "quat_wxyz")
    return rotation.as_matrix().reshape(*values.shape[:-1], 3, 3).astype(values.dtype)


def from_matrix(matrix: Float[np.ndarray, "*batch 3 3"], convention: Convention) -> Float[np.ndarray, "*batch n"]:
    """Converts rotation matrices to `convention`."""
    batch = matrix.shape[:-2]
    if convention == "rows":
        return matrix[..., :2, :].reshape(*batch, 6)
    rotation = Rotation.from_matrix(matrix.reshape(-1, 3, 3))
    if convention.startswith("euler"):
        flat = rotation.as_euler(convention[-3:], suppress_warnings=True)
    elif convention == "rotvec":
        flat = rotation.as_rotvec()
    else:
        flat = rotation.as_quat(canonical=True, scalar_first=convention == "quat_wxyz")
    return flat.reshape(*batch, ROTATION_SIZE[convention]).astype(matrix.dtype)


def convert_pose(
    pose: Float[np.ndarray, "*batch n"], old: Convention, new: Convention
) -> Float[np.ndarray, "*batch m"]:
    """Converts the rotation of each pose from the `old` convention to the `new` one."""
    if old == new:
        return pose
    return np.concatenate([pose[..., :3], from_matrix(to_matrix(pose[..., 3:], old), new)], axis=-1)


def from_rows(pose: Float[np.ndarray, "*batch 9"], convention: Convention) -> Float[np.ndarray, "*batch size"]:
    """Returns valid poses in `convention`, from poses whose matrix rows may be only nearly orthonormal."""
    return np.concatenate([pose[..., :3], from_matrix(to_matrix(pose[..., 3:], "rows"), convention)], axis=-1)


def no_motion(size: int, rotation: Convention | None) -> Float[np.ndarray, " size"]:
    """Returns the step or velocity that moves nothing: zeros, with the identity for any rotation."""
    return np.concatenate([np.zeros(3), from_matrix(np.eye(3), rotation)]) if rotation else np.zeros(size)


def relative_poses(
    poses: Float[np.ndarray, "*batch time 9"], reference: Float[np.ndarray, "*batch 9"]
) -> Float[np.ndarray, "*batch time 9"]:
    """Returns `poses` as seen from the frame `reference`: inverse(reference) * pose on SE(3)."""
    frame = to_matrix(reference[..., 3:], "rows")
    position = (poses[..., :3] - reference[..., None, :3]) @ frame
    # Contracting with the chunk folded into one axis makes one matmul a sample, not one a step.
    columns = to_matrix(poses[..., 3:], "rows").swapaxes(-1, -2)
    turned = (columns.reshape(*frame.shape[:-2], -1, 3) @ frame).reshape(columns.shape).swapaxes(-1, -2)
    return np.concatenate([position, from_matrix(turned, "rows")], axis=-1)


def absolute_poses(
    poses: Float[np.ndarray, "*batch time 9"], reference: Float[np.ndarray, "*batch 9"]
) -> Float[np.ndarray, "*batch time 9"]:
    """Inverts `relative_poses`."""
    frame = to_matrix(reference[..., 3:], "rows")
    position = poses[..., :3] @ frame.swapaxes(-1, -2) + reference[..., None, :3]
    turned = frame[..., None, :, :] @ to_matrix(poses[..., 3:], "rows")
    return np.concatenate([position, from_matrix(turned, "rows")], axis=-1)


def interpolate_poses(
    before: Float[np.ndarray, "*batch n"],
    after: Float[np.ndarray, "*batch n"],
    share: Float[np.ndarray, "#*batch 1"] | float,
    convention: Convention,
) -> Float[np.ndarray, "*batch n"]:
    """Returns the pose `share` of the way along a straight line, turning the shortest way at an even rate."""
    start, end = (to_matrix(each[..., 3:], convention) for each in (before, after))
    part = share * from_matrix(start.swapaxes(-1, -2) @ end, "rotvec")
    position = before[..., :3] + share * (after[..., :3] - before[..., :3])
    return np.concatenate([position, from_matrix(start @ to_matrix(part, "rotvec"), convention)], axis=-1)


def angle_between(
    first: Float[np.ndarray, "*batch n"], second: Float[np.ndarray, "*batch n"], convention: Convention
) -> Float[np.ndarray, "*batch"]:
    """Returns the angle between two rotations in radians. Unlike the trace formula, it is exact for small angles."""
    apart = np.linalg.norm(to_matrix(first, convention) - to_matrix(second, convention), axis=(-2, -1))
    return 2 * np.arcsin(np.minimum(apart / np.sqrt(8), 1))


def wrap_angle(angle: Float[np.ndarray, "*shape"]) -> Float[np.ndarray, "*shape"]:
    """Wraps angles into [-pi, pi]. Those that are already there stay bit for bit the same."""
    return angle - 2 * np.pi * np.round(angle / (2 * np.pi))


def _orthonormalise(rows: Float[np.ndarray, "*batch 6"]) -> Float[np.ndarray, "*batch 3 3"]:
    """Applies Gram-Schmidt, since a network's six values are only nearly two rows of a rotation matrix."""

    def dot(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return np.einsum("...i,...i->...", a, b)[..., None]

    def unit(vector: np.ndarray) -> np.ndarray:
        return vector / np.sqrt(np.maximum(dot(vector, vector), 1e-20))

    first = unit(rows[..., :3])
    second = unit(rows[..., 3:] - dot(first, rows[..., 3:]) * first)
    return np.stack([first, second, np.cross(first, second)], axis=-2)


def eased(phase: float | Float[np.ndarray, "*shape"]) -> Float[np.ndarray, "*shape"]:
    """Returns the smoothstep of `phase`, which rises from 0 to 1 with zero slope at both ends."""
    phase = np.clip(phase, 0, 1)
    return phase**2 * (3 - 2 * phase)


def swing(
    stride: Float[np.ndarray, " 3"], phase: float | Float[np.ndarray, "*steps 1"]
) -> Float[np.ndarray, "*steps 3"]:
    """Returns a swinging foot's offset from where it stood, at a `phase` from 0 to 1.

    The foot is off the floor before it travels, and arrives before it lands.
    """
    return stride * eased((phase - 0.15) / 0.7) + np.sin(np.pi * phase) * np.array([0, 0, _STEP_HEIGHT])
