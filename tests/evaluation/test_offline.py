import json

import numpy as np
import pytest

from lbm_jax.cli.main import main
from lbm_jax.evaluation.offline.replay import Replay
from lbm_jax.evaluation.offline.scores import Score
from tests.support import toys

LIFT = {
    "name": "lift",
    "rate_hz": 10,
    "cameras": ["front", "rear"],
    "state": [{"name": "height", "kind": "joints", "size": 1, "units": "m"}],
    "action": [{"name": "height", "kind": "joints", "size": 1, "units": "m", "hold": "height"}],
}


class KnownPolicy:
    """Raises the lift by 1 cm a step, and is 2 mm off for each step of the front picture's grey."""

    def history_steps(self, name):
        return [1, 2]

    def infer(self, observation, name, seed):
        height, earlier = observation["state"]["height"], [each["state"]["height"] for each in observation["history"]]
        np.testing.assert_allclose(
            np.ravel(earlier), [each for each in height[0] - [0.01, 0.02] if each > -1e-6], atol=1e-6
        )
        return {"actions": height + 0.01 * np.arange(1, 4)[:, None] + 0.002 * observation["images"]["front"].max()}


def test_the_scores_of_a_known_policy(tmp_path):
    episodes = toys.random_episodes(LIFT, (6, 9, 9))
    for number, episode in enumerate(episodes):
        heights = 0.01 * np.arange(len(episode["action"]) + 1, dtype="f")[:, None]
        episode |= {"observation/state": heights[:-1], "action": heights[1:]}
        episode["front"][:] = 4 if number else 1  # The first is held out.
    score = Score.of(Replay(KnownPolicy(), toys.open_source(tmp_path, LIFT, episodes), 0), 100, lambda: None)
    field = score.fields["height"]
    assert (score.episodes, score.samples, field.units) == (1, 6, "mm")
    still = 4 * (10 + 20 + 30) + (10 + 20) + 10  # Over the 15 recorded steps.
    last = still - 3 * 10  # The first frame has only its own command.
    assert (field.error, field.hold_still, field.last_command) == pytest.approx((2, still / 15, last / 15), abs=1e-3)
    changes = {name: swap.change for name, swap in field.swaps.items()}
    assert changes == pytest.approx({"seed": 0, "instruction": 0, "camera/front": 6, "camera/rear": 0}, abs=1e-3)
    assert field.swaps["camera/front"].error == pytest.approx(8, abs=1e-3)


def test_the_command_scores_a_runs_own_sources_and_writes_a_page(toy_run, tmp_path, capsys):
    out = tmp_path / "report.html"
    assert main(["eval", str(toy_run), "--offline", "--embodiment=arm", f"--out={out}", "--json"]) == 0
    (result,) = json.loads(capsys.readouterr().out)["results"]
    assert list(result["fields"]) == ["hand/position", "hand/rotation", "grip"]
    assert all(swap["change"] > 0 for swap in result["fields"]["hand/position"]["swaps"].values())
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
