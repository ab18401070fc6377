import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.transform import RigidTransform, Rotation

from lbm_jax.client.retiming import Pace, retime, smooth
from tests.support.clients import robot_of

SPEEDS, SEEDS = st.floats(0.3, 5), st.integers(0, 2**32 - 1)


def test_poses_turn_the_short_way_at_an_even_rate():
    robot, yaw = robot_of({"kind": "pose", "rotation": "euler_xyz"}), np.radians([160, -170, -140, -110])
    chunk = np.c_[np.arange(4), np.zeros((4, 4)), yaw]
    np.testing.assert_allclose(retime(robot, chunk, 2), chunk[1::2], atol=1e-6)
    slow = retime(robot, chunk, 0.5)
    np.testing.assert_allclose(slow[2:5, [0, 5]], np.c_[[0.5, 1, 1.5], np.radians([175, -170, -155])], atol=1e-6)


@given(SEEDS, SPEEDS, st.sampled_from(["base", "hand"]))
def test_deltas_end_at_the_same_pose(seed, speed, frame):
    def end(steps):
        pose = RigidTransform.identity()
        for move, turn in zip(steps[:, :3], Rotation.from_rotvec(steps[:, 3:]), strict=True):
            own = pose * RigidTransform.from_components(move, turn)
            pose = (
                own
                if frame == "hand"
                else RigidTransform.from_components(pose.translation + move, turn * pose.rotation)
            )
        return pose.as_matrix()

    chunk = np.random.default_rng(seed).normal(0, 0.2, (10, 6))
    retimed = retime(robot_of({"kind": "delta_pose", "frame": frame}), chunk, speed)
    np.testing.assert_allclose(end(retimed.astype(float)), end(chunk), atol=1e-5)


@given(SPEEDS)
def test_velocities_scale_and_cover_the_same_distance(speed):
    retimed = retime(robot_of({"kind": "velocity", "size": 1}), np.full((12, 1), 3.0), speed)
    assert (retimed[0, 0], retimed.sum()) == pytest.approx((3 * speed, 36), rel=1e-5)


@given(SPEEDS, st.integers(1, 18))
def test_a_grippers_shortest_event_survives_and_no_command_is_invented(speed, when):
    chunk = (np.arange(30) != when)[:, None].astype(float)
    retimed = retime(robot_of({"kind": "gripper", "open": 1, "closed": 0}), chunk, speed)[:, 0]
    assert (set(retimed), retimed[-1]) == ({0, 1}, 1)
    assert abs((retimed.argmin() + 1) * speed - (when + 1)) <= speed + 1e-6


def test_smoothing_keeps_the_committed_actions_a_straight_line_and_the_gripper():
    robot = robot_of({"kind": "joints", "size": 2}, {"kind": "gripper", "open": 1, "closed": 0})
    time = np.arange(30.0)
    chunk = np.c_[time, time >= 5, time >= 5]
    found = smooth(robot, chunk, 5, 0.2)
    np.testing.assert_array_equal(found[:5], chunk[:5])
    np.testing.assert_allclose(found[:, [0, 2]], chunk[:, [0, 2]], atol=1e-9)
    assert np.abs(np.diff(found[:, 1], 2)).max() < 0.25
    assert found[-1, 1] == pytest.approx(1, abs=0.01)


def test_a_fast_robots_state_is_shown_at_the_recorded_pace():
    state = [{"name": "push", "kind": "wrench"}, {"name": "wheel", "kind": "velocity", "size": 1}]
    pace = Pace(robot_of({"kind": "joints", "size": 1}, state=state), 2)
    _, jolt, *_, load = (pace.recorded({"push": [force] * 6, "wheel": [4]}) for force in [10, *[18] * 40])
    assert (jolt["push"][0], jolt["wheel"][0]) == pytest.approx((11.6 + 6.4 / 4, 2))
    assert load["push"][0] == pytest.approx(18, abs=0.01)
