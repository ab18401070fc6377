import mujoco
import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from benchmarks import tasks as measured
from lbm_jax.sim import balance
from lbm_jax.sim.cameras import RayCamera
from lbm_jax.sim.demonstration import perform
from lbm_jax.sim.episode import Episode, episode_rng
from lbm_jax.sim.robots import STAND_INS
from lbm_jax.sim.script import Script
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


def test_it_walks_from_noisy_foot_poses_and_withstands_a_push():
    rng, headings = np.random.default_rng(0), np.arange(4) * np.pi / 2
    assert all(measured.walks(rng, heading) and measured.withstands(100, heading) for heading in headings)
    assert not measured.withstands(300, np.pi)
    world = measured.open_floor()
    assert not any([world.model.neq, *world.data.qfrc_applied[:6], *world.model.body_gravcomp])


def test_walking_needs_the_feedback_and_the_preview(monkeypatch):
    def falls():
        return not all(measured.walks(np.random.default_rng(0), heading) for heading in np.arange(4) * np.pi / 2)

    with monkeypatch.context() as patch:
        for gain in ("_POSITION_GAIN", "_VELOCITY_GAIN", "_SAG_GAIN"):
            patch.setattr(balance, gain, 0)
        assert falls()
    monkeypatch.setattr(World, "step", lambda world, chunk, step=World.step: step(world, np.atleast_2d(chunk)[0]))
    assert falls()


def test_a_grasp_holds_by_contact_alone():
    world, rng = new_world("atlas_mts")[0], np.random.default_rng(0)
    world.model.geom_friction[world.model.body("red").geomadr[0], 0] = 0.001
    episode = Episode(world, TASK, 0, rng)
    assert len(list(perform(episode, Script(episode.world, episode.start, rng)))) == episode.step_limit
    assert not episode.progress.done


def test_cloth_shows_in_front_of_the_table_and_behind_a_hand():
    task = find_task("cloth")
    world = World(STAND_INS["atlas"], task.add_scene)
    task.reset(world, np.random.default_rng(0))
    camera, pose = RayCamera(world.model, "head_left", 65, 65), world.data.camera("head_left")
    hand = world.position("right_palm") - pose.xpos
    pose.xmat = look_at(world.data.flexvert_xpos.mean(axis=0) - pose.xpos)
    red, green, _ = camera.render(world.data)[32, 32].astype(int)
    assert red > 3 * green
    world.data.flexvert_xpos += pose.xpos + 1.2 * hand - world.data.flexvert_xpos.mean(axis=0)
    pose.xmat = look_at(hand)
    assert np.ptp(camera.render(world.data)[32, 32]) < 20


def look_at(direction):
    return Rotation.align_vectors(direction, [0, 0, -1])[0].as_matrix().ravel()


@pytest.mark.parametrize("name", STAND_INS)
def test_the_first_camera_shows_each_cube_where_it_is(name):
    world, _ = new_world(name)
    camera, image = next(iter(world.images().items()))
    pose, focal = world.data.camera(camera), 32 / np.tan(np.radians(world.model.camera(camera).fovy[0]) / 2)
    for channel, colour in enumerate(("red", "green", "blue")):
        x, y, z = (world.position(colour) - pose.xpos) @ pose.xmat.reshape(3, 3)
        pixel = image[int(32 + focal * y / z), int(32 - focal * x / z)].astype(int)
        assert pixel[channel] > 2 * np.delete(pixel, channel).max()


def test_success_needs_the_named_cube_alone_on_the_mat():
    world, _ = new_world("ramen")
    red, blue = (TASK.stages(world, colour)[-1].test for colour in ("red", "blue"))
    assert not red()
    world.data.joint("red").qpos[:2] = 0.33, -0.34
    mujoco.mj_forward(world.model, world.data)
    assert [red(), blue()] == [True, False]
    world.data.joint("blue").qpos[:2] = 0.4, -0.34
    mujoco.mj_forward(world.model, world.data)
    assert not red()


def test_evaluation_shares_no_scene_with_recordings():
    recorded, evaluated = (
        {episode_rng(purpose, "atlas", seed, episode).random() for seed in range(10) for episode in range(50)}
        for purpose in ("record", "evaluate")
    )
    assert len(recorded | evaluated) == 1000
