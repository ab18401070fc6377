import json
import shutil

import numpy as np
import pytest
from scipy import stats

from lbm_jax.cli.main import main
from lbm_jax.evaluation.offline.neighbours import Neighbours
from lbm_jax.evaluation.offline.observations import Replay
from lbm_jax.evaluation.offline.scores import Score
from lbm_jax.training.config import load_config
from lbm_jax.training.train import train
from tests.support import toys

LIFT = {
    "name": "lift",
    "rate_hz": 10,
    "cameras": ["front", "rear"],
    "state": [{"name": "height", "kind": "joints", "size": 1, "units": "m"}],
    "action": [{"name": "height", "kind": "joints", "size": 1, "units": "m", "hold": "height"}],
}


class KnownPolicy:
    """Raises the lift by 1 cm a step, and is 2 mm off for each step of the front image's grey."""

    def history_steps(self, name):
        return [1, 2]

    def infer_batch(self, observations, name, seeds):
        return {"actions": np.array([self.infer(each) for each in observations])}

    def infer(self, observation):
        height, earlier = observation["state"]["height"], [each["state"]["height"] for each in observation["history"]]
        np.testing.assert_allclose(
            np.ravel(earlier), [each for each in height[0] - [0.01, 0.02] if each > -1e-6], atol=1e-6
        )
        return height + 0.01 * np.arange(1, 4)[:, None] + 0.002 * observation["images"]["front"].max()


class OffPolicy:
    """Holds the height, and is off by the front image's grey in mm. One draw in three is a metre off."""

    def history_steps(self, name):
        return []

    def infer_batch(self, observations, name, seeds):
        (seen, *_) = observations
        chunks = np.tile(seen["state"]["height"] + 0.001 * seen["images"]["front"].max(), (len(seeds), 3, 1))
        chunks[1] += 1
        return {"actions": chunks}


def score_of(policy, source, samples=1000):
    return Score.of(Replay(policy, source, 0, draws=3), samples, lambda: None)


def lift_episodes(starts, speeds, length=12):
    episodes = toys.random_episodes(LIFT, [length] * len(starts))
    for episode, start, speed in zip(episodes, starts, speeds, strict=True):
        heights = np.float32(start + speed * np.arange(length + 1)[:, None])
        episode |= {"observation/state": heights[:-1], "action": heights[1:]}
    return episodes


def test_the_scores_of_a_known_policy(tmp_path):
    episodes = toys.random_episodes(LIFT, (6, 9, 9))
    for number, episode in enumerate(episodes):
        heights = 0.01 * np.arange(len(episode["action"]) + 1, dtype="f")[:, None]
        episode |= {"observation/state": heights[:-1], "action": heights[1:]}
        episode["front"][:] = 4 if number else 1  # The first is held out.
    score = score_of(KnownPolicy(), toys.open_source(tmp_path, LIFT, episodes, held_out=0.1))
    field = score.fields["height"]
    assert (score.episodes, score.samples, field.units) == (1, 6, "mm")
    still = 4 * (10 + 20 + 30) + (10 + 20) + 10  # Over the 15 recorded steps.
    last = still - 3 * 10  # The first frame has only its own command.
    assert (field.error, field.hold_still, field.last_command) == pytest.approx((2, still / 15, last / 15), abs=1e-3)
    changes = {name: swap.change for name, swap in field.swaps.items()}
    assert changes == pytest.approx({"seed": 0, "instruction": 0, "camera/front": 6, "camera/rear": 0}, abs=1e-3)
    assert field.swaps["camera/front"].error == field.other_images == pytest.approx(8, abs=1e-3)
    assert field.interval is None
    assert "1 held-out episode is too few" in score.warnings[0]


def test_the_error_is_the_medians_and_its_interval_is_over_episodes(tmp_path):
    episodes = lift_episodes(np.arange(16), np.zeros(16))
    for number, episode in enumerate(episodes):
        episode["front"][:] = 50 if number % 2 else number
    source = toys.open_source(tmp_path, LIFT, episodes, held_out=0.5)
    errors = np.array([episodes[number]["front"].max() for number in source.selection.episodes("held_out")], float)
    score = score_of(OffPolicy(), source)
    field = score.fields["height"]
    interval = np.array(stats.ttest_1samp(errors, 0).confidence_interval())
    assert (field.error, field.neighbours, field.other_images) == pytest.approx((errors.mean(), 0, 50), abs=0.01)
    assert field.swaps["seed"].error == pytest.approx(1000 + errors.mean(), abs=0.01)
    assert field.interval == field.neighbours_difference == pytest.approx(interval, abs=0.01)
    assert field.other_images_difference == pytest.approx(50 - interval[::-1], abs=0.01)
    assert score.overall.error == pytest.approx(field.error / 4000)  # The training heights lie 4 m from their median.
    assert score.warnings == []
    assert "Raise --samples" in score_of(OffPolicy(), source, samples=3).warnings[0]


def test_the_neighbours_use_the_history_and_move_chunks_with_the_state(tmp_path):
    speeds = np.random.default_rng(0).permutation(np.repeat([-0.01, 0.01], 10))
    source = toys.open_source(tmp_path, LIFT, lift_episodes(np.linspace(0, 0.05, 20), speeds), held_out=0.2)
    frames = np.array(toys.kept_frames(source, "held_out")).reshape(-1, 12)[:, 1:6].ravel()
    actions = source.chunks(frames, 3).actions
    remembering = Neighbours(source, [1], 3)
    np.testing.assert_allclose(remembering.predict(frames), actions, atol=1e-6)
    assert remembering.choices["height"].relative_to == "height"
    assert np.abs(Neighbours(source, [], 3).predict(frames) - actions).mean() > 0.003


def test_the_neighbours_are_fitted_on_other_training_episodes_alone(tmp_path, monkeypatch):
    episodes = lift_episodes(np.arange(40), np.zeros(40))
    for episode, noise in zip(episodes, np.random.default_rng(0).normal(size=40), strict=True):
        episode["action"] = np.full((12, 1), noise, np.float32)  # A frame's own episode would give it away.
    source = toys.open_source(tmp_path, LIFT, episodes, held_out=0.2)
    frames = np.array(toys.kept_frames(source, "held_out"))
    before = Neighbours(source, [], 3)
    assert before.choices["height"].count >= 30
    assert before.choices["height"].relative_to is None

    for number in source.selection.episodes("held_out"):
        episodes[number]["action"] += 100
    (tmp_path / "changed").mkdir()
    after = Neighbours(toys.open_source(tmp_path / "changed", LIFT, episodes, held_out=0.2), [], 3)
    np.testing.assert_equal(after.predict(frames), before.predict(frames))


def test_a_robot_with_no_state_gets_the_typical_chunk(tmp_path):
    robot = LIFT | {"state": [], "action": [{"name": "speed", "kind": "velocity", "size": 1}]}
    episodes = [
        {key: each[key] for key in each if "state" not in key} for each in toys.random_episodes(robot, [50] * 5)
    ]
    source = toys.open_source(tmp_path, robot, episodes, state={})
    assert np.abs(Neighbours(source, [1], 3).predict(np.arange(4))).max() < 0.4  # The actions are uniform in [-1, 1].


def test_the_command_scores_a_runs_own_sources_and_writes_a_page(toy_run, tmp_path, capsys):
    out = tmp_path / "report.html"
    assert main(["eval", str(toy_run), "--offline", "--embodiment=arm", "--draws=2", f"--out={out}", "--json"]) == 0
    (result,) = json.loads(capsys.readouterr().out)["results"]
    assert list(result["fields"]) == ["hand/position", "hand/rotation", "grip"]
    assert all(swap["change"] > 0 for swap in result["fields"]["hand/position"]["swaps"].values())
    assert all(each["neighbours"] > 0 for each in (result["overall"], *result["fields"].values()))
    assert "too few to rank" in out.read_text()
    assert out.read_text().count("data:image/png") == 1


@pytest.mark.parametrize(
    ("robot", "changes", "message"),
    [
        (toys.ARM, {"held_out": 0}, "no episode is held out"),
        (toys.ARM | {"rate_hz": 4}, {}, "'arm' has changed since training"),
        (LIFT, {}, "the policy has no 'lift'"),
    ],
)
def test_a_source_that_cannot_be_scored_is_refused(toy_run, tmp_path, capsys, robot, changes, message):
    source = toys.write_robot_file(tmp_path, robot, **changes)
    assert main(["eval", str(toy_run), "--offline", f"--source={source}", f"--out={tmp_path / 'a.html'}"]) == 2
    assert message in capsys.readouterr().err


def test_only_a_source_that_changed_since_training_is_warned_of(toy_overrides, tmp_path, capsys):
    episodes = toys.random_episodes(toys.ARM, [6] * 10)
    source = toys.write_source(tmp_path, toys.ARM, episodes, stride=3)
    train(load_config("tiny", toy_overrides | {"mixture": source, "steps": 0}), tmp_path / "run")
    command = ["eval", str(tmp_path / "run"), "--offline", "--draws=2", f"--out={tmp_path / 'a.html'}"]
    assert main(command) == 0
    assert "not as in training" not in capsys.readouterr().err
    source.write_text(source.read_text() + "\nheld_out: 0.5\n")
    assert main(command) == 0
    assert "not as in training" in capsys.readouterr().err


def test_a_policy_is_scored_on_the_split_that_it_was_trained_with(toy_run, tmp_path, capsys):
    source = toys.write_source(tmp_path, toys.ARM, toys.random_episodes(toys.ARM, [6] * 10))
    run = shutil.copytree(toy_run / "policy", tmp_path / "policy")
    manifest = json.loads((run / "policy.json").read_text())
    command = [
        "eval",
        str(run),
        "--offline",
        f"--source={source}",
        "--draws=2",
        f"--out={tmp_path / 'a.html'}",
        "--json",
    ]
    for keys, episodes in (({"held_out": None}, 2), ({}, 1)):  # The first release stored no keys, and held out 5%.
        manifest["sources"][0]["source_keys"] = keys
        (run / "policy.json").write_text(json.dumps(manifest))
        assert main(command) == 0
        assert json.loads(capsys.readouterr().out)["results"][0]["episodes"] == episodes
