import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

from lbm_jax.robot import representation
from lbm_jax.robot.embodiment import Embodiment
from lbm_jax.robot.metrics import mean_distances, median_chunks, overall_weights

JOINTS = {"name": "arm", "kind": "joints", "size": 2, "units": "rad"}
ROBOT = Embodiment.model_validate(
    {
        "name": "robot",
        "rate_hz": 10,
        "state": [JOINTS],
        "action": [
            {"name": "hand", "kind": "pose", "rotation": "euler_xyz"},
            JOINTS | {"relative_to": "arm"},
            {"name": "pump", "kind": "vector", "size": 1, "units": "bar"},
        ],
    }
)


def test_errors_are_in_physical_units_and_skip_unrecorded_steps():
    first = np.array([[[0, 0, 0, 0, 0, np.radians(179), 0, 0, 1], [np.nan] * 9]])
    second = np.array([[[0.003, 0.004, 0, 0, 0, np.radians(-179), np.radians(2), np.radians(-4), 1.5]]])
    assert mean_distances(ROBOT, first, second, np.array([[True, False]])) == pytest.approx(
        {("hand/position", "mm"): 5, ("hand/rotation", "deg"): 2, ("arm", "deg"): 3, ("pump", "bar"): 0.5}
    )


@given(st.integers(0, 2**32 - 1))
def test_the_angle_is_scipys_and_relative_joints_round_trip(seed):
    rng = np.random.default_rng(seed)
    (first, second), state = rng.uniform(-1.5, 1.5, (2, 1, 1, 9)), rng.normal(size=(1, 2))
    turn = Rotation.from_euler("xyz", first[0, 0, 3:6]).inv() * Rotation.from_euler("xyz", second[0, 0, 3:6])
    found = mean_distances(ROBOT, first, second, np.ones((1, 1), bool))
    assert found["hand/rotation", "deg"] == pytest.approx(np.degrees(turn.magnitude()))
    represented = representation.represent_actions(ROBOT, first, state)
    np.testing.assert_allclose(represented[0, 0, 9:11], first[0, 0, 6:8] - state[0])
    np.testing.assert_allclose(representation.restore_actions(ROBOT, represented, state), first, atol=1e-9)


def test_the_median_of_rotations_has_no_seam():
    chunks = np.zeros((3, 1, 1, 9))
    chunks[:, 0, 0, 5] = np.radians([170, 179, -170])
    chunks[:, 0, 0, 8] = [1, 2, 90]
    median = median_chunks(ROBOT, chunks, np.ones((1, 2)))[0, 0]
    assert (np.degrees(median[5]), median[8]) == pytest.approx((179, 2), abs=0.1)


def test_the_overall_error_has_no_units_and_does_not_magnify_a_still_arm():
    pump = {"name": "pump", "kind": "vector", "size": 1}
    fields = [JOINTS, JOINTS | {"name": "still"}, pump, {"name": "base", "kind": "velocity", "size": 1}]
    robot = Embodiment.model_validate({"name": "robot", "rate_hz": 10, "action": fields})
    actions = np.array([[-1], [1]]) * [1, 1, 1e-3, 1e-3, 500, 0]
    weights = overall_weights(robot, actions)
    spreads = mean_distances(robot, actions[None], np.zeros((1, 1, 6)), np.ones((1, 2), bool))
    shares = [weights[part] * spread for part, spread in spreads.items()]
    assert shares == pytest.approx([0.8, 0, 0.2, 0], abs=1e-3)
