import threading

import numpy as np
import pytest

from lbm_jax import ChunkExecutor, LbmError
from lbm_jax.client import safety
from lbm_jax.evaluation.rollout import SimulatedExecutor
from tests.support.clients import description, robot_of

SLIDE = {"kind": "joints", "size": 1}


class Cart:
    """A robot and its policy. It goes on by 1 a step from its prefix, or else from its place. Its wheel turns at 5."""

    def __init__(self, **changes):
        state = [SLIDE | {"name": "0"}]
        self._description = description(SLIDE, {"kind": "velocity", "size": 1}, state=state, **changes)
        self.position, self.requests, self.fault = 0.0, [], None

    def describe(self, embodiment=None):
        return self._description

    def infer(self, observation, embodiment, seed, prefix=None):
        self.requests.append((observation, prefix))
        known = [*observation["state"]["0"], *(() if prefix is None else prefix[:, 0])]
        path = np.r_[known[1:], known[-1] + np.arange(1, 18 - len(known))]
        return {"actions": self.fault(np.c_[path, np.full(16, 5)]) if self.fault else np.c_[path, np.full(16, 5)]}

    def drive(self, executor, steps):
        actions = []
        for _ in range(steps):
            actions.append(executor.step({"images": {}, "state": {"0": [self.position]}, "prompt": "go"}))
            self.position = float(actions[-1][0])
        return np.array(actions)


def simulated(cart, **changes):
    return SimulatedExecutor(cart, "toy", **{"speed": 1, "latency": 0.3, "naive": False, "seed": 0} | changes)


@pytest.mark.parametrize(("speed", "latency"), [(1, 0), (1, 0.3), (1.5, 0.2), (2, 0.3), (0.25, 0)])
def test_the_robot_never_waits_and_its_path_has_no_seam(speed, latency):
    cart = Cart()
    executor = simulated(cart, speed=speed, latency=latency)
    actions = cart.drive(executor, 60)[round(2 / min(speed, 1)) :]
    assert (executor.held_steps, len(cart.requests) > 1) == (0, True)
    np.testing.assert_allclose(np.diff(actions[:, 0]), speed, atol=0.02)
    np.testing.assert_allclose(actions[:, 1], 5 * speed, atol=1e-3)


def test_a_simulated_latency_beyond_the_chunk_is_played_and_not_taken_for_a_fault():
    cart = Cart()
    executor = simulated(cart, latency=2.5)
    assert cart.drive(executor, 100)[-1, 0] > 16
    assert executor.held_steps > 0


def test_a_late_chunk_makes_the_robot_hold_still_and_then_go_on_from_there(caplog):
    cart = Cart()
    executor = simulated(cart, latency=0.1)
    executor._delay = 5  # It had guessed one step, and so commits two.
    actions = cart.drive(executor, 60)
    assert executor.held_steps == 3
    assert caplog.messages == ["Holding still: the next chunk is late"]
    np.testing.assert_allclose(actions[8:11], [[8, 0]] * 3, atol=1e-3)
    np.testing.assert_allclose(np.delete(actions[:, 0], [8, 9, 10]), np.arange(1, 58), atol=0.1)


def broken(chunk):
    raise LbmError("the server is gone")


@pytest.mark.parametrize(
    ("fault", "reason"),
    [(lambda chunk: chunk * np.nan, "not finite"), (lambda chunk: chunk[1:], "shape"), (broken, "gone")],
)
def test_a_bad_answer_is_never_executed_and_the_robot_recovers(fault, reason):
    cart = Cart()
    executor = simulated(cart)
    cart.drive(executor, 1)
    cart.fault = fault
    actions = cart.drive(executor, 30)
    assert reason in executor.holding
    np.testing.assert_allclose(actions[-20:], [[7, 0]] * 20, atol=1e-3)
    cart.fault = None
    assert cart.drive(executor, 15)[-1, 0] > 10
    assert executor.holding is None


def test_a_chunk_is_stale_after_the_robots_loop_has_stalled():
    cart = Cart()
    executor = simulated(cart)
    cart.drive(executor, 2)
    executor._steps += 50
    np.testing.assert_allclose(cart.drive(executor, 1), [[2, 0]], atol=0.03)
    assert "stale, 5.0 s" in executor.holding


def test_a_hung_policy_blocks_no_step_and_gets_copies_with_their_history():
    cart, asked, release = Cart(history_steps=[1, 3]), threading.Event(), threading.Event()
    executor = ChunkExecutor(cart)
    cart.drive(executor, 1)
    cart.fault = lambda chunk: (asked.set(), release.wait(30), chunk)[2]
    cart.drive(executor, 20)
    assert (asked.wait(30), executor.holding) == (True, "the next chunk is late")
    release.set()
    observation, prefix = cart.requests[1]
    positions = [each["state"]["0"][0] for each in (observation, *observation["history"])]
    assert [*positions, *prefix[:, 0]] == pytest.approx([5, 4, 2, 6, 7, 8], abs=0.03)


def test_limits_hold_from_the_first_action_on():
    cart = Cart()
    cart.describe()["action"][0]["limits"] = {"high": 2, "step": 0.5}
    executor = simulated(cart)
    assert cart.drive(executor, 6)[:, 0] == pytest.approx([0.5, 1, 1.5, 2, 2, 2])
    assert executor.limited == ["0"]
    cart.drive(executor, 2)
    assert cart.requests[1][1][:, 0] == pytest.approx([2] * 4)  # The prefix is what the robot will really do.


def test_a_robot_outside_its_range_holds_where_it_is_even_with_a_malformed_state():
    cart = Cart()
    cart.describe()["action"][0] |= {"limits": {"high": 1, "step": 0.1}, "hold": "0"}
    cart.position, executor = 9, simulated(cart)
    assert cart.drive(executor, 1)[0, 0] == pytest.approx(8.9)
    executor._steps += 50
    for _ in range(3):
        assert executor.step({"state": {"0": [0, 0]}}) == pytest.approx([8.9, 0])


def test_a_first_pose_is_limited_from_the_state_in_its_own_convention_and_zeros_are_no_pose():
    pose = {"kind": "pose", "rotation": "rotvec", "relative_to": "hand"}
    robot = robot_of(pose, state=[{"name": "hand", "kind": "pose", "rotation": "quat_xyzw"}])
    assert safety.resting(robot, {"hand": [1, 2, 3, 0, 0, 1, 0]}, np.zeros(6)) == pytest.approx([1, 2, 3, 0, 0, np.pi])
    with pytest.raises(LbmError, match="has no rotation in it"):
        safety.check_rotations(robot, {"hand": np.zeros(7)})


def test_a_poses_limits_shorten_its_move_and_its_turn():
    robot = robot_of({"kind": "pose", "rotation": "rotvec", "limits": {"low": [0, 0, 4], "step": 1, "turn": 0.1}})
    found, changed = safety.limit(robot, np.array([3.0, 0, -9, 0, 0, 1]), np.array([0.0, 0, 0, 0, 0, 0.5]))
    assert (found, changed) == (pytest.approx([0.6, 0, 0.8, 0, 0, 0.6]), ["0"])
