import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

from lbm_jax.policy.loading import load_robot
from lbm_jax.sim.cameras import RayCamera
from lbm_jax.tools.teleop.limbs import Inputs
from lbm_jax.tools.teleop.rig import CheckedRig
from lbm_jax.tools.teleop.steering import Steering
from tests.support import toy_rig
from tests.support.operators import commanded, drive, rig_of


def vectors(most):
    return st.tuples(*[st.floats(-most, most)] * 3)


@settings(max_examples=15)
@given(st.lists(st.tuples(vectors(0.015), vectors(0.06)), min_size=1, max_size=8))
def test_a_hand_follows_a_controller_one_to_one(motions):
    rig = CheckedRig(toy_rig.Obedient(), load_robot("solo", None), None, None)
    steering, turned = Steering(rig, rig.reset(0), 1), Rotation.identity()
    for move, turn in motions + [((0, 0, 0), (0, 0, 0))] * 20:
        steering.add(Inputs(hands={"right": {"move": move, "turn": turn, "tracked": True}}))
        rig.step(steering.advance(rig.observe().state))
        turned = Rotation.from_rotvec(turn) * turned
    moved = np.sum([move for move, _ in motions], axis=0)
    assert steering.action[:3] == pytest.approx(toy_rig.REST[:3] + moved, abs=1e-5)
    assert steering.action[3:9] == pytest.approx(turned.as_matrix()[:2].ravel(), abs=1e-4)


def test_a_jump_of_the_tracking_moves_the_hand_slowly_and_not_far(opened_session):
    session = opened_session("solo", "Obedient")
    drive(session, hands={"right": {"move": (0, 3, 0), "tracked": True}})
    assert commanded(session, "right_hand")[1] == pytest.approx(0.05)
    drive(session, 30, hands={"right": {"tracked": True}})
    assert commanded(session, "right_hand")[1] == pytest.approx(0.15)


def test_a_blocked_hand_is_not_commanded_far_into_the_obstacle(opened_session):
    session = opened_session("solo", "Obedient")
    rig_of(session).floor = 0.25
    drive(session, 40, hands={"right": {"move": (0, 0, -0.01)}})
    assert commanded(session, "right_hand")[2] == pytest.approx(0.2)
    drive(session, 8, hands={"right": {"move": (0, 0, 0.01)}})
    assert commanded(session, "right_hand")[2] > 0.25


def test_the_humanoid_walks_with_alternate_feet_that_never_cross_and_carries_its_hands_along(opened_session):
    session = opened_session(task="step_and_place")
    fields = "right_foot", "left_foot", "torso", "right_hand"
    start = np.array([commanded(session, field)[:3] for field in fields])
    drive(session, 5, feet={"right": (0, 1)})
    assert commanded(session, "right_foot")[:3] == pytest.approx(start[0])
    for _ in range(4 * 42):
        drive(session, feet={"right": (0, 1), "left": (0, 1)})
        heights = [commanded(session, foot)[2] for foot in fields[:2]] - start[:2, 2]
        assert heights.min() < 1e-6
    drive(session, 20)
    assert [commanded(session, field)[:3] for field in fields] - start == pytest.approx(np.tile([0, 0.44, 0], (4, 1)))
    measured = rig_of(session).world.state()
    assert [measured[foot][:3] for foot in fields[:2]] - start[:2] == pytest.approx(
        np.tile([0, 0.44, 0], (2, 1)), abs=0.03
    )
    assert session.show()["phase"] == "ready"


def test_pressing_on_the_table_is_felt_in_that_hand_alone(opened_session):
    session = opened_session()
    drive(session, 10)
    assert session.show()["contact"] == {"right": 0, "left": 0}
    drive(session, 60, hands={"right": {"move": (0, 0, -0.006)}})
    contact = session.show()["contact"]
    assert contact["right"] > 0.2
    assert contact["left"] == 0


@pytest.mark.parametrize("embodiment", ["atlas", "ramen"])
def test_both_eyes_see_a_cube_at_one_height_and_crossed(opened_session, embodiment):
    rig = rig_of(opened_session(embodiment))
    model = rig.world.model
    model.geom_rgba[:, :3] = 0
    model.geom_rgba[model.geom_bodyid == model.body(rig._episode.goal).id, 0] = 1
    rig._views = {name: RayCamera(model, name, 300, 300) for name in ("head_left", "head_right")}
    left, right = (np.argwhere((each[..., 0] > 0) & (each[..., 1] == 0)).mean(0) for each in rig.views(True).values())
    assert abs(left[0] - right[0]) < 2 < left[1] - right[1]
