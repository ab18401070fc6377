"""`lbm eval`, `lbm replay` and `lbm compare`, as commands."""

import json
import re
import shlex

import av
import numpy as np
import pytest
from scipy import stats

from lbm_jax.cli.main import main
from lbm_jax.evaluation.gymnasium_scene import GymnasiumScene
from lbm_jax.evaluation.log import read_log
from lbm_jax.evaluation.rollout import Trajectory
from lbm_jax.policy.policy import Policy
from tests.support import toys

pytestmark = pytest.mark.integration

MAPPING = {
    "id": "tests.support.toy_environment:Drift-v0",
    "images": {"front": "pixels/top"},
    "state": {"hand": {"key": "body", "slice": [1, 7]}},
    "success": "won",
    "tasks": {"some": {"prompt": "arm task"}, "none": {"prompt": "<b>", "kwargs": {"luck": 0}}},
}


@pytest.fixture(autouse=True)
def _in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def lbm(capsys):
    def run(*words, status=0):
        capsys.readouterr()
        assert main([*map(str, words), "--json"]) == status
        printed = capsys.readouterr()
        return printed.err if status else json.loads(printed.out)

    return run


def robot_file(folder, **changes):
    return f"--robot={toys.write_yaml(folder / 'arm.yaml', toys.ARM | {'gymnasium': MAPPING | changes})}"


def trajectories(folder):
    """The first four."""
    return [vars(Trajectory.load(folder / each.trajectory)) for each in read_log(folder).cases[0].rollouts[:4]]


def test_a_gymnasium_environment_is_logged_replayed_and_compared(toy_run, tmp_path, lbm):
    robot, log = robot_file(tmp_path), tmp_path / "un journal é"
    some, none = lbm("eval", toy_run, robot, "--episodes=11", f"--out={log}")["results"]
    assert 0 == none["successes"] < some["successes"] < 11
    assert none["failures"] == {"timeout": 11}
    videos = {each.succeeded: each.video for each in read_log(log).cases[0].rollouts if each.video}
    with av.open(log / videos[False]) as video:
        assert len(list(video.decode())) == 40  # Eight steps at 3 Hz.

    replay = "replay", log, robot, "--task=some", "--episode=9"
    assert lbm(*replay)["reproduced"]
    saved = Trajectory.load(path := log / read_log(log).cases[0].rollouts[9].trajectory)
    Trajectory(saved.actions / 2, saved.states).save(path)
    assert not lbm(*replay)["reproduced"]
    path.write_text("damaged")
    assert "is not a trajectory" in lbm(*replay, status=2)
    assert "with --robot" in lbm("replay", log, "--task=some", "--episode=0", status=2)
    assert "is already there" in lbm("eval", toy_run, robot, f"--out={log}", status=2)

    lbm("eval", toy_run, robot, "--episodes=4", "--out=fewer", "--video=fewer/first.mp4")
    np.testing.assert_equal(trajectories(tmp_path / "fewer"), trajectories(log))
    lbm("eval", toy_run, robot_file(tmp_path, max_steps=1), "--episodes=4", "--out=shorter", "--no-videos")
    assert not (tmp_path / "shorter/videos").exists()
    compared = lbm("compare", log, "fewer", "shorter")
    assert compared["results"][0]["comparisons"][0]["test"] == "paired"
    assert "The logs differ in gymnasium" in compared["warnings"][0]
    assert (tmp_path / "compare.html").read_text().count("data:video/mp4") >= 3


def test_the_score_is_the_mean_of_the_best_rewards(toy_run, tmp_path, lbm, capsys):
    command = "eval", toy_run, robot_file(tmp_path, state={"hand": {"key": "body", "slice": [0, 6]}}), "--no-videos"
    (result,) = lbm(*command, "--task=none", "--episodes=4", "--out=log")["results"]
    best = [each["states"][2, 0] for each in trajectories(tmp_path / "log")]  # The other steps earn less.
    assert [each.score for each in read_log(tmp_path / "log").cases[0].rollouts] == pytest.approx(best)
    assert result["score"] == pytest.approx(np.mean(best))
    assert result["score_interval"] == pytest.approx(stats.ttest_1samp(best, 0).confidence_interval(), abs=1e-6)
    assert main([*map(str, command), "--task=none", "--episodes=4"]) == 0
    assert f"{result['score']:.3f}" in capsys.readouterr().out


def test_the_steps_to_execute_of_each_chunk_can_be_chosen(toy_run, tmp_path, lbm, monkeypatch):
    calls = []
    infer_batch = Policy.infer_batch
    monkeypatch.setattr(Policy, "infer_batch", lambda *args, **kw: calls.append(1) or infer_batch(*args, **kw))
    command = "eval", toy_run, robot_file(tmp_path), "--task=none", "--episodes=3", "--no-videos"
    lbm(*command, "--execute-steps=3")
    assert len(calls) == 3  # The three episodes of eight steps share each call.
    assert "Give at most" in lbm(*command, "--execute-steps=999", status=2)
    assert "the executor decides" in lbm(*command, "--execute-steps=1", "--latency=0.1", status=2)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"id": "Absent-v0"}, "gymnasium: NameNotFound"),
        ({"success": "wom"}, "gymnasium.success: no step's info had 'wom'. Did you mean 'won'?"),
        ({"images": {"front": "pixels/tip"}}, "Did you mean 'pixels/top'?"),
        ({"images": {"front": "body"}}, "Name a uint8 RGB image"),
        ({"state": {"hand": {"key": "body"}}}, "gives 8 of 8 values, and the field has 6"),
        ({"state": {}}, "gymnasium.state: 'hand' is missing"),
        ({"images": {}}, "arm needs ['front']"),
    ],
)
def test_a_wrong_mapping_is_named_and_leaves_nothing(changes, message, toy_run, tmp_path, lbm):
    assert message in lbm("eval", toy_run, robot_file(tmp_path, **changes), "--episodes=3", "--out=log", status=2)
    assert [each.name for each in tmp_path.iterdir()] == ["arm.yaml"]


def test_an_action_that_is_no_number_ends_the_episode(toy_run, tmp_path, lbm, monkeypatch):
    step = GymnasiumScene.step
    monkeypatch.setattr(GymnasiumScene, "step", lambda scene, preview: step(scene, preview * np.nan))
    results = lbm("eval", toy_run, robot_file(tmp_path), "--episodes=2", "--workers=1", "--no-videos")["results"]
    assert [each["failures"] for each in results] == [{"unstable": 2}] * 2


@pytest.mark.parametrize("flags", [[], ["--latency=0.3"]])
def test_a_refused_state_fails_its_episode_and_no_other(toy_run, tmp_path, lbm, monkeypatch, flags):
    state = GymnasiumScene.state

    def in_millimetres(scene):
        return {name: values * (1000 if scene._episode == 0 else 1) for name, values in state(scene).items()}

    monkeypatch.setattr(GymnasiumScene, "state", in_millimetres)
    robot = robot_file(tmp_path)
    (result,) = lbm("eval", toy_run, robot, "--task=none", "--episodes=3", "--workers=1", "--out=log", *flags)[
        "results"
    ]
    assert result["failures"] == {"refused": 1, "timeout": 2}
    assert "['hand'] is far from the training data" in read_log(tmp_path / "log").cases[0].rollouts[0].refusal
    assert lbm("replay", "log", robot, "--episode=0")["reproduced"]


def test_a_dead_worker_ends_the_evaluation(toy_run, tmp_path, lbm):
    robot = robot_file(tmp_path, kwargs={"dies": True})
    assert "worker died" in lbm("eval", toy_run, robot, "--episodes=2", "--workers=2", "--out=log", status=1)


def test_a_users_task_is_recorded_and_evaluated_alike_by_any_workers(toy_run, tmp_path, lbm, pytestconfig):
    page = (pytestconfig.rootpath / "docs/own-task.md").read_text()
    (tmp_path / "my_task.py").write_text(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1])
    record, init, finetune, evaluate = map(shlex.split, re.search(r"```sh\n(.*?)```", page, re.DOTALL)[1].splitlines())
    assert lbm(*record[1:], "--episodes=3") == {"episodes": 3, "attempts": 3}
    assert main(init[1:]) == main([*finetune[1:], f"--from={toy_run}", "--config.steps=0"]) == 0
    assert "pass --task FILE.py:CLASS" in lbm(*evaluate[1:3], status=2)
    assert "only one goal" in lbm(*evaluate[1:], "--swap-instruction", status=2)

    assert "Remove the flag" in lbm(*evaluate[1:], "--disturb", status=2)

    flags = "--episodes=4", "--batch-size=3", "--shift"
    one, two = (lbm(*evaluate[1:], *flags, f"--workers={n}", f"--out=by_{n}")["results"] for n in (1, 2))
    assert one == two
    np.testing.assert_equal(*(trajectories(tmp_path / f"by_{n}") for n in (1, 2)))
    assert lbm("replay", "by_2", "--episode=3", *evaluate[3:])["reproduced"]


def test_a_robot_that_was_edited_away_from_its_stand_in_is_refused(sim_root, toy_run, tmp_path, lbm):
    file = tmp_path / "robot.yaml"
    assert main(["init", str(sim_root / "sim_ramen"), f"--out={file}"]) == 0
    file.write_text(file.read_text().replace("rate_hz: 30", "rate_hz: 5") + "rate_hz: 30\n")
    assert main(["finetune", str(file), f"--from={toy_run}", "--workdir=run", "--config.steps=0"]) == 0
    assert "the rate_hz of 'ramen' is not the simulated ramen's" in lbm("eval", "run", status=2)
