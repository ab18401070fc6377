import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.transform import RigidTransform, Rotation

from lbm_jax.robot import geometry

CONVENTIONS = st.sampled_from(list(geometry.ROTATION_SIZE))
ANGLES = st.floats(-np.pi, np.pi) | st.sampled_from([0, np.pi / 2, -np.pi / 2, np.pi])
ROTATIONS = st.tuples(ANGLES, ANGLES, ANGLES).map(lambda angles: Rotation.from_euler("xyz", angles))
TRANSFORMS = st.builds(RigidTransform.from_components, st.tuples(*[st.floats(-5, 5)] * 3), ROTATIONS)


def flat(transform):
    return np.concatenate([transform.translation, transform.as_matrix()[:2, :3].ravel()])


@given(ROTATIONS, CONVENTIONS)
def test_every_convention_keeps_the_rotation(rotation, convention):
    values = geometry.from_matrix(rotation.as_matrix(), convention)
    np.testing.assert_allclose(geometry.to_matrix(values, convention), rotation.as_matrix(), atol=1e-6)


@pytest.mark.parametrize(
    ("convention", "values"),
    [
        ("rows", [0, 0, 1, 1, 0, 0]),
        ("euler_xyz", [np.pi / 2, 0, np.pi / 2]),
        ("rotvec", [2 * np.pi / 27**0.5] * 3),
    ],
)
def test_conventions_agree_on_the_turn_that_cycles_the_axes(convention, values):
    np.testing.assert_allclose(geometry.to_matrix(np.array(values, float), convention), np.eye(3)[[2, 0, 1]], atol=1e-9)


def test_quaternion_orders_and_zero_padding():
    values = np.array([[1.0, 0, 0, 0], [0, 0, 0, 0]])
    np.testing.assert_allclose(geometry.to_matrix(values, "quat_wxyz"), [np.eye(3), np.eye(3)])
    np.testing.assert_allclose(geometry.to_matrix(values, "quat_xyzw"), [np.diag([1, -1, -1]), np.eye(3)])


@given(TRANSFORMS, TRANSFORMS)
def test_relative_poses_are_those_of_se3(reference, pose):
    relative = geometry.relative_poses(flat(pose)[None], flat(reference))
    np.testing.assert_allclose(relative[0], flat(reference.inv() * pose), atol=1e-9)
    np.testing.assert_allclose(geometry.absolute_poses(relative, flat(reference))[0], flat(pose), atol=1e-9)


@given(ROTATIONS, st.tuples(*[st.floats(-0.2, 0.2)] * 6))
def test_inexact_rows_become_a_proper_rotation(rotation, error):
    matrix = geometry.to_matrix(rotation.as_matrix()[:2].ravel() + error, "rows")
    np.testing.assert_allclose(matrix @ matrix.T, np.eye(3), atol=1e-9)
    assert np.linalg.det(matrix) > 0


QUARTER_TURNS = st.tuples(*[st.integers(-2, 2)] * 3).map(
    lambda turns: Rotation.from_euler("xyz", np.pi / 2 * np.array(turns))
)


@given(ROTATIONS | QUARTER_TURNS, st.sampled_from([0, 1e-9, 1e-6, 1e-3]))
def test_the_conversions_are_scipys(rotation, nudge):
    rotation = rotation * Rotation.from_rotvec([nudge, -2 * nudge, nudge])
    forms = {
        "euler_xyz": rotation.as_euler("xyz", suppress_warnings=True),
        "euler_zxy": rotation.as_euler("zxy", suppress_warnings=True),
        "rotvec": rotation.as_rotvec(),
        "quat_xyzw": rotation.as_quat(canonical=True),
        "quat_wxyz": rotation.as_quat(canonical=True, scalar_first=True),
    }
    matrix = rotation.as_matrix()
    for convention, expected in forms.items():
        np.testing.assert_allclose(geometry.to_matrix(expected, convention), matrix, atol=1e-6)
        found = geometry.from_matrix(matrix, convention)
        np.testing.assert_allclose(geometry.to_matrix(found, convention), matrix, atol=1e-6)
        is_unique = np.abs(matrix).max() < 0.999 and rotation.magnitude() < 3.14 and np.abs(expected).max() < 3.14
        if is_unique:  # A half turn has two signs, and gimbal lock has many angles.
            np.testing.assert_allclose(found, expected, atol=1e-9)
