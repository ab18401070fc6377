"""The short closed-loop learning check. A policy that stops learning scores near 0, and a blind one under a third."""

import json
import subprocess
import sys

import pytest

pytestmark = pytest.mark.slow


def test_an_arm_learns_from_its_images_and_instructions(tmp_path):
    """It runs in processes of its own, which compile as a user's do."""
    commands = (
        "record --embodiment solo --task pick_place --episodes 100 --out solo",
        "init solo --out solo.yaml",
        # Repainting slows learning so much that so short a run would pass or fail by its seed.
        "train tiny --workdir run --config.mixture=solo.yaml --config.steps=2000 --config.save_every=2000 "
        "--config.augment.repaint=0",
        "eval run --episodes 24 --no-videos --json",
    )
    for command in commands:
        output = subprocess.check_output([sys.executable, "-m", "lbm_jax", *command.split()], cwd=tmp_path)
    (result,) = json.loads(output)["results"]
    assert result["successes"] >= 14, result
