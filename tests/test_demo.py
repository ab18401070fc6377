"""The demo and the fine-tuning page as users run them. A policy that stops learning scores near 0, and one that ignores
the words near a third.

The bars lie a little under the README's figures, because another CPU rounds differently and so trains another
policy.
"""

import json
import os
import re
import shlex
import subprocess
import sys

import numpy as np
import pytest
import yaml

from lbm_jax.evaluation.log import Protocol
from lbm_jax.evaluation.rollout import roll_out
from lbm_jax.evaluation.stand_in_scene import StandInScene
from lbm_jax.io import builtin
from tests.support import toys
from tests.support.clients import driver, serving

pytestmark = pytest.mark.demo


def lbm(folder, *arguments):
    return subprocess.check_output([sys.executable, "-m", "lbm_jax", *arguments], cwd=folder)


def results(folder, *arguments):
    return json.loads(lbm(folder, *arguments, "--json"))["results"]


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    """The folder that has runs/demo, and the demo's results."""
    folder = tmp_path_factory.mktemp("home")
    return folder, results(folder, "demo")


def run_section(pytestconfig, folder, heading):
    """Returns the results of its `lbm eval`."""
    section = (pytestconfig.rootpath / "docs/finetuning.md").read_text().partition(f"## {heading}\n")[2]
    for line in re.search(r"```sh\n(.*?)```", section, re.DOTALL)[1].splitlines():
        _, *arguments = map(os.path.expandvars, shlex.split(line))
        if arguments[0] == "eval":
            (found,) = results(folder, *arguments)
        else:
            lbm(folder, *arguments)
    return found


def test_one_policy_learns_three_robots_and_follows_its_instruction(demo):
    folder, found = demo
    swapped = results(folder, "eval", "runs/demo", "--episodes=30", "--swap-instruction", "--unseen-wording")
    assert [result["embodiment"] for result in found + swapped] == ["atlas", "atlas_mts", "ramen"] * 2
    for result in found:
        assert result["successes"] >= 42, result
    for result in swapped:
        assert result["followed"] >= 23, result
        assert result["moved_original"] <= 4, result


def test_it_works_with_other_colours_distractors_and_camera_poses(demo):
    shifted = results(demo[0], "eval", "runs/demo", "--shift")
    assert sum(result["successes"] for result in shifted) >= 112, shifted


def test_openpis_own_client_and_ours_drive_a_robot_through_the_server(demo, tmp_path, monkeypatch):
    if not (folder := os.environ.get("LBM_TEST_OPENPI")):
        pytest.skip("needs openpi-client: `make test-demo` installs it")
    monkeypatch.syspath_prepend(folder)
    from openpi_client.action_chunk_broker import ActionChunkBroker
    from openpi_client.websocket_client_policy import WebsocketClientPolicy

    keys = {"scene_left": "observation/image", "wrist_right_plus": "observation/wrist_image"}
    robot = yaml.safe_load(builtin.find("embodiment", "ramen").read_text())
    file = toys.write_yaml(tmp_path / "ramen.yaml", robot | {"client": {"images": keys, "state": "observation/state"}})
    with serving(demo[0] / "runs/demo", f"--robot={file}", key="sesame") as server:
        broker = ActionChunkBroker(WebsocketClientPolicy("127.0.0.1", server.port, api_key="sesame"), 24)

        def act(observation, seed):
            flat = {keys[name]: image for name, image in observation["images"].items()}
            flat["observation/state"] = np.concatenate(list(observation["state"].values()))
            return broker.infer(flat | {"prompt": observation["prompt"]})["actions"][None]

        scene, successes = StandInScene("ramen", "pick_place", Protocol()), 0
        for episode in range(3):
            broker.reset()
            successes += roll_out(driver(act), "ramen", scene, Protocol(), episode)[0].succeeded
        assert successes >= 2

        monkeypatch.setenv("LBM_API_KEY", "sesame")
        smooth, naive, fast = (
            results(tmp_path, "eval", server.address, "--episodes=10", *flags)[0]
            for flags in (["--latency=0.2"], ["--latency=0.2", "--naive"], ["--speed=2"])
        )
    assert (smooth["held_steps"], smooth["successes"] >= 8, fast["successes"] >= 7) == (0, True, True)
    assert smooth["seam_acceleration"]["right_hand/position"] < naive["seam_acceleration"]["right_hand/position"] / 2
    assert fast["seconds"] < 0.75 * smooth["seconds"]


def test_a_new_arm_learns_from_50_demonstrations(demo, pytestconfig):
    result = run_section(pytestconfig, demo[0], "A simulated arm, in closed loop")
    assert (result["embodiment"], result["episodes"]) == ("solo", 50)
    assert result["successes"] >= 40, result


def test_a_lerobot_dataset_becomes_an_exported_policy(rlds_root, demo, pytestconfig, monkeypatch, tmp_path):
    monkeypatch.setenv("GR1", str(rlds_root.with_name("lerobot") / "gr1_pick_place"))
    trained = run_section(pytestconfig, demo[0], "From a LeRobot dataset to an exported policy")
    lbm(demo[0], "finetune", "gr1.yaml", "--from=runs/demo", "--workdir=runs/untrained", "--config.steps=0")
    (untrained,) = results(demo[0], "eval", "runs/untrained", "--offline")
    assert trained["overall"]["error"] < untrained["overall"]["error"]
    for name, value in {"HF_HUB_OFFLINE": "1", "HF_HOME": tmp_path, "HF_HUB_CACHE": tmp_path}.items():
        monkeypatch.setenv(name, str(value))
    code = "p = lbm_jax.Policy.load('gr1_policy'); assert p.infer(p.example_observation())['actions'].shape == (32, 44)"
    subprocess.run([sys.executable, "-c", f"import lbm_jax; {code}"], cwd=demo[0], check=True)
