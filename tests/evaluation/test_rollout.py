import itertools
import types

import numpy as np
import pytest

from lbm_jax.cli.main import main
from lbm_jax.evaluation.results import Result
from lbm_jax.evaluation.rollout import Outcome, Protocol, roll_out
from lbm_jax.sim.robots import STAND_INS
from lbm_jax.sim.tasks import find_task
from lbm_jax.sim.world import World

TASK = find_task("pick_place")


@pytest.fixture(scope="module")
def world():
    return World(STAND_INS["atlas_mts"], TASK.add_scene)


def scripted(world, choose):
    """The expert as a policy, one step at a time. `choose` turns the prompt into a goal."""
    steps = []

    def act(observation, seed):
        if not steps:
            start = world.home_action
            start[:3] = observation["state"]["right_hand"][:3]
            expert = TASK.expert(world, start, choose(observation["prompt"]), np.random.default_rng(0))
            steps.append(itertools.chain(expert, itertools.repeat(start)))
        return next(steps[0])[None]

    return act


def as_told(prompt):
    return next(goal for goal in TASK.goals if goal in prompt)


@pytest.mark.parametrize(
    ("choose", "protocol", "expected"),
    [
        (as_told, Protocol(unseen_wording=True), (True, True, True)),
        (as_told, Protocol(swap_instruction=True), (False, True, False)),
        (lambda prompt: "red", Protocol(swap_instruction=True), (True, False, True)),
        (lambda prompt: "blue", Protocol(), (False, False, False)),
    ],
    ids=["obedient", "obedient, swapped", "deaf, swapped", "wrong cube"],
)
def test_scoring(world, choose, protocol, expected):
    outcome = roll_out(scripted(world, choose), world, TASK, protocol, 0)
    assert (outcome.succeeded, outcome.followed, outcome.moved_original) == expected


@pytest.mark.parametrize("unseen", [False, True])
def test_a_policy_gets_a_robots_senses_once_every_half_chunk(world, unseen):
    seen = []

    def stand_still(observation, seed):
        seen.append(observation)
        return np.tile(world.home_action, (48, 1))

    assert roll_out(stand_still, world, TASK, Protocol(unseen_wording=unseen), 1) == Outcome(False, False, False, 8.0)
    assert len(seen) == 8 * 30 / 24
    assert seen[0].keys() == {"images", "state", "prompt"}
    assert list(seen[0]["state"]) == list(world.embodiment.state_columns)
    assert seen[0]["prompt"] in TASK.wordings("green", unseen=unseen)


def test_the_interval_is_wilsons_and_the_time_is_of_successes():
    result = Result.of("atlas", "task", [Outcome(True, True, True, 3.0)] * 45 + [Outcome(False, False, True, 8.0)] * 5)
    assert (result.successes, result.seconds) == (45, 3.0)
    assert result.interval == pytest.approx((0.7864, 0.9565), abs=1e-4)


def test_a_policy_gets_the_frames_that_lie_so_many_steps_back(world):
    states, observations = [], []

    def act(observation, seed):
        observations.append((len(states), observation))
        return np.tile(world.home_action + 0.01 * len(observations) * np.eye(len(world.home_action))[2], (8, 1))

    short = types.SimpleNamespace(
        **{name: getattr(TASK, name) for name in dir(TASK) if name[0] != "_"} | {"time_limit": 0.4}
    )
    roll_out(act, world, short, Protocol(), 0, lambda _: states.append(world.state()), history=[3, 6])
    assert [(step, len(each["history"])) for step, each in observations] == [(0, 0), (4, 1), (8, 2)]
    np.testing.assert_equal([each["state"] for each in observations[-1][1]["history"]], [states[4], states[1]])
    assert (states[4]["right_hand"] != states[1]["right_hand"]).any()


def test_a_robot_that_was_edited_away_from_its_stand_in_is_refused(sim_root, toy_run, tmp_path, capsys):
    file, run = tmp_path / "robot.yaml", str(tmp_path / "run")
    assert main(["init", str(sim_root / "sim_ramen"), f"--out={file}"]) == 0
    file.write_text(file.read_text().replace("rate_hz: 30", "rate_hz: 5") + "rate_hz: 30\n")
    assert main(["finetune", str(file), f"--from={toy_run}", f"--workdir={run}", "--config.steps=0"]) == 0
    assert main(["eval", run]) == 2
    assert "the rate_hz of 'ramen' is not the simulated ramen's" in capsys.readouterr().err
