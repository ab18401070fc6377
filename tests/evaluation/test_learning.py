"""The demo as users run it. A policy that stops learning scores near 0, and one that ignores the words near a third.

The bars lie a little under the README's figures, because another processor rounds differently and so trains another
policy.
"""

import json
import subprocess
import sys

import pytest

pytestmark = pytest.mark.slow


def results(*arguments):
    found = json.loads(subprocess.check_output([sys.executable, "-m", "lbm_jax", *arguments, "--json"]))["results"]
    assert [result["embodiment"] for result in found] == ["atlas", "atlas_mts", "ramen"]
    return found


def test_one_policy_learns_three_robots_and_follows_its_instruction(tmp_path):
    for result in results("demo", "--workdir", tmp_path):
        assert result["successes"] >= 42, result
    for result in results("eval", tmp_path, "--episodes=30", "--swap-instruction", "--unseen-wording"):
        assert result["followed"] >= 23, result
        assert result["moved_original"] <= 4, result
