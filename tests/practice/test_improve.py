"""`lbm improve` on a toy arm that was trained on random actions, and so wins about half of its episodes."""

import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest

from lbm_jax import EpisodeWriter
from lbm_jax.cli.main import main
from lbm_jax.data.datasets.episodes import open_dataset
from lbm_jax.data.opening import open_target
from lbm_jax.data.sources.access import Access
from lbm_jax.errors import LbmError
from lbm_jax.evaluation.stand_in_scene import StandInScene
from lbm_jax.policy.bundle import load_bundle
from lbm_jax.practice import value
from lbm_jax.practice.experience import Experience
from lbm_jax.robot.embodiment import load_embodiment
from lbm_jax.training.config import load_config
from lbm_jax.training.train import train
from tests.support import compiling, jobs, toys

pytestmark = pytest.mark.integration

SQUEEZE = {
    "id": "tests.support.toy_environment:Squeeze-v0",
    "images": {"front": "pixels/top"},
    "state": {"hand": {"key": "body", "slice": [1, 7]}},
    "success": "won",
    "tasks": {"squeeze": {"prompt": "arm task"}},
}
TRAINING = "--config.steps=300", "--config.optimizer.learning_rate=5e-3"


@pytest.fixture(autouse=True)
def _quick_value(monkeypatch):
    monkeypatch.setattr(value, "_STEPS", 20)


@pytest.fixture(scope="module")
def run(toy_overrides, tmp_path_factory):
    folder = tmp_path_factory.mktemp("déjà appris")
    source = toys.write_source(folder, toys.ARM, toys.random_episodes(toys.ARM, [100] * 20))
    changes = {"mixture": source, "steps": 600, "save_every": 600, "log_every": 600, "batch_size": 32}
    changes |= {"held_out_batches": 0, "model.time_shift": 1, "model.steps_per_token": 1, "flow.huber": 0}
    train(load_config("tiny", toy_overrides | changes | {"optimizer.learning_rate": 1e-2}), folder / "run")
    toys.write_yaml(folder / "arm_robot.yaml", toys.ARM | {"gymnasium": SQUEEZE})  # The run did not have this key.
    return folder / "run"


def command(run, workdir, *flags):
    robot = f"--robot={run.with_name('arm_robot.yaml')}"
    return ["improve", str(run), f"--workdir={workdir}", robot, "--episodes=150", "--workers=1", *flags]


@pytest.fixture
def lbm(capsys):
    def call(words, status=0):
        capsys.readouterr()
        assert main([*map(str, words), "--json"]) == status
        printed = capsys.readouterr()
        return printed.err if status else json.loads(printed.out)

    return call


def test_practice_improves_a_policy_and_then_keeps_it_over_a_worse_one(run, lbm, tmp_path):
    folder = tmp_path / "practice"
    _, first = lbm(command(run, folder, "--rounds=1", *TRAINING))["rounds"]
    assert first["is_better"]
    assert first["gain"][0] > 0.05
    before, after = load_bundle(run), load_bundle(folder)
    assert after.manifest == before.manifest  # With the limits that the demonstrations gave the robot.
    np.testing.assert_equal(after.codec.statistics_arrays(), before.codec.statistics_arrays())
    np.testing.assert_equal(after.weights, load_bundle(folder / "round_1").weights)
    recorded = open_dataset(folder / "round_1/rollouts/new_0")
    assert sum(bool(each.metadata["episode_metadata/success"]) for each in recorded) == first["new"]["successes"]

    arm = after.manifest.layout.embodiment("arm")
    outcomes = Experience.of_rollouts("new", folder / "round_1/rollouts/new_0", arm).outcomes
    np.testing.assert_equal(
        outcomes.rewards.reshape(-1, 3), [[np.nan, -1, -1]] * 150
    )  # Never the frame's own action's.
    np.testing.assert_equal(outcomes.timed_out, outcomes.ends & ~outcomes.succeeded)

    # The next round's policy is replaced by the starting one, which is worse than the first round's.
    folder = folder.rename(tmp_path / "moved")
    shutil.copytree(run / "policy", folder / "round_2/policy")
    result = lbm(command(run, folder, "--rounds=2", "--config.microbatch=4", *TRAINING))
    assert result["rounds"][1] == first
    assert not result["rounds"][2]["is_better"]
    np.testing.assert_equal(load_bundle(result["policy"]).weights, after.weights)
    sources = open_target(result["experience"], Access())
    assert [each.frame_count("training") for each in sources] == pytest.approx([0.2 * 450] * 3, abs=2)
    assert "--config: " in lbm(command(run, folder, "--rounds=3"), 2)


def test_a_kill_loses_only_the_rollouts_under_way(run, lbm, tmp_path):
    folder = tmp_path / "killed"
    under_way = folder / "round_0/rollouts/earlier_0.unfinished"
    flags = "--rounds=1", "--config.steps=0"
    words = [sys.executable, "-m", "lbm_jax", *command(run, folder, *flags)]
    with subprocess.Popen(words, env=os.environ | compiling.QUICKLY) as process:
        jobs.wait_until(lambda: any(under_way.glob("*.msgpack")) or process.poll() is not None)
        process.kill()
    finished = list(under_way.glob("*.msgpack"))
    assert 0 < len(finished) < 150
    for file in finished:  # A mark that playing the episode again would remove.
        file.write_bytes(file.read_bytes().replace(b"arm task", b"was kept"))

    resumed = lbm(command(run, folder, *flags))

    prompts = [each["language_instruction"][0] for each in open_dataset(under_way.with_suffix(""))]
    assert len(prompts) == 150
    assert {number for number, each in enumerate(prompts) if each == "was kept"} == {int(f.stem) for f in finished}
    assert not under_way.exists()
    assert not resumed["rounds"][1]["is_better"]


def write_recordings(folder):
    """Ten episodes, of which the even ones succeed. An operator takes over in the first, at its fourth step."""
    with EpisodeWriter(folder / "rollouts") as writer:
        for number, episode in enumerate(toys.random_episodes(toys.ARM, [6] * 10)):
            marks = {"intervention": (np.arange(6) >= 3) & (number == 0), "done": np.arange(6) * (number < 3) == 5}
            writer.add(episode | marks, {"episode_metadata/success": number % 2 == 0})
    keys = {"embodiment": toys.ARM, "dataset": "./rollouts", "cameras": {"front": "front"}, "language": "words"}
    keys |= {"state": "observation/state", "action": "action", "keep_episodes": "episode_metadata/success"}
    return toys.write_yaml(folder / "arm.yaml", keys | {"keep_frames": "intervention"})


def test_a_takeover_ends_the_policys_frames_as_a_failure(tmp_path):
    outcomes = Experience.of_recordings(write_recordings(tmp_path), Access(), "episode_metadata/success").outcomes
    assert np.flatnonzero(outcomes.ends).tolist() == [2, *range(5, 60, 6)]
    assert np.flatnonzero(outcomes.succeeded).tolist() == list(range(5, 60, 12))


def test_recordings_need_no_simulator_and_their_policy_replaces_nothing(run, lbm, tmp_path):
    words = ["improve", run, "--workdir", tmp_path / "practice", "--recordings", write_recordings(tmp_path)]
    result = lbm([*words, "--config.steps=2"])
    assert (result["rounds"][1]["kept"]["successes"], result["rounds"][1]["kept"]["episodes"]) == (5, 10)
    start, kept, new = (load_bundle(each).weights for each in (run, result["policy"], result["last_policy"]))
    np.testing.assert_equal(kept, start)
    assert any((new[path] != start[path]).any() for path in start)
    (source,) = open_target(result["experience"], Access())
    frames = np.array(toys.kept_frames(source))
    assert {3, 4, 5} <= set(frames)  # The operator's.

    with EpisodeWriter(tmp_path / "rollouts") as writer:
        marks = dict.fromkeys(("intervention", "done"), np.zeros(6, bool))
        writer.add(toys.random_episodes(toys.ARM, [6])[0] | marks, {"episode_metadata/success": True})
    with pytest.raises(LbmError, match="the dataset has changed"):
        open_target(result["experience"], Access())
    assert "--recordings: " in lbm([*words, "--config.steps=2"], 2)


def test_mistakes_are_named_before_anything_is_written(run, lbm, tmp_path):
    folder = tmp_path / "practice"
    recorded = ["improve", run, "--workdir", folder, "--recordings", write_recordings(tmp_path)]
    mistakes = {
        "is no training run": ["improve", run / "policy", "--workdir", folder],
        "trained on no simulated recording": ["improve", run, "--workdir", folder],
        "already holds other files": command(run, run),
        "keeps the run's model": command(run, folder, "--config.model.depth=2"),
        "Did you mean 'steps'": command(run, folder, "--config.step=2"),
        "names the file of the run's demonstrations": command(run, folder, "--config.mixture=gone.yaml"),
        "no source of": command(run, folder, "--drop=arm"),
        "Did you mean 'done'": [*recorded, "--success=don"],
        "does not go with --recordings": [*recorded, "--rounds=2"],
    }
    for message, words in mistakes.items():
        assert message in lbm(words, 2)
        assert not folder.exists()


def test_a_stand_in_is_recorded_as_its_fine_tuned_policy_sees_it(run, sim_root, lbm, tmp_path, monkeypatch):
    """It has the stand-in's state fields in another order, and only one of the cameras."""
    whole = load_embodiment("ramen")
    robot = whole.model_dump(mode="json", exclude_defaults=True)
    robot["state"] = robot["state"][::-1]
    columns = whole.state_columns
    state = {name: {"key": "observation/state", "slice": [at.start, at.stop]} for name, at in columns.items()}
    camera = whole.cameras[0]
    keys = {"dataset": str(sim_root / "sim_ramen"), "cameras": {camera: f"observation/{camera}"}, "action": "action"}
    toys.write_yaml(tmp_path / "robot.yaml", robot)
    source = toys.write_yaml(tmp_path / "mine.yaml", keys | {"embodiment": "./robot.yaml", "state": state})
    assert main(["finetune", str(source), f"--from={run}", f"--workdir={tmp_path / 'run'}", "--config.steps=0"]) == 0
    monkeypatch.setattr(StandInScene, "is_over", lambda scene: scene._episode.steps == 2)

    words = ["improve", tmp_path / "run", "--workdir", tmp_path / "practice", "--episodes=2", "--workers=1"]
    assert "0 of 2 rollouts succeeded" in lbm(words, 2)

    recorded = open_dataset(tmp_path / "practice/round_0/rollouts/earlier_0")[0]
    assert [key for key in recorded if key.startswith("observation")] == [f"observation/{camera}", "observation/state"]
    at_rest = open_dataset(sim_root / "sim_ramen")[0]["observation/state"][0]
    expected = np.concatenate([at_rest[columns[field["name"]]] for field in robot["state"]])
    np.testing.assert_allclose(recorded["observation/state"][0], expected, atol=0.3)
