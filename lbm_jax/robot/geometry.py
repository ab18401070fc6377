"""Rotations and poses as flat vectors, and paths between them. A pose is xyz followed by a rotation.

The conversions are in NumPy alone, since SciPy would be half of what a robot's computer has to install.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Literal

import numpy as np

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
    wide = np.asarray(values, np.float64)
    if convention.startswith("euler"):
        first, second, third = (
            _of_rotvec(wide[..., [n]] * np.eye(3)[axis]) for n, axis in enumerate(_axes(convention))
        )
        matrix = third @ second @ first
    elif convention == "rotvec":
        matrix = _of_rotvec(wide)
    else:
        matrix = _of_quaternion(np.roll(wide, -1, axis=-1) if convention == "quat_wxyz" else wide)
    return matrix.astype(values.dtype)


def from_matrix(matrix: Float[np.ndarray, "*batch 3 3"], convention: Convention) -> Float[np.ndarray, "*batch n"]:
    """Converts rotation matrices to `convention`. A quaternion's real part is never negative."""
    if convention == "rows":
        return matrix[..., :2, :].reshape(*matrix.shape[:-2], 6)
    wide = np.asarray(matrix, np.float64)
    if convention.startswith("euler"):
        return _to_euler(wide, _axes(convention)).astype(matrix.dtype)
    values = _to_quaternion(wide)
    if convention == "rotvec":
        half_angle = np.arctan2(np.linalg.norm(values[..., :3], axis=-1, keepdims=True), values[..., 3:])
        values = 2 * values[..., :3] / np.sinc(half_angle / np.pi)
    return (np.roll(values, 1, axis=-1) if convention == "quat_wxyz" else values).astype(matrix.dtype)


def _axes(convention: Convention) -> list[int]:
    return ["xyz".index(letter) for letter in convention[-3:]]


def _of_rotvec(vector: Float[np.ndarray, "*batch 3"]) -> Float[np.ndarray, "*batch 3 3"]:
    half_angle = np.linalg.norm(vector, axis=-1, keepdims=True) / 2
    return _of_quaternion(np.concatenate([vector * np.sinc(half_angle / np.pi) / 2, np.cos(half_angle)], axis=-1))


def _of_quaternion(xyzw: Float[np.ndarray, "*batch 4"]) -> Float[np.ndarray, "*batch 3 3"]:
    """Converts quaternions of any length. Datasets pad with zero ones, which become the identity."""
    x, y, z, w = np.moveaxis(xyzw, -1, 0)
    rows = [
        [-y * y - z * z, x * y - z * w, x * z + y * w],
        [x * y + z * w, -x * x - z * z, y * z - x * w],
        [x * z - y * w, y * z + x * w, -x * x - y * y],
    ]
    scaled = 2 * np.array(rows) / np.maximum(x * x + y * y + z * z + w * w, 1e-300)
    return np.eye(3) + np.moveaxis(scaled, (0, 1), (-2, -1))


def _to_quaternion(matrix: Float[np.ndarray, "*batch 3 3"]) -> Float[np.ndarray, "*batch 4"]:
    """Builds 4 q q^T from the matrix, and takes the row of q's largest part, which loses least to rounding."""
    trace = np.trace(matrix, axis1=-2, axis2=-1)
    transposed = matrix.swapaxes(-1, -2)
    outer = np.empty((*trace.shape, 4, 4))
    outer[..., :3, :3] = matrix + transposed + (1 - trace)[..., None, None] * np.eye(3)
    outer[..., 3, :3] = outer[..., :3, 3] = (matrix - transposed)[..., [2, 0, 1], [1, 2, 0]]
    outer[..., 3, 3] = 1 + trace
    largest = np.diagonal(outer, axis1=-2, axis2=-1).argmax(axis=-1)
    row = np.take_along_axis(outer, largest[..., None, None], axis=-2)[..., 0, :]
    return np.where(row[..., 3:] < 0, -row, row) / np.linalg.norm(row, axis=-1, keepdims=True)


def _to_euler(matrix: Float[np.ndarray, "*batch 3 3"], axes: list[int]) -> Float[np.ndarray, "*batch 3"]:
    """Returns the angles about three fixed axes in cyclic order. In gimbal lock, the third is zero."""
    m = np.moveaxis(matrix[..., axes, :][..., axes], (-2, -1), (0, 1))
    cosine = np.hypot(m[0, 0], m[1, 0])
    third = np.where(cosine < 1e-7, 0, np.arctan2(m[1, 0], m[0, 0]))
    # The first angle comes from what the third leaves, so that near the lock their errors cancel.
    left = np.cos(third) * m[1] - np.sin(third) * m[0]
    return np.stack([np.arctan2(-left[2], left[1]), np.arctan2(-m[2, 0], cosine), third], axis=-1)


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
