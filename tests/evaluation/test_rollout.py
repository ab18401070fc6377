import itertools

import numpy as np
import pytest

from lbm_jax.evaluation.log import Case, Protocol, Rollout
from lbm_jax.evaluation.results import Result
from lbm_jax.evaluation.rollout import Trajectory, roll_out
from lbm_jax.evaluation.stand_in_scene import StandInScene
from lbm_jax.sim.script import Script
from lbm_jax.sim.shifts import SHIFTS
from tests.support.clients import driver


def play(make_act, task="pick_place", robot="atlas_mts", episode=0, history=(), **settings):
    scene = StandInScene(robot, task, protocol := Protocol(**settings))
    return scene, *roll_out(driver(make_act(scene), history), robot, scene, protocol, episode)


def scripted(choose):
    """The expert as a policy, one step at a time. `choose` turns the prompt into a goal."""

    def make(scene):
        steps = []

        def act(observation, seed):
            if not steps:
                start = scene.world.home_action
                start[:3] = observation["state"]["right_hand"][:3]
                script = Script(scene.world, start, np.random.default_rng(0))
                steps.append(
                    itertools.chain(scene.task.expert(script, choose(observation["prompt"])), script.move(999))
                )
            return next(steps[0])[None]

        return act

    return make


def as_told(prompt):
    return next(goal for goal in ("red", "green", "blue") if goal in prompt)


@pytest.mark.parametrize(
    ("choose", "settings", "expected"),
    [
        (as_told, {"unseen_wording": True}, (True, True, True, 2, None)),
        (as_told, {"swap_instruction": True}, (False, True, False, 0, "other_goal")),
        (lambda prompt: "red", {"swap_instruction": True}, (True, False, True, 2, None)),
        (lambda prompt: "blue", {}, (False, False, False, 0, "other_goal")),
    ],
    ids=["obedient", "obedient, swapped", "deaf, swapped", "wrong cube"],
)
def test_scoring(choose, settings, expected):
    _, each, _ = play(scripted(choose), **settings)
    assert (each.succeeded, each.followed, each.moved_original, each.stages, each.failure) == expected


def test_the_instruction_follows_the_stages_and_a_part_of_the_work_counts():
    _, whole, _ = play(scripted(lambda prompt: "red green blue"), "sort")
    _, part, _ = play(scripted(lambda prompt: "red blue green"), "sort")
    assert (whole.stages, list(map(as_told, whole.prompts))) == (3, ["red", "green", "blue"])
    assert (part.stages, part.succeeded, part.prompts) == (1, False, whole.prompts[:2])


@pytest.mark.parametrize(("change", "failure"), [(1.5, "fall"), (np.nan, "unstable")])
def test_an_episode_ends_when_the_robot_or_the_numbers_give_way(change, failure):
    def make(scene):
        action = scene.world.home_action
        action[scene.world.embodiment.action_columns["left_foot"]][:3] += [change, 0, 0.3]
        return lambda observation, seed: action[None]

    _, outcome, _ = play(make, robot="atlas")
    assert (outcome.failure, outcome.seconds < 3) == (failure, True)


def test_a_policy_gets_a_robots_senses_once_every_half_chunk():
    seen = []

    def make(scene):
        return lambda observation, seed: seen.append(observation) or np.tile(scene.world.home_action, (48, 1))

    scene, outcome, _ = play(make, episode=1, unseen_wording=True)
    assert (outcome.failure, outcome.seconds, len(seen)) == ("timeout", 8, 8 * 30 / 24)
    assert seen[0].keys() == {"images", "state", "prompt"}
    assert list(seen[0]["state"]) == list(scene.world.embodiment.state_columns)
    assert seen[0]["prompt"] in scene.task.wordings("green", 0, True)


def test_a_policy_gets_the_frames_that_lie_so_many_steps_back():
    observations = []

    def make(scene):
        home = scene.world.home_action
        rise = 0.002 * np.eye(len(home))[2]
        return lambda observation, seed: (
            observations.append(observation) or np.tile(home + len(observations) * rise, (8, 1))
        )

    scene, _, trajectory = play(make, history=[3, 6])
    assert [len(each["history"]) for each in observations[:3]] == [0, 1, 2]
    scene.start(0)
    states = [scene.step(preview) or scene.state() for preview in trajectory.actions[:8]]
    np.testing.assert_equal([each["state"] for each in observations[2]["history"]], [states[4], states[1]])
    assert (states[4]["right_hand"] != states[1]["right_hand"]).any()


def test_a_walk_with_disturbances_repeats_from_its_saved_actions(tmp_path):
    def make(scene):
        start = scene.world.home_action
        plan = next(Script(scene.world, start, None).walk(-0.2, 0))
        plan = np.vstack([[start] * 72, plan, [plan[-1]] * 200])
        chunks = (plan[step : step + 48] for step in itertools.count(0, 24))
        return lambda observation, seed: next(chunks)

    scene, outcome, trajectory = play(make, robot="atlas", disturb=("all",))
    assert (outcome.failure, "push" in outcome.disturbed, scene.world.position("pelvis")[0] < -0.15) == (
        "timeout",
        True,
        True,
    )
    trajectory.save(tmp_path / "one.npz")
    scene.start(0)
    states = [scene.step(preview) or scene.snapshot() for preview in Trajectory.load(tmp_path / "one.npz").actions]
    np.testing.assert_array_equal(states, trajectory.states)


@pytest.mark.parametrize("shift", SHIFTS)
def test_a_shift_changes_the_images_and_not_the_start(shift):
    usual, shifted = (StandInScene("ramen", "pick_place", Protocol(shift=each)) for each in ((), (shift,)))
    images = []
    for scene, episode in ((usual, 1), (shifted, 1), (shifted, 2), (shifted, 1)):
        scene.start(episode)
        images.append(scene.images()["scene_left"])
    np.testing.assert_equal(
        (usual.snapshot(), usual.prompt(), images[1]), (shifted.snapshot(), shifted.prompt(), images[3])
    )
    assert (images[0] != images[1]).any(axis=-1).sum() > 10


def test_the_interval_is_wilsons_and_the_time_is_of_successes():
    same = {"episode": 0, "goal": "", "prompts": (), "followed": False, "moved_original": True}
    good = Rollout(succeeded=True, stages=2, seconds=3, **same)
    bad = Rollout(succeeded=False, stages=1, seconds=8, failure="fall", **same)
    result = Result.of(Case(embodiment="atlas", task="task", stages=("a", "b"), rollouts=[good] * 45 + [bad] * 5))
    assert (result.successes, result.seconds, result.stages, result.failures) == (
        45,
        3,
        {"a": 50, "b": 45},
        {"fall": 5},
    )
    assert result.interval == pytest.approx((0.7864, 0.9565), abs=1e-4)
