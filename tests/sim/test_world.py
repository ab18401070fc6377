import mujoco
import numpy as np
import pytest

from lbm_jax.sim.robots import STAND_INS
from lbm_jax.sim.seeds import episode_rng
from lbm_jax.sim.tasks import find_task
from lbm_jax.sim.world import World

TASK = find_task("pick_place")


def new_world(name):
    world = World(STAND_INS[name], TASK.add_scene)
    return world, TASK.reset(world, np.random.default_rng(0))


@pytest.mark.parametrize(("name", "joints"), [("atlas", 50), ("atlas_mts", 29), ("ramen", 14), ("solo", 7)])
def test_a_robot_senses_what_its_embodiment_says_and_follows_a_command(name, joints):
    world, action = new_world(name)
    assert len(world.state()["joint_positions"]) == joints
    assert set(world.images()) <= set(world.embodiment.cameras)
    action[:3] += [0.04, 0.03, 0.05]
    for _ in range(30):
        world.step(action)
    np.testing.assert_allclose(world.state()["right_hand"], action[:9], atol=0.02)
    assert np.linalg.norm(world.state()["right_hand"][:3] - action[:3]) < 0.01


def test_the_humanoid_stands_on_its_own_feet_and_can_be_pushed_over():
    world, action = new_world("atlas")
    for _ in range(60):
        world.step(action)
    pelvis = world.model.jnt_bodyid[0]
    carried = sum(abs(world.state()[f"{side}_foot_wrench"][2]) for side in ("left", "right"))
    assert carried == pytest.approx(9.81 * world.model.body_subtreemass[pelvis], rel=0.06)
    assert not world.data.qfrc_applied[:6].any()
    assert not world.has_fallen
    world.data.qvel[0] = -3
    for _ in range(60):
        world.step(action)
    assert world.has_fallen


def test_a_grasp_holds_by_contact_alone():
    world, start = new_world("atlas_mts")
    world.model.geom_friction[world.model.body("red").geomadr[0], 0] = 0.001
    for action in TASK.expert(world, start, "red", np.random.default_rng(0)):
        world.step(action)
    assert not TASK.achieved(world, "red")


@pytest.mark.parametrize("name", STAND_INS)
def test_the_first_camera_shows_each_cube_where_it_is(name):
    world, _ = new_world(name)
    camera, picture = next(iter(world.images().items()))
    pose, focal = world.data.camera(camera), 32 / np.tan(np.radians(world.model.camera(camera).fovy[0]) / 2)
    for channel, colour in enumerate(("red", "green", "blue")):
        x, y, z = (TASK.position(world, colour) - pose.xpos) @ pose.xmat.reshape(3, 3)
        pixel = picture[int(32 + focal * y / z), int(32 - focal * x / z)].astype(int)
        assert pixel[channel] > 2 * np.delete(pixel, channel).max()


def test_success_needs_the_named_cube_alone_on_the_mat():
    world, _ = new_world("ramen")
    assert not TASK.achieved(world, "red")
    world.data.joint("red").qpos[:2] = 0.33, -0.34
    mujoco.mj_forward(world.model, world.data)
    assert [TASK.achieved(world, colour) for colour in ("red", "blue")] == [True, False]
    world.data.joint("blue").qpos[:2] = 0.4, -0.34
    mujoco.mj_forward(world.model, world.data)
    assert not TASK.achieved(world, "red")


def test_evaluation_shares_no_scene_and_no_unseen_wording_with_recordings():
    recorded, evaluated = (
        {episode_rng(purpose, "atlas", seed, episode).random() for seed in range(10) for episode in range(50)}
        for purpose in ("record", "evaluate")
    )
    assert len(recorded | evaluated) == 1000
    seen, unseen = ({w for goal in TASK.goals for w in TASK.wordings(goal, unseen=flag)} for flag in (False, True))
    assert unseen
    assert not seen & unseen
